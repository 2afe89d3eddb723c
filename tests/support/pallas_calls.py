"""Call the kernel's source on a machine and a tiling of the test's choice."""

import functools

import jax
import numpy as np

from nojit_kernels.attention import accuracy, reference
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.paged import attend_paged
from nojit_kernels.attention.pallas.ragged import write_and_attend
from nojit_kernels.attention.pallas.readonly import attend_readonly
from nojit_kernels.attention.params import PagedParams, RaggedParams, ReadonlyParams
from nojit_kernels.attention.testing.batches import paged_batch, ragged_batch, readonly_batch

CPU = Machine("", interpret=True)
# The type of the params says which op is meant: its source, its reference and its results.
OPS = {
    RaggedParams: (write_and_attend, reference.ragged_paged_attention, ("out", "kv_cache", "lse")),
    ReadonlyParams: (attend_readonly, reference.ragged_paged_attention_readonly, ("out", "lse")),
    PagedParams: (attend_paged, reference.paged_attention, ("out", "lse")),
}


def make_params(op=RaggedParams, **keys):
    usual = {"dtype": "bfloat16", "q_heads": 4, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
    return op(**usual | keys)


def make_arguments(params, lengths, sizes=None, seed=0, q_scale=0.0):
    """`lengths` are (q_len, kv_len) pairs."""
    q_lens, kv_lens = [q_len for q_len, _ in lengths], [kv_len for _, kv_len in lengths]
    rng = np.random.default_rng(seed)
    if type(params) is PagedParams:
        return {"alibi_slopes": None, **paged_batch(params, kv_lens, rng, sizes)}
    batch = (ragged_batch if type(params) is RaggedParams else readonly_batch)(params, q_lens, kv_lens, rng, sizes)
    scales = {"k_scale": 0.7, "v_scale": 1.3, "q_scale": q_scale}
    return {"attention_sink": None, **batch, **{name: np.float32(value) for name, value in scales.items()}}


def compiled(machine, params, tiling):
    source, _, results = OPS[type(params)]
    function = jax.jit(functools.partial(source, machine, params, tiling), donate_argnames=results[1:-1])

    def call(arguments):
        on_host = jax.tree.map(lambda array: jax.device_put(np.array(array), jax.devices("cpu")[0]), arguments)
        return [np.asarray(result) for result in function(**on_host)]

    return call


def assert_matches_reference(params, arguments, results):
    _, specification, names = OPS[type(params)]
    expected = specification(params, **arguments)
    for name, found, wanted in zip(names[: len(expected)], results, expected, strict=True):
        assert accuracy.compare(params, name, found, wanted) is None, name
