"""Refuse bad settings and labels before any work."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_scalar
from sklearn.utils.class_weight import compute_class_weight

from pullback.core.parts import MAX_CLASSES
from pullback.core.rules import Rules
from pullback.core.schema import UNSEEN, positions
from pullback.core.threat import as_norm
from pullback.manifolds import Atlas, Manifold
from pullback.manifolds.base import check_device


def settings(defense: Any) -> float | None:
    """Refuse bad settings, and return epsilon, or None where it is automatic."""
    rate = defense.false_alarm_rate
    if not (isinstance(rate, Real) and 0 <= float(rate) < 1):
        raise ValueError(f"false_alarm_rate={rate!r} must be at least 0, and less than 1.")
    check_device(defense.device or "cpu")
    check_scalar(defense.purify, "purify", (bool, np.bool_))
    if not (defense.manifold is None or isinstance(defense.manifold, Manifold)):
        raise TypeError(f"manifold={defense.manifold!r} must be one such as pb.manifolds.Atlas().")
    if defense.manifold is not None:
        kind = type(defense.manifold).__name__
        if defense.estimator is None and not defense.manifold.has_classes:
            raise ValueError(f"this {kind} has no classes, so the defence needs an estimator.")
        if (
            defense.manifold.keeps_units
            and defense.scale is not None
            and str(defense.scale) != "auto"
        ):
            raise ValueError(f"a {kind} keeps its own units, so scale must be 'auto' or None.")
    _threat(defense)
    if isinstance(defense.epsilon, str) and defense.epsilon == "auto":
        return None
    if not (isinstance(defense.epsilon, Real) and 0 < float(defense.epsilon) < np.inf):
        raise ValueError(f"epsilon={defense.epsilon!r} must be 'auto' or a positive number.")
    return float(defense.epsilon)


def _threat(defense: Any) -> None:
    if not isinstance(defense.rules, Rules | None):
        raise TypeError(f"rules={defense.rules!r} must be pb.Rules(...), or pb.Rules.read(path).")
    if (
        as_norm(defense.norm) == 0
        and isinstance(defense.epsilon, Real)
        and float(defense.epsilon) % 1
    ):
        raise ValueError(
            f"epsilon={defense.epsilon!r} must be a whole number of columns in norm 0."
        )
    if defense.certifier not in ("auto", "charts", "mixture"):
        raise ValueError(f"certifier={defense.certifier!r} must be 'auto', 'charts' or 'mixture'.")
    rate = defense.false_positive_rate
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise ValueError(f"false_positive_rate={rate!r} must be between 0 and 1.")
    asks = rate is not None or defense.class_weight is not None
    if (asks or defense.certifier != "auto") and not isinstance(defense.manifold, Atlas | None):
        raise ValueError("false_positive_rate, class_weight and certifier need an Atlas.")
    if asks and defense.estimator is not None and not defense.purify:
        raise ValueError(
            "with purify=False the estimator gives the label, so set false_positive_rate "
            "and class_weight on it."
        )


def classes_of(y: np.ndarray) -> np.ndarray:
    """Return the sorted classes."""
    if y.dtype.kind == "O" and not all(isinstance(label, str) for label in y):
        raise ValueError("Unknown label type: y must hold all numbers or all strings.")
    classes = np.unique(y)
    if len(classes) < 2:
        raise ValueError(f"y has {len(classes)} class in {len(y)} samples; at least 2 are needed.")
    if y.dtype.kind == "f" and (classes != classes.round()).any():
        raise ValueError("Unknown label type: y is continuous, and a classifier needs classes.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def weights_of(given: Any, classes: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Resolve ``class_weight``, for class indices `y`."""
    if given is None:
        return None
    present, weights = np.unique(y), np.ones(len(classes))
    if isinstance(given, Mapping):
        found = positions(list(given), classes.tolist())
        if UNSEEN in found:
            raise ValueError(
                f"class_weight names {list(given)[found.index(UNSEEN)]!r}, which is no class."
            )
        weights[found] = list(given.values())
    else:
        weights[present] = compute_class_weight(given, classes=present, y=y)
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"class_weight={given!r} must hold positive numbers.")
    return weights
