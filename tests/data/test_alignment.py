import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import entail_logic as el
from entail_logic.data.alignment import align_rows, match_names
from entail_logic.data.folds import create_group_folds, find_duplicate_groups
from entail_logic.data.given import read_given_matrix
from entail_logic.data.labels import to_label_matrix

NAN = np.nan


def align_scores(left_ids, right_ids):
    labels, scores = pd.Series([1, 0, 1], left_ids), pd.Series([0.1, 0.2, 0.3], right_ids)
    return scores.to_numpy()[align_rows(labels.index, scores.index)].tolist()


@pytest.mark.parametrize(
    ("left_ids", "right_ids", "expected"),
    [
        (list("xyz"), list("zxy"), [0.2, 0.3, 0.1]),
        ([5, 6, 7], ["7", "5", "6"], [0.2, 0.3, 0.1]),
        (pd.RangeIndex(3, name="id"), [2, 0, 1], [0.2, 0.3, 0.1]),
        (None, [2, 0, 1], [0.1, 0.2, 0.3]),
        ([2, 0, 1], None, [0.1, 0.2, 0.3]),
        (["06", "07", "08"], pd.RangeIndex(5, 8), [0.1, 0.2, 0.3]),
        (["7", "5", "6"], pd.RangeIndex(5, 8), [0.3, 0.1, 0.2]),
        ([4, 4, 1], [4, 4, 1], [0.1, 0.2, 0.3]),
    ],
)
def test_rows_go_by_id_if_both_sides_have_ids_and_otherwise_by_position(
    left_ids, right_ids, expected
):
    assert align_scores(left_ids, right_ids) == expected


@pytest.mark.parametrize(
    ("left_ids", "right_ids", "message"),
    [
        ("xyz", "xyw", '"z" is in the labels but not in the scores'),
        ("xyz", "xyy", '"y" is repeated in the scores'),
        ("xxz", "zxx", '"x" is repeated in the labels'),
    ],
)
def test_ids_that_do_not_match_are_refused(left_ids, right_ids, message):
    with pytest.raises(el.EntailError, match=message):
        align_scores(list(left_ids), list(right_ids))


def test_extra_rows_must_be_allowed():
    left_ids, right_ids = pd.Index(["b"]), pd.Index(["a", "b"])
    assert align_rows(left_ids, right_ids, allow_extra_rows=True).tolist() == [1]
    with pytest.raises(el.EntailError, match='"a" is in the scores but not in the labels'):
        align_rows(left_ids, right_ids)


@pytest.mark.parametrize(
    ("requested", "header", "message"),
    [(["sea"], ["Sea", "SEA"], "columns 1 and 2"), (["US", "us"], ["Us"], "could be any of")],
)
def test_a_loose_match_must_be_the_only_one(requested, header, message):
    with pytest.raises(el.EntailError, match=message):
        match_names(requested, header, "The scores")


@pytest.mark.parametrize(
    "given",
    [
        pd.DataFrame({"c": [NAN, 0], "A": [1, NAN]}, ["y", "x"]),
        pl.DataFrame({"c": [False, None], "a": [None, True]}),
        [{"c": 0}, {"a": True}],
        {"c": [0, NAN], "a": [None, 1]},
        [[NAN, None, 0], [1, NAN, NAN]],
    ],
)
def test_given_labels_follow_the_scores(given):
    matrix = read_given_matrix(given, list("abc"), pd.Index(["x", "y"]))
    assert_array_equal(matrix, [[NAN, NAN, 0], [1, NAN, NAN]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"see": 1}, 'Did you mean "sea"'),
        ({"sea": 0.9}, "is 0.9"),
        (pd.DataFrame({"sea": [1, 2]}), 'holds "2"'),
        (pd.DataFrame({"sea": [1]}), "1 rows of the given labels for 2"),
        (np.ones((2, 1)), "there are 2 labels"),
    ],
)
def test_bad_given_labels_are_named(given, message):
    with pytest.raises(el.EntailError, match=message):
        read_given_matrix(given, ["sea", "sky"], 2)


@pytest.mark.parametrize(
    "shape", [np.array, sparse.csr_array, pl.DataFrame, lambda X: np.array([str(x) for x in X])]
)
def test_duplicates_share_a_fold_whatever_the_order_of_the_rows(shape):
    rng = np.random.default_rng(0)
    X, Y = np.tile(rng.random((50, 3)), (2, 1)), np.tile(rng.random((50, 2)) < 0.5, (2, 1))
    groups, order = find_duplicate_groups(shape(X), to_label_matrix(Y)), rng.permutation(100)
    assert_array_equal(groups[:50], groups[50:])
    assert len(set(groups)) == 50
    assert_array_equal(
        find_duplicate_groups(shape(X[order]), to_label_matrix(Y[order])), groups[order]
    )
    for train, test in create_group_folds(groups, 5):
        assert len(test) == 20
        assert set(groups[train]).isdisjoint(groups[test])


def test_rows_that_coarse_features_make_equal_are_not_duplicates():
    rng = np.random.default_rng(0)
    X, Y = rng.integers(2, size=(600, 7)), rng.random((600, 2)) < 0.3
    assert len(set(find_duplicate_groups(X, to_label_matrix(Y)))) == 600
