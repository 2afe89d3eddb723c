"""Functions with their loops written out, as `dataclasses` makes its methods. That halves the Python in a call.

Only our own lines and counters go into the source. Every value, and so all that a bundle holds, is bound by `name`.
"""

import functools
from collections.abc import Callable
from typing import Any


class Unrolled:
    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def function({', '.join(parameters)}):"]
        self._values: list[Any] = []
        self._blanks = 0

    def name(self, value: Any) -> str:
        """What to write for this value."""
        self._values.append(value)
        return f"bound_{len(self._values) - 1}"

    def blank(self) -> str:
        """What to write for a value that `function` is given."""
        self._blanks += 1
        return f"blank_{self._blanks - 1}"

    def add(self, line: str) -> None:
        self._lines.append(f" {line}")

    def function(self, *blanks: Any) -> Callable[..., Any]:
        factory = _factory(tuple(self._lines), len(self._values), self._blanks)
        function: Callable[..., Any] = factory(*self._values, *blanks)
        return function


@functools.lru_cache(maxsize=256)
def _factory(lines: tuple[str, ...], values: int, blanks: int) -> Any:
    """Calls that differ only in their sizes share one."""
    parameters = ", ".join([*map("bound_{}".format, range(values)), *map("blank_{}".format, range(blanks))])
    namespace: dict[str, Any] = {}
    source = "\n ".join([f"def factory({parameters}):", *lines, "return function"])
    exec(compile(source, "<nojit call>", "exec"), namespace)
    return namespace["factory"]
