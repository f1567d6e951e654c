"""Virtual points: their anchors, and their coordinates on the simplex."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.training.checks import check_choice, check_count, check_number


def project_simplex(v: Tensor, tau: float = 0.0) -> Tensor:
    r"""Project rows onto :math:`\{\gamma \ge 0, \sum_k \gamma_k = 1, \gamma_1 \ge \tau\}`.

    The result is :math:`\tau e_1 + \max(v - \tau e_1 - \theta, 0)`, with the one :math:`\theta`
    for each row that makes it sum to 1.

    Parameters
    ----------
    v : Tensor of shape (..., n_anchors)
    tau : the least weight of the first anchor, from 0 to 1

    Returns
    -------
    Tensor of that shape. It is float64 if `v` is, and otherwise float32.

    Examples
    --------
    >>> project_simplex(torch.tensor([[0.5, 1.0, -1.0]]))
    tensor([[0.2500, 0.7500, 0.0000]])
    >>> project_simplex(torch.tensor([[0.5, 1.0, -1.0]]), tau=0.6)
    tensor([[0.6000, 0.4000, 0.0000]])
    """
    check_number("tau", tau, high=1)
    if not v.ndim or not v.shape[-1]:
        raise ValueError(f"v has shape {tuple(v.shape)}; its rows need at least one coordinate.")
    v = v.to(precise(v))
    ranks = torch.arange(1, v.shape[-1] + 1, device=v.device, dtype=v.dtype)
    floor = tau * (ranks == 1).to(v.dtype)
    # A common offset changes nothing, and a large one would swallow the sum in rounding.
    v = v - v.amax(-1, keepdim=True) - floor
    sums = v.sort(-1, descending=True).values.cumsum(-1)
    theta = ((sums - (1 - tau)) / ranks).amax(-1, keepdim=True)
    return (v - theta).clamp(min=0) + floor


def precise(x: Tensor) -> torch.dtype:
    """Return the type for weights that mix `x`: in half precision they would not sum to 1."""
    return torch.promote_types(x.dtype, torch.float32)


def host_generator(generator: torch.Generator | None) -> np.random.Generator:
    """Derive a NumPy generator, since torch's Dirichlet and Beta take none."""
    device = "cpu" if generator is None else generator.device
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=device)))


class Virtual(NamedTuple):
    r"""Points :math:`\sum_k \gamma_k z_k` between anchor rows :math:`z_k`.

    Attributes
    ----------
    index : Tensor of shape (n_points, n_anchors)
        The anchors' row numbers.
    gamma : Tensor of that shape, or (1, n_anchors) for coordinates that all points share

    Examples
    --------
    >>> virtual = Virtual(torch.tensor([[0, 1]]), torch.tensor([[0.25, 0.75]]))
    >>> virtual.blend(torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]]))
    tensor([[0.2500, 0.7500, 1.0000]])
    """

    index: Tensor  # type: ignore[assignment]
    gamma: Tensor

    @classmethod
    def on(cls, x: Tensor, index: np.ndarray | Tensor, gamma: np.ndarray | Tensor) -> Virtual:
        """Put drawn anchors and coordinates on the device of the rows `x`."""
        coordinates = torch.as_tensor(gamma, dtype=precise(x), device=x.device)
        return cls(torch.as_tensor(index, device=x.device), coordinates)

    def blend(self, rows: Tensor) -> Tensor:
        """Mix rows shaped (n_rows, ...), be they inputs or labels, into (n_points, ...)."""
        # Not a matrix product, which autocast would round.
        weights = self.gamma.T.reshape(*self.gamma.T.shape, *[1] * (rows.ndim - 1))
        total = weights[0] * rows[self.index[:, 0]]
        for k in range(1, len(weights)):
            total = total.addcmul(weights[k], rows[self.index[:, k]])
        return total.to(rows.dtype) if rows.is_floating_point() else total

    def with_steepest_row(self, x: Tensor, gradient: Tensor, weight: float | Tensor) -> Virtual:
        """Give each point one more anchor: a near row of `x` that lies up its `gradient`.

        It is a Frank-Wolfe step on the simplex of all rows, towards the row with the most rise for
        its squared distance. A row at the mean distance gets `weight`; a nearer one gets more, so
        that steps are equally long, but under half. A point with no row uphill stays where it is.

        Examples
        --------
        >>> x = torch.tensor([[0.0, 0.0], [3.0, 0.0], [0.0, 3.0]])
        >>> start = Virtual(torch.tensor([[0]]), torch.ones(1, 1))
        >>> start.with_steepest_row(x, torch.tensor([[1.0, 2.0]]), 0.25).blend(x)
        tensor([[0.0000, 0.5000]])
        """
        with torch.autocast(x.device.type, enabled=False):
            rows = x.detach().flatten(1).to(precise(x))
            rows = rows - rows.mean(0)  # products lose digits far from the origin
            points, gradient = self.blend(rows), gradient.flatten(1).to(rows.dtype)
            rise = gradient @ rows.T - (gradient * points).sum(1, keepdim=True)
            run = torch.cdist(points, rows)
        run = run / run.mean()
        # A row that is already much of the point is near, but leads nowhere new.
        held = torch.zeros_like(run).scatter_add_(
            1, self.index, self.gamma.expand(self.index.shape).to(run)
        )
        score, index = (rise / (run + 0.1) ** 2).masked_fill(held > 0.05, 0).max(1, keepdim=True)
        step = (weight / run.gather(1, index)).clamp(max=0.45).where(score > 0, 0).to(self.gamma)
        gamma = torch.cat([(1 - step) * self.gamma, step], 1)
        return Virtual(torch.cat([self.index, index], 1), gamma)


@dataclass(frozen=True)
class Anchors:
    """A rule for drawing virtual points.

    Parameters
    ----------
    rule : "neighbours" or "random"
        A random row and its nearest rows, with uniform weights that are then normalised; or
        distinct random rows, with Dirichlet weights.
    n_anchors : rows in a set; by default 5 neighbours or 2 random rows
    alpha : the Dirichlet concentration
    per_set : points that share a set of anchors, each from its own start

    Examples
    --------
    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> virtual = Anchors("neighbours", n_anchors=2).draw(x, 50)
    >>> bool(((virtual.blend(x) - 5.5).abs() > 4.49).all())  # none falls in the gap
    True
    """

    rule: str = "neighbours"
    n_anchors: int | None = None
    alpha: float = 0.5
    per_set: int = 1

    def __post_init__(self) -> None:
        check_choice("anchors", self.rule, ("neighbours", "random"))
        if self.n_anchors is not None:
            check_count("n_anchors", self.n_anchors, least=2)
        check_number("alpha", self.alpha, positive=True)
        check_count("per_set", self.per_set)

    def draw(self, x: Tensor, n_points: int, generator: torch.Generator | None = None) -> Virtual:
        """Draw `n_points` virtual points between the rows of `x`, shaped (n_rows, ...)."""
        rng, near = host_generator(generator), self.rule == "neighbours"
        size = min(self.n_anchors or (5 if near else 2), len(x))
        n_sets = -(-n_points // self.per_set)
        if near:
            first = torch.as_tensor(rng.integers(len(x), size=(n_sets, 1)), device=x.device)
            apart = distances(x.detach()[first[:, 0]], x.detach())
            # A repeat of the first anchor must not take its place.
            index = apart.scatter(1, first, -1.0).topk(size, largest=False).indices
            gamma = 1 - rng.random((n_points, size))
            gamma /= gamma.sum(1, keepdims=True)
        else:
            sets = [rng.choice(len(x), size, replace=False) for _ in range(n_sets)]
            index = torch.as_tensor(np.array(sets, dtype=np.int64).reshape(n_sets, size))
            gamma = rng.dirichlet([self.alpha] * size, n_points)
        return Virtual.on(x, index.repeat_interleave(self.per_set, 0)[:n_points], gamma)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Return Euclidean distances shaped (len(a), len(b)), whose gradient at 0 is 0."""
    a, b = (part.flatten(1).to(precise(part)) for part in (a, b))
    is_wide = a.is_cpu and a.dtype == torch.float32 and a.shape[1] > 64
    if is_wide and not (a.requires_grad or b.requires_grad):
        centre = b.mean(0)  # in float64 the quick form keeps float32's digits
        return torch.cdist(a.double() - centre, b.double() - centre).float()
    # The matrix-product form loses the short distances, which are the ones that matter.
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
