"""The leading principal directions of wide rows, in which charts train faster and overfit less.

Where all charts lie in a subspace, a row's part outside it adds the same to every distance. So
the class and the gaps can be computed in the subspace's coordinates alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pullback.core.charts import Charts

_SAMPLE = 10_000


@dataclass(frozen=True, eq=False)
class Subspace:
    """The span of the orthonormal rows of `basis`, shaped (p, d), or with None the whole space.

    Examples
    --------
    >>> x = torch.tensor([[3.0, 4.0], [-6.0, -8.0]])
    >>> line = Subspace.leading(x, 1, torch.Generator().manual_seed(0))
    >>> line.lower(x).abs().round()
    tensor([[ 5.],
            [10.]])
    """

    basis: Tensor | None = None

    @classmethod
    def leading(cls, x: Tensor, size: int, generator: torch.Generator) -> Subspace:
        """Find `size` directions that hold most of the rows' squared length."""
        # torch.svd_lowrank does this too, but only from the global generator.
        rows = x[torch.randperm(len(x), generator=generator, device=x.device)[:_SAMPLE]]
        basis = rows.new_empty(x.shape[1], size).normal_(generator=generator)
        for _ in range(6):
            basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
        return cls(basis.T.contiguous())

    def including(self, vectors: Tensor) -> Subspace:
        """Add the directions of `vectors`, shaped (n, d)."""
        assert self.basis is not None
        return Subspace(torch.linalg.qr(torch.cat([self.basis, vectors]).T).Q.T.contiguous())

    def to(self, dtype: torch.dtype) -> Subspace:
        """Convert the basis."""
        return self if self.basis is None else Subspace(self.basis.to(dtype))

    def lower(self, x: Tensor) -> Tensor:
        """Map vectors shaped (..., d) to coordinates shaped (..., p)."""
        return x if self.basis is None else x @ self.basis.T

    def lift(self, coordinates: Tensor) -> Tensor:
        """Map coordinates shaped (..., p) to vectors shaped (..., d)."""
        return coordinates if self.basis is None else coordinates @ self.basis

    def lowered(self, charts: Charts) -> Charts:
        """Write charts that lie in the subspace in its coordinates."""
        centres, tangents = self.lower(charts.centres), self.lower(charts.tangents)
        return replace(charts, centres=centres, tangents=tangents)

    def lifted(self, charts: Charts) -> Charts:
        """Undo `lowered`."""
        centres, tangents = self.lift(charts.centres), self.lift(charts.tangents)
        return replace(charts, centres=centres, tangents=tangents)
