"""Later files are read as the training file was, and no row is lost, merged or invented."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pullback as pb
from pullback.cli.inputs import following
from pullback.files.labelled import Labelled
from pullback.files.reader import Reader


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(n=80):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(n, 2)).round(4), columns=["a", "b"])
    return frame.assign(label=np.where(frame["a"] > 0, "yes", "no"))


def written(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def later_reader(text, target="label", **options):
    """Return the reader for later files that training on `text` leaves."""
    rows = Labelled.read(written(text, "train.csv"), Reader(target, part="train", **options))
    return Reader().following(rows.training())


GERMAN = "amount\tw\tlabel\n" + "".join(f"{i}.250\t{i},5125\t{i % 2}\n" for i in range(1, 9))


def test_training_decides_a_doubtful_cell_only_under_the_same_separator():
    reader = later_reader(GERMAN)
    assert reader.read(written("amount\tw\n4.250\t5\n"))["amount"].tolist() == [4250]
    assert reader.read(written("amount,w\n4.25,5.5\n"))["amount"].tolist() == [4.25]
    with pytest.raises(ValueError, match="--decimal"):
        reader.read(written("amount,w\n4.250,5\n"))


def test_the_reading_is_saved(run):
    written(GERMAN + GERMAN.split("\n", 1)[1].replace(",51", ",71"))
    assert run("harden", "t.csv", "--target", "label", "--out", "d", "--attack-rows", 1)[0] == 0
    defense = pb.load("d")
    assert (defense.reading_.decimal, defense.reading_.target) == (",", "label")
    assert following(Reader(), defense.guard_).read(written("4.250\t5\n"))["amount"].tolist() == [
        4250
    ]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_column_of_codes_leaves_other_numbers_alone(name):
    frame = pd.DataFrame({"kg": [7.803, 1.251, 3.337] * 4, "picks": ["1,2", "2", "1,3"] * 4})
    (frame.to_csv if name == "t.csv" else frame.to_excel)(name, index=False)
    assert Reader().read(Path(name))["kg"].tolist() == frame["kg"].tolist()


def test_a_file_without_a_header_lines_up_or_is_refused():
    frame = table().assign(n=range(80))[["label", "a", "b", "n"]]
    reader = later_reader(frame.to_csv(header=False, index=False), "1")
    for columns in ["a", "b"], ["a", "b", "n"], ["label", "a", "b"], list(frame):
        found = reader.read(written(frame[columns].to_csv(header=False, index=False)))
        np.testing.assert_array_equal(found[["2", "3"]], frame[["a", "b"]])
    with pytest.raises(ValueError, match="do not line up"):
        reader.read(written(frame[["a"]].to_csv(header=False, index=False)))


@pytest.mark.parametrize("columns", [["a", "b"], ["a"]])
@pytest.mark.parametrize("name", ["n.csv", "n.tsv", "n.xlsx"])
def test_an_empty_row_keeps_its_place_unless_it_is_last(run, quick, name, columns):
    frame = table()
    quick().fit(frame[columns], frame["label"]).save("d")
    rows = frame[columns][:6].copy()
    rows.iloc[[1, 4, 5]] = np.nan
    if name == "n.xlsx":
        rows.to_excel(name, index=False)
    else:
        rows.to_csv(name, index=False, sep="," if name == "n.csv" else "\t")
    assert run("predict", "d", name, "--out", "p.csv")[0] == 0
    assert (pd.read_csv("p.csv")["radius"] == 0).tolist() == [False, True, False, False]


@pytest.mark.parametrize("seed", range(20))
def test_stray_quotes_swallow_no_row(seed):
    rng = np.random.default_rng(seed)
    notes = rng.choice(["ok", '"big one', 'pipe 5"', '"a, b"', '"two\nlines"', 'a "b" c'], 30)
    text = "n,note\n" + "".join(f"{i},{note}\n" for i, note in enumerate(notes))
    assert Reader().read(written(text))["n"].tolist() == list(range(30))


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("README.md", "About these rows.")
        archive.writestr("rows/t.csv", text)
    return buffer.getvalue()


CLEAN = table().to_csv(index=False)
ORDINARY = {
    "r.csv": table().set_axis(range(1, 81)).to_csv(index_label=False),
    "two.csv": "X1,X2,Y\n" + CLEAN,
    "units.csv": CLEAN.replace("\n", "\nkg,cm,\n", 1),
    "quoted.csv": CLEAN.replace("yes", "'yes'").replace("no", "'no'"),
    "t.zip": zipped(CLEAN),
    "t.jsonl": table().to_json(orient="records", lines=True),
    "days.csv": table().assign(day=pd.date_range("2024", periods=8).repeat(10)).to_csv(index=False),
    "codes.csv": table().assign(ticket=[f"T{i // 2}" for i in range(80)]).to_csv(index=False),
    "arrow.parquet": table().convert_dtypes(dtype_backend="pyarrow").to_parquet(),
    "index.parquet": table().set_index("a").to_parquet(),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_equal_the_clean_one(name):
    rows = Labelled.read(written(ORDINARY[name], name), Reader("label", part="train"))
    pd.testing.assert_frame_equal(rows.X, table()[["a", "b"]], check_dtype=False)
    assert rows.y.tolist() == table()["label"].tolist()


def test_an_encoding_is_named_and_followed():
    path = written("town,n\nN\xeemes,1\nN\xeemes,2\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"not UTF-8.*--encoding"):
        Reader().read(path)
    assert Reader(encoding="cp1252").read(path)["town"][0] == "N\xeemes"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 1:0.5 2:1\n0 1:0.25 2:0\n", "libsvm"),
        ("% Spring, 2020\n@relation r\n@attribute a numeric\n@data\n1\n", "ARFF"),
        ("text,label\n" + "".join(f"note {i},{i % 2}\n" for i in range(40)), "embed it"),
    ],
)
def test_other_text_is_refused_by_name(text, words):
    with pytest.raises(ValueError, match=words):
        Labelled.read(written(text), Reader("last", part="train"))


def test_lists_become_columns_and_parts_stay_apart():
    frame = table().assign(e=np.arange(160).reshape(80, 2).tolist())
    for part, rows in ("training", frame[:50]), ("holdout", frame[50:]):
        Path("rows", part).mkdir(parents=True)
        rows.to_parquet(f"rows/{part}/0.parquet")
    written("About.", "rows/README.md")
    train, test = (Reader(part=part).read(Path("rows")) for part in ("train", "test"))
    assert (train["e_0"].tolist(), len(test)) == (list(range(0, 100, 2)), 30)


def pictures(root, make=Image.fromarray, suffixes=("png",)):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 4, 4), np.uint8)
    for i, image in enumerate(pixels):
        Path(root, str(i // 3)).mkdir(parents=True, exist_ok=True)
        make(image).save(f"{root}/{i // 3}/{i}.{suffixes[i % len(suffixes)]}")
    return pixels


@pytest.mark.parametrize(
    ("make", "suffixes"),
    [
        (lambda a: Image.fromarray(np.dstack([0 * a] * 3 + [a])), ["png"]),
        (lambda a: Image.fromarray(a.astype(np.uint16) * 257), ["png"]),
        (Image.fromarray, ["png", "tif", "gif", "pgm"]),
    ],
)
def test_images_keep_their_content(make, suffixes):
    pixels = pictures("im", make, suffixes)
    np.testing.assert_allclose(Reader().read(Path("im"))[:, -1], pixels / 255, atol=1e-6)


def test_folders_of_parts_are_never_classes():
    for part in "Training", "Testing":
        pictures(f"named/{part}")
    rows = Labelled.read(Path("named"), Reader(part="train"))
    assert rows.y.tolist() == [0, 0, 0, 1, 1, 1]
    for part in "first", "second":
        pictures(f"unnamed/{part}")
    with pytest.raises(ValueError, match="training and test parts"):
        Labelled.read(Path("unnamed"), Reader(part="train"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("predict d rows --out rows/0.parquet", "input folder"),
        ("predict d rows --out link/p.csv", "input folder"),
        ("harden rows --target label --out d --json rows/f.json", "input folder"),
        ("train rows --out rows/run", "input folder"),
        ("harden rows --target label --out d --decimal ,", "--decimal would be ignored"),
        ("harden rows --target label --out d --no-purify", "--no-purify would be ignored"),
        ("harden rows --target label --out d --classes a,b", "--classes would be ignored"),
        ("harden rows --target label --out d --text nosuch", "no column 'nosuch'"),
        ("harden rows --target label --out d --drop label", "it is the label"),
        ("predict d rows --out p.csv --trust", "--trust would be ignored"),
        ("embed rows --out p.csv --anchors random", "--anchors would be ignored"),
    ],
)
def test_overwriting_and_ignored_options_are_refused(run, command, words):
    Path("rows").mkdir()
    Path("link").symlink_to("rows")
    table().to_parquet("rows/0.parquet")
    code, _, errors = run(*command.split())
    assert (code, words in errors) == (1, True)
    assert [path.name for path in Path("rows").iterdir()] == ["0.parquet"]
