"""`evaluate`: the accuracy that a skilled attacker leaves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from torch import Tensor

from pullback.data.scale import Scale
from pullback.data.schema import Schema, as_labels, as_rows, positions
from pullback.defense import Defense
from pullback.defense.classifier import Classifier, needs_fitting
from pullback.evaluation import suite
from pullback.evaluation.result import Evaluation
from pullback.evaluation.rules import Rules
from pullback.evaluation.scorecard import Scorecard
from pullback.evaluation.search import Search
from pullback.evaluation.threat import Threat
from pullback.evaluation.victims import BareVictim, GuardedVictim, Victim
from pullback.manifolds.base import make_generator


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
            schema = model.schema if isinstance(model, Classifier) else Schema.infer(X)
            cells = schema.cells(X).detach()
            classifier = model if isinstance(model, Classifier) else _wrap(model, schema, cells, y)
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
        search = Search(victim, threat, truth, make_generator(random_state, cells.device), effort)

        certified = None
        if defense is not None and own_units and defense.manifold_.certifies:
            # An L-infinity ball fits inside the L2 ball through its corners.
            needed = threat.epsilon * (1 if order == 2 else math.sqrt(len(schema.numeric)))
            certified = Scorecard(defense.certify(X), _named(truth, classes)).certified(needed)
        proved = truth.new_tensor(np.zeros(len(y)) if certified is None else certified).bool()
        signs = []
        if threat.epsilon > 0 and threat.movable.any():
            signs = suite.attack(search, proved, progress or (lambda done: None))
        return _conclude(search, classes, certified, signs, started)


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


def _wrap(model: Any, schema: Schema, cells: Tensor, y: np.ndarray) -> Classifier:
    """Find out what a bare model returns, although the test rows may lack some classes."""
    classes, sample = np.unique(y), cells[:256]
    if getattr(model, "classes_", None) is not None:
        classes = np.sort(np.asarray(model.classes_))
    elif len(classes) == 1 and classes[0] in (-1, 0, 1):
        classes = np.array([min(int(classes[0]), 0), 1])
    classifier = Classifier.probe(model, schema, sample, classes)
    if (
        classifier.output == "probabilities"
        and len(classifier.classes) == 2
        and not hasattr(model, "predict")
    ):
        # A few logits can lie in [0, 1] by chance, but not those of rows much further out.
        wide = sample.repeat(3, 1)
        wide[: 2 * len(sample), schema.numeric] = torch.cat([9 * sample + 1, -9 * sample - 1])[
            :, schema.numeric
        ]
        classifier = Classifier.probe(model, schema, wide, classes)
    return classifier


def _conclude(
    search: Search,
    classes: np.ndarray,
    certified: np.ndarray | None,
    signs: list[str],
    started: float,
) -> Evaluation:
    """Recheck the rows as the user will get them: budget, rules, and a fresh verdict."""
    threat, everyone = search.threat, search.everyone
    cells = threat.schema.cells(threat.as_rows(everyone, search.worst)).to(threat.cells.device)
    moved = threat.allows(everyone, cells) & (threat.change(everyone, cells) != 0).any(1)
    clean_label, was_flagged = search.verdicts(threat.cells)
    # One draw decides each row of a random model, so that more attempts cannot add up its errors.
    label, flagged = clean_label.clone(), was_flagged.clone()
    if moved.any():
        label[moved], flagged[moved] = search.verdicts(cells[moved])
    right, wrong = clean_label == search.truth, label != search.truth
    cells = cells.where((moved & wrong)[:, None], threat.cells)
    marks = right, was_flagged, wrong, wrong & ~flagged
    was_right, flags, fooled, broken = (part.cpu().numpy() for part in marks)
    if certified is not None and (broken & certified).any():
        raise RuntimeError(
            f"row {np.flatnonzero(broken & certified)[0]} was broken inside its certificate. "
            "This is a fault in pullback; please report it."
        )
    return Evaluation(
        epsilon=threat.epsilon,
        norm=threat.norm,
        right=was_right,
        robust=(was_right | (search.draws > 1)) & ~flags & ~broken,
        broken=broken,
        wrong=fooled,
        flagged=flags if isinstance(search.victim, GuardedVictim) else None,
        certified=certified,
        adversarial=threat.as_rows(everyone, cells),
        change=threat.change(everyone, cells).cpu().numpy(),
        label=_named(label, classes),
        found_by=np.where(fooled, search.found_by, ""),
        queries=search.queries,
        seconds=time.perf_counter() - started,
        masked_gradients=signs,
        schema=threat.schema,
    )


def _named(index: Tensor, classes: np.ndarray) -> np.ndarray:
    """Return the classes at `index`, with None for -1."""
    return np.array([*classes.tolist(), None], dtype=object)[index.cpu().numpy()]
