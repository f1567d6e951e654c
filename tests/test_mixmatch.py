"""MixMatch, its attack and its weight average."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
from torch import nn
from torch.testing import assert_close

from pullback.training import EMA, AdversarialMixMatch
from pullback.training.state import seeded

paper = partial(AdversarialMixMatch.paper, setting=1, total_steps=None)


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


@pytest.mark.parametrize(("make", "error"), [(paper, 1e-5), (AdversarialMixMatch, 0.9)])
def test_batchnorm_sees_both_kinds_of_row_once(make, error):
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=None), nn.Linear(1, 2))
    mixmatch = make(model, 2, n_augmentations=1)
    mixmatch(torch.zeros(4, 1), torch.arange(4) % 2, torch.full((60, 1), 8.0)).backward()
    assert model[0].running_mean.item() == pytest.approx(8 * 60 / 64, abs=error)
    assert model[0].num_batches_tracked == 1
    assert not mixmatch.guess(torch.randn(6, 1)).requires_grad


def test_guesses_are_averaged_and_then_sharpened():
    variants = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log()
    guess = AdversarialMixMatch(nn.Identity(), 2).guess(variants)
    assert_close(guess, torch.tensor([[0.49, 0.09]] * 2) / 0.58)


@pytest.mark.parametrize("per_sample", [False, True])
def test_the_loss_its_ramp_and_its_gradient(per_sample):
    model, x, y, u = nn.Linear(3, 2), torch.randn(4, 3), torch.arange(4) % 2, torch.randn(6, 3)
    # So small an alpha draws weights of 1, which leaves each row as it is.
    settings = {"alpha": 1e-6, "n_iters": 0, "total_steps": 3, "per_sample": per_sample}
    mixmatch = AdversarialMixMatch(model, 2, **settings)
    for w in 0, 37.5, 75:
        p = model(u).softmax(1)
        guess = (p**2 / (p**2).sum(1, keepdim=True)).detach()
        expected = nn.functional.cross_entropy(model(x), y) + w * nn.functional.mse_loss(p, guess)
        loss = mixmatch(x, y, u)
        assert_close(loss, expected)
        assert_close(*(torch.autograd.grad(value, model.weight) for value in (loss, expected)))


@pytest.mark.parametrize("make", [AdversarialMixMatch, paper])
def test_the_attack_raises_the_loss_and_keeps_half_of_each_row(make):
    model, rows, seen = nn.Linear(8, 2), torch.eye(8), []
    model.weight.data *= 20
    model.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))

    def loss(seed, **settings):
        generator = torch.Generator().manual_seed(seed)
        mixmatch = make(model, 2, generator=generator, n_augmentations=1, **settings)
        value = mixmatch(rows[:4], torch.arange(4) % 2, rows[4:]).item()
        assert seen[-1].diagonal().min() >= 0.5
        return value

    gains = [loss(seed) - loss(seed, n_iters=0) for seed in range(20)]
    assert sum(gains) > 1
    assert np.mean(np.array(gains) >= 0) >= (1 if make is paper else 0.7)  # only it checks its step


def test_a_loop_learns_from_ten_labels():
    X, y = map(torch.tensor, make_moons(300, noise=0.05, random_state=0))
    X, few = 2 * (X - X.mean(0)).float(), torch.cat([(y == c).nonzero()[:5, 0] for c in (0, 1)])
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    mixmatch, average = AdversarialMixMatch(model, 2, unlabelled_weight=1), EMA(model)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        mixmatch(X[few], y[few], X[torch.randint(300, (10,))]).backward()
        optimiser.step()
        average.update(model)
    assert (average(X).argmax(1) == y).float().mean() > 0.8


def test_the_average_warms_up_to_its_decay():
    model = nn.BatchNorm1d(1)
    average, expected = EMA(model, decay=0.15), 0.0
    for value, decay in (1, 0), (2, 0.1), (3, 0.15):
        model.bias.data.fill_(value)
        model.running_mean.fill_(value)
        model.num_batches_tracked.fill_(value)
        average.update(model)
        expected = decay * expected + (1 - decay) * value
    assert average.module.bias.item() == pytest.approx(expected)
    assert average.module.running_mean.item() == pytest.approx(expected)
    assert average.module.num_batches_tracked == 3
