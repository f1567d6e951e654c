"""The fitted parts of a defence, and one pass of rows through them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import arrays
from pullback.core.arrays import Array, namespace
from pullback.core.calibration import Calibration
from pullback.core.codec import Codec, Encoded
from pullback.core.parts import Certifier, Projection, Projector
from pullback.core.reading import Reading
from pullback.core.schema import Rows
from pullback.core.threat import Threat


@dataclass(frozen=True, eq=False)
class Certificate:
    """What a defence says of each row. Every field is an array of shape (n_rows,).

    Attributes
    ----------
    label : the predicted class
    radius : no allowed input within it gets another label; with ``purify=False``, none unflagged
    distance : from the row to the manifold
    flagged : any of the next three holds, so the label should not be trusted
    far : the distance is past the threshold
    disputed : the estimator disagrees with the proved label
    unreadable : the row has an infinity, no cells, or a category or gap unknown from training
    """

    label: Array
    radius: Array
    distance: Array
    flagged: Array
    far: Array
    disputed: Array
    unreadable: Array


@dataclass(frozen=True, eq=False)
class Guard:
    """Everything that takes cells to a verdict, on whichever kind of array they are.

    Attributes
    ----------
    certifier : None where the projector is a search, which gives any labels itself
    threshold : rows further than this from the manifold are flagged
    classifier : the user's model, which takes tensors
    keeps_gaps : the classifier reads missing cells, so pulling back leaves them missing
    device : the torch device to compute on; None for NumPy
    """

    codec: Codec
    threat: Threat
    classes: np.ndarray
    projector: Projector
    certifier: Certifier | None
    threshold: float
    calibration: Calibration | None = None
    reading: Reading | None = None
    classifier: Any = None
    purify: bool = True
    keeps_gaps: bool = False
    device: Any = None

    @property
    def answers_alone(self) -> bool:
        """Whether the label is the defence's own, which a classifier can only dispute."""
        return self.classifier is None or (self.purify and self.certifier is not None)

    def project(self, rows: Encoded, threat: Threat | None = None) -> Projection:
        """Classify and land each row, and prove its radius under any `threat`."""
        label, radius = self.certifier.decide(rows, threat) if self.certifier else (None, None)
        return self.projector.land(rows.vectors, label)._replace(radius=radius)

    def purified(self, cells: Array, projection: Projection) -> Array:
        """Return the legal cells nearest to each row's projection."""
        pulled, xp = self.codec.decode(projection.points, cells), namespace(cells)
        return (
            xp.where(self.codec.known_gaps(cells), math.nan, pulled) if self.keeps_gaps else pulled
        )

    @np.errstate(all="ignore")
    def pull_back(self, cells: Array) -> Array:
        """Project, and make the result legal."""
        return self.purified(cells, self.project(self.codec.encode(cells)))

    def readable(self, cells: Array) -> Array:
        """Return the cells as they are, but pull back those that would make the classifier fail."""
        unusable = ~(abs(cells) < float(np.finfo(np.float32).max)) | self.codec.unseen(cells)
        unusable = unusable & ~self.codec.known_gaps(cells) if self.keeps_gaps else unusable
        return (
            namespace(cells).where(unusable, self.pull_back(cells), cells)
            if unusable.any()
            else cells
        )

    def shown(self, cells: Array, projection: Projection) -> Array:
        """Return the cells that the classifier sees."""
        return self.purified(cells, projection) if self.purify else self.readable(cells)

    @np.errstate(all="ignore")  # as torch does; the proofs count NaN as no radius
    def judge(self, cells: Array, threat: Threat | None = None) -> Certificate:
        """Flag each row, and give its class's index. The radius is NaN without a `threat`."""
        xp, rows = namespace(cells), self.codec.encode(cells)
        projection = self.project(rows, threat)
        label, disputed = projection.label, xp.zeros_like(rows.unreadable)
        if self.classifier is not None and len(cells):
            theirs, usable = self.classifier.labels(self.shown(cells, projection))
            disputed = ~usable if label is None else ~usable | (theirs != label)
            label = label if self.answers_alone else theirs
        void, distance = disputed | rows.unreadable, projection.distance
        radius = (
            distance * math.nan
            if projection.radius is None
            else xp.where(void, 0.0, projection.radius)
        )
        far = ~(distance <= self.threshold)  # true for NaN too
        label = xp.astype(far, xp.int64) if label is None else label  # there are no rows
        return Certificate(label, radius, distance, far | void, far, disputed, rows.unreadable)

    def own_logits(self, rows: Encoded) -> Array:
        """Score the classes without the classifier. Those that only it knows get minus infinity."""
        searched: Any = self.projector
        logits = self.certifier.logits(rows) if self.certifier else searched.logits(rows.vectors)
        return self.padded(logits)

    def padded(self, logits: Array) -> Array:
        """Extend logits to all classes."""
        xp, absent = namespace(logits), len(self.classes) - logits.shape[1]
        return (
            xp.concat([logits, *[xp.full_like(logits[:, :1], -math.inf)] * absent], axis=1)
            if absent
            else logits
        )

    @np.errstate(all="ignore")
    def logits(self, cells: Array) -> Array:
        """Return float64 logits shaped (n_rows, n_classes), differentiable in the cells.

        A projection hides most changes from the classifier's gradient, and some classifiers have
        none. So that attacks are not misled, the gradient of the own logits is added then.
        """
        rows = self.codec.encode(cells)
        if self.answers_alone or not len(cells):
            return self.own_logits(rows)
        projection = self.project(rows)
        logits = self.classifier.logits(self.shown(cells, projection))
        masked = self.purify or not logits.requires_grad
        if masked and rows.vectors.requires_grad and projection.label is not None:
            stand_in = self.own_logits(rows).nan_to_num(neginf=0.0)
            logits = logits + (stand_in - stand_in.detach())
        return logits

    def blocks(self, X: Rows, outputs: int = 0) -> Iterator[tuple[Array, Rows]]:
        """Yield the cells of blocks of bounded size, ready to compute on, each with its rows."""
        for rows in self.codec.schema.blocks(X, outputs):
            cells = arrays.without_gradient(self.codec.schema.cells(rows))
            yield arrays.on_device(cells, self.device), rows

    def certify(self, X: Rows, threat: Threat | None) -> Certificate:
        """Judge the user's rows, and answer in NumPy with the classes' names."""
        verdicts = [vars(self.judge(cells, threat)).values() for cells, _ in self.blocks(X)]
        fields = (
            [arrays.on_device(part, None) for part in parts]
            for parts in zip(*verdicts, strict=True)
        )
        label, *rest = (np.concatenate(parts) if parts[1:] else parts[0] for parts in fields)
        return Certificate(self.classes[label], *rest)

    def decision(self, X: Rows) -> np.ndarray:
        """Return each class's score, or for two classes one that is positive for the second."""
        logits = np.maximum(self.scores(X, calibrated=False), -1e300)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def scores(self, X: Rows, calibrated: bool) -> np.ndarray:
        """Return the logits of the user's rows, or `calibrated` probabilities."""
        found, done = np.empty((len(X), len(self.classes))), 0  # joining blocks would hold it twice
        calibration = (self.answers_alone and self.calibration) or Calibration()
        for cells, _ in self.blocks(X, len(self.classes)):
            logits = arrays.on_device(self.logits(cells), None)
            found[done : done + len(cells)] = (
                calibration.probabilities(logits) if calibrated else logits
            )
            done += len(cells)
        return found
