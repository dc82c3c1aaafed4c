"""Each rule's contribution to a marginal, against an enumeration of all label sets."""

import numpy as np
import pytest
from scipy.special import logit

import entail_logic as el
from entail_logic.analysis.attribution import attribute_marginal
from entail_logic.inference.circuit import get_pipeline
from tests.worlds import (
    enumerate_worlds,
    is_satisfied,
    list_valid_worlds,
    make_random_rules,
    make_relation,
)


def compute_contributions(rules, row, label):
    return attribute_marginal(get_pipeline(el.compile(rules)).engine.circuit, logit(row), label)


@pytest.mark.parametrize("seed", range(30))
def test_contributions_sum_to_the_change(seed):
    rng = np.random.default_rng(seed)
    rules = make_random_rules(rng, 6)
    while not len(list_valid_worlds(rules, False)[1]):
        rules = make_random_rules(rng, 6)
    rules = rules._replace_weights(calibration={})
    row = rng.uniform(0.01, 0.99, len(rules.labels) + seed % 2 * len(rules.active_leaks))
    changes = enumerate_worlds(rules, row[None])[0][0] - row
    for label, change in zip(rules.labels, changes, strict=False):
        contributions = compute_contributions(rules, row, label)
        assert sum(contributions.values()) == pytest.approx(change, abs=1e-7)


@pytest.mark.parametrize(
    "rules",
    [
        [make_relation("implies", "a", "x"), make_relation("implies", "x", "b")],
        [make_relation("exactly_one", "a", "b", "x"), make_relation("implies", "c", "a")],
        [
            make_relation("at_most", "a", "-b", "c", "x", count=2),
            make_relation("at_least_one", "a", "c"),
        ],
        [
            make_relation("at_least", "a", "b", "c", "-x", count=2),
            make_relation("implies", "a", "b"),
        ],
    ],
)
def test_hard_rule_contribution_comes_from_sets_where_it_forces_the_label(rules):
    labels, row = ("a", "b", "c", "x"), np.array([0.7, 0.4, 0.55, 0.2])
    ruleset = el.Rules._from_relations(rules, labels)
    expected = dict.fromkeys(rules, 0.0)
    for values, probability in enumerate_worlds(ruleset, row[None])[2].items():
        flipped = dict(zip(labels, values, strict=True)) | {"x": not values[-1]}
        for rule in rules:
            expected[rule] += (
                probability[0] * (values[-1] - row[-1]) * (not is_satisfied(rule, flipped))
            )
    actual = compute_contributions(ruleset, row, "x")
    assert {rule: actual.get(rule, 0) for rule in rules} == pytest.approx(expected, abs=1e-8)


def test_equivalent_rules_contribute_equally():
    rules = [make_relation("implies", "a", "x"), make_relation("never", "a", "-x")]
    first, second = compute_contributions(
        el.Rules._from_relations(rules, ("a", "x")), [0.9, 0.2], "x"
    ).values()
    assert first == pytest.approx(second)
    assert first + second == pytest.approx(0.2 / (1 - 0.9 * 0.8) - 0.2)


def test_soft_rule_contributions_have_the_sign_of_each_rule():
    raising_rule, lowering_rule = (
        make_relation("implies", "a", "x", strength=0.9),
        make_relation("never", "b", "x", strength=0.5),
    )
    unrelated_rule = make_relation("implies", "c", "d", strength=0.9)
    rules = el.Rules._from_relations([raising_rule, lowering_rule, unrelated_rule], tuple("abcdx"))
    contributions = compute_contributions(rules, [0.8, 0.8, 0.9, 0.1, 0.4], "x")
    assert contributions[raising_rule] > -contributions[lowering_rule] > 0.01
    assert contributions[unrelated_rule] == pytest.approx(0, abs=1e-12)
