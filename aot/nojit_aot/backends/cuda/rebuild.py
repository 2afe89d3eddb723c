"""Turn a recorded kernel's definitions back into live Triton functions. This runs the recording's code."""

import __future__

import ast
import base64
import collections
import functools
import importlib
import linecache
import tempfile
from collections.abc import Mapping
from types import ModuleType
from typing import IO, Any

import triton
import triton.language as tl
from triton.experimental import gluon

from nojit.format.recorded import Definition, short_digest
from nojit_aot.errors import BuildError

_MODULE = "recorded"


class Rebuilt:
    """The other side of `nojit.triton.capture`."""

    def __init__(self, definitions: Mapping[str, Definition]) -> None:
        self._definitions, self._objects = definitions, dict[str, Any]()
        self._helpers = {
            "tl": tl,
            "imported": importlib.import_module,
            "defined": self._defined,
            "namespace": lambda: ModuleType(_MODULE),
            # Equal calls must give the very same class.
            "enumeration": functools.cache(_enumeration),
            "namedtuple": functools.cache(
                lambda name, fields, last: collections.namedtuple(name, fields, defaults=last)
            ),
            "restored": _restored,
        }
        self.kernel = self._defined(next(iter(definitions)))

    def evaluate(self, expression: str) -> Any:
        return eval(expression, dict(self._helpers))

    def _defined(self, name: str) -> Any:
        if name not in self._definitions:
            raise BuildError(f"the recording has no definition of {name!r}")
        if name not in self._objects:
            definition, scope = self._definitions[name], {"__name__": _MODULE}
            if definition.kind == "class":
                self._define_class(name, definition, scope)
            elif definition.kind == "library":
                self._objects[name] = f"/proc/self/fd/{_library_file(definition.source).fileno()}"
            else:
                # Its globals are filled in afterwards, since they may refer back to it.
                self._objects[name] = self._function(definition, scope)
                self._fill(scope, definition.globals)
        return self._objects[name]

    def _function(self, definition: Definition, scope: dict[str, Any]) -> Any:
        tree = ast.parse(definition.source)
        if not isinstance(node := tree.body[0], ast.FunctionDef):
            raise BuildError("expected the source of a function")
        positional = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        _execute(tree, definition.source, scope, flags=__future__.annotations.compiler_flag)
        function = scope.pop(node.name)
        defaults = {name: self.evaluate(expression) for name, expression in definition.defaults.items()}
        function.__defaults__ = tuple(defaults.pop(name) for name in positional if name in defaults)
        function.__kwdefaults__ = defaults or None
        decorators: dict[str, Any] = {
            "triton": triton.jit(noinline=definition.noinline or None),
            "gluon": gluon.jit(noinline=definition.noinline or None),
            "constexpr_function": triton.constexpr_function,
            "builtin": tl.core.builtin,
        }
        return decorators[definition.kind](function) if definition.kind in decorators else function

    def _define_class(self, name: str, definition: Definition, scope: dict[str, Any]) -> None:
        tree = ast.parse(definition.source)
        own = getattr(tree.body[0], "name", "")
        # The class's own name, and the values of its attributes, can be filled in only once it exists.
        later = {key: it for key, it in definition.globals.items() if key.partition(".")[0] == own}
        self._fill(scope, {key: it for key, it in definition.globals.items() if key not in later})
        _execute(tree, definition.source, scope, flags=0)
        self._objects[name] = scope[own]
        self._fill(scope, later)

    def _fill(self, scope: dict[str, Any], names: Mapping[str, str]) -> None:
        for path, expression in sorted(names.items()):
            value, (*owners, last) = self.evaluate(expression), path.split(".")
            if isinstance(value, ModuleType) and any(other.startswith(f"{path}.") for other in names):
                value, library = ModuleType(value.__name__), value  # a copy, to take the program's own members
                vars(value).update(vars(library))
            if owners:
                setattr(functools.reduce(getattr, owners[1:], scope[owners[0]]), last, value)
            else:
                scope[last] = value


def _execute(tree: ast.Module, source: str, scope: dict[str, Any], flags: int) -> None:
    """Triton reads a function's source through `inspect`, which finds it in `linecache`."""
    # A device assertion puts this name into the cubin, so it must not depend on what the worker compiled before.
    filename = f"<recorded {short_digest(source)[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(tree, filename, "exec", flags, dont_inherit=True), scope)


@functools.cache
def _library_file(content: str) -> IO[bytes]:
    """Write a library to a file that has no name, and so lasts exactly as long as this process."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write(base64.b64decode(content))
    return file


def _enumeration(base: Any, name: str, members: Any, mixin: type | None) -> Any:
    return base(name, members, type=None if mixin is None or issubclass(base, mixin) else mixin)


def _restored(kind: Any, state: Mapping[str, Any]) -> Any:
    instance = object.__new__(kind)
    vars(instance).update(state)
    return instance
