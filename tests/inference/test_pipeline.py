"""Every kind of rule acts, for every source of rules and every form of input."""

from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import entail_logic as el
from entail_logic.data.scores import SparseScores, from_dense_with_nan
from entail_logic.inference.pipeline import Method, Pipeline, choose_method
from entail_logic.logic.linear import to_linear_bounds
from tests.stock import compute_stock_marginals
from tests.worlds import enumerate_worlds, is_satisfied, list_valid_worlds, make_random_rules

pytestmark = pytest.mark.filterwarnings("ignore::entail_logic.EntailWarning")

SOURCES = ["hand-written", "taxonomy", "neutral", "fitted", "top-k fit"]
FORMS = ["dense", "sparse", "one row", "dask"]
TAXONOMY = {"kitten": "cat", "cat": "pet"}


def draw_hard_rules(rng):
    """Draw hard rules of every kind on L0, L1..., under which every label can take both values."""
    while True:
        rules = make_random_rules(rng, max_labels=6)
        hard = el.Rules._from_relations([r for r in rules.relations if r.hard], rules.labels)
        worlds = list_valid_worlds(hard, False)[1]
        if hard.relations and len(worlds) and (worlds.any(axis=0) & ~worlds.all(axis=0)).all():
            return hard


def draw_rows(rng, worlds, labels, row_count):
    truth = worlds[rng.integers(len(worlds), size=row_count)].astype(int)
    scores = expit(2.0 * truth - 1 + rng.normal(0, 1.2, truth.shape))
    return pd.DataFrame(scores, columns=labels), pd.DataFrame(truth, columns=labels)


def keep_top(scores, count):
    return scores.where(scores.rank(axis=1, ascending=False) <= count)


def to_sparse(scores):
    return SparseScores(tuple(scores), from_dense_with_nan(scores.to_numpy()), scores.index)


@cache
def make_case(source, seed):
    """Return rules from `source`, and test scores and labels. The labels obey the hard rules."""
    rng = np.random.default_rng(seed)
    hard = draw_hard_rules(rng)
    labels = [*hard.labels, "kitten", "cat", "pet"]
    if source == "hand-written":
        links = el.implies("kitten", "cat") + el.implies("cat", "pet")
    else:
        links = el.hierarchy(TAXONOMY)
    rules = (hard.resolved(labels) + links).resolved(labels)
    worlds = list_valid_worlds(rules, False)[1]
    scores, truth = draw_rows(rng, worlds, labels, 300)
    if source == "neutral":
        rules = el.mine(truth, rules=rules)
    elif source == "fitted":
        rules = el.Corrector(rules).fit(scores, truth).rules_
    elif source == "top-k fit":
        rules = el.Corrector(rules).fit(to_sparse(keep_top(scores, 4)), truth).rules_
    return rules, *draw_rows(rng, worlds, labels, 24)


def run_query(rules, query, form, scores, given):
    """Run a query on one form of input. Returns a table with NaN where a label has no result."""
    method = getattr(Pipeline(rules.resolved()), query)
    if form == "dense":
        return method(scores, given=given)
    if form == "dask":
        return method(dd.from_pandas(scores, 2), given=given).compute()
    if form == "sparse":
        result = method(to_sparse(scores), given=given)
        return pd.DataFrame(result.to_dense(), columns=result.names)
    rows = [
        method(row.dropna().to_dict(), given=None if given is None else given.loc[index])
        for index, row in scores.iterrows()
    ]
    return pd.DataFrame(rows).reindex(columns=list(scores))


def prepare_inputs(form, scores, truth, has_given):
    if form in ("sparse", "one row"):  # the first rows are complete
        scores = pd.concat([scores[:4], keep_top(scores[4:], 5)])
    is_given = np.random.default_rng(0).random(truth.shape) < 0.2
    return scores, truth.where(is_given) if has_given else None


def assert_within_bounds(rules, results):
    """An absent label takes the value that suits each bound best."""
    for rule in (rule for rule in rules.relations if rule.hard):
        for coefficients, limit in to_linear_bounds(rule):
            terms = (c * results[label].fillna(float(c < 0)) for label, c in coefficients.items())
            assert (sum(terms) <= limit + 1e-9).all(), rule


def count_violations(relations, decisions):
    worlds = decisions.fillna(0).astype(bool).to_dict("records")
    return sum(not is_satisfied(rule, world) for world in worlds for rule in relations)


@pytest.mark.parametrize("has_given", [False, True], ids=["no given", "given"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("seed", range(3))
def test_every_rule_acts(seed, source, form, has_given):
    rules, scores, truth = make_case(source, seed)
    scores, given = prepare_inputs(form, scores, truth, has_given)
    soft_rule = el.never(["L0", "cat"], strength=0.9)
    hard_rules = [rule for rule in rules.relations if rule.hard]
    results = {}
    for name, each in {"without": rules, "with": rules + soft_rule}.items():
        results[name] = run_query(each, "correct", form, scores, given)
        assert_within_bounds(rules, results[name])
        for query in ("decide", "most_probable"):
            decisions = run_query(each, query, form, scores, given)
            assert count_violations(hard_rules, decisions) == 0
            if has_given:
                assert decisions.where(given.notna()).astype(float).equals(given.astype(float))
        if has_given:
            assert results[name].where(given.notna()).equals(given.astype(float))

    # The soft rule is ProbLog on the results without it.
    rows = results["without"][["L0", "cat"]].dropna()
    if source == "hand-written":  # one circuit holds all rules, and fills absent labels afterwards
        rows = rows[scores.loc[rows.index, ["L0", "cat"]].notna().all(axis=1)]
    expected = enumerate_worlds(soft_rule, rows.to_numpy())[0]
    assert_allclose(results["with"].loc[rows.index, ["L0", "cat"]], expected, atol=1e-6)

    # Rules on new labels move no other label.
    new_rules = el.exactly_one(["x", "y"]) + el.implies("y", "z", strength=0.8)
    extended = rules.resolved([*rules.labels, "x", "y", "z"]) + new_rules
    new_given = None if given is None else given.assign(x=np.nan, y=np.nan, z=np.nan)
    moved = run_query(extended, "correct", form, scores.assign(x=0.7, y=0.6, z=0.1), new_given)
    assert_allclose(moved[list(scores)], results["without"][list(scores)], atol=1e-9)
    assert_allclose(moved["x"] + moved["y"], 1)


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("seed", range(3))
def test_violations_fall_as_the_strength_rises(seed, source, form):
    rules, scores, truth = make_case(source, seed)
    scores = prepare_inputs(form, scores.assign(L0=0.9999, cat=0.999, pet=0.999), truth, False)[0]
    counts = []
    for strength in (0.01, 0.5, 0.9, 0.99, 0.999):
        soft_rule = el.never(["L0", "cat"], strength=strength)
        decisions = run_query(rules + soft_rule, "decide", form, scores, None)
        counts.append(count_violations(soft_rule.relations, decisions))
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == 0


@pytest.mark.parametrize("seed", range(40))
def test_soft_rules_of_every_kind_keep_the_hard_rules(seed):
    rng = np.random.default_rng(seed)
    while not len(list_valid_worlds(rules := make_random_rules(rng), False)[1]):
        pass
    rules = rules._replace_logic(leaks=())._replace_weights(calibration={})
    scores = pd.DataFrame(rng.random((30, len(rules.labels))), columns=rules.labels)
    assert_within_bounds(rules, el.reconcile(scores, rules))
    assert_within_bounds(
        rules, el.compile(rules._replace_weights(mixture_weight=0.5)).correct(scores)
    )


@pytest.mark.parametrize("source", SOURCES[1:])
def test_soft_rules_give_stock_problog_on_the_results_without_them(source):
    rules, scores, _ = make_case(source, 0)
    soft_rules = el.implies("L0", "cat", strength=0.7) + el.at_least_one(
        ["L0", "cat"], strength=0.6
    )
    row = scores.iloc[0].to_dict()
    before, after = (Pipeline(each).correct(row) for each in (rules, rules + soft_rules))
    facts = {label: before[label] for label in ("L0", "cat")}
    program = soft_rules.resolved(facts)._replace_metadata(example_row=facts).text()
    assert {x: after[x] for x in facts} == pytest.approx(compute_stock_marginals(program), abs=1e-6)


def test_a_change_reaches_the_labels_that_hard_rules_join():
    rules = el.hierarchy({"kitten": "cat", "cat": "indoor"}) + el.exactly_one(["indoor", "a", "b"])
    scores = {"kitten": 0.8, "cat": 0.9, "indoor": 0.9, "a": 0.075, "b": 0.025, "night": 0.9}
    result = el.reconcile(scores, rules + el.never(["indoor", "night"], strength=0.9))
    updated = 0.171 / 0.271
    expected = dict.fromkeys(["kitten", "cat", "indoor", "night"], updated)
    assert result == pytest.approx(
        expected | {"a": 0.75 * (1 - updated), "b": 0.25 * (1 - updated)}
    )


def test_a_soft_rule_on_joined_labels_moves_their_odds_as_the_small_circuit_does():
    links, soft_rule = el.hierarchy({"a": "m", "m": "b"}), el.implies("b", "a", strength=0.8)
    result = el.reconcile({"a": 0.2, "m": 0.5, "b": 0.7}, links + soft_rule)
    row, small = np.array([[0.2, 0.7]]), el.implies("a", "b")
    before, after = (enumerate_worlds(each, row)[0] for each in (small, small + soft_rule))
    odds = row / (1 - row) * (after / (1 - after)) / (before / (1 - before))
    assert [result["a"], result["b"]] == pytest.approx((odds / (1 + odds))[0])
    assert result["a"] <= result["m"] <= result["b"]


def test_a_soft_rule_that_an_absent_label_could_satisfy_moves_nothing():
    rules = el.hierarchy(TAXONOMY) + el.implies("cat", "indoor", strength=0.9999)
    reconciler = el.Reconciler(rules)
    assert reconciler.reconcile({"cat": 0.9}) == {"cat": 0.9, "pet": 0.9}
    assert reconciler.decide({"cat": 0.9}) == {"cat": 0, "pet": 1}
    assert reconciler.decide({"cat": 0.9, "kitten": 0.9}) == dict.fromkeys(rules.labels, 1)


@pytest.mark.parametrize(
    "rule", [el.exactly_one(["L0", "cat"]), el.at_least(2, ["L0", "L1", "pet"])]
)
def test_no_hard_rule_turns_the_mixture_off(rule):
    labels = ["L0", "L1", "cat", "pet"]
    rules = (rule + el.implies("cat", "pet")).resolved(labels)
    worlds = list_valid_worlds(rules, False)[1]
    # Feasible scores, so that their mixture with the marginals needs no correction.
    scores = np.random.default_rng(0).dirichlet(np.ones(len(worlds)), 20) @ worlds
    mixed = el.compile(rules._replace_weights(mixture_weight=0.25)).correct(scores)
    assert_allclose(mixed, 0.25 * el.compile(rules).correct(scores) + 0.75 * scores, atol=1e-9)


def test_a_forced_label_is_exact_and_leaves_the_mixture_on_for_its_relatives():
    rules = el.hierarchy({"cat": "pet", "dodo": "pet"}) + el.at_least_one(["pet"])
    rules = (rules + el.never(["dodo"])).resolved(["cat", "dodo", "pet"])
    weights = {"calibration": {"cat": (1.0, -100.0)}, "mixture_weight": 0.25}
    cat, dodo, pet = el.compile(rules._replace_weights(**weights)).correct([0.4, 0.3, 0.9])
    assert (cat, dodo, pet) == (pytest.approx(0.75 * 0.4), 0, 1)


def test_a_taxonomy_keeps_its_meaning_beside_other_rules_and_in_a_file(tmp_path):
    rules = el.hierarchy(TAXONOMY) + el.exclusive(["x", "y"])
    rules.save(tmp_path / "rules.pl")
    scores = {"kitten": 0.3, "cat": 0.4, "pet": 0.5, "x": 0.01, "y": 0.01}
    for each in (rules, el.load_rules(tmp_path / "rules.pl")):
        assert choose_method(each) is Method.PROJECTION
        pipeline = Pipeline(each.resolved())
        assert pipeline.correct(scores) == scores
        assert pipeline.log_probability(scores) == el.compile(each).log_probability(scores)
        assert el.compile(each).correct(scores)["pet"] > 0.55


def test_zero_is_a_score_unless_zeros_are_absent():
    rules, row = el.implies("cat", "animal"), {"cat": 0.8, "animal": 0.0}
    assert el.reconcile(row, rules) == {"cat": 0.4, "animal": 0.4}
    assert el.reconcile(row, rules, zeros="absent") == {"cat": 0.8, "animal": 0.8}
    assert el.compile(rules, zeros="absent").correct(row) == pytest.approx(dict.fromkeys(row, 0.8))
    stored = to_sparse(pd.DataFrame([row | {"dog": 0.0}]))
    rules += el.implies("dog", "animal")
    assert_array_equal(el.reconcile(stored, rules).to_dense(), [[0.4, 0.4, 0]])
    assert_array_equal(el.reconcile(stored, rules, zeros="absent").to_dense(), [[0.8, 0.8, 0]])
    with pytest.raises(el.EntailError, match='zeros= must be "score" or "absent"'):
        el.reconcile(row, rules, zeros="missing")
