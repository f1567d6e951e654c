"""The same code on a GPU. These are skipped where there is none."""

import numpy as np
import pytest
import torch

import pullback as pb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_fit_repeats_and_agrees_with_the_cpu(digits, tmp_path):
    X, y, X_test, y_test = (torch.tensor(part, device="cuda") for part in digits)
    first, second = (pb.Defense(epsilon=0.5, scale=None, random_state=0).fit(X, y) for _ in "ab")
    result = first.certify(X_test)
    np.testing.assert_array_equal(result.radius, second.certify(X_test).radius)
    assert (result.label == digits[3]).mean() > 0.93
    assert first.transform(X_test).device == first.as_module()(X_test).device == y_test.device
    first.save(tmp_path / "d")
    on_cpu = pb.load(tmp_path / "d").certify(digits[2])
    np.testing.assert_array_equal(on_cpu.label, result.label)
    np.testing.assert_allclose(on_cpu.radius, result.radius, atol=1e-9)


def test_images_on_a_gpu_agree_with_the_cpu_and_survive_an_attack(digits, tmp_path):
    x = torch.tensor(digits[0], device="cuda").view(-1, 1, 8, 8)
    x, y = torch.nn.functional.interpolate(x, 24, mode="bilinear"), digits[1]
    defense = pb.Defense(None, pb.manifolds.Atlas(steps=100), 1.5, random_state=0)
    defense.fit(x[:1000], y[:1000]).save(tmp_path / "d")
    on_cpu = pb.load(tmp_path / "d").certify(x[1000:].cpu())
    np.testing.assert_allclose(on_cpu.radius, defense.certify(x[1000:]).radius, atol=1e-8)
    result = pb.evaluate(defense, x[1000:1050], y[1000:1050], random_state=0, effort=0.3)
    assert 0.3 < result.certified_accuracy <= result.robust_accuracy


def test_a_mixed_table_and_a_cpu_model(quick, mixed):
    X, y = mixed
    defense = quick(lambda rows: (rows["weight"] - 8).to_numpy(), device="cuda").fit(X, y)
    assert (defense.certify(X).label == y).mean() > 0.95
    assert set(defense.transform(X)["coat"]) == {"rough", "soft"}
