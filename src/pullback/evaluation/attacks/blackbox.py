"""Searches that need no gradient: along lines to other classes, on scores, and on labels alone."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.victims import Lens

BROOD = 32  # candidates for each row in a step
STARTS = 12


def towards(search: Search, rows: Tensor, pool: Tensor, pool_labels: Tensor) -> Tensor:
    """Head for near `pool` cells of other classes, and return the changes that would reach them.

    The result is shaped (n_rows, STARTS, width). Each class's nearest comes before any second.
    """
    moves = search.moves
    here, there = (
        moves.scale.apply(cells).nan_to_num(0.0, 0.0, 0.0)[:, moves.schema.numeric]
        for cells in (moves.cells[rows], pool)
    )
    distances = torch.cdist(here, there).masked_fill(search.y[rows, None] == pool_labels, torch.inf)
    classes = pool_labels.expand_as(distances)
    least = distances.new_full((len(rows), int(pool_labels.max()) + 1), torch.inf)
    least = least.scatter_reduce(1, classes, distances, "amin").gather(1, classes)
    order = (
        distances.where(distances > least, distances / 2)
        .topk(min(STARTS, len(pool)), largest=False)
        .indices
    )
    each = rows.repeat_interleave(order.shape[1])
    changes = moves.bounded(each, moves.change(each, pool[order.flatten()])).view(*order.shape, -1)
    for change in changes.unbind(1):
        live = search.harm[rows] < 2
        search.submit(rows[live], change[live])
    return changes


def _mutate(search: Search, rows: Tensor, change: Tensor) -> Tensor:
    moves, free, (n, width) = search.moves, search.moves.movable[rows], change.shape
    # From about one column to all of them, and from the whole budget to a thirtieth of it.
    share = free.sum(1, keepdim=True).clamp(min=1) ** -search.uniform(n, 1).sqrt()
    lots = search.uniform(n, width).masked_fill(~free, 2)
    chosen = (lots < share) | (lots == lots.amin(1, keepdim=True))
    size = moves.epsilon * 30 ** -search.uniform(n, 1).square()
    jump = moves.steepest(search.noise(n) * chosen)
    if moves.norm > 2:
        return moves.project(rows, change + 2 * size * jump)
    # A tree ignores most of a change, so taking some back frees budget for where it counts.
    kept = search.uniform(n, width) >= 0.3 * search.uniform(n, 1).square()
    shrunk = 0.3 * search.uniform(n, width) * (search.uniform(n, 1) < 0.3)
    change = change * kept * (1 - shrunk)
    # Half the jumps spend only what is left, and so do not undo the splits already crossed.
    left = (moves.epsilon**moves.norm - moves.length(change)[:, None] ** moves.norm).clamp(
        min=0
    ) ** (1 / moves.norm)
    size = size.minimum(left).where(search.uniform(n, 1) < 0.5, size)
    return moves.project(rows, change + size * jump)


def evolve(search: Search, lens: Lens, rows: Tensor, steps: int, until: float = 2) -> None:
    """Keep the best of each brood of mutations, until a row's harm reaches `until`."""
    moves = search.moves
    parent = moves.cells.new_zeros(len(rows), moves.cells.shape[1])
    top = parent.new_full((len(rows),), -torch.inf)
    for step in range(steps):
        each = rows.repeat_interleave(BROOD)
        cells = moves.record(each, _mutate(search, each, parent.repeat_interleave(BROOD, 0)))
        terms = search.look(lens, cells).terms(search.y[each])
        score = terms.amin(1).where((terms > 0).all(1), terms.clamp(max=0).sum(1))
        score = score.masked_fill(~moves.is_valid(each, cells), -torch.inf)
        change, broods = moves.change(each, cells), score.view(-1, BROOD)
        # Among like scores the shorter change wins, since it leaves more to spend.
        spent = (moves.length(change) / moves.epsilon).square().view(-1, BROOD)
        price = 0.05 * (1 - step / steps) * broods.nan_to_num(neginf=0.0).std(1, keepdim=True)
        pick = (broods - (price * (moves.norm <= 2) + 1e-12) * spent).argmax(1)
        pick += BROOD * torch.arange(len(rows), device=rows.device)
        better = score[pick] >= top
        top, parent = score[pick].where(better, top), change[pick].where(better[:, None], parent)
        fooled = better & (top > 0) if step < steps - 1 else top.isfinite()
        search.submit(rows[fooled], parent[fooled])
        live = search.harm[rows] < until
        rows, parent, top = rows[live], parent[live], top[live]
        if not len(rows):
            break


def walk(search: Search, rows: Tensor, starts: Tensor, steps: int) -> None:
    """Follow the decision boundary towards each row, seeing only labels and flags.

    `starts` holds changes of any length, shaped (n_rows, n_starts, width). A row for which none of
    them fools the model is left as it is.
    """
    moves = search.moves

    def fools(rows: Tensor, changes: Tensor) -> Tensor:
        each = rows.repeat_interleave(changes.shape[1])
        cells = moves.moved(each, moves.bounded(each, changes.flatten(0, 1)))
        return (search.assess(each, cells) == 2).view(changes.shape[:2])

    def shorten(rows: Tensor, changes: Tensor, low: float, rounds: int) -> Tensor:
        inside = changes.new_full((*changes.shape[:2], 1), low)
        outside = torch.ones_like(inside)
        for _ in range(rounds):
            middle = (inside + outside) / 2
            wrong = fools(rows, middle * changes)[:, :, None]
            inside, outside = inside.where(wrong, middle), middle.where(wrong, outside)
        return outside * changes

    def shortest(changes: Tensor, wrong: Tensor) -> Tensor:
        pick = moves.length(changes).masked_fill(~wrong, torch.inf).argmin(1)
        return changes[torch.arange(len(pick), device=pick.device), pick]

    wrong = fools(rows, starts)
    found = wrong.any(1)
    if not found.any():
        return
    rows = rows[found]
    change = shortest(shorten(rows, starts[found], 0, 5), wrong[found])
    normal = torch.zeros_like(change)
    blends = change.new_tensor([1, 0.6, 0.35, 0.2, 0.1])[:, None, None]
    cuts = change.new_tensor([0.6, 0.8, 0.92, 0.98])[:, None]
    for step in range(steps):
        change = shorten(rows, change[:, None], 0.6, 6)[:, 0]
        length = moves.length(change)
        search.submit(rows, change)
        # A row whose boundary stays far past the budget is not worth more queries.
        live = (search.harm[rows] < 2) & (length < moves.epsilon * (1.15 + 8 * 0.65**step))
        rows, change, normal, length = rows[live], change[live], normal[live], length[live]
        if not len(rows):
            return
        probes = normalize(search.noise(len(rows), 4 * BROOD) * moves.movable[rows, None], dim=2)
        votes = fools(
            rows, change[:, None] + 0.25 * change.norm(dim=1)[:, None, None] * probes
        ).double()
        normal = 0.6 * normal + normalize(
            ((votes - votes.mean(1, keepdim=True))[:, :, None] * probes).sum(1)
        )
        ideal = moves.steepest(moves.unblocked(rows, change, normal)) * length[:, None]
        turned = (1 - blends) * change[:, None, None] + blends * ideal[:, None, None]
        turned = (
            turned / moves.length(turned).clamp(min=1e-300)[..., None] * length[:, None, None, None]
        )
        options = torch.cat([change[:, None], (turned * cuts).flatten(1, 2)], 1)
        wrong = fools(rows, options)
        wrong[:, 0] = True
        change = moves.bounded(rows, shortest(options, wrong))
    search.submit(rows, change)
