"""Compare the topology of data with that of a generator's samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.base import clone
from sklearn.utils import check_consistent_length

from pullback.inputs import as_rows
from pullback.topology.betti import Betti, betti_numbers
from pullback.topology.clouds import as_cloud, neighbours, subsample
from pullback.topology.theorem import Separation, estimate_separation

_DRAWS = 10_000
_MAX_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Audit:
    """How generated points differ from the data.

    Attributes
    ----------
    data, generated : the Betti numbers of each class; a class with no generated point is (0, 0)
    separation : Theorem 1, as estimated from the data, with the gap between the classes
    rows, labels : the data that was looked at
    samples : the generated points
    off_data : bool for each sample: further from the data than its rows are from each other
    bridging : bool for each sample: off the data, and in the middle of a gap between two classes
    bridged : more samples bridge than the data's own stray rows can explain (Corollary 1)
    """

    data: dict[Any, Betti]
    generated: dict[Any, Betti]
    separation: Separation
    rows: np.ndarray
    labels: np.ndarray
    samples: np.ndarray
    off_data: np.ndarray
    bridging: np.ndarray
    bridged: bool

    @property
    def sparse(self) -> list[Any]:
        """The classes whose rows are too sparse to tell their topology."""
        return [label for label, betti in self.data.items() if betti.sparse]

    @property
    def mismatched(self) -> list[Any]:
        """The classes whose generated points have other Betti numbers than their rows."""
        return [
            c for c, betti in self.data.items() if not betti.sparse and betti != self.generated[c]
        ]

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """Return a header, and a row of Betti numbers for each class."""
        rows = [
            [
                label,
                betti.n_used,
                *(("?", "?") if betti.sparse else betti),
                *(("?", "?") if betti.sparse else self.generated[label]),
            ]
            for label, betti in self.data.items()
        ]
        return [
            "Class",
            "Rows used",
            "Pieces",
            "Loops",
            "Generated pieces",
            "Generated loops",
        ], rows

    def findings(self) -> list[str]:
        """Say what was found, a sentence for each point."""
        theorem = self.separation
        outcome = f"needs {2 * theorem.delta:.3g}, so it {'holds' if theorem.holds else 'fails'}"
        lines = [
            f"The gap between classes is about {theorem.distance:.3g}, and Theorem 1 "
            + ("cannot be checked on so few rows." if self.sparse else f"{outcome}."),
            f"{self.off_data.sum():,} of {len(self.samples):,} generated points lie off the data.",
            f"{self.bridging.sum():,} of them form a bridge between classes."
            if self.bridged
            else "No bridge between classes was found.",
        ]
        if self.mismatched:
            lines.append(f"The topology differs in class {', '.join(map(str, self.mismatched))}.")
        if self.sparse:
            which = (
                "every class"
                if len(self.sparse) == len(self.data)
                else f"class {', '.join(map(str, self.sparse))}"
            )
            lines.append(f"The data is too sparse to tell the topology of {which}.")
        return lines


def audit(X: Any, y: Any, samples: Any) -> Audit:
    """Compare labelled rows with a manifold, or with rows from any generator.

    Parameters
    ----------
    X, y : numeric rows shaped (n_rows, ...), and their labels
    samples : generated rows, a manifold, or a defence
        An unfitted manifold is fitted to X, and a defence's is compared in its own units.
        Each generated point is counted in the class of its nearest row.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> X, y = make_moons(1000, noise=0.05, random_state=0)
    >>> audit(X, y, make_moons(1000, noise=0.05, random_state=1)[0]).bridged
    False
    >>> audit(X, y, (X + X[::-1]) / 2).bridged
    True
    """
    check_consistent_length(X, y)
    labels, samples = np.asarray(y), getattr(samples, "manifold_", samples)
    to_vectors = getattr(samples, "to_vectors_", None)
    rows = as_cloud(X if to_vectors is None else to_vectors(as_rows(X)))
    if hasattr(samples, "load_state"):
        if not hasattr(samples, "epsilon_"):
            samples = clone(samples).fit(
                rows, np.unique(labels, return_inverse=True)[1], random_state=0
            )
        samples = samples.sample(_DRAWS, torch.Generator(samples.device).manual_seed(0))[0]
    samples = as_cloud(samples)
    if samples.shape[1] != rows.shape[1]:
        raise ValueError(f"the samples have {samples.shape[1]} columns, and X has {rows.shape[1]}.")
    # A repeated row is its own nearest neighbour, which would make every sample look far.
    distinct = np.unique(rows, axis=0, return_index=True)[1]
    distinct = distinct[subsample(len(distinct), _MAX_ROWS)]
    if len(distinct) < 2:
        raise ValueError("X needs at least two different rows.")
    rows, labels = rows[distinct], labels[distinct]

    spacing, beside = (part[:, 0] for part in neighbours(rows, 1))
    limit = float(np.quantile(spacing, 0.99))
    distance, nearest = (part[:, 0] for part in neighbours(rows, 1, samples))
    off_data = distance > limit
    bridging = np.zeros_like(off_data)
    bridging[off_data] = _between(rows, labels, samples[off_data], nearest[off_data])
    strays = np.flatnonzero(spacing > limit)
    own = _between(rows, labels, rows[strays], beside[strays]).sum()
    chance = binomtest(int(bridging.sum()), len(samples), min((own + 1) / len(rows), 1), "greater")

    classes = np.unique(labels).tolist()
    theorem = estimate_separation(rows, labels)
    # Compare like with like: as many points as the data has, and no thinner than its noise.
    blurred = samples + 0.7 * theorem.sigma * np.random.default_rng(0).normal(size=samples.shape)
    generated = {label: blurred[labels[nearest] == label] for label in classes}
    generated = {c: g[subsample(len(g), int((labels == c).sum()))] for c, g in generated.items()}
    return Audit(
        data={label: betti_numbers(rows[labels == label]) for label in classes},
        generated={c: betti_numbers(g) if len(g) else Betti((0, 0)) for c, g in generated.items()},
        separation=theorem,
        rows=rows,
        labels=labels,
        samples=samples,
        off_data=off_data,
        bridging=bridging,
        bridged=bool(chance.pvalue < 1e-3),
    )


def _between(
    rows: np.ndarray, labels: np.ndarray, points: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """Mark the points near the middle of the way from their `nearest` row to another class."""
    between = np.zeros(len(points), dtype=bool)
    for label in np.unique(labels[nearest]):
        others, group = rows[labels != label], labels[nearest] == label
        if len(others):
            far, index = (part[:, 0] for part in neighbours(others, 1, points[group]))
            home = rows[nearest[group]]
            near, span = (
                np.linalg.norm(end - home, axis=1) for end in (points[group], others[index])
            )
            between[group] = (near + far < 1.15 * span) & (near > 0.25 * span)
    return between
