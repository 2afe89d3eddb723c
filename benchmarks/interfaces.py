"""Time every op through every interface, on a GPU with both torch and JAX, or on `cpu`.

nojit build shapes --target cuda:sm90 --out build/shapes && python benchmarks/interfaces.py build/shapes
"""

import contextlib
import functools
import gc
import itertools
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

# Both frameworks allocate from one GPU, and Inductor's pool of workers would compete with the timing.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import click
import jax
import numpy as np
import torch

import nojit
from interface_cases import OPS, Case, cases
from nojit import binding
from nojit.tensors import to_torch
from nojit.xla.convention import donated
from nojit_aot.tuning.timing import REST_S, capture

NEW_SHAPES = 3

# Runs each layer once, and returns the last one's results, including those updated in place.
Step = Callable[[], list[Any]]


class Settings(NamedTuple):
    device: str
    layers: int
    # A burst is too short to fill the launch queue.
    steps_per_burst: int
    rounds: int
    # Whether a step calls `schedule` once, and its layers then call the result.
    schedules: bool = False


SETTINGS = {"cuda": Settings("cuda", 16, 4, 7), "cpu": Settings("cpu", 1, 1, 3)}


class Interfaces:
    """Each method makes a step of a case. As in a model, layers have their own data and share the index arrays."""

    def __init__(self, op: nojit.LoadedOp, for_jax: nojit.LoadedOp, settings: Settings) -> None:
        """Take the op from two loads, `op` for torch and `for_jax`, since a server uses only one framework."""
        self._op, self._settings, signature = op, settings, op.signature
        self._names = binding.parameter_names(signature, ())
        self._own = 1 + len(list(itertools.takewhile(lambda array: "float" in array.dtype, signature.inputs[1:])))
        run = run_scheduled_layers if settings.schedules else run_layers
        self._direct, self._eager = (functools.partial(run, each, self._own) for each in (op, for_jax))
        scalars = range(len(signature.arrays), len(self._names))
        self._jitted = jax.jit(self._eager, donate_argnums=donated(signature), static_argnums=scalars)
        self._custom = functools.partial(run_layers, op.as_torch_op(), self._own)
        torch.compiler.reset()
        self._compiled = torch.compile(self._direct if settings.schedules else self._custom, fullgraph=True)

    def all(self) -> dict[str, Callable[[Case], Step]]:
        graph = {"CUDA graph": self.graph} if self._settings.device == "cuda" else {}
        if self._settings.schedules:  # a step has no custom op for users, and compiled it returns all its results
            through_torch = {"torch.compile": functools.partial(self.direct, function=self._compiled)}
        else:
            through_torch = {
                "custom op": functools.partial(self.through_torch, self._custom),
                "torch.compile": functools.partial(self.through_torch, self._compiled),
            }
        return {
            "direct": self.direct,
            **through_torch,
            **graph,
            "JAX eager": functools.partial(self.through_jax, self._eager),
            "jax.jit": functools.partial(self.through_jax, self._jitted),
        }

    def direct(self, case: Case, function: Callable[..., Any] | None = None) -> Step:
        given, function = self._tensors(case), function or self._direct
        return lambda: jax.tree.leaves(function(*given)[-1])

    def through_torch(self, function: Callable[..., Any], case: Case) -> Step:
        given = self._tensors(case)
        updated = {self._names[at]: given[at][-1] for at in donated(self._op.signature)}

        def step() -> list[Any]:
            fresh = iter(jax.tree.leaves(function(*given)[-1]))
            return [updated[each.name] if each.name in updated else next(fresh) for each in self._op.signature.results]

        return step

    def graph(self, case: Case) -> Step:
        """Return a step that replays a CUDA graph, captured at its first run."""
        run, results = self.direct(case), []
        captured = functools.cache(lambda: capture([lambda: results.extend(run())], 1))
        return lambda: captured().replay() or results

    def through_jax(self, function: Callable[..., Any], case: Case) -> Step:
        # Committed to the device, as results are; or the second step would compile again.
        copy = functools.partial(jax.device_put, device=jax.devices(self._settings.device)[0], may_alias=False)
        given = self._arguments(case, copy, copy)
        results = [result.name for result in self._op.signature.results]
        updated = {at: results.index(self._names[at]) for at in donated(self._op.signature)}

        def step() -> list[Any]:
            layers = function(*given)
            for at, position in updated.items():
                given[at] = [layer[position] for layer in layers] if len(results) > 1 else layers
            return jax.tree.leaves(layers[-1])

        return step

    def _tensors(self, case: Case) -> list[Any]:
        given = self._arguments(case, lambda array: to_torch(array, self._settings.device), torch.clone)
        for array, value in zip(self._op.signature.arrays, given, strict=False):
            # So that one compiled graph serves every size.
            varying = [at for at, size in enumerate(array.shape) if not isinstance(size, int)]
            for tensor in jax.tree.leaves(value):
                torch._dynamo.maybe_mark_dynamic(tensor, varying)
        return given

    def _arguments(self, case: Case, place: Callable[[Any], Any], copy: Callable[[Any], Any]) -> list[Any]:
        """Return the arguments in order, with a list of copies for each array that layers do not share."""
        given = [
            place(value) if isinstance(value, np.ndarray) else value for value in map(case.arguments.get, self._names)
        ]
        given[: self._own] = [[copy(array) for _ in range(self._settings.layers)] for array in given[: self._own]]
        return finish(given)


def run_layers(call: Callable[..., Any], own: int, *arguments: Any) -> list[Any]:
    shared = arguments[own:]
    return [call(*arrays, *shared) for arrays in zip(*arguments[:own], strict=True)]


def run_scheduled_layers(op: nojit.LoadedOp, own: int, *arguments: Any) -> list[Any]:
    sizes = {"tokens": arguments[0][0].shape[0]} if "tokens" in op.buckets else {}
    step = op.schedule(*[array for array in arguments[own:] if array is not None], **sizes)
    return run_layers(step, own, *arguments[:own])


def finish(results: Any) -> Any:
    jax.block_until_ready(results)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return results


def seconds(step: Step, count: int = 1) -> tuple[float, float]:
    """Return the seconds until `count` runs of `step` have returned, and until the device has finished them."""
    start = time.perf_counter()
    for _ in range(count):
        results = step()
    returned = time.perf_counter()
    finish(results)
    return returned - start, time.perf_counter() - start


def bits(step: Step) -> list[torch.Tensor]:
    return finish([torch.from_dlpack(result).view(torch.uint8).clone() for result in finish(step())])


@contextlib.contextmanager
def recording_failure(what: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        failures.append(f"{what}: {traceback.format_exc(limit=-4)[-1500:]}")
        print(f"FAILED {failures[-1]}", file=sys.stderr, flush=True)


def steady_us(
    case: Case, interfaces: Interfaces, settings: Settings, failures: list[str]
) -> dict[str, dict[str, float]]:
    """Return each interface's median times per layer. One that fails, or differs from the first, is left out."""
    steps, expected = {}, None
    for name, make in interfaces.all().items():
        with recording_failure(f"{case.op.name}, {case.size}, {name}", failures):
            found = bits(step := make(case))
            expected = expected or found
            if not all(torch.equal(*pair) for pair in zip(found, expected, strict=True)):
                raise ValueError("its results are not the direct call's")
            finish(step())
            steps[name] = step
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(settings.rounds), steps.items()):
        with recording_failure(f"{case.op.name}, {case.size}, {name}", failures):
            time.sleep(REST_S)
            if settings.device == "cuda":  # wakes the clocks
                finish(step())
            samples[name].append(seconds(step, settings.steps_per_burst))
    scale = 1e6 / (settings.layers * settings.steps_per_burst)
    return {
        name: dict(zip(("host_us", "finished_us"), (np.median(pairs, axis=0) * scale).tolist(), strict=True))
        for name, pairs in samples.items()
        if pairs
    }


def new_shape_ms(case: Case, interfaces: Interfaces, failures: list[str]) -> dict[str, dict[str, float]]:
    """Return each interface's extra host time for the first step of a shape. No two interfaces share a shape."""
    cells, cuts = {}, itertools.count(2, 2)
    for name, make in interfaces.all().items():
        with recording_failure(f"{case.op.name}, new shape, {name}", failures):
            steps = (make(case.narrower(by)) for by in itertools.islice(cuts, NEW_SHAPES))
            cells[name] = {"extra_ms": statistics.median(seconds(step)[0] - seconds(step)[0] for step in steps) * 1e3}
    return cells


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def print_row(op: str, size: str, cells: dict[str, str]) -> None:
    print(f"{op:25}{size:10}" + "".join(f"{cell:>18}" for cell in cells.values()), flush=True)


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--op", "names", multiple=True, type=click.Choice(list(OPS)), help="[default: all]")
@click.option("--schedule", is_flag=True, help="Time the attention ops as scheduled steps.")
@click.option("--json", "output", type=click.Path(path_type=Path), help="Also write the figures here.")
def main(folder: str, names: tuple[str, ...], schedule: bool, output: Path | None) -> None:
    start, bundle, for_jax = time.perf_counter(), nojit.load(folder), nojit.load(folder)
    bundle.preload()
    for_jax.preload()
    settings = SETTINGS[bundle.target.partition(":")[0]]._replace(schedules=schedule)
    device = torch.cuda.get_device_name() if settings.device == "cuda" else "cpu"
    report: dict[str, Any] = {"device": device, "torch": torch.__version__, "jax": jax.__version__}
    print(f"{device}, torch {torch.__version__}, JAX {jax.__version__}; layers in a step: {settings.layers}")
    print("small, large: µs for a layer, host / finished. new shape: extra ms on the host, for a step.")
    rows, failures = report.setdefault("rows", []), report.setdefault("failures", [])

    def add_row(interfaces: Interfaces, op: str, size: str, cells: dict[str, dict[str, float]]) -> None:
        if not rows:
            print_row("", "", {name: name for name in interfaces.all()})
        rows.append({"op": op, "size": size, "at_s": time.perf_counter() - start, "interfaces": cells})
        shown = {name: " / ".join(map(three_digits, cell.values())) for name, cell in cells.items()}
        print_row(op, size, dict.fromkeys(interfaces.all(), "FAILED") | shown)
        if output:
            output.write_text(json.dumps(report, indent=1))

    for name in names or [name for name in OPS if bundle[name].can_schedule or not schedule]:
        with recording_failure(name, failures):
            interfaces = Interfaces(bundle[name], for_jax[name], settings)
            for case in cases(bundle, name):
                gc.collect()  # the last case's arrays
                torch.cuda.empty_cache()
                add_row(interfaces, name, case.size, steady_us(case, interfaces, settings, failures))
                if case.size == "small":
                    add_row(interfaces, name, "new shape", new_shape_ms(case, interfaces, failures))
    print(f"{time.perf_counter() - start:.0f} s, {len(failures)} failures")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
