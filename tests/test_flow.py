"""The flow, its solver, and the first paper's experiments."""

import json

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.svm import SVC

import pullback as pb
from pullback import topology
from pullback.experiments.topology import reproduce
from pullback.manifolds import Curves, Flow
from pullback.manifolds.solver import descend


@pytest.fixture(scope="module")
def circles():
    X, y = Curves("circles").draw(1000, 0)
    return pb.Defense(manifold=Flow(steps=400), scale=None, random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def moons_flow():
    return Flow().fit(*Curves("moons").draw(1000, 0), random_state=0)


@pytest.fixture(scope="module")
def ignorant():
    return Flow(False, "paper", 600).fit(*Curves("moons").draw(600, 0), random_state=0)


def test_the_default_flow_has_the_datas_topology_and_projects_well(circles, moons_flow):
    window = topology.grid([-2, -2], [2.6, 2], 200)
    for name, flow, betti in ("circles", circles.manifold_, (2, 2)), ("moons", moons_flow, (2, 0)):
        assert (
            topology.region_betti(topology.superlevel_set(flow.log_density, 0.01, window)) == betti
        )
        moved, origins = Curves(name).offset_points(100, 0.2, 1)
        found = flow.project(moved)
        assert (found.points - origins).norm(dim=1).mean() <= 0.04
        assert found.converged.double().mean() > 0.95


def test_densities_integrate_to_one_and_match_their_samples(circles, moons_flow, ignorant):
    points = topology.grid([-3, -3], [3, 3], 250).reshape(-1, 2)
    for flow in (circles.manifold_, moons_flow, ignorant):
        mass = flow.log_density(points).exp().numpy() * (6 / 249) ** 2
        samples = flow.sample(20_000, torch.Generator().manual_seed(0))[0]
        assert mass.sum() == pytest.approx(1, abs=0.01)
        assert mass[points[:, 1] > 0.4].sum() == pytest.approx(
            float((samples[:, 1] > 0.4).double().mean()), abs=0.02
        )


def test_the_inverse_and_the_determinant_agree_with_autograd(moons_flow):
    network, x, component = (
        moons_flow.network_,
        torch.tensor([[0.3, 0.7]]).double(),
        torch.tensor([0]),
    )
    z, log_jacobian = network.encode(x, component)
    jacobian = torch.autograd.functional.jacobian(lambda v: network.encode(v, component)[0], x)
    torch.testing.assert_close(log_jacobian[0], jacobian.view(2, 2).slogdet()[1])
    torch.testing.assert_close(network.decode(z, component), x, atol=1e-5, rtol=0)


def test_extreme_latents_decode_to_finite_rows(moons_flow, ignorant):
    z = torch.randn(100_000, 2, generator=torch.Generator().manual_seed(0))
    z[::50] = 50 * z[::50].sign()
    for flow in (moons_flow, ignorant):
        assert flow.decode(z, torch.zeros(len(z), dtype=torch.long)).isfinite().all()


def test_a_class_of_two_pieces_gets_two_components():
    X, blob = make_blobs(900, centers=[[0, 0], [10, 0], [20, 0]], random_state=0)
    flow = Flow(steps=20).fit(X, blob % 2, random_state=0)
    assert flow.labels_.tolist() == [0, 0, 1]


def test_a_row_gets_the_same_answer_alone_in_any_mode_and_after_saving(circles, tmp_path):
    moved = Curves("circles").offset_points(20, 0.2, 1)[0].numpy()
    expected = circles.transform(moved)
    circles.save(tmp_path / "d")
    with torch.inference_mode():
        np.testing.assert_array_equal(pb.load(tmp_path / "d").transform(moved), expected)
        np.testing.assert_allclose(circles.transform(moved[[7]])[0], expected[7], atol=1e-9)
    np.testing.assert_array_equal(circles.predict_proba(moved).argmax(1), circles.predict(moved))


def test_a_flow_proves_nothing_and_says_so(circles):
    with pytest.warns(UserWarning, match="cannot prove a radius"):
        result = circles.certify([[0, 1.0], [1e6, 1e6], [np.nan, np.nan]])
    assert np.isnan(result.radius).all()
    assert result.flagged.tolist() == [False, True, True]


def test_wild_scales_and_a_constant_column_give_a_finite_fit():
    X, y = make_blobs(500, 19, random_state=0)
    X = np.c_[X * np.logspace(-3, 6, 19), np.full(500, 7.0)]
    defense = pb.Defense(manifold=Flow(steps=100), random_state=0).fit(X, y)
    assert defense.score(X, y) > 0.95
    assert (defense.transform(X)[:, -1] == 7).all()


def test_the_audit_finds_the_class_ignorant_bridge(ignorant, moons_flow):
    X, y = Curves("moons").draw(1000, 0)
    assert topology.audit(X, y, ignorant).bridged
    assert not topology.audit(X, y, moons_flow).bridged


def test_a_manifold_without_classes_needs_an_estimator(moons):
    flow = Flow(class_aware=False, steps=100)
    with pytest.raises(ValueError, match="needs an estimator"):
        pb.Defense(manifold=flow).fit(*moons)
    assert pb.Defense(SVC(), flow, random_state=0).fit(*moons).score(*moons) > 0.95


def test_curves_keep_their_units_in_a_defence(tmp_path):
    pb.Defense(manifold=Curves("circles")).fit(*Curves("circles").draw(200, 0)).save(tmp_path / "d")
    np.testing.assert_allclose(pb.load(tmp_path / "d").transform([[0.36, 0.48]]), [[0.3, 0.4]])


def test_the_solver_finds_each_rows_own_minimum():
    targets = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)).double()

    def objective(x, rows):
        return ((x - targets[rows]).square() * torch.tensor([1, 5, 30])).sum(1)

    found = descend(objective, torch.zeros_like(targets), 0.1, 200, 1e-12)
    assert found.converged.all()
    torch.testing.assert_close(found.variables, targets, atol=1e-4, rtol=0)
    assert not descend(objective, torch.zeros_like(targets), 0.1, 2, 1e-12).converged.any()


def test_reproduce_writes_the_table_and_every_figure(tmp_path, monkeypatch):
    monkeypatch.setattr("pullback.manifolds.solver.PAPER_STEPS", 12)
    monkeypatch.setattr("pullback.topology.auditing._DRAWS", 300)
    monkeypatch.setattr("pullback.experiments.study.RESOLUTION", 40)
    reproduce(tmp_path, 5, 6, 0, lambda done: None, default_steps=5)
    errors = json.loads((tmp_path / "table2.json").read_text())["projection_error"]
    assert errors["spirals"]["Input left alone"]["mean"] == pytest.approx(0.2)
    assert errors["circles"]["Ideal INC"]["mean"] < 1e-8
    assert sorted(path.name[6] for path in tmp_path.glob("*.png")) == list("2345678")
