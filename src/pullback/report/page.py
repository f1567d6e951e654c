"""One offline HTML page of an evaluation."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pullback import topology
from pullback.data.atomic import replacing
from pullback.data.labelled import Labelled
from pullback.data.schema import Schema
from pullback.evaluation.contest import Attacked, headline, verdicts
from pullback.report.plots import audit_figure, panels

_EXAMPLES = 4
_COLUMNS = 10


def write(path: Path, contest: list[Attacked], rows: Labelled) -> None:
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
        details=[_details(entry) for entry in contest],
        audit=audit,
        audit_picture=audit and _picture(audit_figure(audit)),
    )
    with replacing(path) as file:
        file.write(page.encode())


def curve_figure(contest: list[Attacked]) -> Figure:
    """Draw attacked and certified accuracy against the budget."""
    figure, ((axes,),) = panels(1, 1)
    figure.set_size_inches(7.5, 3.6)
    for entry in contest:
        budgets, robust, certified = entry.curve()
        colour = "tab:orange" if entry.defense is None else "tab:blue"
        axes.plot(budgets, 100 * np.array(robust), "o-", c=colour, label=f"{entry.name}, attacked")
        if None not in certified:
            style = {"c": "black", "label": f"{entry.name}, certified"}
            axes.plot(budgets, 100 * np.array(certified), "x--", **style)
    axes.axvline(contest[0].result.epsilon, c="0.8", zorder=0)
    axes.set(xlabel=f"L{contest[0].result.norm:g} budget", ylabel="Accuracy, %", ylim=(-3, 103))
    axes.legend(frameon=False)
    return figure


def _picture(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _details(entry: Attacked) -> dict[str, Any]:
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
            "cells": [
                [schema.name(column), f"{before[row, column]:.6g}", f"{after[row, column]:.6g}"]
                for column in np.argsort(-np.abs(result.change[row]))[:5]
                if result.change[row, column]
            ],
        }
        for row in fooled[:: max(len(fooled) // _EXAMPLES, 1)][:_EXAMPLES]
    ]
    columns = [(schema.name(column), shares[column]) for column in top]
    return {"name": entry.name, "fooled": len(fooled), "columns": columns, "examples": examples}


def _numbers(schema: Schema, rows: Any) -> np.ndarray:
    return schema.cells(rows).detach().cpu().numpy()
