"""Save and load a defence with its manifold and model. ``docs/files.md`` has the format."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from pullback.core import archive, saved
from pullback.core.archive import prefixed, section
from pullback.core.arrays import on_device
from pullback.core.guard import Guard
from pullback.core.rules import Rules
from pullback.defense.witness import Witness
from pullback.manifolds import Atlas, Curves, Flow, Manifold
from pullback.models import stored
from pullback.models.classifier import Classifier
from pullback.models.model import Model
from pullback.models.probe import probe

_MANIFOLDS: dict[str, type[Manifold]] = {kind.__name__: kind for kind in (Atlas, Curves, Flow)}
_PARAMETERS = (
    "epsilon",
    "scale",
    "purify",
    "false_alarm_rate",
    "random_state",
    "augment",
    "false_positive_rate",
    "class_weight",
    "certifier",
)
_CALLING = "classes", "output", "scores", "layout", "factor", "missing"
_MOST_CHANGED = 1 / 3  # of a witness's labels; with two classes, random weights change half


class Saved(NamedTuple):
    """A fitted defence, with the `parameters` that would fit it again."""

    guard: Guard
    manifold: Manifold
    witness: Witness | None
    parameters: dict[str, Any]


def home(device: torch.device, classifier: Any, certifier: Any) -> torch.device | None:
    """Return the device that a guard computes on, or None where it can do without torch."""
    return None if device.type == "cpu" and classifier is None and certifier else device


def save(path: str | os.PathLike[str], defense: Saved) -> None:
    """Write atomically, and warn of a model that is left out, or that gives rows away."""
    guard, manifold, witness, parameters = defense
    kind = type(manifold)
    if _MANIFOLDS.get(kind.__name__) is not kind:
        raise TypeError(f"a defence on a {kind.__name__} cannot be saved without pickle.")
    description, tensors = saved.describe(guard)
    tensors |= prefixed(manifold.state(), "manifold")
    epsilon, scale, seed = (parameters[name] for name in ("epsilon", "scale", "random_state"))
    weights, rate = parameters["class_weight"], parameters["false_positive_rate"]
    description |= {
        "manifold": {"kind": kind.__name__, "parameters": manifold.get_params()},
        "epsilon": epsilon if isinstance(epsilon, str) else float(epsilon),
        "scale": scale if scale is None or isinstance(scale, str) else "given",
        "false_alarm_rate": float(parameters["false_alarm_rate"]),
        "random_state": int(seed) if isinstance(seed, Integral) else None,
        "augment": "auto" if isinstance(parameters["augment"], str) else None,
        "false_positive_rate": rate and float(rate),
        "class_weight": list(weights.items()) if isinstance(weights, Mapping) else weights,
        "certifier": parameters["certifier"],
        "estimator": None,
    }
    if guard.classifier is not None:
        description["estimator"], parts = _dump(path, guard.classifier, witness)
        for name, data in parts.items():
            tensors[f"estimator.{name}" if name else "estimator"] = np.frombuffer(data, np.uint8)
    if witness is not None:
        tensors |= prefixed(witness._asdict(), "witness")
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


def load(path: str | os.PathLike[str], estimator: Any, device: torch.device) -> Saved:
    """Return what `save` was given. `estimator` takes the place of the stored one."""
    description, tensors = archive.read(path)
    parts = {
        name.partition(".")[2]: tensors.pop(name).tobytes()
        for name in list(tensors)
        if name.partition(".")[0] == "estimator"
    }

    def placed(name: str) -> dict[str, torch.Tensor]:
        return {key: on_device(part, device) for key, part in section(tensors, name).items()}

    with torch.inference_mode(False), saved.checking(path):
        kind, about = description["manifold"], description["estimator"]
        manifold = _MANIFOLDS[kind["kind"]](**kind["parameters"]).load_state(placed("manifold"))
        projector, certifier = manifold.parts()
        place = home(device, about or estimator, certifier)
        guard = saved.rebuild(description, tensors, projector, certifier, place)
        witness = Witness(**seen) if (seen := placed("witness")) else None
        parameters = {name: description[name] for name in _PARAMETERS}
    codec, threat = guard.codec, guard.threat
    if about or estimator is not None:
        try:
            model = _model(about or {}, parts, estimator)
            usual = on_device(np.stack([codec.low, codec.usual, codec.high]), device)
            classifier = probe(
                model, codec.schema, witness.cells if witness else usual, guard.classes
            )
            _check(classifier, witness, guard.classes)
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path}: {error}") from error
        guard, estimator = (
            replace(guard, classifier=classifier),
            model.model if estimator is None else estimator,
        )
    scale, weights = parameters["scale"], parameters["class_weight"]
    parameters |= {
        "estimator": estimator,
        "manifold": type(manifold)(**manifold.get_params()),
        "scale": codec.scale if scale == "given" else scale,
        "class_weight": dict(weights) if isinstance(weights, list) else weights,
        "rules": None if threat.rules.as_json() == Rules().as_json() else threat.rules,
        "norm": "inf" if threat.norm > 2 else int(threat.norm),
    }
    return Saved(guard, manifold, witness, parameters)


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
