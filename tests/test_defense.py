"""Fitting and serving, as users meet them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_iris, make_blobs, make_moons
from sklearn.utils.estimator_checks import parametrize_with_checks

import pullback as pb
from pullback.core.calibration import passed_by


@parametrize_with_checks([pb.Defense(manifold=pb.manifolds.Atlas(steps=20), random_state=0)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_refinement_raises_certified_accuracy(digits, digits_defense):
    X, y, X_test, y_test = digits
    plain = pb.Defense(
        manifold=pb.manifolds.Atlas(steps=0), epsilon=0.5, scale=None, random_state=0
    )
    before, after = (d.certify(X_test) for d in (plain.fit(X, y), digits_defense))
    certified = [((c.label == y_test) & (c.radius >= 0.5)).mean() for c in (before, after)]
    assert (after.label == y_test).mean() > 0.93
    assert certified[1] > certified[0] + 0.02


def test_columns_of_very_different_scales(quick):
    X, y = make_blobs(500, 19, random_state=0)
    X = X * np.logspace(-3, 6, 19)
    for scale in ("auto", None):
        result = quick(scale=scale).fit(X, y).certify(X)
        assert np.isfinite([result.radius, result.distance]).all()
        assert (result.label == y).mean() > 0.95


def test_a_diverged_fit_raises_and_leaves_no_model(quick, moons, monkeypatch):
    monkeypatch.setattr("pullback.certifiers.charts.refinement.pull", lambda m, slope: m * np.nan)
    defense = quick()
    with pytest.raises(FloatingPointError, match="diverged"):
        defense.fit(*moons)
    assert not hasattr(defense, "classes_")


def test_a_constant_column(quick, moons):
    X = np.c_[moons[0], np.full(600, 7.0)]
    defense = quick().fit(X, moons[1])
    moved = np.c_[X[:50, :2], np.full(50, 9.0)]
    assert (defense.transform(moved)[:, 2] == 7.0).all()
    assert defense.flag(moved).all()


def test_projection_gives_legal_values_in_the_callers_form(quick, mixed):
    X, y = mixed
    X["dose"] = np.random.default_rng(0).choice([0.5, 2.5, 10.0], len(X))
    defense = quick().fit(X, y)
    rows = X.iloc[::-7, ::-1].assign(note="kept", toys=lambda t: t["toys"] + 0.3)
    rows.iloc[0, rows.columns.get_loc("coat")] = "never seen"
    pulled = defense.transform(rows)
    assert pulled.index.equals(rows.index)
    assert pulled.dtypes.equals(rows.dtypes)
    assert set(pulled["toys"]) <= {0, 1, 2}
    assert set(pulled["dose"]) <= {0.5, 2.5, 10.0}
    assert pulled["coat"].iloc[0] in ("rough", "soft")
    assert pulled["coat"].iloc[1:].equals(rows["coat"].iloc[1:])
    assert (pulled["note"] == "kept").all()
    assert defense.flag(rows)[0]


def test_outliers_do_not_hide_the_classes():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 10, 995), np.full(5, 1e7)]
    X, y = np.c_[x, rng.normal(size=1000)], x > 5
    assert pb.Defense(random_state=0).fit(X, y).score(X, y) > 0.95


def test_automatic_units(quick):
    rng = np.random.default_rng(0)
    rare = np.where(np.arange(1000) < 2, 30.0, 0.0)
    X = np.c_[rng.normal(5, 3, 1000), rng.random(1000) < 0.1, rare]
    y = X[:, 0] > 5
    np.testing.assert_allclose(quick().fit(X, y).scale_, [X[:, 0].std(), 1, 10])
    np.testing.assert_allclose(quick(scale="standard").fit(X, y).scale_, X.std(0))
    np.testing.assert_allclose(quick(scale=[1, 2, 3]).fit(X, y).scale_, [1, 2, 3])
    np.testing.assert_allclose(quick().fit(X.reshape(-1, 1, 3), y).scale_, 1)


@pytest.mark.parametrize("labels", [["cat", "dog", "emu"], [-1, 3, 10]])
def test_labels_come_back_and_a_class_of_two_rows_survives(quick, labels):
    X, index = make_blobs([60, 2, 60], centers=[[0, 0], [9, 9], [0, 9]], random_state=0)
    y = np.array(labels)[index]
    defense = quick().fit(X, y)
    np.testing.assert_array_equal(defense.predict(X), y)
    np.testing.assert_array_equal(defense.classes_[defense.predict_proba(X).argmax(1)], y)


@pytest.mark.parametrize(("epsilon", "recall"), [("auto", 0.97), (0.8, 0.5)])
def test_a_minority_class_is_not_abandoned(epsilon, recall):
    centres = [[0, 0], [1, 0], [30, 0]]
    X, y = make_blobs([1500, 120, 1500], centers=centres, cluster_std=0.15, random_state=0)
    defense = pb.Defense(epsilon=epsilon, scale=None, random_state=0).fit(X, y)
    assert min((defense.predict(X[y == c]) == c).mean() for c in range(3)) > recall


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e6, 1e300])
def test_a_broken_row_is_flagged_and_spares_its_batch(quick, mixed, value):
    X = mixed[0].drop(columns="coat").to_numpy()
    defense = quick().fit(X, mixed[1])
    result = defense.certify(np.r_[np.full((1, 5), value), X[:5]])
    assert result.flagged[0]
    assert result.radius[0] == 0 or value == 1e6
    np.testing.assert_allclose(result.radius[1:], defense.certify(X[:5]).radius)


def test_a_row_alone_equals_the_row_in_a_batch(digits, digits_defense):
    X = np.tile(digits[2], (8, 1))
    batch, pulled = digits_defense.certify(X), digits_defense.transform(X)
    for row in range(0, len(X), 199):
        alone = digits_defense.certify(X[[row]])
        assert (alone.label, alone.flagged) == (batch.label[row], batch.flagged[row])
        assert alone.radius == pytest.approx(batch.radius[row], abs=1e-12)
        np.testing.assert_allclose(digits_defense.transform(X[[row]])[0], pulled[row], atol=1e-12)


def test_threads_get_the_serial_answers(digits, digits_defense):
    parts = np.array_split(digits[2], 8)
    with ThreadPoolExecutor(4) as pool:
        found = [result.radius for result in pool.map(digits_defense.certify, parts)]
    np.testing.assert_allclose(np.concatenate(found), digits_defense.certify(digits[2]).radius)


def test_working_memory_does_not_grow_with_the_rows(quick, moons, monkeypatch):
    defense, sizes = quick().fit(*moons), []
    monkeypatch.setattr("pullback.core.schema._BLOCK_CELLS", 1000)
    decide = defense.guard_.certifier.decide
    defense.guard_.certifier.decide = lambda *given: (
        sizes.append(len(given[0][0])) or decide(*given)
    )
    assert len(defense.certify(np.tile(moons[0], (10, 1))).label) == sum(sizes) == 6000
    assert max(sizes) == 500


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_false_alarms_come_at_the_chosen_rate(quick, rate):
    X, y = make_blobs(9000, 6, random_state=0)
    defense = quick(false_alarm_rate=rate).fit(X[:5000], y[:5000])
    assert defense.flag(X[5000:]).mean() == pytest.approx(rate, rel=0.6)


def test_the_threshold_extends_past_a_few_distances():
    rng = np.random.default_rng(0)
    thresholds = [passed_by(rng.exponential(size=20), 0.01) for _ in range(500)]
    assert np.exp(-np.array(thresholds)).mean() == pytest.approx(0.01, rel=0.5)


def test_the_flag_is_useful_on_thirty_rows():
    X, y = load_iris(return_X_y=True)
    defense = pb.Defense(random_state=0).fit(X[::5], y[::5])
    assert defense.flag(X).mean() < 0.15
    assert defense.flag(X + 4 * X.std(0) * [1, -1, -1, 1]).mean() > 0.95


def test_tensors_and_images_keep_their_form(quick, digits):
    images = torch.tensor(digits[0][:300]).float().view(-1, 1, 8, 8)
    defense = quick().fit(images, torch.tensor(digits[1][:300]))
    pulled = defense.transform(images)
    assert (pulled.shape, pulled.dtype) == (images.shape, torch.float32)
    assert 0 <= pulled.min() < pulled.max() <= 1
    with pytest.raises(ValueError, match="shape"):
        defense.predict(images.view(-1, 4, 16))
    assert defense.certify(images[:0]).radius.shape == (0,)


def test_a_seed_repeats_the_fit_and_global_state_is_left_alone(quick, moons):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    radii = [quick(random_state=s).fit(*moons).certify(moons[0]).radius for s in (1, 1, None)]
    np.testing.assert_array_equal(radii[0], radii[1])
    assert not np.array_equal(radii[0], radii[2])
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_array_equal(np.random.get_state()[1], before[1])  # noqa: NPY002


def test_samples_lie_on_their_class(quick):
    X, y = make_moons(1000, noise=0.03, random_state=0)
    points, labels = quick(scale=None).fit(X, y).manifold_.sample(500)
    gaps = torch.cdist(points, torch.tensor(X)).min(1)
    assert gaps.values.max() < 0.1
    np.testing.assert_array_equal(labels, y[gaps.indices])


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"epsilon": -1}, {}, "epsilon=-1"),
        ({"scale": "robust"}, {}, "scale='robust'"),
        ({"scale": [1, 2]}, {}, "2 numbers, but X has 6"),
        ({"false_alarm_rate": 1.5}, {}, "false_alarm_rate=1.5"),
        ({}, {"weight": np.inf}, "'weight' holds infinity"),
        ({}, {"born": pd.Timestamp(0)}, "'born' holds datetime64"),
        ({}, {"name": [f"pet{i}" for i in range(400)]}, "'name'.*identifier"),
    ],
)
def test_bad_input_is_named(quick, mixed, settings, change, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(mixed[0].assign(**change), mixed[1])


def test_a_wide_table_keeps_the_direction_of_a_small_class(quick):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1200, 300)), np.arange(1200) % 2
    X[:, 200:] *= 0.01
    X[:, 0] += 8 * y
    y[::100], X[::100, -1] = 2, 4  # less variance than any of 200 other columns
    defense = quick(epsilon=0.5, scale=None).fit(X[:600], y[:600])
    charts = defense.manifold_.refined_
    assert torch.linalg.matrix_rank(charts.tangents.flatten(0, 1)) < 140
    assert (charts.centres[charts.labels == 2, -1] > 3).all()


def test_few_wide_rows_get_a_budget_that_new_rows_can_reach():
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    X = 0.5 * rng.normal(size=(3, 768))[y] + rng.normal(size=(300, 768))
    X[:, :300] = 0
    defense = pb.Defense(random_state=0).fit(X[:100], y[:100])
    assert defense.score(X[100:], y[100:]) > 0.98
    assert defense.epsilon_ < 8  # half the distance between the classes' means
