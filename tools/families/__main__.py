"""Run `nojit init` on each family of transformers, and compare a tiny model of it with the stock logits on `cpu`.

python -m tools.families                  # every causal and image-text family
python -m tools.families llama qwen3_next

A family `matches`, is `refused` by name, or has `no model` if transformers cannot run the tiny one that is made for it.
Any other outcome is in capitals, and fails the sweep.
"""

import tempfile
import warnings
from collections import Counter
from pathlib import Path

import click
import transformers

from tools.families import sweep, tiny

FAMILIES = sorted({*tiny.CAUSAL, *tiny.MULTIMODAL})
FAILURES = ("WRONG", "CRASHED", "NOT TRACED", "INSENSITIVE")


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(FAMILIES), metavar="[FAMILY]...")
def main(families: tuple[str, ...]) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    print(f"{'family':28}{'default':10}tiny")
    counts: Counter[tuple[str, str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for family in families or FAMILIES:
            default, (status, detail) = sweep.check(family, Path(folder))
            at_full_size = default.status if default else "written"
            kind = "causal" if family in tiny.CAUSAL else "image-text"
            counts.update([(kind, "default", at_full_size), (kind, "tiny", status)])
            print(f"{family:28}{at_full_size:10}{status:18}{' '.join(detail.split())[:200]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for (kind, size, status), count in sorted(counts.items()):
        print(f"{kind:12}{size:9}{status:18}{count:4}")
    if failures := sum(count for (_, _, status), count in counts.items() if status in FAILURES):
        raise click.ClickException(f"{failures} families failed")


if __name__ == "__main__":
    main()
