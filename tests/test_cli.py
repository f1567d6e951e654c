"""The commands, from files to files."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

import pullback as pb


@pytest.fixture
def train(mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = mixed[0].assign(pet=mixed[1])
    table.to_csv("train.csv", index=False)
    return table


def test_demo(run):
    code, out, _ = run("demo")
    line = next(line for line in out.splitlines() if line.startswith(" Defence"))
    clean, certified = (float(word.rstrip("%")) for word in line.split()[1:3])
    assert code == 0
    assert clean > 95
    assert clean > certified > 60
    assert "Hardening raised robust accuracy" in out


def test_help_does_not_import_torch():
    code = "import sys, pullback.cli; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_harden_then_predict(run, train):
    code, out, _ = run("harden", "train.csv", "--target", "pet", "--out", "d")
    assert code == 0
    for words in (
        "Held out",
        "Constant answer",
        "By class",
        "Far from",
        "own units",
        "Heavy-tailed",
    ):
        assert words in out
    train.iloc[:, ::-1].to_csv("rows.csv", sep=";", decimal=",")
    assert run("predict", "d", "rows.csv", "--out", "p.csv")[0] == 0
    written, expected = pd.read_csv("p.csv"), pb.load("d").certify(train)
    assert list(written) == ["label", "radius", "flagged", "distance"]
    np.testing.assert_array_equal(written["label"], expected.label)
    np.testing.assert_array_equal(written["flagged"], expected.flagged)
    np.testing.assert_allclose(written["radius"], expected.radius)
    assert (written["label"] == train["pet"]).mean() > 0.95


@pytest.mark.parametrize("target", ["1", "last"])
def test_files_without_a_header(run, train, target):
    features = train.drop(columns="pet")
    table = train if target == "last" else pd.concat([train["pet"], features], axis=1)
    table.to_csv("with.csv", header=False, index=False)
    features.to_csv("without.csv", header=False, index=False)
    assert run("harden", "with.csv", "--target", target, "--test", "with.csv", "--out", "d")[0] == 0
    for rows in ("with.csv", "without.csv"):
        assert run("predict", "d", rows, "--out", "p.csv")[0] == 0
        assert (pd.read_csv("p.csv")["label"] == train["pet"]).mean() > 0.95


def test_a_model_is_stored_and_a_costly_budget_is_reported(run, train):
    skops.io.dump(LogisticRegression().fit(train[["weight", "toys"]], train["pet"]), "m.skops")
    options = "--target", "pet", "--model", "m.skops", "--out", "d"
    assert "Hardening costs" not in run("harden", "train.csv", *options)[1]
    assert list(pb.load("d").estimator_.feature_names_in_) == ["weight", "toys"]
    steps = pd.DataFrame({"x": np.linspace(0, 12, 600, endpoint=False) + 0.001})
    steps.assign(y=steps["x"] // 1 % 2).to_csv("steps.csv", index=False)
    out = run("harden", "steps.csv", "--target", "y", "--epsilon", 3, "--out", "d")[1]
    assert "Hardening costs" in out
    assert "no more rows than a constant answer" in out


def test_harden_says_when_it_did_not_help_and_a_failed_gate_saves_nothing(run, train, tmp_path):
    options = "train.csv", "--target", "pet", "--out", "d", "--attack-rows", 30
    assert run("harden", *options, "--epsilon", 9, "--min-robust-accuracy", 0.9)[0] == 3
    assert not (tmp_path / "d").exists()
    assert "Hardening did not help" in run("harden", *options, "--epsilon", 0.001)[1]


def test_text_stays_text(run, train):
    labels = {"cat": "=1+1", "dog": "[red]\x1b[2Jdog"}
    train.assign(pet=train["pet"].map(labels)).to_csv("odd.csv", index=False)
    out = run("harden", "odd.csv", "--target", "pet", "--out", "d")[1]
    assert r"[red]\x1b[2Jdog" in out
    run("predict", "d", "odd.csv", "--out", "p.csv")
    assert set(pd.read_csv("p.csv")["label"]) == {"'=1+1", labels["dog"]}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("harden absent.csv --target pet --out keep", ["absent.csv", "No such file"]),
        ("harden train.csv --target pat --out keep", ["train.csv", "no column 'pat'"]),
        ("harden train.csv --target weight --out keep", ["train.csv", "'weight'", "continuous"]),
        ("harden train.csv --target legs --out keep", ["train.csv", "'legs'", "one class"]),
        ("harden train.csv --target pet --test typo.csv --out keep", ["typo.csv", "'weight'"]),
        ("harden train.csv --target pet --model train.csv --out keep", ["train.csv", "skops"]),
        ("harden train.csv --target pet --out train.csv", ["train.csv", "overwritten"]),
        ("harden train.csv --target pet --out no/where", ["no/where", "does not exist"]),
        ("harden train.csv --target pet --device tpu9 --out keep", ["device", "tpu9"]),
        ("predict d typo.csv --out keep", ["typo.csv", "line 401", "'weight'", "'heavy'"]),
        ("predict d short.csv --out keep", ["short.csv", "'toys'"]),
        ("predict train.csv train.csv --out keep", ["train.csv", "not a saved defence"]),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(run, train, quick, tmp_path, command, words):
    quick().fit(train.drop(columns="pet"), train["pet"]).save("d")
    train.assign(weight=[*train["weight"][:-1], "heavy"]).to_csv("typo.csv", index=False)
    train.drop(columns="toys").to_csv("short.csv", index=False)
    (tmp_path / "keep").write_text("before")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, errors = run(*command.split())
    assert code == 1
    assert errors.count("\n") == 1
    assert all(word in errors for word in words), errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
