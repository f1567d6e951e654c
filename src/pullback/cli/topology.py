"""``pullback audit`` and ``pullback reproduce topology``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from pullback.cli.inputs import (
    Decimal,
    Encoding,
    Header,
    ModelFile,
    ModelPath,
    Target,
    Trust,
    following,
    refuse_ignored,
)
from pullback.cli.shared import Scale, Seed, check_output, progress_bar
from pullback.report import terminal


def audit(
    data: Annotated[Path, typer.Argument(help="Labelled rows.")],
    target: Target = None,
    samples: Annotated[Path | None, typer.Option(help="Rows from any generator.")] = None,
    defense: Annotated[
        Path | None, typer.Option(help="A saved defence, to audit its manifold.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Where to save a picture, such as a PNG.")
    ] = None,
    scale: Scale = "auto",
    model: ModelPath = None,
    trust: Trust = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
) -> None:
    """Compare the topology of data with generated rows, or with a defence's manifold."""
    if (samples is None) == (defense is None):
        raise ValueError("give either --samples or --defense.")
    if plot is not None:
        check_output(plot, data, samples, defense, model)
    from pullback import topology
    from pullback.core.codec import Codec
    from pullback.core.reading import Training
    from pullback.core.schema import Schema
    from pullback.defense import load
    from pullback.files.errors import about
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader

    console = Console()
    reader = Reader(target, decimal=decimal, encoding=encoding, header=header, part="train")
    reader.check_applies(data, samples)
    if defense is not None:
        refuse_ignored("a defence has units of its own", scale=scale != "auto")
        fitted = load(defense, ModelFile(model, trust).open())
        with about(data):
            rows = Labelled.read(data, following(reader, fitted.guard_, target))
            result = topology.audit(rows.X, rows.y, fitted)
    elif samples is not None:
        refuse_ignored("it applies only with --defense", model=model, trust=trust)
        with about(data):
            rows = Labelled.read(data, reader)
            schema = Schema.infer(rows.X)
            codec = Codec.fit(schema, schema.cells(rows.X), None if scale == "none" else scale)
        with about(samples):
            later = reader.following(Training.of(codec, rows.reading))
            result = topology.audit(
                codec.vectors(rows.X), rows.y, codec.vectors(later.read(samples))
            )
    for note in rows.notes:
        terminal.say(console, note)
    terminal.table(console, "Pieces and loops", *result.table())
    console.print()
    for line in result.findings():
        terminal.say(console, line)
    if plot is not None:
        from pullback.report.plots import audit_figure, save

        save(audit_figure(result), plot)


def reproduce(
    out: Annotated[Path, typer.Option(help="The folder for the table and the figures.")],
    full: Annotated[
        bool, typer.Option(help="Use the paper's 30,000 steps and 300 x 300 grid.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Table 2 and Figures 2 to 8 of "On the Need for Topology-Aware Generative Models"."""
    from pullback.experiments import topology

    steps, resolution = (30_000, 300) if full else (2000, 70)
    with progress_bar("Fitting and drawing") as progress:
        header, *rows = topology.reproduce(out, steps, resolution, seed, progress)
    terminal.table(Console(), "Projection error: mean (standard deviation)", header, rows)
    terminal.say(Console(), f"Wrote the table and the figures to {out}")
