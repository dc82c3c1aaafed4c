import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import entail_logic as el
from entail_logic.data.labels import to_label_matrix
from entail_logic.mining.counts import count_pairs

CELLS = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]])
FRAME = pd.DataFrame(CELLS, columns=["a", "b", "c"])
TAGS = [["b", "a", "b"], [], ["c", "b"]]

NAMED = {
    "frame": FRAME,
    "booleans": FRAME.astype(bool),
    "floats": FRAME.astype(float),
    "nullable": FRAME.astype("Int64"),
    "objects": FRAME.astype(object),
    "categories": FRAME.astype(str).astype("category"),
    "words": FRAME.map({0: "No", 1: " yes"}.get),
    "sparse frame": FRAME.astype(pd.SparseDtype(int, 0)),
    "sparse booleans": FRAME.astype(pd.SparseDtype(bool, False)),
    "sparse frame of zeros": FRAME.astype(pd.SparseDtype(int, 1)),
    "polars": pl.from_pandas(FRAME),
    "arrow": pa.table(FRAME),
    "record batch": pa.record_batch(FRAME),
    "dictionaries": FRAME.to_dict("records"),
    "series of dictionaries": pd.Series(FRAME.to_dict("records")),
    "sets": list(map(set, TAGS)),
    "lists": TAGS,
    "series": pd.Series(TAGS),
    "polars series": pl.Series(TAGS),
    "arrow lists": pa.array(TAGS),
}
UNNAMED = {
    "array": CELLS,
    "nested lists": CELLS.tolist(),
    "series of 0/1 lists": pd.Series(CELLS.tolist()),
    "csr": sparse.csr_matrix(CELLS),
    "csc": sparse.csc_array(CELLS.astype(bool)),
    "coo": sparse.coo_array(CELLS.astype(np.float32)),
    "numbers as tags": [[0, 1], [], [2, 1]],
}


@pytest.mark.parametrize("shape", [*NAMED, *UNNAMED])
def test_every_shape_gives_the_same_matrix(shape):
    labels = to_label_matrix((NAMED | UNNAMED)[shape])
    assert labels.names == tuple("abc" if shape in NAMED else "012")
    assert labels.matrix.nnz == CELLS.sum()
    np.testing.assert_array_equal(labels.matrix.toarray(), CELLS)


@pytest.mark.parametrize("dtype", [object, None, "sparse"])
@pytest.mark.parametrize(
    ("value", "message"),
    [(2, 'holds "2'), (-1, 'holds "-1'), (0.5, 'holds "0.5"')],
)
def test_a_bad_cell_is_named(dtype, value, message):
    column = pd.arrays.SparseArray([0, value], fill_value=0) if dtype == "sparse" else [0, value]
    frame = pd.DataFrame({"a": [1, 0], "b": column}, ["first", "second"])
    with pytest.raises(el.EntailError, match=f'Row second, column "b" of the labels {message}'):
        to_label_matrix(frame.astype(object) if dtype is object else frame)


@pytest.mark.parametrize(
    ("Y", "message"),
    [
        (sparse.csr_array([[0, 0], [0, 0], [1, 3]]), 'Row 2, column "1" of the labels holds "3"'),
        (pd.DataFrame({"a": pd.array([1, None], "boolean")}), '"a" is only ever 1 or unknown'),
        (pl.DataFrame({"a": [True, None]}), '"a" is only ever 1 or unknown'),
        (pd.DataFrame({"id": ["x1"], "a": [1]}), 'column "id" of the labels holds "x1"'),
        (pd.DataFrame([[1, 0]], columns=[1, "1"]), 'More than one label is called "1"'),
        ([{"a"}, None], "Row 1 holds None"),
        ([{"a"}, {None}], "Row 1 has a missing tag"),
        ([0, 1, 1], r"shape \(3,\)"),
        ("tags.csv", "load_dataset"),
    ],
)
def test_what_is_not_labels_is_refused(Y, message):
    with pytest.raises(el.EntailError, match=message):
        to_label_matrix(Y)


@pytest.mark.parametrize(
    "shape",
    [
        np.array,
        sparse.csr_array,
        np.ma.masked_invalid,
        lambda cells: pd.DataFrame(cells).astype("boolean"),
        lambda cells: pd.DataFrame(cells).astype(pd.SparseDtype(float, 0)),
        lambda cells: pl.DataFrame(cells, nan_to_null=True, orient="row"),
    ],
)
def test_a_missing_cell_is_unknown(shape):
    cells = np.array([[1, np.nan], [np.nan, 0], [0, 1]])
    labels = to_label_matrix(shape(cells))
    np.testing.assert_array_equal(labels.to_dense(), cells)
    np.testing.assert_array_equal(labels.take(np.array([1])).to_dense(), cells[[1]])


@pytest.mark.parametrize(
    "rule",
    [
        el.implies("0", "1"),
        el.exactly_one(["0", "1", "2"]),
        el.never(["0", el.no("1"), "2"]),
        el.at_most(1, ["0", "1", "2"]),
    ],
)
def test_a_rule_is_decided_only_if_every_completion_agrees(rule):
    rows = np.array(list(itertools.product([0, 1, np.nan], repeat=3)))
    worlds = np.array(list(itertools.product([0, 1], repeat=3)))
    condition = rule.resolved(list("012")).relations[0].condition
    is_valid, possible = (
        to_label_matrix(worlds).find_satisfying_rows(condition),
        (rows[:, None] != 1 - worlds).all(2),
    )
    met, failed = to_label_matrix(rows).evaluate(condition)
    np.testing.assert_array_equal(met, ~(possible & ~is_valid).any(axis=1))
    np.testing.assert_array_equal(failed, ~(possible & is_valid).any(axis=1))


def test_blanks_for_no_are_refused_but_an_always_true_label_with_hidden_cells_is_not():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((400, 4)) < [1, 0.5, 0.3, 0.5], columns=list("abcd")).astype(float)
    hidden = Y.mask(rng.random(Y.shape) < 0.3)
    assert to_label_matrix(hidden).unknown.nnz == hidden.isna().sum().sum()
    for labels in (Y, hidden):
        with pytest.raises(el.EntailError, match='label "d" is only ever 1 or unknown'):
            to_label_matrix(labels.assign(d=labels["d"].replace(0, np.nan)))


def test_tags_that_are_numbers_sort_as_numbers():
    assert to_label_matrix([{"10", "2"}, {"1"}]).names == ("1", "2", "10")


def test_stored_zeros_are_absent_and_the_callers_matrix_is_untouched():
    Y = sparse.csr_array(([1, 0, 1], [1, 0, 0], [0, 2, 3]))
    assert to_label_matrix(Y).matrix.nnz == 2
    assert (Y.data.tolist(), Y.indices.tolist()) == ([1, 0, 1], [1, 0, 0])


@pytest.mark.parametrize("wrap", [sparse.csr_array, pd.DataFrame.sparse.from_spmatrix])
def test_sparse_rows_never_become_dense(wrap):
    row_count = 200_000
    Y = wrap(
        sparse.csr_array(
            (np.ones(row_count, np.int8), np.arange(row_count) % 300, np.arange(row_count + 1))
        )
    )
    mine = el.mine  # imported before memory is traced
    tracemalloc.start()
    rules = mine(Y, method="paper")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(map(len, rules.exclusions)) == [300]
    assert peak < row_count * 300 / 2


@pytest.mark.parametrize("density", [0.01, 0.5])
def test_pair_counts_of_sparse_and_of_dense_rows(density):
    cells = (np.random.default_rng(0).random((20_000, 7)) < density).astype(int)
    np.testing.assert_array_equal(count_pairs(cells.astype(np.int8)).cooccurrences, cells.T @ cells)
