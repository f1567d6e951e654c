"""The attacker's best bins against each rival piece, found quickly enough to train on.

This only steers the fit. What is proved comes from ``core.mixture_proof``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from pullback.core.arrays import in_blocks
from pullback.core.reach import Reach

_ROUNDS = 2  # of weights; more proved no more rows
_FULL = 250  # a byte's value for a bin that costs the whole budget


def _compiled(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written to
        return numba.njit(**options)(function)


class Attack:
    """What each bin costs each of some rows, as a share of the budget."""

    def __init__(self, reach: Reach, cells: np.ndarray, bins: np.ndarray) -> None:
        threat = reach.threat
        self._norm = math.inf if threat.is_relative else threat.norm
        self.epsilon, self._bins = threat.epsilon, bins
        self._columns = np.concatenate([band.columns for band in reach.bands])
        sizes = [len(band.numbers) for band in reach.bands for _ in band.columns]
        self._starts = np.cumsum([0, *sizes])

        def as_bytes(cells: np.ndarray, bins: np.ndarray) -> np.ndarray:
            lines = [cost.T.reshape(len(cells), -1) for cost in reach.costs(cells, bins)]
            shares = np.concatenate(lines, axis=1) / (self.epsilon if self._norm else 1)
            return np.ceil(np.minimum(_FULL * shares, 255)).astype(np.uint8)

        with np.errstate(all="ignore"):
            self._costs = in_blocks(as_bytes, (cells, bins), 4 * reach.n_bins, at_least=64)

    def gaps(
        self,
        table: Tensor,
        scores: Tensor,
        rows: Tensor,
        own: Tensor,
        rivals: Tensor,
        share: float,
    ) -> Tensor:
        """Bound each row's gap to each of its `rivals` under a `share` of the budget.

        `own` and `rivals` hold pieces' numbers, a line for each row. So does the result.
        """
        bins = self._bins[rows.numpy()][:, self._columns].astype(np.int64, order="C")
        places, ours = (self._columns, bins, own.numpy(), rivals.numpy()), scores.gather(1, own)
        budget = float(share if self._norm else share * self.epsilon)
        prices = self._costs[rows.numpy()], self._starts, float(self._norm), budget
        changes, weights, worst = _search(
            table.detach().numpy(), ours.detach().numpy(), *places, *prices
        )
        w = torch.from_numpy(weights)
        lower = (w * ours[:, None] - w.xlogy(w)).sum(2)
        changes = _Changes.apply(table, changes, (*places, weights, worst))
        return lower + changes - scores.gather(1, rivals)


class _Changes(torch.autograd.Function):
    """Gives `_search`'s changes the gradient that they have with its bins and weights held."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, changes: np.ndarray, found: tuple[Any, ...]) -> Tensor:
        ctx.shape, ctx.found = table.shape, found
        return torch.from_numpy(changes)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradient = np.zeros(ctx.shape, np.float32)
        _spread(gradient, slopes.contiguous().numpy(), *ctx.found)
        return torch.from_numpy(gradient), None, None


@_compiled
def _search(
    table: Any,
    scores: Any,
    columns: Any,
    bins: Any,
    own: Any,
    rivals: Any,
    costs: Any,
    starts: Any,
    norm: float,
    budget: float,
) -> tuple[Any, Any, Any]:
    """For each row and rival: the gap's change, the own pieces' weights, and the worst bins."""
    n, n_own = own.shape
    n_rivals, width, size = rivals.shape[1], len(columns), starts[-1]
    changes, weights = (
        np.zeros((n, n_rivals), np.float32),
        np.zeros((n, n_rivals, n_own), np.float32),
    )
    worst = np.full((n, n_rivals, width), -1, np.int8)
    # For each bin within reach: what it adds to each piece, its price, its column and its number.
    adds, prices = np.empty((n_own + n_rivals, size), np.float32), np.empty(size, np.float32)
    owners, numbers = np.empty(size, np.int32), np.empty(size, np.int8)
    terms, useful, chosen = (
        np.empty(size, np.float32),
        np.empty(size, np.int32),
        np.empty(width, np.int32),
    )
    w, moved, most = (
        np.empty(n_own, np.float32),
        np.empty(n_own, np.float32),
        _FULL * (budget if norm else 1.0),
    )
    pieces = np.empty(n_own + n_rivals, np.int64)
    for row in range(n):
        count = 0
        pieces[:n_own], pieces[n_own:] = own[row], rivals[row]
        for i in range(width):
            column, now, last = columns[i], bins[row, i], starts[i + 1] - starts[i] - 1
            for turn in range(last if now <= last else 0):
                b = now - 1 - turn if turn < now else turn + 1  # outwards, down and then up
                price = costs[row, starts[i] + b] / most
                if price <= 1:
                    for j in range(len(pieces)):
                        adds[j, count] = table[column, b, pieces[j]] - table[column, now, pieces[j]]
                    prices[count], owners[count], numbers[count] = (
                        price * price if norm == 2 else price,
                        i,
                        b,
                    )
                    count += 1
        for r in range(n_rivals):
            best, multiplier = -np.inf, 0.0
            moved[:] = scores[row]
            for turn in range(_ROUNDS):
                # Move the weights towards those of the last worst point, by less each time.
                top, total, value = moved.max(), 0.0, 0.0
                for j in range(n_own):
                    moved[j] = math.exp(max(moved[j] - top, -30.0))
                    total += moved[j]
                for s in range(count):
                    terms[s] = -adds[n_own + r, s]
                for j in range(n_own):
                    w[j] = (
                        moved[j] / total
                        if turn == 0
                        else w[j] + (moved[j] / total - w[j]) / (turn + 1)
                    )
                    value += w[j] * (scores[row, j] - math.log(w[j]))
                    for s in range(count):
                        terms[s] += w[j] * adds[j, s]
                change, n_chosen, multiplier = _attack(
                    terms[:count], prices, owners, useful, chosen, norm, budget, multiplier
                )
                if value + change > best:
                    best, changes[row, r] = value + change, change
                    weights[row, r], worst[row, r] = w, -1
                    for s in chosen[:n_chosen]:
                        worst[row, r, owners[s]] = numbers[s]
                for j in range(n_own):
                    moved[j] = scores[row, j]
                    for s in chosen[:n_chosen]:
                        moved[j] += adds[j, s]
    return changes, weights, worst


@_compiled
def _attack(
    terms: Any,
    prices: Any,
    owners: Any,
    useful: Any,
    chosen: Any,
    norm: float,
    budget: float,
    multiplier: float,
) -> tuple[float, int, float]:
    """Fill `chosen` with up to one bin a column; return the change, their count, a multiplier."""
    count, owner, least, price = 0, -1, 0.0, 0.0
    for s in range(len(terms)):  # a bin is of no use if a cheaper one gains as much
        if owners[s] != owner or prices[s] < price:
            owner, least = owners[s], 0.0
        price = prices[s]
        useful[count] = s
        count += terms[s] < least
        least = min(least, terms[s])
    is_joint, step = 0 < norm <= 2, 1.4 if multiplier else 3.0
    for turn in range((3 if multiplier else 6) if is_joint else 1):
        change, spent, n_chosen, owner, least = -multiplier, 0.0, 0, -1, 0.0
        for s in useful[:count]:
            value = terms[s] + multiplier * prices[s]
            if owners[s] != owner and value < 0:
                owner, least, n_chosen = owners[s], 0.0, n_chosen + 1
            if owners[s] == owner and value < least:
                change, least, chosen[n_chosen - 1] = change + value - least, value, s
        for s in chosen[:n_chosen]:
            spent += prices[s]
        if not is_joint or (spent <= 1 and not multiplier):
            break
        # Bisect on the multiplier's logarithm, by what the attacker spends.
        step = math.sqrt(step) if turn > 1 else step
        multiplier = multiplier * (step if spent > 1 else 1 / step) or -change * (
            0.15 if norm == 2 else 0.08
        )
    if norm == 0:  # keep the best columns, and part of the next
        change, kept = 0.0, min(math.ceil(budget), n_chosen)
        for k in range(kept):
            for other in range(k + 1, n_chosen):
                if terms[chosen[other]] < terms[chosen[k]]:
                    chosen[k], chosen[other] = chosen[other], chosen[k]
            change += min(budget - k, 1) * terms[chosen[k]]
        n_chosen = kept
    return change, n_chosen, multiplier


@_compiled
def _spread(
    gradient: Any,
    slopes: Any,
    columns: Any,
    bins: Any,
    own: Any,
    rivals: Any,
    weights: Any,
    worst: Any,
) -> None:
    """Add each gap's slope to the terms that its change is made of."""
    for row in range(len(slopes)):
        for r in range(slopes.shape[1]):
            slope, rival = slopes[row, r], rivals[row, r]
            for i in range(len(columns) if abs(slope) > 1e-7 else 0):
                column, now, b = columns[i], bins[row, i], worst[row, r, i]
                if b >= 0:
                    gradient[column, b, rival] -= slope
                    gradient[column, now, rival] += slope
                    for j in range(own.shape[1]):
                        gradient[column, b, own[row, j]] += slope * weights[row, r, j]
                        gradient[column, now, own[row, j]] -= slope * weights[row, r, j]
