"""A file as people save it reads as the clean one does."""

import gzip

import numpy as np
import pandas as pd
import pytest

from pullback.files.labelled import Labelled
from pullback.files.reader import Reader

TABLE = pd.DataFrame(
    {
        "mass": [1250.5, np.nan, 3.25, 4.0, 5.5, 6.0],
        "count": [1.0, 2.0, 3.0, 1.0, 2.0, 3.0],
        "kind": ["big one", "small", "big one", "big one", "small", "small"],
        "label": ["a", "b", "a", "b", "a", "b"],
    }
)
CLEAN = TABLE.to_csv(index=False)
FORMS = {
    "clean": CLEAN,
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "spaces": TABLE.to_csv(index=False, sep=" ", na_rep="NA"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Survey of 2020\n\n" + CLEAN,
    "padded title": "Survey,,,\n,,,\n" + CLEAN,
    "empty lines": CLEAN.replace("\n", "\n\n") + "  \n",
    "comma and space": TABLE.to_csv(index=False, na_rep="?").replace(",", " , "),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "letter case": CLEAN.replace("small", "SMALL", 1),
}


def training(frame):
    return Labelled(frame, np.zeros(len(frame))).training()


def read(tmp_path, text, name="t.csv", **settings):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Reader(**settings).read(tmp_path / name)


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_csv(tmp_path, form):
    pd.testing.assert_frame_equal(read(tmp_path, FORMS[form]), TABLE, check_dtype=False)


def test_other_containers(tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    TABLE.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for path in tmp_path.iterdir():
        pd.testing.assert_frame_equal(Reader().read(path), TABLE, check_dtype=False)


def test_no_header_loses_no_row(tmp_path):
    table = read(tmp_path, TABLE.to_csv(index=False, header=False))
    pd.testing.assert_frame_equal(table, TABLE.set_axis(list("1234"), axis=1), check_dtype=False)


def test_a_defence_decides_which_columns_are_text(tmp_path):
    known = training(pd.DataFrame({"code": ["01", "NA", "x"], "size": [1, 2, 3]}))
    table = read(tmp_path, "Size,extra, CODE\n5,?,01\n6,?,NA\n", training=known)
    assert known.schema.cells(table).tolist() == [[0, 5], [1, 6]]


def test_blocks_equal_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("pullback.files.text._BLOCK_CELLS", 8)
    monkeypatch.setattr("pullback.files.reader.SAMPLE_LINES", 3)
    (tmp_path / "t.csv").write_text(FORMS["decimal commas"])
    blocks = list(Reader(training=training(TABLE)).table(tmp_path / "t.csv").blocks)
    assert max(map(len, blocks)) == 2
    pd.testing.assert_frame_equal(pd.concat(blocks, ignore_index=True), TABLE, check_dtype=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN + "1,2\n", "line 8 has 2 cells"),
        ("a,a,b\n1,2,3\n", "'a' appears more than once"),
        ("a;b\n1.250;x\n2.500;y\n", "line 2, column 'a'.*--decimal"),
        ("a,b\n" + "".join(f"{i},x\n" for i in range(20)) + "1O,x\n", "line 22, column 'a': '1O'"),
    ],
)
def test_doubts_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_the_decimal_option_settles_the_doubt(tmp_path):
    text = "a;b\n1.250;x\n2.500;y\n"
    assert read(tmp_path, text, decimal=",")["a"].tolist() == [1250, 2500]
    assert read(tmp_path, text, decimal=".")["a"].tolist() == [1.25, 2.5]


def test_identifiers_are_left_out_with_a_note(tmp_path, mixed):
    X = mixed[0].assign(
        name=[f"p{i}" for i in range(400)], owner_id=np.arange(400) * 37, y=mixed[1]
    )
    X.to_csv(tmp_path / "t.csv")
    rows = Labelled.read(tmp_path / "t.csv", Reader("y"))
    assert list(rows.X) == list(mixed[0])
    assert len(rows.notes) == 3
    assert "owner_id" in Labelled.read(tmp_path / "t.csv", Reader("y", keep=["owner_id"])).X


def test_plain_columns_vote_on_the_mark_and_a_late_oddity_is_read(tmp_path):
    table = read(tmp_path, 'a,b,c\n0.5,"1,250",1\n?,7,true\n1e3,8,12%\n')
    expected = {"a": [0.5, np.nan, 1000], "b": [1250, 7, 8], "c": [1, 1, 0.12]}
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected))
    assert read(tmp_path, "a,b\n").shape == (0, 2)
