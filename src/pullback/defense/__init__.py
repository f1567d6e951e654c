"""The scikit-learn estimator that guards a classifier."""

from pullback.core.guard import Certificate
from pullback.defense.estimator import Defense

load = Defense.load

__all__ = ["Certificate", "Defense", "load"]
