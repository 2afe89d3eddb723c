"""The one interface through which manifests, builds, verify and pack reach a kind of target.

A back end is a folder here, named in `nojit.runtime.PLATFORMS`, with two modules:

- `backend.py` has `BACKEND`, which implements `Backend`. It imports no compiler, so a cached build imports none.
- `jobs.py` has what worker processes run, each for a spec of one bucket and each returning a `Product`:
  `fingerprint(target, lower_only)`, `trace(spec)`, and `compile(*arguments)` with the arguments of a `Compilation`.
  A tunable back end also has `trial_trace(spec)`; see `nojit_aot.build.tunings`. One that pads has
  `check_padding(spec)`, for a spec with all of its buckets; see `nojit_aot.build`.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from nojit.format.blobs import Blob
from nojit.format.index import TargetEntry, Variant
from nojit.format.plan import Plan
from nojit.runtime import PLATFORMS
from nojit_aot.spec import OpSpec

Results = tuple[NDArray[Any], ...]
# From NumPy arguments by name, which it leaves unchanged, to NumPy results.
Runner = Callable[[Mapping[str, Any]], Results]


class Product(NamedTuple):
    """What a job of a build makes, and what the cache keeps."""

    # Anything that JSON can hold.
    facts: Any = None
    content: bytes = b""


class Compilation(NamedTuple):
    """One compile that a traced bucket needs."""

    # Of the back end's `compile`.
    arguments: tuple[Any, ...]
    # Plain data that identifies the traced program. The cache is keyed on this, not on the op's source.
    program: Any
    imports_op: bool


class Artifact(NamedTuple):
    """What a bundle holds for one bucket."""

    plan: Plan | None = None
    export: Blob | None = None
    executable: Blob | None = None


class Backend(Protocol):
    # Whether every size must be known when the op is built, so that a manifest must give its `static_sizes`.
    static_shapes: bool
    # Whether calls are padded to their bucket's shape.
    pads: bool
    tunable: bool
    # The packages that compile for it, and the prefixes of the environment variables that steer them.
    compilers: tuple[str, ...]
    compiler_variables: tuple[str, ...]

    def machine_facts(self, platform: str) -> dict[str, str]:
        """Return what else about the build machine shapes the platform's artifacts."""

    def check_shards(self, spec: OpSpec) -> None:
        """Raise `ValueError`, with the reason, if the op cannot be split over `spec.shards` devices."""

    def compilations(self, spec: OpSpec, traced: Product, lower_only: bool) -> list[Compilation]:
        """Return the compiles that a bucket needs, given the product of its trace."""

    def link(self, traced: Product, compiled: Sequence[Product]) -> Artifact:
        """Join a bucket's trace with the products of its `compilations`."""

    def requirements(self, entry: TargetEntry) -> set[str]:
        """Return what pip must install beside nojit to load this target."""

    def require_jit(self) -> None:
        """Raise `ModuleNotFoundError` or `IncompatibleBundleError` if the JIT cannot run on this machine."""

    def runner(self, call: Callable[..., Any]) -> Runner:
        """Wrap `call`, which takes the target's arrays by name, so that it takes and returns NumPy arrays."""

    def jit_runner(self, spec: OpSpec, variant: Variant) -> Runner:
        """Return a runner of the op's source through the JIT, as it is built for this bucket."""

    def hardware_error(self, spec: OpSpec, variant: Variant) -> float:
        """Return the relative error that the target may add to float32 results, beyond what `Op.compare` allows."""

    def padding_leaks(
        self, spec: OpSpec, variant: Variant, artifact: Runner, points: Sequence[Mapping[str, int]], seed: int
    ) -> Iterator[str]:
        """Describe how padding changes the results of `artifact`, in random calls with the sizes of each point."""

    def most_processes(self, platform: str, example_bytes: int) -> int:
        """Return how many processes can share the device, if the largest array of each takes `example_bytes`."""


def backend_of(platform: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{PLATFORMS[platform]}.backend").BACKEND
    return backend


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op returns a single result bare, and several as a tuple."""
    return tuple(results) if isinstance(results, tuple | list) else (results,)
