"""Large files, clusters and ART."""

import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from distributed import Client, LocalCluster
from sklearn.linear_model import LogisticRegression

import pullback as pb
from pullback.deployment import scoring
from pullback.deployment.art import Pullback
from pullback.files.reader import Reader


@pytest.fixture
def saved(quick, mixed, tmp_path, monkeypatch):
    """A defence, and its rows as twelve Parquet files, whose names do not sort as text."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    for i, rows in enumerate(np.array_split(np.arange(400), 12)):
        mixed[0].iloc[rows].to_parquet(f"rows/part.{i}.parquet", row_group_size=10)
    (tmp_path / "rows/_SUCCESS").touch()
    quick().fit(*mixed).save("d")
    return pb.load("d")


def test_a_folder_of_parquet_files_keeps_its_order(run, saved, mixed):
    assert run("predict", "d", "rows", "--out", "p.csv")[0] == 0
    written, expected = pd.read_csv("p.csv"), saved.certify(mixed[0])
    for name in written:
        assert written[name].tolist() == pytest.approx(getattr(expected, name).tolist())


def test_a_column_in_the_folders_names(run, saved, mixed):
    mixed[0].to_parquet("by_coat", partition_cols=["coat"])
    assert run("predict", "d", "by_coat", "--out", "p.csv")[0] == 0
    expected = saved.certify(mixed[0].sort_values("coat", kind="stable"))
    np.testing.assert_allclose(pd.read_csv("p.csv")["radius"], expected.radius)


def test_a_terminated_run_leaves_only_the_old_output(run, saved, tmp_path, monkeypatch):
    (tmp_path / "p.csv").write_text("before")
    before, lines, calls = set(tmp_path.iterdir()), scoring._lines, []

    def terminated_midway(*arguments):
        calls.append(1)
        return lines(*arguments) if len(calls) < 5 else signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(scoring, "_lines", terminated_midway)
    assert run("predict", "d", "rows", "--out", "p.csv")[0] == 143
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "p.csv").read_text() == "before"


def test_a_cluster_that_loses_a_worker_gives_the_serial_rows(
    run, saved, mixed, tmp_path, monkeypatch
):
    monkeypatch.setattr("pullback.evaluation.evaluating.GROUP_ROWS", 10)
    X, y = (part[:100] for part in mixed)
    settings = {"epsilon": 2 * saved.epsilon_, "random_state": 0, "effort": 0.1}
    serial = pb.evaluate(saved, X, y, **settings)
    scoring.score(saved.guard_, tmp_path / "rows", tmp_path / "serial.csv", Reader())
    place = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **place) as cluster,
        Client(cluster) as client,
    ):
        killed = []

        def kill_once(*_):
            if not killed:
                working = max(client.processing().items(), key=lambda pair: len(pair[1]))[0]
                killed.append(client.run(os.getpid, workers=[working])[working])
                os.kill(killed[0], signal.SIGKILL)

        address = cluster.scheduler_address
        scoring.score(
            saved.guard_, tmp_path / "rows", tmp_path / "p.csv", Reader(), address, kill_once
        )
        assert killed.pop()
        client.wait_for_workers(2)
        spread = pb.evaluate(saved, X, y, **settings, progress=kill_once, scheduler=client)
        assert killed
        assert run("predict", "d", "rows", "--out", "q.csv", "--scheduler", address)[0] == 0
    assert len({(tmp_path / name).read_bytes() for name in ("p.csv", "q.csv", "serial.csv")}) == 1
    assert 0 < serial.wrong.mean() < 1
    pd.testing.assert_frame_equal(spread.adversarial, serial.adversarial)
    pd.testing.assert_frame_equal(
        serial.adversarial[~serial.wrong], X[~serial.wrong], check_dtype=False
    )
    np.testing.assert_array_equal(spread.broken, serial.broken)
    np.testing.assert_array_equal(serial.right, saved.predict(X) == y)


def test_everything_else_works_without_the_extras(saved):
    code = """if True:
        import sys
        extras = "art dask distributed lightgbm onnx onnxruntime timm xgboost"
        sys.modules.update(dict.fromkeys(extras.split()))
        import pullback as pb
        from pullback.cli import main
        [getattr(pb, name) for name in pb.__all__]
        for words in "predict d rows", "predict d rows --scheduler x", "export d":
            try:
                main([*words.split(), "--out", "o"])
            except SystemExit as stop:
                print(stop.code)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "1", "1"], done.stderr
    assert "[dask]" in done.stderr
    assert "[onnx]" in done.stderr


@pytest.mark.parametrize("kind", ["torch", "sklearn"])
def test_art_sees_pulled_back_rows_and_gets_a_gradient(digits, digits_defense, kind):
    model, X, y = LogisticRegression(max_iter=300).fit(*digits[:2]), *digits[2:]
    X, adapter = X[:100].astype(np.float32), {"preprocessing_defences": Pullback(digits_defense)}
    if kind == "torch":
        module = torch.nn.Linear(64, 10)
        module.weight.data, module.bias.data = (
            torch.tensor(p).float() for p in (model.coef_, model.intercept_)
        )
        wrapped = PyTorchClassifier(
            module, torch.nn.CrossEntropyLoss(), (64,), 10, device_type="cpu", **adapter
        )
    else:
        wrapped = SklearnClassifier(model, **adapter)
    noisy = X + np.random.default_rng(0).normal(0, 0.5, X.shape).astype(np.float32)
    labels = wrapped.predict(noisy).argmax(1)
    np.testing.assert_array_equal(labels, model.predict(digits_defense.transform(noisy)))
    assert (labels != model.predict(noisy)).any()
    attacked = FastGradientMethod(wrapped, norm=2, eps=2.5).generate(X, y[:100])
    np.testing.assert_allclose(np.linalg.norm(attacked - X, axis=1), 2.5, rtol=1e-3)
    assert (wrapped.predict(attacked).argmax(1) == y[:100]).mean() < 0.3
