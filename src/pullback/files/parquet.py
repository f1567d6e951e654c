"""Read a Parquet file, or a folder of them, in pieces that any machine can read alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.dataset
import pyarrow.parquet

_SUFFIXES = ".parquet", ".pq"
_BLOCK_CELLS = 1 << 20


def is_parquet(path: Path) -> bool:
    """Tell a Parquet file, or a folder that holds one, by its name."""
    if path.is_dir():
        return any(file.suffix.lower() in _SUFFIXES for file in path.rglob("[!._]*"))
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Piece:
    """Some row `groups` of one file, and the `constants` that its folders' names hold."""

    path: str
    groups: list[int]
    n_rows: int
    constants: dict[str, Any]

    def blocks(self) -> Iterator[pd.DataFrame]:
        """Read the rows in blocks of bounded size, at least one."""
        # With a buffer, pages are read as they are needed, however large a row group is.
        with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
            size = max(_BLOCK_CELLS // len(file.schema_arrow), 256)
            empty = [file.schema_arrow.empty_table()]
            for batch in file.iter_batches(size, self.groups) if self.n_rows else empty:
                yield batch.to_pandas().assign(**self.constants)


def pieces(path: Path) -> list[Piece]:
    """Cut a file, or a folder's files in the order of their names and numbers, into pieces."""
    path.stat()  # for the system's own error if it is absent
    dataset = pyarrow.dataset.dataset(path.absolute(), format="parquet", partitioning="hive")
    found = []
    for file in sorted(dataset.get_fragments(), key=lambda file: _natural(file.path)):
        # A single file's folders say nothing about its rows.
        keys = (
            pyarrow.dataset.get_partition_keys(file.partition_expression) if path.is_dir() else {}
        )
        metadata, groups, n_rows = file.metadata, [], 0
        for group in range(metadata.num_row_groups):
            groups.append(group)
            n_rows += metadata.row_group(group).num_rows
            if n_rows * metadata.num_columns >= _BLOCK_CELLS:
                found.append(Piece(file.path, groups, n_rows, keys))
                groups, n_rows = [], 0
        if n_rows or not metadata.num_rows:
            found.append(Piece(file.path, groups, n_rows, keys))
    # A writer leaves empty files for empty partitions, and their columns may have no types.
    return [piece for piece in found if piece.n_rows] or found[:1]


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
