"""``pullback evaluate``, and the outputs that it shares with ``harden``."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console

from pullback.cli.inputs import (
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
    following,
    intake,
    refuse_ignored,
)
from pullback.cli.shared import Device, Scheduler, Seed, check_output, progress_bar
from pullback.report import terminal

if TYPE_CHECKING:
    from pullback.core.rules import Rules
    from pullback.evaluation.contest import Contestant
    from pullback.files.labelled import Labelled

Norm = Annotated[
    Literal["2", "1", "0", "inf"] | None,
    typer.Option(help="The budget's norm; 0 counts columns. By default 2, or a defence's own."),
]
RulesFile = Annotated[Path | None, typer.Option(help="A TOML file of limits on the attacker.")]
Report = Annotated[Path | None, typer.Option(help="Where to write an HTML report.")]
Json = Annotated[Path | None, typer.Option("--json", help="Where to write the figures as JSON.")]
Minimum = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Exit with 3 if robust accuracy is under this share."),
]
AttackRows = Annotated[int, typer.Option(min=1, help="Attack at most this many rows, at random.")]


@dataclass(frozen=True)
class Outputs:
    """Where the results of an attack go, and the bar that they have to pass."""

    report: Path | None = None
    json: Path | None = None
    minimum: float | None = None

    def check(self, *others: Path | None) -> None:
        """Refuse outputs that cannot be written, or that would replace one of the `others`."""
        if self.report is not None:
            check_output(self.report, self.json, *others)
        if self.json is not None:
            check_output(self.json, *others)

    def write(self, contest: list[Contestant], rows: Labelled) -> None:
        """Write the report and the JSON. The last model's figures are at the JSON's top level."""
        from pullback.core.atomic import replacing

        if self.report is not None:
            from pullback.report import page

            with progress_bar("Writing the report", total=None):
                page.write(self.report, contest, rows)
        if self.json is not None:
            figures = {"name": contest[-1].name} | contest[-1].result.summary()
            if len(contest) > 1:
                figures["bare"] = {"name": contest[0].name} | contest[0].result.summary()
            with replacing(self.json) as file:
                file.write(json.dumps(figures, indent=2).encode() + b"\n")

    def passes(self, contest: list[Contestant]) -> bool:
        """Tell whether the last model reaches the minimum."""
        return self.minimum is None or contest[-1].result.robust_accuracy >= self.minimum

    def show(self, contest: list[Contestant]) -> None:
        """Print the results, and exit with 3 if they fall short."""
        terminal.show_contest(Console(), contest)
        if not self.passes(contest):
            reached = contest[-1].result.robust_accuracy
            terminal.say(
                Console(stderr=True), f"Robust accuracy {reached:.3f} is under {self.minimum}."
            )
            raise typer.Exit(3)


def read_rules(path: Path | None) -> Rules | None:
    """Read the file given as ``--rules``."""
    from pullback.core.rules import Rules
    from pullback.files.errors import about

    if path is None:
        return None
    with about(path):
        return Rules.read(path)


def evaluate(
    subject: Annotated[
        Path, typer.Argument(help="A saved defence, or a classifier as --model takes it.")
    ],
    rows: Annotated[Path, typer.Argument(help="Labelled test rows.")],
    target: Target = None,
    epsilon: Annotated[
        float | None, typer.Option(min=0, help="The budget. By default a defence's own.")
    ] = None,
    norm: Norm = None,
    units_of: Annotated[
        Path | None, typer.Option(help="A defence whose units and threat to use for a bare model.")
    ] = None,
    rules: RulesFile = None,
    attack_rows: AttackRows = 1000,
    report: Report = None,
    json_path: Json = None,
    min_robust_accuracy: Minimum = None,
    model: ModelPath = None,
    trust: Trust = False,
    classes: Classes = None,
    model_output: ModelOutput = None,
    model_scores: ModelScores = None,
    model_layout: ModelLayout = None,
    model_pixels: ModelPixels = None,
    model_missing: ModelMissing = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    device: Device = None,
    scheduler: Scheduler = None,
    seed: Seed = 0,
) -> None:
    """Attack a defence or a bare model, and show what is left."""
    outputs = Outputs(report, json_path, min_robust_accuracy)
    outputs.check(subject, rows, rules, model, units_of)
    from pullback.defense import load
    from pullback.evaluation.contest import Contestant
    from pullback.files.errors import about
    from pullback.files.labelled import Labelled
    from pullback.files.reader import Reader
    from pullback.models.opening import model_format

    with about(subject):
        is_bare = model_format(subject) is not None
    reader = Reader(target, decimal=decimal, encoding=encoding, header=header)
    reader.check_applies(rows)
    options: dict[str, Any] = {"epsilon": epsilon, "norm": norm, "rules": read_rules(rules)}
    options["scheduler"] = scheduler
    hints = {
        "classes": classes,
        "model_output": model_output,
        "model_scores": model_scores,
        "model_layout": model_layout,
        "model_pixels": model_pixels,
        "model_missing": model_missing,
    }
    if is_bare:
        refuse_ignored("the subject is a model", model=units_of is None and model, device=device)
        source = ModelFile(subject, trust, **hints)  # type: ignore[arg-type]
        fitted = source.open()
        reader = replace(reader, model=intake(fitted))
        estimator = ModelFile(model, trust).open() if model else None
    else:
        refuse_ignored("a defence knows how to call its model", **hints)
        estimator = ModelFile(model, trust).open()
        fitted = load(subject, estimator, device)
        reader = following(reader, fitted.guard_, target)
    if units_of is not None:
        donor = load(units_of, estimator)
        reader = following(reader, donor.guard_, target) if is_bare else reader
        own = donor.guard_.threat
        options |= {
            "scale": donor.scale_,
            "norm": norm or own.norm,
            "rules": options["rules"] or own.rules,
        }
        if epsilon is None and not own.is_relative:
            options["epsilon"] = own.epsilon
    if (
        is_bare
        and options["epsilon"] is None
        and getattr(options["rules"], "max_change", None) is None
    ):
        raise ValueError(f"{subject}: a bare model has no budget; pass --epsilon or --units-of.")
    with about(rows), progress_bar("Attacking") as progress:
        test = Labelled.read(rows, reader)
        if is_bare and reader.training is not None:
            test = test.only(reader.training.schema)
        name, fitted = (
            ("Bare model", source.for_rows(fitted, test)) if is_bare else ("Defence", fitted)
        )
        contest = [Contestant.run(name, fitted, test, attack_rows, seed, progress, **options)]
    for note in [*test.notes, *getattr(contest[0].model, "notes", ())]:
        terminal.say(Console(), note)
    outputs.write(contest, test)
    outputs.show(contest)
