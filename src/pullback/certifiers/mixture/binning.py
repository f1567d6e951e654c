"""Choose the bins of each column."""

from __future__ import annotations

import math

import numpy as np

from pullback.core.bins import Bins
from pullback.core.threat import Threat

_BINS = 32
_CATEGORY_BINS = 64  # rarer values share one
_IN_ALL = 26_000  # bins times classes, over all columns; the time of a step grows with it


def choose_bins(cells: np.ndarray, y: np.ndarray, threat: Threat) -> Bins:
    """Cut numbers at quantiles, and order categories by their share of the last class."""
    schema = threat.schema
    count = int(
        np.clip(min(_IN_ALL // (schema.width * (y.max() + 1)), math.isqrt(len(cells))), 4, _BINS)
    )
    if len(schema.shape) > 1:
        found = [_for_pixels(cells, threat, count)] * schema.width
    else:
        found = [
            np.zeros(0) if i in schema.categories else _for_numbers(cells, i, threat, count)
            for i in range(schema.width)
        ]
    of_codes = [np.zeros(1, int)]
    for column, values in schema.categories.items():
        present = cells[:, column] >= 0
        codes, last = cells[present, column].astype(int), y[present] == y.max()
        sizes = np.bincount(codes, minlength=len(values))
        shares = (np.bincount(codes, last, len(values)) + 5 * last.mean()) / (sizes + 5)
        common = np.sort(np.argsort(-sizes, kind="stable")[: _CATEGORY_BINS - 1])
        # The last of these is the bin of unseen and rare values.
        ranks = np.append(shares[common], last.mean()).argsort(kind="stable").argsort()
        bins = np.full(len(values) + 1, ranks[-1])
        bins[common + 1] = ranks[:-1]
        of_codes.insert(-1, bins)
    most = max(1, *map(len, found), *(bins.max() for bins in of_codes))
    edges = np.array(
        [np.pad(each, (0, most - len(each)), constant_values=np.inf) for each in found]
    )
    return Bins(edges, np.concatenate(of_codes), schema)


def _for_numbers(cells: np.ndarray, column: int, threat: Threat, count: int) -> np.ndarray:
    values, sizes = np.unique(cells[~np.isnan(cells[:, column]), column], return_counts=True)
    middles = values[:-1] / 2 + values[1:] / 2
    if len(values) > count:
        # A value that most rows share takes one bin, and leaves the others to the rest.
        most = sizes.sum() / count
        for _ in range(8):
            most = np.minimum(sizes, most).sum() / count
        below = np.minimum(sizes, most).cumsum()[:-1]
        return np.unique(
            middles[np.searchsorted(below, most * np.arange(1, count)).clip(max=len(below) - 1)]
        )
    limits = threat.limits
    if not limits.mutable[column] or limits.integer[column] or len(values) < 2:
        return middles
    # Between a few values, the best edge is often one that a value just fails to reach.
    rows = np.zeros((len(values), threat.schema.width))
    rows[:, column] = values
    beyond = _furthest(rows, threat)[:, column]
    beyond = beyond + 1e-3 * (beyond - values)
    beyond = beyond[(values < beyond) & (beyond < values[-1])]
    return np.union1d(middles, beyond if 2 * len(values) <= count else [])


def _for_pixels(cells: np.ndarray, threat: Threat, count: int) -> np.ndarray:
    """Space edges evenly, where neither black nor white reaches them."""
    low, high = np.nanmin(cells), np.nanmax(cells)
    reach = float(_furthest(np.full((1, cells.shape[1]), low), threat).max()) - low
    inset = 1.01 * reach if 0 < reach < 0.45 * (high - low) else (high - low) / count
    return np.linspace(low + inset, high - inset, count - 1)


def _furthest(cells: np.ndarray, threat: Threat) -> np.ndarray:
    """Return the highest value that each cell can take, if it alone moves."""
    high = threat.reach(cells, threat.epsilon)[1]
    if threat.is_relative or threat.norm == 0:
        return np.asarray(high)
    return np.minimum(high, threat.scale.reach(cells, threat.epsilon)[1])
