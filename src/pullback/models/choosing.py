"""Let labelled rows decide between ways of calling a model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pullback.core.schema import positions
from pullback.models.classifier import Classifier
from pullback.models.model import Model

_CLEAR, _DOUBTFUL = 2.5, 1.5  # standard errors by which one way of calling beats another
_SENTINELS = -999.0, -9999.0, -99999.0, -99.0, -1.0, 999.0, 9999.0


def variants(way: Classifier, given: Model, cells: Tensor) -> Iterator[tuple[Classifier, str]]:
    """Yield `way`, and what else a model may expect of a file, each with its option."""
    calling, is_image = way.calling, len(way.schema.shape) > 1
    if given.rows_from is None:
        yield way, ""
        return
    orders = [list(calling.classes or ())]
    if (
        given.classes is None
        and not hasattr(way.model, "classes_")
        and orders[0] != sorted(orders[0])
    ):
        orders.append(sorted(orders[0]))
    changes: list[tuple[dict[str, Any], str]] = [({}, "")]
    if is_image and calling.factor is None and cells.min() >= 0:
        pixels = 255 if cells.max() <= 1 else 1
        changes.append(({"factor": 255.0 if pixels > 1 else 1 / 255}, f"--model-pixels {pixels}"))
    if getattr(way.model, "forgets_missing", False) and calling.missing is None:
        present = [value for value in _SENTINELS if (cells == value).any()]
        changes += [({"missing": value}, f"--model-missing {value:g}") for value in present]
    for order in orders:
        for change, option in changes:
            named = "" if order is orders[0] else f"--classes {','.join(map(str, order))}"
            layout = "" if calling.layout == "given" else f"--model-layout '{calling.layout}'"
            options = " ".join(filter(None, (layout, option, named)))
            yield replace(way, calling=replace(calling, classes=order, **change)), options


def best_of(ways: list[tuple[Classifier, str]], cells: Tensor, truth: np.ndarray) -> Classifier:
    """Keep the first way, unless another gets clearly more rows right."""
    if len(ways) == 1:
        return ways[0][0]
    right = [_answers(way, cells) == truth for way, _ in ways]
    top = int(np.argmax([marks.sum() for marks in right]))
    (way, options), lead = ways[top], _lead(right[top], right[0])
    figures = f"{right[top].mean():.0%} of rows right, against {right[0].mean():.0%}"
    if lead > _CLEAR:
        return replace(way, notes=(f"Calling the model as with {options}: it gets {figures}.",))
    if lead > _DOUBTFUL:
        raise ValueError(
            f"it is unclear how the model was trained: with {options} it gets {figures}. "
            "Pass that, or the same option with the true value."
        )
    return ways[0][0]


def _answers(classifier: Classifier, cells: Tensor) -> np.ndarray:
    label, usable = classifier.labels(cells)
    return label.where(usable, -2).cpu().numpy()


def _lead(first: np.ndarray, second: np.ndarray) -> float:
    """Return McNemar's statistic for two sets of right rows."""
    gained, lost = int((first & ~second).sum()), int((second & ~first).sum())
    return (gained - lost) / math.sqrt(max(gained + lost, 1))


def check_order(classifier: Classifier, cells: Tensor, truth: np.ndarray) -> None:
    """Refuse a model that has no names for its classes, if they fit another order far better."""
    calling, count = classifier.calling, len(classifier.classes)
    order, own = list(calling.classes or ()), getattr(classifier.model, "classes_", None)
    has_names = own is not None and np.asarray(own).tolist() == order
    if has_names and (calling.rows_from is None or order != list(range(count))):
        return
    answers = _answers(classifier, cells)
    answers, truth = (part[(answers >= 0) & (truth >= 0)] for part in (answers, truth))
    sizes, table = np.bincount(truth, minlength=count), np.zeros((count, count))
    np.add.at(table, (answers, truth), 1 / sizes[truth])
    # By recall, so that a model that favours a small class is not taken for one in another order.
    meant = linear_sum_assignment(table + 1e-9 * np.eye(count), maximize=True)[1]
    moved = (meant != np.arange(count)) & (sizes > 0)
    if moved.sum() < 2:
        return
    before, after = (
        table.diagonal()[moved].mean(),
        table[meant.argsort(), range(count)][moved].mean(),
    )
    lead = _lead(meant[answers] == truth, answers == truth)
    lead = max(lead, (after - before) * moved.sum() / math.sqrt((1 / sizes[moved]).sum()))
    # With labels that count from 0, the order is seldom in doubt, and a poor model is likelier.
    least = 0.9 if sorted(order) == list(range(count)) and calling.rows_from is None else 0.6
    if after >= max(2 * before, least) and lead > 4:
        places = positions(order, classifier.classes.tolist())
        better = classifier.classes[meant[places]].tolist()
        raise ValueError(
            f"the model's answers fit another order of the classes far better: {better[:20]} "
            f"recalls {after:.0%}, against {before:.0%}. Give its true order, as with --classes "
            f"{','.join(map(str, better))} or pb.Model(model, classes=[...])."
        )
