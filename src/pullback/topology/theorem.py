"""Theorem 1 of Jang, Jha and Jha (2020): when a superlevel set keeps the classes apart.

The noise is Gaussian. `sigma` is its standard deviation: one number, or one for each axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from pullback.topology.clouds import as_cloud, flatten, neighbours, subsample


def _log_peak(sigma: Any, dim: int) -> float:
    return -float(np.log(math.sqrt(2 * math.pi) * np.broadcast_to(sigma, dim)).sum())


def _deviations(level: float, sigma: Any, dim: int) -> float:
    """Return the number of standard deviations at which the noise's density falls to `level`."""
    if level <= 0 or math.log(level) > _log_peak(sigma, dim):
        raise ValueError(f"level={level} must be positive, and no more than the noise's peak.")
    return math.sqrt(2 * (_log_peak(sigma, dim) - math.log(level)))


def bounding_radius(level: float, sigma: Any, dim: int = 2) -> float:
    """Return delta: the least radius of a ball that holds the noise's superlevel set.

    Examples
    --------
    >>> round(bounding_radius(math.exp(-2) / (2 * math.pi), sigma=1.0), 6)
    2.0
    """
    return float(np.max(sigma)) * _deviations(level, sigma, dim)


def guaranteeing_radius(level: float, sigma: Any, dim: int = 2) -> float:
    """Return epsilon: the largest radius of a ball inside the noise's superlevel set."""
    return float(np.min(sigma)) * _deviations(level, sigma, dim)


def omega(points: Any, epsilon: Any) -> Any:
    """Return the least probability of a ball of radius `epsilon` around a point of the manifold.

    `points` are equally likely points of it, such as `Curves.nodes`. `epsilon` may be an array.
    """
    points, radii = as_cloud(points), np.atleast_1d(epsilon)
    least = np.ones(len(radii))
    for block in np.array_split(points, math.ceil(len(points) / 250)):
        distances = cdist(block, points)
        least = np.minimum(least, [(distances <= radius).mean(1).min() for radius in radii])
    return least if np.ndim(epsilon) else float(least[0])


def classwise_distance(points: Any, y: Any) -> float:
    """Return the least distance between two points of different classes."""
    points, y = as_cloud(points), np.asarray(y)
    gaps = [neighbours(points[y > c], 1, points[y == c])[0].min() for c in np.unique(y)[:-1]]
    return float(min(gaps, default=math.inf))


@dataclass(frozen=True)
class Separation:
    """The quantities of Theorem 1.

    Attributes
    ----------
    sigma, epsilon, omega : the noise, the guaranteeing radius, and the least mass of such a ball
    log_threshold : the logarithm of ``lambda* = omega * lambda``
    delta : the bounding radius at that threshold
    distance : the class-wise distance
    """

    sigma: Any
    epsilon: float
    omega: float
    log_threshold: float
    delta: float
    distance: float

    @property
    def threshold(self) -> float:
        """The density lambda*, whose superlevel set holds the whole manifold."""
        return float(np.exp(self.log_threshold))

    @property
    def holds(self) -> bool:
        """Whether ``distance > 2 delta``, so that no piece of that set holds two classes."""
        return self.distance > 2 * self.delta


def separation(points: Any, y: Any, sigma: Any, level: float | None = None) -> Separation:
    """Check Theorem 1 on equally likely, noiseless `points` of a manifold, with classes `y`.

    By default `level` is the one that gives the highest threshold, and so the weakest condition.
    """
    points = as_cloud(points)
    dim = points.shape[1]
    deviations = (
        np.geomspace(0.5, 4, 13) if level is None else np.array([_deviations(level, sigma, dim)])
    )
    masses = omega(points, np.min(sigma) * deviations)
    drops = deviations**2 / 2 - np.log(masses)  # from the peak to the threshold, in log density
    best = drops.argmin()
    return Separation(
        sigma=sigma,
        epsilon=float(np.min(sigma) * deviations[best]),
        omega=float(masses[best]),
        log_threshold=float(_log_peak(sigma, dim) - drops[best]),
        delta=float(np.max(sigma)) * math.sqrt(2 * drops[best]),
        distance=classwise_distance(points, y),
    )


def estimate_separation(X: Any, y: Any) -> Separation:
    """Check Theorem 1 on noisy rows, after estimating the manifold and the noise by local PCA."""
    points = as_cloud(X)
    chosen = subsample(len(points))
    points, y = points[chosen], np.asarray(y)[chosen]
    classes, sizes = np.unique(y, return_counts=True)
    flat = [flatten(points[y == label]) for label in classes]
    sigma = math.sqrt(np.average([part.noise**2 for part in flat], weights=sizes))
    floor = 1e-9 * float(points.std()) + 1e-300
    manifold = np.concatenate([part.points for part in flat])
    return separation(manifold, np.repeat(classes, sizes), max(sigma, floor))
