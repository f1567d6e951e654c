"""Read rows from any supported file."""

from __future__ import annotations

import csv
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.core.codec import Codec
from pullback.core.schema import MAX_COLUMNS, UNSEEN, Rows, Schema, positions
from pullback.files import arrays, layout, numbers, parquet
from pullback.files.grid import Grid


@contextmanager
def about(path: Path | str) -> Iterator[None]:
    """Put the file's name on any complaint about its contents."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{path}: is not UTF-8 text; save it as CSV UTF-8.") from None
    except (ValueError, TypeError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError:
        raise ValueError(f"{path}: needs more memory than there is.") from None
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error


@dataclass(frozen=True)
class Reader:
    """How to read a file of rows.

    Attributes
    ----------
    target : the label column, which is read as text
    text : other columns to read as categories, whatever they look like
    decimal : "." or ","; by default it is found from the file
    schema : the columns that a defence expects, and whether each holds numbers
    part : "train" or "test", where an .npz file or a folder of images has both
    side : the square to scale a folder's images to
    raw_bytes : leave images of bytes as they are, and do not divide them by 255
    """

    target: str | None = None
    text: Sequence[str] = ()
    decimal: str | None = None
    schema: Schema | None = None
    part: str = "test"
    side: int | None = None
    raw_bytes: bool = False

    def matching(self, codec: Codec) -> Reader:
        """Read rows as those were that `codec` was fitted to."""
        return replace(self, schema=codec.schema, raw_bytes=bool(codec.high.max() > 1))

    def stack(self, path: Path, labelled: bool = False) -> arrays.Stack:
        """Open an .npz file or a folder of images."""
        target = (self.target or "") if labelled else None
        return arrays.Stack.open(path, self.part, target, self.schema, self.side, self.raw_bytes)

    def read(self, path: Path) -> Rows:
        """Read a whole file."""
        if arrays.holds_arrays(path):
            return self.stack(path).rows()
        return pd.concat(self._blocks(path, whole=True), ignore_index=True)

    def blocks(self, path: Path) -> Iterator[pd.DataFrame]:
        """Read a table in blocks of bounded size, at least one. This needs `schema`."""
        return self._blocks(path, whole=False)

    def _blocks(self, path: Path, whole: bool) -> Iterator[pd.DataFrame]:
        if parquet.is_parquet(path):
            yield from (block for piece in parquet.pieces(path) for block in piece.blocks())
            return
        decimal = self.decimal
        if path.suffix.lower() == ".xlsx":
            lines, delimiter = layout.sheet_lines(path), ","
        else:
            lines, delimiter = layout.text_lines(path)
        expected = [self.target or "", *map(str, (self.schema and self.schema.names) or ())]
        header, width, rows = layout.split_header(lines, expected)
        if width > MAX_COLUMNS + 1:
            raise ValueError(f"has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
        names = self._names(header, width)
        grids, kinds = Grid.blocks(rows, names), self._kinds(names)
        for grid in [Grid.join(list(grids))] if whole else grids:
            table, mark = _parse(grid, kinds, decimal, commas_likely=delimiter == ";")
            if mark == ",":
                decimal = mark  # a later block may hold only cells such as 1,250
            yield table

    def _names(self, header: list[str] | None, width: int) -> list[str]:
        if header is not None:
            # As pandas names them, so that an index column looks the same however it was saved.
            names = [name or f"Unnamed: {i}" for i, name in enumerate(header)]
            if len(set(names)) < width:
                repeated = pd.Index(names)[pd.Index(names).duplicated()][0]
                raise ValueError(f"column {repeated!r} appears more than once in the header.")
            return names
        numbered = [str(i + 1) for i in range(width)]
        if self.schema is None or self.schema.names is None:
            return numbered
        known = [str(name) for name in self.schema.names]
        if width == len(known):
            return known
        if width == len(known) + 1 and self.target is not None and not set(known) <= set(numbered):
            return [*known, self.target]
        if not set(known) <= set(numbered):
            raise ValueError(
                f"has no header and {width} columns, but the defence takes {len(known)}; "
                "add a header to say which is which."
            )
        return numbered  # the training file had no header either

    def _kinds(self, names: list[str]) -> dict[str, Any]:
        """Give each column "numbers", "unknown", "text", "raw", or its list of categories."""
        kinds: dict[str, Any] = dict.fromkeys(names, "unknown")
        if self.schema is not None:
            kinds = dict.fromkeys(names, "raw")
            found = list(range(self.schema.width))
            if self.schema.names is not None:
                found = positions(self.schema.names, names)
            elif len(names) != self.schema.width:
                found = []
            for column, position in enumerate(found):
                if position != UNSEEN:
                    kinds[names[position]] = self.schema.categories.get(column, "numbers")
        for name in self.text if self.schema is None else ():
            kinds[find_column(name, names)] = "text"
        if self.target is not None:
            kinds[find_column(self.target, names)] = "text"
        return kinds


def find_column(wanted: str, names: Sequence[Any]) -> Any:
    """Resolve a column's name, its position counting from 1, or the word "last"."""
    names = list(names)
    position = positions([wanted], names)[0]
    if position != UNSEEN:
        return names[position]
    if wanted == "last" or (wanted.isdecimal() and 1 <= int(wanted) <= len(names)):
        return names[-1 if wanted == "last" else int(wanted) - 1]
    if names == [str(i + 1) for i in range(len(names))]:
        raise ValueError(f"has no header, so no column {wanted!r}; give its position, or 'last'.")
    shown = ", ".join(map(repr, names if len(names) < 9 else [*names[:4], "...", *names[-3:]]))
    raise ValueError(f"has no column {wanted!r}; its columns are {shown}.")


def _parse(
    grid: Grid, kinds: dict[str, Any], decimal: str | None, commas_likely: bool
) -> tuple[pd.DataFrame, str]:
    """Read each column as its kind. Return the table and the decimal mark.

    With `commas_likely`, as in a file with semicolons, 1.234 alone does not settle the mark.
    """
    free = [name for name, kind in kinds.items() if kind in ("numbers", "unknown")]
    plain = grid.plain_numbers(free)
    text = grid.text([name for name in kinds if name not in plain])
    # Only a comma puts the mark in doubt, and then the plain columns have their say too.
    if decimal is None and (commas_likely or numbers.has_commas(text.filter(free))):
        decimal = numbers.find_decimal(grid.text(free))
    if decimal == ",":
        plain, text = plain[[]], grid.text(list(kinds))
    decimal = decimal or "."
    others = {name: _column(column, kinds[str(name)], decimal) for name, column in text.items()}
    return pd.concat([plain, pd.DataFrame(others, grid.lines)], axis=1)[list(kinds)], decimal


def _column(text: pd.Series, kind: Any, decimal: str) -> pd.Series:
    if kind == "raw":
        return text
    if kind in ("numbers", "unknown"):
        values = numbers.as_numbers(text, decimal, required=kind == "numbers")
        if values is not None:
            return values
    return numbers.as_text(text, kind if isinstance(kind, list) else None)


def inert(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula, by putting an apostrophe before it.

    Examples
    --------
    >>> inert("=1+1"), inert("-1"), inert("cat")
    ("'=1+1", '-1', 'cat')
    """
    if isinstance(value, str) and re.match(r"\s*[=+\-@](?!\d*\.?\d*\Z)|[\t\r]", value):
        return f"'{value}"
    return value
