"""Compare a whole model's steps from a bundle with `jax.jit`: the time until every bucket is ready, and steady speed.

PYTHONPATH=examples/smollm2 python benchmarks/steps.py artifacts
"""

import functools
import sys
from pathlib import Path

import click
import jax
import numpy as np

import executables

# nojit is imported inside functions, so that the time until it is ready includes its import.


def specs_of(bundle):
    from nojit.format.index import Index
    from nojit_aot.spec import OpSpec

    return [OpSpec.from_entry(name, "cpu", entry) for name, entry in Index(bundle)["cpu"].ops.items()]


def from_artifacts(bundle):
    import nojit

    loaded = nojit.load(bundle, target="cpu")
    loaded.preload()
    return loaded


def jitted_buckets(bundle):
    """Return each bucket's jitted function and the types of its arguments, by its op and its bounds."""
    from nojit.xla.convention import donated
    from nojit_aot.backends.xla.trace import argument_types, bucket_function

    return {
        (spec.name, *variant.bucket.values()): (
            jax.jit(bucket_function(spec, variant), donate_argnums=donated(spec.signature)),
            argument_types(spec, variant),
        )
        for spec in specs_of(bundle)
        for variant in spec.variants()
    }


def compile_all(buckets):
    """Compile every bucket in turn, as a server's warm-up does, but without running it."""
    return {key: function.lower(*types).compile() for key, (function, types) in buckets.items()}


def time_until_ready(case_file, route, cache_folder):
    """Time `route` in this fresh process. JAX is up, and for `jax.jit` the model and Pallas are already imported."""
    bundle = executables.start_child(case_file, cache_folder)
    jax.block_until_ready(jax.device_put(0, jax.devices("cpu")[0]))
    prepare = functools.partial(from_artifacts, bundle)
    if route == "jit":
        import nojit_kernels.attention.pallas.ragged  # noqa: F401

        prepare = functools.partial(compile_all, jitted_buckets(bundle))
    executables.print_times(prepare)


class JitStep:
    """Stands in for the loaded `op`. It pads a call on the host, and runs the jitted function of its bucket."""

    def __init__(self, op, buckets):
        self._op, self._buckets = op, buckets

    def __getattr__(self, name):
        return getattr(self._op, name)

    def __call__(self, weights, kv_cache, token_ids, *rest):
        seqs, pages = rest[-1]["block_tables"].shape
        sizes = {"tokens": len(token_ids), "seqs": seqs, "pages_per_seq": pages}
        bucket = self.bucket(**{axis: sizes[axis] for axis in self.buckets})
        function, types = self._buckets[self.name, *bucket.values()]
        leaves = jax.tree.leaves((weights, kv_cache, token_ids, *rest))
        for at, (leaf, kind, array) in enumerate(zip(leaves, types, self.signature.inputs, strict=False)):
            if leaf.shape != kind.shape:
                leaves[at] = np.full(kind.shape, array.pad, leaf.dtype)
                leaves[at][tuple(map(slice, leaf.shape))] = leaf
        next_ids, kv_cache = function(*leaves, np.int32(seqs))
        return np.asarray(next_ids)[:seqs], kv_cache


def steady_runs(bundle, checkpoint, make_requests, repeats):
    """Serve the same requests both ways, taking turns at every step. The first run, which compiles, is left out."""
    from llama_server import Engine

    loaded, buckets = from_artifacts(bundle), jitted_buckets(bundle)
    ops = [next(op for name, op in loaded.items() if name.endswith(kind)) for kind in ("prefill", "decode")]
    engines = {"artifact": Engine(*ops, checkpoint), "jit": Engine(*(JitStep(op, buckets) for op in ops), checkpoint)}
    engines["jit"].weights = engines["artifact"].weights
    rounds = []
    for _ in range(repeats + 1):
        requests = {name: make_requests() for name in engines}
        for name, engine in engines.items():
            engine.waiting.extend(requests[name])
        rounds.append({name: dict.fromkeys(executables.CLOCKS, 0.0) for name in engines})
        order = list(engines)
        while engines["artifact"].waiting or engines["artifact"].running:
            order.reverse()
            for name in order:
                for clock, seconds in executables.times_of(engines[name].step).items():
                    rounds[-1][name][clock] += seconds
        ours, theirs = ([request.answer for request in requests[name]] for name in engines)
        assert ours == theirs, "the artifacts and jax.jit gave other tokens"
    return rounds[1:]


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--starts", default=5, show_default=True, help="Fresh processes for each route.")
@click.option("--runs", default=3, show_default=True, help="Runs over the example's prompts for each route.")
def main(bundle, starts, runs):
    from llama_server import read_model, read_requests

    print(f"{len(jitted_buckets(bundle))} buckets, with JAX {jax.__version__}")
    executables.report("Every bucket ready", executables.first_results(bundle, starts, __file__))
    if runs:
        checkpoint, tokenizer = read_model()
        rounds = steady_runs(bundle, checkpoint, functools.partial(read_requests, tokenizer), runs)
        executables.report("Answering the prompts", rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        time_until_ready(*sys.argv[2:])
    else:
        main()
