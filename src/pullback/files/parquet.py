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

from pullback.files import parts
from pullback.files.typed import flattened

_SUFFIXES = ".parquet", ".pq"
_BLOCK_CELLS = 1 << 20


def is_parquet(path: Path) -> bool:
    """Tell a Parquet file, or a folder that holds one, by its name."""
    if path.is_dir():
        return any(file.suffix.lower() in _SUFFIXES for file in _visible(path))
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Shard:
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
                yield _frame(batch).assign(**self.constants)


def _frame(batch: Any) -> pd.DataFrame:
    """Convert to NumPy's types, whichever ones pandas wrote, with a named index as a column."""
    written = batch.schema.pandas_metadata or {}
    index = [name for name in written.get("index_columns", ()) if isinstance(name, str)]
    named = [name for name in index if not name.startswith("__index_level_")]
    frame = batch.select(named + [name for name in batch.schema.names if name not in index])
    frame = frame.replace_schema_metadata().to_pandas()
    # Parquet itself remembers only categories that are text.
    marked = (
        c["field_name"] for c in written.get("columns", ()) if c["pandas_type"] == "categorical"
    )
    categories = {name: "category" for name in marked if name in frame}
    return flattened(frame.astype(categories) if categories else frame)


def _visible(folder: Path) -> Iterator[Path]:
    for path in folder.glob("[!._]*"):
        yield from _visible(path) if path.is_dir() else [path]


def _places(folder: Path) -> dict[Path, parts.Place]:
    """Place a folder's Parquet files, some of which may have no suffix, in their parts."""
    files = [f for f in _visible(folder) if f.suffix.lower() in _SUFFIXES or _starts_as_parquet(f)]
    # A file's own name counts too, as in train.parquet, so the route goes one further.
    routes = [(*file.relative_to(folder).with_suffix("").parts, "") for file in files]
    return dict(zip(files, parts.divide(routes), strict=True))


def _starts_as_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def has_test_part(path: Path) -> bool:
    """Tell whether a folder holds test rows besides its training rows."""
    found = {place.part for place in _places(path).values()} if path.is_dir() else set()
    return "train" in found and parts.choose(found, "test") != "train"


def files_of(path: Path, part: str, labelled: bool) -> tuple[list[Path], list[str]]:
    """List the files of the "train" or "test" part, or all where there are none, and notes."""
    if not path.is_dir():
        path.stat()  # for the system's own error if it is absent
        return [path], []
    places = _places(path)
    chosen = parts.choose({place.part for place in places.values()}, part)
    files = [file for file, place in places.items() if place.part == chosen]
    # Folders that are numbered, dated or named column=value are shards of one table.
    tops = {place.route[0] for place in places.values() if len(place.route) > 2}
    kinds = {re.sub(r"\d+|=.*", "", name) for name in tops}
    if labelled and chosen is None and len(kinds) > 1:
        parts.refuse_unnamed(list(tops))
    note = f"Read the {chosen} part of {path}: {len(files):,} of its {len(places):,} files."
    return files, [note] if len(files) < len(places) else []


def pieces(path: Path, files: list[Path]) -> list[Shard]:
    """Cut the `files` of `path` into pieces, in the order of their names and numbers."""
    dataset = pyarrow.dataset.dataset(
        [str(file.absolute()) for file in files],
        format="parquet",
        partitioning="hive" if path.is_dir() else None,  # one file's folders say nothing of it
        partition_base_dir=str(path.absolute()),
    )
    found = []
    for file in sorted(dataset.get_fragments(), key=lambda file: _natural(file.path)):
        keys = pyarrow.dataset.get_partition_keys(file.partition_expression)
        keys = {name: key for name, key in keys.items() if not _names_a_part(name, key)}
        metadata, groups, n_rows = file.metadata, [], 0
        for group in range(metadata.num_row_groups):
            groups.append(group)
            n_rows += metadata.row_group(group).num_rows
            if n_rows * metadata.num_columns >= _BLOCK_CELLS:
                found.append(Shard(file.path, groups, n_rows, keys))
                groups, n_rows = [], 0
        if n_rows or not metadata.num_rows:
            found.append(Shard(file.path, groups, n_rows, keys))
    # A writer leaves empty files for empty partitions, and their columns may have no types.
    return [piece for piece in found if piece.n_rows] or found[:1]


def _names_a_part(name: str, value: Any) -> bool:
    return parts.is_only_a_part(f"{name}={value}")


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
