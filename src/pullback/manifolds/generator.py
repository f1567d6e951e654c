"""Invert and classify through a user's own decoder."""

from __future__ import annotations

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from pullback.manifolds.base import Task, make_generator, starting_epsilon
from pullback.manifolds.searched import Found, SearchedManifold
from pullback.manifolds.solver import descend
from pullback.topology.clouds import subsample

_BANK = 500  # starting points for each class


class Generator(SearchedManifold):
    """The range of a trained GAN or VAE decoder, in the data's own units. It has no certificate.

    A row q is projected to G(z) for the z that minimises ``|G(z) - q|^2 / (2 s^2) + |z|^2 / 2``,
    where s is the typical miss in a coordinate. The decoder is copied, and never trained.

    Parameters
    ----------
    decoder : torch module from standard normal latents shaped (n, latent_dim) to rows
    conditional : bool
        The decoder is called as ``decoder(z, y)``, with indices into the sorted labels.
        Otherwise projections have no class, and a defence needs an estimator.
    steps, restarts : the length of each search, and their number, from the nearest of a fixed bank

    Examples
    --------
    >>> line = nn.Linear(1, 2, bias=False)
    >>> line.weight.data = torch.tensor([[3.0], [0.0]])
    >>> rows = torch.tensor([[-2.0, 0.1], [-1.0, -0.1], [1.0, 0.1], [2.0, -0.1]])
    >>> generator = Generator(line, 1).fit(rows, [0, 0, 1, 1], random_state=0)
    >>> generator.project([[1.5, 2.0]]).points.round(decimals=1).tolist()
    [[1.5, 0.0]]
    """

    keeps_units = True

    def __init__(
        self,
        decoder: nn.Module,
        latent_dim: int,
        conditional: bool = False,
        steps: int = 30,
        restarts: int = 3,
    ) -> None:
        self.decoder = decoder
        self.latent_dim = latent_dim
        self.conditional = conditional
        self.steps = steps
        self.restarts = restarts

    @property
    def has_classes(self) -> bool:
        """Whether projections have labels."""
        return self.conditional

    def _fit(self, x: Tensor, y: Tensor, held_out: Tensor, task: Task) -> None:
        if not isinstance(self.decoder, nn.Module):
            raise TypeError(f"decoder must be a torch module, not {type(self.decoder).__name__}.")
        self.decoder_ = copy.deepcopy(self.decoder).to(x.device).eval().requires_grad_(False)
        # Without classes, the groups only give the restarts different beginnings.
        groups = self.n_classes_ if self.conditional else self.restarts
        self.bank_ = self._latents(groups * _BANK, task.generator).view(groups, _BANK, -1)
        self._images = torch.cat(
            [self._decode(z, y.new_full((_BANK,), g)) for g, z in enumerate(self.bank_)]
        )
        if self._images.shape[1] != x.shape[1]:
            raise ValueError(
                f"the decoder makes {self._images.shape[1]} numbers a row, X has {x.shape[1]}."
            )
        misses = torch.cdist(x[subsample(len(x), 500)], self._images).amin(1)
        self._variance = max(float(misses.median()) ** 2 / x.shape[1], 1e-12)
        self.epsilon_ = task.epsilon or starting_epsilon(x, y, task.generator)
        self._measure(x, held_out)

    def _latents(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.randn(n, self.latent_dim, generator=generator, device=self.device).double()

    def _decode(self, z: Tensor, labels: Tensor) -> Tensor:
        z = z.to(next(self.decoder_.parameters(), z.float()).dtype)
        rows: Tensor = self.decoder_(z, labels) if self.conditional else self.decoder_(z)
        return rows.flatten(1).double()

    def _search(self, x: Tensor, **options: Any) -> Found:
        with torch.inference_mode(False), torch.no_grad():
            gaps, nearest = torch.cdist(x, self._images).view(len(x), -1, _BANK).min(2)
            groups = gaps.topk(min(self.restarts, len(self.bank_)), largest=False).indices
            start = self.bank_[groups, nearest.gather(1, groups)].flatten(0, 1)
            goal, labels = x.repeat_interleave(groups.shape[1], 0), groups.flatten()

            def objective(z: Tensor, rows: Tensor) -> Tensor:
                miss = (self._decode(z, labels[rows]) - goal[rows]).square().sum(1)
                return (miss / self._variance + z.square().sum(1)) / 2

            z, converged = descend(objective, start, 0.01, self.steps, 1e-3)
            points = self._decode(z, labels).view(*groups.shape, -1)
        scores = -(x[:, None] - points).square().sum(2) / (2 * self._variance)
        pick = torch.arange(len(x), device=x.device), scores.argmax(1)
        return Found(
            points[pick], converged.view_as(groups)[pick], groups * self.conditional, scores
        )

    @torch.no_grad()
    def sample(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Decode random latents, of each class in turn. Without classes, every label is 0."""
        labels = torch.arange(n, device=self.device) % self.n_classes_ * self.conditional
        z = self._latents(n, generator or make_generator(None, self.device))
        return self._decode(z, labels), labels

    def state(self) -> dict[str, Tensor]:
        """Refuse: a decoder is code."""
        raise TypeError("a Generator cannot be saved without pickle; fit it again to your decoder.")

    def load_state(self, state: dict[str, Tensor]) -> Self:
        """Refuse, as `state` does."""
        raise ValueError("a Generator is never saved")
