"""The layout, the manual's examples, and files that users have saved."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pullback as pb

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["extras"],
    ["cluster"],
    ["core"],
    ["inputs"],
    ["files", "models"],
    ["topology"],
    ["certifiers", "manifolds", "training"],
    ["defense", "embedding"],
    ["evaluation", "deployment"],
    ["experiments", "report"],
    ["cli"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_point_down():
    source, upward = ROOT / "src" / "pullback", []
    for path in source.rglob("*.py"):
        home = path.relative_to(source).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and not home.startswith("__"):
                for parts in (f"{node.module}.{alias.name}".split(".") for alias in node.names):
                    if parts[0] == "pullback" and LEVEL[parts[1]] > LEVEL[home]:
                        upward.append(f"{path.name} imports {parts[1]}")
    assert not upward


def test_the_core_imports_neither_torch_nor_scikit_learn():
    for path in (ROOT / "src" / "pullback" / "core").glob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) (torch|sklearn)\b", path.read_text("utf-8"))


def test_predict_runs_without_them(tmp_path):
    recorded = json.loads((ROOT / "tests" / "fixtures" / "format1_atlas.json").read_text())
    pd.DataFrame(recorded["rows"]).to_csv(tmp_path / "rows.csv", index=False)
    check = "atexit.register(lambda: os._exit('torch' in sys.modules or 'sklearn' in sys.modules))"
    code = f"import atexit, os, sys; {check}; from pullback.cli import main; main()"
    saved = ROOT / "tests" / "fixtures" / "format1_atlas.pullback"
    command = sys.executable, "-c", code, "predict", saved, "rows.csv", "--out", "p.csv"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert pd.read_csv(tmp_path / "p.csv")["label"].tolist() == recorded["label"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", ["atlas", "flow"])
def test_files_of_format_1_still_open(name):
    """The files and their answers were recorded when the format was released. Never remake them."""
    folder = ROOT / "tests" / "fixtures"
    recorded = json.loads((folder / f"format1_{name}.json").read_text())
    defense, X = pb.load(folder / f"format1_{name}.pullback"), pd.DataFrame(recorded["rows"])
    assert defense.predict(X).tolist() == recorded["label"]
    assert defense.flag(X).tolist() == recorded["flagged"]
    np.testing.assert_allclose(defense.transform(X)["weight"], recorded["weight"], rtol=1e-3)
    if "radius" in recorded:
        np.testing.assert_allclose(defense.certify(X).radius, recorded["radius"], atol=1e-6)


@pytest.mark.parametrize("name", ["images", "xgboost"])
def test_files_of_format_2_still_open(name):
    """Like those of format 1, these are never remade."""
    folder = ROOT / "tests" / "fixtures"
    recorded = json.loads((folder / f"format2_{name}.json").read_text())
    defense = pb.load(folder / f"format2_{name}.pullback")
    result = defense.certify(np.array(recorded["rows"]))
    assert (defense.estimator_ is None) == (name == "images")
    assert result.label.tolist() == recorded["label"]
    assert result.flagged.tolist() == recorded["flagged"]
    np.testing.assert_allclose(result.distance, recorded["distance"], atol=1e-6)
    np.testing.assert_allclose(result.radius, recorded["radius"], atol=1e-6)


def test_files_of_format_3_still_open(run, tmp_path):
    """Its rows are written with decimal commas, and read only as the saved reading says."""
    folder = ROOT / "tests" / "fixtures"
    recorded = json.loads((folder / "format3_table.json").read_text())
    (tmp_path / "rows.tsv").write_text(recorded["text"])
    paths = folder / "format3_table.pullback", tmp_path / "rows.tsv"
    assert run("predict", *paths, "--out", tmp_path / "p.csv")[0] == 0
    found, expected = pd.read_csv(tmp_path / "p.csv"), pd.DataFrame(recorded["answers"])
    pd.testing.assert_frame_equal(found, expected, atol=1e-6)


def test_a_mixture_of_format_3_still_opens():
    folder = ROOT / "tests" / "fixtures"
    recorded = json.loads((folder / "format3_mixture.json").read_text())
    defense, X = pb.load(folder / "format3_mixture.pullback"), pd.DataFrame(recorded["rows"])
    result = defense.certify(X)
    assert (result.label.tolist(), result.flagged.tolist()) == (
        recorded["label"],
        recorded["flagged"],
    )
    np.testing.assert_allclose(result.radius, recorded["radius"], rtol=1e-6)
    np.testing.assert_allclose(defense.predict_proba(X)[:, 0], recorded["share"], atol=1e-9)


def test_every_name_in_the_manual_imports_as_it_is_written():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = " ".join(page.read_text(encoding="utf-8") for page in pages)
    names = sorted(set(re.findall(r"(?<![\w./])(?:pb|pullback)((?:\.[A-Za-z]\w*)+)", text)))
    assert ".Defense" in names
    code = "import pullback\n" + "".join(f"pullback{name}\n" for name in names)
    subprocess.run([sys.executable, "-c", code], check=True)
