"""What a fit does with each kind of rule, and what it records."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, softmax

import entail_logic as el
from entail_logic.analysis.metrics import log_loss
from entail_logic.data.labels import to_label_matrix
from entail_logic.fit import driver, settings
from entail_logic.fit.calibration import compute_label_effects
from entail_logic.fit.circuit import fit_learned_strengths
from entail_logic.fit.report import FitReport, FitRoute
from entail_logic.fit.sampling import sample_rows, select_extra_rows
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Gate, Literal, Relation
from entail_logic.weights.model import DecisionTarget
from tests.fit.samples import create_animals, select_top_scores
from tests.worlds import is_satisfied, make_relation

TREE = el.hierarchy({"cat": "mammal", "dog": "mammal"})
CAT, DOG, INDOOR = map(Literal, ["cat", "dog", "indoor"])
# "A cat is indoor or a dog", with a nested gate.
NESTED = Relation(
    "broken", term="outdoor_cat", gates=(Gate((~INDOOR, ~DOG), 2, 2), Gate((CAT, 0), 0, 1))
)


@pytest.fixture(params=["circuit", "too_large", "top_k"])
def route(request, monkeypatch):
    if request.param == "too_large":
        monkeypatch.setattr(driver, "MAX_CIRCUIT_SIZE", 1)
    return request.param


def fit_animals(rules, route="circuit", **options):
    P, Y = create_animals(1200)
    scores = select_top_scores(P, 4) if route == "top_k" else P
    return el.Corrector(rules, **options).fit(scores, Y).rules_


def get_learned_strengths(rules):
    return [rule.strength for rule in rules.relations if rule.learned]


@pytest.mark.parametrize(
    "text",
    [
        '0.999999::never(["dog", "indoor"]).',
        '0.5::implies("cat", "indoor").',  # mining finds this rule too
        "0.9::at_most(1, S) :- all_labels(S).",
    ],
)
def test_user_soft_rule_does_not_change_the_fit(route, text):
    expected = fit_animals(TREE, route)
    actual = fit_animals(TREE + el.parse_rules(text), route)
    (user_rule,) = [rule for rule in actual.relations if rule.is_user_soft]
    assert f"{user_rule}." == text
    assert tuple(rule for rule in actual.relations if rule != user_rule) == expected.relations
    assert actual.weights == expected.weights


def test_refit_keeps_a_user_soft_rule_beside_the_same_mined_rule(tmp_path):
    user_rule = el.implies("cat", "indoor", strength=0.5)
    fit_animals(user_rule).save(tmp_path / "rules.pl")
    refitted = fit_animals(tmp_path / "rules.pl", mine=False)
    same_rules = [rule for rule in refitted.relations if rule.labels == ("cat", "indoor")]
    assert [rule.mined for rule in same_rules] == [True, False]
    assert same_rules[1].strength == 0.5
    expected = fit_animals(fit_animals(None), mine=False)
    assert refitted.weights.calibration == expected.weights.calibration


def test_user_soft_rule_does_not_change_neutral_weights():
    _, Y = create_animals(600)
    user_rule = el.exclusive(["dog", "indoor"], strength=0.9)
    rules = el.mine(Y, rules=user_rule)
    assert rules.weights == el.mine(Y).weights
    assert user_rule.relations[0] in rules.relations


@pytest.mark.parametrize(
    "true_rule",
    [
        make_relation("implies", "cat", "indoor"),
        make_relation("never", "cat", "-indoor", "-dog"),
        make_relation("excludes", "cat", "dog", "fish"),
        make_relation("exclusive", "cat", "dog", "fish"),
        make_relation("exactly_one", "fish", "mammal"),
        make_relation("at_least_one", "fish", "mammal"),
        make_relation("at_most", "cat", "dog", "fish", count=1),
        make_relation("at_least", "fish", "mammal", "cat", count=1),
        NESTED,
    ],
    ids=lambda rule: rule.kind,
)
def test_learned_rule_is_strong_if_true_and_weak_if_false(route, true_rule):
    false_rule = make_relation("never", "cat", "mammal")
    learned = [replace(rule, strength=0.0, learned=True) for rule in (true_rule, false_rule)]
    fitted = fit_animals(el.Rules._from_relations(learned), route, mine=False)
    true_strength, false_strength = get_learned_strengths(fitted)
    assert 0.5 < true_strength < 1
    assert 0 < false_strength < 0.01


def test_learned_rule_survives_mining_and_saving(route, tmp_path):
    text = 't(_)::implies("cat", "indoor"). t(_)::never(["cat", "mammal"]).'
    fitted = fit_animals(el.parse_rules(text), route)
    fitted.save(tmp_path / "rules.pl")
    loaded = el.load_rules(tmp_path / "rules.pl")
    true_strength, false_strength = get_learned_strengths(loaded)
    assert [true_strength, false_strength] == get_learned_strengths(fitted)
    assert false_strength < settings.MIN_MINED_STRENGTH < true_strength
    assert sum(rule.labels == ("cat", "indoor") for rule in loaded.relations) == 1
    assert not loaded._is_edited_since_fit


def test_unfitted_learned_rule_changes_no_result():
    P, _ = create_animals(50)
    fitted = fit_animals(TREE)
    edited = fitted + el.parse_rules('t(_)::never(["dog", "indoor"]).')
    expected = el.compile(fitted).correct(P).to_numpy()
    assert el.compile(edited).correct(P).to_numpy() == pytest.approx(expected, abs=1e-12)


def test_learned_strength_without_a_circuit_maximizes_the_enumerated_likelihood():
    rng = np.random.default_rng(0)
    P = rng.uniform(0.05, 0.95, (3000, 2))
    worlds = np.array(list(itertools.product([0, 1], repeat=2)))
    priors = np.where(worlds, P[:, None], 1 - P[:, None]).prod(axis=2)

    def compute_world_probabilities(strength):
        weights = priors * [1, 1, 1, 1 - strength]
        return weights / weights.sum(axis=1, keepdims=True)

    log_probabilities = np.log(compute_world_probabilities(0.7))
    Y = worlds[(log_probabilities + rng.gumbel(size=priors.shape)).argmax(axis=1)].astype(float)
    Y[rng.random(Y.shape) < 0.2] = np.nan
    is_compatible = (np.isnan(Y[:, None]) | (Y[:, None] == worlds)).all(axis=2)

    def compute_loss(strength):
        return -np.log((compute_world_probabilities(strength) * is_compatible).sum(axis=1)).sum()

    logic, probabilities = fit_learned_strengths(
        Logic((replace(make_relation("never", "0", "1"), strength=0.0, learned=True),)),
        pd.DataFrame(P, columns=["0", "1"]),
        to_label_matrix(Y),
        np.ones(len(P)),
        el.Limits(),
    )
    strength = logic.relations[0].strength
    assert strength == pytest.approx(minimize_scalar(compute_loss, bounds=(0, 0.99)).x, abs=0.01)
    assert probabilities == pytest.approx(compute_world_probabilities(strength) @ worlds, abs=1e-3)


@pytest.mark.parametrize(
    "rule",
    [
        NESTED,
        make_relation("excludes", "a", "b", "-c"),
        make_relation("at_least", "a", "-b", "c", count=2),
        make_relation("never", "a", "b", "a"),
    ],
)
def test_label_effects_match_enumeration(rule):
    rows = np.array(list(itertools.product([False, True], repeat=len(rule.labels))))
    for row, effects in zip(rows, compute_label_effects(rule, rows), strict=True):
        world = dict(zip(rule.labels, row.tolist(), strict=True))
        assert effects.tolist() == [
            is_satisfied(rule, world | {label: False}) - is_satisfied(rule, world | {label: True})
            for label in rule.labels
        ]


def test_fit_records_its_decision_target_and_whether_zeros_are_absent(route):
    weights = fit_animals(TREE, route, metric="macro_f1", precision=0.9).weights
    assert weights.decision_target == DecisionTarget("macro_f1", 0.9)
    assert weights.zeros_are_absent == (route == "top_k")


@pytest.mark.parametrize("seed", range(3))
def test_mined_exactly_one_keeps_the_mixture_on_a_small_sample(seed):
    rng = np.random.default_rng(seed)
    leaves = [f"{root}.{leaf}" for root in range(4) for leaf in range(6)]
    names = [*"0123", *leaves]
    paths = np.array([[leaf.startswith(name) for name in names] for leaf in leaves])
    posteriors = softmax(rng.normal(0, 3, (2060, len(leaves))), axis=1)
    drawn = (np.log(posteriors) + rng.gumbel(size=posteriors.shape)).argmax(axis=1)
    P = pd.DataFrame(posteriors @ paths, columns=names).clip(0, 1)
    Y = pd.DataFrame(paths[drawn], columns=names)
    corrector = el.Corrector(el.hierarchy({leaf: leaf[0] for leaf in leaves})).fit(P[:60], Y[:60])
    assert make_relation("exactly_one", *"0123") in corrector.rules_.relations
    assert 0 < corrector.report_.mixture_weight < 1
    corrected = corrector.transform(P[60:])
    assert corrected[list("0123")].sum(axis=1).to_numpy() == pytest.approx(1)
    assert log_loss(Y[60:], corrected) < 1.03 * log_loss(Y[60:], P[60:])


def test_soft_rules_over_budget_are_omitted_and_reported(monkeypatch):
    monkeypatch.setattr(settings, "SOFT_RULE_BUDGET", 1)
    monkeypatch.setattr(settings, "SOFT_RULE_BUDGET_PER_LABEL", 0)
    corrector = el.Corrector().fit(*create_animals(600))
    assert {rule.hard for rule in corrector.rules_.relations} == {True}
    assert corrector.report_.row_size_over_budget
    assert corrector.report_.soft_rules_over_budget == corrector.report_.soft_rules_proposed > 0


def test_rules_too_large_to_compile_are_kept_and_projected(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "MAX_CIRCUIT_SIZE", 1)
    corrector = el.Corrector(TREE).fit(*create_animals(600))
    assert corrector.report_.route is FitRoute.TOO_LARGE
    assert make_relation("exactly_one", "fish", "mammal") in corrector.rules_.relations
    P, Y = create_animals(2000, seed=5)
    corrected = corrector.transform(P)
    assert log_loss(Y, corrected) < 0.9 * log_loss(Y, P)
    for table in (corrected, corrector.predict(P)):
        assert (table[["cat", "dog"]].max(axis=1) <= table["mammal"]).all()
    corrector.rules_.save(tmp_path / "rules.pl")
    assert el.compile(tmp_path / "rules.pl").correct(P).equals(corrected)


def test_extra_labels_that_contain_the_fitted_rows_count_them_once():
    Y, extra = create_animals(300)[1], create_animals(600, seed=3)[1]
    combined = to_label_matrix(pd.concat([extra, Y], ignore_index=True))
    actual = select_extra_rows(combined, to_label_matrix(Y), combined.names)
    assert actual.sum(axis=0).tolist() == extra.sum().tolist()


def test_given_folds_are_mapped_to_the_sampled_rows():
    P, Y = create_animals(30)
    row_weights = np.where(np.arange(30) < 25, 1.0, 0.0)
    folds = [(np.arange(stop), np.arange(stop, stop + 10)) for stop in (5, 20, 25)]
    rules = el.Rules._from_relations(labels=tuple(Y))
    sample = sample_rows(rules, P, to_label_matrix(Y), row_weights, None, folds)
    actual = [[sorted(sample.rows[indices]) for indices in fold] for fold in sample.folds]
    assert actual == [[[*range(5)], [*range(5, 15)]], [[*range(20)], [*range(20, 25)]]]


def test_learned_rule_on_absent_scores_matches_the_pipeline():
    P, Y = create_animals(600)
    top_scores = select_top_scores(P, 3)
    text = 't(_)::implies("cat", "indoor"). t(_)::exclusive(["cat", "dog", "fish"]).'
    logic, expected = fit_learned_strengths(
        el.parse_rules(text).logic,
        pd.DataFrame(top_scores.toarray(), columns=P.columns).replace(0, np.nan),
        to_label_matrix(Y),
        np.ones(len(P)),
        el.Limits(),
    )
    assert min(rule.strength for rule in logic.relations) > 0.5
    rules = el.Rules._from_relations(logic.relations, tuple(P))._replace_weights(mixture_weight=0.0)
    actual = el.compile(rules).correct(top_scores).toarray()
    assert actual == pytest.approx(np.nan_to_num(expected), abs=0.01)


def test_class_that_the_sample_lacks_is_predicted_alone():
    rng = np.random.default_rng(0)
    Y = np.eye(40, dtype=int)[rng.integers(36, size=200)]
    P = softmax(3 * rng.normal(size=Y.shape) + 9 * Y, axis=1)  # exactly calibrated
    corrector = el.Corrector().fit(P, Y)
    row = np.full((1, 40), 1e-5)
    row[0, [0, 39]] = 0.001, 0.998
    assert corrector.transform(row)[0, 0] < 0.01
    assert np.flatnonzero(corrector.predict(row)).tolist() == [39]


def test_report_states_what_each_model_adds():
    report = FitReport(rows=10, model_contributions={"linear": 0.012, "encoder": 0.2})
    assert '+1.2% without "linear", +20.0% without "encoder".' in str(report)
    assert "combined" not in str(FitReport(rows=10))


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("constant", [0.001, 0.999])
def test_shift_of_a_constant_score_is_not_extrapolated(constant, noise, tmp_path):
    P, Y = create_animals(600)
    rng = np.random.default_rng(0)
    P["night"] = expit(logit(constant) + noise * rng.normal(size=600))
    Y["night"] = rng.random(600) < 0.25
    el.Corrector().fit(P, Y).rules_.save(tmp_path / "rules.pl")
    circuit = el.compile(tmp_path / "rules.pl")
    for score in (constant, 0.02, 0.5, 0.98):
        corrected = circuit.correct(P.assign(night=score))
        assert corrected["night"].mean() == pytest.approx(0.25, abs=0.1)


def test_labels_with_no_positive_are_refused():
    P, Y = create_animals(100)
    with pytest.raises(el.EntailError, match="No label is true in any row"):
        el.Corrector().fit(P, 0 * Y)
    assert el.Corrector(check_scores=False).fit(P, 0 * Y).transform(P).mean().max() < 0.05
