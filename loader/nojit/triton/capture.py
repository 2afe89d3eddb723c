"""Capture a live kernel as source text and Python expressions, so that a machine without its package can compile it.

Importing the package there would not do: what a kernel's globals hold may depend on the GPU and the environment.

Expressions may use `tl` and these functions, which `nojit_aot.backends.cuda.rebuild` provides: `imported(module)`,
`defined(name)` for another definition, `namespace()`, `enumeration(...)`, `namedtuple(...)` and
`restored(type, state)`.
"""

import ast
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import math
import numbers
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import triton.language as tl

from nojit.errors import Error
from nojit.format.recorded import Definition, Names, short_digest, source_digest, tidy_source
from nojit.triton import triton_private
from nojit.triton.names import names_in

# Their objects are named, not copied. The build machine has the same Triton.
_LIBRARIES = {"triton", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_PLAIN_NAMED_TUPLE = {*vars(collections.namedtuple("Plain", "")), "__annotations__", "__orig_bases__"}
_ABSENT = object()


class CaptureError(Error):
    """A kernel uses a value that cannot be written as an expression."""


class Watch(NamedTuple):
    """A capture is valid while `holder` has this very `value`: as an item if it is a dict, else as an attribute.

    With no `name`, `holder` is a list, a set or a dict, and must stay equal to its copy in `value`.
    """

    holder: Any
    name: str | None
    value: Any

    def place(self) -> tuple[int, str | None]:
        return id(self.holder), self.name

    def holds(self) -> bool:
        if self.name is None:
            return bool(self.holder == self.value)
        get = dict.get if isinstance(self.holder, dict) else getattr
        return get(self.holder, self.name, _ABSENT) is self.value


class Capture:
    """The definitions that some values need, and the watches on what those definitions use."""

    def __init__(self, prefix: str = "", kernel: "Capture | None" = None) -> None:
        """`prefix` goes before the name of each definition. Those of `kernel` are used, and not repeated."""
        self.definitions: dict[str, Definition] = {}
        self.watches: list[Watch] = []
        self._prefix = prefix
        # By the id of the function or class.
        self._names: dict[int, str] = dict(kernel._names) if kernel else {}
        # The attribute names that occur in any source.
        self._attributes: frozenset[str] = kernel._attributes if kernel else frozenset()
        self._classes: list[type] = []
        # How many definitions are being captured. An argument itself needs no watch, since each launch reads it.
        self._depth = 0
        # By the digest of a source.
        self._parsed: Mapping[str, Names] = {}

    def constant(self, value: Any) -> tuple[str, "Capture"]:
        """Describe an argument. Return its text, and the capture of any definitions that it adds to the kernel's."""
        if value is None or type(value) in (bool, int):  # nearly all are
            return f"={value!r}", _NOTHING
        added = Capture(kernel=self)
        expression = added._complete(added.expression, value)
        if added.definitions:
            # Their names carry their digest, so that the text changes when their source does.
            added = Capture(f"{short_digest(added.definitions)}/", self)
            expression = added._complete(added.expression, value)
        return f"={expression}", added

    def _complete(self, capture: Callable[[Any], str], value: Any) -> str:
        """Return `capture(value)`, and then add what can be known only once every source has been read."""
        try:
            expression = capture(value)
            self._depth += 1
            for kind in self._classes:
                self._add_class_attributes(kind)
            # Drop repeats, and attributes that are computed afresh at each read, which no identity test can follow.
            self.watches = list({watch.place(): watch for watch in self.watches if watch.holds()}.values())
        except CaptureError:
            raise
        except Exception as error:  # reading a program's objects runs its code, which may raise anything
            raise CaptureError(f"reading its globals raised {type(error).__name__}: {error}") from None
        return expression

    def expression(self, value: Any) -> str:
        """Return an expression that rebuilds `value`, adding the definitions that it needs."""
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is tl.constexpr:
            self.watches += [Watch(value, "value", value.value)] if self._depth else []
            return f"tl.constexpr({self.expression(value.value)})"
        if kind is tl.dtype:
            return repr(value).replace("triton.language", "tl")
        if not isinstance(value, type) and hasattr(kind, "__members__"):  # of an enum, from Python or from C++
            return f"{self.expression(kind)}.__members__[{value.name!r}]"
        if isinstance(value, numbers.Integral):
            return repr(int(value))
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, tuple | list | set | frozenset | dict):
            return self._collection(value)
        if reference := _library_reference(value):
            return reference
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType) or triton_private.is_jit(value):
            return self._define(value)
        if hasattr(value, "__dict__") and (dataclasses.is_dataclass(value) or kind.__module__.startswith("triton.")):
            return f"restored({self.expression(kind)}, {self.expression(vars(value))})"
        raise CaptureError(f"it uses a {kind.__module__}.{kind.__qualname__}, which cannot be written as source")

    def _collection(self, value: Any) -> str:
        kind = type(value)
        if self._depth and isinstance(value, list | set | dict):
            self.watches.append(Watch(value, None, copy.copy(value)))
        if isinstance(value, dict):
            if kind not in (dict, collections.OrderedDict):
                raise CaptureError(f"it uses a {kind.__qualname__}, which cannot be written as source; use a dict")
            pairs = "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
            return pairs if kind is dict else f"{self.expression(kind)}({pairs})"
        items = [self.expression(item) for item in value]
        if kind is tuple:
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        if hasattr(kind, "_fields"):
            return f"{self.expression(kind)}({', '.join(items)})"
        listed = f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"
        return listed if kind is list else f"{self.expression(kind)}({listed})"

    def _class(self, kind: Any) -> str:
        if issubclass(kind, enum.Enum):
            members = self.expression(tuple((name, member.value) for name, member in kind.__members__.items()))
            base = next(base for base in kind.__mro__ if base.__module__ == "enum")
            mixin = next((mixin.__name__ for mixin in (int, str) if issubclass(kind, mixin)), None)
            return f"enumeration({self.expression(base)}, {kind.__name__!r}, {members}, {mixin})"
        if hasattr(kind, "_fields"):
            own = vars(kind).keys() - _PLAIN_NAMED_TUPLE - {*kind._fields}
            if kind.__base__ is tuple and all(name.startswith("__") for name in own):
                defaults = self.expression(tuple(kind._field_defaults.values()))
                return f"namedtuple({kind.__name__!r}, {kind._fields!r}, {defaults})"
        return self._define(kind)

    def _define(self, value: Any) -> str:
        if id(value) not in self._names:
            name, taken = self._prefix + value.__name__, set(self._names.values())
            while name in taken:
                name += "_"
            # Its place is taken first, since it may call itself, and so that the kernel precedes its helpers.
            self._names[id(value)], self.definitions[name] = name, Definition("function", "")
            self._depth += 1
            try:
                definition = self._class_source(value) if isinstance(value, type) else self._function(value)
            finally:
                self._depth -= 1
            self.definitions[name] = definition
        return f"defined({self._names[id(value)]!r})"

    def _function(self, value: Any) -> Definition:
        kind, function = triton_private.unwrap(value)
        if triton_private.is_jit(value):
            self.watches.append(Watch(value, triton_private.SOURCE, source := value.src))
        else:
            source = _source_of(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        parameters = (value.signature if triton_private.is_jit(value) else inspect.signature(function)).parameters
        defaults = {name: self.expression(it.default) for name, it in parameters.items() if it.default is not it.empty}
        names = self._globals(source := tidy_source(source), function.__globals__, cells)
        return Definition(kind, source, names, defaults, bool(getattr(value, "noinline", False)))

    def _class_source(self, kind: type) -> Definition:
        source = tidy_source(_class_text(kind))
        self._classes.append(kind)
        return Definition("class", source, self._globals(source, vars(sys.modules[kind.__module__]), {}))

    def _add_class_attributes(self, kind: type) -> None:
        """Keep the values of a class's attributes, which may have been computed from the environment or set later."""
        names = self.definitions[self._names[id(kind)]].globals
        for name, member in vars(kind).items():
            is_data = not (callable(member) or hasattr(member, "__get__") or name.startswith("__"))
            if isinstance(member, tl.constexpr) or (is_data and name in self._attributes):
                self.watches.append(Watch(kind, name, member))
                names[f"{kind.__name__}.{name}"] = self.expression(member)

    def _names_in(self, source: str) -> Names:
        return self._parsed.get(short_digest(source)) or names_in(source)

    def _globals(self, source: str, scope: dict[str, Any], cells: Mapping[str, Any]) -> dict[str, str]:
        names, found = self._names_in(source), dict[str, str]()
        self._attributes |= {attribute for name in names.dotted for attribute in name.split(".")[1:]}
        for name in sorted({*names.globals, *names.outside, *names.locals}):
            if name not in scope and name not in cells:
                continue
            watch = _look_up(name, scope, cells)
            if name in names.locals and not isinstance(watch.value, tl.constexpr):
                continue
            try:
                with self._undone_on_error():
                    found |= self._dotted(name, watch, names.dotted)
            except CaptureError as error:
                if name not in names.outside:  # an annotation is not evaluated, and a default is captured by value
                    raise CaptureError(f"{name}: {error}") from None
        return found

    def _dotted(self, path: str, watch: Watch, dotted: tuple[str, ...]) -> dict[str, str]:
        """Capture one name. Of a module or a plain object, capture only the attributes that the source uses."""
        value, start = watch.value, f"{path}."
        used = sorted({name[len(start) :].partition(".")[0] for name in dotted if name.startswith(start)})
        members = [Watch(value, name, getattr(value, name)) for name in used if hasattr(value, name)]

        def capture(members: list[Watch]) -> dict[str, str]:
            return {k: it for each in members for k, it in self._dotted(f"{start}{each.name}", each, dotted).items()}

        if isinstance(value, ModuleType) and (reference := _library_reference(value)):
            # A program may have put functions of its own into a library's module.
            inner = capture([each for each in members if isinstance(each.value, ModuleType) or _is_foreign(each.value)])
            return {path: reference} | (inner if any(not it.startswith("imported(") for it in inner.values()) else {})
        self.watches.append(watch)
        try:
            with self._undone_on_error():
                return {path: self.expression(value)}
        except CaptureError:
            if not members or callable(value):
                raise
        return {path: "namespace()"} | capture(members)

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Keep nothing of a value that was captured only in part."""
        before = dict(self.definitions), dict(self._names), list(self.watches), list(self._classes)
        try:
            yield
        except CaptureError:
            self.definitions, self._names, self.watches, self._classes = before
            raise


_NOTHING = Capture()


class KernelCapture(Capture):
    """A kernel with all that it uses."""

    def __init__(self, kernel: Any, parsed: Mapping[str, Names] | None = None) -> None:
        """`parsed` has the names in some sources, as a `VariantTable` holds them. Other sources are parsed here."""
        super().__init__()
        self._parsed = parsed or {}
        self._complete(self._define, kernel)
        self.digest = source_digest(self.definitions)
        self.name = name_of(kernel)
        self.parameters_read = frozenset(self._names_in(next(iter(self.definitions.values())).source).parameters_read)

    def is_current(self) -> bool:
        """Tell whether the kernel's source, helpers and globals are still those that were captured."""
        return all(map(Watch.holds, self.watches))

    def watch_also(self, watches: list[Watch]) -> bool:
        """Add `watches`, and tell whether any of them is new."""
        known = {watch.place() for watch in self.watches}
        self.watches += (new := [watch for watch in watches if watch.place() not in known])
        return bool(new)


def name_of(kernel: Any) -> str:
    """Return "module:function". A spawned process imports the main module under another name, which is undone."""
    return f"{kernel.__module__.replace('__mp_main__', '__main__')}:{kernel.fn.__qualname__}"


def _look_up(name: str, scope: dict[str, Any], cells: Mapping[str, Any]) -> Watch:
    if name in cells:
        return Watch(cells[name], "cell_contents", cells[name].cell_contents)
    return Watch(scope, name, scope[name])


def _is_in_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_others_kernel(value: Any) -> bool:
    """Tell whether `value` is Triton code from outside Triton. Even torch's is copied, since its version may change."""
    return triton_private.is_jit(value) and value.__module__.partition(".")[0] != "triton"


def _is_foreign(member: Any) -> bool:
    if _is_others_kernel(member):
        return True
    return callable(member) and not _is_in_library(getattr(member, "__module__", "builtins") or "builtins")


def _library_reference(value: Any) -> str | None:
    """Return the expression of a library's module, or of an object that can be imported from one."""
    if isinstance(value, ModuleType):
        return f"imported({value.__name__!r})" if _is_in_library(value.__name__) else None
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return f"imported('torch').{str(value).removeprefix('torch.')}"
    if _is_others_kernel(value):
        return None
    if not (_is_in_library(getattr(value, "__module__", None)) and hasattr(value, "__qualname__")):
        return None
    # Gluon wraps some of Triton's functions, and the wrappers keep the name of Triton's module.
    for module in (value.__module__, "triton.experimental.gluon.language"):
        owner: Any = sys.modules.get(module)
        for name in value.__qualname__.split("."):
            owner = getattr(owner, name, None)
        if owner is value:
            return f"imported({module!r}).{value.__qualname__}"
    return None


def _source_of(function: FunctionType) -> str:
    """Return a plain function's source, without its decorators."""
    try:
        source = textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:
        source = ""
    if function.__code__.co_name == "<lambda>" or not (start := re.search(r"^def\s", source, re.MULTILINE)):
        raise CaptureError(f"the source of {function.__qualname__} is not available as a `def`")
    return source[start.start() :]


@functools.cache
def _class_text(kind: type) -> str:
    """Return a class's source, with its decorators. `inspect` does not find one that a decorator has replaced."""
    try:
        lines = inspect.getsourcelines(sys.modules[kind.__module__])[0]
    except (OSError, TypeError, KeyError):
        lines = []
    nodes = ast.walk(ast.parse("".join(lines)))
    found = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name == kind.__name__]
    if len(found) != 1:
        raise CaptureError(f"expected one definition of the class {kind.__name__} in its module, found {len(found)}")
    first = (found[0].decorator_list or found)[0].lineno
    return textwrap.dedent("".join(lines[first - 1 : found[0].end_lineno]))
