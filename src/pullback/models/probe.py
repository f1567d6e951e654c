"""Settle how a model is called, and what its answers mean, by trying it on some rows."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pullback.core.schema import UNSEEN, Schema, positions
from pullback.models import boosters
from pullback.models.choosing import best_of, check_order, variants
from pullback.models.classifier import Classifier
from pullback.models.model import LAYOUTS, Model, needs_fitting

ROWS = 512
_SCORE_NAME = re.compile(r"(?i)logit|prob|score|softmax|pred")


def probe(
    model: Any, schema: Schema, cells: Tensor, classes: np.ndarray, y: np.ndarray | None = None
) -> Classifier:
    """Call `model` on `cells`, whose labels `y`, if known, decide between ways that all run.

    The result has the given `classes`, and any more that the model knows.
    """
    given = Model.of(model)
    if needs_fitting(given.model):
        raise ValueError(f"the {given.name} is not fitted.")
    calling = replace(given, model=boosters.callable_form(given.model))
    order = np.random.default_rng(0).permutation(len(cells))[:ROWS]
    some = torch.from_numpy(order.repeat(1 + (len(order) == 1)))  # one row's axis may be squeezed
    cells, y = cells[some.to(cells.device)].detach(), None if y is None else y[some.numpy()]
    with torch.no_grad():
        ways = [_read(way, schema, cells, classes, y) for way in _running(calling, schema, cells)]
        if y is None:
            return ways[0]
        truth = np.array(positions(y.tolist(), ways[0].classes.tolist()))
        best = best_of(
            [way for first in ways for way in variants(first, given, cells)], cells, truth
        )
        if given.classes is None:
            check_order(best, cells, truth)
    return best


def _running(calling: Model, schema: Schema, cells: Tensor) -> list[Model]:
    """Find the layouts in which the model takes the rows. From Python, the first will do."""
    is_image = len(schema.shape) in (2, 3)
    layouts = [calling.layout] if calling.layout else LAYOUTS if is_image else LAYOUTS[:1]
    batches: list[int | None] = [calling.batch]
    if isinstance(calling.model, nn.Module) and calling.batch is None:
        fixed = _exported_batch(calling.model)
        batches = [fixed] if fixed else [None, 1]
    if is_image and calling.factor is None and getattr(calling.model, "takes_bytes", False):
        calling = replace(calling, factor=255.0 if cells.max() <= 1 else 1.0)
    found: dict[tuple[int, ...], Model] = {}
    errors = []
    for way in (replace(calling, layout=a, batch=b) for a in layouts for b in batches):
        # Layouts that give one shape differ in nothing else.
        if (shape := way.shape_for(schema)) in found:
            continue
        try:
            way.outputs(schema, cells)
            found[shape] = way
        except ImportError:
            raise
        except Exception as error:  # the user's code may raise anything
            errors.append(error)
        if found and calling.rows_from is None:
            break
    if not found:
        reason = (str(errors[0]).strip() or type(errors[0]).__name__).splitlines()[0]
        kind = TypeError if isinstance(errors[0], TypeError) else ValueError
        shape = tuple(schema.shape)
        raise kind(f"the {calling.name} fails on rows shaped {shape}: {reason}") from errors[0]
    return list(found.values())


def _exported_batch(module: nn.Module) -> int | None:
    """Return the batch size that a program was exported for, if it is fixed."""
    nodes = getattr(getattr(module, "graph", None), "nodes", ())
    example = next((n.meta.get("val") for n in nodes if n.op == "placeholder"), None)
    return len(example) if isinstance(example, Tensor) and type(example.shape[0]) is int else None


def _arrays(calling: Model, schema: Schema, cells: Tensor) -> dict[str, np.ndarray]:
    def array(part: Any) -> np.ndarray:
        is_real = isinstance(part, Tensor) and part.is_floating_point()
        return np.asarray(
            part.cpu().double() if is_real else part.cpu() if isinstance(part, Tensor) else part
        )

    return {name: array(part) for name, part in calling.outputs(schema, cells).items()}


def _read(
    calling: Model, schema: Schema, cells: Tensor, classes: np.ndarray, y: np.ndarray | None
) -> Classifier:
    """Settle which output holds the scores, for which classes, and of what kind."""
    outputs = _arrays(calling, schema, cells)
    own = getattr(calling.model, "classes_", None)
    known = own if calling.classes is None else calling.classes
    output = _output(calling, outputs, len(classes if known is None else known))
    scores = outputs[output]
    if scores.dtype.kind == "f" and np.isfinite(scores).all(1).any():
        scores = scores[np.isfinite(scores).all(1)]
    order, classes = _classes(calling, scores, classes)
    calling = replace(calling, output=output, classes=order)
    if calling.scores is not None:
        return Classifier(calling, schema, classes)
    kind = _kind(calling, schema, cells, scores)
    classifier = Classifier(replace(calling, scores=kind), schema, classes)
    if calling.decides and kind != "labels":
        kind = _fitting_labels(classifier, cells, scores.shape[1])
    return Classifier(replace(calling, scores=kind), schema, classes)


def _output(calling: Model, outputs: dict[str, np.ndarray], n_classes: int) -> str:
    names = list(outputs)
    if calling.output is not None:
        wanted = str(calling.output)
        if wanted not in outputs and not (wanted.isdecimal() and int(wanted) < len(names)):
            raise ValueError(f"the {calling.name} has no output {wanted!r}; it has {names}.")
        return wanted if wanted in outputs else names[int(wanted)]
    widths = {n_classes, 1} if n_classes == 2 else {n_classes}
    for test in (
        lambda name: outputs[name].dtype.kind == "f",
        lambda name: outputs[name].shape[1] >= min(widths),
        _SCORE_NAME.search,
        lambda name: outputs[name].shape[1] in widths,
    ):
        names = [name for name in names if test(name)] or names
    first, *others = (outputs[name] for name in names)
    # Logits beside their own softmax are one answer.
    if all(o.shape == first.shape and _rank_alike(first, o) for o in others):
        return names[0]
    raise ValueError(
        f"the {calling.name}'s scores could be any of its outputs {names}; name one with "
        "--model-output, or pb.Model(model, output=...)."
    )


def _rank_alike(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape[1] > 1:
        return bool((first.argmax(1) == second.argmax(1)).all())
    return bool((np.diff(second[first[:, 0].argsort(), 0]) >= 0).all())


def _classes(calling: Model, scores: np.ndarray, ours: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the model's classes in its order, as y writes them, and all classes sorted."""
    own, width = getattr(calling.model, "classes_", None), scores.shape[1]
    named = None if own is None else np.asarray(own).tolist()
    are_codes = named == list(range(len(ours))) and ours.dtype.kind in "OU"
    if are_codes and UNSEEN in positions(named or (), ours.tolist()):
        named = None  # codes, as a LabelEncoder makes
    if calling.classes is not None:
        named, count = np.asarray(calling.classes).tolist(), width if own is None else len(own)
        if count not in (1, len(named)):
            raise ValueError(f"the {calling.name} has {count} classes, but {len(named)} are named.")
    if named is not None:
        found = positions(named, ours.tolist())
        order = [
            name if at == UNSEEN else ours.tolist()[at]
            for name, at in zip(named, found, strict=True)
        ]
        if UNSEEN not in found and calling.classes is None:
            return order, ours
        if ours.dtype.kind in "iuf" and all(re.fullmatch(r"-?\d+", str(name)) for name in order):
            order = [int(name) for name in order]
        if set(ours.tolist()) <= set(order):
            return order, ours if len(order) == len(ours) else np.sort(np.array(order))
        raise ValueError(
            f"the estimator's classes {named[:8]} do not match y's, {ours.tolist()[:8]}; "
            f"name them in its order with {_CLASSES}."
        )
    is_label = scores.dtype.kind in "OU" or (scores.dtype.kind in "iu" and len(ours) > 2)
    if width == 1 and is_label and np.isin(scores, ours).any():
        ours = np.union1d(ours, scores)  # y may lack some
    elif width not in (1, len(ours)):
        if ours.dtype.kind not in "iu" or not np.isin(ours, range(width)).all():
            raise ValueError(
                f"the estimator returns {width} scores a row, but y has {len(ours)} classes; "
                f"name all of its classes in its order with {_CLASSES}."
            )
        ours = np.arange(width, dtype=ours.dtype)
    # Image loaders, ours too, sort folders as text, which puts 10 before 2.
    is_text_order = calling.rows_from == "folder" and not (width == 1 and is_label)
    return sorted(ours.tolist(), key=str) if is_text_order else ours.tolist(), ours


_CLASSES = "--classes, or pb.Model(model, classes=[...])"


def _kind(calling: Model, schema: Schema, cells: Tensor, scores: np.ndarray) -> str:
    model, order = calling.model, list(calling.classes or ())
    if getattr(model, "score_kind", None):
        return str(model.score_kind)
    if hasattr(model, "decision_function") and not hasattr(model, "predict_proba"):
        return "logits"
    single, is_real = scores.shape[1] == 1, scores.dtype.kind == "f"
    if single and not (is_real and hasattr(model, "classes_") and hasattr(model, "predict_proba")):
        own = getattr(model, "classes_", order)
        is_code = not is_real and len(order) > 2 and isinstance(order[0], str)
        are_labels = np.isin(scores, own).all() and not (is_real and sorted(own) == [0, 1])
        if are_labels or (is_code and np.isin(scores, range(len(order))).all()):
            return "labels"
    if scores.dtype.kind not in "biuf" or (single and len(order) > 2):
        raise ValueError(
            f"the estimator returns one value a row, such as {scores.flat[0]!r}, "
            f"which is not one of y's {len(order)} classes."
        )
    if len(order) == 2 and _are_shares(scores) and not calling.decides:
        # A few logits can lie in [0, 1] by chance, but not those of rows much further out.
        wide = cells.repeat(2, 1)
        wide[:, schema.numeric] = torch.cat([9 * cells + 1, -9 * cells - 1])[:, schema.numeric]
        try:
            scores = _arrays(calling, schema, wide)[str(calling.output)].astype(float)
        except Exception:  # a model may refuse such rows, and then they tell nothing
            return "probabilities"
        scores = scores[np.isfinite(scores).all(1)]
    return "probabilities" if _are_shares(scores) else "logits"


def _are_shares(scores: np.ndarray) -> bool:
    within = bool(((scores >= -1e-6) & (scores <= 1 + 1e-6)).all())
    return within and (scores.shape[1] == 1 or np.allclose(scores.sum(1), 1, atol=0.02))


def _fitting_labels(classifier: Classifier, cells: Tensor, width: int) -> str:
    """Check a model's scores against its labels. An SVM's may be negated, or one for each pair."""
    kind, count = str(classifier.calling.scores), len(classifier.calling.classes or ())
    if width != count and (width, count) != (1, 2):
        return "labels"
    label, logits = classifier.labels(cells)[0], classifier.logits(cells)
    if count > 2 or logits.shape[1] > 2:
        return kind if (logits.argmax(1) == label).double().mean() > 0.6 else "labels"
    lead = (logits[:, 1] - logits[:, 0]).tanh()
    if len(label.unique()) == 2:  # a tuned threshold moves the boundary, but keeps the ranking
        lead = lead - lead.nanmean()
    is_negated = kind == "logits" and (lead * (2 * label - 1)).nansum() < 0
    return "negated logits" if is_negated else kind
