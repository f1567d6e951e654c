"""One row through a small atlas, in NumPy.

On a single row the time goes on starting operations, which NumPy does sooner than torch. It takes
fewer of them, too, to prove every rival at once than to dismiss some first.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pullback.manifolds.base import Projection
from pullback.manifolds.certificate import Prover
from pullback.manifolds.charts import Charts

_MAX_NUMBERS = 1 << 15  # in the tangents; past this, proving every rival is the slower way
_ALL = slice(None)


class _Arrays:
    """The methods of `Charts` that the proof calls. An index is one chart's number, or `_ALL`."""

    def __init__(self, charts: Charts) -> None:
        self.centres, self.tangents, self.high, self.labels = (
            part.contiguous().numpy() for part in charts.state().values()
        )
        self.low, self.dimension = -self.high, charts.dimension

    def along(self, index: Any, vectors: np.ndarray) -> np.ndarray:
        tangents = self.tangents[index]
        return np.matvec(tangents, vectors) if index is _ALL else vectors @ tangents.T

    def combine(self, index: Any, weights: np.ndarray) -> np.ndarray:
        tangents = self.tangents[index]
        return np.vecmat(weights, tangents) if index is _ALL else weights @ tangents

    def residual(self, index: Any, x: np.ndarray) -> np.ndarray:
        offset = x - self.centres[index]
        t = np.minimum(np.maximum(self.along(index, offset), self.low[index]), self.high[index])
        return offset - self.combine(index, t)

    def residuals(self, own: Any, rival: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.residual(own, x), self.residual(rival, x)

    def nearest(self, x: np.ndarray) -> tuple[int, np.ndarray]:
        residuals = self.residual(_ALL, x)
        index = int(np.vecdot(residuals, residuals).argmin())
        return index, residuals[index : index + 1]


class Single:
    """Gives what `Atlas.project` and `Atlas.certify` do, for rows shaped (1, d)."""

    def __init__(self, origin: Tensor, faithful: Charts, prover: Prover) -> None:
        self.origin, self.prover, self.refined = origin.numpy(), prover, _Arrays(prover.charts)
        self.faithful = {label: _Arrays(charts) for label, (_, charts) in faithful.by_class.items()}

    @classmethod
    def of(cls, origin: Tensor, faithful: Charts, prover: Prover) -> Single | None:
        """Return None for an atlas that is large, has a box, or is not on the CPU."""
        suits = origin.is_cpu and prover.box is None
        small = len(prover.charts) * len(origin) * max(prover.charts.dimension, 1) <= _MAX_NUMBERS
        return cls(origin, faithful, prover) if suits and small else None

    @np.errstate(all="ignore")  # as torch does; the proof counts NaN as no radius
    def __call__(
        self, row: Tensor, movable: Tensor | None = None, prove: bool = False
    ) -> Projection:
        x, labels = row.numpy() - self.origin, self.refined.labels
        winner = self.refined.nearest(x)[0]
        residual = self.faithful[labels[winner]].nearest(x)[1]
        parts = [x - residual + self.origin, np.sqrt(np.vecdot(residual, residual))]
        parts.append(labels[[winner]])
        if prove:
            parts.append(self._radius(x, winner, None if movable is None else movable.numpy()))
        return Projection(*map(torch.from_numpy, parts))

    def _radius(self, x: np.ndarray, winner: int, movable: np.ndarray | None) -> np.ndarray:
        prover, charts = self.prover, self.refined
        size = math.sqrt(x[0] @ x[0]) + prover.extent
        allies = charts.labels == charts.labels[winner]
        for radii, live in prover.rounds(charts, x, winner, _ALL, prover.slack(size), movable):
            candidates = np.where(allies, np.inf, radii)
            if not live[least := candidates.argmin()]:
                break  # radii only grow, so no other can become the least
        return np.maximum(np.minimum(candidates[least : least + 1], size) - prover.blur, 0)
