"""``pullback embed``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from pullback.cli.inputs import FORMATS, Decimal, Encoding, Header, refuse_ignored
from pullback.cli.shared import Device, Scale, Seed, check_output, progress_bar
from pullback.report.terminal import say

Loss = Literal["mds", "eigenmaps", "contrastive", "smooth-contrastive", "lle"]


def embed(
    table: Annotated[Path, typer.Argument(help=f"Rows to learn from: {FORMATS}.")],
    out: Annotated[Path, typer.Option(help="Where to write the coordinates, as CSV.")],
    plot: Annotated[Path | None, typer.Option(help="Where to draw them: PNG, SVG or PDF.")] = None,
    rows: Annotated[Path | None, typer.Option(help="Rows to embed in place of TABLE's.")] = None,
    target: Annotated[
        str | None, typer.Option(help="A column to colour by and copy, not to learn from.")
    ] = None,
    loss: Annotated[Loss, typer.Option(help="What the embedding keeps.")] = "mds",
    dimensions: Annotated[int, typer.Option(min=1, help="Coordinates for each row.")] = 2,
    virtual: Annotated[
        Literal["none", "random", "attack"], typer.Option(help="Points to add between rows.")
    ] = "none",
    anchors: Annotated[
        Literal["neighbours", "random"], typer.Option(help="The rows that they lie between.")
    ] = "neighbours",
    scale: Scale = "auto",
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 1000,
    drop: Annotated[list[str] | None, typer.Option(help="A column to ignore.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to use that looks like an identifier.")
    ] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Learn a map from a table to a few coordinates, and write and plot them."""
    check_output(out, table, rows)
    if plot is not None:
        check_output(plot, table, rows)
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.resolve() == out.resolve():
            raise ValueError(f"{plot}: a plot needs a file of its own: .png, .svg or .pdf.")
    refuse_ignored("it needs --virtual", anchors=virtual == "none" and anchors != "neighbours")
    import pandas as pd

    from pullback.core.atomic import replacing
    from pullback.core.codec import Codec
    from pullback.core.reading import Training
    from pullback.core.schema import Schema
    from pullback.embedding import ParametricEmbedding
    from pullback.files import unused
    from pullback.files.arrays import holds_arrays
    from pullback.files.errors import about
    from pullback.files.reader import Reader, find_column
    from pullback.files.spreadsheet import inert
    from pullback.report.embedding import scatter
    from pullback.report.plots import save

    reader = Reader(None, (), drop or (), keep or (), decimal, encoding, header, "train")
    reader.check_applies(table, rows)
    frame: Any
    with about(table):
        if holds_arrays(table):
            stack = replace(reader, target=target).stack(table, labelled=bool(target))
            frame, reading, notes = stack.rows(), stack.reading, list[str]()
            colours = None if stack.y is None else pd.Series(stack.y, name=target)
        else:
            source = reader.table(table, whole=True)
            frame = next(source.blocks)
            colours = None if target is None else frame.pop(find_column(target, frame.columns))
            reading = replace(source.reading, target=None if colours is None else colours.name)
            frame, notes = unused.features(frame, source.keep, None)
        schema = Schema.infer(frame)
        cells = schema.cells(frame)
        codec = Codec.fit(schema, cells, None if scale == "none" else scale)
    known = new = codec.encode(cells)
    if rows is not None:
        with about(rows):
            frame = replace(reader, part="test").following(Training.of(codec, reading)).read(rows)
            colours = frame.get(reading.target) if isinstance(frame, pd.DataFrame) else None
            new = codec.encode(schema.cells(frame))
    console = Console(stderr=True)
    for note in notes:
        say(console, note)
    if count := int(new.unreadable.sum()):
        say(console, f"warning: {count:,} rows have an unseen category, a gap or an infinity.")
    model = ParametricEmbedding(loss, dimensions, virtual=virtual, anchors=anchors, steps=steps)
    with progress_bar("Embedding") as progress:
        model.set_params(device=device, random_state=seed).fit(known.vectors, progress=progress)
    points = model.transform(new.vectors)
    result = pd.DataFrame(points, columns=[f"x{i + 1}" for i in range(dimensions)])
    if colours is not None:
        result.insert(dimensions, inert(colours.name), colours.map(inert), allow_duplicates=True)
    with replacing(out) as file:
        result.to_csv(file, index=False, lineterminator="\n")
    if plot is not None:
        save(scatter(points, colours, f"{loss}: {(rows or table).name}"), plot)
    say(console, f"Wrote {len(points):,} rows to {out}.")
