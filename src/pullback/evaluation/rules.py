"""What an attacker may do to a record."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pullback.core.schema import UNSEEN, Schema, positions


@dataclass(frozen=True)
class Rules:
    """Limits on an attack, in the columns' own units. Categories and missing cells never change.

    Columns are given by name, or by position from 0 where X has no names.

    Parameters
    ----------
    bounds : (low, high) for all columns, or a mapping from column to (low, high)
        Either end may be None. For all columns, an end may hold a number for each.
    frozen, integer, increase_only : columns, or True for all
    valid : function from rows, in X's form, to one bool for each row

    Examples
    --------
    >>> rules = Rules(bounds={"age": (18, None)}, integer=["age"], increase_only=["age"])
    """

    bounds: Any = None
    frozen: Any = ()
    integer: Any = ()
    increase_only: Any = ()
    valid: Callable[[Any], Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Rules:
        """Read the keys ``frozen``, ``integer``, ``increase_only`` and ``bounds`` from TOML."""
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        unknown = sorted(set(settings) - {"bounds", "frozen", "integer", "increase_only"})
        if unknown:
            raise ValueError(
                f"has the key {unknown[0]!r}; use bounds, frozen, integer or increase_only."
            )
        return cls(**settings)

    def limits(self, schema: Schema, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each cell's lowest and highest value, and a mask of the integer columns."""
        ends = np.array([[-np.inf], [np.inf]]).repeat(schema.width, 1)
        if isinstance(self.bounds, Mapping):
            for name, pair in self.bounds.items():
                ends[:, _position(name, schema)] = _pair(pair, 1)[:, 0]
        elif self.bounds is not None:
            ends[:, schema.numeric] = _pair(self.bounds, schema.width)[:, schema.numeric]
        low, high = cells.new_tensor(ends)
        frozen, integer, rising = (
            _mask(columns, schema).to(cells.device)
            for columns in (self.frozen, self.integer, self.increase_only)
        )
        faults = {
            "is outside its bounds": (cells < low) | (cells > high),
            "is not an integer": integer & (cells % 1 > 0),
        }
        for fault, marks in faults.items():
            for row, column in marks.nonzero()[:1].tolist():
                value = float(cells[row, column])
                raise ValueError(f"row {row}, column {schema.name(column)!r}: {value:g} {fault}.")
        fixed = frozen | ~cells.isfinite()
        fixed[:, list(schema.categories)] = True
        return cells.where(fixed | rising, low), cells.where(fixed, high), integer


def _pair(pair: Any, width: int) -> np.ndarray:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise ValueError(f"bounds must be (low, high), not {pair!r}.")
    ends = [
        np.ravel(limit if end is None else end)
        for end, limit in zip(pair, (-np.inf, np.inf), strict=True)
    ]
    if any(len(end) not in (1, width) for end in ends):
        raise ValueError(
            f"each end of bounds must be one number, or one for each of {width} columns."
        )
    return np.array([np.broadcast_to(end, width) for end in ends], dtype=float)


def _position(column: Any, schema: Schema) -> int:
    position = positions([column], schema.names or range(schema.width))[0]
    if position == UNSEEN:
        raise ValueError(f"the rules name column {column!r}, which the rows do not have.")
    return position


def _mask(columns: Any, schema: Schema) -> Tensor:
    mask = torch.full((schema.width,), columns is True)
    if columns is not None and not isinstance(columns, bool):
        names = np.ravel(np.array(columns, dtype=object)).tolist()
        if len(names) == schema.width and all(isinstance(name, bool) for name in names):
            return torch.tensor(names)
        mask[[_position(name, schema) for name in names]] = True
    return mask
