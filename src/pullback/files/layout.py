"""Find the table in a text file or a worksheet: its delimiter, header and rows."""

from __future__ import annotations

import csv
import gzip
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from pullback.core.schema import loose
from pullback.files.numbers import MISSING, is_number

Line = tuple[int, list[str]]  # a line number and its cells
_SAMPLE = 200  # lines
_SAMPLE_CELLS = 20_000
_DELIMITERS = "\t", ";", "|", ",", " "  # on a tie the first wins: commas may be decimal marks


def _split(text: Iterable[str], delimiter: str, first: int = 0) -> Iterator[Line]:
    reader = csv.reader(
        map(str.strip, text) if delimiter == " " else text,
        delimiter=delimiter,
        skipinitialspace=True,
    )
    for cells in reader:
        if len(cells) > 1 or (cells and cells[0].strip()):
            yield first + reader.line_num, cells


def text_lines(path: Path) -> tuple[Iterator[Line], str]:
    """Return the lines of a delimited file that are not empty, and its delimiter."""

    def text() -> Iterator[str]:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file

    stream = text()
    head = list(islice(stream, _SAMPLE))

    def regularity(delimiter: str) -> float:
        widths = [len(cells) for _, cells in _split(head, delimiter)] or [1]
        width, count = Counter(reversed(widths)).most_common(1)[0]
        # Spaces also stand inside cells, so they must fit much better than the others do.
        return 0 if width == 1 else count / len(widths) - (0.4 if delimiter == " " else 0)

    delimiter = max(_DELIMITERS, key=regularity)
    if regularity(delimiter) <= 0:
        delimiter = "\t"  # one column
    return _split(chain(head, stream), delimiter), delimiter


def sheet_lines(path: Path) -> Iterator[Line]:
    """Return the rows of a workbook's first sheet that are not empty."""
    sheet = pd.read_excel(path, header=None, dtype=str, keep_default_na=False).fillna("")
    return ((n, cells) for n, cells in enumerate(sheet.to_numpy().tolist(), 1) if any(cells))


def split_header(
    lines: Iterator[Line], expected: Sequence[str] = ()
) -> tuple[list[str] | None, int, Iterator[Line]]:
    """Skip any title, and return the header (None if there is none), the width and the rows.

    `expected` holds names that would mark a line as the header.
    """
    head = list(islice(lines, _SAMPLE))
    if not head:
        raise ValueError("is empty.")
    width = Counter(len(cells) for _, cells in reversed(head)).most_common(1)[0][0]
    table = [(n, [cell.strip() for cell in cells]) for n, cells in head if len(cells) == width]
    used = sum(map(any, zip(*(cells for _, cells in table), strict=True)))
    # A title is narrower than the table, or padded to its width with empty cells.
    start = next((i for i, (_, cells) in enumerate(table) if 2 * sum(map(bool, cells)) > used), 0)
    number, first = table[start]
    if _is_header(first, [cells for _, cells in table[start + 1 :]], expected):
        return first, width, chain((line for line in head if line[0] > number), lines)
    # Without a header, a line above the table that holds a number may be a damaged row.
    above = [line for line in head if line[0] < number]
    rows = [line for line in above if not any(line[1]) or is_number(pd.Series(line[1])).any()]
    return None, width, chain(rows, head[len(above) :], lines)


def _is_header(first: list[str], below: list[list[str]], expected: Sequence[str]) -> bool:
    named = [cell for cell in first if cell]
    if len(named) > 2 and named[:-1] == [str(i) for i in range(len(named) - 1)]:
        return True  # pandas' default names
    below = below[: max(_SAMPLE_CELLS // len(first), 20)]
    body = pd.DataFrame(below, columns=range(len(first)), dtype=object)
    cells = pd.Series(first, dtype=str)
    recurs = (body == cells).any()
    is_word = ~is_number(cells) & ~cells.isin(MISSING)
    if (is_word & ~recurs & cells.map(loose).isin([loose(name) for name in expected])).any():
        return True
    numbers = (
        is_number(pd.Series(body.to_numpy().ravel(), dtype=str)).to_numpy().reshape(body.shape)
    )
    numeric = 2 * numbers.sum(0) > (~body.isin(MISSING)).sum()
    if numeric.any():
        return bool(
            (is_word & numeric).sum() > 0.5 * numeric.sum()
            or (
                (is_word & numeric).any()
                and not recurs[is_word].any()
                and is_word[~numeric].all()
                and len(set(named)) == len(named)
            )
        )
    return not recurs.any()
