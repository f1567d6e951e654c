"""The training, unlabelled and test images of an .npz file or a folder, served in batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pullback.core.channels import channel_axis
from pullback.files.errors import about
from pullback.files.folders import Folder
from pullback.files.npz import open_npz
from pullback.files.pictures import ImageFiles

UNLABELLED = -1
_IN_MEMORY = 1 << 30  # bytes; a larger folder is decoded batch by batch


@dataclass(frozen=True)
class Images:
    """Some `rows` of a store of `pixels`, with their class indices `y`."""

    pixels: Tensor | ImageFiles
    rows: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Tensor | slice) -> Images:
        """Select images, without copying their pixels."""
        return Images(self.pixels, self.rows[index], self.y[index])

    def batch(self, index: Tensor, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return float images shaped (n, channels, height, width), with bytes scaled to 0 to 1."""
        rows = self.rows[index]
        x = (
            self.pixels[rows]
            if isinstance(self.pixels, Tensor)
            else _decoded(self.pixels, rows.tolist())
        )
        x = x.to(device, memory_format=torch.channels_last)
        return x / 255 if x.dtype == torch.uint8 else x, self.y[index].to(device)

    def in_unit_range(self) -> bool:
        """Tell whether `batch` gives only values from 0 to 1."""
        if isinstance(self.pixels, ImageFiles) or self.pixels.dtype == torch.uint8:
            return True
        return bool(0 <= self.pixels.min() <= self.pixels.max() <= 1)


@dataclass(frozen=True)
class ImageSets:
    """Training images, of which some may be `UNLABELLED`, and any test images."""

    train: Images
    test: Images | None
    classes: list[str]

    def split(
        self, validation: int | None, labels: int | None, seed: int
    ) -> tuple[Images, Images, Images]:
        """Return labelled, unlabelled and validation images. `labels` are even over classes."""
        shuffled = self.train.take(_shuffle(len(self.train), seed))
        known = (shuffled.y != UNLABELLED).nonzero()[:, 0]
        validation = validation or min(max(len(known) // 10, 1), 5000)
        held, rest = known[:validation], known[validation:]
        if len(rest) < (labels or 1):
            raise ValueError(
                f"{len(known):,} labelled images are too few to validate on {validation:,} and "
                f"train on {labels or 1:,}."
            )
        if labels is not None:
            y, turn = shuffled.y[rest], torch.empty_like(rest)
            for label in y.unique():
                turn[y == label] = torch.arange(int((y == label).sum()))
            rest = rest[turn.argsort(stable=True)[:labels]]
        unused = ~torch.isin(torch.arange(len(shuffled)), torch.cat([held, rest]))
        hidden = replace(shuffled, y=torch.full_like(shuffled.y, UNLABELLED))
        return shuffled.take(rest), hidden.take(unused), shuffled.take(held)

    def limited(self, train: int | None, test: int | None) -> ImageSets:
        """Keep a fixed random choice of so many images; None keeps all."""
        if self.test is None:
            raise ValueError("has no test images: add x_test and y_test, or a test folder.")
        parts = (self.train, train), (self.test, test)
        first, second = (part.take(_shuffle(len(part), 0)[:n]) for part, n in parts)
        return ImageSets(first, second, self.classes)


def read_images(path: Path, size: int | None = None) -> ImageSets:
    """Read an .npz file or a folder; `size` scales and crops a folder's images to a square.

    The file holds ``x_train`` and ``y_train`` (or ``x`` and ``y``), and optionally ``x_test``,
    ``y_test`` and ``x_unlabelled``. The folder holds a folder for each class, or ``train`` with
    those in it and optionally ``test`` (or ``val``) and ``unlabelled``.
    """
    with about(path):
        if size is not None and not path.is_dir():
            raise ValueError("is no folder, and only a folder's images can be resized.")
        pixels, y, y_test, n_unlabelled = _folder(path, size) if path.is_dir() else _npz(path)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("holds fewer than two classes.")
        if len(unknown := np.setdiff1d(y_test, classes)):
            raise ValueError(f"has the class {unknown[0].item()!r} in test images only.")
    # The pixels hold the labelled images, then the unlabelled ones, then the test images.
    parts = codes, np.full(n_unlabelled, UNLABELLED), np.searchsorted(classes, y_test)
    labels = torch.from_numpy(np.concatenate(parts))
    everything, n = Images(pixels, torch.arange(len(labels)), labels), len(y) + n_unlabelled
    test = everything.take(slice(n, None)) if len(y_test) else None
    return ImageSets(everything.take(slice(n)), test, [str(name) for name in classes.tolist()])


def _shuffle(n: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(n))


def _npz(path: Path) -> tuple[Tensor, np.ndarray, np.ndarray, int]:
    with open_npz(path) as file:
        test = file.labelled_test_part()
        extra = ["unlabelled"] if "unlabelled" in file.parts else []
        found = [
            file.rows(part) for part in (file.part("train"), *extra, *([test] if test else []))
        ]
        parts = {name: _pixels(name, x) for x, name in found}
        if len({(part.shape[1:], part.dtype) for part in parts.values()}) > 1:
            raise ValueError(f"the images of {' and '.join(parts)} differ in shape or type.")
        y, y_test = (file.labels(name, len(x)) for x, name in (found[0], found[-1 if test else 0]))
    if any(part.dtype.kind == "f" and (part != part.round()).any() for part in (y, y_test)):
        raise ValueError("the labels hold fractions or NaN, not classes.")
    n_unlabelled = len(found[1][0]) if extra else 0
    return torch.cat(list(parts.values())), y, y_test if test else y[:0], n_unlabelled


def _pixels(name: str, x: np.ndarray) -> Tensor:
    if x.ndim not in (3, 4) or x.dtype.kind not in "iuf" or not x.size:
        raise ValueError(f"{name} is {x.dtype} shaped {x.shape}, not a stack of images.")
    if x.dtype.kind != "f" and not 0 <= x.min() <= x.max() <= 255:
        raise ValueError(f"{name} holds integers outside 0 to 255; convert it to floats.")
    pixels = torch.from_numpy(x.astype(np.float32 if x.dtype.kind == "f" else np.uint8))
    if pixels.is_floating_point() and not pixels.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity.")
    if x.ndim == 3:
        return pixels[:, None]
    return pixels.permute(0, 3, 1, 2) if channel_axis(x.shape[1:]) else pixels


def _folder(
    root: Path, side: int | None
) -> tuple[Tensor | ImageFiles, np.ndarray, np.ndarray, int]:
    folder = Folder.scan(root)
    paths, y = folder.by_class(folder.part("train"))
    unlabelled, test = folder.images("unlabelled"), folder.labelled_test_part()
    tests, y_test = folder.by_class(test) if test else ([], y[:0])
    files = replace(ImageFiles.probe(paths, side, alpha=False), paths=paths + unlabelled + tests)
    fits = len(files) * math.prod(files.shape) <= _IN_MEMORY
    return _decoded(files, range(len(files))) if fits else files, y, y_test, len(unlabelled)


def _decoded(files: ImageFiles, rows: Sequence[int]) -> Tensor:
    """Return bytes, or floats from 0 to 1."""
    x = torch.from_numpy(files.decode(rows))
    return x / 255 if x.is_floating_point() else x
