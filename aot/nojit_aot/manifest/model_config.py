"""Find and read a model's `config.json`."""

import json
import re
from pathlib import Path
from typing import Any

from nojit_aot.errors import ModelError, needing_extra
from nojit_aot.files import read_at_most

CONFIG_NAME = "config.json"
MAX_CONFIG_BYTES = 1 << 24


def read_config(model: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the configuration of `model`: a file, a model's folder, or a name on the Hugging Face Hub."""
    path = Path(model)
    if path.is_dir():
        path /= CONFIG_NAME
    name = path.absolute().parent.name if path.name == CONFIG_NAME else path.stem
    if not Path(model).exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and path.suffix != ".json":
        name, path = path.name, _download(model)
    try:
        config = json.loads(read_at_most(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f"expected a JSON object, found a {type(config).__name__}")
    return re.sub(r"[^a-z0-9._]+", "-", name.lower()).strip("-.") or "model", config


def _download(model: str) -> Path:
    with needing_extra("transformers"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(model, CONFIG_NAME))
    except Exception as error:  # also those of the Hub's HTTP library, which differs between its versions
        reason = " ".join(str(error).split())
        raise ModelError(f"there is no such file or folder, and downloading it from the Hub failed: {reason}") from None
