"""Write a bundle so that a reader sees a whole old one or a whole new one, and no other file is harmed."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from nojit import CorruptBundleError, Error
from nojit.format.blobs import BLOBS, Blob, read_blob
from nojit.format.index import INDEX_NAME, Index, TargetEntry, dump_index
from nojit_aot.errors import BuildError
from nojit_aot.files import replace_file

# The blobs that are ours while a build publishes, so that the next can clear up after one that was killed.
_JOURNAL = ".nojit-journal"
_PARTIAL = ".nojit-partial"


def check_folder(folder: Path) -> set[str]:
    """Refuses a folder whose index is not ours to replace. Returns the hashes that the index names."""
    for name in (INDEX_NAME, BLOBS):
        if (folder / name).is_symlink():
            raise BuildError(f"{folder / name} is a link, which no build makes; remove it, or choose another --out")
    if not (folder / INDEX_NAME).exists():
        return set()
    try:
        return {blob.sha256 for blob in _blobs_of(Index(folder).values())}
    except Error as error:
        raise BuildError(f"{error}; remove it, or choose another --out") from None


def publish(folder: Path, targets: Mapping[str, TargetEntry], contents: Mapping[Blob, bytes]) -> str:
    """Returns the bundle's digest."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _clear_up(folder)
            try:
                _write(folder, targets, contents)
            finally:
                _clear_up(folder)
            return Index(folder).digest
    except OSError as error:
        raise BuildError(f"cannot write the bundle in {folder}: {error}") from None


def _write(folder: Path, targets: Mapping[str, TargetEntry], contents: Mapping[Blob, bytes]) -> None:
    old = check_folder(folder)
    missing = [blob for blob in _blobs_of(targets.values()) if not _is_whole(folder, blob)]
    for blob in missing:
        if blob.sha256 not in old and os.path.lexists(folder / blob.path):
            raise BuildError(f"{folder / blob.path} is in the way and is not ours; remove it, or choose another --out")
    (folder / BLOBS).mkdir(exist_ok=True)
    _replace(folder, _JOURNAL, "\n".join(old | {blob.sha256 for blob in missing}).encode())
    _sync(folder)
    for blob in missing:
        _replace(folder, blob.path, contents[blob])
    _sync(folder / BLOBS)
    index = dump_index(targets)
    if not (old and (folder / INDEX_NAME).read_bytes() == index):
        _replace(folder, INDEX_NAME, index)
        _sync(folder)


def _clear_up(folder: Path) -> None:
    """Removes the journal's blobs that the index, old or new, does not name."""
    (folder / _PARTIAL).unlink(missing_ok=True)
    if (journal := folder / _JOURNAL).exists():
        for stale in set(re.findall(r"[0-9a-f]{64}", journal.read_text("latin-1"))) - check_folder(folder):
            (folder / BLOBS / stale).unlink(missing_ok=True)
        journal.unlink()


def _blobs_of(targets: Iterable[TargetEntry]) -> set[Blob]:
    return {blob for target in targets for blob in target.blobs()}


def _is_whole(folder: Path, blob: Blob) -> bool:
    try:
        read_blob(folder, blob)
    except CorruptBundleError:
        return False
    return True


def _replace(folder: Path, name: str, content: bytes) -> None:
    replace_file(folder / name, content, folder / _PARTIAL)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    with _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder itself is locked, so no lock file is shipped, and a killed build leaves no lock behind."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
