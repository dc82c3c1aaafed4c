"""Queries on rows with absent scores, against every assignment of the scored labels."""

import itertools
import math
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import entail_logic as el
from entail_logic.data.scores import SparseScores
from entail_logic.weights.model import Adjustment, ScoreTerm
from tests.worlds import is_satisfied, make_random_rules

NAN = float("nan")


def to_csr(rows):
    rows = np.array(rows, float)
    cells = np.nonzero(~np.isnan(rows))
    return sparse.csr_array((rows[cells], cells), rows.shape)


def to_sparse_scores(rows, labels):
    return SparseScores(tuple(labels), to_csr(rows), pd.RangeIndex(len(rows)))


def is_positive(rule):
    return all(literal.positive for literal in rule.literals)


def is_violated(rule, world, absent):
    if absent.isdisjoint(rule.labels):
        return not is_satisfied(rule, world)
    if is_positive(rule) and rule.kind == "exactly_one" and rule.hard:
        return sum(world[label] for label in rule.labels) > 1
    is_kept = rule.kind in ("exclusive", "excludes", "never", "at_most")
    is_kept |= rule.kind == "implies" and rule.hard
    return is_positive(rule) and is_kept and not is_satisfied(rule, world)


def add_absent_labels(rules, world):
    """An absent label is true exactly when one of its descendants is."""
    ancestors = {head for antecedent, head in rules.entailments if world.get(antecedent)}
    return {label: label in ancestors for label in rules.labels} | world


def enumerate_row(rules, row, given):
    """Marginals with ancestors filled in, the log of the total weight, and the heaviest weight."""
    labels, entailments = rules.labels, rules.entailments
    scores = {
        k: v for k, v in zip(labels, np.where(np.isnan(given), row, given), strict=True) if v == v
    }
    absent, weights = set(labels) - set(scores), {}
    for values in itertools.product([False, True], repeat=len(scores)):
        world = dict(zip(scores, values, strict=True))
        weight = math.prod(p if world[label] else 1 - p for label, p in scores.items())
        world = add_absent_labels(rules, world)
        factors = (1 - r.strength for r in rules.relations if is_violated(r, world, absent))
        weights[values] = weight * math.prod(factors)
    total = sum(weights.values())
    scored_marginals = dict(
        zip(scores, np.array(list(weights.values())) @ np.array(list(weights)) / total, strict=True)
    )
    descendants = {
        x: [scored_marginals[a] for a, head in entailments if head == x and a in scored_marginals]
        for x in absent
    }
    marginals = [
        scored_marginals.get(label, max(descendants.get(label, ()), default=NAN))
        for label in labels
    ]
    return marginals, math.log(total), weights


def make_random_circuit(rng):
    while True:
        rules = (
            make_random_rules(rng, max_labels=6)
            ._replace_weights(calibration={})
            ._replace_logic(leaks=())
        )
        for _ in range(3):
            rules += el.implies(*map(str, rng.choice(rules.labels, 2, replace=False)))
        with suppress(el.EntailError):  # a contradiction
            return el.compile(rules)


@pytest.mark.parametrize("seed", range(16))
def test_random_rules_agree_with_enumeration(seed):
    rng = np.random.default_rng(seed)
    circuit = make_random_circuit(rng)
    rules, labels = circuit.rules, circuit.labels
    P = np.where(
        rng.random((12, len(labels))) < 0.4, NAN, rng.uniform(0.02, 0.98, (12, len(labels)))
    )
    valid = circuit.most_probable(rng.random(P.shape))
    G = np.where(rng.random(P.shape) < 0.15, valid, NAN)
    scores = to_sparse_scores(P, labels)
    marginals = circuit.correct(scores, given=G).to_dense()
    logs, best = circuit.log_probability(scores, given=G), circuit.most_probable(scores, given=G)
    for row, (p, given) in enumerate(zip(P, G, strict=True)):
        expected, log_total, weights = enumerate_row(rules, p, given)
        np.testing.assert_allclose(marginals[row], expected, atol=1e-9)
        assert logs[row] == pytest.approx(log_total, abs=1e-8)
        # The heaviest set is the answer unless it breaks a hard rule that absence switched off.
        is_scored, label_set = ~(np.isnan(p) & np.isnan(given)), best.to_dense()[row] == 1
        hard_rules = [rule for rule in rules.relations if rule.hard]
        world = dict(zip(labels, label_set, strict=True))
        assert all(is_satisfied(rule, world) for rule in hard_rules)
        heaviest = dict(
            zip(np.array(labels)[is_scored], max(weights, key=weights.get), strict=True)
        )
        world = add_absent_labels(rules, heaviest)
        if all(is_satisfied(rule, world) for rule in hard_rules):
            assert weights[tuple(label_set[is_scored])] == pytest.approx(max(weights.values()))


def test_an_absent_term_is_like_one_with_no_column():
    rules = el.hierarchy({"a": "m", "b": "m", "m": "top", "c": "top"})
    labels, row = ["a", "b", "m", "top", "c"], {"a": 0.6, "b": 0.3, "top": 0.4}
    expected = el.compile(rules, list(row)).correct(row)
    result = el.compile(rules).correct(to_sparse_scores([[0.6, 0.3, NAN, 0.4, NAN]], labels))
    np.testing.assert_allclose(
        result.to_dense()[0, :4], [*map(expected.get, ["a", "b", "a", "top"])]
    )
    assert np.isnan(result.to_dense()[0, 4])


def test_a_scipy_matrix_comes_back_as_one_and_a_stored_zero_is_a_score():
    circuit = el.compile(el.implies("sea", "water"), ["sea", "water"])
    result = circuit.correct(sparse.csr_matrix(to_csr([[0.9, NAN], [0.9, 0], [NAN, NAN]])))
    assert isinstance(result, sparse.csr_matrix) and result.nnz == 4
    np.testing.assert_allclose(result.toarray(), [[0.9, 0.9], [0, 0], [0, 0]], atol=1e-9)


def test_weights_that_make_up_for_children_do_not_apply_without_them():
    rules = el.implies("sea", "water").resolved(["sea", "water"])
    circuit = el.compile(rules._replace_weights(calibration={"water": (0.01, -3.0)})._mark_fitted())
    result = circuit.correct(to_csr([[NAN, 0.9], [0.5, 0.5]])).toarray()
    np.testing.assert_allclose(result, [[0, 0.9], circuit.correct([0.5, 0.5])])


def test_a_contradiction_among_given_labels_names_its_row():
    circuit = el.compile(el.implies("sea", "water"), ["sea", "water"])
    with pytest.raises(el.EntailError, match="Row 1"):
        circuit.correct(to_csr([[0.5, NAN]] * 2), given=[[1, NAN], [1, 0]])


@pytest.mark.parametrize("mixture_weight", [0.0, 1.0])
def test_fitted_weights_adjust_and_reconcile_rows_with_absent_scores(mixture_weight):
    rules = el.implies("sea", "water").resolved(["sea", "water", "sky"])
    doubling = Adjustment(math.log(2), terms=(ScoreTerm("sea", 1.0),))  # of the odds
    thresholds = dict.fromkeys(rules.labels, 0.4)
    rules = rules._replace_weights(adjustments={"sea": doubling}, thresholds=thresholds)
    circuit = el.compile(
        rules._replace_weights(mixture_weight=mixture_weight, floor=1e-6)._mark_fitted()
    )
    P = to_csr([[0.6, 0.25, NAN], [0.2, NAN, 0.45]])
    result = circuit.correct(P, dtype="float32")
    assert (result.dtype, result.nnz) == (np.float32, 5)
    np.testing.assert_allclose(result.toarray(), [[0.5, 0.5, 0], [1 / 3, 1 / 3, 0.45]], atol=1e-4)
    assert circuit.decide(P).toarray().tolist() == [[1, 1, 0], [0, 0, 1]]
