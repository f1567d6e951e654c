"""Store scikit-learn estimators without pickle, and check what is read back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import skops.io
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.ensemble._forest import BaseForest
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.neighbors import BallTree, KDTree
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import Tree

# Allowed besides what skops trusts by default. A file can never extend this list.
_ALLOWED = [
    "functools.partial",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.metrics._classification.accuracy_score",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
]
_BOOSTERS = HistGradientBoostingClassifier, HistGradientBoostingRegressor
_TREE_OWNERS = BaseDecisionTree, BaseForest, BaseGradientBoosting, *_BOOSTERS


def dumps(estimator: Any) -> bytes | None:
    """Serialise `estimator`, or return None if `loads` would not accept the result."""
    if not type(estimator).__module__.startswith("sklearn."):
        return None
    try:
        data: bytes = skops.io.dumps(estimator)
        loads(data)
    except Exception:  # a pipeline may hold any object, and each fails in its own way
        return None
    return data


def loads(data: bytes) -> Any:
    """Read a skops file that holds only allowed types and well-formed trees."""
    try:
        refused = sorted(set(skops.io.get_untrusted_types(data=data)) - set(_ALLOWED))
        if not refused:
            estimator = skops.io.loads(data, trusted=_ALLOWED)
            _check(estimator, math.inf, set())
            return estimator
    except Exception as error:  # the bytes are untrusted, so any failure means a bad file
        raise ValueError(f"is not a readable skops model ({error})") from error
    raise ValueError(f"holds the type {refused[0]}, which could run code when loaded")


def _check(item: Any, width: float, seen: set[tuple[int, float]]) -> None:
    """Walk all that `item` holds. Compiled code follows a tree's indices without checking them.

    `width` is the fewest columns that an enclosing model can hand to a tree.
    """
    if (id(item), width) in seen:
        return
    seen.add((id(item), width))
    if isinstance(item, Tree):
        if not 0 < item.node_count == item.capacity:
            raise ValueError("a tree has the wrong number of nodes")
        split = item.children_left != -1
        _check_nodes(split, item.children_left, item.children_right, item.feature, width)
    elif isinstance(item, TreePredictor):
        nodes = item.nodes
        _check_nodes(
            nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"], width
        )
        bitsets = nodes["bitset_idx"][nodes["is_categorical"] != 0]
        if (bitsets >= len(item.raw_left_cat_bitsets)).any():
            raise ValueError("a tree refers to a category set that does not exist")
    elif isinstance(item, _TREE_OWNERS) and hasattr(item, "n_features_in_"):
        width = min(width, item.n_features_in_)
    elif isinstance(getattr(item, "_tree", None), KDTree | BallTree):
        # A search tree is only an index of the stored rows, so rebuilding it loses nothing.
        metric = {"metric": item.effective_metric_, **item.effective_metric_params_}
        item._tree = type(item._tree)(item._fit_X, item.leaf_size, **metric)
    for part in _parts(item):
        _check(part, width, seen)


def _parts(item: Any) -> list[Any]:
    parts = [] if isinstance(item, type) else list(getattr(item, "__dict__", {}).values())
    if isinstance(item, dict):
        parts += item.values()
    elif isinstance(item, list | tuple | set):
        parts += item
    elif isinstance(item, np.ndarray) and item.dtype == object:
        parts += item.flat
    return parts


def _check_nodes(
    split: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, width: float
) -> None:
    # Children come after their parent, which rules out cycles.
    parents = np.flatnonzero(split)
    children = np.stack([left[parents], right[parents]])
    if not len(split) or ((children <= parents) | (children >= len(split))).any():
        raise ValueError("a tree has a cycle, or a child that does not exist")
    if width == math.inf or ((feature[parents] < 0) | (feature[parents] >= width)).any():
        raise ValueError("a tree splits on a column that does not exist")
