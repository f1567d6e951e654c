"""Our flow: a latent with the data's measured topology, and a search among rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pullback.manifolds.flow import latents
from pullback.manifolds.flow.training import Schedule
from pullback.manifolds.searched import Found
from pullback.manifolds.solver import descend

if TYPE_CHECKING:
    from pullback.manifolds.flow.flow import Flow

DTYPE = torch.float64  # in which the solver's choices do not depend on the batch
_RATE = 8e-3
_BLUR = 4.0  # how far a row is taken to have strayed, in standard deviations of the data's noise
_SCORED = 4  # the nearest components, among which the density chooses


def plan(flow: Flow, x: Tensor, y: Tensor, seed: int) -> tuple[latents.Design, Schedule]:
    """Give each piece a component, and train briefly at a rate that rises and falls."""

    def rate(step: int, steps: int) -> float:
        return _RATE * min((step + 1) / 30, 1 - step / steps)

    # Jitter keeps the density finite where columns are discrete or constant.
    jitter = flow.noise_ * min(0.25 * math.sqrt(x.shape[1]), 0.7)
    design = latents.measured(x, y * flow.class_aware, flow.noise_, jitter, seed)
    return design, Schedule(min(200 + len(x), 1500), 256, rate, jitter, 2, False)


def starts(flow: Flow, component: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a component's likelier rows, to search from."""
    network, count = flow.network_, len(component)
    component = component[:1].repeat(count * 5 // 4)
    x = network.decode(network.draw_latent(component, generator), component)
    return x[network.log_density(x, component).nan_to_num(-torch.inf).topk(count).indices]


def search(flow: Flow, x: Tensor, starts: int | None = None) -> Found:
    """Search the likeliest component, from the nearest of its samples."""
    network, x, blur = flow.network_, flow.inner(x), _BLUR * flow.noise_
    gaps = torch.cdist(x.detach(), flow.bank_.flatten(0, 1)).view(len(x), len(flow.bank_), -1)
    gaps, nearest = gaps.min(2)
    component = gaps.topk(min(_SCORED, len(flow.bank_)), largest=False).indices
    start = flow.bank_[component, nearest.gather(1, component)]
    # The density's tails are guesses, and a far row could rest in them. So it is first brought
    # to within the blur of the nearest sample, and the rest of the way is charged as noise.
    gaps, reach = (x[:, None] - start).norm(dim=2), blur * math.sqrt(x.shape[1])
    target = start + (x[:, None] - start) * (reach / gaps.clamp(min=reach))[:, :, None]
    density = network.log_density(target.flatten(0, 1), component.flatten()).view_as(gaps)
    scores = density.nan_to_num(-1e100) + network.log_weights[component]
    scores = scores - (gaps.square() - reach**2).clamp(min=0) / (2 * flow.noise_**2)
    # Nor may one tail outvote another: a component that is clearly further cannot win.
    further = gaps > 1.25 * gaps.amin(1, keepdim=True) + flow.noise_ / 2
    behind = scores.detach().masked_fill(further, -torch.inf).amax(1, keepdim=True) - 5
    scores = scores + (behind - scores.detach()).clamp(max=0) * further
    pick = torch.arange(len(x), device=x.device), scores.argmax(1)

    with torch.inference_mode(False), torch.no_grad():
        goal, chosen = target[pick].clone(), component[pick].clone()

        def objective(points: Tensor, rows: Tensor) -> Tensor:
            miss = (points - goal[rows]).square().sum(1) / (2 * blur**2)
            return miss - network.log_density(points, chosen[rows])

        steps = 8 + 2 * x.shape[1]
        points, converged = descend(objective, start[pick].clone(), flow.noise_**2, steps, 0.01)
    return Found(points * flow.unit_ + flow.origin_, converged, flow.labels_[component], scores)
