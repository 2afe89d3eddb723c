"""Step logs: traffic with one batch on each line, in a format that a package of ops defines."""

import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from nojit_aot.errors import LogError
from nojit_aot.files import open_log, peek

ENTRY_POINT_GROUP = "nojit.step_logs"


@dataclass(frozen=True)
class StepLog:
    """A format of step log, which `nojit plan` and `nojit tune` find by the entry point group `nojit.step_logs`."""

    # The keys of each line's JSON object. A log whose first line has one of them is of this format.
    keys: tuple[str, ...]
    # Parses lines into the steps that `Tuner.batches` takes. It raises `LogError` for a bad line.
    parse: Callable[[Iterable[str]], Iterator[Any]]
    # (steps, **units) -> for each axis, the number of steps of each size.
    count: Callable[..., dict[str, Counter[int]]]
    # The manifest keys that `count` needs, with their defaults. Each is an option of `nojit plan`.
    units: Mapping[str, int]

    def read(self, path: str | os.PathLike[str]) -> Iterator[Any]:
        """Stream the steps of the file at `path`."""
        with open_log(Path(path)) as lines:
            yield from self.parse(lines)


@functools.cache
def step_logs() -> list[StepLog]:
    """Return the installed formats."""
    return [entry.load() for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)]


def format_of(line: str) -> StepLog | None:
    """Return the format that has a top-level key of the JSON object at the start of `line`, if any does."""
    try:
        step, _ = json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return None
    return next((log for log in step_logs() if isinstance(step, dict) and step.keys() & log.keys), None)


def describe_keys() -> str:
    """List the keys of each format's steps, for an error message."""
    return ", or with ".join(" and ".join(log.keys) for log in step_logs())


def read_steps(path: Path) -> Iterator[Any]:
    """Stream the steps of the file at `path`, which may have any installed format."""
    with open_log(path) as lines:
        first, lines = peek(lines)
        if (log := format_of(first)) is None:
            raise LogError(f"expected steps, found none; each is a line of JSON with {describe_keys()}")
        yield from log.parse(lines)
