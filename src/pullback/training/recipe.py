"""The settings of a training run, and the paper's presets."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pullback.training.augment import AUGMENTATIONS, augment
from pullback.training.checks import check_choice, check_count, check_number
from pullback.training.mixmatch import AdversarialMixMatch
from pullback.training.mixup import AdversarialMixup, CutMix

METHODS = ("erm", "mixup", "cutmix", "adversarial-mixup", "mixmatch", "adversarial-mixmatch")


@dataclass(frozen=True)
class Recipe:
    """How to train an image classifier.

    Attributes
    ----------
    method : one of `METHODS`
    network : "cnn", "wrn-28-2" or "timm:NAME"
    steps_per_epoch : steps between validations; by default one pass over the training images
    batch_size : labelled images in a step, over all processes
    optimiser : "adam" (decoupled weight decay) or "sgd" (Nesterov momentum 0.9)
    schedule : "cosine", "constant", or "steps", which divides the rate by 10 after each quarter
    ema : the decay of the weight average that is validated and kept; 0 for none
    labels : how many training labels to keep; the other images count as unlabelled
    validation : how many training images to select the epoch on; by default a tenth, to 5,000
    setting : 1 or 2 for the paper's raw step with that xi schedule
    options : further arguments of the method's class, such as alpha or epsilon
    """

    method: str = "adversarial-mixup"
    network: str = "cnn"
    epochs: int = 20
    steps_per_epoch: int | None = None
    batch_size: int = 64
    optimiser: str = "adam"
    learning_rate: float = 0.002
    weight_decay: float = 0.02
    schedule: str = "cosine"
    augmentation: str = "none"
    ema: float = 0.0
    labels: int | None = None
    validation: int | None = None
    bf16: bool = False
    setting: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("optimiser", self.optimiser, ("adam", "sgd"))
        check_choice("schedule", self.schedule, ("cosine", "constant", "steps"))
        check_choice("augmentation", self.augmentation, AUGMENTATIONS)
        check_choice("setting", self.setting, (None, 1, 2))
        for name in "epochs", "steps_per_epoch", "batch_size", "labels", "validation":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_number("learning_rate", self.learning_rate, positive=True)
        check_number("weight_decay", self.weight_decay)
        check_number("ema", self.ema, high=1)
        if "alpha" in self.options:
            check_number("alpha", self.options["alpha"], positive=True)

    @property
    def semi_supervised(self) -> bool:
        """Whether the method uses unlabelled images."""
        return self.method.endswith("mixmatch")

    def rate(self, progress: float) -> float:
        """Return the learning rate when a share `progress` of the steps is done."""
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (0.1 ** int(4 * progress) if self.schedule == "steps" else 1)

    def make_optimiser(self, model: nn.Module) -> torch.optim.Optimizer:
        """Build the optimiser for `model`."""
        shared: dict[str, Any] = {"lr": self.learning_rate, "weight_decay": self.weight_decay}
        if self.optimiser == "sgd":
            return torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, **shared)
        return torch.optim.AdamW(model.parameters(), fused=True, **shared)

    def make_loss(
        self, model: nn.Module, num_classes: int, step: int, total_steps: int
    ) -> Callable[..., Tensor]:
        """Build the method's loss of images, labels and any unlabelled images, from `step` on."""
        vary = partial(augment, kind=self.augmentation)
        settings = {"step": step, "total_steps": total_steps, **self.options}
        if not self.method.startswith("adversarial"):
            settings["n_iters"] = 0
        if self.semi_supervised:
            settings["augment"] = vary
            if self.setting:
                return AdversarialMixMatch.paper(model, num_classes, self.setting, **settings)
            return AdversarialMixMatch(model, num_classes, **settings)
        mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        if self.method == "cutmix":
            mix = CutMix(num_classes, **self.options)
        elif self.method != "erm" and self.setting:
            mix = AdversarialMixup.paper(model, num_classes, self.setting, **settings)
        elif self.method != "erm":
            mix = AdversarialMixup(model, num_classes, **settings)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            x, y = mix(vary(x), y) if mix else (vary(x), y)
            return nn.functional.cross_entropy(model(x).float(), y)

        return loss


# For runs of a few thousand steps, in which the paper's weight of 75 measured worse.
FEW_LABELS = Recipe(
    "mixmatch", augmentation="shift-flip", ema=0.999, labels=250, options={"unlabelled_weight": 20}
)
_CIFAR = replace(
    FEW_LABELS,
    method="adversarial-mixmatch",
    options={},
    setting=1,
    network="wrn-28-2",
    epochs=1024,
    steps_per_epoch=1024,
    schedule="constant",
    validation=5000,
)
PRESETS = {
    "imagenet": Recipe(
        network="timm:resnet50",
        epochs=300,
        batch_size=200,
        optimiser="sgd",
        learning_rate=0.1,
        weight_decay=1e-4,
        schedule="steps",
        augmentation="crop-flip",
        setting=2,
    ),
    "cifar10": _CIFAR,
    "svhn": replace(_CIFAR, augmentation="shift"),  # a mirrored digit is no digit
}
