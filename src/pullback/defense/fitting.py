"""Fit a manifold and a certifier to one threat, and choose between certifiers on held-out rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.certifiers import scoring
from pullback.certifiers.warps import RandomWarp
from pullback.core.arrays import on_device
from pullback.core.calibration import Calibration, passed_by
from pullback.core.codec import Codec
from pullback.core.threat import Threat
from pullback.manifolds import Atlas, Manifold, Task
from pullback.manifolds.base import Attacker, set_aside, starting_epsilon

_FEW_ROWS = 2000  # below this, a row has a say in its own units
_FEWEST_TO_COMPARE = 500  # rows; with fewer, the held-out ones cannot tell two certifiers apart
_CLEARLY = 0.005  # by which a mixture has to beat the charts, which answer much sooner


class Fitted(NamedTuple):
    """What a fit gives besides the manifold itself."""

    certifier: Any
    threat: Threat
    calibration: Calibration | None
    threshold: float


@dataclass(eq=False)
class Fit:
    """One fit to `cells` with class indices `y`.

    Attributes
    ----------
    threat : its epsilon is only a placeholder, unless `is_given`
    attacked, weights : one entry for each class; no weights if they are equal
    scale_rule : what the codec's scale was fitted by
    """

    manifold: Manifold
    codec: Codec
    cells: np.ndarray
    y: Tensor
    threat: Threat
    is_given: bool
    attacked: np.ndarray
    weights: np.ndarray | None
    false_positive_rate: float | None
    scale_rule: Any
    augment: Any
    generator: torch.Generator
    progress: Callable[[float], None]

    def run(self, certifier: str, false_alarm_rate: float) -> Fitted:
        """Fit `manifold` in place, and return the rest."""
        self.rows = self.codec.encode(on_device(self.cells, self.y.device))
        self.held_out = set_aside(self.rows.vectors, self.y, self.generator)
        task, manifold = self._task(), self.manifold
        if isinstance(manifold, Atlas):
            found, threat, calibration = self._with_atlas(manifold, task, self._kinds(certifier))
        else:
            manifold.fit(self.rows.vectors, self.y, task)
            found, threat, calibration = None, self._threat_for(manifold.epsilon_), None
        # Rows that lie exactly on the manifold must not be flagged for their rounding error.
        floor = 1e-6 * float(self.rows.vectors.std(0).norm())
        distances = on_device(manifold.held_out_distance_, None)
        return Fitted(
            found, threat, calibration, max(passed_by(distances, false_alarm_rate), floor)
        )

    def _kinds(self, certifier: str) -> list[str]:
        """List the certifiers that could serve."""
        threat, schema, n_classes = self.threat, self.codec.schema, len(self.attacked)
        if certifier != "auto":
            return [certifier]
        if threat.norm != 2 or threat.is_relative or threat.limits.switches.any():
            return ["mixture"]
        is_tuned = any(value is not None for value in self.manifold.get_params().values())
        is_smooth = threat.limits.mutable.all() and not threat.limits.integer.any()
        is_counted = self.codec.whole.mean() >= 1 / 3  # or made of categories
        is_small = len(schema.shape) == 1 and schema.width * n_classes <= 1000
        # On measurements under a given ball, the charts measured better.
        suits_charts = n_classes > 2 or (self.is_given and not is_counted)
        if is_tuned or not is_small or (is_smooth and suits_charts):
            return ["charts"]
        if len(self.y) < _FEWEST_TO_COMPARE * (1 if is_counted else 2):
            return ["mixture" if threat.limits.integer.any() else "charts"]
        return ["charts", "mixture"]

    def _with_atlas(
        self, atlas: Atlas, task: Task, kinds: list[str]
    ) -> tuple[Any, Threat, Calibration | None]:
        x, y, held_out = self.rows.vectors, self.y, self.held_out
        # With one row a class, none can be spared.
        checked = on_device(held_out if held_out.any() else ~held_out, None)
        rows, truth = self.codec.encode(self.cells[checked]), on_device(y, None)[checked]
        merit = partial(
            scoring.merit, rows=rows, y=truth, attacked=self.attacked, proves=self.is_given
        )
        best, kind = -math.inf, kinds[0]
        if "charts" in kinds:
            stages = atlas.fit_in_stages(x, y, held_out, task)
            next(stages)
            charts, threat = atlas.parts()[1], self._threat_for(atlas.epsilon_)
            logits = charts.logits(rows)
            best = merit(charts, threat, logits) + _CLEARLY if kinds[1:] else best
        if "mixture" in kinds:
            mixture = self._mixture(is_contender="charts" in kinds)
            trial = mixture.try_out()
            if not kinds[1:] or merit(trial, mixture.threat, mixture.logits(checked)) > best:
                kind = "mixture"
        if kind == "mixture":
            mixture.settle()
            logits, threat = mixture.logits(checked), mixture.threat
            certifier: Any = mixture.finish()
        else:
            next(stages, None)
            certifier = atlas.parts()[1]
        shift = np.zeros(logits.shape[1])
        if (rate := self.false_positive_rate) is not None:
            logits = logits if kind == "mixture" else certifier.logits(rows)
            shift = scoring.operating_shift(logits, truth, self._negative, rate)
        elif self.weights is not None and kind == "charts":
            # The charts' loss hardly moves a boundary for a weight, so half of it acts here.
            shift = np.log(self.weights[: len(shift)] / self.weights.max()) / 2
        if shift.any():
            certifier, logits = certifier.shifted(shift), logits + shift
        if kind == "mixture":  # a row's distance is from the charts of the class that it gets
            labels = y.clone()
            labels[on_device(checked, y.device)] = on_device(logits.argmax(1), y.device)
            atlas.fit(x, y, replace(task, decided=labels, progress=lambda done: None))
        elif self.attacked.all() and not shift.any():
            return certifier, threat, None  # their temperature has calibrated them
        return certifier, threat, scoring.calibrate(logits, truth)

    @property
    def _negative(self) -> int:
        """The class that is not the positive one: that is the attacked one, or else the last."""
        return int(self.attacked[0] and not self.attacked[1])

    def _mixture(self, is_contender: bool) -> Any:
        from pullback.certifiers.mixture.fitting import MixtureFit  # numba takes time to import

        threat = self.threat
        if not self.is_given:
            threat = self._threat_for(starting_epsilon(self.rows.vectors, self.y, self.generator))
        seed = int(
            torch.randint(2**31, (), generator=self.generator.clone_state(), device=self.y.device)
        )
        rate = self.false_positive_rate
        return MixtureFit(
            self.cells,
            self.y.cpu(),
            self.held_out.cpu(),
            threat,
            self.is_given,
            torch.from_numpy(self.attacked),
            torch.from_numpy(np.ones(len(self.attacked)) if self.weights is None else self.weights),
            None if rate is None else (self._negative, rate),
            torch.Generator().manual_seed(seed),
            (lambda done: self.progress(0.2 + 0.8 * done)) if is_contender else self.progress,
        )

    def _budget_of(self, length: float) -> float:
        """Return the threat's usual budget for changes of this `length` as vectors."""
        rows = self.codec.encode(self.cells[:: len(self.cells) // 200 + 1])
        with np.errstate(all="ignore"):
            return float(np.median(self.threat.from_length(np.full(len(rows.cells), length), rows)))

    def _threat_for(self, length: float) -> Threat:
        """Give the threat an epsilon, if it has none, that suits an L2 `length`."""
        if self.is_given:
            return self.threat
        if not self.threat.is_plain:
            budget = self._budget_of(length) if self.threat.norm else 1.0
            length = budget if budget < self.threat.largest_radius else length  # nothing can move
        return replace(self.threat, epsilon=length)

    def _task(self) -> Task:
        """Write the threat for a manifold, as an L2 ball that holds its usual changes."""
        threat, codec, rows, device = self.threat, self.codec, self.rows, self.y.device
        length, movable, one_way = threat.epsilon if self.is_given else None, rows.movable, None
        if not threat.is_plain:
            free, source = threat.freedom(rows).movable, on_device(rows.layout[0], None)
            movable = None if free is None or free.all() else free
            ways = (threat.limits.down == 0).astype(int) - (threat.limits.up == 0)
            one_way = on_device(ways[source] * (source >= 0), device) if ways.any() else None
            rate = self._budget_of(1.0) if threat.norm else 0
            length = length / rate if length and 0 < rate < threat.largest_radius else None
        box, weights = codec.pixel_box(), self.weights
        stretch = partial(codec.stretch, self.cells, self.scale_rule)
        return Task(
            length,
            movable,
            self.generator,
            self.progress,
            _augmenter(self.augment, codec),
            None if box is None else on_device(box, device),
            stretch if len(self.y) < _FEW_ROWS else None,
            Attacker(None if self.attacked.all() else on_device(self.attacked, device), one_way),
            None if weights is None else on_device(weights[: int(self.y.max()) + 1] ** 0.5, device),
            held_out=self.held_out,
            stays_out=self.false_positive_rate is not None,
        )


def _augmenter(augment: Any, codec: Codec) -> Callable[[Tensor, torch.Generator], Tensor] | None:
    """Turn an augmentation of rows in their own shape and units into one of vectors."""
    if isinstance(augment, str) and augment == "auto":
        augment = RandomWarp() if codec.is_plain and RandomWarp.suits(codec.schema.shape) else None
    if augment is None:
        return None
    if not (callable(augment) and codec.is_plain):
        raise ValueError(f"augment={augment!r} must be a function, and X all numbers with no gaps.")

    def on_vectors(vectors: Tensor, generator: torch.Generator) -> Tensor:
        rows = codec.scale.invert(vectors).to(vectors).view(-1, *codec.schema.shape)
        return codec.scale.apply(augment(rows, generator).flatten(1)).to(vectors)

    return on_vectors
