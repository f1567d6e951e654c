"""A defence as a preprocessor of the Adversarial Robustness Toolbox."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pullback.defense import Defense
from pullback.extras import require

PreprocessorPyTorch = require("art.defences.preprocessor.preprocessor", "art").PreprocessorPyTorch


class Pullback(PreprocessorPyTorch):  # type: ignore[misc, valid-type]
    """Pull an ART estimator's inputs back to a fitted defence's manifold.

    The gradient is the identity's (BPDA), since a projection's own hides most changes from an
    attack. ART sees no flag, so no certificate covers the estimator behind this.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> pullback = Pullback(Defense(epsilon=0.3, random_state=0).fit(X, y))
    >>> bool(pullback(np.array([[5.0, 3.4, 1.5, -9.0]]))[0].min() > 0)
    True
    """

    def __init__(
        self, defense: Defense, apply_fit: bool = False, apply_predict: bool = True
    ) -> None:
        defense.as_module()  # refuses one that is unfitted, or has categories
        super().__init__("cpu", is_fitted=True, apply_fit=apply_fit, apply_predict=apply_predict)
        self.defense = defense

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        """Return the rows pulled back, and `y` as it is."""
        with torch.no_grad():
            pulled = self.defense.transform(x)
        # ART's torch estimators differentiate this method, and ignore estimate_forward.
        return pulled + (x - x.detach()) if x.requires_grad else pulled, y

    def estimate_gradient(self, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """Pass the gradient on, for ART's other estimators."""
        return grad
