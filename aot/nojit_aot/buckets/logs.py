"""Stream any kind of log into counts of sizes."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nojit import stats
from nojit.format.schema import suggest
from nojit_aot.authoring import step_logs
from nojit_aot.buckets.table import count_columns
from nojit_aot.errors import LogError
from nojit_aot.files import MAX_LINE_CHARACTERS, open_log, peek
from nojit_aot.spec import short_name

# For each axis, the number of calls of each size.
Counts = dict[str, Counter[int]]


@dataclass(frozen=True)
class Traffic:
    counts: Counts
    # The ops whose saved stats were counted.
    ops: tuple[str, ...] = ()
    # The manifest keys that sizes were counted with, where the log has such keys; see `StepLog.units`.
    units: dict[str, Any] = field(default_factory=dict)


def default_units() -> dict[str, int]:
    """Return the units of every installed format of step log."""
    return {key: value for log in step_logs.step_logs() for key, value in log.units.items()}


def read_logs(
    paths: Sequence[Path], op: str | None, units: Mapping[str, int], ignored: Collection[str] = ()
) -> Traffic:
    """Add up the logs at `paths`. `op` picks from stats, `units` are for step logs, and `ignored` are CSV columns."""
    total, *others = logs = [_read_log(path, op, units, ignored) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        if _describe(other) != _describe(total):
            raise LogError(f"{path}: expected {_describe(total)}, as in {paths[0]}; found {_describe(other)}")
        for axis, counts in other.counts.items():
            total.counts[axis].update(counts)
    if not any(total.counts.values()):
        raise LogError(f"{paths[0]}: there is no call in it")
    return replace(total, ops=tuple(dict.fromkeys(name for log in logs for name in log.ops)))


def _describe(traffic: Traffic) -> str:
    units = "".join(f" with {key} = {value}" for key, value in traffic.units.items())
    return f"the axes {', '.join(sorted(traffic.counts))}{units}"


def _read_log(path: Path, op: str | None, units: Mapping[str, int], ignored: Collection[str]) -> Traffic:
    with open_log(path) as lines:
        first, lines = peek(lines)
        if not first:
            raise LogError("the file is empty")
        if first.startswith("["):
            raise LogError(f"expected one JSON object with {step_logs.describe_keys()} a line, found a list")
        if not first.startswith("{"):
            return Traffic(count_columns(lines, ignored))
        if log := step_logs.format_of(first):
            used = {key: units.get(key, default) for key, default in log.units.items()}
            return Traffic(log.count(log.parse(lines), **used), units=used)
        return _read_stats(lines, op)


def _read_stats(lines: Iterable[str], op: str | None) -> Traffic:
    match _read_json(lines):
        case {"format": int(version)} if version > stats.FORMAT:
            raise LogError(f"saved in format {version}, and this nojit reads up to {stats.FORMAT}; upgrade nojit")
        case {"format": stats.FORMAT, "ops": dict(ops)}:
            name = _choose_op(ops, op)
            match ops[name]:
                case {"sizes": dict(sizes), "params": dict(params)}:
                    counts = {axis: _read_pairs(f"ops.{name}.sizes.{axis}", pairs) for axis, pairs in sizes.items()}
                    return Traffic(counts, (name,), {key: params[key] for key in default_units() if key in params})
    raise LogError(f"expected the JSON of bundle.stats(), or steps with {step_logs.describe_keys()}; found other JSON")


def _read_json(lines: Iterable[str]) -> Any:
    expected = f"expected the JSON of one bundle.stats(), or one step with {step_logs.describe_keys()} a line"
    parts, length = [], 0
    for line in lines:
        parts.append(line)
        if (length := length + len(line)) > MAX_LINE_CHARACTERS:
            raise LogError(f"{expected}; found other text, of more than {MAX_LINE_CHARACTERS} characters")
    try:
        return json.loads("".join(parts))
    except (ValueError, RecursionError) as error:
        raise LogError(f"{expected}; {error}") from None


def _choose_op(ops: dict[str, Any], wanted: str | None) -> str:
    if wanted is None:
        names = [name for name, op in ops.items() if not isinstance(op, dict) or op.get("hits") or op.get("misses")]
    else:
        names = [name for name in ops if wanted in (name, short_name(name))]
    if len(names) > 1:
        raise LogError(f"it records {', '.join(names)}; choose one with --op")
    if not names:
        raise LogError(f"it has no op {wanted!r}; {suggest(wanted, ops)}" if wanted else "no op was called")
    return names[0]


def _read_pairs(key: str, pairs: object) -> Counter[int]:
    counts = Counter[int]()
    for pair in pairs if isinstance(pairs, list) else [None]:
        match pair:
            case [int(size), int(calls)] if size >= 0 and calls > 0:
                counts[size] += calls
            case _:
                raise LogError(f"{key}: expected a list of [size, calls], found {pair}")
    return counts
