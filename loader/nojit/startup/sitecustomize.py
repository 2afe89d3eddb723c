"""Python imports this at start-up in each process of `nojit record` and `nojit run`. It waits for `import triton`.

The process may be any Python, with or without nojit installed, so this imports little and runs on old versions.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib takes milliseconds to import)


class _AfterTriton:
    """An import finder that lets the others find Triton, and starts nojit when Triton's own code has run."""

    def __init__(self, settings: str) -> None:
        # They are kept from the start, since the program may change its environment.
        self._settings = settings

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "triton":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec and spec.origin and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                if self in sys.meta_path:  # Triton may be imported again
                    sys.meta_path.remove(self)
                    _start(self._settings)

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


def _start(settings: str) -> None:
    import json

    if "nojit" not in sys.modules:
        # The nojit of the command, whether or not this Python has one.
        package = os.path.dirname(_FOLDER)  # noqa: PTH120
        spec = importlib.util.spec_from_file_location("nojit", f"{package}/__init__.py")
        assert spec and spec.loader  # noqa: PT018
        sys.modules["nojit"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["nojit"])
    importlib.import_module("nojit.startup").start(**json.loads(settings))


def _run_the_hidden_sitecustomize() -> None:
    """This module hides any other of its name, which the Python installation or the program may rely on."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]  # noqa: PTH100
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if "NOJIT_TRITON" in os.environ:
        sys.meta_path.insert(0, _AfterTriton(os.environ["NOJIT_TRITON"]))
    _run_the_hidden_sitecustomize()
