"""Find a bundle that came in a wheel from `nojit pack`."""

import os
import re
import sys
from pathlib import Path

from nojit.errors import CorruptBundleError
from nojit.format.index import INDEX_NAME

# Every wheel installs its bundle under this folder. We search `sys.path` for it, because importing
# `importlib.metadata` would take longer than the whole of `load`.
FOLDER = "nojit_bundles"


def normalize(name: str) -> str | None:
    """Return the distribution `name` as it is spelled in file names, or None if it is not a valid name."""
    if re.fullmatch(r"[a-z0-9]([\w.-]*[a-z0-9])?", name, re.ASCII | re.IGNORECASE):
        return re.sub(r"[-_.]+", "_", name).lower()
    return None


def find_bundle(path_or_name: str | os.PathLike[str]) -> Path:
    """Return the folder of a bundle, given its path or the name of an installed wheel. An existing path wins."""
    folder = Path(path_or_name)
    if not isinstance(path_or_name, str) or (folder / INDEX_NAME).exists() or not (name := normalize(path_or_name)):
        return folder
    for entry in sys.path:
        if ((installed := Path(entry, FOLDER, name)) / INDEX_NAME).exists():
            return installed
    raise CorruptBundleError(
        f"there is no {folder / INDEX_NAME}, and no wheel named {path_or_name} is installed; "
        "`nojit build` writes a bundle, and `nojit pack` its wheel"
    )
