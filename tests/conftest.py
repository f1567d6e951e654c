import os

import art  # noqa: F401  its first import writes a file, on which parallel test runners would race
import ndonnx
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, make_moons
from sklearn.ensemble import HistGradientBoostingClassifier  # noqa: F401  it loads its OpenMP
from threadpoolctl import threadpool_limits

import pullback as pb
from pullback.cli import main

# The arrays are small, and spinning threads slow a busy machine manyfold.
torch.set_num_threads(1)
threadpool_limits(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def quick():
    """Make a defence with a short schedule, for tests that are not about accuracy."""

    def make(estimator=None, **settings):
        settings = {"manifold": pb.manifolds.Atlas(steps=150), "random_state": 0, **settings}
        return pb.Defense(estimator, **settings)

    return make


@pytest.fixture(scope="session")
def moons():
    return make_moons(600, noise=0.06, random_state=0)


@pytest.fixture(scope="session")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:1300] / 16, y[:1300], X[1300:] / 16, y[1300:]


@pytest.fixture(scope="session")
def digits_defense(digits):
    return pb.Defense(epsilon=0.5, scale=None, random_state=0).fit(*digits[:2])


@pytest.fixture
def mixed():
    """A table with numbers, levels, text, gaps, a constant and a heavy tail."""
    rng = np.random.default_rng(0)
    y = rng.choice(["cat", "dog"], 400)
    dog = y == "dog"
    X = pd.DataFrame(
        {
            "weight": (rng.normal(4, 1, 400) + 8 * dog).round(3),
            "toys": rng.integers(0, 3, 400),
            "coat": np.where(rng.random(400) < 0.2 + 0.6 * dog, "rough", "soft"),
            "age": np.where(rng.random(400) < 0.1, np.nan, rng.uniform(1, 15, 400).round(2)),
            "legs": 4.0,
            "steps": np.exp(rng.normal(4, 3, 400)).round(),
        }
    )
    return X, y


@pytest.fixture
def run(capsys):
    """Run the command in this process, and return its exit code, output and errors."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def on_kind():
    """Call a function of NumPy arrays as they are, as tensors, or through an ONNX graph."""

    def call(kind, function, *given):
        if kind != "onnx":
            with np.errstate(all="ignore"):
                found = function(*(map(torch.tensor, given) if kind == "torch" else given))
            return [np.asarray(part) for part in found]
        inputs = {
            f"in{i}": ndonnx.argument(
                shape=("n", *x.shape[1:]), dtype=ndonnx.from_numpy_dtype(x.dtype)
            )
            for i, x in enumerate(given)
        }
        outputs = {f"out{i}": part for i, part in enumerate(function(*inputs.values()))}
        session = onnxruntime.InferenceSession(ndonnx.build(inputs, outputs).SerializeToString())
        return session.run(None, dict(zip(inputs, given, strict=True)))

    return call
