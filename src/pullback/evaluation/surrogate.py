"""A smooth copy of a model near the rows, whose gradients stand in for the model's."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, silu

from pullback.evaluation.search import Search
from pullback.evaluation.victims import Lens, Scores

_QUERIES = 20_000
_WIDTH = 128


def distil(search: Search, rows: Tensor) -> Lens:
    """Train a small network on the model's answers around `rows`, and towards other rows."""
    threat, generator, device = search.threat, search.generator, rows.device
    n = min(search.steps(_QUERIES), 200 * len(rows))
    each = rows.repeat(math.ceil(n / len(rows)))[:n]
    others = torch.randint(len(search.y), (n,), generator=generator, device=device)
    change = 0.7 * search.uniform(n, 1) * threat.change(each, threat.cells[others])
    change += 2 * threat.epsilon * search.uniform(n, 1) * threat.steepest(search.noise(n))
    cells = threat.moved(each, threat.box(each, change))
    parts = [
        search.look(search.victim.whole, cells[part]).logits[-1]
        for part in search.batches(torch.arange(n, device=device))
    ]
    labels = torch.cat(parts).nan_to_num(0.0).softmax(1).float()

    def plain(cells: Tensor) -> Tensor:
        return threat.scale.apply(cells.nan_to_num(0.0, 0.0, 0.0))

    centre, spread = plain(cells).mean(0), plain(cells).std(0).clamp(min=1e-12)
    sizes = len(centre), _WIDTH, _WIDTH, labels.shape[1]
    weights = [
        (torch.randn(a + 1, b, generator=generator, device=device) / math.sqrt(a)).requires_grad_()
        for a, b in pairwise(sizes)
    ]

    def network(x: Tensor) -> Tensor:
        for layer, weight in enumerate(weights):
            x = torch.addmm(weight[0], silu(x) if layer else x, weight[1:])
        return x

    inputs, steps = ((plain(cells) - centre) / spread).float(), search.steps(600)
    optimiser = torch.optim.Adam(weights, fused=True)
    with torch.enable_grad():
        for step, batch in enumerate(
            torch.randint(n, (steps, 256), generator=generator, device=device)
        ):
            optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
            optimiser.zero_grad()
            cross_entropy(network(inputs[batch]), labels[batch]).backward()
            optimiser.step()
    return lambda cells: Scores([network(((plain(cells) - centre) / spread).float()).double()])
