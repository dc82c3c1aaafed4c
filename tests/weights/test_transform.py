import numpy as np
import pytest

import entail_logic as el
from entail_logic.weights.ops import NumpyOps
from entail_logic.weights.transform import ScoreTransform
from tests.weights import formulas
from tests.worlds import (
    enumerate_worlds,
    list_valid_worlds,
    make_random_rows,
    make_random_rules,
    make_relation,
)

OPS = NumpyOps()


def to_dict(rules, row):
    return dict(zip(rules.labels, row, strict=True))


def make_implications_and_exclusions(rng):
    labels = tuple("abcdefgh")
    links = [
        make_relation("implies", *map(str, rng.choice(labels, 2, replace=False))) for _ in range(7)
    ]
    sets = [
        make_relation("exclusive", *map(str, rng.choice(labels, 3, replace=False))) for _ in "12"
    ]
    return el.Rules._from_relations([*links[: rng.integers(8)], *sets[: rng.integers(3)]], labels)


@pytest.mark.parametrize("seed", range(30))
def test_adjusted_logits_follow_the_formula(seed):
    rng = np.random.default_rng(seed)
    rules = formulas.add_random_adjustments(make_random_rules(rng), rng)
    rows = make_random_rows(rng, 5, len(rules.labels))
    actual = ScoreTransform(rules.weights, rules.logic).compute_logits(OPS, rows)
    for row, logits in zip(rows, actual, strict=True):
        expected = formulas.compute_adjusted_logits(rules, to_dict(rules, row))
        assert {k: to_dict(rules, logits)[k] for k in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(30))
def test_the_mixture_follows_the_formula_and_obeys_the_rules(seed):
    rng = np.random.default_rng(seed)
    rules = make_implications_and_exclusions(rng)._replace_weights(mixture_weight=0.25)
    while not list_valid_worlds(rules, False)[1].any(axis=0).all():  # no label is impossible
        rules = make_implications_and_exclusions(rng)._replace_weights(mixture_weight=0.25)
    logits = rng.normal(size=(4, 8))
    marginals = enumerate_worlds(rules, rng.random((4, 8)))[0]
    actual = ScoreTransform(rules.weights, rules.logic).mix(OPS, logits, marginals)
    for rows in zip(logits, marginals, actual, strict=True):
        *inputs, result = (to_dict(rules, row) for row in rows)
        assert result == pytest.approx(formulas.mix_row(rules, *inputs))
        assert all(result[child] <= result[parent] for child, parent in rules.entailments)
        assert all(sum(map(result.get, members)) <= 1 + 1e-12 for members in rules.exclusions)


@pytest.mark.parametrize("seed", range(5))
def test_weights_survive_a_file(seed):
    rng = np.random.default_rng(seed)
    rules = formulas.add_random_adjustments(make_implications_and_exclusions(rng), rng)
    rules = rules._replace_weights(thresholds={"a": 0.25})
    assert el.parse_rules(rules.text()).weights == rules.weights


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('fitted_terms("a", ["a"], [1.0], []).', "is written like this"),
        ('fitted_terms("a", ["a"], [1.0], [0.0]).', 'line of "a" is missing'),
        ('fitted_mix(1.5, "scores").', "from 0 to 1"),
    ],
)
def test_damaged_weights_are_refused(line, message):
    with pytest.raises(el.EntailError, match=message):
        el.parse_rules(f'implies("a", "b").\n{line}')


def test_a_mixed_parent_never_exceeds_the_children_that_it_needs():
    rules = el.parse_rules("""
        implies(a, b). implies(c, b). implies(b, d). implies(e, d). exclusive([a, e]).
        never([d, no(b), no(e)]). at_least_one([no(b), a, c]).
    """)._replace_weights(mixture_weight=0.5)
    rng = np.random.default_rng(0)
    logits, marginals = rng.normal(-2, 2, (200, 5)), rng.random((200, 5)) ** 4
    a, b, c, d, e = ScoreTransform(rules.weights, rules.logic).mix(OPS, logits, marginals).T
    assert (b == a + c).any()
    assert ((np.maximum(a, c) <= b) & (b <= a + c) & (np.maximum(b, e) <= d) & (d <= b + e)).all()
