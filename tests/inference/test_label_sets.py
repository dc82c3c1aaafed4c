"""The most probable label sets and the probability of any set, against enumeration."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import entail_logic as el
from entail_logic.logic.relations import Evidence
from tests.inference.test_against_enumeration import make_satisfiable_rules
from tests.inference.test_given import draw_feasible_given
from tests.worlds import enumerate_worlds, make_random_rows, make_relation


def make_case(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    circuit = el.compile(rules)
    rows = make_random_rows(rng, 19, len(circuit.labels + circuit.leaks * (seed % 2)), extreme=0.1)
    given = draw_feasible_given(rng, rules, len(rows)) if seed % 3 == 0 else None
    return rng, circuit, rows, given, enumerate_worlds(rules, rows, given)[2]


@pytest.mark.parametrize("seed", range(60))
def test_top_sets_are_the_most_probable(seed):
    _, circuit, rows, given, expected = make_case(seed)
    sets, probabilities = circuit.top_label_sets(rows, k=7, given=given)
    ranked = np.pad(-np.sort(-np.array(list(expected.values())).T), ((0, 0), (0, 7)))[:, :7]
    assert_allclose(probabilities, ranked, rtol=1e-9, atol=0)
    for row, (row_sets, row_probabilities) in enumerate(zip(sets, probabilities, strict=True)):
        valid = list(map(tuple, row_sets[row_probabilities > 0]))
        assert len(set(valid)) == len(valid)
        assert_allclose(
            [expected[each][row] for each in valid], ranked[row, : len(valid)], rtol=1e-9
        )
        assert (row_sets[len(valid) :] == -1).all()


@pytest.mark.parametrize("seed", range(60))
def test_a_sets_probability_sums_out_its_unknown_labels(seed):
    rng, circuit, rows, given, by_set = make_case(seed)
    labels = rng.choice([0, 1, np.nan], (len(rows), len(circuit.labels)), p=[0.3, 0.2, 0.5])
    expected = sum(p * (labels != 1 - np.array(each)).all(axis=1) for each, p in by_set.items())
    actual = circuit.label_set_log_probability(rows, labels, given=given)
    assert_allclose(np.exp(actual), expected, rtol=1e-9, atol=0)


def test_given_labels_override_a_mined_rule():
    mined = replace(make_relation("exclusive", "a", "b"), evidence=Evidence(5))
    circuit = el.compile(el.Rules._from_relations([mined], tuple("abc")))
    rows, given = [[0.5, 0.5, 0.25]] * 2, [[1, 1, np.nan], [1, np.nan, np.nan]]
    sets, probabilities = circuit.top_label_sets(rows, k=1, given=given)
    assert_array_equal(sets[:, 0], [[1, 1, 0], [1, 0, 0]])
    assert_allclose(probabilities, 0.75)
    assert_allclose(circuit.label_set_log_probability(rows, sets[:, 0], given=given), np.log(0.75))


def test_what_has_no_joint_distribution_is_refused():
    rules = el.implies("a", "b").resolved(["a", "b"])
    with pytest.raises(el.EntailError, match="k= must be an integer from 1"):
        el.compile(rules).top_label_sets([0.5, 0.5], k=0)
    with pytest.raises(el.EntailError, match="a score for every label"):
        el.compile(rules).top_label_sets(sparse.csr_array([[0.5, 0]]))
    with pytest.raises(el.EntailError, match="need a circuit"):
        el.compile(rules._replace_weights(mixture_weight=0.0)).top_label_sets([0.5, 0.5])
