"""Read labelled images from an .npz file, or from a folder with a subfolder for each class."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pullback.data.files import about

UNLABELLED = -1
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp"}
_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")  # Pillow hands some others to outside programs
_LARGEST_SIDE = 224
_IN_MEMORY = 1 << 30  # bytes; a larger folder is decoded batch by batch


@dataclass(frozen=True)
class ImageFiles:
    """Files that index like a uint8 tensor shaped (n, channels, height, width)."""

    paths: Sequence[Path]
    mode: str
    size: tuple[int, int]

    def __getitem__(self, rows: Tensor) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = list(pool.map(self._decode, rows.tolist()))
        return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2)

    def _decode(self, row: int) -> np.ndarray:
        image = _open(self.paths[row]).convert(self.mode)
        fitted = image if image.size == self.size else ImageOps.fit(image, self.size)
        return np.atleast_3d(np.asarray(fitted))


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
        x = self.pixels[self.rows[index]].to(device, memory_format=torch.channels_last)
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
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("is neither an .npz file nor a folder of images.")
    with np.load(path, allow_pickle=False) as file:
        arrays = {name.lower(): np.asarray(file[name]) for name in file.files}
    train = "x" if "x" in arrays else "x_train"
    if train not in arrays:
        raise ValueError(f"has no array x_train or x; it has {sorted(arrays)}.")
    parts = {n: _pixels(n, arrays[n]) for n in (train, "x_unlabelled", "x_test") if n in arrays}
    if len({(part.shape[1:], part.dtype) for part in parts.values()}) > 1:
        raise ValueError(f"the images of {' and '.join(parts)} differ in shape or type.")
    y = _labels(arrays, train)
    y_test = _labels(arrays, "x_test") if "x_test" in parts else y[:0]
    return torch.cat(list(parts.values())), y, y_test, len(parts.get("x_unlabelled", ()))


def _labels(arrays: dict[str, np.ndarray], images: str) -> np.ndarray:
    name, n = "y" + images[1:], len(arrays[images])
    y = arrays.get(name)
    if y is None or y.shape not in ((n,), (n, 1)):
        raise ValueError(f"needs an array {name} with one label for each of {n:,} images.")
    if y.dtype.kind == "f" and (y != y.round()).any():
        raise ValueError(f"{name} holds fractions or NaN, not classes.")
    return y.ravel()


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
    return pixels.permute(0, 3, 1, 2) if x.shape[3] < x.shape[1] else pixels


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image ({error}).") from None
    if upright.mode.startswith("I"):  # Pillow's own conversion clips 16 bits, not scales them
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright


def _listing(folder: Path) -> list[Path]:
    """List the images in a folder and below it, through linked class folders too."""
    found = []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            found += _listing(path)
        elif path.suffix.lower() in _SUFFIXES:
            found.append(path)
    return found


def _by_class(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = [path for path in _listing(folder) if path.parent != folder]
    return paths, np.array([path.relative_to(folder).parts[0] for path in paths], dtype=str)


def _folder(
    root: Path, side: int | None
) -> tuple[Tensor | ImageFiles, np.ndarray, np.ndarray, int]:
    divided = (root / "train").is_dir()
    paths, y = _by_class(root / "train" if divided else root)
    if not paths:
        raise ValueError("holds no PNG, JPEG, BMP or WebP images in a folder for each class.")
    probes = [_open(path) for path in paths[:: max(len(paths) // 32, 1)]]
    size = probes[0].size
    if side or len({probe.size for probe in probes}) > 1 or max(size) > _LARGEST_SIDE:
        side = side or min(int(np.median([min(probe.size) for probe in probes])), _LARGEST_SIDE)
        size = side, side
    grey = all(probe.mode in ("1", "L", "LA") for probe in probes)
    unlabelled, tests, y_test = [], list[Path](), y[:0]
    if divided:
        unlabelled = _listing(root / "unlabelled")
        tests, y_test = _by_class(root / ("test" if (root / "test").is_dir() else "val"))
    files = ImageFiles(paths + unlabelled + tests, "L" if grey else "RGB", size)
    fits = len(files.paths) * size[0] * size[1] * len(files.mode) <= _IN_MEMORY
    return files[torch.arange(len(files.paths))] if fits else files, y, y_test, len(unlabelled)
