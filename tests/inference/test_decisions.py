"""Decisions without a circuit, against every label set."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import entail_logic as el
from entail_logic.data.given import to_signs
from entail_logic.data.scores import from_dense_with_nan
from entail_logic.inference.decisions import DecisionSolver
from tests.worlds import is_satisfied, list_valid_worlds, make_random_rules


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("max_work", [10**6, 0], ids=["kernel", "integer program"])
def test_the_solver_finds_the_best_valid_set(seed, max_work, monkeypatch):
    monkeypatch.setattr("entail_logic.backends.label_search.MAX_SEARCH_WORK", max_work)
    rng = np.random.default_rng(seed)
    while not len(worlds := list_valid_worlds(rules := make_random_rules(rng), False)[1]):
        pass
    soft_rules = [rule for rule in rules.relations if not rule.hard]
    penalties, absent_margins = rng.random(len(soft_rules)), -rng.random(len(rules.labels))
    solver = DecisionSolver(rules.labels, rules.relations, penalties, absent_margins, el.Limits())
    margins = rng.uniform(-1, 1, (20, len(rules.labels)))
    is_absent = rng.random(margins.shape) < 0.3
    given = np.where(rng.random(margins.shape) < 0.1, worlds[rng.integers(len(worlds))], np.nan)
    signs = sparse.csr_array(to_signs(given))

    filled = np.where(is_absent, absent_margins, margins)
    named_worlds = [dict(zip(rules.labels, world, strict=True)) for world in worlds]
    violations = [[not is_satisfied(rule, world) for rule in soft_rules] for world in named_worlds]
    values = filled @ worlds.T - np.reshape(violations, (len(worlds), -1)) @ penalties
    values[(given[:, None] == 1 - worlds).any(axis=2)] = -np.inf
    for each in (filled, from_dense_with_nan(np.where(is_absent, np.nan, margins))):
        assert_array_equal(solver.solve(each, signs).toarray(), worlds[values.argmax(axis=1)])


def test_a_tie_is_decided_alike_in_any_batch():
    reconciler = el.Reconciler(el.exactly_one(list("abc")), list("abc"))
    scores = np.random.default_rng(0).integers(1, 3, (300, 3)) / 10
    decisions = reconciler.decide(scores)
    assert_array_equal(decisions.argmax(axis=1), scores.argmax(axis=1))
    assert_array_equal(decisions[:5], [reconciler.decide(row) for row in scores[:5]])


def test_a_decision_adds_the_absent_label_that_a_rule_needs():
    rules = el.hierarchy({"indoor": "scene", "outdoor": "scene"})
    rules += el.exactly_one(["indoor", "outdoor"]) + el.implies("sea", el.no("indoor"))
    for model in (el.Reconciler(rules), el.compile(rules)):
        assert model.decide({"sea": 0.9}) == {"sea": 1, "outdoor": 1, "scene": 1}


def test_decisions_never_compile_a_tangled_ontology():
    rng = np.random.default_rng(0)
    labels = [f"t{index}" for index in range(1500)]
    links = {(labels[i], labels[j]) for i in range(3, len(labels)) for j in rng.integers(i, size=2)}
    rules = (el.hierarchy(sorted(links)) + el.exclusive(labels[-2:])).resolved(labels)
    rules = rules._replace_weights(mixture_weight=0.0, thresholds=dict.fromkeys(labels, 0.3))
    circuit = el.compile(rules, max_size=1)
    row = {labels[-2]: 0.98, labels[-1]: 0.99}
    assert_allclose([circuit.correct(row)[label] for label in row], [0.495, 0.505])
    assert [circuit.decide(row)[label] for label in row] == [0, 1]
