"""Write an atlas defence as one ONNX graph, from raw columns to label, radius and flag."""

from __future__ import annotations

import json
import math
import os
from typing import Any

import numpy as np
import torch

from pullback.core.atomic import replacing
from pullback.core.codec import LARGEST, Codec
from pullback.core.schema import UNSEEN, positions
from pullback.defense import Defense
from pullback.deployment.graph import Graph, Value
from pullback.deployment.proof import GraphCharts, prove
from pullback.manifolds import Atlas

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
    atlas, graph = guard.manifold, Graph()
    if not isinstance(atlas, Atlas):
        raise ValueError(f"only an Atlas can be exported, not a {type(atlas).__name__}.")
    vectors, movable, unreadable = _encode(graph, guard.codec)
    x = vectors - atlas.origin_
    inside = x if atlas.prover_.box is None else x.clamp(*atlas.prover_.box)
    label, radius = prove(atlas.prover_, inside, movable)

    faithful = GraphCharts(graph, atlas.faithful_)
    distances = faithful.project_on_all(inside)[0]
    nearest = distances.where(label[:, None].eq(faithful.labels), math.inf).argmin()
    residual = faithful.locate(nearest, inside)[0] + (x - inside)
    distance = (residual * residual).sum(1).sqrt()

    classes = defense.classes_
    classes = classes.astype(
        {"i": np.int64, "u": np.int64, "U": object}.get(classes.dtype.kind, classes.dtype)
    )
    values = (
        (graph.constant(classes)[label], classes.dtype),
        (radius.where(~unreadable, 0), float),
        (~(distance <= guard.threshold) | unreadable, bool),
        (distance, float),
    )
    names = json.dumps(guard.codec.schema.names)
    data = graph.model(
        dict(zip(_OUTPUTS, values, strict=True)),
        {"columns": names, "epsilon": repr(defense.epsilon_)},
    )
    with replacing(path) as file:
        file.write(data)


def _encode(graph: Graph, codec: Codec) -> tuple[Value, Value | None, Value]:
    """Do as `Codec.encode`: return vectors, 1 for each movable coordinate, and unreadable rows."""
    schema, scale = codec.schema, codec.scale
    if schema.categories:
        columns = [_column(graph, codec, column) for column in range(schema.width)]
        cells = graph.node("Concat", *columns, axis=1)
    else:
        cells = graph.input("X", float, schema.shape).reshape(schema.width)
    missing, present = cells.isnan(), cells.abs() <= LARGEST
    unreadable = (~present & ~(missing & codec.gaps)).any() | ~(~missing).any()
    offsets = (
        cells.clamp(-LARGEST, LARGEST).where(cells.abs() < math.inf, codec.usual) - scale.centre
    )
    if len(scale.warped):
        # onnxruntime has no float64 Asinh.
        knee = scale.knee.where(scale.knee > 0, 1.0)
        size = offsets.abs() / knee
        bent = offsets.sign() * (size + (size * size + 1).sqrt()).log() * knee
        offsets = bent.where(graph.constant(scale.knee > 0), offsets)
    scaled = offsets / scale.unit
    if not schema.categories and not codec.gaps.any():
        return scaled, None, unreadable
    numeric, fixed = np.array(schema.numeric, dtype=np.int64), []
    for column, values in schema.categories.items():
        code = cells.take([column], 1)
        fixed.append(code.eq(torch.arange(len(values)).double()).double())
        unreadable |= code.eq(UNSEEN).any()
    if codec.gaps.any():
        fixed.append(missing.double().take(codec.gaps.nonzero()[:, 0], 1))
    vectors = graph.node("Concat", scaled.take(numeric, 1), *fixed, axis=1)
    free = present.double().take(numeric, 1)
    return vectors, graph.node("Concat", free, *(part * 0 for part in fixed), axis=1), unreadable


def _column(graph: Graph, codec: Codec, column: int) -> Value:
    """Declare one column's input, and return its cells."""
    name, known = str(codec.schema.name(column)), codec.schema.categories.get(column)
    if not name or name in _OUTPUTS:
        name += "_in"  # a graph's inputs and outputs share one set of names
    if known is None:
        return graph.input(name, float, [1])
    forms = str, str.lower, str.upper, str.title, str.capitalize
    spellings: list[Any] = sorted({form(str(value)) for value in known for form in forms})
    codes = {"": _MISSING} | dict(zip(spellings, positions(spellings, known), strict=True))
    codes |= {str(value): code for code, value in enumerate(known)}
    code = graph.node(
        "LabelEncoder",
        graph.input(name, object, [1]),
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=UNSEEN,
    ).double()
    return code.where(~code.eq(_MISSING), math.nan)
