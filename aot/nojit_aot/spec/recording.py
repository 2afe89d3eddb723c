"""A recording: the Triton kernels that a program launched, as `nojit record` collects them and a build reads them.

Arguments and options are kept as the TOML file spells them, since a person may have written a list or a range.
"""

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nojit.format.recorded import Choice, Definition, Observation, Specialization, Toolchain, source_digest
from nojit.format.schema import SchemaError, decode
from nojit_aot.authoring.targets import CUDA_ARCHS, Target
from nojit_aot.errors import ManifestError

# Of one kernel, once its lists and ranges are expanded.
MAX_VARIANTS = 4096

_RUN_TIME_ARGUMENT = re.compile(r"(\*\w+|[iu]\d+)(:16)?|i32=1|fp\d+|bf16|tensordesc\w*<.*>|tuple(=.+)?", re.DOTALL)
_NO_TEXTS = itertools.repeat(frozenset[str]())


@dataclass(frozen=True)
class _Range:
    """From `first` up to `last`, adding `step` or multiplying by `factor`."""

    first: int
    last: int
    step: int = 1
    factor: int = 1

    def values(self) -> list[int]:
        grows = self.step > 0 if self.factor == 1 else self.factor > 1 and self.step == 1 and self.first > 0
        if not grows or self.first > self.last:
            raise SchemaError("", "expected first <= last, and either a positive `step` or a `factor` of 2 or more")
        all_values = itertools.accumulate(itertools.repeat(0), self._next, initial=self.first)
        return list(itertools.islice(itertools.takewhile(self.last.__ge__, all_values), MAX_VARIANTS + 1))

    def _next(self, value: int, _: int) -> int:
        return value + self.step if self.factor == 1 else value * self.factor


def texts_of(value: Any) -> list[str]:
    """Return the texts, as `nojit.format.recorded` has them, that a value in the file stands for."""
    match value:
        case float() if not math.isfinite(value):
            return [f"=float('{value}')"]
        case bool() | int() | float():
            return [f"={value!r}"]
        case str() if _RUN_TIME_ARGUMENT.fullmatch(value):
            return [value]
        case str():
            raise SchemaError("", "expected a type such as *bf16:16 or i32; write a string as { python = \"'a'\" }")
        case {"python": str(expression), **others} if not others:
            return [f"={_as_captured(expression)}"]
        case dict():
            return [f"={number}" for number in decode(_Range, value).values()]
        case [_, *_]:
            return list(dict.fromkeys(text for item in value for text in texts_of(item)))
    raise SchemaError("", f"expected a number, a type, a list, a range or {{ python = ... }}, found {value!r}")


def _as_captured(expression: str) -> str:
    """Spell an expression as a capture does, since a launch is matched by the text: `'a'` for `"a"`, for example."""
    try:
        return ast.unparse(ast.parse(expression.strip(), mode="eval"))
    except (SyntaxError, ValueError, RecursionError):
        raise SchemaError("", f"expected a Python expression, found {expression!r}") from None


def value_of(text: str) -> Any:
    """Return the value that stands for `text` in the file, as the inverse of `texts_of`."""
    if not text.startswith("="):
        return text
    if text in ("=True", "=False"):
        return text == "=True"
    if re.fullmatch(r"=-?\d{1,18}", text):
        return int(text[1:])
    return float(text[1:]) if re.fullmatch(r"=-?\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)", text) else {"python": text[1:]}


@dataclass(frozen=True)
class VariantRecord:
    """A variant's table in the file. It stands for every combination of the values of its arguments and options."""

    arguments: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    # "SPECIALIZATION:CODE": digests of the one combination that was launched, and of the JIT's machine code for it.
    jit_code: str | None = None

    def count(self) -> int:
        """Return the number of combinations."""
        return math.prod(map(len, self.texts.values()))

    def specializations(self) -> Iterator[tuple[Specialization, str | None]]:
        """Yield each combination, with the digest of the JIT's machine code if it is known."""
        launched, _, code = (self.jit_code or "").partition(":")
        for arguments, options in itertools.product(_combinations(self.arguments), _combinations(self.options)):
            specialization = Specialization(arguments, options)
            yield specialization, code if launched == _short(specialization) else None

    @functools.cached_property
    def texts(self) -> dict[tuple[str, str], frozenset[str]]:
        """The texts of each argument and option. Unlike the values, they tell 1 from 1.0 and True."""
        tables = {"arguments": self.arguments, "options": self.options}
        return {(part, name): frozenset(texts_of(it)) for part, table in tables.items() for name, it in table.items()}

    def covers(self, other: "VariantRecord") -> bool:
        """Tell whether every combination of `other` is also one of these."""
        ours, theirs = self.texts, other.texts
        return len(ours) == len(theirs) and all(map(operator.ge, map(ours.get, theirs, _NO_TEXTS), theirs.values()))


@dataclass
class KernelRecord:
    """All that a recording says about one kernel."""

    name: str
    package: str
    definitions: dict[str, Definition]
    # The integer arguments that had one value in every launch. None until a launch has been seen.
    steady: dict[str, int] | None = None
    variants: list[VariantRecord] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    # The user's comments in the kernel's part of the file.
    comments: list[str] = field(default_factory=list)

    def merge(self, other: "KernelRecord") -> None:
        """Add the variants and autotune choices of `other`, a record of the same kernel."""
        self.definitions |= other.definitions
        self.comments += other.comments
        if other.steady is not None:
            self.steady = other.steady if self.steady is None else dict(self.steady.items() & other.steady.items())
        for variant in other.variants:
            self._add_variant(variant)
        for choice in other.choices:
            same_key = [each for each in self.choices if (each.key, each.dtypes) == (choice.key, choice.dtypes)]
            if choice not in same_key and (choice.timed or not same_key):
                self.choices = [each for each in self.choices if each.timed or each not in same_key] + [choice]

    def _add_variant(self, variant: VariantRecord) -> None:
        for at, known in enumerate(self.variants):
            if known.covers(variant):
                # A miss has no machine code. The same launch, once it has been recorded, does.
                if variant.jit_code and not known.jit_code and variant.covers(known):
                    self.variants[at] = variant
                return
        self.variants.append(variant)


@dataclass
class Recording:
    """The kernels of one recording, and the toolchain that compiled them."""

    # Its file's name, for messages.
    origin: str
    # None until a kernel has been recorded.
    toolchain: Toolchain | None = None
    # By `source_digest`.
    kernels: dict[str, KernelRecord] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)

    def target(self) -> Target:
        """Return the target that it was recorded on, or raise `ManifestError`."""
        if self.toolchain is None:
            raise ManifestError(f"{self.origin}: no kernel has been recorded in it; record one, or remove the file")
        if (chip := self.toolchain.arch) not in CUDA_ARCHS:
            raise ManifestError(f"{self.origin}: recorded on {chip}; expected one of {', '.join(CUDA_ARCHS)}")
        return Target("cuda", chip)

    def is_for(self, targets: Sequence[Target]) -> bool:
        """Tell whether it is built when the user names these `targets`, or none."""
        return not targets or self.target() in targets

    def add(self, toolchain: Toolchain, kernel: KernelRecord) -> None:
        """Merge in what is known of a kernel that `toolchain` compiled."""
        self.toolchain = self.toolchain or toolchain
        if mismatch := self.toolchain.mismatch(toolchain):
            raise ManifestError(f"{self.origin}: cannot add {kernel.name}, because its other kernels were {mismatch}")
        empty = KernelRecord(kernel.name, kernel.package, {})
        self.kernels.setdefault(source_digest(kernel.definitions), empty).merge(kernel)

    def observe(self, seen: Observation) -> None:
        """Merge in `seen`, one line of a journal."""
        kernel = KernelRecord(seen.name, seen.package, seen.definitions, seen.steady)
        kernel.choices += [seen.choice] if seen.choice else []
        if launch := seen.specialization:
            arguments, options = ({k: value_of(v) for k, v in it.items()} for it in (launch.arguments, launch.options))
            code = seen.jit_code and f"{_short(launch)}:{seen.jit_code}"
            kernel.variants.append(VariantRecord(arguments, options, code))
        self.add(seen.toolchain, kernel)


def _short(specialization: Specialization) -> str:
    return specialization.digest()[:8]


def _combinations(values: Mapping[str, Any]) -> list[dict[str, str]]:
    return [dict(zip(values, texts, strict=True)) for texts in itertools.product(*map(texts_of, values.values()))]
