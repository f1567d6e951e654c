"""Scatter plots of embeddings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from pullback.report.terminal import plain

_MAX_CLASSES = 10


def _text(value: Any) -> str:
    """Keep a user's text short, and out of matplotlib's formula parser."""
    return plain(value).plain[:40].replace("$", r"\$")


def scatter(points: np.ndarray, colours: pd.Series | None, title: str) -> Figure:
    """Plot the first two coordinates, with a colour bar for numbers and a legend for classes."""
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    axes = figure.subplots()
    x, y = points[:, 0], points[:, 1] if points.shape[1] > 1 else np.zeros(len(points))
    style: dict[str, Any] = {"s": float(np.clip(20_000 / len(x), 2, 20)), "linewidths": 0}
    if colours is None:
        axes.scatter(x, y, **style)
    elif colours.dtype.kind in "iuf" and colours.nunique() > _MAX_CLASSES:
        shades = colormaps["viridis"].with_extremes(bad="lightgrey")
        values = colours.to_numpy(float, na_value=np.nan)
        dots = axes.scatter(x, y, c=values, cmap=shades, plotnonfinite=True, **style)
        figure.colorbar(dots, label=_text(colours.name))
    else:
        common = sorted(colours.value_counts().index[:_MAX_CLASSES], key=str)
        groups = [(name, f"C{i}", colours.isin([name])) for i, name in enumerate(common)]
        if not colours.isin(common).all():
            groups.insert(0, ("(other)", "lightgrey", ~colours.isin(common)))
        marks = [axes.scatter(x[rows], y[rows], color=c, **style) for _, c, rows in groups]
        names = [_text(name) for name, _, _ in groups]
        figure.legend(marks, names, title=_text(colours.name), loc="outside right upper")
    axes.set_aspect("equal", "datalim")
    axes.set_title(_text(title))
    return figure


def grid(panels: Mapping[str, Sequence[np.ndarray]], colours: np.ndarray, title: str) -> Figure:
    """Plot a column for each name in `panels`, and a row for each of its embeddings."""
    n_rows = max(map(len, panels.values()))
    figure = Figure(figsize=(1.5 * len(panels), 1.3 * n_rows + 0.8), layout="constrained")
    cells = figure.subplots(n_rows, len(panels), squeeze=False)
    shades = "tab10" if colours.dtype.kind == "i" else "viridis"
    for column, (name, embeddings) in zip(cells.T, panels.items(), strict=True):
        column[0].set_title(name.replace(", ", ",\n"), fontsize=9)
        for axes, points in zip(column, embeddings, strict=True):
            axes.scatter(points[:, 0], points[:, 1], c=colours, cmap=shades, s=3, linewidths=0)
            axes.set(xticks=[], yticks=[])
            axes.set_aspect("equal", "datalim")
    for seed, axes in enumerate(cells[:, 0]):
        axes.set_ylabel(f"Seed {seed}", fontsize=9)
    figure.suptitle(title)
    return figure
