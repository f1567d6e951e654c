"""The paper's table 3: ERM, Mix-up, CutMix and adversarial Mix-up, clean and under attack."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pullback.files.images import Images, ImageSets
from pullback.training.recipe import Recipe
from pullback.training.state import seeded
from pullback.training.trainer import Trainer
from pullback.training.trials import paired_rows, run_all

EPSILON = 0.05
BASELINE = "Mix-up"
METHODS: dict[str, dict[str, Any]] = {
    "ERM": {"method": "erm"},
    BASELINE: {"method": "mixup", "options": {"per_sample": False}},
    "Mix-up, per sample": {"method": "mixup"},
    "Mix-up, alpha 1": {"method": "mixup", "options": {"alpha": 1.0}},
    "CutMix": {"method": "cutmix"},
    "Adversarial, paper 1": {"setting": 1},
    "Adversarial, paper 2": {"setting": 2},
    "Adversarial, default": {},
    "Adversarial, epsilon 0.01": {"options": {"epsilon": 0.01, "bounds": (0, 1)}},
    "Adversarial, epsilon 0.05": {"options": {"epsilon": 0.05, "bounds": (0, 1)}},
}
HEADER = ["Method", "Clean", "Transferred", "White-box", "Clean change", "Transferred change"]
_PGD_STEPS, _PGD_IMAGES = 20, 1000


def sign_attack(model: nn.Module, x: Tensor, y: Tensor, steps: int) -> Tensor:
    """Attack pixels in 0 to 1 within `EPSILON`: FGSM for one step, else PGD from a random start.

    An image stays at the first iterate that fools the model.
    """
    low, high = (x - EPSILON).clamp(min=0), (x + EPSILON).clamp(max=1)
    size = EPSILON * min(2.5 / steps, 1)
    x = x.clone() if steps == 1 else torch.lerp(low, high, torch.rand_like(x))
    active = torch.arange(len(x), device=x.device)
    for _ in range(steps):
        part = x[active].requires_grad_()
        logits = model(part)
        loss = nn.functional.cross_entropy(logits, y[active], reduction="sum")
        moved = part.detach() + size * torch.autograd.grad(loss, part)[0].sign()
        going = (logits.argmax(1) == y[active]) | (steps == 1)
        active = active[going]
        x[active] = moved[going].clamp(low[active], high[active])
        if not len(active):
            break
    return x


def errors(model: nn.Module, source: nn.Module, images: Images, device: Any) -> list[float]:
    """Return the error in %: clean, under FGSM made on `source`, and under white-box PGD."""
    wrong: list[list[Tensor]] = [[], [], []]
    with seeded(0, device):
        for rows in torch.arange(len(images)).split(250):
            x, y = images.batch(rows, device)
            inputs = [x, sign_attack(source, x, y, 1)]
            if rows[0] < _PGD_IMAGES:
                inputs.append(sign_attack(model, x, y, _PGD_STEPS))
            with torch.no_grad():
                for marks, variant in zip(wrong, inputs, strict=False):
                    marks.append(model(variant).argmax(1) != y)
    return [100 * float(torch.cat(marks).float().mean()) for marks in wrong]


def _train(recipe: Recipe, data: ImageSets, device: torch.device) -> tuple[nn.Module, Images]:
    trainer = Trainer(recipe, data, device)
    return trainer.fit().cpu().requires_grad_(False), trainer.validation


def compare(
    data: ImageSets,
    recipe: Recipe,
    seeds: int,
    device: torch.device,
    jobs: int = 1,
    progress: Callable[[float], None] = lambda done: None,
    methods: dict[str, dict[str, Any]] = METHODS,
) -> list[list[str]]:
    """Train each method from the same seeds, and return the rows under `HEADER`.

    Errors are on the test images or, for choosing settings, on validation images if there are none.
    """
    if not data.train.in_unit_range():
        raise ValueError("the attacks need pixels that are bytes, or floats from 0 to 1.")
    runs = [(name, seed) for name in methods for seed in range(seeds)]
    recipes = [replace(recipe, method="erm", seed=seeds)]  # the source of transferred attacks
    recipes += [replace(recipe, **methods[name], seed=seed) for name, seed in runs]
    trained = run_all(_train, [(each, data, device) for each in recipes], jobs)
    source = next(trained)[0].to(device)
    results: dict[str, list[list[float]]] = {name: [] for name in methods}
    for done, ((name, _), (model, validation)) in enumerate(zip(runs, trained, strict=True), 1):
        results[name].append(errors(model.to(device), source, data.test or validation, device))
        progress(done / len(runs))
    return paired_rows({name: np.array(rows) for name, rows in results.items()}, BASELINE, 2)
