"""What an executable depends on. The builder records it, and the loader checks the machine against it."""

from collections.abc import Mapping

import jax
import jaxlib.version

from nojit.xla import host

_FEATURES = "cpu_features"


def take(chip: str | None) -> dict[str, str]:
    """Return this machine's fingerprint for the TPU `chip`, or for its CPU if that is None."""
    versions = {"jax": jax.__version__, "jaxlib": jaxlib.version.__version__}
    if chip is None:
        return versions | {"machine": host.machine(), _FEATURES: " ".join(sorted(host.cpu_features()))}
    return versions | {"libtpu": host.libtpu_version() or "none", "chip": chip}


def mismatch(built: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """Say why an executable with the fingerprint `built` cannot run on a machine with `found`, or return None."""
    if keys := [key for key in found if key != _FEATURES and built.get(key) != found[key]]:
        was, now = (", ".join(f"{key} {side.get(key)}" for key in keys) for side in (built, found))
        return f"built with {was}, found {now}; match the build's environment, or build again with this one"
    if missing := sorted(set(built.get(_FEATURES, "").split()) - set(found.get(_FEATURES, "").split())):
        return f"built for a CPU with {', '.join(missing)}, which this one lacks; build on a machine like this one"
    return None
