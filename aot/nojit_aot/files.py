"""Read a user's file in bounded memory, and write one that is at all times whole."""

import errno
import os
import secrets
from pathlib import Path


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """A pipe will do too. More than that is an `OSError`, like any other fault of a file."""
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise OSError(errno.EFBIG, f"expected at most {most_bytes} bytes, found more", str(path))
    return content


def replace_file(path: Path, content: bytes, partial: Path | None = None) -> None:
    """The content is first written to `partial`, which must not exist."""
    partial = partial or path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
