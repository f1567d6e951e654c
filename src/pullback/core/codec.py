"""Turn cells into vectors in the units of distance, and vectors back into legal cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.core.scale import Scale
from pullback.core.schema import UNSEEN, Rows, Schema, as_rows

MAX_VECTOR_WIDTH = 50_000
MAX_ONE_HOT_CELLS = 150_000_000  # 1.2 GB, of which a fit holds several copies
MAX_ROWS = 200_000  # that a fit learns from; its schedule would visit no more than this twice
_MAX_LEVELS = 12  # a column with so few values takes no others
LARGEST = 1e100  # squares of anything larger could overflow


class Encoded(NamedTuple):
    """Rows as vectors.

    Attributes
    ----------
    vectors : Tensor of shape (n_rows, n_coordinates)
        Scaled numbers, then one-hot categories, then a marker for each column that can be missing.
    movable : bool Tensor of that shape, or None when every coordinate can move
        The numeric cells that are present: those whose changes a certificate covers.
    unreadable : bool Tensor of shape (n_rows,)
        The row has an infinity, no cells at all, or a category or gap unknown from training.
    """

    vectors: Tensor
    movable: Tensor | None
    unreadable: Tensor


@dataclass(frozen=True, eq=False)
class Codec:
    """The map between cells and vectors.

    Attributes
    ----------
    low, high, usual : Tensor of shape (n_columns,)
        The range and median of each column in training.
    whole, gaps : bool Tensor of shape (n_columns,)
        The column held only integers; it had missing cells.
    levels : Tensor of shape (n_columns, 12)
        The values of a column that has few, padded with infinity.
    """

    schema: Schema
    scale: Scale
    low: Tensor
    high: Tensor
    usual: Tensor
    whole: Tensor
    gaps: Tensor
    levels: Tensor

    @classmethod
    def fit(cls, schema: Schema, cells: Tensor, scale: Any) -> Codec:
        """Learn the units and the legal values from training cells."""
        too_large = (cells.abs() > LARGEST).any(0).nonzero()
        if len(too_large):
            name = schema.name(int(too_large[0]))
            raise ValueError(f"column {name!r} holds infinity or a value too large to measure.")
        width = schema.width + sum(len(values) - 1 for values in schema.categories.values())
        if width > MAX_VECTOR_WIDTH:
            raise ValueError(
                f"the categories expand to {width:,} columns; the limit is {MAX_VECTOR_WIDTH:,}."
            )
        one_hot = sum(map(len, schema.categories.values()))
        # Every row is encoded once, but only some are copied further.
        if one_hot * max(min(len(cells), MAX_ROWS), len(cells) / 5) > MAX_ONE_HOT_CELLS:
            largest = max(schema.categories, key=lambda column: len(schema.categories[column]))
            raise ValueError(
                f"the categories expand to {one_hot:,} columns in each of {len(cells):,} rows, "
                "which takes too much memory; leave out columns such as "
                f"{schema.name(largest)!r}, or merge their rare values."
            )
        stats = np.zeros((4, schema.width))
        levels = np.full((schema.width, _MAX_LEVELS), np.inf)
        for column, values in enumerate(cells.cpu().numpy().T):
            distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            if not len(distinct):
                continue
            median = distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
            whole = (distinct == distinct.round()).all()
            stats[:, column] = distinct[0], distinct[-1], median, whole
            # Each value must recur, or a small sample of a measurement would pass for levels.
            few = len(distinct) <= min(_MAX_LEVELS, counts.sum() / 4) and len(schema.shape) == 1
            if column in schema.categories:
                stats[:2, column] = 0, len(schema.categories[column]) - 1
            elif few and not (whole and np.ptp(distinct) < len(distinct)):
                levels[column, : len(distinct)] = distinct
        low, high, usual, integer = cells.new_tensor(stats)
        legal = low, high, usual, integer.bool(), cells.isnan().any(0), cells.new_tensor(levels)
        return cls(schema, Scale.fit(scale, cells, schema), *legal)

    def state(self) -> dict[str, Tensor]:
        """Return every tensor, by name."""
        return self.scale.state() | {
            part.name: getattr(self, part.name) for part in fields(self)[2:]
        }

    @classmethod
    def from_state(cls, schema: Schema, state: dict[str, Tensor]) -> Codec:
        """Rebuild from `state`, and check that it describes the columns of `schema`."""
        for name, part in state.items():
            shape = (schema.width, _MAX_LEVELS) if name == "levels" else (schema.width,)
            dtype = torch.bool if name in ("whole", "gaps") else torch.float64
            if part.shape != shape or part.dtype != dtype or part.isnan().any():
                raise ValueError(f"the columns' {name} does not fit the schema")
        scale = Scale(state["centre"], state["unit"], state["knee"], schema)
        if not ((scale.unit > 0) & (scale.knee >= 0)).all():
            raise ValueError("the scale is not positive")
        return cls(schema, scale, *(state[part.name] for part in fields(cls)[2:]))

    @cached_property
    def _has_gaps(self) -> bool:
        return bool(self.gaps.any())

    @cached_property
    def _stepped(self) -> Tensor:
        return self.levels[:, 0].isfinite().nonzero()[:, 0]

    def pixel_box(self) -> Tensor | None:
        """Return the darkest and the brightest image of training's range, or None for a table."""
        if len(self.schema.shape) == 1 or self.schema.categories or self._has_gaps:
            return None
        return self.scale.apply(torch.stack([self.low.min(), self.high.max()])[:, None])

    def stretch(self, cells: Tensor, rule: Any, left_out: Tensor) -> Tensor:
        """Return how much longer each coordinate would be, in units fitted without some rows."""
        other = Scale.fit(rule, cells[~left_out], self.schema)
        ratio = (self.scale.unit / other.unit).where((self.scale.knee > 0) == (other.knee > 0), 1.0)
        fixed = sum(map(len, self.schema.categories.values())) + int(self.gaps.sum())
        return torch.cat([ratio[self.schema.numeric], ratio.new_ones(fixed)])

    def encode(self, cells: Tensor) -> Encoded:
        """Map cells shaped (n_rows, n_columns) to finite vectors."""
        # One cheap test settles the usual case. NaN fails it too.
        ordinary = not len(cells) or bool(cells.detach().abs().amax() <= LARGEST)
        if ordinary and not self.schema.categories and not self._has_gaps:
            return Encoded(
                self.scale.apply(cells), None, cells.new_zeros(len(cells), dtype=torch.bool)
            )
        missing, present = cells.isnan(), cells.abs() <= LARGEST
        unreadable = (~present & ~(missing & self.gaps)).any(1) | missing.all(1)
        # Clipping, unlike replacing, brings no two rows further apart, and so voids no radius.
        numbers = cells.clamp(-LARGEST, LARGEST).where(cells.isfinite(), self.usual)
        parts = [self.scale.apply(numbers)[:, self.schema.numeric]]
        for column, values in self.schema.categories.items():
            parts.append(cells[:, column, None] == torch.arange(len(values), device=cells.device))
            unreadable |= cells[:, column] == UNSEEN
        vectors = torch.cat([*parts, missing[:, self.gaps]], 1)
        movable = torch.zeros_like(vectors, dtype=torch.bool)
        movable[:, : len(self.schema.numeric)] = present[:, self.schema.numeric]
        return Encoded(vectors, movable, unreadable)

    def blocks(self, X: Any, outputs: int = 0) -> Iterator[tuple[Tensor, Rows]]:
        """Yield the cells of blocks of bounded size, on this device, each with its rows."""
        for rows in self.schema.blocks(X, outputs):
            yield self.schema.cells(rows).to(self.low.device), rows

    def vectors(self, X: Any) -> Tensor:
        """Map the user's rows to vectors."""
        return self.encode(self.schema.cells(as_rows(X)).to(self.low.device)).vectors

    def decode(self, vectors: Tensor, original: Tensor | None = None) -> Tensor:
        """Map vectors to legal cells. Known categories in `original` stay as they are.

        The gradient passes through the snapping to legal values as if it were not there.
        """
        start = len(self.schema.numeric)
        scaled = vectors[:, :start]
        if self.schema.categories:
            scaled = vectors.new_zeros(len(vectors), self.schema.width)
            scaled[:, self.schema.numeric] = vectors[:, :start]
        cells = self.scale.invert(scaled)
        legal = self._snap(cells.detach())
        for column, values in self.schema.categories.items():
            code = vectors[:, start : start + len(values)].argmax(1)
            if original is not None:
                code = original[:, column].where(original[:, column] >= 0, code)
            legal[:, column] = code
            start += len(values)
        return legal + (cells - cells.detach()) if cells.requires_grad else legal

    def _snap(self, cells: Tensor) -> Tensor:
        # A chart between two rows sits exactly on a tie, which rounding noise must not decide.
        nudge = 1e-9
        cells = cells.clamp(self.low, self.high)
        cells = (cells + (0.5 + nudge)).floor().where(self.whole, cells)
        if len(self._stepped):
            levels = self.levels[self._stepped]
            borders = levels[:, :-1] + (0.5 - nudge) * levels.diff()
            above = (cells[:, self._stepped, None] > borders).sum(-1)
            cells[:, self._stepped] = levels.T.gather(0, above)
        return cells
