"""The model under attack: its real verdict, and the scores that a search can climb."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.core.guard import Guard
from pullback.manifolds import Manifold
from pullback.models.classifier import Classifier


class Scores(NamedTuple):
    """Logits from each part that has to be fooled, and the distance left before a flag."""

    logits: list[Tensor]
    room: Tensor | None = None

    def terms(self, y: Tensor, target: Tensor | None = None) -> Tensor:
        """Return what must all be positive for `target`, or any wrong class, to win unflagged."""
        first, *others = (part.nan_to_num(0.0, 1e30, -700.0) for part in self.logits)
        if target is None:
            target = first.detach().scatter(1, y[:, None], -torch.inf).argmax(1)
        aim = target[:, None]
        terms = [first.gather(1, aim)[:, 0] - first.gather(1, y[:, None])[:, 0]]
        terms += [
            part.gather(1, aim)[:, 0] - part.scatter(1, aim, -torch.inf).amax(1) for part in others
        ]
        return torch.stack(terms if self.room is None else [*terms, self.room], 1)


Lens = Callable[[Tensor], Scores]  # from cells; it may be the model, a part of it, or a stand-in


class View(NamedTuple):
    """A lens to differentiate, the classes to aim at, and any view whose gradient it `needs`."""

    lens: Lens
    targets: int
    needs: str = ""


@dataclass(frozen=True, eq=False)
class BareVictim:
    """A classifier with no defence."""

    classifier: Classifier

    def verdict(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the real label, or -1 for no usable answer, and the flag."""
        label, usable = self.classifier.labels(cells)
        return label.where(usable, -1), torch.zeros_like(usable)

    def whole(self, cells: Tensor) -> Scores:
        """Score all that stands between the attacker and a wrong, unflagged label."""
        return Scores([self.classifier.logits(cells)])

    def lenses(self) -> dict[str, View]:
        """Return the views whose gradients are worth following."""
        return {"PGD": View(self.whole, 9)}


@dataclass(frozen=True, eq=False)
class GuardedVictim:
    """A defence: the model, the projection and the flag together."""

    guard: Guard
    manifold: Manifold

    def verdict(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the real label and the flag."""
        found = self.guard.judge(cells)
        return found.label, found.flagged

    def whole(self, cells: Tensor, bpda: bool = False) -> Scores:
        """Score all that stands between the attacker and a wrong, unflagged label.

        With `bpda`, the estimator's gradient passes through the projection as if it were absent.
        """
        guard, rows = self.guard, self.guard.codec.encode(cells)
        if guard.certifier is None:
            projection, own = self.manifold.project_with_logits(rows.vectors)
        else:
            own = guard.certifier.logits(rows)
            projection = guard.projector.land(rows.vectors, own.argmax(1))
        logits = [guard.padded(own)] if self.manifold.has_classes else []
        if guard.classifier is not None:
            shown = guard.shown(cells, projection)
            if bpda:
                shown = shown.detach() + (cells - cells.detach()).nan_to_num(0.0)
            logits.append(guard.classifier.logits(shown))
        return Scores(logits, (guard.threshold - projection.distance).clamp(max=1e30))

    def label_only(self, cells: Tensor) -> Scores:
        """Score the label that the defence returns, whatever the flag."""
        return Scores([self.guard.logits(cells)])

    def lenses(self) -> dict[str, View]:
        """Return the views whose gradients are worth following."""
        guard, classifier, bare = self.guard, self.guard.classifier, "transfer from the bare model"

        def manifold(cells: Tensor) -> Scores:
            return Scores([guard.own_logits(guard.codec.encode(cells))])

        views = {"PGD on the manifold": View(manifold, 9)} if self.manifold.has_classes else {}
        views["PGD through the projection"] = View(self.whole, 3)
        if classifier is not None:
            if guard.purify:
                views["BPDA"] = View(partial(self.whole, bpda=True), 3, needs=bare)
            views[bare] = View(lambda cells: Scores([classifier.logits(guard.readable(cells))]), 3)
        return views


Victim = BareVictim | GuardedVictim
