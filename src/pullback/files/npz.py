"""Find the rows and labels among the arrays of an .npz file."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from pullback.files import parts


@dataclass(frozen=True, eq=False)
class Arrays:
    """An open .npz file. Arrays load when they are asked for, and never from a pickle."""

    file: NpzFile

    @property
    def parts(self) -> set[str | None]:
        """The parts that the arrays' names mention. None is that of a name such as x."""
        return {parts.part_named(name) for name in self.file.files}

    def part(self, wanted: str) -> str | None:
        """Name the part that serves as "train" or "test"."""
        has_plain_rows = any(name.lower() == "x" for name in self.file.files)
        if wanted == "train" and has_plain_rows and "train" not in self.parts:
            return None
        return parts.choose(self.parts, wanted)

    def labelled_test_part(self) -> str | None:
        """Name a part to test on, besides the training part."""
        part = self.part("test")
        return part if len(self.parts) > 1 and part != self.part("train") else None

    def _names(self, part: str | None) -> list[str]:
        return [name for name in self.file.files if parts.part_named(name) == part]

    def rows(self, part: str | None) -> tuple[np.ndarray, str]:
        """Return the rows of a part, and the name of their array."""
        names = self._names(part)
        # A name settles it without reading the other arrays, which may be large or pickled.
        found = [name for name in names if _stem(name) == "x"]
        found = found or [name for name in names if math.prod(np.shape(self.file[name])[1:]) > 1]
        if len(found) != 1:
            raise ValueError(
                f"needs one array of rows, named x if in doubt; it has {self.file.files}."
            )
        X = np.asarray(self.file[found[0]])
        if X.ndim < 2 or X.dtype.kind not in "biuf":
            raise ValueError(f"{found[0]} is {X.dtype} shaped {X.shape}, not rows of numbers.")
        return X, found[0]

    def labels(self, rows: str, n_rows: int, target: str | None = None) -> np.ndarray:
        """Return the labels for the array named `rows`, from the array `target` if one is given."""
        others = [name for name in self._names(parts.part_named(rows)) if name != rows]
        found = [name for name in others if _stem(name) == _stem(target or "y")]
        found = found or ([] if target else others)
        if len(found) != 1:
            wanted = f"an array {target}" if target else "one array of labels; see --target"
            raise ValueError(f"needs {wanted}. It has {self.file.files}.")
        y = np.asarray(self.file[found[0]])
        if y.shape not in ((n_rows,), (n_rows, 1)):
            raise ValueError(
                f"{found[0]} is shaped {y.shape}, not one label for each of {n_rows:,} rows."
            )
        return (y.astype(str) if y.dtype.kind == "S" else y).ravel()


@contextmanager
def open_npz(path: Path) -> Iterator[Arrays]:
    """Open an .npz file."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("is neither an .npz file nor a folder of images.")
    with np.load(path, allow_pickle=False) as file:
        yield Arrays(file)


def _stem(name: str) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return "_".join(word.lower() for word in words if parts.part_named(word) is None)
