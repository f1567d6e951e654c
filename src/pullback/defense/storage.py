"""What a saved defence holds. ``docs/files.md`` describes the format."""

from __future__ import annotations

import os
import warnings
from dataclasses import asdict
from numbers import Integral
from typing import Any

import numpy as np
import torch

from pullback.core import archive
from pullback.core.codec import Codec
from pullback.core.schema import Schema
from pullback.defense.guard import Guard
from pullback.manifolds import Atlas, Curves, Flow, Manifold
from pullback.models.classifier import Classifier, needs_fitting
from pullback.models.portable import FORMATS, Portable

_MANIFOLDS: dict[str, type[Manifold]] = {kind.__name__: kind for kind in (Atlas, Curves, Flow)}


def save(
    path: str | os.PathLike[str], guard: Guard, classes: np.ndarray, parameters: dict[str, Any]
) -> None:
    """Write a fitted defence, with the `parameters` that would fit it again."""
    kind = type(guard.manifold)
    if _MANIFOLDS.get(kind.__name__) is not kind:
        raise TypeError(f"a defence on a {kind.__name__} cannot be saved without pickle.")
    tensors = archive.prefixed(guard.codec.state(), "columns")
    tensors |= archive.prefixed(guard.manifold.state(), "manifold")
    epsilon, scale, seed = (parameters[name] for name in ("epsilon", "scale", "random_state"))
    description: dict[str, Any] = {
        "schema": asdict(guard.codec.schema),
        "classes": {"values": classes.tolist(), "dtype": classes.dtype.str},
        "manifold": {"kind": kind.__name__, "parameters": guard.manifold.get_params()},
        "threshold": guard.threshold,
        "purify": guard.purify,
        "keeps_gaps": guard.keeps_gaps,
        "epsilon": epsilon if isinstance(epsilon, str) else float(epsilon),
        "scale": scale if scale is None or isinstance(scale, str) else "given",
        "false_alarm_rate": float(parameters["false_alarm_rate"]),
        "random_state": int(seed) if isinstance(seed, Integral) else None,
        "augment": "auto" if isinstance(parameters["augment"], str) else None,
        "estimator": None,
    }
    if guard.classifier is not None:
        model = guard.classifier.model
        name = getattr(model, "__name__", type(model).__name__)
        description["estimator"] = {"name": name, "output": guard.classifier.output}
        if isinstance(model, Portable):
            data: bytes | None = model.data
            description["estimator"]["format"] = model.format
        else:
            from pullback.models import estimators  # skops imports all of scikit-learn

            data = estimators.dumps(model)
        if data is None:
            message = (
                f"the estimator {name} cannot be stored safely, so {path} does not hold it; "
                "keep it, and pass it to pb.load(path, estimator=...)."
            )
            warnings.warn(message, stacklevel=3)
        else:
            tensors["estimator"] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    archive.write(path, description, tensors)


def load(
    path: str | os.PathLike[str], estimator: Any, device: str | torch.device
) -> tuple[Guard, np.ndarray, dict[str, Any]]:
    """Return what `save` was given. `estimator` takes the place of the stored one."""
    description, tensors = archive.read(path)
    data = tensors.pop("estimator", None)
    if estimator is not None and needs_fitting(estimator):
        raise ValueError(f"the estimator {type(estimator).__name__} passed to load is not fitted.")
    with torch.inference_mode(False):
        tensors = {name: part.to(device, copy=True) for name, part in tensors.items()}
        try:
            codec, manifold, classes = _parts(description, tensors)
            parameters = {name: description[name] for name in _PARAMETERS}
            threshold, keeps_gaps = float(description["threshold"]), bool(description["keeps_gaps"])
            stored = description["estimator"]
            name, output = (stored["name"], stored["output"]) if stored else (None, None)
            portable = FORMATS[stored["format"]] if stored and "format" in stored else None
        except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
            raise ValueError(f"{path}: is not a sound defence ({error}).") from error

    if estimator is None and data is not None:
        try:
            estimator = (portable or _from_skops)(data.numpy().tobytes())
        except ValueError as error:
            raise ValueError(f"{path}: its estimator {error}.") from error
    if estimator is None and stored:
        raise ValueError(
            f"{path}: its estimator {name} could not be stored safely; "
            "pass it again, as in pb.load(path, estimator=model) or with --model."
        )
    classifier = None
    if estimator is not None:
        sample = torch.stack([codec.low, codec.usual, codec.high])
        classifier = Classifier.probe(estimator, codec.schema, sample, classes)
        if len(classifier.classes) != len(classes):
            raise ValueError(f"{path}: the estimator has classes that this defence lacks.")
        # The saved reading rests on more rows than these three, if the model is the same one.
        if getattr(estimator, "__name__", type(estimator).__name__) == name and output == "logits":
            classifier = Classifier(estimator, codec.schema, classes, "logits")
    if parameters["scale"] == "given":
        parameters["scale"] = codec.scale
    parameters |= {"estimator": estimator, "manifold": type(manifold)(**manifold.get_params())}
    purify = bool(parameters["purify"])
    guard = Guard(codec, manifold, classifier, len(classes), threshold, purify, keeps_gaps)
    return guard, classes, parameters


def estimator_name(path: str | os.PathLike[str]) -> str | None:
    """Name the estimator of a saved defence, whether the file holds it or not."""
    stored = archive.read(path)[0].get("estimator")
    return str(stored["name"]) if stored else None


def _from_skops(data: bytes) -> Any:
    from pullback.models import estimators

    return estimators.loads(data)


_PARAMETERS = "epsilon", "scale", "purify", "false_alarm_rate", "random_state", "augment"


def _parts(
    description: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[Codec, Manifold, np.ndarray]:
    layout = description["schema"]
    categories = {int(column): values for column, values in layout["categories"].items()}
    schema = Schema(**{**layout, "categories": categories})
    codec = Codec.from_state(schema, archive.section(tensors, "columns"))
    kind, parameters = description["manifold"]["kind"], description["manifold"]["parameters"]
    manifold = _MANIFOLDS[kind](**parameters).load_state(archive.section(tensors, "manifold"))
    values, dtype = description["classes"]["values"], np.dtype(description["classes"]["dtype"])
    classes = np.array(values, dtype=str if dtype.kind == "U" else dtype)
    if manifold.n_classes_ > len(classes):
        raise ValueError("the manifold has classes without names")
    manifold.project(codec.encode(codec.usual[None]).vectors)  # raises unless the widths agree
    return codec, manifold, classes
