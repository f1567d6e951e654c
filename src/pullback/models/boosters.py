"""XGBoost's and LightGBM's own formats."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from pullback.extras import require
from pullback.models.portable import Portable


class XGBoostModel(Portable):
    """An XGBoost model in JSON or UBJSON."""

    format, score_kind = "XGBoost", "logits"
    forgets_missing = True  # its file does not hold the value that stood for a missing cell

    def _open(self) -> None:
        self.booster = booster = require("xgboost", "xgboost").Booster(
            model_file=bytearray(self.data)
        )
        objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
        if not objective.startswith(("binary:", "multi:", "reg:logistic")):
            raise ValueError(f"its objective is {objective}")
        self.n_features_in_, self.feature_names_in_ = booster.num_features(), booster.feature_names
        if "c" in (booster.feature_types or ()):
            known = booster.get_categories(export_to_arrow=True)
            if known.empty():
                raise ValueError(
                    "it lacks the names of its categories; train it with XGBoost 3.1 or later"
                )
            pairs = ((name, values) for name, values in known.to_arrow() if values is not None)
            self.categories = {name: pd.Index(values.to_pandas()) for name, values in pairs}

    def decision_function(self, X: Any) -> np.ndarray:
        """Return logits, from the trees up to the best round if it stopped early."""
        rounds = 0, int(self.booster.attr("best_iteration") or -1) + 1
        with self._failing():
            return self.booster.inplace_predict(
                _with_categories(X, self.categories), iteration_range=rounds, predict_type="margin"
            )


class LightGBMModel(Portable):
    """A LightGBM model in its text format."""

    format, score_kind = "LightGBM", "probabilities"

    def _open(self) -> None:
        text = self.data.decode().replace("\r\n", "\n")  # its trees are found by their lengths
        if not re.search(r"^objective=(binary|multiclass|cross_entropy\s)", text, re.MULTILINE):
            raise ValueError("its objective is not a classification")
        if "\nend of trees\n" not in text:
            raise ValueError("it is cut short")
        self.booster = booster = require("lightgbm", "lightgbm").Booster(model_str=text)
        names = booster.feature_name()
        self.n_features_in_ = len(names)
        self.feature_names_in_ = None if names[0] == "Column_0" else names
        stated = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
        lists, places = booster.pandas_categorical or [], stated[1].split(",") if stated else []
        if places and len(places) == len(lists):  # ordered categories are not among the places
            pairs = zip(sorted(map(int, places)), lists, strict=True)
            self.categories = {names[place]: pd.Index(values) for place, values in pairs}

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities. Its raw scores are no logits under some of its settings."""
        with self._failing():
            if self.booster.pandas_categorical:
                return self.booster.predict(_with_categories(X, self.categories))
            return self.booster.predict(X.to_numpy(float) if isinstance(X, pd.DataFrame) else X)


def _with_categories(X: Any, known: dict[str, pd.Index]) -> Any:
    """Give categories the type that both boosters recode by value. Unknown ones are missing."""
    if not isinstance(X, pd.DataFrame):
        return X
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
    for name, values in known.items():
        X[name] = pd.Categorical.from_codes(values.get_indexer(X[name].astype(object)), values)
    return X


def portable(model: Any) -> Portable | None:
    """Convert a booster, or its scikit-learn wrapper, from Python; None for any other model."""
    library, name = type(model).__module__.partition(".")[0], type(model).__name__
    try:
        if library == "lightgbm":
            booster = model if name == "Booster" else model.booster_
            return LightGBMModel(booster.model_to_string().encode())
        if library == "xgboost":
            booster = model.copy() if name == "Booster" else model.get_booster()
            if name == "Booster":  # unlike the wrapper, it predicts with all of its trees
                booster.set_attr(best_iteration=None)
            return XGBoostModel(bytes(booster.save_raw()))
    except ValueError:  # as for an objective that is the user's own function
        return None
    return None


def callable_form(model: Any) -> Any:
    """Give a bare booster scikit-learn's attributes, and leave any other model as it is."""
    return (portable(model) or model) if type(model).__name__ == "Booster" else model
