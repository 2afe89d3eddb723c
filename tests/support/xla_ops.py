"""Small ops that between them use all that a signature can say, and a way to bundle them."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np

from nojit.format.blobs import describe
from nojit.format.index import INDEX_NAME, OpEntry, TargetEntry, dump_index
from nojit_aot import Array, Count, Op, Rule, Scalar, Signature, cdiv, symbols
from nojit_aot.manifest import read_manifest


@dataclass(frozen=True)
class StoreParams:
    heads: Count = 4
    slots: Count | tuple[Count, ...] | None = None
    biased: bool = False


def store_signature(params):
    cache = Array("cache", "float32", ("slots", params.heads), split=1)
    return Signature(
        arrays=(
            Array("new", "float32", ("rows", params.heads), split=1),
            cache,
            Array("table", "int32", ("rows", "picks"), pad=-1, flat=True),
            Array("bias", "float32", (params.heads,), disabled_by=None if params.biased else "biased", split=0),
        ),
        scalars=(Scalar("scale", "float32", 1.0, -8.0, 8.0),),
        results=(Array("out", "float32", ("rows", params.heads), split=1), cache),
        rules=(Rule("table", "at", 0, ("-", "slots", 1), "a slot of cache", {"at": ("*", "rows", "picks")}),),
    )


def store(xla, params, *, new, cache, table, bias, scale):
    """Writes each row to the first slot that it picks, then sums the slots that it picks."""
    import jax.numpy as jnp

    assert new.shape[1] == params.heads
    slots = jnp.where(table < 0, len(cache), table)
    cache = cache.at[slots[:, 0]].set(new, mode="drop")
    out = cache.at[slots].get(mode="fill", fill_value=0).sum(axis=1) * scale
    return out if bias is None else out + bias, cache


def store_reference(params=None, *, new, cache, table, bias=None, scale=1.0):
    cache, table = np.array(cache), np.reshape(table, (len(new), -1 if len(new) else 1))
    cache[table[:, 0]] = new
    return cache[table].sum(axis=1) * np.float32(scale) + (0 if bias is None else bias), cache


def store_example(rows, picks, slots=16):
    """Small whole numbers, so that sums are exact in any order."""
    rng = np.random.default_rng([rows, picks])
    return {
        "new": rng.integers(1, 99, (rows, 4)).astype(np.float32),
        "cache": rng.integers(1, 99, (slots, 4)).astype(np.float32),
        "table": ((rng.permutation(slots)[:rows, None] + np.arange(picks)) % slots).astype(np.int32),
    }


def _toy(function, axes, signature, **more):
    return Op(axes=axes, signature=signature, xla=f"{__name__}:{function}", **more)


def halve(xla, params, *, values):
    return (values // 2,)


def increment(xla, params, *, first, second):
    return first + 1, second + 2


def pairs(xla, params, *, starts, length):
    import jax.numpy as jnp

    return (starts[:, None] + length + jnp.arange((len(starts) + 1) // 2),)


def pallas_double(xla, params, *, x):
    """Multiplies by the chip's generation, or by 2 on a CPU."""
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    factor = 2 if xla.interpret else pltpu.get_tpu_info().generation

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * factor

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return (pl.pallas_call(kernel, shape, input_output_aliases={0: 0}, interpret=xla.interpret)(x),)


_VALUES = (Array("values", "int64", ("rows",)),)
_X = (Array("x", "float32", ("rows", 128)),)
_BOTH = tuple(Array(name, "float32", ("rows", "columns"), flat=True) for name in ("first", "second"))
_PAIRS = Signature(
    (Array("starts", "int32", ("rows",)),),
    (Array("out", "int32", ("rows", cdiv(*symbols("length"), 2).expr)),),
    (Scalar("length", "int32", "rows", 0, "rows"),),
)


def _store_shard(params, count):
    return dataclasses.replace(params, heads=params.heads // count)


STORE = _toy(
    "store", ("rows", "picks"), store_signature, params=StoreParams, static_sizes=("slots",), shard=_store_shard
)
HALVE = _toy("halve", ("rows",), lambda _: Signature(_VALUES, _VALUES))
INCREMENT = _toy("increment", ("rows", "columns"), lambda _: Signature(_BOTH, _BOTH))
PAIRS = _toy("pairs", ("rows",), lambda _: _PAIRS)
DOUBLE = _toy("pallas_double", ("rows",), lambda _: Signature(_X, _X))

_ROWS = (Array("x", "float32", ("rows",)),)
WRONG_SHAPE = dataclasses.replace(HALVE, signature=lambda _: Signature((Array("values", "int32", ("rows",)),), _ROWS))
FREE_SIZE = dataclasses.replace(HALVE, signature=lambda _: Signature((Array("values", "int32", ("rows", "n")),), _ROWS))

ATTENTION = """kernel = "ragged_paged_attention"
dtype = "bfloat16"
q_heads = 8
kv_heads = 4
head_dim = 128
page_size = 16
num_pages = 8
softmax_scale = 0.1
buckets = { tokens = [16], seqs = [2], pages_per_seq = [4] }
"""
TABLES = {
    "store": 'kernel = "support.xla_ops:STORE"\nslots = 16\nbuckets = { rows = [4, 8], picks = [3] }',
    "halve": 'kernel = "support.xla_ops:HALVE"\nbuckets.rows = [4]',
    "pairs": 'kernel = "support.xla_ops:PAIRS"\nbuckets.rows = [8]',
    "double": 'kernel = "support.xla_ops:DOUBLE"\nbuckets.rows = [8]',
}


def in_fresh_process(function, *arguments, **environment):
    """Runs a function of a test module with `arguments` as strings, and returns what it printed."""
    module = function.__module__.removeprefix("tests.")
    script = f"import sys; from {module} import {function.__name__} as f; f(*sys.argv[1:])"
    return run_script(script, *arguments, **environment)


def run_script(script, *arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def compiles():
    """Yields a list of JAX's tracing, lowering and compiling events."""
    import jax

    events = []

    def listen(event, duration, **_):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def specs_of(folder, tables, target="cpu"):
    manifest = folder / "toy.toml"
    manifest.write_text(f'targets = ["{target}"]\n' + "".join(f"[ops.{name}]\n{t}\n" for name, t in tables.items()))
    return read_manifest(manifest)


def write_bundle(folder, specs, build=None, fingerprint=None):
    """`build` gives a bucket's export and executable."""
    from nojit_aot.backends.xla import compile as compiler
    from support.executables import compile_variant

    def stored(content):
        if content is None:
            return None
        (folder / describe(content).path).write_bytes(content)
        return describe(content)

    def built(spec, variant):
        export, executable = (build or compile_variant)(spec, variant, True)
        return dataclasses.replace(variant, export=stored(export), executable=stored(executable))

    def entry(spec):
        variants = tuple(built(spec, variant) for variant in spec.variants())
        return OpEntry(spec.kernel, spec.keys, spec.signature, spec.buckets, spec.origins, variants, spec.static)

    (folder / "blobs").mkdir(exist_ok=True)
    target = specs[0].target
    ops = TargetEntry(fingerprint or compiler.fingerprint(target, True), {spec.name: entry(spec) for spec in specs})
    (folder / INDEX_NAME).write_bytes(dump_index({str(target): ops}))
    return folder
