"""A manifold of flat charts, with exact projection."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_scalar
from torch import Tensor

from pullback.core import atlas
from pullback.core.arrays import on_device
from pullback.core.atlas import ChartCertifier, ChartProjector, Frame
from pullback.core.chart_proof import Freedom
from pullback.core.charts import Charts
from pullback.core.codec import MAX_ROWS, Encoded
from pullback.core.repeats import repeat_groups
from pullback.manifolds.atlas.covering import cover
from pullback.manifolds.base import Manifold, Projection, Task, make_generator

_FEW_HELD_OUT = 100  # fewer cannot place a threshold, so the other rows take their turns too


class Atlas(Manifold):
    """Bounded flat charts that cover each class, and so have the data's pieces and loops.

    It holds two sets. The *faithful* charts lie on the data, and give the projection, the distance
    and the samples. The *refined* charts start from a coarser cover and are trained for the
    certified radius; the nearest of them gives the class, unless a defence has a mixture for that.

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
        for _ in self.fit_in_stages(x, y, held_out, task):
            pass

    def fit_in_stages(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> Iterator[None]:
        """Fit, and pause once, when all but the refinement's last steps is done."""
        from pullback.certifiers.charts.fitting import ChartFit  # which starts from our cover

        for name, low, high in (
            ("n_charts", 1, None),
            ("dimension", 0, x.shape[1]),
            ("steps", 0, None),
        ):
            if getattr(self, name) is not None:
                check_scalar(getattr(self, name), name, Integral, min_val=low, max_val=high)
        self.n_classes_, self.device = int(y.max()) + 1, x.device
        keep = _thin(y, held_out, task.generator)
        x, y, held_out = x[keep], y[keep], held_out[keep]
        movable, decided = (
            None if part is None else part[keep] for part in (task.movable, task.decided)
        )
        task, origin = replace(task, movable=movable), x.median(0).values
        frame = Frame(
            on_device(origin, None), None if task.box is None else on_device(task.box, None)
        )
        x, sizes = x - origin, (self.n_charts, self.dimension)
        faithful = cover(x[~held_out], y[~held_out], task.generator, *sizes)
        steps = min(2000, 40 * math.isqrt(len(x))) if self.steps is None else self.steps
        fit = ChartFit(
            x, y, held_out, task, frame, faithful, *sizes, steps if decided is None else 0
        )
        self._adopt(ChartProjector(frame, faithful.on_device(None)), fit.try_out(), fit.epsilon)
        self.held_out_distance_ = self._fresh_distances(x, y, held_out, decided, task)
        yield
        rows = ~held_out if task.stays_out else torch.ones_like(held_out)
        self._adopt(self._projector, fit.finish(rows), fit.epsilon)

    def _fresh_distances(
        self, x: Tensor, y: Tensor, held_out: Tensor, decided: Tensor | None, task: Task
    ) -> Tensor:
        """Measure rows against charts, and in units, that were fitted without them."""
        folds = [(held_out if held_out.any() else ~held_out, self.faithful_)]
        if 0 < held_out.sum() < _FEW_HELD_OUT:
            turn = torch.from_numpy(repeat_groups(x.cpu().numpy())).to(y.device)
            turn = torch.randperm(len(x), generator=task.generator, device=y.device)[turn] % 4
            settings = task.generator, self.n_charts, self.faithful_.dimension
            for fold in (~held_out & (turn == number) for number in range(4)):
                fold &= y[~fold].bincount(minlength=self.n_classes_)[y] > 0
                if fold.any():
                    folds.append((fold, cover(x[~fold], y[~fold], *settings)))
        distances, refined = [], self.refined_
        for fold, charts in folds:
            label = refined.labels[refined.nearest(x[fold])] if decided is None else decided[fold]
            residual = charts.locate(charts.nearest_of_class(x[fold], label), x[fold])[0]
            if task.stretch is not None and not fold.all():
                residual *= x.new_tensor(task.stretch(on_device(fold, None)))
            distances.append(residual.norm(dim=1))
        return torch.cat(distances)

    def _adopt(self, projector: ChartProjector, certifier: ChartCertifier, epsilon: float) -> None:
        self._projector, self._certifier, self.epsilon_ = projector, certifier, epsilon

    def parts(self) -> tuple[ChartProjector, ChartCertifier]:
        """Return the faithful charts as a projector, and the refined ones as a certifier."""
        return self._projector, self._certifier

    @property
    def origin_(self) -> Tensor:
        """The point from which the charts' positions count."""
        return torch.as_tensor(self._projector.frame.origin, device=self.device)

    @property
    def faithful_(self) -> Charts:
        """The charts that lie on the data."""
        return self._projector.charts.like(self.origin_)

    @property
    def refined_(self) -> Charts:
        """The charts that give the class."""
        return self._certifier.charts.like(self.origin_)

    def project(self, x: Tensor) -> Projection:
        """Classify by the refined charts, then land on that class's nearest faithful chart."""
        return self._projector.land(x, self._certifier.classify(x, None)[0])

    def certify(self, x: Tensor, movable: Tensor | None = None) -> Projection:
        """Project, and prove an L2 radius for changes to the `movable` coordinates."""
        label, radius = self._certifier.classify(x, Freedom(movable))
        return self._projector.land(x.detach(), label)._replace(radius=radius)

    def logits(self, x: Tensor) -> Tensor:
        """Return minus the squared distance of each class's nearest refined chart, scaled."""
        return self._certifier.logits(Encoded(x, None, None, None, []))

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw a faithful chart and then a point in it, both uniformly."""
        charts, generator = self.faithful_, generator or make_generator(None, self.device)
        index = torch.randint(len(charts), (n,), generator=generator, device=self.device)
        chosen = charts.chosen(index)
        t = chosen.half_widths * torch.empty_like(chosen.half_widths).uniform_(
            -1, 1, generator=generator
        )
        return self.origin_ + chosen.centres + charts.combine(chosen, t), charts.labels[index]

    def state(self) -> dict[str, Any]:
        """Return both sets of charts, and what places and scores them."""
        return atlas.state(*self.parts()) | {"epsilon": np.array(self.epsilon_)}

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Become the atlas that gave `state`, after checking all that the proof assumes."""
        parts = atlas.from_state({name: on_device(part, None) for name, part in state.items()})
        self._adopt(*parts, float(state["epsilon"]))
        self.n_classes_ = int(parts[1].charts.labels.max()) + 1
        self.device = torch.as_tensor(state["origin"]).device
        return self


def _thin(y: Tensor, held_out: Tensor, generator: torch.Generator) -> Tensor | slice:
    """Select no more rows than the schedule can use. Held-out rows and small classes all stay."""
    if len(y) <= MAX_ROWS:
        return slice(None)
    odds = (MAX_ROWS / len(y)) * (y.bincount()[y] / 1000).clamp(max=1) ** -1
    return held_out | (torch.rand(len(y), generator=generator, device=y.device) < odds)
