"""The subcommands of the manifold attack."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from pullback.cli.embed import embed
from pullback.cli.shared import Device, progress_bar
from pullback.cli.train import (
    Augmentation,
    Bf16,
    ImagePath,
    Network,
    UnlabelledWeight,
    count,
    given,
    train,
)
from pullback.report.terminal import say, table

if TYPE_CHECKING:
    from pullback.training.recipe import Recipe

Seeds = Annotated[int, count("Runs of each method, paired by seed.")]
Jobs = Annotated[int, count("Runs at a time, each in a process of one thread.")]
TrainSize = Annotated[int | None, count("Training images to use, validation included.")]
TestSize = Annotated[int | None, count("Test images to use.")]
Validation = Annotated[int, count("Training images to select the epoch on.")]


def embedding(
    out: Annotated[Path | None, typer.Option(help="A folder for the figures.")] = None,
    seeds: Seeds = 5,
    steps: Annotated[int, count("Training steps of each run.")] = 800,
    jobs: Jobs = 1,
) -> None:
    """Embed the S-curve and Digits from few samples, with and without virtual points."""
    from pullback.experiments.embedding import HEADER, compare
    from pullback.report.embedding import grid
    from pullback.report.plots import save

    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    with progress_bar("Embedding") as progress:
        cases = compare(seeds, steps, jobs, progress)
    for case in cases:
        name = f"{case.data}, {case.loss}"
        table(Console(), f"{name}: loss in thousandths, over {seeds} seeds", HEADER, case.rows())
        if out is not None:
            panels = {mode: [run.points for run in runs] for mode, runs in case.runs.items()}
            path = out / f"embedding-{case.data.lower()}-{case.loss}.png"
            save(grid(panels, case.colours, f"{name}: test rows"), path)
            say(Console(stderr=True), f"Wrote {path}.")


def mixup(
    images: ImagePath,
    seeds: Seeds = 3,
    epochs: Annotated[int, count("Passes over the training images.")] = 20,
    train_size: TrainSize = None,
    test_size: TestSize = None,
    validation: Validation = 1000,
    batch_size: Annotated[int, count("Images in a step.")] = 64,
    network: Network = None,
    augmentation: Augmentation = None,
    bf16: Bf16 = False,
    device: Device = None,
    jobs: Jobs = 1,
) -> None:
    """Compare ERM, Mix-up, CutMix and adversarial Mix-up, clean and under attack."""
    from pullback.experiments import mixup as experiment
    from pullback.training.recipe import Recipe

    chosen = given(network=network, augmentation=augmentation)
    recipe = Recipe(
        epochs=epochs, batch_size=batch_size, validation=validation, bf16=bf16, **chosen
    )
    _compare(experiment, recipe, images, (train_size, test_size), seeds, device, jobs)


def mixmatch(
    images: ImagePath,
    seeds: Seeds = 4,
    epochs: Annotated[int, count("Validations in a run.")] = 10,
    steps_per_epoch: Annotated[int, count("Steps between validations.")] = 200,
    labels: Annotated[int, count("Labels to keep.")] = 250,
    unlabelled_weight: UnlabelledWeight = None,
    train_size: TrainSize = None,
    test_size: TestSize = None,
    validation: Validation = 5000,
    network: Network = None,
    augmentation: Augmentation = None,
    bf16: Bf16 = False,
    device: Device = None,
    jobs: Jobs = 1,
) -> None:
    """Compare few labels alone, MixMatch and adversarial MixMatch."""
    from pullback.experiments import mixmatch as experiment
    from pullback.training.recipe import FEW_LABELS

    recipe = replace(FEW_LABELS, epochs=epochs, steps_per_epoch=steps_per_epoch, labels=labels)
    chosen = given(network=network, augmentation=augmentation, validation=validation, bf16=bf16)
    options = recipe.options | given(unlabelled_weight=unlabelled_weight)
    recipe = replace(recipe, options=options, **chosen)
    _compare(experiment, recipe, images, (train_size, test_size), seeds, device, jobs)


def _compare(
    experiment: ModuleType,
    recipe: Recipe,
    images: Path,
    sizes: tuple[int | None, int | None],
    seeds: int,
    device: str | None,
    jobs: int,
) -> None:
    from pullback.files.errors import about
    from pullback.files.images import read_images
    from pullback.manifolds.base import check_device

    place, data = check_device(device or "cpu"), read_images(images)
    with about(images):
        data = data.limited(*sizes)
    with progress_bar("Training") as progress:
        rows = experiment.compare(data, recipe, seeds, place, jobs, progress)
    title = f"Error in %: mean ± standard deviation over {seeds} paired seeds"
    table(Console(), title, experiment.HEADER, rows)


def register(app: typer.Typer, reproduce: typer.Typer) -> None:
    """Add the subcommands to `app`, and the experiments to `reproduce`."""
    app.command()(embed)
    app.command()(train)
    for experiment in embedding, mixup, mixmatch:
        reproduce.command()(experiment)
