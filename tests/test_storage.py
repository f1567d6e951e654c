"""The saved file."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import pullback as pb
from pullback.core import archive
from pullback.models import estimators


def assert_same(first, second, X):
    for name, values in vars(first.certify(X)).items():
        np.testing.assert_array_equal(getattr(second.certify(X), name), values)
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))
    assert pd.DataFrame(first.transform(X)).equals(pd.DataFrame(second.transform(X)))


@pytest.fixture
def saved(quick, moons, tmp_path):
    quick().fit(*moons).save(tmp_path / "d.pullback")
    return tmp_path / "d.pullback"


@pytest.mark.parametrize(
    "model",
    [
        None,
        RandomForestClassifier(5),
        GradientBoostingClassifier(n_estimators=5),
        KNeighborsClassifier(),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
)
def test_round_trip(quick, moons, tmp_path, model):
    defense = quick(model, scale=[1, 2]).fit(*moons)
    defense.save(tmp_path / "d")
    assert_same(defense, pb.load(tmp_path / "d"), moons[0])


def test_round_trip_of_a_table_with_categories(quick, mixed, tmp_path):
    X, y = mixed[0].astype({"coat": "category"}), mixed[1]
    defense = quick(HistGradientBoostingClassifier(max_iter=5), purify=False).fit(X, y)
    defense.save(tmp_path / "d")
    assert_same(defense, pb.load(tmp_path / "d"), X)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (torch.nn.Linear(2, 2), "Linear"),
        (make_pipeline(FunctionTransformer(lambda X: X), LogisticRegression()), "Pipeline"),
    ],
)
def test_an_unsafe_estimator_is_named_and_passed_again(quick, moons, tmp_path, model, name):
    defense = quick(model).fit(*moons)
    with pytest.warns(UserWarning, match=f"{name} cannot be stored safely"):
        defense.save(tmp_path / "d")
    with pytest.raises(ValueError, match=f"{name} could not be stored safely"):
        pb.load(tmp_path / "d")
    assert_same(defense, pb.load(tmp_path / "d", estimator=defense.estimator_), moons[0])


def test_a_new_process_under_another_home_agrees(saved, moons, tmp_path):
    np.save(tmp_path / "X.npy", moons[0])
    code = (
        "import numpy as np, pullback as pb;"
        "np.save('r.npy', pb.load('d.pullback').certify(np.load('X.npy')).radius)"
    )
    environment = {**os.environ, "HOME": str(tmp_path / "elsewhere")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    expected = pb.load(saved).certify(moons[0]).radius
    np.testing.assert_allclose(np.load(tmp_path / "r.npy"), expected, atol=1e-12)


def test_other_files_are_refused_and_nothing_runs(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    whole = saved.read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"<html>404</html>", pickle.dumps(Marker())):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match=r"d\.pullback: is not a saved defence"):
            pb.load(saved)
    assert not (tmp_path / "ran").exists()


def test_mutated_files_are_refused_or_unchanged(saved, moons):
    whole, rng = saved.read_bytes(), np.random.default_rng(0)
    expected, refused = pb.load(saved).certify(moons[0]).radius, 0
    for position in rng.integers(len(whole), size=300):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        saved.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(pb.load(saved).certify(moons[0]).radius, expected)
        except ValueError as error:
            refused += "d.pullback" in str(error)
    assert refused > 290


def test_charts_that_would_void_the_proof_are_refused(saved):
    description, tensors = archive.read(saved)
    tensors["manifold.refined.tangents"] *= 1 + 1e-9
    archive.write(saved, description, tensors)
    with pytest.raises(ValueError, match="not orthonormal"):
        pb.load(saved)


def test_a_later_format_asks_for_an_upgrade(saved, monkeypatch):
    with monkeypatch.context() as later:
        contents = archive.read(saved)
        later.setattr(archive, "VERSION", 99)
        archive.write(saved, *contents)
    with pytest.raises(ValueError, match="version '99'"):
        pb.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    defense, before = pb.load(saved), saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        defense.set_params(epsilon=3).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("boosted", [False, True])
@pytest.mark.parametrize(("part", "value"), [(0, 0), (0, 10**6), (1, 2)])
def test_malformed_trees_are_refused(moons, boosted, part, value):
    if boosted:
        model = HistGradientBoostingClassifier(max_iter=2).fit(*moons)
        model._predictors[0][0].nodes[("left", "feature_idx")[part]][0] = value
    else:
        model = RandomForestClassifier(2).fit(*moons)
        tree = model.estimators_[0].tree_
        (tree.children_left, tree.feature)[part][0] = value
    with pytest.raises(ValueError, match="does not exist"):
        estimators.loads(skops.io.dumps(model))


def test_types_outside_the_list_are_refused():
    with pytest.raises(ValueError, match="could run code"):
        estimators.loads(skops.io.dumps(FunctionTransformer(print)))
