"""Read a recording from its TOML file, and from the journal that a killed `nojit record` may have left beside it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nojit.format.recorded import Choice, Definition, Observation, Toolchain, tidy_source
from nojit.format.schema import SchemaError, decode
from nojit_aot.errors import ManifestError
from nojit_aot.files import open_log
from nojit_aot.spec.recording import MAX_VARIANTS, KernelRecord, Recording, VariantRecord, texts_of

FORMAT = 1
MAX_RECORDING_BYTES = 1 << 25

_STRING = r"""'''.*?'{3,5}|"{3}(?:\\.|[^\\])*?"{3,5}|'[^'\n]*'|"(?:\\.|[^"\\\n])*\""""
# A TOML string, or a comment, or the start of a kernel's tables.
_TOKEN = re.compile(rf"{_STRING}|(#[^\r\n]*)|(^\[\[kernels]])", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class _Header:
    format: int
    triton: str | None = None
    arch: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Choice:
    config: dict[str, Any]
    key: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    timed: bool = True


@dataclass(frozen=True)
class _Kernel:
    name: str
    definitions: dict[str, Definition]
    package: str = ""
    steady: dict[str, int] = field(default_factory=dict)
    # What all variants have in common.
    arguments: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    variants: tuple[VariantRecord, ...] = ()
    choices: tuple[_Choice, ...] = ()


@dataclass(frozen=True)
class _File:
    recording: _Header
    kernels: tuple[_Kernel, ...] = ()


def is_recording(text: str) -> bool:
    """Tell whether a manifest with this `text` is a recording."""
    return bool(re.search(r"^\s*\[\s*recording\s*]", text, re.MULTILINE))


def journal_path(recording: Path) -> Path:
    """Return the path of the journal that belongs to the file `recording`."""
    return recording.with_name(f"{recording.name}.journal")


def parse_recording(path: Path, text: str, document: dict[str, Any]) -> Recording:
    """Check the file `path`, which holds `text` and parses to `document`."""
    match document:
        case {"recording": {"format": int(version)}} if version > FORMAT:
            raise ManifestError(f"{path}: recorded in format {version}, and this nojit reads {FORMAT}; upgrade nojit")
    try:
        file, comments = decode(_File, document), _comments(text)
        recording, header = Recording(str(path), comments=comments[0]), file.recording
        for at, kernel in enumerate(file.kernels):
            if not (header.triton and re.fullmatch(r"sm\d{2,3}", header.arch or "")):
                raise SchemaError("recording", 'expected `triton`, and an `arch` such as "sm90"')
            record = _kernel(kernel, comments[at + 1] if at + 1 < len(comments) else [])
            recording.add(Toolchain(header.triton, str(header.arch), header.variables), record)
    except SchemaError as error:
        raise ManifestError(f"{path}: {error}") from None
    return recording


def read_journal(path: Path) -> Iterator[Observation | dict[str, str]]:
    """Yield a journal's observations and notes. A line that a kill or a full disk cut short is skipped."""
    with open_log(path) as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except ValueError:
                if line.strip() and not '{"'.startswith(line.strip()[:2]):
                    raise ManifestError(f"{path}: line {number}: expected what `--save-misses` writes") from None
                continue
            try:
                is_note = isinstance(record, dict) and record.keys() & {"inductor", "unrecorded"}
                yield decode(dict[str, str], record) if is_note else decode(Observation, record)
            except SchemaError as error:
                raise ManifestError(f"{path}: line {number}: not a record of a Triton launch: {error}") from None


def _kernel(kernel: _Kernel, comments: list[str]) -> KernelRecord:
    try:
        if not kernel.definitions:
            raise SchemaError("definitions", "expected the kernel's source")
        variants = [
            replace(each, arguments=kernel.arguments | each.arguments, options=kernel.options | each.options)
            for each in kernel.variants
        ]
        for variant in variants:
            _texts("arguments", variant.arguments)
            _texts("options", variant.options)
        if (count := sum(variant.count() for variant in variants)) > MAX_VARIANTS:
            raise SchemaError("variants", f"they come to {count} or more, past the limit of {MAX_VARIANTS}; use fewer")
        choices = [
            Choice(
                _first(_texts("choices.key", it.key)), it.dtypes, _first(_texts("choices.config", it.config)), it.timed
            )
            for it in kernel.choices
        ]
    except SchemaError as error:
        raise error.under(kernel.name) from None
    definitions = {name: replace(it, source=tidy_source(it.source)) for name, it in kernel.definitions.items()}
    return KernelRecord(kernel.name, kernel.package, definitions, kernel.steady, variants, choices, comments)


def _texts(table: str, values: dict[str, Any]) -> dict[str, list[str]]:
    texts = {}
    for name, value in values.items():
        try:
            texts[name] = texts_of(value)
        except SchemaError as error:
            raise error.under(f"{table}.{name}") from None
    return texts


def _first(texts: dict[str, list[str]]) -> dict[str, str]:
    for name in (name for name, each in texts.items() if len(each) > 1):
        raise SchemaError(f"choices.{name}", "expected one value; a new key takes the nearest choice by itself")
    return {name: each[0] for name, each in texts.items()}


def _comments(text: str) -> list[list[str]]:
    """Return the comments at the head of the file, and then those of each kernel. One above a kernel belongs to it."""
    groups: list[list[str]] = [[]]
    above: list[str] = []
    for token in _TOKEN.finditer(text):
        if token[1]:
            above.append(token[1].rstrip())
        elif token[2]:
            groups, above = [*groups, above], []
        else:
            groups[-1], above = groups[-1] + above, []
    groups[-1] += above
    return groups
