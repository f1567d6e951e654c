"""Read rows from any supported file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.core.reading import Reading, Training
from pullback.core.schema import MAX_COLUMNS, UNSEEN, Rows, loose, positions
from pullback.files import arrays, numbers, parquet, typed
from pullback.files.cells import Cells, Kind
from pullback.files.grid import SAMPLE_LINES, Grid, without_empty_end
from pullback.files.header import Header, find_header
from pullback.files.intake import Intake, spelled_for_model
from pullback.files.lineup import line_up
from pullback.files.text import Delimited, is_json_lines, read_lines
from pullback.files.workbook import Sheet


@dataclass(eq=False)
class Table:
    """A table's `blocks`, at least one, without the dropped columns.

    Attributes
    ----------
    reading : how it was read; its decimal mark is known once the blocks have been taken
    keep : the names of the columns that the user asked for
    """

    blocks: Iterator[pd.DataFrame]
    reading: Reading
    keep: list[Any]
    notes: list[str]


@dataclass(frozen=True)
class Reader:
    """How to read a file of rows. A column is given by name, by position from 1, or as "last".

    Attributes
    ----------
    target : the label column, which is read as text
    text : other columns to read as categories, whatever they look like
    drop, keep : columns to leave out, and to use although they look like identifiers
    decimal, encoding, header : of a text file; by default found from it, UTF-8, and found from it
    part : "train" or "test", where an .npz file or a folder has both
    side : the square to scale a folder's images to
    raw_bytes : leave images of bytes as they are, and do not divide them by 255
    training : what later rows are read by
    model : what the rows are read for
    """

    target: str | None = None
    text: Sequence[str] = ()
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    part: str = "test"
    side: int | None = None
    raw_bytes: bool = False
    training: Training | None = None
    model: Intake | None = None

    def following(self, training: Training, target: str | None = None) -> Reader:
        """Read later rows as those of `training` were, whose columns are settled."""
        settled = {"text": (), "drop": (), "keep": (), "side": None}
        return replace(self, target=target, training=training, **settled)  # type: ignore[arg-type]

    def check_applies(self, *paths: Path | None) -> None:
        """Refuse an option that none of the files could follow."""
        tables = [path for path in paths if path and not arrays.holds_arrays(path)]
        written = [path for path in tables if not parquet.is_parquet(path)]
        delimited = [path for path in written if not _is_workbook(path)]
        for option, value, files, kind in (
            ("--decimal", self.decimal, written, "text files and workbooks"),
            (
                "--header" if self.header else "--no-header",
                self.header,
                written,
                "text files and workbooks",
            ),
            ("--encoding", self.encoding, delimited, "text files"),
        ):
            if value is not None and not files:
                raise ValueError(f"{option} would be ignored: it applies only to {kind}.")

    def stack(self, path: Path, labelled: bool = False) -> arrays.Stack:
        """Open an .npz file or a folder of images."""
        if self.text or self.drop or self.keep:
            raise ValueError("is no table, so it has no columns for --text, --drop or --keep.")
        target = (self.target or "") if labelled else None
        return arrays.Stack.open(path, self.part, target, self.training, self.side, self.raw_bytes)

    def read(self, path: Path) -> Rows:
        """Read a whole file."""
        if arrays.holds_arrays(path):
            return self.stack(path).rows()
        return next(self.table(path, whole=True).blocks)

    def table(self, path: Path, whole: bool = False, labelled: bool = False) -> Table:
        """Open a table, as one block or in blocks of bounded size, which needs `training`."""
        if self.side is not None:
            raise ValueError("is a table, and --size applies only to a folder of images.")
        target = self.target
        if labelled and target is None and not (self.training and self.training.reading.target):
            raise ValueError("is a table, so its label column must be named with --target.")
        if parquet.is_parquet(path):
            files, notes = parquet.files_of(path, self.part, labelled)
            blocks = (block for piece in parquet.pieces(path, files) for block in piece.blocks())
            return self._typed(pd.concat(blocks, ignore_index=True), labelled, notes)
        if _is_workbook(path):
            return self._written(Sheet(path), whole, labelled)
        lines = read_lines(path, self.encoding)
        first = list(islice(lines, SAMPLE_LINES))
        if is_json_lines(first):
            frame = typed.flattened(typed.read_json_lines(chain(first, lines)))
            return self._typed(frame, labelled, [])
        return self._written(Delimited(first, lines, self._is_one_column), whole, labelled)

    def _is_one_column(self, lines: list[str]) -> bool:
        """Tell whether commas or spaces stand inside the cells of a file's only column."""
        if self.training is None or self.training.schema.width > 1:
            return False
        if loose(lines[0].strip()) in map(loose, self.training.names or ()):
            return True
        return self.training.reading.decimal == "," and bool(numbers.is_number(lines[1:]).all())

    def _target(self, names: list[Any], labelled: bool) -> Any:
        if self.target is not None:
            return find_column(self.target, names)
        if labelled and self.training is not None:
            return find_column(self.training.reading.target or "", names, by_position=False)
        return None

    def _typed(self, frame: pd.DataFrame, labelled: bool, notes: list[str]) -> Table:
        names = list(frame.columns)
        target = self._target(names, labelled)
        as_text, drop, keep = (
            [name for wanted in option for name in _with_fields(wanted, names)]
            for option in (self.text, self.drop, self.keep)
        )
        self._check_choice(names, target, as_text, drop, keep)
        frame = frame.astype({name: "category" for name in as_text if name != target})
        reading = Reading([str(name) for name in names], target)
        return Table(iter([self._for_model(frame.drop(columns=drop))]), reading, keep, notes)

    def _written(self, source: Delimited | Sheet, whole: bool, labelled: bool) -> Table:
        if source.width > MAX_COLUMNS + 1:
            raise ValueError(f"has {source.width:,} columns; the limit is {MAX_COLUMNS:,}.")
        trained = self.training.reading if self.training else Reading()
        expected = self.target or trained.target
        header = find_header(source.head, source.width, expected, self.training, self.header)
        names = self._names(header, source, labelled)

        def named(wanted: str) -> str:
            if header.names is None and (wanted == "last" or wanted.isdecimal()):
                return names[_position(wanted, source.width)]
            return str(find_column(wanted, names, has_header=header.names is not None))

        if self.target == "last" and header.names is not None:  # a separator may end each line
            target = names[max((i for i, name in enumerate(header.names) if name), default=-1)]
        else:
            target = named(self.target) if self.target else self._target(names, labelled)
        as_text, drop, keep = (
            [named(n) for n in each] for each in (self.text, self.drop, self.keep)
        )
        self._check_choice(names, target, as_text, drop, keep)
        kinds = self._kinds(names, target, as_text, drop)
        cells = Cells(names, kinds, source.separator, self.decimal, self.training)
        reading = Reading(names, target, header.n_rows, source.separator)
        notes = ["The header has two rows."] if header.n_rows == 2 else []

        def blocks() -> Iterator[pd.DataFrame]:
            grids = without_empty_end(source.grids(header.start))
            for grid in [Grid.join(list(grids))] if whole else grids:
                frame = cells.read(grid)
                is_text = isinstance(source, Delimited)
                table.reading = replace(reading, decimal=cells.decimal if is_text else None)
                yield self._for_model(frame)

        table: Table = Table(blocks(), reading, keep, notes)
        return table

    def _names(self, header: Header, source: Delimited | Sheet, labelled: bool) -> list[str]:
        width = source.width
        if header.names is not None:
            # As pandas names them, so that an index column looks the same however it was saved.
            names = [name or f"Unnamed: {i}" for i, name in enumerate(header.names)]
            if len(set(names)) < width:
                repeated = pd.Index(names)[pd.Index(names).duplicated()][0]
                raise ValueError(f"column {repeated!r} appears more than once in the header.")
            return names
        target: int | str | None = self.target
        if self.target is not None and (self.target == "last" or self.target.isdecimal()):
            target = _position(self.target, width)
        if self.training is not None and self.training.names is not None:
            rows = [row for n, row in source.head if n >= header.start and len(row) == width]
            if target is None and labelled:
                target = self.training.reading.target
            return line_up(rows, width, self.training, target)
        numbered = [str(i + 1) for i in range(width)]
        if self.model is None or isinstance(target, str):
            return numbered
        dropped = {_position(wanted, width) for wanted in self.drop}
        return self.model.naming(width, target, dropped) or numbered

    def _check_choice(
        self, names: list[Any], target: Any, as_text: list[Any], drop: list[Any], keep: list[Any]
    ) -> None:
        taken = (self.model and self.model.taken(names)) or []
        if target in taken:
            raise ValueError(f"column {target!r} is the label, but the model takes it as input.")
        for name in drop:
            if name == target or name in taken:
                cause = "it is the label" if name == target else "the model takes that column"
                raise ValueError(f"--drop {name} cannot be followed: {cause}.")
            if name in keep or name in as_text:
                raise ValueError(f"--drop {name} leaves nothing for --keep or --text to do.")

    def _kinds(
        self, names: list[str], target: str | None, as_text: list[str], drop: list[str]
    ) -> dict[str, Any]:
        """Give each column that is read a `Kind`, or its list of categories."""
        kinds: dict[str, Any]
        if self.training is None:
            taken = (self.model and self.model.taken(names)) or names
            wanted = {*taken, *as_text, *self.keep} - set(drop)
            unknown = Kind.UNKNOWN if self.model is None else Kind.UNKNOWN_TO_MODEL
            kinds = {name: unknown for name in names if name in wanted}
            kinds |= dict.fromkeys(as_text, Kind.TEXT if self.model is None else Kind.VERBATIM)
        else:
            schema, others = self.training.schema, [name for name in names if name != target]
            kinds = dict.fromkeys(names, Kind.RAW)
            found = list(range(schema.width)) if len(others) == schema.width else []
            if schema.names is not None:
                found = positions(schema.names, others)
            for column, at in enumerate(found):
                if at != UNSEEN:
                    words = schema.categories.get(column)
                    own = words if self.model is None else Kind.VERBATIM
                    kinds[others[at]] = Kind.NUMBERS if words is None else own
        for name, known in self.model.known(names).items() if self.model else ():
            if name in kinds and (name in as_text or not pd.api.types.is_numeric_dtype(known)):
                kinds[name] = Kind.VERBATIM_WITH_GAPS
        return kinds | ({} if target is None else {target: Kind.TEXT})

    def _for_model(self, frame: pd.DataFrame) -> pd.DataFrame:
        for name, known in self.model.known(list(frame.columns)).items() if self.model else ():
            frame[name] = spelled_for_model(frame[name], known)
        return frame


def has_test_part(path: Path) -> bool:
    """Tell whether `path` holds test rows besides its training rows."""
    if parquet.is_parquet(path):
        return parquet.has_test_part(path)
    return arrays.holds_arrays(path) and arrays.has_test_part(path)


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def _position(wanted: str, width: int) -> int:
    if wanted == "last":
        return width - 1
    if not (wanted.isdecimal() and 1 <= int(wanted) <= width):
        raise ValueError(
            f"has no header, so no column {wanted!r}; give a position from 1 to {width}, or 'last'."
        )
    return int(wanted) - 1


def _with_fields(wanted: str, names: list[Any]) -> list[Any]:
    """Resolve a column, or a list or record that has been spread over several."""
    spread = [name for name in names if typed.is_spread_from(name, wanted)]
    return spread if spread and wanted not in names else [find_column(wanted, names)]


def find_column(
    wanted: str, names: Sequence[Any], by_position: bool = True, has_header: bool = True
) -> Any:
    """Resolve a column's name, its position counting from 1, or the word "last"."""
    names = list(names)
    position = positions([wanted], names)[0]
    if position != UNSEEN:
        return names[position]
    is_position = wanted == "last" or (wanted.isdecimal() and 1 <= int(wanted) <= len(names))
    if (by_position and is_position) or not has_header:
        return names[_position(wanted, len(names))]
    shown = ", ".join(map(repr, names if len(names) < 9 else [*names[:4], "...", *names[-3:]]))
    raise ValueError(f"has no column {wanted!r}; its columns are {shown}.")
