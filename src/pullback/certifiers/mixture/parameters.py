"""The trainable form of a mixture."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pullback.core.bins import Bins

_SHARPNESS = 3.0  # of the first pieces, which score as k-means would, but softly
_SLOPE_PENALTY = 4.0


class Parameters:
    """For each piece and column: a slope over the bins, steps of its class's, and its own steps.

    Parameters
    ----------
    found : the bins of some rows, shaped (n_rows, n_columns), with class indices `y`
    each : the pieces of a class
    priors : the logarithm of each class's share
    n_tree_scores : 0, 1 for two classes, or one for each class
    """

    def __init__(
        self,
        bins: Bins,
        found: np.ndarray,
        y: Tensor,
        each: int,
        priors: Tensor,
        n_tree_scores: int,
        generator: torch.Generator,
    ) -> None:
        width, n_classes = found.shape[1], len(priors)
        is_ordered = ~np.isin(np.arange(width), list(bins.schema.categories))
        places = torch.from_numpy(_places(bins, found) * is_ordered[:, None]).float()
        self._places, self._is_ordered = (
            places[:, :, None, None],
            torch.from_numpy(is_ordered)[:, None, None, None],
        )
        centres = torch.zeros(n_classes, each, width)
        for label in y.unique():
            rows = (y == label).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows), generator=generator)[:2000]]
            centres[label] = _k_means(
                places.T.gather(0, torch.from_numpy(found)[rows].long()), each
            )
        sharpness = _SHARPNESS / math.sqrt(width)
        self.slopes = sharpness * centres.permute(2, 0, 1)[:, None].contiguous()
        self.bias = priors[:, None] - sharpness * centres.square().sum(2) / 2
        self.shared = torch.zeros(width, bins.count, n_classes, 1)
        self.own = torch.zeros(width, bins.count, n_classes, each)
        self.of_trees = 0.7 * torch.eye(n_classes)[n_classes - n_tree_scores :, :, None].repeat(
            1, 1, each
        )
        # Steps add up outwards from the middle bin, so that none of them acts as a bias.
        self._middle = (
            places[:, :-1].abs().argmin(1)[:, None, None, None].expand(-1, 1, n_classes, each)
        )

    def rates(self) -> list[tuple[Tensor, float]]:
        """Return the tensors to train, each with its share of the learning rate."""
        narrow = 4 / math.sqrt(len(self.own))  # every column moves a score alike
        rates = narrow, 0.3 * narrow, 0.3 * narrow, 1.0, 0.3
        parts = self.slopes, self.shared, self.own, self.bias, self.of_trees
        return [(part.requires_grad_(), rate) for part, rate in zip(parts, rates, strict=True)]

    def table(self) -> Tensor:
        """Return each bin's terms, shaped (n_columns, n_bins, n_pieces)."""
        steps = self.shared + self.own
        rising = steps[:, :-1].cumsum(1)
        # A category, or a missing cell, has one step to do the work of several.
        terms = torch.cat([rising - rising.gather(1, self._middle), 3 * steps[:, -1:]], 1)
        terms = terms if self._is_ordered.all() else terms.where(self._is_ordered, 3 * steps)
        return torch.addcmul(terms, self.slopes, self._places).flatten(2)

    def penalties(self) -> list[tuple[Tensor, float]]:
        """Return the tensors whose squares are penalised, each with its weight."""
        return [
            (self.shared, 1.0),
            (self.own, 1.0),
            (self.slopes, _SLOPE_PENALTY / self.bias.shape[1]),
        ]


def _places(bins: Bins, found: np.ndarray) -> np.ndarray:
    """Standardise each column's bin numbers. A missing cell stands at 0."""
    ranks = np.where(found == bins.count - 1, np.nan, found)[:: len(found) // 20_000 + 1]
    ranks = np.where(np.isnan(ranks).all(0), 0, ranks)
    spread = np.nanstd(ranks, 0)[:, None]
    if len(bins.schema.shape) > 1:  # a pixel that seldom changes must not loom large
        spread = np.sqrt((spread**2).mean())
    places = (np.arange(bins.count) - np.nanmean(ranks, 0)[:, None]) / np.maximum(spread, 0.35)
    places[:, -1] = 0
    return np.asarray(places)


def _k_means(x: Tensor, count: int) -> Tensor:
    means = x[torch.arange(count) % len(x)]
    for _ in range(8):
        members = one_hot(torch.cdist(x, means).argmin(1), count).T.float()
        means = (members @ x + means) / (members.sum(1, keepdim=True) + 1)
    return means
