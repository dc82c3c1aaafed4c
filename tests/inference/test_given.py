"""Given labels, against every label set and against stock ProbLog's evidence."""

from dataclasses import replace
from itertools import pairwise, product

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import entail_logic as el
from entail_logic.logic.relations import Evidence, Leak
from tests.inference.test_against_enumeration import make_satisfiable_rules
from tests.stock import compute_stock_marginals
from tests.worlds import enumerate_worlds, list_valid_worlds, make_random_rows, make_relation


def draw_feasible_given(rng, rules, row_count):
    """Part of a valid label set for each row."""
    worlds = list_valid_worlds(rules, with_leaks=False)[1]
    given = worlds[rng.integers(len(worlds), size=row_count)].astype(float)
    return np.where(rng.random(given.shape) < rng.random((row_count, 1)), np.nan, given)


@pytest.mark.parametrize("seed", range(60))
def test_the_three_queries_agree_with_enumeration(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    circuit, label_count = el.compile(rules), len(rules.labels)
    rows = make_random_rows(rng, 37, label_count + len(circuit.leaks) * (seed % 2))
    given = draw_feasible_given(rng, rules, len(rows))
    marginals, log_totals, sets = enumerate_worlds(rules, rows, given)
    corrected, known = circuit.correct(rows, given=given), ~np.isnan(given)
    assert_allclose(corrected, marginals, rtol=0, atol=1e-11)
    assert_array_equal(corrected[:, :label_count][known], given[known])
    assert_allclose(circuit.log_probability(rows, given=given), log_totals, rtol=0, atol=1e-10)
    best = circuit.most_probable(rows, given=given)
    chosen = [sets[tuple(labels)][row] for row, labels in enumerate(best)]
    assert_allclose(chosen, np.max(list(sets.values()), axis=0), rtol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_agreement_with_stock_problog(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    rules = rules._replace_logic(relations=tuple(r for r in rules.relations if r.kind != "broken"))
    names = [*rules.labels, *(leak.name for leak in rules.active_leaks)]
    row = dict(zip(names, rng.uniform(0.1, 0.9, len(names)).round(2).tolist(), strict=True))
    rules = rules._replace_weights(calibration={})._replace_metadata(example_row=row)
    given = dict(zip(rules.labels, draw_feasible_given(rng, rules, 1)[0], strict=True))
    evidence = "".join(
        f'evidence(label("{label}"), {"true" if value else "false"}).\n'
        for label, value in given.items()
        if not np.isnan(value)
    )
    expected = compute_stock_marginals(rules.text() + evidence)
    corrected = el.compile(rules).correct(row, given=given)
    assert {label: corrected[label] for label in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_intervals_are_the_extremes_over_the_vertices(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    circuit, given = el.compile(rules), draw_feasible_given(rng, rules, 3)
    low = rng.uniform(0, 0.7, given.shape)
    bounds = circuit.correct_intervals(low, low + 0.3, given=given)
    assert bounds.exact.all()
    for row, known in enumerate(~np.isnan(given)):
        vertices = np.array(list(product(*zip(low[row], low[row] + 0.3, strict=True))))
        marginals = enumerate_worlds(rules, vertices, np.tile(given[row], (len(vertices), 1)))[0]
        assert_allclose(bounds.lower[row], marginals.min(axis=0), rtol=0, atol=1e-9)
        assert_allclose(bounds.upper[row], marginals.max(axis=0), rtol=0, atol=1e-9)
        for table in (bounds.lower, bounds.upper, bounds.by_marginal, bounds.by_sequence):
            assert_array_equal(table[row, known], given[row, known])


def test_a_given_label_outweighs_thousands_of_certain_scores():
    labels = [f"L{index}" for index in range(1000)]
    circuit = el.compile(el.hierarchy(dict(pairwise(labels))), labels)
    assert (circuit.correct(np.zeros(1000), given={"L0": 1}) == 1).all()
    assert (circuit.correct(np.ones(1000), given={"L999": 0}) == 0).all()
    assert circuit.log_probability(np.zeros(1000), given={"L0": 1}) == pytest.approx(
        999 * np.log(1e-12), abs=1e-9
    )


RELATIONS = make_relation("implies", "a", "b"), make_relation("exclusive", "b", "c")
SCORES = pd.DataFrame({"c": 0.6, "id": "x", "a": 0.3, "b": [0.2, 0.5, 0.9]}, index=[7, 8, 9])
CONFLICTING = pd.DataFrame({"a": [1, 1, 0], "c": [np.nan, 1, 1]}, index=[7, 8, 9])


@pytest.mark.parametrize("query", ["correct", "most_probable", "log_probability", "intervals"])
def test_contradicting_the_users_rules_names_the_row_and_the_rules(query):
    circuit = el.compile(el.Rules._from_relations(RELATIONS, tuple("abc")))
    circuit.intervals = lambda scores, given: circuit.correct_intervals(scores, scores, given=given)
    with pytest.raises(el.EntailError, match=r'(?s)Row 1 \(index 8\).*implies\("a".*exclusive'):
        getattr(circuit, query)(SCORES, given=CONFLICTING)


def test_a_mined_rule_is_overridden_in_the_rows_that_contradict_it():
    leak = Leak(None, ("b", "c"))
    rules = el.Rules._from_relations(
        (RELATIONS[0], replace(RELATIONS[1], evidence=Evidence(5))), tuple("abc")
    )
    circuit = el.compile(rules._replace_logic(leaks=(leak,)))
    scores = SCORES.assign(**{leak.name: 0.25})
    corrected = circuit.correct(scores, given=CONFLICTING)
    assert corrected[[*"abc", leak.name]].to_numpy().tolist() == [
        [1, 1, 0, 0],
        [1, 1, 1, 0.25],
        [0, 0, 1, 0],
    ]
    assert circuit.most_probable(scores, given=CONFLICTING).equals(
        corrected.drop(columns=leak.name).astype(dict.fromkeys("abc", int))
    )
    assert circuit.log_probability(scores, given=CONFLICTING)[8] == pytest.approx(np.log(0.5))
    bounds = circuit.correct_intervals(scores, scores, given=CONFLICTING)
    pd.testing.assert_frame_equal(bounds.lower, corrected, atol=1e-12)
    assert bounds.by_sequence.loc[8].tolist() == [1, "x", 1, 1]


def test_dask_aligns_given_labels_with_each_partition():
    circuit = el.compile(el.Rules._from_relations(RELATIONS, tuple("abc")))
    scores = pd.DataFrame(np.random.default_rng(0).random((9, 3)), columns=list("abc"))
    given = pd.DataFrame({"a": [1, 0, np.nan] * 3})
    frame, expected = dd.from_pandas(scores, 3), circuit.correct(scores, given=given)
    for same in (given, given[::-1], dd.from_pandas(given, 3)):
        assert circuit.correct(frame, given=same).compute().equals(expected)
    assert (circuit.most_probable(frame, given={"a": 1}).compute().b == 1).all()
    for unaligned in (given.to_numpy(), dd.from_pandas(given, 2)):
        with pytest.raises(el.EntailError, match="cannot be aligned"):
            circuit.correct(frame, given=unaligned)
    with pytest.raises(el.EntailError, match="cannot be aligned"):
        circuit.correct(frame.reset_index(drop=True), given=given)
