"""``pullback predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from pullback.cli.shared import Decimal, Device, Model, check_output, load_model, progress_bar
from pullback.report.terminal import say


def predict(
    defense: Annotated[Path, typer.Argument(help="A saved defence.")],
    rows: Annotated[Path, typer.Argument(help="Rows to label: CSV, TSV, Parquet or xlsx.")],
    out: Annotated[Path, typer.Option(help="Where to write the CSV.")],
    model: Model = None,
    decimal: Decimal = None,
    device: Device = None,
) -> None:
    """Write the label, radius, flag and distance of each row."""
    check_output(out, defense, rows, model)
    import pandas as pd

    from pullback.data.atomic import replacing
    from pullback.data.files import Reader, about, inert
    from pullback.defense import load

    fitted = load(defense, load_model(model), device)
    reader = Reader(decimal=decimal, schema=fitted.guard_.codec.schema)
    labels = {label: inert(label) for label in fitted.classes_.tolist()}
    done = flagged = 0
    with replacing(out) as file, progress_bar("Certifying", total=None) as progress:
        file.write(b"label,radius,flagged,distance\n")
        with about(rows):
            for block in reader.blocks(rows):
                result = fitted.certify(block)
                columns = (
                    pd.Series(result.label).map(labels),
                    result.radius,
                    result.flagged,
                    result.distance,
                )
                frame = pd.DataFrame(dict(enumerate(columns)))
                frame.to_csv(file, header=False, index=False, lineterminator="\n")
                done, flagged = done + len(block), flagged + int(result.flagged.sum())
                progress(done)
    say(Console(stderr=True), f"Wrote {done:,} rows to {out}; {flagged:,} are flagged.")
