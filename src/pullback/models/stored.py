"""Turn a model into bytes that hold no code, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pullback.models import boosters, columns
from pullback.models.graphs import OnnxModel
from pullback.models.model import Model
from pullback.models.parts import estimators_in
from pullback.models.portable import Portable

FORMATS: dict[str, type[Portable]] = {
    kind.format: kind for kind in (boosters.XGBoostModel, boosters.LightGBMModel, OnnxModel)
}
_ROW_HOLDERS = "support_vectors_", "_fit_X", "X_train_", "X_fit_", "X_", "component_indices_"


class Piped:
    """A booster behind the other steps of its scikit-learn pipeline."""

    def __init__(self, front: Any, booster: Any, missing: float | None) -> None:
        self.front, self.booster, self.missing = front, booster, missing
        self.score_kind, self.categories = booster.score_kind, columns.categories(front)
        self.feature_names_in_, self.n_features_in_ = columns.names(front), columns.width(front)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the booster's scores."""
        rows = self.front.transform(X)
        if self.missing is not None:
            rows = np.where(rows == self.missing, np.nan, rows)
        if self.score_kind == "logits":
            return self.booster.decision_function(rows)
        return self.booster.predict_proba(rows)


def dump(calling: Model) -> tuple[Model, dict[str, Any], dict[str, bytes]] | None:
    """Return the model as `restore` will give it, a description and bytes; None if unsafe."""
    from pullback.models import estimators  # skops imports all of scikit-learn

    model, front, missing = calling.model, None, None
    if isinstance(model, Piped):
        front, model, missing = model.front, model.booster, model.missing
    elif hasattr(model, "steps") and boosters.portable(model[-1]):
        front, model = model[:-1] if len(model) > 1 else None, model[-1]
    portable = model if isinstance(model, Portable) else boosters.portable(model)
    if portable is None:
        data = estimators.dumps(model)
        return None if data is None else (calling, {}, {"": data})
    if portable is not model:  # a wrapper knows more than the booster's file does
        own = getattr(model, "missing", None)
        missing = None if own is None or np.isnan(own) else float(own)
        calling = replace(calling, output=None, scores=portable.score_kind)
    about, parts = {"format": portable.format}, {"": portable.data}
    if front is None:
        return (
            replace(
                calling, model=portable, missing=calling.missing if missing is None else missing
            ),
            about,
            parts,
        )
    if (data := estimators.dumps(front)) is None:
        return None
    calling = replace(calling, model=Piped(front, portable, missing))
    return calling, about | {"booster_missing": missing}, parts | {"front": data}


def restore(about: dict[str, Any], parts: dict[str, bytes]) -> Any:
    """Read what `dump` gave, without running any code from it."""
    if "format" in about and "front" not in parts:
        return FORMATS[about["format"]](parts[""])
    from pullback.models import estimators

    if "format" not in about:
        return estimators.loads(parts[""])
    booster = FORMATS[about["format"]](parts[""])
    return Piped(estimators.loads(parts["front"]), booster, about["booster_missing"])


def holds_rows(model: Any) -> bool:
    """Tell whether some training rows can be read out of a model, as from an SVM."""
    if isinstance(model, Portable):
        return model.holds_rows
    parts = estimators_in(model.front if isinstance(model, Piped) else model)
    return any(name in vars(part) for part in parts for name in _ROW_HOLDERS)
