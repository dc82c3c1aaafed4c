import itertools
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, logit, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import entail_logic as el
from entail_logic.analysis.metrics import log_loss, mean_average_precision
from entail_logic.fit.adjustments import FeatureSet
from tests.worlds import make_relation


def simulate_scores(Y, seed=1):
    """Each label's exact posterior, given a noisy observation of only that label."""
    observation = Y + np.random.default_rng(seed).normal(0, 0.7, Y.shape)
    return expit((observation - 0.5) / 0.7**2 + logit(Y.mean()))


def make_animals(row_count, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.integers(4, size=row_count)
    Y = pd.DataFrame({name: kind == code for code, name in enumerate(["cat", "dog", "fish"])})
    Y["mammal"] = kind != 2
    Y["indoor"] = rng.random(row_count) < np.where(kind == 0, 0.97, 0.3)
    return simulate_scores(Y, seed + 100), Y


@pytest.fixture(scope="module")
def fitted():
    return el.Corrector().fit(*make_animals(1500))


def test_new_rows_get_better_probabilities(fitted):
    P, Y = make_animals(3000, seed=5)
    corrected = fitted.transform(P)
    assert mean_average_precision(Y, corrected) > 1.1 * mean_average_precision(Y, P)
    assert log_loss(Y, corrected) < 0.85 * log_loss(Y, P)
    assert not (fitted.predict(P).eval("cat > mammal")).any()


def test_a_rule_with_few_exceptions_is_soft_and_records_its_evidence(fitted):
    _, Y = make_animals(1500)
    (rule,) = [rule for rule in fitted.rules_.relations if rule.labels == ("cat", "indoor")]
    assert rule.kind == "implies"
    assert 0.8 < rule.strength < 1  # rules on dogs and fish carry part of the same effect
    assert rule.evidence.exceptions == (Y["cat"] & ~Y["indoor"]).sum()
    assert all(rule.evidence.p_value < 0.05 for rule in fitted.rules_.relations)


def test_a_known_model_is_recovered():
    rng = np.random.default_rng(0)
    P = pd.DataFrame(expit(rng.normal(0, 2, (8000, 2))), columns=["a", "b"])
    worlds = np.array(list(itertools.product([0, 1], repeat=2)))
    weights = (logit(P.to_numpy()) * [0.4, 1.6] + [1, -0.5]) @ worlds.T + np.log([1, 1, 1, 0.2])
    Y = worlds[(weights + rng.gumbel(size=weights.shape)).argmax(axis=1)]
    corrector = el.Corrector().fit(P, Y)
    assert np.abs(corrector.transform(P) - softmax(weights, axis=1) @ worlds).mean().max() < 0.012
    assert [rule.strength for rule in corrector.rules_.relations] == pytest.approx([0.8], abs=0.05)


def test_an_implication_may_need_two_antecedents():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((1500, 3)) < [0.5, 0.5, 0.25], columns=["rain", "cold", "ice"])
    Y["ice"] |= Y["rain"] & Y["cold"]
    rules_by_identity = {
        rule.identity: rule for rule in el.Corrector().fit(simulate_scores(Y), Y).rules_.relations
    }
    assert rules_by_identity[make_relation("never", "rain", "cold", "-ice").identity].strength > 0.9


def test_independent_labels_get_no_rule():
    fits_with_rules = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        Y = pd.DataFrame(rng.random((600, 12)) < rng.uniform(0.03, 0.6, 12))
        fits_with_rules += bool(el.Corrector().fit(simulate_scores(Y), Y).rules_.relations)
    assert fits_with_rules <= 1


def test_few_rows_change_good_probabilities_little():
    rng = np.random.default_rng(0)
    P = expit(rng.normal(-1, 2, (2000, 8)))
    Y = rng.random(P.shape) < P
    for row_count in (1, 5, 30):
        assert (
            np.abs(el.Corrector().fit(P[:row_count], Y[:row_count]).transform(P) - P).mean() < 0.02
        )


def test_a_softmax_under_exactly_one_is_not_counted_twice():
    rng = np.random.default_rng(0)
    P = softmax(rng.normal(0, 1.5, (2000, 4)), axis=1)
    Y = np.eye(4)[(np.log(P) + rng.gumbel(size=P.shape)).argmax(axis=1)]
    rules = el.Rules._from_relations((make_relation("exactly_one", *"0123"),), tuple("0123"))
    unfitted = np.abs(el.compile(rules).correct(P) - P).mean()
    corrected = el.Corrector(rules, mine=False).fit(P[:40], Y[:40]).transform(P)
    assert np.abs(corrected - P).mean() < unfitted / 2


def test_rule_file_holds_the_whole_fitted_state(fitted, tmp_path):
    P, Y = make_animals(1500)
    fitted.rules_.save(path := tmp_path / "rules.pl")
    with warnings.catch_warnings(action="error"):
        assert el.compile(el.load_rules(path)).correct(P).equals(fitted.transform(P))
    assert pickle.loads(pickle.dumps(fitted)).transform(P).equals(fitted.transform(P))
    assert clone(fitted).fit(P, Y).rules_.text() == fitted.rules_.text()


def test_an_edit_is_detected_and_refitting_keeps_it(fitted, tmp_path):
    path = tmp_path / "rules.pl"
    added = '0.3::implies("dog", "indoor").\n%'
    path.write_text(fitted.rules_.text().replace('implies("dog", "mammal").', added, 1))
    edited = el.load_rules(path)
    refitted = el.Corrector(path, mine=False).fit(*make_animals(1500)).rules_
    assert {r.identity for r in refitted.relations} == {r.identity for r in edited.relations}
    assert make_relation("implies", "dog", "indoor", strength=0.3) in refitted.relations
    assert edited._is_edited_since_fit
    assert not refitted._is_edited_since_fit


def test_rows_that_break_the_users_rule_are_counted_and_left_out():
    P, Y = make_animals(600)
    is_violating, rule = Y["fish"] & Y["indoor"], el.exclusive(["fish", "indoor"])
    with pytest.warns(el.EntailWarning, match=f"{is_violating.sum()} rows"):
        corrector = el.Corrector(rule, mine=False).fit(P, Y)
    clean = el.Corrector(rule, mine=False).fit(P[~is_violating], Y[~is_violating])
    assert corrector.report_.rows_breaking_rules == is_violating.sum()
    assert corrector.transform(P).to_numpy() == pytest.approx(clean.transform(P), abs=0.01)


def test_rules_from_the_training_set_help_a_small_validation_set():
    (P, Y), (test, truth) = make_animals(25), make_animals(2000, seed=3)
    corrector = el.Corrector(el.mine(make_animals(2000, seed=7)[1])).fit(P, Y)
    assert ("dog", "mammal") in corrector.rules_.entailments
    assert not corrector.rules_.leaks
    assert log_loss(truth, corrector.transform(test)) < 0.93 * log_loss(truth, test)


def test_the_floor_raises_zeros_without_tying_other_values():
    P, Y = make_animals(600)
    assert el.Corrector(mine=False).fit(P, Y).rules_.weights.floor == 0
    assert 0 < el.Corrector(mine=False).fit(P.round(2), Y).rules_.weights.floor < 0.01


def test_constant_labels_and_binary_scores():
    P, Y = make_animals(600)
    P, Y = P.round().assign(never=0.0, always=1.0), Y.assign(never=False, always=True)
    corrected = el.Corrector().fit(P, Y).transform(P)
    assert corrected["never"].max() < 0.05 < 0.95 < corrected["always"].min()
    assert log_loss(Y, corrected) < log_loss(Y, P)


def test_tables_are_matched_by_name_and_arrays_by_position(fitted):
    P, Y = make_animals(1500)
    shuffled = P[P.columns[::-1]].assign(id="row")
    for inputs in ((shuffled, Y), (P.to_numpy(), Y), (P, Y.to_numpy())):
        assert (
            el.Corrector().fit(*inputs).rules_.weights.calibration
            == fitted.rules_.weights.calibration
        )
    assert list(fitted.transform(shuffled)) == list(shuffled)


def test_dask_frames_are_corrected_by_partition(fitted):
    dask = pytest.importorskip("dask.dataframe")
    P, _ = make_animals(50)
    assert (
        fitted.transform(dask.from_pandas(P, npartitions=3)).compute().equals(fitted.transform(P))
    )


def test_invalid_input_is_named():
    P, Y = make_animals(50)
    for inputs, message in [
        ((P[:10], Y), "50 rows of the labels for 10 rows of the scores"),
        ((P.drop(columns="dog"), Y), 'no column "dog"'),
        ((P.assign(cat=np.nan), Y), 'column "cat": the value is missing'),
        ((P[:0], Y[:0]), "at least one row"),
    ]:
        with pytest.raises(el.EntailError, match=message):
            el.Corrector().fit(*inputs)
    with pytest.raises(NotFittedError):
        el.Corrector().transform(P)


def test_a_model_that_knows_the_logic_is_not_made_worse():
    rng = np.random.default_rng(0)
    digit = softmax(rng.normal(0, 2, (4000, 10)), axis=1)
    tags = [(0, 2, 4, 6, 8), (2, 3, 5, 7), (0, 1, 4, 9), (0, 6, 8, 9), (3,), (8,), (9,)]
    membership = np.array([np.isin(np.arange(10), members) for members in tags]).T
    P, Y = (
        digit @ membership,
        membership[(np.log(digit) + rng.gumbel(size=digit.shape)).argmax(axis=1)],
    )
    for rules in (None, el.mine(Y)):
        corrector = el.Corrector(rules).fit(P[:2000], Y[:2000])
        corrected = corrector.transform(P[2000:])
        assert log_loss(Y[2000:], corrected) < 1.005 * log_loss(Y[2000:], P[2000:])
    assert corrector.rules_.entailments == rules.entailments


def test_zero_shot_scores_are_repaired():
    """Each row membership an offset of its own, and each score also depends on other labels."""
    rng = np.random.default_rng(0)
    Y = rng.random((3000, 20)) < 0.08
    confusion = np.eye(20) + rng.normal(0, 0.25, (20, 20))
    P = expit(2 * Y @ confusion + rng.normal(-2, 1.5, (3000, 1)) + rng.normal(0, 0.6, Y.shape))
    corrector = el.Corrector().fit(P[:1500], Y[:1500])
    assert corrector.report_.context is FeatureSet.MANY_LABELS
    after, before = (
        mean_average_precision(Y[1500:], each[1500:]) for each in (corrector.transform(P), P)
    )
    assert after > 2 * before


def test_two_rare_labels_on_one_row_are_not_taken_for_swapped_columns():
    """A forest's out-of-bag scores: nearly all 0, even on a label's only positive row."""
    P, Y = make_animals(800)
    first, second = (1.0 * (np.arange(800) == row) for row in (0, 1))
    P, Y = P.assign(a=0.2 * second, b=0.2 * first), Y.assign(a=first, b=second)
    assert el.Corrector().fit(P, Y).labels_ == list(Y)


def test_a_fit_on_top_scores_does_not_harm_dense_rows():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6000, 3)) @ rng.normal(size=(3, 20)) - 3
    Y = rng.random(logits.shape) < expit(logits)
    P = expit(logits + rng.normal(size=logits.shape))
    top_scores = np.where(np.sort(P)[:, [-3]] <= P, P, 0)
    corrector = el.Corrector().fit(sparse.csr_array(top_scores[:3000]), Y[:3000])
    assert log_loss(Y[3000:], corrector.transform(P[3000:])) < log_loss(Y[3000:], P[3000:])
