"""Certify a file of any size, block by block, into a CSV file."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pullback.cluster import in_order
from pullback.core.atomic import replacing
from pullback.core.guard import Guard
from pullback.files import arrays, parquet
from pullback.files.errors import about
from pullback.files.pictures import ImageFiles
from pullback.files.reader import Reader
from pullback.files.spreadsheet import inert


class Job(NamedTuple):
    """A defence, and whether to write its scores."""

    guard: Guard
    with_scores: bool


class Lines(NamedTuple):
    """Lines of the output, and how many rows they hold and flag."""

    text: bytes
    n_rows: int
    n_flagged: int


def score(
    guard: Guard,
    path: Path,
    out: Path,
    reader: Reader,
    scheduler: Any = None,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
    with_scores: bool = False,
) -> list[str]:
    """Write a line for each row of `path` to `out`, and return notes for the user.

    `out` appears only when it is complete. `progress` gets the rows done, and any total.
    """
    header, total, notes = b"label,radius,flagged,distance", None, list[str]()
    header += b",score" * with_scores
    job = Job(guard, with_scores)
    with about(path):
        if scheduler is not None and not parquet.is_parquet(path):
            raise ValueError("is not Parquet, the one format whose parts workers can read alone.")
        if parquet.is_parquet(path):
            files, notes = parquet.files_of(path, "test", labelled=False)
            pieces = parquet.pieces(path, files)
            total = sum(piece.n_rows for piece in pieces)
            # Here a piece streams; a worker has to return its piece whole.
            work = _lines_of if scheduler is None else _all_lines_of
            blocks: Iterable[Lines] = (
                lines for part in in_order(work, job, pieces, scheduler) for lines in part
            )
        elif arrays.holds_arrays(path):
            stack = reader.stack(path)
            total, notes, names = len(stack), stack.notes, None
            if isinstance(stack.source, ImageFiles):
                root = path if path.is_dir() else path.parent
                names = [file.relative_to(root).as_posix() for file in stack.source.paths]
                header += b",file"
            blocks = (_lines(job, stack.rows(cut), names and names[cut]) for cut in stack.cuts())
        else:
            blocks = map(partial(_lines, job), reader.table(path).blocks)
    done = flagged = 0
    with replacing(out) as file:
        file.write(header + b"\n")
        for lines in _blaming(path, blocks):
            file.write(lines.text)
            done, flagged = done + lines.n_rows, flagged + lines.n_flagged
            progress(done, total)
    return [*notes, f"Wrote {done:,} rows to {out}; {flagged:,} are flagged."]


def _blaming(path: Path, blocks: Iterable[Lines]) -> Iterator[Lines]:
    """Name the input in its own errors, and not in those of the output, such as a full disk."""
    with about(path):
        yield from blocks


def _lines_of(job: Job, piece: parquet.Shard) -> Iterable[Lines]:
    return (_lines(job, block) for block in piece.blocks())


def _all_lines_of(job: Job, piece: parquet.Shard) -> Iterable[Lines]:
    return list(_lines_of(job, piece))


def _lines(job: Job, rows: Any, files: list[str] | None = None) -> Lines:
    guard = job.guard
    result = guard.certify(rows, guard.threat)
    if not len(result.label):
        return Lines(b"", 0, 0)
    codes, labels = pd.factorize(result.label)
    numbers = [result.radius, result.distance, *([guard.decision(rows)] if job.with_scores else [])]
    if numbers[-1].ndim == 2:  # among more than two classes, the label's lead over the next
        numbers[-1] = np.diff(np.sort(numbers[-1])[:, -2:])[:, 0]
    radius, *others = (
        pa.array(part, from_pandas=True).cast(pa.string()).fill_null("") for part in numbers
    )
    columns = [
        _cells(labels.tolist()).take(codes),
        radius,
        pc.if_else(result.flagged, "True", "False"),
        *others,
    ]
    # Arrow's own CSV writer would put quotes around every label and flag.
    lines = pc.binary_join_element_wise(*columns, *([_cells(files)] if files else []), ",")
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return Lines(whole[0].as_buffer().to_pybytes() + b"\n", len(lines), int(result.flagged.sum()))


def _cells(values: list[Any]) -> pa.Array:
    """Write each of a user's values as one CSV cell."""
    cells = []
    for value in values:
        csv.writer(cell := io.StringIO()).writerow([inert(value)])
        cells.append(cell.getvalue().removesuffix("\r\n").encode(errors="backslashreplace"))
    return pa.array(cells, pa.string())
