"""Thresholds and probabilities that hold for fresh rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


def passed_by(values: np.ndarray, rate: float) -> float:
    """Return the level that a new value passes with probability `rate`.

    It is the conformal quantile of held-out `values`. Where they are too few to reach that far,
    an exponential tail, fitted to their upper half, continues past the largest.

    Examples
    --------
    >>> passed_by(np.arange(1.0, 100), 0.1)
    90.0
    """
    if rate == 0:
        return math.inf
    ranked, n = np.sort(values), len(values)
    rank = math.ceil((n + 1) * (1 - rate))
    if rank <= n:
        return float(ranked[rank - 1])
    excess = ranked[n // 2 :].mean() - (ranked[n // 2 - 1] if n > 3 else min(ranked[0], 0))
    return float(ranked[-1] - excess * math.log(rate * (n + 1)))


@dataclass(frozen=True)
class Calibration:
    """Probabilities as ``softmax(slope * logits + intercepts)``, but never against the label.

    An operating point may choose a class that is not the likeliest. There the probabilities are
    the nearest ones whose largest is still the label's.

    Examples
    --------
    >>> Calibration(1.0, [0.0, 2.0]).probabilities(np.array([[0, 1], [0, -1], [0, -3]])).round(2)
    array([[0.05, 0.95],
           [0.5 , 0.5 ],
           [0.73, 0.27]])
    """

    slope: float = 1.0
    intercepts: list[float] | None = None

    @np.errstate(all="ignore")
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits shaped (n_rows, n_classes)."""
        lead = logits - logits.max(1, keepdims=True)
        z = self.slope * lead
        if self.intercepts is not None:
            shifts = np.pad(self.intercepts, (0, z.shape[1] - len(self.intercepts)))
            z = np.minimum(z + shifts - shifts[logits.argmax(1), None], 1e-4 * z - 1e-9 * (z < 0))
        shares = np.exp(z)
        return np.asarray(shares / shares.sum(1, keepdims=True))
