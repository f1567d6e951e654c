"""Move charts so that as many training rows as possible are right and certified.

Lengths here are in units of epsilon. For a row with signed radius m, the loss is a smooth count
of ``m < 1`` (not certified), plus a smaller one of ``m < 0`` (wrong), plus a slight slope that
keeps hopeless rows from being forgotten.

The gradient needs no autograd. The radius is the distance to a point z where the gap
``d_j^2 - d_w^2`` is zero, so it changes as that gap does at z, divided by the gap's slope
``2 |v|``. Only two charts a row take part: its own nearest, w, and its nearest rival, j.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pullback.manifolds.certificate import bound, gap
from pullback.manifolds.charts import Charts

_RATES = 0.065, 0.015, 0.06  # for centres, tangents and the logarithms of half-widths
_WIDE = 64  # columns, past which the rates and the noise shrink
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


def radius_gradient(
    charts: Charts,
    x: Tensor,
    pair: Tensor,
    weigh: Callable[[Tensor], Tensor],
    movable: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum ``weigh(m) dm`` over rows, for the centres, tangents and log half-widths.

    `pair` holds each row's own chart, and then each row's rival.
    """
    g, v = gap(charts.locate(pair, torch.cat([x, x]))[0])
    m, change = bound(charts, pair[len(x) :], g, v if movable is None else v * movable, rounds=1)
    z = x + (change if movable is None else change * movable)
    residual, t, s = charts.locate(pair, torch.cat([z, z]))
    g, v = gap(residual)
    steepness = (v if movable is None else v * movable).norm(dim=1).clamp_(min=0.05)
    m += (g / (2 * steepness)).clamp_(-0.3, 0.3)  # a Newton step towards the exact radius
    weight = weigh(m) / steepness
    weight = torch.cat([weight, -weight])[:, None]

    # Sum by chart with weighted look-ups: no outer products, and a fixed order on a GPU too.
    sorted_pair, order = pair.sort(stable=True)
    starts = torch.searchsorted(sorted_pair, torch.arange(len(charts), device=x.device))
    k = charts.dimension
    factors = torch.cat([weight, weight * t], 1).index_select(0, order).T.flatten()
    all_starts = (starts + len(pair) * torch.arange(k + 1, device=x.device)[:, None]).flatten()
    sums = embedding_bag(
        order.repeat(k + 1), residual, all_starts, mode="sum", per_sample_weights=factors
    ).view(k + 1, len(charts), -1)
    widths = embedding_bag(order, (s - t) * t * weight, starts, mode="sum") if k else s[:1]
    return sums[0], sums[1:].transpose(0, 1), widths.expand(len(charts), k)


class Recipe(NamedTuple):
    """The budget, and a level of protection for each class.

    At level 1 a class is sampled by its size to the power -0.5, and its hopeless rows keep pulling.
    Each further level doubles its share.
    """

    epsilon: float
    protection: Tensor


@dataclass(frozen=True)
class Rows:
    """Training rows, varied by `augment`, or else by blending with neighbours of their class."""

    x: Tensor
    y: Tensor
    movable: Tensor | None
    neighbours: Tensor
    augment: Callable[[Tensor], Tensor] | None

    @classmethod
    def link(
        cls,
        x: Tensor,
        y: Tensor,
        movable: Tensor | None,
        cell: Tensor,
        augment: Callable[[Tensor], Tensor] | None,
    ) -> Rows:
        """Find neighbours among the rows of nearby cells, which keeps the cost linear."""
        if augment is not None:  # it takes the place of blending
            return cls(x, y, movable, y.new_empty(len(y), 0), augment)
        neighbours = y.new_empty(len(y), _NEIGHBOURS)
        order = cell.argsort(stable=True)
        for label in y.unique():
            members = order[y[order] == label]
            for group in members.tensor_split(math.ceil(len(members) / 1000)):
                # In a small class, the tenth neighbour is on the far side of it.
                count = min(_NEIGHBOURS, math.ceil(len(group) / 8))
                near = torch.cdist(x[group], x[group]).topk(count, largest=False).indices
                neighbours[group] = group[near[:, torch.arange(_NEIGHBOURS) % count]]
        return cls(x, y, movable, neighbours, augment)


def refine(
    charts: Charts,
    rows: Rows,
    recipe: Recipe,
    steps: int,
    generator: torch.Generator,
    progress: Callable[[float], None],
) -> Charts:
    """Run Adam on a copy of `charts`, and return those that still serve a row."""
    device, epsilon, protected = rows.x.device, recipe.epsilon, recipe.protection > 0
    # float32 resolves squared distances near epsilon only while the rows are not too spread out.
    dtype = torch.float32 if rows.x.norm(dim=1).max() < 300 * epsilon else torch.float64
    x = (rows.x / epsilon).to(dtype)
    centres, tangents = (charts.centres / epsilon).to(dtype), charts.tangents.to(dtype, copy=True)
    log_widths = (charts.half_widths / epsilon).clamp(min=0.05).log().to(dtype)
    # Adam moves every coordinate alike, so in wide rows each must move less.
    narrow = min(1, math.sqrt(_WIDE / x.shape[1]))
    rates = _RATES[0] * narrow, _RATES[1] * narrow**2, _RATES[2]
    optimiser = _Adam([centres, tangents, log_widths], rates)

    sizes = rows.y.bincount(minlength=len(protected))
    odds = torch.where(protected, (sizes.max() / sizes).sqrt() * 2 ** (recipe.protection - 1), 1.0)
    slopes = torch.where(protected, _PROTECTED_SLOPE, _SLOPE).to(dtype)
    is_own = charts.labels == torch.arange(len(protected), device=device)[:, None]
    barriers = torch.stack([~is_own, is_own]).to(dtype) * 1e30
    batch = min(_BATCH * (1 if rows.augment is None else 2), 2 * len(x))
    draws = torch.multinomial(odds[rows.y], steps * batch, True, generator=generator)
    # Drawing fresh noise would take a tenth of the step; a random window of a pool is as good.
    pool = (
        _NOISE
        * narrow
        * torch.randn(4096, x.shape[1], generator=generator, device=device, dtype=dtype)
    )
    for step, index in enumerate(draws.view(steps, batch)):
        remaining = 1 - step / steps
        uniform = torch.rand(2 * batch + len(charts), generator=generator, device=device)
        points, y = x.index_select(0, index), rows.y[index]
        if rows.augment is None:
            partner = rows.neighbours[index, (uniform[:batch] * _NEIGHBOURS).long()]
            share = _BLEND * uniform[batch : 2 * batch, None]
            jitter = (x.index_select(0, partner) - points).mul_(share)
        else:
            jitter = rows.augment(points * epsilon) / epsilon - points
        jitter += pool[step * 977 % (len(pool) - batch) :][:batch]
        movable = None if rows.movable is None else rows.movable[index]
        points += jitter if movable is None else jitter * movable

        current = Charts(centres, tangents, log_widths.exp(), charts.labels)
        distances = current.squared_distances(points)
        distances += 1e4 * (uniform[2 * batch :] < _DROPOUT * remaining)
        pair = barriers.index_select(1, y).add_(distances).min(2).indices.flatten()
        along_c, along_u, along_h = radius_gradient(
            current, points, pair, partial(pull, slope=slopes[y]), movable
        )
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
    return _in_use(moved, rows)


def _in_use(charts: Charts, rows: Rows) -> Charts:
    """Drop the charts that are no row's nearest of its class: they only cut others' radii."""
    return charts[charts.nearest_of_class(rows.x, rows.y).unique()]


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
