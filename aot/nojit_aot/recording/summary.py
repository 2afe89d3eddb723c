"""What `nojit record` says when the command has ended."""

from collections.abc import Iterator

from nojit.format.recorded import is_constant
from nojit_aot.spec.recording import KernelRecord, Recording, texts_of

_MOST_VALUES = 12


def summary(recording: Recording, new_variants: int, notes: list[dict[str, str]]) -> Iterator[str]:
    """Yield the lines. `notes` are those of the journal."""
    kernels = sorted(recording.kernels.values(), key=lambda kernel: kernel.name)
    variants = sum(variant.count() for kernel in kernels for variant in kernel.variants)
    yield f"{recording.origin} has {len(kernels)} kernels and {variants} variants, of which {new_variants} are new."
    if changed := [f"  {kernel.name}: {line}" for kernel in kernels for line in _changing_constexprs(kernel)]:
        yield "These constexprs took several values. If they follow requests, add the values that were not seen:"
        yield from changed
    if inductor := {note["inductor"] for note in notes if "inductor" in note}:
        yield f"{len(inductor)} kernels of torch.compile's Inductor were left to torch's own cache."
    for note in (note for note in notes if "unrecorded" in note):
        yield f"NOT RECORDED: {note['unrecorded']}: {note.get('reason')}"


def _changing_constexprs(kernel: KernelRecord) -> Iterator[str]:
    """Those that an autotuner sets are left out, since it chooses among what was built."""
    values: dict[str, dict[str, None]] = {}
    for variant in kernel.variants:
        for name, value in variant.arguments.items():
            values.setdefault(name, {}).update(dict.fromkeys(texts_of(value)))
    tuned = {name for choice in kernel.choices for name in choice.config}
    for name, texts in values.items():
        if len(texts) > 1 and name not in tuned and all(map(is_constant, texts)):
            shown = sorted((text[1:] for text in texts), key=lambda text: (len(text), text))
            shown = shown if len(shown) <= _MOST_VALUES else [*shown[: _MOST_VALUES - 2], "...", shown[-1]]
            yield f"{name} = {', '.join(shown)}"
