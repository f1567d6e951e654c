"""The flow of Jang, Jha and Jha (2020): its training, and its search in the latent."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pullback.manifolds.flow import latents
from pullback.manifolds.flow.training import Schedule
from pullback.manifolds.searched import Found
from pullback.manifolds.solver import adam_path

if TYPE_CHECKING:
    from pullback.manifolds.flow.flow import Flow

DTYPE = torch.float32


def plan(flow: Flow, x: Tensor, y: Tensor, seed: int) -> tuple[latents.Design, Schedule]:
    """Place Gaussians on a circle, and train long at one rate, with the classes weighed equally."""
    design = latents.from_paper(x, y, flow.class_aware, flow.turn, seed)
    return design, Schedule(30_000, 100 * flow.n_classes_, lambda *_: 1e-3, 0.0, 100, True)


def starts(flow: Flow, component: Tensor, generator: torch.Generator) -> Tensor:
    """Draw latents to search from."""
    return flow.network_.draw_latent(component, generator)


def search_path(flow: Flow, x: Tensor, start: Tensor, component: Tensor) -> Tensor:
    """Solve the paper's objective 13 from latents `start`, and return the path of latents."""
    network, x = flow.network_, flow.inner(x).to(flow.network_.means)

    def objective(z: Tensor, rows: Tensor) -> Tensor:
        miss = (network.decode(z, component) - x) @ network.whitening[0]
        if flow.class_aware:
            return miss.norm(dim=1) - network.latent_log_density(z, component).exp()
        return miss.norm(dim=1) - network.latent_mixture_log_density(z).exp()

    return adam_path(objective, start)


def search(flow: Flow, x: Tensor, starts: int | None = None) -> Found:
    """Search from so many `starts`: by default one in each component, if they have classes."""
    labels = flow.labels_
    count = starts or (len(labels) if flow.class_aware else 1)
    with torch.inference_mode(False), torch.no_grad():
        # The row's own digits pick its starts, which are as good as random but never change.
        digits = (x * 7919).sin().mul(4099).remainder(1).sum(1).mul(1e4).long()[:, None]
        turns = (digits + torch.arange(count, device=x.device)).flatten()
        component = turns % len(labels)
        start = flow.bank_[component, turns // len(labels) % flow.bank_.shape[1]]
        path = search_path(flow, x.repeat_interleave(count, 0), start, component)
        points = flow.decode(path[-1], component).view(len(x), count, -1)
        converged = (path[-1] - path[-11]).norm(dim=1).view(-1, count) < 0.01
    distances = (x[:, None] - points).norm(dim=2).nan_to_num(1e100)
    scores = -(distances / (flow.noise_ * flow.unit_)).square() / 2
    pick = torch.arange(len(x), device=x.device), scores.argmax(1)
    return Found(points[pick], converged[pick], labels[component].view(-1, count), scores)
