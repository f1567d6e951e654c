"""Superlevel sets of a density in the plane, and their pieces and loops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage


def grid(low: Any, high: Any, resolution: int = 300) -> np.ndarray:
    """Return the points of a box in the plane, shaped (resolution, resolution, 2), y first."""
    return np.stack(np.meshgrid(*np.linspace(low, high, resolution).T), -1)


def superlevel_set(
    log_density: Callable[[Any], Any], level: float, points: np.ndarray
) -> np.ndarray:
    """Mark the `points` of a grid at which the density is at least `level`."""
    values = np.asarray(log_density(points.reshape(-1, 2)))
    return values.reshape(points.shape[:2]) >= math.log(level)


def region_betti(region: np.ndarray, speck: int = 0) -> tuple[int, int]:
    """Count the pieces and loops of a region, given as a boolean image.

    Pieces and holes of up to `speck` pixels are not counted.

    Examples
    --------
    >>> radius = np.linalg.norm(grid([-2, -2], [2, 2]), axis=-1)
    >>> region_betti((radius < 0.2) | (abs(radius - 1) < 0.1))
    (2, 1)
    """
    # Where the region joins at a corner its outside must not, or a loop would leak.
    inside = ndimage.label(region, np.ones((3, 3)))[0]
    outside = ndimage.label(np.pad(~region, 1, constant_values=True))[0]
    pieces, gaps = (
        int((np.bincount(part.ravel())[1:] > speck).sum()) for part in (inside, outside)
    )
    return pieces, gaps - 1
