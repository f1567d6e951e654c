"""The paper's table 2 and figures 4 and 5: embeddings learnt from few samples."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits, make_s_curve
from torch import nn

from pullback.embedding import ParametricEmbedding
from pullback.training import EmbeddingLoss, ManifoldAttack
from pullback.training.state import seeded
from pullback.training.trials import run_all, spread

XI = (0.1, 1.0, 10.0)
SIGMA = {"S-curve": 0.2, "Digits": 0.5}
SIZES = {"mds": (100, 5, 2), "eigenmaps": (50, 10, 5)}  # training rows; real and virtual in a batch
FEW = "Few samples"
MODES = {
    FEW: ("none", "neighbours"),
    "Random points, neighbour anchors": ("random", "neighbours"),
    "Attacked points, neighbour anchors": ("attack", "neighbours"),
    "Random points, random anchors": ("random", "random"),
    "Attacked points, random anchors": ("attack", "random"),
    "All samples": ("none", "neighbours"),
}
HEADER = ["Mode", "Test loss", "Change, %", "xi"]
_VALIDATION = 200


class Run(NamedTuple):
    """One fit's losses, and its embedding of the test rows."""

    validation: float
    test: float
    points: np.ndarray
    xi: float | None


class Case(NamedTuple):
    """A data set and a loss, with the test rows' colours and each mode's run for each seed."""

    data: str
    loss: str
    colours: np.ndarray
    runs: dict[str, list[Run]]

    def rows(self) -> list[list[str]]:
        """Return the rows under `HEADER`. Changes are from the same seed with few samples."""
        losses = {mode: np.array([run.test for run in runs]) for mode, runs in self.runs.items()}
        return [
            [
                mode,
                spread(1000 * losses[mode], ".4g"),
                "" if mode == FEW else spread(100 * (losses[mode] / losses[FEW] - 1), "+.0f"),
                f"{runs[0].xi:g}" if runs[0].xi else "",
            ]
            for mode, runs in self.runs.items()
        ]


def _data(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled rows and their colours. Training rows come first, then validation rows."""
    if name == "S-curve":
        return make_s_curve(1000, random_state=0)
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    return X[order] / 16, y[order]


def _network(name: str) -> nn.Module:
    if name == "S-curve":
        layers = nn.Conv1d(1, 4, 2), nn.ReLU(), nn.Conv1d(4, 4, 2), nn.ReLU()
        return nn.Sequential(nn.Unflatten(1, (1, 3)), *layers, nn.Flatten(), nn.Linear(4, 2))
    body = nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *body, nn.Flatten(), nn.Linear(64, 2))


def _living_network(name: str, X: np.ndarray, seed: int) -> nn.Module:
    """Draw starts until one's output fills the plane: four ReLUs often begin all but dead."""
    with seeded(seed), torch.no_grad():
        while True:
            network = _network(name)
            variances = torch.linalg.eigvalsh(network(torch.tensor(X).float()).T.cov())
            if variances[0] > 0.01 * variances[1]:
                return network


def _run(data: str, loss: str, mode: str, xi: float | None, seed: int, steps: int) -> Run:
    X, (n_train, batch_size, n_virtual) = _data(data)[0], SIZES[loss]
    virtual, anchors = MODES[mode]
    embedding = ParametricEmbedding(
        loss,
        virtual=virtual,
        n_virtual=n_virtual,
        anchors=anchors,
        attack=ManifoldAttack(xi, n_iters=2) if xi else None,
        sigma=SIGMA[data],
        network=_living_network(data, X[:n_train], seed),
        steps=steps,
        batch_size=batch_size,
        learning_rate=0.01,
        random_state=seed,
    ).fit(X if mode == "All samples" else X[:n_train])
    measure, a = EmbeddingLoss(loss, SIGMA[data]), embedding.transform(X)
    parts = slice(n_train, n_train + _VALIDATION), slice(n_train + _VALIDATION, None)
    validation, test = (float(measure(torch.tensor(X[p]), torch.tensor(a[p]))) for p in parts)
    return Run(validation, test, a[parts[1]], xi)


def compare(
    seeds: int, steps: int, jobs: int = 1, progress: Callable[[float], None] = lambda done: None
) -> list[Case]:
    """Run every mode from the same starts, and keep the xi with the lowest validation loss."""
    tasks = [
        (data, loss, mode, xi, seed, steps)
        for data, loss, mode in product(SIGMA, SIZES, MODES)
        for xi in (XI if MODES[mode][0] == "attack" else [None])
        for seed in range(seeds)
    ]
    tried: dict[tuple, dict[float | None, list[Run]]] = {}
    for done, (task, run) in enumerate(zip(tasks, run_all(_run, tasks, jobs), strict=True), 1):
        tried.setdefault(task[:3], {}).setdefault(run.xi, []).append(run)
        progress(done / len(tasks))
    chosen = {
        key: min(by_xi.values(), key=lambda runs: sum(run.validation for run in runs))
        for key, by_xi in tried.items()
    }
    return [
        Case(
            data,
            loss,
            _data(data)[1][SIZES[loss][0] + _VALIDATION :],
            {mode: chosen[data, loss, mode] for mode in MODES},
        )
        for data, loss in product(SIGMA, SIZES)
    ]
