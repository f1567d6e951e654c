"""The four losses that ask an embedding to keep the data's geometry."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pullback.training.checks import check_choice, check_count, check_number
from pullback.training.virtual import distances, precise

KINDS = ("mds", "eigenmaps", "contrastive", "smooth-contrastive", "lle")
_LLE_RIDGE = 1e-3  # of the trace, as in scikit-learn


def whitening(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return m and W such that ``(a - m) @ W`` has mean 0 and unit covariance, by Cholesky.

    Examples
    --------
    >>> mean, matrix = whitening(torch.tensor([[1.0], [5.0]]))
    >>> mean, matrix.round(decimals=4)
    (tensor([3.]), tensor([[0.5000]]))
    """
    mean, eye = a.mean(0), torch.eye(a.shape[1], dtype=torch.float64, device=a.device)
    centred = (a - mean).double()
    covariance = centred.T @ centred / len(a)
    # The ridge lets a collapsed or very small batch through.
    factor = torch.linalg.cholesky_ex(covariance + (1e-7 * covariance.trace() + 1e-12) * eye).L
    return mean, torch.linalg.solve_triangular(factor.T, eye, upper=True).to(a.dtype)


@dataclass(frozen=True)
class EmbeddingLoss:
    r"""A loss between rows x and their embeddings a.

    With :math:`D = |x_i - x_j|`, :math:`d = |a_i - a_j|` and :math:`k = e^{-D^2 / 2 \sigma^2}`:

    - "mds": :math:`(d - D)^2`
    - "eigenmaps": :math:`k d^2`, with a whitened
    - "contrastive": :math:`s d^2 + (1 - s) \max(0, m - d)^2`, with s = 1 if D is at most sigma
    - "smooth-contrastive": the same with s = k
    - "lle": :math:`|a_i - \sum_j w_{ij} a_j|^2`, with a whitened, and w the weights that best
      rebuild :math:`x_i` from its `n_neighbors` nearest rows in the batch

    Parameters
    ----------
    sigma : the distance, in x's units, within which rows are alike
    margin : m
    pair_weights : for observed-observed, observed-virtual and virtual-virtual pairs
        An LLE term takes the mean weight of the pairs that it is made of.

    Examples
    --------
    >>> x, a = torch.tensor([[0.0, 0.0], [3.0, 4.0]]), torch.tensor([[0.0], [2.0]])
    >>> EmbeddingLoss("mds")(x, a)
    tensor(9.)
    """

    kind: str = "mds"
    sigma: float = 1.0
    margin: float = 1.0
    n_neighbors: int = 10
    pair_weights: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        check_choice("loss", self.kind, KINDS)
        check_number("sigma", self.sigma, positive=True)
        check_number("margin", self.margin, positive=True)
        check_count("n_neighbors", self.n_neighbors)
        if len(self.pair_weights) != 3:
            raise ValueError(f"pair_weights={self.pair_weights!r} must be three numbers.")
        for weight in self.pair_weights:
            check_number("pair_weights", weight)

    @property
    def whitens(self) -> bool:
        """Whether a constant embedding would minimise the loss, were it not whitened."""
        return self.kind in ("eigenmaps", "lle")

    def n_terms(self, n_rows: int) -> int:
        """Count the terms in a batch: its ordered pairs, or for LLE its rows."""
        return n_rows if self.kind == "lle" else max(n_rows * (n_rows - 1), 1)

    def __call__(
        self, x: Tensor, a: Tensor, n_virtual: int = 0, reference: Tensor | None = None
    ) -> Tensor:
        """Return the mean term, for `x` and `a` shaped (n_rows, ...) that end in the virtual ones.

        Whitening takes its statistics from the embeddings `reference`, or the observed rows'.
        """
        with torch.autocast(x.device.type, enabled=False):
            x, a, n = x.flatten(1).to(precise(a)), a.flatten(1).to(precise(a)), len(x)
            if self.whitens:
                basis = a[: n - n_virtual] if reference is None else reference.flatten(1).to(a)
                mean, matrix = whitening(basis)
                a = (a - mean) @ matrix
            virtual = (torch.arange(n, device=x.device) >= n - n_virtual).long()
            weights = a.new_tensor(self.pair_weights)[virtual[:, None] + virtual].fill_diagonal_(0)
            if self.kind == "lle":
                return self._rebuilding(x, a, weights).mean()
            return (weights * self._pairs(distances(x, x), distances(a, a))).sum() / self.n_terms(n)

    def _pairs(self, given: Tensor, found: Tensor) -> Tensor:
        if self.kind == "mds":
            return (found - given).square()
        if self.kind == "contrastive":
            alike = (given <= self.sigma).to(found.dtype)
        else:  # The floor avoids denormal numbers, which are slow.
            alike = (-0.5 * (given / self.sigma).square()).clamp(min=-50).exp()
        pull = alike * found.square()
        if self.kind == "eigenmaps":
            return pull
        return pull + (1 - alike) * (self.margin - found).clamp(min=0).square()

    def _rebuilding(self, x: Tensor, a: Tensor, weights: Tensor) -> Tensor:
        k = min(self.n_neighbors, len(x) - 1)
        if not k:
            return 0 * a
        apart = distances(x.detach(), x.detach()).fill_diagonal_(torch.inf)
        near = apart.topk(k, largest=False).indices
        offsets = x[near] - x[:, None]
        gram = offsets @ offsets.mT
        trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        gram = gram / trace.where(trace > 0, 1) + _LLE_RIDGE * torch.eye(k).to(gram)
        w = torch.linalg.solve(gram, gram.new_ones(len(x), k, 1))
        rebuilt = (w * a[near]).sum(1) / w.sum(1)
        return weights.gather(1, near).mean(1) * (a - rebuilt).square().sum(1)
