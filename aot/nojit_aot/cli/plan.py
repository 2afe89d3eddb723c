"""`nojit plan`."""

import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nojit.format.schema import suggest
from nojit.runtime import PLATFORMS
from nojit_aot.authoring.targets import parse_target
from nojit_aot.buckets import report
from nojit_aot.buckets.axis import choose_buckets
from nojit_aot.buckets.logs import Traffic, default_units, read_logs
from nojit_aot.errors import LogError, needing_extra
from nojit_aot.spec import short_name

if TYPE_CHECKING:
    from nojit_aot.buckets.update import ManifestOp

DEFAULT_MULTIPLE = 8

# An axis, or None for the main one, and a number.
_Settings = tuple[tuple[str | None, int], ...]
_FILE = click.Path(dir_okay=False, path_type=Path)


def _setting(text: str) -> tuple[str | None, int]:
    if not (match := re.fullmatch(r"(?:(\w+)=)?([1-9]\d{0,9})", text)):
        raise ValueError(f"expected a positive integer such as 8, or seqs=8; found {text!r}")
    return match[1], int(match[2])


def _scope(text: str) -> str:
    return text if text in PLATFORMS else str(parse_target(text))


def _chart_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"expected a name that ends in .png, .svg or .pdf, found {text!r}")
    return Path(text)


def _axis_option(*names: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, type=_setting, metavar="[AXIS=]N", **more)


def _unit_options(command: Any) -> Any:
    """Add an option for each unit that an installed format of step log counts in."""
    for key, default in default_units().items():
        text = f"For step logs.  [default: the manifest's, or {default}]"
        command = click.option(f"--{key.replace('_', '-')}", type=click.IntRange(1), help=text)(command)
    return command


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=_FILE)
@_axis_option("--buckets", "counts", required=True, help="How many buckets. An axis that is not named gets one.")
@_axis_option("--multiple", "multiples", help=f"Buckets are multiples of this.  [default: {DEFAULT_MULTIPLE}]")
@_axis_option("--limit", "limits", help="The largest bucket covers this.  [default: the largest size seen]")
@click.option("--op", metavar="NAME", help="Which op, where saved stats or the manifest have several.")
@_unit_options
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column of a CSV that is not an axis.")
@click.option("--update", type=_FILE, metavar="MANIFEST", help="Write the axes that --buckets names into this file.")
@click.option("--on", "scope", type=_scope, metavar="T", help="Choose buckets for one platform or target.")
@click.option("--plot", type=_chart_path, metavar="FILE", help="Draw the traffic and the padding: PNG, SVG or PDF.")
@click.option("--json", "as_json", is_flag=True, help="Print the buckets and the figures as JSON.")
def plan(
    logs: tuple[Path, ...],
    counts: _Settings,
    multiples: _Settings,
    limits: _Settings,
    op: str | None,
    ignore: tuple[str, ...],
    update: Path | None,
    scope: str | None,
    plot: Path | None,
    as_json: bool,
    **given_units: int | None,
) -> None:
    """Find the buckets that pad logged traffic least.

    A LOG is the JSON of bundle.stats(), a step log, or a CSV with a column for each axis. A bare N is for `tokens`, or
    else for the first axis.
    """
    manifest = _open_manifest(update, op, scope) if update else None
    units = {key: size for key, size in given_units.items() if size}
    if manifest:
        op, units = op or manifest.name, manifest.units | units
    traffic = read_logs(logs, op, units, ignore)
    if len(traffic.ops) > 1:
        click.echo(f"Added up the stats of different ops: {', '.join(traffic.ops)}.", err=True)
    axes = _axes_for(manifest, traffic) if manifest else list(traffic.counts)
    count, multiple, limit = (_by_axis(settings, axes) for settings in (counts, multiples, limits))
    multiple = dict.fromkeys(axes, DEFAULT_MULTIPLE) | multiple
    for spec in manifest.specs if manifest else ():
        multiple = {axis: math.lcm(step, spec.signature.multiple_of(axis)) for axis, step in multiple.items()}
    choices = [
        choose_buckets(axis, traffic.counts[axis], count.get(axis, 1), multiple[axis], limit.get(axis))
        for axis in axes
        if axis in count or not manifest
    ]
    if plot:
        with needing_extra("plan"):
            from nojit_aot.buckets.chart import draw
        draw(choices, plot)
    if as_json:
        click.echo(json.dumps(report.as_json(choices), indent=2))
    else:
        click.echo("\n".join(report.as_toml(choices, short_name(op or next(iter(traffic.ops), "attention")), scope)))
    if manifest:
        buckets = {choice.axis: choice.buckets for choice in choices}
        updated = manifest.update(buckets)
        click.echo(f"Updated {update}.", err=True)
        for before, after in zip(manifest.specs, updated, strict=True):
            if not scope or f"{after.target}:".startswith(f"{scope}:"):
                click.echo("  " + "; ".join(report.update_notes(buckets, before, after)), err=True)


def _open_manifest(path: Path, op: str | None, scope: str | None) -> "ManifestOp":
    with needing_extra("plan"):
        from nojit_aot.buckets.update import ManifestOp
    return ManifestOp(path, op, scope)


def _axes_for(manifest: "ManifestOp", traffic: Traffic) -> list[str]:
    spec = manifest.specs[0]
    if not (axes := [axis for axis in spec.buckets if axis in traffic.counts]):
        raise LogError(f"{spec.name} has the axes {', '.join(spec.buckets)}, and the log {', '.join(traffic.counts)}")
    for key, size in manifest.units.items():
        if traffic.units.get(key, size) != size:
            raise LogError(
                f"the log counts with {key} = {traffic.units[key]}, and {manifest.path} has {key} = {size}; "
                "name the log's platform with --on"
            )
    return axes


def _by_axis(settings: _Settings, axes: Sequence[str]) -> dict[str, int]:
    main = "tokens" if "tokens" in axes else axes[0]
    for axis, _ in settings:
        if axis is not None and axis not in axes:
            raise LogError(f"there is no axis {axis!r}; {suggest(axis, axes)}")
    return {axis or main: number for axis, number in settings}
