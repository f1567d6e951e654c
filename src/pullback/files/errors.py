"""Name the file in a complaint about its contents."""

from __future__ import annotations

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DAMAGE = EOFError, csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error


@contextmanager
def about(path: Path | str) -> Iterator[None]:
    """Turn whatever bad contents raise into a ValueError that starts with `path`."""
    try:
        yield
    except (ValueError, TypeError, *_DAMAGE) as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError:
        raise ValueError(f"{path}: needs more memory than there is.") from None
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
