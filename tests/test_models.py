"""Model files in other libraries' formats."""

import pickle
import re

import joblib
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import skl2onnx
import torch
import xgboost
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import pullback as pb
from pullback.models.opening import read_model


@pytest.fixture
def pets(mixed, tmp_path, monkeypatch):
    """Three classes that depend on a category, with a space in a column's name."""
    monkeypatch.chdir(tmp_path)
    X = mixed[0][["weight", "coat", "age"]].rename(columns={"weight": "body weight"})
    y = np.where((mixed[1] == "dog") & (X["coat"] == "soft"), "pup", mixed[1])
    X.assign(pet=y, extra=np.arange(400) % 7).iloc[:, ::-1].to_csv("pets.csv", index=False)
    return X, y


@pytest.mark.parametrize("name", ["m.json", "m.ubj", "m.txt"])
def test_boosters_answer_as_their_own_library_and_are_stored(quick, pets, tmp_path, name):
    X, y = pets
    coded, (classes, codes) = X.astype({"coat": "category"}), np.unique(y, return_inverse=True)
    if name == "m.txt":
        model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(coded, codes)
        model.booster_.save_model(name)
    else:
        model = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)
        model.fit(coded, codes).save_model(name)
    quick(read_model(tmp_path / name), purify=False).fit(X.iloc[:, ::-1], y).save("d")
    (tmp_path / name).unlink()
    defense, soft = pickle.loads(pickle.dumps(pb.load("d"))), (X["coat"] == "soft").to_numpy()
    expected = model.predict_proba(coded)[soft]  # alone, these rows would get other codes
    np.testing.assert_allclose(defense.predict_proba(X[soft]), expected, atol=1e-5)
    np.testing.assert_array_equal(defense.predict(X[soft]), classes[expected.argmax(1)])


@pytest.mark.filterwarnings("ignore:Attribute `prob")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("model", [LogisticRegression(), SVC()], ids=["logistic", "svm"])
def test_onnx_from_scikit_learn(quick, digits, tmp_path, model, zipmap):
    X, y = digits[0][:400].astype(np.float32), np.array(list("abcd"))[digits[1][:400] % 4]
    graph = skl2onnx.to_onnx(model.fit(X, y), X[:1], options={"zipmap": zipmap})
    onnx.save(graph, tmp_path / "m.onnx")
    defense = quick(read_model(tmp_path / "m.onnx"), purify=False).fit(X, y)
    np.testing.assert_array_equal(defense.predict(digits[2]), model.predict(digits[2]))
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(defense.predict_proba(X), model.predict_proba(X), atol=1e-5)


def linear_graph(weight):
    """Logits of 1 by 8 by 8 images, three at a time, as an exporter leaves a network."""
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 18]>
        g (float[3, 1, 8, 8] x) => (float[3, 10] y) { flat = Flatten(x)  y = MatMul(flat, w) }"""
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "w"))
    return graph


def test_onnx_with_a_fixed_batch_and_weights_beside_it(quick, digits, tmp_path, monkeypatch):
    weight = LogisticRegression(fit_intercept=False, max_iter=300).fit(*digits[:2]).coef_.T
    onnx.save(linear_graph(weight), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    model = read_model(tmp_path / "m.onnx")
    defense = quick(model, purify=False, epsilon=0.5).fit(digits[0].reshape(-1, 8, 8), digits[1])
    labels = defense.predict(digits[2].reshape(-1, 8, 8))
    np.testing.assert_array_equal(labels, (digits[2] @ weight).argmax(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="refers to other files"):  # as from a forged defence
        type(model)((tmp_path / "m.onnx").read_bytes())


def test_the_commands_take_a_booster(run, pets):
    X, y = pets
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)
    model.fit(X.astype({"coat": "category"}), y).booster_.save_model("m.txt")
    shared = "pets.csv", "--target", "pet", "--attack-rows", 5
    assert run("harden", *shared, "--model", "m.txt", "--out", "d")[0] == 0
    assert list(pb.load("d").feature_names_in_) == list(X)
    assert run("predict", "d", "pets.csv", "--out", "p.csv")[0] == 0
    assert (pd.read_csv("p.csv")["label"] == y).mean() > 0.95
    assert run("evaluate", "m.txt", *shared, "--epsilon", 0.1, "--min-robust-accuracy", 0.8)[0] == 0


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    "dump", [joblib.dump, torch.save, lambda item, name: joblib.dump(item, name, compress=3)]
)
@pytest.mark.parametrize("name", ["m.joblib", "m.onnx", "m.skops"])
def test_nothing_runs_without_trust(run, pets, tmp_path, dump, name):
    dump(Touch(), name)
    for command in (
        ("harden", "pets.csv", "--out", "d", "--model", name),
        ("evaluate", name, "pets.csv"),
    ):
        code, _, errors = run(*command, "--target", "pet")
        assert code == 1
        assert re.search(
            rf"{name}: is (a .* which can run code|not a (readable|saved|skops))", errors
        )
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["m.pkl", "m.pt", "m.pt2"])
def test_trusted_files(run, moons, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model, module = LogisticRegression().fit(*moons), torch.nn.Linear(2, 1)
    module.weight.data, module.bias.data = (
        torch.tensor(p).float() for p in (model.coef_, model.intercept_)
    )
    if name == "m.pt2":
        rows = ({0: torch.export.Dim("rows")},)
        torch.export.save(
            torch.export.export(module, (torch.ones(3, 2),), dynamic_shapes=rows), name
        )
    else:
        joblib.dump(model, name) if name == "m.pkl" else torch.save(module, name)
    np.savez("rows.npz", x=moons[0], y=moons[1])
    command = "evaluate", name, "rows.npz", "--epsilon", 0
    assert "--trust" in run(*command)[2]
    assert f"{model.score(*moons):.1%}" in run(*command, "--trust")[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"learner": 3}', "not a readable XGBoost"),
        (b"tree\nobjective=binary\nTree=0", "cut short"),
        (b"tree\nobjective=regression\n", "not a classification"),
        (b"\x08\x08<html>", "not a readable ONNX"),
        (b"<html>", "is not a skops, ONNX"),
    ],
)
def test_damaged_files(tmp_path, text, words):
    (tmp_path / "m").write_bytes(text)
    with pytest.raises(ValueError, match=words):
        read_model(tmp_path / "m")
