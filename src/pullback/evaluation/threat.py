"""The inputs that an attacker can reach: a budget around each row, within the rules."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pullback.core.scale import Scale
from pullback.core.schema import Rows, Schema, take
from pullback.evaluation.rules import Rules


def enclosing_radius(epsilon: float, norm: float, schema: Schema) -> float:
    """Return the L2 radius that holds a budget: for L-infinity, the one through its corners."""
    return epsilon * (1 if norm == 2 else math.sqrt(len(schema.numeric)))


class Threat:
    """Converts *changes*, which are in the units of distance, into cells that obey the rules.

    `rows` are always positions in X, with one change or one set of cells for each. `clipped` holds
    the least and greatest cells that the model tells apart, past which budget would be wasted.
    """

    def __init__(
        self,
        X: Rows,
        schema: Schema,
        scale: Scale,
        epsilon: float,
        norm: float,
        rules: Rules,
        clipped: Tensor | None = None,
    ) -> None:
        self.X, self.schema, self.scale, self.rules = X, schema, scale, rules
        self.epsilon, self.norm, self._clipped = epsilon, norm, clipped
        self.cells = cells = schema.cells(X).detach().to(scale.unit.device)
        self.low, self.high, self.integer = rules.limits(schema, cells)
        if clipped is not None:
            self.low = self.low.maximum(cells.minimum(clipped[0]))
            self.high = self.high.minimum(cells.maximum(clipped[1]))
        if isinstance(X, pd.DataFrame):
            types = [str(dtype).lower() for dtype in X.dtypes.iloc[schema.columns_in(X)]]
        else:
            types = [str(X.dtype).removeprefix("torch.")] * schema.width
        self._single, is_bool = (
            torch.tensor([name.startswith(kind) for name in types], device=cells.device)
            for kind in ("float32", "bool")
        )
        self.low, self.high = cells.where(is_bool, self.low), cells.where(is_bool, self.high)
        self.movable = self.low < self.high
        self._origin = scale.apply(cells).where(self.movable, 0)
        self._least, self._most = (
            (scale.apply(end) - self._origin).where(self.movable, 0)
            for end in (self.low, self.high)
        )
        invalid = (~self.is_valid(torch.arange(len(cells), device=cells.device), cells)).nonzero()
        if len(invalid):
            raise ValueError(
                f"row {int(invalid[0])} fails the rules' validity function as it stands."
            )

    def of(self, rows: np.ndarray) -> Threat:
        """Select some of the rows."""
        if len(rows) == len(self.cells):
            return self
        settings = self.schema, self.scale, self.epsilon, self.norm, self.rules, self._clipped
        with torch.inference_mode(False):
            return Threat(take(self.X, rows), *settings)

    @property
    def is_rugged(self) -> bool:
        """Whether the rules cut the budget into pieces that a gradient cannot see."""
        return bool(self.integer.any()) or self.rules.valid is not None

    def length(self, change: Tensor) -> Tensor:
        """Measure changes in the attack's norm."""
        length: Tensor = torch.linalg.vector_norm(change, self.norm, dim=-1)
        return length

    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the change of length 1 that gains most along `gradient`."""
        return normalize(gradient, dim=-1, eps=1e-300) if self.norm == 2 else gradient.sign()

    def box(self, rows: Tensor, change: Tensor) -> Tensor:
        """Clip changes to the bounds, whatever the budget."""
        return change.clamp(self._least[rows], self._most[rows])

    def unblocked(self, rows: Tensor, change: Tensor, gradient: Tensor) -> Tensor:
        """Drop the parts of `gradient` that push against a bound."""
        room = torch.where(gradient > 0, self._most[rows] - change, change - self._least[rows])
        return gradient * (room > 0)

    def project(self, rows: Tensor, change: Tensor) -> Tensor:
        """Bring changes within the bounds and the budget."""
        change, budget = self.box(rows, change), self.epsilon * (1 - 1e-9)
        if self.norm != 2:
            return change.clamp(-budget, budget)
        return change * (budget / self.length(change).clamp(min=1e-300)).clamp(max=1)[:, None]

    def moved(self, rows: Tensor, change: Tensor) -> Tensor:
        """Apply changes differentiably. A cell without a change keeps its exact value."""
        origin = self._origin[rows]
        return self.cells[rows] + (self.scale.invert(origin + change) - self.scale.invert(origin))

    def change(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Return the change from each row to `cells`, in the cells that may move."""
        return (
            (self.scale.apply(cells) - self._origin[rows])
            .where(self.movable[rows], 0)
            .nan_to_num(0.0)
        )

    def record(self, rows: Tensor, change: Tensor) -> Tensor:
        """Return the cells after `change`, rounded to integers and to X's precision."""
        start = self.cells[rows]
        cells = (
            self.moved(rows, change)
            .clamp(self.low[rows], self.high[rows])
            .where(self.movable[rows], start)
        )
        if self._single.any():
            single = cells.float()
            too_far = (single - start).abs() > (cells - start).abs()
            cells = (
                single.nextafter(start.float())
                .where(too_far, single)
                .double()
                .where(self._single, cells)
            )
        return self._rounded(rows, cells) if self.integer.any() else cells

    def _rounded(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Round integer columns towards the row, then outwards for as long as the budget lasts."""
        start, integer = self.cells[rows], self.integer & self.movable[rows]
        steps = cells - start
        inward = (start + (steps + 1e-9 * steps.sign()).trunc()).where(integer, cells)
        outward = inward + steps.sign() * integer
        urge = (cells - inward).abs() * ((outward >= self.low[rows]) & (outward <= self.high[rows]))
        near, far = self.change(rows, inward), self.change(rows, outward)
        if self.norm == 2:
            order = urge.argsort(1, descending=True)
            cost = (far.square() - near.square()).gather(1, order).cumsum(1)
            fits = cost + near.square().sum(1, keepdim=True) <= self.epsilon**2
            fits = torch.empty_like(fits).scatter_(1, order, fits)
        else:
            fits = far.abs() <= self.epsilon
        return outward.where(fits & (urge > 0.2), inward)

    def as_rows(self, rows: Tensor, cells: Tensor) -> Rows:
        """Write cells in X's form, with everything else taken from X's own rows."""
        index = rows.to(self.X.device) if isinstance(self.X, Tensor) else rows.cpu().numpy()
        return self.schema.rows_like(cells, take(self.X, index), keep_categories=True)

    def is_valid(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Apply the user's validity function."""
        if self.rules.valid is None or not len(rows):
            return torch.ones_like(rows, dtype=torch.bool)
        answer = self.rules.valid(self.as_rows(rows, cells))
        marks = torch.tensor(
            np.asarray(answer.cpu() if isinstance(answer, Tensor) else answer, dtype=bool)
        )
        if marks.shape != rows.shape:
            raise ValueError(f"valid must return one bool a row, not shape {tuple(marks.shape)}.")
        return marks.to(rows.device)

    def allows(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Check finished cells against the budget and every rule."""
        start = self.cells[rows]
        same = (cells == start) | (cells.isnan() & start.isnan())
        legal = (
            (cells >= self.low[rows])
            & (cells <= self.high[rows])
            & (~self.integer | (cells % 1 == 0))
        )
        within = self.length(self.change(rows, cells)) <= self.epsilon
        return (same | legal).all(1) & within & self.is_valid(rows, cells)
