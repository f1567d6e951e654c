"""The units in which distances are measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pullback.core.arrays import Array, Constants, namespace, on_device
from pullback.core.schema import UNSEEN, Schema, positions

_HEAVY_TAIL = 5.0  # standard deviation over median departure: 1.5 if normal, 3.6 if log-normal
_RARE_COST = 3.0  # units that a typical departure from a column's usual value may cost


@dataclass(frozen=True, eq=False)
class Scale(Constants):
    """A monotone map from each column's own units to the units of distance.

    ``z = knee * asinh((x - centre) / knee) / unit``, or ``(x - centre) / unit`` where the knee
    is 0. As an array, a scale is `unit`: what one unit of distance is near each column's centre.

    Attributes
    ----------
    centre, unit, knee : arrays of shape (n_columns,)
    schema : the columns that it was fitted to

    Examples
    --------
    >>> cells = np.array([[8.0], [12.0]])
    >>> scale = Scale.fit("standard", cells, Schema.infer(cells))
    >>> scale.apply(np.array([[14.0]])), np.asarray(scale)
    (array([[2.]]), array([2.]))
    """

    centre: Array
    unit: Array
    knee: Array
    schema: Schema

    def __post_init__(self) -> None:
        (warped,) = self.knee.nonzero()
        # Where each column stands among all columns followed by the warped ones.
        order = np.arange(len(self.knee))
        order[warped] = len(order) + np.arange(len(warped))
        self.__dict__.update(_warp=[warped, self.knee[warped], order] if len(warped) else None)

    @classmethod
    def fit(cls, rule: Any, cells: np.ndarray, schema: Schema) -> Scale:
        """Resolve `Defense`'s ``scale`` argument on training cells."""
        if isinstance(rule, Scale):
            order: Any = slice(None)
            if rule.schema.names is not None and schema.names is not None:
                order = positions(schema.names, rule.schema.names)
                if UNSEEN in order:
                    raise ValueError(f"scale has no column {schema.names[order.index(UNSEEN)]!r}.")
            centre, unit, knee = (part[order] for part in rule.state().values())
            return cls(centre, _check_units(unit, schema), knee, schema)
        parts = np.array([[0.0], [1.0], [0.0]]).repeat(schema.width, 1)
        if isinstance(rule, str):
            if rule not in ("auto", "standard"):
                raise ValueError(
                    f"scale={rule!r} must be 'auto', 'standard', None or a number per column."
                )
            if rule == "standard" or len(schema.shape) == 1:
                measure = _standard if rule == "standard" else _automatic
                constant, rare = list[int](), list[int]()
                for column in schema.numeric:
                    values = cells[:, column]
                    values = values[~np.isnan(values)]
                    if len(values):
                        parts[:, column] = measure(values)
                        odd = min((values != values[0]).sum(), (values != values[-1]).sum())
                        (constant if odd == 0 else rare if odd == 1 else []).append(column)
                if constant and len(rare) > 2:
                    # Where several columns vary in one row only, constant ones will in later rows.
                    parts[1, constant] = np.median(parts[1, rare])
        elif rule is not None:
            parts[1] = _check_units(_per_column(rule, schema), schema)
            parts[1, list(schema.categories)] = 1
        return cls(parts[0], parts[1], parts[2], schema)

    def state(self) -> dict[str, Array]:
        """Return the tensors, by name."""
        return {"centre": self.centre, "unit": self.unit, "knee": self.knee}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.unit, dtype=dtype)

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def _bend(self, values: Array, function: Any) -> Array:
        if (warp := self.__dict__["_warp"]) is None:
            return values
        xp, (warped, knee, order), last = namespace(values), warp, values.ndim - 1
        bent = knee * function(xp.take(values, warped, axis=last) / knee)
        return xp.take(xp.concat([values, bent], axis=last), order, axis=last)

    def _for(self, values: Any) -> tuple[Scale, Array]:
        """Read rows, which may be the numeric columns alone, and return the scale for them."""
        schema, scale = self.schema, self
        values = np.asarray(values) if isinstance(values, list) else values
        if schema.categories and values.shape[-1] == len(schema.numeric):
            names = schema.names and [schema.names[column] for column in schema.numeric]
            schema = Schema(schema.form, [len(schema.numeric)], names, [])
            scale = Scale(
                *(on_device(part, None)[self.schema.numeric] for part in self.state().values()),
                schema,
            )  # type: ignore[call-arg]
        if isinstance(values, pd.DataFrame) or (
            isinstance(values, np.ndarray) and values.dtype == object
        ):
            values = schema.cells(values)
        return scale.like(values), values

    def apply(self, cells: Any) -> Array:
        """Convert rows, or their numeric columns, from their own units to those of distance."""
        own, cells = self._for(cells)
        return own._bend(cells - own.centre, namespace(cells).asinh) / own.unit

    def invert(self, scaled: Any) -> Array:
        """Convert from the units of distance to the columns' own."""
        own, scaled = self._for(scaled)
        return own._bend(scaled * own.unit, namespace(scaled).sinh) + own.centre

    def reach(self, cells: Array, distance: float) -> tuple[Array, Array]:
        """Return the lowest and highest value of each cell, if it alone moves by `distance`."""
        scaled = self.apply(cells)
        return self.invert(scaled - distance), self.invert(scaled + distance)


def _per_column(rule: Any, schema: Schema) -> np.ndarray:
    if hasattr(rule, "keys") and schema.names is not None:
        absent = [schema.names[i] for i in schema.numeric if schema.names[i] not in rule]
        if absent:
            raise ValueError(f"scale has no number for column {absent[0]!r}.")
        rule = [rule.get(name, 1.0) for name in schema.names]
    units = np.array(on_device(rule, None), dtype=float)
    return np.full(schema.width, units) if units.ndim == 0 else units.ravel()


def _check_units(unit: Array, schema: Schema) -> Array:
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
