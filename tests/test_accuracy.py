"""Seeded fits of bundled data, pinned so that no change costs accuracy unnoticed."""

import pytest
from sklearn import datasets

import pullback as pb


@pytest.mark.parametrize(
    ("name", "scale", "epsilon", "clean", "certified"),
    [
        ("digits", None, 8.0, 98.7, 78.2),
        ("breast_cancer", "standard", 1.0, 95.4, 82.4),
        ("wine", "auto", 1.0, 94.4, 75.3),
    ],
)
def test_clean_and_certified_accuracy(name, scale, epsilon, clean, certified):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    defense = pb.Defense(epsilon=epsilon, scale=scale, random_state=0).fit(X[::2], y[::2])
    result = defense.certify(X[1::2])
    right = result.label == y[1::2]
    found = 100 * right.mean(), 100 * (right & (result.radius >= epsilon)).mean()
    assert found == pytest.approx((clean, certified), abs=max(1.5, 250 / len(right)))
