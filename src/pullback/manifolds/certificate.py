"""Prove how far a row can move before a chart of another class becomes the nearest.

The proof is in ``docs/certificate.md``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from pullback.manifolds.charts import Charts, blocks

ORTHONORMAL_TOLERANCE = 1e-13
_ANCHORS = 3  # a fourth certified no more rows on four tables
_ANCHORS_IN_BOX = 5  # each also corrects which coordinates the box blocks
PROGRESS = 1.03  # an anchor that gains less than this is the last
_TINY = 1e-30


class Bound(NamedTuple):
    """A radius for each pair of charts, the change that nearly attains it, and the bound's L."""

    radius: Tensor
    change: Tensor
    multiplier: Tensor


def dual_radius(g: Tensor, length2: Tensor, A: Tensor, rounds: int = 2) -> tuple[Tensor, Tensor]:
    """Find a radius within which ``g + 2 v.e - |U e|^2`` stays positive, and its multiplier L.

    With ``length2 = |v|^2``, ``A = |U v|^2`` and ``B = |v|^2 - A``, that holds for
    ``|e|^2 < (g - A / (L - 1) - B / L) / L`` and any L > 1. Each round improves L.
    Where g is negative the radius is too, and estimates the way back to the boundary.
    """
    length, lead = length2.sqrt(), g.clamp(min=0)
    radius = g.abs() / (length + (length2 + lead).sqrt_())
    B, root, share = length2 - A, A.sqrt(), A / length2
    for _ in range(rounds):
        r = radius.clamp(min=1e-15)
        L = torch.maximum(1 + root / r, length / r + share).clamp_(min=1.0001)
        radius = radius.maximum(((lead - A / (L - 1) - B / L) / L).clamp_(min=0).sqrt_())
    return radius.copysign_(g), L


def bound(charts: Charts, rival: Tensor, g: Tensor, v: Tensor, rounds: int = 2) -> Bound:
    """Apply `dual_radius` with the tangents of each `rival`."""
    length2, tangent = vecdot(v, v).add_(_TINY), charts.along(rival, v)
    radius, L = dual_radius(g, length2, vecdot(tangent, tangent), rounds)
    if not charts.dimension:
        radius = g / (2 * length2.sqrt())  # between two points the gap is linear
    direction = charts.combine(rival, tangent / (L[:, None] - 1)).add_(v)
    size = -radius / vecdot(direction, direction).add_(_TINY).sqrt_()
    return Bound(radius, direction.mul_(size[:, None]), L)


def gap(own: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``g = d_j^2 - d_w^2`` and ``v = p_w - p_j``, from ``x - p_w`` and ``x - p_j``."""
    v = rival - own
    return vecdot(v, rival + own), v


def blocked(slope: Tensor, L: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """Split off the part m of a `slope` that a change e from `below` to `above` cannot follow.

    Returns m and the least of ``m.e``. Any m gives a valid bound; this one is the best for the
    change ``clip(-slope / L)``.
    """
    m = slope - slope.clamp(above * -L[:, None], below * -L[:, None])
    return m, torch.minimum(m * below, m * above).sum(1)


def anchored_bound(
    charts: Charts,
    box: Tensor | None,
    x: Tensor,
    own: Tensor,
    rival: Tensor,
    slack: Tensor,
    movable: Tensor | None,
    last: Bound | None,
) -> Bound:
    """Bound the gap from an anchor: the row itself, or the worst point of the `last` bound."""
    g, slope = gap(*charts.residuals(own, rival, x if last is None else x + last.change))
    v = slope
    if last is not None:
        # Rewrite the bound about the anchor as one about the row.
        slide = charts.along(rival, last.change)
        g = g - 2 * vecdot(v, last.change) - vecdot(slide, slide)
        v = v + charts.combine(rival, slide)
    if box is not None:
        L = (
            (2 * vecdot(v, v) / g.clamp(min=slack)).clamp_(min=1)
            if last is None
            else last.multiplier
        )
        m, least = blocked(slope, L, -x + box[0], -x + box[1])
        g, v = g + 2 * least, v - m  # for a fixed coordinate, `least` errs on the safe side
    if movable is None:
        return bound(charts, rival, g - slack, v)
    found = bound(charts, rival, g - slack, v * movable)
    return found._replace(change=found.change * movable)


class Prover:
    """Labels and radii from one set of float64 charts, for rows and changes inside any `box`."""

    def __init__(self, charts: Charts, box: Tensor | None = None) -> None:
        self.charts, self.box = charts, box
        self.n_anchors = _ANCHORS if box is None else _ANCHORS_IN_BOX
        k, d = charts.tangents.shape[1:]
        self.extent = float((charts.centres.norm(dim=1) + charts.half_widths.norm(dim=1)).max())
        # Bounds, as a share of (|x| + extent)^2, the error in any gap computed for a point inside
        # the radius: both here and in the product that picks that point's label.
        arithmetic = (d + k + 8) * math.sqrt(k + 1) * torch.finfo(torch.float64).eps
        self._rounding = 32 * (arithmetic + k * ORTHONORMAL_TOLERANCE)
        classes = torch.arange(int(charts.labels.max()) + 1, device=charts.labels.device)
        self._allies = torch.where(classes[:, None] == charts.labels, torch.inf, 0.0).double()

    def slack(self, size: Tensor) -> Tensor:
        """Return the margin for rounding, where `size` is a row's length plus `extent`."""
        return self._rounding * size * size + _TINY

    def __call__(self, x: Tensor, movable: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's nearest chart and its radius, the least over all rival charts."""
        parts = [
            self._prove(x[rows], None if movable is None else movable[rows])
            for rows in blocks(x, max(len(self.charts), 4 * x.shape[1]), at_least=1024)
        ]
        winner, radius = map(torch.cat, zip(*parts, strict=True))
        return winner, radius

    def _prove(self, x: Tensor, movable: Tensor | None) -> tuple[Tensor, Tensor]:
        charts = self.charts
        size = x.norm(dim=1) + self.extent
        slack = self.slack(size)
        # g, |v|^2 and A for every chart, each rounded to the safe side.
        g, length2, A = x.new_empty(3, len(x), len(charts))
        winner, first = charts.labels.new_empty(2, len(x))
        for rows in charts.blocks(x):
            distances, coordinates = charts.project_on_all(x[rows])
            nearest, winner[rows] = distances.min(1)
            margin = slack[rows, None]
            distances.sub_(nearest[:, None] + 2 * margin).clamp_(min=0)
            torch.add(distances, self._allies[charts.labels[winner[rows]]], out=g[rows])
            landing = x[rows] - charts.locate(winner[rows], x[rows])[0]
            for whole, part in zip(
                (length2, A), charts.separations(landing, coordinates), strict=True
            ):
                torch.add(part, margin, out=whole[rows])
            first[rows] = (
                torch.mul(g[rows], g[rows], out=distances).div_(length2[rows]).min(1).indices
            )
        radius = self.against(x, winner, first, slack, movable, size).minimum(size)

        # Two cheap bounds dismiss the rivals that cannot lower this radius r: g >= r^2 + 2 r |v|,
        # and then the dual one. What remains gets the full proof.
        r2 = radius.square()[:, None]
        spare = g.scatter_(1, first[:, None], torch.inf).sub(r2).clamp_(min=0).square_()
        pairs = (spare.addcmul_(length2, r2, value=-4) < 0).nonzero(as_tuple=True)
        close = dual_radius(g[pairs], length2[pairs], A[pairs])[0] < radius[pairs[0]]
        owners, rivals = pairs[0][close], pairs[1][close]
        for some in blocks(owners, 4 * x.shape[1], at_least=256) if len(owners) else ():
            row = owners[some]
            free = None if movable is None else movable[row]
            found = self.against(x[row], winner[row], rivals[some], slack[row], free, radius[row])
            radius.scatter_reduce_(0, row, found, "amin")
        return winner, radius

    def against(
        self,
        x: Tensor,
        own: Tensor,
        rival: Tensor,
        slack: Tensor,
        movable: Tensor | None,
        enough: Tensor,
    ) -> Tensor:
        """Prove a radius within which each row's `own` chart leads its `rival` by `slack`.

        Each anchor gives a valid radius, and a pair stops early once it has `enough`.
        """
        radius = torch.zeros_like(slack)
        live, last = torch.arange(len(x), device=x.device), None
        for _ in range(self.n_anchors):
            last = anchored_bound(self.charts, self.box, x, own, rival, slack, movable, last)
            found, before = last.radius.nan_to_num(nan=0.0), radius[live]
            radius[live] = before.maximum(found)
            keep = ((found > PROGRESS * before) & (found < enough)).nonzero()[:, 0]
            if not len(keep):
                break
            if len(keep) < len(live):
                live, x, own, rival, slack, enough, *parts = (
                    part.index_select(0, keep)
                    for part in (live, x, own, rival, slack, enough, *last)
                )
                last, movable = Bound(*parts), None if movable is None else movable[keep]
        return radius
