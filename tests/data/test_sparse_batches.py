"""Top-k scores in memory come back in their own form."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import entail_logic as el

RULES = el.hierarchy({"cat": "pet", "dog": "pet"})
LONG_FORM = pd.DataFrame(
    {"photo": ["p", "p", "q"], "label": ["cat", "pet", "dog"], "score": [0.75, 0.25, 0.5]}
)
EXPECTED = [("p", "cat", 0.5), ("p", "pet", 0.5), ("q", "pet", 0.5), ("q", "dog", 0.5)]


def make_pairs(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def test_a_dictionary_that_lacks_labels_gains_their_ancestors():
    reconciler = el.Reconciler(RULES)
    assert reconciler.reconcile({"id": 7, "cat": 0.75}) == {"id": 7, "cat": 0.75, "pet": 0.75}
    rows = [{"cat": 0.75, "pet": 0.25}, {"dog": 0.25, "sky": 0.75}, {}]
    assert reconciler.reconcile(rows) == [
        {"cat": 0.5, "pet": 0.5},
        {"dog": 0.25, "sky": 0.75, "pet": 0.25},
        {},
    ]
    assert reconciler.decide(rows)[1] == {"dog": 0, "sky": 1, "pet": 0}


def test_a_misspelt_key_is_not_taken_for_an_absent_label():
    with pytest.raises(el.EntailError, match=r'no column "dog". Did you mean "dogg"'):
        el.compile(RULES).correct({"cat": 0.5, "dogg": 0.5, "pet": 0.5})


def test_hugging_face_lists_come_back_with_the_highest_score_first():
    row, expected = make_pairs(dog=0.25, cat=0.75), make_pairs(cat=0.75, pet=0.75, dog=0.25)
    assert el.reconcile(row, RULES) == expected
    assert el.reconcile([[], row], RULES) == [[], expected]
    assert el.compile(RULES).log_probability(row) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_long_form_comes_back_in_long_form(convert):
    table = convert(LONG_FORM)
    result = el.reconcile(table, RULES)
    assert type(result) is type(table)
    frame = result if isinstance(result, pd.DataFrame) else result.to_pandas()
    assert list(frame) == list(LONG_FORM)
    assert list(frame.itertuples(index=False, name=None)) == EXPECTED


def test_long_form_takes_its_ids_from_the_index_or_is_one_row():
    result = el.reconcile(LONG_FORM.set_index("photo"), RULES)
    assert list(result.itertuples(name=None)) == EXPECTED
    one_row = el.reconcile(LONG_FORM[["label", "score"]][:2], RULES)
    assert one_row.to_dict("list") == {"label": ["cat", "pet"], "score": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (LONG_FORM.assign(rank=1), 'one id, but this has "photo", "rank"'),
        (LONG_FORM.assign(label="cat"), r'Row 0 \(index p\) has more than one score for "cat"'),
        (LONG_FORM.assign(label=["cat", None, "dog"]), "has a score with no label"),
        (make_pairs(cat=1.5), 'column "cat": 1.5 is not a probability'),
        (make_pairs(cat="high"), "'high' is not a number"),
        ([make_pairs(cat=0.5), [0.5]], "Row 1 must be a list of"),
        (make_pairs(bird=0.5), "No score is for a label"),
    ],
)
def test_invalid_lists_are_refused(scores, message):
    with pytest.raises(el.EntailError, match=message):
        el.Reconciler(RULES).reconcile(scores)


def test_ids_that_look_like_the_default_index_are_never_aligned_by_position():
    scores = pd.DataFrame({"cat": [0.1, 0.2, 0.3], "pet": 0.5})
    given = pd.DataFrame({"cat": [1, 0, 0]}, [2, 0, 1])
    with pytest.raises(el.EntailError, match="by id or by position"):
        el.reconcile(scores, RULES, given=given)
    by_id = el.reconcile(scores.rename_axis("id"), RULES, given=given)
    by_position = el.reconcile(scores, RULES, given=given.reset_index(drop=True))
    assert (by_id["cat"].tolist(), by_position["cat"].tolist()) == ([0, 0, 1], [1, 0, 0])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_given_labels_are_aligned_by_the_column_that_is_named_like_their_index(convert):
    scores = convert(pd.DataFrame({"ID": ["p", "q"], "cat": 0.25, "pet": 0.5}))
    given = pd.DataFrame({"cat": [0, 1]}, pd.Index(["q", "p"], name="id"))
    assert list(el.reconcile(scores, RULES, given=given)["cat"]) == [1, 0]
