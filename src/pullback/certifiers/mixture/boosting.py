"""Boosted trees that the proof gets for free: on frozen columns, and monotone in one-way ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

from pullback.core.trees import Trees

_FOLDS, _DEPTH = 4, 8
_MAX_TREES = 400  # in all, since each costs time for every row
_MAX_ROWS = 50_000


def boost(
    x: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
    columns: np.ndarray,
    ways: np.ndarray,
    seed: int,
) -> tuple[Trees, np.ndarray] | None:
    """Return the mean of a model for each fold, and each row's scores from the one without it.

    The scores are shaped (n_rows, n_outputs), with one output for two classes. Rows of one group
    share a fold. Returns None where the rows are too few, or the classes too many.
    """
    rng, n_classes = np.random.default_rng(seed), len(np.unique(y))
    outputs = 1 if n_classes == 2 else n_classes
    rounds, folds = _MAX_TREES // (_FOLDS * outputs), rng.permutation(len(y))[groups] % _FOLDS
    if (
        rounds < 10
        or len(np.unique(folds)) < _FOLDS
        or len(y) < 200
        or any(len(np.unique(y[folds != f])) < n_classes for f in range(_FOLDS))
    ):
        return None
    models, losses = [], np.zeros(rounds)
    for fold in range(_FOLDS):
        rows = np.flatnonzero(folds != fold)  # where they are too many, small classes stay whole
        rows = rows[
            np.argsort(rng.random(len(rows)) * np.bincount(y)[y[rows]].clip(max=100))[:_MAX_ROWS]
        ]
        model = HistGradientBoostingClassifier(
            learning_rate=min(0.15 * outputs**0.5, 0.3),
            max_iter=rounds,
            max_depth=_DEPTH,
            max_leaf_nodes=63,
            min_samples_leaf=10,
            l2_regularization=0.3,
            max_features=0.3,
            monotonic_cst=ways if ways.any() else None,
            early_stopping=False,
            random_state=seed,
        )
        known = x[rows][:, columns]
        with threadpool_limits(torch.get_num_threads() if known.size > 10**6 else 1, "openmp"):
            model.fit(np.where(np.isnan(known).all(0), 0, known), y[rows])
        models.append(model)
        fresh = np.flatnonzero(folds == fold)[:5000]
        with threadpool_limits(1, "openmp"):
            stages = model.staged_predict_proba(x[fresh][:, columns])
            losses -= [np.log(p[range(len(fresh)), y[fresh]] + 1e-12).sum() for p in stages]
    # The ranking goes on improving after the likelihood has stopped, and the mixture rescales it.
    kept, scores = 2 * (int(losses.argmin()) + 1), np.zeros((len(y), outputs))
    predictors = [
        [tree for trees in model._predictors[:kept] for tree in trees] for model in models
    ]
    for fold, trees in enumerate(predictors):
        evaluate = _as_arrays(trees, columns, ways, outputs, 1)
        scores[folds == fold] = evaluate(x[folds == fold])
    every = [tree for trees in predictors for tree in trees]
    return _as_arrays(every, columns, ways, outputs, 1 / _FOLDS), scores


def _as_arrays(
    predictors: list[Any], columns: np.ndarray, ways: np.ndarray, outputs: int, weight: float
) -> Trees:
    """Complete scikit-learn's trees, level by level: a leaf stands for both of its children."""
    nodes = np.concatenate([tree.nodes for tree in predictors])
    starts = np.cumsum([0, *(len(tree.nodes) for tree in predictors[:-1])])[:, None]
    level, inner = starts, []
    for _ in range(_DEPTH):
        inner.append(here := nodes[level])
        children = np.stack([here["left"], here["right"]], 2).astype(int) + starts[:, :, None]
        level = np.where(here["is_leaf"][:, :, None], level[:, :, None], children).reshape(
            len(starts), -1
        )
    splits = np.concatenate(inner, axis=1)
    features = splits["feature_idx"] + len(columns) * (splits["missing_go_to_left"] == 0)
    thresholds = splits["num_threshold"].clip(max=np.finfo(float).max)
    weights = weight * np.eye(outputs)[np.arange(len(starts)) % outputs]
    return Trees(
        columns, features.astype(np.int64), thresholds, nodes[level]["value"].copy(), weights, ways
    )
