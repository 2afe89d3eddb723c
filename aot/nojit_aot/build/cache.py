"""The build cache: bytes by key, in a folder or at any fsspec URL. A cache that fails never fails a build."""

import contextlib
import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nojit_aot.errors import BuildError, needing_extra
from nojit_aot.redaction import describe_error, redact_library_logs, redact_url

# How long a request may take. The first is small. A later one may move a large entry over a slow link.
FIRST_REQUEST_SECONDS, LATER_REQUEST_SECONDS = 15.0, 60.0

_ENTRY = re.compile(r"[0-9a-f]{64}\.nojit")
_CHECKSUM_BYTES = 32

_log = logging.getLogger(__name__)
T = TypeVar("T")


class Entry(NamedTuple):
    last_used: float
    bytes: int
    path: str


def default_location() -> str:
    """Return the folder to use when `--cache` is not given."""
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nojit"))


class Store:
    """The cache at a location, or no cache for None.

    Each entry starts with a checksum of its key and content. A half-written or damaged one is thus a miss, and builds
    need no lock.
    """

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self._location, self._timeout = os.fspath(location or ""), FIRST_REQUEST_SECONDS
        self._enabled = set() if location is None else {"read", "write"}
        self._lock, self._read_was_denied = threading.Lock(), False
        if location is not None:
            with self._disabling_on_error("read", "write"):
                self._files, self._root = _with_timeout(self._timeout, _open, self._location)

    def get(self, key: str) -> bytes | None:
        """Return the content that is stored under `key`, or None."""
        return self._request("read", self._read, key)

    def put(self, key: str, content: bytes) -> None:
        """Store `content` under `key`."""
        if self._request("write", self._write, key, content) and self._read_was_denied:
            # This entry exists, so if reading it is denied too, the earlier denial was not just a miss.
            self._request("read", self._files.info, self._path(key))
            self._read_was_denied = False

    def _read(self, key: str) -> bytes | None:
        try:
            entry: bytes = self._files.cat_file(path := self._path(key))
        except FileNotFoundError:
            return None
        except PermissionError:  # S3 answers a miss with 403 if the caller may not list the bucket
            self._read_was_denied = True
            return None
        if entry[:_CHECKSUM_BYTES] != _checksum(key, content := entry[_CHECKSUM_BYTES:]):
            return None
        if getattr(self._files, "local_file", False):
            with contextlib.suppress(OSError):
                os.utime(path)  # pruning removes the least recently used
        return content

    def _write(self, key: str, content: bytes) -> bool:
        if not self._files.async_impl:  # the asynchronous file systems are object stores, which have no folders
            self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(self._path(key), _checksum(key, content) + content)
        return True

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}.nojit"

    def _request(self, action: str, function: Callable[..., T], *arguments: Any) -> T | None:
        if action in self._enabled:
            with self._disabling_on_error(action):
                result = _with_timeout(self._timeout, function, *arguments)
                self._timeout = LATER_REQUEST_SECONDS
                return result
        return None

    @contextlib.contextmanager
    def _disabling_on_error(self, *actions: str) -> Iterator[None]:
        """Warn and disable `actions` at their first error. A timeout disables all, so a dead server costs one wait."""
        try:
            yield
        except Exception as error:  # each file system has its own exceptions
            with self._lock:
                lost = sorted(self._enabled if isinstance(error, TimeoutError) else self._enabled & set(actions))
                self._enabled -= set(lost)
            if lost:
                _log.warning("%s; building without it", _describe_failure(" or ".join(lost), self._location, error))


def prune(location: str, keep_days: float, keep_bytes: float) -> tuple[list[Entry], list[Entry]]:
    """Remove the entries at `location` that are older than `keep_days`, and the oldest of those past `keep_bytes`.

    Return the entries kept and the entries removed. No other file is touched.
    """
    kept, removed, size = list[Entry](), list[Entry](), 0
    try:
        files, root = _with_timeout(FIRST_REQUEST_SECONDS, _open, location)
        for entry in sorted(_entries(files, root), reverse=True):
            size += entry.bytes
            expired = size > keep_bytes or time.time() - entry.last_used >= keep_days * 86400
            (removed if expired else kept).append(entry)
        for entry in removed:
            with contextlib.suppress(FileNotFoundError):
                files.rm_file(entry.path)
    except Exception as error:
        raise BuildError(_describe_failure("prune", location, error)) from None
    return kept, removed


def _entries(files: Any, root: str) -> Iterator[Entry]:
    for found in files.ls(root, detail=True) if _with_timeout(FIRST_REQUEST_SECONDS, files.exists, root) else ():
        if found["type"] == "file" and _ENTRY.fullmatch(Path(found["name"]).name):
            with contextlib.suppress(FileNotFoundError):
                yield Entry(files.modified(found["name"]).timestamp(), found["size"], found["name"])


def _open(location: str) -> tuple[Any, str]:
    with needing_extra("build"):
        import fsspec
    redact_library_logs(location)
    files, root = fsspec.url_to_fs(location)
    return files, root


def _with_timeout(seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a daemon thread. fsspec has no common timeout, and an executor's thread would block exit."""
    outcome = Future[T]()

    def call() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _describe_failure(action: str, location: str, error: Exception) -> str:
    cause = error if isinstance(error, BuildError) else describe_error(error, location)
    return f"cannot {action} the cache at {redact_url(location)} ({cause})"
