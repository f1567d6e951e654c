"""Random variants of a batch of images, made on its own device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pullback.training.virtual import host_generator

AUGMENTATIONS = ("none", "shift", "shift-flip", "crop-flip")


def augment(x: Tensor, kind: str, generator: torch.Generator | None = None) -> Tensor:
    """Vary images shaped (n, channels, height, width).

    "shift" moves each by whole pixels, up to an eighth of its size, and reflects at the border.
    "crop" enlarges a box of 8 to 100% of the area. "flip" mirrors half of them.

    Examples
    --------
    >>> augment(torch.rand(4, 3, 32, 32), "shift-flip").shape
    torch.Size([4, 3, 32, 32])
    """
    if kind == "none":
        return x
    rng, n, size = host_generator(generator), len(x), np.array([x.shape[3], x.shape[2]])
    if kind.startswith("crop"):
        aspect = (4 / 3) ** (rng.uniform(-1, 1, (n, 1)) * [1, -1])
        zoom = np.sqrt(rng.uniform(0.08, 1, (n, 1)) * aspect).clip(max=1)
        offset = rng.uniform(-1, 1, (n, 2)) * (1 - zoom)
    else:
        zoom, offset = np.ones((n, 2)), 2 * rng.integers(-(size // 8), size // 8 + 1, (n, 2)) / size
    if kind.endswith("flip"):
        zoom[:, 0] *= rng.choice([-1, 1], n)
    maps = np.concatenate([zoom[:, :, None] * np.eye(2), offset[:, :, None]], 2)
    with torch.autocast(x.device.type, enabled=False):  # a rounded grid would blur
        grid = functional.affine_grid(x.new_tensor(maps), list(x.shape), align_corners=False)
        return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
