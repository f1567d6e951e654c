"""The embedding: as a transformer, as a command, and as the paper's experiment."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import pdist
from sklearn.datasets import make_classification, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import pullback as pb
from pullback.experiments import embedding as experiment
from pullback.training.pair_losses import KINDS
from pullback.training.state import seeded

ROLL = make_swiss_roll(600, random_state=0)[0]


@parametrize_with_checks([pb.ParametricEmbedding(steps=2, random_state=0)])
def test_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("loss", KINDS)
def test_new_swiss_roll_rows_keep_their_neighbours(loss):
    model = pb.ParametricEmbedding(loss, virtual="attack", steps=100, batch_size=64, random_state=0)
    a = make_pipeline(StandardScaler(), model).fit(ROLL[:500]).transform(ROLL[500:])
    assert np.linalg.eigvalsh(np.cov(a.T)).min() > 0.05
    assert trustworthiness(StandardScaler().fit(ROLL[:500]).transform(ROLL[500:]), a) > 0.8
    assert model.loss_curve_[-20:].mean() < model.loss_curve_[:20].mean()


def test_default_mds_has_far_less_stress_than_pca_on_unseen_rows():
    X = 1e3 * make_classification(1200, 40, n_informative=10, random_state=0)[0] + 1e9

    def stress(model):
        return np.square(pdist(model.fit(X[:900]).transform(X[900:])) - pdist(X[900:])).sum()

    assert stress(pb.ParametricEmbedding(random_state=0)) < 0.6 * stress(PCA(2))


def test_eigenmaps_are_white_on_the_training_rows():
    a = pb.ParametricEmbedding("eigenmaps", 3, steps=5, random_state=0).fit_transform(ROLL)
    np.testing.assert_allclose(a.mean(0), 0, atol=1e-6)
    np.testing.assert_allclose(np.cov(a.T, ddof=0), np.eye(3), atol=1e-4)


def test_a_users_network_is_copied_and_fits_repeat():
    with seeded(0):
        network = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.BatchNorm1d(3), nn.Linear(3, 2))
    X, before, state = ROLL[:, None], copy.deepcopy(network.state_dict()), torch.get_rng_state()
    model = pb.ParametricEmbedding(network=network, virtual="attack", steps=5, random_state=0)
    first = model.fit_transform(X)
    with torch.inference_mode():
        np.testing.assert_array_equal(model.fit_transform(torch.tensor(X)), first)
    np.testing.assert_allclose(model.transform(X[:1]), first[:1], rtol=1e-5)
    assert not np.allclose(model.set_params(virtual="random").fit_transform(X), first)
    torch.testing.assert_close(network.state_dict(), before)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"loss": "tsne"}, "loss='tsne' must be one of 'mds'"),
        ({"steps": 0}, "steps=0"),
        ({"pair_weights": (1, -1, 1)}, "pair_weights=-1"),
        ({"network": nn.Identity()}, r"shaped \(3,\), but n_components=2"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(ValueError, match=words):
        pb.ParametricEmbedding(**settings).fit(ROLL)


def test_a_diverged_fit_raises():
    with pytest.raises(FloatingPointError, match="diverged"):
        pb.ParametricEmbedding(learning_rate=1e30, steps=3, random_state=0).fit(ROLL)


def test_a_row_that_overflows_is_refused():
    with pytest.raises(ValueError, match="too large"):
        pb.ParametricEmbedding(steps=1, random_state=0).fit(ROLL).transform([[1e200, 0, 0]])


def test_the_command_embeds_a_mixed_table_and_new_rows(run, mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = mixed[0].assign(pet=np.where(mixed[1] == "cat", "=cat", r"$\dog{$"))
    table.to_csv("all.csv", index=False)
    table.iloc[5:9, ::-1].drop(columns="pet").to_csv("new.csv", index=False)
    shared = "embed", "all.csv", "--target", "pet", "--steps", 5
    assert run(*shared, "--out", "a.csv", "--plot", "a.png")[0] == 0
    assert run(*shared, "--out", "b.csv", "--rows", "new.csv")[0] == 0
    whole, part = pd.read_csv("a.csv"), pd.read_csv("b.csv")
    assert set(whole["pet"]) == {"'=cat", r"$\dog{$"}
    np.testing.assert_allclose(part, whole.iloc[5:9, :2], atol=1e-5)
    assert Image.open("a.png").format == "PNG"
    assert "overwritten" in run(*shared, "--out", "all.csv")[2]


def test_reproduce_prints_each_case_and_draws_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "SIZES", {"eigenmaps": experiment.SIZES["eigenmaps"]})
    code, out, _ = run("reproduce", "embedding", "--seeds", 1, "--steps", 2, "--out", tmp_path)
    assert code == 0
    assert out.count("All samples") == len(list(tmp_path.glob("*.png"))) == 2
