"""Projected ascent on the coordinates of virtual points."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pullback.training.checks import check_count, check_number
from pullback.training.state import undisturbed
from pullback.training.virtual import Virtual, host_generator, precise, project_simplex

Loss = Callable[[nn.Module, Tensor, Virtual], Tensor]


class Attacked(NamedTuple):
    """Where an attack ended.

    Attributes
    ----------
    virtual : the same anchors, with new coordinates
    gradient : Tensor of shape (n_points, ...), or None if no step was taken
        The loss's gradient in the points themselves, from the last backward pass.
    """

    virtual: Virtual
    gradient: Tensor | None


@dataclass(frozen=True)
class ManifoldAttack:
    r"""Move virtual points to where a loss is high, with the model fixed.

    Each step is :math:`\gamma \leftarrow P(\gamma + \xi\, \partial L / \partial \gamma)`, with
    :math:`P` the projection onto the simplex. The model runs in the mode that it is in, with one
    dropout mask throughout. Its buffers, modes and gradients stay as they were, and no weight
    gradient is computed.

    Parameters
    ----------
    xi : the step size
    n_iters : the number of steps
    max_step : the most that a step may change a coordinate before projection; None for no limit
    tau : the least weight of the first anchor
    share : the part of the points that is attacked, drawn at random in each call
    monotone : keep a step only where the loss rose, and halve the next one elsewhere
        It costs one more forward pass.

    References
    ----------
    Tran, Ngolè-Mboula and Starck, *Manifold attack*, arXiv:2009.05965, algorithms 1 and 4.

    Examples
    --------
    >>> x = torch.tensor([[0.0], [1.0]])
    >>> start = Virtual(torch.tensor([[0, 1]]), torch.tensor([[0.9, 0.1]]))
    >>> def loss(model, points, virtual):
    ...     return -((model(points)[:, 0] - 0.7) ** 2)
    >>> ManifoldAttack(xi=0.5, n_iters=20)(nn.Identity(), loss, x, start).virtual.blend(x)
    tensor([[0.7000]])
    """

    xi: float = 1.0
    n_iters: int = 2
    max_step: float | None = None
    tau: float = 0.0
    share: float = 1.0
    monotone: bool = False

    def __post_init__(self) -> None:
        check_number("xi", self.xi)
        check_count("n_iters", self.n_iters, least=0)
        if self.max_step is not None:
            check_number("max_step", self.max_step, positive=True)
        check_number("tau", self.tau, high=1)
        check_number("share", self.share, high=1, positive=True)

    def __call__(
        self,
        model: nn.Module,
        loss: Loss,
        x: Tensor,
        start: Virtual,
        generator: torch.Generator | None = None,
    ) -> Attacked:
        """Attack the points `start` between the rows `x`, shaped (n_rows, ...).

        ``loss(model, points, virtual)`` returns one value, or one for each point; their sum is
        raised. It should call the model that it is handed, which is free of DDP.
        """
        x, gamma = x.detach(), start.gamma.detach().to(precise(start.gamma))
        if self.tau:
            gamma = project_simplex(gamma, self.tau)
        if not self.n_iters or not len(start.index):
            return Attacked(Virtual(start.index, gamma), None)

        def probe(gamma: Tensor, differentiate: bool) -> tuple[Tensor, ...]:
            with undisturbed(model, x.device) as fixed, torch.set_grad_enabled(differentiate):
                virtual = Virtual(start.index, gamma.detach().requires_grad_(differentiate))
                points = virtual.blend(x)
                value = loss(fixed, points, virtual)
                value = (value if value.shape == (len(gamma),) else value.sum()).reshape(-1, 1)
                if not differentiate:
                    return (value,)
                inputs = virtual.gamma, points
                found = torch.autograd.grad(value.sum(), inputs, materialize_grads=True)
            # An overflow in half precision leaves a point where it is.
            return value.detach(), *(part.nan_to_num(0, 0, 0) for part in found)

        pace = self._chosen(gamma, generator)
        value, slope, gradient = probe(gamma, True)
        for remaining in reversed(range(self.n_iters)):
            moved = project_simplex(gamma + pace * self._step(slope), self.tau)
            moved = moved.where(pace > 0, gamma)
            if not (remaining or self.monotone):
                return Attacked(Virtual(start.index, moved), gradient)
            reached, *slopes = probe(moved, remaining > 0)
            keep = reached > value if self.monotone else torch.ones_like(value, dtype=torch.bool)
            gamma, value = moved.where(keep, gamma), reached.where(keep, value)
            pace = pace.where(keep, pace / 2)
            if slopes:
                slope, gradient = slopes[0].where(keep, slope), slopes[1]
        return Attacked(Virtual(start.index, gamma), gradient)

    def _chosen(self, gamma: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a column with 1 for each point to attack, and 0 for the others."""
        if self.share == 1:
            return gamma.new_ones(len(gamma), 1)
        rank = host_generator(generator).permutation(len(gamma))
        return gamma.new_tensor(rank < math.ceil(self.share * len(gamma)))[:, None]

    def _step(self, slope: Tensor) -> Tensor:
        # The projection ignores a common offset, so the limit must ignore it too.
        step = self.xi * (slope - slope.mean(1, keepdim=True))
        if self.max_step is None:
            return step
        return step / (step.abs().amax(1, keepdim=True) / self.max_step).clamp(min=1)
