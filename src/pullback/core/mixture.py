"""Each class as a mixture of pieces that are additive over the columns' bins."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from pullback.core import arrays
from pullback.core.archive import prefixed, section
from pullback.core.arrays import Array, Constants, namespace, without_gradient
from pullback.core.bins import Bins
from pullback.core.codec import LARGEST, Encoded
from pullback.core.mixture_proof import Contest, log_sum_exp
from pullback.core.reach import Reach
from pullback.core.schema import Schema
from pullback.core.threat import ROUNDING, Threat
from pullback.core.trees import Trees


def piece_scores(table: Array, bins: Array) -> Array:
    """Return ``sum_i table[i, bins[:, i]]``, shaped (n_rows, n_pieces)."""
    xp, (width, count, n_pieces) = namespace(table), table.shape
    starts = (
        xp.cumulative_sum(xp.ones_like(table[:, :1, 0], dtype=xp.int64), axis=0) * count - count
    )
    terms = xp.take(xp.reshape(table, (-1, n_pieces)), xp.reshape(bins.mT + starts, (-1,)), axis=0)
    return xp.sum(xp.reshape(terms, (width, -1, n_pieces)), axis=0)


@dataclass(frozen=True, eq=False)
class Mixture(Constants):
    """Scores ``s_j = bias_j + sum_i table[i, bin of x_i, j]``, and ``log sum exp s_j`` for a class.

    Attributes
    ----------
    table : array of shape (n_columns, n_bins, n_pieces), with each class's pieces together
    bias : array of shape (n_classes, n_pieces // n_classes)
    trees : add to the scores, from columns that are frozen, or in which they only rise or fall
        With any of the latter, they add to the second class's pieces and take from the first's.

    Examples
    --------
    >>> bins = Bins(np.array([[0.5]]), np.zeros(1, int), Schema.infer(np.zeros((1, 1))))
    >>> mixture = Mixture(bins, np.array([[[1.0, 0], [0, 1], [0, 0]]]), np.zeros((2, 1)))
    >>> mixture.class_scores(np.array([[0.2], [0.9]])).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    bins: Bins
    table: Array
    bias: Array
    trees: Trees | None = None

    def shifted(self, shift: np.ndarray) -> Mixture:
        """Add a constant to each class's logit."""
        return replace(self, bias=self.bias + shift[:, None])

    def _scores(self, cells: Array, bins: Array) -> Array:
        own, xp = self.like(cells), namespace(cells)
        scores = piece_scores(own.table, bins) + xp.reshape(own.bias, (-1,))
        return scores if self.trees is None else scores + self.trees(self.bins.ordinal(cells, bins))

    def _by_class(self, scores: Array) -> Array:
        return log_sum_exp(namespace(scores).reshape(scores, (-1, *self.bias.shape)), 2)

    def class_scores(self, cells: Array) -> Array:
        """Score the classes of cells shaped (n_rows, n_columns)."""

        def of_block(cells: Array) -> Array:
            return self._by_class(self._scores(cells, self.bins(cells)))

        width = self.table.shape[0] * max(self.table.shape[1:]) + 4 * self._n_trees
        return arrays.in_blocks(of_block, (without_gradient(cells),), width, at_least=16)

    @property
    def _n_trees(self) -> int:
        return 0 if self.trees is None else int(self.trees.leaves.shape[0])

    def logits(self, rows: Encoded) -> Array:
        """Score the classes, less the winner's score. The gradient is that of smoothed steps."""
        xp, logits = namespace(rows.cells), self.class_scores(rows.cells)
        logits = logits - xp.max(logits, axis=1)[:, None]
        if not getattr(rows.cells, "requires_grad", False):
            return logits
        cells = rows.cells.detach()
        bins, moves = self.bins(cells), (rows.cells - cells).nan_to_num(0.0, 0.0, 0.0)
        weights = self._scores(cells, bins).view(len(cells), *self.bias.shape).softmax(2)
        slopes = arrays.like(self._slopes, cells)[
            xp.arange(bins.shape[1], device=bins.device), bins
        ]
        return logits + ((moves[:, None] @ slopes).view(weights.shape) * weights).sum(2)

    @cached_property
    def _slopes(self) -> np.ndarray:
        """How each piece's terms rise across the edges near each bin, in the columns' own units."""
        edges, jumps = self.bins.edges, np.diff(self.table[:, :-1], axis=1)
        is_real, count = np.isfinite(edges), edges.shape[1]
        spans = np.ptp(np.where(is_real, edges, edges[:, :1]).clip(max=LARGEST), axis=1)
        spacing = np.where(spans > 0, spans, 1) / np.maximum(is_real.sum(1) - 1, 1)
        near = 0.7 ** abs(np.arange(count + 2)[:, None] - np.arange(count) - 0.5) / 5
        return np.asarray(near @ (jumps * is_real[:, :, None]) / spacing[:, None, None])

    def decide(self, rows: Encoded, threat: Threat | None) -> tuple[Array, Array | None]:
        """Return the labels, and under a `threat` the radii."""
        xp, cells = namespace(rows.cells), without_gradient(rows.cells)
        if threat is None or not (arrays.is_lazy(cells) or len(cells)):
            label = xp.argmin(-self.class_scores(cells), axis=1)
            return label, threat and xp.astype(label, xp.float64)
        reach = self.__dict__.get("_reach")
        if reach is None or reach.threat is not threat:
            reach = self.__dict__["_reach"] = Reach(self.bins, threat)
        own, (n_classes, each) = self.like(cells), self.bias.shape
        n_pieces = n_classes * each

        def prove(cells: Array, bins: Array, scores: Array, label: Array) -> Array:
            contest = Contest.of(reach, own.table, scores, cells, bins, label, each)
            return contest.radius(n_classes - 1, self._slack)

        def of_block(cells: Array) -> tuple[Array, Array]:
            bins = self.bins(cells)
            scores = self._scores(cells, bins)
            label = xp.argmin(-self._by_class(scores), axis=1)
            width = (reach.n_bins + n_pieces) * (n_pieces - each) // 2
            scores, most = self._worst_for_trees(cells, bins, scores, label, threat)
            radius = arrays.in_blocks(prove, (cells, bins, scores, label), width, at_least=4)
            return label, radius if most is None else xp.minimum(radius, most)

        return arrays.in_blocks(of_block, (cells,), self.table[:, 0].size, at_least=64)

    def _worst_for_trees(
        self, cells: Array, bins: Array, scores: Array, label: Array, threat: Threat
    ) -> tuple[Array, Array | None]:
        """Return the scores with the trees at their worst for a row, and any cap on its radius."""
        xp, trees = namespace(cells), self.trees
        if trees is None or not (touched := threat.limits.mutable[trees.columns]).any():
            return scores, None
        if (touched & (trees.ways == 0)).any():  # another attacker than the one of the fit
            return scores, xp.zeros_like(cells[:, 0])
        ways, epsilon = np.zeros(len(self.table)), threat.epsilon or 1.0
        ways[trees.columns] = trees.ways
        harm = arrays.like(ways, cells) * (1 - 2 * xp.astype(label, xp.float64)[:, None])
        low, high = (xp.clip(end, -LARGEST, LARGEST) for end in threat.reach(cells, epsilon))
        moves = xp.where(harm > 0, high - cells, xp.where(harm < 0, low - cells, 0.0))
        corner = cells + xp.sign(moves) * (abs(moves) + ROUNDING * (abs(moves) + abs(cells)))
        is_moved = xp.any(abs(moves) > 0, axis=1)
        scores = arrays.updated(scores, is_moved, self._scores, corner, bins)
        # A relative threat's corner is that of epsilon, and no more is proved with it.
        return scores, xp.where(
            is_moved, epsilon, xp.full_like(cells[:, 0], math.inf)
        ) if threat.is_relative else None

    @cached_property
    def _slack(self) -> float:
        """Bound the rounding of any sum of terms, here or where another row gets its label."""
        size = abs(self.table).max(axis=(1, 2)).sum() + abs(self.bias).max() + 1
        if self.trees is not None:
            size += (abs(self.trees.leaves).max(1) * abs(self.trees.weights).max(1)).sum()
        return float(256 * np.finfo(float).eps * (len(self.table) + self._n_trees + 64) * size)

    def state(self) -> dict[str, Any]:
        """Return the arrays that `from_state` needs."""
        parts = {"edges": self.bins.edges, "of_codes": self.bins.of_codes}
        trees = (
            {part.name: getattr(self.trees, part.name) for part in fields(Trees)}
            if self.trees
            else {}
        )
        return parts | {"table": self.table, "bias": self.bias} | prefixed(trees, "trees")

    @classmethod
    def from_state(cls, parts: dict[str, np.ndarray], schema: Schema) -> Mixture:
        """Rebuild a mixture, after checking all that the proof assumes."""
        edges, of_codes, table, bias = (parts[n] for n in ("edges", "of_codes", "table", "bias"))
        trees = section(parts, "trees")
        numbers = table, bias, *(trees[name] for name in ("leaves", "weights") if trees)
        if (
            table.shape != (schema.width, edges.shape[1] + 2, bias.size)
            or len(edges) != schema.width
            or not (edges[:, 1:] >= edges[:, :-1]).all()
            or not np.isin(of_codes, range(table.shape[1] - 1)).all()
            or len(of_codes) != 1 + sum(len(values) + 1 for values in schema.categories.values())
            or not all(part.dtype == float and np.isfinite(part).all() for part in numbers)
        ):
            raise ValueError("the mixture does not fit the columns")
        if (
            trees
            and trees["ways"].any()
            and (trees["weights"].reshape(-1, 2, bias.shape[1]) * [[1], [-1]] > 0).any()
        ):
            raise ValueError("the trees do not favour the second class")
        return cls(
            Bins(edges, of_codes, schema),
            table,
            bias,
            Trees(**trees).check(schema.width) if trees else None,
        )
