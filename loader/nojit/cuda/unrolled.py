"""Generate functions with their loops unrolled, as `dataclasses` generates methods. That halves the time of a call.

Nothing from a bundle goes into the source: every value is passed in through `name`.
"""

import functools
from collections.abc import Callable
from typing import Any


class Unrolled:
    def __init__(self, *parameters: str) -> None:
        self.parameters = list(parameters)
        self._lines: list[str] = []
        self._values: list[Any] = []
        self._blanks = 0

    def name(self, value: Any) -> str:
        """Return what to write in the source for this value."""
        self._values.append(value)
        return f"_bound_{len(self._values) - 1}"

    def blank(self) -> str:
        """Return what to write for a value that is given later, to `function`."""
        self._blanks += 1
        return f"blank_{self._blanks - 1}"

    def add(self, line: str) -> None:
        self._lines.append(f" {line}")

    def function(self, *blanks: Any) -> Callable[..., Any]:
        lines = f"def function({', '.join(self.parameters)}):", *self._lines
        factory = _factory(lines, len(self._values), self._blanks)
        function: Callable[..., Any] = factory(*self._values, *blanks)
        return function


@functools.lru_cache(maxsize=256)
def _factory(lines: tuple[str, ...], values: int, blanks: int) -> Any:
    """Calls that differ only in their sizes share one."""
    parameters = ", ".join([*map("_bound_{}".format, range(values)), *map("blank_{}".format, range(blanks))])
    namespace: dict[str, Any] = {}
    source = "\n ".join([f"def factory({parameters}):", *lines, "return function"])
    exec(compile(source, "<nojit call>", "exec"), namespace)
    return namespace["factory"]
