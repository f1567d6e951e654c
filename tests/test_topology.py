"""Betti numbers, the separation theorem and the audit."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import i0e
from sklearn.datasets import make_blobs, make_swiss_roll

import pullback as pb
from pullback import topology
from pullback.manifolds import Curves
from pullback.topology import audit, betti_numbers

SHAPES = {"moons": (2, 0), "spirals": (3, 0), "circles": (2, 2)}


def circle(n, noise=0.05, turn=2 * math.pi):
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, turn, n)
    return np.c_[np.cos(angle), np.sin(angle)] + noise * rng.normal(size=(n, 2))


@pytest.mark.parametrize("name", SHAPES)
def test_betti_numbers_ignore_units_repeats_and_outliers(name):
    X = Curves(name).draw(600, 0)[0].numpy()
    outliers = np.random.default_rng(0).uniform(X.min(0) - 1, X.max(0) + 1, (12, 2))
    for cloud in (X, X * 1e-6 + 5, X * [1e-2, 1e4], np.repeat(X, 3, 0), np.r_[X, outliers]):
        assert betti_numbers(cloud) == SHAPES[name]


@pytest.mark.parametrize(
    ("cloud", "expected"),
    [
        (circle(100), (1, 1)),
        (circle(600, turn=5.3), (1, 0)),
        (np.r_[circle(500), circle(500) + np.array([2, 0])], (1, 2)),
        (make_blobs(900, centers=[[0, 0], [12, 0], [0, 12]], random_state=0)[0], (3, 0)),
        (make_swiss_roll(1500, noise=0.1, random_state=0)[0], (1, 0)),
        (np.ones((50, 3)), (1, 0)),
    ],
)
def test_betti_numbers_of_known_shapes(cloud, expected):
    assert betti_numbers(cloud) == expected


def test_a_sphere_has_a_void():
    X = np.random.default_rng(0).normal(size=(800, 3))
    assert betti_numbers(X / np.linalg.norm(X, axis=1, keepdims=True), max_dim=2) == (1, 0, 1)


def test_a_large_cloud_is_subsampled():
    betti = betti_numbers(circle(50_000, 0.1))
    assert (betti, betti.n_used, betti.sparse) == ((1, 1), 4000, False)


def test_radii_match_closed_forms():
    sigma = np.array([0.1, 0.3, 0.2])
    level = math.exp(-4.5) / ((2 * math.pi) ** 1.5 * sigma.prod())  # three deviations out
    assert topology.bounding_radius(level, sigma, 3) == pytest.approx(0.9)
    assert topology.guaranteeing_radius(level, sigma, 3) == pytest.approx(0.3)
    with pytest.raises(ValueError, match="noise's peak"):
        topology.bounding_radius(1e3, 1.0)


def test_omega_and_distance_match_closed_forms():
    nodes, labels = Curves("circles").nodes(2000)
    # The least mass is on the outer circle, of which a ball cuts an arc of 4 asin(epsilon / 2).
    assert topology.omega(nodes, 0.3) == pytest.approx(math.asin(0.15) / math.pi, rel=0.01)
    assert topology.classwise_distance(nodes, labels) == pytest.approx(0.5)
    spirals = Curves("spirals").nodes(2000)
    assert topology.classwise_distance(*spirals) == pytest.approx(1 / math.sqrt(3), rel=0.01)


@pytest.mark.parametrize("name", SHAPES)
def test_the_theorems_conclusion_holds_where_its_condition_does(name):
    curves = Curves(name)
    nodes, labels = curves.nodes()
    theorem = topology.separation(nodes, labels, curves.noise)
    assert theorem.holds
    assert (curves.log_density(nodes) >= theorem.log_threshold).all()
    window = topology.grid(nodes.amin(0).numpy() - 0.4, nodes.amax(0).numpy() + 0.4, 200)
    region = topology.superlevel_set(curves.log_density, theorem.threshold, window)
    assert topology.region_betti(region) == SHAPES[name]
    assert not topology.separation(nodes, labels, 0.15).holds
    estimate = topology.estimate_separation(*curves.draw(1000, 0))
    assert estimate.holds
    assert estimate.sigma == pytest.approx(0.05, rel=0.15)
    assert estimate.distance == pytest.approx(theorem.distance, rel=0.25)


def test_curves_density_matches_the_closed_form_for_circles():
    r = np.linspace(0.3, 1.2, 19)
    rings = [np.exp(-((r - R) ** 2) / 0.005) * i0e(r * R / 0.0025) for R in (1, 0.5)]
    expected = np.mean(rings, 0) / (2 * math.pi * 0.0025)
    np.testing.assert_allclose(Curves("circles").log_density(np.c_[r, 0 * r]).exp(), expected, 1e-5)


def test_curves_sample_by_arc_length_and_project_exactly():
    curves = Curves("spirals")
    # On this spiral the arc length grows in step with the radius.
    radii = curves.nodes(100)[0][:100].norm(dim=1)
    np.testing.assert_allclose(radii.diff(), 5 / math.sqrt(2) / 100, rtol=1e-4)
    moved, origins = curves.offset_points(100, 0.2, 0)
    torch.testing.assert_close(curves.project(moved).points, origins, atol=1e-8, rtol=0)


@pytest.mark.parametrize("name", SHAPES)
def test_the_atlas_stays_on_the_data_and_has_its_topology(name):
    curves = Curves(name)
    X, y = curves.draw(1000, 0)
    defense = pb.Defense(scale=None, random_state=0).fit(X, y)
    moved, origins = curves.offset_points(100, 0.2, 1)
    assert (defense.transform(moved) - origins).norm(dim=1).mean() <= 0.03
    window = topology.grid(X.amin(0).numpy() - 0.5, X.amax(0).numpy() + 0.5)
    unflagged = ~defense.flag(window.reshape(-1, 2)).reshape(300, 300)
    assert topology.region_betti(unflagged) == SHAPES[name]


def test_the_audit_finds_a_thin_bridge_and_passes_true_samples():
    X, y = Curves("moons").draw(800, 0)
    fresh = Curves("moons").draw(2000, 1)[0].numpy()
    honest = audit(X, y, fresh)
    assert honest.data == honest.generated == {0: (1, 0), 1: (1, 0)}
    assert honest.off_data.mean() < 0.03
    assert not honest.bridged
    bridge = np.c_[np.zeros(60), np.linspace(0.5, 1, 60)]
    found = audit(X, y, np.r_[bridge, fresh])
    assert found.bridged
    assert found.bridging[25:35].all()


def test_the_audit_sees_a_lost_loop_and_admits_sparse_data(quick):
    X, y = Curves("circles").draw(600, 0)
    assert audit(X, y, X[(y == 1) | (X[:, 0] < 0.5)]).mismatched == [0]
    assert not audit(X * 100, y, quick().fit(X * 100, y).manifold_).mismatched
    wide = np.random.default_rng(0).normal(size=(300, 30))
    assert "too sparse" in audit(wide, np.arange(300) % 2, wide + 0.1).findings()[-1]


def test_the_audit_command(run, tmp_path, quick, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = Curves("moons").draw(500, 0)
    table = pd.DataFrame(X.numpy(), columns=["a", "b"])
    table.assign(y=y.numpy()).to_csv("data.csv", index=False)
    ((table + table[::-1].to_numpy()) / 2)[["b", "a"]].to_csv("fake.csv", index=False)
    quick().fit(table, y).save("d")
    code, out, _ = run(
        "audit", "data.csv", "--target", "y", "--samples", "fake.csv", "--plot", "a.png"
    )
    assert (code, "form a bridge" in out) == (0, True)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "No bridge" in run("audit", "data.csv", "--target", "y", "--defense", "d")[1]
