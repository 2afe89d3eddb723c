"""Write a bundle so that a reader sees either all of the old one or all of the new one. No other file is changed."""

import contextlib
import fcntl
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from nojit import CorruptBundleError, Error
from nojit.format.blobs import BLOBS, Blob, read_blob
from nojit.format.index import INDEX_NAME, Index, TargetEntry, dump_index
from nojit.format.schema import SchemaError, decode
from nojit_aot.errors import BuildError
from nojit_aot.files import replace_file

# Lists the blobs that builds wrote here, so that the next build can remove them even after a kill or a lost index.
_JOURNAL = ".nojit-journal"
_PARTIAL = ".nojit-partial"


def check_folder(folder: Path) -> set[str]:
    """Return the hashes of the blobs that the index in `folder` names. Raise if a build must not replace it."""
    for name in (INDEX_NAME, BLOBS):
        if (folder / name).is_symlink():
            raise BuildError(f"{folder / name} is a link, which no build makes; remove it, or choose another --out")
    if not (folder / INDEX_NAME).exists():
        return set()
    try:
        return set(_blob_hashes(folder, Index(folder).digest))
    except Error as error:
        # Without a journal, no later build could tell that the blobs are a bundle's.
        unlisted = (folder / BLOBS).is_dir() and not (folder / _JOURNAL).exists()
        also = f" and its blobs in {folder / BLOBS}" if unlisted else ""
        raise BuildError(f"{error}; remove it{also}, or choose another --out") from None


def publish(folder: Path, targets: Mapping[str, TargetEntry], contents: Mapping[Blob, bytes]) -> str:
    """Write the index of `targets`, and their blobs from `contents`, into `folder`. Return the bundle's digest."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _remove_stale_blobs(folder)
            try:
                _write(folder, targets, contents)
            finally:
                _remove_stale_blobs(folder)
            return Index(folder).digest
    except OSError as error:
        raise BuildError(f"cannot write the bundle in {folder}: {error}") from None


def _write(folder: Path, targets: Mapping[str, TargetEntry], contents: Mapping[Blob, bytes]) -> None:
    old, index = check_folder(folder), dump_index(targets)
    is_new = not (folder / INDEX_NAME).exists() or (folder / INDEX_NAME).read_bytes() != index
    if is_new:
        _check_readable(index)
    missing = [blob for blob in _blobs_of(targets.values()) if not _is_intact(folder, blob)]
    for blob in missing:
        if blob.sha256 not in old and os.path.lexists(folder / blob.path):
            raise BuildError(f"{folder / blob.path} is in the way, and no build wrote it; remove it, or change --out")
    (folder / BLOBS).mkdir(exist_ok=True)
    _write_journal(folder, old | {blob.sha256 for blob in missing})
    _sync(folder)
    for blob in missing:
        _replace(folder, blob.path, contents[blob])
    _sync(folder / BLOBS)
    if is_new:
        _replace(folder, INDEX_NAME, index)
        _sync(folder)


def _check_readable(index: bytes) -> None:
    """Keep an `index` that the loader would refuse from replacing a good one."""
    try:
        decode(dict[str, TargetEntry], json.loads(index)["targets"])
    except SchemaError as error:
        raise BuildError(f"the loader would refuse this bundle, so it was not written: {error}") from None


def _remove_stale_blobs(folder: Path) -> None:
    """Remove the journal's blobs that the index, old or new, does not name."""
    (folder / _PARTIAL).unlink(missing_ok=True)
    if (journal := folder / _JOURNAL).exists():
        listed, in_use = set(re.findall(r"[0-9a-f]{64}", journal.read_text("latin-1"))), check_folder(folder)
        for stale in listed - in_use:
            (folder / BLOBS / stale).unlink(missing_ok=True)
        if not in_use:
            journal.unlink()
        elif listed != in_use:
            _write_journal(folder, in_use)


def _write_journal(folder: Path, hashes: set[str]) -> None:
    _replace(folder, _JOURNAL, "\n".join(sorted(hashes)).encode())


@functools.lru_cache(maxsize=1)
def _blob_hashes(folder: Path, digest: str) -> frozenset[str]:
    """Return the hashes that the index with this `digest` names. A build asks several times, and decoding is slow."""
    return frozenset(blob.sha256 for blob in _blobs_of(Index(folder).values()))


def _blobs_of(targets: Iterable[TargetEntry]) -> set[Blob]:
    return {blob for target in targets for blob in target.blobs()}


def _is_intact(folder: Path, blob: Blob) -> bool:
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
    """Lock the folder itself, so that no lock file is shipped, and a killed build leaves no lock behind."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
