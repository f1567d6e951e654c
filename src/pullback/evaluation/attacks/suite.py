"""Run the attacks, cheapest first, on the rows that are still standing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pullback.core.mixture import Mixture
from pullback.evaluation.attacks import ascent, blackbox, columns
from pullback.evaluation.attacks.search import Search
from pullback.evaluation.attacks.surrogate import distil
from pullback.evaluation.attacks.victims import BareVictim, GuardedVictim, Lens

_PILOT = 16  # rows on which the costly searches check that the gradients missed nothing
_POOL = 3000
_FLAT = 0.2  # share of rows with a zero gradient, past which gradients are not trusted


def attack(search: Search, certified: Tensor, progress: Callable[[float], None]) -> list[str]:
    """Attack every row, and return any signs of masked gradients.

    `certified` rows meet the gradient attacks, as a check on the proof, but no costly search.
    """
    moves, victim, signs = search.moves, search.victim, list[str]()
    if moves.norm > 0 and moves.movable.any():
        signs = _by_degrees(search, certified, progress)
    is_stepped = isinstance(victim, GuardedVictim) and isinstance(victim.guard.certifier, Mixture)
    if moves.norm < 2 or moves.threat.is_relative or moves.switching.any() or is_stepped:
        search.attack = "column search"
        columns.climb(search, victim.whole, search.standing(search.everyone[~certified]))
    return signs


def _by_degrees(search: Search, certified: Tensor, progress: Callable[[float], None]) -> list[str]:
    """Run the attacks that move numbers continuously."""
    victim, lenses = search.victim, search.victim.lenses()
    flat = {name: _flat_share(search, view.lens) for name, view in lenses.items()}
    for name, view in lenses.items():
        if flat[name] < 1 and flat.get(view.needs, 0) < 1:
            _follow(search, name, view.lens, search.standing(), view.targets)
    progress(0.3)

    signs = []
    if search.draws > 1:
        signs.append("The model is random, so scores and gradients were averaged over draws.")
    if isinstance(victim, BareVictim):
        if _FLAT < flat["PGD"] <= 1:
            signs.append(f"Masked gradients: the gradient is zero at {flat['PGD']:.0%} of rows.")
        elif flat["PGD"] > 1 and isinstance(victim.classifier.model, torch.nn.Module):
            signs.append("Masked gradients: the module's output is cut off from its input.")
    rows, pool = search.standing(search.everyone[~certified]), _pool(search)
    trusted = max(flat.values()) <= _FLAT and search.draws == 1 and not search.moves.is_rugged
    if trusted and len(rows):
        order = torch.randperm(len(rows), generator=search.generator, device=rows.device)
        pilot, rows = rows[order[:_PILOT]], rows[order[_PILOT:]]
        _without_gradients(search, pilot, pool)
        missed = len(pilot) - len(search.standing(pilot))
        if missed > 1:
            signs.append(
                f"Masked gradients: searches without them broke {missed} of {len(pilot)} sampled "
                "rows that gradient attacks had left."
            )
        trusted = not missed
    progress(0.4)
    if not trusted:
        _without_gradients(search, rows, pool)
        # A defence's manifold already served as its surrogate.
        if len(rows := search.standing(rows)) and isinstance(victim, BareVictim):
            _follow(search, "transfer from a surrogate", distil(search, rows), rows, targets=3)
    progress(0.9)
    if isinstance(victim, GuardedVictim) and victim.guard.classifier is not None:
        search.attack = "score search"  # for a wrong label, even if it is flagged
        for batch in search.batches(search.standing(until=1), blackbox.BROOD):
            blackbox.evolve(search, victim.label_only, batch, search.steps(25), until=1)
    return signs


def _flat_share(search: Search, lens: Lens) -> float:
    """Return the share of rows at which `lens` has a zero gradient, or 2 if it has none at all."""
    rows = search.everyone[:200]
    cells = search.moves.cells[rows]
    try:
        with torch.enable_grad():
            scores = lens(cells.clone().requires_grad_())
    except RuntimeError:  # as when a module converts its input to NumPy
        return 2
    if not scores.logits[0].requires_grad:
        return 2
    gradients = ascent.autograd(search, lens)(rows, torch.zeros_like(cells), None)[1]
    return float((gradients[:, 0] == 0).all(1).double().mean())


def _follow(search: Search, name: str, lens: Lens, rows: Tensor, targets: int) -> None:
    slopes = ascent.autograd(search, lens)
    for batch in search.batches(rows, 8 * search.draws):
        search.attack = "FGSM" if name == "PGD" else name
        ascent.ascend(search, slopes, batch, 1)
        search.attack = name
        if len(batch := search.standing(batch)):
            ascent.targeted(search, lens, slopes, batch, targets, steps=12, restarts=2)


def _pool(search: Search) -> tuple[Tensor, Tensor]:
    """Gather cells to head for, with their labels: other rows, and a defence's own manifold."""
    order = torch.randperm(len(search.y), generator=search.generator, device=search.y.device)
    cells = search.moves.cells[order[:_POOL]]
    if isinstance(search.victim, GuardedVictim):
        guard = search.victim.guard
        cells = torch.cat(
            [cells, guard.codec.decode(search.victim.manifold.sample(_POOL, search.generator)[0])]
        )
    return cells, search.verdicts(cells)[0].clamp(min=0)


def _without_gradients(search: Search, rows: Tensor, pool: tuple[Tensor, Tensor]) -> None:
    lens, moves = search.victim.whole, search.moves
    search.attack = "score search"
    for batch in search.batches(rows, blackbox.BROOD):
        blackbox.evolve(search, lens, batch, search.steps(60))
    for batch in search.batches(search.standing(rows), 4 * blackbox.BROOD):
        search.attack = "search along the manifold"
        starts = blackbox.towards(search, batch, *pool)
        far = 10 * moves.epsilon * moves.steepest(search.noise(len(batch), 4))
        live = search.harm[batch] < 2
        search.attack = "finite differences"
        if live.any():
            ascent.targeted(search, lens, ascent.differences(search, lens), batch[live], 3, 6, 0)
        live = search.harm[batch] < 2
        search.attack = "label-only search"
        if live.any():
            blackbox.walk(search, batch[live], torch.cat([starts, far], 1)[live], search.steps(16))
