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
from pullback.core.arrays import on_device
from pullback.core.rules import Rules
from pullback.core.scale import Scale
from pullback.core.schema import Rows, Schema, positions, take
from pullback.core.threat import Threat, as_norm
from pullback.defense import Defense
from pullback.evaluation.attacks.moves import Moves
from pullback.evaluation.attacks.victims import BareVictim, GuardedVictim, Victim
from pullback.evaluation.group import Group, attack_group, named
from pullback.evaluation.result import Evaluation
from pullback.evaluation.scorecard import Scorecard
from pullback.inputs import as_labels, as_rows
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
    norm: float | str | None = None,
    scale: Any = None,
    rules: Rules | None = None,
    random_state: Any = None,
    effort: float = 1.0,
    progress: Callable[[float], None] | None = None,
    scheduler: Any = None,
    threat: Threat | None = None,
) -> Evaluation:
    """Attack `model` on labelled rows, and recheck every input that is returned.

    Parameters
    ----------
    model : a `Defense`, a fitted classifier or pipeline, a torch module, or a function
    epsilon : the budget; by default a defence's own, or 1 under rules with a `max_change`
    norm : 2, 1, 0 or inf; by default a defence's own, and else 2
    scale : the units of the budget: a number per column, or a defence's `scale_`
        By default a defence's own, and for a bare model the units of X.
    rules : what the attacker may do to a record; by default a defence's own
    effort : multiplies the steps of every search
    progress : called from time to time with the share of the work that is done
    scheduler : the address of a Dask scheduler, or a client, whose workers attack groups of rows
        The result is the same as without it.
    threat : in place of `epsilon`, `norm`, `scale` and `rules`, such as another result's

    Examples
    --------
    >>> def linear(X):
    ...     return X @ np.array([1.0, -2.0])
    >>> [evaluate(linear, [[1.0, 0.0]], [1], e, "inf").robust_accuracy for e in (0.33, 0.34)]
    [1.0, 0.0]
    """
    started = time.perf_counter()
    X, y = as_rows(X), as_labels(y)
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
    with torch.inference_mode(False), torch.no_grad():
        victim: Victim
        if defense is not None:
            guard = defense.guard_
            victim, classes, schema = (
                GuardedVictim(guard, defense.manifold_),
                guard.classes,
                guard.codec.schema,
            )
            device = guard.device or "cpu"
        else:
            classifier = as_classifier(model, X, y)
            victim, classes, schema = BareVictim(classifier), classifier.classes, classifier.schema
            device = X.device if isinstance(X, Tensor) else "cpu"
        threat = threat or _threat(defense, schema, epsilon, norm, scale, rules)
        truth = torch.tensor(positions(y.tolist(), classes.tolist()), device=device)
        if (truth < 0).all():
            raise ValueError(f"no label in y, such as {y[0]!r}, is one of the model's classes.")
        attacked = threat.rules.attacked_among(classes.tolist())[on_device(truth, None)]
        moves = Moves(threat, X, attacked, device, _clipped(defense))
        seed, certified = make_generator(random_state).initial_seed(), None
        if defense is not None and threat.scale is defense.scale_ and defense.certifier_:
            card = Scorecard(defense.guard_.certify(X, threat), named(truth, classes), attacked)
            certified = card.certified(threat.epsilon)

    # Every nth row, so that each group has all classes even if the rows are sorted by them.
    count = math.ceil(len(y) / GROUP_ROWS)
    groups = [np.arange(first, len(y), count) for first in range(count)]
    report, parts = progress or (lambda done: None), list[Evaluation]()

    def within_group(done: float) -> None:
        report((len(parts) + done) / count)

    tasks = (
        Group(
            moves.of(rows),
            truth[rows],
            None if certified is None else certified[rows],
            seed + int(rows[0]),
        )
        for rows in groups
    )
    reporting: dict[str, Any] = {} if scheduler else {"progress": within_group}
    attack = partial(attack_group, effort=effort, **reporting)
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


def _threat(
    defense: Defense | None,
    schema: Schema,
    epsilon: Any,
    norm: Any,
    scale: Any,
    rules: Rules | None,
) -> Threat:
    """Fill in what the caller left open, from a defence's own threat if there is one."""
    own = None if defense is None else defense.guard_.threat
    if own is not None and all(part is None for part in (epsilon, norm, scale, rules)):
        return own
    brings_rules = own is not None and (rules is None or rules is own.rules)
    rules = rules or (own.rules if own else Rules())
    is_relative = (
        own.is_relative
        if own and brings_rules
        else epsilon is None and rules.max_change is not None
    )
    if epsilon is None and (is_relative or (own and not own.is_relative)):
        epsilon = 1.0 if is_relative or own is None else own.epsilon
    if not (isinstance(epsilon, Real) and 0 <= float(epsilon) < math.inf):
        raise ValueError(
            f"epsilon={epsilon!r} must be a number, 0 or more; a bare model has no default."
        )
    if own is not None and (scale is None or scale is own.scale):
        units = own.scale
    else:
        units = Scale.fit(scale, np.zeros((0, schema.width)), schema)
    order = as_norm((own.norm if own else 2) if norm is None else norm)
    return Threat(rules, order, float(epsilon), units, is_relative)


def _clipped(defense: Defense | None) -> np.ndarray | None:
    """Return the cells that charts clip to, unless an estimator sees the row before that."""
    if defense is None or defense.certifier_ != "charts" or not defense.guard_.answers_alone:
        return None
    box = defense.guard_.codec.pixel_box()
    is_clipped = box is not None and defense.guard_.certifier.frame.box is not None  # type: ignore[union-attr]
    return defense.scale_.invert(box) if is_clipped else None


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
    cells = schema.cells(take(X, some))
    return probe(
        calling, schema, on_device(cells, getattr(cells, "device", "cpu")), classes, y[some]
    )
