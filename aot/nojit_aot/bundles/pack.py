"""`nojit pack`: write a bundle as a wheel, in the Python Packaging Authority's binary distribution format."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from nojit.format.blobs import read_blob
from nojit.format.index import INDEX_NAME, Index, TargetEntry, dump_index
from nojit.format.schema import suggest
from nojit.installed import FOLDER, normalize
from nojit.runtime import platform_of
from nojit_aot.backends import backend_of
from nojit_aot.errors import BuildError
from nojit_aot.files import replace_file

_WHEEL = "Wheel-Version: 1.0\nGenerator: nojit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Wheel:
    """A wheel that `pack` has written."""

    path: Path
    name: str
    digest: str
    requirements: list[str]
    # The targets that `load` refuses without `allow_compile`.
    lowered_only: list[str]


def pack(
    folder: Path, out: Path, name: str | None = None, version: str | None = None, wanted: Collection[str] = ()
) -> Wheel:
    """Write the bundle in `folder` as a wheel in the folder `out`.

    Args:
        name: the distribution's name. By default it comes from the manifest's.
        version: by default it comes from the bundle's digest.
        wanted: the targets or platforms to pack. By default, all.
    """
    index = Index(folder)
    targets = _select(index, wanted)
    files = {INDEX_NAME: dump_index(targets)}
    files |= {blob.path: read_blob(folder, blob) for entry in targets.values() for blob in entry.blobs()}
    digest = hashlib.sha256(files[INDEX_NAME]).hexdigest()
    name = name or _default_name(targets)
    # pip does not install a version that it already has, so by default each bundle has its own.
    version = version or f"0+sha{digest[:12]}"
    if (stem := normalize(name)) in (None, "nojit"):
        raise BuildError(f"--name: expected letters, digits and dashes, and not nojit itself; found {name!r}")
    if not _is_normal_version(version):
        raise BuildError(f"--version: expected one such as 1.2.0, 2.0rc1 or 1.0+h100; found {version!r}")
    needs, info = requirements(targets), f"{stem}-{version}.dist-info"
    members = {f"{FOLDER}/{stem}/{path}": files[path] for path in sorted(files)}
    members |= {f"{info}/METADATA": _metadata(name, version, digest, needs), f"{info}/WHEEL": _WHEEL.encode()}
    members[f"{info}/RECORD"] = _record(members, f"{info}/RECORD")
    path = out / f"{stem}-{version}-py3-none-any.whl"
    out.mkdir(parents=True, exist_ok=True)
    replace_file(path, _zip(members))
    lowered = [target for target, entry in targets.items() if entry.is_lowered_only()]
    return Wheel(path, name, f"sha256:{digest}", needs, lowered)


def requirements(targets: Mapping[str, TargetEntry]) -> list[str]:
    """Return the pip requirements of a wheel with these `targets`."""
    pins = {pin for target, entry in targets.items() for pin in backend_of(platform_of(target)).requirements(entry)}
    versions = {entry.recorded.toolchain.triton for entry in targets.values() if entry.recorded}
    pins |= {f"triton=={version}" for version in versions}
    extra = "[jax]" * any(pin.startswith("jax") for pin in pins)
    return [f"nojit{extra}>={metadata.version('nojit')}", *sorted(pins)]


def _is_normal_version(text: str) -> bool:
    """Tell whether a wheel's file name can hold this version: it must be in normal form, with no epoch."""
    try:
        return str(Version(text)) == text and "!" not in text
    except InvalidVersion:
        return False


def _select(index: Index, wanted: Collection[str]) -> dict[str, TargetEntry]:
    for target in wanted:
        if target not in (known := [*index, *dict.fromkeys(map(platform_of, index))]):
            raise BuildError(f"--target: the bundle has no {target!r}; {suggest(target, known)}")
    return {target: index[target] for target in index if not wanted or {target, platform_of(target)} & {*wanted}}


def _default_name(targets: Mapping[str, TargetEntry]) -> str:
    manifests = {op.partition("/")[0] for entry in targets.values() for op in entry.ops}
    stem = manifests.pop() if len(manifests) == 1 else ""
    return f"{stem}-kernels" if normalize(stem) else "nojit-artifacts"


def _metadata(name: str, version: str, digest: str, needs: list[str]) -> bytes:
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Summary: The nojit bundle sha256:{digest}", *(f"Requires-Dist: {need}" for need in needs)]
    return "".join(f"{field}\n" for field in fields).encode()


def _record(members: Mapping[str, bytes], own_path: str) -> bytes:
    def line(path: str, content: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        return f"{path},sha256={digest},{len(content)}\n"

    return "".join([*map(line, members, members.values()), f"{own_path},,\n"]).encode()


def _zip(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in members.items():
            member = zipfile.ZipInfo(path)  # dated 1980, so that the same bundle gives the same bytes
            member.external_attr = 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
