"""The commands on .npz files and on folders of images."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pullback as pb
from pullback.files.labelled import Labelled
from pullback.files.reader import Reader


@pytest.fixture
def pixels(digits, tmp_path, monkeypatch):
    """Threes and eights in colour, as bytes shaped (n, 8, 8, 3)."""
    monkeypatch.chdir(tmp_path)
    kept = np.isin(digits[1], [3, 8])
    grey = (255 * digits[0][kept]).reshape(-1, 8, 8, 1)
    return (grey * [1, 0.5, 0.2]).astype(np.uint8), digits[1][kept]


def write_folder(root, x, y):
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"={i:03}.png")


def test_harden_an_npz_file_and_report_with_pictures(run, pixels, tmp_path):
    x, y = pixels
    np.savez("d.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    options = "--epsilon", 1, "--attack-rows", 20, "--report", "r.html"
    code, out, _ = run("harden", "d.npz", "--out", "d", *options)
    assert code == 0
    assert f"Accuracy on {len(x) - 200} test rows" in out
    assert "Plain network" in out
    assert pb.load("d").score(x[200:] / 255, y[200:]) > 0.85
    found = re.findall(r'base64,([^"]*)" alt="(\w+)', (tmp_path / "r.html").read_text())
    pictures = {
        name: np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data, name in found
    }
    assert (x[200:] == pictures["Original"]).all((1, 2, 3)).any()
    assert 0 < np.linalg.norm(pictures["Attacked"] / 255 - pictures["Original"] / 255) < 1.05
    assert pictures["Pulled"].shape == (8, 8, 3)


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x / 255, lambda x: x.transpose(0, 3, 1, 2) / np.float32(255)]
)
def test_files_are_read_in_the_units_and_layout_of_the_defence(run, quick, pixels, tmp_path, form):
    x, y = pixels
    defense = quick().fit(form(x), y)
    defense.save("d")
    order = y[:20].argsort(kind="stable")
    write_folder(tmp_path / "images", x[:20], y[:20])
    np.savez("rows.npz", x[order])
    for rows in "rows.npz", "images":
        assert run("predict", "d", rows, "--out", "p.csv")[0] == 0
        written = pd.read_csv("p.csv")
        np.testing.assert_allclose(written["radius"], defense.certify(form(x[order])).radius, 1e-5)
    assert written["file"].tolist() == [f"{y[i]}/={i:03}.png" for i in order]
    assert run("evaluate", "d", "images", "--epsilon", 0, "--min-robust-accuracy", 0.9)[0] == 0
    assert run("predict", "d", f"images/{written['file'][0]}", "--out", "p.csv")[0] == 0
    assert pd.read_csv("p.csv")["file"][0] == f"'={order[0]:03}.png"


def test_harden_audit_and_embed_a_folder(run, pixels, tmp_path):
    x, y = pixels
    write_folder(tmp_path / "f/train", x[:80], y[:80])
    write_folder(tmp_path / "f/val", x[80:110], y[80:110])
    out = run("harden", "f", "--out", "d", "--size", 6, "--attack-rows", 3)[1]
    assert "80 rows, 108 columns" in out
    assert "30 test rows" in out
    assert "Pieces" in run("audit", "f", "--defense", "d")[1]
    assert run("embed", "f", "--out", "e.csv", "--target", "digit", "--steps", 5)[0] == 0
    assert pd.read_csv("e.csv")["digit"].tolist() == sorted(y[:80])


ROWS, LABELS = np.arange(8.0).reshape(4, 2), np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "target"),
    [
        ({"X": ROWS, "Y": LABELS[:, None]}, None),
        ({"arr_0": ROWS, "arr_1": LABELS}, None),
        ({"embeddings": ROWS, "labels": LABELS, "ids": LABELS + 5}, "labels"),
        ({"x_train": -ROWS, "y_train": 1 - LABELS, "x_test": ROWS, "y_test": LABELS}, "y_train"),
        (
            {
                "train_images": -ROWS,
                "train_labels": 1 - LABELS,
                "test_images": ROWS,
                "test_labels": LABELS[:, None],
            },
            None,
        ),
        ({"x": ROWS, "y": LABELS, "notes": np.array([{}])}, None),
    ],
)
def test_names_in_an_npz_file(tmp_path, arrays, target):
    np.savez(tmp_path / "a.npz", **arrays)
    rows = Labelled.read(tmp_path / "a.npz", Reader(target))
    assert (rows.X.tolist(), rows.y.tolist()) == (ROWS.tolist(), LABELS.tolist())


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": ROWS, "b": ROWS}, "one array of rows"),
        ({"x": ROWS, "a": LABELS, "b": LABELS}, "--target"),
        ({"x": ROWS, "y": LABELS[:3]}, "one label for each"),
        ({"x": ROWS, "y": LABELS / 3}, "continuous"),
        ({"x": ROWS, "y": [0, 1, 0, np.nan]}, "missing"),
        ({"x": np.array([[{}]]), "y": LABELS}, "allow_pickle"),
    ],
)
def test_doubts_in_an_npz_file(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=words):
        Labelled.read(tmp_path / "a.npz", Reader())
