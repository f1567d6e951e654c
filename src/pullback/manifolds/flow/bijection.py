"""The network of a flow: a mixture latent, and coupling layers that carry it to the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Bijection(nn.Module):
    """Invertible maps from rows x to latents z, one for each component of the latent.

    A row is standardised, and then goes through affine couplings. Component c is Gaussian, with
    mean ``means[c]`` and spread ``spreads[c]``. Where ``rings[c]`` is positive, its first two
    coordinates instead have a uniform angle, and a length whose logarithm is Gaussian with that
    spread. Where ``bars[c]`` is, its first coordinate is uniform on [-1, 1], plus such noise.

    With `conditional`, the couplings are told the component, so each has a map of its own and none
    has to find its way around another. Otherwise they share one map, as in Real NVP.
    """

    centres: Tensor
    whitening: Tensor
    colouring: Tensor
    log_volumes: Tensor
    means: Tensor
    spreads: Tensor
    rings: Tensor
    bars: Tensor
    log_weights: Tensor

    def __init__(
        self, d: int, components: int, layers: int, width: int, conditional: bool, seed: int = 0
    ) -> None:
        super().__init__()
        from zuko.flows import GeneralCouplingTransform

        self.conditional = conditional
        settings: dict[str, Any] = {
            "context": components if conditional else 0,
            "hidden_features": (width, width),
            "activation": nn.SiLU if conditional else nn.ReLU,
        }
        # Layers take no generator, so the global one is borrowed and put back.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            masks = [torch.arange(d) % 2 == layer % 2 for layer in range(layers)]
            self.couplings = nn.ModuleList(
                GeneralCouplingTransform(d, mask=mask, **settings) for mask in masks
            )
        for name, parameter in self.couplings.named_parameters():
            if conditional and ".hyper.4." in name:
                parameter.data.zero_()  # start as the identity, where the latent already fits
        shapes = {"centres": (d,), "whitening": (d, d), "colouring": (d, d), "means": (d,)}
        for name in (*shapes, "log_volumes", "spreads", "rings", "bars", "log_weights"):
            self.register_buffer(name, torch.zeros(components, *shapes.get(name, ())))

    def place(self, component: Any, centre: Tensor, axes: Tensor, lengths: Tensor) -> None:
        """Standardise `component` about `centre`, by `lengths` along orthonormal rows `axes`."""
        self.centres[component] = centre.to(self.centres)
        self.whitening[component] = (axes / lengths[:, None]).T.to(self.centres)
        self.colouring[component] = (axes * lengths[:, None]).to(self.centres)
        self.log_volumes[component] = lengths.log().sum().to(self.centres)

    def _context(self, component: Tensor) -> Tensor | None:
        one_hot = nn.functional.one_hot(component, len(self.means))
        return one_hot.to(self.means) if self.conditional else None

    def _times(self, matrices: Tensor, x: Tensor, component: Tensor) -> Tensor:
        if not self.conditional:
            return x @ matrices[0]
        every = (x @ matrices.transpose(0, 1).flatten(1)).view(len(x), len(matrices), x.shape[1])
        return every[torch.arange(len(x), device=x.device), component]

    def encode(self, x: Tensor, component: Tensor) -> tuple[Tensor, Tensor]:
        """Return z, and the logarithm of the Jacobian determinant of the map from x."""
        z = self._times(self.whitening, x - self.centres[component], component)
        log_jacobian, context = -self.log_volumes[component], self._context(component)
        for coupling in self.couplings:
            z, change = coupling(context).call_and_ladj(z)
            log_jacobian = log_jacobian + change
        return z, log_jacobian

    def decode(self, z: Tensor, component: Tensor) -> Tensor:
        """Invert `encode`."""
        context = self._context(component)
        for coupling in reversed(self.couplings):
            z = coupling(context).inv(z)
        return self._times(self.colouring, z, component) + self.centres[component]

    def latent_log_density(self, z: Tensor, component: Tensor) -> Tensor:
        """Return the log density of each z under its own component."""
        spread, ring = self.spreads[component, None], self.rings[component]
        terms = (
            -((z - self.means[component]) / spread).square() / 2
            - (spread * math.sqrt(2 * math.pi)).log()
        )
        log_length = (z[:, :2].square().sum(1) + 1e-20).log() / 2
        width = ring.where(ring > 0, 1.0)
        around = (
            -(log_length / width).square() / 2
            - (width * (2 * math.pi) ** 1.5).log()
            - 2 * log_length
        )
        bar = self.bars[component]
        # The far end of a bar is too many spreads away to matter.
        along = torch.special.log_ndtr((1 - z[:, 0].abs()) / bar.where(bar > 0, 1.0)) - math.log(2)
        plane = along.where(bar > 0, terms[:, 0]) + terms[:, 1]
        return around.where(ring > 0, plane) + terms[:, 2:].sum(1)

    def draw_latent(self, component: Tensor, generator: torch.Generator) -> Tensor:
        """Draw one z from each of the given components."""
        shape = len(component), self.means.shape[1] + 1
        noise = torch.randn(shape, generator=generator, device=generator.device).to(self.means)
        z = self.means[component] + self.spreads[component, None] * noise[:, 1:]
        ring, bar = self.rings[component, None], self.bars[component]
        uniform = torch.erf(noise[:, 0] / math.sqrt(2))
        z[:, 0] = (uniform + bar * noise[:, 1]).where(bar > 0, z[:, 0])
        around = nn.functional.normalize(noise[:, 1:3]) * (ring * noise[:, :1]).exp()
        return torch.cat([around.where(ring > 0, z[:, :2]), z[:, 2:]], 1)

    def log_density(self, x: Tensor, component: Tensor) -> Tensor:
        """Return ``log p(x | component)``."""
        z, log_jacobian = self.encode(x, component)
        return self.latent_log_density(z, component) + log_jacobian

    def _mixed(self, log_density: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        each = torch.arange(len(self.means), device=x.device)
        parts = torch.stack([log_density(x, component.expand(len(x))) for component in each], 1)
        return (parts.nan_to_num(-torch.inf) + self.log_weights).logsumexp(1)

    def latent_mixture_log_density(self, z: Tensor) -> Tensor:
        """Return ``log p(z)`` over all components."""
        return self._mixed(self.latent_log_density, z)

    def mixture_log_density(self, x: Tensor) -> Tensor:
        """Return ``log p(x)``."""
        if self.conditional:
            return self._mixed(self.log_density, x)
        z, log_jacobian = self.encode(x, x.new_zeros(len(x), dtype=torch.long))
        return self.latent_mixture_log_density(z) + log_jacobian
