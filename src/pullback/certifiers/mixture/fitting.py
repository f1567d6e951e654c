"""Train a mixture on the bound that its proof gives. It runs on the CPU."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, softplus

from pullback.certifiers.mixture.binning import choose_bins
from pullback.certifiers.mixture.boosting import boost
from pullback.certifiers.mixture.parameters import Parameters
from pullback.certifiers.mixture.worst import Attack
from pullback.certifiers.scoring import skill
from pullback.core.arrays import in_blocks, on_device
from pullback.core.mixture import Mixture
from pullback.core.reach import Reach
from pullback.core.repeats import repeat_groups
from pullback.core.threat import Threat
from pullback.core.trees import Trees

_BATCH, _RATE = 256, 0.02
_CLEAN = 0.12  # the share of the loss that is on rows as they stand
_MISSES = 0.05  # the share of positives that the loss expects to miss, at an operating point
_DECAY, _DECAY_AT_A_RATE = 0.012, 0.07  # a few negative rows decide a rate, and are soon memorised
_MOST_PIECES = 160  # over all classes
_NEAREST = 8  # of its own pieces, and of its rivals, that a row is trained on; half among more
# Shares of the schedule: the budget is full; and the stages end.
_RAMP, _UNHARDENED, _TRIED, _SETTLED = 0.3, 0.25, 0.35, 0.75
_SHARES = 1 / 2, 1 / 6, 1 / 18, 1 / 54  # of the first guess, for an automatic epsilon
_AFFORDABLE = np.array([0.004, 0.008])  # the skill and the accuracy that it may cost


@dataclass(eq=False)
class MixtureFit:
    """A fit to `cells` with class indices `y`, in three stages: try out, settle and finish.

    Attributes
    ----------
    threat : its epsilon is only a first guess, unless `is_given`
    attacked, weights : one entry for each class
    operating : the negative class, and the false positive rate to aim at, if there is one
    """

    cells: np.ndarray
    y: Tensor
    held_out: Tensor
    threat: Threat
    is_given: bool
    attacked: Tensor
    weights: Tensor
    operating: tuple[int, float] | None
    generator: torch.Generator
    progress: Callable[[float], None]

    def __post_init__(self) -> None:
        cells, y, threat = self.cells, self.y.numpy(), self.threat
        self._bins = bins = choose_bins(cells, y, threat)
        found = in_blocks(lambda rows: bins(rows).astype(np.int8), (cells,), bins.edges.size, 16)
        self._found, self._starts = (
            torch.from_numpy(found),
            torch.arange(cells.shape[1]) * bins.count,
        )
        limits, sizes, ways = threat.limits, self.y.bincount(), np.zeros(cells.shape[1], np.int64)
        if len(self.attacked) == 2 and self.attacked.sum() == 1:
            # Trees that favour the attacked class as a column moves its one way are safe too.
            ways = ((limits.down == 0).astype(np.int64) - (limits.up == 0)) * limits.mutable
            ways *= 1 if self.attacked[1] else -1
        frozen = np.flatnonzero((~limits.mutable | (ways != 0)) & (bins.sizes > 1))
        seed, boosted = int(torch.randint(2**31, (), generator=self.generator)), None
        if len(frozen) > 1 and sizes.all():
            boosted = boost(
                bins.ordinal(cells, found), y, repeat_groups(cells), frozen, ways[frozen], seed
            )
        self._trees: Trees | None
        self._trees, scores = boosted or (None, np.zeros((len(y), 0)))
        self._tree_scores = torch.from_numpy(scores).float()
        # More pieces helped only under these norms, and each makes the proof slower.
        usual = 8 if threat.norm in (0, math.inf) and not threat.is_relative else 4
        if usual == 8 and len(y) > 4000 * len(sizes) > 8000:
            usual = 16  # among many classes with many rows, a class has more rivals to keep off
        each, known = min(usual, max(_MOST_PIECES // len(sizes), 1)), ~self.held_out
        priors = (sizes * self.weights[: len(sizes)] / len(y)).log().clamp(min=-1e3).float()
        self._pieces = Parameters(
            bins, found[known], self.y[known], each, priors, scores.shape[1], self.generator
        )
        self._steps = int(np.clip(12 * math.sqrt(len(y)), 500, 2500))
        self._attack: Attack | None = None

    def try_out(self) -> Mixture:
        """Take the first steps, and settle an epsilon that was not given, on held-out rows."""
        rows, guess, checked = ~self.held_out, self.threat.epsilon, self.held_out.numpy()
        if self.is_given or self.threat.norm == 0 or not checked.any():
            return self._train(rows, 0, _TRIED)

        def figures() -> np.ndarray:
            logits, y = self.logits(checked), self.y.numpy()[checked]
            return np.array([skill(logits, y), (logits.argmax(1) == y).mean()])

        self.threat = replace(self.threat, epsilon=0.0)
        self._train(rows, 0, _UNHARDENED)
        unhardened, needed = self._pieces, figures() - _AFFORDABLE
        for share in _SHARES:
            self._pieces, self.threat = (
                copy.deepcopy(unhardened),
                replace(self.threat, epsilon=share * guess),
            )
            mixture = self._train(rows, _UNHARDENED, _TRIED)
            if (figures() >= needed).all():
                break
        return mixture

    def settle(self) -> None:
        """Go on without the held-out rows, to the end if they have to place a threshold."""
        self._train(~self.held_out, _TRIED, _SETTLED if self.operating is None else 1)

    def finish(self) -> Mixture:
        """Take any steps that are left, on all rows."""
        return (
            self._mixture()
            if self.operating
            else self._train(torch.ones_like(self.held_out), _SETTLED, 1)
        )

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Score a mask of rows, with trees that have not seen them."""
        scores = self._scores(self._pieces.table(), torch.from_numpy(rows.nonzero()[0]))
        return on_device(
            scores.view(len(scores), *self._pieces.bias.shape).logsumexp(2).double(), None
        )

    def _scores(self, table: Tensor, rows: Tensor) -> Tensor:
        scores = embedding_bag(self._found[rows] + self._starts, table.flatten(0, 1), mode="sum")
        return (
            scores
            + self._pieces.bias.flatten()
            + self._tree_scores[rows] @ self._pieces.of_trees.flatten(1)
        )

    def _losses(self, rows: Tensor, done: float) -> Tensor:
        """Return each row's loss, mostly on a bound of its lead under attack."""
        table, (n_classes, each), y = self._pieces.table(), self._pieces.bias.shape, self.y[rows]
        scores = self._scores(table, rows)
        logits = scores.view(-1, n_classes, each).logsumexp(2)
        worst = lead = logits.gather(1, y[:, None])[:, 0] - logits.scatter(
            1, y[:, None], -torch.inf
        ).logsumexp(1)
        if self._attack is not None and len(held := self.attacked[y].nonzero()[:, 0]):
            is_own, scores = torch.arange(n_classes * each) // each == y[held, None], scores[held]
            nearest = _NEAREST if n_classes * each <= 2 * _NEAREST else _NEAREST // 2
            own, rivals = (
                scores.detach().masked_fill(others, -torch.inf).topk(min(count, nearest)).indices
                for others, count in ((~is_own, each), (is_own, (n_classes - 1) * each))
            )
            gaps = self._attack.gaps(table, scores, rows[held], own, rivals, min(done / _RAMP, 1))
            worst = lead.index_copy(0, held, -(-gaps).logsumexp(1))
        # Where accuracy under attack is the aim, rows that cannot be saved pull less as it goes on.
        mercy = 0.8 * np.clip(3 * done - 1, 0, 1) if self.is_given and not self.operating else 0
        return _CLEAN * softplus(-lead) + (1 - _CLEAN) * (
            softplus(-worst) - mercy * softplus(-worst - 2)
        )

    def _sampling(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return how often to draw a row of each class, and its weight. Small ones come oftener."""
        sizes = y.bincount(minlength=len(self.weights)).clamp(min=1)
        odds = (sizes.max() / sizes).sqrt()
        masses = sizes * self.weights / (sizes * self.weights).sum()
        if self.operating is not None:
            # The loss balances where the false positives weigh as much as the misses.
            masses = torch.full((2,), 0.5)
            masses[self.operating[0]] *= min(_MISSES / self.operating[1], 50)
        return odds, (masses * (odds * sizes).sum() / (odds * sizes)).float()

    def _train(self, rows: Tensor, start: float, end: float) -> Mixture:
        """Take the steps between two shares of the schedule, on a mask of rows."""
        threat, (index,), width = self.threat, rows.nonzero(as_tuple=True), len(self._starts)
        if threat.epsilon and (self._attack is None or self._attack.epsilon != threat.epsilon):
            reach = Reach(self._bins, threat)
            self._attack = Attack(reach, self.cells, self._found.numpy()) if reach.bands else None
        # Tables of more columns overfit sooner. The pixels of an image vary together.
        size = np.clip(width, 30 if self.operating else 1, 90) ** 2
        decay = _DECAY_AT_A_RATE if self.operating else _DECAY
        decay *= float(size if len(threat.schema.shape) == 1 else width) / len(index)
        penalties = {id(part): 2 * decay * weight for part, weight in self._pieces.penalties()}
        groups = [
            {"params": [part], "share": share, "weight_decay": penalties.get(id(part), 0.0)}
            for part, share in self._pieces.rates()
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        first, last = round(start * self._steps), round(end * self._steps)
        odds, weights = self._sampling(self.y[index])
        draws = torch.multinomial(
            odds[self.y[index]], (last - first) * _BATCH, True, generator=self.generator
        )
        for step, batch in enumerate(index[draws].view(-1, _BATCH), first):
            rate = _RATE * min(1, (step - first + 1) / 10, 1.5 * (1 - step / self._steps))
            for group in optimiser.param_groups:
                group["lr"] = rate * group["share"]
            optimiser.zero_grad()
            with torch.enable_grad():
                (
                    weights[self.y[batch]] * self._losses(batch, (step + 1) / self._steps)
                ).mean().backward()
            optimiser.step()
            if self._trees is not None and self._trees.ways.any():
                self._pieces.of_trees[:, 0].clamp_(max=0)
                self._pieces.of_trees[:, 1].clamp_(min=0)
            if step % 20 == 0:
                self.progress(step / self._steps)
        return self._mixture()

    def _mixture(self) -> Mixture:
        pieces, trees = self._pieces, self._trees
        table, bias, of_trees = (
            on_device(part.double(), None)
            for part in (pieces.table(), pieces.bias, pieces.of_trees.flatten(1))
        )
        if not (np.isfinite(table).all() and np.isfinite(bias).all()):
            raise FloatingPointError("the mixture's fit diverged; check X's scale.")
        return Mixture(
            self._bins, table, bias, trees and replace(trees, weights=trees.weights @ of_trees)
        )
