import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import jax

from nojit.format.index import Variant
from nojit_aot.backends.xla.compile import export_variant
from nojit_aot.backends.xla.devices import use_only_the_cpu
from nojit_aot.spec import OpSpec
from tools.mosaic import faulty
from tools.mosaic.cases import cases
from tools.mosaic.layout import CHECKED_CHIPS, OLD_PYTHON, export_for, kernels_in, lay_out
from tools.mosaic.tiling import broken_rules


def problems(export: Callable[[], jax.export.Exported], chip: str, old_python: Path) -> list[str] | None:
    """Return why `chip` would refuse the Pallas kernels of the module from `export`, or None if it has none."""
    try:
        kernels = kernels_in(export())
    except (ValueError, NotImplementedError) as error:
        return [str(error)]
    if not kernels:
        return None
    refusals = [layout.error for layout in lay_out(kernels, chip, old_python) if layout.error]
    return refusals + [rule for kernel in kernels for rule in broken_rules(kernel)]


def refuses_faulty_kernels(old_python: Path) -> bool:
    sound, chip = True, CHECKED_CHIPS[-1]
    for name, (function, reason) in faulty.KERNELS.items():
        found = problems(lambda function=function: export_for(chip, function, faulty.ARGUMENT), chip, old_python)
        refused = any(reason in problem for problem in found or ())
        click.echo(f"refused  {name}, as it must be" if refused else f"FAILED   {name}: expected {reason!r}: {found}")
        sound &= refused
    return sound


@click.command()
@click.option("--old-python", type=click.Path(exists=True, path_type=Path), default=OLD_PYTHON, show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=2, show_default=True)
def main(old_python: Path, jobs: int) -> None:
    """Check every Pallas kernel against Mosaic's layout passes and the tiling rules."""
    use_only_the_cpu()
    old_python = old_python.absolute()
    if not refuses_faulty_kernels(old_python):
        sys.exit(1)

    def check(case: tuple[OpSpec, Variant]) -> tuple[OpSpec, list[str] | None]:
        spec, _ = case
        found = problems(lambda: jax.export.deserialize(bytearray(export_variant(*case))), spec.target.chip, old_python)
        return spec, found

    passed = failed = 0
    with ThreadPoolExecutor(jobs) as pool:
        for spec, found in pool.map(check, cases(CHECKED_CHIPS)):
            verdict = "no Pallas" if found is None else "FAILED" if found else "ok"
            click.echo("\n    ".join([f"{verdict:8} {spec.target} {spec.name}", *(found or ())]))
            passed, failed = passed + (found == []), failed + bool(found)
    click.echo(f"{passed} modules passed, {failed} failed")
    sys.exit(bool(failed))


main()
