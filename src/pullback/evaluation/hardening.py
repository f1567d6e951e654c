"""Fit a defence, and measure it beside the answers that it has to beat."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from pullback.core.arrays import on_device
from pullback.core.schema import take
from pullback.defense import Defense
from pullback.evaluation.contest import Contestant
from pullback.evaluation.network import Network
from pullback.evaluation.scorecard import Scorecard
from pullback.files.labelled import Labelled
from pullback.manifolds.base import make_generator
from pullback.models.classifier import Classifier
from pullback.models.model import Model

_REFERENCE_ROWS = 50_000
_MOST_FOR_TREES = 1500  # columns times classes; past this, trees take minutes to fit and attack


@dataclass(frozen=True, eq=False)
class Comparison:
    """A defence on test rows, beside the bare model and a constant answer.

    Attributes
    ----------
    bare_rows : the test rows, with any cells that the bare model cannot read pulled back
    bare : the user's model, or one fitted for reference where there is none
    bare_right, constant_right : bool arrays, one entry for each test row
    """

    defense: Defense
    test: Labelled
    scorecard: Scorecard
    bare_rows: Labelled
    bare: Classifier
    bare_right: np.ndarray
    constant: Any
    constant_right: np.ndarray
    name: str

    @classmethod
    def measure(
        cls, defense: Defense, train: Labelled, test: Labelled, alone: bool = False
    ) -> Comparison:
        """Score a `defense` that was fitted to `train`, or `alone` its manifold."""
        if alone:
            defense = copy.copy(defense)
            defense.guard_, defense.estimator_ = replace(defense.guard_, classifier=None), None
        test = test.spelled_as(defense.classes_.tolist())
        guard = defense.guard_
        attacked = guard.classes[guard.threat.rules.attacked_among(guard.classes.tolist())]
        scorecard = Scorecard(defense.certify(test.X), test.y, pd.Index(test.y).isin(attacked))
        cells = on_device(guard.codec.schema.cells(test.X), guard.device or "cpu")
        if guard.classifier is None:
            bare = _reference(defense, train)
        else:
            bare, cells = guard.classifier, guard.readable(cells)
        with torch.no_grad():
            labels = bare.classes[bare.labels(cells)[0].cpu().numpy()]
        constant = pd.Series(train.y).mode().tolist()[0]
        y = test.y.astype(object)
        rows = Labelled(
            guard.codec.schema.rows_like(cells, test.X, keep_categories=guard.classifier is None),
            test.y,
        )
        return cls(
            defense,
            test,
            scorecard,
            rows,
            bare,
            labels.astype(object) == y,
            constant,
            y == constant,
            "Manifold alone" if alone else "Defence",
        )

    @property
    def bare_name(self) -> str:
        """What to call the bare model."""
        if self.defense.estimator_ is not None:
            return "Bare model"
        return "Plain network" if isinstance(self.bare.model, Network) else "Boosted trees"

    def attack(self, limit: int, seed: int, progress: Callable[[float], None]) -> list[Contestant]:
        """Attack the bare model and the defence on the same rows, under the defence's threat."""
        options = {"threat": self.defense.guard_.threat}
        return [
            Contestant.run(
                self.bare_name,
                self.bare,
                self.bare_rows,
                limit,
                seed,
                lambda done: progress(done / 2),
                **options,
            ),
            Contestant.run(
                self.name,
                self.defense,
                self.test,
                limit,
                seed,
                lambda done: progress(0.5 + done / 2),
                **options,
            ),
        ]


def _reference(defense: Defense, train: Labelled) -> Classifier:
    codec, classes = defense.guard_.codec, defense.classes_
    rows = np.random.default_rng(0).permutation(len(train.y))[:_REFERENCE_ROWS]
    X, y, schema = take(train.X, rows), train.y[rows], codec.schema
    is_large = len(schema.shape) > 1 or schema.width * len(classes) > _MOST_FOR_TREES
    if is_large and codec.is_plain and not codec.scale.knee.any():
        x = on_device(schema.cells(X), defense.guard_.device or "cpu")
        # One spread for all, in the defence's units: a nearly constant pixel must not loom large.
        spread = codec.scale.like(x).unit * codec.scale.apply(x).var(0).mean().sqrt().clamp(
            min=1e-12
        )
        labels = torch.tensor(np.searchsorted(classes, y), device=x.device)
        network = Network(x, spread, labels, len(classes), 1500, 0.003, make_generator(0, x.device))
        return Classifier(Model(network, scores="logits"), schema, classes)

    # Without the penalty, a class of a few rows can make boosting diverge.
    trees = HistGradientBoostingClassifier(
        l2_regularization=1.0, early_stopping=False, random_state=0
    )
    model = make_pipeline(FunctionTransformer(codec.vectors), trees).fit(X, y)
    return Classifier(Model(model, scores="probabilities"), schema, classes)
