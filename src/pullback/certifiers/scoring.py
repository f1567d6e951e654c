"""Judge a certifier, and set its threshold and probabilities, on held-out rows."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from pullback.core.arrays import select
from pullback.core.calibration import Calibration, passed_by
from pullback.core.codec import Encoded
from pullback.core.parts import Certifier
from pullback.core.threat import Threat

_PROVED_ROWS = 600


def skill(logits: np.ndarray, y: np.ndarray) -> float:
    """Return the AUC for two classes, and else the accuracy."""
    if logits.shape[1] == len(np.unique(y)) == 2:
        return float(roc_auc_score(y, logits[:, 1] - logits[:, 0]))
    return float((logits.argmax(1) == y).mean())


@np.errstate(all="ignore")
def merit(
    certifier: Certifier,
    threat: Threat,
    logits: np.ndarray,
    rows: Encoded,
    y: np.ndarray,
    attacked: np.ndarray,
    proves: bool,
) -> float:
    """Return the mean of clean and certified accuracy if it `proves`, and else the `skill`."""
    if not proves:
        return skill(logits, y)
    some = slice(None, None, len(y) // _PROVED_ROWS + 1)
    radius = certifier.decide(Encoded._make([*select(rows[:4], some), rows.layout]), threat)[1]
    right = logits.argmax(1) == y
    holds = (np.asarray(radius) >= threat.epsilon) | ~attacked[y[some]]
    return float(right.mean() + (right[some] & holds).mean()) / 2


def operating_shift(logits: np.ndarray, y: np.ndarray, negative: int, rate: float) -> np.ndarray:
    """Return what to add to two logits, so that a share `rate` of fresh negatives is wrong."""
    leads = (logits[:, 1 - negative] - logits[:, negative])[y == negative]
    if not len(leads):
        raise ValueError("false_positive_rate needs more rows of the negative class.")
    level = passed_by(leads - leads.min(), rate) + leads.min()
    # Rows that tie with the level stay negative, with a radius of their own.
    above = leads[leads > level + 1e-9]
    level += min(1e-3, (above.min() - level) / 2) if len(above) else 1e-3
    return np.where(np.arange(2) == negative, 0.0, -level)


def calibrate(logits: np.ndarray, y: np.ndarray) -> Calibration:
    """Fit a slope and intercepts by maximum likelihood, with Platt's softened targets."""
    n, count = logits.shape
    z = np.clip(logits - logits.max(1, keepdims=True), -1e4, 0)
    unit = max(float(np.median(-np.sort(z, 1)[:, -2])), 1e-9)
    doubt = 1 / (np.bincount(y, minlength=count)[y, None] + 2)
    targets = np.where(np.arange(count) == y[:, None], 1 - doubt, doubt / (count - 1) * (z > -900))

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, intercepts = np.exp(parameters[0]) / unit, parameters[1:]
        logs = log_softmax(slope * z + intercepts, axis=1)
        errors = np.exp(logs) * targets.sum(1, keepdims=True) - targets
        gradient = np.r_[(errors * z).sum() * slope, errors.sum(0) + 0.1 * intercepts]
        return (0.05 * intercepts @ intercepts - (targets * logs).sum()) / n, gradient / n

    best = minimize(loss, np.zeros(count + 1), jac=True, bounds=[(-12, 12)] * (count + 1)).x
    return Calibration(float(np.exp(best[0]) / unit), best[1:].tolist())
