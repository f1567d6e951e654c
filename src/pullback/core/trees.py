"""Boosted trees as plain arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pullback.core.arrays import Array, Constants, in_blocks, namespace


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

    def __post_init__(self) -> None:
        # With each level's nodes in one list, node i of any tree has the children 2i and 2i + 1.
        spans = [
            slice(2**level - 1, 2 ** (level + 1) - 1)
            for level in range(self.leaves.shape[1].bit_length() - 1)
        ]
        levels = [
            [part[:, span].ravel() for part in (self.features, self.thresholds)] for span in spans
        ]
        self.__dict__["_nodes"] = [np.arange(len(self.leaves)), self.leaves.ravel(), levels]

    def __call__(self, x: Array) -> Array:
        """Sum the weighted leaves that rows shaped (n_rows, width) fall in."""
        return in_blocks(self.like(x)._of_block, (x,), 8 * len(self.leaves))

    def _of_block(self, x: Array) -> Array:
        xp, (roots, leaves, levels) = namespace(x), self.__dict__["_nodes"]
        x = xp.take(x, self.columns, axis=1)
        x = xp.concat([xp.where(xp.isnan(x), end, x) for end in (-math.inf, math.inf)], axis=1)
        starts = (xp.cumulative_sum(xp.ones_like(x[:, :1], dtype=xp.int64), axis=0) - 1) * x.shape[
            1
        ]
        node, starts = (
            xp.reshape(part, (-1,)) for part in (0 * starts + roots, starts + 0 * roots)
        )
        cells = xp.reshape(x, (-1,))
        for features, thresholds in levels:
            values = xp.take(cells, xp.take(features, node, axis=0) + starts, axis=0)
            node = node + node + xp.astype(values > xp.take(thresholds, node, axis=0), xp.int64)
        found = xp.reshape(xp.take(leaves, node, axis=0), (-1, roots.shape[0]))
        return xp.matmul(found, self.weights)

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
