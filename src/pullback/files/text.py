"""Open a text file, find its separator, and serve its records in blocks."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pullback.files.grid import SAMPLE_LINES, Grid, Line
from pullback.files.quotes import Quoting, split

_BLOCK_CELLS = 1 << 20
_SEPARATORS = "\t", ";", "|", ",", " "  # on a tie the first wins: commas may be decimal marks
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BESIDE_DATA = re.compile(r"(?i)(^|/)(\.|__MACOSX/|readme|licen[cs]e)|\.(md|pdf|names|html)$|/$")
_NOT_TEXT = {
    ".arrow": "an Arrow",
    ".feather": "a Feather",
    ".h5": "an HDF5",
    ".npy": "a NumPy",
    ".ods": "an OpenDocument",
    ".parquet": "a packed Parquet",
    ".pkl": "a pickle",
    ".tar": "a tar",
    ".xls": "an old Excel",
    ".xlsx": "a packed Excel",
}
_OTHER_TEXT = {
    r"(?i)(\s*%.*\n)*\s*@relation\s": "an ARFF file",
    r"(#.*\n)*([-+\d.,e]+([ \t]+\w+:[-+\d.eE]+)*[ \t]*(#.*)?\n){0,20}?"
    r"[-+\d.,e]+([ \t]+qid:\d+)?([ \t]+\d+:[-+\d.eE]+)+[ \t]*(#.*)?\n": "a libsvm file",
    r'\s*(\[\s*[\[{]|\{\s*\n\s*")': "JSON, but not JSON Lines",
    r"(?i)\s*<(!doctype|html|\?xml)": "HTML or XML",
}


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a text file, which may be compressed or the one table in a zip file."""
    with ExitStack() as stack:
        name, suffix = PurePosixPath(path.name), path.suffix.lower()
        file: IO[bytes]
        if suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [name for name in archive.namelist() if not _BESIDE_DATA.search(name)]
            if len(members) != 1:
                raise ValueError(f"holds {len(members)} files {members[:4]}, not one; unzip it.")
            if archive.getinfo(members[0]).flag_bits & 1:
                raise ValueError("has a password; unzip it.")
            name, file = PurePosixPath(members[0]), archive.open(members[0])
        else:
            name = name.with_suffix("") if suffix in _COMPRESSED else name
            file = _COMPRESSED.get(suffix, open)(path, "rb")
        stack.enter_context(file)
        if kind := _NOT_TEXT.get(name.suffix.lower()):
            raise ValueError(f"is {kind} file, which is not read; use CSV, Parquet, xlsx or .npz.")
        try:
            lines = io.TextIOWrapper(file, encoding or "utf-8")
            first = lines.readline().removeprefix("\ufeff")
            if "\0" in first:  # as when UTF-16 is taken for anything else
                raise UnicodeError
            yield from chain([first], lines)
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not the name of an encoding.") from None
        except UnicodeError:
            raise ValueError(
                f"is not {encoding or 'UTF-8'} text; name its encoding, as with "
                "--encoding cp1252 or --encoding utf-16."
            ) from None


def is_json_lines(head: list[str]) -> bool:
    """Tell JSON Lines from the first lines of a file."""
    return bool(re.match(r'\s*\{\s*".*\}[ \t]*(\n|$)', "".join(head[:3])))


class Delimited:
    """A table in text, given its `first` lines and the `rest`.

    Attributes
    ----------
    separator : None in a file of one column
    head : the first records, split into cells
    """

    def __init__(
        self, first: list[str], rest: Iterator[str], is_one_column: Callable[[list[str]], bool]
    ) -> None:
        start = "".join(first) + "\n"
        for pattern, kind in _OTHER_TEXT.items():
            if re.match(pattern, start) and not _holds_times(kind, start):
                raise ValueError(f"is {kind}, which is not read; save it as CSV or Parquet.")
        filled = [line for line in first if line.strip()]
        fit, self.width, separator = max(
            (_regularity(filled, each) for each in _SEPARATORS), key=lambda found: found[0]
        )
        self.separator = None if fit <= 0 or is_one_column(filled) else separator
        if self.separator is None:
            self.width, separator = 1, "\x1f"  # the unit separator, which no text holds
        if separator == " ":
            first, rest = list(map(_single_spaced, first)), map(_single_spaced, rest)
        # In one column an empty line is an empty cell, unless one follows every line.
        spaced = len(first) > 3 and not any(line.strip() for line in first[1::2])
        self._keeps_empty = self.width == 1 and not spaced
        self._quoting = Quoting(separator, self.width)
        blocks = self._records(first, rest)
        top = next(blocks)
        self._blocks = chain([top], blocks)
        self.head: list[Line] = [
            (number, split(record, separator))
            for number, record in islice(zip(*top, strict=True), SAMPLE_LINES)
        ]

    def _records(self, lines: list[str], rest: Iterator[str]) -> Iterator[tuple[Any, list[str]]]:
        first, size = 1, max(_BLOCK_CELLS // self.width, 1)
        lines = lines + list(islice(rest, max(size - len(lines), 0)))
        while lines:
            numbers, records = self._quoting.records(lines, first, rest)
            kept = [self._keeps_empty or bool(record.strip(" \n")) for record in records]
            if not all(kept):
                records = [record for record, keep in zip(records, kept, strict=True) if keep]
            yield np.array(numbers)[kept], records
            first, lines = first + len(lines), list(islice(rest, size))

    def grids(self, start: int) -> Iterator[Grid]:
        """Yield the rows from line `start` on, in blocks of bounded size, at least one."""
        for numbers, records in self._blocks:
            skipped = int(np.searchsorted(numbers, start))
            yield self._grid(numbers[skipped:], records[skipped:])

    def _grid(self, numbers: np.ndarray, records: list[str]) -> Grid:
        if not any(records):
            return Grid.empty(numbers[:0], self.width)
        names, damaged = [str(i) for i in range(self.width)], []
        data = "".join(records).encode()

        def note(row: Any) -> str:
            damaged.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.py_buffer(data if data.endswith(b"\n") else data + b"\n"),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 2, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._quoting.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
        for row in damaged[:1]:
            raise ValueError(
                f"line {numbers[row.number - 1]} has {row.actual_columns} cells, "
                f"but the table has {self.width}."
            )
        return Grid([column.combine_chunks() for column in table.columns], numbers)


def _holds_times(kind: str, text: str) -> bool:
    """Tell a table of a number and a time, such as ``7 12:30``, from a libsvm file."""
    return "libsvm" in kind and not re.search(r"\s\d+:(?!\d\d\s)", text)


def _single_spaced(line: str) -> str:
    return " ".join(line.split()) + "\n"


def _regularity(lines: list[str], separator: str) -> tuple[float, int, str]:
    """Return the share of records that `separator` gives the usual width, that width, and it."""
    lines = list(map(_single_spaced, lines)) if separator == " " else lines
    if not any(separator in line for line in lines):
        return 0.0, 1, separator
    # A quote may be a stray, or hold a line break, so both are tried.
    readings = [[len(split(line, separator)) for line in lines]]
    if any(line.count('"') % 2 for line in lines):
        records = csv.reader(_within_limit(lines), delimiter=separator, skipinitialspace=True)
        readings.append([len(cells) for cells in records])
    count, width = max(_usual(widths) for widths in readings)
    total = min(len(widths) for widths in readings if _usual(widths) == (count, width))
    # Spaces also stand inside cells, so they must fit much better than the others do.
    return 0 if width == 1 else count / total - 0.4 * (separator == " "), width, separator


def _usual(widths: list[int]) -> tuple[int, int]:
    width, count = Counter(reversed(widths or [1])).most_common(1)[0]
    return count, width


def _within_limit(lines: list[str]) -> list[str]:
    """Keep as many lines as the csv module would let one stray quote enclose."""
    return lines[: np.searchsorted(np.cumsum(list(map(len, lines))), csv.field_size_limit())]
