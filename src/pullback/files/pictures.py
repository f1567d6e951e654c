"""Decode image files to one shape, without losing what they show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pullback.core.channels import channel_axis

# Those that Pillow decodes by itself. It hands some others, such as EPS, to outside programs.
_FORMATS = "PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "ICO", "TGA"
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_LARGEST_SIDE = 224


def readable_suffixes() -> set[str]:
    """Return the suffixes of the formats that are read."""
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}


def starts_as_image(path: Path) -> bool:
    """Tell an image by its contents."""
    try:
        with _opened(path):
            return True
    except ValueError:
        return False


@dataclass(frozen=True)
class ImageFiles:
    """Files that are decoded to `shape`: (channels, height, width), with any alpha last."""

    paths: Sequence[Path]
    shape: tuple[int, int, int]

    @classmethod
    def probe(
        cls, paths: Sequence[Path], side: int | None = None, alpha: bool = True
    ) -> ImageFiles:
        """Find a shape that suits every image. Unlike or large ones become squares.

        With `alpha`, transparency gets a channel, if any image has some.
        """
        sizes, is_grey, has_alpha = [], True, False
        for path in paths:
            with _opened(path) as image:
                is_turned = image.format != "PNG" and image.getexif().get(0x0112, 1) > 4
                sizes.append(image.size[::-1] if is_turned else image.size)
                is_grey = is_grey and _is_grey(image)
                has_alpha = has_alpha or (alpha and _is_transparent(image))
        width, height = sizes[0]
        if side or len(set(sizes)) > 1 or max(width, height) > _LARGEST_SIDE:
            width = height = side or min(int(np.median(np.min(sizes, 1))), _LARGEST_SIDE)
        return cls(paths, ((1 if is_grey else 3) + has_alpha, height, width))

    @classmethod
    def shaped_like(cls, paths: Sequence[Path], shape: Sequence[int]) -> ImageFiles:
        """Decode to the size and colours of `shape`, whose channels are first, last or absent."""
        if len(shape) == 2:
            return cls(paths, (1, shape[0], shape[1]))
        axis = channel_axis(shape)
        if axis is not None and shape[axis] in _MODES:
            height, width = shape[:2] if axis else shape[1:]
            return cls(paths, (shape[axis], height, width))
        return cls.probe(paths, alpha=False)

    def __len__(self) -> int:
        return len(self.paths)

    def decode(self, rows: Sequence[int]) -> np.ndarray:
        """Return images from 0 to 255: bytes, or float32 if any has more than 8 bits."""
        with ThreadPoolExecutor() as pool:
            return np.stack(list(pool.map(self._decode, rows))).transpose(0, 3, 1, 2)

    def _decode(self, row: int) -> np.ndarray:
        channels, height, width = self.shape
        with _opened(self.paths[row]) as file:
            _refuse_losses(file)
            image = ImageOps.exif_transpose(file)
        is_deep = image.mode[0] in "IF"
        if is_deep:  # Pillow's own conversion would clip it
            to_bytes = np.float32(255 if image.mode == "F" else 1 / 257)
            image = Image.fromarray(np.asarray(image, np.float32) * to_bytes)
        else:
            is_lost = channels in (1, 3) and _is_transparent(image)
            image = (_flattened(image) if is_lost else image).convert(_MODES[channels])
        fitted = image if image.size == (width, height) else ImageOps.fit(image, (width, height))
        pixels = np.atleast_3d(np.asarray(fitted))
        if is_deep:
            pixels = pixels.repeat(channels, 2)
            pixels[:, :, 3 if channels > 2 else 1 :] = 255
        return pixels


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image ({error}).") from None


def _refuse_losses(image: Image.Image) -> None:
    if image.format in ("TIFF", "GIF", "PNG", "WEBP") and getattr(image, "n_frames", 1) > 1:
        raise ValueError("it has several frames; save each as a file")
    # Pillow keeps only the upper 8 bits of 16-bit colour.
    is_cut = image.mode[0] != "I" and any(
        ";16" in str(tile[3]) for tile in getattr(image, "tile", ())
    )
    if is_cut and image.format != "BMP" and np.asarray(image.convert("RGB")).max() < 16:
        raise ValueError("its colours lie in the lower of their 16 bits; scale them up")


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return image.mode[0] in "1IF" or image.mode in ("L", "LA")


def _is_transparent(image: Image.Image) -> bool:
    if not image.has_transparency_data or image.mode[0] == "I":
        return False
    return bool(np.asarray(image.convert("RGBA").getchannel("A")).min() < 255)


def _flattened(image: Image.Image) -> Image.Image:
    """Lay an image on white or on black, whichever shows more of it."""
    image = image.convert("RGBA")
    laid = (
        Image.alpha_composite(Image.new("RGBA", image.size, c), image) for c in ("white", "black")
    )
    return max(laid, key=lambda each: np.asarray(each.convert("L")).std())
