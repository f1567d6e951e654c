"""Choose epsilon and the care that each class gets, by recall on held-out rows."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pullback.certifiers.charts.refinement import Goal
from pullback.core.chart_proof import Freedom, Prover
from pullback.core.charts import Charts

_MAX_RETRIES = 4
_PROBES = 300


def choose(
    trial: Callable[[Goal], Charts],
    goal: Goal,
    faithful: Charts,
    x: Tensor,
    y: Tensor,
    natural_epsilon: Callable[[Tensor], float] | None,
    box: Tensor | None,
) -> tuple[Goal, Charts]:
    """Run short fits until no class of the held-out `x`, `y` is sacrificed to the radius.

    A well separated class that falls far under the `faithful` charts' recall gets more protection.
    An automatic epsilon is halved for any such fall, or cut to those classes' `natural_epsilon`.
    It is also halved while it is out of the held-out rows' reach.
    """
    sizes = y.bincount(minlength=len(goal.protection))

    def hits(charts: Charts) -> Tensor:
        return y[charts.labels[charts.nearest(x)] == y].bincount(minlength=len(sizes))

    reference = hits(faithful)
    misses = sizes - reference
    # Favouring a class that overlaps others only moves the errors to them.
    separated = reference > 3 * misses
    if natural_epsilon is None:
        # The user chose to pay for this budget, so only giving a class up counts.
        needed = torch.minimum(reference / 2, reference - 3 * misses) - 1
    else:
        # Strict where a class is well separated, and lenient where it overlaps or rows are few.
        needed = reference - 0.01 * sizes - 0.3 * misses - (misses + 1).sqrt()
    least = torch.inf
    for _ in range(_MAX_RETRIES + 1):
        charts = trial(goal)
        shortfall = ((needed - hits(charts)) / sizes.clamp(min=1)).clamp(min=0)
        damage, epsilon = float(shortfall.sum()), goal.epsilon
        # In wide rows most of the distance to another class is noise. Charts can reach a budget
        # that large only by memorising the noise, and new rows then get arbitrary labels.
        if natural_epsilon is not None and _usual_radius(charts, box, x, y) < 0.6 * epsilon:
            damage += 1
        # Each retry gives up some radius, so it has to repair a real part of the damage.
        if damage < 0.7 * least:
            best, least = (goal, charts), damage
        if not damage:
            break
        if natural_epsilon is not None:
            epsilon /= 2
            if shortfall.any():
                epsilon = min(epsilon, natural_epsilon(shortfall > 0))
        goal = Goal(epsilon, goal.protection + ((shortfall > 0) & separated))
    return best


def _usual_radius(charts: Charts, box: Tensor | None, x: Tensor, y: Tensor) -> float:
    """Return the median radius of some of the rows that are right; NaN if none is."""
    some = slice(None, None, len(x) // _PROBES + 1)
    x = x if box is None else x.clamp(*box)
    limits = () if box is None else (end - x[some] for end in box)
    winner, radius = Prover(charts.on_device(None))(x[some], Freedom(None, *limits))
    return float(radius[charts.labels[winner] == y[some]].median())
