"""Gather lines into records, so that a stray quote cannot swallow the rows below it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from pullback.files.numbers import is_number, is_number_or_gap

_LONGEST_CELL = 5000  # lines
_INSIDE = r'(?:[^"]|"")*'


def split(line: str, separator: str) -> list[str]:
    """Split one record, for a look at it."""
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), None) or [""]


@dataclass(frozen=True)
class Quoting:
    """The quotes of a table whose rows have `width` cells.

    Examples
    --------
    >>> lines = ['1,"big one\\n', '2,pipe 5"\\n', '3,"two\\n', 'lines"\\n']
    >>> Quoting(",", 2).records(lines, 1, iter([]))
    ([1, 2, 3], ['1,\"\"\"big one"\\n', '2,pipe 5"\\n', '3,"two\\nlines"\\n'])
    """

    separator: str
    width: int

    @cached_property
    def _mark(self) -> str:
        return f"\\x{ord(self.separator):02x}"

    def records(
        self, lines: list[str], first: int, rest: Iterator[str]
    ) -> tuple[list[int], list[str]]:
        """Return the number of each record's first line, and its text with every quote closed.

        `lines` count from `first`, and grow by any of the `rest` that had to be looked at.
        """
        if not any('"' in line for line in lines):
            return list(range(first, first + len(lines))), lines
        s = self._mark
        cell = rf'(?:"{_INSIDE}"(?:[^"{s}][^{s}]*)?| *(?:[^ "{s}][^{s}]*)?)'
        array = pa.array(lines, pa.large_string())
        sound = pc.match_substring_regex(array, rf"^{cell}(?:{s}{cell})*$").to_pylist()
        numbers, records, at = [], [], 0
        while at < len(lines):
            record, count = lines[at], 1
            if at >= len(sound) or not sound[at]:
                record, count = self._mend(lines, at, rest, first + at)
            numbers.append(first + at)
            records.append(record)
            at += count
        return numbers, records

    def _mend(self, lines: list[str], at: int, rest: Iterator[str], number: int) -> tuple[str, int]:
        """Return the record that starts on line `at`, and the number of lines that it takes."""
        s, text, cells, count = self._mark, lines[at], list[str](), 1
        closed = re.compile(rf' *("{_INSIDE}+"[^{s}\n]*)|(?! *")([^{s}\n]*)')
        while True:
            if found := closed.match(text):
                cell, text = found[1] or found[2], text[found.end() :]
            else:
                below = self._until_closed(lines, at + count, rest)
                if below and not self._is_stray(cells, text, below, number):
                    text, count = text + "".join(below), count + len(below)
                    continue
                if not self._is_row(self._as_written(cells, text)):
                    raise ValueError(f"line {number} opens a quote that is never closed.")
                cell = re.split(rf"[{s}\n]", text, maxsplit=1)[0]
                cell, text = '"' + cell.replace('"', '""') + '"', text[len(cell) :]
            cells.append(cell)
            if not text.startswith(self.separator):
                return self.separator.join(cells) + "\n", count
            text = text[1:]

    def _until_closed(self, lines: list[str], start: int, rest: Iterator[str]) -> list[str]:
        """Return the lines up to the quote that ends an open cell; none, unless one does."""
        for at in range(start, start + _LONGEST_CELL):
            lines += islice(rest, at + 1 - len(lines)) if at >= len(lines) else ()
            if at >= len(lines):
                break
            if found := re.match(rf'{_INSIDE}+"( *(?:{self._mark}|$))?', lines[at]):
                return [] if found[1] is None else lines[start : at + 1]
        return []

    def _as_written(self, cells: list[str], text: str) -> list[str]:
        """Split a line whose open quote, at the start of `text`, is only a character."""
        return [cell.strip('"') for cell in cells] + split(text.lstrip(' "'), self.separator)

    def _is_row(self, cells: list[str]) -> bool:
        return len(cells) == self.width

    def _is_stray(self, cells: list[str], text: str, below: list[str], number: int) -> bool:
        """Tell whether the lines that a pair of quotes encloses are rows of the table."""
        own = self._as_written(cells, text)
        others = [split(line, self.separator) for line in below if line.strip()]
        if not all(map(self._is_row, [own, *others])):
            return False
        numeric = is_number(own)
        if not numeric.any():
            raise ValueError(
                f"line {number} opens a quote that line {number + len(below)} closes, but the "
                "lines between look like rows; remove the quote, or the line breaks."
            )
        return any(is_number_or_gap(row)[numeric].all() for row in others)
