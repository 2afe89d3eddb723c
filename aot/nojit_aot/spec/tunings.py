"""Read and write `<manifest>.tunings.json`, which has a line for each bucket, under its target and its op."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nojit.format.schema import SchemaError, decode, encode
from nojit_aot.errors import TuningError
from nojit_aot.files import digest_of, read_at_most, replace_file

FORMAT = 1
MAX_BYTES = 1 << 24

# The knobs that are not at their defaults.
Knobs = dict[str, int]


@dataclass(frozen=True)
class Stamp:
    """Short hashes of what a tuning is valid for: the op's keys, its table of knobs, and the traced program."""

    keys: str
    knobs: str
    program: str


@dataclass(frozen=True)
class Tuning:
    """The result of tuning one bucket."""

    knobs: Knobs
    # Geometric means over the bucket's batches.
    default_us: float
    tuned_us: float
    gpu: str
    stamp: Stamp
    # A hash of the logged steps, if it was tuned on a log.
    traffic: str | None = None
    # The candidates that passed screening and have still to be confirmed.
    finalists: tuple[Knobs, ...] = ()


# By target, op and bucket.
Tunings = dict[str, dict[str, dict[str, Tuning]]]


def short_hash(value: object) -> str:
    """Hash `value` to 12 hexadecimal digits."""
    return digest_of(value)[:12]


def tunings_path(manifest: Path) -> Path:
    """Return the path of the tunings file of `manifest`."""
    return manifest.with_suffix(".tunings.json")


def spell(values: Mapping[str, int]) -> str:
    """Write sizes or knobs as text: a bucket's name in the file, or knobs in a message."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def read_tunings(path: Path) -> Tunings:
    """Read the tunings file at `path`. A missing file has none."""
    try:
        match json.loads(read_at_most(path, MAX_BYTES)):
            case {"format": int(version)} if version > FORMAT:
                raise TuningError(f"{path}: written in format {version}, and this nojit reads {FORMAT}; upgrade nojit")
            case {"format": int(version), "targets": targets} if version == FORMAT:
                return decode(Tunings, targets)
        raise ValueError("expected a format and targets")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError, SchemaError) as error:
        raise TuningError(f"{path}: not a file of tunings ({error}); restore it or remove it") from None


def write_tunings(path: Path, tunings: Tunings) -> None:
    """Replace the file at `path` with `tunings`."""
    document = {"format": FORMAT, "targets": encode(dict(sorted(tunings.items())))}
    replace_file(path, f"{_lay_out(document, levels=4)}\n".encode())


def _lay_out(value: Any, levels: int, indent: str = "") -> str:
    if not (levels and value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(key)}: {_lay_out(item, levels - 1, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
