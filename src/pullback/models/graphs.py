"""Models in ONNX."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from pullback.extras import require
from pullback.models.portable import Portable

_PASSING = "Cast", "Identity", "Reshape", "Squeeze", "Flatten"  # they keep a value's meaning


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
        self.takes_bytes = self.dtypes == [np.uint8]
        kinds = {node.op_type for node in model.graph.node}
        self.holds_rows = "SVMClassifier" in kinds or {"TopK", "Scan"} <= kinds
        if len(self.inputs) > 1:
            self.feature_names_in_ = [part.name for part in self.inputs]
            words = (p.name for p, t in zip(self.inputs, self.dtypes, strict=True) if t.kind == "O")
            self.categories = {name: _words(model.graph, name) for name in words}
        scores = [part.name for part in outputs if re.search("float|double", part.type)]
        labels = [part.name for part in outputs if part.name not in scores]
        self.scores = scores or labels
        if labels and (classes := _classes(onnx, model.graph, labels[0])) is not None:
            # Its own labels decide: an SVM's scores, for one, do not always agree with them.
            self.classes_, self.answer = classes, labels[0]

    def predict(self, X: Any) -> np.ndarray:
        """Return labels, if the graph names its classes."""
        return self._run(X, [self.answer])[self.answer]

    def predict_proba(self, X: Any) -> dict[str, np.ndarray]:
        """Return each output that may hold the scores, which may be logits."""
        return self._run(X, self.scores)

    def _run(self, X: Any, outputs: list[str]) -> dict[str, np.ndarray]:
        with self._failing():
            columns = [X] if len(self.inputs) == 1 else [X[part.name] for part in self.inputs]
            feed = {
                part.name: _shaped(values, dtype, part.shape)
                for part, dtype, values in zip(self.inputs, self.dtypes, columns, strict=True)
            }
            fixed = self.inputs[0].shape[0]
            size = fixed if isinstance(fixed, int) else 4096
            answers: dict[str, list[Any]] = {name: [] for name in outputs}
            for start in range(0, len(X), size):
                rows = np.arange(start, min(start + size, len(X)))
                batch = np.resize(rows, size) if size == fixed else rows
                results = self.session.run(outputs, {name: x[batch] for name, x in feed.items()})
                for name, found in zip(outputs, results, strict=True):
                    if isinstance(found, list):  # a dictionary for each row, from ZipMap
                        found = pd.DataFrame(found)[getattr(self, "classes_", list(found[0]))]
                    if np.size(found) % len(batch) == 0:
                        answers[name].append(np.reshape(found, (len(batch), -1))[: len(rows)])
        return {name: np.concatenate(parts) for name, parts in answers.items() if parts}


def _shaped(cells: Any, dtype: np.dtype, shape: list[Any]) -> np.ndarray:
    is_words = dtype.kind == "O" and isinstance(cells, pd.Series)
    values = np.asarray(cells.astype(object) if is_words else cells)
    sizes = [size if isinstance(size, int) else -1 for size in shape[1:]]
    if sizes.count(-1) < 2:
        axes = [[size for size in each if size > 1] for each in (values.shape[1:], sizes)]
        if min(map(len, axes)) > 1 and axes[0] != axes[1]:
            raise ValueError(f"it takes the shape {tuple(sizes)}, not {values.shape[1:]}")
        values = values.reshape(len(values), *sizes)
    if dtype.kind in "iu":
        values = values.astype(float).round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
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


def _classes(onnx: Any, graph: Any, name: str) -> np.ndarray | None:
    """Trace the labels back to where they are named. An ensemble's members have names too."""
    makers = {output: node for node in graph.node for output in node.output}
    while (node := makers.pop(name, None)) is not None and node.op_type in _PASSING:
        name = node.input[0]
    for attribute in node.attribute if node else ():
        if attribute.name.startswith("classlabels_"):
            return np.array([*attribute.ints, *(text.decode() for text in attribute.strings)])
    if node is not None and node.op_type in ("ArrayFeatureExtractor", "Gather"):
        for stored in graph.initializer:
            if stored.name == node.input[0]:
                return np.array(onnx.numpy_helper.to_array(stored).ravel().tolist())
    return None


def _words(graph: Any, name: str) -> pd.Index:
    """Return the categories of the encoder that an input goes straight to, if there is one."""
    reached = {name}
    for node in graph.node:
        if node.input and node.input[0] in reached:
            for attribute in node.attribute:
                if attribute.name in ("cats_strings", "keys_strings"):
                    return pd.Index([text.decode() for text in attribute.strings], dtype=object)
            if node.op_type in (*_PASSING, "Gather"):
                reached.update(node.output)
    return pd.Index([], dtype=object)
