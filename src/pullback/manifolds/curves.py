"""Known curves: the ground truth of the first paper's experiments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from pullback.core.arrays import blocks
from pullback.manifolds.base import Manifold, Projection, Task, make_generator, starting_epsilon

Curve = Callable[[Tensor], Tensor]  # from float64 parameters in [0, 1] to points shaped (n, d)
_NODES = 1000
_STEP = 1e-5


def _arc(u: Tensor, radius: float, turn: float, centre: tuple[float, float] = (0, 0)) -> Tensor:
    return radius * torch.stack([(turn * u).cos(), (turn * u).sin()], -1) + u.new_tensor(centre)


def _spiral(u: Tensor, phase: float) -> Tensor:
    t = u * math.log(15 / math.sqrt(2) + 1)
    return t.exp()[:, None] / 3 * _arc(t + phase, 1, 1)


NAMED: dict[str, list[Curve]] = {
    "moons": [
        partial(_arc, radius=r, turn=math.pi, centre=c) for r, c in [(1, (0, 0)), (-1, (1, 0.5))]
    ],
    "spirals": [partial(_spiral, phase=2 * math.pi * i / 3) for i in range(3)],
    "circles": [partial(_arc, radius=radius, turn=2 * math.pi) for radius in (1, 0.5)],
}


class Curves(Manifold):
    """One parametrised curve for each class, in the data's own units. It needs no fitting.

    Classes are equally likely, and points are uniform in arc length.

    Parameters
    ----------
    curves : "moons", "spirals", "circles", or functions of a tensor of parameters in [0, 1]
        The functions must be smooth a little past both ends.
    noise : float
        The standard deviation of the Gaussian noise in `draw` and `log_density`.

    Examples
    --------
    >>> Curves("circles").project(torch.tensor([[0.0, 1.2]])).distance
    tensor([0.2000], dtype=torch.float64)
    """

    keeps_units = True

    def __init__(self, curves: str | Sequence[Curve] = "moons", noise: float = 0.05) -> None:
        self.curves = curves
        self.noise = noise

    @property
    def _functions(self) -> Sequence[Curve]:
        if isinstance(self.curves, str) and self.curves not in NAMED:
            raise ValueError(f"curves={self.curves!r} must be one of {list(NAMED)}, or functions.")
        return NAMED[self.curves] if isinstance(self.curves, str) else self.curves

    def _fit(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> None:
        shape = len(self._functions), self.nodes(1)[0].shape[1]
        if shape != (self.n_classes_, x.shape[1]):
            raise ValueError(
                f"there are {shape[0]} curves in {shape[1]} dimensions, "
                f"but {self.n_classes_} classes in {x.shape[1]}."
            )
        self.epsilon_ = task.epsilon or starting_epsilon(x, y, task.generator)
        self.held_out_distance_ = self.project(x if len(x) <= 5000 else x[held_out]).distance

    def at(self, shares: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points and unit tangents at `shares` of the length of curves `labels`."""
        rows = torch.arange(len(shares), device=shares.device)
        found = [_with_velocity(c, _by_arc_length(c, shares.double())) for c in self._functions]
        points, velocity = (torch.stack(parts)[labels, rows] for parts in zip(*found, strict=True))
        return points, velocity / velocity.norm(dim=1, keepdim=True)

    def nodes(self, per_curve: int = _NODES) -> tuple[Tensor, Tensor]:
        """Return the midpoints of equal arcs of each curve, and their classes."""
        shares = (torch.arange(per_curve, dtype=torch.float64) + 0.5) / per_curve
        labels = torch.arange(len(self._functions)).repeat_interleave(per_curve)
        return self.at(shares.repeat(len(self._functions)), labels)[0], labels

    def _draw(self, per_curve: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        labels = torch.arange(len(self._functions), device=generator.device).repeat(per_curve)
        shares = torch.rand(len(labels), generator=generator, device=labels.device)
        return *self.at(shares, labels), labels

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw `n` noiseless points, from each curve in turn."""
        per_curve = math.ceil(n / len(self._functions))
        points, _, labels = self._draw(per_curve, generator or make_generator(None))
        return points[:n], labels[:n]

    def draw(self, per_curve: int, random_state: Any = None) -> tuple[Tensor, Tensor]:
        """Draw a noisy data set."""
        generator = make_generator(random_state)
        points, _, labels = self._draw(per_curve, generator)
        return points + self.noise * torch.randn(points.shape, generator=generator), labels

    def offset_points(
        self, per_curve: int = 100, offset: float = 0.2, random_state: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Return points moved by `offset` along both normals of plane curves, and their origins."""
        points, tangents, _ = self._draw(per_curve, make_generator(random_state))
        normals = torch.stack([-tangents[:, 1], tangents[:, 0]], 1)
        return torch.cat([points + offset * normals, points - offset * normals]), points.repeat(
            2, 1
        )

    def log_density(self, x: Any) -> Tensor:
        """Return the density after noise, the integral of ``N(x - p) p_M(p)``, by quadrature."""
        x = torch.as_tensor(x, dtype=torch.float64)
        nodes = self.nodes()[0].to(x.device)
        constant = math.log(len(nodes)) + x.shape[1] / 2 * math.log(2 * math.pi * self.noise**2)
        exponents = (torch.cdist(x[rows], nodes) / self.noise for rows in blocks(x, len(nodes)))
        return torch.cat([(-part.square() / 2).logsumexp(1) for part in exponents]) - constant

    def _residuals(self, x: Tensor) -> Tensor:
        return torch.stack([x - _nearest(curve, x) for curve in self._functions], 1)

    def project(self, x: Any) -> Projection:
        """Find the nearest point of any curve: the paper's ideal invert-and-classify."""
        x = torch.as_tensor(x, dtype=torch.float64)
        residuals = self._residuals(x)
        distance, label = residuals.norm(dim=2).min(1)
        return Projection(x - residuals[torch.arange(len(x)), label], distance, label)

    def logits(self, x: Tensor) -> Tensor:
        """Return ``-d^2 / (2 noise^2)`` for each curve."""
        return -self._residuals(x).square().sum(2) / (2 * self.noise**2)

    def state(self) -> dict[str, Tensor]:
        """Return the budget; the curves are parameters."""
        if not isinstance(self.curves, str):
            raise TypeError("curves that are given as functions cannot be saved without pickle.")
        return {"epsilon": torch.tensor(self.epsilon_, dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Take the budget from `state`."""
        self.epsilon_, self.n_classes_ = float(state["epsilon"]), len(self._functions)
        return self


def _with_velocity(curve: Curve, u: Tensor) -> tuple[Tensor, Tensor]:
    return curve(u), (curve(u + _STEP) - curve(u - _STEP)) / (2 * _STEP)


def _by_arc_length(curve: Curve, shares: Tensor) -> Tensor:
    """Return the parameters at the given shares of the curve's length."""
    cuts = 8 * _NODES
    steps = curve(torch.linspace(0, 1, cuts + 1).to(shares)).diff(dim=0).norm(dim=1)
    ends = steps.cumsum(0)
    index = torch.searchsorted(ends, shares * ends[-1]).clamp(max=cuts - 1)
    return (index + 1 - (ends[index] - shares * ends[-1]) / steps[index]) / cuts


def _nearest(curve: Curve, x: Tensor) -> Tensor:
    """Take the nearest node, and polish it by Newton's method, which also carries the gradient."""
    knots = torch.linspace(0, 1, _NODES + 1, dtype=x.dtype, device=x.device)
    nodes = curve(knots)
    start = knots[
        torch.cat([torch.cdist(x[r].detach(), nodes).argmin(1) for r in blocks(x, _NODES)])
    ]
    if torch.allclose(nodes[0], nodes[-1]):
        low, high = start - 1 / _NODES, start + 1 / _NODES
    else:
        low, high = (start - 1 / _NODES).clamp(min=0), (start + 1 / _NODES).clamp(max=1)
    u = start
    for _ in range(4):
        u = u.detach()
        point, velocity = _with_velocity(curve, u)
        bend = (curve(u + 10 * _STEP) - 2 * point + curve(u - 10 * _STEP)) / (10 * _STEP) ** 2
        curvature = (velocity.square() - (x.detach() - point) * bend).sum(1).clamp(min=1e-9)
        u = (u + ((x - point) * velocity).sum(1) / curvature).clamp(low, high)
    return curve(u)
