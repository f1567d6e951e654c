"""Find a table's header among its first lines, below any title."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pullback.core.reading import Training
from pullback.core.schema import loose
from pullback.files.grid import Line
from pullback.files.numbers import is_gap, is_number
from pullback.files.words import unquoted

_SAMPLE_CELLS = 20_000
_LONGEST_TITLE = 50  # lines


class Header(NamedTuple):
    """The columns' names, if any, the lines that they take, and the first line below them."""

    names: list[str] | None
    n_rows: int
    start: int


def find_header(
    head: list[Line],
    width: int,
    target: str | None = None,
    training: Training | None = None,
    present: bool | None = None,
) -> Header:
    """Find the header of a table of `width` columns. `present` says whether it has one.

    Examples
    --------
    >>> find_header([(1, ["Survey"]), (2, ["a", "b"]), (3, ["1", "2"])], 2)
    Header(names=['a', 'b'], n_rows=1, start=3)
    """
    lines = [(n, [unquoted(cell.strip()) for cell in cells]) for n, cells in head]
    if not any(any(cells) for _, cells in lines):
        raise ValueError("is empty.")
    top = _Top(lines, width, training)
    at = None if present is False else top.named(target)
    if at is None and present is not False:
        at = top.unnamed(bool(present))
    if at is None:
        return Header(None, 0, top.first_row())
    number, names = lines[at][0], top.widened(at)
    below = next((i for i in range(at + 1, len(lines)) if any(lines[i][1])), None)
    # A second row of words holds units, or the names under a row of groups. In a later file it
    # could as well be a damaged row, unless training had one too.
    may_be_two = training is None or training.reading.header_rows == 2
    if below is not None and may_be_two and top.is_second_header(below):
        return Header(_combined(names, lines[below][1], target), 2, lines[below][0] + 1)
    is_second = at > 0 and len(lines[at - 1][1]) == width and top.is_dense(at - 1)
    return Header(names, 1 + is_second, number + 1)


@dataclass(frozen=True, eq=False)
class _Top:
    """The first `lines` of a table, with stripped cells. Methods take positions among them."""

    lines: list[Line]
    width: int
    training: Training | None

    @cached_property
    def _used(self) -> int:
        table = (cells for _, cells in self.lines if len(cells) == self.width)
        return sum(map(any, zip(*table, strict=True)))

    def is_dense(self, at: int) -> bool:
        """A title is narrower than the table, or padded to its width with empty cells."""
        cells = self.lines[at][1]
        return len(cells) == self.width and 2 * sum(map(bool, cells)) > self._used

    @cached_property
    def _first(self) -> int:
        return next(filter(self.is_dense, range(len(self.lines))), 0)

    def _below(self, at: int) -> np.ndarray:
        rows = [c for _, c in self.lines[at + 1 :] if len(c) == self.width and any(c)]
        rows = rows[: max(_SAMPLE_CELLS // self.width, 20)]
        return np.array(rows, dtype=object).reshape(len(rows), self.width)

    def _compare(self, at: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Mark a line's numbers, its words, its cells that recur, and the numeric columns below."""
        cells, body = self.lines[at][1], self._below(at)
        flat = body.ravel().tolist()
        found, gaps = (test(flat).reshape(body.shape).sum(0) for test in (is_number, is_gap))
        numbers, recurs = is_number(cells), (body == np.array(cells, dtype=object)).any(0)
        return numbers, ~numbers & ~is_gap(cells), recurs, 2 * found > len(body) - gaps

    def named(self, target: str | None) -> int | None:
        """Find the line that holds the names that are expected."""
        names = (self.training and self.training.names) or []
        if names and is_number(names).all():
            # Numbers name columns only if a header held them in training.
            had_header = self.training is not None and self.training.reading.header_rows
            names = names if had_header else []
        wanted = set(map(loose, names))
        is_word = target not in (None, "last") and not str(target).isdecimal()
        for at, (_, cells) in enumerate(self.lines[:_LONGEST_TITLE]):
            if abs(len(cells) - self.width) > 1 or not any(cells):
                continue
            spelled = set(map(loose, cells))
            share = len(wanted & spelled) / max(len(wanted), 1)
            is_full = 2 * sum(map(bool, cells)) > self._used
            if (share > 0.5 and not is_number(cells).any()) or share == 1:
                return at
            if is_word and is_full and loose(target) in spelled:
                return at
            if self.is_dense(at) and not _counts(cells):
                numbers, words, _, numeric = self._compare(at)
                if numbers.any() and not (words & numeric).any():
                    return None  # the rows have begun
        return None

    def unnamed(self, is_present: bool) -> int | None:
        """Find a header by how it differs from the rows."""
        at = self._first
        if len(self.lines[at][1]) == self.width and self._looks_like_header(at, is_present):
            return at
        above = self.lines[at - 1][1] if at else []
        is_beside = abs(len(above) - self.width) == 1 and sum(map(bool, above)) > 1
        if is_beside and not is_number(above).any() and len(set(above)) == len(above):
            return at - 1
        return at if is_present else None

    def _looks_like_header(self, at: int, is_present: bool) -> bool:
        number, cells = self.lines[at]
        numbers, words, recurs, numeric = self._compare(at)
        training = self.training
        if training is not None and len(training.schema.categories) == training.schema.width:
            known = {loose(v) for values in training.schema.categories.values() for v in values}
            if 2 * sum(loose(cell) in known for cell in cells) >= training.schema.width:
                return False
        if _counts(cells) and not (words & ~numeric & recurs).any():
            return is_present or self._counts_columns(number, cells, at, recurs)
        if not numeric.any():
            return not numbers.any() and not recurs.any()
        above_numbers = (words & numeric).sum()
        return bool(
            above_numbers > 0.5 * numeric.sum()
            or (
                above_numbers
                and not recurs[words].any()
                and words[~numeric].all()
                and len(set(cells)) == len(cells)
            )
        )

    def _counts_columns(self, number: int, cells: list[str], at: int, recurs: np.ndarray) -> bool:
        """Tell pandas' default names, 0, 1, 2 and so on, from a row that happens to count."""
        training, body = self.training, self._below(at)
        if training is not None:
            if training.reading.header_rows == 0:
                return False
            if training.names is not None and not is_number(training.names).all():
                return False
        counted = [i for i, cell in enumerate(cells) if cell.isdecimal()]
        has_fractions = len(body) > 1 and any(
            not any(cell.lstrip("-").isdecimal() for cell in body[:, i]) for i in counted
        )
        last_is_new = not is_number(cells[-1:])[0] and not recurs[-1] and bool(cells[-1])
        if has_fractions or last_is_new or (len(counted) > 3 and not recurs[counted].all()):
            return True
        if len(counted) < 3 and recurs[counted].all() and len(body) > 1 and self._is_whole(body):
            return False
        raise ValueError(
            f"line {number} counts from 0, so it may be pandas' names for the columns, or a row; "
            "say which with --header or --no-header."
        )

    @staticmethod
    def _is_whole(body: np.ndarray) -> bool:
        return not any("." in cell for cell in body.ravel())

    def is_second_header(self, at: int) -> bool:
        """Tell whether the line below a header holds only words where the rows hold numbers."""
        if len(self.lines[at][1]) != self.width:
            return False
        numbers, words, recurs, numeric = self._compare(at)
        above_numbers = (words & numeric).sum()
        is_new = not recurs[words].any() and not numbers[numeric].any()
        return bool(is_new and above_numbers and (above_numbers > 1 or words[~numeric].all()))

    def widened(self, at: int) -> list[str]:
        """Return a header's names, though it or the rows end in a separator, or R wrote it."""
        (number, names), body = self.lines[at], self._below(at)
        if len(names) > self.width and not names[-1]:
            names = names[:-1]
        elif len(names) > self.width and names[0] == "#":
            names = names[1:]
        elif len(names) < self.width and not any(body[:, -1]):
            names = [*names, ""]
        elif len(names) < self.width and len(set(body[:, 0])) == len(body):
            names = ["", *names]  # R gives its row names no heading
        if len(names) != self.width:
            raise ValueError(
                f"line {number} has {len(names)} names, but the rows have {self.width} cells."
            )
        return [names[0].removeprefix("# "), *names[1:]]  # as NumPy writes a header

    def first_row(self) -> int:
        """Return the line on which a table without a header starts."""
        above = self.lines[: self._first]
        if not any(any(cells) for _, cells in above):
            return self.lines[0][0]
        # A line above the table that holds a number may be a damaged row, so it is no title.
        damaged = (number for number, cells in above if is_number(cells).any())
        return next(damaged, self.lines[self._first][0])


def _counts(cells: Sequence[str]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, after any index and before any label."""
    names = list(cells[1:] if not cells[0] else cells)
    if len(names) > 2 or (len(names) == 2 and not is_number(names[1:])[0]):
        names = names[:-1] if names[-1] == "0" or not is_number(names[-1:])[0] else names
    return bool(names) and names == [str(i) for i in range(len(names))]


def _combined(upper: list[str], lower: list[str], target: str | None) -> list[str]:
    """Name columns by the first of two header rows that tells them apart, or else by both."""
    for names in upper, [low or up for up, low in zip(upper, lower, strict=True)]:
        if all(names[1:]) and len(set(names)) == len(names):
            return names
    joined, group = [], ""
    for up, low in zip(upper, lower, strict=True):
        group = up or group  # a merged cell names only its first column
        joined.append(up if up == target else f"{group} {low}".strip())
    return joined
