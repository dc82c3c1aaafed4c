import re

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.io.datasets.loader import load_given

nan = np.nan
LONG = "id,tag,value\np,a,1\np,b,0\nq,a,?\nq,b,1\nr,a,0\n"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b\n1,-1.0\n0,-1\n-1,0\n", {"unknown": -1}, [[1, nan], [0, nan], [nan, 0]]),
        ("a,b\n1,-1\n-1,-1\n", {"negative": "-1"}, [[1, 0], [0, 0]]),
        ("a,b\n1,\n?,0\n0,1\n", {"unknown": "?,empty"}, [[1, nan], [nan, 0], [0, 1]]),
        ("a,b\n1,\nU,1\n,1\n", {"unknown": "u", "negative": "empty"}, [[1, 0], [nan, 1], [0, 1]]),
        ("a,b\nt,f\nf,f\n", {"positive": "t", "negative": "f"}, [[1, 0], [0, 0]]),
        ("a,b\n1,0\n-1,-1\n", {"negative": -1, "unknown": 0}, [[1, nan], [0, 0]]),
        (LONG, {"unknown": "?"}, [[1, 0], [nan, 1], [0, 0]]),
        (LONG, {"unknown": ["?", "unlisted"]}, [[1, 0], [nan, 1], [0, nan]]),
        ("id,tags\n1,a\n2,\n3,b\n", {"unknown": "empty"}, [[1, 0], [nan, nan], [0, 1]]),
        ('{"cats": {"a": 1, "b": 0}}\n{"cats": {"a": 0}}', {"unknown": ""}, [[1, 0], [0, nan]]),
    ],
)
def test_options_say_what_cells_mean(write_file, text, options, expected):
    np.testing.assert_array_equal(el.load_dataset(write_file(text), **options).Y, expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,-1\n0,-1\n0,-1\n1,1\n", {}, "unknown=-1"),
        ("a,b\n1,-1\n0,-1\n", {}, "unknown=-1"),
        ("a,b\n1,maybe\n0,maybe\n0,maybe\n1,yes\n", {}, 'unknown="maybe"'),
        ("a,b\n1,\n0,1\n", {"unknown": "empty"}, '"b" is only ever 1 or unknown'),
        ("id,tag\n1,a\n2,b\n", {"unknown": "unlisted"}, "only ever 1 or unknown"),
        ("a,b\n1,0\n", {"unknown": "empty", "empty_as_zero": True}, "two meanings"),
    ],
)
def test_unexplained_cells_are_refused(write_file, text, options, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(write_file(text), **options)


def test_a_label_that_one_part_never_lists_is_unknown_there(write_file):
    parts = (
        write_file("id,tag,value\np,a,1\nq,a,0\n", "1.csv"),
        write_file("id,tag,value\nr,b,0\n", "2.csv"),
    )
    Y = el.load_dataset(parts, unknown="unlisted").Y
    np.testing.assert_array_equal(Y, [[1, nan], [0, nan], [nan, 0]])


def test_typed_columns_mean_the_same_as_text(tmp_path):
    table = pd.DataFrame({"a": [1, -1, 0], "b": pd.array([None, True, False], "boolean")})
    table.to_parquet(tmp_path / "labels.parquet")
    Y = el.load_dataset(tmp_path / "labels.parquet", unknown=[-1, "empty"]).Y
    np.testing.assert_array_equal(Y, [[1, nan], [nan, 1], [0, 0]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,A,b\np,1,\nq,,\n", {"a": [1, nan], "b": [nan, nan]}),
        ("a,b\n,\n1,0\n,\n", {"a": [nan, 1, nan], "b": [nan, 0, nan]}),
        ("id,label,value\np,a,1\np,b,0\nq,b,1\n", {"a": [1, nan], "b": [0, 1]}),
        ("id,label\np,a\nq,b\n", {"a": [1, nan], "b": [nan, 1]}),
    ],
)
def test_what_a_file_of_given_labels_leaves_out_is_not_given(write_file, text, expected):
    given = load_given(write_file(text), ["a", "b", "c"]).Y
    pd.testing.assert_frame_equal(
        given.reset_index(drop=True), pd.DataFrame(expected), check_dtype=False
    )


def test_scores_are_not_given_labels(write_file):
    with pytest.raises(el.EntailError, match=r'column "b" is "0\.7"'):
        load_given(write_file("id,a,b\np,1,0.7\nq,0,0.2\n"), ["a", "b"])
