"""How a row's signed radius changes with the charts.

It needs no autograd. The radius is the distance to a point z where the gap ``d_j^2 - d_w^2`` is
zero, so it changes as that gap does at z, divided by the gap's slope there. Only two charts a row
take part: its own nearest, w, and its nearest rival, j. `pair` holds w for every row, and then j.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import embedding_bag

from pullback.certifiers.charts.subspace import Subspace
from pullback.core.arrays import select
from pullback.core.chart_proof import bound, gap
from pullback.core.charts import Charts

_FURTHEST = 2.0  # past this the loss is flat, so z need not be exact


class Boundary(NamedTuple):
    """Each row's signed radius, half the gap's slope at z, and `Charts.locate` of z."""

    radius: Tensor
    steepness: Tensor
    located: tuple[Tensor, Tensor, Tensor]


def boundary(
    charts: Charts,
    x: Tensor,
    pair: Tensor,
    movable: Tensor | None = None,
    one_way: Tensor | None = None,
) -> Boundary:
    """Find z by the certificate's own bound. An attack moves against v, where it may."""
    both = charts.chosen(pair)
    g, v = gap(*charts.locate(both, torch.cat([x, x]))[0].chunk(2))
    if one_way is not None:
        is_open = (v * one_way <= 0) | (g < 0)[:, None]
        movable = is_open if movable is None else movable & is_open
    m, change = bound(
        charts,
        select(both, slice(len(x), None)),
        g,
        v if movable is None else v * movable,
        rounds=1,
    )[:2]
    z = x + (change if movable is None else change * movable)
    located = charts.locate(both, torch.cat([z, z]))
    g, v = gap(*located[0].chunk(2))
    steepness = (v if movable is None else v * movable).norm(dim=1).clamp_(min=0.05)
    m += (g / (2 * steepness)).clamp_(-0.3, 0.3)  # a Newton step towards the exact radius
    return Boundary(m, steepness, located)


def boundary_in_box(
    charts: Charts, x: Tensor, pair: Tensor, box: Tensor, span: Subspace
) -> Boundary:
    """Find z inside the `box`, for charts that are written in the coordinates of `span`.

    Each round makes the gap linear about the last z. The nearest zero of that is at the change
    ``clip(-s v)``, for an s that Newton's method finds.
    """
    below, above, start = box[0] - x, box[1] - x, span.lower(x)
    shift = torch.zeros_like(start)
    for turn in range(2):
        located = charts.locate(pair, (start + shift).repeat(2, 1))
        g, v = gap(*located[0].chunk(2))
        g = g - 2 * vecdot(v, shift)
        side = torch.where(g > 0, 1.0, -1.0).to(g)
        downhill, drop = span.lift(v * -side[:, None]), (g.abs() / 2).clamp_(min=1e-6)
        s = drop / vecdot(v, v).add_(1e-9)
        for _ in range(2):
            free = s[:, None] * downhill
            change = free.clamp(below, above)
            unblocked = downhill.where(change == free, 0)
            s += (drop - vecdot(downhill, change)) / vecdot(unblocked, downhill).add_(1e-2)
        change = (s[:, None] * downhill).clamp_(below, above)
        radius = change.norm(dim=1)
        if not turn:
            shift = span.lower(change) * (_FURTHEST / radius.clamp(min=_FURTHEST))[:, None]
    return Boundary(side * radius, (radius / s).clamp_(min=0.05), located)


def radius_gradient(
    charts: Charts, pair: Tensor, found: Boundary, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum ``weight * d radius`` over rows, for the centres, tangents and log half-widths."""
    residual, t, s = found.located
    weight = weight / found.steepness
    weight = torch.cat([weight, -weight])[:, None]

    # Sum by chart with weighted look-ups: no outer products, and a fixed order on a GPU too.
    sorted_pair, order = pair.sort(stable=True)
    starts = torch.searchsorted(sorted_pair, torch.arange(len(charts), device=pair.device))
    k = charts.dimension
    factors = torch.cat([weight, weight * t], 1).index_select(0, order).T.flatten()
    all_starts = (starts + len(pair) * torch.arange(k + 1, device=pair.device)[:, None]).flatten()
    sums = embedding_bag(
        order.repeat(k + 1), residual, all_starts, mode="sum", per_sample_weights=factors
    ).view(k + 1, len(charts), -1)
    widths = embedding_bag(order, (s - t) * t * weight, starts, mode="sum") if k else s[:1]
    return sums[0], sums[1:].transpose(0, 1), widths.expand(len(charts), k)
