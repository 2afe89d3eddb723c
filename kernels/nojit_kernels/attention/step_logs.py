"""Step logs: one ragged batch a line, as `{"q_lens": [...], "kv_lens": [...]}`."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nojit_aot import LogError, StepLog

_decode = json.JSONDecoder().raw_decode


class Step(NamedTuple):
    """One batch: each sequence's new tokens, and its length including them."""

    q_lens: list[int]
    kv_lens: list[int]


def count_steps(steps: Iterable[Step], page_size: int) -> dict[str, Counter[int]]:
    """Count the `steps` of each size, on each axis of the attention ops, for pages of `page_size`."""
    tokens, seqs, pages = Counter[int](), Counter[int](), Counter[int]()
    for q_lens, kv_lens in steps:
        tokens[sum(q_lens)] += 1
        seqs[len(q_lens)] += 1
        pages[-(-max(kv_lens) // page_size) if kv_lens else 0] += 1
    return {"tokens": tokens, "seqs": seqs, "pages_per_seq": pages}


def parse_steps(lines: Iterable[str]) -> Iterator[Step]:
    """Parse the `lines` of a log. Blank lines and other keys are skipped."""
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            if (step := _parse_step(text)) is None:
                raise LogError(f"line {number}: {_explain_error(text)}")
            yield step


def _parse_step(text: str) -> Step | None:
    """Parse one line, or return None. This is nearly all of `nojit plan`'s time, so no check loops in Python."""
    try:
        document, end = _decode(text)
        q_lens, kv_lens = document["q_lens"], document["kv_lens"]
        if end == len(text) and len(q_lens) == len(kv_lens) and type(sum(q_lens + kv_lens)) is int:  # noqa: SIM102
            if "-" not in text or min(q_lens + kv_lens, default=0) >= 0:
                return Step(q_lens, kv_lens)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        pass
    return None


def _explain_error(text: str) -> str:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return f"expected one whole JSON object, found {reprlib.repr(text)}; if the line was cut short, remove it"
    match document:
        case {"q_lens": list(q_lens), "kv_lens": list(kv_lens)}:
            wrong = [length for length in q_lens + kv_lens if type(length) is not int or length < 0]
            found = reprlib.repr(wrong[0]) if wrong else f"{len(q_lens)} and {len(kv_lens)} lengths"
        case _:
            found = reprlib.repr(document)
    return f"expected q_lens and kv_lens, two equally long lists of integers from 0; found {found}"


STEP_LOG = StepLog(Step._fields, parse_steps, count_steps, units={"page_size": 16})
