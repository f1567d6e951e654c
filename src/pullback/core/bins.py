"""Cut each column into bins."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pullback.core.arrays import Array, Constants, namespace
from pullback.core.schema import Schema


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
