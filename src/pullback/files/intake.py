"""What a fitted model takes, so that a file's columns reach it as its training rows did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pullback.core.schema import UNSEEN, loose, model_columns, positions
from pullback.files.numbers import MISSING

_GAPS = {*map(loose, MISSING), "none"}


@dataclass(frozen=True, eq=False)
class Intake:
    """What a model reveals of its input.

    Attributes
    ----------
    names, width : its columns and their number, where it tells them
    categories : the values that it knows in each column that it encodes, with their own types
    """

    names: list[str] | None = None
    width: int | None = None
    categories: dict[str, pd.Index] = field(default_factory=dict)

    def known(self, columns: Sequence[Any]) -> dict[Any, pd.Index]:
        """Key `categories` by the names that a table gives those columns."""
        found = model_columns(list(self.categories), columns)
        pairs = zip(found, self.categories.values(), strict=True)
        return {columns[at]: values for at, values in pairs if at != UNSEEN}

    def taken(self, columns: Sequence[Any]) -> list[Any] | None:
        """Find the model's columns among a table's, in its order; None if it names none."""
        if self.names is None:
            return None
        found = model_columns(self.names, columns)
        if UNSEEN in found:
            absent = self.names[found.index(UNSEEN)]
            raise ValueError(f"has no column {absent!r}, which the model takes.")
        return [columns[at] for at in found]

    def naming(self, width: int, target: int | None, dropped: set[int]) -> list[str] | None:
        """Name the columns of a file without a header, or return None if the model does not."""
        if self.names is None:
            return None
        if all(name.isdecimal() for name in self.names):
            for first in 0, 1:  # pandas numbers the columns of such a file from 0
                names = [str(first + i) for i in range(width)]
                if set(self.names) <= {name for i, name in enumerate(names) if i != target}:
                    return names
        free = [i for i in range(width) if i != target and i not in dropped]
        if len(free) != len(self.names):
            raise ValueError(
                f"has no header and {len(free)} columns to use, but the model takes "
                f"{len(self.names)} by name; add a header, or leave the others out with --drop."
            )
        given = dict(zip(free, self.names, strict=True))
        return [given.get(i, f"Unnamed: {i}") for i in range(width)]


def spelled_for_model(column: pd.Series, known: pd.Index) -> pd.Series:
    """Write a column with the values and the type that a model knows it by.

    Examples
    --------
    >>> spelled_for_model(pd.Series(["10", "20.0", "?", "30"]), pd.Index([10, 20])).tolist()
    [10, 20, nan, 30]
    """
    values, gaps = known[known.notna()], known[known.isna()].tolist()
    values = values.infer_objects()
    codes, found = pd.factorize(column)
    words = list(found)
    if pd.api.types.is_numeric_dtype(values) and values.dtype != bool:
        words = [_number(word) for word in words]
    at = positions(words, values.tolist())
    # Where some words are spelled as the model's, the others are unknown to it, however close.
    is_own = not set(values).isdisjoint(words)
    spelled = [
        values[i] if i != UNSEEN and not is_own else word for word, i in zip(words, at, strict=True)
    ]
    new = [
        word for word in dict.fromkeys(spelled) if word not in values and loose(word) not in _GAPS
    ]
    if len(new) > len(words) / 2 and pd.api.types.is_numeric_dtype(column):
        return column  # what the model encodes is made from this column, such as its bins
    categories = values.append(pd.Index(new)) if new else values
    cells = pd.Categorical.from_codes(
        np.append(categories.get_indexer(spelled), -1)[codes], categories
    )
    result = pd.Series(cells, column.index, name=column.name)
    # An encoder tells None from NaN, and only a column of objects can hold None.
    return result.astype(object).where(result.notna(), None) if gaps == [None] else result


def _number(word: Any) -> Any:
    try:
        number = float(word)
    except (TypeError, ValueError):
        return word
    return int(number) if number.is_integer() else number
