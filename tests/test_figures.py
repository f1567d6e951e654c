"""What is measured on held-out rows holds for fresh ones, and the proof has no edges."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

import pullback as pb
from pullback.files.labelled import Labelled

UNREFINED = pb.manifolds.Atlas(steps=0)


def test_repeats_stay_on_one_side_of_every_split():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(100, 20)), (4, 1)), np.tile(rng.integers(0, 2, 100), 4)
    train, test = Labelled(X, y).split(0.25, 0)
    assert 80 < len(test.y) < 120
    assert not set(train.X[:, 0]) & set(test.X[:, 0])
    defense = pb.Defense(manifold=UNREFINED, random_state=0).fit(X, y)
    assert defense.flag(rng.normal(size=(2000, 20))).mean() < 0.04


@pytest.mark.parametrize("unit", [1, 255])
def test_false_alarms_on_few_wide_rows_in_any_units(unit):
    rng = np.random.default_rng(0)
    X = unit * rng.random((2100, 300)) * (rng.random((2100, 300)) < np.geomspace(0.001, 0.5, 300))
    y = np.arange(2100) % 2
    defense = pb.Defense(manifold=UNREFINED, false_alarm_rate=0.05, random_state=0)
    assert 0.01 < defense.fit(X[:100], y[:100]).flag(X[100:]).mean() < 0.1


@pytest.mark.parametrize("shift", [0.4, 1.5])
def test_confidence_is_near_accuracy_on_few_wide_rows(shift):
    rng, y = np.random.default_rng(0), np.arange(1060) % 2
    X = rng.normal(size=(1060, 300)) + shift * y[:, None] * (np.arange(300) < 50)
    shares = pb.Defense(random_state=0).fit(X[:60], y[:60]).predict_proba(X[60:])
    assert abs(shares.max(1).mean() - (shares.argmax(1) == y[60:]).mean()) < 0.12


def test_a_separate_class_of_five_rows_is_recalled():
    rng, y = np.random.default_rng(0), np.arange(10_000) < 5
    X = rng.normal(size=(10_000, 5)) + 4 * y[:, None]
    defense = pb.Defense(manifold=pb.manifolds.Atlas(steps=500), random_state=0).fit(X, y)
    assert defense.predict(rng.normal(size=(200, 5)) + 4).mean() > 0.9


def test_no_centre_is_a_training_row():
    rng = np.random.default_rng(0)
    X = np.r_[rng.standard_cauchy((300, 4)), np.full((20, 4), 9.0), [[-50.0] * 4]]
    y = np.r_[np.arange(300) % 2, [2] * 20, 3]
    defense = pb.Defense(manifold=UNREFINED, scale=None, random_state=0).fit(X, y)
    centres = (defense.manifold_.faithful_.centres + defense.manifold_.origin_).numpy()
    assert np.linalg.norm(centres[:, None] - X, axis=2).min() > 1e-3
    assert defense.predict(X[-2:]).tolist() == [2, 3]


def test_a_given_scale_far_from_the_origin():
    rng, y, offset = np.random.default_rng(0), np.arange(400) % 2, 1.7e12
    atlas = pb.manifolds.Atlas(steps=0, dimension=0, n_charts=1)
    X = (offset + 60.0 * y + rng.normal(0, 25, 400))[:, None]
    defense = pb.Defense(scale=[3.0], manifold=atlas, random_state=0).fit(X, y)
    low, high = offset + 5, offset + 55
    while np.nextafter(low, high) < high:
        middle = low + (high - low) / 2
        low, high = (middle, high) if defense.predict([[middle]])[0] == 0 else (low, middle)
    rows = offset + rng.uniform(5, 20, 300)
    for row, radius in zip(rows, defense.certify(rows[:, None]).radius, strict=True):
        assert 0 < Fraction(radius) < (Fraction(high) - Fraction(row)) / 3


def test_huge_cells_keep_their_neighbours_label(quick):
    rng, y = np.random.default_rng(0), np.arange(400) % 4 == 0
    X = np.where(y, np.exp(rng.normal(12, 1, 400)), rng.normal(0, 1, 400))[:, None]
    assert quick().fit(X, y).predict([[9e99], [1.1e100], [1e300]]).all()


def test_a_table_too_large_for_one_hot_is_refused():
    codes = np.random.default_rng(0).integers(0, 1900, (20_000, 12))
    with pytest.raises(ValueError, match="too much memory"):
        pb.Defense().fit(pd.DataFrame(codes).astype(str).astype("category"), codes[:, 0] % 2)


def test_the_scale_applies_to_a_mixed_table(quick, mixed):
    X = mixed[0].dropna()
    scale, numbers = quick().fit(*mixed).scale_, X.drop(columns="coat")
    scaled = scale.apply(torch.tensor(numbers.to_numpy(float)))
    np.testing.assert_allclose(scale.invert(scaled), numbers, atol=1e-9)
    np.testing.assert_allclose(scale.apply(X)[:, [0, 1, 3, 4, 5]], scaled)
    np.testing.assert_allclose(scaled[:, 0].std(), 1, rtol=0.02)
