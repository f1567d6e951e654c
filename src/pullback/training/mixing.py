"""What Mix-up, CutMix and MixMatch share: pairs of rows, soft labels and the step on one weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from pullback.training.attack import ManifoldAttack
from pullback.training.checks import check_choice, check_count, check_number
from pullback.training.virtual import Virtual, precise

PAPER_XI = {1: (0.1, 0.01), 2: (0.01, 0.001)}


def soft_labels(x: Tensor, y: Tensor, num_classes: int, smoothing: float = 0.0) -> Tensor:
    """Check a batch, and return its indices, one-hot or multi-hot labels as (n, num_classes)."""
    if not x.is_floating_point():
        raise ValueError(f"x holds {x.dtype}, which cannot be mixed; convert it to floats.")
    if y.shape == (len(x),) and not y.is_floating_point():
        # On an accelerator this check would stall each step, and one_hot makes its own.
        if y.is_cpu and len(y) and not 0 <= y.min() <= y.max() < num_classes:
            found = f"{int(y.min())} to {int(y.max())}"
            raise ValueError(f"y holds {found}, but num_classes={num_classes} counts from 0.")
        y = nn.functional.one_hot(y.long(), num_classes)
    elif y.shape != (len(x), num_classes):
        raise ValueError(
            f"y has shape {tuple(y.shape)} and holds {y.dtype}; give {len(x)} integer class "
            f"indices, or labels shaped ({len(x)}, {num_classes})."
        )
    return y.detach().to(x.device, precise(x)) * (1 - smoothing) + smoothing / num_classes


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's cross entropy, differentiable in the soft `targets` too."""
    if logits.shape != targets.shape:
        raise ValueError(f"the model returned {tuple(logits.shape)}, not {tuple(targets.shape)}.")
    return -(targets * logits.to(targets.dtype).log_softmax(1)).sum(1)


def pair_up(x: Tensor, weight: np.ndarray, rng: np.random.Generator) -> Virtual:
    """Mix each row, at its `weight`, with another. Each row is a partner once."""
    order = rng.permutation(len(x))
    index = np.stack([order, np.roll(order, 1)], 1)[order.argsort()]
    return Virtual.on(x, index, np.stack([weight, 1 - weight], 1))


@dataclass(eq=False)
class Mixer:
    """The settings and the step count of an attack on the weight between two rows."""

    _usual_third_weight: ClassVar[float]
    _papers_own: ClassVar[Mapping[str, Any]]  # what `paper` sets besides the raw step

    model: nn.Module
    num_classes: int
    _: KW_ONLY
    alpha: float
    per_sample: bool
    xi: float | tuple[float, float]
    max_step: float | None
    monotone: bool
    n_iters: int = 1
    third_weight: float | None = None
    total_steps: int | None = None
    generator: torch.Generator | None = None
    step: int = 0

    def __post_init__(self) -> None:
        check_count("num_classes", self.num_classes)
        check_number("alpha", self.alpha, positive=True)
        for xi in np.ravel(self.xi).tolist():
            check_number("xi", xi)
        if self.total_steps is not None:
            check_count("total_steps", self.total_steps)
        if self.third_weight is not None:
            check_number("third_weight", self.third_weight, high=1)
        self._attack()

    @classmethod
    def paper(
        cls, model: nn.Module, num_classes: int, setting: int, total_steps: int, **changes: Any
    ) -> Self:
        """Take the paper's raw step on one weight a batch, with its xi `setting` 1 or 2."""
        check_choice("setting", setting, PAPER_XI)
        raw: dict[str, Any] = {"per_sample": False, "max_step": None, **cls._papers_own}
        raw |= {"xi": PAPER_XI[setting], "total_steps": total_steps}
        return cls(model, num_classes, **(raw | changes))

    @property
    def progress(self) -> float:
        """The share of `total_steps` that is done; 0 without it."""
        return min(self.step / max(self.total_steps - 1, 1), 1) if self.total_steps else 0.0

    @property
    def current_xi(self) -> float:
        """The step size of the next call."""
        first, last = np.broadcast_to(self.xi, 2).tolist()
        return first + self.progress * (last - first)

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs: the step count, and the generator's state."""
        random = None if self.generator is None else self.generator.get_state()
        return {"step": self.step, "generator": random}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        self.step = state["step"]
        if self.generator is not None and state["generator"] is not None:
            self.generator.set_state(state["generator"].cpu())

    def _weights(self, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        return rng.beta(self.alpha, self.alpha, n_rows if self.per_sample else 1)

    def _third_weight(self) -> float:
        if self.third_weight is not None:
            return self.third_weight
        # It would give the rows unlike weights, and nothing checks that it raised the loss.
        return self._usual_third_weight if self.per_sample and not self.monotone else 0.0

    def _attack(self, tau: float = 0.0) -> ManifoldAttack:
        # The paper steps on one weight. Projecting both onto the simplex halves that step.
        xi = 2 * self.current_xi
        return ManifoldAttack(xi, self.n_iters, self.max_step, tau, monotone=self.monotone)
