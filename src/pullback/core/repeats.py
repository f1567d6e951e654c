"""Set rows aside so that no copy of one stays behind to flatter the result."""

from __future__ import annotations

import numpy as np
import pandas as pd


def row_keys(cells: np.ndarray) -> np.ndarray:
    """Give equal rows equal integers. They hold only within one process."""
    return np.array([hash((row + 0.0).tobytes()) for row in cells], dtype=np.int64)  # 0 is -0


def repeat_groups(cells: np.ndarray) -> np.ndarray:
    """Number rows shaped (n_rows, n_columns), with one number for the copies of a row.

    Where columns have so few values that chance would repeat a row about as often, fresh rows
    will repeat it too. Such rows are not copies, and get numbers of their own.

    Examples
    --------
    >>> rows = np.random.default_rng(0).normal(size=(20, 3))
    >>> len(set(repeat_groups(np.r_[rows, rows]))), len(set(repeat_groups(rows > 0)))
    (20, 20)
    """
    groups = pd.factorize(row_keys(cells))[0]
    sizes = np.bincount(groups)
    repeated = np.flatnonzero(sizes[groups] > 1)
    by_chance = np.full(len(repeated), float(len(cells)))  # the count if columns were independent
    for column in cells.T:
        likely = 4 * by_chance >= sizes[groups[repeated]]
        repeated, by_chance = repeated[likely], by_chance[likely]
        if not len(repeated):
            break
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        by_chance *= np.bincount(codes)[codes[repeated]] / len(cells)
    ordinary = repeated[4 * by_chance >= sizes[groups[repeated]]]
    groups[ordinary] = len(sizes) + np.arange(len(ordinary))
    return np.asarray(pd.factorize(groups)[0])


def hold_out(groups: np.ndarray, y: np.ndarray, order: np.ndarray, quota: np.ndarray) -> np.ndarray:
    """Mark about `quota[c]` rows of each class c, and never all: whole groups, taken in `order`.

    Examples
    --------
    >>> groups, y = np.array([0, 1, 0, 2, 3]), np.zeros(5, int)
    >>> hold_out(groups, y, np.arange(5), np.array([2])).tolist()
    [True, False, True, False, False]
    """
    firsts = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    sizes, classes = np.bincount(groups)[groups[firsts]], y[firsts]
    taken = pd.Series(sizes).groupby(classes).cumsum().to_numpy()
    held = np.isin(groups, groups[firsts[taken - sizes / 2 < quota[classes]]])
    # Copies of a row may differ in class, so one class's choice can take another's last rows.
    emptied = np.bincount(y[~held], minlength=len(quota))[y] == 0
    return np.asarray(held & ~np.isin(groups, groups[emptied]))
