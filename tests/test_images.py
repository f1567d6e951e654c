"""Images: warps, the range of their pixels, and defences through a decoder."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import pullback as pb
from pullback.certifiers.warps import RandomWarp
from pullback.manifolds import Generator
from pullback.training.state import seeded


class TwoLines(nn.Module):
    """Class y is the line at height 2y, as a 1 by 2 image."""

    def __init__(self):
        super().__init__()
        self.length = nn.Parameter(torch.tensor(2.0))

    def forward(self, z, y=0):
        return torch.stack([self.length * z[:, 0], 2.0 * y + 0 * z[:, 0]], 1)[:, None]


@pytest.fixture
def lines():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    return np.c_[2 * rng.normal(size=400), 2 * y + 0.05 * rng.normal(size=400)][:, None], y


def test_a_conditional_decoder_classifies_and_is_left_alone(lines):
    decoder = TwoLines()
    defense = pb.Defense(manifold=Generator(decoder, 1, conditional=True), random_state=0).fit(
        *lines
    )
    rows = np.array([[[1.0, 0.4]], [[-3.0, 1.7]]])
    np.testing.assert_allclose(defense.transform(rows), [[[1, 0]], [[-3, 2]]], atol=0.02)
    assert defense.predict(rows).tolist() == [0, 1]
    assert decoder.training
    assert decoder.length.requires_grad
    near, far = (
        pb.evaluate(defense, lines[0][:20], lines[1][:20], e, effort=0.3) for e in (0.8, 1.3)
    )
    assert (near.accuracy_ignoring_flags, far.accuracy_ignoring_flags) == (1, 0)
    assert near.certified_accuracy is None


def test_a_plain_decoder_purifies_for_an_estimator(lines):
    X = lines[0][lines[1] == 0]
    y = X[:, 0, 0] > 0
    defense = pb.Defense(LogisticRegression().fit(X[:, 0], y), Generator(TwoLines(), 1)).fit(X, y)
    assert defense.score(X, y) > 0.97
    assert defense.flag(X + np.array([0, 1])).all()


@pytest.mark.parametrize("shape", [(20, 20), (3, 20, 20), (20, 20, 3)])
def test_warps_move_images_a_little_in_any_layout(shape):
    ramp = torch.linspace(0, 1, 20)[:, None].expand(20, 20)
    images = (ramp[:, :, None] if shape[-1] == 3 else ramp).expand(50, *shape)
    warped = RandomWarp()(images, torch.Generator().manual_seed(0))
    assert RandomWarp.suits(list(shape))
    assert 0.01 < (warped - images).abs().max() < 0.2
    torch.testing.assert_close(RandomWarp(0, 0)(images, torch.Generator()), images)


def test_the_fit_learns_from_an_augmentation_in_the_rows_own_units(quick):
    y = np.arange(200) % 2
    X = 100 + 10 * np.c_[y, y] + np.random.default_rng(0).normal(size=(200, 2))

    def scramble_second_column(rows, generator):
        return torch.stack([rows[:, 0], rows[:, 1].uniform_(90, 120, generator=generator)], 1)

    probes = [[100, 118], [110, 92]]
    assert quick(epsilon=0.4).fit(X, y).predict(probes).tolist() == [1, 0]
    assert quick(epsilon=0.4, augment=scramble_second_column).fit(X, y).predict(
        probes
    ).tolist() == [0, 1]


def test_the_vae_example_runs(digits, tmp_path, capsys):
    x, y = (255 * digits[0]).astype(np.uint8).reshape(-1, 8, 8), digits[1]
    np.savez(tmp_path / "d.npz", x_train=x[5:], y_train=y[5:], x_test=x[:5], y_test=y[:5])
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "vae.py"))
    with seeded(0):
        example["main"](tmp_path / "d.npz", steps=150, n_rows=5, epsilon=0, effort=0.1)
    clean = re.findall(r"(?:VAE|classifier) \| (\d+)%", capsys.readouterr().out)
    assert len(clean) == 3
    assert min(map(int, clean)) >= 60


@pytest.fixture(scope="module")
def large_digits(digits):
    """Digits of 24 by 24 pixels, which are warped and trained in a subspace."""
    x = nn.functional.interpolate(torch.tensor(digits[0]).view(-1, 1, 8, 8), 24, mode="bilinear")
    x, y = (2 * x - 0.5).clamp(0, 1).float(), digits[1]
    atlas = pb.manifolds.Atlas(dimension=6, steps=60)
    return pb.Defense(None, atlas, 2.0, random_state=0).fit(x[:1000], y[:1000]), x[1000:], y[1000:]


def test_an_image_is_judged_as_its_clipped_form_but_flagged_for_the_excess(large_digits, tmp_path):
    defense, x, y = large_digits
    defense.save(tmp_path / "d")
    inside, outside = defense.certify(x), pb.load(tmp_path / "d").certify(x - 5 * (x == 0))
    assert (inside.label == y).mean() > 0.9
    np.testing.assert_array_equal(outside.label, inside.label)
    np.testing.assert_allclose(outside.radius, inside.radius)
    assert outside.flagged.all()


def test_the_radius_of_an_image_is_tight_under_attack(large_digits):
    defense, x, y = large_digits
    epsilon = float(np.median(defense.certify(x[:60]).radius))
    result = pb.evaluate(defense, x[:60], y[:60], epsilon, random_state=0, effort=0.5)
    assert 0.4 < result.certified_accuracy <= result.robust_accuracy
    assert result.accuracy_ignoring_flags < result.certified_accuracy + 0.06
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
