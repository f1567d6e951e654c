"""Attack one group of rows, and recheck what was found. It can run on another machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.core.arrays import on_device
from pullback.evaluation.attacks import suite
from pullback.evaluation.attacks.moves import Moves
from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.victims import GuardedVictim, Victim
from pullback.evaluation.result import Evaluation


class Group(NamedTuple):
    """Rows with their budget, their class indices, any proof for each, and their search's seed."""

    moves: Moves
    truth: Tensor
    certified: np.ndarray | None
    seed: int


def attack_group(
    model: tuple[Victim, np.ndarray],
    group: Group,
    effort: float,
    progress: Callable[[float], None] = lambda done: None,
) -> Evaluation:
    """Run the suite on a victim and its classes."""
    (victim, classes), (moves, truth, certified, seed) = model, group
    with torch.inference_mode(False), torch.no_grad():
        generator = torch.Generator(truth.device).manual_seed(seed % 2**64)
        search, signs = Search(victim, moves, truth, generator, effort), []
        proved = truth.new_tensor(np.zeros(len(truth)) if certified is None else certified).bool()
        if moves.epsilon > 0 and (moves.movable | moves.switching).any():
            signs = suite.attack(search, proved, progress)
        return _conclude(search, classes, certified, signs)


def _conclude(
    search: Search,
    classes: np.ndarray,
    certified: np.ndarray | None,
    signs: list[str],
) -> Evaluation:
    """Recheck the rows as the user will get them: budget, rules, and a fresh verdict."""
    moves, everyone = search.moves, search.everyone
    cells = on_device(moves.schema.cells(moves.as_rows(everyone, search.worst)), moves.cells.device)
    moved = moves.allows(everyone, cells) & (moves.change(everyone, cells) != 0).any(1)
    clean_label, was_flagged = search.verdicts(moves.cells)
    # One draw decides each row of a random model, so that more attempts cannot add up its errors.
    label, flagged = clean_label.clone(), was_flagged.clone()
    if moved.any():
        label[moved], flagged[moved] = search.verdicts(cells[moved])
    right, wrong = clean_label == search.truth, label != search.truth
    cells = cells.where((moved & wrong)[:, None], moves.cells)
    marks = right, was_flagged, wrong, wrong & ~flagged
    was_right, flags, fooled, broken = (part.cpu().numpy() for part in marks)
    return Evaluation(
        epsilon=moves.epsilon,
        norm=moves.norm,
        threat=moves.threat,
        attacked=moves.attacked,
        right=was_right,
        robust=(was_right | (search.draws > 1)) & ~flags & ~broken,
        broken=broken,
        wrong=fooled,
        flagged=flags if isinstance(search.victim, GuardedVictim) else None,
        certified=certified,
        adversarial=moves.as_rows(everyone, cells),
        change=moves.change(everyone, cells).cpu().numpy(),
        label=named(label, classes),
        found_by=np.where(fooled, search.found_by, ""),
        queries=search.queries,
        seconds=0.0,
        masked_gradients=signs,
        schema=moves.schema,
    )


def named(index: Tensor, classes: np.ndarray) -> np.ndarray:
    """Return the classes at `index`, with None for -1."""
    return np.array([*classes.tolist(), None], dtype=object)[index.cpu().numpy()]
