"""``pullback predict`` and ``pullback export``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from pullback.cli.inputs import (
    FORMATS,
    Decimal,
    Encoding,
    Header,
    ModelFile,
    ModelPath,
    Trust,
    following,
)
from pullback.cli.shared import Device, Scheduler, check_output, progress_bar
from pullback.report.terminal import say

Saved = Annotated[Path, typer.Argument(help="A saved defence.")]


def predict(
    defense: Saved,
    rows: Annotated[Path, typer.Argument(help=f"Rows to label: {FORMATS}.")],
    out: Annotated[Path, typer.Option(help="Where to write the CSV.")],
    score: Annotated[bool, typer.Option("--score", help="Also write each row's score.")] = False,
    model: ModelPath = None,
    trust: Trust = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Write the label, radius, flag and distance of each row."""
    check_output(out, defense, rows, model)
    from pullback.core.saved import load_alone
    from pullback.deployment import scoring
    from pullback.files.reader import Reader

    reader = Reader(decimal=decimal, encoding=encoding, header=header)
    reader.check_applies(rows)
    estimator = ModelFile(model, trust).open()
    guard = load_alone(defense) if estimator is None and device is None else None
    if guard is None:
        from pullback.defense import load  # which imports torch and scikit-learn

        guard = load(defense, estimator, device).guard_
    if guard.certifier is None:
        say(Console(stderr=True), "warning: this manifold proves nothing, so no row has a radius.")
    with progress_bar("Certifying", total=None, unit="rows") as progress:
        notes = scoring.score(
            guard, rows, out, following(reader, guard), scheduler, progress, score
        )
    for note in notes:
        say(Console(stderr=True), note)


def export(
    defense: Saved, out: Annotated[Path, typer.Option(help="Where to write the .onnx file.")]
) -> None:
    """Write a defence as one ONNX graph, from raw columns to label, radius and flag."""
    check_output(out, defense)
    from pullback.defense import load
    from pullback.defense.storage import estimator_name
    from pullback.deployment import onnx

    onnx.refuse_estimator(estimator_name(defense))  # before load asks for one that it lacks
    onnx.export(load(defense), out)
    say(Console(stderr=True), f"Wrote {out}.")
