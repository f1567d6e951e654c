"""Count the pieces and holes of a noisy point cloud.

Pieces are peaks of density that stand out by more than sampling noise. A hole is a bar of a piece's
Vietoris-Rips persistence that is born at the scale of the sampling, and dies well past it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from pullback.topology.clouds import as_cloud, intrinsic_dimension, neighbours, subsample

_LANDMARKS = {1: 400, 2: 220}  # by the highest dimension asked for
_OUTLIER = 1.6  # in log density under a piece's median


class Betti(tuple[int, ...]):
    """Betti numbers from dimension 0 upwards, and what they rest on.

    Attributes
    ----------
    n_used : the number of distinct points that were looked at
    sparse : neighbourhoods are nearly as wide as the cloud, so pieces and holes may go unseen
    """

    n_used: int
    sparse: bool

    def __new__(cls, numbers: Any, n_used: int = 0, sparse: bool = False) -> Self:
        betti = super().__new__(cls, map(int, numbers))
        betti.n_used, betti.sparse = n_used, sparse
        return betti


class Piece(NamedTuple):
    """A connected part of a cloud: the positions of its core rows, and its Betti numbers."""

    rows: np.ndarray
    betti: Betti


def betti_numbers(X: Any, max_dim: int = 1) -> Betti:
    """Count the pieces, loops and (with ``max_dim=2``) voids of the shape under noisy rows.

    The result does not depend on repeated rows or on the units. At most 4,000 rows are used.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> X, _ = make_circles(1500, noise=0.05, factor=0.5, random_state=0)
    >>> betti_numbers(X), betti_numbers(X).n_used
    ((2, 2), 1500)
    """
    found = [piece.betti for piece in pieces(X, max_dim)]
    sparse = any(betti.sparse for betti in found)
    return Betti(np.sum(found, 0), sum(betti.n_used for betti in found), sparse)


def pieces(X: Any, max_dim: int = 1) -> list[Piece]:
    """Split a cloud into its connected parts, and count the holes of each."""
    if max_dim not in (0, 1, 2):
        raise ValueError(f"max_dim={max_dim!r} must be 0, 1 or 2.")
    points, rows = np.unique(as_cloud(X), axis=0, return_index=True)
    chosen = subsample(len(rows))
    points, rows = points[chosen], rows[chosen]
    low, high = np.quantile(points, [0.02, 0.98], axis=0)
    spread = high - low
    views = [points]
    # Columns in unlike units hide features, but so does blowing a column of noise up. A linear map
    # cannot create a feature, so look both ways and believe the view that shows more.
    if spread.any() and spread.max() > 2 * spread[spread > 0].min():
        views.append(points / np.where(spread > 0, spread, spread.max()))
    found = max((_pieces(view, max_dim) for view in views), key=_richness)
    return [Piece(rows[piece.rows], piece.betti) for piece in found]


def _richness(found: list[Piece]) -> int:
    """Count features. A view in which even a large piece is sparse shows noise, and scores none."""
    if any(piece.betti.sparse and len(piece.rows) >= 100 for piece in found):
        return 0
    return sum(sum(piece.betti) for piece in found)


def _pieces(points: np.ndarray, max_dim: int) -> list[Piece]:
    n = len(points)
    if n < 10:
        return [Piece(np.arange(n), Betti([1] + [0] * max_dim, n, sparse=True))]
    k = int(np.clip(1.2 * math.sqrt(n), 5, 36))
    distances, index = neighbours(points, k)
    reach = np.sqrt(np.mean(distances[:, k // 2 :] ** 2, 1))
    density = -intrinsic_dimension(distances) * np.log(reach + 1e-12 * reach.max())
    peak = _peaks(density, *_links(points, index, reach, density), prominence=8.5 / math.sqrt(k))
    peaks, sizes = np.unique(peak, return_counts=True)
    real = peaks[sizes >= min(max(k // 2, n // 100), sizes.max())]  # the rest are stray points
    found = []
    for members in (np.flatnonzero(peak == top) for top in real):
        core = members[density[members] > np.median(density[members]) - _OUTLIER]
        holes, sparse = _holes(points[core], max_dim)
        found.append(Piece(core, Betti([1, *holes], len(members), sparse)))
    first = found[0].betti
    first.n_used += n - sum(piece.betti.n_used for piece in found)
    return found


def _links(
    points: np.ndarray, index: np.ndarray, reach: np.ndarray, density: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two ends of each link between neighbours."""
    near = index[:, : int(math.log(len(points))) + 7]
    # Stray points of two pieces can be neighbours, but their neighbourhoods have distant middles.
    middles = sum(points[column] for column in index.T) / index.shape[1]
    apart = np.stack([np.linalg.norm(middles - middles[column], axis=1) for column in near.T], 1)
    apart /= np.minimum(reach[:, None], reach[near]) + 1e-300
    # Chance leaves gaps in a thin curve, so two points that choose each other get more slack.
    mutual = (index[near] == np.arange(len(points))[:, None, None]).any(2)
    keep = apart < np.where(mutual, 1.3, 0.8)
    uphill = density[near] > density[:, None]
    keep |= uphill & (uphill.cumsum(1) == 1)  # one link each, which joins a stray to one side only
    return np.nonzero(keep)[0], near[keep]


def _peaks(
    density: np.ndarray, starts: np.ndarray, ends: np.ndarray, prominence: float
) -> np.ndarray:
    """Give each point its peak, merging those that rise less than `prominence` over a saddle."""
    n = len(density)
    heights = np.minimum(density[starts], density[ends])
    order = np.argsort(-heights, kind="stable")
    parent, top = list(range(n)), density.tolist()

    def root(point: int) -> int:
        while parent[point] != point:
            parent[point] = point = parent[parent[point]]
        return point

    for a, b, height in zip(
        *(part[order].tolist() for part in (starts, ends, heights)), strict=True
    ):
        low, high = sorted((root(a), root(b)), key=top.__getitem__)
        if top[low] - height < prominence:
            parent[low] = high
    return np.array([root(point) for point in range(n)])


def _holes(points: np.ndarray, max_dim: int) -> tuple[list[int], bool]:
    """Count one piece's holes of each dimension from 1, and tell whether it is too sparse."""
    n = len(points)
    if n < 12:
        return [0] * max_dim, True
    # Chance leaves gaps that would hold about log n points, and hardly ever wider ones.
    gap = float(np.quantile(neighbours(points, min(int(math.log(n)) + 3, n - 1))[0][:, -1], 0.9))
    sparse = n < 40 or gap > 0.6 * math.sqrt(points.var(0).sum())
    if not max_dim or points.shape[1] < 2:
        return [0] * max_dim, sparse
    from ripser import ripser

    landmarks, cover = _landmarks(points, _LANDMARKS[max_dim])
    diagrams = ripser(cdist(landmarks, landmarks) / gap, max_dim, distance_matrix=True)["dgms"]
    counts = []
    for dimension, (birth, death) in enumerate((bars.T for bars in diagrams[1:]), 1):
        early = birth < max(1.7, 1.1 + 1.7 * cover / gap) * (1 + (dimension - 1) / 2)
        late = death > np.maximum(2.1 + cover / gap, (1 + 0.9 / dimension) * birth)
        counts.append(int((early & late).sum()))
    return counts, sparse


def _landmarks(points: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Choose points that are far apart, and return how far any other is from them."""
    points = points - points.mean(0)  # products lose digits far from the origin
    chosen, gaps, squares = [], np.full(len(points), np.inf), np.vecdot(points, points)
    for _ in range(min(count, len(points))):
        chosen.append(last := int(gaps.argmax()))
        gaps = np.minimum(gaps, squares - 2 * (points @ points[last]) + squares[last])
    return points[chosen], math.sqrt(max(gaps.max(), 0))
