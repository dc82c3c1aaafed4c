import bz2
import gzip
import re

import numpy as np
import pytest
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

import entail_logic as el
from entail_logic.io.datasets.loader import load_features

SHAPES = {
    "emotions": (593, 72, 6),
    "scene": (2407, 294, 6),
    "scene_meka": (2407, 294, 6),
    "yeast": (2417, 103, 14),
    "medical": (978, 1449, 45),
    "enron": (1702, 1001, 53),
    "slashdot": (3782, 1079, 22),
    "bibtex": (7395, 1836, 159),
    "tmc2007": (28596, 500, 22),
    "imdb": (120919, 1001, 28),
    "imageclef2011": (8000, 0, 99),
    "cellcycle_FUN": (3757, 77, 499),
    "cellcycle_GO": (3751, 77, 4125),
}
HEADER = "@relation 'r: -C 1'\n@attribute a {0,1}\n@attribute f numeric\n@data\n"


@pytest.mark.parametrize("name", SHAPES)
def test_public_sets_have_their_published_shapes(data_directory, name):
    data = el.load_dataset(sorted((data_directory / name).glob("*.arff.gz")))
    assert (*data.X.shape, data.Y.shape[1]) == SHAPES[name]
    assert set(data.Y.dtypes) == {np.dtype("int64")}
    if data.X.shape[1]:
        DecisionTreeClassifier(max_depth=1).fit(data.X[:50], data.Y.iloc[:50, :3])


def test_mulan_and_meka_copies_of_scene_agree(data_directory):
    parts = (data_directory / "scene" / f"scene-{part}.arff.gz" for part in ("train", "test"))
    mulan = el.load_dataset(*parts)
    meka = el.load_dataset(data_directory / "scene_meka" / "scene_meka.arff.gz")
    np.testing.assert_array_equal(mulan.X, meka.X)
    np.testing.assert_array_equal(mulan.Y, meka.Y)


def test_medical_follows_its_xml_rather_than_its_stale_count(data_directory):
    data = el.load_dataset(data_directory / "medical" / "medical.arff.gz")
    assert all(label.startswith("Class-") for label in data.labels)
    assert sparse.issparse(data.X)


def test_dense_sparse_and_empty_rows_with_every_kind_of_attribute(write_file):
    text = r"""% A comment
@RELATION 'things: -C -2' %50
@attribute 'it\'s big' real
@attribute colour {red, 'dark, blue'}
@attribute note string
@attribute "a b" {0,1}
@attribute backwards{1,0}
@data
1.5, 'dark, blue', 'x, 5% y', 1, 0  % another
{0 ?, 2 'p, q', 4 0}
{}
?,?,z,0,1
"""
    text += text.partition("@data\n")[2] * 4
    data = el.load_dataset(write_file(gzip.compress(text.encode()), "things.arff.gz"))
    assert data.Y[:4].to_dict("list") == {"a b": [1, 0, 0, 0], "backwards": [0, 0, 1, 1]}
    assert data.feature_names == ("it's big", "colour=red", "colour=dark, blue")
    np.testing.assert_array_equal(
        data.X[:4], [[1.5, 0, 1], [np.nan, 1, 0], [0, 1, 0], [np.nan, 0, 0]]
    )


def test_a_nested_xml_file_serves_each_part_or_can_be_named(write_file):
    text = "@relation r\n@attribute a {0,1}\n@attribute f {0,1}\n@attribute b {0,1}\n@data\n1,1,0\n"
    other = write_file(text, "other.arff")
    xml = write_file('<labels><label name="b"><label name="a"/></label></labels>', "set.xml")
    assert el.load_dataset(write_file(text, "set-train.arff")).labels == ("a", "b")
    assert el.load_dataset(other, labels=xml).labels == ("a", "b")
    with pytest.raises(el.EntailError, match="labels="):
        el.load_dataset(other)
    assert load_features(other, ["f"]).X.tolist() == [[1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2\n?,2\n", 'line 6, label "a" is empty'),
        ("2,2\n", 'line 5: "a" is "2"'),
        ("1,x\n", '"f" is "x", not a number'),
        ("1,2\n1\n", "line 6 has 1 values"),
        ("{2 1}\n", "index below 2"),
        ("{0 1, 0 1}\n", "each index once"),
        ("{0}\n", 'cannot read "0"'),
        ("", "rows after @data"),
    ],
)
def test_a_bad_row_is_named(write_file, rows, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(write_file(HEADER + rows, "bad.arff"))


def test_a_truncated_download_is_refused(write_file):
    compressed = gzip.compress((HEADER + "".join(f"1,{n}\n" for n in range(9000))).encode())
    with pytest.raises(el.EntailError, match=r"Cannot read .*cut\.arff\.gz"):
        el.load_dataset(write_file(compressed[:-40], "cut.arff.gz"))


@pytest.mark.parametrize(
    "rows", ["1,2.5,{3}\n0,1\n", "1\t2.5\n0 1\n", "{0 1, 1 2.5}, {3}\n{1 1}\n"]
)
def test_weights_and_other_separators(write_file, rows):
    data = el.load_dataset(write_file(bz2.compress((HEADER + rows).encode()), "set.arff.bz2"))
    assert (data.Y["a"].tolist(), data.X.tolist()) == ([1, 0], [[2.5], [1]])


def test_options_say_what_other_values_of_a_label_mean(write_file):
    path = write_file(HEADER.replace("{0,1}", "{-1,1}") + "1,1\n{1 2}\n?,3\n", "set.arff")
    with pytest.raises(el.EntailError, match='line 6, label "a" is "-1"'):
        el.load_dataset(path)
    np.testing.assert_array_equal(
        el.load_dataset(path, negative=-1, unknown="?").Y["a"], [1, 0, np.nan]
    )


@pytest.mark.parametrize(
    ("classes", "cells", "expected"),
    [
        ("1,1/1,1/2,2", ["1/2@2", "1"], {"1": [1, 1], "1/1": [0, 0], "1/2": [1, 0], "2": [1, 0]}),
        ("root/a,root/b,a/c,b/c", ["c", "b"], {"a": [1, 0], "b": [1, 1], "c": [1, 0]}),
    ],
)
def test_a_clus_row_has_its_classes_and_their_ancestors(write_file, classes, cells, expected):
    text = f"@relation r\n@attribute f real\n@attribute class hierarchical {classes}\n@data\n"
    data = el.load_dataset(write_file(text + "".join(f"7,{cell}\n" for cell in cells), "clus.arff"))
    assert (data.Y.to_dict("list"), data.feature_names) == (expected, ("f",))
    with pytest.raises(el.EntailError, match='line 5: the header lists no class "9"'):
        el.load_dataset(write_file(text + "7,9\n", "clus.arff"))
