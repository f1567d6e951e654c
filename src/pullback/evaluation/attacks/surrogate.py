"""A smooth copy of a model near the rows, whose gradients stand in for the model's."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.victims import Lens, Scores
from pullback.evaluation.network import Network

_QUERIES = 20_000


def distil(search: Search, rows: Tensor) -> Lens:
    """Train a small network on the model's answers around `rows`, and towards other rows."""
    moves, generator, device = search.moves, search.generator, rows.device
    n = min(search.steps(_QUERIES), 200 * len(rows))
    each = rows.repeat(math.ceil(n / len(rows)))[:n]
    others = torch.randint(len(search.y), (n,), generator=generator, device=device)
    change = 0.7 * search.uniform(n, 1) * moves.change(each, moves.cells[others])
    change += 2 * moves.epsilon * search.uniform(n, 1) * moves.steepest(search.noise(n))
    cells = moves.moved(each, moves.bounded(each, change))
    parts = [
        search.look(search.victim.whole, cells[part]).logits[-1]
        for part in search.batches(torch.arange(n, device=device))
    ]
    labels = torch.cat(parts).nan_to_num(0.0).softmax(1).float()

    def plain(cells: Tensor) -> Tensor:
        return moves.scale.apply(cells.nan_to_num(0.0, 0.0, 0.0))

    x, n_classes, steps = plain(cells), labels.shape[1], search.steps(600)
    network = Network(x, x.std(0).clamp(min=1e-12), labels, n_classes, steps, 0.01, generator)
    return lambda cells: Scores([network(plain(cells)).double()])
