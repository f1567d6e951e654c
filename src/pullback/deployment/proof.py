"""`Charts` and `Prover` in a graph, which has no blocks of rows and no early exits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pullback.deployment.graph import Graph, Value
from pullback.manifolds.certificate import Prover, dual_radius
from pullback.manifolds.charts import Charts


class GraphCharts:
    """The methods of `Charts` that the proof calls."""

    def __init__(self, graph: Graph, charts: Charts) -> None:
        self.dimension, self.count = charts.dimension, len(charts)
        if not self.dimension:  # onnxruntime fails on an axis of length 0
            n, d = charts.centres.shape
            zeros = charts.centres.new_zeros
            charts = Charts(charts.centres, zeros(n, 1, d), zeros(n, 1), charts.labels)
        self.k = charts.dimension
        self.centres, self.tangents, self.half_widths, self.labels = map(
            graph.constant, charts.state().values()
        )
        self.weight, self.bias, self.limits = map(graph.constant, charts.product_form)

    def offsets(self, x: Value) -> tuple[Value, Value]:
        """Return ``|x - c|^2``, and ``U (x - c)`` shaped (n_rows, k, n_charts)."""
        product = x.graph.node("Gemm", x, self.weight, self.bias, transB=1).reshape(
            self.k + 1, self.count
        )
        total = product.take(np.int64(0), 1) + (x * x).sum(1)[:, None]
        return total, product.take(np.arange(self.k) + 1, 1)

    def project_on_all(self, x: Value) -> tuple[Value, Value]:
        """Return the squared distances, and the clipped coordinates."""
        total, s = self.offsets(x)
        t = s.clamp(-self.limits, self.limits)
        return total + (t * (t - 2 * s)).sum(1), t

    def along(self, index: Value, vectors: Value) -> Value:
        """Return ``U v`` for each row's own chart."""
        return (self.tangents[index] @ vectors[:, :, None]).sum(2)

    def combine(self, index: Value, weights: Value) -> Value:
        """Return ``U't`` for each row's own chart."""
        return (weights[:, None] @ self.tangents[index]).sum(1)

    def locate(self, index: Value, x: Value) -> tuple[Value]:
        """Return the residual of each row from its own chart."""
        offset, h = x - self.centres[index], self.half_widths[index]
        return (offset - self.combine(index, self.along(index, offset).clamp(-h, h)),)

    def residuals(self, own: Value, rival: Value, x: Value) -> tuple[Value, Value]:
        """Return each row's residuals from two charts."""
        return self.locate(own, x)[0], self.locate(rival, x)[0]


def prove(prover: Prover, x: Any, movable: Any) -> tuple[Value, Value]:
    """Return each row's class index and radius, by the steps of `Prover`."""
    graph = x.graph
    charts: Any = GraphCharts(graph, prover.charts)
    size = (x * x).sum(1).sqrt() + prover.extent
    # Twice the slack, so that rounding never lifts this radius above the defence's own.
    slack = 2 * prover.slack(size)
    distances, t = charts.project_on_all(x)
    winner, margin = distances.argmin(), slack[:, None]
    label = charts.labels[winner]
    is_rival = ~label[:, None].eq(charts.labels)
    g = (distances - distances.amin(1)[:, None] - 2 * margin).clamp(min=0)
    total, s = charts.offsets(x - charts.locate(winner, x)[0])
    A = ((s - t) * (s - t)).sum(1) + margin
    length2 = total - (s * s).sum(1) + A

    def against(*pairs: Any) -> Value:
        return list(prover.rounds(charts, *pairs))[-1][0]

    first = (g * g / length2).where(is_rival, math.inf).argmin()
    radius = against(x, winner, first, slack, movable).minimum(size)
    # The first rival is proved again, so that the list of pairs is never empty.
    close = is_rival & (dual_radius(g, length2, A)[0] < radius[:, None])
    pairs = graph.node("NonZero", close | first[:, None].eq(np.arange(charts.count)))
    row, rival = pairs[np.int64(0)], pairs[np.int64(1)]
    found = against(x[row], winner[row], rival, slack[row], movable and movable[row])
    radius = graph.node("ScatterElements", radius, row, found, reduction="min")
    # Each anchor magnifies the rounding of the last. onnxruntime drops a factor near 1.
    return label, (radius - 1e-8 * radius - prover.blur).clamp(min=0)
