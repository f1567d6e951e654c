"""Refuse bad settings, in one wording."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, high: float = math.inf, positive: bool = False) -> None:
    """Require a finite number from 0 to `high`, and not 0 itself if `positive`."""
    finite = isinstance(value, Real) and math.isfinite(value)
    if not (finite and 0 <= value <= high) or (positive and value == 0):
        low = "above 0" if positive else "at least 0"
        top = "finite" if high == math.inf else f"at most {high:g}"
        raise ValueError(f"{name}={value!r} must be {low} and {top}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Require a whole number of `least` or more."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be a whole number, at least {least}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Require one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")
