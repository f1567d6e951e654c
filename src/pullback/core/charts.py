"""Bounded flat charts, and exact projection onto them."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pullback.core import arrays
from pullback.core.arrays import Array, Constants, namespace

ORTHONORMAL_TOLERANCE = 1e-13
_SMALL_CHART = 512  # numbers in its tangents
_CLASS_OVERHEAD = 300_000  # products that take as long as starting work on one class's rows


class Chosen(NamedTuple):
    """A chart for each row. Without `tangents`, they are looked up by `index`."""

    index: Array
    centres: Array
    half_widths: Array
    tangents: Array | None


@dataclass(frozen=True, eq=False)
class Charts(Constants):
    """Boxes of dimension k in a space of dimension d, each belonging to one class.

    Chart j is the set ``c + U't`` with ``|t| <= h`` in each coordinate, so the nearest
    point to x has ``t = clip(U (x - c), -h, h)``.

    Attributes
    ----------
    centres : array of shape (n_charts, d)
    tangents : array of shape (n_charts, k, d), with orthonormal rows
    half_widths : array of shape (n_charts, k)
    labels : array of shape (n_charts,)

    Examples
    --------
    >>> a = np.array
    >>> segment = Charts(a([[0.0, 0.0]]), a([[[1.0, 0.0]]]), a([[2.0]]), a([0]))
    >>> segment.squared_distances(a([[1.0, 3.0], [5.0, 4.0]])).tolist()
    [[9.0], [25.0]]
    """

    centres: Array
    tangents: Array
    half_widths: Array
    labels: Array

    def __len__(self) -> int:
        return int(self.labels.shape[0])

    def __getitem__(self, index: Array) -> Charts:
        return Charts(*(part[index] for part in self.state().values()))

    def state(self) -> dict[str, Array]:
        """Return the arrays that define the charts, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def on_device(self, device: Any) -> Charts:
        """Return the charts on a torch `device`, or with None in NumPy."""
        return Charts(*(arrays.on_device(part, device) for part in self.state().values()))

    @classmethod
    def join(cls, groups: list[Charts]) -> Charts:
        """Concatenate groups of charts of equal dimension."""
        parts = zip(*(group.state().values() for group in groups), strict=True)
        return cls(*map(namespace(groups[0].labels).concat, parts))

    @property
    def dimension(self) -> int:
        """The number of tangent directions, k."""
        return int(self.tangents.shape[1])

    @property
    def cost(self) -> int:
        """The numbers that it takes to hold one row against every chart."""
        return len(self) * (self.dimension + 1)

    @cached_property
    def _product_form(self) -> tuple[Array, Array, Array]:
        """The weights of one product of ``[x, 1, |x|^2]`` for all charts, and t's limits."""
        xp, c = namespace(self.centres), self.centres[None, ...]
        with arrays.lasting(c):
            # Charts run along the last axis, so that each pass over the product is vectorised.
            U, ones = xp.permute_dims(self.tangents, (1, 0, 2)), xp.ones_like(c[..., :1])
            lines = [xp.concat([-2 * c, xp.vecdot(c, c)[..., None], ones], axis=2)]
            if self.dimension:
                bias = -xp.vecdot(U, c)[..., None]
                lines.append(xp.concat([U, bias, 0 * bias], axis=2))
            weights = xp.reshape(xp.concat(lines), (self.cost, -1)).mT
            high = xp.reshape(xp.reshape(self.half_widths.mT, (-1,)), (self.dimension, len(self)))
            return weights, -high, high

    def offsets(self, x: Array) -> tuple[Array, Array]:
        """Return ``|x - c|^2`` shaped (n_rows, n_charts), and ``U (x - c)`` with k between."""
        xp = namespace(x)
        lifted = xp.concat([x, xp.ones_like(x[:, :1]), xp.vecdot(x, x)[:, None]], axis=1)
        product = xp.matmul(lifted, self._product_form[0])
        product = xp.reshape(product, (-1, self.dimension + 1, len(self)))
        return product[:, 0, :], product[:, 1:, :]

    def project_on_all(self, x: Array) -> tuple[Array, Array]:
        """Return ``|x - c|^2 + t.(t - 2s)`` and t, with ``s = U (x - c)``, for every chart."""
        xp, (total, s) = namespace(x), self.offsets(x)
        if not self.dimension:
            return total, s
        t = xp.clip(s, *self._product_form[1:])
        return total + xp.vecdot(t, t, axis=1) - 2 * xp.vecdot(t, s, axis=1), t

    def squared_distances(self, x: Array) -> Array:
        """Return each row's squared distance from each chart, shaped (n_rows, n_charts)."""
        return self.project_on_all(x)[0]

    def chosen(self, index: Array, often: bool = False) -> Chosen:
        """Give each row the chart in `index`. Small ones that are used `often` are copied once."""
        _, k, d = self.tangents.shape
        copies = often and 0 < k * d <= _SMALL_CHART
        tangents = arrays.select(self.tangents, index) if copies else None
        centres, half_widths = arrays.select((self.centres, self.half_widths), index)
        return Chosen(index, centres, half_widths, tangents)

    def along(self, chosen: Chosen, vectors: Array) -> Array:
        """Return ``U v`` for each row's chart and its own vector, shaped (n, k)."""
        if chosen.tangents is not None:
            return arrays.each_product(vectors, chosen.tangents, True)
        return arrays.picked_product(vectors, self.tangents, chosen.index, True)

    def combine(self, chosen: Chosen, weights: Array) -> Array:
        """Return ``U't`` for each row's chart and its own coordinates, shaped (n, d)."""
        if chosen.tangents is not None:
            return arrays.each_product(weights, chosen.tangents)
        return arrays.picked_product(weights, self.tangents, chosen.index)

    def locate(self, chosen: Chosen | Array, x: Array) -> tuple[Array, Array, Array]:
        """Project each row onto its own chart, which may be given by its index.

        Returns the residual ``x - p``, and the coordinates ``t`` after and ``s`` before clipping.
        """
        if not isinstance(chosen, Chosen):
            chosen = self.chosen(chosen, isinstance(x, np.ndarray) and len(x) <= 1024)
        offset = x - chosen.centres
        if not self.dimension:
            return offset, offset[:, :0], offset[:, :0]
        s = self.along(chosen, offset)
        t = namespace(x).clip(s, -chosen.half_widths, chosen.half_widths)
        return offset - self.combine(chosen, t), t, s

    def nearest(self, x: Array, handicap: Array | None = None) -> Array:
        """Return each row's nearest chart, with any `handicap` on the squared distances."""

        def of_block(x: Array) -> Array:
            distances = self.squared_distances(x)
            return namespace(x).argmin(
                distances if handicap is None else distances + handicap, axis=1
            )

        return arrays.in_blocks(of_block, (arrays.without_gradient(x),), self.cost, at_least=128)

    @cached_property
    def _by_class(self) -> dict[int, tuple[Array, Charts]]:
        xp, labels = namespace(self.labels), sorted(set(self.labels.tolist()))
        with arrays.lasting(self.labels):
            groups = {label: xp.nonzero(self.labels == label)[0] for label in labels}
            return {label: (index, self[index]) for label, index in groups.items()}

    def nearest_of_class(self, x: Array, labels: Array) -> Array:
        """Return the index of each row's nearest chart among those with the row's label."""
        xp, x = namespace(x), arrays.without_gradient(x)

        def among_all(x: Array, labels: Array) -> Array:
            distances = self.squared_distances(x)
            return xp.argmin(xp.where(labels[:, None] == self.labels, distances, math.inf), axis=1)

        def among_own(label: int, x: Array) -> Array:
            index, charts = self._by_class[label]
            return index[charts.nearest(x)]

        if not arrays.is_lazy(x) and len(x):
            products = (len(x) + 8) * self.cost * (x.shape[1] + 32)
            if products > _CLASS_OVERHEAD * (3 + min(len(x), len(self._by_class))):
                return arrays.by_group(among_own, labels, x)
        return arrays.in_blocks(among_all, (x, labels), self.cost, at_least=128)

    def check(self, width: int) -> Charts:
        """Refuse stored charts that break what the proof assumes."""
        n, k, d = self.tangents.shape
        numbers = self.centres, self.half_widths, self.tangents
        if (
            [part.shape for part in (*numbers[:2], self.labels)] != [(n, width), (n, k), (n,)]
            or {part.dtype.name for part in numbers} != {"float64"}
            or self.labels.dtype != np.int64
            or not k <= d == width
            or self.labels.min() < 0
            or (self.half_widths < 0).any()
        ):
            raise ValueError("the charts' shapes, types or signs are wrong")
        if (abs(self.tangents @ self.tangents.mT - np.eye(k)) > ORTHONORMAL_TOLERANCE).any():
            raise ValueError(
                "the charts' tangents are not orthonormal, so no radius would be a proof"
            )
        return self
