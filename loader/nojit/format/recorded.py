"""Recorded Triton kernels, as a recording and a bundle hold them.

An argument of a launch is described by a short text:

    *bf16, i32, fp32, tensordesc<...>   a run-time argument, by Triton's name for its type
    *bf16:16, i32:16                    with the hint that it is a multiple of 16
    i32=1                               with the hint that it is 1, so that the cubin does not take it
    =64, =None, =tl.float32             a constant, as a Python expression; see `nojit.triton.capture`
    tuple, tuple=EXPRESSION             a tuple or a named tuple, whose items are the arguments NAME.0, NAME.1, ...
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from nojit.errors import CorruptBundleError
from nojit.format.blobs import Blob
from nojit.format.plan import Kernel, TensorMap
from nojit.format.schema import SchemaError, T, decode, encode

MULTIPLE_OF_16, EQUAL_TO_1 = ":16", "=1"

# How a variant came about. The last two can be many times slower than the kernel that the JIT would make.
VariantKind = Literal["recorded", "varied", "no integer hints", "general"]
SLOW_KINDS = ("no integer hints", "general")


@dataclass(frozen=True)
class Toolchain:
    """What the JIT compiled with. A build and a server must have the same."""

    triton: str
    # Such as "sm90".
    arch: str
    # The environment variables that steer Triton's compiler.
    variables: dict[str, str] = field(default_factory=dict)

    def mismatch(self, found: "Toolchain") -> str | None:
        """Say how `found` differs from this recorded toolchain and what to do, or return None."""
        if found.triton != self.triton:
            return (
                f"recorded with Triton {self.triton}, found {found.triton}; "
                f"install triton=={self.triton}, or record again into a new file"
            )
        if found.arch != self.arch:
            return f"recorded on {self.arch}, found {found.arch}; record on this kind of GPU, into a file of its own"
        for name in sorted(self.variables.keys() | found.variables.keys()):
            if (value := self.variables.get(name)) != (now := found.variables.get(name)):
                was, fix = (f"without {name}", "unset it") if value is None else (f"with {name}={value}", "set it so")
                return f"recorded {was}, found it {'unset' if now is None else f'set to {now}'}; {fix}"
        return None


@dataclass(frozen=True)
class Definition:
    """The source of a kernel, or of a function or class that it uses, with the values of the names in it.

    A "library" is a file from the option `extern_libs`, and its source is the file's content in base64.
    """

    kind: Literal["triton", "gluon", "constexpr_function", "builtin", "function", "class", "library"]
    source: str
    # From each global name, or dotted name, to a Python expression.
    globals: dict[str, str] = field(default_factory=dict)
    # From a parameter to the expression of its default.
    defaults: dict[str, str] = field(default_factory=dict)
    noinline: bool = False


@dataclass(frozen=True)
class Names:
    """The names in a definition's source."""

    globals: tuple[str, ...]
    # Used only in the signature or the decorators.
    outside: tuple[str, ...]
    # Assigned in the body. Triton, unlike Python, reads the global of that name until then.
    locals: tuple[str, ...]
    parameters_read: tuple[str, ...]
    dotted: tuple[str, ...]


@dataclass(frozen=True)
class Specialization:
    """What Triton compiles one cubin for. A constexpr that the kernel never reads is left out."""

    arguments: dict[str, str]
    # Those that are not at Triton's defaults, such as `num_warps`, as constants.
    options: dict[str, str] = field(default_factory=dict)

    def digest(self) -> str:
        return short_digest(self)


@dataclass(frozen=True)
class Choice:
    """The config that an autotuner chose for one key. All values are constants, except the dtypes."""

    key: dict[str, str]
    dtypes: dict[str, str]
    config: dict[str, str]
    # False if the config was taken while serving, without a benchmark.
    timed: bool = True


@dataclass(frozen=True)
class Observation:
    """One line of a journal: something new about one kernel. It is complete without the other lines."""

    toolchain: Toolchain
    # As "module:function".
    name: str
    # Its distribution and version, where it has one.
    package: str
    # The kernel comes first.
    definitions: dict[str, Definition]
    specialization: Specialization | None = None
    # Of the machine code that the JIT made for `specialization`.
    jit_code: str | None = None
    # The integer arguments that have had one value so far.
    steady: dict[str, int] | None = None
    choice: Choice | None = None


@dataclass(frozen=True)
class BuiltVariant:
    specialization: Specialization
    kind: VariantKind
    # An index into the `cubins` of its `RecordedKernel`.
    cubin: int
    # How many parameters the cubin takes.
    parameters: int
    # Further constexprs that this variant did not read, and that may therefore have any value.
    unread: tuple[str, ...] = ()
    # One for each tensor descriptor from the host. There are none where the GPU has no TMA.
    tensor_maps: tuple[TensorMap, ...] = ()
    jit_code: str | None = None


@dataclass(frozen=True)
class VariantTable:
    """A blob of its own, which a server parses when it first meets the kernel."""

    variants: tuple[BuiltVariant, ...]
    choices: tuple[Choice, ...] = ()
    # By the `short_digest` of a definition's source. They spare a server the parsing of a source that has not changed.
    names: dict[str, Names] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedKernel:
    name: str
    package: str
    # JSON of its definitions, for `nojit verify` and to explain a miss. Serving runs none of it.
    source: Blob
    table: Blob
    cubins: tuple[Kernel, ...]

    def cubin_of(self, variant: BuiltVariant) -> Kernel:
        if not 0 <= variant.cubin < len(self.cubins):
            raise CorruptBundleError(f"index.json: {self.name} has no cubin {variant.cubin}")
        return self.cubins[variant.cubin]


@dataclass(frozen=True)
class Recorded:
    toolchain: Toolchain
    # By `source_digest`.
    kernels: dict[str, RecordedKernel]


def parse_blob(kind: type[T], blob: Blob, content: bytes) -> T:
    """Decode the `source` or the `table` of a recorded kernel."""
    try:
        return decode(kind, json.loads(content))
    except (ValueError, RecursionError, SchemaError) as error:
        raise CorruptBundleError(f"{blob.path}: not a recorded kernel's source or table: {error}") from None


def source_digest(definitions: Mapping[str, Definition]) -> str:
    """Identify a kernel by its definitions. Those that came with an argument have a slash in their names."""
    return short_digest(next(iter(definitions)), {name: it for name, it in definitions.items() if "/" not in name})


def short_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(encode(parts), sort_keys=True).encode()).hexdigest()[:24]


def without_hint(argument: str) -> str:
    """Return an argument's text without its hint, if it has one."""
    return (
        argument if argument.startswith(("=", "t")) else argument.removesuffix(MULTIPLE_OF_16).removesuffix(EQUAL_TO_1)
    )


def is_integer(argument: str) -> bool:
    """Tell whether an argument is a run-time integer. Triton's `u1` is a bool."""
    return argument[0] in "iu" and argument != "u1"


def is_constant(argument: str) -> bool:
    return argument.startswith("=")


def tidy_source(source: str) -> str:
    """Drop white space at the ends of lines, as editors do, so that saving a recording does not change its kernels."""
    return "".join(f"{line.rstrip()}\n" for line in source.rstrip().split("\n"))
