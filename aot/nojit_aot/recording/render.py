"""Write a recording as TOML. The same content always gives the same text, so that its diffs can be reviewed."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nojit.format.recorded import Definition
from nojit.format.schema import encode
from nojit_aot.manifest.recordings import FORMAT
from nojit_aot.spec.recording import KernelRecord, Recording, value_of

_TITLE = "# Written by `nojit record`. It holds code, which `nojit build` runs. A constexpr may be a list or a range."


def render(recording: Recording) -> str:
    header = {"format": FORMAT, **(encode(recording.toolchain) or {})}
    comments = [comment for comment in recording.comments if comment != _TITLE]
    parts = ["\n".join([_TITLE, *comments, _table("[recording]", header)])]
    for _, kernel in sorted(recording.kernels.items(), key=lambda item: (item[1].name, item[0])):
        parts += _kernel(kernel)
    return "\n\n".join(parts) + "\n"


def _kernel(kernel: KernelRecord) -> Iterator[str]:
    source = next(iter(kernel.definitions.values())).source

    def in_order(values: Mapping[str, Any]) -> dict[str, Any]:
        """As the kernel's signature has them."""

        def place(path: str) -> tuple[int, list[Any]]:
            found = re.search(rf"[(,\s*]{re.escape(path.partition('.')[0])}\b", source[source.find("(") :])
            return found.start() if found else len(source), _natural(path)

        return {name: values[name] for name in sorted(values, key=place)}

    arguments, options = (_shared([getattr(it, part) for it in kernel.variants]) for part in ("arguments", "options"))
    head = {"name": kernel.name, "package": kernel.package, "steady": in_order(kernel.steady or {})}
    yield "\n".join([*kernel.comments, _table("[[kernels]]", head | {"options": in_order(options)})])
    yield _table("[kernels.arguments]", in_order(arguments))
    variants = []
    for variant in kernel.variants:
        keys: dict[str, Any] = {
            "arguments": in_order({name: it for name, it in variant.arguments.items() if name not in arguments}),
            "options": in_order({name: it for name, it in variant.options.items() if name not in options}),
            "jit_code": variant.jit_code,
        }
        variants.append(_table("[[kernels.variants]]", keys))
    yield from sorted(variants, key=_natural)
    # Of two choices for one key, the earlier is served, so their order is kept.
    for choice in sorted(
        kernel.choices, key=lambda it: _natural(str([sorted(it.dtypes.items()), sorted(it.key.items())]))
    ):
        key, config = ({name: value_of(text) for name, text in it.items()} for it in (choice.key, choice.config))
        keys = {"key": in_order(key), "dtypes": in_order(choice.dtypes), "config": in_order(config)}
        yield _table("[[kernels.choices]]", keys | ({} if choice.timed else {"timed": False}))
    first, *others = kernel.definitions
    for name in (first, *sorted(others)):
        yield _definition(name, kernel.definitions[name])


def _definition(name: str, definition: Definition) -> str:
    keys = encode(definition)
    source = keys.pop("source")
    is_literal = "'''" not in source and all(line.replace("\t", "").isprintable() for line in source.split("\n"))
    text = f"'''\n{source}'''" if is_literal else _value(source)
    return f"{_table(f'[kernels.definitions.{_key(name)}]', keys)}\nsource = {text}"


def _shared(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the entries that all tables have. They are compared as text, since 1, 1.0 and True are equal."""
    first = tables[0] if tables else {}
    return {key: value for key, value in first.items() if all(repr(each.get(key)) == repr(value) for each in tables)}


def _table(heading: str, keys: Mapping[str, Any]) -> str:
    lines = (f"{_key(key)} = {_value(value)}" for key, value in keys.items() if value not in (None, "", {}))
    return "\n".join([heading, *lines])


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    # JSON spells the rest as TOML does, except for the control character DEL, infinity and NaN.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _natural(text: str) -> list[Any]:
    """A key that sorts the numbers in a text by their values."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,30})", text, flags=re.ASCII))]
