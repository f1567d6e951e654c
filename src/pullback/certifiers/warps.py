"""Small random warps of images, which a defence trains on besides the images themselves."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from pullback.core.channels import channel_axis


@dataclass(frozen=True)
class RandomWarp:
    """Apply a random affine map to each image, shaped (H, W), (C, H, W) or (H, W, C).

    Parameters
    ----------
    strength : the largest change to an entry of the identity matrix, and so about the largest
        stretch, shear or turn in radians
    shift : the largest move, as a share of the side

    Examples
    --------
    >>> RandomWarp()(torch.ones(2, 1, 28, 28), torch.Generator().manual_seed(0)).shape
    torch.Size([2, 1, 28, 28])
    """

    strength: float = 0.08
    shift: float = 0.02

    @staticmethod
    def suits(shape: list[int]) -> bool:
        """Tell whether rows of this shape look like images that are large enough to warp."""
        sides = sorted(shape)
        return sides[-2:][0] >= 16 and (len(shape) == 2 or (len(shape) == 3 and sides[0] <= 4))

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Warp a batch."""
        channels = (channel_axis(images.shape[1:]) or 0) + 1
        planes = (images[:, None] if images.ndim == 3 else images).movedim(channels, 1)
        maps = images.new_empty(len(images), 2, 3).uniform_(-1, 1, generator=generator)
        maps *= images.new_tensor([self.strength, self.strength, 2 * self.shift])
        maps += torch.eye(2, 3, device=images.device)
        grid = affine_grid(maps, list(planes.shape), align_corners=False)
        warped = grid_sample(planes, grid, "bilinear", "border", align_corners=False)
        return warped.movedim(1, channels).reshape(images.shape)
