"""What a platform gives the loader. `nojit.cuda.runtime` and `nojit.xla.runtime` each have a `find_runtime`."""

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
    """The arguments of `load` that a runtime acts on."""

    device: Any = None
    check: bool = False
    allow_compile: bool = False


class Runtime(Protocol):
    def refusal(self, target: str, entry: TargetEntry) -> str | None:
        """Why this machine cannot run the target, naming what was built and what was found. None if it can."""

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        """`blobs` have been checked against their hashes."""


def platform_of(target: str) -> str:
    return target.partition(":")[0]


def find_runtime(platform: str, options: Options) -> Runtime | str:
    """The platform's runtime; or, if this machine or `options.device` is not of that platform, the reason."""
    module = importlib.import_module(f"nojit.{PLATFORMS[platform]}.runtime")
    find: Callable[[str, Options], Runtime | str] = module.find_runtime
    return find(platform, options)
