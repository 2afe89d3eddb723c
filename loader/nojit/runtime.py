"""The interface between `load` and a platform. Each back end's `runtime` module has a `find_runtime`."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, TargetEntry
from nojit.op import LoadedOp

# Each platform's back end, in the order in which `load` prefers them. A back end is a folder of that name in `nojit`,
# and another in `nojit_aot.backends`. It is imported only if a bundle has a target of its platform.
PLATFORMS = {"cuda": "cuda", "tpu": "xla", "cpu": "xla"}


class Options(NamedTuple):
    """The arguments of `load` that are passed on to a runtime."""

    device: Any = None
    check: bool = False
    allow_compile: bool = False


class Runtime(Protocol):
    """Runs one platform's targets on this machine."""

    def refusal(self, target: str, entry: TargetEntry) -> str | None:
        """Say why this machine cannot run `target`, naming what was built and what was found. Return None if it can."""

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        """Load the op `name` from its index `entry`. The `blobs` have already been checked against their hashes."""


def platform_of(target: str) -> str:
    """Return the platform of `target`, such as "cuda" for "cuda:sm90"."""
    return target.partition(":")[0]


def find_runtime(platform: str, options: Options) -> Runtime | str:
    """Return the runtime of `platform`. If this machine or `options.device` is of another, return the reason."""
    module = importlib.import_module(f"nojit.{PLATFORMS[platform]}.runtime")
    find: Callable[[str, Options], Runtime | str] = module.find_runtime
    return find(platform, options)
