"""The first sheet of an Excel workbook."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pullback.files.grid import SAMPLE_LINES, Grid, Line


class Sheet:
    """A table in a worksheet, which serves its rows as `text.Delimited` does."""

    separator = None

    def __init__(self, path: Path) -> None:
        try:
            sheet = pd.read_excel(
                path, 0, header=None, dtype=object, engine="openpyxl", na_filter=False
            )
        except (KeyError, SyntaxError) as error:  # a part is absent, or is not XML
            raise ValueError(f"is not a readable workbook ({error}).") from None
        cells = sheet.fillna("").to_numpy()  # an error, such as #DIV/0!, is a missing cell
        # Margins above the table and to its left are layout, not rows or columns.
        rows, columns = np.nonzero(cells != "")
        top, left = (rows.min(), columns.min()) if len(rows) else cells.shape
        self._cells, self._lines = cells[top:, left:], np.arange(top, len(cells)) + 1
        self.width = self._cells.shape[1]
        self.head: list[Line] = [
            (int(number), list(map(str, row)))
            for number, row in zip(self._lines[:SAMPLE_LINES], self._cells, strict=False)
        ]

    def grids(self, start: int) -> Iterator[Grid]:
        """Yield the rows from line `start` on, as one block."""
        cells, lines = self._cells[self._lines >= start], self._lines[self._lines >= start]
        is_stored = np.frompyfunc(lambda cell: type(cell) in (int, float), 1, 1)(cells).astype(bool)
        columns = [pa.array(list(map(str, column)), pa.string()) for column in cells.T]
        yield Grid(columns, lines, np.where(is_stored, cells, np.nan).astype(float))
