"""A block of a table's cells as they were written, before any is read as a number."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Line = tuple[int, list[str]]  # a line number and its cells
SAMPLE_LINES = 200  # from which a table's separator and header are found


@dataclass(frozen=True, eq=False)
class Grid:
    """The text of each column, and the number of each row's line.

    Attributes
    ----------
    stored : array of shape (n_rows, n_columns), or None
        The cells that a workbook holds as numbers, which need no parsing; NaN elsewhere.
    """

    columns: list[pa.Array]
    lines: np.ndarray
    stored: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Grid:
        stored = None if self.stored is None else self.stored[rows]
        return Grid([column[rows] for column in self.columns], self.lines[rows], stored)

    @classmethod
    def empty(cls, lines: np.ndarray, width: int) -> Grid:
        """Make a row of empty cells for each of `lines`."""
        return cls([pa.repeat("", len(lines))] * width, lines)

    @classmethod
    def join(cls, grids: Sequence[Grid]) -> Grid:
        """Put blocks of text one below another."""
        if len(grids) == 1:
            return grids[0]
        parts = zip(*(grid.columns for grid in grids), strict=True)
        columns = [pa.concat_arrays([each.cast(pa.large_string()) for each in p]) for p in parts]
        return cls(columns, np.concatenate([grid.lines for grid in grids]))

    def to_parse(self, column: int) -> pa.Array:
        """Return a column's stripped text, less the cells that are stored as numbers."""
        text = pc.utf8_trim_whitespace(self.columns[column])
        if self.stored is None:
            return text
        return pc.if_else(np.isnan(self.stored[:, column]), text, "")

    def filled_length(self) -> int:
        """Count the rows down to the last one that holds anything."""
        length = 0
        for column in self.columns:
            if length == len(self):
                break
            sizes = pc.binary_length(pc.utf8_trim_whitespace(column[length:])).to_numpy()
            length += int(np.flatnonzero(sizes)[-1]) + 1 if sizes.any() else 0
        return length


def without_empty_end(grids: Iterable[Grid]) -> Iterator[Grid]:
    """Drop the empty rows below the last filled one, which spreadsheets leave behind."""
    waiting: list[np.ndarray] = []
    for grid in grids:
        if length := grid.filled_length():
            yield from (Grid.empty(lines, len(grid.columns)) for lines in waiting if len(lines))
            waiting = []
        yield grid[:length]
        waiting.append(grid.lines[length:])
