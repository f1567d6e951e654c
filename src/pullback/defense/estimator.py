"""`Defense`: the scikit-learn face of a guarded classifier."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
    clone,
)
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_consistent_length, check_scalar
from torch import Tensor, nn

from pullback.core.codec import Codec
from pullback.core.schema import Schema, as_labels, as_rows, concatenate
from pullback.defense import storage
from pullback.defense.guard import Certificate, Guard, GuardModule, calibrate
from pullback.defense.witness import Witness
from pullback.files.reading import Reading
from pullback.manifolds import Atlas, Manifold, Task
from pullback.manifolds.base import MAX_CLASSES, check_device, make_generator
from pullback.manifolds.warps import RandomWarp
from pullback.models.classifier import Classifier
from pullback.models.model import Model, needs_fitting
from pullback.models.probe import ROWS, probe

_FEW_ROWS = 2000  # below this, a row has a say in its own units


class Defense(ClassifierMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Pull each row back to the data manifold, classify it, and prove a radius.

    The certificate: no input within `radius` of the row gets another label. An estimator that
    disagrees with that label raises the flag. With ``purify=False`` the label is the estimator's,
    and none within `radius` gets another without being flagged.

    Parameters
    ----------
    estimator : scikit-learn classifier, torch module or callable, optional
        A fitted one is never refitted or changed; an unfitted one is cloned and fitted. The scores
        of a module or callable are in the order of the sorted labels, unless it is a `Model`.
    manifold : Manifold, default=Atlas()
    epsilon : float or "auto"
        The L2 budget to harden for, in the units of `scale`. "auto" starts at half the median
        distance to another class, and is halved while out of reach or costly to a class's recall.
    scale : "auto", "standard", None, a number per column, or another defence's `scale_`
        The units of distance. "auto" leaves images as given and standardises a table, with care
        for binary, rarely non-zero and heavy-tailed columns. None takes X as given.
    purify : bool
        If False, the estimator sees the raw row, and the manifold only guards it.
    false_alarm_rate : float
        The share of clean rows that are flagged for distance.
    device : str or torch.device, optional
        By default, that of X if it is a tensor, and else the CPU.
    random_state : int or RandomState, optional
    augment : "auto", None, or a function of a batch of rows and a torch generator
        Makes variants of numeric rows for the fit. "auto" gives images small random warps.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    epsilon_ : float
    scale_ : Scale
    threshold_ : float
        Rows further than this from the manifold are flagged.
    manifold_, estimator_ : the fitted parts
    reading_ : how the command read the training file; None for rows from Python

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> defense = Defense(epsilon=0.3, random_state=0).fit(X, y)
    >>> result = defense.certify([[5.0, 3.4, 1.5, 0.2], [50.0, 3.4, 1.5, 0.2]])
    >>> int(result.label[0]), bool(result.radius[0] > 0.3), result.flagged.tolist()
    (0, True, [False, True])
    """

    def __init__(
        self,
        estimator: Any = None,
        manifold: Manifold | None = None,
        epsilon: float | str = "auto",
        scale: Any = "auto",
        purify: bool = True,
        false_alarm_rate: float = 0.01,
        device: str | torch.device | None = None,
        random_state: Any = None,
        augment: Any = "auto",
    ) -> None:
        self.estimator = estimator
        self.manifold = manifold
        self.epsilon = epsilon
        self.scale = scale
        self.purify = purify
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.augment = augment

    def fit(self, X: Any, y: Any, progress: Callable[[float], None] | None = None) -> Self:
        """Fit the units, the manifold and the flag's threshold.

        Parameters
        ----------
        X : array, tensor or DataFrame of shape (n_rows, ...)
        y : labels of shape (n_rows,)
        progress : called from time to time with the share of the work that is done
        """
        epsilon = self.check_parameters()
        X, y = as_rows(X), as_labels(y)
        check_consistent_length(X, y)
        schema, classes = Schema.infer(X), _classes(y)
        schema.check_learnable(X)
        with torch.inference_mode(False), torch.no_grad():
            cells = schema.cells(X).detach()
            cells = cells if self.device is None else cells.to(self.device)
            manifold = Atlas() if self.manifold is None else clone(self.manifold)
            scale = None if manifold.keeps_units else self.scale
            codec = Codec.fit(schema, cells, scale)
            generator = make_generator(self.random_state, cells.device)
            classifier, keeps_gaps, witness, model = None, False, None, self.estimator
            if model is not None:
                if needs_fitting(model):
                    model = clone(model).fit(X.cpu().numpy() if isinstance(X, Tensor) else X, y)
                classifier, keeps_gaps = _probe(model, codec, cells, classes, y)
                classes = classifier.classes
            vectors, movable, _ = codec.encode(cells)
            task = Task(
                epsilon,
                movable,
                generator,
                progress or Task.progress,
                _augmenter(self.augment, codec),
                codec.pixel_box(),
                partial(codec.stretch, cells, scale) if len(cells) < _FEW_ROWS else None,
            )
            manifold.fit(vectors, pd.Index(classes).get_indexer(pd.Index(y)), task)
            if classifier is not None:
                witness = Witness.draw(classifier, manifold, codec, cells)
        # Rows that lie exactly on the manifold must not be flagged for their rounding error.
        floor = 1e-6 * float(vectors.std(0).norm())
        threshold = max(calibrate(manifold.held_out_distance_, self.false_alarm_rate), floor)
        parts = len(classes), threshold, bool(self.purify), keeps_gaps, witness
        return self._adopt(Guard(codec, manifold, classifier, *parts), classes, model)

    def check_parameters(self) -> float | None:
        """Refuse bad settings, and return epsilon, or None where it is automatic."""
        rate = self.false_alarm_rate
        if not (isinstance(rate, Real) and 0 <= float(rate) < 1):
            raise ValueError(f"false_alarm_rate={rate!r} must be at least 0, and less than 1.")
        check_device(self.device or "cpu")
        check_scalar(self.purify, "purify", (bool, np.bool_))
        if not (self.manifold is None or isinstance(self.manifold, Manifold)):
            raise TypeError(f"manifold={self.manifold!r} must be one such as pb.manifolds.Atlas().")
        if self.manifold is not None:
            kind = type(self.manifold).__name__
            if self.estimator is None and not self.manifold.has_classes:
                raise ValueError(f"this {kind} has no classes, so the defence needs an estimator.")
            if self.manifold.keeps_units and self.scale is not None and str(self.scale) != "auto":
                raise ValueError(f"a {kind} keeps its own units, so scale must be 'auto' or None.")
        if isinstance(self.epsilon, str) and self.epsilon == "auto":
            return None
        if not (isinstance(self.epsilon, Real) and 0 < float(self.epsilon) < np.inf):
            raise ValueError(f"epsilon={self.epsilon!r} must be 'auto' or a positive number.")
        return float(self.epsilon)

    def _adopt(
        self, guard: Guard, classes: np.ndarray, model: Any, reading: Reading | None = None
    ) -> Self:
        self.guard_, self.classes_, self.threshold_ = guard, classes, guard.threshold
        self.manifold_, self.epsilon_ = guard.manifold, guard.manifold.epsilon_
        self.manifold_.codec_ = guard.codec
        self.estimator_, self.reading_ = model.model if isinstance(model, Model) else model, reading
        self.scale_, self.n_features_in_ = guard.codec.scale, guard.codec.schema.width
        names = guard.codec.schema.names
        self.__dict__.pop("feature_names_in_", None)
        if names is not None and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, dtype=object)
        return self

    @property
    def _guard(self) -> Guard:
        if not hasattr(self, "guard_"):
            raise NotFittedError("This Defense is not fitted yet; call fit first.")
        return self.guard_

    @torch.no_grad()
    def _judge(self, X: Any, prove: bool = False) -> Certificate:
        verdicts = [self.guard_.judge(cells, prove) for cells, _ in self._guard.codec.blocks(X)]
        joined = map(torch.cat, zip(*verdicts, strict=True)) if verdicts[1:] else verdicts[0]
        label, *rest = (part.cpu().numpy() for part in joined)
        return Certificate(self.classes_[label], *rest)

    def certify(self, X: Any) -> Certificate:
        """Return each row's label, radius, distance and flags, from one pass.

        The radius covers changes to numeric cells, in the units of `scale_`. It is 0 where the
        estimator and the manifold disagree, and where the row is unreadable.
        """
        manifold = self._guard.manifold
        if not manifold.certifies:
            message = f"{type(manifold).__name__} cannot prove a radius, so every radius is NaN."
            warnings.warn(message, stacklevel=2)
        return self._judge(X, prove=manifold.certifies)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's proved label; the estimator's, without `purify` or a proof."""
        return self._judge(X).label

    def flag(self, X: Any) -> np.ndarray:
        """Mark the rows that are far from the manifold, disputed by the estimator or unreadable."""
        return self._judge(X).flagged

    @torch.no_grad()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities shaped (n_rows, n_classes), in the order of `classes_`."""
        guard, X, done = self._guard, as_rows(X), 0
        shares = np.empty((len(X), guard.n_classes))  # joining blocks would hold them all twice
        for cells, _ in guard.codec.blocks(X, guard.n_classes):
            shares[done : done + len(cells)] = guard.logits(cells).softmax(1).cpu().numpy()
            done += len(cells)
        return shares

    @torch.no_grad()
    def transform(self, X: Any) -> Any:
        """Return the rows pulled back and snapped to legal values, in X's own form and units."""
        codec, pull_back = self._guard.codec, self._guard.pull_back
        return concatenate(
            [codec.schema.rows_like(pull_back(cells), rows) for cells, rows in codec.blocks(X)]
        )

    def as_module(self) -> nn.Module:
        """Return a torch module from numeric rows in X's units to logits in `classes_` order."""
        return GuardModule(self._guard)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the defence to one file, atomically and without pickle.

        An estimator that cannot be stored safely is named in a warning, and left out.
        """
        parameters = self.get_params(deep=False)
        storage.save(path, storage.Saved(self._guard, self.classes_, parameters, self.reading_))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        estimator: Any = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """Open a saved defence without running any code from it.

        Pass `estimator` where the file could not store it, or to replace the stored one.
        """
        guard, classes, parameters, reading = storage.load(
            path, estimator, check_device(device or "cpu")
        )
        defense = cls(**parameters, device=device)
        return defense._adopt(guard, classes, parameters["estimator"], reading)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, but never those of an estimator that is already fitted."""
        estimator = params.get("estimator", self.estimator)
        nested = [name for name in params if name.startswith("estimator__")]
        if nested and not needs_fitting(estimator):
            raise ValueError(
                f"{nested[0]} would change a fitted estimator; pass an unfitted one to tune it."
            )
        if self.manifold is None and any(name.startswith("manifold__") for name in params):
            params.setdefault("manifold", Atlas())
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        # A plain clone would throw a fitted estimator's training away.
        if self.estimator is None or needs_fitting(self.estimator):
            return super().__sklearn_clone__()
        bare = copy.copy(self)
        bare.estimator = None
        twin: Self = clone(bare)
        twin.estimator = self.estimator
        return twin

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _classes(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "O" and not all(isinstance(label, str) for label in y):
        raise ValueError("Unknown label type: y must hold all numbers or all strings.")
    classes = np.unique(y)
    if len(classes) < 2:
        raise ValueError(f"y has {len(classes)} class in {len(y)} samples; at least 2 are needed.")
    if y.dtype.kind == "f" and (classes != classes.round()).any():
        raise ValueError("Unknown label type: y is continuous, and a classifier needs classes.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def _augmenter(augment: Any, codec: Codec) -> Callable[[Tensor, torch.Generator], Tensor] | None:
    """Turn an augmentation of rows in their own shape and units into one of vectors."""
    is_plain = not codec.schema.categories and not codec.gaps.any()
    if isinstance(augment, str) and augment == "auto":
        augment = RandomWarp() if is_plain and RandomWarp.suits(codec.schema.shape) else None
    if augment is None:
        return None
    if not (callable(augment) and is_plain):
        raise ValueError(f"augment={augment!r} must be a function, and X all numbers with no gaps.")

    def on_vectors(vectors: Tensor, generator: torch.Generator) -> Tensor:
        rows = codec.scale.invert(vectors).to(vectors).view(-1, *codec.schema.shape)
        return codec.scale.apply(augment(rows, generator).flatten(1)).to(vectors)

    return on_vectors


def _probe(
    model: Any, codec: Codec, cells: Tensor, classes: np.ndarray, y: np.ndarray
) -> tuple[Classifier, bool]:
    """Wrap `model`, and find out whether it reads the missing cells of the training rows."""
    classifier = probe(model, codec.schema, cells.where(~cells.isnan(), codec.usual), classes, y)
    if not codec.gaps.any():
        return classifier, False
    try:
        _, usable = classifier.labels(cells[:ROWS].masked_fill(codec.gaps, torch.nan))
    except (ValueError, TypeError):  # how scikit-learn's models and encoders refuse a gap
        return classifier, False
    return classifier, bool(usable.all())
