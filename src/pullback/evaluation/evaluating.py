"""`evaluate`: the accuracy that a skilled attacker leaves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from torch import Tensor

from pullback.cluster import in_order
from pullback.core.scale import Scale
from pullback.core.schema import Rows, Schema, as_labels, as_rows, positions, take
from pullback.defense import Defense
from pullback.evaluation.group import Group, attack_group, named
from pullback.evaluation.result import Evaluation
from pullback.evaluation.rules import Rules
from pullback.evaluation.scorecard import Scorecard
from pullback.evaluation.threat import Threat, enclosing_radius
from pullback.evaluation.victims import BareVictim, GuardedVictim, Victim
from pullback.manifolds.base import make_generator
from pullback.models.classifier import Classifier
from pullback.models.model import Model, needs_fitting
from pullback.models.probe import ROWS, probe

GROUP_ROWS = 1000  # attacked together, on one worker


def evaluate(
    model: Any,
    X: Any,
    y: Any,
    epsilon: float | None = None,
    norm: float | str = 2,
    scale: Any = None,
    rules: Rules | None = None,
    random_state: Any = None,
    effort: float = 1.0,
    progress: Callable[[float], None] | None = None,
    scheduler: Any = None,
) -> Evaluation:
    """Attack `model` on labelled rows, and recheck every input that is returned.

    Parameters
    ----------
    model : a `Defense`, a fitted classifier or pipeline, a torch module, or a function
    epsilon : the budget; by default a defence's own
    norm : 2 or inf
    scale : the units of the budget: a number per column, or a defence's `scale_`
        By default a defence's own, and for a bare model the units of X.
    rules : what the attacker may do to a record
    effort : multiplies the steps of every search
    progress : called from time to time with the share of the work that is done
    scheduler : the address of a Dask scheduler, or a client, whose workers attack groups of rows
        The result is the same as without it.

    Examples
    --------
    >>> def linear(X):
    ...     return X @ np.array([1.0, -2.0])
    >>> [evaluate(linear, [[1.0, 0.0]], [1], e, "inf").robust_accuracy for e in (0.33, 0.34)]
    [1.0, 0.0]
    """
    started = time.perf_counter()
    X, y, order = as_rows(X), as_labels(y), _norm(norm)
    check_consistent_length(X, y)
    if not len(y):
        raise ValueError("X has no rows to attack.")
    if needs_fitting(model):
        raise ValueError(f"the {type(model).__name__} is not fitted.")
    if isinstance(scale, str):
        raise ValueError(
            f"scale={scale!r} would be fitted to the test rows; pass defense.scale_ or numbers."
        )
    defense = model if isinstance(model, Defense) else None
    epsilon = defense.epsilon_ if defense is not None and epsilon is None else epsilon
    if not (isinstance(epsilon, Real) and 0 <= float(epsilon) < math.inf):
        raise ValueError(
            f"epsilon={epsilon!r} must be a number, 0 or more; a bare model has no default."
        )

    with torch.inference_mode(False), torch.no_grad():
        victim: Victim
        if defense is not None:
            victim, classes, schema = (
                GuardedVictim(defense.guard_),
                defense.classes_,
                defense.guard_.codec.schema,
            )
            cells = schema.cells(X).to(defense.scale_.unit.device)
        else:
            classifier = as_classifier(model, X, y)
            schema, cells = classifier.schema, classifier.schema.cells(X).detach()
            victim, classes = BareVictim(classifier), classifier.classes
        own_units = defense is not None and (scale is None or scale is defense.scale_)
        units = (
            defense.scale_ if defense is not None and own_units else Scale.fit(scale, cells, schema)
        )
        threat = Threat(
            X, schema, units, float(epsilon), order, rules or Rules(), _clipped(defense)
        )
        truth = torch.tensor(positions(y.tolist(), classes.tolist()), device=cells.device)
        if (truth < 0).all():
            raise ValueError(f"no label in y, such as {y[0]!r}, is one of the model's classes.")
        seed = make_generator(random_state).initial_seed()

        certified = None
        if defense is not None and own_units and defense.manifold_.certifies:
            needed = enclosing_radius(threat.epsilon, order, schema)
            certified = Scorecard(defense.certify(X), named(truth, classes)).certified(needed)

    # Every nth row, so that each group has all classes even if the rows are sorted by them.
    count = math.ceil(len(y) / GROUP_ROWS)
    groups = [np.arange(first, len(y), count) for first in range(count)]
    report, parts = progress or (lambda done: None), list[Evaluation]()

    def within_group(done: float) -> None:
        report((len(parts) + done) / count)

    tasks = (
        Group(
            threat.of(rows),
            truth[rows],
            None if certified is None else certified[rows],
            seed + int(rows[0]),
        )
        for rows in groups
    )
    attack = partial(
        attack_group, effort=effort, **({} if scheduler else {"progress": within_group})
    )
    for part in in_order(attack, (victim, classes), tasks, scheduler):
        parts.append(part)
        within_group(0)
    result = Evaluation.join(parts, np.concatenate(groups), time.perf_counter() - started)
    if certified is not None and (result.broken & certified).any():
        raise RuntimeError(
            f"row {np.flatnonzero(result.broken & certified)[0]} was broken inside its "
            "certificate. This is a fault in pullback; please report it."
        )
    return result


def _clipped(defense: Defense | None) -> Tensor | None:
    """Return the cells that a defence clips to, unless its estimator sees the row before that."""
    if defense is None or defense.manifold_.box_ is None:
        return None
    sees_raw = defense.estimator_ is not None and not defense.guard_.purify
    return None if sees_raw else defense.scale_.invert(defense.manifold_.box_)


def _norm(norm: float | str) -> float:
    orders = {"2": 2.0, "2.0": 2.0, "l2": 2.0, "inf": math.inf, "linf": math.inf}
    if str(norm).lower() not in orders:
        raise ValueError(f"norm={norm!r} must be 2 or inf.")
    return orders[str(norm).lower()]


def as_classifier(model: Any, X: Rows, y: np.ndarray) -> Classifier:
    """Find out what a bare model returns, although the test rows may lack some classes."""
    if isinstance(model, Classifier):
        return model
    schema, calling, classes = Schema.infer(X), Model.of(model), np.unique(y)
    known = getattr(calling.model, "classes_", None) if calling.classes is None else calling.classes
    if known is not None and max(positions(classes.tolist(), np.asarray(known).tolist())) >= 0:
        is_number = classes.dtype.kind in "iu" and all(str(name).isdecimal() for name in known)
        classes = np.sort(np.asarray(known).astype(int) if is_number else np.asarray(known))
    elif len(classes) == 1 and classes[0] in (-1, 0, 1):
        classes = np.array([min(int(classes[0]), 0), 1])
    some = np.random.default_rng(0).permutation(len(y))[:ROWS]
    return probe(calling, schema, schema.cells(take(X, some)), classes, y[some])
