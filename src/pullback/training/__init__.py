"""The manifold attack of Tran, Ngolè-Mboula and Starck, as parts for a torch training loop."""

from pullback.training.attack import Attacked, ManifoldAttack
from pullback.training.mixmatch import EMA, AdversarialMixMatch
from pullback.training.mixup import AdversarialMixup, CutMix
from pullback.training.networks import image_classifier, small_cnn, wide_resnet
from pullback.training.objective import ManifoldObjective
from pullback.training.pair_losses import EmbeddingLoss
from pullback.training.virtual import Anchors, Virtual, project_simplex

__all__ = [
    "EMA",
    "AdversarialMixMatch",
    "AdversarialMixup",
    "Anchors",
    "Attacked",
    "CutMix",
    "EmbeddingLoss",
    "ManifoldAttack",
    "ManifoldObjective",
    "Virtual",
    "image_classifier",
    "project_simplex",
    "small_cnn",
    "wide_resnet",
]
