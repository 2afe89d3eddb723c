"""The real kernel: split over devices, inside a model, and with a large cache."""

from pathlib import Path

import jax
import numpy as np

import nojit
from nojit.xla.jax_private import load_executable
from support.executables import compile_variant
from support.xla_ops import ATTENTION, compiles, in_fresh_process, specs_of, write_bundle

EVERY_ARRAY = ATTENTION + "attention_sink = true\nreturn_lse = true\nshards = 4"


def serve_heads_on_four_devices(folder):
    (spec,) = specs_of(Path(folder), {"attention": EVERY_ARRAY})
    attention = nojit.load(write_bundle(Path(folder), [spec]), check=True)["toy/attention"]
    sizes = {"tokens": 11, "seqs": 2, "pages_per_seq": 3, "num_pages": 8}
    example = spec.op.example(spec.params, sizes, np.random.default_rng(0))
    expected = spec.op.reference(spec.params, **example, k_scale=1.0, v_scale=1.0, q_scale=0.0)
    with compiles() as events:
        results = attention(**example)
    assert not events
    assert [shard.data.shape[2] for shard in results[1].addressable_shards] == [1] * 4
    placed = {name: jax.device_put(array, attention.shardings[name]) for name, array in example.items()}
    for result, found, traced, wanted in zip(
        spec.signature.results, results, jax.jit(attention)(**placed), expected, strict=True
    ):
        assert spec.op.compare(spec.params, result.name, np.asarray(found), wanted) is None
        assert np.asarray(traced).tobytes() == np.asarray(found).tobytes()


def test_heads_on_four_devices_and_inside_jit(tmp_path):
    in_fresh_process(serve_heads_on_four_devices, tmp_path, JAX_NUM_CPU_DEVICES="4")


def test_heads_lower_for_four_chips(tmp_path):
    (spec,) = specs_of(tmp_path, {"attention": EVERY_ARRAY}, "tpu:v6e:2x2")
    module = jax.export.deserialize(bytearray(compile_variant(spec, next(spec.variants()), True)[0]))
    assert module.nr_devices == 4
    assert "tpu_custom_call" in module.mlir_module()


def test_the_cache_is_aliased_and_no_scratch_could_hold_a_copy(tmp_path):
    (spec,) = specs_of(tmp_path, {"attention": ATTENTION.replace("num_pages = 8", "num_pages = 16384")})
    executable = compile_variant(spec, next(spec.variants()), False)[1]
    memory = load_executable(executable, jax.devices("cpu")[:1]).memory_analysis()
    assert memory.alias_size_in_bytes == 16384 * 16 * 4 * 2 * 128 * 2
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16
