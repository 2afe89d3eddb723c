"""Launch the five autotuned kernels of fla-core's chunked gated delta rule, on one sequence."""

import math

from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_kernel_h_blockdim64 as carry_states
from fla.ops.common.chunk_o import chunk_fwd_kernel_o as read_states
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_kernel_inter_solve as solve_chunks
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk as solve_halves
from fla.ops.utils.cumsum import chunk_local_cumsum_scalar_kernel as sum_decays

from nojit_aot import cdiv

CHUNK = 64


def gated_delta_rule(gpu, params, *, q, k, v, log_decay, beta, out):
    tokens, heads, head_dim = q.shape
    chunks = cdiv(tokens, CHUNK)
    decays, half_inverses = log_decay.new_empty(tokens, heads), gpu.empty((tokens, heads, CHUNK // 2), "float32")
    inverses, states = k.new_empty(tokens, heads, CHUNK), k.new_empty(chunks, heads, head_dim, head_dim)
    w, u, corrections = (v.new_empty(v.shape) for _ in range(3))

    sizes = {"T": tokens, "H": heads, "BT": CHUNK, "cu_seqlens": None}
    sum_decays[(chunks * heads,)](
        s=log_decay, o=decays, scale=1 / math.log(2), chunk_indices=None, B=1, REVERSE=False, **sizes
    )
    common = sizes | {"k": k, "g": decays, "HV": heads, "K": head_dim}
    solved = {"beta": beta, "A": inverses, "Ai": half_inverses, "chunk_indices": None, "B": 1}
    solve_halves[(2 * chunks * heads,)](BC=CHUNK // 4, **solved, **common)
    solve_chunks[(chunks * heads,)](v=v, w=w, u=u, V=head_dim, **solved, **common)
    common |= {"h": states, "V": head_dim, "STATE_V_FIRST": False}
    carry_states[lambda meta: (cdiv(head_dim, meta["BV"]) * heads,)](
        v=u, w=w, v_new=corrections, gk=None, h0=None, ht=None, chunk_offsets=None, **common
    )
    read_states[lambda meta: (cdiv(head_dim, meta["BV"]) * chunks, heads)](
        q=q, v=corrections, o=out, scale=head_dim**-0.5, g_gamma=None, chunk_indices=None, **common
    )
