"""The interface that the defence, the audit and the attacks use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from torch import Tensor

from pullback.core.parts import Certifier, Projection, Projector
from pullback.core.repeats import hold_out, repeat_groups

_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT = 5000


class Attacker(NamedTuple):
    """A mask of the `attacked` classes, and 1 or -1 where a coordinate moves only `one_way`."""

    attacked: Tensor | None = None
    one_way: Tensor | None = None


@dataclass(frozen=True)
class Task:
    """What a manifold is fitted for.

    Attributes
    ----------
    epsilon : the L2 budget to harden for, or None to choose one
    movable : which coordinates of each row an attacker can change; None for all
    generator : the source of all randomness, on the rows' device
    progress : called with the share of the work that is done
    augment : makes variants of a batch of rows that keep their classes
    box : the least and greatest value of each coordinate, shaped (2, d), if there are any
    stretch : from a mask of rows, to how much longer each coordinate would be in units that were
        fitted without them
    attacker : how the threat differs from an L2 ball around every row
    weights : of each class
    decided : the label of each row, where another certifier gives them
    held_out : a mask of the rows to set aside; by default a fifth of each class
    stays_out : they are not learnt from even at the end
    """

    epsilon: float | None = None
    movable: Tensor | None = None
    generator: torch.Generator = field(default_factory=lambda: make_generator(None))
    progress: Callable[[float], None] = lambda done: None
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
    box: Tensor | None = None
    stretch: Callable[[np.ndarray], np.ndarray] | None = None
    attacker: Attacker = field(default_factory=Attacker)
    weights: Tensor | None = None
    decided: Tensor | None = None
    held_out: Tensor | None = None
    stays_out: bool = False


class Manifold(BaseEstimator, ABC):
    """A model of where rows lie. Rows are float64 vectors, and classes count from 0.

    Attributes
    ----------
    epsilon_ : float
        The budget that was given or chosen.
    held_out_distance_ : Tensor
        The distances of training rows that were set aside, taken before any fitting to them.
    to_vectors_ : function
        Set by a defence, for others to put the user's rows in this manifold's units.
    """

    certifies: ClassVar[bool] = False
    keeps_units: ClassVar[bool] = False  # it is supplied in the data's units, so none are fitted
    device = torch.device("cpu")
    epsilon_: float
    n_classes_: int
    held_out_distance_: Tensor
    to_vectors_: Callable[[Any], np.ndarray]

    @property
    def has_classes(self) -> bool:
        """Whether projections have labels. A defence needs an estimator where they do not."""
        return True

    def fit(self, x: Any, y: Any, task: Task | None = None, random_state: Any = None) -> Self:
        """Fit to rows `x` shaped (n_rows, d) with class indices `y`.

        `random_state` seeds the fit where no `task` is given.
        """
        with torch.inference_mode(False), torch.no_grad():
            x = torch.as_tensor(x).detach().to(torch.float64, copy=True)
            y = torch.as_tensor(y, device=x.device).to(torch.long, copy=True)
            task = task or Task(generator=make_generator(random_state, x.device))
            self.n_classes_, self.device = int(y.max()) + 1, x.device
            held_out = set_aside(x, y, task.generator) if task.held_out is None else task.held_out
            self._fit(x, y, held_out, task)
        return self

    @abstractmethod
    def _fit(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> None:
        """Fit, and set `epsilon_` and `held_out_distance_`. `held_out` is a mask of rows."""

    @abstractmethod
    def project(self, x: Tensor) -> Projection:
        """Pull rows back onto the manifold."""

    def land(self, x: Tensor, label: Tensor | None) -> Projection:
        """Serve as a defence's projector. A search finds the label itself."""
        return self.project(x)

    def parts(self) -> tuple[Projector, Certifier | None]:
        """Return what a defence answers with."""
        return self, None

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """Score the classes, shaped (n_rows, n_classes). The largest is the projection's label."""

    def project_with_logits(self, x: Tensor) -> tuple[Projection, Tensor]:
        """Do both, sharing the work where that is costly."""
        return self.project(x), self.logits(x)

    @abstractmethod
    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw `n` points of the manifold, and return them with their classes."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the tensors that `load_state` needs."""

    @abstractmethod
    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Become the fitted manifold that gave `state`; raise ValueError if it is unsound."""


def check_device(device: torch.device | str) -> torch.device:
    """Refuse a device that this machine lacks."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts when built without CUDA
        reason = str(error).splitlines()[0]
        raise ValueError(f"device={device!r} cannot be used: {reason}") from None


def make_generator(random_state: Any, device: torch.device | str = "cpu") -> torch.Generator:
    """Turn scikit-learn's kind of `random_state` into a generator; None draws a fresh seed."""
    generator = torch.Generator(device)
    if random_state is None:
        generator.seed()
        return generator
    return generator.manual_seed(int(check_random_state(random_state).randint(2**31 - 1)))


def starting_epsilon(
    x: Tensor, y: Tensor, generator: torch.Generator, classes: Tensor | None = None
) -> float:
    """Return half the median distance from a row to the nearest row of another class.

    `classes` is a mask that limits the median to the rows of some classes.
    """
    order = torch.randperm(len(x), generator=generator, device=x.device)
    probes = (order if classes is None else order[classes[y[order]]])[:1000]
    others, labels = x[order[:20_000]] - x[probes[0]], y[order[:20_000]]
    nearest = torch.cat(
        [
            torch.cdist(x[rows] - x[probes[0]], others)
            .masked_fill_(y[rows, None] == labels, torch.inf)
            .amin(1)
            for rows in probes.split(50)
        ]
    )
    # A row that two classes share says nothing about the gap between them.
    nearest = nearest[(nearest > 1e-7 * others.norm(dim=1).median()) & nearest.isfinite()]
    return float(nearest.median()) / 2 if len(nearest) else 1.0


def set_aside(x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
    """Mark a random share of each class, never all of one, and a row's copies together."""
    order = torch.randperm(len(y), generator=generator, device=y.device)
    # Classes share the cap in proportion, so that the rows set aside represent the whole.
    quota = (y.bincount() * min(_HELD_OUT_SHARE, _MAX_HELD_OUT / len(y)) + 0.6).floor()
    rows, *parts = (np.asarray(part.cpu()) for part in (x, y, order, quota))
    return torch.from_numpy(hold_out(repeat_groups(rows), *parts)).to(y.device)
