"""Launch vLLM's fused MoE kernel, with its default tiles for 129 to 512 tokens."""

import ast
import importlib.util
from pathlib import Path

import triton
import triton.language as tl

from declared import BLOCK_ROWS, TOP_K
from nojit_aot import cdiv

_COLUMNS = 128
_TILES = {"BLOCK_SIZE_M": BLOCK_ROWS, "BLOCK_SIZE_N": _COLUMNS, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "SPLIT_K": 1}
_UNUSED = ("b_desc", "a_desc", "b_bias_ptr", "a_scale_ptr", "b_scale_ptr")
_ZERO = ("group_n", "group_k", *(f"stride_{name}" for name in ("asm", "ask", "bse", "bsk", "bsn", "bbe", "bbn")))
_UNQUANTIZED = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "per_channel_quant", "per_out_ch_quant")
_CONSTANTS = {
    **_TILES,
    **dict.fromkeys(_UNUSED),
    **dict.fromkeys(_ZERO, 0),
    **dict.fromkeys((*_UNQUANTIZED, "HAS_BIAS", "SWAP_AB", "naive_block_assignment"), False),
    "MUL_ROUTED_WEIGHT": True,
    "top_k": TOP_K,
    "compute_type": tl.bfloat16,
    "num_warps": 8,
    "num_stages": 3,
}


def _installed_kernel():
    """Run only the kernels of vLLM's file. Importing vLLM is slow, and without a GPU it replaces Triton with a stub."""
    path = Path(importlib.util.find_spec("vllm").origin).parent / "model_executor/layers/fused_moe/fused_moe.py"
    tree, scope = ast.parse(path.read_text()), {"__name__": __name__, "triton": triton, "tl": tl}
    tree.body = [node for node in tree.body if "triton.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))]
    exec(compile(tree, path, "exec"), scope)
    return scope["fused_moe_kernel"]


_KERNEL = _installed_kernel()


def fused_moe(gpu, params, *, x, weights, gates, routes, block_experts, live_rows, out):
    _, hidden, width = weights.shape
    _KERNEL[(routes.shape[0] * cdiv(hidden, _COLUMNS),)](
        a_ptr=x,
        b_ptr=weights,
        c_ptr=out,
        topk_weights_ptr=gates,
        sorted_token_ids_ptr=routes,
        expert_ids_ptr=block_experts,
        num_tokens_post_padded_ptr=live_rows,
        N=hidden,
        K=width,
        EM=routes.numel(),
        num_valid_tokens=gates.numel(),
        stride_am=width,
        stride_ak=1,
        stride_be=hidden * width,
        stride_bk=1,
        stride_bn=width,
        stride_cm=hidden,
        stride_cn=1,
        **_CONSTANTS,
    )
