"""Read CSV logs: a header of axes, then one call on each row."""

import csv
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator

from nojit_aot.errors import LogError

# A spreadsheet may write 12 as 12.0 or 12,00. Three zeros could be a thousands group.
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,]0{1,2})?")


def count_columns(lines: Iterator[str], ignored: Collection[str]) -> dict[str, Counter[int]]:
    """Count the calls of each size in `lines`, for each column that has a name and is not `ignored`."""
    start, first = next((at, line) for at, line in enumerate(lines) if line.strip())
    rows = csv.reader(itertools.chain([first], lines), delimiter=max(",;\t|", key=first.count), skipinitialspace=True)
    try:
        filled = (row for row in rows if "".join(row).strip())
        header = next(filled, [])
        columns = [(at, axis, Counter[int]()) for axis, at in _axes(header, ignored).items()]
        for row in filled:
            if len(row) != len(header):
                row = _fit_row(row, header)
            for at, axis, counts in columns:
                cell = row[at]
                counts[int(cell) if cell.isdecimal() and len(cell) < 19 else _read_size(axis, cell)] += 1
    except (csv.Error, LogError) as error:
        raise LogError(f"line {start + rows.line_num}: {error}") from None
    return {axis: counts for _, axis, counts in columns}


def _axis_name(heading: str) -> str:
    return "_".join(heading.lower().split())


def _axes(header: list[str], ignored: Collection[str]) -> dict[str, int]:
    skipped = {"", *map(_axis_name, ignored)}
    names = [(name, at) for at, name in enumerate(map(_axis_name, header)) if name not in skipped]
    if not names or not all(name.isidentifier() for name, _ in names):
        raise LogError(
            f"expected a header that names axes, such as tokens,seqs; found {reprlib.repr(header)}. "
            "Put the header first, and leave out other columns with --ignore"
        )
    if len(dict(names)) < len(names):
        raise LogError(f"expected one column for each axis, found a name twice in {reprlib.repr(header)}")
    return dict(names)


def _fit_row(row: list[str], header: list[str]) -> list[str]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise LogError(
            f"expected no more cells than the header {reprlib.repr(header)} has, found {reprlib.repr(row)}; "
            "put the header first, and write sizes without thousands separators"
        )
    return row + [""] * (len(header) - len(row))


def _read_size(axis: str, cell: str) -> int:
    if match := _WHOLE.fullmatch(cell.strip()):
        return int(match[1])
    raise LogError(
        f"{axis}: expected a size in plain digits, such as 2048, found {reprlib.repr(cell)}; correct the row, remove "
        f"any title above the header, or pass --ignore {axis} if that column is not an axis"
    )
