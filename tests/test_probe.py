"""A user's model gets what it was trained on, and its answers mean what it meant."""

from collections import namedtuple
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import skl2onnx
import skops.io
import torch
import xgboost
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from sklearn.svm import SVC
from torch import nn

import pullback as pb
from pullback.evaluation.evaluating import as_classifier
from pullback.models import estimators
from pullback.models.opening import read_model

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(200, 2)).round(4), columns=["a", "b"])
TWO, THREE = (X["a"] > 0).to_numpy(int), np.digitize(X["a"], [-0.5, 0.5])
CODES = RNG.integers(0, 4, 200)
SMALL = {"n_estimators": 10, "n_jobs": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clean(run):
    """Return what the command measures as a model's clean accuracy."""

    def measure(*arguments):
        code, _, errors = run("evaluate", *arguments, "--epsilon", 0, "--json", "f.json")
        assert code == 0, errors
        return pd.read_json("f.json", typ="series")["clean_accuracy"]

    return measure


def one_hot(last=None):
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((encoder, ["z"]), remainder="passthrough")
    return make_pipeline(columns, last or LogisticRegression())


@pytest.mark.parametrize(
    "column",
    [
        pd.cut(CODES, 4),
        pd.Categorical(np.int32(10) * CODES.astype(np.int32)),
        pd.Series([None if code == 1 else f" k{code}" for code in CODES], dtype=object),
    ],
    ids=["intervals", "integers", "padded and None"],
)
def test_the_model_sees_its_own_values_after_saving_too(quick, column):
    rows, y = X.assign(z=column), CODES % 2
    model = one_hot().fit(rows, y)
    assert pb.evaluate(model, rows.iloc[:, ::-1], y, 0).clean_accuracy == model.score(rows, y) == 1
    with pytest.warns(UserWarning, match="cannot be stored"):
        quick(lambda rows: model.predict_proba(rows), purify=False).fit(rows, y).save("d")
    defense = pb.load("d", estimator=lambda rows: model.predict_proba(rows))
    np.testing.assert_allclose(defense.predict_proba(rows), model.predict_proba(rows))


@pytest.mark.parametrize("name", ["m.skops", "m.txt", "m.json"])
@pytest.mark.parametrize("values", [[10, 20, 30, 40], [" a", " b", " c", " d"]])
def test_a_text_file_reaches_the_model_as_its_categories(clean, name, values):
    rows, y = X.assign(z=pd.Categorical.from_codes(CODES, values)), CODES % 2
    rows.assign(label=y).iloc[:, ::-1].to_csv("t.csv", index=False)
    if name == "m.skops":
        skops.io.dump(one_hot().fit(rows, y), name)
    elif name == "m.txt":
        model = lightgbm.LGBMClassifier(verbose=-1, min_data_per_group=5, **SMALL)
        model.fit(rows, y).booster_.save_model(name)
    else:
        xgboost.XGBClassifier(enable_categorical=True, **SMALL).fit(rows, y).save_model(name)
    assert clean(name, "t.csv", "--target", "label") == 1


def test_a_missing_value_that_the_file_forgot_is_found_or_given(clean):
    rows = X.assign(a=X["a"].mask((TWO == 1) & (CODES > 0), -999))
    rows.assign(label=TWO).to_csv("t.csv", index=False)
    xgboost.XGBClassifier(missing=-999, **SMALL).fit(rows, TWO).save_model("m.json")
    assert clean("m.json", "t.csv", "--target", "label") == 1
    assert clean("m.json", "t.csv", "--target", "label", "--model-missing", "nan") < 0.7


@pytest.mark.parametrize(
    ("settings", "y"),
    [
        ({"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}, TWO),
        ({"objective": "multiclassova"}, THREE),
        ({"sigmoid": 3.0}, TWO),
    ],
)
def test_lightgbm_settings(settings, y):
    model = lightgbm.LGBMClassifier(verbose=-1, **SMALL, **settings).fit(X, y)
    classifier = as_classifier(model.booster_, X[["b", "a"]], y)
    expected = model.predict_proba(X)
    found = classifier.logits(torch.tensor(classifier.schema.cells(X))).softmax(1)
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), atol=1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: xgboost.XGBClassifier(missing=X["a"][0], **SMALL).fit(X, THREE),
        lambda: xgboost.XGBClassifier(**SMALL).fit(X, THREE).get_booster(),
        lambda: lightgbm.LGBMClassifier(verbose=-1, **SMALL).fit(X, np.array(list("cab"))[THREE]),
        lambda: make_pipeline(StandardScaler(), xgboost.XGBClassifier(**SMALL)).fit(X, THREE),
    ],
)
@pytest.mark.filterwarnings("error")
def test_boosters_from_python_are_saved(quick, make):
    model = make()
    y = model.predict(X) if hasattr(model, "classes_") else THREE
    defense = quick(model, purify=False).fit(X, y)
    defense.save("d")
    pb.load("d").save("again")
    assert defense.estimator_ is model
    np.testing.assert_array_equal(pb.load("again").predict(X), defense.predict(X))
    np.testing.assert_allclose(pb.load("again").predict_proba(X), defense.predict_proba(X), 0, 1e-5)


@pytest.mark.filterwarnings("ignore:Attribute `prob")
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (OneVsRestClassifier(LogisticRegression()), THREE),
        (
            VotingClassifier([("a", LogisticRegression())], voting="soft", flatten_transform=False),
            THREE + 1,
        ),
        (SVC(), TWO),
    ],
)
def test_onnx_scores_agree_with_their_labels(model, y):
    rows = X.to_numpy(np.float32)
    options = {id(model): {"zipmap": False}}
    onnx.save(skl2onnx.to_onnx(model.fit(rows, y), rows[:1], options=options), "m.onnx")
    classifier = as_classifier(read_model(Path("m.onnx")), rows, y)
    cells = torch.tensor(rows).double()
    for index in classifier.labels(cells)[0], classifier.logits(cells).argmax(1):
        np.testing.assert_array_equal(classifier.classes[index], model.predict(rows))


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(torch.stack([-x[:, 0], x[:, 0]], 1), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda logits, x: (logits, logits.softmax(1)),
        lambda logits, x: (x.repeat(1, 3), logits, x.sum()),
        lambda logits, x: {"embedding": x, "logits": logits, "states": (x, x)},
        lambda logits, x: namedtuple("Out", "logits other")(logits, None),
        lambda logits, x: logits[:, 1:].sigmoid().squeeze(),
        lambda logits, x: logits.squeeze(),
    ],
)
@pytest.mark.parametrize("n", [1, 200])
def test_outputs_of_modules(function, n):
    assert pb.evaluate(Then(function), X[:n], TWO[:n], 0).clean_accuracy == 1


def test_outputs_that_cannot_be_told_apart_are_asked_for():
    model = Then(lambda logits, x: (x, logits))
    with pytest.raises(ValueError, match="--model-output"):
        pb.evaluate(model, X, TWO, 0)
    assert pb.evaluate(pb.Model(model, output=1), X, TWO, 0).clean_accuracy == 1


def test_a_fixed_batch_and_a_model_that_fails():
    program = torch.export.export(Then(lambda logits, x: logits), (torch.zeros(3, 2),))
    assert pb.evaluate(program.module(), X, TWO, 0).clean_accuracy == 1
    with pytest.raises(ValueError, match=r"Linear fails on rows shaped \(2,\)"):
        pb.evaluate(nn.Linear(5, 2), X, TWO, 0)


def pictures(count, mode="L"):
    """Write a folder in which class c has a bright pixel c."""
    for i in range(5 * count):
        pixels = np.random.default_rng(i).integers(0, 40, 16).astype(np.uint8)
        pixels[i % count] = 100
        Path("im", str(i % count)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.reshape(4, 4)).convert(mode).save(f"im/{i % count}/{i}.png")


@pytest.mark.parametrize("key", [str, int])
def test_numbered_folders_match_in_either_order(clean, key):
    pictures(12)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 12, bias=False))
    model[1].weight.data = torch.eye(16)[sorted(range(12), key=key)]
    torch.save(model, "m.pt")
    assert clean("m.pt", "im", "--trust") == 1


@pytest.mark.parametrize(
    "text",
    [
        "(uint8[n, 4, 4] u) => (float[n, 3] y) { x = Cast<to=1>(u)",
        "(float[n, 4, 4, 3] u) => (float[n, 3] y) { x = ReduceMean<axes=[3]>(u)",
        "(float[n, 16] u) => (float[n, 3] y) { two = Constant<value=float{2.0}>() x = Max(u, two)",
    ],
    ids=["bytes", "channels last", "pixels to 255"],
)
def test_onnx_images(clean, text):
    pictures(3, "RGB" if "ReduceMean" in text else "L")
    head = '<ir_version: 8, opset_import: ["" : 17]> g '
    graph = onnx.parser.parse_model(head + text + " f = Flatten(x) y = MatMul(f, w) }")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, 3, dtype="f4"), "w"))
    onnx.save(graph, "m.onnx")
    assert clean("m.onnx", "im") == 1


def test_another_order_of_the_classes_is_refused_until_it_is_given(run):
    X.assign(label=np.array(["normal", "attack"])[TWO]).to_csv("t.csv", index=False)
    xgboost.XGBClassifier(**SMALL).fit(X, TWO).save_model("m.json")
    command = "harden t.csv --target label --model m.json --no-purify --out d --attack-rows 1"
    code, _, errors = run(*command.split())
    assert (code, Path("d").exists()) == (1, False)
    assert "--classes normal,attack" in errors
    code, output, _ = run(*command.split(), "--classes", "normal,attack")
    assert (code, "--test" in output) == (0, True)
    assert not any(words in output for words in ("Bare model", "Defence ", "disagree"))
    assert (pb.load("d").predict(X) == np.array(["normal", "attack"])[TWO]).all()


def test_a_cautious_model_of_a_rare_class_is_not_taken_for_another_order():
    y = np.where(X["a"] > 1.2, "rare", "usual")
    model = lambda rows: 0.5 + rows["a"].to_numpy()[:, None] * [1, 0]  # noqa: E731
    assert 0.5 < pb.evaluate(model, X, y, 0).clean_accuracy < 0.7


@pytest.mark.filterwarnings("ignore:the estimator")
def test_load_refuses_wrong_weights_and_takes_a_refitted_model(quick):
    quick(RandomForestClassifier(5, random_state=0).fit(X, THREE)).fit(X, THREE).save("d")
    points = pb.load("d")._witness.cells.numpy()
    assert len(points) >= 16
    assert np.abs(points[:, None] - X.to_numpy()).sum(2).min() > 0
    assert pb.load("d", estimator=LogisticRegression().fit(X[::2], THREE[::2])).estimator_
    with pytest.raises(ValueError, match="gives other labels"):
        pb.load("d", estimator=RandomForestClassifier(5).fit(X, RNG.permutation(THREE)))


@pytest.mark.parametrize(
    "model",
    [
        GridSearchCV(LogisticRegression(), {"C": [1]}, scoring="roc_auc"),
        GridSearchCV(LogisticRegression(), {"C": [1]}, scoring="f1"),
        TunedThresholdClassifierCV(LogisticRegression()),
        KNeighborsClassifier(metric="manhattan"),
        make_pipeline(SplineTransformer(), LogisticRegression()),
    ],
)
def test_common_estimators_are_stored(model):
    twin = estimators.loads(skops.io.dumps(model.fit(X, TWO)))
    np.testing.assert_array_equal(twin.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("name", ["_dual_coef_", "_intercept_", "support_", "_n_support"])
def test_an_svm_whose_arrays_do_not_fit_is_refused(name):
    model = SVC().fit(X, THREE)
    setattr(model, name, getattr(model, name)[:1])
    with pytest.raises(ValueError, match="do not fit together"):
        estimators.loads(skops.io.dumps(model))


def test_saving_a_model_that_holds_rows_says_so(quick):
    with pytest.warns(UserWarning, match="holds training rows"):
        quick(make_pipeline(StandardScaler(), SVC())).fit(X, TWO).save("d")
