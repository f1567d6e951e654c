"""What the manifolds share whose projection is a search."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pullback.core.arrays import blocks
from pullback.manifolds.base import Manifold, Projection
from pullback.topology.clouds import subsample


class Found(NamedTuple):
    """Each row's projection, and its candidates' classes and scores, shaped (n_rows, n_tried)."""

    points: Tensor
    converged: Tensor
    labels: Tensor
    scores: Tensor


class SearchedManifold(Manifold):
    """A manifold that searches from a fixed `bank_` of starts, shaped (n_groups, n_starts, ...)."""

    bank_: Tensor

    @abstractmethod
    def _search(self, x: Tensor, **options: Any) -> Found:
        """Project a block of rows. The scores are differentiable in them."""

    def _measure(self, x: Tensor, held_out: Tensor) -> None:
        check = x[held_out] if held_out.any() else x
        self.held_out_distance_ = self.project(check[subsample(len(check), 1000)]).distance

    def project(self, x: Any, **options: Any) -> Projection:
        """Search for each row's point, whose gradient is the identity's, as the search has none."""
        return self.project_with_logits(x, **options)[0]

    def logits(self, x: Tensor) -> Tensor:
        """Score the classes that the search tried, and the others lower."""
        return self.project_with_logits(x)[1]

    def project_with_logits(self, x: Any, **options: Any) -> tuple[Projection, Tensor]:
        """Return the projection and the logits from one search."""
        x = torch.as_tensor(x).to(self.device, torch.float64)
        if not len(x):
            label = x[:, 0].long() if self.has_classes else None
            return Projection(x, x[:, 0], label), x.new_empty(0, self.n_classes_)
        cuts = blocks(x, self.bank_.shape[:2].numel() // 8, at_least=256)
        parts = [self._search(x[rows], **options) for rows in cuts]
        points, converged, labels, scores = map(torch.cat, zip(*parts, strict=True))
        scores = scores - scores.detach().amax(1, keepdim=True)
        rest = (scores.detach().amin(1, keepdim=True) - 5).repeat(1, self.n_classes_)
        logits = rest.scatter_reduce(1, labels, scores, "amax")
        label = logits.argmax(1) if self.has_classes else None
        distance = (x - points).norm(dim=1)
        return Projection(points + (x - x.detach()), distance, label, None, converged), logits
