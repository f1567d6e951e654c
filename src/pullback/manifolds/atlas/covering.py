"""Cover each class with charts that stay on its rows: k-means cells and local PCA."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pullback.core.charts import Charts

MAX_CHARTS = 1000
MAX_CHARTS_PER_CLASS = 64
MAX_DIMENSION = 32
_ROWS_PER_CHART = 100  # more rows than this barely move a chart
_NEIGHBOURHOOD = 4  # tangents come from this many cells' worth of rows; one cell is too noisy
_NUDGE = 0.05  # of the way to the nearest other centre
_HALF_WIDTH = 1.8  # in standard deviations: a uniform segment ends at the root of 3


def cover(
    x: Tensor,
    y: Tensor,
    generator: torch.Generator,
    n_charts: int | None = None,
    dimension: int | None = None,
    coarse: bool = False,
) -> Charts:
    """Fit `n_charts` charts of the given `dimension` to each class of `y`.

    By default a class of n rows gets about the root of n charts, and the dimension is the number
    of local principal directions that stand out from noise. `coarse` halves the larger counts.
    """
    labels, sizes = y.unique(return_counts=True)
    counts = sizes.sqrt().minimum(sizes / 4).clamp(max=MAX_CHARTS_PER_CLASS)
    total = min(MAX_CHARTS, 3.2 * math.sqrt(len(x)))
    counts = (counts * (total / counts.sum()).clamp(max=1)).ceil().long()
    if coarse:
        counts = counts.clamp(max=10).maximum(counts // 2)
    if n_charts is not None:
        counts = sizes.clamp(max=n_charts)
    classes = []
    for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
        members = (y == label).nonzero()[:, 0]
        order = torch.randperm(len(members), generator=generator, device=x.device)
        rows = x[members[order[: max(count * _ROWS_PER_CHART, 2000)]]]
        seeds = _spread_seeds(rows, count, generator)
        classes.append(_Cells(rows, label, seeds, rows, dimension or MAX_DIMENSION))
    if dimension is None:
        found = torch.tensor([cells.dimension() for cells in classes], device=x.device)
        dimension = int(found.repeat_interleave(counts).median())
    charts = Charts.join([cells.sliced(dimension).charts(dimension) for cells in classes])
    return _off_the_rows(charts, x, generator)


def _off_the_rows(charts: Charts, x: Tensor, generator: torch.Generator) -> Charts:
    """Move any centre that is a row, as that of a row's copies is, in a random direction."""
    # Rows and centres meet only if their shadows on a line do.
    line = torch.arange(1, x.shape[1] + 1, device=x.device).to(x).sin()
    shadows, own = (x @ line).sort().values, charts.centres @ line
    size = float(x.abs().mean()) * math.sqrt(x.shape[1])
    after = torch.searchsorted(shadows, own - 1e-12 * size).clamp(max=len(x) - 1)
    on_row = ((shadows[after] - own).abs() <= 1e-12 * size).nonzero()[:, 0]
    if not len(on_row):
        return charts
    gaps = torch.cdist(charts.centres[on_row], charts.centres)
    room = gaps.where(gaps > 1e-6 * size, size or 1.0).amin(1, keepdim=True)
    step = x.new_empty(len(on_row), x.shape[1]).normal_(generator=generator)
    step *= _NUDGE * room / step.norm(dim=1, keepdim=True)
    return replace(charts, centres=charts.centres.index_add(0, on_row, step))


def _spread_seeds(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw k-means++ seeds from shuffled rows; fewer if there are fewer distinct rows."""
    seeds = [rows[0]]
    gaps = (rows - rows[0]).square().sum(1)
    while len(seeds) < count and gaps.any():
        seeds.append(rows[torch.multinomial(gaps, 1, generator=generator)[0]])
        gaps = gaps.minimum((rows - seeds[-1]).square().sum(1))
    return torch.stack(seeds)


def _cell_means(values: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Average `values` in each occupied cell, and renumber the cells without gaps."""
    cell = cell.unique(return_inverse=True)[1]
    # A product, because scattered sums on a GPU add in a different order each time.
    members = torch.nn.functional.one_hot(cell).T.to(values.dtype)
    return members @ values / members.sum(1, keepdim=True), cell


class _Cells:
    """One class's rows, grouped by k-means on `guide`, with each group's `most` leading axes."""

    def __init__(self, rows: Tensor, label: int, seeds: Tensor, guide: Tensor, most: int) -> None:
        self.rows, self.label = rows, label
        for _ in range(8):
            seeds, cell = _cell_means(guide, torch.cdist(guide, seeds).min(1).indices)
        self.centres, self.cell = _cell_means(rows, cell)
        self.size = min(len(rows), _NEIGHBOURHOOD * math.ceil(len(rows) / len(seeds)))
        near = rows[torch.cdist(self.centres, rows).topk(self.size, largest=False).indices]
        self.middles = near.mean(1)
        near -= self.middles[:, None]
        # The smaller of the two Gram matrices gives what an SVD would, several times sooner.
        is_wide = rows.shape[1] > self.size
        variances, vectors = torch.linalg.eigh(near @ near.mT if is_wide else near.mT @ near)
        self.variances, axes = variances.flip(1).clamp(min=0), vectors.flip(2)[:, :, :most]
        self.axes = near.mT @ axes if is_wide else axes

    def dimension(self) -> int:
        """Count the directions above both the mean variance and the noise in the later ones."""
        d = int((self.rows != self.rows[0]).any(0).sum())
        variance = (self.variances / self.variances.sum(1, keepdim=True)).nan_to_num().mean(0)
        variance = variance[: max(d - 1, 0)][:MAX_DIMENSION]
        rank = torch.arange(1, len(variance) + 1, device=variance.device)
        # Marchenko-Pastur: how far above its mean the top variance of pure noise reaches.
        noise = (1 - variance.cumsum(0)) / (d - rank) * (1 + math.sqrt(d / self.size)) ** 2
        clear = rank[(variance > noise) & (variance * d > 1)]
        return int(clear[-1]) if len(clear) else 1

    def _tangents(self, k: int) -> Tensor:
        axes = self.axes[:, :, :k]
        # Where the rows are too few to span k directions, any orthonormal completion will do.
        padded = torch.nn.functional.pad(axes, (0, k - axes.shape[2]))
        return torch.linalg.qr(padded).Q.mT

    def _planes(self, k: int) -> Charts:
        widths = self.middles.new_full((len(self.middles), k), math.inf)
        labels = self.cell.new_full((len(self.middles),), self.label)
        return Charts(self.middles, self._tangents(k).contiguous(), widths, labels)

    def sliced(self, k: int) -> _Cells:
        """Regroup on flattened rows, so that cells cut across the noise and do not tile it."""
        residual, _, _ = self._planes(k).locate(self.cell, self.rows)
        flattened = self.rows - residual
        return _Cells(self.rows, self.label, _cell_means(flattened, self.cell)[0], flattened, k)

    def charts(self, k: int) -> Charts:
        """Give each cell a chart that is as wide as its rows."""
        planes = self._planes(k)
        residual, t, _ = replace(planes, centres=self.centres).locate(self.cell, self.rows)
        half_widths = _HALF_WIDTH * _cell_means(t.square(), self.cell)[0].sqrt()
        # A centre that sticks out by chance would catch its neighbours' rows, so move it towards
        # the plane of its neighbourhood, by no more than its own standard error.
        scatter = _cell_means(residual.square(), self.cell)[0].sum(1)
        error = (scatter / self.cell.bincount()).sqrt()
        offset, _, _ = planes.locate(self.cell.unique(), self.centres)
        share = (error / offset.norm(dim=1)).nan_to_num().clamp(max=0.6)
        centres, shared = self.centres - share[:, None] * offset, self.cell.bincount() > 1
        charts = replace(planes, centres=centres, half_widths=half_widths)
        # The chart of a lone row would give that row away, and no later row needs it.
        return charts[shared] if 2 * shared.sum() >= len(shared) else charts
