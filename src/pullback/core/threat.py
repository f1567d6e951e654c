"""What the attacker may do to a row. The fit, the proofs and the attacks all read it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core.arrays import Array, Constants, namespace
from pullback.core.chart_proof import Freedom
from pullback.core.codec import LARGEST, Encoded
from pullback.core.rules import Rules
from pullback.core.scale import Scale
from pullback.core.schema import Schema

ROUNDING = 1e-12  # a share of a value that is ample for the few operations on it
_NORMS = {"0": 0.0, "1": 1.0, "2": 2.0, "inf": math.inf}


def as_norm(norm: Any) -> float:
    """Read 2, 1, 0 or "inf"."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in _NORMS:
        raise ValueError(f"norm={norm!r} must be 2, 1, 0 or 'inf'.")
    return _NORMS[name]


@dataclass(frozen=True, eq=False)
class Threat(Constants):
    """Rules, and a closed budget `epsilon` in a `norm` and in the units of `scale`.

    Attributes
    ----------
    is_relative : the budget is a multiple of the rules' `max_change`, for all columns at once
    mutable, integer, low, high, down, up, switches, targets : as in `Limits`

    Examples
    --------
    >>> scale = Scale.fit(None, cells := np.array([[5.0, 5.0]]), Schema.infer(cells))
    >>> threat = Threat(Rules(max_change={0: (1, 3)}, bounds=(0, 7)), 2, 1.0, scale)
    >>> [end.tolist() for end in threat.reach(cells)]
    [[[4.0, 5.0]], [[7.0, 5.0]]]
    """

    rules: Rules
    norm: float
    epsilon: float
    scale: Scale
    is_relative: bool = False

    def __post_init__(self) -> None:
        limits = self.rules.limits(self.schema)
        numbers = np.isin(np.arange(self.schema.width), self.schema.numeric)
        # The length, as a vector, of a change that costs 1. A category has two coordinates to move.
        steps = np.where(numbers, np.where(limits.switches, 1 / self.scale.unit, 1), math.sqrt(2))
        limited = [np.isfinite(part)[limits.mutable].any() for part in limits[2:6]]
        self.__dict__.update(limits._asdict(), limits=limits, _numbers=numbers, _steps=steps)
        self.__dict__.update(_has_limits=any(limited) or bool(limits.targets))
        is_free = self.norm == 2 and not self._has_limits and not self.is_relative
        self.__dict__["is_plain"] = is_free and bool((limits.mutable == numbers).all())

    def __getattr__(self, name: str) -> Any:  # only tells type checkers of the resolved limits
        raise AttributeError(name)

    @property
    def schema(self) -> Schema:
        """The columns."""
        return self.scale.schema

    def reach(self, cells: Array, multiple: float = math.inf) -> tuple[Array, Array]:
        """Return each cell's lowest and highest value, whatever the budget.

        The rules are loosened to include the row as it stands. A relative threat's limits count
        `multiple` times. A category's two values are its own.
        """
        own, xp = self.like(cells), namespace(cells)
        down, up = own.down, own.up
        if self.is_relative:
            down, up = (
                xp.where(most > 0, xp.maximum(most, 1e-300) * max(multiple, 1e-300), 0.0)
                for most in (down, up)
            )
        low = xp.minimum(xp.maximum(cells - down, own.low), cells)
        high = xp.maximum(xp.minimum(cells + up, own.high), cells)
        free = own.mutable & own._numbers & (abs(cells) <= LARGEST)
        return xp.where(free, low, cells), xp.where(free, high, cells)

    def check(self, cells: np.ndarray) -> None:
        """Refuse rows that break the rules as they stand."""
        with np.errstate(invalid="ignore"):
            faults = {
                "is outside its bounds": (cells < self.low) | (cells > self.high),
                "is not an integer": self.integer & (cells % 1 > 0),
            }
        for fault, marks in faults.items():
            for row, column in np.argwhere(marks)[:1].tolist():
                name = self.schema.name(column)
                raise ValueError(f"row {row}, column {name!r}: {cells[row, column]:g} {fault}.")

    def _extents(self, cells: Array) -> tuple[Array, Array]:
        """Return how far each cell can fall and rise, as a vector's length."""
        own, xp = self.like(cells), namespace(cells)
        here = self.scale.apply(cells)
        ends = (self.scale.apply(xp.clip(end, -LARGEST, LARGEST)) for end in self.reach(cells))
        switched = xp.where(own.switches & ~own._numbers & (cells >= 0), own._steps, 0.0)
        sizes = (abs(end - here) for end in ends)
        # The margin covers the rounding of the limits, here and wherever the user computes them.
        margin = ROUNDING * (1 + abs(here) + abs(own.scale.centre / own.scale.unit))
        fall, rise = (xp.where(size > 0, size + margin, switched) for size in sizes)
        return fall, rise

    def freedom(self, rows: Encoded) -> Freedom:
        """Write the rules for the coordinates of vectors, with categories as fractions."""
        xp, (fall, rise) = namespace(rows.cells), self._extents(rows.cells)
        source, is_number = rows.layout
        fall, rise = (
            xp.where(source >= 0, xp.take(part, xp.where(source < 0, 0, source), axis=1), 0.0)
            for part in (fall, rise)
        )
        movable = fall + rise > 0
        if not self._has_limits:
            return Freedom(movable)
        below = -xp.where(is_number, fall, xp.minimum(fall, rows.vectors))
        return Freedom(
            movable, below, xp.where(is_number, rise, xp.minimum(rise, 1 - rows.vectors))
        )

    def from_length(self, length: Array, rows: Encoded) -> Array:
        """Return the largest budget whose changes are all within `length` as vectors."""
        own, xp = self.like(length), namespace(length)
        extents = xp.maximum(*self._extents(rows.cells))
        steps, length = (
            xp.where(own.switches, extents, xp.sign(extents)),
            length * (1 - 1e-6 * (self.norm != 2 or self.is_relative)),
        )
        if self.is_relative:
            # A warp only shortens a change. Columns without a limit go as far as they can.
            most = xp.maximum(own.down, own.up) / own.scale.unit
            is_scaled = (most < math.inf) & (extents > 0)
            rates, fixed = xp.where(is_scaled, most, 0.0), xp.where(is_scaled, 0.0, extents)
            length = xp.sqrt(xp.maximum(length * length - xp.vecdot(fixed, fixed), 0.0))
            rate = xp.sqrt(xp.vecdot(rates, rates))
        elif self.norm == 0:
            totals = xp.cumulative_sum(-xp.sort(-extents * extents, axis=1), axis=1)
            within = totals < (length * length)[:, None]
            return self.whole_budget(
                xp.sum(xp.astype(within, xp.float64), axis=1), self.schema.width
            )
        else:
            rate = xp.max(steps, axis=1) if self.norm <= 2 else xp.sqrt(xp.vecdot(steps, steps))
        return xp.where(
            rate > 0,
            length / xp.maximum(rate, 1e-300),
            self.largest_radius * xp.sign(length),
        )

    def whole_budget(self, count: Array, total: int) -> Array:
        """Return the L0 radius where any `count` of the `total` columns may change."""
        return namespace(count).where(
            count < total, count, float(max(total, math.ceil(self.epsilon)))
        )

    @property
    def largest_radius(self) -> float:
        """What stands for a radius without an end."""
        return 1000.0 * (self.epsilon or 1.0)

    def as_json(self) -> dict[str, Any]:
        """Describe all but the scale, for `from_json`."""
        settings = {"epsilon": self.epsilon, "is_relative": self.is_relative}
        return settings | {"rules": self.rules.as_json(), "norm": f"{self.norm:g}"}

    @classmethod
    def from_json(cls, about: dict[str, Any], scale: Scale) -> Threat:
        """Rebuild a saved threat."""
        budget = as_norm(about["norm"]), float(about["epsilon"])
        return cls(Rules(**about["rules"]), *budget, scale, bool(about["is_relative"]))
