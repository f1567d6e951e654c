"""Walk all that a scikit-learn estimator holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np


def parts(item: Any) -> list[Any]:
    """Return an object's attributes and items."""
    found = [] if isinstance(item, type) else list(getattr(item, "__dict__", {}).values())
    if isinstance(item, dict):
        found += item.values()
    elif isinstance(item, list | tuple | set):
        found += item
    elif isinstance(item, np.ndarray) and item.dtype == object:
        found += item.flat
    return found


def estimators_in(model: Any) -> Iterator[Any]:
    """Yield `model`, if it is an estimator, and each one inside it."""
    pending, seen = [model], set()
    while pending:
        item = pending.pop()
        is_estimator = hasattr(item, "get_params") and not isinstance(item, type)
        if id(item) not in seen and (
            is_estimator or isinstance(item, list | tuple | dict | np.ndarray)
        ):
            seen.add(id(item))
            pending += parts(item)
            if is_estimator:
                yield item
