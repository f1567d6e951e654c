"""Turn cells into vectors in the units of distance, and vectors back into legal cells."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from pullback.core.arrays import Array, Constants, is_lazy, namespace, on_device, without_gradient
from pullback.core.scale import Scale
from pullback.core.schema import UNSEEN, Rows, Schema

MAX_VECTOR_WIDTH = 50_000
MAX_ONE_HOT_CELLS = 150_000_000  # 1.2 GB, of which a fit holds several copies
MAX_ROWS = 200_000  # that a fit learns from; its schedule would visit no more than this twice
_MAX_LEVELS = 12  # a column with so few values takes no others
LARGEST = 1e100  # squares of anything larger could overflow


class Encoded(NamedTuple):
    """Rows as vectors.

    Attributes
    ----------
    vectors : Array of shape (n_rows, n_coordinates)
        Scaled numbers, then one-hot categories, then a marker for each column that can be missing.
    movable : bool Array of that shape, or None when every coordinate can move
        The numeric cells that are present: those whose changes a certificate covers.
    unreadable : bool Array of shape (n_rows,)
        The row has an infinity, no cells at all, or a category or gap unknown from training.
    cells : the rows before they were encoded
    layout : for each coordinate, its column, or -1 for a marker; and whether it is a number
    """

    vectors: Array
    movable: Array | None
    unreadable: Array
    cells: Array
    layout: list[Array]


@dataclass(frozen=True, eq=False)
class Codec(Constants):
    """The map between cells and vectors.

    Attributes
    ----------
    low, high, usual : Array of shape (n_columns,)
        The range and median of each column in training.
    whole, gaps : bool Array of shape (n_columns,)
        The column held only integers; it had missing cells.
    levels : Array of shape (n_columns, 12)
        The values of a column that has few, padded with infinity.
    """

    schema: Schema
    scale: Scale
    low: Array
    high: Array
    usual: Array
    whole: Array
    gaps: Array
    levels: Array

    def __post_init__(self) -> None:
        schema, (gapped,) = self.schema, self.gaps.nonzero()
        sizes = [len(values) for values in schema.categories.values()]
        words, numbers = (
            np.repeat(np.array(list(schema.categories), int), sizes),
            np.array(schema.numeric, int),
        )
        source = np.concatenate([numbers, words, np.full(len(gapped), -1)])
        self.__dict__.update(
            _layout=[source, np.arange(len(source)) < len(numbers)],
            _columns=[numbers, words, gapped, np.isfinite(self.levels[:, 0]).nonzero()[0]],
            _codes=np.concatenate([np.zeros(0), *map(np.arange, sizes)]),
            _is_category=np.isin(np.arange(schema.width), words),
            is_plain=len(source) == len(numbers) == schema.width,  # numbers without gaps
        )

    def __getattr__(self, name: str) -> Any:  # only tells type checkers of what is derived
        raise AttributeError(name)

    @classmethod
    def fit(cls, schema: Schema, cells: Array, scale: Any) -> Codec:
        """Learn the units and the legal values from training cells."""
        (too_large,) = (abs(cells) > LARGEST).any(0).nonzero()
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
        for column, values in enumerate(cells.T):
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
        low, high, usual, integer = stats
        legal = low, high, usual, integer > 0, np.isnan(cells).any(0), levels
        return cls(schema, Scale.fit(scale, cells, schema), *legal)

    def state(self) -> dict[str, Array]:
        """Return every tensor, by name."""
        return self.scale.state() | {
            part.name: getattr(self, part.name) for part in fields(self)[2:]
        }

    @classmethod
    def from_state(cls, schema: Schema, state: dict[str, Array]) -> Codec:
        """Rebuild from `state`, and check that it describes the columns of `schema`."""
        for name, part in state.items():
            shape = (schema.width, _MAX_LEVELS) if name == "levels" else (schema.width,)
            dtype = np.bool if name in ("whole", "gaps") else np.float64
            if part.shape != shape or part.dtype != dtype or np.isnan(part).any():
                raise ValueError(f"the columns' {name} does not fit the schema")
        scale = Scale(state["centre"], state["unit"], state["knee"], schema)
        if not ((scale.unit > 0) & (scale.knee >= 0)).all():
            raise ValueError("the scale is not positive")
        return cls(schema, scale, *(state[part.name] for part in fields(cls)[2:]))

    def pixel_box(self) -> np.ndarray | None:
        """Return the darkest and the brightest image of training's range, or None for a table."""
        if len(self.schema.shape) == 1 or not self.is_plain:
            return None
        return self.scale.apply(np.array([[self.low.min()], [self.high.max()]]))

    def stretch(self, cells: np.ndarray, rule: Any, left_out: np.ndarray) -> np.ndarray:
        """Return how much longer each coordinate would be, in units fitted without some rows."""
        own, other = self.scale, Scale.fit(rule, cells[~left_out], self.schema)
        ratio = np.where((own.knee > 0) == (other.knee > 0), own.unit / other.unit, 1.0)
        return np.where(self._layout[1], ratio[self._layout[0]], 1.0)

    def known_gaps(self, cells: Array) -> Array:
        """Mark the missing cells in columns that had some in training."""
        return namespace(cells).isnan(cells) & self.like(cells).gaps

    def unseen(self, cells: Array) -> Array:
        """Mark the categories that training did not have."""
        return (cells == float(UNSEEN)) & self.like(cells)._is_category

    def encode(self, cells: Array) -> Encoded:
        """Map cells shaped (n_rows, n_columns) to finite vectors."""
        own, xp, size = self.like(cells), namespace(cells), abs(without_gradient(cells))
        # One cheap test settles the usual case. NaN fails it too.
        if self.is_plain and not is_lazy(cells) and (not len(cells) or size.max() <= LARGEST):
            return Encoded(own.scale.apply(cells), None, size[:, 0] < 0, cells, own._layout)
        missing, present = xp.isnan(cells), size <= LARGEST
        strange = (~present & ~(missing & own.gaps)) | self.unseen(cells)
        unreadable = xp.any(strange, axis=1) | ~xp.any(~missing, axis=1)
        # Clipping, unlike replacing, brings no two rows further apart, and so voids no radius.
        vectors = own.scale.apply(
            xp.where(size < math.inf, xp.clip(cells, -LARGEST, LARGEST), own.usual)
        )
        if self.is_plain:
            return Encoded(vectors, None, unreadable, cells, own._layout)
        (numbers, words, gapped, _), (source, is_number) = own._columns, own._layout
        marks = xp.take(cells, words, axis=1) == own._codes, xp.take(missing, gapped, axis=1)
        parts = [xp.take(vectors, numbers, axis=1), *(xp.astype(m, xp.float64) for m in marks)]
        vectors = xp.concat([part for part in parts if part.shape[1] != 0], axis=1)
        movable = xp.take(present, xp.where(is_number, source, 0), axis=1) & is_number
        return Encoded(vectors, movable, unreadable, cells, own._layout)

    def vectors(self, X: Rows) -> np.ndarray:
        """Map the user's rows to vectors."""
        return self.encode(on_device(self.schema.cells(X), None)).vectors

    def decode(self, vectors: Array, original: Array | None = None) -> Array:
        """Map vectors to legal cells. Known categories in `original` stay as they are.

        The gradient passes through the snapping to legal values as if it were not there.
        """
        own, xp, start = self.like(vectors), namespace(vectors), len(self.schema.numeric)
        scaled = vectors[:, :start]
        if self.schema.categories:
            scaled = xp.zeros(
                (len(vectors), self.schema.width), dtype=xp.float64, device=vectors.device
            )
            scaled[:, self.schema.numeric] = vectors[:, :start]
        cells = own.scale.invert(scaled)
        legal = own._snap(without_gradient(cells))
        for column, values in self.schema.categories.items():
            code = xp.astype(xp.argmax(vectors[:, start : start + len(values)], axis=1), xp.float64)
            known = code if original is None else original[:, column]
            legal[:, column], start = xp.where(known >= 0, known, code), start + len(values)
        has_gradient = getattr(cells, "requires_grad", False)
        return legal + (cells - without_gradient(cells)) if has_gradient else legal

    def _snap(self, cells: Array) -> Array:
        # A chart between two rows sits exactly on a tie, which rounding noise must not decide.
        xp, nudge, stepped = namespace(cells), 1e-9, self._columns[3]
        cells = xp.clip(cells, self.low, self.high)
        cells = xp.where(self.whole, xp.floor(cells + (0.5 + nudge)), cells)
        if len(stepped):
            levels = self.levels[stepped]
            with np.errstate(invalid="ignore"):  # between the infinities that pad them
                borders = levels[:, :-1] + (0.5 - nudge) * (levels[:, 1:] - levels[:, :-1])
            above = xp.count_nonzero(cells[:, stepped, None] > borders, axis=2)
            cells[:, stepped] = xp.take_along_axis(levels.T, above, axis=0)
        return cells
