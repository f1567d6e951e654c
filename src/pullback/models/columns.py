"""What a fitted model reveals of the columns that it takes."""

from __future__ import annotations

from typing import Any

import pandas as pd

from pullback.models.parts import estimators_in


def names(model: Any) -> list[str] | None:
    """Return the names of the model's columns in its order, if it was trained with any."""
    found = getattr(model, "feature_names_in_", None)
    if found is None or found[0] == "Column_0":  # LightGBM's names for an array's columns
        return None
    return [str(name) for name in found]


def width(model: Any) -> int | None:
    """Return the number of columns, for a model that takes flat rows."""
    return getattr(model, "n_features_in_", None)


def categories(model: Any) -> dict[str, pd.Index]:
    """Return the values that the model knows in each named column that it encodes."""
    from pullback.models import boosters

    model = boosters.portable(model) or model
    if hasattr(model, "categories"):
        return dict(model.categories) if isinstance(model.categories, dict) else {}
    found, taken = {}, names(model) or []
    for part in estimators_in(model):
        # Past an imputer, an encoder no longer sees the names.
        steps = [step for _, step in getattr(part, "steps", [("", part)])]
        encoder = next((step for step in steps if hasattr(step, "categories_")), None)
        inputs = names(steps[0]) or []
        if encoder is not None and len(inputs) == len(encoder.categories_):
            for name, values in zip(inputs, encoder.categories_, strict=True):
                if name in taken:
                    found[name] = pd.Index(values, dtype=values.dtype)
    return found
