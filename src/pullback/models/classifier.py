"""One view of a user's model, whether scikit-learn, torch or a plain function."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pullback.core.schema import UNSEEN, Rows, Schema, model_columns, positions

_MODES = threading.RLock()  # one thread must not restore training mode under another
_TORCH_BATCH = 1024


def needs_fitting(model: Any) -> bool:
    """Tell an unfitted scikit-learn estimator from a model that is ready to call."""
    if isinstance(model, nn.Module) or not hasattr(model, "__sklearn_tags__"):
        return False
    try:
        check_is_fitted(model)
    except NotFittedError:
        return True
    return False


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Hold `module` in eval mode, then give each part its own mode back."""
    with _MODES:
        modes = [(part, part.training) for part in module.modules()]
        try:
            module.eval()
            yield
        finally:
            for part, training in modes:
                part.training = training


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model that maps cells to labels and logits, in the order of `classes`.

    Attributes
    ----------
    output : "logits", "probabilities" or "labels"
        What the model returns. It is settled once, so that no row depends on its batch.
    """

    model: Any
    schema: Schema
    classes: np.ndarray
    output: str

    @classmethod
    def probe(cls, model: Any, schema: Schema, cells: Tensor, classes: np.ndarray) -> Classifier:
        """Call `model` on sample cells to learn what it returns, and for which classes.

        The result has the given `classes`, and any more that the model knows.
        """
        if not callable(model) and not _is_estimator(model):
            raise TypeError(
                "estimator must be a scikit-learn classifier, a torch module or a function "
                f"that returns scores, not {type(model).__name__}."
            )
        with torch.no_grad():
            raw = _scores(model, _input(model, schema, cells))
        scores = np.asarray(raw.cpu().double() if isinstance(raw, Tensor) else raw)
        if scores.ndim > 2 or scores.shape[:1] != (len(cells),):
            raise ValueError(
                f"the estimator returned shape {scores.shape} for {len(cells)} rows; "
                "it must return one score, or one for each class, for each row."
            )
        scores = scores.reshape(len(cells), -1)
        single = scores.shape[1] == 1
        if scores.dtype.kind == "f" and np.isfinite(scores).all(1).any():
            scores = scores[np.isfinite(scores).all(1)]
        known = getattr(model, "classes_", None)
        if known is not None:
            classes = _merge(classes, np.asarray(known))
        elif single and (
            scores.dtype.kind in "OU" or (scores.dtype.kind in "iu" and len(classes) > 2)
        ):
            if np.isin(scores, classes).any():  # labels, of which y may lack some
                classes = np.union1d(classes, scores)
        elif not single and scores.shape[1] != len(classes):
            if classes.dtype.kind not in "iu" or not np.isin(classes, range(scores.shape[1])).all():
                raise ValueError(
                    f"the estimator returns {scores.shape[1]} scores a row, "
                    f"but y has {len(classes)} classes."
                )
            classes = np.arange(scores.shape[1], dtype=classes.dtype)
        if hasattr(model, "decision_function") and not hasattr(model, "predict_proba"):
            return cls(model, schema, classes, "logits")
        if (
            single
            and np.isin(scores, classes).all()
            and (known is None or scores.dtype.kind != "f")
        ):
            is_share = scores.dtype.kind == "f" and classes.tolist() == [0, 1]
            return cls(model, schema, classes, "probabilities" if is_share else "labels")
        if scores.dtype.kind not in "biuf" or (single and len(classes) > 2):
            raise ValueError(
                f"the estimator returns one value a row, such as {scores.flat[0]!r}, "
                f"which is not one of y's {len(classes)} classes."
            )
        shares = ((scores >= 0) & (scores <= 1)).all()
        shares &= single or np.allclose(scores.sum(1), 1, atol=0.02)
        return cls(model, schema, classes, "probabilities" if shares else "logits")

    def logits(self, cells: Tensor) -> Tensor:
        """Return float64 logits shaped (n_rows, n_classes), with the model's gradient, if any."""
        return self._as_logits(_scores(self.model, _input(self.model, self.schema, cells)), cells)

    def labels(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's class index, and whether the model gave a usable answer."""
        if hasattr(self.model, "predict") and hasattr(self.model, "classes_"):
            # Not the largest score: a tuned threshold or a vote can decide otherwise.
            index = self._index(self.model.predict(_input(self.model, self.schema, cells)), cells)
            return index.clamp(min=0), index != UNSEEN
        top, index = self.logits(cells).max(1)
        return index, top.isfinite()

    def _index(self, labels: Any, like: Tensor) -> Tensor:
        labels = labels.detach().cpu() if isinstance(labels, Tensor) else labels
        codes, found = pd.factorize(np.asarray(labels).ravel())
        index = np.array([*positions(found.tolist(), self.classes.tolist()), UNSEEN])[codes]
        return torch.as_tensor(index, device=like.device)

    def _as_logits(self, raw: Any, like: Tensor) -> Tensor:
        if self.output == "labels":
            index = self._index(raw, like)[:, None]
            return (index == torch.arange(len(self.classes), device=like.device)).double().log()
        scores = raw if isinstance(raw, Tensor) else torch.tensor(np.asarray(raw, dtype=float))
        scores = scores.to(like.device, torch.float64).reshape(len(like), -1)
        is_share = self.output == "probabilities"
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if is_share else torch.zeros_like(scores), scores], 1)
        if is_share:
            scores = scores.clamp(min=1e-300).log()
        known = getattr(self.model, "classes_", None)
        if known is None:
            return scores
        logits = scores.new_full((len(like), len(self.classes)), -torch.inf)
        return logits.index_copy(1, self._index(known, like), scores)


def _is_estimator(model: Any) -> bool:
    return hasattr(model, "predict") or hasattr(model, "decision_function")


def _merge(classes: np.ndarray, known: np.ndarray) -> np.ndarray:
    ours, theirs = classes.tolist(), known.tolist()
    if UNSEEN not in positions(theirs, ours):
        return classes
    if set(ours) <= set(theirs):
        return np.sort(known)
    raise ValueError(f"the estimator's classes {theirs[:8]} do not match y's, {ours[:8]}.")


def _input(model: Any, schema: Schema, cells: Tensor) -> Rows:
    """Present cells as `model` expects them."""
    if isinstance(model, nn.Module):
        if schema.categories:
            name = schema.name(next(iter(schema.categories)))
            raise ValueError(f"a torch module takes numbers, but column {name!r} holds categories.")
        tensors = chain(model.parameters(), model.buffers())
        like = next((part for part in tensors if part.is_floating_point()), None)
        return (cells.float() if like is None else cells.to(like)).reshape(-1, *schema.shape)
    rows = schema.rows(cells)
    if not _is_estimator(model):
        return rows
    names = getattr(model, "feature_names_in_", None)
    if isinstance(rows, pd.DataFrame) and names is not None:
        found = model_columns(names, list(rows.columns))
        return rows if UNSEEN in found else rows.iloc[:, found].set_axis(names, axis=1)
    if isinstance(rows, pd.DataFrame):
        return (
            rows if schema.categories or not hasattr(model, "n_features_in_") else rows.to_numpy()
        )
    array = rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows
    if names is not None:
        return pd.DataFrame(array, columns=names)
    return array.reshape(len(array), -1) if hasattr(model, "n_features_in_") else array


def _scores(model: Any, rows: Any) -> Any:
    if isinstance(model, nn.Module):
        with evaluating(model):
            return torch.cat([model(batch) for batch in rows.split(_TORCH_BATCH)])
    # inplace_predict is XGBoost's own booster, whose predict takes no array.
    for method in ("predict_proba", "decision_function", "inplace_predict", "predict"):
        if hasattr(model, method):
            return getattr(model, method)(rows)
    return model(rows)
