"""One of the first paper's data sets, with every model fitted to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pullback.manifolds import Atlas, Curves, Flow, Manifold
from pullback.topology import audit, grid, region_betti, superlevel_set

LEVEL, RESOLUTION = 0.01, 300
SPECK = 25  # pixels; a filament thinner than the grid breaks up into such specks
IGNORANT, AWARE, DEFAULT = "Preset, class-ignorant", "Preset, class-aware", "Flow"


@dataclass(frozen=True, eq=False)
class Study:
    """One of the paper's data sets, and the models fitted to it."""

    name: str
    curves: Curves
    X: Tensor
    y: Tensor
    flows: dict[str, Flow]
    errors: dict[str, np.ndarray]

    @classmethod
    def run(cls, name: str, steps: int, seed: int, default_steps: int | None = None) -> Study:
        """Fit every model, and project points that are 0.2 off the curves (section 5.4)."""
        curves = Curves(name)
        X, y = curves.draw(1250, seed)  # 1,000 a class once a fifth is held out
        flows = {
            IGNORANT: Flow(class_aware=False, preset="paper", steps=steps),
            AWARE: Flow(preset="paper", steps=steps),
            DEFAULT: Flow(steps=default_steps),
        }
        models: dict[str, Manifold] = {
            "Ideal INC": curves,
            **flows,
            "Atlas": Atlas(steps=default_steps),
        }
        moved, origins = curves.offset_points(100, 0.2, seed + 1)
        points = {"Input left alone": moved}
        for title, model in models.items():
            points[title] = model.fit(X, y, random_state=seed).project(moved).points
        errors = {title: (found - origins).norm(dim=1).numpy() for title, found in points.items()}
        return cls(name, curves, X, y, flows, errors)

    def window(self) -> np.ndarray:
        """Return a grid that holds the data with room to spare."""
        return grid(self.X.amin(0).numpy() - 0.6, self.X.amax(0).numpy() + 0.6, RESOLUTION)

    def summary(self) -> dict[str, dict[str, Any]]:
        """Return each method's error, and each flow's topology."""
        rows: dict[str, dict[str, Any]] = {
            title: {"mean": float(errors.mean()), "std": float(errors.std())}
            for title, errors in self.errors.items()
        }
        for title, flow in self.flows.items():
            rows[title]["betti"] = region_betti(
                superlevel_set(flow.log_density, LEVEL, self.window()), SPECK
            )
            rows[title]["bridged"] = audit(self.X, self.y, flow).bridged
        return rows
