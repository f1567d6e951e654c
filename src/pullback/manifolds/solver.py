"""Minimise one small objective for each row, all in one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

PAPER_STEPS, PAPER_RATE = 100, 0.01

# From the variables of some rows, and those rows' positions, to one value a row.
Objective = Callable[[Tensor, Tensor], Tensor]


class Solution(NamedTuple):
    """Where each row's search ended, and whether it had stopped making progress by then."""

    variables: Tensor
    converged: Tensor


def _slope(objective: Objective, variables: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        variables = variables.detach().requires_grad_()
        values = objective(variables, rows)
        (gradient,) = torch.autograd.grad(values.sum(), variables)
    return values.detach(), gradient.nan_to_num(0.0, 0.0, 0.0)


def descend(
    objective: Objective, start: Tensor, rate: float, steps: int, tolerance: float
) -> Solution:
    """Descend with a Barzilai-Borwein step for each row, and return the best point visited.

    A row leaves the batch once its next step promises less than `tolerance`, so its result never
    depends on the other rows. `rate` is the first step's size, about one over the curvature.
    """
    rows = torch.arange(len(start), device=start.device)
    converged = torch.zeros_like(rows, dtype=torch.bool)
    best, point = start.clone(), start
    value, gradient = _slope(objective, point, rows)
    lowest, ceiling, size = value.clone(), value, torch.full_like(value, rate)
    for _ in range(steps):
        done = vecdot(gradient, gradient) * size.clamp(min=rate / 10) < tolerance
        converged[rows[done]] = True
        rows, point, gradient, ceiling, size = (
            part[~done] for part in (rows, point, gradient, ceiling, size)
        )
        if not len(rows):
            break
        move = -size[:, None] * gradient
        value, new_gradient = _slope(objective, point + move, rows)
        # These steps work best when they may climb a little, so compare with a running mean.
        accepted = value < ceiling
        curvature = vecdot(move, new_gradient - gradient) / vecdot(move, move)
        secant = (1 / curvature).where(curvature > 0, torch.inf)
        size = secant.minimum(size * torch.where(accepted, 30.0, 0.5)).maximum(size / 100)
        point = point + move * accepted[:, None]
        gradient = new_gradient.where(accepted[:, None], gradient)
        ceiling = ceiling.lerp(value, 0.3).where(accepted, ceiling)
        record = value < lowest[rows]
        best[rows[record]], lowest[rows[record]] = point[record], value[record]
    return Solution(best, converged)


def adam_path(objective: Objective, start: Tensor) -> Tensor:
    """Run the paper's solver, plain Adam, and return every iterate, shaped (steps + 1, n, d)."""
    rows = torch.arange(len(start), device=start.device)
    path = [start.clone()]
    variables = start.clone()
    optimiser = torch.optim.Adam([variables], PAPER_RATE)
    for _ in range(PAPER_STEPS):
        variables.grad = _slope(objective, variables, rows)[1]
        optimiser.step()
        path.append(variables.clone())
    return torch.stack(path)
