"""Write a file completely or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse a path at which no file can be made."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path}: is a folder, not a file.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {Path(path).parent} does not exist.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` only if the block succeeds."""
    check_destination(path)
    if Path(path).exists() and not Path(path).is_file():
        with open(path, "wb") as stream:  # a pipe or a device, which must not be replaced
            yield stream
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
