import subprocess
import sys
from functools import partial

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import entail_logic as el
from entail_logic.data.batches import read_batch
from tests.worlds import enumerate_worlds, make_random_rows

LABELS = list("abcdefghijk")
RULES = (el.implies("a", "b") + el.exclusive(["b", "c", "k"])).resolved(LABELS)
ROWS = make_random_rows(np.random.default_rng(0), 53, len(LABELS))
EXPECTED, LOG_TOTALS, _ = enumerate_worlds(RULES, ROWS)
EXPECTED[:, 3:10] = ROWS[:, 3:10]


@pytest.fixture(scope="module")
def circuit():
    return el.compile(RULES)


def make_read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        make_read_only,
        lambda rows: rows.tolist(),
        lambda rows: rows.astype(">f8"),
        lambda rows: rows.astype(object),
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: np.hstack([rows, rows])[:, : len(LABELS)],
        lambda rows: rows[::-1, ::-1].copy()[::-1, ::-1],
        lambda rows: [np.column_stack([1 - label, label]) for label in rows.T],
        lambda rows: np.stack([1 - rows, rows], axis=2),
        lambda rows: pd.Series(rows.tolist()),
        lambda rows: pl.Series(rows.tolist()),
        pd.DataFrame,
    ],
)
def test_any_layout_of_an_array(circuit, convert):
    assert_allclose(circuit.correct(convert(ROWS)), EXPECTED, rtol=0, atol=1e-12)


def test_tensors_with_gradients_and_in_half_precision(circuit):
    torch = pytest.importorskip("torch")
    assert_allclose(circuit.correct(torch.tensor(ROWS, requires_grad=True)), EXPECTED, atol=1e-12)
    halves = torch.tensor(ROWS, dtype=torch.bfloat16)
    assert_allclose(circuit.correct(halves), circuit.correct(halves.double().numpy()), atol=1e-6)


def test_a_list_of_dictionaries_comes_back_as_one(circuit):
    records = pd.DataFrame(ROWS, columns=LABELS)[LABELS[::-1]].assign(id=7).to_dict("records")
    result = circuit.correct(records)
    assert list(result[0]) == list(records[0])
    assert_allclose(pd.DataFrame(result)[LABELS], EXPECTED, rtol=0, atol=1e-12)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_columns_may_differ_from_labels_in_case_and_keep_their_spelling(circuit, make):
    column_names = [label.upper() for label in LABELS]
    result = circuit.correct(make(dict(zip(column_names, ROWS.T, strict=True))))
    assert list(result.columns) == column_names
    assert_allclose(result.to_numpy(), EXPECTED, rtol=0, atol=1e-12)


def test_arrays_and_dictionaries_load_no_optional_library():
    script = (
        "import sys, entail_logic as el; circuit = el.compile(el.implies('a', 'b'), ['a', 'b']);"
        "circuit.correct([[.3, .8]]); circuit.correct({'a': .3, 'b': .8});"
        "sys.exit(bool({'sklearn', 'problog', 'matplotlib', 'torch'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float32_is_computed_in_float64(circuit):
    rows = ROWS.astype(np.float32)
    assert_array_equal(circuit.correct(rows), circuit.correct(rows.astype(np.float64)))


@pytest.mark.parametrize("wrap", [np.asarray, partial(pd.DataFrame, columns=LABELS, copy=False)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_read_in_place(circuit, wrap, dtype):
    rows = ROWS.astype(dtype)
    columns = read_batch(wrap(rows), LABELS, [], ordered=True).columns
    assert columns.layout.start == rows.ctypes.data


def test_labels_without_a_rule_and_the_input_are_untouched(circuit):
    rows = ROWS.copy()
    assert_array_equal(circuit.correct(rows)[:, 3:10], ROWS[:, 3:10])
    assert_array_equal(rows, ROWS)


def test_a_row_alone_equals_the_row_in_a_batch(circuit):
    whole = circuit.correct(ROWS)
    for index, row in enumerate(np.asfortranarray(ROWS)):
        assert_array_equal(circuit.correct(row), whole[index], strict=True)
        assert_array_equal(circuit.correct(row[None]), whole[index][None], strict=True)
    with pytest.raises(el.EntailError, match='column "a"'):
        circuit.correct(np.full(len(LABELS), np.nan))


def test_a_row_by_name(circuit):
    row = dict(zip(LABELS[::-1], ROWS[0, ::-1], strict=True)) | {"id": "007"}
    assert circuit.correct(row) == row | dict(zip(LABELS, circuit.correct(ROWS[0]), strict=True))
    assert circuit.correct(pd.Series(row))["b"] == pytest.approx(EXPECTED[0, 1])


@pytest.mark.parametrize("others", [False, True])
def test_a_frame_keeps_its_index_order_and_other_columns(circuit, others):
    frame = pd.DataFrame(ROWS, columns=LABELS, index=[7] * len(ROWS))[list("kcabdefghij")]
    if others:
        frame.insert(2, "id", "007")
        frame.insert(5, "size", 12)
    result = circuit.correct(frame)
    pd.testing.assert_frame_equal(result.drop(columns=LABELS), frame.drop(columns=LABELS))
    assert list(result) == list(frame)
    assert_allclose(result[LABELS], EXPECTED, rtol=0, atol=1e-12)
    assert_array_equal(circuit.most_probable(frame)[LABELS], circuit.most_probable(ROWS))
    pd.testing.assert_series_equal(
        circuit.log_probability(frame), pd.Series(LOG_TOTALS, frame.index, name="log_probability")
    )


@pytest.mark.parametrize(
    "make",
    [
        pl.DataFrame,
        pa.table,
        pa.record_batch,
        lambda columns: nw.from_native(pl.DataFrame(columns)),
        lambda columns: nw.from_native(pd.DataFrame(columns, np.arange(len(ROWS))[::-1])),
    ],
)
def test_polars_and_arrow_come_back_as_they_came(circuit, make):
    table = make({"id": ["007"] * len(ROWS)} | dict(zip(LABELS[::-1], ROWS.T[::-1], strict=True)))
    result = circuit.correct(table)
    assert type(result) is type(table)
    assert list(result.to_pandas()) == ["id", *LABELS[::-1]]
    assert_allclose(result.to_pandas()[LABELS], EXPECTED, rtol=0, atol=1e-12)
    assert_allclose(circuit.log_probability(table).to_numpy(), LOG_TOTALS, atol=1e-10)


def test_no_rows(circuit):
    assert circuit.correct(ROWS[:0]).shape == (0, len(LABELS))
    assert list(circuit.most_probable(pd.DataFrame(columns=LABELS))) == LABELS


@pytest.mark.parametrize("value", [np.nan, -1e-9, 1.000001, np.inf])
@pytest.mark.parametrize("query", ["correct", "most_probable", "log_probability"])
def test_a_bad_value_is_named_even_where_no_rule_reads_it(circuit, query, value):
    rows = ROWS.copy()
    rows[20, 5] = rows[40, 0] = value
    with pytest.raises(el.EntailError, match='Row 20, column "f"'):
        getattr(circuit, query)(rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.rename(columns={"a": "a1"}), 'no column "a". Did you mean "a1"'),
        (lambda frame: pd.concat([frame, frame["c"]], axis=1), 'columns 3 and 12 are each "c"'),
        (lambda frame: frame.assign(d="high"), "column \"d\": 'high' is not a number"),
        (lambda frame: frame.astype("Float64").mask(frame == ROWS[3, 4]), "is missing"),
        (lambda frame: frame.assign(d=pd.Timestamp("2020-01-01")), "is not a number"),
        (lambda frame: frame.to_numpy()[:, 1:], "have 11 labels"),
        (lambda frame: [np.ones((3, 1))] * 11, "constant in training"),
        (lambda frame: [ROWS[:3, :2], ROWS[3:6, :2]], "pairs do not sum to 1"),
        (lambda frame: frame.to_dict("list"), "A dictionary is one row"),
        (lambda frame: "scores.csv", "load_probabilities"),
    ],
)
def test_bad_shapes(circuit, change, message):
    with pytest.raises(el.EntailError, match=message):
        circuit.correct(change(pd.DataFrame(ROWS, columns=LABELS)))


def test_leaks_are_all_or_none():
    circuit = el.compile(el.load_rules("rules/toy.pl"))
    frame = pd.DataFrame(0.5, [0], circuit.labels + circuit.leaks)
    assert list(circuit.most_probable(frame)) == circuit.labels
    with pytest.raises(el.EntailError, match="every leak, or for none"):
        circuit.correct(frame.iloc[:, :-1])


def test_an_array_needs_declared_labels():
    circuit = el.compile(el.implies("a", "b"))
    assert circuit.correct({"b": 0.8, "a": 0.3})["a"] == pytest.approx(0.24 / 0.94)
    with pytest.raises(el.EntailError, match="labels="):
        circuit.correct(np.array([0.3, 0.8]))
