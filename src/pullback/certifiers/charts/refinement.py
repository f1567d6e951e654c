"""Move charts so that as many training rows as possible are right and certified.

Lengths here are in units of epsilon. For a row with signed radius m, the loss is a smooth count
of ``m < 1`` (not certified), plus a smaller one of ``m < 0`` (wrong), plus a slight slope that
keeps hopeless rows from being forgotten.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.certifiers.charts.gradient import boundary, boundary_in_box, radius_gradient
from pullback.certifiers.charts.subspace import Subspace
from pullback.core.charts import Charts
from pullback.manifolds.base import Attacker

_RATES = 0.065, 0.015, 0.06  # for centres, tangents and the logarithms of half-widths
_WIDE = 64  # columns, past which the rates and the noise shrink
_IN_PIXELS = 0.25  # how far they shrink for images
_BATCH = 256
_BLEND = 0.7  # the furthest that a row moves towards a neighbour
_NOISE = 0.13  # added to each coordinate
_DROPOUT = 0.2  # share of charts hidden at the start, so that none is relied on alone
_SLOPE, _PROTECTED_SLOPE = 0.035, 0.3
_NEIGHBOURS = 10


def pull(m: Tensor, slope: Tensor | float) -> Tensor:
    """Return minus the derivative of the loss at signed radius `m`."""
    certified = torch.sigmoid((1.22 - m) / 0.1) - (1 - slope) * torch.sigmoid((0.82 - m) / 0.1)
    right = torch.sigmoid((m - 0.1) / 0.16)
    return certified + 1.7 * right * (1 - right)


class Goal(NamedTuple):
    """The budget, and a level of protection for each class.

    At level 1 a class is sampled by its size to the power -0.5, and its hopeless rows keep pulling.
    Each further level doubles its share.
    """

    epsilon: float
    protection: Tensor


class Setting(NamedTuple):
    """How rows vary and are clipped, where charts lie, who attacks, and the classes' weights."""

    augment: Callable[[Tensor], Tensor] | None
    box: Tensor | None
    span: Subspace
    attacker: Attacker
    weights: Tensor | None


@dataclass(frozen=True)
class Examples:
    """Training rows, varied by an augmentation, or else by blending with their neighbours."""

    x: Tensor
    y: Tensor
    movable: Tensor | None
    neighbours: Tensor
    setting: Setting

    @classmethod
    def link(
        cls,
        x: Tensor,
        y: Tensor,
        movable: Tensor | None,
        cell: Tensor,
        setting: Setting,
    ) -> Examples:
        """Find neighbours among the rows of nearby cells, which keeps the cost linear."""
        if setting.augment is not None:  # it takes the place of blending
            return cls(x, y, movable, y.new_empty(len(y), 0), setting)
        neighbours = y.new_empty(len(y), _NEIGHBOURS)
        order = cell.argsort(stable=True)
        for label in y.unique():
            members = order[y[order] == label]
            for group in members.tensor_split(math.ceil(len(members) / 1000)):
                # In a small class, the tenth neighbour is on the far side of it.
                count = min(_NEIGHBOURS, math.ceil(len(group) / 8))
                near = torch.cdist(x[group], x[group]).topk(count, largest=False).indices
                neighbours[group] = group[near[:, torch.arange(_NEIGHBOURS) % count]]
        return cls(x, y, movable, neighbours, setting)


def refine(
    charts: Charts,
    rows: Examples,
    goal: Goal,
    steps: int,
    generator: torch.Generator,
    progress: Callable[[float], None],
) -> Charts:
    """Run Adam on a copy of `charts`, and return those that still serve a row."""
    device, epsilon, protected = rows.x.device, goal.epsilon, goal.protection > 0
    # float32 resolves squared distances near epsilon only while the rows are not too spread out.
    dtype = torch.float32 if rows.x.norm(dim=1).max() < 300 * epsilon else torch.float64
    augment, box, span, (attacked, one_way), weights = rows.setting
    x, charts, quick_span = (rows.x / epsilon).to(dtype), span.lowered(charts), span.to(dtype)
    box = None if box is None else (box / epsilon).to(dtype)
    centres, tangents = (charts.centres / epsilon).to(dtype), charts.tangents.to(dtype, copy=True)
    log_widths = (charts.half_widths / epsilon).clamp(min=0.05).log().to(dtype)
    # Adam moves every coordinate alike, so in wide rows each must move less.
    in_pixels, width = box is not None and span.basis is not None, centres.shape[1]
    narrow = _IN_PIXELS if in_pixels else min(1, math.sqrt(_WIDE / width))
    rates = _RATES[0] * narrow, _RATES[1] * narrow**2, _RATES[2]
    optimiser = _Adam([centres, tangents, log_widths], rates)

    sizes = rows.y.bincount(minlength=len(protected))
    odds = torch.where(protected, (sizes.max() / sizes).sqrt() * 2 ** (goal.protection - 1), 1.0)
    odds = odds if weights is None else odds * weights
    slopes = torch.where(protected, _PROTECTED_SLOPE, _SLOPE).to(dtype)
    is_own = charts.labels == torch.arange(len(protected), device=device)[:, None]
    barriers = torch.stack([~is_own, is_own]).to(dtype) * 1e30
    usual = _BATCH if augment is None else min(max(len(x) // 5, _BATCH // 2), 2 * _BATCH)
    batch = min(usual, 2 * len(x))
    draws = torch.multinomial(odds[rows.y], steps * batch, True, generator=generator)
    # Drawing fresh noise would take a tenth of the step; a random window of a pool is as good.
    pool = None
    if not in_pixels:  # there, noise only cost certified rows
        pool = x.new_empty(4096, x.shape[1]).normal_(generator=generator).mul_(_NOISE * narrow)
    for step, index in enumerate(draws.view(steps, batch)):
        remaining = 1 - step / steps
        uniform = torch.rand(2 * batch + len(charts), generator=generator, device=device)
        points, y = x.index_select(0, index), rows.y[index]
        if augment is None:
            partner = rows.neighbours[index, (uniform[:batch] * _NEIGHBOURS).long()]
            share = _BLEND * uniform[batch : 2 * batch, None]
            jitter = (x.index_select(0, partner) - points).mul_(share)
        else:
            jitter = augment(points * epsilon) / epsilon - points
        if pool is not None:
            jitter += pool[step * 977 % (len(pool) - batch) :][:batch]
        movable = None if rows.movable is None else rows.movable[index]
        points += jitter if movable is None else jitter * movable
        if box is not None:
            points.clamp_(*box)

        current = Charts(centres, tangents, log_widths.exp(), charts.labels)
        lowered = quick_span.lower(points)
        distances = current.squared_distances(lowered)
        distances += 1e4 * (uniform[2 * batch :] < _DROPOUT * remaining)
        pair = barriers.index_select(1, y).add_(distances).min(2).indices.flatten()
        if box is None:
            found = boundary(current, lowered, pair, movable, one_way)
        else:
            found = boundary_in_box(current, points, pair, box, quick_span)
        # A row that nobody attacks need only be right.
        weight = pull(found.radius if attacked is None else found.radius + ~attacked[y], slopes[y])
        along_c, along_u, along_h = radius_gradient(current, pair, found, weight)
        # Keep only the part of the step that leaves the tangents orthonormal, then restore them.
        overlap = along_u @ tangents.mT
        along_u = torch.baddbmm(along_u, overlap + overlap.mT, tangents, alpha=-0.5)
        optimiser.ascend([along_c, along_u, along_h], min(1, (step + 1) / 30) * remaining)
        tangents.copy_(
            torch.baddbmm(tangents, tangents @ tangents.mT, tangents, beta=1.5, alpha=-0.5)
        )
        if step % 20 == 0:
            progress(step / steps)

    if not all(part.isfinite().all() for part in optimiser.parameters):
        raise FloatingPointError(f"the fit diverged at epsilon={epsilon:g}; check X's scale.")
    exact = torch.linalg.qr(tangents.double().mT).Q.mT.contiguous()
    moved = Charts(
        centres.double() * epsilon, exact, log_widths.double().exp() * epsilon, charts.labels
    )
    # A chart that is no row's nearest of its class only cuts other charts' radii.
    return span.lifted(moved[moved.nearest_of_class(span.lower(rows.x), rows.y).unique()])


class _Adam:
    """Adam on given gradients. `torch.optim` takes longer to import than a small fit to run."""

    def __init__(self, parameters: list[Tensor], rates: tuple[float, ...]) -> None:
        self.parameters, self.rates = parameters, rates
        self.moments = [(torch.zeros_like(part), torch.zeros_like(part)) for part in parameters]
        self.steps = 0

    def ascend(self, gradients: list[Tensor], share: float) -> None:
        self.steps += 1
        share *= math.sqrt(1 - 0.99**self.steps) / (1 - 0.9**self.steps)
        for part, gradient, (mean, square), rate in zip(
            self.parameters, gradients, self.moments, self.rates, strict=True
        ):
            # The offset keeps idle charts' moments from decaying into slow denormal numbers.
            gradient = gradient + 1e-12
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square_(), 0.01)
            part.addcdiv_(mean, square.sqrt().add_(1e-3), value=rate * share)
