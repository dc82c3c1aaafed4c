import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.tables import delimited
from entail_logic.tables.writer import write_table

LABELS = "id,a,b\n007,1,0\nNA,0,1\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,a,b\n007,0.5,0.25\nNA,0,1\n", {}),
        ("B ,note,ID, A\n1,x,NA,0\n0.5,y,extra,0.5\n2.5e-1,z,007,.5\n", {}),
        ("a;b\n0,5;0,25\n0,0;1,0\n", {}),
        ("photo_id,a,b\nNA,0,100\n007,50%,25 %\n", {"percent": True}),
        ("a,b\n0,-1.0986122886681098\n-inf,800\n", {"logits": True}),
    ],
)
def test_scores_are_aligned_with_the_labels(write_file, text, options):
    data = el.load_dataset(write_file(LABELS, "labels.csv"))
    P = el.load_probabilities(write_file(text), data, **options)
    expected = pd.DataFrame({"a": [0.5, 0], "b": [0.25, 1]}, pd.Index(["007", "NA"], name="id"))
    pd.testing.assert_frame_equal(P, expected)


def test_any_column_that_both_files_share_can_be_the_id(write_file):
    data = el.load_dataset(write_file("sku,a,b\n51,1,0\n52,0,1\n", "labels.csv"))
    P = el.load_probabilities(write_file("a,b,sku\n0.1,0.9,52\n0.8,0.2,51\n"), data)
    assert P["a"].tolist() == [0.8, 0.1]


def test_ids_kept_only_in_a_parquet_metadata_align_the_rows(tmp_path):
    labels = pd.DataFrame({"a": [1, 0, 1, 0], "b": [0, 1, 1, 0]}, pd.RangeIndex(10, 14, name="id"))
    scores = pd.DataFrame(
        {"a": [0.3, 0.1, 0.4, 0.2], "b": 0.5}, pd.Index([12, 10, 13, 11], name="id")
    )
    labels.to_parquet(tmp_path / "labels.parquet")
    scores.to_parquet(tmp_path / "scores.parquet")
    data = el.load_dataset(tmp_path / "labels.parquet")
    P = el.load_probabilities(tmp_path / "scores.parquet", data)
    assert P["a"].tolist() == [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,a,b\n7,0.5,0.5\nNA,0,1\n", 'The id "007" is in'),
        ("id,a,b\nNA,0.5,0.5\nNA,0,1\n", 'The id "NA" is repeated'),
        (",a,b\n0,0.5,0.5\n1,0,1\n", "may only count its rows"),
        ("a,b\n0.5,0.5\n", "There are 1 rows"),
        ("a,bb\n0.5,0.5\n0,1\n", 'no column "b". Did you mean "bb"?'),
        ("a,b\n\n0.5,0.5\n0.1,\n", 'line 4, column "b" is empty'),
        ("a,b\n0.5,NaN\n0,1\n", 'line 2, column "b" is "NaN"'),
        ("a,b\n-2.5,3\n0,1\n", "logits="),
        ("a,b\n55,3\n10,90\n", "percent="),
        ("a,b\n0.5%,1%\n0%,1%\n", "percent="),
    ],
)
def test_scores_that_do_not_fit_are_refused(write_file, text, message):
    data = el.load_dataset(write_file(LABELS, "labels.csv"))
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_probabilities(write_file(text), data)


def test_lines_are_counted_across_chunks_and_blank_rows(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 256)
    lines = ["Title", "a,b", *["0.5,0.5", "", "  ", ","] * 200, "0.5,oops"]
    with pytest.raises(el.EntailError, match=f"line {len(lines)},"):
        el.load_probabilities(write_file("\n".join(lines)))


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet", "xlsx", "jsonl"])
def test_written_tables_read_back_exactly(tmp_path, suffix):
    rng = np.random.default_rng(0)
    ids = ["007", "NA", "079.99", "=SUM(A1)", 'a "b",\tc', "two\nlines", " é "]
    table = pd.DataFrame(
        {"id": ids, 'x,"y"': rng.random(7) ** 40, "=z": [0, 1, 5e-324, *[0.1] * 4]}
    )
    write_table(table, path := tmp_path / f"out.{suffix}")
    pd.testing.assert_frame_equal(el.load_probabilities(path), table, check_exact=True)


def test_text_is_never_a_formula_in_a_workbook(tmp_path):
    table = pd.DataFrame({"=SUM(A1)": ["=1+1", "#N/A"], "big": [2**62, 2**62 + 1]})
    write_table(table, tmp_path / "out.xlsx")
    worksheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert {cell.data_type for row in worksheet.iter_rows() for cell in row} == {"s"}
    assert worksheet["B3"].value == str(2**62 + 1)


@pytest.mark.parametrize("rows", [1, 3])
def test_floats_beside_text_and_gaps(tmp_path, rows):
    table = pd.DataFrame({"a": 0.1, "b": 1.0, "t": "x", "gap": [np.nan, np.inf, 2.5], "c": 1e-300})
    write_table(table[:rows], tmp_path / "out.tsv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.tsv", sep="\t"), table[:rows])


def test_a_lone_column_keeps_its_empty_cells(tmp_path):
    write_table(pd.DataFrame({"tags": ["a", "", None, "b"]}), tmp_path / "out.csv")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 4
