"""A file of JSON lines to which any number of processes append what they observe. A kill loses no finished line."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nojit.format.schema import encode


def append(path: Path, record: Any) -> None:
    """Add an `Observation`, or a dict with a note for the summary."""
    text = line(record)
    with locked(path), path.open("a", encoding="ascii") as file:
        file.write(text)


def line(record: Any) -> str:
    """Return the text of `record`. It starts a new line, in case the last one was cut short."""
    return "\n" + json.dumps(encode(record), separators=(",", ":")) + "\n"


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep others from appending to the journal. Its folder is locked, since the file is removed once it is merged."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # a process that was forked meanwhile shares the descriptor
        os.close(folder)
