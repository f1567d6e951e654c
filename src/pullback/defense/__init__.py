"""The scikit-learn estimator that guards a classifier."""

from pullback.defense.estimator import Defense
from pullback.defense.guard import Certificate

load = Defense.load

__all__ = ["Certificate", "Defense", "load"]
