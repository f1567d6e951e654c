"""Bounded flat charts, and exact projection onto them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# Numbers in the largest temporary. On a CPU it should stay in cache; a GPU wants few launches.
_CPU_BLOCK = 1 << 18
_GPU_BLOCK = 1 << 26
_CLASS_OVERHEAD = 80_000  # numbers that can be gathered in the time it takes to start a product
_LARGE_CHART = 1 << 12  # numbers in its tangents, past which rows are grouped by their chart


def blocks(x: Tensor, width: int, at_least: int = 1) -> Iterator[slice]:
    """Cut the rows of `x` into slices for work that needs `width` numbers a row."""
    size = max(at_least, (_CPU_BLOCK if x.is_cpu else _GPU_BLOCK) // max(width, 1))
    size = math.ceil(len(x) / max(round(len(x) / size), 1)) or 1  # no small block at the end
    return (slice(start, start + size) for start in range(0, max(len(x), 1), size))


def _grouped_product(index: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    """Return ``rows[i] @ matrices[index[i]]``, reading each matrix once."""
    ranked, order = index.sort(stable=True)
    present, counts = ranked.unique_consecutive(return_counts=True)
    groups = zip(rows.index_select(0, order).split(counts.tolist()), present.tolist(), strict=True)
    return torch.cat([group @ matrices[j] for group, j in groups]).index_select(0, order.argsort())


@dataclass(frozen=True, eq=False)
class Charts:
    """Boxes of dimension k in a space of dimension d, each belonging to one class.

    Chart j is the set ``c + U't`` with ``|t| <= h`` in each coordinate, so the nearest
    point to x has ``t = clip(U (x - c), -h, h)``.

    Attributes
    ----------
    centres : Tensor of shape (n_charts, d)
    tangents : Tensor of shape (n_charts, k, d), with orthonormal rows
    half_widths : Tensor of shape (n_charts, k)
    labels : Tensor of shape (n_charts,)

    Examples
    --------
    >>> t = torch.tensor
    >>> segment = Charts(t([[0.0, 0.0]]), t([[[1.0, 0.0]]]), t([[2.0]]), t([0]))
    >>> segment.squared_distances(t([[1.0, 3.0], [5.0, 4.0]]))
    tensor([[ 9.],
            [25.]])
    """

    centres: Tensor
    tangents: Tensor
    half_widths: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> Charts:
        return Charts(*(part[index] for part in self.state().values()))

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that define the charts, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def join(cls, groups: list[Charts]) -> Charts:
        """Concatenate groups of charts of equal dimension."""
        parts = zip(*(group.state().values() for group in groups), strict=True)
        return cls(*map(torch.cat, parts))

    @property
    def dimension(self) -> int:
        """The number of tangent directions, k."""
        return self.tangents.shape[1]

    def blocks(self, x: Tensor) -> Iterator[slice]:
        """Cut the rows of `x` so that `squared_distances` needs bounded memory."""
        return blocks(x, len(self) * (self.dimension + 1), at_least=128)

    @cached_property
    def product_form(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weight and bias of one product that serves all charts, and the half-widths."""
        # Charts run along the last axis, so that each pass over the product is vectorised.
        weight = torch.cat([-2 * self.centres[None], self.tangents.transpose(0, 1)])
        bias = -torch.linalg.vecdot(weight, self.centres)
        bias[0] /= 2
        return weight.flatten(0, 1), bias.flatten(), self.half_widths.T.contiguous()

    def _offsets(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return ``|x - c|^2`` and each coordinate of ``U (x - c)``, for every row and chart."""
        weight, bias, _ = self.product_form
        product = torch.addmm(bias, x, weight.T).view(len(x), self.dimension + 1, len(self))
        return product[:, 0] + x.square().sum(1, keepdim=True), product[:, 1:].unbind(1)

    def project_on_all(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the squared distances and each coordinate of t, all shaped (n_rows, n_charts)."""
        total, offsets = self._offsets(x)
        coordinates = []
        for s, h in zip(offsets, self.product_form[2], strict=True):
            coordinates.append(t := s.clamp(-h, h))
            total.addcmul_(t, t.sub(s, alpha=2))
        return total, coordinates

    def squared_distances(self, x: Tensor) -> Tensor:
        """Return ``|x - c|^2 + t.(t - 2s)`` with ``s = U (x - c)``, shaped (n_rows, n_charts)."""
        return self.project_on_all(x)[0]

    def separations(self, x: Tensor, coordinates: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return ``|v|^2`` and ``|U v|^2`` for ``v = x - p``, with p at the given coordinates."""
        normal, offsets = self._offsets(x)
        tangent = torch.zeros_like(normal)
        for s, t in zip(offsets, coordinates, strict=True):
            normal.addcmul_(s, s, value=-1)
            tangent.addcmul_(s.sub_(t), s)
        return normal.add_(tangent), tangent

    def _groups(self, index: Tensor) -> bool:
        _, k, d = self.tangents.shape
        return k * d >= _LARGE_CHART and index.is_cpu and len(index) > 0

    def along(self, index: Tensor, vectors: Tensor) -> Tensor:
        """Return ``U v`` for each chart in `index` and its own vector, shaped (n, k)."""
        if self._groups(index):
            return _grouped_product(index, vectors, self.tangents.mT)
        parts = [
            torch.bmm(vectors[rows, None], self.tangents.index_select(0, index[rows]).mT)[:, 0]
            for rows in blocks(vectors, self.tangents[0].numel())
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def combine(self, index: Tensor, weights: Tensor) -> Tensor:
        """Return ``U't`` for each chart in `index` and its own coordinates, shaped (n, d)."""
        if not self.dimension:
            return self.centres.new_zeros(len(index), self.centres.shape[1])
        if self._groups(index):
            return _grouped_product(index, weights, self.tangents)
        # A weighted look-up, which never copies the tangents of each row's chart.
        table = self.tangents.flatten(0, 1)
        return embedding_bag(
            self.tangent_rows(index), table, mode="sum", per_sample_weights=weights
        )

    def tangent_rows(self, index: Tensor) -> Tensor:
        """Number the tangents of each chart in `index` among all tangents, shaped (n, k)."""
        return index[:, None] * self.dimension + torch.arange(self.dimension, device=index.device)

    def locate(self, index: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Project each row onto its own chart in `index`.

        Returns the residual ``x - p``, and the coordinates ``t`` after and ``s`` before clipping.
        """
        offset = x - self.centres.index_select(0, index)
        s = self.along(index, offset)
        h = self.half_widths.index_select(0, index)
        t = s.clamp(-h, h)
        return offset - self.combine(index, t), t, s

    def residuals(self, own: Tensor, rival: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """Return each row's residuals from two charts."""
        return self.locate(torch.cat([own, rival]), torch.cat([x, x]))[0].chunk(2)

    def nearest(self, x: Tensor) -> Tensor:
        """Return the index of each row's nearest chart."""
        x = x.detach()
        return torch.cat(
            [self.squared_distances(x[rows]).min(1).indices for rows in self.blocks(x)]
        )

    @cached_property
    def by_class(self) -> dict[int, tuple[Tensor, Charts]]:
        """Each class's charts, and their numbers here."""
        groups = {c: (self.labels == c).nonzero()[:, 0] for c in self.labels.unique().tolist()}
        return {label: (index, self[index]) for label, index in groups.items()}

    @cached_property
    def _members(self) -> Tensor:
        """The numbers of each class's charts, with repeats to make the rows equally long."""
        sizes = self.labels.bincount()
        turns = torch.arange(int(sizes.max()), device=sizes.device) % sizes.clamp(min=1)[:, None]
        return self.labels.argsort(stable=True)[(sizes.cumsum(0) - sizes)[:, None] + turns]

    def nearest_of_class(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return the index of each row's nearest chart among those with the row's label."""
        (n_classes, most), (n, d) = self._members.shape, x.shape
        if n * most * (self.dimension + 4) * d < _CLASS_OVERHEAD * min(n, n_classes):
            candidates = self._members[labels]
            misses = self.locate(candidates.flatten(), x.detach().repeat_interleave(most, 0))[0]
            return candidates.gather(1, misses.norm(dim=1).view(n, most).argmin(1, True))[:, 0]
        nearest = torch.empty_like(labels)
        sorted_labels, order = labels.sort()
        present, counts = sorted_labels.unique_consecutive(return_counts=True)
        for label, rows in zip(present.tolist(), order.split(counts.tolist()), strict=True):
            index, charts = self.by_class[label]
            nearest[rows] = index[charts.nearest(x.index_select(0, rows))]
        return nearest
