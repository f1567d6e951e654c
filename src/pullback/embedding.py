"""A scikit-learn transformer that learns an embedding with the manifold attack."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from pullback.manifolds.base import check_device, make_generator
from pullback.training import Anchors, EmbeddingLoss, ManifoldAttack, ManifoldObjective
from pullback.training.checks import check_choice, check_count, check_number
from pullback.training.networks import LinearPlusMLP
from pullback.training.pair_losses import whitening
from pullback.training.state import seeded
from pullback.training.virtual import distances, host_generator

_POOL = 2048  # the most rows that a step searches for anchors
_REFERENCE = 128  # the fewest rows that whitening takes its statistics from, if there are so many
_BLOCK = 4096


class ParametricEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Train a network to embed rows in few dimensions, so that new rows embed too.

    Distances are Euclidean in X's units as given, so scale a table's columns first.

    Parameters
    ----------
    loss : "mds", "eigenmaps", "contrastive", "smooth-contrastive" or "lle"
        `pullback.training.EmbeddingLoss` has the formulas.
    n_components : the embedding's width
    virtual : "none", "random" or "attack"
    n_virtual : virtual points in a batch; by default a quarter of `batch_size`
    anchors : "neighbours", "random" or a `pullback.training.Anchors`
    attack : a `pullback.training.ManifoldAttack`; by default two steps of at most 0.25
    pair_weights : for observed-observed, observed-virtual and virtual-virtual pairs
    sigma : the distance within which rows are alike
        By default the median distance to the `n_neighbors`-th nearest row, among at most 2,048.
    n_neighbors : sets that sigma, and how many rows of a batch rebuild each one in LLE
    margin : how far apart the contrastive losses push rows that are not alike
    network : a torch module from float32 rows as given to (n_rows, n_components)
        A copy is trained. By default a linear map plus an MLP, which start as PCA.
    steps, batch_size, learning_rate : of Adam, whose rate falls to 0 on a cosine
    device, random_state : as in `Defense`

    Attributes
    ----------
    network_ : the trained module
    sigma_ : the sigma that was used
    loss_curve_ : the loss at each step

    Examples
    --------
    >>> from sklearn.datasets import make_s_curve
    >>> X = make_s_curve(200, random_state=0)[0]
    >>> ParametricEmbedding(steps=20, random_state=0).fit(X[:150]).transform(X[150:]).shape
    (50, 2)
    """

    def __init__(
        self,
        loss: str = "mds",
        n_components: int = 2,
        *,
        virtual: str = "none",
        n_virtual: int | None = None,
        anchors: str | Anchors = "neighbours",
        attack: ManifoldAttack | None = None,
        pair_weights: tuple[float, float, float] = (1.0, 1.0, 1.0),
        sigma: float | None = None,
        n_neighbors: int = 10,
        margin: float = 1.0,
        network: nn.Module | None = None,
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.003,
        device: Any = None,
        random_state: Any = None,
    ) -> None:
        self.loss = loss
        self.n_components = n_components
        self.virtual = virtual
        self.n_virtual = n_virtual
        self.anchors = anchors
        self.attack = attack
        self.pair_weights = pair_weights
        self.sigma = sigma
        self.n_neighbors = n_neighbors
        self.margin = margin
        self.network = network
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, progress: Callable[[float], None] | None = None) -> Self:
        """Train on rows shaped (n_rows, ...). `progress` is called with the share that is done."""
        self._check_parameters()
        device = check_device(self.device or (X.device if isinstance(X, Tensor) else "cpu"))
        rows = self._validated(X, ensure_min_samples=2)
        rng = host_generator(make_generator(self.random_state))
        seed = int(rng.integers(2**31))
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed, device):
            # Our own network trains at unit spread, so that its settings suit any units.
            centre, unit = np.zeros(()), 1.0
            if self.network is None:
                centre, unit = rows.mean(0), math.sqrt(rows.var(0).sum()) or 1.0
            x = torch.tensor((rows - centre) / unit, dtype=torch.float32, device=device)
            sample = x[_some(x, _POOL, rng)]
            sigma = self.sigma / unit if self.sigma else _reach(sample, self.n_neighbors)
            objective = self._objective(self._new_network(sample), sigma)
            curve = self._train(objective, x, rng, progress)
            network = objective.model.eval()
            a = self._embed(network, x)
        if not (a.isfinite().all() and np.isfinite(curve).all()):
            raise FloatingPointError("the embedding diverged; lower learning_rate, or scale X.")
        self._input = centre, unit, rows.shape[1:]
        self._output = a.new_zeros(()), torch.eye(a.shape[1]).to(a)
        if objective.loss.whitens:
            self._output = whitening(a)
        elif self.loss == "mds":
            self._output[1].mul_(unit)
        self.network_, self.sigma_, self.loss_curve_ = network, sigma * unit, curve
        self._n_features_out = self.n_components
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Embed rows, each whatever the others are, as an array shaped (n_rows, n_components)."""
        check_is_fitted(self, "network_")
        rows, (centre, unit, shape) = self._validated(X, reset=False), self._input
        if rows.shape[1:] != shape:
            raise ValueError(f"rows have shape {rows.shape[1:]}, not {shape}.")
        mean, matrix = self._output
        x = torch.tensor((rows - centre) / unit, dtype=torch.float32, device=matrix.device)
        a = (self._embed(self.network_, x) - mean) @ matrix
        if not a.isfinite().all():
            raise ValueError("X holds a value too large for the network's float32.")
        return a.cpu().numpy()

    def _check_parameters(self) -> None:
        check_choice("virtual", self.virtual, ("none", "random", "attack"))
        for name, least in ("n_components", 1), ("steps", 1), ("batch_size", 2), ("n_neighbors", 1):
            check_count(name, getattr(self, name), least)
        check_number("learning_rate", self.learning_rate, positive=True)
        if self.sigma is not None:
            check_number("sigma", self.sigma, positive=True)

    def _validated(self, X: Any, **checks: Any) -> np.ndarray:
        X = X.detach().cpu().double().numpy() if isinstance(X, Tensor) else X
        return validate_data(self, X, dtype=np.float64, allow_nd=True, **checks)

    def _new_network(self, sample: Tensor) -> nn.Module:
        if self.network is None:
            return LinearPlusMLP(sample, self.n_components)
        network = copy.deepcopy(self.network).to(sample.device, torch.float32)
        shape = tuple(self._embed(network.eval(), sample[:2]).shape[1:])
        if shape != (self.n_components,):
            raise ValueError(
                f"network returns rows shaped {shape}, but n_components={self.n_components}."
            )
        return network.train()

    def _objective(self, network: nn.Module, sigma: float) -> ManifoldObjective:
        loss = EmbeddingLoss(self.loss, sigma, self.margin, self.n_neighbors, self.pair_weights)
        count = max(self.batch_size // 4, 1) if self.n_virtual is None else self.n_virtual
        anchors = self.anchors if isinstance(self.anchors, Anchors) else Anchors(self.anchors)
        objective = ManifoldObjective(
            network, loss, n_virtual=0 if self.virtual == "none" else count, anchors=anchors
        )
        if self.virtual == "random":
            objective.attack = ManifoldAttack(n_iters=0)
        elif self.attack is not None:
            objective.attack = self.attack
        return objective

    def _train(
        self,
        objective: ManifoldObjective,
        x: Tensor,
        rng: np.random.Generator,
        progress: Callable[[float], None] | None,
    ) -> np.ndarray:
        optimiser = torch.optim.Adam(objective.model.parameters(), self.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.steps)
        # Apart from the dropout masks, so that the modes of one seed see the same batches.
        objective.generator = make_generator(int(rng.integers(2**31)))
        curve = x.new_empty(self.steps)
        for step in range(self.steps):
            drawn = _some(x, max(_POOL, self.batch_size), rng)
            pool = x[drawn if objective.n_virtual else drawn[: max(self.batch_size, _REFERENCE)]]
            reference = pool[:_REFERENCE] if self.batch_size < min(_REFERENCE, len(x)) else None
            loss = objective(pool[: self.batch_size], pool=pool, reference=reference)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            curve[step] = loss.detach()
            if progress is not None:
                progress((step + 1) / self.steps)
        return curve.cpu().numpy()

    @staticmethod
    @torch.no_grad()
    def _embed(network: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([network(block) for block in x.split(_BLOCK)]).double()


def _some(x: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    return torch.as_tensor(rng.choice(len(x), min(count, len(x)), replace=False), device=x.device)


def _reach(x: Tensor, k: int) -> float:
    """Return the median distance to the k-th nearest row that is not a repeat."""
    x = x.flatten(1).unique(dim=0)
    return (
        float(distances(x[:: -(-len(x) // 256)], x).kthvalue(min(k + 1, len(x))).values.median())
        or 1.0
    )
