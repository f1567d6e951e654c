"""Projected ascent on the margin, with a gradient from autograd or from finite differences."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.victims import Lens

# From rows, their changes and their targets, to the terms of `Scores` and a gradient for each.
Slopes = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
_DIRECTIONS = 64


def autograd(search: Search, lens: Lens) -> Slopes:
    """Differentiate `lens`. A term that has no gradient gets zeros."""

    def slopes(rows: Tensor, change: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            change = change.detach().requires_grad_()
            terms = search.look(lens, search.moves.moved(rows, change)).terms(
                search.y[rows], target
            )
            gradients = change.new_zeros(*terms.shape, change.shape[1])
            for i, term in enumerate(terms.unbind(1) if terms.requires_grad else ()):
                gradients[:, i] = torch.autograd.grad(
                    term.sum(), change, retain_graph=True, materialize_grads=True
                )[0]
        return terms.detach(), gradients.nan_to_num(0.0, 0.0, 0.0)

    return slopes


def differences(search: Search, lens: Lens) -> Slopes:
    """Estimate the gradient by central differences that are wide enough to span steps and noise."""
    moves = search.moves

    def slopes(rows: Tensor, change: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor]:
        free = moves.movable[rows].any(0)
        if free.sum() <= _DIRECTIONS:
            axes = torch.eye(len(free), dtype=change.dtype, device=change.device)[free]
        else:
            axes = torch.nn.functional.normalize(search.noise(_DIRECTIONS) * free)
        width = (
            moves.epsilon * (0.25 + 0.4 * float(search.uniform(1))) / moves.length(axes)[:, None]
        )
        offsets = torch.cat([axes.new_zeros(1, len(free)), width * axes, -width * axes])
        each = rows.repeat_interleave(len(offsets))
        probes = moves.bounded(each, (change[:, None] + offsets).flatten(0, 1))
        aims = None if target is None else target.repeat_interleave(len(offsets))
        terms = search.look(lens, moves.moved(each, probes)).terms(search.y[each], aims)
        terms = terms.view(len(rows), len(offsets), -1)
        ahead, behind = terms[:, 1:].chunk(2, 1)
        return terms[:, 0], (ahead - behind).mT @ (axes / (2 * width))

    return slopes


def _combine(terms: Tensor, gradients: Tensor, spare: float) -> tuple[Tensor, Tensor]:
    """Add unlike terms up as distances to their goals. One that is met by `spare` stops pulling."""
    if terms.shape[1] == 1:
        return terms[:, 0], gradients[:, 0]
    norms = gradients.norm(dim=2)
    norms = norms.where(norms > 0, 1.0)
    gaps = (terms / norms).clamp(max=spare)
    return gaps.sum(1), (((gaps < spare) / norms)[:, :, None] * gradients).sum(1)


def ascend(
    search: Search,
    slopes: Slopes,
    rows: Tensor,
    steps: int,
    target: Tensor | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Climb the margin of `target`, or of the best wrong class, and return each row's best score.

    The first step spans the budget, so one step is FGSM. Steps then shrink, and faster for a row
    that stops improving. A row drops out once it is broken.
    """
    moves = search.moves
    change = moves.project(
        rows, moves.cells.new_zeros(len(rows), moves.cells.shape[1]) if start is None else start
    )
    best, top = change.clone(), change.new_full((len(rows),), -torch.inf)
    heading, pace = torch.zeros_like(change), change.new_ones(len(rows))
    live = torch.arange(len(rows), device=rows.device)
    for step in range(steps + 1):
        here = rows[live]
        terms, gradients = slopes(here, change[live], None if target is None else target[live])
        score, gradient = _combine(terms, gradients, 0.03 * moves.epsilon)
        better = score > top[live]
        top[live[better]], best[live[better]] = score[better], change[live[better]]
        pace[live[~better]] *= 0.8
        fooled = live[(terms > 0).all(1)]
        search.submit(rows[fooled], change[fooled])

        direction = moves.unblocked(here, change[live], gradient)
        heading[live] = torch.nn.functional.normalize(direction, eps=1e-300) + 0.4 * heading[live]
        size = moves.epsilon * (1.5 if step == 0 else 1.05 - step / steps) * pace[live, None]
        change[live] = moves.project(here, change[live] + size * moves.steepest(heading[live]))
        live = live[search.harm[here] < 2]
        if not len(live):
            break
    # The scores may not be the model's own, so its best point gets a real verdict in any case.
    search.submit(rows[live], best[live])
    return top


def rank_targets(search: Search, lens: Lens, rows: Tensor) -> Tensor:
    """Order each row's wrong classes by their scores, shaped (n_rows, n_classes - 1)."""
    logits = search.look(lens, search.moves.cells[rows]).logits[0].nan_to_num(0.0)
    return logits.scatter(1, search.y[rows, None], -torch.inf).argsort(1, descending=True)[:, :-1]


def targeted(
    search: Search,
    lens: Lens,
    slopes: Slopes,
    rows: Tensor,
    targets: int,
    steps: int,
    restarts: int,
) -> None:
    """Aim at each of the likeliest wrong classes, then restart towards the best of them.

    After the given number of `restarts`, more follow for as long as they keep breaking rows.
    """
    ranked = rank_targets(search, lens, rows)[:, :targets]
    tops = search.harm.new_full(ranked.shape, -torch.inf)
    for turn, target in enumerate(ranked.T):
        if (live := search.harm[rows] < 2).any():
            tops[live, turn] = ascend(search, slopes, rows[live], search.steps(steps), target[live])
    target, idle = ranked.gather(1, tops.argmax(1, keepdim=True))[:, 0], 0
    for _ in range(6 * restarts):
        live = search.harm[rows] < 2
        if idle == restarts or not live.any():
            break
        start = _from_outside(search, slopes, rows[live], target[live])
        ascend(search, slopes, rows[live], search.steps(steps), target[live], start)
        idle = idle + 1 if (search.harm[rows[live]] == 2).double().mean() < 0.002 else 0


def _from_outside(search: Search, slopes: Slopes, rows: Tensor, target: Tensor) -> Tensor:
    """Find a random start by climbing past the budget first, where other basins show."""
    moves = search.moves
    reach = moves.epsilon * (1 + 2.5 * search.uniform(len(rows), 1))
    change = moves.steepest(search.noise(len(rows)))
    for _ in range(3):
        change = moves.bounded(
            rows, reach * change / moves.length(change).clamp(min=1e-300)[:, None]
        )
        gradient = _combine(*slopes(rows, change, target), moves.epsilon)[1]
        change = change + reach * moves.steepest(moves.unblocked(rows, change, gradient))
    return change
