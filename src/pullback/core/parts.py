"""What a defence asks of its two parts: a projector, and a certifier."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from pullback.core.arrays import Array

if TYPE_CHECKING:
    from pullback.core.codec import Encoded
    from pullback.core.threat import Threat

MAX_CLASSES = 2000


class Projection(NamedTuple):
    """Where rows land on a manifold.

    Attributes
    ----------
    points : array of shape (n_rows, d)
    distance : array of shape (n_rows,)
    label : array of shape (n_rows,), or None from a manifold without classes
    radius : array of shape (n_rows,), or None unless asked for and provable
        No input nearer to the row than this gets another label.
    converged : bool array of shape (n_rows,), or None where the projection is exact
    """

    points: Array
    distance: Array
    label: Array | None = None
    radius: Array | None = None
    converged: Array | None = None


class Projector(Protocol):
    """Pulls vectors back to where the data lies."""

    def land(self, x: Array, label: Array | None) -> Projection:
        """Project onto the part that belongs to each row's `label`, or find that too."""


class Certifier(Protocol):
    """Classifies rows, and proves how far their labels hold."""

    def logits(self, rows: Encoded) -> Array:
        """Score the classes, shaped (n_rows, n_classes). The largest is the label."""

    def decide(self, rows: Encoded, threat: Threat | None) -> tuple[Array, Array | None]:
        """Return the labels, and under a `threat` the radius that is proved for each."""
