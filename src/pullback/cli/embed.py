"""``pullback embed``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from pullback.cli.shared import Decimal, Device, Scale, Seed, check_output, progress_bar
from pullback.report.terminal import say

Loss = Literal["mds", "eigenmaps", "contrastive", "smooth-contrastive", "lle"]


def embed(
    table: Annotated[Path, typer.Argument(help="Rows to learn from: CSV, TSV, Parquet or xlsx.")],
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
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Learn a map from a table to a few coordinates, and write and plot them."""
    check_output(out, table, rows)
    if plot is not None:
        check_output(plot, table, rows)
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.resolve() == out.resolve():
            raise ValueError(f"{plot}: a plot needs a file of its own: .png, .svg or .pdf.")
    import numpy as np
    import pandas as pd

    from pullback.data.atomic import replacing
    from pullback.data.codec import Codec
    from pullback.data.files import Reader, about, find_column, inert
    from pullback.data.labelled import Labelled
    from pullback.data.schema import Schema
    from pullback.embedding import ParametricEmbedding
    from pullback.report.embedding import scatter
    from pullback.report.plots import save

    with about(table):
        frame = Reader(decimal=decimal).read(table)
        label = None if target is None else find_column(target, frame.columns)
        left_out = [*(drop or ()), *([] if label is None else [label])]
        used = Labelled(frame, np.zeros(len(frame))).features(left_out, keep or ())
        schema = Schema.infer(used.X)
        cells = schema.cells(used.X)
        codec = Codec.fit(schema, cells, None if scale == "none" else scale)
    known = new = codec.encode(cells)
    if rows is not None:
        with about(rows):
            frame = Reader(decimal=decimal, schema=schema).read(rows)
            new = codec.encode(schema.cells(frame))
    console = Console(stderr=True)
    for note in used.notes:
        say(console, note)
    if count := int(new.unreadable.sum()):
        say(console, f"warning: {count:,} rows have an unseen category, a gap or an infinity.")
    model = ParametricEmbedding(loss, dimensions, virtual=virtual, anchors=anchors, steps=steps)
    with progress_bar("Embedding") as progress:
        model.set_params(device=device, random_state=seed).fit(known.vectors, progress=progress)
    points = model.transform(new.vectors)
    result = pd.DataFrame(points, columns=[f"x{i + 1}" for i in range(dimensions)])
    colours = frame[label].reset_index(drop=True) if label in frame.columns else None
    if colours is not None:
        result.insert(dimensions, inert(label), colours.map(inert), allow_duplicates=True)
    with replacing(out) as file:
        result.to_csv(file, index=False, lineterminator="\n")
    if plot is not None:
        save(scatter(points, colours, f"{loss}: {(rows or table).name}"), plot)
    say(console, f"Wrote {len(points):,} rows to {out}.")
