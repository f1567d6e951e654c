"""Fit a defence, and measure it beside the answers that it has to beat."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from pullback.data.labelled import Labelled
from pullback.data.schema import take
from pullback.defense import Defense
from pullback.defense.classifier import Classifier
from pullback.evaluation.scorecard import Scorecard

_REFERENCE_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class Comparison:
    """A defence on test rows, beside the bare model and a constant answer.

    Attributes
    ----------
    bare : the user's model, or boosted trees fitted for reference where there is none
    bare_right, constant_right : bool arrays, one entry for each test row
    """

    defense: Defense
    test: Labelled
    scorecard: Scorecard
    bare: Classifier
    bare_right: np.ndarray
    constant: Any
    constant_right: np.ndarray

    @classmethod
    def measure(cls, defense: Defense, train: Labelled, test: Labelled) -> Comparison:
        """Score a `defense` that was fitted to `train`."""
        test = test.spelled_as(defense.classes_.tolist())
        scorecard = Scorecard(defense.certify(test.X), test.y)
        guard = defense.guard_
        cells = guard.codec.schema.cells(test.X).to(guard.codec.low.device)
        if guard.classifier is None:
            bare = _reference(defense, train)
        else:
            bare, cells = guard.classifier, guard.readable(cells)
        with torch.no_grad():
            labels = bare.classes[bare.labels(cells)[0].cpu().numpy()]
        constant = pd.Series(train.y).mode().tolist()[0]
        y = test.y.astype(object)
        return cls(
            defense, test, scorecard, bare, labels.astype(object) == y, constant, y == constant
        )


def _reference(defense: Defense, train: Labelled) -> Classifier:
    codec = defense.guard_.codec

    def vectors(X: Any) -> np.ndarray:
        return codec.encode(codec.schema.cells(X).to(codec.low.device)).vectors.cpu().numpy()

    # Without the penalty, a class of a few rows can make boosting diverge.
    trees = HistGradientBoostingClassifier(
        l2_regularization=1.0, early_stopping=False, random_state=0
    )
    rows = np.random.default_rng(0).permutation(len(train.y))[:_REFERENCE_ROWS]
    model = make_pipeline(FunctionTransformer(vectors), trees).fit(
        take(train.X, rows), train.y[rows]
    )
    return Classifier(model, codec.schema, defense.classes_, "probabilities")
