"""Certified accuracy and speed on tables, beside adversarial training and smoothing."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from baselines import smoothing_votes, survives_pgd, survives_targeted_pgd, train_mlp
from common import EPSILONS, Table, arguments, show, timed

import pullback as pb
from pullback.evaluation.scorecard import Scorecard


def measure(table, seed):
    x, x_test = table.standardised(table.X), table.standardised(table.X_test)
    y, y_test = torch.tensor(table.y), torch.tensor(table.y_test)
    mlp, mlp_time = timed(train_mlp, x, y, table.epsilon, seed)
    _, smoothing_time = timed(smoothing_votes, mlp, x_test[:10], table.epsilon, repeats=3)

    defense = pb.Defense(epsilon=table.epsilon, scale="standard", random_state=seed)
    _, fit_time = timed(defense.fit, table.X, table.y)
    card = Scorecard(defense.certify(table.X_test), table.y_test)
    stream = np.resize(table.X_test, (5000, x.shape[1]))
    _, certify_time = timed(defense.certify, stream, repeats=5)
    return {
        "MLP clean": 100 * (mlp(x_test).argmax(1) == y_test).numpy().mean(),
        "MLP under PGD": 100 * survives_pgd(mlp, x_test, y_test, table.epsilon).numpy().mean(),
        "MLP under targeted PGD": 100
        * survives_targeted_pgd(mlp, x_test, y_test, table.epsilon).numpy().mean(),
        "Atlas clean": 100 * card.right.mean(),
        "Atlas certified": 100 * card.certified(table.epsilon).mean(),
        "Constant": 100 * (table.y_test == np.bincount(table.y).argmax()).mean(),
        "MLP fit, s": mlp_time,
        "Atlas fit, s": fit_time,
        "Certify, times smoothing": round(smoothing_time / 10 / (certify_time / len(stream))),
    }


if __name__ == "__main__":
    options = arguments(
        __doc__,
        seeds={"type": int, "default": 3},
        files={"type": Path, "nargs": "*", "help": "other numeric tables, with the label last"},
    )
    tables = [Table.from_file(path) for path in options.files or ()]
    tables = tables or [Table.named(options.data, name) for name in EPSILONS]
    means = {
        f"{table.name}, {table.epsilon}": pd.DataFrame(
            [measure(table, seed) for seed in range(options.seeds)]
        ).mean()
        for table in tables
    }
    means["Mean"] = pd.DataFrame(means).mean(axis=1)
    show([{"Table, epsilon": name, **row} for name, row in means.items()])
