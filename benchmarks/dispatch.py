"""Time the host's part of a call on `cpu`: many placed leaves against `jax.jit`, and two ways to pad a device array.

python benchmarks/dispatch.py
"""

import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
import jax
import numpy as np

import nojit
from nojit.xla.jax_private import dump_executable, load_executable
from nojit_aot import Leaf, jax_step
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest

ROWS, ROW, X = 8, Leaf("float32", (8,)), Leaf("float32", ("rows", 8))
MANIFEST = """targets = ["cpu"]
ops.read = {{ kernel = "dispatch:READ", layers = {layers}, buckets.rows = {rows} }}
ops.update = {{ kernel = "dispatch:UPDATE", layers = {layers}, buckets.rows = {rows} }}
"""


@dataclass(frozen=True)
class Params:
    # Each has ten leaves.
    layers: int


def arguments(params):
    return {"weights": [dict.fromkeys("abcdefghij", ROW) for _ in range(params.layers)], "x": X}


def read(xla, params, *, weights, x):
    return x + sum(jax.tree.leaves(weights))


def update(xla, params, *, weights, x):
    return read(xla, params, weights=weights, x=x), jax.tree.map(lambda leaf: -leaf, weights)


COMMON = {"params": Params, "arguments": arguments, "results": lambda params: {"out": X}, "axes": ("rows",)}
READ, UPDATE = jax_step(read, **COMMON), jax_step(update, donate=["weights"], **COMMON)


def medians_us(contenders, repeats):
    """Return each contender's median time until its call returns. They take turns, and the device is idle between."""
    samples, order = {name: [] for name in contenders}, list(contenders)
    for _ in range(repeats + 3):
        order.reverse()
        for name in order:
            start = time.perf_counter()
            results = contenders[name]()
            samples[name].append((time.perf_counter() - start) * 1e6)
            jax.block_until_ready(results)
    return {name: statistics.median(times[3:]) for name, times in samples.items()}


def compare_calls(op, function, x, repeats):
    """Time `op` and the same `function` under `jax.jit`, each with placed weights of its own."""
    params, donates = Params(**op.params), function is update
    jitted = jax.jit(lambda weights, x: function(None, params, weights=weights, x=x), donate_argnums=(0,) * donates)

    def contender(call):
        weights = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), arguments(params)["weights"])
        state = [op.place("weights", weights)]

        def run():
            results = call(state[0], x)
            if donates:
                results, state[0] = results
            return results

        return run

    contenders = {"nojit": contender(op), "jit": contender(jitted)}
    np.testing.assert_array_equal(*(run() for run in contenders.values()))
    return medians_us(contenders, repeats)


def compare_padding(op, repeats):
    """Return what padding and cutting on the host adds to a call, and what one executable for a size would cost."""
    device, rows = jax.devices("cpu")[0], ROWS - 1
    weights = op.place(
        "weights", jax.tree.map(lambda _: np.ones(8, "float32"), arguments(Params(**op.params))["weights"])
    )
    full, short = (op.place("x", np.ones((count, 8), "float32")) for count in (ROWS, rows))

    def compile_for(function, given):
        return jax.jit(function).lower(given).compile()

    def pad_function():
        return lambda x: jax.numpy.pad(x, ((0, ROWS - rows), (0, 0)))

    pad, cut = compile_for(pad_function(), short), compile_for(lambda x: x[:rows], full)
    content = dump_executable(pad, [device])
    calls = {
        "a full bucket": lambda: op(weights, full),
        "padded and cut on the host": lambda: op(weights, short),
        "padded and cut by executables": lambda: cut(op(weights, pad(short))),
    }
    once = {
        "compiling one such executable": lambda: compile_for(pad_function(), short) and None,
        "loading it": lambda: load_executable(content, [device]) and None,
    }
    return medians_us(calls, repeats) | medians_us(once, min(repeats, 20)), len(content)


@click.command(help=__doc__)
@click.option("--layers", default=40, show_default=True, help="Each has ten leaves.")
@click.option("--calls", default=2000, show_default=True)
def main(layers, calls):
    with tempfile.TemporaryDirectory() as name:
        for stem, count in ("many", layers), ("few", 1):
            (Path(name) / f"{stem}.toml").write_text(MANIFEST.format(layers=count, rows=ROWS))
        build([spec for path in Path(name).glob("*.toml") for spec in read_manifest(path)], Path(name) / "bundle")
        bundle = nojit.load(Path(name) / "bundle")
    x = np.ones((ROWS, 8), np.float32)
    print(f"Host time of a call with {10 * layers} placed leaves, median of {calls}, with JAX {jax.__version__}")
    for label, function, given in [
        ("read", read, bundle["many/read"].place("x", x)),
        ("read, with a NumPy batch", read, x),
        ("donated", update, bundle["many/read"].place("x", x)),
    ]:
        ours, theirs = compare_calls(bundle[f"many/{function.__name__}"], function, given, calls).values()
        print(f"  {label:32}{ours:9.1f} µs   jax.jit {theirs:9.1f} µs   {ours / theirs:.2f}x")
    times, size = compare_padding(bundle["few/read"], calls)
    print(f"A device array below its bucket's shape. An executable that pads one shape has {size} bytes.")
    for label, microseconds in times.items():
        print(f"  {label:32}{microseconds:9.1f} µs")


if __name__ == "__main__":
    main()
