"""Prove how far a row can move before a chart of another class becomes the nearest.

The proof is in ``docs/certificate.md``. Its arithmetic is written once, and runs on tensors, on the
NumPy arrays of `single`, and on the values of an ONNX graph.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.manifolds.charts import Charts, blocks

ORTHONORMAL_TOLERANCE = 1e-13
_ANCHORS = 3  # a fourth certified no more rows on four tables
_ANCHORS_IN_BOX = 5  # each also corrects which coordinates the box blocks
_PROGRESS = 1.03  # an anchor that gains less than this is the last
_TINY = 1e-30
_FOR_TENSORS = SimpleNamespace(
    sqrt=lambda a: a.sqrt(),
    maximum=lambda a, b: a.clamp(min=b),
    copysign=lambda a, b: a.copysign(b),
    where=lambda condition, a, b: a.where(condition, b),
    vecdot=torch.linalg.vecdot,
)


class Bound(NamedTuple):
    """A radius for each pair of charts, the change that nearly attains it, and the bound's L."""

    radius: Tensor
    change: Tensor
    multiplier: Tensor


def operations(values: Any) -> Any:
    """Return NumPy for an array, and else the few of its functions that the proof calls."""
    return np if isinstance(values, np.ndarray) else _FOR_TENSORS


def dual_radius(g: Tensor, length2: Tensor, A: Tensor, rounds: int = 2) -> tuple[Tensor, Tensor]:
    """Find a radius within which ``g + 2 v.e - |U e|^2`` stays positive, and its multiplier L.

    With ``length2 = |v|^2``, ``A = |U v|^2`` and ``B = |v|^2 - A``, that holds for
    ``|e|^2 < (g - A / (L - 1) - B / L) / L`` and any L > 1. Each round improves L.
    Where g is negative the radius is too, and estimates the way back to the boundary.
    """
    xp = operations(g)
    length, lead = xp.sqrt(length2), xp.maximum(g, 0.0)
    radius = abs(g) / (length + xp.sqrt(length2 + lead))
    B, root, share = length2 - A, xp.sqrt(A), A / length2
    for _ in range(rounds):
        r = xp.maximum(radius, 1e-15)
        L = xp.maximum(xp.maximum(1.0 + root / r, length / r + share), 1.0001)
        radius = xp.maximum(radius, xp.sqrt(xp.maximum((lead - A / (L - 1.0) - B / L) / L, 0.0)))
    return xp.copysign(radius, g), L


def bound(charts: Charts, rival: Tensor, g: Tensor, v: Tensor, rounds: int = 2) -> Bound:
    """Apply `dual_radius` with the tangents of each `rival`."""
    xp = operations(g)
    length2, tangent = xp.vecdot(v, v) + _TINY, charts.along(rival, v)
    radius, L = dual_radius(g, length2, xp.vecdot(tangent, tangent), rounds)
    if not charts.dimension:
        radius = g / (2 * xp.sqrt(length2))  # between two points the gap is linear
    change = charts.combine(rival, tangent / (L[:, None] - 1.0))
    change += v
    change *= (-radius / xp.sqrt(xp.vecdot(change, change) + _TINY))[:, None]
    return Bound(radius, change, L)


def gap(own: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``g = d_j^2 - d_w^2`` and ``v = p_w - p_j``, from ``x - p_w`` and ``x - p_j``."""
    v = rival - own
    return operations(v).vecdot(v, rival + own), v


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
    v, vecdot = slope, operations(g).vecdot
    if last is not None:
        # Rewrite the bound about the anchor as one about the row.
        slide = charts.along(rival, last.change)
        g = g - 2.0 * vecdot(v, last.change) - vecdot(slide, slide)
        v = v + charts.combine(rival, slide)
    if box is not None:
        L = last.multiplier if last else (2 * vecdot(v, v) / g.clamp(min=slack)).clamp(min=1)
        m, least = blocked(slope, L, -x + box[0], -x + box[1])
        g, v = g + 2 * least, v - m  # for a fixed coordinate, `least` errs on the safe side
    if movable is None:
        return bound(charts, rival, g - slack, v)
    found = bound(charts, rival, g - slack, v * movable)
    return found._replace(change=found.change * movable)


class Prover:
    """Labels and radii from one set of float64 charts, for rows and changes inside any `box`."""

    def __init__(self, charts: Charts, box: Tensor | None = None, offset: float = 0.0) -> None:
        # Rows are rounded before their origin, at a distance of `offset`, is taken off.
        self.blur = 8 * torch.finfo(torch.float64).eps * offset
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

    def slack(self, size: Any) -> Any:
        """Return the margin for rounding, where `size` is a row's length plus `extent`."""
        return self._rounding * size * size + _TINY

    def rounds(
        self, charts: Any, x: Any, own: Any, rival: Any, slack: Any, movable: Any
    ) -> Iterator[tuple[Any, Any]]:
        """Do as `against` does, for arrays or graph values, but never drop a pair.

        After each anchor, it yields the radii and a mask of those that may still grow.
        """
        last, live, radius, xp = None, slack > 0, slack * 0, operations(x)
        for _ in range(self.n_anchors):
            last = anchored_bound(charts, self.box, x, own, rival, slack, movable, last)
            found = last.radius
            live = live & (found > radius)  # false for NaN too
            radius, live = xp.where(live, found, radius), live & (found > _PROGRESS * radius)
            yield radius, live

    def __call__(self, x: Tensor, movable: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's nearest chart and its radius, the least over all rival charts."""
        parts = [
            self._prove(x[rows], None if movable is None else movable[rows])
            for rows in blocks(x, max(len(self.charts), 4 * x.shape[1]), at_least=1024)
        ]
        winner, radius = map(torch.cat, zip(*parts, strict=True))
        return winner, (radius - self.blur).clamp(min=0)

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
        order = rivals.argsort()  # a block then reads fewer charts
        owners, rivals = owners[order], rivals[order]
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
            keep = ((found > _PROGRESS * before) & (found < enough)).nonzero()[:, 0]
            if not len(keep):
                break
            if len(keep) < len(live):
                live, x, own, rival, slack, enough, *parts = (
                    part.index_select(0, keep)
                    for part in (live, x, own, rival, slack, enough, *last)
                )
                last, movable = Bound(*parts), None if movable is None else movable[keep]
        return radius
