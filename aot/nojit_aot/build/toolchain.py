"""Identify what an artifact depends on besides its op: the compilers, their settings, and nojit's own source."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np

from nojit_aot.backends import backend_of
from nojit_aot.files import digest_of

ABSENT = "absent"

# These variables say where files go or which devices run, or the builder overrides them.
_HARMLESS_VARIABLES = (
    *("TRITON_CACHE_", "TRITON_HOME", "TRITON_INTERPRET", "TRITON_DISABLE_LINE_INFO", "TRITON_DUMP_DIR"),
    *("JAX_PLATFORM", "JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_", "JAX_PERSISTENT_CACHE_", "JAX_LOG"),
)
# The folders of nojit whose code no job of a build runs.
UNUSED_BY_JOBS = ("nojit/transformers", *(f"nojit_aot/{name}" for name in ("buckets", "bundles", "cli", "verify")))


class Toolchain:
    """The toolchain under an `environment`. It caches what it finds, so use a new instance for each build."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        importlib.invalidate_caches()
        self.environment = dict(environment)
        self.facts = functools.cache(self._facts)
        self.sources = functools.cache(source_digests)

    def settings(self, platform: str) -> dict[str, str]:
        """Return the variables that steer the platform's compiler. Values are hashed, since one might be a secret."""
        prefixes = backend_of(platform).compiler_variables
        return {
            f"${name}": _setting_digest(name, value)[:16]
            for name, value in sorted(self.environment.items())
            if name.startswith(prefixes) and not name.startswith(_HARMLESS_VARIABLES)
        }

    def _facts(self, platform: str) -> dict[str, str]:
        """Return all that the platform's artifacts depend on, whatever the op."""
        backend = backend_of(platform)
        facts = {"python": f"{sys.version_info.major}.{sys.version_info.minor}", "numpy": np.__version__}
        facts |= self.sources(("nojit", "nojit_aot")) | {name: _compiler_identity(name) for name in backend.compilers}
        return facts | backend.machine_facts(platform) | self.settings(platform)


def source_digests(packages: Iterable[str]) -> dict[str, str]:
    """Hash the Python files of each top-level package or module, without importing it."""
    return {f"the source of {name}": _source_digest(name) for name in packages}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Describe how the facts `theirs` differ from `ours`. The text is empty if they do not."""
    pairs = ((name, ours.get(name, ABSENT), theirs.get(name, ABSENT)) for name in sorted({*ours, *theirs}))
    return "; ".join(
        f"{name} is {there[:40]} there and {here[:40]} here" for name, here, there in pairs if here != there
    )


def _files(package: str) -> dict[str, Path]:
    """Find a package's files, by names that are the same in every checkout."""
    # Not `importlib.util.find_spec`, which answers from `sys.modules`, where a worker would look at `sys.path`.
    if (spec := next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)) is None:
        return {}
    files = {package: Path(spec.origin)} if spec.origin and not spec.submodule_search_locations else {}
    for root in spec.submodule_search_locations or ():
        for folder, folders, names in os.walk(root, followlinks=True):
            folders[:] = set(folders) - {"__pycache__"}
            files |= {f"{package}{folder.removeprefix(root)}/{name}": Path(folder, name) for name in names}
    if archive := getattr(spec.loader, "archive", None):  # it was imported from a zip file
        return {package: Path(archive)}
    return files


def _source_digest(package: str) -> str:
    files = {name: file for name, file in _files(package).items() if name == package or name.endswith(".py")}
    contents = [(name, _file_digest(files[name])) for name in sorted(files) if not name.startswith(UNUSED_BY_JOBS)]
    return digest_of(contents)[:16] if contents else ABSENT


def _compiler_identity(package: str) -> str:
    """Identify a compiler by its version and the size of each file, since reading it all would take seconds."""
    if not (files := _files(package)):
        return ABSENT
    version = "of unknown version"
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version(package)
    sizes = sorted((name, file.stat().st_size) for name, file in files.items())
    return f"{version} ({digest_of(sizes, _file_digest(files.get(f'{package}/__init__.py', Path())))[:16]})"


def _setting_digest(name: str, value: str) -> str:
    """Hash a variable's value. For one such as TRITON_PTXAS_PATH, hash the file that it names instead."""
    content = _file_digest(Path(value)) if name.endswith("_PATH") else ABSENT
    return digest_of(value) if content == ABSENT else content


def _file_digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ABSENT
    except OSError:
        return ABSENT
