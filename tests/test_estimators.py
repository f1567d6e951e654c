"""Each kind of model that can stand behind a defence."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from torch import nn


@pytest.fixture
def blobs():
    X = np.random.default_rng(0).normal(size=(200, 2)) * 0.4
    y = np.arange(200) % 2
    return X + np.c_[4 * y - 2, 0 * y], y


def linear_module():
    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[-1.0, 0], [1, 0]]), torch.zeros(2)
    return nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.9), layer)


def test_a_fitted_estimator_is_never_refitted_or_changed(quick, blobs):
    X, y = blobs
    model = LogisticRegression().fit(X[:20], y[:20])
    weights = model.coef_.copy()
    search = GridSearchCV(quick(model), {"epsilon": [0.1, 0.5]}, cv=2).fit(X, y)
    assert search.best_estimator_.estimator_ is model
    np.testing.assert_array_equal(model.coef_, weights)
    with pytest.raises(ValueError, match="would change a fitted estimator"):
        clone(quick(model)).set_params(estimator__C=5)
    assert model.C == 1


def test_an_unfitted_estimator_is_cloned_and_fitted(quick, blobs):
    model = LogisticRegression()
    search = GridSearchCV(quick(model), {"estimator__C": [0.1, 2]}, cv=2).fit(*blobs)
    assert search.best_score_ == 1
    assert not hasattr(model, "coef_")


def test_pipelines_and_set_output(quick, blobs):
    assert cross_val_score(make_pipeline(StandardScaler(), quick()), *blobs, cv=2).min() == 1
    pulled = quick().set_output(transform="pandas").fit_transform(*blobs)
    assert list(pulled.columns) == ["x0", "x1"]


@pytest.mark.parametrize("purify", [True, False])
def test_a_pipeline_with_text_and_gaps(quick, mixed, purify):
    X, y = mixed
    encoder = make_column_transformer((OneHotEncoder(), ["coat"]), remainder="passthrough")
    model = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=20)).fit(X, y)
    defense = quick(model, purify=purify).fit(X, y)
    shown = defense.transform(X) if purify else X
    assert shown["age"].isna().equals(X["age"].isna())
    result = defense.certify(X)
    if purify:
        np.testing.assert_array_equal(result.disputed, model.predict(shown) != result.label)
    else:
        np.testing.assert_allclose(defense.predict_proba(X), model.predict_proba(shown))
    assert defense.flag(X.assign(coat="never seen")).all()
    assert defense.flag(X.assign(weight=np.inf)).all()


def test_gaps_are_filled_for_a_model_that_cannot_read_them(quick, mixed):
    X, y = mixed[0][["weight", "age"]], mixed[1]
    defense = quick(LogisticRegression().fit(X.fillna(8), y)).fit(X, y)
    assert defense.transform(X).notna().all(axis=None)
    assert defense.score(X, y) > 0.95


def test_the_models_own_decision_rule_is_kept(quick, blobs):
    model = FixedThresholdClassifier(LogisticRegression(C=0.01), threshold=0.99).fit(*blobs)
    result = quick(model, purify=False).fit(*blobs).certify(blobs[0])
    assert (result.label == 0).all()
    np.testing.assert_array_equal(result.disputed, blobs[1] == 1)


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        lambda X: X[:, 0],
        lambda X: X[:, :1],
        lambda X: 1 / (1 + np.exp(-X[:, 0])),
        lambda X: np.c_[-X[:, 0], X[:, 0]],
        lambda X: np.where(X[:, 0] > 0, "yes", "no"),
    ],
)
def test_every_shape_of_score(quick, blobs, model):
    X, y = blobs[0], np.array(["no", "yes"])[blobs[1]]
    defense = quick(model).fit(X, y)
    np.testing.assert_array_equal(defense.predict(X), y)
    np.testing.assert_array_equal(defense.predict_proba(X).argmax(1), blobs[1])


def test_classes_that_do_not_match_are_refused(quick, blobs):
    X, y = blobs
    with pytest.raises(ValueError, match="do not match"):
        quick(LogisticRegression().fit(X, y + 1)).fit(X, y)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_float32_module_runs_in_eval_mode_under_any_grad_mode(quick, blobs, mode):
    X, y = blobs
    model = linear_module()
    model[2].eval()
    expected = quick(model).fit(X, y).predict_proba(X)
    with mode():
        defense = quick(model).fit(X, y)
        np.testing.assert_array_equal(defense.predict_proba(X), expected)
        np.testing.assert_array_equal(defense.certify(X).label, y)
    defense.as_module().train().double()
    assert [part.training for part in model] == [True, True, False]
    assert model[0].num_batches_tracked == 0
    assert model[2].weight.dtype == torch.float32


@pytest.mark.parametrize("model", [None, linear_module(), RandomForestClassifier(5)])
def test_the_module_matches_and_has_a_gradient(quick, blobs, model):
    X, y = blobs
    defense = quick(model).fit(X, y)
    with torch.inference_mode():
        defense.certify(X)  # what this caches must not break the gradient later
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    logits = defense.as_module()(x)
    assert logits.dtype == torch.float32
    np.testing.assert_allclose(logits.softmax(1).detach(), defense.predict_proba(X), atol=1e-5)
    (gradient,) = torch.autograd.grad((logits[:, 1] - logits[:, 0]).sum(), x)
    assert gradient.isfinite().all()
    assert (gradient.norm(dim=1) > 0).all()
