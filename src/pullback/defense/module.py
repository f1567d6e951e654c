"""A defence as a torch module."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from pullback.core.guard import Guard


class GuardModule(nn.Module):
    """Maps numeric rows in their own units to logits.

    It computes in float64 on the defence's device, and answers in the input's type and place.
    """

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        schema = guard.codec.schema
        if schema.categories:
            name = schema.name(next(iter(schema.categories)))
            raise ValueError(f"as_module takes numbers, but column {name!r} holds categories.")
        # Not a submodule: train() and to() on this one must never reach the user's estimator.
        self.guard = guard
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        """Map rows shaped (n_rows, ...) to logits shaped (n_rows, n_classes)."""
        dtype, guard = x.dtype if x.is_floating_point() else torch.float32, self.guard
        # Attack libraries subtract logits, so they must be finite in the caller's type.
        least, schema = -math.sqrt(torch.finfo(dtype).max), guard.codec.schema
        blocks = (schema.cells(rows) for rows in schema.blocks(x, len(guard.classes)))
        parts = (guard.logits(cells.to(guard.device or "cpu")) for cells in blocks)
        return torch.cat([part.clamp(min=least).to(x.device, dtype) for part in parts])
