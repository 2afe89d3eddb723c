"""Read and check manifests. An error names the file, the key and the likely fix."""

import dataclasses
import logging
import math
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from nojit.format.recorded import Observation
from nojit.format.schema import Count, SchemaError, decode, encode, suggest
from nojit.runtime import PLATFORMS
from nojit_aot.authoring.op import Op
from nojit_aot.authoring.targets import TARGET_NAMES, Target, parse_target
from nojit_aot.backends import backend_of
from nojit_aot.errors import ManifestError, TuningError
from nojit_aot.files import read_at_most
from nojit_aot.manifest.recordings import MAX_RECORDING_BYTES, is_recording, journal_path, parse_recording, read_journal
from nojit_aot.spec import OpSpec, known_op
from nojit_aot.spec.recording import Recording
from nojit_aot.spec.tunings import read_tunings, tunings_path

MAX_MANIFEST_BYTES = 1 << 20
# For one op on one target, and for all of a manifest's ops on all of its targets.
MAX_VARIANTS = 4096
MAX_MANIFEST_VARIANTS = 1 << 16
# Each op counts once for each target.
MAX_SPECS = 4096

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Manifest:
    ops: dict[str, dict[str, Any]]
    targets: tuple[Annotated[str, parse_target], ...] = ()


@dataclass(frozen=True)
class _Layer:
    """An op's table, or one of its `on` tables."""

    path: str
    keys: dict[str, Any]
    buckets: dict[str, Any]
    shards: int | None
    open_ended: tuple[str, ...] | None


def find_manifests(paths: Iterable[Path]) -> list[Path]:
    """Return the manifest files at `paths`, each of which is a manifest or a folder of them."""
    files: dict[str, Path] = {}
    for path in paths:
        found = sorted(path.glob("[!.]*.[tT][oO][mM][lL]")) if path.is_dir() else [path]
        if not found:
            raise ManifestError(f"{path}: there is no manifest (*.toml) in this folder")
        for file in found:
            if (other := files.setdefault(_nfc(file.stem), file)).resolve() != file.resolve():
                raise ManifestError(f"{file}: its ops would have the same names as those in {other}; rename one")
    return [file for _, file in sorted(files.items())]


def read_manifests(paths: Iterable[Path], targets: Sequence[Target] = ()) -> list[OpSpec | Recording]:
    """Read the manifests and recordings at `paths`. `targets`, if any, replace the manifests' own."""
    specs: list[OpSpec | Recording] = []
    for file in find_manifests(paths):
        if not is_recording(read_manifest_text(file)):
            specs += read_manifest(file, targets)
        elif (recording := read_recording(file)).is_for(targets):
            specs.append(recording)
        else:
            _log.warning("%s is left out, since --target does not name the GPU that it was recorded on.", file)
    return specs


def read_manifest(path: Path, targets: Sequence[Target] = ()) -> list[OpSpec]:
    """Read the ops of the manifest at `path`, with their saved tunings. `targets`, if any, replace its own."""
    return _with_tunings(path, parse_manifest(path, read_manifest_text(path), targets))


def read_recording(path: Path, with_journal: bool = True) -> Recording:
    """Read the recording at `path`. With `with_journal`, add the launches that are still in its journal."""
    if not is_recording(text := read_manifest_text(path)):
        raise ManifestError(f"{path}: expected a recording, found no [recording] table; record into a file of its own")
    recording = parse_recording(path, text, _parse_toml(path, text))
    for seen in read_journal(journal_path(path)) if with_journal and journal_path(path).exists() else ():
        if isinstance(seen, Observation):
            recording.observe(seen)
    return recording


def _parse_toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{path}: not valid TOML: {error}{_line_at(error, text)}") from None


def parse_manifest(path: Path, text: str, targets: Sequence[Target] = ()) -> list[OpSpec]:
    """Return the ops that `path` would have if it held `text`. A recording has none."""
    if is_recording(text):
        return []
    document = _parse_toml(path, text)
    try:
        manifest = decode(_Manifest, document)
        chosen: list[Any] = list(dict.fromkeys(targets or manifest.targets))
        if not chosen:
            raise SchemaError("targets", 'no target is named; add a line such as targets = ["cuda:sm90", "cpu"]')
        if not manifest.ops:
            raise SchemaError("ops", "no op is named; add a table such as [ops.attention]")
        _check_limit("ops", len(manifest.ops) * len(chosen), "pairs of an op and a target", MAX_SPECS)
        specs = [
            spec for name, table in _sorted_ops(path, manifest.ops) for spec in _resolve(path, name, table, chosen)
        ]
        _check_limit("ops", sum(map(_variant_count, specs)), "buckets in all", MAX_MANIFEST_VARIANTS)
        return specs
    except SchemaError as error:
        raise ManifestError(f"{path}: {error}") from None


def _with_tunings(manifest: Path, specs: Sequence[OpSpec]) -> list[OpSpec]:
    """Attach to each spec its tunings from the file beside `manifest`."""
    try:
        tunings = read_tunings(path := tunings_path(manifest))
    except TuningError as error:
        _log.warning("%s. It is ignored.", error)
        return list(specs)
    for target in dict.fromkeys(str(spec.target) for spec in specs):
        for name in sorted(tunings.get(target, {}).keys() - {spec.short_name for spec in specs}):
            _log.warning("%s: stale tunings for %s: the manifest has no op %r; run `nojit tune`.", path, target, name)

    def with_saved(spec: OpSpec) -> OpSpec:
        if (ops := tunings.get(str(spec.target))) is None or not backend_of(spec.target.platform).tunable:
            return spec  # a target that was never tuned is not reported
        return dataclasses.replace(spec, saved_tunings=ops.get(spec.short_name, {} if spec.op.tuner else None))

    return [*map(with_saved, specs)]


def read_manifest_text(path: Path) -> str:
    """Return the text of the manifest or recording at `path`, checking its size and encoding."""
    try:
        text = (content := read_at_most(path, MAX_RECORDING_BYTES)).decode("utf-8-sig")
        if len(content) > MAX_MANIFEST_BYTES and not is_recording(text):
            raise ManifestError(f"{path}: expected at most {MAX_MANIFEST_BYTES} bytes, found more")
        return text
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ManifestError(
            f"{path}: not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from None


def _line_at(error: Exception, text: str) -> str:
    """Quote the line of a TOML error. It is escaped, since the cause is often invisible, such as a no-break space."""
    place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    return ": " + ascii(text.split("\n")[int(place[1]) - 1][:100]) if place else ""


def _nfc(name: str) -> str:
    """Normalize `name`, since macOS may spell an accented letter as two characters where a server's code has one."""
    return unicodedata.normalize("NFC", name)


def _sorted_ops(file: Path, ops: dict[str, dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    if not file.name.isprintable():
        raise SchemaError("", f"the file's name, {file.name!r}, names its ops and must be printable; rename it")
    named: dict[str, dict[str, Any]] = {}
    for name, table in ops.items():
        if not name or not name.isprintable() or "/" in name:
            raise SchemaError(f"ops.{name!r}", "expected a printable name with no slash")
        if named.setdefault(_nfc(name), table) is not table:
            raise SchemaError(f"ops.{name}", "two ops have this name, with its accents encoded in two ways; rename one")
    return sorted(named.items())


def _variant_count(spec: OpSpec) -> int:
    return math.prod(map(len, (spec.buckets | spec.static).values()))


def _check_limit(key: str, count: int, noun: str, limit: int) -> None:
    if count > limit:
        raise SchemaError(key, f"{count} {noun} are more than the limit of {limit}; use fewer")


def _import_op(kernel: str) -> Op[Any]:
    try:
        return known_op(kernel)
    except ValueError:
        raise
    except Exception as error:  # the module's own code runs
        raise ValueError(f"importing {kernel!r} raised {type(error).__name__}: {error}") from None


def _decode_at(path: str, kind: Any, value: object) -> Any:
    try:
        return decode(kind, value)
    except SchemaError as error:
        raise error.under(path) from None


def _layer(path: str, table: dict[str, Any]) -> _Layer:
    keys = dict(table)
    buckets = _decode_at(f"{path}.buckets", dict[str, Any], keys.pop("buckets", {}))
    shards = _decode_at(f"{path}.shards", Count | None, keys.pop("shards", None))
    open_ended = _decode_at(f"{path}.open_ended", tuple[str, ...] | None, keys.pop("open_ended", None))
    return _Layer(path, keys, buckets, shards, open_ended)


def _overrides(path: str, tables: object) -> Iterator[tuple[str, _Layer]]:
    for scope, table in _decode_at(path, dict[str, dict[str, Any]], tables).items():
        if scope not in PLATFORMS:
            try:
                parse_target(scope)
            except ValueError:
                hint = suggest(scope, [*PLATFORMS, *TARGET_NAMES])
                raise SchemaError(f"{path}.{scope}", f"not a platform or a target; {hint}") from None
        yield scope, _layer(f'{path}."{scope}"' if ":" in scope else f"{path}.{scope}", table)


def _resolve(file: Path, name: str, table: dict[str, Any], targets: list[Target]) -> list[OpSpec]:
    """Apply the overrides in one op's `table`, and return its spec for each of `targets`."""
    base = _layer(f"ops.{name}", table)
    if "kernel" not in base.keys:
        raise SchemaError(f"{base.path}.kernel", 'this key is required, such as kernel = "ragged_paged_attention"')
    kernel = base.keys.pop("kernel")
    op = _decode_at(f"{base.path}.kernel", Annotated[str, _import_op], kernel)
    overrides = dict(_overrides(f"{base.path}.on", base.keys.pop("on", {})))

    def layers_for(scope: str) -> list[_Layer]:
        parts = scope.split(":")
        scopes = (":".join(parts[: depth + 1]) for depth in range(len(parts)))
        return [base, *(overrides[scope] for scope in scopes if scope in overrides)]

    # Report a mistake in an override even if its target is not being built.
    for scope in overrides:
        _params(op.params, layers_for(scope))
        _buckets(op.axes, layers_for(scope))
        _mesh(op.params, overrides[scope])
        _open_ended(op.axes, layers_for(scope), scope.partition(":")[0])
    return [_spec(file, name, kernel, target, layers_for(str(target))) for target in targets]


def _spec(file: Path, name: str, kernel: str, target: Target, layers: list[_Layer]) -> OpSpec:
    op, base = known_op(kernel), layers[0]
    keys, buckets = _params(op.params, layers), _buckets(op.axes, layers)
    origins = {axis: _origin(layers, "buckets", axis) for axis in buckets}
    for key in op.static_sizes:
        if isinstance(keys[key], list):
            keys[key] = list(_sizes(_origin(layers, "keys", key), keys[key]))
    static = {}
    for key in op.static_sizes if backend_of(target.platform).static_shapes else ():
        origins[key] = _origin(layers, "keys", key)
        if keys[key] is None:
            raise SchemaError(origins[key], f"this key is required for {target}, whose shapes are static; add it")
        static[key] = _sizes(origins[key], keys[key])
    origins = {axis: f"{origin} in {_nfc(file.name)}" for axis, origin in origins.items()}
    spec = OpSpec(f"{_nfc(file.stem)}/{name}", target, kernel, keys, buckets, static, origins)
    _check_limit(f"{base.path}.buckets", _variant_count(spec), "combinations", MAX_VARIANTS)
    if spec.backend_name is None:
        raise SchemaError(f"{base.path}.kernel", f"{kernel} has no back end for {target}; remove that target")
    return _with_shards(dataclasses.replace(spec, open_ended=_open_ended(op.axes, layers, target.platform)), layers)


def _open_ended(axes: tuple[str, ...], layers: list[_Layer], platform: str) -> tuple[str, ...]:
    layer = next((layer for layer in reversed(layers) if layer.open_ended is not None), layers[0])
    for axis in layer.open_ended or ():
        if axis not in axes:
            raise SchemaError(f"{layer.path}.open_ended", f"unknown axis {axis!r}; {suggest(axis, axes)}")
        if backend_of(platform).static_shapes:
            problem = f"shapes are static on {platform}; move this key to an `on.cuda` table"
            raise SchemaError(f"{layer.path}.open_ended", problem)
    return tuple(axis for axis in axes if axis in (layer.open_ended or ()))


def _with_shards(spec: OpSpec, layers: list[_Layer]) -> OpSpec:
    """Give `spec` the `shards` or the `mesh` of the last table that has either."""
    path = f"{layers[0].path}.shards"
    for layer in layers:
        if (mesh := _mesh(spec.op.params, layer)) or layer.shards:
            path = f"{layer.path}.{'mesh' if mesh else 'shards'}"
            spec = dataclasses.replace(spec, shards=layer.shards or math.prod(mesh.values()), mesh=mesh or None)
    try:
        if spec.shards > 1 or spec.target.topology:
            backend_of(spec.target.platform).check_shards(spec)
    except (ValueError, SchemaError) as error:
        raise SchemaError(path, str(error)) from None
    return spec if spec.shards > 1 else dataclasses.replace(spec, mesh=None)


def _is_mesh(params: type[Any], key: str) -> bool:
    """Tell whether `key` gives the op's mesh. An op may have a parameter of that name instead."""
    return key == "mesh" and key not in {field.name for field in dataclasses.fields(params)}


def _mesh(params: type[Any], layer: _Layer) -> dict[str, int]:
    if not any(_is_mesh(params, key) for key in layer.keys):
        return {}
    mesh: dict[str, int] = _decode_at(path := f"{layer.path}.mesh", dict[str, Count], layer.keys["mesh"])
    if not mesh:
        raise SchemaError(path, "expected an axis, as in mesh = { data = 2, model = 4 }")
    if layer.shards:
        raise SchemaError(path, "a mesh gives the number of devices; remove `shards`")
    return mesh


def _origin(layers: list[_Layer], part: str, key: str) -> str:
    """Return the dotted path of `key` in the last layer that sets it. `part` is "keys" or "buckets"."""
    layer = next((layer for layer in reversed(layers) if key in getattr(layer, part)), layers[0])
    return f"{layer.path}.buckets.{key}" if part == "buckets" else f"{layer.path}.{key}"


def _params(kind: type[Any], layers: list[_Layer]) -> dict[str, Any]:
    try:
        given = {key: value for layer in layers for key, value in layer.keys.items()}
        params = decode(kind, {key: value for key, value in given.items() if not _is_mesh(kind, key)})
    except SchemaError as error:
        raise SchemaError(_origin(layers, "keys", error.key.partition(".")[0]), error.problem) from None
    keys: dict[str, Any] = encode(dataclasses.asdict(params))
    return keys


def _buckets(axes: tuple[str, ...], layers: list[_Layer]) -> dict[str, tuple[int, ...]]:
    given = {axis: sizes for layer in layers for axis, sizes in layer.buckets.items()}
    for axis in given:
        if axis not in axes:
            raise SchemaError(_origin(layers, "buckets", axis), f"unknown axis; {suggest(axis, axes)}")
    for axis in axes:
        if axis not in given:
            raise SchemaError(_origin(layers, "buckets", axis), f"this axis is required; add {axis} = [...]")
    return {axis: _sizes(_origin(layers, "buckets", axis), given[axis]) for axis in axes}


def _sizes(path: str, value: object) -> tuple[int, ...]:
    sizes = _decode_at(path, Count | tuple[Count, ...], value)
    if sizes == ():
        raise SchemaError(path, "expected at least one size, found an empty list")
    return (sizes,) if isinstance(sizes, int) else tuple(sorted(set(sizes)))
