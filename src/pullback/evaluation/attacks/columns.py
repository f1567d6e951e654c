"""Try new values for one column at a time. It suits steps, categories and counts of columns."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.victims import Lens

_VALUES = 8  # for each column in a round
_COLUMNS = 96  # in a round
_ROUNDS = 10


def climb(search: Search, lens: Lens, rows: Tensor) -> None:
    """In each round, score single changes, and take as many of the best as help together."""
    moves = search.moves
    free = moves.movable | moves.switching
    rows = rows[free[rows].any(1)]
    columns = free[rows].any(0).nonzero()[:, 0]
    for batch in search.batches(rows, _VALUES * min(len(columns), _COLUMNS) or 1):
        cells = moves.cells[batch]
        for _ in range(search.steps(_ROUNDS)):
            some = columns[search.uniform(len(columns)).argsort()[:_COLUMNS]]
            cells = _round(search, lens, batch, cells, some)
            search.submit_cells(batch, cells)
            live = search.harm[batch] < 2
            batch, cells = batch[live], cells[live]
            if not len(batch):
                break


def _score(search: Search, lens: Lens, rows: Tensor, cells: Tensor) -> Tensor:
    """Score candidates shaped (n_rows, n_tried, width). Above 0, they fool the model."""
    each = rows.repeat_interleave(cells.shape[1])
    terms = search.look(lens, cells.flatten(0, 1)).terms(search.y[each])
    score = terms.amin(1).where((terms > 0).all(1), terms.clamp(max=0).sum(1))
    return score.view(cells.shape[:2])


def _values(search: Search, rows: Tensor, columns: Tensor) -> Tensor:
    """Draw allowed values, shaped (n_rows, _VALUES, n_columns): both ends, and some between."""
    moves, n = search.moves, len(rows)
    each, start = rows.repeat_interleave(_VALUES), moves.cells[rows].repeat_interleave(_VALUES, 0)
    turn = torch.arange(n * _VALUES, device=rows.device)[:, None] % _VALUES
    size = search.uniform(*start.shape).square().where(turn > 1, 1.0) * (2 * (turn % 2) - 1)
    others = moves.cells[(search.uniform(len(each)) * len(moves.cells)).long()].nan_to_num(0, 0, 0)
    if moves.norm == 0:  # any value will do, and those of other rows are in the model's range
        low, high = moves.cells.nan_to_num(0, 0, 0).aminmax(dim=0)
        values = others.where(turn > 3, start + size * (high - low + 1))
    else:
        values = moves.moved(each, moves.bounded(each, size * moves.epsilon * (1 - 1e-9)))
    whole = start + (values - start + 1e-7 * size.sign()).trunc()
    whole = whole.clamp(moves.low[each].ceil(), moves.high[each].floor())
    values = whole.where(moves.integer, values.clamp(moves.low[each], moves.high[each]))
    values = values.where(
        ~moves.switching[each], (1 - start).clamp(moves.low[each], moves.high[each])
    )
    for column, targets in moves.threat.limits.targets.items():
        known = start.new_tensor(np.flatnonzero(targets))
        known = known[search.uniform(len(known)).argsort()]
        values[:, column] = known[turn[:, 0] % len(known)] if len(known) else start[:, column]
    values = values.where((moves.movable | moves.switching)[each], start)
    return moves.in_precision(each, values).view(n, _VALUES, -1)[:, :, columns]


def _round(search: Search, lens: Lens, rows: Tensor, cells: Tensor, columns: Tensor) -> Tensor:
    moves, n, m = search.moves, len(rows), len(columns)
    values, at = _values(search, rows, columns), torch.arange(m, device=rows.device)
    # A joint budget also has to know what each change that is already made is worth.
    values = torch.cat([moves.cells[rows][:, None, columns], cells[:, None, columns], values], 1)
    tried = cells[:, None, None].repeat(1, values.shape[1], m, 1)
    tried[:, :, at, columns] = values
    scores = _score(search, lens, rows, tried.flatten(1, 2)).view_as(values)
    gains, whole = scores - scores[:, :1], cells[:, None].repeat(1, values.shape[1], 1)
    whole[:, :, columns] = values
    each = rows.repeat_interleave(values.shape[1])
    sizes = moves.change(each, whole.flatten(0, 1)).view_as(whole)[:, :, columns].abs()
    prices = (
        (sizes > 0).double() if moves.norm == 0 else (sizes / moves.epsilon) ** min(moves.norm, 2)
    )
    # From the best gain alone to the best for its price, and from one column to all of them.
    options, counts = [cells], sorted({min(count, m) for count in (1, 2, 3, 5, 8, 16, m)})
    for weight in (0, 0.1, 0.25, 0.5, 0.9) if 0 < moves.norm <= 2 else (1e-9,):
        worth, pick = (gains - weight * gains.amax((1, 2), True) * prices).max(1)
        best, base = values.gather(1, pick[:, None])[:, 0], values[:, 0]
        if moves.norm == math.inf:
            worth, base = (scores - scores[:, 1:2]).amax(1), values[:, 1]
        rank = (-worth).argsort(1).argsort(1)
        for count in counts if moves.norm else [int(moves.epsilon)]:
            option = cells.clone()
            option[:, columns] = best.where((rank < count) & (worth > 0), base)
            options.append(option)
    single = values.flatten(1).gather(1, top := scores.flatten(1).argmax(1, True))
    options.append(cells.scatter(1, columns[top % m], single))
    joined = torch.stack(options, 1)
    allowed = moves.allows(rows.repeat_interleave(len(options)), joined.flatten(0, 1)).view(n, -1)
    pick = _score(search, lens, rows, joined).masked_fill(~allowed, -torch.inf).argmax(1)
    return joined[torch.arange(n, device=rows.device), pick]
