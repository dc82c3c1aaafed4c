"""The kernel's and the intervals' use of adjustments and mixing, against the formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit

import entail_logic as el
from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.weights.ops import NUMPY_OPS
from entail_logic.weights.transform import ScoreTransform
from tests.inference.test_given import draw_feasible_given
from tests.weights import formulas
from tests.worlds import enumerate_worlds, list_valid_worlds, make_random_rows, make_relation


def make_fitted_rules(rng):
    """A random hierarchy with exclusions, under which every label can be true."""
    labels = tuple(f"L{index}" for index in range(rng.integers(3, 10)))
    relations = [
        make_relation(kind, *map(str, rng.choice(labels, 2, replace=False)), strength=strength)
        for kind, strength in [("implies", 1.0)] * 4 + [("exclusive", 1.0), ("exclusive", 0.6)]
    ]
    if (
        not list_valid_worlds(rules := el.Rules._from_relations(relations, labels), False)[1]
        .any(axis=0)
        .all()
    ):
        return make_fitted_rules(rng)
    rules = formulas.add_random_adjustments(rules, rng)
    # As `fitted_for` lists the soft rule, it is part of the scoring circuit.
    return rules._replace_weights(
        mixture_weight=float(rng.choice([0.3, 1])), fitted_for=rules.logic
    )


def compute_log_odds(rules, rows):
    return ScoreTransform(rules.weights, rules.logic).compute_circuit_inputs(NUMPY_OPS, rows)[1]


@pytest.mark.parametrize("seed", range(25))
def test_queries_follow_the_formulas(seed):
    rng = np.random.default_rng(seed)
    rules = make_fitted_rules(rng)
    circuit, rows = el.compile(rules), make_random_rows(rng, 19, len(rules.labels), extreme=0.2)
    logits = [
        {label: formulas.logit(p) for label, p in row.items()}
        | formulas.compute_adjusted_logits(rules, row)
        for row in (dict(zip(rules.labels, row, strict=True)) for row in rows)
    ]
    log_odds = np.array([list(row.values()) for row in logits])
    assert_allclose(compute_log_odds(rules, rows), log_odds, rtol=0, atol=1e-11)
    # A probability within 1e-12 of 1 keeps only a few digits of its log-odds.
    _, log_totals, sets = enumerate_worlds(el.Rules(rules.logic), expit(log_odds))
    assert_allclose(circuit.log_probability(rows), log_totals, rtol=0, atol=1e-3)
    chosen = [sets[tuple(best)][row] for row, best in enumerate(circuit.most_probable(rows))]
    assert_allclose(chosen, np.max(list(sets.values()), axis=0), rtol=1e-3)
    expected = Evaluator.from_logic(rules.logic, el.Limits()).compute_marginals(log_odds).marginals
    if rules.weights.mixture_weight < 1:
        by_label = (dict(zip(rules.labels, row, strict=True)) for row in expected)
        expected = [
            list(formulas.mix_row(rules, *r).values()) for r in zip(logits, by_label, strict=True)
        ]
    assert_allclose(circuit.correct(rows), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(15))
def test_given_labels_and_what_they_decide_stay_exact(seed):
    rng = np.random.default_rng(seed)
    rules = make_fitted_rules(rng)
    circuit, rows = el.compile(rules), rng.uniform(0.05, 0.95, (19, len(rules.labels)))
    given = draw_feasible_given(rng, rules, len(rows))
    conditioned = enumerate_worlds(
        el.Rules(rules.logic), expit(compute_log_odds(rules, rows)), given
    )[0]
    corrected, decided = (
        circuit.correct(rows, given=given),
        np.abs(logit(conditioned.clip(0, 1))) > 30,
    )
    assert_array_equal(corrected[decided], conditioned[decided].round())
    nothing = np.full(rows.shape, np.nan)
    assert_allclose(circuit.correct(rows, given=nothing), circuit.correct(rows), rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(15))
def test_intervals_hold_every_corrected_row_between_their_ends(seed):
    rng = np.random.default_rng(seed)
    rules = make_fitted_rules(rng)
    circuit, low = el.compile(rules), make_random_rows(rng, 1, len(rules.labels)) * 0.9
    given = draw_feasible_given(rng, rules, 1) if seed % 2 else None
    bounds = circuit.correct_intervals(low, low + 0.05, given=given)
    inside = low + 0.05 * make_random_rows(rng, 500, low.size, extreme=0.5)
    corrected = circuit.correct(inside, given=None if given is None else given.repeat(500, 0))
    assert (bounds.lower - 1e-9 <= corrected).all()
    assert (corrected <= bounds.upper + 1e-9).all()
    point = circuit.correct_intervals(low, low, given=given)
    assert point.exact.all()
    assert_allclose(point.lower, circuit.correct(low, given=given), rtol=0, atol=1e-9)
