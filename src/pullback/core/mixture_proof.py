"""Bound how far an attacker can close the gaps between a mixture's pieces.

The proof is in ``docs/certificate.md``. Rows run along the last axis of every array here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pullback.core import arrays
from pullback.core.arrays import Array, namespace, without_gradient
from pullback.core.reach import Reach

_BISECTIONS = 10
_ROUNDS = 5  # of weights; fewer against many rivals, where one own piece stands out
_CAPS = 1, 3, 9  # of epsilon: the budgets up to which joint bounds are made, in turn
_RATIO = 1.5  # between the multipliers that are tried


def log_sum_exp(x: Array, axis: int) -> Array:
    """Return ``log sum exp x`` along an axis."""
    xp = namespace(x)
    top = xp.max(without_gradient(x), axis=axis)
    return top + xp.log(xp.sum(xp.exp(x - xp.expand_dims(top, axis=axis)), axis=axis))


class Sides(NamedTuple):
    """Each piece's `scores`, and their `fixed` part, shaped (n_pieces, 1, n_rows).

    Attributes
    ----------
    own : a mask of the pieces of each row's class
    against : 1 at each rival piece, shaped (n_pieces, n_rivals, n_rows)
    costs : for each band, shaped (n_bins, n_columns, 1, n_rows)
    """

    scores: Array
    fixed: Array
    own: Array
    against: Array
    costs: tuple[Array, ...]


class Gaps(NamedTuple):
    """Lower bounds on the gap to each rival: as it stands, and as a `fixed` part plus `terms`."""

    clean: Array
    fixed: Array
    terms: list[Array]

    def least(self, penalties: list[Array]) -> Array:
        """Let each column take its worst bin, once the `penalties` are added."""
        xp, pairs = namespace(self.fixed), zip(self.terms, penalties, strict=True)
        return sum(
            (xp.sum(xp.min(term + more, axis=0), axis=0) for term, more in pairs), self.fixed
        )


class Contest(NamedTuple):
    """Some rows, and each band's terms, shaped (n_bins * n_columns, n_pieces)."""

    rows: Sides
    tables: list[Array]
    reach: Reach

    @classmethod
    def of(
        cls,
        reach: Reach,
        table: Array,
        scores: Array,
        cells: Array,
        bins: Array,
        label: Array,
        each: int,
    ) -> Contest:
        """Set the pieces of each row's `label`, of which a class has `each`, against all others.

        `table` is shaped (width, n_bins, n_pieces), and `scores` (n_rows, n_pieces).
        """
        xp, twin, n_pieces = namespace(scores), reach.like(scores), table.shape[2]
        lines = xp.reshape(table, (-1, n_pieces))
        places = xp.where(bins == reach.missing, 0, bins).mT + twin.starts
        tables, fixed = [], scores
        for band in twin.bands:
            here = xp.take(lines, xp.reshape(xp.take(places, band.columns, axis=0), (-1,)), axis=0)
            fixed = fixed - xp.sum(xp.reshape(here, (band.columns.shape[0], -1, n_pieces)), axis=0)
            values = xp.take(table, band.columns, axis=0)[:, : band.numbers.shape[0], :]
            tables.append(xp.reshape(xp.permute_dims(values, (1, 0, 2)), (-1, n_pieces)))
        pieces = arrays.like(np.arange(n_pieces)[:, None, None], scores)
        rivals = (pieces[each:, 0, :] + label * each) % n_pieces
        sides = pieces // each == label, xp.astype(pieces == rivals, xp.float64)
        costs = tuple(cost[:, :, None, :] for cost in reach.costs(cells, bins))
        return cls(Sides(scores.mT[:, None, :], fixed.mT[:, None, :], *sides, costs), tables, reach)

    def _weights(self, scores: Array) -> Array:
        """Return the softmax of each row's own pieces."""
        xp = namespace(scores)
        scores = xp.where(self.rows.own, scores, -math.inf)
        shares = xp.exp(scores - xp.max(scores, axis=0))
        return shares / xp.sum(shares, axis=0)

    def _gaps(self, weights: Array) -> Gaps:
        """Apply Jensen's inequality, which makes each gap additive over the columns."""
        xp, rows = namespace(weights), self.rows
        entropy = -xp.sum(weights * xp.log(xp.maximum(weights, 1e-300)), axis=0)
        factors = weights - rows.against
        clean, fixed = (
            xp.sum(factors * part, axis=0) + entropy for part in (rows.scores, rows.fixed)
        )
        flat, n_rivals = xp.reshape(factors, (factors.shape[0], -1)), factors.shape[1]
        shapes = ((*cost.shape[:2], n_rivals, -1) for cost in rows.costs)
        return Gaps(
            clean,
            fixed,
            [xp.reshape(xp.matmul(t, flat), s) for t, s in zip(self.tables, shapes, strict=True)],
        )

    def _barriers(self, budget: Array | float) -> list[Array]:
        """Bar each bin that alone costs more than `budget`."""
        xp = namespace(self.rows.fixed)
        return [xp.astype(cost > budget, xp.float64) * 1e300 for cost in self.rows.costs]

    def _prices(self, cap: float) -> list[Array]:
        """Return the share of a joint budget `cap` that each bin takes."""
        xp, norm = namespace(self.rows.fixed), self.reach.threat.norm
        return [xp.minimum(cost / cap, 1.0) ** (norm or 1) for cost in self.rows.costs]

    def _drops(self, gaps: Gaps) -> Array:
        """Return what each column can take off each gap, the largest first."""
        xp = namespace(gaps.fixed)
        parts = zip(gaps.terms, self._barriers(1.0), self._barriers(0.0), strict=True)
        drops = [
            xp.min(term + free, axis=0) - xp.min(term + held, axis=0) for term, free, held in parts
        ]
        return xp.sort(xp.concat(drops), axis=0)

    def _tuned(self, cap: float) -> Gaps:
        """Find weights that suit a budget. Any give a valid bound, so this is only a search."""
        xp, rows, threat = namespace(self.rows.fixed), self.rows, self.reach.threat
        weights = self._weights(rows.scores) + 0 * rows.against
        if rows.against.shape[0] - rows.against.shape[1] == 1:  # a class has one piece
            return self._gaps(weights)
        # A slight preference for cheaper bins leaves one worst bin in each column.
        barriers = [
            barrier + 1e-9 * xp.minimum(cost, cap) + 1e-11 * band.like(cost).order
            for barrier, cost, band in zip(
                self._barriers(cap), rows.costs, self.reach.bands, strict=True
            )
        ]
        is_joint = threat.norm <= 2 and not threat.is_relative
        prices = self._prices(cap) if is_joint else []
        best, most = weights, -math.inf + weights[0, ...]
        for turn in range(_ROUNDS if rows.against.shape[1] <= 16 else 2):
            gaps, penalties, multiplier = self._gaps(weights), barriers, 0.0
            if is_joint:
                multiplier = self._multiplier(gaps, cap, barriers, prices)
                penalties = [b + multiplier * p for b, p in zip(barriers, prices, strict=True)]
            value, moved = gaps.fixed - multiplier, rows.fixed
            for term, penalty, table in zip(gaps.terms, penalties, self.tables, strict=True):
                least = xp.min(total := term + penalty, axis=0)
                worst = xp.reshape(xp.astype(total == least, xp.float64), (table.shape[0], -1))
                added = xp.reshape(xp.matmul(table.mT, worst), (*weights.shape[:2], -1))
                value, moved = value + xp.sum(least, axis=0), moved + added
            best, most = xp.where(value > most, weights, best), xp.maximum(value, most)
            weights = weights + (self._weights(moved) - weights) / (turn + 2)
        return self._gaps(best)

    def _multiplier(
        self, gaps: Gaps, cap: float, barriers: list[Array], prices: list[Array]
    ) -> Array:
        """Guess the price of the budget at which the attacker spends about all of it."""
        xp = namespace(gaps.fixed)
        if self.reach.threat.norm == 0:
            drops, count = self._drops(gaps), int(cap)
            if count >= self.reach.n_columns:
                return 0 * gaps.fixed
            return -cap * (drops[count - 1, ...] + drops[count, ...]) / 2
        starts, slopes = self._lines(gaps, barriers, prices, 2.5, ())
        best = xp.argmin(slopes - starts, axis=0)[None, ...]
        return xp.take_along_axis(slopes, best, axis=0)[0, ...]

    def _lines(
        self,
        gaps: Gaps,
        barriers: list[Array],
        prices: list[Array],
        ratio: float,
        more: tuple[float, ...],
    ) -> tuple[Array, Array]:
        """Return lines ``start - slope * spent`` under the least gaps, where the cap spends 1."""
        xp, starts = namespace(gaps.fixed), [gaps.least(barriers)]
        barred = gaps._replace(terms=[t + b for t, b in zip(gaps.terms, barriers, strict=True)])
        # The best multiplier is a share of what the attacker would gain if only the cap held.
        gain = xp.maximum(gaps.clean - starts[0], 0.0)
        smallest = 0.5 / self.reach.n_columns ** (1 / self.reach.threat.norm)
        shares = np.geomspace(smallest, 0.6, math.ceil(math.log(0.6 / smallest, ratio)) + 1)
        slopes = [share * gain for share in [0.0, *shares.tolist(), *more]]
        starts += [barred.least([slope * price for price in prices]) for slope in slopes[1:]]
        return xp.stack(starts), xp.stack(slopes)

    def radius(self, n_groups: int, slack: float) -> Array:
        """Return the largest budget found at which a row leads each group of rivals by `slack`."""
        xp, threat = namespace(self.rows.fixed), self.reach.threat
        zero, epsilon = xp.zeros_like(self.rows.fixed[0, 0, :]), threat.epsilon or 1.0

        def holds(gaps: Array) -> Array:
            grouped = xp.reshape(-gaps, (n_groups, self.rows.against.shape[1] // n_groups, -1))
            return xp.max(log_sum_exp(grouped, 1), axis=0) < -slack

        if not self.tables:
            clean = self._gaps(self._weights(self.rows.scores)).clean
            return xp.where(holds(clean), zero + threat.largest_radius, 0.0)
        if 0 < threat.norm <= 2 and not threat.is_relative:
            return self._joint_radius(holds, [epsilon * cap for cap in _CAPS])
        if threat.norm == 0 and not threat.is_relative:
            gaps, count = self._tuned(max(epsilon // 1, 1.0)), self.reach.n_columns
            steps = xp.permute_dims(
                gaps.clean + xp.cumulative_sum(self._drops(gaps), axis=0), (1, 0, 2)
            )
            held = xp.reshape(holds(xp.reshape(steps, (steps.shape[0], -1))), (count, -1))
            return threat.whole_budget(xp.sum(xp.astype(held, xp.float64), axis=0), count)
        # From 0 to 1, a share stands for every budget, and its first try for epsilon itself.
        gaps = self._tuned(epsilon)
        share = _bisect(lambda s: holds(gaps.least(self._barriers(epsilon * (s / (1 - s))))), zero)
        return epsilon * (share / (1 - share))

    def _joint_radius(
        self, holds: Callable[[Array], Array], caps: list[float], gaps: Gaps | None = None
    ) -> Array:
        """Prove up to the first cap, and for the rows that reach it, up to the next."""
        xp, (cap, *later) = namespace(self.rows.fixed), caps
        gaps = gaps or self._tuned(cap)
        # The last multipliers serve budgets well under the cap.
        starts, slopes = self._lines(
            gaps, self._barriers(cap), self._prices(cap), _RATIO, (1.5, 6.0)
        )

        def holds_at(share: Array) -> Array:
            return holds(xp.max(starts - slopes * share**self.reach.threat.norm, axis=0))

        zero = xp.zeros_like(gaps.fixed[0, :])
        is_full = holds_at(zero + 1)
        radius = cap * xp.where(is_full, 1.0, _bisect(holds_at, zero))

        def further(rows: Sides, clean: Array, fixed: Array, *terms: Array) -> Array:
            found = self._replace(rows=rows)._joint_radius(
                holds, later, Gaps(clean, fixed, list(terms))
            )
            return xp.maximum(found, cap)

        parts = self.rows, *gaps[:2], *gaps.terms
        return arrays.updated(radius, is_full, further, *parts, axis=-1) if later else radius


def _bisect(holds: Callable[[Array], Array], zero: Array) -> Array:
    """Return the largest share of 1 that was tried and held, or 0."""
    share, xp = zero, namespace(zero)
    for turn in range(1, _BISECTIONS + 1):
        share = xp.where(holds(share + 0.5**turn), share + 0.5**turn, share)
    return share
