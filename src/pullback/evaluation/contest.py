"""Attack one or two models on the same rows, for the command line and the report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pullback.core.schema import take
from pullback.defense import Defense
from pullback.evaluation.evaluating import as_classifier, evaluate
from pullback.evaluation.result import Evaluation
from pullback.evaluation.scorecard import Scorecard
from pullback.files.labelled import Labelled

_BUDGETS = 0.5, 0.25, 1.5  # of epsilon, for the curve, in the order that they are attacked


@dataclass(frozen=True, eq=False)
class Contestant:
    """A named model's result on some rows, and the means to attack it at another budget."""

    name: str
    model: Any
    rows: Labelled
    result: Evaluation
    _evaluate: Callable[..., Evaluation]

    @classmethod
    def run(
        cls,
        name: str,
        model: Any,
        rows: Labelled,
        limit: int | None,
        seed: int,
        progress: Callable[[float], None],
        **options: Any,
    ) -> Contestant:
        """Attack at most `limit` rows, chosen by `seed`. `options` go to `evaluate`."""
        if not isinstance(model, Defense):  # the chosen rows may lack a class
            model = as_classifier(model, rows.X, rows.y)
        chosen = np.sort(np.random.default_rng(seed).permutation(len(rows.y))[:limit])
        rows = Labelled(take(rows.X, chosen), rows.y[chosen])
        again: Callable[..., Evaluation] = partial(evaluate, model, random_state=seed, **options)
        return cls(name, model, rows, again(rows.X, rows.y, progress=progress), again)

    @property
    def defense(self) -> Defense | None:
        """The model, if it is a defence."""
        return self.model if isinstance(self.model, Defense) else None

    def curve(self) -> tuple[list[float], list[float], list[float] | None]:
        """Return budgets from 0 upwards, with the robust and any certified accuracy at each."""
        result = self.result
        standing = result.right if result.flagged is None else result.right & ~result.flagged
        robust = {0.0: standing | result.robust, 1.0: result.robust}
        # A row that withstands a budget withstands any smaller one, so only the rows that the
        # neighbouring budgets leave in doubt are attacked.
        for share in _BUDGETS:
            most = robust[max(known for known in robust if known < share)]
            larger = [known for known in robust if known > share]
            robust[share] = robust[min(larger)].copy() if larger else np.zeros_like(most)
            if len(rows := np.flatnonzero(most & ~robust[share])):
                X, y = take(self.rows.X, rows), self.rows.y[rows]
                threat = replace(result.threat, epsilon=share * result.epsilon)
                robust[share][rows] = self._evaluate(X, y, threat=threat).robust
        budgets = [share * result.epsilon for share in sorted(robust)]
        shares = [float(robust[share].mean()) for share in sorted(robust)]
        if self.defense is None or result.certified is None:
            return budgets, shares, None
        truth = self.rows.spelled_as(self.defense.classes_.tolist()).y
        card = Scorecard(
            self.defense.guard_.certify(self.rows.X, result.threat), truth, result.attacked
        )
        return budgets, shares, [float(card.certified(budget).mean()) for budget in budgets]


def headline(contest: list[Contestant]) -> tuple[str, list[str], list[list[str]]]:
    """Return the title, header and rows of the table of results."""

    def share(value: float | None) -> str:
        return "none" if value is None else f"{value:.1%}"

    first = contest[0].result
    title = f"Under attack: {first.n_rows:,} rows, {first.budget} {first.epsilon:.3g}"
    figures: dict[str, Callable[[Evaluation], str]] = {
        "Clean": lambda r: share(r.clean_accuracy),
        "Robust, at most": lambda r: share(r.robust_accuracy),
        "  95% interval": lambda r: "{:.1%} to {:.1%}".format(*r.confidence_interval),
        "Certified, at least": lambda r: share(r.certified_accuracy),
        "Stays right, whatever the flags": lambda r: share(r.accuracy_ignoring_flags),
        "Flagged as they stand": lambda r: share(r.flag_rate),
        "Fooled, but flagged": lambda r: share(r.caught_rate),
        "Queries": lambda r: f"{r.queries:,}",
        "Seconds": lambda r: f"{r.seconds:.1f}",
    }
    rows = [[name, *(show(entry.result) for entry in contest)] for name, show in figures.items()]
    return title, ["", *(entry.name for entry in contest)], rows


def verdicts(contest: list[Contestant]) -> list[str]:
    """Say whether the last model holds up better than the first, and pass on any warning."""
    lines = [f"{entry.name}: {sign}" for entry in contest for sign in entry.result.masked_gradients]
    if len(contest) == 2:
        before, after = (entry.result.robust for entry in contest)
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        change = f"from {before.mean():.1%} to {after.mean():.1%}"
        if gained <= lost:
            lines.append(f"Hardening did not help: robust accuracy went {change}.")
        elif gained - lost < 2 * (gained + lost) ** 0.5:  # McNemar's test, at about 5%
            lines.append(f"Hardening did not clearly help: a rise {change} may be chance.")
        else:
            lines.append(f"Hardening raised robust accuracy {change}.")
    return lines
