"""A normalizing flow whose latent has the data's topology."""

from __future__ import annotations

import math
from typing import Any, Self

import torch
from torch import Tensor

from pullback.core.archive import prefixed, section
from pullback.core.arrays import blocks
from pullback.manifolds.base import Task, make_generator, starting_epsilon
from pullback.manifolds.flow import measured, paper
from pullback.manifolds.flow.bijection import Bijection
from pullback.manifolds.flow.training import train
from pullback.manifolds.searched import Found, SearchedManifold
from pullback.topology.clouds import flatten, subsample

_BANK = 400  # starting points for each component


class Flow(SearchedManifold):
    """An invertible generative model, with a density but no certificate.

    By default the latent has a component for each measured piece of each class, and a ring where a
    piece has a loop. A row q is projected to the x that minimises
    ``|x - q|^2 / (2 s^2) - log p(x | component)``, with s four times the data's noise, starting
    from the nearest of a fixed bank of samples.

    Parameters
    ----------
    class_aware : bool
        If False, labels are not used, projections have none, and a defence needs an estimator.
    preset : None or "paper"
        "paper" is the recipe of Jang, Jha and Jha (2020): Real NVP, Gaussians on a circle, and 100
        steps of Adam on ``|G(z) - q| + max p - p(z)`` from a random start in each component.
    steps : int, optional
        Training steps: by default 200 and one a row, up to 1,500; 30,000 for the preset.
    turn : float
        Rotates the preset's latent, in radians. The default latent has no alignment.

    Examples
    --------
    >>> from pullback.manifolds import Curves
    >>> flow = Flow(steps=50).fit(*Curves("circles").draw(600, random_state=0), random_state=0)
    >>> found = flow.project(torch.tensor([[0.0, 1.2]]))
    >>> int(found.label), round(float(found.distance), 1), bool(found.converged)
    (0, 0.2, True)
    """

    def __init__(
        self,
        class_aware: bool = True,
        preset: str | None = None,
        steps: int | None = None,
        turn: float = 0.0,
    ) -> None:
        self.class_aware = class_aware
        self.preset = preset
        self.steps = steps
        self.turn = turn

    @property
    def has_classes(self) -> bool:
        """Whether projections have labels."""
        return self.class_aware

    def _fit(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> None:
        if self.preset not in (None, "paper"):
            raise ValueError(f"preset={self.preset!r} must be None or 'paper'.")
        if x.shape[1] < 2:
            raise ValueError("a Flow needs at least 2 columns; use an Atlas for one.")
        generator = task.generator
        self.epsilon_ = task.epsilon or starting_epsilon(x, y, generator)
        # The network trains in float32, so it sees rows near the origin and of about unit size.
        self.origin_, self.unit_ = x.mean(0), float(x.var(0).mean().sqrt()) or 1.0
        rows, labels = self.inner(x[~held_out]), y[~held_out]
        groups = labels if self.class_aware else torch.zeros_like(labels)
        clouds = (rows[groups == group] for group in groups.unique())
        noises = [flatten(cloud[subsample(len(cloud))].cpu().numpy()).noise for cloud in clouds]
        self.noise_ = max(float(torch.tensor(noises).median()), 0.01)
        seed = int(torch.randint(2**31, (), generator=generator, device=x.device))
        design, schedule = self._method.plan(self, rows, labels, seed)
        self.network_, self.labels_ = design.network, design.labels
        if self.steps is not None:
            schedule = schedule._replace(steps=self.steps)
        with torch.enable_grad():
            train(rows.float(), design, schedule, task)
        self._freeze()
        components = torch.arange(len(self.labels_), device=x.device)[:, None].repeat(1, _BANK)
        self.bank_ = torch.stack([self._method.starts(self, c, generator) for c in components])
        self._measure(x, held_out)

    @property
    def _method(self) -> Any:
        """The module that plans the fit, draws the starts and searches."""
        return paper if self.preset else measured

    def _freeze(self) -> None:
        self.network_.requires_grad_(False).to(self._method.DTYPE)

    def inner(self, x: Any) -> Tensor:
        """Convert rows to the network's own units."""
        return (torch.as_tensor(x).to(self.origin_) - self.origin_) / self.unit_

    @torch.no_grad()
    def log_density(self, x: Any) -> Tensor:
        """Return ``log p(x)``, shaped (n_rows,)."""
        x = self.inner(x).to(self.network_.means)
        parts = [self.network_.mixture_log_density(x[rows]) for rows in blocks(x, 64)]
        return torch.cat(parts).double() - x.shape[1] * math.log(self.unit_)

    def decode(self, z: Tensor, component: Tensor) -> Tensor:
        """Map latents of the given components to rows."""
        x = self.network_.decode(z.to(self.network_.means), component)
        return x.double() * self.unit_ + self.origin_

    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw from the model. Without classes, every label is 0."""
        generator = generator or make_generator(None, self.device)
        component = torch.multinomial(self.network_.log_weights.exp(), n, True, generator=generator)
        points = self.decode(self.network_.draw_latent(component, generator), component)
        return points, self.labels_[component] * self.class_aware

    def _search(self, x: Tensor, **options: Any) -> Found:
        return self._method.search(self, x, options.get("starts"))

    def state(self) -> dict[str, Tensor]:
        """Return the network, the starting points, and the units."""
        numbers = self.origin_.new_tensor([self.epsilon_, self.unit_, self.noise_, self.n_classes_])
        own = {
            "origin": self.origin_,
            "labels": self.labels_,
            "bank": self.bank_,
            "numbers": numbers,
        }
        return own | prefixed(self.network_.state_dict(), "network")

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Become the flow that gave `state`."""
        self.origin_, self.labels_, weights = (
            state["origin"],
            state["labels"],
            section(state, "network"),
        )
        self.epsilon_, self.unit_, self.noise_, classes = state["numbers"].tolist()
        self.n_classes_, self.device = int(classes), self.origin_.device
        layers = sum(name.endswith(".mask") for name in weights)
        width, (components, d) = len(weights["couplings.0.hyper.2.weight"]), weights["means"].shape
        # The shapes decide how much memory the network takes, so the file must really hold as much.
        needed = (
            components * d * d + layers * width * (width + d + components * (not self.preset)) // 2
        )
        if needed > sum(part.numel() for part in weights.values()):
            raise ValueError("the flow's layers do not have the sizes that they claim")
        self.network_ = Bijection(d, components, layers, width, not self.preset).to(self.device)
        self._freeze()
        self.network_.load_state_dict(weights)
        self.bank_ = state["bank"]
        return self
