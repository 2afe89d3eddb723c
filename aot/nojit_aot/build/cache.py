"""Bytes by key, in a folder or at any fsspec URL. A fault of the store is a miss, and never an error."""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nojit_aot.errors import BuildError, needing_extra

_ENTRY = re.compile(r"[0-9a-f]{64}\.nojit")
_SEAL_BYTES = 32

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    last_used: float
    bytes: int
    path: str


def default_location() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nojit"))


class Store:
    """An entry is sealed with its key, so one that is torn, damaged or misplaced is not used. No lock is needed."""

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self._location = location
        self._able = {"read": location is not None, "write": location is not None}
        with self._tolerating("read", "write"):
            if location is not None:
                self._files, self._root = _open(location)

    def get(self, key: str) -> bytes | None:
        if not self._able["read"]:
            return None
        with self._tolerating("read"), contextlib.suppress(FileNotFoundError):
            entry: bytes = self._files.cat_file(path := self._path(key))
            if entry[:_SEAL_BYTES] == _seal(key, content := entry[_SEAL_BYTES:]):
                if getattr(self._files, "local_file", False):
                    with contextlib.suppress(OSError):
                        os.utime(path)  # pruning goes by last use
                return content
        return None

    def put(self, key: str, content: bytes) -> None:
        if self._able["write"]:
            with self._tolerating("write"):
                if not self._files.async_impl:  # the asynchronous ones are object stores, which have no folders
                    self._files.makedirs(self._root, exist_ok=True)
                self._files.pipe_file(self._path(key), _seal(key, content) + content)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}.nojit"

    @contextlib.contextmanager
    def _tolerating(self, *actions: str) -> Iterator[None]:
        """Gives up at the first fault, so that a dead server costs one timeout."""
        try:
            yield
        except Exception as error:  # each file system has its own
            if any(self._able[action] for action in actions):
                self._able |= dict.fromkeys(actions, False)
                _log.warning("%s; building without it", _fault(" or ".join(actions), self._location, error))


def prune(location: str, keep_days: float, keep_bytes: float) -> tuple[list[Entry], list[Entry]]:
    """Keeps the entries that were used last, and touches no other file. Returns those kept and those removed."""
    kept, removed, size = list[Entry](), list[Entry](), 0
    try:
        files, root = _open(location)
        for entry in sorted(_entries(files, root), reverse=True):
            size += entry.bytes
            fits = size <= keep_bytes and time.time() - entry.last_used < keep_days * 86400
            (kept if fits else removed).append(entry)
        for entry in removed:
            with contextlib.suppress(FileNotFoundError):
                files.rm_file(entry.path)
    except Exception as error:
        raise BuildError(_fault("prune", location, error)) from None
    return kept, removed


def _entries(files: Any, root: str) -> Iterator[Entry]:
    for found in files.ls(root, detail=True) if files.exists(root) else ():
        if found["type"] == "file" and _ENTRY.fullmatch(Path(found["name"]).name):
            with contextlib.suppress(FileNotFoundError):
                yield Entry(files.modified(found["name"]).timestamp(), found["size"], found["name"])


def _open(location: str | os.PathLike[str]) -> tuple[Any, str]:
    with needing_extra("build"):
        import fsspec
    files, root = fsspec.url_to_fs(os.fspath(location))
    return files, root


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _fault(action: str, location: object, error: Exception) -> str:
    """A URL may hold a password or a signature, and this goes to CI logs."""
    cause = error if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
    message = f"cannot {action} the cache at {location} ({cause})"
    return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", message)
