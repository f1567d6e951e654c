"""Turn a user's rows into a matrix of cells, and back into the form they came in.

*Cells* are float64, one column for each of the user's columns (or pixels). A category is its
position in the column's list, `UNSEEN` stands for any other, and NaN is a missing cell.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array
from pandas.api import types

from pullback.core.arrays import Array, namespace, on_device
from pullback.core.novelty import never_recurs

UNSEEN = -1
MAX_COLUMNS = 50_000
MAX_CATEGORIES = 2_000  # in one column
_BLOCK_CELLS = 1 << 20

Rows: TypeAlias = Any  # a NumPy array, a DataFrame or a tensor


def take(X: Rows, index: Any) -> Rows:
    """Select rows by position."""
    return X.iloc[index] if isinstance(X, pd.DataFrame) else X[index]


def concatenate(parts: Sequence[Any]) -> Rows:
    """Join blocks of rows that share a form."""
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts)
    return namespace(parts[0]).concat(list(parts))


def loose(name: Any) -> str:
    """Reduce a name or category to what a person would read: no case, stray spaces or quotes.

    Examples
    --------
    >>> loose(" 'Big  One'"), loose("10.0"), loose(10.0)
    ('big one', '10', '10')
    """
    text = " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def positions(wanted: Sequence[Any], known: Sequence[Any]) -> list[int]:
    """Find each of `wanted` in `known`, exactly or else by a unique loose match, or `UNSEEN`."""
    exact = {value: position for position, value in enumerate(known)}
    if all(value in exact for value in wanted):
        return [exact[value] for value in wanted]
    near: dict[str, int] = {}
    for position, value in enumerate(known):
        near[loose(value)] = UNSEEN if loose(value) in near else position
    return [exact.get(value, near.get(loose(value), UNSEEN)) for value in wanted]


def model_columns(wanted: Sequence[Any], known: Sequence[Any]) -> list[int]:
    """Find a model's columns, whose names LightGBM and ONNX converters write with underscores."""
    found = positions(list(wanted), known)
    if UNSEEN not in found:
        return found
    theirs, ours = (
        [loose(re.sub(r"[\W_]", " ", str(n))) for n in names] for names in (wanted, known)
    )
    return [
        ours.index(name) if at == UNSEEN and ours.count(name) == 1 else at
        for at, name in zip(found, theirs, strict=True)
    ]


@dataclass(frozen=True)
class Schema:
    """What the training rows looked like.

    Attributes
    ----------
    form : "frame", "array" or "tensor"
    shape : the shape of one row
    names : the column names, or None without a DataFrame
    dtypes : one name for an array or tensor, one a column for a DataFrame
    categories : the legal values of each categorical column, by position, as JSON holds them
    originals : what it takes to restore each such column as a model was trained on it
        Its values' `type`, whether they are `ordered`, and whether a gap `is_none`, not NaN.

    Examples
    --------
    >>> frame = pd.DataFrame({"size": [1.5, 2.0], "kind": ["tcp", "udp"]})
    >>> Schema.infer(frame).cells(pd.DataFrame({"kind": ["UDP", "icmp"], "size": [3, 4]}))
    array([[ 3.,  1.],
           [ 4., -1.]])
    """

    form: str
    shape: list[int]
    names: list[Any] | None
    dtypes: list[str]
    categories: dict[int, list[Any]] = field(default_factory=dict)
    originals: dict[int, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def infer(cls, X: Rows) -> Schema:
        """Describe rows. Text, dates and pandas categories are categorical."""
        shape, width = list(X.shape[1:]), math.prod(X.shape[1:])
        if not 0 < width <= MAX_COLUMNS:
            raise ValueError(
                f"X has {width} feature(s) (shape={tuple(X.shape)}) while a minimum of 1 is "
                f"required, and at most {MAX_COLUMNS:,} are supported."
            )
        if is_torch_array(X):
            return cls("tensor", shape, None, [str(X.dtype).removeprefix("torch.")])
        if isinstance(X, pd.DataFrame):
            names = [_plain(name) for name in X.columns]
            return cls("frame", shape, names, [_type_name(t) for t in X.dtypes], *_categories(X))
        if X.dtype.kind in "biuf":
            return cls("array", shape, None, [X.dtype.name])
        return cls("array", shape, None, ["O"], *_categories(pd.DataFrame(X, dtype=object)))

    def check_learnable(self, X: Rows) -> None:
        """Refuse a column of training rows for which a defence would flag most later rows."""
        frame = pd.DataFrame(X) if self.categories else pd.DataFrame()
        for column, values in self.categories.items():
            name, cells = self.name(column), frame.iloc[:, column]
            if cells.dtype.kind in "mM":
                raise ValueError(
                    f"column {name!r} holds {cells.dtype} values; convert them to numbers."
                )
            if cells.dtype != "category" and (cause := never_recurs(cells)):
                raise ValueError(
                    f"column {name!r} {cause}, so later rows would be flagged for new values; "
                    "drop it, embed it as numbers, or keep it with astype('category')."
                )
            if len(values) > MAX_CATEGORIES:
                raise ValueError(
                    f"column {name!r} has {len(values):,} categories; "
                    f"the limit is {MAX_CATEGORIES:,}."
                )

    @cached_property
    def _category_types(self) -> dict[int, pd.CategoricalDtype]:
        return {
            column: _restored(values, self.originals.get(column, {}))
            for column, values in self.categories.items()
        }

    @cached_property
    def width(self) -> int:
        """The number of cells in a row."""
        return math.prod(self.shape)

    @cached_property
    def numeric(self) -> list[int]:
        """The positions of the columns that are not categorical."""
        return [column for column in range(self.width) if column not in self.categories]

    def name(self, column: int) -> Any:
        """Return a column's name, or its position when it has none."""
        return column if self.names is None else self.names[column]

    def blocks(self, rows: Rows, outputs: int = 0) -> Iterator[Rows]:
        """Cut rows so that their cells, one-hot vectors and `outputs` take bounded memory."""
        width = self.width + sum(map(len, self.categories.values())) + outputs
        size = max(_BLOCK_CELLS // width, 256)
        return (take(rows, slice(i, i + size)) for i in range(0, max(len(rows), 1), size))

    def columns_in(self, X: Rows) -> list[int]:
        """Locate our columns in `X`: by name between DataFrames, else by position."""
        if isinstance(X, pd.DataFrame) and self.names is not None:
            found = positions(self.names, [_plain(name) for name in X.columns])
            if UNSEEN not in found:
                return found
            if not isinstance(X.columns, pd.RangeIndex):
                absent = [name for name, at in zip(self.names, found, strict=True) if at == UNSEEN]
                more = f" (and {len(absent) - 1} more)" if absent[1:] else ""
                raise ValueError(f"column {absent[0]!r}{more} was in the training rows, not here.")
        width = math.prod(X.shape[1:])
        if width != self.width:
            raise ValueError(
                f"X has {width} features, but Defense is expecting {self.width} features as input."
            )
        axes = [[size for size in shape if size > 1] for shape in (X.shape[1:], self.shape)]
        if min(map(len, axes)) > 1 and axes[0] != axes[1]:
            raise ValueError(f"rows have shape {tuple(X.shape[1:])}, not {tuple(self.shape)}.")
        return list(range(width))

    def cells(self, X: Rows) -> Array:
        """Read rows as cells, shaped (n_rows, width). A tensor keeps its device and graph."""
        columns = self.columns_in(X)
        if not self.categories and is_torch_array(X):
            return X.flatten(1).double()
        if not self.categories and isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
            return X.reshape(len(X), self.width).astype(np.float64, order="C")
        if not self.categories and isinstance(X, pd.DataFrame):
            chosen = X if columns == list(range(X.shape[1])) else X.iloc[:, columns]
            if all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(chosen.dtypes)):
                return np.array(chosen.to_numpy(np.float64), order="C")
        frame = pd.DataFrame(on_device(X, None) if is_torch_array(X) else X)
        cells = np.empty((len(frame), self.width))
        for column, position in enumerate(columns):
            values = frame.iloc[:, position]
            if column in self.categories:
                codes, found = pd.factorize(values)
                known = positions([_plain(value) for value in found], self.categories[column])
                cells[:, column] = np.array([*known, np.nan])[codes]
            else:
                cells[:, column] = _numbers(values, self.name(column))
        return cells

    def rows(self, cells: Array) -> Rows:
        """Write cells in the form of the training rows, as a model fitted to those expects."""
        if self.form == "tensor":
            cells = cells if is_torch_array(cells) else on_device(cells, "cpu")
            dtype = getattr(namespace(cells), self.dtypes[0])
            return _cast_tensor(cells, dtype).reshape(-1, *self.shape)
        if self.form == "array":
            return self._array(cells, np.dtype(self.dtypes[0])).reshape(-1, *self.shape)
        assert self.names is not None
        return pd.DataFrame(dict(zip(self.names, self._series(cells, self.dtypes), strict=True)))

    def rows_like(self, cells: Array, X: Rows, keep_categories: bool = False) -> Rows:
        """Write cells in the form of `X`: its type, index, column order and extra columns.

        With `keep_categories`, unchanged ones come from `X`, so that unseen ones survive.
        """
        kept = list(self.categories) if keep_categories else []
        same = np.ones((len(X), 0), bool)
        if kept:
            before, after = self.cells(X)[:, kept], on_device(cells, None)[:, kept]
            same = (before == after) | np.isnan(before)
        if is_torch_array(X):
            return _cast_tensor(on_device(cells, X.device), X.dtype).reshape(X.shape)
        if isinstance(X, np.ndarray):
            array = self._array(cells, X.dtype)
            if kept:
                array = array.copy()
                array[:, kept] = np.where(same, X[:, kept], array[:, kept])
            return array.reshape(X.shape)
        columns = self.columns_in(X)
        series = dict(zip(columns, self._series(cells, X.dtypes.iloc[columns]), strict=True))
        for at, stays in zip((columns[column] for column in kept), same.T, strict=True):
            new, own = series.pop(at), X.iloc[:, at].reset_index(drop=True)
            if not stays.all():
                mixed = own.astype(object).where(stays, new.astype(object))
                is_coded = own.dtype == "category"
                kind = (
                    pd.CategoricalDtype(
                        own.cat.categories.union(new.cat.categories, sort=False), own.cat.ordered
                    )
                    if is_coded
                    else own.dtype
                )
                series[at] = mixed.astype(kind if is_coded or "str" in str(kind) else object)
        frame = pd.DataFrame({i: series.get(i, X.iloc[:, i].array) for i in range(X.shape[1])})
        return frame.set_axis(X.columns, axis=1).set_axis(X.index)

    def _array(self, cells: Array, dtype: np.dtype) -> np.ndarray:
        if self.categories:
            return pd.DataFrame(dict(enumerate(self._series(cells, ["O"] * self.width)))).to_numpy()
        return np.asarray(_cast(on_device(cells, None), dtype))

    def _series(self, cells: Array, dtypes: Any) -> Iterator[Any]:
        columns = on_device(cells, None).T
        for column, (values, dtype) in enumerate(zip(columns, dtypes, strict=True)):
            if column not in self.categories:
                yield _cast(values, types.pandas_dtype(dtype))
                continue
            codes = np.nan_to_num(values, nan=UNSEEN).astype(int)
            series = pd.Series(pd.Categorical.from_codes(codes, dtype=self._category_types[column]))
            if dtype != "category":
                is_own_type = re.search("str|datetime|period", str(dtype))
                series = series.astype(dtype if is_own_type else object)
            if series.dtype == object and self.originals.get(column, {}).get("is_none"):
                series = series.where(series.notna(), None)
            yield series


def _type_name(dtype: Any) -> str:
    """Name a column's type so that pandas can read the name back."""
    name = str(dtype)
    return "O" if isinstance(dtype, pd.ArrowDtype) and re.search(r"[(<]", name) else name


def _restored(values: list[Any], original: dict[str, Any]) -> pd.CategoricalDtype:
    """Undo `_plain` on a column's categories."""
    kind = original.get("type", "object")
    if kind.startswith("interval"):
        dtype = types.pandas_dtype(kind)
        ends = pd.DataFrame([value[1:-1].split(", ") for value in values]).astype(dtype.subtype)
        index = pd.IntervalIndex.from_arrays(ends[0], ends[1], dtype=dtype)
    elif kind == "date":
        index = pd.Index(pd.to_datetime(values).date)
    else:
        index = pd.Index(values) if kind == "object" else pd.Index(values).astype(kind)
    return pd.CategoricalDtype(index, original.get("ordered", False))


def _plain(value: Any) -> Any:
    """Return a name or category as something that JSON stores exactly."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else str(value)


_NUMBER_KINDS = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}


def _categories(frame: pd.DataFrame) -> tuple[dict[int, list[Any]], dict[int, dict[str, Any]]]:
    """Return `Schema.categories` and `Schema.originals`."""
    categories, originals = {}, {}
    for position in np.flatnonzero([dtype.kind not in "biuf" for dtype in frame.dtypes]).tolist():
        name, column = frame.columns[position], frame.iloc[:, position]
        cells, is_category = column.dropna(), column.dtype == "category"
        kind = types.infer_dtype(cells)
        if kind in _NUMBER_KINDS or not len(cells):
            continue
        if column.dtype.kind == "c" or (
            not is_category and not all(map(_is_one, cells.iloc[:1000]))
        ):
            raise TypeError(f"column {name!r}: each argument must be a string or a number.")
        values = column.cat.categories if is_category else pd.Index(sorted(cells.unique(), key=str))
        categories[position] = [_plain(value) for value in values]
        is_object = values.dtype == object or "str" in str(values.dtype)
        gaps = column[column.isna()].tolist() if column.dtype == object else []
        originals[position] = {
            "type": ("date" if kind == "date" else "object") if is_object else str(values.dtype),
            "ordered": bool(is_category and column.cat.ordered),
            "is_none": bool(gaps) and all(gap is None for gap in gaps),
        }
    return categories, originals


def _is_one(cell: Any) -> bool:
    return types.is_scalar(cell) and not isinstance(cell, complex)


def _numbers(values: pd.Series, name: Any) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        numbers = pd.to_numeric(values.astype(object), errors="coerce")
        wrong = values[numbers.isna() & values.notna()]
        if len(wrong):
            raise ValueError(f"column {name!r} should hold numbers, but has {wrong.iloc[0]!r}.")
        values = numbers
    return values.to_numpy(dtype=np.float64, na_value=np.nan)


def _cast(values: np.ndarray, dtype: Any) -> Any:
    """Convert to `dtype`, unless that would cut off fractions or missing cells."""
    plain = getattr(dtype, "numpy_dtype", dtype)
    if plain.kind not in "biuf":
        return values.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(plain)
    if plain.kind != "f" and not np.array_equal(cast, values):
        return values.copy()
    return cast if plain is dtype else pd.array(cast, dtype=dtype)


def _cast_tensor(cells: Array, dtype: Any) -> Array:
    cast = cells.to(dtype)
    return cast if dtype.is_floating_point or cast.double().equal(cells) else cells
