"""The paper's general objective: a supervised loss, plus an embedding loss under attack."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor, nn

from pullback.training.attack import ManifoldAttack
from pullback.training.checks import check_count, check_number
from pullback.training.pair_losses import EmbeddingLoss
from pullback.training.virtual import Anchors, Virtual


@dataclass(eq=False)
class ManifoldObjective:
    r"""The loss :math:`L_c(f(x), y) + \lambda L_e`, over real rows and attacked virtual points.

    Parameters
    ----------
    model : returns a prediction that is also the embedding, or the pair (prediction, embedding)
    loss : :math:`L_e`
    weight : :math:`\lambda`
    n_virtual : virtual points in each call; 0 for none
    anchors : how they are drawn
    attack : how they are moved; ``ManifoldAttack(n_iters=0)`` leaves them random
        It raises the sum of the embedding loss's terms, as in the paper.
    criterion : :math:`L_c`, from predictions and labels to one value
    generator : the source of randomness; torch's global one by default

    Examples
    --------
    >>> objective = ManifoldObjective(nn.Linear(4, 3), EmbeddingLoss("mds"), weight=0.1)
    >>> x, y = torch.randn(8, 4), torch.arange(8) % 3
    >>> objective(x, y, unlabelled=torch.randn(20, 4)).backward()
    """

    model: nn.Module
    loss: EmbeddingLoss = field(default_factory=EmbeddingLoss)
    weight: float = 1.0
    _: KW_ONLY
    n_virtual: int = 16
    anchors: Anchors = field(default_factory=Anchors)
    attack: ManifoldAttack = field(default_factory=lambda: ManifoldAttack(max_step=0.25))
    criterion: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        check_number("weight", self.weight)
        check_count("n_virtual", self.n_virtual, least=0)

    def __call__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        unlabelled: Tensor | None = None,
        *,
        pool: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> Tensor:
        """Return the loss to differentiate. Without `y` it is the embedding term alone.

        Anchors come from the rows `pool`, and whitening from the rows `reference`. Each is by
        default the batch: `x` and `unlabelled` together.
        """
        real = x if unlabelled is None else torch.cat([x, unlabelled])
        pool, n = real if pool is None else pool, len(real) + self.n_virtual
        extra = [reference] if reference is not None and self.loss.whitens else []

        def run(model: nn.Module, points: Tensor) -> tuple[Tensor, Tensor]:
            rows = torch.cat([real, points, *extra])
            output = model(rows)
            prediction, a = (output, output) if isinstance(output, Tensor) else output
            return prediction, self.loss(rows[:n], a[:n], self.n_virtual, a[n:] if extra else None)

        def distortion(model: nn.Module, points: Tensor, _: Virtual) -> Tensor:
            return run(model, points)[1] * self.loss.n_terms(n)

        points = real[:0]
        if self.n_virtual:
            start = self.anchors.draw(pool, self.n_virtual, self.generator)
            attacked = self.attack(self.model, distortion, pool, start, self.generator)
            points = attacked.virtual.blend(pool)
        prediction, embedding_loss = run(self.model, points)
        supervised = 0 if y is None else self.criterion(prediction[: len(x)], y)
        return supervised + self.weight * embedding_loss
