"""Find the images in a folder, their parts and their classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pullback.files import parts, pictures

_NOT_READ = ".arw .cr2 .dcm .dng .eps .exr .hdr .heic .heif .jxl .nef .pcx .psd .qoi .raw .svg"


def is_image(path: Path) -> bool:
    """Tell an image by its name."""
    return path.suffix.lower() in pictures.readable_suffixes() | set(_NOT_READ.split())


@dataclass(frozen=True)
class Folder:
    """The images below `root`, each with its place, and the `others` that lie beside them."""

    root: Path
    places: dict[Path, parts.Place]
    others: list[Path]

    @classmethod
    def scan(cls, root: Path) -> Folder:
        """List a folder, through linked folders too."""
        suffixes, images, others = pictures.readable_suffixes(), list[Path](), list[Path]()
        for path in _files(root):
            if path.suffix.lower() in _NOT_READ.split():
                raise ValueError(f"holds {path}, a kind of image that is not read; convert it.")
            is_read = path.suffix.lower() in suffixes or pictures.starts_as_image(path)
            (images if is_read else others).append(path)
        if not images:
            raise ValueError("holds no Parquet file, and no image.")
        places = parts.divide([path.relative_to(root).parts for path in images])
        return cls(root, dict(zip(images, places, strict=True)), others)

    def part(self, wanted: str) -> str | None:
        """Name the part that serves as "train" or "test"."""
        return parts.choose({place.part for place in self.places.values()}, wanted)

    def images(self, part: str | None) -> list[Path]:
        """List the images of a part."""
        return [path for path, place in self.places.items() if place.part == part]

    def labelled_test_part(self) -> str | None:
        """Name a part besides the training part whose images lie in folders of their classes."""
        found = {place.part for place in self.places.values() if len(place.route) > 1}
        part = parts.choose(found, "test") if "train" in found else None
        return None if part == "train" else part

    def by_class(self, part: str | None) -> tuple[list[Path], np.ndarray]:
        """List the images of a part that lie in a class's folder, and the class of each."""
        routes = {path: self.places[path].route for path in self.images(part)}
        routes = {path: route for path, route in routes.items() if len(route) > 1}
        if not routes:
            raise ValueError("holds no images in a folder for each class.")
        if part is None:
            # Folders that each hold the same subfolders are parts, and those the classes.
            pairs = {route[:2] for route in routes.values() if len(route) > 2}
            shared = {name for name, n in Counter(name for _, name in pairs).items() if n > 1}
            if len(shared) > 1:
                parts.refuse_unnamed(list({top for top, name in pairs if name in shared}))
        return list(routes), np.array([route[0] for route in routes.values()], dtype=str)

    def notes(self, part: str | None, read: list[Path]) -> list[str]:
        """Name the files that were passed over, where those in `read` were not."""
        groups = {
            "files that are not images": self.others,
            "images outside any class's folder": sorted(set(self.images(part)) - set(read)),
            "images outside the training and test parts": self.images("other"),
        }
        return [
            f"Passed over {len(paths):,} {kind}, such as {paths[0]}."
            for kind, paths in groups.items()
            if paths
        ]


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            yield path
        elif path.name != "__MACOSX":
            yield from _files(path)
