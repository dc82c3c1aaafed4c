"""Compression, Parquet folders and footers, workbooks, and safe writing."""

import os
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.tables.reader import TableOptions, locate_input, open_table
from entail_logic.utils.files import validate_output_path

LABELS = pd.DataFrame({"a": [1, 0, 0, 1], "b": [1, 1, 0, 0]})


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_tables_read_back_and_damage_is_refused(tmp_path, suffix):
    path = tmp_path / f"labels.csv.{suffix}"
    el.write_table(LABELS, path)
    compressed = path.read_bytes()
    assert not compressed.startswith(b"a,b")
    pd.testing.assert_frame_equal(el.load_dataset(path).Y, LABELS)
    for damaged in (compressed[:-9], compressed[:12] + b"\xff" * 40):
        path.write_bytes(damaged)
        with pytest.raises(el.EntailError, match="Cannot read"):
            el.load_dataset(path)


def test_ids_that_only_the_parquet_metadata_holds_align_the_rows(tmp_path):
    LABELS.set_axis(pd.RangeIndex(1, 5, name="id")).to_parquet(tmp_path / "labels.parquet")
    scores = pd.DataFrame({"id": [3, 1, 4, 2], "a": [0.3, 0.1, 0.4, 0.2], "b": 0.5})
    scores.set_index("id").to_parquet(tmp_path / "scores.parquet")
    data = el.load_dataset(tmp_path / "labels.parquet")
    P = el.load_probabilities(tmp_path / "scores.parquet", data)
    assert P["a"].tolist() == [0.1, 0.2, 0.3, 0.4]


def test_parts_need_no_suffix_and_a_delta_table_is_refused(tmp_path):
    (part := tmp_path / "day=1").mkdir()
    for name in ("000000_0", "000001_0", "c.parquet", "_temporary"):
        LABELS.to_parquet(part / name)
    (part / "README").write_text("Labels")
    assert len(el.load_dataset(part).Y) == 12
    (tmp_path / "_delta_log").mkdir()
    for directory in (tmp_path, part):
        with pytest.raises(el.EntailError, match="Delta table"):
            el.load_dataset(directory)


def test_an_index_of_rows_is_no_feature_but_a_measure_called_index_is(tmp_path):
    table = LABELS.assign(id=list("pqrs"), index=[7, 3, 9, 3], __null_dask_index__=[0, 1, 0, 1])
    table.to_parquet(tmp_path / "labels.parquet")
    data = el.load_dataset(tmp_path / "labels.parquet")
    assert (data.labels, data.ids.name, data.feature_names) == (("a", "b"), "id", ("index",))


def test_rare_values_are_not_features(write_file):
    table = pd.DataFrame(
        {
            "a": [0, 1] * 200,
            "email": [f"person{n % 80}@example.org" for n in range(400)],
            "town": ["Oslo"] * 397 + ["Hell"] * 3,
        }
    )
    assert el.load_dataset(write_file(table.to_csv(index=False))).feature_names == ("town=Oslo",)


def test_a_workbook_tells_which_columns_it_shows_as_percentages(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["a", "b", "c"], [0.9, 90, 90]):
        workbook.active.append(row)
    workbook.active["A2"].number_format, workbook.active["B2"].number_format = "0.0%", '0"%"'
    workbook.save(tmp_path / "scores.xlsx")
    assert open_table(locate_input(tmp_path / "scores.xlsx"), TableOptions()).percent_positions == {
        0
    }


def test_formulas_stay_text_in_lists_for_spreadsheets_only(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "@x", "-1+2", "-1", "sea"], "n": -0.5})
    el.write_table(table, path := tmp_path / "list.csv", for_spreadsheets=True)
    assert pd.read_csv(path)["'=a"].tolist() == ["'=1+1", "'@x", "'-1+2", "-1", "sea"]
    el.write_table(table, path)
    pd.testing.assert_frame_equal(pd.read_csv(path), table)


def test_an_input_is_not_overwritten_under_any_name(write_file, tmp_path):
    source, rules = write_file("a\n1\n"), write_file("", "rules.pl")
    os.link(source, tmp_path / "twin.csv")
    for output in (source, tmp_path / "twin.csv", tmp_path, tmp_path / "x/../table.csv", rules):
        with pytest.raises(el.EntailError, match="Write elsewhere"):
            validate_output_path(output, None, source)
    validate_output_path(rules, source, tmp_path / "missing.csv", writes_rules=True)
    validate_output_path(Path(os.devnull), os.devnull)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("hpo_annotations.tsv.gz", {"tags": "hpo_id"}, (1500, 5327)),
        ("cafa_labels.tsv", {"no_header": True, "tags": "2"}, (168, 13)),
        ("chexpert_labeler.csv", {"unknown": -1, "empty_as_zero": True}, (500, 14)),
        ("pheno_FUN.arff.gz", {}, (656, 455)),
    ],
)
def test_published_label_files_load_as_they_are(data_directory, name, options, shape):
    path = data_directory.parent / "real" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    assert el.load_dataset(path, **options).Y.shape == shape
