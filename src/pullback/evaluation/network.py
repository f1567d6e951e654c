"""A small network that is trained in seconds: a surrogate, or a reference to compare with."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, silu

_WIDTH = 128


class Network(nn.Module):
    """Two hidden layers, fitted to rows `x` in units of `spread`, and soft or hard `labels`."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        x: Tensor,
        spread: Tensor,
        labels: Tensor,
        n_classes: int,
        steps: int,
        rate: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.register_buffer("centre", x.mean(0))
        self.register_buffer("spread", spread)
        self.weights = [
            (
                torch.randn(a + 1, b, generator=generator, device=x.device) / math.sqrt(a)
            ).requires_grad_()
            for a, b in pairwise((x.shape[1], _WIDTH, _WIDTH, n_classes))
        ]
        optimiser = torch.optim.Adam(self.weights, fused=True)
        batches = torch.randint(len(x), (steps, 256), generator=generator, device=x.device)
        with torch.enable_grad():
            for step, batch in enumerate(batches):
                optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
                optimiser.zero_grad()
                cross_entropy(self(x[batch]), labels[batch]).backward()
                optimiser.step()
        self.weights = [weight.detach() for weight in self.weights]

    def forward(self, x: Tensor) -> Tensor:
        """Map rows shaped (n_rows, ...) to logits."""
        x = ((x.flatten(1) - self.centre) / self.spread).float()
        for layer, weight in enumerate(self.weights):
            x = torch.addmm(weight[0], silu(x) if layer else x, weight[1:])
        return x
