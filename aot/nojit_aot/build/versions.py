"""Name the versions of the software that builds a target. They hold no paths or times, so digests stay reproducible."""

import functools
from collections.abc import Iterable
from importlib import metadata

from nojit_aot.authoring.op import ENTRY_POINT_GROUP
from nojit_aot.authoring.targets import Target
from nojit_aot.backends import backend_of
from nojit_aot.spec import OpSpec

UNKNOWN = "unknown"


def built_with(target: Target, specs: Iterable[OpSpec]) -> dict[str, str]:
    """Return the versions of nojit, of the compilers of `target`, and of the packages that hold the ops of `specs`."""
    versions = {name: _version(name) for name in ("nojit", *backend_of(target.platform).compilers)}
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    # Finding who owns a module reads every installed package's files, which an entry point spares.
    owners = {entry.module.partition(".")[0]: [entry.dist.name] for entry in entry_points if entry.dist}
    installed = functools.cache(metadata.packages_distributions)
    modules = {name for spec in specs if spec.target == target for name in (*spec.packages(), *spec.op.sources)}
    for module in modules - {"nojit_aot"}:  # `jax_step` wraps a function in one of nojit's
        owned_by = owners.get(module) or installed().get(module, [])
        # A loose module may have the name of a package that it has nothing to do with.
        versions |= {name: _version(name) for name in owned_by} or {module: UNKNOWN}
    return dict(sorted(versions.items()))


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return UNKNOWN
