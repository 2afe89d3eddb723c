"""Compare an XLA artifact with `jax.jit` of the same source: the time to a first result, and a steady call.

python benchmarks/executables.py artifacts
"""

import gc
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import jax
import numpy as np

# nojit and the kernels are imported inside functions, so that a first result's time includes their import.

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def spec_and_variant(case):
    from nojit.format.index import Index
    from nojit_aot.spec import OpSpec

    spec = OpSpec.from_entry(case["op"], case["target"], Index(case["bundle"])[case["target"]].ops[case["op"]])
    return spec, list(spec.variants())[case["variant"]]


def make_case(bundle, op, target, variant):
    case = {"bundle": bundle, "op": op, "target": target, "variant": variant}
    spec, chosen = spec_and_variant(case)
    example = spec.op.example(spec.params, chosen.bucket | chosen.static, np.random.default_rng(0))
    arguments = {array.name: example[array.name] for array in spec.signature.inputs}
    return case | {"label": spec.label(chosen), "arguments": arguments}


def from_artifact(case):
    import nojit

    return nojit.load(case["bundle"], target=case["target"])[case["op"]]


def from_jit(case):
    """Return the bare jitted function of `case`, with its scalars already on the device: no checks, no padding."""
    from nojit.binding import bind
    from nojit.xla.convention import donated
    from nojit.xla.padding import scalar_arrays
    from nojit_aot.backends.xla.trace import bucket_function

    spec, variant = spec_and_variant(case)
    function = jax.jit(bucket_function(spec, variant), donate_argnums=donated(spec.signature))
    scalars = jax.device_put(scalar_arrays(spec.signature, bind(spec.signature, case["arguments"])))
    return lambda *arrays: function(*arrays, *scalars)


def on_device(case):
    device = jax.devices(case["target"].partition(":")[0])[0]
    # The sum gives each array memory of XLA's own, which can be donated.
    return jax.block_until_ready(
        [jax.device_put(array, device) + np.zeros((), array.dtype) for array in case["arguments"].values()]
    )


def times_of(function):
    starts = {name: clock() for name, clock in CLOCKS.items()}
    jax.block_until_ready(function())
    return {name: clock() - starts[name] for name, clock in CLOCKS.items()}


def start_child(case_file, cache_folder):
    """Set up a process that `first_results` has started, and return its case."""
    if cache_folder:
        jax.config.update("jax_compilation_cache_dir", cache_folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return pickle.loads(Path(case_file).read_bytes())


def print_times(function):
    gc.collect()  # or the set-up's garbage is charged to whichever route trips the collector
    print(json.dumps(times_of(function)))


def first_result(case_file, route, cache_folder):
    """Time `route` in this fresh process. The clock starts with JAX up and the arguments on the device."""
    arrays = on_device(case := start_child(case_file, cache_folder))
    print_times(lambda: {"artifact": from_artifact, "jit": from_jit}[route](case)(*arrays))


def first_results(case, repeats, script=__file__):
    """Run `script --child` on `case` for each route in turn, and return the times that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        (case_file := Path(folder, "case")).write_bytes(pickle.dumps(case))

        # Python's bytecode is cached for every route, as it is after an install.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode"))}

        def run(route, cache_folder=""):
            command = [sys.executable, script, "--child", case_file, route, cache_folder]
            return json.loads(subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE).stdout)

        cache = Path(folder, "cache")
        run("artifact")
        run("jit", cache)
        assert any(cache.iterdir()), "JAX wrote nothing to its persistent cache"
        routes = {"artifact": ("artifact",), "jit, warm cache": ("jit", cache), "jit, no cache": ("jit",)}
        rounds = [{name: run(*route) for name, route in routes.items()} for _ in range(repeats)]
    return rounds


def steady_calls(case, repeats):
    routes = {"artifact": from_artifact(case), "jit": from_jit(case)}
    arrays, names = on_device(case), list(case["arguments"])
    results = [result.name for result in routes["artifact"].signature.results]

    def run(function):
        starts = {name: clock() for name, clock in CLOCKS.items()}
        found = jax.block_until_ready(function(*arrays))
        times = {name: clock() - starts[name] for name, clock in CLOCKS.items()}
        for name, result in zip(results, jax.tree.leaves(found), strict=True):
            if name in names:
                arrays[names.index(name)] = result
        return times

    order = list(routes.items())
    # Each goes first in turn; the first rounds load and compile.
    return [{name: run(function) for name, function in order[:: (-1) ** at]} for at in range(repeats + 2)][2:]


def report(title, rounds):
    print(f"{title}, median of {len(rounds)}")
    for route in rounds[0]:
        cells = []
        for clock in CLOCKS:
            own, base = (statistics.median(times[name][clock] for times in rounds) for name in (route, "artifact"))
            cells.append(f"{clock} {own * 1e3:9.2f} ms {own / base:6.2f}x")
        print(f"  {route:16}", *cells, sep="   ")


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--op", default="llama3-8b/attention", show_default=True)
@click.option("--target", default="cpu", show_default=True)
@click.option("--variant", default=0, help="The bucket's position in the bundle; 0 is the smallest.")
@click.option("--starts", default=5, show_default=True, help="Fresh processes for each route.")
@click.option("--calls", default=100, show_default=True, help="Steady calls for each route.")
def main(bundle, op, target, variant, starts, calls):
    case = make_case(bundle, op, target, variant)
    print(case["label"], f"with JAX {jax.__version__}")
    report("First result", first_results(case, starts))
    report("Steady call", steady_calls(case, calls))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        first_result(*sys.argv[2:])
    else:
        main()
