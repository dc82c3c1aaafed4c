from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit

import entail_logic as el
from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.data.labels import to_label_matrix
from entail_logic.fit.calibration import compute_circuit_loss
from entail_logic.fit.circuit import CircuitFit
from entail_logic.fit.settings import JOINT_LIKELIHOOD_WEIGHT
from entail_logic.logic.relations import Leak
from tests.worlds import enumerate_worlds, make_relation

HARD = (make_relation("implies", "a", "b"), make_relation("exclusive", "a", "c", "d"))
SOFT = (make_relation("never", "b", "c", "-e"), make_relation("at_most", *"abcde", count=2))
LEAKS = (Leak("b", ("a",)), Leak(None, ("a", "c", "d")))
ROWS = np.array([[1, 1, 0, 0, 1], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 0, 1, 1]])


def create_rules(log_factors):
    soft = (replace(rule, strength=-np.expm1(f)) for rule, f in zip(SOFT, log_factors, strict=True))
    return el.Rules._from_relations((*HARD, *soft), tuple("abcde"), LEAKS)


def compute_enumerated_loss(log_odds, log_factors):
    marginals, _, set_probabilities = enumerate_worlds(create_rules(log_factors), expit(log_odds))
    marginal_term = np.log(np.where(ROWS, marginals[:, :5], 1 - marginals[:, :5])).sum()
    joint_term = sum(np.log(set_probabilities[tuple(row)][index]) for index, row in enumerate(ROWS))
    return -marginal_term - JOINT_LIKELIHOOD_WEIGHT * joint_term


@pytest.mark.parametrize("leaks", [(), LEAKS])
def test_loss_and_gradients_match_enumeration(leaks):
    log_odds = np.random.default_rng(0).normal(0, 2, (4, 5 + len(leaks)))
    log_factors = np.array([-0.7, -1.5])
    rules = create_rules(log_factors)
    labels = to_label_matrix(pd.DataFrame(ROWS, columns=list("abcde")))
    evaluator = Evaluator.from_logic(replace(rules.logic, leaks=leaks), el.Limits())
    data = CircuitFit(evaluator, log_odds, log_odds[:, :5], labels, np.ones(4)).data
    actual = compute_circuit_loss(evaluator, data, log_odds, log_factors)

    expected_log_odds_gradient = approx_fprime(
        log_odds.ravel(),
        lambda flat: compute_enumerated_loss(flat.reshape(4, -1), log_factors),
        1e-6,
    )
    expected_log_factor_gradient = approx_fprime(
        log_factors, lambda factors: compute_enumerated_loss(log_odds, factors), 1e-6
    )
    assert actual.value == pytest.approx(compute_enumerated_loss(log_odds, log_factors))
    assert actual.log_odds_gradient.ravel() == pytest.approx(expected_log_odds_gradient, abs=1e-5)
    assert actual.log_factor_gradient == pytest.approx(expected_log_factor_gradient, abs=1e-5)
