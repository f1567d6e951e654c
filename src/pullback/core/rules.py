"""What an attacker may do to a record, as a user writes it."""

from __future__ import annotations

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pullback.core.schema import UNSEEN, Schema, positions


class Limits(NamedTuple):
    """Rules resolved against some columns. Arrays have one entry a column.

    Attributes
    ----------
    mutable, integer : bool
    low, high : the bounds
    down, up : the most that a cell may fall and rise; 0 against a one-way rule
    switches : bool: a category or boolean that may change, at a cost of 1
    targets : for each category that switches, a mask of the values that it may take
    """

    mutable: np.ndarray
    integer: np.ndarray
    low: np.ndarray
    high: np.ndarray
    down: np.ndarray
    up: np.ndarray
    switches: np.ndarray
    targets: dict[int, np.ndarray]


@dataclass(frozen=True)
class Rules:
    """Limits on an attacker, in the columns' own units. Missing cells never change.

    Columns are given by name, or by position from 0 where X has no names.

    Parameters
    ----------
    bounds : (low, high) for all columns, or a mapping from column to (low, high)
        Either end may be None. For all columns, an end may hold a number for each.
    frozen, integer, increase_only, decrease_only : columns, or True for all
    valid : function from rows, in X's form, to one bool for each row
        Attacks obey it. The proof ignores it, which is safe, and it is not saved.
    mutable : the only columns that may change, categories too
        By default those of `max_change`, and without that all numeric ones.
    max_change : a mapping from column to its limit
        A number either way, or (down, up). For a category, True or the values that it may take.
    attacked : the classes whose rows the attacker holds; all by default

    Examples
    --------
    >>> rules = Rules(max_change={"length": (0, 30), "service": True}, attacked=["phishing"])
    """

    bounds: Any = None
    frozen: Any = ()
    integer: Any = ()
    increase_only: Any = ()
    valid: Callable[[Any], Any] | None = None
    decrease_only: Any = ()
    mutable: Any = None
    max_change: Mapping[Any, Any] | None = None
    attacked: Any = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Rules:
        """Read a TOML file whose keys are the parameters, apart from `valid`."""
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        keys = [part.name for part in fields(cls) if part.name != "valid"]
        for key in sorted(set(settings) - set(keys)):
            raise ValueError(
                f"has the key {key!r}{_hint(key, keys)}; the keys are {', '.join(keys)}."
            )
        return cls(**settings)

    def as_json(self) -> dict[str, Any]:
        """Return what `Rules(**...)` needs to give the same limits."""
        return {name: _plain(value) for name, value in vars(self).items() if name != "valid"}

    def attacked_among(self, classes: Sequence[Any]) -> np.ndarray:
        """Mark the attacked classes."""
        names = list(classes) if self.attacked is None else _listed(self.attacked)
        found = positions(names, classes)
        if not names or UNSEEN in found:
            named = f"the class {names[found.index(UNSEEN)]!r}" if names else "no class"
            raise ValueError(f"the rules attack {named}, but the classes are {list(classes)[:12]}.")
        return np.isin(np.arange(len(classes)), found)

    def limits(self, schema: Schema) -> Limits:
        """Resolve the rules, and refuse any that name no column or contradict each other."""
        is_category = np.isin(np.arange(schema.width), list(schema.categories))
        is_boolean = np.broadcast_to(
            [kind.startswith("bool") for kind in schema.dtypes], schema.width
        )
        limited, down, up, targets = self._changes(schema, is_boolean)
        named = limited if self.mutable is None else _mask(self.mutable, schema)
        is_chosen = self.mutable is not None or self.max_change is not None
        frozen, integer, rising, falling = (
            _mask(columns, schema)
            for columns in (self.frozen, self.integer, self.increase_only, self.decrease_only)
        )
        low, high = self._bounds(schema)
        # True, for all columns, means all of those that it can.
        own_way = [
            mask & (rule is not True)
            for mask, rule in ((rising, self.increase_only), (falling, self.decrease_only))
        ]
        is_uneven = limited & (down != up)
        for fault, columns in {
            "is both mutable and frozen": named & frozen & (self.mutable is not True),
            "has a max_change, but is not mutable": limited & ~named,
            "is both increase_only and decrease_only": rising & falling & ~is_category,
            "is increase_only, but its max_change lets it fall": rising & is_uneven & (down > 0),
            "is decrease_only, but its max_change lets it rise": falling & is_uneven & (up > 0),
            "has a low bound above its high one": ~(low <= high),
            "holds categories, which have no order": is_category
            & (own_way[0] | own_way[1] | np.isfinite(low) | np.isfinite(high)),
        }.items():
            if columns.any():
                raise ValueError(
                    f"in the rules, column {schema.name(int(columns.argmax()))!r} {fault}."
                )
        down, up = (
            np.where(one_way & ~is_category, 0, most)
            for one_way, most in ((rising, down), (falling, up))
        )
        mutable = (named if is_chosen else ~is_category) & ~frozen & (down + up > 0)
        switches = mutable & is_chosen & (is_category | is_boolean)
        flips = switches & ~is_category
        low[flips], high[flips] = np.maximum(low[flips], 0), np.minimum(high[flips], 1)
        targets = {
            column: targets.get(column, np.ones(len(values), bool))
            for column, values in schema.categories.items()
            if switches[column]
        }
        return Limits(
            mutable, (integer | flips) & ~is_category, low, high, down, up, switches, targets
        )

    def _bounds(self, schema: Schema) -> np.ndarray:
        ends = np.array([[-np.inf], [np.inf]]).repeat(schema.width, 1)
        if isinstance(self.bounds, Mapping):
            for name, pair in self.bounds.items():
                ends[:, _position(name, schema)] = _pair(pair, 1)[:, 0]
        elif self.bounds is not None:
            ends[:, schema.numeric] = _pair(self.bounds, schema.width)[:, schema.numeric]
        return ends

    def _changes(self, schema: Schema, is_boolean: np.ndarray) -> tuple[Any, ...]:
        """Read `max_change`: the columns that it names, their limits, and categories' targets."""
        if not isinstance(self.max_change, Mapping | None):
            raise ValueError(f"max_change={self.max_change!r} must map each column to its limit.")
        named, most, targets = np.zeros(schema.width, bool), np.full((2, schema.width), np.inf), {}
        for name, limit in (self.max_change or {}).items():
            column, is_switch = _position(name, schema), isinstance(limit, bool | np.bool_)
            named[column], known = True, schema.categories.get(column)
            if is_switch and (known is not None or is_boolean[column]):
                most[:, column] = np.inf if limit else 0
            elif known is not None and isinstance(limit, list | tuple | set | np.ndarray):
                found = positions(values := _listed(limit), known)
                if UNSEEN in found:
                    value = values[found.index(UNSEEN)]
                    raise ValueError(
                        f"column {name!r} has no category {value!r}{_hint(value, known)}."
                    )
                targets[column] = np.isin(np.arange(len(known)), found)
            else:
                pair = list(limit) if isinstance(limit, list | tuple | np.ndarray) else [limit] * 2
                pair = [np.inf if end is None else end for end in pair]
                is_size = all(isinstance(end, Real) and float(end) >= 0 for end in pair)
                if known is not None or is_switch or len(pair) != 2 or not is_size:
                    form = (
                        "True or a list of its values"
                        if known
                        else "a size, or the sizes (down, up)"
                    )
                    raise ValueError(
                        f"max_change for column {name!r} must be {form}, not {limit!r}."
                    )
                most[:, column] = pair
        return named, most[0], most[1], targets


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


def _hint(word: Any, known: Sequence[Any]) -> str:
    close = difflib.get_close_matches(str(word), list(map(str, known)), 1)
    return f" (is {close[0]!r} meant?)" if close else ""


def _position(column: Any, schema: Schema) -> int:
    position = positions([column], schema.names or range(schema.width))[0]
    if position == UNSEEN:
        hint = _hint(column, schema.names or ())
        raise ValueError(f"the rules name column {column!r}, which the rows do not have{hint}.")
    return position


def _listed(values: Any) -> list[Any]:
    return np.ravel(np.array(_plain(values), dtype=object)).tolist()


def _mask(columns: Any, schema: Schema) -> np.ndarray:
    mask = np.full(schema.width, columns is True)
    if columns is not None and not isinstance(columns, bool):
        names = _listed(columns)
        if len(names) == schema.width and all(isinstance(name, bool) for name in names):
            return np.array(names)
        mask[positions(names, schema.names or range(schema.width))] = True
        if mask.sum() < len(names) or mask[UNSEEN]:  # only then can a name be unknown
            for name in names:
                _position(name, schema)
    return mask


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [_plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value
