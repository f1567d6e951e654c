"""Reading images, and training on them from the command line."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.metrics import top_k_accuracy_score

from pullback.experiments.mixup import EPSILON, sign_attack
from pullback.files import images
from pullback.training import checkpoint, image_classifier
from pullback.training.recipe import METHODS, PRESETS
from pullback.training.state import seeded
from pullback.training.trainer import Trainer

SHORT = "--epochs", 3, "--steps-per-epoch", 8, "--batch-size", 16, "--augmentation", "none"


@pytest.fixture
def arrays(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, X_test, y_test = digits
    x, x_test = ((255 * part).astype(np.uint8).reshape(-1, 8, 8) for part in (X, X_test))
    found = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}
    np.savez("d.npz", **found)
    return found


def weights(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_reports_the_saved_models_error(run, arrays, tmp_path, method):
    settings = "--method", method, "--labels", 200, "--learning-rate", 0.01
    code, out, _ = run("train", "d.npz", "--out", "o", *settings, *SHORT)
    assert code == 0
    metrics = json.loads((tmp_path / "o/metrics.json").read_text())
    model = image_classifier(metrics["network"], metrics["shape"], len(metrics["classes"]))
    model.load_state_dict(weights("o"))
    scores = model.eval()(torch.tensor(arrays["x_test"])[:, None] / 255).detach()
    for k in 1, 5:
        error = 1 - top_k_accuracy_score(arrays["y_test"], scores, k=k)
        assert metrics["test"][f"top{k}"] == pytest.approx(error)
        assert f"{error:.2%}" in out
    assert metrics["test"]["top1"] < 0.7
    assert metrics["validation"]["top1"] == min(entry["top1"] for entry in metrics["history"])


@pytest.mark.parametrize(
    "settings",
    [("--preset", "imagenet", "--network", "cnn"), ("--preset", "svhn", "--network", "cnn")],
)
def test_a_resumed_run_ends_as_an_unbroken_one(run, arrays, monkeypatch, tmp_path, settings):
    command = "train", "d.npz", *settings, *SHORT[:6], "--validation", 100
    assert run(*command, "--out", "whole")[0] == 0
    epoch = Trainer._train_epoch

    def killed(self, model, number):
        loss = epoch(self, model, number)
        return sys.exit(137) if number == 1 else loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_train_epoch", killed)
        assert run(*command, "--out", "broken")[0] == 137
    log = run(*command, "--out", "broken")[2]
    assert "Epoch 1 " not in log
    assert "Epoch 2 " in log
    ends = (safetensors.torch.load_file(f"{f}/checkpoint.safetensors") for f in ("whole", "broken"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert "differs in seed" in run(*command, "--out", "broken", "--seed", 1)[2]
    (tmp_path / "broken/checkpoint.safetensors").write_text("<html>")
    assert "is not a training checkpoint" in run(*command, "--out", "broken")[2]


def test_a_presets_checkpoint_of_version_1_resumes(run, arrays, tmp_path):
    command = "train", "d.npz", "--preset", "svhn", "--network", "cnn", *SHORT, "--validation", 100
    run(*command, "--out", "o")
    tensors, description = checkpoint.read(path := tmp_path / "o/checkpoint.safetensors")
    del description["version"]
    description["run"]["setting"] = None
    checkpoint.write(path, tensors, description)
    code, _, log = run(*command, "--out", "o")
    assert (code, "Resuming" in log) == (0, True)


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback")
def test_under_torchrun(arrays, tmp_path):
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = "-m", "pullback", "train", "d.npz", "--out", "o", "--labels", 200, *SHORT
    words = *launch, "--local-addr=127.0.0.1", *command, "--method", "adversarial-mixmatch"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *map(str, words)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Top-5") == 1
    model = image_classifier("cnn", (1, 8, 8), 10)
    model.load_state_dict(weights("o"))
    labels = model.eval()(torch.tensor(arrays["x_test"])[:, None] / 255).argmax(1).numpy()
    reported = json.loads((tmp_path / "o/metrics.json").read_text())["test"]["top1"]
    assert reported == pytest.approx((labels != arrays["y_test"]).mean())


def test_the_split_is_disjoint_and_even(arrays, tmp_path):
    labelled, unlabelled, validation = images.read_images(tmp_path / "d.npz").split(100, 50, 0)
    rows = torch.cat([labelled.rows, unlabelled.rows, validation.rows])
    assert sorted(rows.tolist()) == list(range(1300))
    assert labelled.y.bincount().tolist() == [5] * 10
    assert labelled.y.tolist() == arrays["y_train"][labelled.rows].tolist()
    assert set(unlabelled.y.tolist()) == {images.UNLABELLED}


@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_a_folder_of_unlike_images(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(images, "_IN_MEMORY", limit)
    files = {
        "train/cat/a.png": Image.new("RGB", (12, 10), (255, 0, 0)),
        "train/dog/deep/b.PNG": Image.fromarray(np.full((10, 10), 0x3333, np.uint16)),
        "unlabelled/c.bmp": Image.new("L", (30, 40), 255),
        "val/dog/d.png": Image.new("RGBA", (9, 9), (0, 0, 255, 255)),
    }
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        image.save(tmp_path / name)
    (tmp_path / "train/cat/._a.png").write_text("a resource fork")
    data = images.read_images(tmp_path)
    x, y = data.train.batch(torch.arange(3))
    assert (data.classes, y.tolist(), data.test.y.tolist()) == (["cat", "dog"], [0, 1, -1], [1])
    assert x.shape == (3, 3, 10, 10)
    np.testing.assert_allclose(x.mean((2, 3)), [[1, 0, 0], [0.2] * 3, [1] * 3], atol=1e-6)
    (tmp_path / "train/cat/b.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"b\.png is not a readable image"):
        images.read_images(tmp_path)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"y_train": np.array([{}] * 1300)}, (), "allow_pickle=False"),
        ({"y_train": np.zeros(3)}, (), "one label for each of 1,300 rows"),
        ({"x_test": np.full((497, 8, 8), np.nan)}, (), "x_test holds NaN"),
        ({"x_test": np.zeros((497, 64))}, (), "not a stack of images"),
        ({"y_test": np.full(497, 12)}, (), "class 12 in test images only"),
        ({}, ("--method", "mixmatch"), "needs unlabelled images"),
        ({}, ("--method", "cutmix", "--epsilon", 0.1), "--epsilon does not apply"),
        ({}, ("--preset", "cifar10"), "too few to validate on 5,000"),
        ({}, ("--network", "timm:absent"), "timm"),
        ({}, ("--learning-rate", 1e30, *SHORT), "diverged"),
    ],
)
def test_bad_input_is_one_line(run, arrays, changes, options, words):
    np.savez("d.npz", **arrays | changes)
    code, _, errors = run("train", "d.npz", "--out", "o", *options)
    assert (code, errors.count("\n")) == (1, 1)
    assert words in errors


def test_the_imagenet_rate_falls_tenfold_every_75_epochs():
    rates = [PRESETS["imagenet"].rate(epoch / 300) for epoch in (0, 74, 75, 150, 299)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.001, 0.0001])


@pytest.mark.parametrize("steps", [1, 20])
def test_the_attacks_break_just_the_rows_within_reach(steps):
    x = 0.5 + torch.tensor([[0.9], [1.1]]) * EPSILON * torch.ones(2, 4)

    def model(x):
        return torch.stack([x.mean(1), 1 - x.mean(1)], 1)

    with seeded(0):
        found = sign_attack(model, x, torch.tensor([0, 0]), steps)
    assert model(found).argmax(1).tolist() == [1, 0]
    assert (found - x).abs().max() < EPSILON + 1e-6


@pytest.mark.parametrize(
    ("name", "options", "line"),
    [("mixup", (), "CutMix"), ("mixmatch", ("--steps-per-epoch", 2, "--labels", 20), "Supervised")],
)
def test_reproduce(run, arrays, name, options, line):
    sizes = "--train-size", 150, "--test-size", 20, "--validation", 20
    code, out, _ = run("reproduce", name, "d.npz", "--seeds", 2, "--epochs", 1, *sizes, *options)
    assert code == 0
    assert line in out
    assert "±" in out
