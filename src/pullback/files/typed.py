"""Tables whose cells come with their types: Parquet and JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def read_json_lines(lines: Iterable[str]) -> pd.DataFrame:
    """Read one object a line. Nothing is converted, so a code such as "007" stays text."""
    try:
        return pd.DataFrame([json.loads(line) for line in lines if line.strip()])
    except ValueError as error:
        raise ValueError(f"is not readable JSON Lines ({error}).") from None


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each field of a record, and each number of equally long lists, a column of its own.

    Examples
    --------
    >>> list(flattened(pd.DataFrame({"e": [[1, 2], None], "host": [{"age": 3}, {"age": 4}]})))
    ['e_0', 'e_1', 'host.age']
    """
    if not any(dtype == np.dtype(object) for dtype in frame.dtypes):
        return frame
    return pd.concat([_flat(name, column) for name, column in frame.items()], axis=1)


def _flat(name: Any, column: pd.Series) -> pd.Series | pd.DataFrame:
    cells = column.dropna() if column.dtype == object else column[:0]
    if not len(cells):
        return column
    if all(isinstance(cell, dict) for cell in cells):
        fields = pd.DataFrame(cells.tolist(), cells.index).reindex(column.index)
        return flattened(fields.add_prefix(f"{name}."))
    if isinstance(cells.iloc[0], list | np.ndarray):
        try:
            numbers = np.array(cells.tolist())
        except ValueError:  # their lengths differ
            return column
        if numbers.dtype.kind in "biuf" and numbers.size:
            parts = pd.DataFrame(numbers.reshape(len(cells), -1), cells.index)
            return parts.reindex(column.index).add_prefix(f"{name}_")
    return column.astype(float) if pd.api.types.infer_dtype(cells) == "decimal" else column


def is_spread_from(name: Any, original: str) -> bool:
    """Tell whether `flattened` gives this name to a part of the column `original`."""
    return bool(re.fullmatch(rf"{re.escape(original)}(_\d+|\..+)", str(name)))
