"""`Defense`: the scikit-learn face of a guarded classifier."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable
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
from sklearn.utils import Tags, check_consistent_length
from torch import Tensor, nn

from pullback.core.arrays import on_device
from pullback.core.codec import Codec
from pullback.core.guard import Certificate, Guard
from pullback.core.mixture import Mixture
from pullback.core.reading import Reading
from pullback.core.rules import Rules
from pullback.core.schema import Schema, concatenate
from pullback.core.threat import Threat, as_norm
from pullback.defense import checks, storage
from pullback.defense.fitting import Fit
from pullback.defense.module import GuardModule
from pullback.defense.witness import Witness
from pullback.inputs import as_labels, as_rows
from pullback.manifolds import Atlas, Manifold
from pullback.manifolds.base import check_device, make_generator
from pullback.models.classifier import Classifier
from pullback.models.model import Model, needs_fitting
from pullback.models.probe import ROWS, probe


class Defense(ClassifierMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Pull each row back to the data manifold, classify it, and prove a radius.

    The certificate: no input that the rules allow within `radius` gets another label. An estimator
    that disagrees raises the flag. With ``purify=False`` the label is the estimator's, and no
    input within `radius` gets another without being flagged.

    Parameters
    ----------
    estimator : scikit-learn classifier, torch module or callable, optional
        A fitted one is never refitted or changed; an unfitted one is cloned and fitted. The scores
        of a module or callable are in the order of the sorted labels, unless it is a `Model`.
    manifold : Manifold, default=Atlas()
    epsilon : float or "auto"
        The budget to harden for, in the `norm` and the units of `scale`. "auto" is 1 under rules
        with a `max_change`, and else as large as costs little accuracy on held-out rows.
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
    rules : Rules, optional
        What the attacker may do. By default, change every numeric cell of every row.
    norm : 2, 1, 0 (a count of columns) or "inf"
    false_positive_rate : float, optional
        For two classes, the share of fresh negative rows to call positive. The positive class is
        the attacked one, or else the last. By default, a row gets the likelier class.
    class_weight : None, "balanced", or a mapping from class to weight
    certifier : "auto", "charts" or "mixture"
        "auto" chooses by the threat and, where both could serve, on held-out rows.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    epsilon_ : float
    scale_ : Scale
    certifier_ : "charts", "mixture", or None where nothing is proved
    threshold_ : float
        Rows further than this from the manifold are flagged.
    manifold_, estimator_ : the fitted parts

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
        rules: Rules | None = None,
        norm: float | str = 2,
        false_positive_rate: float | None = None,
        class_weight: Any = None,
        certifier: str = "auto",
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
        self.rules = rules
        self.norm = norm
        self.false_positive_rate = false_positive_rate
        self.class_weight = class_weight
        self.certifier = certifier

    def fit(self, X: Any, y: Any, progress: Callable[[float], None] | None = None) -> Self:
        """Fit the units, the manifold and the flag's threshold.

        Parameters
        ----------
        X : array, tensor or DataFrame of shape (n_rows, ...)
        y : labels of shape (n_rows,)
        progress : called from time to time with the share of the work that is done
        """
        epsilon = checks.settings(self)
        X, y = as_rows(X), as_labels(y)
        check_consistent_length(X, y)
        schema, classes = Schema.infer(X), checks.classes_of(y)
        schema.check_learnable(X)
        device = check_device(self.device or (X.device if isinstance(X, Tensor) else "cpu"))
        cells, rules = on_device(schema.cells(X), None), self.rules or Rules()
        manifold = Atlas() if self.manifold is None else clone(self.manifold)
        scale = None if manifold.keeps_units else self.scale
        codec = Codec.fit(schema, cells, scale)
        is_relative = epsilon is None and rules.max_change is not None
        threat = Threat(rules, as_norm(self.norm), epsilon or 1.0, codec.scale, is_relative)
        with torch.inference_mode(False), torch.no_grad():
            classifier, keeps_gaps, witness, model = None, False, None, self.estimator
            if model is not None:
                if needs_fitting(model):
                    model = clone(model).fit(X.cpu().numpy() if isinstance(X, Tensor) else X, y)
                classifier, keeps_gaps = _probe(model, codec, on_device(cells, device), classes, y)
                classes = classifier.classes
            if self.false_positive_rate is not None and len(classes) != 2:
                raise ValueError(f"false_positive_rate needs two classes, not {len(classes)}.")
            codes = pd.Index(classes).get_indexer(pd.Index(y))
            fitted = Fit(
                manifold,
                codec,
                cells,
                torch.tensor(codes, device=device),
                threat,
                is_relative or epsilon is not None,
                rules.attacked_among(classes.tolist()),
                checks.weights_of(self.class_weight, classes, codes),
                self.false_positive_rate,
                scale,
                self.augment,
                make_generator(self.random_state, device),
                progress or (lambda done: None),
            ).run(self.certifier, self.false_alarm_rate)
            if classifier is not None:
                witness = Witness.draw(classifier, manifold, codec, cells)
        guard = Guard(
            codec,
            fitted.threat,
            classes,
            manifold.parts()[0],
            fitted.certifier,
            fitted.threshold,
            fitted.calibration,
            classifier=classifier,
            purify=bool(self.purify),
            keeps_gaps=keeps_gaps,
            device=storage.home(device, classifier, fitted.certifier),
        )
        return self._adopt(guard, manifold, model, witness)

    def _adopt(self, guard: Guard, manifold: Manifold, model: Any, witness: Witness | None) -> Self:
        self.guard_, self.classes_, self.threshold_ = guard, guard.classes, guard.threshold
        self.manifold_, self.epsilon_, self._witness = manifold, guard.threat.epsilon, witness
        manifold.to_vectors_ = guard.codec.vectors
        self.estimator_ = model.model if isinstance(model, Model) else model
        self.scale_, self.n_features_in_ = guard.codec.scale, guard.codec.schema.width
        kind = "mixture" if isinstance(guard.certifier, Mixture) else "charts"
        self.certifier_ = None if guard.certifier is None else kind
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

    @property
    def reading_(self) -> Reading | None:
        """How the command read the training file; None for rows from Python."""
        return self.guard_.reading

    @torch.no_grad()
    def _judge(self, X: Any) -> Certificate:
        return self._guard.certify(as_rows(X), None)

    @torch.no_grad()
    def certify(self, X: Any) -> Certificate:
        """Return each row's label, radius, distance and flags, from one pass.

        The radius is a distance in the norm and the units of `scale_`, or with `max_change` and
        no epsilon a multiple of those limits. It is 0 where the estimator disagrees, and where the
        row is unreadable.
        """
        if self._guard.certifier is None:
            name = type(self.manifold_).__name__
            warnings.warn(f"{name} cannot prove a radius, so every radius is NaN.", stacklevel=3)
        return self.guard_.certify(as_rows(X), self.guard_.threat)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's proved label; the estimator's, without `purify` or a proof."""
        return self._judge(X).label

    def flag(self, X: Any) -> np.ndarray:
        """Mark the rows that are far from the manifold, disputed by the estimator or unreadable."""
        return self._judge(X).flagged

    @torch.no_grad()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities shaped (n_rows, n_classes). The largest is the label's."""
        return self._guard.scores(as_rows(X), calibrated=True)

    @torch.no_grad()
    def decision_function(self, X: Any) -> np.ndarray:
        """Return each class's score, or for two classes one that is positive for the second."""
        return self._guard.decision(as_rows(X))

    @torch.no_grad()
    def transform(self, X: Any) -> Any:
        """Return the rows pulled back and snapped to legal values, in X's own form and units."""
        guard, write = self._guard, self._guard.codec.schema.rows_like
        return concatenate(
            [write(guard.pull_back(cells), rows) for cells, rows in guard.blocks(as_rows(X))]
        )

    def as_module(self) -> nn.Module:
        """Return a torch module from numeric rows in X's units to logits in `classes_` order."""
        return GuardModule(self._guard)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the defence to one file, atomically and without pickle.

        An estimator that cannot be stored safely is named in a warning, and left out.
        """
        parameters = self.get_params(deep=False)
        storage.save(path, storage.Saved(self._guard, self.manifold_, self._witness, parameters))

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
        guard, manifold, witness, parameters = storage.load(
            path, estimator, check_device(device or "cpu")
        )
        defense = cls(**parameters, device=device)
        return defense._adopt(guard, manifold, parameters["estimator"], witness)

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


def _probe(
    model: Any, codec: Codec, cells: Tensor, classes: np.ndarray, y: np.ndarray
) -> tuple[Classifier, bool]:
    """Wrap `model`, and find out whether it reads the missing cells of the training rows."""
    codec = codec.like(cells)
    classifier = probe(model, codec.schema, cells.where(~cells.isnan(), codec.usual), classes, y)
    if not codec.gaps.any():
        return classifier, False
    try:
        _, usable = classifier.labels(cells[:ROWS].masked_fill(codec.gaps, torch.nan))
    except (ValueError, TypeError):  # how scikit-learn's models and encoders refuse a gap
        return classifier, False
    return classifier, bool(usable.all())
