"""Adversarial Mix-up, and CutMix to compare it with."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor, nn

from pullback.training.checks import check_number
from pullback.training.mixing import Mixer, cross_entropy, pair_up, soft_labels
from pullback.training.virtual import Virtual, host_generator, precise

_OVERSTEP = 1.25  # of epsilon, from a random start: Wong, Rice and Kolter, arXiv:2001.03994


@dataclass(eq=False)
class AdversarialMixup(Mixer):
    r"""Mix a batch with the weights that the model finds hardest.

    It draws :math:`\gamma` from Beta(alpha, alpha), takes `n_iters` steps up
    :math:`L(f(\gamma x + (1 - \gamma) x'), \gamma y + (1 - \gamma) y')`, mixes in a near row of the
    batch towards which that loss rises steeply, and returns the mixed rows and labels. Without
    `epsilon` this gives no robustness to a white-box attack.

    Parameters
    ----------
    model : returns logits shaped (n_rows, num_classes); it may be compiled, or wrapped in DDP
    alpha : the Beta concentration
    per_sample : a weight for each row, moved by that row's loss; else one, moved by the mean
    xi : the step size, or its first and last value over `total_steps` calls
    max_step : the most that a step may change a weight; None for the raw step
    monotone : keep a step only where the loss rose, for one more forward pass
    n_iters : the number of steps; 0 is plain Mix-up
    third_weight : that third row's weight at the batch's mean distance, and more if it is nearer
        It is multiplied by exp(-2 mean loss). By default 0.3; but 0 with `epsilon`, `monotone` or
        one weight for the batch.
    share : the part of the rows that the model runs on, and so what the attack costs
        By default half, and all of them with `epsilon`. The least mixed rows go first.
    epsilon : the L-infinity size of a step off the manifold, from the same backward pass
    bounds : the lowest and highest legal input, which that step respects
    criterion : from logits and soft labels to a loss for each row; cross entropy by default
    generator : the source of randomness; torch's global one by default

    Examples
    --------
    >>> mixup = AdversarialMixup(nn.Linear(4, 3), num_classes=3)
    >>> x_mixed, y_soft = mixup(torch.randn(5, 4), torch.tensor([0, 1, 2, 0, 1]))
    >>> x_mixed.shape, y_soft.shape
    (torch.Size([5, 4]), torch.Size([5, 3]))
    """

    _usual_third_weight = 0.3
    _papers_own = MappingProxyType({"share": 1.0})

    _: KW_ONLY
    alpha: float = 0.2
    per_sample: bool = True
    xi: float | tuple[float, float] = 1.0
    max_step: float | None = 0.1
    monotone: bool = False
    share: float | None = None
    epsilon: float = 0.0
    bounds: tuple[float, float] | None = None
    label_smoothing: float = 0.0
    criterion: Callable[[Tensor, Tensor], Tensor] = cross_entropy

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("epsilon", self.epsilon)
        check_number("label_smoothing", self.label_smoothing, high=1)
        if self.share is not None:
            check_number("share", self.share, high=1, positive=True)
        if self.epsilon and not self.n_iters:
            raise ValueError(f"epsilon={self.epsilon} needs a gradient, so n_iters of 1 or more.")
        if self.bounds is not None and not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds={self.bounds!r} must be a lowest and a higher value.")

    @torch.compiler.disable
    def __call__(self, x: Tensor, y: Tensor, weight: float | None = None) -> tuple[Tensor, Tensor]:
        """Return mixed rows shaped as `x`, and soft labels shaped (n_rows, num_classes).

        `y` holds class indices, or one-hot, multi-hot or soft labels. `weight` replaces the
        random start: it is each row's own part of its mixture.
        """
        y, rng = (
            soft_labels(x, y, self.num_classes, self.label_smoothing),
            host_generator(self.generator),
        )
        weights = self._weights(len(x), rng)
        if weight is not None:
            check_number("weight", weight, high=1)
            weights[:] = weight
        virtual, offset = pair_up(x, weights, rng), None
        # One row has nothing to mix with, and BatchNorm may refuse it.
        if self.n_iters and len(x) > (0 if self.epsilon else 1):
            virtual, offset = self._harden(x, y, virtual, self._probed(weights, x, rng), rng)
        self.step += 1
        mixed = virtual.blend(x)
        return mixed if offset is None else self._shift(mixed, offset), virtual.blend(y)

    def _probed(self, weights: np.ndarray, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Choose the rows that the model runs on: the least mixed, and at random among equals."""
        share = self.share or (1.0 if self.epsilon else 0.5)
        mixing = np.broadcast_to(weights * (1 - weights), len(x))
        order = np.lexsort((rng.random(len(x)), mixing))
        return torch.as_tensor(np.sort(order[: max(math.ceil(share * len(x)), 2)]), device=x.device)

    def _harden(
        self, x: Tensor, y: Tensor, start: Virtual, rows: Tensor, rng: np.random.Generator
    ) -> tuple[Virtual, Tensor | None]:
        """Return the attacked points, and each one's step off the manifold if there is one."""
        part = Virtual(start.index[rows], start.gamma[rows] if self.per_sample else start.gamma)
        noise, seen = None, list[Tensor]()
        if self.epsilon:
            source = torch.Generator(x.device).manual_seed(int(rng.integers(2**62)))
            noise = torch.empty_like(x[rows]).uniform_(-1, 1, generator=source) * self.epsilon

        def loss(model: nn.Module, points: Tensor, virtual: Virtual) -> Tensor:
            logits = model(points if noise is None else self._shift(points, noise))
            losses = self.criterion(logits, virtual.blend(y))
            if losses.shape[:1] != (len(points),):
                raise ValueError("criterion must return a loss for each row: reduction='none'.")
            losses = losses.reshape(len(points), -1).sum(1)
            seen.append(losses.detach())
            return losses if self.per_sample else losses.mean()

        found, gradient = self._attack()(self.model, loss, x, part)
        gamma = start.gamma.index_copy(0, rows, found.gamma) if self.per_sample else found.gamma
        assert gradient is not None
        virtual = Virtual(start.index, gamma)
        if third := self.third_weight if self.epsilon else self._third_weight():
            # A model that cannot yet fit the rows only loses accuracy from harder ones.
            confidence = (-2 * seen[0].mean()).exp().clamp(max=1)
            slopes = _lent(gradient, rows, start.blend(y))
            virtual = virtual.with_steepest_row(x, slopes, third * confidence)
        if noise is None:
            return virtual, None
        step = (noise + _OVERSTEP * self.epsilon * gradient.sign()).clamp(
            -self.epsilon, self.epsilon
        )
        return virtual, torch.zeros_like(x).index_copy_(0, rows, step)

    def _shift(self, points: Tensor, offset: Tensor) -> Tensor:
        if self.bounds is None:
            return points + offset
        # Clamping the offset, not the sum, keeps the gradient of inputs that lie on a bound.
        low, high = (bound - points.detach() for bound in self.bounds)
        return points + offset.clamp(low, high)


def _lent(gradient: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Extend the `gradient` of some `rows` to the others, as its mean over like labels."""
    with torch.autocast(labels.device.type, enabled=False):
        own = nn.functional.normalize(gradient.flatten(1).to(precise(labels)), eps=1e-30)
        return (labels @ labels[rows].T @ own).index_copy_(0, rows, own)


@dataclass(eq=False)
class CutMix:
    """Paste one box of another image into each, and mix the labels by area (arXiv:1905.04899).

    Examples
    --------
    >>> x = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).repeat(1, 1, 8, 8)
    >>> x_mixed, y_soft = CutMix(num_classes=2)(x, torch.tensor([0, 1]))
    >>> torch.allclose(x_mixed.mean((1, 2, 3)), y_soft[:, 1])
    True
    """

    num_classes: int
    alpha: float = 1.0
    generator: torch.Generator | None = None

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Mix images shaped (n, channels, height, width), and their labels."""
        if x.ndim != 4:
            raise ValueError(f"x has shape {tuple(x.shape)}, not (n, channels, height, width).")
        y, rng = soft_labels(x, y, self.num_classes), host_generator(self.generator)
        size = np.array(x.shape[2:])
        half, centre = size * math.sqrt(rng.beta(self.alpha, self.alpha)) / 2, rng.random(2) * size
        low, high = np.clip([centre - half, centre + half], 0, size).round().astype(int)
        pairs = pair_up(x, np.array([1 - (high - low).prod() / size.prod()]), rng)
        box = ..., slice(low[0], high[0]), slice(low[1], high[1])
        mixed = x.clone()
        mixed[box] = x[box][pairs.index[:, 1]]
        return mixed, pairs.blend(y)
