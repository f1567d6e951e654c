"""The inputs that an attacker can reach: a budget around each row, within the rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pullback.core.arrays import on_device
from pullback.core.scale import Scale
from pullback.core.schema import Rows, take
from pullback.core.threat import Threat


class Moves:
    """What a `threat` allows for some rows. It converts *changes*, in its units, into cells.

    `rows` are always positions in X, with one change or one set of cells for each. The attacker
    holds the rows that are `attacked`. `clipped` holds the least and greatest cells that the model
    tells apart, past which budget would be wasted.

    Attributes
    ----------
    movable, switching : masks of the cells that can change by degrees, and at one stroke
    """

    def __init__(
        self,
        threat: Threat,
        X: Rows,
        attacked: np.ndarray,
        device: Any,
        clipped: np.ndarray | None = None,
    ) -> None:
        self.threat, self.X, self.schema, self.rules = threat, X, threat.schema, threat.rules
        self.attacked, self._clipped = attacked, clipped
        self.cells = cells = on_device(self.schema.cells(X), device).detach()
        threat.check(on_device(cells, None))
        limits, held = threat.like(cells), on_device(attacked, device)[:, None]
        self.epsilon, self.norm = threat.epsilon, math.inf if threat.is_relative else threat.norm
        self.scale, self.integer = _units(threat, on_device(cells, None)), limits.integer
        low, high = threat.reach(cells, threat.epsilon)
        if clipped is not None:
            ends = on_device(clipped, device)
            low, high = low.maximum(cells.minimum(ends[0])), high.minimum(cells.maximum(ends[1]))
        if isinstance(X, pd.DataFrame):
            types = [str(dtype).lower() for dtype in X.dtypes.iloc[self.schema.columns_in(X)]]
        else:
            types = [str(X.dtype).removeprefix("torch.")] * self.schema.width
        self._single, is_bool = (
            torch.tensor([name.startswith(kind) for name in types], device=device)
            for kind in ("float32", "bool")
        )
        self.low, self.high = (
            end.where(held & (~is_bool | limits.switches), cells) for end in (low, high)
        )
        self.switching = (
            held & limits.switches & (cells >= 0) & (threat.is_relative or threat.epsilon >= 1)
        )
        self.movable = (self.low < self.high) & ~limits.switches
        self._origin = self.scale.apply(cells).where(self.movable, 0)
        self._least, self._most = (
            (self.scale.apply(end) - self._origin).where(self.movable, 0)
            for end in (self.low, self.high)
        )
        invalid = (~self.is_valid(torch.arange(len(cells), device=device), cells)).nonzero()
        if len(invalid):
            raise ValueError(
                f"row {int(invalid[0])} fails the rules' validity function as it stands."
            )

    def of(self, rows: np.ndarray) -> Moves:
        """Select some of the rows."""
        if len(rows) == len(self.cells):
            return self
        with torch.inference_mode(False):
            return Moves(
                self.threat,
                take(self.X, rows),
                self.attacked[rows],
                self.cells.device,
                self._clipped,
            )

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
        if self.norm > 2:
            return gradient.sign()
        direction = normalize(gradient, dim=-1, eps=1e-300)
        return direction if self.norm == 2 else normalize(direction**5, 1, dim=-1, eps=1e-300)

    def bounded(self, rows: Tensor, change: Tensor) -> Tensor:
        """Clip changes to the bounds, whatever the budget."""
        return change.clamp(self._least[rows], self._most[rows])

    def unblocked(self, rows: Tensor, change: Tensor, gradient: Tensor) -> Tensor:
        """Drop the parts of `gradient` that push against a bound."""
        room = torch.where(gradient > 0, self._most[rows] - change, change - self._least[rows])
        return gradient * (room > 0)

    def project(self, rows: Tensor, change: Tensor) -> Tensor:
        """Bring changes within the bounds and the budget."""
        change, budget = self.bounded(rows, change), self.epsilon * (1 - 1e-9)
        if self.norm > 2:
            return change.clamp(-budget, budget)
        return change * (budget / self.length(change).clamp(min=1e-300)).clamp(max=1)[:, None]

    def moved(self, rows: Tensor, change: Tensor) -> Tensor:
        """Apply changes differentiably. A cell without a change keeps its exact value."""
        origin = self._origin[rows]
        return self.cells[rows] + (self.scale.invert(origin + change) - self.scale.invert(origin))

    def change(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Return the change from each row to `cells`, in which a switch counts 1."""
        change = (self.scale.apply(cells) - self._origin[rows]).where(self.movable[rows], 0)
        switched = self.switching[rows] & (cells != self.cells[rows])
        return change.nan_to_num(0.0) + switched.double() * (
            min(self.epsilon, 1) if self.threat.is_relative else 1
        )

    def record(self, rows: Tensor, change: Tensor) -> Tensor:
        """Return the cells after `change`, rounded to integers and to X's precision."""
        start = self.cells[rows]
        cells = (
            self.moved(rows, change)
            .clamp(self.low[rows], self.high[rows])
            .where(self.movable[rows], start)
        )
        cells = self.in_precision(rows, cells)
        return self._rounded(rows, cells) if self.integer.any() else cells

    def in_precision(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Round the cells that X holds in float32, towards the row."""
        if not self._single.any():
            return cells
        start, single = self.cells[rows], cells.float()
        too_far = (single - start).abs() > (cells - start).abs()
        return (
            single.nextafter(start.float())
            .where(too_far, single)
            .double()
            .where(self._single, cells)
        )

    def _rounded(self, rows: Tensor, cells: Tensor) -> Tensor:
        """Round integer columns towards the row, then outwards for as long as the budget lasts."""
        start, integer = self.cells[rows], self.integer & self.movable[rows]
        steps = cells - start
        inward = (start + (steps + 1e-9 * steps.sign()).trunc()).where(integer, cells)
        outward = inward + steps.sign() * integer
        urge = (cells - inward).abs() * ((outward >= self.low[rows]) & (outward <= self.high[rows]))
        near, far = self.change(rows, inward), self.change(rows, outward)
        if self.norm <= 2:
            order = urge.argsort(1, descending=True)
            near, far = near.abs() ** self.norm, far.abs() ** self.norm
            cost = (far - near).gather(1, order).cumsum(1) + near.sum(1, keepdim=True)
            fits = cost <= self.epsilon**self.norm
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
        for column, targets in self.threat.limits.targets.items():
            allowed = cells.new_tensor(np.flatnonzero(targets))
            legal[:, column] = self.switching[rows, column] & torch.isin(cells[:, column], allowed)
        within = self.length(self.change(rows, cells)) <= self.epsilon
        legal &= self.movable[rows] | self.switching[rows]
        return (same | legal).all(1) & within & self.is_valid(rows, cells)


def _units(threat: Threat, cells: np.ndarray) -> Scale:
    """Return the units of changes. A relative threat's are its limits, which then bind first."""
    if not threat.is_relative:
        return threat.scale
    limits, finite = threat.limits, np.nan_to_num(cells, posinf=0, neginf=0)
    most, span = np.maximum(limits.down, limits.up), limits.high - limits.low
    span = np.where(np.isfinite(span), span, 4 * np.maximum(abs(finite).max(0), threat.scale.unit))
    unit = np.where(np.isfinite(most), most, span / (threat.epsilon or 1)) * (1 + 1e-8)
    return Scale(0 * unit, np.where(unit > 0, unit, 1), 0 * unit, threat.schema)
