"""Count what a defence gets right, and proves, on labelled rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pullback.defense import Certificate


@dataclass(frozen=True, eq=False)
class Scorecard:
    """A defence's certificate for test rows, beside their true labels `y`.

    `attacked` marks the rows that the attacker holds. The others are scored as they stand.
    """

    certificate: Certificate
    y: np.ndarray
    attacked: np.ndarray | bool = True

    @property
    def right(self) -> np.ndarray:
        """Mark the rows with the right label, whatever their flags."""
        return np.asarray(self.certificate.label.astype(object) == self.y.astype(object))

    def certified(self, epsilon: float) -> np.ndarray:
        """Mark the rows that are right, not flagged, and have a radius of at least `epsilon`."""
        holds = (self.certificate.radius >= epsilon) | np.logical_not(self.attacked)
        return self.right & ~self.certificate.flagged & holds

    def flag_rates(self) -> dict[str, float]:
        """Return the share of rows flagged for each cause, and for any."""
        causes = "far", "disputed", "unreadable", "flagged"
        return {cause: float(getattr(self.certificate, cause).mean()) for cause in causes}
