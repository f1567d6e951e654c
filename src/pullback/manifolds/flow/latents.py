"""Choose a flow's latent: from the data's measured topology, or as the first paper does."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from torch import Tensor

from pullback.core.arrays import blocks
from pullback.manifolds.flow.bijection import Bijection
from pullback.topology import pieces
from pullback.topology.clouds import neighbours, subsample

_MAX_ARC_WIDTH = 3  # columns; in more, a long piece is seldom a simple arc
_BAR_KURTOSIS = 2.2  # 1.8 if uniform, and 3 if Gaussian


class Design(NamedTuple):
    """An untrained network, each row's component if that is known, and each component's class.

    `along` is each row's place on its arc, from -1 to 1, or NaN where it is not on one.
    """

    network: Bijection
    component: Tensor | None
    labels: Tensor
    along: Tensor | None = None


def measured(x: Tensor, y: Tensor, noise: float, jitter: float, seed: int) -> Design:
    """Give each piece of each class a component: a ring for a loop, a bar for an arc."""
    component, looped = torch.empty_like(y), []
    labels: list[int] = []
    for label in y.unique().tolist():
        members = (y == label).nonzero()[:, 0]
        rows = x[members]
        found = pieces(rows)
        cores = torch.cat([rows[piece.rows] for piece in found])
        owner = torch.cat(
            [y.new_full((len(p.rows),), len(labels) + i) for i, p in enumerate(found)]
        )
        nearest = [torch.cdist(rows[part], cores).argmin(1) for part in blocks(rows, len(cores))]
        component[members] = owner[torch.cat(nearest)]
        labels += [label] * len(found)
        looped += [piece.betti[1] > 0 and not piece.betti.sparse for piece in found]

    d = x.shape[1]
    network = Bijection(d, len(labels), 6, max(32, min(4 * d, 256)), True, seed).to(x.device)
    network.spreads.fill_(1)
    network.log_weights.copy_((component.bincount() / len(x)).log())
    along = torch.full_like(x[:, 0], torch.nan)
    for index, is_ring in enumerate(looped):
        rows = x[component == index]
        centre = rows.mean(0)
        variances, axes = torch.linalg.eigh((rows - centre).T @ (rows - centre) / len(rows))
        lengths, axes = (variances.flip(0).clamp(min=0) + jitter**2).sqrt(), axes.flip(1).T
        if is_ring:
            log_length = ((rows - centre) @ axes[:2].T / lengths[:2]).norm(dim=1).log()
            lengths[:2] *= log_length.mean().exp()
            network.rings[index] = log_length.std().clamp(0.02, 0.25)
        elif ((rows - centre) @ axes[0] / lengths[0]).pow(4).mean() < _BAR_KURTOSIS:
            # A Gaussian's tails would run on past the ends of an arc, and could reach other pieces.
            lengths[0] *= math.sqrt(3)
            network.bars[index] = (2 * noise / lengths[0]).clamp(0.01, 0.2)
            if d <= _MAX_ARC_WIDTH and len(rows) >= 50:
                along[component == index] = _place_on_arc(rows, (rows - centre) @ axes[0])
        network.place(index, centre, axes, lengths)
    return Design(network, component, y.new_tensor(labels), along.float())


def _place_on_arc(rows: Tensor, straight: Tensor) -> Tensor:
    """Rank rows from -1 to 1 by their distance along the cloud, in the direction of `straight`."""
    points = rows.cpu().numpy()
    sites = points[subsample(len(points), 400)]
    # Squared lengths make short hops cheaper than cutting a corner, and need no neighbour count.
    hops = cdist(sites, sites, "sqeuclidean")
    end = dijkstra(hops, indices=0).argmax()
    far_end = dijkstra(hops, indices=end).argmax()
    place = np.subtract(*dijkstra(hops, indices=[end, far_end]))[
        neighbours(sites, 3, points)[1]
    ].mean(1)
    along = rows.new_tensor(2 * (rankdata(place) - 0.5) / len(place) - 1)
    return along * (along @ straight).sign()


def from_paper(x: Tensor, y: Tensor, class_aware: bool, turn: float, seed: int) -> Design:
    """Put Gaussians on a circle of radius 2.5: one for each class, or one fewer if unaware.

    `turn` rotates that circle, in radians.
    """
    count, d = int(y.max()) + class_aware, x.shape[1]
    network = Bijection(d, count, 8, 128, False, seed).to(x.device)
    angles = 2 * math.pi * torch.arange(count) / count + turn
    if count > 1:
        network.means[:, :2] = 2.5 * torch.stack([-angles.sin(), angles.cos()], 1)
    network.spreads.fill_({1: 1.0, 2: 0.5}.get(count, 0.3))
    network.log_weights.fill_(-math.log(count))
    spread = x.std(0)
    network.place(slice(None), x.mean(0), torch.eye(d).to(x), spread.where(spread > 0, 1.0))
    return Design(network, y if class_aware else None, torch.arange(count, device=x.device))
