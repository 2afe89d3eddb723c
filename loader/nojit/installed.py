"""Find a bundle that came in a wheel from `nojit pack`."""

import os
import re
import sys
from pathlib import Path

from nojit.errors import CorruptBundleError
from nojit.format.index import INDEX_NAME

# Wheels share this folder, and hold no code. `importlib.metadata` alone would take longer than a load.
FOLDER = "nojit_bundles"


def normalize(name: str) -> str | None:
    """A distribution's name as it stands in file names, or None if it is not a valid one."""
    if re.fullmatch(r"[a-z0-9]([\w.-]*[a-z0-9])?", name, re.ASCII | re.IGNORECASE):
        return re.sub(r"[-_.]+", "_", name).lower()
    return None


def find_bundle(path_or_name: str | os.PathLike[str]) -> Path:
    """A string may also be the name of a wheel, unless a bundle's folder here has that name."""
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
