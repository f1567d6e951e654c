"""The units in which distances are measured."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pullback.core.schema import UNSEEN, Schema, as_rows, positions

_HEAVY_TAIL = 5.0  # standard deviation over median departure: 1.5 if normal, 3.6 if log-normal
_RARE_COST = 3.0  # units that a typical departure from a column's usual value may cost


@dataclass(frozen=True, eq=False)
class Scale:
    """A monotone map from each column's own units to the units of distance.

    ``z = knee * asinh((x - centre) / knee) / unit``, or ``(x - centre) / unit`` where the knee
    is 0. As an array, a scale is `unit`: what one unit of distance is near each column's centre.

    Attributes
    ----------
    centre, unit, knee : Tensor of shape (n_columns,)
    schema : the columns that it was fitted to

    Examples
    --------
    >>> scale = Scale(*torch.tensor([[10.0], [2.0], [0.0]]))
    >>> scale.apply(torch.tensor([[14.0]])), np.asarray(scale)
    (tensor([[2.]]), array([2.], dtype=float32))
    """

    centre: Tensor
    unit: Tensor
    knee: Tensor
    schema: Schema | None = None

    @property
    def names(self) -> list[Any] | None:
        """The columns' names, if they have any."""
        return None if self.schema is None else self.schema.names

    @classmethod
    def fit(cls, rule: Any, cells: Tensor, schema: Schema) -> Scale:
        """Resolve `Defense`'s ``scale`` argument on training cells."""
        if isinstance(rule, Scale):
            order: Any = slice(None)
            if rule.names is not None and schema.names is not None:
                order = positions(schema.names, rule.names)
                if UNSEEN in order:
                    raise ValueError(f"scale has no column {schema.names[order.index(UNSEEN)]!r}.")
            centre, unit, knee = (part[order].to(cells.device) for part in rule.state().values())
            return cls(centre, _check_units(unit, schema), knee, schema)
        parts = cells.new_tensor([[0.0], [1.0], [0.0]]).repeat(1, schema.width)
        if isinstance(rule, str):
            if rule not in ("auto", "standard"):
                raise ValueError(
                    f"scale={rule!r} must be 'auto', 'standard', None or a number per column."
                )
            if rule == "standard" or len(schema.shape) == 1:
                measure = _standard if rule == "standard" else _automatic
                constant, rare = list[int](), list[int]()
                for column in schema.numeric:
                    values = cells[:, column].cpu().numpy()
                    values = values[~np.isnan(values)]
                    if len(values):
                        parts[:, column] = cells.new_tensor(measure(values))
                        odd = min((values != values[0]).sum(), (values != values[-1]).sum())
                        (constant if odd == 0 else rare if odd == 1 else []).append(column)
                if constant and len(rare) > 2:
                    # Where several columns vary in one row only, constant ones will in later rows.
                    parts[1, constant] = parts[1, rare].median()
        elif rule is not None:
            parts[1] = _check_units(cells.new_tensor(_per_column(rule, schema)), schema)
            parts[1, list(schema.categories)] = 1
        return cls(parts[0], parts[1], parts[2], schema)

    def state(self) -> dict[str, Tensor]:
        """Return the tensors, by name."""
        return {"centre": self.centre, "unit": self.unit, "knee": self.knee}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.unit.cpu().numpy(), dtype=dtype)

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    @cached_property
    def warped(self) -> Tensor:
        """The positions of the columns that go through the warp."""
        return self.knee.nonzero()[:, 0]

    def _bend(self, values: Tensor, function: Any, columns: Any) -> Tensor:
        knee = self.knee[columns]
        warped = self.warped if isinstance(columns, slice) else knee.nonzero()[:, 0]
        if not len(warped):
            return values
        bent = knee[warped] * function(values[..., warped] / knee[warped])
        return values.index_copy(-1, warped, bent)

    def _columns(self, values: Any) -> tuple[Tensor, Any]:
        """Read rows as cells, and tell whether they hold all columns or only the numeric ones."""
        schema = self.schema
        if schema is None or (isinstance(values, Tensor) and not schema.categories):
            return values, slice(None)
        is_numeric = np.shape(values)[-1:] == (len(schema.numeric),) and bool(schema.categories)
        if is_numeric and isinstance(values, pd.DataFrame) and schema.names is not None:
            values = values[[schema.names[column] for column in schema.numeric]]
        if not isinstance(values, Tensor):
            rows = as_rows(values)
            values = torch.tensor(np.asarray(rows, float)) if is_numeric else schema.cells(rows)
        return values.to(self.unit.device), schema.numeric if is_numeric else slice(None)

    def apply(self, cells: Any) -> Tensor:
        """Convert rows, or their numeric columns, from their own units to those of distance."""
        cells, at = self._columns(cells)
        return self._bend(cells - self.centre[at], torch.asinh, at) / self.unit[at]

    def invert(self, scaled: Any) -> Tensor:
        """Convert from the units of distance to the columns' own."""
        scaled, at = self._columns(torch.as_tensor(scaled))
        return self._bend(scaled * self.unit[at], torch.sinh, at) + self.centre[at]

    def reach(self, cells: Tensor, distance: float) -> tuple[Tensor, Tensor]:
        """Return the lowest and highest value of each cell, if it alone moves by `distance`."""
        scaled = self.apply(cells)
        return self.invert(scaled - distance), self.invert(scaled + distance)


def _per_column(rule: Any, schema: Schema) -> np.ndarray:
    if hasattr(rule, "keys") and schema.names is not None:
        absent = [schema.names[i] for i in schema.numeric if schema.names[i] not in rule]
        if absent:
            raise ValueError(f"scale has no number for column {absent[0]!r}.")
        rule = [rule.get(name, 1.0) for name in schema.names]
    units = np.array(rule.cpu() if isinstance(rule, Tensor) else rule, dtype=float)
    return np.full(schema.width, units) if units.ndim == 0 else units.ravel()


def _check_units(unit: Tensor, schema: Schema) -> Tensor:
    if len(unit) != schema.width:
        raise ValueError(f"scale has {len(unit)} numbers, but X has {schema.width} columns.")
    for column in schema.numeric:
        if not 0 < unit[column] < np.inf:
            raise ValueError(
                f"scale must be positive, but is {unit[column]} for column {schema.name(column)!r}."
            )
    return unit


def _standard(values: np.ndarray) -> tuple[float, float, float]:
    if values.min() == values.max():
        return values[0], 1.0, 0.0
    return values.mean(), values.std(), 0.0


def _automatic(values: np.ndarray) -> tuple[float, float, float]:
    if np.isin(values, (0, 1)).all():
        return 0.0, 1.0, 0.0
    centre = float(np.quantile(values, 0.5, method="lower"))
    offsets = values - centre
    # Differences at the level of rounding are not a spread to measure in.
    departures = np.abs(offsets[np.abs(offsets) > 1e-12 * abs(centre)])
    if not len(departures):
        return centre, 1.0, 0.0
    typical, knee = float(np.median(departures)), 0.0
    if offsets.std() > _HEAVY_TAIL * typical:
        knee = typical
        offsets = knee * np.arcsinh(offsets / knee)
    return centre, max(offsets.std(), typical / _RARE_COST), knee
