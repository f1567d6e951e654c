"""Figures 2 to 8 of the first paper."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.svm import SVC

from pullback.experiments.study import AWARE, DEFAULT, IGNORANT, LEVEL, SPECK, Study
from pullback.manifolds import Flow
from pullback.manifolds.base import make_generator
from pullback.manifolds.flow.paper import search_path
from pullback.report.plots import panels, save, scatter_classes
from pullback.topology import grid, region_betti, superlevel_set


def draw_all(
    out: Path,
    studies: list[Study],
    steps: int,
    resolution: int,
    seed: int,
    progress: Callable[[float], None],
) -> None:
    """Save each figure. The first study must be the moons."""
    figures: dict[str, Callable[[], Figure]] = {
        "figure2_manifolds": lambda: _manifolds(studies),
        "figure3_superlevel_sets": lambda: _superlevel_sets(studies),
        "figure4_search_paths": lambda: _search_paths(studies[0], seed),
        "figure5_decision_boundaries": lambda: _boundaries(studies, resolution),
        "figure6_extended_density": lambda: _extended_density(studies[0]),
        "figure7_misaligned_latent": lambda: _misaligned(studies[0], steps, seed),
        "figure8_error_histograms": lambda: _histograms(studies),
    }
    for done, (name, draw) in enumerate(figures.items(), 1):
        save(draw(), out / f"{name}.png")
        progress(done / len(figures))


def _image(axes: Axes, values: Any, window: np.ndarray, **style: Any) -> Any:
    (left, bottom), (right, top) = window[0, 0], window[-1, -1]
    values = np.asarray(values, dtype=float).reshape(window.shape[:2])
    return axes.imshow(values, origin="lower", extent=(left, right, bottom, top), **style)


def _region(axes: Axes, title: str, log_density: Callable[[Any], Any], window: np.ndarray) -> None:
    region = superlevel_set(log_density, LEVEL, window)
    _image(axes, region, window, cmap="Blues", vmax=1.3)
    axes.set_title(
        "{}\npieces: {}, loops: {}".format(title, *region_betti(region, SPECK)), fontsize=10
    )


def _latent(axes: Axes, flow: Flow) -> None:
    def log_density(z: np.ndarray) -> torch.Tensor:
        return flow.network_.latent_mixture_log_density(torch.tensor(z).float())

    title = f"Latent of {len(flow.labels_)} Gaussian(s)"
    _region(axes, title, log_density, grid([-4.5, -4.5], [4.5, 4.5]))


def _manifolds(studies: list[Study]) -> Figure:
    figure, (row,) = panels(1, len(studies))
    for axes, study in zip(row, studies, strict=True):
        scatter_classes(axes, *study.curves.nodes())
        axes.set_title(study.name)
    return figure


def _superlevel_sets(studies: list[Study]) -> Figure:
    figure, (top, *rows) = panels(4, len(studies))
    latents = studies[0].flows[IGNORANT], studies[0].flows[AWARE], studies[1].flows[AWARE]
    for axes, flow in zip(top, latents, strict=True):
        _latent(axes, flow)
    for row, title in zip(rows, (IGNORANT, AWARE, DEFAULT), strict=True):
        for axes, study in zip(row, studies, strict=True):
            _region(axes, title, study.flows[title].log_density, study.window())
    figure.suptitle(f"Where the density is at least {LEVEL}")
    return figure


def _search_paths(study: Study, seed: int) -> Figure:
    """Run many searches with the class-ignorant flow, and show the clearest of each outcome."""
    flow, (moved, origins) = study.flows[IGNORANT], study.curves.offset_points(100, 0.2, seed)
    component = torch.zeros(len(moved), dtype=torch.long)
    start = flow.network_.draw_latent(component, make_generator(seed))
    paths = torch.stack(
        [flow.decode(z, component) for z in search_path(flow, moved, start, component)]
    )
    along = study.curves.project(paths.flatten(0, 1))
    stray = along.distance.view(paths.shape[:2])
    error, travel = (paths[-1] - origins).norm(dim=1), (paths[-1] - paths[0]).norm(dim=1)
    same = study.curves.logits(paths[-1]).argmax(1) == study.curves.logits(origins).argmax(1)
    cases = {
        "A good start": (travel - 5 * error - 10 * stray.amax(0)).argmax(),
        "A bad start, on the other moon": (travel - 10 * same - 5 * stray.amax(0)).argmax(),
        "A search that ends off the manifold": (stray[-1] + 0.1 * travel).argmax(),
    }
    figure, (row,) = panels(1, 3, 3.8)
    for axes, (title, case) in zip(row, cases.items(), strict=True):
        axes.scatter(*study.X.T, c="0.85", s=3, linewidths=0)
        axes.scatter(*paths[:, case].T, c=range(len(paths)), cmap="cool", s=14, linewidths=0)
        axes.scatter(*moved[case], c="black", s=30)
        axes.set(title=title, aspect="equal")
    figure.suptitle("Searches for the black point, from cyan to magenta")
    return figure


def _boundaries(studies: list[Study], resolution: int) -> Figure:
    figure, rows = panels(len(studies), 5, 2.7)
    window = grid([-3, -3], [3, 3], resolution)
    points = torch.tensor(window.reshape(-1, 2))
    for row, study in zip(rows, studies, strict=True):
        svm = SVC(gamma=100).fit(study.X.numpy(), study.y.numpy())
        shown = {"SVM, gamma = 100": points, "Ideal INC": study.curves.project(points).points}
        for title, flow in study.flows.items():
            shown[title] = flow.project(points, starts=flow.n_classes_).points
        for axes, (title, pulled) in zip(row, shown.items(), strict=True):
            labels = svm.predict(pulled.nan_to_num().numpy())
            _image(axes, labels, window, cmap="tab10", vmin=-0.5, vmax=9.5, alpha=0.35)
            scatter_classes(axes, *study.curves.nodes(), s=2)
            axes.set_aspect("equal", adjustable="box")
            axes.set(title=title, xlim=(-3, 3), ylim=(-3, 3), xticks=[], yticks=[])
    return figure


def _extended_density(study: Study) -> Figure:
    figure, ((left, right),) = panels(1, 2, 4)
    scatter_classes(left, *study.curves.nodes())
    window = study.window()
    image = _image(right, study.curves.log_density(window.reshape(-1, 2)).exp(), window)
    figure.colorbar(image, shrink=0.6)
    left.set_title("The manifold")
    right.set_title(f"Its density under noise of {study.curves.noise}")
    return figure


def _misaligned(study: Study, steps: int, seed: int) -> Figure:
    flow = Flow(preset="paper", steps=steps, turn=math.pi / 2).fit(
        study.X, study.y, random_state=seed
    )
    figure, ((left, right),) = panels(1, 2, 4)
    _latent(left, flow)
    _region(right, f"{AWARE}, on that latent", flow.log_density, study.window())
    return figure


def _histograms(studies: list[Study]) -> Figure:
    figure, rows = panels(len(studies), 4, 2.7)
    for row, study in zip(rows, studies, strict=True):
        bins = np.linspace(0, float(torch.pdist(study.curves.nodes(100)[0]).max()), 41)
        for axes, title in zip(row, (IGNORANT, AWARE, DEFAULT, "Atlas"), strict=True):
            errors = study.errors[title]
            axes.hist(
                errors.clip(max=bins[-1]), bins, weights=np.full(len(errors), 1 / len(errors))
            )
            axes.set_title(f"{title}\n{study.name}, mean {errors.mean():.3f}", fontsize=10)
            axes.set_ylim(0, 1)
    figure.supxlabel("Projection error")
    figure.supylabel("Share of points")
    return figure
