"""Write a defence as one ONNX graph, from raw columns to label, radius and flag."""

from __future__ import annotations

import json
import math
import os
from typing import Any

import numpy as np

from pullback.core.atomic import replacing
from pullback.core.schema import UNSEEN, Schema, positions
from pullback.defense import Defense
from pullback.extras import require

ndx, onnx = require("ndonnx", "onnx"), require("onnx", "onnx")
_MISSING = -2
_OUTPUTS = "label", "radius", "flagged", "distance"


def refuse_estimator(name: str | None) -> None:
    """Refuse a defence whose estimator has this name, if it has one."""
    if name is not None:
        raise ValueError(
            f"this defence has an estimator, {name}, which cannot be exported, and without it the "
            "graph would give other labels and flags; harden with no model, or use predict."
        )


def export(defense: Defense, path: str | os.PathLike[str]) -> None:
    """Write the graph atomically. ``docs/deployment.md`` describes its inputs and outputs."""
    guard = defense.guard_
    refuse_estimator(None if guard.classifier is None else type(defense.estimator_).__name__)
    if guard.certifier is None:
        raise ValueError(
            f"only an Atlas can be exported, not a {type(defense.manifold_).__name__}."
        )
    inputs, cells = _inputs(guard.codec.schema)
    found, kind = guard.judge(cells, guard.threat), guard.classes.dtype.kind
    classes = guard.classes.astype(
        {"i": np.int64, "u": np.int64, "O": str}.get(kind, guard.classes.dtype)
    )
    label = ndx.take(ndx.asarray(classes), found.label, axis=0)
    # Each runtime rounds in its own way, and this must never lift a radius above `certify`'s.
    # onnxruntime would drop a factor so near 1.
    radius = (
        found.radius - 1e-7 * found.radius
        if defense.certifier_ == "charts" and guard.threat.norm
        else found.radius
    )
    model = ndx.build(
        inputs, dict(zip(_OUTPUTS, (label, radius, found.flagged, found.distance), strict=True))
    )
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "rows"
    names = json.dumps(guard.codec.schema.names)
    onnx.helper.set_model_props(model, {"columns": names, "epsilon": repr(defense.epsilon_)})
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _inputs(schema: Schema) -> tuple[dict[str, Any], Any]:
    """Declare the inputs, and read them as cells."""
    if not schema.categories:
        X = ndx.argument(shape=("rows", *schema.shape), dtype=ndx.float64)
        return {"X": X}, ndx.reshape(X, (-1, schema.width))
    inputs, columns = {}, []
    for column in range(schema.width):
        name, known = str(schema.name(column)), schema.categories.get(column)
        if not name or name in _OUTPUTS:
            name += "_in"  # a graph's inputs and outputs share one set of names
        dtype = ndx.float64 if known is None else ndx.utf8
        inputs[name] = values = ndx.argument(shape=("rows", 1), dtype=dtype)
        columns.append(values if known is None else _codes(values, known))
    return inputs, ndx.concat(columns, axis=1)


def _codes(words: Any, known: list[Any]) -> Any:
    forms = str, str.lower, str.upper, str.title, str.capitalize
    spellings: list[Any] = sorted({form(str(value)) for value in known for form in forms})
    codes = {"": _MISSING} | dict(zip(spellings, positions(spellings, known), strict=True))
    codes |= {str(value): code for code, value in enumerate(known)}
    code = ndx.extensions.static_map(words, codes, UNSEEN).astype(ndx.float64)
    return ndx.where(code == _MISSING, math.nan, code)
