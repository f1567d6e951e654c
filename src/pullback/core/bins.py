"""Cut each column into bins, and price the way from a cell to each of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pullback.core.arrays import Array, Constants, namespace
from pullback.core.codec import LARGEST
from pullback.core.schema import Schema
from pullback.core.threat import ROUNDING, Threat


@dataclass(frozen=True, eq=False)
class Bins(Constants):
    """A number's bin is the count of edges below it. A missing cell has the last of `count`.

    Attributes
    ----------
    edges : array of shape (n_columns, count - 2), rising, and padded with infinity
    of_codes : the bin of each category of each categorical column in turn, after an unseen one's
        A last 0 keeps it from being empty.

    Examples
    --------
    >>> bins = Bins(np.array([[1.0, 2.0]]), np.zeros(1, int), Schema.infer(np.zeros((1, 1))))
    >>> bins(np.array([[1.0], [1.5], [np.inf], [np.nan]])).ravel().tolist()
    [0, 1, 2, 3]
    """

    edges: Array
    of_codes: Array
    schema: Schema

    def __post_init__(self) -> None:
        starts, sizes = np.zeros(self.schema.width), np.isfinite(self.edges).sum(1) + 1
        start = 1
        for column, values in self.schema.categories.items():
            starts[column], start = start, start + len(values) + 1
            sizes[column] = self.of_codes[start - len(values) - 2 : start - 1].max() + 1
        self.__dict__.update(_starts=starts, sizes=sizes, count=self.edges.shape[1] + 2)

    def __getattr__(self, name: str) -> Array:  # only tells type checkers of what is derived
        raise AttributeError(name)

    def __call__(self, cells: Array) -> Array:
        """Return each cell's bin. Values are compared in their own units, so none is rounded."""
        own, xp = self.like(cells), namespace(cells)
        missing = xp.isnan(cells)
        found = xp.count_nonzero(cells[:, None, :] > own.edges.mT, axis=1)
        if self.schema.categories:
            codes = xp.astype(
                xp.where((own._starts > 0) & ~missing, cells + own._starts, 0.0), xp.int64
            )
            mapped = xp.take(own.of_codes, xp.reshape(codes, (-1,)), axis=0)
            found = xp.where(own._starts > 0, xp.reshape(mapped, (-1, self.schema.width)), found)
        return xp.where(missing, self.count - 1, found)

    def ordinal(self, cells: Array, bins: Array) -> Array:
        """Put each category's bin in its place, for trees that split on an order."""
        xp = namespace(cells)
        return xp.where(self.like(cells)._starts > 0, xp.astype(bins, xp.float64), cells)

    def of_categories(self, column: int) -> np.ndarray:
        """Return the bin of each known value of a categorical column."""
        start = int(self._starts[column])
        return np.asarray(self.of_codes[start : start + len(self.schema.categories[column])])


class Band(Constants):
    """Some mutable `columns` with about as many bins. Arrays are shaped (n_bins, n_columns, 1).

    Rows run along the last axis of all that is computed, where every pass is vectorised.
    """

    def __init__(self, bins: Bins, threat: Threat, columns: np.ndarray) -> None:
        limits, size = threat.limits, int(bins.sizes[columns].max())
        self.columns, self.numbers = columns, np.arange(size)[:, None, None]
        self.order = np.arange(float(size))[:, None, None, None]
        ends = np.pad(bins.edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf)).T[: size + 1]
        # The least and the greatest value of each bin, as a real number and as a whole one.
        self._ends = [ends[:-1], ends[1:], np.floor(ends[:-1]) + 1, np.floor(ends[1:])]
        placed = (np.clip(end, -LARGEST, LARGEST) for end in self._ends)
        self._places = [
            (end if threat.is_relative else threat.scale.apply(end))[:, columns, None]
            for end in placed
        ]
        self._ends = [end[:, columns, None] for end in self._ends]
        is_open = self.numbers[:, 0] < bins.sizes[columns]
        for at, column in enumerate(columns.tolist()):
            if column in limits.targets:
                is_open[:, at] = np.isin(
                    range(size), bins.of_categories(column)[limits.targets[column]]
                )
        self._is_open, self._is_relative = is_open[:, :, None], threat.is_relative
        self._is_category = np.isin(columns, list(limits.targets))[:, None]
        self._integer, self._has_integers = limits.integer[columns, None], limits.integer.any()
        self._is_counted = limits.switches[columns, None] | (
            threat.norm == 0 and not threat.is_relative
        )
        rates = (1 / np.maximum(most[columns, None], 1e-200) for most in (limits.down, limits.up))
        self._rates = list(rates) if threat.is_relative else [np.ones(1), np.ones(1)]
        shift = 0 if threat.is_relative else abs(threat.scale.centre / threat.scale.unit) + 1
        self._offset = (shift + np.zeros(len(limits.low)))[columns, None]

    def costs(self, bins: Array, cells: Array, place: Array, low: Array, high: Array) -> Array:
        """Return at most the cost of any allowed value in each bin; infinity where none is.

        The arguments are shaped (width, n_rows): each cell's bin, its value, its `place` in the
        threat's units, and its reach.
        """
        own, xp = self.like(cells), namespace(cells)
        bins, x, place, low, high = (
            xp.take(part, own.columns, axis=0) for part in (bins, cells, place, low, high)
        )
        ends, places = own._ends[:2], own._places[:2]
        if self._has_integers:  # a cell that is not whole as it stands may take any value
            whole = own._integer & (xp.floor(x) == x)
            ends, places = (
                [xp.where(whole, part[i + 2], part[i]) for i in (0, 1)]
                for part in (own._ends, own._places)
            )
        margin = ROUNDING * (abs(place) + own._offset)
        fall, rise = (
            xp.maximum(way - margin, 0.0) for way in (place - places[1], places[0] - place)
        )
        cost = (fall * own._rates[0] + rise * own._rates[1]) * (1 - 1e3 * ROUNDING)
        cost = xp.where(own._is_counted, 0.0 if self._is_relative else 1.0, cost)
        top, bottom = high + ROUNDING * (abs(x) + abs(high)), low - ROUNDING * (abs(x) + abs(low))
        within = (ends[0] <= top) & (ends[1] >= bottom) & (low < high) & (ends[0] <= ends[1])
        within = (within | (own._is_category & (x >= 0))) & own._is_open
        return xp.where(bins == own.numbers, 0.0, xp.where(within, cost, math.inf))


def bands(bins: Bins, threat: Threat) -> list[Band]:
    """Group the columns in which the threat can change a bin, so that little is padding."""
    (columns,) = np.nonzero(threat.limits.mutable & (bins.sizes > 1))
    groups = np.ceil(np.log2(bins.sizes[columns]))
    return [Band(bins, threat, columns[groups == group]) for group in np.unique(groups)]
