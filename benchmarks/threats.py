"""What a defence proves against real attackers, beside the remedies that a user would try."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from baselines import train_mlp
from common import arguments, read, show, timed
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import pullback as pb
from pullback.core.schema import take

RATE = 0.01
PHISHING = {"padding": {}, "both_ways": {}, "any_two": {"norm": 0, "epsilon": 2}}


def parts(options, name, seed=0):
    """Return the training and test rows; a table of one file is split 3:1."""
    folder = options.data / "tables"
    if (folder / f"{name}.csv.gz").exists():
        return read(folder / f"{name}.csv.gz").split(0.25, seed)
    return [read(folder / f"{name}_{part}.csv.gz") for part in ("train", "test")]


def rules_of(options, name):
    return pb.Rules.read(options.data / "rules" / f"{name}.toml")


def trees(X, y, **settings):
    words = X.select_dtypes(exclude="number").columns
    kinds = {name: X[name].astype("category").dtype for name in words}
    model = HistGradientBoostingClassifier(random_state=0, **settings).fit(X.astype(kinds), y)
    known = lambda Z: {n: Z[n].where(Z[n].isin(t.categories)).astype(t) for n, t in kinds.items()}  # noqa: E731
    return lambda Z: model.decision_function(Z[X.columns].assign(**known(Z)))


def proved(defense, X, y):
    """Mark the rows that are right, and those that are proved to stay so, whatever their flags."""
    result = defense.certify(X)
    right = result.label == y
    return right, right & (result.radius >= defense.epsilon_)


def attack_gap(defense, X, y, n=200):
    """Return the points by which our attack leaves more of n rows than are proved."""
    rows = np.random.default_rng(0).permutation(len(y))[:n]
    result = pb.evaluate(defense, take(X, rows), y[rows], random_state=0)
    return 100 * (
        result.accuracy_ignoring_flags - proved(defense, take(X, rows), y[rows])[1].mean()
    )


def url(options):
    (train, test), rules = parts(options, "url"), rules_of(options, "url")
    scale = {name: high - low or 1 for name, (low, high) in rules.bounds.items()}
    for weight in None, {1: 1.3}:
        defense = pb.Defense(
            rules=rules, epsilon=0.5, scale=scale, class_weight=weight, random_state=0
        )
        seconds = timed(defense.fit, train.X, train.y)[1]
        (right, holds), is_phishing = proved(defense, test.X, test.y), test.y == 1
        yield {
            "class_weight": weight,
            "Clean": 100 * right.mean(),
            "Certified recall": 100 * holds[is_phishing].mean(),
            "Mean": 50 * (right.mean() + holds[is_phishing].mean()),
            "Gap to the attack": attack_gap(defense, test.X[is_phishing], test.y[is_phishing]),
            "Fit, s": seconds,
        }


def at_rate(train, test, rules, positive, seed, **threat):
    """Give every method the false positive rate that the defence has on the test rows."""
    defense = pb.Defense(rules=rules, false_positive_rate=RATE, random_state=seed, **threat)
    seconds = timed(defense.fit, train.X, train.y)[1]
    (right, holds), is_positive = proved(defense, test.X, test.y), test.y == positive
    rate, mutable = 1 - right[~is_positive].mean(), list(rules.mutable or rules.max_change)

    def recall(score):
        return 100 * (score[is_positive] > np.quantile(score[~is_positive], 1 - rate)).mean()

    rising = all(isinstance(v, list) and not v[0] for v in (rules.max_change or {0: 0}).values())
    y = train.y == positive
    monotone = rising and trees(train.X, y, monotonic_cst=dict.fromkeys(mutable, 1))(test.X)
    return {
        "False positives": 100 * rate,
        "Certified recall": 100 * holds[is_positive].mean(),
        "Trees without those columns": recall(trees(train.X.drop(columns=mutable), y)(test.X)),
        "Monotone trees": recall(monotone) if rising else np.nan,
        "Gap to the attack": attack_gap(defense, test.X[is_positive], test.y[is_positive], 100),
        "Fit, s": seconds,
    }


def recall(options):
    for name, threat in PHISHING.items():
        rules = rules_of(options, f"phishing_{name}")
        runs = [
            at_rate(*parts(options, "phishing", s), rules, "phishing", s, **threat)
            for s in range(options.splits)
        ]
        yield {"Threat": f"phishing, {name}", **pd.DataFrame(runs).mean()}
    yield {
        "Threat": "nsl_kdd",
        **at_rate(*parts(options, "nsl_kdd"), rules_of(options, "nsl_kdd"), "attack", 0),
    }


def images(options, name, classes):
    with np.load(options.data / f"{name}.npz") as file:
        for part in "train", "test":
            kept = np.isin(file[f"y_{part}"], classes)
            yield from (file[f"x_{part}"][kept] / 255, file[f"y_{part}"][kept])


def box(options, cases=None):
    def table(name):
        return [part for rows in parts(options, name) for part in (rows.X, rows.y)]

    cases = cases or {
        "cod-rna": (table("cod_rna"), 0.025),
        "breast cancer": (table("breast_cancer"), 0.3),
        "MNIST, 2 against 6": (images(options, "mnist", [2, 6]), 0.3),
        "sandal against sneaker": (images(options, "fashion_mnist", [5, 7]), 0.1),
    }
    for name, ((X, y, X_test, y_test), epsilon) in cases.items():
        defense = pb.Defense(epsilon=epsilon, norm="inf", scale=None, random_state=0)
        seconds = timed(defense.set_params(rules=pb.Rules(bounds=(0, 1))).fit, X, y)[1]
        right, holds = proved(defense, X_test, y_test)
        yield {
            "Data, epsilon": f"{name}, {epsilon}",
            "Clean": 100 * right.mean(),
            "Certified": 100 * holds.mean(),
            "Gap to the attack": attack_gap(defense, X_test, y_test, 100),
            "Fit, s": seconds,
        }


def mnist(options):
    X, y, X_test, y_test = images(options, "mnist", range(10))
    return box(options, {"MNIST": ((X, y, X_test[::5], y_test[::5]), 0.3)})


def plain(options):
    tables = {name: parts(options, name) for name in ("credit", "spambase", "phishing")}
    paths = options.files or [options.data / "as-published" / "adult.data"]
    tables = ({} if options.files else tables) | {
        p.name.split(".")[0]: read(p).split(0.25, 0) for p in paths
    }
    for name, (train, test) in tables.items():
        defense, seconds = timed(pb.Defense(random_state=0).fit, train.X, train.y)
        y, (right, holds) = test.y == defense.classes_[1], proved(defense, test.X, test.y)
        shares = defense.predict_proba(test.X)
        yield {
            "Table": name,
            "Certifier": defense.certifier_,
            "Epsilon": f"{defense.epsilon_:.2g}",
            "AUC": 100 * roc_auc_score(y, defense.decision_function(test.X)),
            "Boosted trees' AUC": 100 * roc_auc_score(y, trees(train.X, train.y)(test.X)),
            "Clean": 100 * right.mean(),
            "Mean confidence": 100 * shares.max(1).mean(),
            "Certified": 100 * holds.mean(),
            "Fit, s": seconds,
        }


def veritas_rate(train, test, rules):
    """Return the attacked rows a second that Veritas decides for a default XGBoost, in 2 s each."""
    import veritas
    import xgboost

    model = xgboost.XGBClassifier(n_jobs=1).fit(train.X.to_numpy(), train.y == "phishing")
    ensemble = veritas.get_addtree(model, silent=True)
    limits = np.array([np.broadcast_to(rules.max_change.get(name, 0), 2) for name in train.X])
    rows, start = test.X[test.y == "phishing"].to_numpy()[:300], time.perf_counter()
    for count, row in enumerate(rows, 1):
        low, high = (
            np.float32(row + way * end) for way, end in zip((-1, 1), limits.T, strict=True)
        )
        config = veritas.Config(veritas.HeuristicType.MIN_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
        ends = zip(low.tolist(), np.nextafter(high, np.inf).tolist(), strict=True)
        config.get_search(ensemble, [veritas.Interval(*pair) for pair in ends]).step_for(2.0, 100)
        if time.perf_counter() > start + 20:
            rows = rows[:count]
            break
    return len(rows) / (time.perf_counter() - start)


def speed(options):
    train, test = parts(options, "phishing")
    x = torch.tensor(((train.X - train.X.mean()) / (train.X.std() + 1e-9)).to_numpy()).float()
    mlp = timed(train_mlp, x, torch.tensor(train.y == "phishing").long(), 0.5, 0)[1]
    for name in "padding", "both_ways":
        rules = rules_of(options, f"phishing_{name}")

        def measure(X, y, X_test, rules):
            defense, fit = timed(pb.Defense(rules=rules, random_state=0).fit, X, y)
            return fit, timed(defense.certify, X_test, repeats=2)[1]

        fit, certify = measure(train.X, train.y, test.X, rules)
        tall = [pd.concat([X] * 10, ignore_index=True) for X in (train.X, test.X)]
        wide = [
            pd.concat([X.add_suffix(f"_{i}") for i in range(10)], axis=1) for X in (train.X, test.X)
        ]
        limits = {f"{name}_{i}": v for name, v in rules.max_change.items() for i in range(10)}
        taller = measure(tall[0], np.tile(train.y, 10), tall[1], rules)
        wider = measure(
            wide[0], train.y, wide[1], pb.Rules(max_change=limits, attacked=rules.attacked)
        )
        yield {
            "Threat": name,
            "Fit, times the MLP's speed": mlp / fit,
            "Certify, rows a second": round(len(test.y) / certify),
            "Times Veritas": len(test.y) / certify / veritas_rate(train, test, rules),
            "Ten times the rows: fit, certify": f"{taller[0] / fit:.1f}, {taller[1] / certify:.1f}",
            "Ten times the columns": f"{wider[0] / fit:.1f}, {wider[1] / certify:.1f}",
        }


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (url, recall, box, mnist, plain, speed)}
    options = arguments(
        __doc__,
        parts={"nargs": "+", "choices": PARTS, "default": list(PARTS)},
        splits={"type": int, "default": 5},
        files={"type": Path, "nargs": "*", "help": "other tables of two classes, for 'plain'"},
    )
    for part in options.parts:
        show(PARTS[part](options))
