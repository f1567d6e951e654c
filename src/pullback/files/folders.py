"""Find and decode the images in a folder."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp"}
_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")  # Pillow hands some others to outside programs
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LARGEST_SIDE = 224


@dataclass(frozen=True)
class ImageFiles:
    """Files that index like a uint8 tensor of images, each of `shape` (channels, height, width)."""

    paths: Sequence[Path]
    shape: tuple[int, int, int]

    @classmethod
    def probe(cls, paths: Sequence[Path], side: int | None = None) -> ImageFiles:
        """Take the shape from some of the images. Unlike or large ones become squares."""
        probes = [_open(path) for path in paths[:: max(len(paths) // 32, 1)]]
        width, height = probes[0].size
        if side or len({probe.size for probe in probes}) > 1 or max(width, height) > _LARGEST_SIDE:
            usual = int(np.median([min(probe.size) for probe in probes]))
            width = height = side or min(usual, _LARGEST_SIDE)
        grey = all(probe.mode in ("1", "L", "LA") for probe in probes)
        return cls(paths, (1 if grey else 3, height, width))

    @classmethod
    def shaped_like(cls, paths: Sequence[Path], shape: Sequence[int]) -> ImageFiles:
        """Decode to the size and colours of `shape`, whose channels are first, last or absent."""
        if len(shape) == 2:
            return cls(paths, (1, shape[0], shape[1]))
        if len(shape) == 3 and min(shape[0], shape[2]) in _MODES:
            first, middle, last = shape
            return cls(paths, (last, first, middle) if last < first else (first, middle, last))
        return cls.probe(paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = list(pool.map(self._decode, rows.tolist()))
        return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2)

    def _decode(self, row: int) -> np.ndarray:
        channels, height, width = self.shape
        image = _open(self.paths[row]).convert(_MODES[channels])
        fitted = image if image.size == (width, height) else ImageOps.fit(image, (width, height))
        return np.atleast_3d(np.asarray(fitted))


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image ({error}).") from None
    if upright.mode.startswith("I"):  # Pillow's own conversion clips 16 bits, not scales them
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright


def is_image(path: Path) -> bool:
    """Tell an image by its name."""
    return path.suffix.lower() in _SUFFIXES


def listing(folder: Path) -> list[Path]:
    """List the images in a folder and below it, through linked class folders too."""
    found = []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            found += listing(path)
        elif is_image(path):
            found.append(path)
    return found


def by_class(folder: Path) -> tuple[list[Path], np.ndarray]:
    """List the images in a folder's subfolders, and the subfolder of each."""
    paths = [path for path in listing(folder) if path.parent != folder]
    if not paths:
        raise ValueError("holds no PNG, JPEG, BMP or WebP images in a folder for each class.")
    return paths, np.array([path.relative_to(folder).parts[0] for path in paths], dtype=str)


def part_of(root: Path, part: str) -> Path:
    """Return the folder of the "train" or "test" images, which is `root` if it is not divided."""
    if not (root / "train").is_dir():
        return root
    names = ["train"] if part == "train" else ["test", "val", "train"]
    return next(root / name for name in names if (root / name).is_dir())


def has_test_images(root: Path) -> bool:
    """Tell whether `root` is divided into training and test images."""
    return part_of(root, "test") != part_of(root, "train")
