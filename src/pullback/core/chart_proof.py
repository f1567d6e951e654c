"""Prove how far a row can move before a chart of another class becomes the nearest.

The proof is in ``docs/certificate.md``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pullback.core import arrays
from pullback.core.arrays import Array, Constants, namespace, select
from pullback.core.charts import ORTHONORMAL_TOLERANCE, Charts, Chosen

_ANCHORS = 3  # a fourth certified no more rows on four tables
_ANCHORS_WITH_LIMITS = 5  # each also corrects which coordinates the limits block
_PROGRESS = 1.03  # an anchor that gains less than this is the last
_FEW_NUMBERS = 1 << 15  # in the pairs' tangents; under this, proving every rival beats choosing
_TINY = 1e-30


class Bound(NamedTuple):
    """A radius for each pair of charts, the change that nearly attains it, and the bound's L."""

    radius: Array
    change: Array
    multiplier: Array


class Freedom(NamedTuple):
    """Which coordinates of each row may change, and between which limits. None is no limit."""

    movable: Array | None = None
    below: Array | None = None
    above: Array | None = None


class Pairs(NamedTuple):
    """Rows, each with its `own` chart, a `rival`, and the gap that is `needed` between them."""

    x: Array
    own: Chosen
    rival: Chosen
    needed: Array
    freedom: Freedom


def dual_radius(g: Array, length2: Array, A: Array, rounds: int = 2) -> tuple[Array, Array]:
    """Find a radius within which ``g + 2 v.e - |U e|^2`` stays positive, and its multiplier L.

    With ``length2 = |v|^2``, ``A = |U v|^2`` and ``B = |v|^2 - A``, that holds for
    ``|e|^2 < (g - A / (L - 1) - B / L) / L`` and any L > 1. Each round improves L.
    Where g is negative the radius is too, and estimates the way back to the boundary.
    """
    xp = namespace(g)
    length, lead = xp.sqrt(length2), xp.maximum(g, 0.0)
    radius = abs(g) / (length + xp.sqrt(length2 + lead))
    B, root, share = length2 - A, xp.sqrt(A), A / length2
    for _ in range(rounds):
        r = xp.maximum(radius, 1e-15)
        L = xp.maximum(xp.maximum(1.0 + root / r, length / r + share), 1.0001)
        radius = xp.maximum(radius, xp.sqrt(xp.maximum((lead - A / (L - 1.0) - B / L) / L, 0.0)))
    return xp.copysign(radius, g), L


def bound(charts: Charts, rival: Chosen, g: Array, v: Array, rounds: int = 2) -> Bound:
    """Apply `dual_radius` with the tangents of each `rival`."""
    xp = namespace(g)
    length2, change = xp.vecdot(v, v) + _TINY, v
    if charts.dimension:
        tangent = charts.along(rival, v)
        radius, L = dual_radius(g, length2, xp.vecdot(tangent, tangent), rounds)
        change = v + charts.combine(rival, tangent / (L[:, None] - 1.0))
    else:  # between two points the gap is linear
        radius, L = g / (2 * xp.sqrt(length2)), dual_radius(g, length2, 0 * g, rounds)[1]
    size = -radius / xp.sqrt(xp.vecdot(change, change) + _TINY)
    return Bound(radius, change * size[:, None], L)


def gap(own: Array, rival: Array) -> tuple[Array, Array]:
    """Return ``g = d_j^2 - d_w^2`` and ``v = p_w - p_j``, from ``x - p_w`` and ``x - p_j``."""
    v = rival - own
    return namespace(v).vecdot(v, rival + own), v


def anchored_bound(charts: Charts, pairs: Pairs, last: Bound | None) -> Bound:
    """Bound the gap from an anchor: the row itself, or the worst point of the `last` bound."""
    xp, (x, own, rival, needed, (movable, below, above)) = namespace(pairs.x), pairs
    anchor = x if last is None else x + last.change
    g, slope = gap(charts.locate(own, anchor)[0], charts.locate(rival, anchor)[0])
    v, g = slope, g - needed
    if last is not None:  # rewrite the bound about the anchor as one about the row
        g = g - 2.0 * xp.vecdot(v, last.change)
        if charts.dimension:
            slide = charts.along(rival, last.change)
            g, v = g - xp.vecdot(slide, slide), v + charts.combine(rival, slide)
    if below is not None and above is not None:
        # Split off the part m of the slope that the limits keep a change from following. Any m
        # gives a valid bound; this one is the best for the change clip(-slope / L).
        L = last.multiplier if last else xp.maximum(2 * xp.vecdot(v, v) / xp.maximum(g, 1e-15), 1.0)
        m = slope - xp.clip(slope, above * -L[:, None], below * -L[:, None])
        g, v = g + 2 * xp.sum(xp.minimum(m * below, m * above), axis=1), v - m
    if movable is None:
        return bound(charts, rival, g, v)
    found = bound(charts, rival, g, xp.where(movable, v, 0.0))
    return found._replace(change=xp.where(movable, found.change, 0.0))


class Prover(Constants):
    """Labels and radii from float64 charts. Any `handicap` is added to their squared distances."""

    def __init__(self, charts: Charts, handicap: np.ndarray | None = None) -> None:
        self.charts, self.handicap = charts, handicap
        k, d = charts.tangents.shape[1:]
        sizes = arrays.length(charts.centres) + arrays.length(charts.half_widths)
        self._extent = float(sizes.max()) + (0 if handicap is None else abs(handicap).max() ** 0.5)
        # Bounds, as a share of (|x| + extent)^2, the error in any gap computed for a point inside
        # the radius: both here and in the product that picks that point's label.
        arithmetic = (d + k + 8) * math.sqrt(k + 1) * np.finfo(float).eps
        self._rounding = float(32 * (arithmetic + k * ORTHONORMAL_TOLERANCE))
        self._numbers = np.arange(len(charts))

    def __call__(self, x: Array, freedom: Freedom = Freedom()) -> tuple[Array, Array]:  # noqa: B008
        """Return each row's nearest chart and its radius, the least over all rival charts."""
        width = max(len(self.charts), 4 * x.shape[1])
        return arrays.in_blocks(self.like(x)._prove, (x, freedom), width, at_least=1024)

    def _prove(self, x: Array, freedom: Freedom) -> tuple[Array, Array]:
        xp, charts, size = namespace(x), self.charts, arrays.length(x) + float(self._extent)
        slack = self._rounding * size * size + _TINY
        if freedom.below is not None:  # the radius is capped, so no limit need be infinite
            cap = size[:, None]
            freedom = Freedom(freedom[0], xp.maximum(freedom[1], -cap), xp.minimum(freedom[2], cap))
        rows, is_lazy = (x, slack, freedom), arrays.is_lazy(x)
        if not is_lazy and len(x) * charts.cost * x.shape[1] < _FEW_NUMBERS:
            winner, radius = charts.nearest(x, self.handicap), size
            row, rival = xp.nonzero(charts.labels[winner][:, None] != charts.labels)
        else:
            winner, first, g, length2, A = arrays.in_blocks(
                self._survey, (x, slack), charts.cost, 128
            )
            radius = xp.minimum(self.against(self._pairs(*rows, winner, first), size), size)
            # Two cheap bounds dismiss the rivals that cannot lower this radius r:
            # g >= r^2 + 2 r |v|, and then the dual one.
            r, is_first = radius[:, None], first[:, None] == self._numbers
            close = g < r * (r + 2 * xp.sqrt(length2))
            # A graph proves the first rival again, since it fails on an empty list.
            (at,) = xp.nonzero(
                xp.reshape(close | is_first if is_lazy else close & ~is_first, (-1,))
            )
            row, rival = at // len(charts), at % len(charts)
            parts = (xp.take(xp.reshape(part, (-1,)), at, axis=0) for part in (g, length2, A))
            close = dual_radius(*parts)[0] < select(radius, row)
            row, rival = select((row, rival), xp.nonzero(close | (rival == select(first, row)))[0])

        def prove(row: Array, rival: Array) -> Array:
            pairs = self._pairs(*select((*rows, winner), row), rival)  # type: ignore[call-arg]
            return self.against(pairs, select(radius, row), not is_lazy and len(x) == 1)

        if not is_lazy and len(row) > 256:  # a block then reads fewer charts
            row, rival = select((row, rival), xp.argsort(rival))
        if is_lazy or len(row):
            found = arrays.in_blocks(prove, (row, rival), 4 * x.shape[1], at_least=256)
            radius = arrays.lowered(radius, row, found)
        return winner, radius

    def _survey(self, x: Array, slack: Array) -> tuple[Array, ...]:
        """Find the winner, its likeliest rival, and each chart's g, |v|^2 and A, safely rounded."""
        xp, charts, margin = namespace(x), self.charts, slack[:, None]
        distances, t = charts.project_on_all(x)
        distances = distances if self.handicap is None else distances + self.handicap
        winner = xp.argmin(distances, axis=1)
        nearest = xp.take_along_axis(distances, winner[:, None], axis=1)
        is_ally = select(charts.labels, winner)[:, None] == charts.labels
        g = xp.where(is_ally, math.inf, xp.maximum(distances - (nearest + 2 * margin), 0.0))
        length2, s = charts.offsets(x - charts.locate(winner, x)[0])
        if charts.dimension:
            t = s - t
            A = xp.vecdot(t, t, axis=1) + margin
            length2 = length2 - xp.vecdot(s, s, axis=1) + A
        else:
            length2, A = length2 + margin, 0 * length2 + margin
        return winner, xp.argmin(g * g / length2, axis=1), g, length2, A

    def _pairs(self, x: Array, slack: Array, freedom: Freedom, own: Array, rival: Array) -> Pairs:
        if self.handicap is not None:
            slack = slack + select(self.handicap, own) - select(self.handicap, rival)
        chosen = self.charts.chosen
        return Pairs(x, chosen(own, often=True), chosen(rival, often=True), slack, freedom)

    def against(self, pairs: Pairs, enough: Array, is_one_row: bool = False) -> Array:
        """Prove a radius within which each row's own chart leads its rival by what is needed.

        Each anchor gives a valid radius, and a pair stops early once it has `enough`.
        """
        xp, charts = namespace(enough), self.charts.like(enough)

        def improved(
            left: int, pairs: Pairs, enough: Array, best: Array, last: Bound | None
        ) -> Array:
            last = anchored_bound(charts, pairs, last)
            grows = (last.radius > _PROGRESS * best) & (last.radius < enough)
            best = xp.where(last.radius > best, last.radius, best)  # never NaN
            # Radii only grow, so once the least of a row has stopped, no other can matter.
            if left == 1 or (is_one_row and not grows[best.argmin()]):
                return best
            if is_one_row:  # choosing among so few would take longer than going on with all
                return xp.where(
                    grows, improved(left - 1, pairs, xp.where(grows, enough, 0.0), best, last), best
                )
            return arrays.updated(
                best, grows, lambda *rows: improved(left - 1, *rows), pairs, enough, best, last
            )

        anchors = _ANCHORS if pairs.freedom.below is None else _ANCHORS_WITH_LIMITS
        return improved(anchors, pairs, enough, xp.zeros_like(enough), None)
