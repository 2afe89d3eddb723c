"""How `nojit record` and `nojit run` reach every Python process of a command.

They put this folder on PYTHONPATH, and their settings in a variable. Python imports `sitecustomize` from here as it
starts, which calls `start` once the program has imported Triton.
"""

import atexit
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from nojit.errors import IncompatibleBundleError

VARIABLE = "NOJIT_TRITON"

# In a process of `nojit run`, once it has imported Triton: its `TritonServing`.
serving: Any = None


def environment(**settings: Any) -> dict[str, str]:
    """Return the environment for a command whose processes should call `start(**settings)`."""
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), VARIABLE: json.dumps(settings)}


def start(record: str | None = None, known_choices: str | None = None, **serve: Any) -> None:
    """Record into the journal `record`, or else serve. This must not start CUDA, since the process may yet fork."""
    import logging

    from nojit.log import logger

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("nojit: %(message)s"))
    handler.setLevel(logging.WARNING)
    # A program that configures logging shows the messages itself.
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    logger.addHandler(handler)
    try:
        _record(record, known_choices) if record else _serve(**serve)
    except (ImportError, AttributeError) as error:
        # An ImportError from `import triton` would make many programs go on without Triton.
        found = getattr(sys.modules["triton"], "__version__", "of an unknown version")
        raise IncompatibleBundleError(
            f"nojit cannot record or serve kernels with Triton {found} ({error}); it works with 3.6, 3.8 and 3.9, "
            "and a bundle needs the one that `nojit inspect` names"
        ) from error


def _record(journal: str, known_choices: str | None) -> None:
    from nojit.format.recorded import Choice
    from nojit.format.schema import decode
    from nojit.triton.recorder import Recorder

    # A process may outlive `nojit record`, which removes this file.
    text = Path(known_choices).read_text() if known_choices and Path(known_choices).exists() else "{}"
    Recorder(Path(journal), decode(dict[str, tuple[Choice, ...]], json.loads(text)))


def _serve(bundle: str, digest: str | None, strict: bool, exact: bool, misses: str | None, preload: bool) -> None:
    global serving
    from nojit.bundle import Bundle, read_target
    from nojit.log import logger
    from nojit.runtime import Options
    from nojit.triton.serving import TritonServing

    def source() -> Any:
        target = read_target(Path(bundle), "cuda", digest, Options())
        if preload:
            Bundle(target, ops={}).preload()
        return target.entry, target.blobs

    def report(pid: int) -> None:
        stats = serving.stats()
        if os.getpid() == pid and (stats["slow"] or stats["misses"]):
            message = "%d launches were served, %d more by slow variants, and %d missed."
            logger.warning(message, stats["hits"], stats["slow"], stats["misses"])

    serving = TritonServing(source, strict, exact, Path(misses) if misses else None)
    atexit.register(functools.partial(report, os.getpid()))
