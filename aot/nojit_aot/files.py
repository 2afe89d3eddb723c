"""Read a user's file in bounded memory, replace a file atomically, and hash plain data."""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from nojit_aot.errors import LogError

MAX_LINE_CHARACTERS = 1 << 24


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """Read the file or pipe at `path`. Raise `OSError` if it has more than `most_bytes`."""
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise OSError(errno.EFBIG, f"expected at most {most_bytes} bytes, found more", str(path))
    return content


def replace_file(path: Path, content: bytes, partial: Path | None = None) -> None:
    """Replace `path` with `content` atomically. It is first written to `partial`, which must not exist."""
    partial = partial or path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # it names the temporary file, or none
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def digest_of(*parts: object) -> str:
    """Return the SHA-256 of the `repr` of `parts`, which are plain data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[Iterator[str]]:
    """Open `path` as lines of at most `MAX_LINE_CHARACTERS`, and add its name to any `LogError` raised inside."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield iter(functools.partial(file.readline, MAX_LINE_CHARACTERS), "")
    except UnicodeDecodeError as error:
        raise LogError(f"{path}: not UTF-8 text ({error.reason}); decompress it, or save it as UTF-8") from None
    except LogError as error:
        raise LogError(f"{path}: {error}") from None


def peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the first of `lines` that is not blank, and all the lines again, since a pipe cannot be read twice."""
    for blank, line in enumerate(lines):
        if line.strip():
            return line.strip(), itertools.chain(itertools.repeat("\n", blank), [line], lines)
    return "", lines
