"""The first paper's experiments: Table 2, and the figures."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pullback.core.atomic import replacing
from pullback.experiments import topology_figures
from pullback.experiments.study import Study
from pullback.manifolds.curves import NAMED


def table_rows(results: dict[str, dict[str, dict[str, Any]]]) -> list[list[str]]:
    """Lay Table 2 out with a row for each method, after a header."""
    methods = next(iter(results.values()))
    cells = [
        [m, *(f"{r[m]['mean']:.3f} ({r[m]['std']:.3f})" for r in results.values())] for m in methods
    ]
    return [["Method", *results], *cells]


def reproduce(
    out: Path,
    steps: int,
    resolution: int,
    seed: int,
    progress: Callable[[float], None],
    default_steps: int | None = None,
) -> list[list[str]]:
    """Write Table 2 and Figures 2 to 8 into `out`, and return the table."""
    out.mkdir(parents=True, exist_ok=True)
    studies = []
    for name in NAMED:
        studies.append(Study.run(name, steps, seed, default_steps))
        progress(0.2 * len(studies))
    results = {study.name: study.summary() for study in studies}
    header, *rows = table = table_rows(results)
    lines = ("| " + " | ".join(row) + " |\n" for row in [header, ["---"] * len(header), *rows])
    record = {"steps": steps, "seed": seed, "projection_error": results}
    for file_name, text in (
        ("table2.json", json.dumps(record, indent=2)),
        ("table2.md", "".join(lines)),
    ):
        with replacing(out / file_name) as file:
            file.write(text.encode())
    topology_figures.draw_all(
        out, studies, steps, resolution, seed, lambda d: progress(0.6 + 0.4 * d)
    )
    return table
