"""A normalizing flow whose latent has the data's topology."""

from __future__ import annotations

import math
from typing import Any, Self

import torch
from torch import Tensor

from pullback.core.archive import prefixed, section
from pullback.manifolds import latents
from pullback.manifolds.base import Task, make_generator, starting_epsilon
from pullback.manifolds.bijection import Bijection
from pullback.manifolds.charts import blocks
from pullback.manifolds.searched import Found, SearchedManifold
from pullback.manifolds.solver import adam_path, descend
from pullback.topology.clouds import flatten, subsample

_RATE = 8e-3
_BANK = 400  # starting points for each component
_BLUR = 4.0  # how far a row is taken to have strayed, in standard deviations of the data's noise
_SCORED = 4  # the nearest components, among which the density chooses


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
        rows, labels = self._inner(x[~held_out]), y[~held_out]
        groups = labels if self.class_aware else torch.zeros_like(labels)
        clouds = (rows[groups == group] for group in groups.unique())
        noises = [flatten(cloud[subsample(len(cloud))].cpu().numpy()).noise for cloud in clouds]
        self.noise_ = max(float(torch.tensor(noises).median()), 0.01)
        # Jitter keeps the density finite where columns are discrete or constant.
        jitter = 0.0 if self.preset else self.noise_ * min(0.25 * math.sqrt(x.shape[1]), 0.7)
        seed = int(torch.randint(2**31, (), generator=generator, device=x.device))
        if self.preset:
            design = latents.from_paper(rows, labels, self.class_aware, self.turn, seed)
        else:
            design = latents.measured(rows, groups, self.noise_, jitter, seed)
        self.network_, self.labels_ = design.network, design.labels
        with torch.enable_grad():
            self._train(rows.float(), design, jitter, task)
        self._freeze()

        self.bank_ = torch.stack([self._starts(c, generator) for c in range(len(self.labels_))])
        self._measure(x, held_out)

    def _train(self, x: Tensor, design: latents.Design, jitter: float, task: Task) -> None:
        """Maximise the likelihood, of each row's own component where that is known."""
        network, generator, component = self.network_, task.generator, design.component
        usual = 30_000 if self.preset else min(200 + len(x), 1500)
        steps = usual if self.steps is None else self.steps
        batch = 100 * self.n_classes_ if self.preset else 256
        odds = torch.ones(len(x), device=x.device)
        if self.preset and component is not None:
            odds /= component.bincount()[component]  # the paper weighs the classes equally
        optimiser = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        draws = torch.multinomial(odds, max(steps, 1) * batch, True, generator=generator)
        for step, index in enumerate(draws.view(-1, batch)[:steps]):
            if not self.preset:
                optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 30, 1 - step / steps)
            rows = x[index]
            rows = rows + jitter * torch.randn(rows.shape, generator=generator, device=x.device)
            if component is None:
                loss = -network.mixture_log_density(rows).mean()
            else:
                z, log_jacobian = network.encode(rows, component[index])
                loss = -(network.latent_log_density(z, component[index]) + log_jacobian).mean()
                if design.along is not None and step < steps / 2:
                    # Likelihood alone can fold a hooked arc over, so it is first shown the order.
                    place = design.along[index].where(design.along[index].isfinite(), z[:, 0])
                    loss = loss + 30 * (1 - 2 * step / steps) * (z[:, 0] - place).square().mean()
            optimiser.zero_grad()
            loss.backward()
            # A batch that overflows is skipped, and one with a wild row is tamed.
            if torch.nn.utils.clip_grad_norm_(
                network.parameters(), 100 if self.preset else 2, foreach=True
            ).isfinite():
                optimiser.step()
            if step % 20 == 19:
                task.progress((step + 1) / steps)
        if not network.mixture_log_density(x[:1000]).median().isfinite():
            raise FloatingPointError("the flow's training diverged; check X's scale.")

    def _starts(self, index: int, generator: torch.Generator) -> Tensor:
        """Draw a component's starting points: its likelier rows, or the preset's latents."""
        component = self.labels_.new_full((_BANK if self.preset else _BANK * 5 // 4,), index)
        z = self.network_.draw_latent(component, generator)
        if self.preset:
            return z
        x = self.network_.decode(z, component)
        return x[self.network_.log_density(x, component).nan_to_num(-torch.inf).topk(_BANK).indices]

    def _freeze(self) -> None:
        # In float64 the solver's choices do not depend on the batch. The preset makes none.
        self.network_.requires_grad_(False).to(torch.float32 if self.preset else torch.float64)

    def _inner(self, x: Any) -> Tensor:
        return (torch.as_tensor(x).to(self.origin_) - self.origin_) / self.unit_

    @torch.no_grad()
    def log_density(self, x: Any) -> Tensor:
        """Return ``log p(x)``, shaped (n_rows,)."""
        x = self._inner(x).to(self.network_.means)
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

    def paper_search(self, x: Tensor, start: Tensor, component: Tensor) -> Tensor:
        """Solve the paper's objective 13 from latents `start`, and return the path of latents."""
        network, x = self.network_, self._inner(x).to(self.network_.means)

        def objective(z: Tensor, rows: Tensor) -> Tensor:
            miss = (network.decode(z, component) - x) @ network.whitening[0]
            if self.class_aware:
                return miss.norm(dim=1) - network.latent_log_density(z, component).exp()
            return miss.norm(dim=1) - network.latent_mixture_log_density(z).exp()

        return adam_path(objective, start)

    def _search_as_paper(self, x: Tensor, starts: int | None) -> Found:
        count = starts or (len(self.labels_) if self.class_aware else 1)
        with torch.inference_mode(False), torch.no_grad():
            # The row's own digits pick its starts, which are as good as random but never change.
            digits = (x * 7919).sin().mul(4099).remainder(1).sum(1).mul(1e4).long()[:, None]
            turns = (digits + torch.arange(count, device=x.device)).flatten()
            component = turns % len(self.labels_)
            start = self.bank_[component, turns // len(self.labels_) % self.bank_.shape[1]]
            path = self.paper_search(x.repeat_interleave(count, 0), start, component)
            points = self.decode(path[-1], component).view(len(x), count, -1)
            converged = (path[-1] - path[-11]).norm(dim=1).view(-1, count) < 0.01
        distances = (x[:, None] - points).norm(dim=2).nan_to_num(1e100)
        scores = -(distances / (self.noise_ * self.unit_)).square() / 2
        pick = torch.arange(len(x), device=x.device), scores.argmax(1)
        return Found(points[pick], converged[pick], self.labels_[component].view(-1, count), scores)

    def _search(self, x: Tensor, **options: Any) -> Found:
        """Search the likeliest component. The preset takes the number of `starts` as an option."""
        if self.preset:
            return self._search_as_paper(x, options.get("starts"))
        network, x, blur = self.network_, self._inner(x), _BLUR * self.noise_
        gaps = torch.cdist(x.detach(), self.bank_.flatten(0, 1)).view(len(x), len(self.bank_), -1)
        gaps, nearest = gaps.min(2)
        component = gaps.topk(min(_SCORED, len(self.bank_)), largest=False).indices
        start = self.bank_[component, nearest.gather(1, component)]
        # The density's tails are guesses, and a far row could rest in them. So it is first brought
        # to within the blur of the nearest sample, and the rest of the way is charged as noise.
        gaps, reach = (x[:, None] - start).norm(dim=2), blur * math.sqrt(x.shape[1])
        target = start + (x[:, None] - start) * (reach / gaps.clamp(min=reach))[:, :, None]
        density = network.log_density(target.flatten(0, 1), component.flatten()).view_as(gaps)
        scores = density.nan_to_num(-1e100) + network.log_weights[component]
        scores = scores - (gaps.square() - reach**2).clamp(min=0) / (2 * self.noise_**2)
        # Nor may one tail outvote another: a component that is clearly further cannot win.
        further = gaps > 1.25 * gaps.amin(1, keepdim=True) + self.noise_ / 2
        behind = scores.detach().masked_fill(further, -torch.inf).amax(1, keepdim=True) - 5
        scores = scores + (behind - scores.detach()).clamp(max=0) * further
        pick = torch.arange(len(x), device=x.device), scores.argmax(1)

        with torch.inference_mode(False), torch.no_grad():
            goal, chosen = target[pick].clone(), component[pick].clone()

            def objective(points: Tensor, rows: Tensor) -> Tensor:
                miss = (points - goal[rows]).square().sum(1) / (2 * blur**2)
                return miss - network.log_density(points, chosen[rows])

            steps = 8 + 2 * x.shape[1]
            points, converged = descend(objective, start[pick].clone(), self.noise_**2, steps, 0.01)
        return Found(points * self.unit_ + self.origin_, converged, self.labels_[component], scores)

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
