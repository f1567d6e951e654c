"""Price the way from each cell to each bin of its column, under a threat."""

from __future__ import annotations

import math

import numpy as np

from pullback.core.arrays import Array, Constants, namespace
from pullback.core.bins import Bins
from pullback.core.codec import LARGEST
from pullback.core.threat import ROUNDING, Threat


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


class Reach(Constants):
    """The bins that a `threat` can reach."""

    def __init__(self, bins: Bins, threat: Threat) -> None:
        self.threat, self.bands, self.missing = threat, bands(bins, threat), bins.count - 1
        self.n_columns = sum(len(band.columns) for band in self.bands)
        self.n_bins = sum(len(band.columns) * len(band.numbers) for band in self.bands)
        self.starts = np.arange(len(bins.sizes))[:, None] * bins.count

    def costs(self, cells: Array, bins: Array) -> list[Array]:
        """Price each band's bins for rows shaped (n_rows, width). A missing cell stays in bin 0."""
        xp, threat = namespace(cells), self.threat
        place = cells if threat.is_relative else threat.scale.apply(cells)
        parts = xp.where(bins == self.missing, 0, bins), cells, place, *threat.reach(cells)
        return [band.costs(*(part.mT for part in parts)) for band in self.bands]
