"""Repeat an experiment over paired seeds, and summarise it."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch


def run_all(function: Callable[..., Any], tasks: Sequence[tuple], jobs: int = 1) -> Iterator[Any]:
    """Yield ``function(*task)`` in order, from `jobs` processes of one thread if above 1."""
    if jobs == 1:
        yield from (function(*task) for task in tasks)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(function, *zip(*tasks, strict=True))


def spread(values: Any, style: str = ".1f") -> str:
    """Format a mean and a sample standard deviation.

    Examples
    --------
    >>> spread([1, 2, 3]), spread([4], "+.2f")
    ('2.0 ± 1.0', '+4.00')
    """
    mean = format(np.mean(values), style)
    return f"{mean} ± {np.std(values, ddof=1):{style.lstrip('+')}}" if len(values) > 1 else mean


def paired_rows(results: dict[str, np.ndarray], baseline: str, compared: int) -> list[list[str]]:
    """Tabulate arrays shaped (n_seeds, n_figures), with the first figures' paired changes."""
    rows = []
    for name, figures in results.items():
        changes = (figures - results[baseline]).T[:compared]
        paired = ["" if name == baseline else spread(change, "+.1f") for change in changes]
        rows.append([name, *map(spread, figures.T), *paired])
    return rows
