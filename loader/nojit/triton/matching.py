"""Choose the built variant for a launch, and the built config for an autotune key; or say why there is none."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from nojit.format.recorded import SLOW_KINDS, BuiltVariant, Choice, Definition, Specialization, without_hint


def choose_variant(variants: Sequence[BuiltVariant], launch: Specialization, exact: bool) -> BuiltVariant | None:
    """Return the variant with the most hints, of those whose hints all hold. If `exact`, it must have every hint."""
    fitting = [each for each in variants if each.specialization.options == launch.options and _fits(each, launch)]
    best = min(fitting, key=lambda each: (len(lost_hints(each, launch)), each.kind in SLOW_KINDS), default=None)
    return None if best is None or (exact and lost_hints(best, launch)) else best


def lost_hints(variant: BuiltVariant, launch: Specialization) -> list[str]:
    """Return the arguments for which the JIT would have a hint that the variant lacks."""
    built = variant.specialization.arguments
    return [name for name, text in launch.arguments.items() if name not in variant.unread and built[name] != text]


def explain_variant(variants: Sequence[BuiltVariant], launch: Specialization, exact: bool) -> str:
    """Say in which arguments and options a launch differs from the nearest variant."""
    nearest = min((_differences(each, launch, exact) for each in variants), key=len, default=[])
    found = launch.arguments | {f"option {name}": text for name, text in launch.options.items()}
    built = [each.specialization for each in variants]
    reasons = []
    for name in nearest[:4]:
        values = (it.options.get(name[7:]) if name.startswith("option ") else it.arguments.get(name) for it in built)
        shown = list(dict.fromkeys(map(_shown, values)))
        listed = ", ".join(shown if len(shown) <= 8 else [*shown[:4], "...", *shown[-3:]])
        alone = " with these other arguments" * (_shown(found.get(name)) in shown)
        reasons.append(f"{name} is {_shown(found.get(name))}, which was not built{alone} (built: {listed})")
    return "; ".join(reasons) or "none of its variants was built"


def explain_source(recorded: Mapping[str, Definition], found: Mapping[str, Definition]) -> str:
    """Say how a live kernel differs from the recorded one of the same name."""
    for name, now in found.items():
        if (was := recorded.get(name)) is None or was.source != now.source:
            return f"the source of {name} has changed since it was recorded"
        for key in sorted({*was.globals, *now.globals}):
            if was.globals.get(key) != now.globals.get(key):
                return f"the global {key} of {name} is {now.globals.get(key)}, and was {was.globals.get(key)}"
        if was != now:
            return f"the defaults or the decorator of {name} have changed since it was recorded"
    return "its source has changed since it was recorded"


class Choices:
    """A kernel's recorded autotune choices, grouped by their dtypes and flags."""

    def __init__(self, choices: Iterable[Choice]) -> None:
        self._groups: dict[Hashable, list[tuple[list[float], Choice]]] = {}
        for choice in sorted(choices, key=lambda choice: not choice.timed):
            flags, sizes = _split(choice)
            self._groups.setdefault(flags, []).append((sizes, choice))

    def nearest(self, wanted: Choice) -> list[Choice]:
        """Return those with the wanted key's dtypes and flags, by how near their integers are to its own."""
        flags, sizes = _split(wanted)
        return [choice for _, choice in sorted(self._groups.get(flags, ()), key=lambda it: math.dist(it[0], sizes))]

    def nearest_of_any(self, wanted: Choice) -> list[Choice]:
        """Return all choices with as many sizes as the wanted key, whatever their dtypes and flags, nearest first."""
        _, sizes = _split(wanted)
        found = [each for group in self._groups.values() for each in group if len(each[0]) == len(sizes)]
        return [choice for _, choice in sorted(found, key=lambda it: math.dist(it[0], sizes))]


def _split(choice: Choice) -> tuple[Hashable, list[float]]:
    """Split a key into its flags, which are all but its sizes, and the logarithms of its sizes."""
    key = sorted(choice.key.items())
    flags = tuple((name, text[1:].isdecimal() or text) for name, text in key), frozenset(choice.dtypes.items())
    return flags, [math.log1p(int(text[1:])) for _, text in key if text[1:].isdecimal()]


def _fits(variant: BuiltVariant, launch: Specialization) -> bool:
    built, given = variant.specialization.arguments, launch.arguments
    return (built.keys() ^ given.keys()).issubset(variant.unread) and all(
        name in variant.unread or built[name] == text or built[name] == without_hint(text)
        for name, text in given.items()
    )


def _differences(variant: BuiltVariant, launch: Specialization, exact: bool) -> list[str]:
    built, options = variant.specialization.arguments, variant.specialization.options
    arguments = [
        name
        for name, text in launch.arguments.items()
        if name not in variant.unread and built.get(name) not in (text, text if exact else without_hint(text))
    ]
    names = sorted({*options, *launch.options})
    return arguments + [f"option {name}" for name in names if options.get(name) != launch.options.get(name)]


def _shown(text: str | None) -> str:
    return "the default" if text is None else text.removeprefix("=")[:80]
