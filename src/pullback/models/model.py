"""A user's model, and how to call it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pullback.core.channels import channel_axis
from pullback.core.schema import UNSEEN, Schema, model_columns
from pullback.models import columns
from pullback.models.modes import evaluating

SCORES = "logits", "probabilities", "labels", "negated logits"
LAYOUTS = "given", "channels first", "channels last", "RGB first", "RGB last", "one plane", "flat"
_TORCH_BATCH = 1024


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted classifier, with what cannot be learnt by calling it. None is found by a probe.

    Parameters
    ----------
    model : a scikit-learn classifier, a booster, a torch module or a function
    classes : the labels that its scores stand for, in its order
    output : the name or position of the scores, among several outputs
    scores : "logits", "probabilities", "labels" or "negated logits"
    layout : how it takes images: "given", "channels first", "channels last", "RGB first",
        "RGB last", "one plane" or "flat"
    factor : multiplies the rows first, as 255 does for a model of bytes
    missing : a value that stands for a missing cell, and is passed as NaN
    batch : the number of rows that a module takes at a time, if that is fixed
    rows_from : "file" or "folder", where the rows may not be in the form that it was trained on

    Examples
    --------
    >>> import pullback as pb
    >>> model = Model(lambda X: X, classes=["normal", "attack"])
    >>> pb.evaluate(model, [[2.0, 0.0], [0.0, 2.0]], ["normal", "attack"], 0).clean_accuracy
    1.0
    """

    model: Any
    classes: Sequence[Any] | None = None
    output: str | int | None = None
    scores: str | None = None
    layout: str | None = None
    factor: float | None = None
    missing: float | None = None
    batch: int | None = None
    rows_from: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.model) and not is_estimator(self.model):
            raise TypeError(
                "estimator must be a scikit-learn classifier, a torch module or a function "
                f"that returns scores, not {type(self.model).__name__}."
            )
        for name, legal in ("scores", SCORES), ("layout", LAYOUTS):
            if getattr(self, name) not in (None, *legal):
                raise ValueError(f"{name}={getattr(self, name)!r} must be one of {legal}.")
        if self.classes is not None and len(set(self.classes)) < max(len(self.classes), 2):
            raise ValueError(f"classes={list(self.classes)} must name each class once.")

    @classmethod
    def of(cls, model: Any) -> Model:
        """Wrap a model, unless it is wrapped."""
        return model if isinstance(model, Model) else cls(model)

    @property
    def name(self) -> str:
        """What to call it in a message."""
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    @property
    def decides(self) -> bool:
        """Whether it gives labels of its own, as a tuned threshold or a vote does."""
        return hasattr(self.model, "predict") and hasattr(self.model, "classes_")

    def shape_for(self, schema: Schema) -> tuple[int, ...]:
        """Return the shape in which it gets one row."""
        return tuple(_arranged(torch.empty(1, *schema.shape), self.layout).shape[1:])

    def labels(self, schema: Schema, cells: Tensor) -> Any:
        """Return the labels of a model that `decides`."""
        return self.model.predict(self._input(schema, cells))

    def outputs(self, schema: Schema, cells: Tensor) -> dict[str, Any]:
        """Return every output, by name or position."""
        model, rows = self.model, self._input(schema, cells)
        if not isinstance(model, nn.Module):
            methods = "predict_proba", "decision_function", "predict"
            method = next((getattr(model, m) for m in methods if hasattr(model, m)), model)
            return _named(method(rows), len(rows))
        parts, size = [], self.batch or _TORCH_BATCH
        with evaluating(model):
            for batch in rows.split(size):
                n = len(batch)
                if self.batch and n < size:
                    batch = batch[torch.arange(size, device=batch.device) % n]
                found = _named(model(batch), len(batch), Tensor)
                parts.append({name: p[:n] for name, p in found.items()})
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _input(self, schema: Schema, cells: Tensor) -> Any:
        model = self.model
        if self.missing is not None:
            cells = cells.masked_fill(cells == self.missing, torch.nan)
        if self.factor not in (None, 1):
            cells = cells * self.factor
        if isinstance(model, nn.Module):
            if schema.categories:
                name = schema.name(next(iter(schema.categories)))
                raise ValueError(
                    f"a torch module takes numbers, but column {name!r} holds categories."
                )
            tensors = chain(model.parameters(), model.buffers())
            like = next((part for part in tensors if part.is_floating_point()), None)
            x = cells.float() if like is None else cells.to(like)
            return _arranged(x.reshape(-1, *schema.shape), self.layout)
        rows = schema.rows(cells)
        if self.layout not in (None, "given") and not isinstance(rows, pd.DataFrame):
            arranged = _arranged(torch.as_tensor(rows), self.layout)
            rows = arranged if isinstance(rows, Tensor) else arranged.numpy()
        if not is_estimator(model):
            return rows
        names, is_flat = columns.names(model), columns.width(model) is not None
        if isinstance(rows, pd.DataFrame) and names is not None:
            found = model_columns(names, list(rows.columns))
            if UNSEEN not in found:
                return rows.iloc[:, found].set_axis(names, axis=1)
            if not isinstance(rows.columns, pd.RangeIndex) and schema.names != list(
                range(len(names))
            ):
                raise ValueError(f"the model takes the column {names[found.index(UNSEEN)]!r}.")
            return rows.set_axis(names, axis=1)
        if isinstance(rows, pd.DataFrame):
            return rows.to_numpy() if is_flat and not schema.categories else rows
        array = rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows
        array = array.reshape(len(array), -1) if is_flat else array
        return array if names is None else pd.DataFrame(array, columns=names)


def is_estimator(model: Any) -> bool:
    """Tell a model that has scikit-learn's methods from one that is called."""
    return any(hasattr(model, name) for name in ("predict", "predict_proba", "decision_function"))


def needs_fitting(model: Any) -> bool:
    """Tell an unfitted scikit-learn estimator from a model that is ready to call."""
    if isinstance(model, nn.Module) or not hasattr(model, "__sklearn_tags__"):
        return False
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(model)
    except NotFittedError:
        return True
    return False


def _named(answer: Any, n_rows: int, kind: type = object) -> dict[str, Any]:
    """Name what a model returned, and restore the axis of rows where it was squeezed away."""
    if hasattr(answer, "_asdict"):
        answer = answer._asdict()
    elif isinstance(answer, tuple) or (isinstance(answer, list) and _holds_arrays(answer, n_rows)):
        answer = dict(enumerate(answer))
    parts = answer.items() if isinstance(answer, Mapping) else [(0, answer)]
    parts = [(name, part) for name, part in parts if isinstance(part, kind)]
    arrays = {str(name): p if isinstance(p, Tensor) else _array(p) for name, p in parts}
    if n_rows == 1:
        arrays = {name: a if a.shape[:1] == (1,) else a[None] for name, a in arrays.items()}
    found = {name: a.reshape(n_rows, -1) for name, a in arrays.items() if a.shape[:1] == (n_rows,)}
    if not found:
        shapes = ", ".join(str(tuple(a.shape)) for a in arrays.values())
        raise ValueError(
            f"the estimator returned shape {shapes} for {n_rows} rows; "
            "it must return one score, or one for each class, for each row."
        )
    return found


def _holds_arrays(answer: list[Any], n_rows: int) -> bool:
    """Tell a list of outputs from a list of rows."""
    first = answer[0] if answer else None
    return isinstance(first, Tensor | np.ndarray) and first.ndim > 1 and len(first) == n_rows


def _array(part: Any) -> np.ndarray:
    is_nested = isinstance(part, Mapping | tuple) or (
        isinstance(part, list) and _holds_tensors(part)
    )
    return np.array(None) if is_nested else np.asarray(part)  # such as a network's hidden states


def _holds_tensors(part: list[Any]) -> bool:
    return bool(part) and isinstance(part[0], Tensor)


def _arranged(x: Tensor, layout: str | None) -> Tensor:
    if layout in (None, "given") or x.ndim not in (3, 4):
        return x
    if layout == "flat":
        return x.flatten(1)
    planes = x[:, None] if x.ndim == 3 else x.movedim((channel_axis(x.shape[1:]) or 0) + 1, 1)
    if layout == "one plane":
        return planes.squeeze(1)
    if layout in ("RGB first", "RGB last"):  # as Pillow converts: grey repeats, and alpha goes
        planes = planes[:, [0, 1, 2] if planes.shape[1] > 2 else [0, 0, 0]]
    return planes.movedim(1, 3) if layout in ("channels last", "RGB last") else planes
