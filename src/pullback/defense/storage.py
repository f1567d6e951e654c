"""What a saved defence holds. ``docs/files.md`` describes the format."""

from __future__ import annotations

import os
import warnings
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from pullback.core import archive
from pullback.core.codec import Codec
from pullback.core.schema import Schema
from pullback.defense.guard import Guard
from pullback.defense.witness import Witness
from pullback.files.reading import Reading
from pullback.manifolds import Atlas, Curves, Flow, Manifold
from pullback.models import stored
from pullback.models.classifier import Classifier
from pullback.models.model import Model
from pullback.models.probe import probe

_MANIFOLDS: dict[str, type[Manifold]] = {kind.__name__: kind for kind in (Atlas, Curves, Flow)}
_PARAMETERS = "epsilon", "scale", "purify", "false_alarm_rate", "random_state", "augment"
_CALLING = "classes", "output", "scores", "layout", "factor", "missing"
_MOST_CHANGED = 1 / 3  # of a witness's labels; with two classes, random weights change half


class Saved(NamedTuple):
    """A fitted defence, with the `parameters` that would fit it again."""

    guard: Guard
    classes: np.ndarray
    parameters: dict[str, Any]
    reading: Reading | None


def save(path: str | os.PathLike[str], saved: Saved) -> None:
    """Write atomically, and warn of a model that is left out, or that gives rows away."""
    guard, classes, parameters, reading = saved
    kind = type(guard.manifold)
    if _MANIFOLDS.get(kind.__name__) is not kind:
        raise TypeError(f"a defence on a {kind.__name__} cannot be saved without pickle.")
    tensors = archive.prefixed(guard.codec.state(), "columns")
    tensors |= archive.prefixed(guard.manifold.state(), "manifold")
    epsilon, scale, seed = (parameters[name] for name in ("epsilon", "scale", "random_state"))
    description: dict[str, Any] = {
        "schema": asdict(guard.codec.schema),
        "reading": reading and asdict(reading),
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
        description["estimator"], parts = _dump(path, guard.classifier, guard.witness)
        for name, data in parts.items():
            key = f"estimator.{name}" if name else "estimator"
            tensors[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if guard.witness is not None:
        tensors |= archive.prefixed(guard.witness._asdict(), "witness")
    archive.write(path, description, tensors)


def _dump(
    path: str | os.PathLike[str], classifier: Classifier, witness: Witness | None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    calling, name = classifier.calling, classifier.calling.name
    dumped = stored.dump(calling)
    if dumped and witness and dumped[0].model is not calling.model:
        try:  # a wrapper may do more than its booster's file records
            twin = probe(dumped[0], classifier.schema, witness.cells, classifier.classes)
            dumped = None if witness.changed(twin) else dumped
        except (ValueError, TypeError):
            dumped = None
    if dumped is None:
        message = (
            f"the estimator {name} cannot be stored safely, so {path} does not hold it; "
            "keep it, and pass it to pb.load(path, estimator=...)."
        )
        warnings.warn(message, stacklevel=4)
    elif stored.holds_rows(calling.model):
        message = f"the estimator {name} holds training rows, which can be read from {path}."
        warnings.warn(message, stacklevel=4)
    calling, about, parts = dumped or (calling, {}, {})
    return about | {"name": name, "calling": {n: getattr(calling, n) for n in _CALLING}}, parts


def load(path: str | os.PathLike[str], estimator: Any, device: str | torch.device) -> Saved:
    """Return what `save` was given. `estimator` takes the place of the stored one."""
    description, tensors = archive.read(path)
    parts = {
        name.partition(".")[2]: tensors.pop(name).numpy().tobytes()
        for name in list(tensors)
        if name.partition(".")[0] == "estimator"
    }
    with torch.inference_mode(False):
        tensors = {name: part.to(device, copy=True) for name, part in tensors.items()}
        try:
            codec, manifold, classes = _parts(description, tensors)
            parameters = {name: description[name] for name in _PARAMETERS}
            threshold, keeps_gaps = float(description["threshold"]), bool(description["keeps_gaps"])
            reading = description.get("reading") and Reading(**description["reading"])
            about, seen = description["estimator"], archive.section(tensors, "witness")
            witness = Witness(**seen) if seen else None
            if about and "calling" not in about:  # before version 3
                about["calling"] = {"scores": about["output"]}
        except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
            raise ValueError(f"{path}: is not a sound defence ({error}).") from error
    classifier = None
    if about or estimator is not None:
        try:
            model = _model(about or {}, parts, estimator)
            usual = torch.stack([codec.low, codec.usual, codec.high])
            classifier = probe(model, codec.schema, witness.cells if witness else usual, classes)
            _check(classifier, witness, classes)
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path}: {error}") from error
        estimator = model.model if estimator is None else estimator
    if parameters["scale"] == "given":
        parameters["scale"] = codec.scale
    parameters |= {"estimator": estimator, "manifold": type(manifold)(**manifold.get_params())}
    settings = len(classes), threshold, bool(parameters["purify"]), keeps_gaps, witness
    return Saved(Guard(codec, manifold, classifier, *settings), classes, parameters, reading)


def _model(about: dict[str, Any], parts: dict[str, bytes], given: Any) -> Model:
    """Return the model to call, with all of the saved calling that holds for it."""
    saved = dict(about.get("calling", {}))
    if given is None and not parts:
        raise ValueError(
            f"its estimator {about['name']} could not be stored safely; "
            "pass it again, as in pb.load(path, estimator=model) or with --model."
        )
    try:
        model = Model.of(stored.restore(about, parts) if given is None else given)
    except ValueError as error:
        raise ValueError(f"its estimator {error}.") from error
    if given is not None and model.name != about.get("name"):
        return model
    # A few rows can make logits look like probabilities; any other kind shows again.
    is_changed = given is not None and saved.get("scores") != "logits"
    if is_changed or getattr(model.model, "score_kind", None) or model.decides:
        saved.pop("scores", None)
    if given is not None and hasattr(model.model, "classes_"):
        own = np.asarray(model.model.classes_).tolist()
        if own != list(range(len(own))):
            saved.pop("classes", None)
    return replace(model, **{n: v for n, v in saved.items() if getattr(model, n) is None})


def _check(classifier: Classifier, witness: Witness | None, classes: np.ndarray) -> None:
    if len(classifier.classes) != len(classes):
        raise ValueError("the estimator has classes that this defence lacks.")
    if witness is not None and (changed := witness.changed(classifier)) > _MOST_CHANGED:
        raise ValueError(
            f"this {classifier.calling.name} gives other labels than the model that was hardened, "
            f"on {changed:.0%} of the points that were saved to check it; check its weights and "
            "the order of its classes, or harden it anew."
        )


def estimator_name(path: str | os.PathLike[str]) -> str | None:
    """Name the estimator of a saved defence, whether the file holds it or not."""
    about = archive.read(path)[0].get("estimator")
    return str(about["name"]) if about else None


def _parts(
    description: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[Codec, Manifold, np.ndarray]:
    layout = description["schema"]
    for name in "categories", "originals":  # JSON's keys are text
        layout[name] = {int(column): value for column, value in layout.get(name, {}).items()}
    codec = Codec.from_state(Schema(**layout), archive.section(tensors, "columns"))
    kind, parameters = description["manifold"]["kind"], description["manifold"]["parameters"]
    manifold = _MANIFOLDS[kind](**parameters).load_state(archive.section(tensors, "manifold"))
    values, dtype = description["classes"]["values"], np.dtype(description["classes"]["dtype"])
    classes = np.array(values, dtype=str if dtype.kind == "U" else dtype)
    if manifold.n_classes_ > len(classes):
        raise ValueError("the manifold has classes without names")
    manifold.project(codec.encode(codec.usual[None]).vectors)  # raises unless the widths agree
    return codec, manifold, classes
