"""How the training rows were read, which decides how later ones are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core.schema import Schema


@dataclass(frozen=True)
class Reading:
    """What is saved about the training file. Its text columns are the schema's categories.

    Attributes
    ----------
    columns : the names of all of a table's columns in order, the label and unused ones too
    target : the label's name
    header_rows : 0, 1 or 2; None for a file that is neither text nor a workbook
    separator, decimal : of a text file; None where it showed none
    brightest : for images, what a full byte was read as: 1 or 255
    from_folder : the images were decoded from files, and so have their channels first
    """

    columns: list[str] | None = None
    target: str | None = None
    header_rows: int | None = None
    separator: str | None = None
    decimal: str | None = None
    brightest: int | None = None
    from_folder: bool = False


@dataclass(frozen=True, eq=False)
class Training:
    """All that is known of the training rows.

    Attributes
    ----------
    low, high, whole : arrays of shape (n_columns,)
        Each column's range, and whether it held only integers.
    """

    schema: Schema
    reading: Reading
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, codec: Any, reading: Reading | None = None) -> Training:
        """Gather it from a fitted codec. Rows that came from Python have no `reading`."""
        return cls(codec.schema, reading or Reading(), codec.low, codec.high, codec.whole)

    @property
    def names(self) -> list[str] | None:
        """The names of the columns that are used, as a header writes them."""
        return self.schema.names and [str(name) for name in self.schema.names]
