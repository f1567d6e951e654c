"""Rows that come as an array, not as a table: an .npz file, or a folder of images."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib.npyio import NpzFile

from pullback.core.schema import MAX_COLUMNS, Schema
from pullback.files import folders, parquet

_BLOCK_CELLS = 1 << 21
_PART = re.compile(r"^(train|test)_|_(train|test)$")


def open_npz(path: Path) -> NpzFile:
    """Open an .npz file, whose arrays load when they are asked for, and never from a pickle."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("is neither an .npz file nor a folder of images.")
    return np.load(path, allow_pickle=False)


def holds_arrays(path: Path) -> bool:
    """Tell whether `path` is read here."""
    if path.is_dir():
        return not parquet.is_parquet(path)
    return path.suffix.lower() == ".npz" or folders.is_image(path)


def has_test_part(path: Path) -> bool:
    """Tell whether `path` holds test rows besides its training rows."""
    if path.suffix.lower() != ".npz":
        return holds_arrays(path) and folders.has_test_images(path)
    with open_npz(path) as file:
        return {"train", "test"} <= {_part(name) for name in file.files}


@dataclass(frozen=True, eq=False)
class Stack:
    """Rows that are not yet in memory or in their units, with any labels and a note on them.

    Attributes
    ----------
    schema : what a defence expects of the rows
    divide : the rows are images of bytes, to be read as pixels from 0 to 1
    """

    source: np.ndarray | folders.ImageFiles
    y: np.ndarray | None
    name: str
    schema: Schema | None
    divide: bool

    @classmethod
    def open(
        cls,
        path: Path,
        part: str,
        target: str | None,
        schema: Schema | None,
        side: int | None,
        raw_bytes: bool,
    ) -> Stack:
        """Find the "train" or "test" rows, and labels too unless `target` is None."""
        source: np.ndarray | folders.ImageFiles
        if path.suffix.lower() == ".npz":
            if side is not None:
                raise ValueError("is no folder, and only a folder's images can be resized.")
            source, y, name = _from_npz(path, part, target)
            is_image, dtype = source.ndim > 2, source.dtype
        else:
            source, y, name = _from_images(path, part, target, schema, side)
            is_image, dtype = True, np.dtype(np.uint8)
        if schema is None:
            divide = dtype == np.uint8
        else:
            divide = dtype.kind in "iu" and all("float" in kind for kind in schema.dtypes)
        return cls(source, y, name, schema, is_image and divide and not raw_bytes)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the rows were read."""
        units = ", with bytes divided by 255" if self.divide else ""
        return [f"Read {len(self):,} rows from {self.name}{units}."]

    def rows(self, cut: slice = slice(None)) -> np.ndarray:
        """Return some of the rows, with their channels where the schema has them."""
        if isinstance(self.source, np.ndarray):
            X = self.source[cut]
        else:
            X = self.source[torch.arange(len(self))[cut]].numpy()
        if self.schema is not None and X.ndim == 4:
            layouts = X, np.moveaxis(X, 1, 3), np.moveaxis(X, 3, 1)
            X = next((each for each in layouts if list(each.shape[1:]) == self.schema.shape), X)
        return X.astype(np.float32) / 255 if self.divide else X

    def cuts(self) -> Iterator[slice]:
        """Cut the rows into blocks of bounded size, at least one."""
        size = max(_BLOCK_CELLS // (self.schema.width if self.schema else MAX_COLUMNS), 1)
        return (slice(start, start + size) for start in range(0, max(len(self), 1), size))


def _from_images(
    path: Path, part: str, target: str | None, schema: Schema | None, side: int | None
) -> tuple[folders.ImageFiles, np.ndarray | None, str]:
    folder, y = folders.part_of(path, part), None
    if target is not None:
        paths, y = folders.by_class(folder)
    elif not (paths := folders.listing(folder) if path.is_dir() else [path]):
        raise ValueError("holds no Parquet file, and no PNG, JPEG, BMP or WebP image.")
    if schema is not None:
        return folders.ImageFiles.shaped_like(paths, schema.shape), y, str(folder)
    files = folders.ImageFiles.probe(paths, side)
    if math.prod(files.shape) > MAX_COLUMNS:
        raise ValueError(
            f"has images of {math.prod(files.shape):,} values, and the limit is {MAX_COLUMNS:,}; "
            "scale them down, as with --size 32."
        )
    return files, y, str(folder)


def _part(name: str) -> str | None:
    found = _PART.search(name.lower())
    return found and (found[1] or found[2])


def _stem(name: str) -> str:
    return _PART.sub("", name.lower())


def _from_npz(
    path: Path, part: str, target: str | None
) -> tuple[np.ndarray, np.ndarray | None, str]:
    with open_npz(path) as file:
        divided = any(_part(name) == part for name in file.files)
        names = [name for name in file.files if not divided or _part(name) == part]
        # A name settles it without reading the other arrays, which may be large or pickled.
        found = [name for name in names if _stem(name) == "x"]
        found = found or [name for name in names if math.prod(np.shape(file[name])[1:]) > 1]
        if len(found) != 1:
            raise ValueError(f"needs one array of rows, named x if in doubt; it has {file.files}.")
        X, name = np.asarray(file[found[0]]), found[0]
        if X.ndim < 2 or X.dtype.kind not in "biuf":
            raise ValueError(f"{name} is {X.dtype} shaped {X.shape}, not rows of numbers.")
        if target is None:
            return X, None, name
        others = [other for other in names if other != name]
        found = [other for other in others if _stem(other) == _stem(target or "y")] or others
        if len(found) != 1:
            raise ValueError(f"needs one array of labels; it has {file.files}. See --target.")
        y = np.asarray(file[found[0]])
    if y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"{found[0]} is shaped {y.shape}, not one label for each of {len(X):,} rows."
        )
    return X, (y.astype(str) if y.dtype.kind == "S" else y).ravel(), name
