"""A manifold of flat charts, with exact projection and a certified radius."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Self

import torch
from sklearn.utils import check_scalar
from torch import Tensor

from pullback.core.archive import prefixed, section
from pullback.core.codec import MAX_ROWS
from pullback.core.repeats import repeat_groups
from pullback.manifolds.base import (
    MAX_CLASSES,
    Manifold,
    Projection,
    Task,
    make_generator,
    starting_epsilon,
)
from pullback.manifolds.certificate import ORTHONORMAL_TOLERANCE, Prover
from pullback.manifolds.charts import Charts
from pullback.manifolds.covering import MAX_CHARTS, cover
from pullback.manifolds.refinement import Recipe, Rows, Setting, refine
from pullback.manifolds.selection import choose
from pullback.manifolds.single import Single
from pullback.manifolds.subspace import Subspace

_FEW_HELD_OUT = 100  # fewer cannot place a threshold, so the other rows take their turns too
_RARE = 20  # a class is rare with a held-out row or two, and so many times smaller than the largest
_IMAGE_SPAN, _TABLE_SPAN = 200, 128  # principal directions
_TRIAL_SHARE = 0.2  # of the steps, for each setting that is tried


class Atlas(Manifold):
    """Bounded flat charts that cover each class, and so have the data's pieces and loops.

    It holds two sets. The *faithful* charts lie on the data, and give the projection, the distance
    and the samples. The *refined* charts start from a coarser cover and are trained for the
    certified radius; the nearest of them gives the class.

    Parameters
    ----------
    n_charts : int, optional
        Charts for each class. By default, about the root of its number of rows.
    dimension : int, optional
        Tangent directions of a chart. By default, those that stand out from the local noise.
    steps : int, optional
        Steps of refinement. By default they grow with the number of rows. With 0, the faithful
        charts give the class too.

    Attributes
    ----------
    faithful_, refined_ : Charts
        Positions are relative to `origin_`.
    temperature_ : float
        A class's logit is minus its squared distance over this.

    Examples
    --------
    >>> x = torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 4.0], [2.0, 4.0]], dtype=torch.float64)
    >>> atlas = Atlas(n_charts=1, dimension=0, steps=0).fit(x.repeat(500, 1), [0, 0, 1, 1] * 500)
    >>> found = atlas.certify(torch.tensor([[1.0, 0.5]], dtype=torch.float64))
    >>> int(found.label), round(float(found.distance), 1), round(float(found.radius), 1)
    (0, 0.5, 1.5)
    """

    certifies = True

    def __init__(
        self, n_charts: int | None = None, dimension: int | None = None, steps: int | None = None
    ) -> None:
        self.n_charts = n_charts
        self.dimension = dimension
        self.steps = steps

    def _fit(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> None:
        for name, low, high in (
            ("n_charts", 1, None),
            ("dimension", 0, x.shape[1]),
            ("steps", 0, None),
        ):
            if getattr(self, name) is not None:
                check_scalar(getattr(self, name), name, Integral, min_val=low, max_val=high)
        keep = _thin(y, held_out, task.generator)
        x, y, held_out = x[keep], y[keep], held_out[keep]
        movable = None if task.movable is None else task.movable[keep]
        # Distances come from products of coordinates, which lose digits far from the origin.
        self.origin_ = x.median(0).values
        x = x - self.origin_
        self._set_box(task.box)
        self.faithful_ = charts = cover(
            x[~held_out], y[~held_out], task.generator, self.n_charts, self.dimension
        )
        cell = charts.nearest_of_class(x, y)
        checked = held_out if held_out.any() else ~held_out  # a row a class leaves none to spare
        check_x, check_y = x[checked], y[checked]
        steps = min(2000, 40 * math.isqrt(len(x))) if self.steps is None else self.steps

        def natural_epsilon(classes: Tensor | None = None) -> float:
            return starting_epsilon(x, y, task.generator, classes)

        def run(charts: Charts, rows: Rows, recipe: Recipe, start: float, end: float) -> Charts:
            def progress(done: float) -> None:
                task.progress(start + done * (end - start))

            count = math.ceil((end - start) * steps)
            return refine(charts, rows, recipe, count, task.generator, progress)

        augment = None if task.augment is None else partial(self._augmented, task)
        setting = Setting(augment, self._box, self._subspace(x, y, task))
        recipe = Recipe(task.epsilon or natural_epsilon(), y.new_zeros(self.n_classes_))
        if steps:
            kept = None if movable is None else movable[~held_out]
            rows = Rows.link(x[~held_out], y[~held_out], kept, cell[~held_out], setting)
            draft = self._first_draft(rows, task.generator)
            trial = partial(run, draft, rows, start=0, end=_TRIAL_SHARE)
            tuning = None if task.epsilon else natural_epsilon
            # A row or two cannot show that a class is lost, so a rare one's other rows help.
            sizes = y.bincount()
            judged = checked | ((sizes < 50) & (sizes * _RARE < sizes.max()))[y]
            recipe, charts = choose(trial, recipe, charts, x[judged], y[judged], tuning, self._box)
        # Measure on the held-out rows now; after that, the refined charts learn from them too.
        self._set_refined(charts)
        self.held_out_distance_ = self._fresh_distances(x, y, checked, task)
        hits = int((charts.labels[charts.nearest(check_x)] == check_y).sum())
        temperature = _temperature(
            self._class_distances(check_x), (hits + 0.5) / (len(check_y) + 1)
        )
        if steps:
            known = x[~held_out][:: len(x) // 2000 + 1]
            before = _usual_gap(self._class_distances(known))
            charts = run(charts, Rows.link(x, y, movable, cell, setting), recipe, _TRIAL_SHARE, 1)
            self._set_refined(charts)
            temperature *= _usual_gap(self._class_distances(known)) / before
        self.epsilon_, self.temperature_ = recipe.epsilon, temperature

    def _fresh_distances(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> Tensor:
        """Measure rows against charts, and in units, that were fitted without them."""
        folds = [(held_out, self.faithful_)]
        if held_out.sum() < _FEW_HELD_OUT and not held_out.all():
            turn = torch.from_numpy(repeat_groups(x.cpu().numpy())).to(y.device)
            turn = torch.randperm(len(x), generator=task.generator, device=y.device)[turn] % 4
            settings = task.generator, self.n_charts, self.faithful_.dimension
            for fold in (~held_out & (turn == number) for number in range(4)):
                fold &= y[~fold].bincount(minlength=self.n_classes_)[y] > 0
                if fold.any():
                    folds.append((fold, cover(x[~fold], y[~fold], *settings)))
        distances = []
        for fold, charts in folds:
            label = self.refined_.labels[self.refined_.nearest(x[fold])]
            residual = charts.locate(charts.nearest_of_class(x[fold], label), x[fold])[0]
            stretch = 1.0 if task.stretch is None or fold.all() else task.stretch(fold)
            distances.append((residual * stretch).norm(dim=1))
        return torch.cat(distances)

    def _augmented(self, task: Task, x: Tensor) -> Tensor:
        assert task.augment is not None
        origin = self.origin_.to(x)
        return task.augment(x + origin, task.generator) - origin

    def _subspace(self, x: Tensor, y: Tensor, task: Task) -> Subspace:
        """Choose the directions in which the refined charts of wide rows will lie."""
        d, k = x.shape[1], self.dimension or 0
        if task.box is not None and d > 1.25 * _IMAGE_SPAN > 2 * k:
            return Subspace.leading(x, _IMAGE_SPAN, task.generator)
        is_plain = task.box is None and task.movable is None
        if is_plain and d > 2 * (_TABLE_SPAN + self.n_classes_) and 2 * k < _TABLE_SPAN:
            # A small class adds little variance, so its own direction could be left out.
            means = torch.stack([x[y == label].mean(0) for label in y.unique()])
            return Subspace.leading(x, _TABLE_SPAN, task.generator).including(means)
        return Subspace()

    def _first_draft(self, rows: Rows, generator: torch.Generator) -> Charts:
        """Return the charts that refinement starts from. A boundary needs fewer than a surface."""
        span, count = rows.setting.span, self.n_charts
        d, k, shapeless = rows.x.shape[1], self.dimension, self.faithful_.dimension == 1
        if span.basis is not None and self._box is not None:
            # Images gain more from the directions of a chart than from further charts.
            typical = len(rows.x) // self.n_classes_
            k = min(40, math.isqrt(typical)) if k is None else k
            count = count or min(
                20, math.isqrt(typical) // 3 + 1, MAX_CHARTS // self.n_classes_ + 1
            )
        elif k is None:
            # On most tables, directions past the fourth cost time and gain nothing. But where none
            # stands out, classes are clouds that may differ only in spread, and that takes more.
            k = min(3 * d // 4, 12) if shapeless else min(max(4, d // 16), 24, d - 1)
        draft = span.lifted(cover(span.lower(rows.x), rows.y, generator, count, k, coarse=True))
        return replace(draft, half_widths=1.2 * draft.half_widths)

    def _set_box(self, box: Tensor | None) -> None:
        self.box_, self._box = box, None if box is None else box - self.origin_

    def _set_refined(self, charts: Charts) -> None:
        self.refined_, self.prover_ = charts, Prover(charts, self._box, float(self.origin_.norm()))
        self._single = Single.of(self.origin_, self.faithful_, self.prover_)

    def _clipped(self, x: Tensor) -> Tensor:
        # Clipping brings no two rows further apart, so a radius proved in the box holds outside it.
        return x if self._box is None else x.clamp(*self._box)

    def _residual(self, x: Tensor, label: Tensor) -> Tensor:
        inside = self._clipped(x)
        residual = self.faithful_.locate(self.faithful_.nearest_of_class(inside, label), inside)[0]
        return residual if self._box is None else residual + (x - inside)

    def _landing(self, x: Tensor, winner: Tensor, radius: Tensor | None = None) -> Projection:
        label = self.refined_.labels[winner]
        residual = self._residual(x, label)
        return Projection(x - residual + self.origin_, residual.norm(dim=1), label, radius)

    def project(self, x: Tensor) -> Projection:
        """Classify by the refined charts, then land on that class's nearest faithful chart."""
        if self._single and len(x) == 1 and not x.requires_grad:
            return self._single(x)
        x = x - self.origin_
        return self._landing(x, self.refined_.nearest(self._clipped(x)))

    def certify(self, x: Tensor, movable: Tensor | None = None) -> Projection:
        """Project, and prove a radius for changes to the `movable` coordinates."""
        if self._single and len(x) == 1:
            return self._single(x.detach(), movable, prove=True)
        x = x.detach() - self.origin_
        return self._landing(x, *self.prover_(self._clipped(x), movable))

    def _class_distances(self, x: Tensor) -> Tensor:
        charts, parts = self.refined_, []
        for rows in charts.blocks(x):
            distances = charts.squared_distances(x[rows])
            least = distances.new_full((len(distances), self.n_classes_), torch.inf)
            parts.append(
                least.scatter_reduce(1, charts.labels.expand_as(distances), distances, "amin")
            )
        return torch.cat(parts)

    def logits(self, x: Tensor) -> Tensor:
        """Return ``-d^2 / temperature_`` for each class's nearest refined chart, shifted to 0."""
        distances = self._class_distances(self._clipped(x - self.origin_))
        # With the winner at exactly 0, a cast to float32 cannot turn a narrow lead into a tie.
        return (distances.detach().amin(1, keepdim=True) - distances) / self.temperature_

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw a faithful chart and then a point in it, both uniformly."""
        charts, device = self.faithful_, self.origin_.device
        generator = generator or make_generator(None, device)
        index = torch.randint(len(charts), (n,), generator=generator, device=device)
        widths = charts.half_widths[index]
        t = widths * torch.empty_like(widths).uniform_(-1, 1, generator=generator)
        return self.origin_ + charts.centres[index] + charts.combine(index, t), charts.labels[index]

    def state(self) -> dict[str, Tensor]:
        """Return both sets of charts, and what places and scores them."""
        return {
            **prefixed(self.faithful_.state(), "faithful"),
            **prefixed(self.refined_.state(), "refined"),
            "origin": self.origin_,
            "temperature": self.origin_.new_tensor(self.temperature_),
            "epsilon": self.origin_.new_tensor(self.epsilon_),
        } | ({} if self.box_ is None else {"box": self.box_})

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Become the atlas that gave `state`, after checking all that the proof assumes."""
        self.origin_ = state["origin"]
        self.temperature_, self.epsilon_ = float(state["temperature"]), float(state["epsilon"])
        if not all(part.isfinite().all() for part in state.values()) or self.temperature_ <= 0:
            raise ValueError("the atlas holds numbers that are out of range")
        self.faithful_, refined = (
            _checked(Charts(**section(state, name)), self.origin_)
            for name in ("faithful", "refined")
        )
        if not torch.equal(self.faithful_.labels.unique(), refined.labels.unique()):
            raise ValueError("the two sets of charts have different classes")
        self.n_classes_, self.device = int(refined.labels.max()) + 1, self.origin_.device
        box = state.get("box")
        if box is not None and (box.shape != (2, len(self.origin_)) or (box[0] > box[1]).any()):
            raise ValueError("the box does not fit the rows")
        self._set_box(box)
        self._set_refined(refined)
        return self


def _checked(charts: Charts, origin: Tensor) -> Charts:
    n, k, d = charts.tangents.shape
    numbers = origin, charts.centres, charts.half_widths, charts.tangents
    if (
        [part.shape for part in (*numbers[:3], charts.labels)] != [(d,), (n, d), (n, k), (n,)]
        or {part.dtype for part in numbers} != {torch.float64}
        or charts.labels.dtype != torch.long
        or k > d
        or ((charts.labels < 0) | (charts.labels >= MAX_CLASSES)).any()
        or (charts.half_widths < 0).any()
    ):
        raise ValueError("the charts' shapes, types or signs are wrong")
    error = charts.tangents @ charts.tangents.mT - torch.eye(k, device=origin.device)
    if (error.abs() > ORTHONORMAL_TOLERANCE).any():
        raise ValueError("the charts' tangents are not orthonormal, so no radius would be a proof")
    return charts


def _thin(y: Tensor, held_out: Tensor, generator: torch.Generator) -> Tensor | slice:
    """Select no more rows than the schedule can use. Held-out rows and small classes all stay."""
    if len(y) <= MAX_ROWS:
        return slice(None)
    odds = (MAX_ROWS / len(y)) * (y.bincount()[y] / 1000).clamp(max=1) ** -1
    return held_out | (torch.rand(len(y), generator=generator, device=y.device) < odds)


def _usual_gap(distances: Tensor) -> float:
    """Return the median lead of the nearest class over the next."""
    gaps = distances.topk(min(2, distances.shape[1]), largest=False).values.diff()
    gaps = gaps[(gaps > 0) & gaps.isfinite()]
    return float(gaps.median()) if len(gaps) else 1.0


def _temperature(distances: Tensor, accuracy: float) -> float:
    """Find the temperature at which the mean confidence equals the held-out `accuracy`."""
    gaps = distances - distances.amin(1, keepdim=True)
    middle, step = _usual_gap(distances), 6.0
    for _ in range(16):
        confidence = float((-gaps / middle).softmax(1).amax(1).mean())
        middle, step = middle * math.exp(step if confidence > accuracy else -step), step / 2
    return middle
