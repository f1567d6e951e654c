"""What every figure shares, and the audit's plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from pullback.core.atomic import replacing
from pullback.topology import Audit


def panels(rows: int, columns: int, size: float = 3.2) -> tuple[Figure, Any]:
    """Make a figure and a two-dimensional array of axes, without pyplot's global state."""
    figure = Figure(figsize=(size * columns, size * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save(figure: Figure, path: Path) -> None:
    """Write atomically, in the format that the suffix names."""
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=100)


def scatter_classes(axes: Axes, points: Any, labels: Any, **style: Any) -> None:
    """Draw points with a colour for each class."""
    codes = np.unique(np.asarray(labels), return_inverse=True)[1]
    style = {"s": 3, "linewidths": 0, **style}
    x, y = np.asarray(points).T
    axes.scatter(x, y, c=codes % 10, cmap="tab10", vmin=-0.5, vmax=9.5, **style)
    axes.set_aspect("equal", adjustable="datalim")


def audit_figure(audit: Audit) -> Figure:
    """Draw the data beside the generated points, in the plane or on two principal components."""
    rows, samples = audit.rows, audit.samples
    if rows.shape[1] > 2:
        view = PCA(2, random_state=0).fit(rows)
        rows, samples = view.transform(rows), view.transform(samples)
    elif rows.shape[1] == 1:
        rows, samples = (np.pad(part, ((0, 0), (0, 1))) for part in (rows, samples))
    figure, ((left, right),) = panels(1, 2, 4.5)
    scatter_classes(left, rows, audit.labels)
    left.set_title("Data" + (", two principal components" if audit.rows.shape[1] > 2 else ""))
    for name, marks, colour, size in [
        ("on the data", ~audit.off_data, "0.7", 2),
        ("off the data", audit.off_data & ~audit.bridging, "tab:orange", 6),
        ("between classes", audit.bridging, "tab:red", 10),
    ]:
        right.scatter(
            *samples[marks].T, c=colour, s=size, linewidths=0, label=f"{name} ({marks.sum():,})"
        )
    # A few wild samples must not shrink the data to a dot.
    low, high = rows.min(0), rows.max(0)
    low, high = low - (high - low) / 4 - 1e-9, high + (high - low) / 4 + 1e-9
    for axes in (left, right):
        axes.set_aspect("equal" if audit.rows.shape[1] > 1 else "auto", adjustable="box")
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    right.set_title("Generated points")
    figure.legend(loc="outside lower center", ncols=3, markerscale=3, frameon=False)
    return figure
