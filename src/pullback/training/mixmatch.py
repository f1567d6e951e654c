"""MixMatch with an attacked mixing weight, and the weight average that it is judged by."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pullback.training.checks import check_count, check_number
from pullback.training.mixing import Mixer, cross_entropy, pair_up, soft_labels
from pullback.training.state import local, undisturbed
from pullback.training.virtual import Virtual, host_generator, precise, project_simplex


@dataclass(eq=False)
class AdversarialMixMatch(Mixer):
    r"""The semi-supervised loss :math:`L_x + w L_u`, at mixing weights that raise it.

    Unlabelled rows get the model's sharpened mean guess. All rows are then mixed, with
    :math:`\gamma \ge 1/2`. :math:`L_x` is the cross entropy of the labelled rows' mixtures, and
    :math:`L_u` the mean squared error of the others' probabilities. `paper` gives the paper's
    attack, and ``n_iters=0`` is plain MixMatch (arXiv:1905.02249).

    Parameters
    ----------
    model, num_classes, alpha, per_sample, xi, max_step, monotone, n_iters, third_weight, generator
        As in `AdversarialMixup`, but the third weight is 0.08 by default, whatever the loss.
    augment : from a batch to a random variant of it; by default rows are used as they are
    n_augmentations : the variants of each unlabelled row
    temperature : guesses are raised to the power of its inverse
    unlabelled_weight : w; it rises to this from 0 over `total_steps` calls, if that is given

    Examples
    --------
    >>> model = nn.Linear(4, 3)
    >>> mixmatch = AdversarialMixMatch(model, num_classes=3, total_steps=1000)
    >>> mixmatch(torch.randn(2, 4), torch.tensor([0, 2]), torch.randn(6, 4)).backward()
    >>> model.weight.grad.shape
    torch.Size([3, 4])
    """

    _usual_third_weight = 0.08
    _papers_own = MappingProxyType({"alpha": 0.75, "monotone": True})

    _: KW_ONLY
    alpha: float = 0.2
    per_sample: bool = True
    xi: float | tuple[float, float] = 1.0
    max_step: float | None = 0.05
    monotone: bool = False
    augment: Callable[[Tensor], Tensor] | None = None
    n_augmentations: int = 2
    temperature: float = 0.5
    unlabelled_weight: float = 75.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_augmentations", self.n_augmentations)
        check_number("temperature", self.temperature, positive=True)
        check_number("unlabelled_weight", self.unlabelled_weight)

    def guess(self, variants: Tensor) -> Tensor:
        """Label `n_augmentations` stacked variants of some rows, with no gradient."""
        with undisturbed(self.model, variants.device) as model, torch.no_grad():
            chances = model(variants).to(precise(variants)).softmax(1)
        mean = chances.unflatten(0, (self.n_augmentations, -1)).mean(0)
        return (mean.log() / self.temperature).softmax(1).repeat(self.n_augmentations, 1)

    @torch.compiler.disable
    def __call__(self, x: Tensor, y: Tensor, unlabelled: Tensor) -> Tensor:
        """Return the loss to differentiate, for labelled rows and any number of others."""
        targets, n = soft_labels(x, y, self.num_classes), len(x)
        if not n or not len(unlabelled) or unlabelled.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"x has shape {tuple(x.shape)} and unlabelled {tuple(unlabelled.shape)}; "
                "each needs at least one row, of the same shape."
            )
        augment = self.augment or (lambda rows: rows)
        variants = torch.cat([augment(unlabelled) for _ in range(self.n_augmentations)])
        rows, targets = (
            torch.cat([augment(x), variants]),
            torch.cat([targets, self.guess(variants)]),
        )
        w = self.unlabelled_weight * (self.progress if self.total_steps else 1)

        def losses(model: nn.Module, points: Tensor, virtual: Virtual) -> Tensor:
            # One pass over all rows, so that BatchNorm's statistics represent both kinds.
            logits, soft = model(points).to(targets.dtype), virtual.blend(targets)
            guessed = (logits[n:].softmax(1) - soft[n:]).square().mean(1) * w * n / len(variants)
            each = torch.cat([cross_entropy(logits[:n], soft[:n]), guessed])
            return each if self.per_sample else each / n

        rng = host_generator(self.generator)
        weights = self._weights(len(rows), rng)
        start = pair_up(rows, np.maximum(weights, 1 - weights), rng)
        virtual, gradient = self._attack(tau=0.5)(self.model, losses, rows, start)
        if gradient is not None and (third := self._third_weight()):
            index, gamma = virtual.with_steepest_row(rows, gradient, third)
            virtual = Virtual(index, project_simplex(gamma, tau=0.5))
        self.step += 1
        return losses(self.model, virtual.blend(rows), virtual).sum() / (
            n if self.per_sample else 1
        )


class EMA(nn.Module):
    """An exponential moving average of a model's weights and buffers, in eval mode.

    The decay after t updates is ``min(decay, t / (t + 9))``, so that a short run does not
    keep its random start.

    Examples
    --------
    >>> model = nn.Linear(1, 1)
    >>> average = EMA(model)
    >>> _ = nn.init.constant_(model.weight, 2.0)
    >>> average.update(model)
    >>> round(average.module.weight.item(), 4)
    2.0
    """

    updates: Tensor

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        super().__init__()
        check_number("decay", decay, high=1)
        self.module, self.decay = copy.deepcopy(local(model)).requires_grad_(False).eval(), decay
        self.register_buffer("updates", torch.tensor(0))

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        """Move towards `model`; call it after each optimiser step."""
        count, new = int(self.updates), local(model)
        ours = [*self.module.parameters(), *self.module.buffers()]
        pairs = list(zip(ours, [*new.parameters(), *new.buffers()], strict=True))
        for floating in (True, False):
            parts = [pair for pair in pairs if pair[0].is_floating_point() == floating]
            old, current = [pair[0] for pair in parts], [pair[1] for pair in parts]
            if parts and floating:
                get_ema_multi_avg_fn(min(self.decay, count / (count + 9)))(old, current, count)
            elif parts:
                torch._foreach_copy_(old, current)
        self.updates += 1

    def forward(self, x: Tensor) -> Tensor:
        """Run the averaged model."""
        return self.module(x)
