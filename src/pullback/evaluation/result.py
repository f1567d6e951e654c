"""The result of an evaluation."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import binomtest

from pullback.core.schema import Schema, concatenate, take
from pullback.core.threat import Threat


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The worst case that was found for each row. Arrays have one entry a row.

    Attributes
    ----------
    attacked : the attacker holds the row
    right, flagged : as the row stands; `flagged` is None for a bare model
    broken : the row, or an input within the budget, is wrong and not flagged
    wrong : the row, or an input within the budget, is wrong, flagged or not
    robust : right and not flagged as it stands, and not broken
    certified : right, not flagged, and proved to stay unbroken; None where nothing is proved
    adversarial : X, with the fooling row where one was found
    change : from each row to that one, in the units of the budget
    label : the model's label for that row, or None if it gave no usable answer
    found_by : the attack that fooled each row
    masked_gradients : any signs that gradients mislead, as sentences
    """

    epsilon: float
    norm: float
    threat: Threat
    attacked: np.ndarray
    right: np.ndarray
    robust: np.ndarray
    broken: np.ndarray
    wrong: np.ndarray
    flagged: np.ndarray | None
    certified: np.ndarray | None
    adversarial: Any
    change: np.ndarray
    label: np.ndarray
    found_by: np.ndarray
    queries: int
    seconds: float
    masked_gradients: list[str]
    schema: Schema

    @classmethod
    def join(cls, parts: list[Evaluation], rows: np.ndarray, seconds: float) -> Evaluation:
        """Combine the results for groups of rows, whose positions in X are `rows`."""
        order, first = rows.argsort(), parts[0]
        joined: dict[str, Any] = {
            name: take(concatenate([getattr(part, name) for part in parts]), order)
            for name, value in vars(first).items()
            if isinstance(value, np.ndarray) or name == "adversarial"
        }
        # Groups word the same sign with their own counts; one group's wording is enough.
        signs = max((part.masked_gradients for part in parts), key=len)
        queries = sum(part.queries for part in parts)
        return replace(first, **joined, queries=queries, seconds=seconds, masked_gradients=signs)

    @property
    def n_rows(self) -> int:
        """The number of rows that were attacked."""
        return len(self.right)

    @property
    def clean_accuracy(self) -> float:
        """The share of rows that are right as they stand, whatever their flags."""
        return float(self.right.mean())

    @property
    def robust_accuracy(self) -> float:
        """The share of robust rows. It is an upper bound: a better attack may lower it."""
        return float(self.robust.mean())

    @property
    def certified_accuracy(self) -> float | None:
        """The share of certified rows. It is a proof: no attack gets `robust_accuracy` under it."""
        return None if self.certified is None else float(self.certified.mean())

    @property
    def accuracy_ignoring_flags(self) -> float:
        """The share of rows that stay right under attack, whatever the flags."""
        return float(1 - self.wrong.mean())

    @property
    def flag_rate(self) -> float | None:
        """The share of rows that are flagged as they stand."""
        return None if self.flagged is None else float(self.flagged.mean())

    @property
    def caught_rate(self) -> float | None:
        """The share of rows that were fooled only by inputs that were flagged."""
        return None if self.flagged is None else float((self.wrong & ~self.broken).mean())

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `robust_accuracy`, for the luck of the rows alone."""
        low, high = binomtest(int(self.robust.sum()), self.n_rows).proportion_ci(method="wilson")
        return float(low), float(high)

    @property
    def budget(self) -> str:
        """What `epsilon` is."""
        return "multiple of the limits" if self.threat.is_relative else f"L{self.norm:g} budget"

    def summary(self) -> dict[str, Any]:
        """Return every figure that is not per row, ready for JSON."""
        names = (
            "n_rows epsilon clean_accuracy robust_accuracy confidence_interval certified_accuracy "
            "accuracy_ignoring_flags flag_rate caught_rate queries seconds masked_gradients"
        )
        figures = {name: getattr(self, name) for name in names.split()}
        return figures | {
            "norm": f"{self.norm:g}",
            "found_by": dict(Counter(self.found_by[self.wrong])),
        }

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in self.summary().items() if value is not None)
        return f"Evaluation({', '.join(parts)})"
