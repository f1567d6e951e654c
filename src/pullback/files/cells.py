"""Read each column of a text table or a worksheet as numbers or as categories."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pullback.core.novelty import has_id_name
from pullback.core.reading import Training
from pullback.core.schema import loose
from pullback.files import numbers, words
from pullback.files.decimal import find_decimal
from pullback.files.grid import Grid


class Kind(Enum):
    """How to read a column whose categories are not known."""

    NUMBERS = "numbers, or an error"
    UNKNOWN = "numbers if they are, and else TEXT"
    UNKNOWN_TO_MODEL = "numbers if they are, and else VERBATIM"
    TEXT = "words, tidied"
    VERBATIM = "words, as pandas reads them"
    VERBATIM_WITH_GAPS = "words, among which a model may know one such as NA"
    RAW = "passed on untouched"


_MAY_BE_NUMBERS = Kind.NUMBERS, Kind.UNKNOWN, Kind.UNKNOWN_TO_MODEL


@dataclass(eq=False)
class Cells:
    """Reads the columns in `kinds`, block after block.

    The first block that needs a `decimal` mark settles it, so that no two are read differently.
    """

    names: list[str]
    kinds: dict[str, Any]
    separator: str | None
    decimal: str | None
    training: Training | None

    def read(self, grid: Grid) -> pd.DataFrame:
        """Read one block."""
        kinds = {i: self.kinds[name] for i, name in enumerate(self.names) if name in self.kinds}
        free = {i: grid.to_parse(i) for i, kind in kinds.items() if kind in _MAY_BE_NUMBERS}
        self.decimal = self.decimal or self._find_decimal(free, grid.lines)
        columns = {}
        for i, kind in kinds.items():
            values = self._numbers(grid, i, free[i], kind) if i in free else None
            columns[self.names[i]] = _words(grid.columns[i], kind) if values is None else values
        return pd.DataFrame(columns, pd.RangeIndex(len(grid)))

    def _find_decimal(self, free: dict[int, pa.Array], lines: np.ndarray) -> str | None:
        columns, training = [(self.names[i], text) for i, text in free.items()], self.training
        if training is None:
            return find_decimal(columns, lines, self.separator)
        whole = {loose(training.schema.name(i)) for i in np.flatnonzero(training.whole).tolist()}
        integers = [name for name, _ in columns if whole and loose(name) in whole]
        return find_decimal(columns, lines, self.separator, training.reading, integers)

    def _numbers(self, grid: Grid, column: int, text: pa.Array, kind: Kind) -> np.ndarray | None:
        """Return None for a column of words, unless that is an error."""
        decimal, name = self.decimal or ".", self.names[column]
        values, failed = numbers.parse(text, decimal)
        if grid.stored is not None:
            values = np.where(np.isnan(values), grid.stored[:, column], values)
        if not failed.any():
            return numbers.as_written(values, text, decimal)
        found, wrong = values[~np.isnan(values)], int(failed.sum())
        # A few numbers among words are categories, such as 1, 2 and "more". Many are a measurement.
        mostly = (len(found) > wrong and len(np.unique(found)) > 12) or len(found) > 20 * wrong
        if kind is not Kind.NUMBERS and (not mostly or has_id_name(name)):
            return None
        row = int(failed.argmax())
        advice = "" if kind is Kind.NUMBERS else f"; correct it, or pass --text or --drop {name!r}"
        raise ValueError(
            f"line {grid.lines[row]}, column {name!r}: {text[row].as_py()[:60]!r} is not a "
            f"number with {decimal!r} as the decimal mark{advice}."
        )


def _words(text: pa.Array, kind: Any) -> pd.Series:
    if kind is Kind.RAW:
        return text.to_pandas()
    if kind in (Kind.UNKNOWN, Kind.TEXT):
        return words.tidy(text)
    if isinstance(kind, Kind):
        return words.verbatim(text, keeps_gaps=kind is Kind.VERBATIM_WITH_GAPS)
    return words.among(text, kind)
