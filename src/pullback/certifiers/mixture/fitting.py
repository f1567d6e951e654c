"""Train a mixture on its own proof."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, softplus

from pullback.certifiers.mixture.binning import choose_bins
from pullback.certifiers.mixture.boosting import boost
from pullback.certifiers.mixture.worst import Attack
from pullback.certifiers.scoring import skill
from pullback.core.arrays import on_device
from pullback.core.mixture import Mixture
from pullback.core.mixture_proof import Reach
from pullback.core.repeats import repeat_groups
from pullback.core.threat import Threat

H = dict(
    pieces=4,
    steps=1000,
    batch=256,
    rate=0.02,
    decay=0.012,
    own=1.0,
    clean=0.15,
    ramp=0.3,
    cap=0.0,
    lin=1.0,
    rivals=8,
    nown=8,
    rounds=2,
    neg=0.15,
    init=2.0,
    od=1.0,
    sd=1.0,
)

# Shares of the schedule, at which each stage ends.
_UNHARDENED, _TRIED, _SETTLED = 0.25, 0.35, 0.75
_SHARES = 1 / 2, 1 / 6, 1 / 18, 1 / 54  # of the distance between classes, for an automatic epsilon
_AFFORDABLE = np.array([0.004, 0.008])  # the skill and the accuracy that it may cost


class Pieces:
    """The parameters of a mixture: for each piece a slope, and steps of its class's and its own."""

    def __init__(
        self, places: Tensor, is_ordered: Tensor, centres: Tensor, priors: Tensor, n_outputs: int
    ) -> None:
        (width, count), (n_classes, each) = places.shape, centres.shape[:2]
        self.places, self.is_ordered = places[:, :, None, None], is_ordered[:, None, None, None]
        # As k-means would score them, but softly.
        sharpness = H["init"] / math.sqrt(width)
        self.slopes = sharpness * centres.permute(2, 0, 1)[:, None].clone()
        self.bias = priors[:, None] - sharpness * centres.square().sum(2) / 2
        self.shared = places.new_zeros(width, count, n_classes, 1)
        self.own = places.new_zeros(width, count, n_classes, each)
        self.of_trees = places.new_zeros(n_outputs, n_classes, each)
        self.of_trees += (
            torch.eye(n_classes, device=places.device)[n_classes - n_outputs :, :, None] * 0.7
        )
        # Steps add up outwards from the middle bin, so that none of them acts as a bias.
        self.middle = (
            places[:, :-1].abs().argmin(1)[:, None, None, None].expand(-1, 1, n_classes, each)
        )
        for part in self.parameters():
            part.requires_grad_()

    def parameters(self) -> list[Tensor]:
        """Return the tensors that are trained."""
        return [self.slopes, self.shared, self.own, self.bias, self.of_trees]

    def table(self) -> Tensor:
        """Return each bin's terms, shaped (n_columns, n_bins, n_pieces)."""
        steps = self.shared + self.own
        rising = steps[:, :-1].cumsum(1)
        rising = torch.cat([rising - rising.gather(1, self.middle), 3 * steps[:, -1:]], 1)
        return (self.slopes * self.places + rising.where(self.is_ordered, 3 * steps)).flatten(2)


@dataclass(eq=False)
class MixtureFit:
    """A fit to `cells`, with class indices `y` that have the given `weights`.

    Attributes
    ----------
    threat : its epsilon is only a first guess, unless `is_given`
    attacked : a mask of classes
    operating : the class whose rows must seldom be wrong, and how seldom; None for no such class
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
        cells, y, device = self.cells, on_device(self.y, None), self.y.device
        self.bins = choose_bins(cells, y, self.threat)
        found = np.concatenate(
            [self.bins(part) for part in np.array_split(cells, cells.size // 10**5 + 1)]
        )
        self.found = torch.from_numpy(found.astype(np.int8))
        frozen = np.flatnonzero(~self.threat.limits.mutable & (self.bins.sizes > 1))
        seed = int(torch.randint(2**31, (), generator=self.generator, device=device))
        boosted = None
        if len(frozen) > 1 and len(np.unique(y)) == y.max() + 1:
            boosted = boost(self.bins.ordinal(cells, found), y, repeat_groups(cells), frozen, seed)
        self.trees, scores = boosted or (None, np.zeros((len(y), 0)))
        self.tree_scores = torch.as_tensor(scores, device=device).float()
        self.starts = torch.arange(cells.shape[1], device=device) * self.bins.count
        self.pieces = self._first_pieces(found, scores.shape[1])
        self.steps = H["steps"]
        self.attack: Attack | None = None

    def _first_pieces(self, found: np.ndarray, n_outputs: int) -> Pieces:
        """Place each bin by its standardised rank, and start the pieces from k-means there."""
        y, device, count = self.y, self.y.device, self.bins.count
        is_ordered = ~np.isin(np.arange(found.shape[1]), list(self.threat.schema.categories))
        ranks = np.where(found == count - 1, np.nan, found)[:: len(found) // 20_000 + 1]
        ranks = np.where(np.isnan(ranks).all(0), 0, ranks)
        spread = np.nanstd(ranks, 0)[:, None]
        if len(self.threat.schema.shape) > 1:
            spread = np.full_like(spread, np.sqrt((spread**2).mean()))
        places = (np.arange(count) - np.nanmean(ranks, 0)[:, None]) / np.maximum(spread, 0.35)
        places[:, -1], places[~is_ordered] = 0, 0
        grid, sizes = torch.as_tensor(places, device=device).float(), y.bincount()
        centres = grid.new_zeros(len(sizes), H["pieces"], len(grid))
        for label in sizes.nonzero()[:, 0]:
            rows = ((y == label) & ~self.held_out).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows), generator=self.generator, device=device)[:2000]]
            x = grid.flatten()[self.found[rows] + self.starts]
            means = x[torch.arange(centres.shape[1], device=device) % len(x)]
            for _ in range(8):
                members = torch.nn.functional.one_hot(
                    torch.cdist(x, means).argmin(1), len(means)
                ).T.float()
                means = (members @ x + means) / (members.sum(1, keepdim=True) + 1)
            centres[label] = means
        priors = (sizes * self.weights[: len(sizes)] / len(y)).log().clamp(min=-1e3).float()
        return Pieces(grid, torch.as_tensor(is_ordered, device=device), centres, priors, n_outputs)

    def _scores(self, table: Tensor, rows: Tensor) -> Tensor:
        scores = embedding_bag(self.found[rows] + self.starts, table.flatten(0, 1), mode="sum")
        return (
            scores
            + self.pieces.bias.flatten()
            + self.tree_scores[rows] @ self.pieces.of_trees.flatten(1)
        )

    def _worst_lead(self, table: Tensor, scores: Tensor, rows: Tensor, share: float) -> Tensor:
        """Bound each row's lead under attack, from its best pieces and their nearest rivals."""
        (n_classes, each), y = self.pieces.bias.shape, self.y[rows]
        is_own = torch.arange(n_classes * each, device=y.device) // each == y[:, None]
        n_rivals = min((n_classes - 1) * each, H["rivals"])
        n_own = min(each, H["nown"])
        own = scores.detach().masked_fill(~is_own, -torch.inf).topk(n_own).indices
        rivals = scores.detach().masked_fill(is_own, -torch.inf).topk(n_rivals).indices
        return -(-self.attack.gaps(table, scores, rows, own, rivals, share, H["rounds"])).logsumexp(
            1
        )

    def train(
        self, rows: Tensor, epsilon: float, steps: int, start: float = 0, end: float = 1
    ) -> None:
        """Take the steps from `start` to `end`, as shares of a schedule of so many `steps`."""
        pieces, y, (index,) = self.pieces, self.y, rows.nonzero(as_tuple=True)
        width = math.sqrt(len(self.starts) / 16)
        if epsilon and (self.attack is None or self.attack.epsilon != epsilon):
            reach = Reach(self.bins, replace(self.threat, epsilon=epsilon))
            self.attack = Attack(reach, self.cells, self.found.numpy()) if reach.bands else None
        rates = [H["lin"] / width, 0.3 / width, 0.3 * H["own"] / width, 1, 0.3]
        groups = [
            {"params": [p], "lr": r, "rate": r * H["rate"]}
            for p, r in zip(pieces.parameters(), rates, strict=True)
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        sizes = y[index].bincount(minlength=len(self.weights))
        # Small classes are drawn more often, and weighed less for it.
        odds = (sizes.max() / sizes.clamp(min=1)).sqrt()
        weights = self.weights / odds
        weights = (weights / (weights * odds * sizes).sum() * (odds * sizes).sum()).float()
        if self.operating is not None:
            # The loss balances where false positives weigh as much as misses, which are some 15%.
            negative, rate = self.operating
            weights = ((odds * sizes).sum() / (2 * odds * sizes)).float()
            weights[negative] *= min(H["neg"] / rate, 50)
        first, last = round(start * steps), round(end * steps)
        draws = torch.multinomial(
            odds[y[index]], (last - first) * H["batch"], True, generator=self.generator
        )
        decay = H["decay"] * min(len(self.starts), 90) ** 2 / len(index)
        for step, batch in enumerate(index[draws].view(last - first, -1), first):
            done, labels = (step + 1) / steps, y[batch]
            for group in optimiser.param_groups:
                group["lr"] = group["rate"] * min(
                    1, (step - first + 1) / 10, 1.5 * (1 - step / steps)
                )
            with torch.enable_grad():
                table = pieces.table()
                scores = self._scores(table, batch)
                logits = scores.view(len(batch), *pieces.bias.shape).logsumexp(2)
                own = logits.gather(1, labels[:, None])[:, 0]
                lead = own - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
                worst, held = lead, self.attacked[labels].nonzero()[:, 0]
                if epsilon and self.attack and len(held):
                    budget = min(done / H["ramp"], 1)
                    worst = lead.index_copy(
                        0, held, self._worst_lead(table, scores[held], batch[held], budget)
                    )
                losses = H["clean"] * softplus(-lead) + (1 - H["clean"]) * _loss(
                    worst, H["cap"] * min(1, max(0, done * 3 - 1))
                )
                share = weights[labels]
                penalty = (
                    pieces.shared.square().sum()
                    + pieces.own.square().sum() * H["od"]
                    + H["sd"] * pieces.slopes.square().sum() / pieces.bias.shape[1]
                )
                optimiser.zero_grad()
                ((share * losses).mean() + decay * penalty).backward()
            optimiser.step()
            if step % 20 == 0:
                self.progress(done)

    def certifier(self) -> Mixture:
        """Return the mixture as it stands."""
        pieces = self.pieces
        table, bias, of_trees = (
            on_device(part.double(), None)
            for part in (pieces.table(), pieces.bias, pieces.of_trees)
        )
        if not (np.isfinite(table).all() and np.isfinite(bias).all()):
            raise FloatingPointError("the mixture's fit diverged; check X's scale.")
        trees = self.trees and replace(
            self.trees, weights=self.trees.weights @ of_trees.reshape(len(of_trees), -1)
        )
        return Mixture(self.bins, table, bias, trees)

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Score a mask of rows, with trees that have not seen them."""
        scores = self._scores(self.pieces.table(), torch.from_numpy(rows.nonzero()[0]))
        return on_device(
            scores.view(len(scores), *self.pieces.bias.shape).logsumexp(2).double(), None
        )

    def try_out(self) -> Mixture:
        """Take the first steps, and settle an epsilon that was not given, on held-out rows."""
        rows, epsilon, checked = ~self.held_out, self.threat.epsilon, self.held_out.numpy()
        if self.is_given or self.threat.norm == 0 or not checked.any():
            self.train(rows, epsilon, self.steps, 0, _TRIED)
            return self.certifier()

        def figures() -> np.ndarray:
            logits, y = self.logits(checked), self.y.numpy()[checked]
            return np.array([skill(logits, y), (logits.argmax(1) == y).mean()])

        self.train(rows, 0, self.steps, 0, _UNHARDENED)
        unhardened, needed = self.pieces, figures() - _AFFORDABLE
        for share in _SHARES:
            self.pieces, self.threat = (
                copy.deepcopy(unhardened),
                replace(self.threat, epsilon=share * epsilon),
            )
            self.train(rows, self.threat.epsilon, self.steps, _UNHARDENED, _TRIED)
            if (figures() >= needed).all():
                break
        return self.certifier()

    def settle(self) -> None:
        """Go on without the held-out rows, to the end if they have to place a threshold."""
        end = _SETTLED if self.operating is None else 1
        self.train(~self.held_out, self.threat.epsilon, self.steps, _TRIED, end)

    def finish(self) -> Mixture:
        """Take any steps that are left, on all rows."""
        if self.operating is None:
            self.train(torch.ones_like(self.held_out), self.threat.epsilon, self.steps, _SETTLED, 1)
        return self.certifier()


def _loss(lead: Tensor, cap: float) -> Tensor:
    return softplus(-lead) - cap * softplus(-lead - 2)
