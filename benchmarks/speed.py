"""Time every feature through each interface, on one row, a usual input and ten times that."""

import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from baselines import smoothing_votes, survives_targeted_pgd, train_mlp
from common import arguments, show
from ripser import ripser
from sklearn.datasets import make_circles
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsClassifier

import pullback as pb
from pullback.deployment.onnx import export
from pullback.training import project_simplex

# The usual number of rows, the columns and the classes.
SHAPES = {
    "tiny": (30, 8, 2),
    "tall": (50_000, 16, 5),
    "wide": (2000, 768, 10),
    "classes": (4000, 32, 200),
}


def curved_classes(n, width, n_classes):
    """Draw each class from a bent sheet of 6 dimensions, with noise in every column."""
    rng, hidden = np.random.default_rng(0), min(width, 32)
    centres, sheets = rng.normal(size=(n_classes, hidden)), rng.normal(size=(n_classes, 6, hidden))
    mixing = np.linalg.qr(rng.normal(size=(width, hidden)))[0].T * (width / hidden) ** 0.5
    y, places = np.arange(n) % n_classes, rng.normal(size=(n, 6))
    X = np.empty((n, hidden))
    for label in range(n_classes):
        X[y == label] = 0.6 * centres[label] + np.sin(0.4 * places[y == label] @ sheets[label])
    return X @ mixing + 0.2 * rng.normal(size=(n, width)), y


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(function):
    """Return the least seconds of as many calls as fit in 0.3 s, and the peak of added MB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets Linux's record of the peak
    before, times, own_peak = memory("VmRSS"), [], None
    while sum(times) < 0.3:
        start = time.perf_counter()
        own_peak = function()
        times.append(time.perf_counter() - start)
    return min(times), own_peak if isinstance(own_peak, Peak) else memory("VmHWM") - before


class Peak(float):
    """The MB that another process held."""


def python(code, *words):
    """Run a new interpreter, which reports its own peak, since rusage counts its parent's too."""
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); "
    command = [sys.executable, "-c", report + code, *map(str, words)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return Peak(int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) / 1024)


def command(*words):
    return python("from pullback.cli import main; main()", *words)


class Case:
    """One shape's rows, with the defence and the peers fitted when they are first needed.

    Each feature takes a number of rows, and returns our call and the peer's.
    """

    def __init__(self, name, folder):
        self.usual, width, n_classes = SHAPES[name]
        self.folder, most = folder, 10 * self.usual
        X, y = curved_classes(2 * most, width, n_classes)
        self.X, self.y, self.new, self.new_y = X[:most], y[:most], X[most:], y[most:]

    @cached_property
    def defense(self):
        return pb.Defense(random_state=0).fit(self.X[: self.usual], self.y[: self.usual])

    @cached_property
    def mlp(self):
        return self._train_mlp(self.usual)

    def _train_mlp(self, n):
        x, y = self._scaled(self.X[:n]), torch.tensor(self.y[:n])
        return train_mlp(x, y, self.defense.epsilon_, 0)

    def _scaled(self, X):
        return self.defense.scale_.apply(torch.tensor(X)).float()

    @cached_property
    def neighbour(self):
        return KNeighborsClassifier(1).fit(self.X[: self.usual], self.y[: self.usual])

    def _file(self, X, suffix, y=None):
        table = pd.DataFrame(X.round(5)).add_prefix("c")
        table, path = table if y is None else table.assign(y=y), self.folder / f"rows.{suffix}"
        table.to_csv(path, index=False) if suffix == "csv" else table.to_parquet(path)
        return path

    def fit(self, n):
        """PGD training of an MLP"""
        return (
            lambda: pb.Defense(random_state=0).fit(self.X[:n], self.y[:n]),
            lambda: setattr(self, "mlp", self._train_mlp(n)),
        )

    def predict(self, n):
        """1-nearest-neighbour"""
        defense, neighbour = self.defense, self.neighbour
        return lambda: defense.predict(self.new[:n]), lambda: neighbour.predict(self.new[:n])

    def predict_proba(self, n):
        """1-nearest-neighbour"""
        defense, neighbour, X = self.defense, self.neighbour, self.new[:n]
        return lambda: defense.predict_proba(X), lambda: neighbour.predict_proba(X)

    def transform(self, n):
        """1-nearest-neighbour"""
        defense, neighbour = self.defense, self.neighbour
        return lambda: defense.transform(self.new[:n]), lambda: neighbour.kneighbors(self.new[:n])

    def certify(self, n):
        """Smoothing, scaled from one row"""
        defense, mlp, row = self.defense, self.mlp, self._scaled(self.new[:1])
        each = measure(lambda: smoothing_votes(mlp, row, defense.epsilon_))[0]
        return lambda: defense.certify(self.new[:n]), n * each

    def module(self, n):
        """The MLP's forward pass"""
        module, mlp, x = self.defense.as_module(), self.mlp, torch.tensor(self.new[:n]).float()
        return torch.no_grad()(lambda: module(x)), torch.no_grad()(lambda: mlp(x))

    def onnx(self, n):
        """Our certify"""
        export(self.defense, self.folder / "d.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(self.folder / "d.onnx", options)
        batches = np.array_split(self.new[:n], -(-n // 256))
        return (
            lambda: [session.run(None, {"X": batch}) for batch in batches],
            lambda: self.defense.certify(self.new[:n]),
        )

    def evaluate(self, n):
        """Targeted PGD on the module"""
        defense, X, y = self.defense, self.new[:n], self.new_y[:n]
        module, scaled = defense.as_module(), self._scaled(X)

        def in_units(x):
            return module(defense.scale_.invert(x.double()))

        return (
            lambda: pb.evaluate(defense, X, y, random_state=0),
            lambda: survives_targeted_pgd(in_units, scaled, torch.tensor(y), defense.epsilon_),
        )

    def _predict_file(self, n, suffix):
        self.defense.save(saved := self.folder / "d")
        path, out = self._file(self.new[:n], suffix), self.folder / "out.csv"
        pd.to_pickle(self.neighbour, model := self.folder / "neighbour")
        script = (
            f"import pandas as pd; X = pd.read_{suffix}('{path}').to_numpy(); "
            f"pd.DataFrame(pd.read_pickle('{model}').predict(X)).to_csv('{out}')"
        )
        return lambda: command("predict", saved, path, "--out", out), lambda: python(script)

    def predict_csv(self, n):
        """A script of pandas and 1-NN"""
        return self._predict_file(n, "csv")

    def predict_parquet(self, n):
        """A script of pandas and 1-NN"""
        return self._predict_file(n, "parquet")

    def harden(self, n):
        """None"""
        path = self._file(self.X[:n], "csv", self.y[:n])
        return lambda: command("harden", path, "--target", "y", "--out", self.folder / "d"), None

    def audit(self, n):
        """None"""
        defense = self.defense
        return lambda: pb.topology.audit(self.X[:n], self.y[:n], defense), None

    def embed(self, n):
        """Isomap fitted to at most 2,000 rows"""
        return (
            lambda: pb.ParametricEmbedding(random_state=0).fit_transform(self.X[:n]),
            lambda: [
                isomap.transform(block)
                for isomap in [Isomap().fit(self.X[: min(n, 2000)])]
                for block in np.array_split(self.X[:n], -(-n // 5000))
            ],
        )

    def flow(self, n):
        """None"""
        defense = pb.Defense(manifold=pb.manifolds.Flow(), random_state=0)
        return lambda: setattr(self, "fitted_flow", defense.fit(self.X[:n], self.y[:n])), None

    @cached_property
    def fitted_flow(self):
        self.flow(min(self.usual, 1000))[0]()
        return self.fitted_flow

    def flow_predict(self, n):
        """None"""
        defense = self.fitted_flow
        return lambda: defense.predict(self.new[:n]), None


# For each feature: whether one row is a sensible input, and the most rows that are usual for it.
FEATURES = {
    **dict.fromkeys(["fit", "harden", "audit", "embed"], (False, None)),
    **dict.fromkeys(["predict", "predict_proba", "transform", "certify"], (True, None)),
    **dict.fromkeys(["module", "onnx", "predict_csv", "predict_parquet"], (True, None)),
    "evaluate": (True, 100),
    "flow": (False, 1000),
    "flow_predict": (True, 10),
}


def timings(case, feature):
    """Time one feature on a case. The peer runs beside it on the usual input."""
    takes_one, most = FEATURES[feature]
    usual, prepare = min(case.usual, most or case.usual), getattr(case, feature)
    one = f"{1000 * measure(prepare(1)[0])[0]:,.2f}" if takes_one else ""
    ours, peer = prepare(usual)
    seconds = measure(ours)[0]
    theirs = measure(peer)[0] if callable(peer) else peer
    more, peak = measure(prepare(10 * usual)[0])
    return {
        "Feature": feature,
        "One row, ms": one,
        "Usual, s": f"{seconds:.3g}",
        "Ten times, s": f"{more:.3g}",
        "Growth": more / seconds,
        "Peak, MB": f"{peak:,.0f}",
        "Times the peer's speed": f"{theirs / seconds:,.1f}" if theirs else "",
    }


def singles():
    """Time what has no size, or one peer of its own."""
    X, y = curved_classes(5000, 16, 2)
    defense, trees = (
        pb.Defense(random_state=0).fit(X, y),
        HistGradientBoostingClassifier().fit(X, y),
    )
    circles, v = (
        make_circles(2000, noise=0.05, factor=0.5, random_state=0)[0],
        torch.randn(10**5, 8),
    )
    pairs = {
        "certify, one row of 16 columns": (
            lambda: defense.certify(X[:1]),
            "boosted trees' predict",
            lambda: trees.predict(X[:1]),
        ),
        "--help": (lambda: command("--help"), "import torch", lambda: python("import torch")),
        "demo": (lambda: command("demo"), "", None),
        "betti_numbers, 2,000 points": (
            lambda: pb.topology.betti_numbers(circles),
            "ripser on them",
            lambda: ripser(circles),
        ),
        "project_simplex, 100,000 rows": (
            lambda: project_simplex(v),
            "sorting them",
            lambda: v.sort(),
        ),
    }
    for name, (ours, baseline, peer) in pairs.items():
        seconds, ratio = measure(ours)[0], ""
        if peer is not None:
            ratio = f"{measure(peer)[0] / seconds:.2f}"
        yield {
            "Feature": name,
            "Seconds": f"{seconds:.3g}",
            "Peer": baseline,
            "Times its speed": ratio,
        }


def stream(folder):
    """Run predict on ten million Parquet rows in one row group."""
    X, y = curved_classes(10_000_000, 16, 5)
    table = pd.DataFrame(X).add_prefix("c")
    pb.Defense(random_state=0).fit(table[:20_000], y[:20_000]).save(folder / "d")
    table.to_parquet(folder / "rows.parquet", row_group_size=len(table))
    del X, table
    words = "predict", folder / "d", folder / "rows.parquet", "--out", folder / "out.csv"
    seconds, peak = measure(lambda: command(*words))
    return {"Rows": f"{len(y):,}", "Seconds": seconds, "Peak, MB": float(peak)}


if __name__ == "__main__":
    parts = [*SHAPES, "singles", "stream"]
    options = arguments(
        __doc__,
        data=False,
        parts={"nargs": "+", "choices": parts, "default": parts},
        features={"nargs": "+", "choices": FEATURES, "default": FEATURES},
    )
    warnings.filterwarnings("ignore", module="sklearn|scipy")  # Isomap's, on classes that lie apart
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    for part in options.parts:
        print(f"{part}:\n")
        with tempfile.TemporaryDirectory() as folder:
            if part in SHAPES:
                case = Case(part, Path(folder))
                # On 768 columns a flow takes minutes.
                chosen = [f for f in options.features if part != "wide" or "flow" not in f]
                show(timings(case, feature) for feature in chosen)
            else:
                show(singles() if part == "singles" else [stream(Path(folder))])
