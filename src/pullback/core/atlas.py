"""A fitted atlas: faithful charts to land on, and refined ones that classify and prove."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import arrays
from pullback.core.archive import prefixed, section
from pullback.core.arrays import Array, Constants, namespace
from pullback.core.chart_proof import Freedom, Prover
from pullback.core.charts import Charts
from pullback.core.codec import Encoded
from pullback.core.parts import MAX_CLASSES, Projection
from pullback.core.threat import Threat


@dataclass(frozen=True, eq=False)
class Frame(Constants):
    """Where charts lie. Products of coordinates lose digits far from their `origin`.

    Rows are clipped to any `box`, shaped (2, d). That brings no two of them further apart, so a
    radius that is proved inside it holds outside it.
    """

    origin: Array
    box: Array | None

    def inside(self, x: Array) -> Array:
        """Clip vectors to the box, and take the origin off."""
        own = self.like(x)
        x = x if own.box is None else namespace(x).clip(x, own.box[0, :], own.box[1, :])
        return x - own.origin


@dataclass(frozen=True, eq=False)
class ChartProjector(Constants):
    """Lands each row on the nearest of its class's `charts`."""

    frame: Frame
    charts: Charts

    def land(self, x: Array, label: Array | None) -> Projection:
        """Project. What the box clipped off still counts in the distance."""
        own = self.like(x)
        inside = own.frame.inside(x)
        residual = own.charts.locate(own.charts.nearest_of_class(inside, label), inside)[0]
        if own.frame.box is not None:
            residual = residual + (x - own.frame.origin - inside)
        return Projection(x - residual, arrays.length(residual), label)


class ChartCertifier(Constants):
    """Gives the class of the nearest of its `charts`.

    A class's logit is ``shift - d^2 / temperature``, where d is the distance to its nearest chart.
    """

    def __init__(
        self, frame: Frame, charts: Charts, temperature: float, shift: np.ndarray | None = None
    ) -> None:
        self.frame, self.charts, self.temperature, self.shift = frame, charts, temperature, shift
        self.prover = Prover(charts, None if shift is None else -temperature * shift[charts.labels])
        # Rows are rounded before their origin is taken off.
        self._blur = float(8 * np.finfo(float).eps * arrays.length(frame.origin))
        # Each class's charts, with repeats to make the lines equally long.
        sizes = np.bincount(charts.labels)
        turns = np.arange(sizes.max())[:, None] % np.maximum(sizes, 1)
        self._members = charts.labels.argsort(stable=True)[sizes.cumsum() - sizes + turns].ravel()
        self._absent = np.where(sizes > 0, 0.0, math.inf)

    def shifted(self, shift: np.ndarray) -> ChartCertifier:
        """Add a constant to each class's logit."""
        return ChartCertifier(self.frame, self.charts, self.temperature, shift)

    def class_distances(self, x: Array) -> Array:
        """Return each row's least squared distance from each class, with any handicap."""
        own, xp = self.like(x), namespace(x)

        def of_block(x: Array) -> Array:
            distances, handicap = own.charts.squared_distances(x), own.prover.handicap
            lines = xp.take(
                distances if handicap is None else distances + handicap, own._members, axis=1
            )
            lines = xp.reshape(
                lines, (-1, len(self._members) // len(self._absent), len(self._absent))
            )
            return xp.min(lines, axis=1) + own._absent

        return arrays.in_blocks(of_block, (own.frame.inside(x),), self.charts.cost, at_least=128)

    def logits(self, rows: Encoded) -> Array:
        """Score the classes, less the winner's score."""
        distances = self.class_distances(rows.vectors)
        # With the winner at exactly 0, a cast to float32 cannot turn a narrow lead into a tie.
        least = namespace(distances).min(arrays.without_gradient(distances), axis=1)
        return (least[:, None] - distances) / self.temperature

    def decide(self, rows: Encoded, threat: Threat | None) -> tuple[Array, Array | None]:
        """Return the labels, and under a `threat` the radii."""
        if threat is None or threat.is_plain:
            return self.classify(rows.vectors, None if threat is None else Freedom(rows.movable))
        freedom = threat.freedom(rows)
        label, radius = self.classify(rows.vectors, freedom)
        return label, threat.from_length(radius, rows)

    def classify(self, x: Array, freedom: Freedom | None) -> tuple[Array, Array | None]:
        """Label vectors, and prove an L2 radius for changes within any `freedom`."""
        own, xp = self.like(x), namespace(x)
        inside = own.frame.inside(arrays.without_gradient(x))
        if freedom is None:
            return arrays.select(
                own.charts.labels, own.charts.nearest(inside, own.prover.handicap)
            ), None
        if own.frame.box is not None:
            below, above = (own.frame.box[end, :] - own.frame.origin - inside for end in (0, 1))
            if freedom.below is not None:
                below, above = xp.maximum(below, freedom.below), xp.minimum(above, freedom.above)
            freedom = Freedom(freedom.movable, below, above)
        winner, radius = own.prover(inside, freedom)
        return arrays.select(own.charts.labels, winner), xp.maximum(radius - self._blur, 0.0)


def state(projector: ChartProjector, certifier: ChartCertifier) -> dict[str, Any]:
    """Return the arrays that `from_state` needs."""
    parts = prefixed(projector.charts.state(), "faithful") | prefixed(
        certifier.charts.state(), "refined"
    )
    parts |= {"origin": projector.frame.origin, "temperature": np.array(certifier.temperature)}
    optional = {"box": projector.frame.box, "shift": certifier.shift}
    return parts | {name: part for name, part in optional.items() if part is not None}


def from_state(parts: dict[str, np.ndarray]) -> tuple[ChartProjector, ChartCertifier]:
    """Rebuild an atlas, after checking all that the proof assumes."""
    frame, temperature = Frame(parts["origin"], parts.get("box")), float(parts["temperature"])
    if not all(np.isfinite(part).all() for part in parts.values()) or temperature <= 0:
        raise ValueError("the atlas holds numbers that are out of range")
    (width,) = frame.origin.shape
    faithful, refined = (Charts(**section(parts, n)).check(width) for n in ("faithful", "refined"))
    if set(faithful.labels) != set(refined.labels) or refined.labels.max() >= MAX_CLASSES:
        raise ValueError("the two sets of charts have different classes")
    box = frame.box
    if box is not None and (box.shape != (2, width) or (box[0] > box[1]).any()):
        raise ValueError("the box does not fit the rows")
    return ChartProjector(frame, faithful), ChartCertifier(
        frame, refined, temperature, parts.get("shift")
    )
