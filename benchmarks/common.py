"""Data, timing and printing for the benchmarks."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from pullback.files.labelled import Labelled
from pullback.files.reader import Reader
from pullback.manifolds.base import make_generator, starting_epsilon

EPSILONS = {"pendigits": 1.0, "satimage": 0.8, "letter": 0.8, "spambase": 1.8}


def arguments(description, threads=1, data=True, **options):
    """Parse --data, --threads and the given `options`, and set torch's thread count."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--threads", type=int, default=threads)
    for name, settings in options.items():
        parser.add_argument(f"--{name}", **settings)
    parsed = parser.parse_args()
    torch.set_num_threads(parsed.threads)
    threadpool_limits(parsed.threads)  # the peers get as many
    return parsed


@dataclass
class Table:
    """A numeric table in its own units, with labels from 0."""

    name: str
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    epsilon: float | None

    @classmethod
    def named(cls, data, name):
        folder = data / "tables"
        if (folder / f"{name}.csv.gz").exists():
            return cls.from_file(folder / f"{name}.csv.gz")
        return cls._of(
            name, *(read(folder / f"{name}_{part}.csv.gz") for part in ("train", "test"))
        )

    @classmethod
    def from_file(cls, path):
        return cls._of(path.name.split(".")[0], *read(path).split(0.25, seed=0))

    @classmethod
    def _of(cls, name, train, test):
        classes, y = np.unique(train.y, return_inverse=True)
        X, X_test = train.X.to_numpy(float), test.X.to_numpy(float)
        table = cls(name, X, y, X_test, np.searchsorted(classes, test.y), EPSILONS.get(name))
        if table.epsilon is None:
            x = table.standardised(X).double()
            table.epsilon = round(starting_epsilon(x, torch.tensor(y), make_generator(0)), 2)
        return table

    def standardised(self, X):
        spread = self.X.std(0)
        return torch.tensor((X - self.X.mean(0)) / np.where(spread > 0, spread, 1)).float()


def read(path):
    return Labelled.read(path, Reader(target="last", part="train"))


def timed(function, *args, repeats=1, **kwargs):
    """Return the result, and the least time in seconds over `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - start)
    return result, min(times)


def show(rows, digits=1):
    """Print dictionaries with the same keys as a Markdown table, each as soon as it comes."""
    for number, row in enumerate(rows):
        cells = [f"{v:,.{digits}f}" if isinstance(v, float) else str(v) for v in row.values()]
        for line in [cells] if number else [row, ["---"] * len(row), cells]:
            print("| " + " | ".join(line) + " |", flush=True)
    print(flush=True)
