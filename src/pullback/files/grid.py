"""A block of a text table's cells, held as one array so that wide tables cost no more a cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pullback.files.layout import Line
from pullback.files.numbers import MISSING

_BLOCK_CELLS = 1 << 20


@dataclass(frozen=True, eq=False)
class Grid:
    """Stripped `cells`, row after row, with the number of each row's line."""

    cells: pa.Array
    lines: pd.Index
    names: list[str]

    @classmethod
    def blocks(cls, rows: Iterator[Line], names: list[str]) -> Iterator[Grid]:
        """Gather rows into blocks of bounded size, at least one."""
        width, size = len(names), max(_BLOCK_CELLS // len(names), 1)
        while True:
            block = list(islice(rows, size))
            for number, cells in block:
                if len(cells) != width:
                    raise ValueError(
                        f"line {number} has {len(cells)} cells, but the table has {width}."
                    )
            flat = pa.array(list(chain.from_iterable(row for _, row in block)), pa.large_string())
            lines = pd.Index([number for number, _ in block], dtype=int)
            yield cls(pc.utf8_trim_whitespace(flat), lines, names)
            if len(block) < size:
                return

    @classmethod
    def join(cls, grids: Sequence[Grid]) -> Grid:
        """Put blocks one below another."""
        lines = grids[0].lines.append([grid.lines for grid in grids[1:]])
        return cls(pa.concat_arrays([grid.cells for grid in grids]), lines, grids[0].names)

    def _take(self, columns: Sequence[int]) -> pa.Array:
        if len(columns) == len(self.names):
            return self.cells
        starts = len(self.names) * np.arange(len(self.lines))
        return self.cells.take(np.add.outer(starts, np.array(columns, dtype=int)).ravel())

    def text(self, wanted: Sequence[str]) -> pd.DataFrame:
        """Return some columns as text, indexed by line number."""
        at = {name: i for i, name in enumerate(self.names)}
        columns = {name: self._take([at[name]]).to_pandas().array for name in wanted}
        return pd.DataFrame(columns, index=self.lines)

    def plain_numbers(self, wanted: Sequence[str]) -> pd.DataFrame:
        """Read at once the `wanted` columns that start as plain numbers; none, unless all are so.

        A plain number has no comma, no space and no sign but its own.
        """
        first = self.cells[: len(self.names)].to_pandas()
        likely = (first.str.fullmatch(r"[-+.\deE]+") | first.isin(MISSING)).to_numpy(bool)
        known = set(wanted)
        columns = [i for i in np.flatnonzero(likely).tolist() if self.names[i] in known]
        cells = self._take(columns)
        try:
            cells = pc.if_else(pc.is_in(cells, pa.array(MISSING, cells.type)), None, cells)
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        except pa.ArrowInvalid:
            values, columns = np.empty(0), []
        values = values.reshape(len(self.lines), len(columns))
        return pd.DataFrame(values, self.lines, [self.names[i] for i in columns])
