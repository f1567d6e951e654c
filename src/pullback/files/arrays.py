"""Rows that come as an array, not as a table: an .npz file, or a folder of images."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pullback.core.reading import Reading, Training
from pullback.core.schema import MAX_COLUMNS
from pullback.files import folders, parquet
from pullback.files.npz import open_npz
from pullback.files.pictures import ImageFiles

_BLOCK_CELLS = 1 << 21


def holds_arrays(path: Path) -> bool:
    """Tell whether `path` is read here."""
    if path.is_dir():
        return not parquet.is_parquet(path)
    suffix = path.suffix.lower()
    # Asking Pillow for its suffixes loads all its decoders, which a table need not wait for.
    return suffix == ".npz" or (suffix not in (".csv", ".parquet") and folders.is_image(path))


def has_test_part(path: Path) -> bool:
    """Tell whether `path` holds labelled test rows besides its training rows."""
    if path.is_dir():
        return folders.Folder.scan(path).labelled_test_part() is not None
    with open_npz(path) as file:
        return file.labelled_test_part() is not None


@dataclass(frozen=True, eq=False)
class Stack:
    """Rows that are not yet in memory or in their units, with any labels.

    Attributes
    ----------
    name : what they were read from
    passed_over : notes on files that were not read
    brightest : what a full byte of an image is read as, 1 or 255; None for other rows
    """

    source: np.ndarray | ImageFiles
    y: np.ndarray | None
    name: str
    passed_over: list[str]
    training: Training | None
    brightest: int | None

    @classmethod
    def open(
        cls,
        path: Path,
        part: str,
        target: str | None,
        training: Training | None,
        side: int | None,
        raw_bytes: bool,
    ) -> Stack:
        """Find the "train" or "test" rows, and labels too unless `target` is None."""
        source: np.ndarray | ImageFiles
        if path.suffix.lower() == ".npz":
            if side is not None:
                raise ValueError("is no folder, and only a folder's images can be resized.")
            with open_npz(path) as file:
                source, name = file.rows(file.part(part))
                y = None if target is None else file.labels(name, len(source), target)
            # Later images may be stored as wider integers, but training's bytes must be bytes.
            is_whole = source.dtype.kind in "iu" if training else source.dtype == np.uint8
            has_bytes, notes = source.ndim > 2 and is_whole, list[str]()
        else:
            paths, y, name, notes = _find_images(path, part, labelled=target is not None)
            source, has_bytes = _shaped(paths, training, side), True
        brightest = _brightest(training) if training else 255 if raw_bytes else 1
        return cls(source, y, name, notes, training, brightest if has_bytes else None)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def reading(self) -> Reading:
        """How the rows are read."""
        return Reading(brightest=self.brightest, from_folder=isinstance(self.source, ImageFiles))

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the rows were read."""
        units = ", with bytes divided by 255" if self.brightest == 1 else ""
        return [f"Read {len(self):,} rows from {self.name}{units}.", *self.passed_over]

    def rows(self, cut: slice = slice(None)) -> np.ndarray:
        """Return some of the rows, with their channels where training had them."""
        if isinstance(self.source, np.ndarray):
            X = self.source[cut]
        else:
            X = self.source.decode(range(len(self))[cut])
        if self.training is not None and X.ndim == 4:
            shape = self.training.schema.shape
            layouts = X, np.moveaxis(X, 1, 3), np.moveaxis(X, 3, 1)
            X = next((each for each in layouts if list(each.shape[1:]) == shape), X)
        return X.astype(np.float32) / 255 if self.brightest == 1 else X

    def cuts(self) -> Iterator[slice]:
        """Cut the rows into blocks of bounded size, at least one."""
        width = self.training.schema.width if self.training else MAX_COLUMNS
        size = max(_BLOCK_CELLS // width, 1)
        return (slice(start, start + size) for start in range(0, max(len(self), 1), size))


def _brightest(training: Training) -> int:
    """Return what a full byte is to a defence. Without a record, its pixels' range tells."""
    is_float = all("float" in kind for kind in training.schema.dtypes)
    return training.reading.brightest or (1 if is_float and training.high.max() <= 1 else 255)


def _find_images(
    path: Path, wanted: str, labelled: bool
) -> tuple[list[Path], np.ndarray | None, str, list[str]]:
    if not path.is_dir():
        if labelled:
            raise ValueError("is one image; labelled images lie in a folder for each class.")
        return [path], None, str(path), []
    folder = folders.Folder.scan(path)
    part = folder.part(wanted)
    if labelled and wanted == "test":
        part = folder.labelled_test_part() or part
    paths, y = folder.by_class(part) if labelled else (folder.images(part), None)
    name = str(path) if part is None else f"the {part} part of {path}"
    return paths, y, name, folder.notes(part, paths)


def _shaped(paths: list[Path], training: Training | None, side: int | None) -> ImageFiles:
    if training is not None and training.reading.from_folder:
        channels, height, width = training.schema.shape
        return ImageFiles(paths, (channels, height, width))
    if training is not None:
        return ImageFiles.shaped_like(paths, training.schema.shape)
    files = ImageFiles.probe(paths, side)
    if math.prod(files.shape) > MAX_COLUMNS:
        raise ValueError(
            f"has images of {math.prod(files.shape):,} values, and the limit is {MAX_COLUMNS:,}; "
            "scale them down, as with --size 32."
        )
    return files
