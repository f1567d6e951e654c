"""The ONNX graph answers as the defence does."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import pullback as pb
from pullback.deployment.onnx import export


def agrees(defense, feed, X, path):
    export(defense, path)
    onnx.checker.check_model(path, full_check=True)
    label, radius, flagged, distance = onnxruntime.InferenceSession(path).run(None, feed)
    ours = defense.certify(X)
    np.testing.assert_array_equal(label, ours.label)
    np.testing.assert_array_equal(flagged, ours.flagged)
    np.testing.assert_allclose(distance, ours.distance, rtol=1e-9)
    assert (radius <= ours.radius).all()
    np.testing.assert_allclose(radius, ours.radius, rtol=1e-3, atol=1e-4)
    assert 0 < flagged.mean() < 1
    assert (radius > 0).mean() > 0.5


def test_numbers(digits, digits_defense, tmp_path):
    X = digits[2].copy()
    X[0], X[1, 3], X[2, 5], X[3] = np.nan, np.inf, np.nan, 1e6
    agrees(digits_defense, {"X": X}, X, tmp_path / "d.onnx")


@pytest.mark.parametrize("dimension", [0, 3])
def test_images_are_clipped_alike(digits, dimension, tmp_path):
    atlas = pb.manifolds.Atlas(dimension=dimension, steps=60)
    defense = pb.Defense(manifold=atlas, epsilon=0.5, random_state=0)
    defense.fit(digits[0].reshape(-1, 1, 8, 8), digits[1] > 4)
    X = digits[2].reshape(-1, 1, 8, 8) + 0.2 * np.random.default_rng(0).normal(size=(497, 1, 8, 8))
    agrees(defense, {"X": X}, X, tmp_path / "d.onnx")


def test_raw_columns_with_text_gaps_and_a_heavy_tail(quick, mixed, tmp_path):
    X, y = mixed
    X = X.rename(columns={"legs": "distance"}).assign(coat=X["coat"].mask(X.index % 9 == 0))
    defense = quick().fit(X, y)
    X.loc[1:4, "coat"], X.loc[5, "weight"] = ["bald", "SOFT", "Rough", None], np.nan
    feed = {name: X[[name]].to_numpy(float) for name in X if name != "coat"}
    feed |= {"coat": X[["coat"]].fillna("").to_numpy(object), "distance_in": feed.pop("distance")}
    agrees(defense, feed, X, tmp_path / "d.onnx")


@pytest.mark.filterwarnings("ignore:the estimator")
@pytest.mark.parametrize("estimator", [None, LogisticRegression(), lambda X: X[:, 0]])
def test_the_command_never_drops_an_estimator(run, quick, moons, tmp_path, estimator):
    quick(estimator).fit(*moons).save(tmp_path / "d")
    code, _, errors = run("export", tmp_path / "d", "--out", tmp_path / "d.onnx")
    assert (code == 0) == (tmp_path / "d.onnx").exists() == (estimator is None)
    assert code == 0 or "cannot be exported" in errors


def test_only_an_atlas(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)))
    defense = pb.Defense(manifold=pb.manifolds.Curves("moons")).fit(X, X[0] > 0)
    with pytest.raises(ValueError, match="only an Atlas"):
        export(defense, tmp_path / "d.onnx")
