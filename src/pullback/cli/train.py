"""``pullback train``."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console

from pullback.cli.shared import Device, Seed, check_apart
from pullback.report.terminal import say, table

if TYPE_CHECKING:
    import torch

    from pullback.training.recipe import Recipe
    from pullback.training.trainer import Trainer

Method = Literal["erm", "mixup", "cutmix", "adversarial-mixup", "mixmatch", "adversarial-mixmatch"]
ImagePath = Annotated[Path, typer.Argument(help="An .npz file, or a folder of images by class.")]
Network = Annotated[str | None, typer.Option(help="cnn, wrn-28-2, or such as timm:resnet50.")]
Augmentation = Annotated[
    Literal["none", "shift", "shift-flip", "crop-flip"] | None,
    typer.Option(help="How to vary the training images."),
]
UnlabelledWeight = Annotated[
    float | None, typer.Option(help="MixMatch's last weight: 20, or 75 in the presets.")
]
Bf16 = Annotated[bool, typer.Option(help="Train under bfloat16 autocast.")]


def count(meaning: str) -> Any:
    """Declare an option that takes a whole number from 1."""
    return typer.Option(min=1, help=meaning)


def given(**settings: Any) -> dict[str, Any]:
    """Keep the options that the user set."""
    return {name: value for name, value in settings.items() if value is not None}


def train(
    images: ImagePath,
    out: Annotated[Path, typer.Option(help="A folder for the results; a run in it is resumed.")],
    method: Annotated[
        Method | None, typer.Option(help="By default adversarial-mixup, or the preset's.")
    ] = None,
    preset: Annotated[
        Literal["imagenet", "cifar10", "svhn"] | None,
        typer.Option(help="The paper's settings, which other options override."),
    ] = None,
    network: Network = None,
    epochs: Annotated[int | None, count("By default 20.")] = None,
    steps_per_epoch: Annotated[int | None, count("By default one pass over the images.")] = None,
    batch_size: Annotated[int | None, count("Over all processes; by default 64.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="By default 0.002.")] = None,
    augmentation: Augmentation = None,
    labels: Annotated[int | None, count("Keep so many labels, and hide the rest.")] = None,
    validation: Annotated[int | None, count("Images to select the epoch on.")] = None,
    alpha: Annotated[float | None, typer.Option(help="The mixing weight's concentration.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Also step so far off the manifold; pixels run 0 to 1.")
    ] = None,
    setting: Annotated[
        int | None, typer.Option(min=1, max=2, help="Take the paper's raw step, with this xi.")
    ] = None,
    unlabelled_weight: UnlabelledWeight = None,
    size: Annotated[int | None, count("Scale a folder's images to this square.")] = None,
    bf16: Bf16 = False,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Train an image classifier with Mix-up, MixMatch, their adversarial forms or a baseline."""
    from pullback.files.images import read_images
    from pullback.training.recipe import FEW_LABELS, PRESETS, Recipe
    from pullback.training.trainer import Trainer, processes

    base = replace(FEW_LABELS, labels=None) if "mixmatch" in (method or "") else Recipe()
    changes = given(
        method=method,
        network=network,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch_size,
        learning_rate=learning_rate,
        augmentation=augmentation,
        labels=labels,
        validation=validation,
        setting=setting,
    )
    base = PRESETS[preset] if preset else base
    options = base.options | given(
        alpha=alpha, epsilon=epsilon, unlabelled_weight=unlabelled_weight
    )
    recipe = replace(base, bf16=bf16, seed=seed, options=options, **changes)
    _refuse_unused(recipe, recipe.options | given(setting=setting))
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out}: is a file, not a folder.")
    check_apart(out, images)
    with _process_group(device) as place:
        data = read_images(images, size)
        if epsilon and data.train.in_unit_range():
            recipe = replace(recipe, options=recipe.options | {"bounds": (0, 1)})
        trainer = Trainer(recipe, data, place)
        out.mkdir(parents=True, exist_ok=True)
        _run(trainer, out, leads=processes()[0] == 0)


def _refuse_unused(recipe: Recipe, options: dict[str, Any]) -> None:
    applies = {
        "alpha": recipe.method != "erm",
        "unlabelled_weight": recipe.semi_supervised,
        "setting": recipe.method not in ("erm", "cutmix"),
    }
    for name in options:
        if not applies.get(name, recipe.method == "adversarial-mixup"):
            option = name.replace("_", "-")
            raise ValueError(f"--{option} does not apply to the method {recipe.method}.")


@contextmanager
def _process_group(device: str | None) -> Iterator[torch.device]:
    """Join the other processes if torchrun started this one, and yield its device."""
    import torch
    import torch.distributed as dist

    from pullback.manifolds.base import check_device

    if "LOCAL_RANK" not in os.environ:
        yield check_device(device or "cpu")
        return
    place = check_device(
        f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device or "cpu"
    )
    if place.type == "cuda":
        torch.cuda.set_device(place)
    dist.init_process_group("nccl" if place.type == "cuda" else "gloo")
    try:
        yield place
    finally:
        # If DDP is the last to let go of the group, it waits for gloo's threads while holding the
        # GIL, which one of them may need.
        gc.collect()
        dist.destroy_process_group()


def _run(trainer: Trainer, out: Path, leads: bool) -> None:
    from pullback.core.atomic import replacing
    from pullback.training import checkpoint
    from pullback.training.trainer import error_rates

    log, recipe, test = Console(stderr=True, quiet=not leads), trainer.recipe, trainer.data.test
    path = out / "checkpoint.safetensors"

    def report(entry: dict[str, float]) -> None:
        figures = f"loss {entry['loss']:.3f}, validation error {entry['top1']:.2%}"
        say(log, f"Epoch {entry['epoch']} of {recipe.epochs}: {figures}")

    if path.exists():
        say(log, f"Resuming from {path}.")
    model, best = trainer.fit(path, report), trainer.best
    errors = {"validation": (best["top1"], best["top5"])}
    if test is not None:
        errors["test"] = error_rates(model, test, trainer.device)
    if not leads:
        return
    about = {"network": recipe.network, "shape": trainer.shape, "classes": trainer.data.classes}
    checkpoint.write(out / "model.safetensors", model.state_dict(), about)
    summary: dict[str, Any] = {part: {"top1": e[0], "top5": e[1]} for part, e in errors.items()}
    summary |= about | {
        "epoch": best["epoch"],
        "recipe": asdict(recipe),
        "history": trainer.history,
    }
    with replacing(out / "metrics.json") as file:
        file.write(json.dumps(summary, indent=1).encode())
    rows = [[part.capitalize(), *(f"{e:.2%}" for e in pair)] for part, pair in errors.items()]
    title = f"Error of {recipe.method} at epoch {best['epoch']}, the best on validation"
    table(Console(), title, ["Images", "Top-1", "Top-5"], rows)
    say(log, f"Wrote model.safetensors and metrics.json to {out}.")
