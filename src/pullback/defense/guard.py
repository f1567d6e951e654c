"""The fitted parts of a defence, and one pass of rows through them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pullback.core.codec import Codec
from pullback.core.schema import UNSEEN
from pullback.defense.witness import Witness
from pullback.manifolds import Manifold, Projection
from pullback.models.classifier import Classifier


@dataclass(frozen=True, eq=False)
class Certificate:
    """What a defence says of each row. Every field is an array of shape (n_rows,).

    Attributes
    ----------
    label : the predicted class
    radius : no input within it gets another label; with ``purify=False``, none does unflagged
    distance : from the row to the manifold
    flagged : any of the next three holds, so the label should not be trusted
    far : the distance is past the threshold
    disputed : the estimator and the manifold disagree
    unreadable : the row has an infinity, no cells, or a category or gap unknown from training
    """

    label: np.ndarray
    radius: np.ndarray
    distance: np.ndarray
    flagged: np.ndarray
    far: np.ndarray
    disputed: np.ndarray
    unreadable: np.ndarray


class Verdict(NamedTuple):
    """A `Certificate` as tensors, with class indices for labels."""

    label: Tensor
    radius: Tensor
    distance: Tensor
    flagged: Tensor
    far: Tensor
    disputed: Tensor
    unreadable: Tensor


def calibrate(distances: Tensor, false_alarm_rate: float) -> float:
    """Return the distance that a new clean row passes with the given probability.

    It is the conformal quantile of held-out `distances`. Where they are too few to reach that far,
    an exponential tail, fitted to their upper half, continues past the largest.
    """
    if false_alarm_rate == 0:
        return math.inf
    ranked, n = distances.sort().values, len(distances)
    rank = math.ceil((n + 1) * (1 - false_alarm_rate))
    if rank <= n:
        return float(ranked[rank - 1])
    excess = ranked[n // 2 :].mean() - (ranked[n // 2 - 1] if n > 3 else 0)
    return float(ranked[-1] - excess * math.log(false_alarm_rate * (n + 1)))


@dataclass(frozen=True, eq=False)
class Guard:
    """Everything that takes cells to a verdict.

    Attributes
    ----------
    threshold : rows further than this from the manifold are flagged
    keeps_gaps : the classifier reads missing cells, so pulling back leaves them missing
    witness : some answers of the classifier, by which to know it again
    """

    codec: Codec
    manifold: Manifold
    classifier: Classifier | None
    n_classes: int
    threshold: float
    purify: bool
    keeps_gaps: bool
    witness: Witness | None = None

    @property
    def answers_alone(self) -> bool:
        """Whether the label is the manifold's, which a classifier can only dispute."""
        return self.classifier is None or (self.purify and self.manifold.certifies)

    def _purified(self, cells: Tensor, projection: Projection) -> Tensor:
        pulled = self.codec.decode(projection.points, cells)
        if self.keeps_gaps:
            return pulled.masked_fill(cells.isnan() & self.codec.gaps, torch.nan)
        return pulled

    def pull_back(self, cells: Tensor) -> Tensor:
        """Return the legal cells nearest to each row's projection."""
        return self._purified(cells, self.manifold.project(self.codec.encode(cells).vectors))

    def readable(self, cells: Tensor) -> Tensor:
        """Return the cells as they are, but pull back those that would make the classifier fail."""
        unusable = ~(cells.abs() < torch.finfo(torch.float32).max)
        if self.keeps_gaps:
            unusable &= ~(cells.isnan() & self.codec.gaps)
        for column in self.codec.schema.categories:
            unusable[:, column] |= cells[:, column] == UNSEEN
        return self.pull_back(cells).where(unusable, cells) if unusable.any() else cells

    def shown(self, cells: Tensor, projection: Projection) -> Tensor:
        """Return the cells that the classifier sees."""
        return self._purified(cells, projection) if self.purify else self.readable(cells)

    def judge(self, cells: Tensor, prove: bool = False) -> Verdict:
        """Label and flag each row. The radius is NaN unless `prove` is set."""
        encoded = self.codec.encode(cells)
        if prove:
            projection = self.manifold.certify(encoded.vectors, encoded.movable)
        else:
            projection = self.manifold.project(encoded.vectors)
        label, disputed = projection.label, torch.zeros_like(encoded.unreadable)
        if self.classifier is not None and len(cells):
            theirs, usable = self.classifier.labels(self.shown(cells, projection))
            disputed = ~usable if label is None else ~usable | (theirs != label)
            label = label if self.answers_alone else theirs
        assert label is not None
        if projection.radius is None:
            radius = torch.full_like(projection.distance, torch.nan)
        else:
            radius = projection.radius.masked_fill(disputed | encoded.unreadable, 0)
        far = ~(projection.distance <= self.threshold)  # true for NaN too
        flagged = far | disputed | encoded.unreadable
        return Verdict(
            label, radius, projection.distance, flagged, far, disputed, encoded.unreadable
        )

    def logits(self, cells: Tensor) -> Tensor:
        """Return float64 logits shaped (n_rows, n_classes), differentiable in the cells.

        A projection hides most changes from the classifier's gradient, and some classifiers have
        none. So that attacks are not misled, the gradient of the manifold's logits is added then.
        """
        encoded = self.codec.encode(cells)
        if self.classifier is None or self.answers_alone or not len(cells):
            return self.padded(self.manifold.logits(encoded.vectors))
        shown = self.shown(cells, self.manifold.project(encoded.vectors))
        logits = self.classifier.logits(shown)
        masked = self.purify or not logits.requires_grad
        if masked and encoded.vectors.requires_grad and self.manifold.has_classes:
            stand_in = self.padded(self.manifold.logits(encoded.vectors)).nan_to_num(neginf=0.0)
            logits = logits + (stand_in - stand_in.detach())
        return logits

    def padded(self, logits: Tensor) -> Tensor:
        """Extend the manifold's logits to the classes that only the classifier knows."""
        return nn.functional.pad(logits, (0, self.n_classes - logits.shape[1]), value=-torch.inf)


class GuardModule(nn.Module):
    """A defence as a torch module, from numeric rows in their own units to logits.

    It computes in float64 on the defence's device, and answers in the input's type and place.
    """

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        schema = guard.codec.schema
        if schema.categories:
            name = schema.name(next(iter(schema.categories)))
            raise ValueError(f"as_module takes numbers, but column {name!r} holds categories.")
        # Not a submodule: train() and to() on this one must never reach the user's estimator.
        self.guard = guard
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        """Map rows shaped (n_rows, ...) to logits shaped (n_rows, n_classes)."""
        dtype = x.dtype if x.is_floating_point() else torch.float32
        # Attack libraries subtract logits, so they must be finite in the caller's type.
        least = -math.sqrt(torch.finfo(dtype).max)
        guard = self.guard
        parts = (guard.logits(cells) for cells, _ in guard.codec.blocks(x, guard.n_classes))
        return torch.cat([part.clamp(min=least).to(x.device, dtype) for part in parts])
