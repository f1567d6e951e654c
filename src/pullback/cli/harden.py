"""``pullback harden`` and ``pullback demo``."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console

from pullback.cli.evaluate import (
    AttackRows,
    Json,
    Minimum,
    Norm,
    Outputs,
    Report,
    RulesFile,
    read_rules,
)
from pullback.cli.inputs import (
    FORMATS,
    Classes,
    Decimal,
    Encoding,
    Header,
    ModelFile,
    ModelLayout,
    ModelMissing,
    ModelOutput,
    ModelPath,
    ModelPixels,
    ModelScores,
    Target,
    Trust,
    intake,
    refuse_ignored,
)
from pullback.cli.shared import Device, Scale, Seed, check_output, progress_bar
from pullback.report import terminal

if TYPE_CHECKING:
    from pullback.defense import Defense
    from pullback.evaluation.contest import Contestant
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
    model: ModelPath = None,
    trust: Trust = False,
    classes: Classes = None,
    model_output: ModelOutput = None,
    model_scores: ModelScores = None,
    model_layout: ModelLayout = None,
    model_pixels: ModelPixels = None,
    model_missing: ModelMissing = None,
    epsilon: Annotated[
        float | None,
        typer.Option(help="The budget. By default the rules' max_change, or one from the data."),
    ] = None,
    norm: Norm = None,
    scale: Scale = "auto",
    false_positive_rate: Annotated[
        float | None, typer.Option(help="For two classes: the share of negatives to call positive.")
    ] = None,
    class_weight: Annotated[
        list[str] | None, typer.Option(help="'balanced', or CLASS=WEIGHT for each class to weigh.")
    ] = None,
    certifier: Annotated[
        Literal["auto", "charts", "mixture"],
        typer.Option(help="What gives the label and the proof."),
    ] = "auto",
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
    encoding: Encoding = None,
    header: Header = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Fit a defence, save it, and show what it gets right, proves and withstands."""
    check_output(out, train, test, model, rules)
    outputs = Outputs(report, json_path, min_robust_accuracy)
    outputs.check(out, train, test, model, rules)
    refuse_ignored("no model is given", no_purify=model is None and not purify)
    from pullback.core.scale import Scale as Scale_
    from pullback.core.threat import Threat
    from pullback.defense import Defense, checks
    from pullback.files.errors import about
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader, has_test_part

    hints = classes, model_output, model_scores, model_layout, model_pixels, model_missing
    source = ModelFile(model, trust, *hints)
    estimator, limits = source.open(), read_rules(rules)
    budget = "auto" if epsilon is None else epsilon
    units = None if scale == "none" else scale
    defense = Defense(None, None, budget, units, purify, false_alarm_rate, device, seed)
    defense.set_params(rules=limits, norm=norm or 2, certifier=certifier)
    defense.set_params(false_positive_rate=false_positive_rate, class_weight=_weights(class_weight))
    checks.settings(defense)
    is_relative = epsilon is None and limits is not None and limits.max_change is not None
    refuse_ignored("max_change without --epsilon has no norm", norm=is_relative and norm)
    choices = text or (), drop or (), keep or (), decimal, encoding, header, "train", size
    reader = Reader(target, *choices, raw_bytes=units is None, model=intake(estimator))
    reader.check_applies(train, test)
    with about(train):
        rows = Labelled.read(train, reader)
        if hasattr(estimator, "classes_") and classes is None:
            rows = rows.spelled_as(estimator.classes_.tolist())
        defense.set_params(estimator=source.for_rows(estimator, rows))
        test = train if test is None and has_test_part(train) else test
        if test is None:
            rows, test_rows = rows.split(_TEST_SHARE, seed)
            rows.notes.append(f"Held out {len(test_rows.y):,} rows for testing.")
        training = rows.training()
    if test is not None:
        with about(test):
            # A position holds only for a file with training's columns, and the saved name for any.
            named = None if training.reading.target else target
            later = replace(reader, part="test", model=None).following(training, named)
            test_rows = Labelled.read(test, later)
            if seen := test_rows.count_among(rows, training.schema):
                test_rows.notes.append(
                    f"warning: {seen:,} of the {len(test_rows.y):,} test rows are also training "
                    "rows, so the figures may flatter."
                )
    is_seen = estimator is not None and test is None
    if is_seen:
        rows.notes.append(
            "The model may have been trained on them, so the figures are for the manifold alone; "
            "--test with fresh rows would give those that depend on the model."
        )
        if min_robust_accuracy is not None:
            raise ValueError(
                "--min-robust-accuracy needs --test, with rows that the model has not seen."
            )
    if limits is not None:
        with about(f"{rules} on {test or train}"):
            plain = Scale_.fit(None, cells := training.schema.cells(test_rows.X), training.schema)
            Threat(limits, 2, 1, plain).check(cells)
    with about(train):
        comparison, contest = _fit(defense, rows, test_rows, attack_rows, seed, is_seen)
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

    from pullback.core.rules import Rules
    from pullback.defense import Defense
    from pullback.files.labelled import Labelled

    X, y = load_digits(return_X_y=True)
    digits = Labelled(X / 16, y, ["Handwritten digits: 8 by 8 pixels, each from 0 to 1."])
    train, test = digits.split(_TEST_SHARE, seed)
    defense = Defense(scale=None, random_state=seed, rules=Rules(bounds=(0, 1)))
    comparison, contest = _fit(defense, train, test, _ATTACK_ROWS, seed)
    outputs.write(contest, train)
    terminal.show(Console(), comparison)
    outputs.show(contest)
    Console().print("Next: pullback harden TRAIN.csv --target COLUMN --out defence.pullback")


def _weights(given: list[str] | None) -> Any:
    if not given or given == ["balanced"]:
        return given and "balanced"
    pairs = [pair.rpartition("=") for words in given for pair in re.split(r"(?<=\d),", words)]
    try:
        return {name: float(weight) for name, _, weight in pairs}
    except ValueError:
        raise ValueError(
            f"--class-weight {given[0]} must be 'balanced', or CLASS=WEIGHT."
        ) from None


def _fit(
    defense: Defense,
    train: Labelled,
    test: Labelled,
    limit: int,
    seed: int,
    alone: bool = False,
) -> tuple[Comparison, list[Contestant]]:
    from pullback.evaluation.hardening import Comparison

    console = Console()
    for note in train.notes + test.notes:
        terminal.say(console, note)
    with progress_bar("Fitting") as progress:
        start = time.perf_counter()
        defense.fit(train.X, train.y, progress=progress)
    defense.guard_ = replace(defense.guard_, reading=train.reading)
    for note in getattr(defense.guard_.classifier, "notes", ()):
        terminal.say(console, note)
    console.print(
        f"Fitted to {len(train.y):,} rows, {defense.n_features_in_:,} columns and "
        f"{len(defense.classes_):,} classes in {time.perf_counter() - start:.1f} s.",
        highlight=False,
    )
    terminal.say(console, f"The certifier is the {defense.certifier_}.")
    with progress_bar("Attacking") as progress:
        comparison = Comparison.measure(defense, train, test, alone)
        return comparison, comparison.attack(limit, seed, progress)
