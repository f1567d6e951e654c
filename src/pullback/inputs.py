"""Accept rows and labels in the forms that Python users have."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array

from pullback.core.arrays import on_device
from pullback.core.schema import Rows


def as_rows(X: Any) -> Rows:
    """Return `X` as a DataFrame, tensor or array with at least two axes, without a copy."""
    if not isinstance(X, pd.DataFrame | np.ndarray) and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if isinstance(X, pd.DataFrame):
        if not X.columns.is_unique:
            name = X.columns[X.columns.duplicated()][0]
            raise ValueError(f"column {name!r} appears more than once.")
        return X
    if (is_torch_array(X) or (type(X) is np.ndarray and X.dtype.kind in "biuf")) and X.ndim > 1:
        return X  # check_array costs more than certifying one row
    from sklearn.utils import check_array

    if isinstance(X, list) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # or the numbers beside the strings would turn into text
    return check_array(X, dtype=None, allow_nd=True, ensure_all_finite=False)


def as_labels(y: Any) -> np.ndarray:
    """Return `y` as an array of one label a row."""
    from sklearn.utils import column_or_1d

    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    labels: np.ndarray = column_or_1d(on_device(y, None) if is_torch_array(y) else y, warn=True)
    if pd.isna(labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise ValueError("y contains NaN, infinity or missing labels; drop those rows.")
    return labels
