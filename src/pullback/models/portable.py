"""Models in ONNX and in XGBoost's and LightGBM's own formats, which hold no Python code."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from pullback.extras import require


class Portable:
    """A fitted classifier that is defined by the bytes `data`, with scikit-learn's attributes."""

    format: ClassVar[str]
    feature_names_in_: list[str] | None = None

    def __init__(self, data: bytes) -> None:
        self.data = data
        with self._failing("is not a readable"):
            self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data,)

    def _open(self) -> None:
        raise NotImplementedError

    @contextmanager
    def _failing(self, words: str = "the rows do not fit the") -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # each library has exceptions of its own
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ValueError(f"{words} {self.format} classifier ({reason})") from error


def _with_categories(X: Any) -> Any:
    """Give text columns the type that both boosters recode by value."""
    if not isinstance(X, pd.DataFrame):
        return X
    return X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


class XGBoostModel(Portable):
    """An XGBoost model in JSON or UBJSON."""

    format = "XGBoost"

    def _open(self) -> None:
        self.booster = booster = require("xgboost", "xgboost").Booster(
            model_file=bytearray(self.data)
        )
        objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
        if not objective.startswith(("binary:", "multi:", "reg:logistic")):
            raise ValueError(f"its objective is {objective}")
        if "c" in (booster.feature_types or ()) and booster.get_categories().empty():
            raise ValueError(
                "it lacks the names of its categories; train it with XGBoost 3.1 or later"
            )
        self.n_features_in_, self.feature_names_in_ = booster.num_features(), booster.feature_names

    def decision_function(self, X: Any) -> np.ndarray:
        """Return logits, from the trees up to the best round if it stopped early."""
        rounds = 0, int(self.booster.attr("best_iteration") or -1) + 1
        with self._failing():
            return self.booster.inplace_predict(
                _with_categories(X), iteration_range=rounds, predict_type="margin"
            )


class LightGBMModel(Portable):
    """A LightGBM model in its text format."""

    format = "LightGBM"

    def _open(self) -> None:
        text = self.data.decode().replace("\r\n", "\n")  # its trees are found by their lengths
        if not re.search(r"^objective=(binary|multiclass|cross_entropy)", text, re.MULTILINE):
            raise ValueError("its objective is not a classification")
        if "\nend of trees\n" not in text:
            raise ValueError("it is cut short")
        self.booster = require("lightgbm", "lightgbm").Booster(model_str=text)
        names = self.booster.feature_name()
        self.n_features_in_ = len(names)
        self.feature_names_in_ = None if names[0] == "Column_0" else names

    def decision_function(self, X: Any) -> np.ndarray:
        """Return logits."""
        with self._failing():
            return self.booster.predict(_with_categories(X), raw_score=True)


class OnnxModel(Portable):
    """An ONNX graph with one input for all columns, or one for each, named after it."""

    format = "ONNX"

    def _open(self) -> None:
        onnx, runtime = require("onnx", "onnx"), require("onnxruntime", "onnx")
        model = onnx.load_model_from_string(self.data)
        if _reads_files(model):
            raise ValueError("it refers to other files")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors come back as exceptions
        self.session = runtime.InferenceSession(self.data, options, ["CPUExecutionProvider"])
        self.inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        types = {part.name: part.type.tensor_type.elem_type for part in model.graph.input}
        self.dtypes = [onnx.helper.tensor_dtype_to_np_dtype(types[i.name]) for i in self.inputs]
        if len(self.inputs) > 1:
            self.feature_names_in_ = [part.name for part in self.inputs]
        scores = [part.name for part in outputs if re.search("float|double", part.type)]
        labels = [part.name for part in outputs if part.name not in scores]
        self.scores = self.answer = (scores or labels)[0]
        if labels and (classes := _classes(model)) is not None:
            # Its own labels decide: an SVM's scores, for one, do not always agree with them.
            self.classes_, self.answer = classes, labels[0]

    def predict(self, X: Any) -> np.ndarray:
        """Return labels if the graph names its classes, and else scores."""
        return self._run(X, self.answer)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the graph's scores, which may be logits."""
        return self._run(X, self.scores)

    def _run(self, X: Any, output: str) -> np.ndarray:
        with self._failing():
            columns = [X] if len(self.inputs) == 1 else [X[part.name] for part in self.inputs]
            feed = {
                part.name: _shaped(np.asarray(values), dtype, part.shape)
                for part, dtype, values in zip(self.inputs, self.dtypes, columns, strict=True)
            }
            fixed = self.inputs[0].shape[0]
            size = fixed if isinstance(fixed, int) else 4096
            answers: list[Any] = []
            for start in range(0, len(X), size):
                rows = np.arange(start, min(start + size, len(X)))
                batch = np.resize(rows, size) if size == fixed else rows
                (found,) = self.session.run([output], {name: x[batch] for name, x in feed.items()})
                if isinstance(found, list):  # a dictionary for each row, from ZipMap
                    found = pd.DataFrame(found)[getattr(self, "classes_", list(found[0]))]
                answers.append(np.asarray(found)[: len(rows)])
        return np.concatenate(answers)


def _shaped(values: np.ndarray, dtype: np.dtype, shape: list[Any]) -> np.ndarray:
    sizes = [size if isinstance(size, int) else -1 for size in shape[1:]]
    if sizes.count(-1) < 2:
        axes = [[size for size in each if size > 1] for each in (values.shape[1:], sizes)]
        if min(map(len, axes)) > 1 and axes[0] != axes[1]:
            raise ValueError(f"it takes the shape {tuple(sizes)}, not {values.shape[1:]}")
        values = values.reshape(len(values), *sizes)
    if dtype.kind in "iu":
        values = values.astype(float).round()
    return (values.astype(str) if dtype.kind == "O" else values).astype(dtype)


def _reads_files(message: Any) -> bool:
    """Tell whether any tensor, however deep in a protobuf `message`, is kept in another file."""
    for field, value in message.ListFields():
        parts = [value] if hasattr(value, "ListFields") else value if field.message_type else []
        if field.name in ("external_data", "data_location") and value:
            return True
        if any(map(_reads_files, parts)):
            return True
    return False


def _classes(model: Any) -> np.ndarray | None:
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return np.array([*attribute.ints, *(text.decode() for text in attribute.strings)])
    return None


FORMATS: dict[str, type[Portable]] = {
    kind.format: kind for kind in (XGBoostModel, LightGBMModel, OnnxModel)
}
