"""``pullback embed``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from pullback.cli.shared import FORMATS, Decimal, Device, Scale, Seed, check_output, progress_bar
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

    from pullback.core.atomic import replacing
    from pullback.core.codec import Codec
    from pullback.core.schema import Schema
    from pullback.embedding import ParametricEmbedding
    from pullback.files.arrays import holds_arrays
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader, about, find_column, inert
    from pullback.report.embedding import scatter
    from pullback.report.plots import save

    def read(path: Path, reader: Reader) -> tuple[Any, Any]:
        """Return the rows, and the target's values if the file has them."""
        if holds_arrays(path):
            stack = replace(reader, target=target).stack(path, bool(target) and path == table)
            return stack.rows(), None if stack.y is None else pd.Series(stack.y, name=target)
        frame = reader.read(path)
        assert isinstance(frame, pd.DataFrame)
        if target is None or (path != table and getattr(colours, "name", None) not in frame):
            return frame, None
        return frame, frame[find_column(target, frame.columns) if path == table else colours.name]

    with about(table):
        frame, colours = read(table, Reader(decimal=decimal, part="train"))
        is_column = colours is not None and isinstance(frame, pd.DataFrame)
        left_out = [*(drop or ()), *([colours.name] if is_column else [])]
        used = Labelled(frame, np.zeros(len(frame))).features(left_out, keep or ())
        schema = Schema.infer(used.X)
        cells = schema.cells(used.X)
        codec = Codec.fit(schema, cells, None if scale == "none" else scale)
    known = new = codec.encode(cells)
    if rows is not None:
        with about(rows):
            frame, colours = read(rows, Reader(decimal=decimal).matching(codec))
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
    if colours is not None:
        result.insert(dimensions, inert(colours.name), colours.map(inert), allow_duplicates=True)
    with replacing(out) as file:
        result.to_csv(file, index=False, lineterminator="\n")
    if plot is not None:
        save(scatter(points, colours, f"{loss}: {(rows or table).name}"), plot)
    say(console, f"Wrote {len(points):,} rows to {out}.")
