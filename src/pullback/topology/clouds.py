"""Neighbours, dimension and noise of a point cloud."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array

MAX_POINTS = 4000


def as_cloud(X: Any) -> np.ndarray:
    """Return finite float64 points shaped (n_points, d)."""
    X = X.detach().cpu() if hasattr(X, "detach") else X
    points: np.ndarray = check_array(X, dtype=np.float64, allow_nd=True)
    return points.reshape(len(points), -1)


def subsample(n: int, size: int = MAX_POINTS) -> np.ndarray:
    """Choose at most `size` of `n` positions, always the same ones."""
    return np.arange(n) if n <= size else np.random.default_rng(0).choice(n, size, replace=False)


def neighbours(
    points: np.ndarray, k: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and indices of the k nearest points; a point is not its own."""
    centre = points.mean(0)  # distances by matrix product lose digits far from the origin
    search = NearestNeighbors(n_neighbors=k).fit(points - centre)
    distances, index = search.kneighbors(None if queries is None else queries - centre)
    return distances, index


def intrinsic_dimension(distances: np.ndarray) -> float:
    """Estimate dimension from how sorted neighbour distances grow (Levina and Bickel)."""
    floor = 1e-12 * distances.max() + 1e-300
    growth = np.log((distances[:, -1:] + floor) / (distances[:, :-1] + floor))
    return max(1.0, 1 / max(float(np.median(growth.mean(1))), 0.01))


class Flattened(NamedTuple):
    """Points moved onto their local planes, and the noise's standard deviation on each axis."""

    points: np.ndarray
    noise: float


def flatten(points: np.ndarray) -> Flattened:
    """Estimate the noiseless manifold under a cloud by local PCA."""
    n, d = points.shape
    if n < 4 or d < 2:
        return Flattened(points, 0.0)
    k = min(n - 1, 3 * math.isqrt(n), 120)
    index = neighbours(points, k)[1]
    # Planes at a few hundred sites serve all points, which bounds the work in high dimension.
    sites = subsample(n, 300)
    near = points[index[sites]]
    middles = near.mean(1)
    _, spreads, axes = np.linalg.svd(near - middles[:, None], full_matrices=False)
    variance = np.median(spreads**2, 0)
    dimension = int(np.clip((variance > variance.sum() / d).sum(), 1, min(d, k) - 1))
    site = neighbours(points[sites], 1, points)[1][:, 0]
    flat = np.empty_like(points)
    for i in np.unique(site):
        tangents = axes[i, :dimension]
        flat[site == i] = middles[i] + (points[site == i] - middles[i]) @ tangents.T @ tangents
    # A median, so that outliers do not count; the factor turns it into a standard deviation.
    normal = d - dimension
    typical = np.median(((points - flat) ** 2).sum(1)) / normal / (1 - 2 / (9 * normal)) ** 3
    return Flattened(flat, math.sqrt(typical))
