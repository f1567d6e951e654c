"""Turn what was read from a file into features and labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pullback.core.codec import Codec
from pullback.core.reading import Reading, Training
from pullback.core.repeats import hold_out, repeat_groups, row_keys
from pullback.core.schema import UNSEEN, Rows, Schema, positions, take
from pullback.files import arrays, unused
from pullback.files.reader import Reader
from pullback.files.words import unquoted
from pullback.inputs import as_labels


@dataclass(frozen=True)
class Labelled:
    """Rows, their labels, what was left out on the way, and how they were read."""

    X: Rows
    y: np.ndarray
    notes: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)

    @classmethod
    def read(cls, path: Path, reader: Reader) -> Labelled:
        """Read a file, split off its labels, and drop unlabelled rows and useless columns."""
        is_training = reader.part == "train"
        if arrays.holds_arrays(path):
            if reader.target and path.suffix.lower() != ".npz":
                raise ValueError("holds images, whose folders name their classes; drop --target.")
            stack = reader.stack(path, labelled=True)
            y = _labels(pd.Series(as_labels(stack.y), name="labels"), is_training)
            return cls(stack.rows(), y, stack.notes, stack.reading)
        table = reader.table(path, whole=True, labelled=True)
        frame, notes = next(table.blocks), table.notes
        name = table.reading.target
        present = frame[name].notna()
        if not present.any():
            raise ValueError(f"has no row with a label in column {name!r}.")
        if is_training and frame[name].nunique() == 1:
            raise ValueError(f"column {name!r} holds only one class; at least two are needed.")
        if not present.all():
            notes.append(f"Left out {(~present).sum():,} rows with no label.")
        X, y = frame[present].drop(columns=name), _labels(frame[name][present], is_training)
        if reader.training is None:
            X, left_out = unused.features(X, table.keep, reader.model)
            notes += left_out
        return cls(X, y, notes, table.reading)

    def spelled_as(self, classes: Sequence[Any]) -> Labelled:
        """Write each label as `classes` does, where they differ only in case, spaces or type."""
        codes, found = pd.factorize(self.y)
        matches = zip(found.tolist(), positions(found.tolist(), classes), strict=True)
        labels = pd.Series([label if at == UNSEEN else classes[at] for label, at in matches])
        return replace(self, y=labels.to_numpy()[codes])

    def split(self, share: float, seed: int) -> tuple[Labelled, Labelled]:
        """Hold out a `share` of each class for testing, with the repeats of each row together."""
        order, codes = np.random.default_rng(seed).permutation(len(self.y)), pd.factorize(self.y)[0]
        quota = (np.bincount(codes) * share).astype(int)
        held = hold_out(repeat_groups(Schema.infer(self.X).cells(self.X)), codes, order, quota)
        if not held.any():
            raise ValueError("has too few different rows in a class to hold any out; pass --test.")
        train, test = (Labelled(take(self.X, part), self.y[part]) for part in (~held, held))
        return replace(train, notes=self.notes, reading=self.reading), test

    def only(self, schema: Schema) -> Labelled:
        """Keep the columns of a table that `schema` describes, in its order."""
        if not isinstance(self.X, pd.DataFrame):
            return self
        return replace(self, X=self.X.iloc[:, schema.columns_in(self.X)])

    def training(self) -> Training:
        """Describe these rows for the reader of later ones, before any defence is fitted."""
        schema = Schema.infer(self.X)
        some = take(self.X, slice(None, None, len(self.y) // 2000 + 1))
        return Training.of(Codec.fit(schema, schema.cells(some), None), self.reading)

    def count_among(self, other: Labelled, schema: Schema) -> int:
        """Count the rows that also stand in `other`."""
        ours, theirs = (row_keys(schema.cells(rows.X)) for rows in (self, other))
        return int(np.isin(ours, theirs).sum())


def _labels(column: pd.Series, is_training: bool) -> np.ndarray:
    values = (column.astype(object) if column.dtype == "category" else column).infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        values = values.astype(str)
        values = values.map({word: unquoted(word) for word in values.unique()})
        # A leading zero or a word such as "true" belongs to a code, which stays as written.
        if values.str.fullmatch(r"[+-]?(0|[1-9]\d{0,14})([.,]\d+)?").all():
            values = values.str.replace(",", ".").astype(float)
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
