"""What all attacks share: the rows still standing, and the one check that breaks a row."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pullback.evaluation.attacks.moves import Moves
from pullback.evaluation.attacks.victims import Lens, Scores, Victim

_DRAWS = 8  # of a random model, for each score
_BLOCK_CELLS = 1 << 22


class Search:
    """The worst input found so far for each row.

    Attributes
    ----------
    harm : Tensor of shape (n_rows,)
        0 while a row is right, 1 once it was wrong but flagged, and 2 once wrong and not flagged.
        For a random model it is the mean over draws.
    worst : the cells that did that harm
    found_by : the name of the attack that found them
    """

    def __init__(
        self, victim: Victim, moves: Moves, y: Tensor, generator: torch.Generator, effort: float
    ) -> None:
        self.victim, self.moves, self.generator, self.effort = victim, moves, generator, effort
        # A label that the model lacks is always wrong; class 0 stands in for it in the scores.
        self.truth, self.y = y.where(y >= 0, -2), y.clamp(min=0)
        self.everyone = torch.arange(len(y), device=y.device)
        sample = moves.cells[self.everyone.repeat(1 + 200 // len(y))[:200]]
        first, second = (victim.whole(sample).logits[-1] for _ in range(2))
        self.draws = 1 if torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True) else _DRAWS
        self.queries, self.attack = 2 * len(sample), "none"
        self.worst, self.found_by = moves.cells.clone(), np.full(len(y), "", dtype=object)
        self.harm = self.assess(self.everyone, self.worst, self.draws)
        self.found_by[(self.harm > 0).cpu().numpy()] = "already wrong"

    def steps(self, usual: int) -> int:
        """Scale a number of steps by the effort that was asked for."""
        return max(1, round(usual * self.effort))

    def standing(self, rows: Tensor | None = None, until: float = 2) -> Tensor:
        """Select the rows that have come to less harm than `until`."""
        rows = self.everyone if rows is None else rows
        return rows[self.harm[rows] < until]

    def batches(self, rows: Tensor, candidates: int = 1) -> Iterator[Tensor]:
        """Cut `rows` so that each batch's candidates take bounded memory."""
        size = max(1, min(_BLOCK_CELLS // self.worst.shape[1], 1 << 15) // candidates)
        return iter(rows.split(size) if len(rows) else ())

    def noise(self, *shape: int) -> Tensor:
        """Draw standard normal changes."""
        shape = *shape, self.worst.shape[1]
        return torch.randn(shape, generator=self.generator, device=self.y.device).double()

    def uniform(self, *shape: int) -> Tensor:
        """Draw numbers from 0 to 1."""
        return torch.rand(shape, generator=self.generator, device=self.y.device).double()

    def look(self, lens: Lens, cells: Tensor) -> Scores:
        """Query scores, averaged over the draws of a random model."""
        self.queries += len(cells) * self.draws
        if self.draws == 1:
            return lens(cells)
        drawn = [lens(cells) for _ in range(self.draws)]
        parts = zip(*(scores.logits for scores in drawn), strict=True)
        return Scores([torch.stack(part).clamp(min=-700).mean(0) for part in parts], drawn[0].room)

    def verdicts(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Query the real model's labels and flags."""
        self.queries += len(cells)
        parts = self.batches(torch.arange(len(cells), device=cells.device))
        labels, flags = zip(*(self.victim.verdict(cells[part]) for part in parts), strict=True)
        return torch.cat(labels), torch.cat(flags)

    def assess(self, rows: Tensor, cells: Tensor, draws: int = 1) -> Tensor:
        """Return the harm that `cells` do on the real model, whatever the budget."""
        harm = cells.new_zeros(len(rows))
        for _ in range(draws if len(rows) else 0):
            label, flagged = self.verdicts(cells)
            harm += (label != self.truth[rows]) * (2.0 - flagged.double())
        return harm / draws

    @torch.no_grad()
    def submit(self, rows: Tensor, change: Tensor) -> None:
        """Check one change for each of the distinct `rows`, and keep those that do more harm."""
        if len(rows):
            self.submit_cells(rows, self.moves.record(rows, self.moves.project(rows, change)))

    @torch.no_grad()
    def submit_cells(self, rows: Tensor, cells: Tensor) -> None:
        """Do the same with finished cells."""
        allowed = self.moves.allows(rows, cells)
        rows, cells = rows[allowed], cells[allowed]
        harm = self.assess(rows, cells, 1 if self.draws == 1 else 2 * self.draws)
        worse = harm > self.harm[rows]
        rows = rows[worse]
        self.harm[rows], self.worst[rows] = harm[worse], cells[worse]
        self.found_by[rows.cpu().numpy()] = self.attack
