"""Attacks, the rules, and the result."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from scipy.special import expit, softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import pullback as pb
from pullback.evaluation.contest import Contestant
from pullback.files.labelled import Labelled

W = np.array([1.0, -2.0])


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def linear():
    """A three-class linear model in eight dimensions, and each row's exact L2 and L-inf radius."""
    rng = np.random.default_rng(0)
    weights, X = rng.normal(size=(3, 8)), rng.normal(size=(150, 8))
    y = (X @ weights.T).argmax(1)
    normals = weights[y, None] - weights
    with np.errstate(invalid="ignore"):
        gaps = np.einsum("nd,ncd->nc", X, normals)
        radii = {
            p: np.nanmin(gaps / np.linalg.norm(normals, q, axis=2), 1)
            for p, q in [(2, 2), (math.inf, 1)]
        }
    return torch.tensor(weights).float(), X, y, radii


@pytest.mark.parametrize(
    "model",
    [
        lambda X: X @ W,
        lambda X: (X @ W)[:, None],
        lambda X: expit(X @ W),
        lambda X: np.c_[0 * X[:, 0], X @ W],
        lambda X: softmax(np.c_[0 * X[:, 0], X @ W, X[:, 0] - 9], 1),
        SimpleNamespace(predict=lambda X: expit(X @ W)),  # as LightGBM's own booster answers
        Wrapped(lambda x: x @ torch.tensor(W).float()),
        Wrapped(lambda x: (x @ torch.tensor(W).float()).sigmoid()[:, None]),
    ],
)
def test_a_linear_model_holds_and_breaks_where_it_should(model):
    holds, breaks = (
        pb.evaluate(model, [[1.0, 0]], [1], e, "inf", random_state=0) for e in (0.33, 0.34)
    )
    assert (holds.robust_accuracy, breaks.robust_accuracy) == (1, 0)
    assert holds.certified_accuracy is None
    assert breaks.adversarial[0] @ W < 0
    np.testing.assert_array_equal(holds.adversarial, [[1, 0]])


@pytest.mark.parametrize(("norm", "epsilon"), [(2, 0.6), (math.inf, 0.25)])
@pytest.mark.parametrize("kind", ["gradients", "scores", "labels"])
def test_attacks_come_close_to_the_exact_answer(linear, kind, norm, epsilon):
    weights, X, y, radii = linear
    model = {
        "gradients": Wrapped(lambda x: x @ weights.T),
        "scores": lambda X: X @ weights.numpy().T,
        "labels": lambda X: (X @ weights.numpy().T).argmax(1),
    }[kind]
    result = pb.evaluate(model, X, y, epsilon, norm, random_state=0)
    exact = radii[norm] > epsilon
    assert result.robust[exact].all()
    assert result.robust_accuracy <= exact.mean() + (0.02 if kind == "labels" else 0)
    assert np.linalg.norm(result.adversarial - X, norm, axis=1).max() <= epsilon
    assert not result.masked_gradients


@pytest.mark.parametrize("trick", ["rounding", "noise", "saturation", "detached", "numpy"])
def test_defences_that_hide_the_gradient_fall(linear, trick):
    weights, X, y, radii = linear
    noise = torch.Generator().manual_seed(0)
    function = {
        "rounding": lambda x: (100 * x).round() / 100 @ weights.T,
        "noise": lambda x: (x + 0.02 * torch.randn(x.shape, generator=noise)) @ weights.T,
        "saturation": lambda x: (1e4 * x @ weights.T).softmax(1),
        "detached": lambda x: x.detach() @ weights.T,
        "numpy": lambda x: torch.tensor(x.numpy()) @ weights.T,
    }[trick]
    result = pb.evaluate(Wrapped(function), X, y, 0.6, random_state=0)
    assert result.robust_accuracy <= (radii[2] > 0.6).mean() + 0.03
    assert "gradient" in " ".join(result.masked_gradients)


@pytest.mark.parametrize(("epsilon", "effort"), [(0, 1), (0, 5), (0.01, 0.2)])
def test_random_errors_do_not_add_up(epsilon, effort):
    rng, X = np.random.default_rng(0), np.ones((400, 2))

    def model(X):
        return np.where(rng.random(len(X)) < 0.1, -1.0, 1.0) * 3

    result = pb.evaluate(model, X, np.ones(400, int), epsilon, effort=effort, random_state=0)
    assert result.robust_accuracy == pytest.approx(0.9, abs=0.045)


def test_nothing_assumes_a_range_and_bounds_are_checked():
    X = np.array([[-3, 250]], dtype=np.float32)

    def model(X):
        return X[:, 1] - 249.95

    result = pb.evaluate(model, X, [1], 0.1, random_state=0)
    assert (result.broken[0], result.adversarial.dtype) == (True, np.float32)
    assert np.linalg.norm(result.adversarial.astype(float) - X) <= 0.1
    with pytest.raises(ValueError, match="row 0, column 0: -3 is outside its bounds"):
        pb.evaluate(model, X, [1], 0.1, rules=pb.Rules(bounds=(0, 255)))


def test_a_search_without_a_starting_point_ends_and_proves_nothing():
    result = pb.evaluate(lambda X: np.full(len(X), "a"), np.eye(3), ["a", "a", "b"], 1.0)
    assert result.robust.tolist() == [True, True, False]
    assert result.certified_accuracy is None


def test_a_tree_is_broken_exactly_where_a_leaf_is_in_reach():
    X = np.random.default_rng(0).uniform(-1, 1, (3000, 6))
    y = (X[:, :2] > 0).all(1).astype(int)
    tree = DecisionTreeClassifier().fit(X, y)
    corner = X[:200, :2]
    radius = np.where(y[:200], corner.min(1), np.linalg.norm(corner.clip(max=0), axis=1))
    result = pb.evaluate(tree, X[:200], y[:200], 0.4, random_state=0)
    assert result.robust[radius > 0.41].all()
    assert result.broken[radius < 0.38].all()


@pytest.mark.parametrize("norm", [2, math.inf])
def test_every_returned_row_is_a_valid_record(mixed, norm):
    X, y = mixed[0].assign(weight=mixed[0]["weight"].round()), mixed[1]
    encoder = make_column_transformer((OneHotEncoder(), ["coat"]), remainder="passthrough")
    model = make_pipeline(encoder, RandomForestClassifier(5, random_state=0)).fit(X, y)
    X, y = X[:60], y[:60]
    rules = pb.Rules(
        bounds={"toys": (0, 2), "weight": (0, None)},
        frozen=["steps"],
        integer=["toys", "weight"],
        increase_only=["age"],
        valid=lambda rows: rows["weight"] + rows["legs"] < 25,
    )
    result = pb.evaluate(model, X, y, 2.0, norm, [2, 1, 1, 1, 1, 1], rules, random_state=0)
    found = result.adversarial
    assert 0.15 < result.broken.mean() < 1
    assert found.dtypes.equals(X.dtypes)
    assert found[["coat", "steps"]].equals(X[["coat", "steps"]])
    assert found["age"].isna().equals(X["age"].isna())
    assert not (found["age"] < X["age"]).any()
    assert found["toys"].isin([0, 1, 2]).all()
    assert (found["weight"] % 1 == 0).all()
    assert (found["weight"] + found["legs"] < 25).all()
    change = (found.drop(columns="coat") - X.drop(columns="coat")).fillna(0) / [2, 1, 1, 1, 1]
    assert np.linalg.norm(change, norm, axis=1).max() <= 2
    np.testing.assert_array_equal(model.predict(found) != y, result.broken)


def test_the_attack_on_an_atlas_meets_its_proof(digits, digits_defense):
    X, y = digits[2][:200], digits[3][:200]
    result = pb.evaluate(digits_defense, X, y, random_state=0)
    proof = digits_defense.certify(X)
    np.testing.assert_array_equal(
        result.certified, (proof.label == y) & ~proof.flagged & (proof.radius >= 0.5)
    )
    assert 0 <= result.robust_accuracy - result.certified_accuracy <= 0.03
    assert not digits_defense.flag(result.adversarial[result.broken]).any()
    assert result.confidence_interval[0] < result.robust_accuracy < result.confidence_interval[1]
    box = pb.evaluate(digits_defense, X, y, 0.5 / 8, "inf", effort=0.1, random_state=0)
    np.testing.assert_array_equal(box.certified, result.certified)


@pytest.mark.parametrize("purify", [True, False])
def test_a_fragile_model_behind_a_defence_is_fooled_but_flagged(quick, moons, purify):
    X, y = moons
    defense = quick(LogisticRegression(), scale=None, epsilon=0.15, purify=purify).fit(X, y)
    result = pb.evaluate(defense, X[:100], y[:100], random_state=0)
    assert 0.5 < result.certified_accuracy <= result.robust_accuracy < 0.95
    assert result.robust_accuracy - result.certified_accuracy < 0.05
    assert (result.caught_rate > 0.1) != purify  # with it, the label is the proved one
    assert (result.accuracy_ignoring_flags < result.clean_accuracy) != purify
    np.testing.assert_array_equal(defense.predict(result.adversarial) != y[:100], result.wrong)


def test_a_scale_follows_column_names(quick, moons):
    X = pd.DataFrame(moons[0] * [1, 1000], columns=["a", "b"])
    scale, model = quick().fit(X, moons[1]).scale_, LogisticRegression().fit(X, moons[1])
    result = pb.evaluate(model, X[["b", "a"]][:20], moons[1][:20], 1, "inf", scale, effort=0.1)
    moves = (result.adversarial - X[:20]).abs().max()
    assert 100 < moves["b"] <= X["b"].std()
    assert moves["a"] <= X["a"].std()


def test_art_and_foolbox_get_gradients_and_break_no_certified_row(
    digits, digits_defense, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))  # ART writes its settings there when imported
    import foolbox
    from art.estimators.classification import PyTorchClassifier

    module, x, y = digits_defense.as_module(), digits[2][:50].astype(np.float32), digits[3][:50]
    art = PyTorchClassifier(module, nn.CrossEntropyLoss(), (64,), 10, device_type="cpu")
    lengths = np.linalg.norm(art.loss_gradient(x, np.eye(10, dtype=np.float32)[y]), axis=1)
    assert (np.isfinite(lengths) & (lengths > 0)).all()
    wrapped = foolbox.PyTorchModel(module, (-9, 9), device="cpu")
    fooled = foolbox.attacks.L2PGD(random_start=False)(
        wrapped, torch.tensor(x), torch.tensor(y), epsilons=0.5
    )[2].numpy()
    proof = digits_defense.certify(x)
    assert fooled[proof.label == y].any()
    assert not fooled[(proof.label == y) & (proof.radius > 0.5001)].any()


def test_flagging_everything_scores_nothing(quick, moons):
    result = pb.evaluate(quick().fit(*moons), moons[0][:20] + 50, moons[1][:20], effort=0.1)
    assert (result.robust_accuracy, result.flag_rate, result.broken.sum()) == (0, 1, 0)


def test_a_row_broken_inside_its_certificate_is_an_error(quick, moons, monkeypatch):
    defense = quick(scale=None).fit(*moons)
    certifier, honest = defense.guard_.certifier, defense.guard_.certifier.decide
    monkeypatch.setattr(
        certifier, "decide", lambda rows, threat: (honest(rows, None)[0], threat and 9.0)
    )
    with pytest.raises(RuntimeError, match="inside its certificate"):
        pb.evaluate(defense, moons[0][:50], moons[1][:50], 0.8, random_state=0)


def test_images_stay_images_and_the_module_is_left_alone():
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))
    x = torch.rand(30, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    y = model[2](x.flatten(1)).argmax(1)
    with torch.inference_mode():
        result = pb.evaluate(model, x, y, 0.9, "inf", rules=pb.Rules(bounds=(0, 1)), random_state=0)
    assert result.robust_accuracy < 0.1
    assert (result.adversarial.shape, result.adversarial.dtype) == (x.shape, x.dtype)
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert model.training
    assert model[2].weight.grad is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "bare model has no default"),
        ({"epsilon": 1, "norm": 3}, "norm=3"),
        ({"epsilon": 1, "scale": "standard"}, "fitted to the test rows"),
        ({"epsilon": 1, "rules": pb.Rules(frozen=["age"])}, "column 'age'"),
        ({"epsilon": 1, "rules": pb.Rules(integer=[0])}, "not an integer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pb.evaluate(lambda X: X @ W, [[1.5, 0.0]], [1], **options)


def test_the_command_its_report_and_its_gate(run, quick, moons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = pd.DataFrame(moons[0], columns=["<script>alert(1)</script>", "b"])
    y = np.array(["<b>up</b>", "down"])[moons[1]]
    X.assign(y=y).to_csv("rows.csv", index=False)
    quick(epsilon=0.5).fit(X, y).save("d")
    skops.io.dump(LogisticRegression().fit(X, y), "m.skops")
    (tmp_path / "rules.toml").write_text('frozen = ["b"]\n[bounds]\nb = [-9, inf]\n')
    common = "rows.csv", "--target", "y", "--attack-rows", 60, "--json", "r.json"
    code, _, errors = run(
        "evaluate", "d", *common, "--report", "r.html", "--min-robust-accuracy", 0.1
    )
    assert (code, errors) == (0, "")
    figures, page = json.loads((tmp_path / "r.json").read_text()), (tmp_path / "r.html").read_text()
    assert figures["n_rows"] == 60
    assert 0.1 < figures["certified_accuracy"] <= figures["robust_accuracy"] < 1
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>up", "http://", "https://"))

    assert (
        run("evaluate", "m.skops", *common, "--units-of", "d", "--min-robust-accuracy", 0.99)[0]
        == 3
    )
    free = json.loads((tmp_path / "r.json").read_text())["robust_accuracy"]
    assert run("evaluate", "m.skops", *common, "--units-of", "d", "--rules", "rules.toml")[0] == 0
    assert json.loads((tmp_path / "r.json").read_text())["robust_accuracy"] > free


def test_the_curve_of_a_linear_model_is_the_share_of_margins_past_each_budget():
    X = np.array([[-0.1], [0.1], [0.3], [0.7], [1.2], [2.0], [-0.4], [-3.0]])
    rows = Labelled(X, np.array([1, 1, 1, 1, 1, 1, 0, 0]))
    attacked = Contestant.run("", lambda X: 9 * X, rows, None, 0, lambda done: None, epsilon=1.0)
    assert attacked.curve() == ([0, 0.25, 0.5, 1, 1.5], [7 / 8, 6 / 8, 4 / 8, 3 / 8, 2 / 8], None)
