"""The simplex, the anchors, the attack, the embedding losses and the general objective."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.manifold._locally_linear import barycenter_kneighbors_graph
from torch import nn
from torch.testing import assert_close

from pullback.training import (
    Anchors,
    EmbeddingLoss,
    ManifoldAttack,
    ManifoldObjective,
    Virtual,
    project_simplex,
)
from pullback.training.pair_losses import KINDS
from pullback.training.state import seeded

LINE = torch.tensor([[0.0], [1.0]])


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def on_line(*positions):
    t = torch.tensor(positions)
    return Virtual(torch.tensor([[0, 1]] * len(t)), torch.stack([1 - t, t], 1))


def peak(model, points, virtual):
    return -((points[:, 0] - 0.5) ** 2)


def noisy_model():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))


@pytest.mark.parametrize("tau", [0, 0.3, 0.9])
def test_projection_matches_the_lagrange_multiplier(tau):
    v, floor = 2 * torch.randn(3, 7, 5, dtype=torch.float64), np.array([tau, 0, 0, 0, 0])
    found = project_simplex(v, tau).flatten(0, 1).numpy()
    for row, gamma in zip(v.flatten(0, 1).numpy(), found, strict=True):
        theta = brentq(lambda t, row=row: np.maximum(row - t, floor).sum() - 1, -20, 20)
        np.testing.assert_allclose(gamma, np.maximum(row - theta, floor), atol=1e-9)


def test_projection_at_its_edges():
    assert project_simplex(torch.tensor([1e30, 1e30, -1e30])).tolist() == [0.5, 0.5, 0]
    assert project_simplex(torch.tensor([[0.0, 9.0]]), tau=1).tolist() == [[1, 0]]
    assert_close(project_simplex(torch.rand(9, 7).bfloat16()).sum(1), torch.ones(9))
    with pytest.raises(ValueError, match=r"tau=1\.5"):
        project_simplex(torch.ones(2), 1.5)


def test_neighbour_anchors_are_a_row_and_its_nearest():
    x = torch.randn(30, 3)
    index, gamma = Anchors("neighbours", per_set=2).draw(x, 7)
    for anchors in index:
        assert anchors.tolist() == (x - x[anchors[0]]).norm(dim=1).argsort()[:5].tolist()
    assert index[0].equal(index[1])
    assert not gamma[0].equal(gamma[1])
    assert_close(gamma.sum(1), torch.ones(7))


def test_random_anchors_are_distinct_with_dirichlet_weights():
    before = torch.get_rng_state()
    index, gamma = Anchors("random").draw(torch.zeros(4, 1), 3000, torch.Generator().manual_seed(0))
    assert (index[:, 0] != index[:, 1]).all()
    assert gamma[:, 0].var().item() == pytest.approx(1 / 8, abs=0.01)  # of Beta(0.5, 0.5)
    assert torch.get_rng_state().equal(before)


def test_one_step_its_limit_and_tau():
    def end(**settings):
        attack = ManifoldAttack(n_iters=1, **settings)
        return attack(nn.Identity(), peak, LINE, on_line(0.1)).virtual.blend(LINE).item()

    # The slope is 0.8 in the second coordinate, and the projection shares it between the two.
    assert end(xi=0.5) == pytest.approx(0.3)
    assert end(xi=0.5, max_step=0.05) == pytest.approx(0.15)
    assert end(xi=0.5, tau=0.8) == pytest.approx(0.2)


def test_a_monotone_attack_judges_each_point_and_shortens_a_failed_step():
    def loss(model, points, virtual):
        return peak(model, points, virtual) * torch.tensor([0.2, 1.0])

    def ends(**settings):
        found = ManifoldAttack(xi=2.5, **settings)(nn.Identity(), loss, LINE, on_line(0.4, 0.4))
        return found.virtual.blend(LINE)[:, 0].tolist()

    assert ends(n_iters=1) == pytest.approx([0.45, 0.65])
    assert ends(n_iters=1, monotone=True) == pytest.approx([0.45, 0.4])
    assert ends(n_iters=2, monotone=True) == pytest.approx([0.475, 0.525])


def test_only_a_share_of_the_points_moves():
    start = on_line(*[0.1] * 20)
    found = ManifoldAttack(share=0.25)(nn.Identity(), peak, LINE, start).virtual
    assert (found.gamma != start.gamma).any(1).sum() == 5


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_alone_and_dropout_is_fixed(fails):
    model, x, masks = noisy_model(), torch.randn(12, 4), []
    model[0].eval().bias.requires_grad_(False)
    model(x).square().sum().backward()
    pending = model(x).sum()
    state, gradient = copy.deepcopy(model.state_dict()), model[3].weight.grad.clone()
    model[2].register_forward_hook(lambda _, __, output: masks.append(output == 0))

    def loss(model, points, virtual):
        assert not any(weight.requires_grad for weight in model.parameters())
        value = model(points).square().sum(1)
        if fails and len(masks) == 3:
            model.eval()
            raise KeyError
        return value

    attack, start = ManifoldAttack(n_iters=3), Anchors().draw(x, 6)
    if fails:
        with pytest.raises(KeyError):
            attack(model, loss, x, start)
    else:
        with torch.no_grad():
            assert not attack(model, loss, x, start).virtual.gamma.equal(start.gamma)
    assert masks[0].any()
    assert [mask.equal(masks[0]) for mask in masks] == [True] * 3
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[3].weight.grad.equal(gradient)
    assert [layer.training for layer in model] == [False, True, True, True]
    assert [weight.requires_grad for weight in model[0].parameters()] == [True, False]
    pending.backward()  # a graph from before the attack is still sound


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lle"])
def test_pair_losses_match_a_loop(kind):
    x, a, weights = torch.randn(7, 3).double(), torch.randn(7, 2).double(), (1, 0.5, 0.1)
    metric = a[:5].T.cov(correction=0).inverse()  # whitening, whatever its rotation
    terms = []
    for i, j in itertools.permutations(range(7), 2):
        given, gap = (x[i] - x[j]).norm(), a[i] - a[j]
        kernel, pull, push = (-(given**2) / 8).exp(), gap @ gap, (1.5 - gap.norm()).relu() ** 2
        term = {
            "mds": (gap.norm() - given) ** 2,
            "eigenmaps": kernel * (gap @ metric @ gap),
            "contrastive": pull if given <= 2 else push,
            "smooth-contrastive": kernel * pull + (1 - kernel) * push,
        }
        terms.append(weights[(i >= 5) + (j >= 5)] * term[kind].item())
    loss = EmbeddingLoss(kind, sigma=2, margin=1.5, pair_weights=weights)
    assert loss(x, a, n_virtual=2).item() == pytest.approx(np.mean(terms), rel=1e-5)


def test_lle_matches_scikit_learns_weights():
    x, a = torch.randn(20, 6).double(), torch.randn(20, 2).double()
    residual = a.numpy() - barycenter_kneighbors_graph(x.numpy(), 4) @ a.numpy()
    metric = np.linalg.inv(np.cov(a.numpy().T, ddof=0))
    expected = ((residual @ metric) * residual).sum(1).mean()
    assert EmbeddingLoss("lle", n_neighbors=4)(x, a).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_objective_is_raised_by_the_attack_and_survives_repeats(kind):
    model, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(16, 4)

    def value(x, n_iters):
        attack = ManifoldAttack(n_iters=n_iters, max_step=0.05, monotone=True)
        generator = torch.Generator().manual_seed(0)
        return ManifoldObjective(model, EmbeddingLoss(kind), attack=attack, generator=generator)(x)

    assert value(x, 3) > value(x, 0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = value(x[:1].repeat(6, 1), 2)
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_objective_adds_its_two_terms():
    class TwoHeads(nn.Module):
        def forward(self, x):
            return x[:, :3], 2 * x

    x, y, unlabelled = torch.randn(5, 4), torch.arange(5) % 3, torch.randn(7, 4)
    objective = ManifoldObjective(TwoHeads(), weight=0.3, n_virtual=0)
    for extra, rows in (None, x), (unlabelled, torch.cat([x, unlabelled])):
        expected = (
            nn.functional.cross_entropy(x[:, :3], y) + 0.3 * torch.pdist(rows).square().mean()
        )
        assert_close(objective(x, y, extra), expected)
