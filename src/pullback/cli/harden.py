"""``pullback harden`` and ``pullback demo``."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from pullback.cli.evaluate import AttackRows, Json, Minimum, Outputs, Report, RulesFile, read_rules
from pullback.cli.shared import (
    FORMATS,
    Decimal,
    Device,
    Model,
    Scale,
    Seed,
    Target,
    Trust,
    check_output,
    load_model,
    progress_bar,
)
from pullback.report import terminal

if TYPE_CHECKING:
    from pullback.defense import Defense
    from pullback.evaluation import Rules
    from pullback.evaluation.contest import Attacked
    from pullback.evaluation.hardening import Comparison
    from pullback.files.labelled import Labelled

_TEST_SHARE = 0.25
_ATTACK_ROWS = 200


def harden(
    train: Annotated[Path, typer.Argument(help=f"Labelled rows: {FORMATS}.")],
    out: Annotated[Path, typer.Option(help="Where to save the defence.")],
    target: Target = None,
    test: Annotated[
        Path | None,
        typer.Option(help="Rows to score. By default TRAIN's test part, or a quarter of it."),
    ] = None,
    model: Model = None,
    trust: Trust = False,
    epsilon: Annotated[
        float | None, typer.Option(help="The L2 budget. By default it is chosen from the data.")
    ] = None,
    scale: Scale = "auto",
    purify: Annotated[bool, typer.Option(help="Show the model the pulled-back row.")] = True,
    false_alarm_rate: Annotated[
        float, typer.Option(help="The share of clean rows to flag for distance.")
    ] = 0.01,
    drop: Annotated[list[str] | None, typer.Option(help="A column to leave out.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to use although it looks like an identifier.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(help="A column to read as categories.")] = None,
    size: Annotated[
        int | None, typer.Option(min=1, help="Scale a folder's images to this square.")
    ] = None,
    rules: RulesFile = None,
    attack_rows: AttackRows = _ATTACK_ROWS,
    report: Report = None,
    json_path: Json = None,
    min_robust_accuracy: Minimum = None,
    decimal: Decimal = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Fit a defence, save it, and show what it gets right, proves and withstands."""
    check_output(out, train, test, model, rules)
    outputs = Outputs(report, json_path, min_robust_accuracy)
    outputs.check(out, train, test, model, rules)
    from pullback.core.schema import Schema
    from pullback.defense import Defense
    from pullback.files.arrays import has_test_part
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader, about

    estimator, limits = load_model(model, trust), read_rules(rules)
    budget = "auto" if epsilon is None else epsilon
    units = None if scale == "none" else scale
    defense = Defense(estimator, None, budget, units, purify, false_alarm_rate, device, seed)
    defense.check_parameters()
    reader = Reader(target, text or (), decimal, None, "train", size, raw_bytes=units is None)
    with about(train):
        rows = Labelled.read(train, reader)
        if hasattr(estimator, "classes_"):
            rows = rows.spelled_as(estimator.classes_.tolist())
        rows = rows.features(drop or (), keep or (), getattr(estimator, "feature_names_in_", None))
        schema = Schema.infer(rows.X)
        if test is None and has_test_part(train):
            test = train
        elif test is None:
            rows, test_rows = rows.split(_TEST_SHARE, seed)
            rows.notes.append(f"Held out {len(test_rows.y):,} rows for testing.")
    if test is not None:
        with about(test):
            raw_bytes = len(schema.shape) > 1 and bool(rows.X.max() > 1)
            reader = Reader(rows.target, decimal=decimal, schema=schema, raw_bytes=raw_bytes)
            test_rows = Labelled.read(test, reader)
            schema.cells(test_rows.X)  # so that a bad test file fails before the fit
    if limits is not None:
        with about(f"{rules} on {test or train}"):
            limits.limits(schema, schema.cells(test_rows.X))
    with about(train):
        comparison, contest = _fit(defense, rows, test_rows, limits, attack_rows, seed)
    outputs.write(contest, rows)
    if outputs.passes(contest):
        defense.save(out)
    terminal.show(Console(), comparison)
    outputs.show(contest)
    terminal.say(Console(), f"Saved the defence to {out}")


def demo(report: Report = None, seed: Seed = 0) -> None:
    """Harden a classifier of handwritten digits. It needs no files and no network."""
    outputs = Outputs(report)
    outputs.check()
    from sklearn.datasets import load_digits

    from pullback.defense import Defense
    from pullback.evaluation import Rules
    from pullback.files.labelled import Labelled

    X, y = load_digits(return_X_y=True)
    digits = Labelled(X / 16, y, ["Handwritten digits: 8 by 8 pixels, each from 0 to 1."])
    train, test = digits.split(_TEST_SHARE, seed)
    defense = Defense(scale=None, random_state=seed)
    comparison, contest = _fit(defense, train, test, Rules(bounds=(0, 1)), _ATTACK_ROWS, seed)
    outputs.write(contest, train)
    terminal.show(Console(), comparison)
    outputs.show(contest)
    Console().print("Next: pullback harden TRAIN.csv --target COLUMN --out defence.pullback")


def _fit(
    defense: Defense, train: Labelled, test: Labelled, rules: Rules | None, limit: int, seed: int
) -> tuple[Comparison, list[Attacked]]:
    from pullback.evaluation.hardening import Comparison

    console = Console()
    for note in train.notes + test.notes:
        terminal.say(console, note)
    with progress_bar("Fitting") as progress:
        start = time.perf_counter()
        defense.fit(train.X, train.y, progress=progress)
    console.print(
        f"Fitted to {len(train.y):,} rows, {defense.n_features_in_:,} columns and "
        f"{len(defense.classes_):,} classes in {time.perf_counter() - start:.1f} s.",
        highlight=False,
    )
    with progress_bar("Attacking") as progress:
        comparison = Comparison.measure(defense, train, test)
        return comparison, comparison.attack(rules, limit, seed, progress)
