"""The solver's findings against all worlds."""

import itertools

import numpy as np
import pytest

import entail_logic as el
from entail_logic.compiler.sat import SatSolver
from entail_logic.compiler.satisfiability import Consequences, find_consequences
from entail_logic.logic.relations import Literal
from tests.worlds import is_satisfied, make_random_rules


@pytest.mark.parametrize("seed", range(150))
def test_findings_are_true_complete_and_smallest(seed):
    rng = np.random.default_rng(seed)
    relations = make_random_rules(rng, 5).relations + make_random_rules(rng, 5).relations
    rules = el.Rules._from_relations(relations, tuple(f"L{index}" for index in range(5)))
    hard = [rule for rule in relations if rule.hard]
    worlds = [
        dict(zip(rules.labels, values, strict=True))
        for values in itertools.product([False, True], repeat=5)
    ]
    satisfying_worlds = {
        rule: {n for n, w in enumerate(worlds) if is_satisfied(rule, w)} for rule in relations
    }

    def find_valid_worlds(subset):
        return set(range(32)).intersection(*(satisfying_worlds[rule] for rule in subset))

    def assert_smallest(causes, excluded_worlds):
        assert not find_valid_worlds(causes) & excluded_worlds
        assert all(
            find_valid_worlds(subset) & excluded_worlds
            for subset in itertools.combinations(hard, len(causes) - 1)
        )

    consequences = find_consequences(rules.logic)
    assert bool(consequences.contradiction) == (not find_valid_worlds(hard))
    if consequences.contradiction:
        assert_smallest(consequences.contradiction, set(range(32)))
        return
    for label, value in itertools.product(rules.labels, [False, True]):
        opposite = {n for n, world in enumerate(worlds) if world[label] != value}
        assert (Literal(label, value) in consequences.forced) == (
            not find_valid_worlds(hard) & opposite
        )
        if causes := consequences.forced.get(Literal(label, value)):
            assert_smallest(causes, opposite)
    kept = list(hard)
    for rule, causes in consequences.redundant:
        assert find_valid_worlds(causes) <= satisfying_worlds[rule]
        if rule.hard:
            kept.remove(rule)
    assert find_valid_worlds(kept) == find_valid_worlds(hard)
    assert all(
        find_valid_worlds(kept[:n] + kept[n + 1 :]) != find_valid_worlds(hard)
        for n in range(len(kept))
    )


def test_large_counts_are_decided():
    labels = [f"L{index}" for index in range(700)]
    rules = el.at_most(300, labels) + el.at_least(301, labels[:301])
    assert len(find_consequences(rules.logic).contradiction) == 2


def test_interchangeable_labels_take_one_query(monkeypatch):
    queries, is_satisfiable = [], SatSolver.is_satisfiable

    def record_query(solver, assumptions):
        queries.append(assumptions)
        return is_satisfiable(solver, assumptions)

    monkeypatch.setattr(SatSolver, "is_satisfiable", record_query)
    consequences = find_consequences(el.exactly_one([f"L{index}" for index in range(9000)]).logic)
    assert consequences == Consequences()
    assert len(queries) < 10
