"""A few answers of the user's model, by which a saved defence knows it again."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pullback.core.codec import Codec
from pullback.core.repeats import row_keys
from pullback.manifolds import Manifold
from pullback.models.classifier import Classifier

_DRAWN, _KEPT = 512, 64
_MAX_CELLS = 100_000


class Witness(NamedTuple):
    """The `cells` of made-up rows, and the model's `labels` for them as class indices."""

    cells: Tensor
    labels: Tensor

    @classmethod
    def draw(
        cls, classifier: Classifier, manifold: Manifold, codec: Codec, training: np.ndarray
    ) -> Witness | None:
        """Choose samples of the manifold that are plain cases, which a refitted model keeps."""
        points, classes = manifold.sample(_DRAWN, torch.Generator(manifold.device).manual_seed(0))
        cells = codec.decode(points)
        labels, usable = classifier.labels(cells)
        ours, theirs = row_keys(cells.cpu().numpy()), row_keys(training)
        usable &= torch.from_numpy(~np.isin(ours, theirs)).to(usable.device)
        if manifold.has_classes and (usable & (labels == classes)).sum() >= _KEPT / 4:
            usable &= labels == classes
        if not usable.any():
            return None
        cells, labels = cells[usable], labels[usable]
        # Classes take turns, or a model that always gives the largest would pass.
        turn = pd.Series(labels.tolist()).groupby(labels.tolist()).cumcount().to_numpy()
        count = min(_KEPT, max(_KEPT // 4, _MAX_CELLS // cells.shape[1]))
        kept = torch.from_numpy(turn.argsort(kind="stable")[:count]).to(cells.device)
        return cls(cells[kept], labels[kept])

    def changed(self, classifier: Classifier) -> float:
        """Return the share of the labels that `classifier` changes, with classes weighed alike."""
        with torch.no_grad():
            labels, usable = classifier.labels(self.cells)
        wrong = (~usable | (labels != self.labels)).double()
        # A class of one or two points must not decide alone.
        weights = 1 / self.labels.bincount()[self.labels].clamp(min=8)
        return float((wrong * weights).sum() / weights.sum())
