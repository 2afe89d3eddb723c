"""What an executable depends on. The builder records it, and the loader checks the machine against it."""

import hashlib
import re
from collections.abc import Mapping

import jax
import jaxlib.version

from nojit.xla import host

_FEATURES, _FLAGS = "cpu_features", "libtpu_flags"


def take(chip: str | None) -> dict[str, str]:
    """Return this machine's fingerprint for the TPU `chip`, or for its CPU if that is None."""
    versions = {"jax": jax.__version__, "jaxlib": jaxlib.version.__version__}
    if chip is None:
        return versions | {"machine": host.machine(), _FEATURES: " ".join(sorted(host.cpu_features()))}
    return versions | {"libtpu": host.libtpu_version() or "none", "chip": chip, _FLAGS: _hashed_flags()}


def without_libtpu(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Return the part of `fingerprint` that an exported module depends on."""
    return {key: value for key, value in fingerprint.items() if key not in ("libtpu", _FLAGS)}


def mismatch(built: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """Say why an executable with the fingerprint `built` cannot run on a machine with `found`, or return None."""
    if keys := [key for key in found if key not in (_FEATURES, _FLAGS) and built.get(key) != found[key]]:
        was, now = (", ".join(f"{key} {side.get(key)}" for key in keys) for side in (built, found))
        return f"built with {was}, found {now}; match the build's environment, or build again with this one"
    if missing := sorted(set(built.get(_FEATURES, "").split()) - set(found.get(_FEATURES, "").split())):
        return f"built for a CPU with {', '.join(missing)}, which this one lacks; build on a machine like this one"
    return None


def differing_flags(built: Mapping[str, str]) -> list[str]:
    """Return the names of the libtpu flags that differ between this process and the fingerprint `built`."""
    differing = set(built[_FLAGS].split()) ^ set(_hashed_flags().split()) if _FLAGS in built else set()
    return sorted({flag.partition("=")[0] for flag in differing})


def _hashed_flags() -> str:
    """List libtpu's flags, with the last value of each. Values are hashed, since one might be a secret."""
    values = {}
    for flag in filter(None, re.split(r"(?:^|\s+)(?=-)", host.libtpu_flags().strip())):
        name, value = re.split(r"[=\s]|$", flag, maxsplit=1)
        values[name] = value or "true"
    return " ".join(f"{name}={hashlib.sha256(values[name].encode()).hexdigest()[:8]}" for name in sorted(values))
