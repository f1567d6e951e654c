"""Name the columns of a later file that has no header, and may lack the label or others."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np
import pyarrow as pa

from pullback.core.reading import Training
from pullback.core.schema import UNSEEN, positions
from pullback.files import numbers

_MOST_LAYOUTS = 200


def line_up(
    rows: list[list[str]], width: int, training: Training, target: int | str | None
) -> list[str]:
    """Name `width` columns, of which `rows` are a sample.

    `target` is the label's position from 0, or its name, if the file must hold it.
    """
    used = training.names
    assert used is not None
    label = target if isinstance(target, str) else training.reading.target or _unused(used)
    columns = training.reading.columns or _assumed(used, width, label)
    if isinstance(target, int):
        others = [name for name in columns if name != label]
        layouts = _layouts(others, set(used), width - 1)
        layouts = [[*names[:target], label, *names[target:]] for names in layouts]
    else:
        used = [*used, target] if target else used
        layouts = _layouts(columns, set(used), width)
    # Layouts that differ only in columns that are not read are one.
    layouts = list({tuple(map(names.index, used)): names for names in layouts}.values())
    if len(layouts) > 1:
        fits = np.array([_fit(rows, names, training) for names in layouts])
        if fits.max() > 0.8 and (fits > 0.5).sum() == 1:
            layouts = [layouts[fits.argmax()]]
    if len(layouts) != 1:
        problem = "it is not clear which are absent" if layouts else "they do not line up"
        raise ValueError(
            f"has no header and {width} columns, where training had {len(columns)} and used "
            f"{len(training.schema.names or ())}, so {problem}; add a header, or keep every column."
        )
    return layouts[0]


def _unused(names: list[str]) -> str:
    return next(name for n in range(len(names) + 1) if (name := "label" + "_" * n) not in names)


def _assumed(used: list[str], width: int, label: str) -> list[str]:
    """Stand in for the training file, if none was recorded: its columns, and then the label."""
    if all(name.isdecimal() for name in used) and used == sorted(used, key=int):
        first, last = min(int(used[0]), 1), int(used[-1])
        if last < 2 * width:  # the names are positions, so any between them were there too
            used = [str(i) for i in range(first, last + 1)]
    return used if label in used else [*used, label]


def _layouts(columns: list[str], needed: set[str], width: int) -> list[list[str]]:
    """List the ways of leaving out columns that are not `needed`, until `width` remain."""
    spare, absent = [name for name in columns if name not in needed], len(columns) - width
    if absent < 0 or not needed <= set(columns) or math.comb(len(spare), absent) > _MOST_LAYOUTS:
        return []
    return [[n for n in columns if n not in out] for out in combinations(spare, absent)]


def _fit(rows: list[list[str]], names: list[str], training: Training) -> float:
    """Return the least share, over the columns, of cells that are like training's."""
    least, at = 1.0, {name: i for i, name in enumerate(names)}
    for column, name in enumerate(training.names or ()):
        cells = pa.array([row[at[name]].strip() for row in rows], pa.string())
        cells = cells.filter(~numbers.is_gap(cells))
        if column in training.schema.categories:
            known = training.schema.categories[column]
            like = np.array(positions(cells.to_pylist(), known)) != UNSEEN
        else:
            low, high = training.low[column], training.high[column]
            values = np.array([numbers.parse(cells, mark)[0] for mark in ".,"])
            within = np.abs(values - (low + high) / 2) <= 0.6 * (high - low)
            like = (within & ((values % 1 == 0) | ~training.whole[column])).any(0)
        least = min(least, like.mean()) if len(like) else least
    return least
