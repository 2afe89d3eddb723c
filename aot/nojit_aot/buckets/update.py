"""Write chosen buckets into a manifest, and leave the rest of its text as it is."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Array, InlineTable

from nojit.format.schema import suggest
from nojit_aot.buckets.logs import default_units
from nojit_aot.errors import ManifestError
from nojit_aot.files import replace_file
from nojit_aot.manifest import parse_manifest, read_manifest_text
from nojit_aot.spec import OpSpec, short_name


class ManifestOp:
    """One op's table in a manifest, or with `scope` its overrides for a platform or a target."""

    def __init__(self, path: Path, op: str | None, scope: str | None) -> None:
        self.path, self._scope, self._text = path, scope, read_manifest_text(path)
        specs = parse_manifest(path, self._text)
        tables = tomllib.loads(self._text)["ops"]
        if op is None and len(tables) > 1:
            raise ManifestError(f"{path}: it has the ops {', '.join(tables)}; choose one with --op")
        self.name: str = next(iter(tables)) if op is None else op if op in tables else short_name(op)
        if self.name not in tables:
            raise ManifestError(f"{path}: it has no op {self.name!r}; {suggest(self.name, tables)}")
        # One for each of the manifest's targets.
        self.specs = self._specs_of_op(specs)
        self.units = {key: size for key in default_units() if (size := _in_scope(tables[self.name], scope, key))}

    def update(self, buckets: Mapping[str, Sequence[int]]) -> list[OpSpec]:
        """Write `buckets`, the sizes of each axis, into the file. Return the op's new specs."""
        keys = ["ops", self.name, *(["on", self._scope] if self._scope else []), "buckets"]
        document = tomlkit.parse(self._text)
        for axis, sizes in buckets.items():
            _assign(document, [*keys, axis], list(sizes))
        text = tomlkit.dumps(document)
        if "\r\n" in self._text:
            text = text.replace("\r\n", "\n").replace("\n", "\r\n")
        if not _changes_only(self._text, text, keys, buckets):
            raise ManifestError(f"{self.path}: cannot add to {'.'.join(keys)} in this layout; add that table first")
        specs = parse_manifest(self.path, text)
        file = self.path.resolve()
        mode = file.stat().st_mode
        replace_file(file, text.encode())
        file.chmod(mode)
        return self._specs_of_op(specs)

    def _specs_of_op(self, specs: list[OpSpec]) -> list[OpSpec]:
        return [spec for spec in specs if spec.short_name == self.name]


def _in_scope(table: dict[str, Any], scope: str | None, key: str) -> Any:
    overrides = table.get("on", {})
    while scope and key not in overrides.get(scope, {}):
        scope = scope.rpartition(":")[0]
    return overrides[scope][key] if scope else table.get(key)


def _changes_only(before: str, after: str, keys: list[str], buckets: Mapping[str, Sequence[int]]) -> bool:
    """Tell whether only the buckets changed. In some TOML layouts, a new table captures the keys that follow it."""
    expected = table = tomllib.loads(before)
    for key in keys:
        table = table.setdefault(key, {})
    table.update({axis: list(sizes) for axis, sizes in buckets.items()})
    try:
        return tomllib.loads(after) == expected
    except tomllib.TOMLDecodeError:
        return False


def _assign(table: Any, keys: list[str], sizes: list[int]) -> None:
    key, *inner = keys
    if inner:
        if key not in table:
            table[key] = tomlkit.inline_table() if isinstance(table, InlineTable) else tomlkit.table(len(inner) > 1)
        _assign(table[key], inner, sizes)
    elif isinstance(old := table.get(key), Array) and "#" in old.as_string():
        # Edit the list in place, so that the sizes that stay keep their comments.
        for size in set(old) - set(sizes):
            old.remove(size)
        for at, size in enumerate(sizes):
            if size not in old:
                old.insert(at, size)
    else:
        table[key] = sizes
