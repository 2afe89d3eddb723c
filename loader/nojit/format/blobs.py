"""Blobs: the files of a bundle other than its index. Each is named by its SHA-256."""

import hashlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nojit.errors import CorruptBundleError

BLOBS = "blobs"


def _hex_digest(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("expected a SHA-256 of 64 hexadecimal digits")
    return text


def _file_size(count: int) -> int:
    if not 0 <= count < 2**63:
        raise ValueError("expected the size of a file")
    return count


@dataclass(frozen=True)
class Blob:
    """The hash and size of a file, by which the index refers to it."""

    sha256: Annotated[str, _hex_digest]
    bytes: Annotated[int, _file_size]

    @property
    def path(self) -> str:
        """The file's path, relative to the bundle's folder."""
        return f"{BLOBS}/{self.sha256}"


def describe(content: bytes) -> Blob:
    """Return the `Blob` of a file with this `content`."""
    return Blob(hashlib.sha256(content).hexdigest(), len(content))


def read_file(path: Path, most_bytes: int) -> tuple[bytes, os.stat_result]:
    """Return the content and status of `path`. Refuse a file over `most_bytes`, or a pipe or device, which may hang."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                problem = "not a regular file"
            elif status.st_size > most_bytes:
                problem = f"expected at most {most_bytes} bytes, found {status.st_size}"
            else:
                return file.read(), status
    except OSError as error:
        problem = str(error.strerror)
    raise CorruptBundleError(f"{path}: {problem}; run `nojit build`, or copy the bundle again")


def read_blob(folder: Path, blob: Blob) -> bytes:
    """Read `blob` from the bundle in `folder`, and check its size and hash."""
    content, _ = read_file(path := folder / blob.path, blob.bytes)
    if (found := describe(content)) != blob:
        raise CorruptBundleError(
            f"{path}: expected {blob.bytes} bytes with the SHA-256 in its name, found {found.bytes} bytes with "
            f"{found.sha256}; build or copy the bundle again"
        )
    return content
