"""Leave out the columns that would only make later rows look strange."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import pandas as pd
from pandas.api import types

from pullback.core.novelty import DATE, FREE_TEXT, IDENTIFIER, has_id_name, never_recurs
from pullback.files.intake import Intake

_TIME_NAME = re.compile(
    r"(?i)(^|[\W_])(ts|epoch|created|updated)($|[\W_])|timestamp|time$|date|_at$"
)


def features(
    frame: pd.DataFrame, keep: Collection[Any], model: Intake | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns to learn from, and a note on each that is not. `keep` always stay."""
    taken = model.taken(list(frame.columns)) if model else None
    if model is not None and taken is None and model.width == frame.shape[1]:
        taken = list(frame.columns)
    if taken is not None:
        for name in set(keep) - set(taken):
            raise ValueError(f"--keep {name} cannot be followed: the model does not take it.")
        frame = frame[taken]
    causes = {name: cause for name, column in frame.items() if (cause := _cause(column))}
    staying = [name for name in causes if taken is not None or name in keep]
    words = [name for name in staying if not types.is_numeric_dtype(frame[name])]
    notes = [
        f"Left out column {name!r}, which {cause}{_ADVICE.get(cause, ' (--keep)')}."
        for name, cause in causes.items()
        if name not in staying
    ]
    notes += [
        f"The model takes column {name!r}, which {causes[name]}; a defence flags its new values."
        for name in words
        if name not in keep
    ]
    frame = frame.drop(columns=[name for name in causes if name not in staying])
    if not frame.shape[1]:
        found = "; ".join(f"{name!r} {cause}" for name, cause in list(causes.items())[:4])
        raise ValueError(
            f"has no column to learn from{': ' + found if found else ''}. Text has to be embedded "
            "first: embed it with a language model, and pass the numbers."
        )
    if model is not None and taken is None and model.width not in (None, frame.shape[1]):
        raise ValueError(
            f"has {frame.shape[1]} columns to use, but the model takes {model.width}; choose "
            "them with --drop and --keep."
        )
    # As categories, they are kept on purpose.
    as_categories = {name: "category" for name in words if causes[name] != _LISTS}
    return frame.astype(as_categories) if as_categories else frame, notes


_EMPTY, _LISTS = "is empty", "holds lists of unlike lengths, or of words"
_ADVICE = {_EMPTY: "", _LISTS: "", FREE_TEXT: "; embed it to use it"}


def _cause(column: pd.Series) -> str | None:
    """Say what is wrong with a column, if anything is."""
    if column.dtype.kind in "biuf":
        return _cause_in_numbers(column)
    cells = column.dropna()
    if not len(cells):
        return _EMPTY
    if column.dtype == object and not all(map(types.is_scalar, cells)):
        return _LISTS
    if str(column.name).startswith("Unnamed: 0") and cells.is_unique:
        return IDENTIFIER
    return never_recurs(column)


def _cause_in_numbers(column: pd.Series) -> str | None:
    values, name = column.to_numpy(float, na_value=float("nan")), str(column.name)
    values = values[values == values]
    if not len(values):
        return _EMPTY
    low, high = values.min(), values.max()
    # Seconds to nanoseconds since 1970, from 1995 to 2050.
    is_epoch = any(8e8 <= low / unit <= high / unit < 2.5e9 for unit in (1, 1e3, 1e6, 1e9))
    if is_epoch and low < high and (_TIME_NAME.search(name) or column.is_monotonic_increasing):
        return DATE
    if column.dtype.kind == "b" or high == float("inf") or (values.round() != values).any():
        return None
    if 19_000_101 <= low <= high <= 21_001_231:
        days = pd.to_datetime(pd.unique(values).astype(int).astype(str), "coerce", format="%Y%m%d")
        if days.notna().all():
            return DATE
    count = len(pd.unique(values))
    counts_rows = count == len(column) >= 20 and high - low < 1.1 * count
    names_rows = has_id_name(name) and count >= max(20, len(values) / 10)
    return IDENTIFIER if name.startswith("Unnamed: 0") or counts_rows or names_rows else None
