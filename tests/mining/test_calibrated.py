import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, fisher_exact, hypergeom

import entail_logic as el
from entail_logic.mining import calibrated
from entail_logic.mining.calibrated import find_max_count
from entail_logic.mining.pairs import compute_fisher_p_values, select_discoveries
from entail_logic.rules.constructors import implies
from tests.worlds import make_relation


@pytest.fixture
def Y():
    rng = np.random.default_rng(0)
    animal = rng.integers(5, size=500)
    Y = pd.DataFrame({name: animal == code for code, name in enumerate(["cat", "dog", "fish"])})
    Y["mammal"] = np.isin(animal, (0, 1, 3))
    Y["day"] = rng.random(500) < 0.7
    Y["lit"] = ~Y["day"] | (rng.random(500) < 0.5)
    Y["rare"], Y["rarer"] = np.arange(500) < 3, np.arange(500) > 497
    return Y


def test_true_rules_are_mined_and_chance_rules_on_rare_labels_are_not(Y):
    rules = el.mine(Y)
    assert rules.entailments == [("cat", "mammal"), ("dog", "mammal")]
    assert set(rules.exclusions) == {frozenset({"cat", "dog"}), frozenset({"fish", "mammal"})}
    assert make_relation("at_least_one", "day", "lit") in rules.relations
    assert any({"rare", "rarer"} <= members for members in el.mine(Y, method="paper").exclusions)
    assert rules.weights.fitted_for
    assert all(rule.hard for rule in rules.relations)


def test_p_values_match_fishers_exact_test(Y):
    pairs = [rule for rule in el.mine(Y).relations if len(rule.labels) == 2]
    assert {rule.kind for rule in pairs} == {"implies", "exclusive", "at_least_one"}
    pairs.remove(make_relation("exclusive", "cat", "dog"))  # tested among the mammals
    for rule in pairs:
        table = pd.crosstab(*(Y[label] for label in rule.labels))
        expected = fisher_exact(table, "greater" if rule.kind == "implies" else "less").pvalue
        assert rule.evidence.p_value == pytest.approx(expected, rel=1e-6, abs=0)


def test_p_values_with_exceptions_are_the_hypergeometric_tail():
    rng = np.random.default_rng(0)
    row_counts = rng.integers(5, 3000, 300)
    first, second = rng.integers(1, row_counts, (2, 300))
    overlaps = rng.integers(
        np.maximum(first + second - row_counts, 0), first * second // row_counts + 1
    )
    expected = hypergeom.cdf(overlaps, row_counts, first, second)
    actual = compute_fisher_p_values(overlaps, row_counts, first, second)
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-290)


def test_mine_and_compile_accept_a_path(Y, tmp_path):
    (path := tmp_path / "user.pl").write_text("implies(rare, day).")
    assert ("rare", "day") in el.mine(Y, rules=path).entailments
    assert el.compile(path).labels == ["rare", "day"]


def test_underflowed_p_value_survives_saving(tmp_path):
    Y = pd.DataFrame({"a": [1, 0, 0] * 5000, "b": [1, 1, 0] * 5000})
    el.mine(Y).save(tmp_path / "rules.pl")
    assert el.load_rules(tmp_path / "rules.pl").relations[0].evidence == (5000, 0, 0.0)


def test_discoveries_match_benjamini_hochberg():
    p_values = np.random.default_rng(0).random(200) ** 4
    expected = np.flatnonzero(false_discovery_control(p_values) <= 0.05)
    assert sorted(select_discoveries(p_values, 200)) == expected.tolist()
    assert not len(select_discoveries(np.array([0.004]), 10))


def test_kinds_and_supports_narrow_the_search(Y):
    assert {rule.kind for rule in el.mine(Y, kinds="implies").relations} == {"implies"}
    assert not el.mine(Y, min_support=400).relations
    assert not el.mine(Y, min_exclusion_support=400).exclusions


def test_size_budget_drops_leaks_and_the_weakest_mined_rules_only(Y, monkeypatch):
    user_rules = implies("rare", "day")
    complete = el.mine(Y, rules=user_rules)
    monkeypatch.setattr(calibrated, "_SIZE_BUDGET_PER_LABEL", 0)
    monkeypatch.setattr(calibrated, "_SIZE_BUDGET", 10)
    truncated = el.mine(Y, rules=user_rules)
    assert ("rare", "day") in truncated.entailments
    assert (
        1 < len(truncated.relations) < len(complete.relations)
        and complete.leaks
        and not truncated.leaks
    )
    dropped = set(complete.relations).difference(truncated.relations)
    assert max(rule.evidence.support for rule in dropped) < min(
        rule.evidence.support for rule in truncated.relations if rule.mined
    )
    assert any(note.startswith("Left out the") for note in truncated.metadata.notes)


@pytest.mark.parametrize("limit", [0, 1, 7, 99, 100, 500])
def test_find_max_count_is_close_to_the_limit(limit):
    actual = find_max_count(100, lambda count: count <= limit)
    assert 0.85 * min(limit, 100) - 1 < actual <= limit
