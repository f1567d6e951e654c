"""One offline HTML page of an evaluation."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from pullback import topology
from pullback.core.arrays import on_device
from pullback.core.atomic import replacing
from pullback.core.channels import channel_axis
from pullback.core.schema import Schema, take
from pullback.defense import Defense
from pullback.evaluation.contest import Contestant, headline, verdicts
from pullback.files.labelled import Labelled
from pullback.report.plots import audit_figure, panels

_EXAMPLES = 4
_COLUMNS = 10


def write(path: Path, contest: list[Contestant], rows: Labelled) -> None:
    """Write the page. A defence's manifold is audited against `rows`."""
    defense = contest[-1].defense
    audit = None if defense is None else topology.audit(rows.X, rows.y, defense)
    templates = Environment(
        loader=PackageLoader("pullback", "report"), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html").render(
        headline=headline(contest),
        verdicts=verdicts(contest),
        curve=_picture(curve_figure(contest)),
        details=[_details(entry, defense) for entry in contest],
        audit=audit,
        audit_picture=audit and _picture(audit_figure(audit)),
    )
    with replacing(path) as file:
        file.write(page.encode())


def curve_figure(contest: list[Contestant]) -> Figure:
    """Draw attacked and certified accuracy against the budget."""
    figure, ((axes,),) = panels(1, 1)
    figure.set_size_inches(7.5, 3.6)
    for entry in contest:
        budgets, robust, certified = entry.curve()
        colour = "tab:orange" if entry.defense is None else "tab:blue"
        axes.plot(budgets, 100 * np.array(robust), "o-", c=colour, label=f"{entry.name}, attacked")
        if certified is not None:
            style = {"c": "black", "label": f"{entry.name}, certified"}
            axes.plot(budgets, 100 * np.array(certified), "x--", **style)
    axes.axvline(contest[0].result.epsilon, c="0.8", zorder=0)
    axes.set(xlabel=contest[0].result.budget, ylabel="Accuracy, %", ylim=(-3, 103))
    axes.legend(frameon=False)
    return figure


def _picture(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return _address(buffer)


def _address(buffer: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _images(entry: Contestant, row: int, defense: Defense | None) -> dict[str, str]:
    """Draw a row, the input that fooled the model, and where the defence pulls that back to."""
    schema, attacked = entry.result.schema, take(entry.result.adversarial, [row])
    forms = {"Original": take(entry.rows.X, [row]), "Attacked": attacked}
    if defense is not None:
        forms["Pulled back"] = defense.transform(attacked)
    everything = _numbers(schema, entry.rows.X)
    low, high = np.nanmin(everything), np.nanmax(everything)
    pictures = {}
    for name, rows in forms.items():
        shades = np.nan_to_num((_numbers(schema, rows) - low) / ((high - low) or 1)).clip(0, 1)
        pixels = (255 * shades).round().astype(np.uint8).reshape(schema.shape).squeeze()
        if channel_axis(pixels.shape) == 0:
            pixels = np.moveaxis(pixels, 0, 2)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
        pictures[name] = _address(buffer)
    return pictures


def _is_image(shape: list[int]) -> bool:
    sides = [size for size in shape if size > 1]
    return len(sides) == 2 or (len(sides) == 3 and min(sides[0], sides[2]) <= 4)


def _details(entry: Contestant, defense: Defense | None) -> dict[str, Any]:
    """Gather the columns that the attack leaned on, and a few of the rows that it fooled."""
    result, schema = entry.result, entry.result.schema
    fooled = np.flatnonzero(result.right & result.wrong & result.change.any(1))
    effort = result.change[fooled] ** 2
    shares = (effort / effort.sum(1, keepdims=True)).sum(0) / max(len(fooled), 1)
    top = [column for column in np.argsort(-shares)[:_COLUMNS] if shares[column] > 0]
    before, after = (_numbers(schema, rows) for rows in (entry.rows.X, result.adversarial))
    examples = [
        {
            "truth": entry.rows.y[row],
            "label": result.label[row],
            "flagged": not result.broken[row],
            "attack": result.found_by[row],
            "changed": int((result.change[row] != 0).sum()),
            "images": _images(entry, row, defense) if _is_image(schema.shape) else {},
            "cells": [
                [schema.name(column), f"{before[row, column]:.6g}", f"{after[row, column]:.6g}"]
                for column in np.argsort(-np.abs(result.change[row]))[:5]
                if result.change[row, column]
            ],
        }
        for row in fooled[:: max(len(fooled) // _EXAMPLES, 1)][:_EXAMPLES]
    ]
    columns = [] if _is_image(schema.shape) else [(schema.name(c), shares[c]) for c in top]
    return {"name": entry.name, "fooled": len(fooled), "columns": columns, "examples": examples}


def _numbers(schema: Schema, rows: Any) -> np.ndarray:
    return on_device(schema.cells(rows), None)
