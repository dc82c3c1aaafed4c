import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import entail_logic as el
from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.logic.relations import Literal, Relation
from tests.worlds import (
    enumerate_worlds,
    is_satisfied,
    list_valid_worlds,
    make_random_rows,
    make_random_rules,
)


def make_satisfiable_rules(rng):
    while not len(list_valid_worlds(rules := make_random_rules(rng), with_leaks=False)[1]):
        with pytest.raises(el.EntailError):
            el.compile(rules, cache=False)
    return rules


@pytest.mark.parametrize("seed", range(150))
def test_the_three_queries(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    circuit = el.compile(rules, cache=False)
    for width in {len(circuit.labels), len(circuit.labels + circuit.leaks)}:
        rows = make_random_rows(rng, 37, width)
        marginals, log_totals, sets = enumerate_worlds(rules, rows)
        assert_allclose(circuit.correct(rows), marginals, rtol=0, atol=1e-11)
        assert_allclose(circuit.log_probability(rows), log_totals, rtol=0, atol=1e-10)
        chosen = [sets[tuple(best)][row] for row, best in enumerate(circuit.most_probable(rows))]
        assert_allclose(chosen, np.max(list(sets.values()), axis=0), rtol=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_many_bounds_on_one_count(seed):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    all_literals = tuple(map(Literal, rules.labels))
    for count in rng.permutation(len(all_literals) + 2)[:6].tolist():
        kind, strength = str(rng.choice(["at_most", "at_least"])), rng.choice([0.3, 0.8, 1.0])
        bound = Relation(kind, all_literals, count, float(strength))
        extended = rules._replace_logic(relations=(*rules.relations, bound))
        if len(list_valid_worlds(extended, False)[1]):
            rules = extended
    circuit = el.compile(rules, cache=False)
    rows = make_random_rows(rng, 20, len(circuit.labels + circuit.leaks))
    assert_allclose(circuit.correct(rows), enumerate_worlds(rules, rows)[0], rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("scale", [2, 2000], ids=["float64", "wide"])
def test_marginals_jvp_and_mpe_at_any_range(seed, scale):
    rng = np.random.default_rng(seed)
    rules = make_satisfiable_rules(rng)
    evaluator = Evaluator.from_logic(rules.logic, el.Limits())
    soft = [rule for rule in rules.relations if not rule.hard]
    hard = rules._replace_logic(relations=tuple(rule for rule in rules.relations if rule.hard))
    names, worlds, _ = list_valid_worlds(hard, with_leaks=True)
    broken = [[not is_satisfied(r, dict(zip(names, w, strict=True))) for r in soft] for w in worlds]
    broken = np.array(broken).reshape(len(worlds), len(soft))
    log_odds = rng.normal(0, scale, (20, len(names)))
    log_factors = rng.normal(0, scale, len(soft))

    scores = log_odds @ worlds.T + broken @ log_factors
    log_totals = np.logaddexp.reduce(scores, axis=1)
    probabilities = np.exp(scores - log_totals[:, None])
    posterior = evaluator.compute_marginals(log_odds, log_factors)
    assert_allclose(posterior.log_total, log_totals, rtol=0, atol=1e-9)
    assert_allclose(posterior.marginals, probabilities @ worlds, rtol=0, atol=1e-9)
    assert_allclose(posterior.broken, probabilities @ broken, rtol=0, atol=1e-9)

    direction = rng.normal(0, 3, log_odds.shape) * (rng.random(log_odds.shape) < 0.8)
    change = probabilities * (
        direction @ worlds.T - (direction * (probabilities @ worlds)).sum(1, keepdims=True)
    )
    tangent = evaluator.compute_jvp(log_odds, direction, log_factors)
    assert_allclose(tangent.marginals, change @ worlds, rtol=0, atol=1e-9)
    assert_allclose(tangent.broken, change @ broken, rtol=0, atol=1e-9)

    scores = log_odds @ worlds.T + broken @ np.log([1 - rule.strength for rule in soft])
    sets, set_indices = np.unique(worlds[:, : len(rules.labels)], axis=0, return_inverse=True)
    by_set = np.array(
        [np.logaddexp.reduce(scores[:, set_indices == k], 1) for k in range(len(sets))]
    )
    best = evaluator.compute_mpe(log_odds)
    assert_allclose(best.log_weight, by_set.max(axis=0), rtol=0, atol=1e-9)
    assert (best.labels == sets[by_set.argmax(axis=0)]).all()


@pytest.mark.parametrize("label_count", [3, 8, 21])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.flip])
def test_float32_inputs_give_float32_results(label_count, layout):
    names = [f"L{index}" for index in range(label_count)]
    circuit = el.compile(el.exactly_one(names), names)
    evaluator = Evaluator.from_logic(circuit.rules.logic, el.Limits())
    log_odds = layout(np.random.default_rng(0).normal(0, 3, (37, label_count)).astype(np.float32))
    marginals = evaluator.compute_marginals(log_odds).marginals
    assert marginals.dtype == np.float32
    assert (
        marginals == evaluator.compute_marginals(log_odds.astype(float)).marginals.astype("f4")
    ).all()
    assert_allclose(marginals, softmax(log_odds.astype(float), axis=1), rtol=1e-7)
    corrected = circuit.correct(marginals, dtype="float32")
    assert corrected.dtype == np.float32
    assert_allclose(corrected, circuit.correct(marginals.astype(float)), rtol=0, atol=1e-5)
