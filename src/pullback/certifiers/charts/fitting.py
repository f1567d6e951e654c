"""Fit the charts that give the class: a trial on most rows, and then the rest on all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pullback.certifiers.charts.refinement import Examples, Goal, Setting, refine
from pullback.certifiers.charts.selection import choose
from pullback.certifiers.charts.subspace import Subspace
from pullback.core.atlas import ChartCertifier, Frame
from pullback.core.charts import Charts
from pullback.manifolds.atlas.covering import MAX_CHARTS, cover
from pullback.manifolds.base import Task, starting_epsilon

# Principal directions to keep. Past about this many, more certified no more rows of any data tried.
_IMAGE_SPAN, _TABLE_SPAN = 200, 128
_TRIAL_SHARE = 0.2  # of the steps, for each goal that is tried
_RARE = 20  # a class is rare with few held-out rows, and so many times fewer than the largest


@dataclass(eq=False)
class ChartFit:
    """A fit to rows `x`, which are relative to the `frame`, that starts from `faithful` charts.

    Attributes
    ----------
    certifier : after `try_out`, one that has not seen the held-out rows; after `finish`, the last
    epsilon : the L2 budget that was given or chosen
    """

    x: Tensor
    y: Tensor
    held_out: Tensor
    task: Task
    frame: Frame
    faithful: Charts
    n_charts: int | None
    dimension: int | None
    steps: int

    def try_out(self) -> ChartCertifier:
        """Settle the goal and the temperature on the held-out rows."""
        x, y, task, charts = self.x, self.y, self.task, self.faithful
        # With one row a class, none can be spared.
        checked = self.held_out if self.held_out.any() else ~self.held_out
        natural = partial(starting_epsilon, x, y, task.generator)
        self._box = None if task.box is None else task.box - self.frame.like(x).origin
        self._cell = charts.nearest_of_class(x, y) if self.steps else y
        augment = None if task.augment is None else self._augmented
        span = self._subspace() if self.steps else Subspace()
        self._setting = Setting(augment, self._box, span, task.attacker, task.weights)
        self._goal = Goal(task.epsilon or natural(), torch.zeros_like(y.bincount()))
        if self.steps:
            rows = self._examples(~self.held_out)
            trial = partial(self._run, self._first_draft(rows), rows, start=0, end=_TRIAL_SHARE)
            # A row or two cannot show that a class is lost, so a rare one's other rows help.
            sizes = y.bincount()
            judged = checked | ((sizes < 50) & (sizes * _RARE < sizes.max()))[y]
            tuning = None if task.epsilon else natural
            self._goal, charts = choose(
                trial, self._goal, charts, x[judged], y[judged], tuning, self._box
            )
        self._charts, self.epsilon = charts, self._goal.epsilon
        distances = self._class_distances(checked)
        hits = int((distances.argmin(1) == y[checked].cpu().numpy()).sum())
        self._temperature = _temperature(distances, (hits + 0.5) / (len(distances) + 1))
        return self._certifier()

    def finish(self, rows: Tensor) -> ChartCertifier:
        """Run the remaining steps on a mask of `rows`."""
        if self.steps:
            known = (~self.held_out).nonzero()[:: len(self.x) // 2000 + 1, 0]
            before = _usual_gap(self._class_distances(known))
            self._charts = self._run(
                self._charts, self._examples(rows), self._goal, _TRIAL_SHARE, 1
            )
            self._temperature *= _usual_gap(self._class_distances(known)) / before
        return self._certifier()

    def _certifier(self) -> ChartCertifier:
        return ChartCertifier(self.frame, self._charts.on_device(None), self._temperature)

    def _class_distances(self, rows: Tensor) -> np.ndarray:
        certifier = ChartCertifier(self.frame, self._charts.on_device(None), 1.0)
        x = self.x[rows] + self.frame.like(self.x).origin
        return np.asarray(certifier.class_distances(x).cpu())

    def _examples(self, rows: Tensor) -> Examples:
        movable = None if self.task.movable is None else self.task.movable[rows]
        return Examples.link(self.x[rows], self.y[rows], movable, self._cell[rows], self._setting)

    def _run(self, charts: Charts, rows: Examples, goal: Goal, start: float, end: float) -> Charts:
        def progress(done: float) -> None:
            self.task.progress(start + done * (end - start))

        count = math.ceil((end - start) * self.steps)
        return refine(charts, rows, goal, count, self.task.generator, progress)

    def _augmented(self, x: Tensor) -> Tensor:
        augment: Callable[..., Tensor] = self.task.augment  # type: ignore[assignment]
        origin = self.frame.like(x).origin.to(x)
        return augment(x + origin, self.task.generator) - origin

    def _subspace(self) -> Subspace:
        """Choose the directions in which the refined charts of wide rows will lie."""
        x, y, task, k = self.x, self.y, self.task, self.dimension or 0
        if task.box is not None and x.shape[1] > 1.25 * _IMAGE_SPAN > 2 * k:
            return Subspace.leading(x, _IMAGE_SPAN, task.generator)
        is_plain = task.box is None and task.movable is None and task.attacker.one_way is None
        if is_plain and x.shape[1] > 2 * (_TABLE_SPAN + int(y.max()) + 1) and 2 * k < _TABLE_SPAN:
            # A small class adds little variance, so its own direction could be left out.
            means = torch.stack([x[y == label].mean(0) for label in y.unique()])
            return Subspace.leading(x, _TABLE_SPAN, task.generator).including(means)
        return Subspace()

    def _first_draft(self, rows: Examples) -> Charts:
        """Return the charts that refinement starts from. A boundary needs fewer than a surface."""
        span, count, n_classes = rows.setting.span, self.n_charts, int(self.y.max()) + 1
        d, k, shapeless = rows.x.shape[1], self.dimension, self.faithful.dimension == 1
        if span.basis is not None and self._box is not None:
            # Images gain more from the directions of a chart than from further charts.
            root = math.isqrt(len(rows.x) // n_classes)
            k = min(40, root) if k is None else k
            count = count or min(20, root // 3 + 1, MAX_CHARTS // n_classes + 1)
        elif k is None:
            # On most tables, directions past the fourth cost time and gain nothing. But where none
            # stands out, classes are clouds that may differ only in spread, and that takes more.
            k = min(3 * d // 4, 12) if shapeless else min(max(4, d // 16), 24, d - 1)
        draft = cover(span.lower(rows.x), rows.y, self.task.generator, count, k, coarse=True)
        return replace(span.lifted(draft), half_widths=1.2 * draft.half_widths)


def _usual_gap(distances: np.ndarray) -> float:
    """Return the median lead of the nearest class over the next."""
    gaps = np.diff(np.sort(distances, 1)[:, :2])
    gaps = gaps[(gaps > 0) & np.isfinite(gaps)]
    return float(np.median(gaps)) if len(gaps) else 1.0


def _temperature(distances: np.ndarray, accuracy: float) -> float:
    """Find the temperature at which the mean confidence equals the held-out `accuracy`."""
    gaps = distances - distances.min(1, keepdims=True)
    middle, step = _usual_gap(distances), 6.0
    for _ in range(16):
        confidence = (1 / np.exp(-gaps / middle).sum(1)).mean()
        middle, step = middle * math.exp(step if confidence > accuracy else -step), step / 2
    return middle
