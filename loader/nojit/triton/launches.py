"""Describe launches and autotuner choices in the texts of `nojit.format.recorded`. Recording and serving share this."""

import base64
import functools
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from nojit.format.recorded import (
    EQUAL_TO_1,
    MULTIPLE_OF_16,
    Choice,
    Definition,
    Observation,
    Specialization,
    is_integer,
    short_digest,
)
from nojit.triton import triton_private
from nojit.triton.capture import CaptureError, KernelCapture, Watch
from nojit.triton.triton_private import Leaf

COMPILED_DIRECTLY = "the program passes it to triton.compile itself"


class Launch(NamedTuple):
    leaves: list[Leaf]
    specialization: Specialization
    # Of the functions and classes among the arguments, and of the libraries among the options.
    definitions: dict[str, Definition]
    watches: list[Watch]

    def integers(self) -> dict[str, int]:
        return {leaf.path: int(leaf.value) for leaf in self.leaves if is_integer(leaf.type)}


def describe_launch(kernel: Any, capture: KernelCapture, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Launch:
    """Say what the JIT would compile for `kernel[grid](*args, **kwargs)`."""
    leaves, options = triton_private.specialize(kernel, args, kwargs)
    if triton_private.has_custom_pipeline():
        raise CaptureError(f"the program has set Triton's {triton_private.PIPELINE_HOOK}, which a build cannot run")
    launch = Launch(leaves, Specialization({}, {}), {}, [])

    def constant(value: Any) -> str:
        text, added = capture.constant(value)
        launch.definitions.update(added.definitions)
        launch.watches.extend(added.watches)
        return text

    for leaf in leaves:
        if leaf.type == "tuple":
            text = "tuple" if type(leaf.value) is tuple else f"tuple{constant(type(leaf.value))}"
        elif leaf.type.startswith("tensordesc_im2col"):
            raise CaptureError(f"{leaf.path} is an im2col tensor descriptor, and only tiled ones can be served")
        elif leaf.type != "constexpr":
            text = leaf.type + MULTIPLE_OF_16 * leaf.multiple_of_16 + EQUAL_TO_1 * leaf.equal_to_1
        elif leaf.declared and leaf.path not in capture.parameters_read:
            continue
        else:
            text = constant(leaf.value)
        launch.specialization.arguments[leaf.path] = text
    if "ir_override" in options:
        raise CaptureError("its option ir_override replaces its source with a file")
    for name, value in options.items():
        text = _libraries(value, launch.definitions) if name == "extern_libs" else constant(value)
        launch.specialization.options[name] = text
    return launch


def _libraries(paths: Mapping[str, str], definitions: dict[str, Definition]) -> str:
    """Describe the option `extern_libs` by its files' contents, and add those to `definitions`."""
    items = []
    for name, path in paths.items():
        try:
            status = Path(path).stat()
            digest, library = _library(Path(path).absolute(), status.st_mtime_ns, status.st_size)
        except OSError as error:
            raise CaptureError(f"its library {name} cannot be read: {error.strerror}") from None
        definitions[label := f"{digest}/{name}"] = library
        items.append(f"{name!r}: defined({label!r})")
    return f"={{{', '.join(items)}}}"


@functools.lru_cache(maxsize=16)
def _library(path: Path, modified_ns: int, size: int) -> tuple[str, Definition]:
    """Return a file's digest and its definition. The other arguments make the cache notice a changed file."""
    library = Definition("library", base64.encodebytes(path.read_bytes()).decode())
    return short_digest(library), library


def describe_config(capture: KernelCapture, config: Any) -> dict[str, str]:
    return {name: capture.constant(value)[0] for name, value in sorted(config.all_kwargs().items())}


def describe_key(tuner: Any, capture: KernelCapture, named: Mapping[str, Any]) -> Choice:
    """Describe the autotune key of a launch with these arguments, as a choice that has no config yet."""
    given = {name: named[name] for name in tuner.arg_names if name in named}
    dtypes = {name: str(it.dtype).removeprefix("torch.") for name, it in given.items() if hasattr(it, "dtype")}
    key = {name: capture.constant(given[name])[0] for name in tuner.keys if name in given and name not in dtypes}
    return Choice(key, dtypes, {})


def observation(capture: KernelCapture, launch: Launch | None = None, **fields: Any) -> Observation:
    """Make a journal's line about a kernel, and about one of its launches if that is given."""
    definitions = capture.definitions | (launch.definitions if launch else {})
    package = _package(capture.name.partition(":")[0].partition(".")[0])
    specialization = launch.specialization if launch else None
    return Observation(triton_private.toolchain(), capture.name, package, definitions, specialization, **fields)


@functools.cache
def _package(module: str) -> str:
    """Name the distribution that a top-level module came from, with its version."""
    names = sorted({*_distributions().get(module, ())})
    if version := getattr(sys.modules.get(module), "__version__", None) if not names else None:
        return f"{module} {version}"
    return ", ".join(f"{name} {metadata.version(name)}" for name in names)


_distributions = functools.cache(metadata.packages_distributions)
