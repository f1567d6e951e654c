"""Store scikit-learn estimators without pickle, and check what is read back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import skops.io
from scipy.interpolate import BSpline
from scipy.sparse import issparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.ensemble._forest import BaseForest
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.neighbors import BallTree, KDTree
from sklearn.neighbors._base import NeighborsBase
from sklearn.svm._base import BaseLibSVM, BaseSVC
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import Tree

from pullback.models.parts import parts

# Allowed besides what skops trusts by default. A file can never extend this list.
_ALLOWED = [
    "functools.partial",
    "numpy.dtype",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.sparse._csr.csr_matrix",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.metrics._classification.accuracy_score",
    "sklearn.metrics._classification.balanced_accuracy_score",
    "sklearn.metrics._classification.brier_score_loss",
    "sklearn.metrics._classification.f1_score",
    "sklearn.metrics._classification.log_loss",
    "sklearn.metrics._classification.matthews_corrcoef",
    "sklearn.metrics._classification.precision_score",
    "sklearn.metrics._classification.recall_score",
    "sklearn.metrics._dist_metrics.ChebyshevDistance64",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._dist_metrics.MinkowskiDistance64",
    "sklearn.metrics._ranking.average_precision_score",
    "sklearn.metrics._ranking.roc_auc_score",
    "sklearn.metrics._scorer._CurveScorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.RepeatedStratifiedKFold",
    "sklearn.model_selection._split.ShuffleSplit",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.model_selection._split.StratifiedShuffleSplit",
    "sklearn.model_selection._split.TimeSeriesSplit",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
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
    elif issparse(item) and hasattr(item, "check_format"):
        item.check_format(full_check=True)
    elif isinstance(item, BSpline):
        item.__init__(item.t, item.c, item.k, item.extrapolate)  # which checks the knots
    elif isinstance(item, BaseLibSVM) and hasattr(item, "support_"):
        _check_svm(item)
    elif isinstance(item, NeighborsBase) and hasattr(item, "_fit_X"):
        _check_neighbours(item)
    for part in parts(item):
        _check(part, width, seen)


def _check_svm(svm: BaseLibSVM) -> None:
    count, vectors, weights = len(svm.support_), svm.support_vectors_, svm._dual_coef_
    classes = len(svm._n_support) if isinstance(svm, BaseSVC) else 2
    pairs = classes * (classes - 1) // 2
    fits = (
        vectors.shape == (count, svm.n_features_in_) == (count, svm.shape_fit_[1])
        and svm.kernel != "precomputed"
        and weights.shape == (classes - 1, count)
        and (not issparse(weights) or weights.nnz == (classes - 1) * count)
        and svm._intercept_.shape == (pairs,)
        and svm._probA.shape == svm._probB.shape in ((0,), (pairs,))
        and issparse(vectors) == issparse(weights) == bool(svm._sparse)
    )
    if isinstance(svm, BaseSVC):
        sizes = svm._n_support
        fits = fits and classes == len(svm.classes_) and sizes.min() >= 0 and sizes.sum() == count
    if not fits:
        raise ValueError("an SVM's arrays do not fit together")


def _check_neighbours(model: Any) -> None:
    rows, y = model._fit_X, getattr(model, "_y", None)
    fits = rows.shape == (model.n_samples_fit_, model.n_features_in_)
    if y is not None and hasattr(model, "classes_"):
        fits = fits and y.shape == rows.shape[:1] and 0 <= y.min() <= y.max() < len(model.classes_)
    if not fits:
        raise ValueError("the arrays of a nearest-neighbours model do not fit together")
    if isinstance(model._tree, KDTree | BallTree):
        # A search tree is only an index of the stored rows, so rebuilding it loses nothing.
        metric = {"metric": model.effective_metric_, **model.effective_metric_params_}
        model._tree = type(model._tree)(rows, model.leaf_size, **metric)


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
