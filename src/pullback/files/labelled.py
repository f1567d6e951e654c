"""Turn what was read from a file into features and labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pullback.core.schema import (
    UNSEEN,
    Rows,
    as_labels,
    is_identifier,
    model_columns,
    positions,
    take,
)
from pullback.files import arrays
from pullback.files.numbers import parse
from pullback.files.reader import Reader, find_column

_INDEX_NAME = re.compile(r"(?i:unnamed: \d+|index|(.*[\W_])?id)|.*[a-z](Id|ID)")


@dataclass(frozen=True)
class Labelled:
    """Rows, their labels, what was left out on the way, and the label column's name."""

    X: Rows
    y: np.ndarray
    notes: list[str] = field(default_factory=list)
    target: str = ""

    @classmethod
    def read(cls, path: Path, reader: Reader) -> Labelled:
        """Read a file, split off the reader's target, and drop the rows that have no label."""
        is_training = reader.part == "train"
        if arrays.holds_arrays(path):
            stack = reader.stack(path, labelled=True)
            y = _labels(pd.Series(as_labels(stack.y), name="labels"), is_training)
            return cls(stack.rows(), y, stack.notes, reader.target or "")
        if not reader.target:
            raise ValueError("is a table, so its label column must be named with --target.")
        table = reader.read(path)
        assert isinstance(table, pd.DataFrame)
        name = find_column(reader.target, table.columns)
        present = table[name].notna()
        if not present.any():
            raise ValueError(f"has no row with a label in column {name!r}.")
        if is_training and table[name].nunique() == 1:
            raise ValueError(f"column {name!r} holds only one class; at least two are needed.")
        notes = [] if present.all() else [f"Left out {(~present).sum():,} rows with no label."]
        y = _labels(table[name][present], is_training)
        return cls(table[present].drop(columns=name), y, notes, str(name))

    def features(
        self, drop: Sequence[str] = (), keep: Sequence[str] = (), only: Sequence[str] | None = None
    ) -> Labelled:
        """Remove the columns in `drop`, and those not in `keep` that only name or count rows.

        `only` holds the columns of a fitted model, which leave nothing to choose.
        """
        if not isinstance(self.X, pd.DataFrame):
            if drop or keep:
                raise ValueError("is no table, so it has no columns to drop or keep.")
            return self
        if only is not None:
            at = model_columns(only, list(self.X.columns))
            if UNSEEN in at:
                raise ValueError(
                    f"has no column {only[at.index(UNSEEN)]!r}, which the model takes."
                )
            return replace(self, X=self.X.iloc[:, at])
        X = self.X.drop(columns=[find_column(name, self.X.columns) for name in drop])
        kept = [find_column(name, X.columns) for name in keep]
        found = [name for name, column in X.items() if name not in kept and _names_rows(column)]
        notes = [
            f"Left out column {name!r}, which looks like an identifier (--keep)." for name in found
        ]
        empty = [name for name in X.columns[X.isna().all()] if name not in (*kept, *found)]
        notes += [f"Left out column {name!r}, which is empty." for name in empty]
        return replace(self, X=X.drop(columns=found + empty), notes=self.notes + notes)

    def spelled_as(self, classes: Sequence[Any]) -> Labelled:
        """Write each label as `classes` does, where they differ only in case, spaces or type."""
        codes, found = pd.factorize(self.y)
        matches = zip(found.tolist(), positions(found.tolist(), classes), strict=True)
        labels = pd.Series([label if at == UNSEEN else classes[at] for label, at in matches])
        return replace(self, y=labels.to_numpy()[codes])

    def split(self, share: float, seed: int) -> tuple[Labelled, Labelled]:
        """Hold out a `share` of each class for testing; a class of few rows stays in training."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        groups = pd.Series(order).groupby(self.y[order])
        held = np.zeros(len(order), dtype=bool)
        held[order] = groups.cumcount() < (groups.transform("size") * share).astype(int)
        if not held.any():
            raise ValueError("has too few rows in each class to hold any out; pass --test.")
        train, test = (Labelled(take(self.X, part), self.y[part]) for part in (~held, held))
        return replace(train, notes=self.notes, target=self.target), test


def _labels(column: pd.Series, is_training: bool) -> np.ndarray:
    values = column.infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        values = values.astype(str)
        # A leading zero or a word such as "true" belongs to a code, which stays as written.
        if values.str.fullmatch(r"[+-]?(0|[1-9]\d{0,14})([.,]\d+)?").all():
            values = parse(values.str.replace(",", "."), ".")[0]
    if values.dtype.kind == "f":
        if (values % 1 != 0).any():
            raise ValueError(
                f"column {column.name!r} is continuous, with values such as "
                f"{values[values % 1 != 0].iloc[0]:g}; a classifier needs classes."
            )
        values = values.astype(int)
    if is_training and len(values) >= 30 and values.nunique() > len(values) / 3:
        raise ValueError(
            f"column {column.name!r} has {values.nunique():,} different values in "
            f"{len(values):,} rows, so it is continuous or an identifier, not a class."
        )
    return np.asarray(values)


def _names_rows(column: pd.Series) -> bool:
    if not pd.api.types.is_numeric_dtype(column):
        return is_identifier(column) and pd.api.types.infer_dtype(column) != "decimal"
    if column.dtype.kind == "b" or column.isna().any() or (column % 1 != 0).any():
        return False
    if str(column.name).startswith("Unnamed: 0"):
        return True
    counts_rows = column.is_unique and column.max() - column.min() < 1.1 * len(column)
    return is_identifier(column) and (counts_rows or bool(_INDEX_NAME.fullmatch(str(column.name))))
