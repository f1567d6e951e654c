"""Boosted trees as plain arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pullback.core.arrays import Array, Constants, namespace


@dataclass(frozen=True, eq=False)
class Trees(Constants):
    """Complete binary trees, in which node i has the children 2i + 1 and 2i + 2.

    Attributes
    ----------
    columns : array of shape (n_columns,), the only ones that the trees read
    features, thresholds : arrays of shape (n_trees, n_leaves - 1)
        A row goes right above the threshold. A feature is a position in `columns`, plus their
        number where a missing cell goes right.
    leaves : array of shape (n_trees, n_leaves)
    weights : array of shape (n_trees, n_outputs)
    ways : for each of `columns`, 1 or -1 if no tree ever falls or rises with it, and else 0

    Examples
    --------
    >>> a = np.array
    >>> stump = Trees(a([1]), a([[0]]), a([[0.5]]), a([[-1.0, 2.0]]), a([[10.0]]), a([1]))
    >>> stump(a([[9, 0.0], [9, 1.0], [9, np.nan]])).tolist()
    [[-10.0], [20.0], [-10.0]]
    """

    columns: Array
    features: Array
    thresholds: Array
    leaves: Array
    weights: Array
    ways: Array

    def __call__(self, x: Array) -> Array:
        """Sum the weighted leaves that rows shaped (n_rows, width) fall in."""
        own, xp, (n_trees, n_leaves) = self.like(x), namespace(x), self.leaves.shape
        x = xp.take(x, own.columns, axis=1)
        x = xp.concat([xp.where(xp.isnan(x), end, x) for end in (-math.inf, math.inf)], axis=1)
        tree = xp.cumulative_sum(xp.ones_like(own.features[:, 0])) - 1

        def at(table: Array, size: int, node: Array) -> Array:
            index = xp.reshape(node + tree * size, (-1,))
            return xp.reshape(xp.take(xp.reshape(table, (-1,)), index, axis=0), (-1, n_trees))

        node = xp.zeros_like(x[:, :1], dtype=xp.int64)
        for _ in range(n_leaves.bit_length() - 1):
            features = at(own.features, n_leaves - 1, node)
            right = xp.take_along_axis(x, features, axis=1) > at(own.thresholds, n_leaves - 1, node)
            node = 2 * node + 1 + xp.astype(right, xp.int64)
        return xp.matmul(at(own.leaves, n_leaves, node - (n_leaves - 1)), own.weights)

    def check(self, width: int) -> Trees:
        """Refuse stored trees that would read a column that they do not declare."""
        n_trees, n_leaves = self.leaves.shape
        if (
            not self.features.shape == self.thresholds.shape == (n_trees, n_leaves - 1)
            or self.ways.shape != self.columns.shape
            or n_leaves.bit_count() != 1
            or not np.isin(self.columns, range(width)).all()
            or not np.isin(self.features, range(2 * len(self.columns))).all()
        ):
            raise ValueError("the trees do not fit the columns")
        return self
