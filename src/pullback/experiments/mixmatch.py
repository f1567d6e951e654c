"""The paper's table 4: few labels alone, with MixMatch, and with adversarial MixMatch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from pullback.files.images import ImageSets
from pullback.training.recipe import Recipe
from pullback.training.trainer import Trainer, error_rates
from pullback.training.trials import paired_rows, run_all

METHODS = {
    "Supervised only": ("erm", None),
    "MixMatch, paper": ("mixmatch", 1),
    "Adversarial, paper": ("adversarial-mixmatch", 1),
    "MixMatch": ("mixmatch", None),
    "Adversarial, default": ("adversarial-mixmatch", None),
}
HEADER = ["Method", "Test", "Validation", "Test change"]


def _errors(recipe: Recipe, data: ImageSets, device: torch.device) -> list[float]:
    assert data.test is not None
    trainer = Trainer(recipe, data, device)
    return [100 * error_rates(trainer.fit(), data.test, device)[0], 100 * trainer.best["top1"]]


def compare(
    data: ImageSets,
    recipe: Recipe,
    seeds: int,
    device: torch.device,
    jobs: int = 1,
    progress: Callable[[float], None] = lambda done: None,
) -> list[list[str]]:
    """Return the rows under `HEADER`, in %. A seed fixes the labels kept and the first weights."""
    recipes = [
        replace(recipe, method=method, setting=setting, seed=seed)
        for method, setting in METHODS.values()
        for seed in range(seeds)
    ]
    figures = []
    for result in run_all(_errors, [(each, data, device) for each in recipes], jobs):
        figures.append(result)
        progress(len(figures) / len(recipes))
    results = dict(zip(METHODS, np.reshape(figures, (len(METHODS), seeds, -1)), strict=True))
    return paired_rows(results, "MixMatch", 1)
