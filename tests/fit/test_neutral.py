"""Weights that need no scores: neutral ones, and those that follow an edit."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import entail_logic as el
from entail_logic.analysis.metrics import log_loss

TREE = {"cat": "mammal", "dog": "mammal", "cow": "mammal", "mammal": "animal", "fish": "animal"}


def create_consistent_scores(row_count, seed):
    """Return a model's exact marginals over eight label sets, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    label_sets = [
        {"cat"},
        {"dog"},
        {"cow"},
        {"cat", "dog"},
        {"fish"},
        {"mammal"},
        {"car"},
        {"animal"},
    ]
    for label_set in label_sets:
        for child, parent in TREE.items():
            if child in label_set:
                label_set.add(parent)
    names = [*TREE, "animal", "car"]
    indicators = pd.DataFrame(
        [[name in label_set for name in names] for label_set in label_sets], columns=names
    )
    posteriors = softmax(rng.normal(0, 2, (row_count, len(label_sets))) + 2 * np.eye(8)[6], axis=1)
    drawn = (np.log(posteriors) + rng.gumbel(size=posteriors.shape)).argmax(axis=1)
    P = pd.DataFrame(posteriors @ indicators.to_numpy(), columns=names).clip(0, 1)
    return P, indicators.iloc[drawn].reset_index(drop=True)


P, Y = create_consistent_scores(3000, 1)


def compute_loss_ratio(rules, labels=P.columns):
    corrected = el.compile(rules).correct(P)
    return log_loss(Y[labels], corrected[labels]) / log_loss(Y[labels], P[labels])


@pytest.fixture(scope="module")
def fitted():
    return (
        el.Corrector(el.hierarchy(TREE), mine=False).fit(*create_consistent_scores(1000, 0)).rules_
    )


def test_neutral_weights_nearly_preserve_consistent_scores():
    mined = el.mine(create_consistent_scores(1000, 0)[1].assign(noise=np.arange(1000) % 2))
    assert "noise" not in mined.weights.calibration
    mined = el.mine(create_consistent_scores(1000, 0)[1])
    assert compute_loss_ratio(mined) < 1.05 < 1.2 < compute_loss_ratio(el.Rules(mined.logic))
    assert not el.mine(Y, method="paper").weights.calibration


def replace_cat_rule(rules, replacement):
    return el.parse_rules(rules.text().replace('taxonomy_link("cat", "mammal").', replacement, 1))


def test_deleting_a_rule_recalibrates(fitted):
    edited = replace_cat_rule(fitted, "%")
    assert compute_loss_ratio(edited, ["cat", "mammal"]) < 1.03
    recalibrated, stale = (
        compute_loss_ratio(
            edited._replace_weights(mixture_weight=1.0, **changes), ["cat", "mammal"]
        )
        for changes in ({}, {"fitted_for": None})
    )
    assert recalibrated < stale - 0.03


def test_recalibration_does_not_cancel_a_softened_rule(fitted):
    deleted = el.compile(replace_cat_rule(fitted, "%")).correct(P)
    softened = el.compile(replace_cat_rule(fitted, '0.9::implies("cat", "mammal").')).correct(P)
    violation = deleted["cat"] * (1 - deleted["mammal"])
    expected = (deleted["cat"] - 0.9 * violation) / (1 - 0.9 * violation)
    assert softened["cat"].to_numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "added", ['exclusive(["car", "animal"]).', 'exactly_one(["car", "animal"]).']
)
def test_adding_a_rule_recalibrates_in_python_and_in_files(fitted, added, tmp_path):
    fitted.save(tmp_path / "fitted.pl")
    (tmp_path / "more.pl").write_text(added)
    in_python = el.compile(fitted + el.parse_rules(added)).correct(P)
    by_file = el.compile([tmp_path / "fitted.pl", tmp_path / "more.pl"]).correct(P)
    assert in_python.to_numpy() == pytest.approx(by_file, abs=1e-3)
    assert (in_python["car"] + in_python["animal"]).max() <= 1 + 1e-9
    assert log_loss(Y, in_python) < 1.03 * log_loss(Y, P)


def test_adding_an_entailed_rule_changes_no_result(fitted):
    corrected = el.compile(fitted + el.implies("cat", "animal")).correct(P)
    assert corrected.to_numpy() == pytest.approx(el.compile(fitted).correct(P), abs=1e-12)


def test_edited_neutral_weights_are_recalibrated_without_leaks():
    mined = el.mine(create_consistent_scores(1000, 0)[1], kinds="implies")
    edited = el.parse_rules(mined.text().replace('implies("fish", "animal").', "%", 1))
    assert edited.active_leaks
    assert compute_loss_ratio(edited) < compute_loss_ratio(mined) + 0.02


def test_hand_written_weights_are_not_recalibrated():
    text = 'calibration("b", 0.5, -1.0). calibration("a", 1.0, 0.0).'
    rules = el.parse_rules(text) + el.implies("a", "b")
    assert el.compile(rules).rules.weights == el.parse_rules(text).weights


def test_weights_fitted_with_leaks_work_without_them():
    scores, targets = create_consistent_scores(1000, 0)
    rules = el.mine(targets, kinds="implies")
    rng = np.random.default_rng(0)
    for leak in rules.active_leaks:
        is_leak = targets[leak.head] & ~targets[list(leak.members)].any(axis=1)
        scores[leak.name] = 0.4 * is_leak + 0.5 * rng.random(len(is_leak)) + 0.01
    fitted = el.Corrector(rules, mine=False).fit(scores, targets).rules_
    assert fitted.active_leaks
    assert (
        compute_loss_ratio(fitted)
        < 1.05
        < compute_loss_ratio(fitted._replace_weights(fitted_for=None))
    )


@pytest.mark.parametrize("replacement", ["%", '0.9::implies("kitten", "cub").'])
def test_recalibration_preserves_small_scores_of_rare_labels(replacement):
    def add_rare_labels(P, Y):
        rare = {"cub": P["cat"] * 1e-5, "kitten": P["cat"] * 9e-6}
        return P.assign(**rare), Y.assign(cub=False, kitten=False)

    tree = el.hierarchy(TREE | {"kitten": "cub", "cub": "cat"})
    rules = (
        el.Corrector(tree, mine=False)
        .fit(*add_rare_labels(*create_consistent_scores(1000, 0)))
        .rules_
    )
    edited = el.parse_rules(
        rules.text().replace('\ntaxonomy_link("kitten", "cub").', f"\n{replacement}")
    )
    scores, rare = add_rare_labels(P, Y)[0], ["cub", "kitten"]
    assert edited._is_edited_since_fit
    assert (el.compile(edited).correct(scores)[rare].mean() < 2 * scores[rare].mean()).all()
