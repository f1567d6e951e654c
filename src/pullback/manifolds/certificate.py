"""Prove how far a row can move before a chart of another class becomes the nearest.

The proof is in ``docs/certificate.md``.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from pullback.manifolds.charts import Charts, blocks

ORTHONORMAL_TOLERANCE = 1e-13
_ANCHORS = 2  # moves of the anchor; a third changed no radius that was measured
_TINY = 1e-30


class Bound(NamedTuple):
    """A radius for each pair of charts, and the change that comes closest to attaining it."""

    radius: Tensor
    change: Tensor


def bound(charts: Charts, rival: Tensor, g: Tensor, v: Tensor, rounds: int = 2) -> Bound:
    """Find a radius within which ``g + 2 v.e - |U e|^2`` stays positive; U is the rival's.

    With ``A = |U v|^2`` and ``B = |v|^2 - A``, that holds for
    ``|e|^2 < (g - A / (L - 1) - B / L) / L`` and any L > 1. Each round improves L.
    Where g is negative the radius is too, and estimates the way back to the boundary.
    """
    length2 = vecdot(v, v).add_(_TINY)
    length, lead = length2.sqrt(), g.clamp(min=0)
    radius = g / (length + (length2 + lead).sqrt_() if charts.dimension else 2 * length)
    tangent = charts.along(rival, v)
    A = vecdot(tangent, tangent)
    B, root, share = length2 - A, A.sqrt(), A / length2
    for _ in range(rounds):
        r = radius.abs().clamp_(min=1e-15)
        L = torch.maximum(1 + root / r, length / r + share).clamp_(min=1.0001)
        dual = ((lead - A / (L - 1) - B / L) / L).clamp_(min=0).sqrt_()
        radius = torch.where(g > 0, radius.maximum(dual), radius)
    direction = v + charts.combine(rival, tangent / (L[:, None] - 1))
    size = -radius / vecdot(direction, direction).add_(_TINY).sqrt_()
    return Bound(radius, direction.mul_(size[:, None]))


def gap(residual: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``g = d_j^2 - d_w^2`` and ``v = p_w - p_j``.

    `residual` holds ``x - p_w`` for every row, and then ``x - p_j`` for every row.
    """
    own, rival = residual.chunk(2)
    v = rival - own
    return vecdot(v, rival + own), v


class Prover:
    """Labels and radii from one set of float64 charts."""

    def __init__(self, charts: Charts) -> None:
        self.charts = charts
        k, d = charts.tangents.shape[1:]
        self._diagonals = charts.half_widths.norm(dim=1)
        self._extent = float((charts.centres.norm(dim=1) + self._diagonals).max())
        # Bounds, as a share of (|x| + extent)^2, the error in any gap computed for a point inside
        # the radius: both here and in the product that picks that point's label.
        arithmetic = (d + k + 8) * math.sqrt(k + 1) * torch.finfo(torch.float64).eps
        self._rounding = 32 * (arithmetic + k * ORTHONORMAL_TOLERANCE)

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        """For each two charts: an upper bound on |v|, and infinity if they share a class."""
        centres, labels = self.charts.centres, self.charts.labels
        apart = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
        spans = (apart + self._diagonals + self._diagonals[:, None]) * (1 + 1e-9)
        return spans, torch.zeros_like(spans).masked_fill_(labels == labels[:, None], torch.inf)

    def __call__(self, x: Tensor, movable: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's nearest chart and its radius, the least over all rival charts."""
        parts = [
            self._prove(x[rows], None if movable is None else movable[rows])
            for rows in blocks(x, len(self.charts), at_least=256)
        ]
        winner, radius = map(torch.cat, zip(*parts, strict=True))
        return winner, radius

    def _prove(self, x: Tensor, movable: Tensor | None) -> tuple[Tensor, Tensor]:
        charts, (spans, allies) = self.charts, self._tables
        gaps = torch.cat([charts.squared_distances(x[rows]) for rows in charts.blocks(x)])
        nearest, winner = gaps.min(1)
        size = x.norm(dim=1) + self._extent
        slack = self._rounding * size.square()
        gaps.sub_((nearest + 2 * slack)[:, None]).add_(allies.index_select(0, winner))
        span = spans.index_select(0, winner)
        first = (gaps / span).nan_to_num_(nan=0.0, posinf=torch.inf).min(1).indices
        radius = self.against(x, winner, first, slack, movable).minimum(size)
        # A rival cannot lower the radius r if its gap is at least r^2 + 2 r |v|.
        gaps.addcmul_(span, radius[:, None], value=-2).scatter_(1, first[:, None], torch.inf)
        rows, rivals = (gaps < radius.square()[:, None]).nonzero(as_tuple=True)
        for part in blocks(rows, 8 * x.shape[1]) if len(rows) else ():
            row = rows[part]
            free = None if movable is None else movable[row]
            found = self.against(x[row], winner[row], rivals[part], slack[row], free, radius[row])
            radius.scatter_reduce_(0, row, found, "amin")
        return winner, radius

    def against(
        self,
        x: Tensor,
        own: Tensor,
        rival: Tensor,
        slack: Tensor,
        movable: Tensor | None = None,
        enough: Tensor | None = None,
    ) -> Tensor:
        """Prove a radius within which each row's `own` chart leads its `rival` by `slack`.

        The gap is bounded from an anchor: first the row, then the worst point of the last bound.
        Each anchor gives a valid radius, and a pair stops early once it has `enough`.
        """
        charts = self.charts
        radius = torch.zeros_like(slack)
        live, change = torch.arange(len(x), device=x.device), None
        for _ in range(_ANCHORS + 1):
            anchor = x if change is None else x + change
            g, v = gap(charts.locate(torch.cat([own, rival]), torch.cat([anchor, anchor]))[0])
            if change is not None:
                # Rewrite the bound about the anchor as one about the row.
                slide = charts.along(rival, change)
                g = g - 2 * vecdot(v, change) - vecdot(slide, slide)
                v = v + charts.combine(rival, slide)
            found, change = bound(charts, rival, g - slack, v if movable is None else v * movable)
            if movable is not None:
                change *= movable
            radius[live] = best = radius[live].maximum(found.nan_to_num(nan=0.0))
            if enough is not None:
                keep = (best < enough).nonzero()[:, 0]
                if not len(keep):
                    break
                live, x, own, rival, slack, enough, change = (
                    part[keep] for part in (live, x, own, rival, slack, enough, change)
                )
                movable = None if movable is None else movable[keep]
        return radius
