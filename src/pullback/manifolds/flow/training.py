"""Train a flow by maximum likelihood."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.manifolds.base import Task
from pullback.manifolds.flow.latents import Design


class Schedule(NamedTuple):
    """How to train. `rate` takes the step and their number, and `jitter` is added to the rows."""

    steps: int
    batch: int
    rate: Callable[[int, int], float]
    jitter: float
    longest_gradient: float
    is_balanced: bool


def train(x: Tensor, design: Design, schedule: Schedule, task: Task) -> None:
    """Maximise the likelihood, of each row's own component where that is known."""
    network, generator, component = design.network, task.generator, design.component
    steps, batch, jitter = schedule.steps, schedule.batch, schedule.jitter
    odds = torch.ones(len(x), device=x.device)
    if schedule.is_balanced and component is not None:
        odds /= component.bincount()[component]
    optimiser = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    draws = torch.multinomial(odds, max(steps, 1) * batch, True, generator=generator)
    for step, index in enumerate(draws.view(-1, batch)[:steps]):
        optimiser.param_groups[0]["lr"] = schedule.rate(step, steps)
        rows = x[index]
        rows = rows + jitter * torch.randn(rows.shape, generator=generator, device=x.device)
        if component is None:
            loss = -network.mixture_log_density(rows).mean()
        else:
            z, log_jacobian = network.encode(rows, component[index])
            loss = -(network.latent_log_density(z, component[index]) + log_jacobian).mean()
            if design.along is not None and step < steps / 2:
                # Likelihood alone can fold a hooked arc over, so it is first shown the order.
                place = design.along[index].where(design.along[index].isfinite(), z[:, 0])
                loss = loss + 30 * (1 - 2 * step / steps) * (z[:, 0] - place).square().mean()
        optimiser.zero_grad()
        loss.backward()
        # A batch that overflows is skipped, and one with a wild row is tamed.
        if torch.nn.utils.clip_grad_norm_(
            network.parameters(), schedule.longest_gradient, foreach=True
        ).isfinite():
            optimiser.step()
        if step % 20 == 19:
            task.progress((step + 1) / steps)
    if not network.mixture_log_density(x[:1000]).median().isfinite():
        raise FloatingPointError("the flow's training diverged; check X's scale.")
