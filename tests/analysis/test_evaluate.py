from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.special import logit
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

import entail_logic as el
from entail_logic.analysis import metrics
from entail_logic.analysis.evaluate import create_folds, round_scores
from entail_logic.data.labels import to_label_matrix
from entail_logic.data.scores import SparseScores


def split_rows(P, Y, is_scores=True):
    return create_folds(round_scores(P) if is_scores else P, to_label_matrix(Y), 3)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(np.eye(4, dtype=int)[rng.integers(4, size=900)], columns=list("abcd"))
    return 0.3 * Y + 0.7 * rng.random(Y.shape), Y


@pytest.fixture(scope="module")
def result(data):
    return el.evaluate(Y=data[1], probabilities=data[0], folds=3)


def test_raw_score_metrics_match_scikit_learn_in_each_fold(data, result):
    _, test = split_rows(*data)[0]
    P, Y = (table.to_numpy()[test] for table in data)
    assert result.scores.loc["BR", 0].to_dict() == pytest.approx(
        {
            "map": sklearn_metrics.average_precision_score(Y, P),
            "log_loss": sklearn_metrics.log_loss(Y.ravel(), P.ravel()),
            "brier": sklearn_metrics.brier_score_loss(Y.ravel(), P.ravel()),
            "f1": sklearn_metrics.f1_score(Y, P > 0.5, average="micro"),
            "macro_f1": sklearn_metrics.f1_score(Y, P > 0.5, average="macro"),
            "subset_accuracy": sklearn_metrics.accuracy_score(Y, P > 0.5),
            "violations": ((P > 0.5).sum(axis=1) != 1).mean(),
        }
    )


def test_the_baselines_are_fitted_on_the_training_rows(data, result):
    train, test = split_rows(*data)[0]
    P, Y = (table.to_numpy() for table in data)
    fits = (
        LogisticRegression(alpha=1e-5).fit(logit(P[train][:, [j]]), Y[train, j]) for j in range(4)
    )
    platt = np.transpose(
        [fit.predict_proba(logit(P[test][:, [j]]))[:, 1] for j, fit in enumerate(fits)]
    )
    expected = sklearn_metrics.log_loss(Y[test].ravel(), platt.ravel())
    assert result.scores["log_loss"]["BR platt", 0] == pytest.approx(expected, rel=0.02)
    precision, recall, thresholds = sklearn_metrics.precision_recall_curve(
        Y[train].ravel(), P[train].ravel()
    )
    threshold = thresholds[np.argmax(precision * recall / (precision + recall + 1e-12))]
    expected = sklearn_metrics.f1_score(Y[test], P[test] >= threshold, average="micro")
    assert result.scores["f1"]["BR tuned", 0] == pytest.approx(expected, abs=0.005)


def test_the_summary_pairs_each_method_with_the_baseline(result):
    changes = result.scores["map"]["calibrated"] - result.scores["map"]["BR"]
    corrected = stats.ttest_1samp(changes, 0).statistic * np.sqrt((1 / 3) / (1 / 3 + 1 / 2))
    row = result.summary.loc["map", "calibrated"]
    assert row["change"] == pytest.approx(changes.mean())
    assert row["p_value"] == pytest.approx(2 * stats.t.sf(corrected, 2))
    assert result.per_label["change"].mean() == pytest.approx(row["change"])
    margin = stats.t.ppf(0.975, 2) * changes.mean() / corrected
    assert [row["low"], row["high"]] == pytest.approx(changes.mean() + np.array([-1, 1]) * margin)
    assert result.summary.loc["violations", "mean"]["calibrated"] == 0
    assert f"{row['change']:+.4f} [{row['low']:+.4f}, {row['high']:+.4f}]" in str(result)
    assert result.over_baselines["baseline"]["log_loss"] == "BR platt"
    assert str(result).splitlines()[-1] == result.verdict
    assert result.verdict.startswith(
        "Use the corrected scores: they beat the raw scores, per-label"
    )


@pytest.mark.parametrize(
    ("corrected", "platt", "expected_text"),
    [
        ({"map": 0.1}, {}, "Use the corrected scores: they beat the raw scores, per-label"),
        ({"log_loss": -0.1}, {"log_loss": -0.1}, "would do about as well"),
        ({"log_loss": -0.05}, {"log_loss": -0.1}, "Do not use"),
        ({"map": -0.1, "f1": 0.1}, {}, "only if micro F1 matters more to you than MAP"),
        ({"map": 0.001}, {}, "no clear gain"),
        ({"map": np.array([0.2, -0.1, 0.1])}, {}, "no clear gain"),
    ],
)
def test_the_verdict(result, corrected, platt, expected_text):
    raw = result.scores.loc["BR"]
    methods = {"BR": {}, "BR tuned": {}, "BR platt": platt, "calibrated": corrected}
    folds = {
        method: raw.assign(**{name: raw[name] + change for name, change in changes.items()})
        for method, changes in methods.items()
    }
    assert expected_text in replace(result, scores=pd.concat(folds, names=["method"])).verdict


def test_independent_calibrated_scores_get_no_recommendation():
    rng = np.random.default_rng(0)
    P = rng.beta(0.5, 1.5, (600, 5))
    Y = (rng.random(P.shape) < P) * (np.arange(600)[:, None] < [600, 600, 600, 600, 40])
    P[40:, 4] = 0.001
    result = el.evaluate(Y=Y, probabilities=P, metric="macro_f1", folds=3)
    assert not result.verdict.startswith("Use")
    assert result.deciding_metrics[-1] == "macro_f1"
    assert result.per_label["too_few"].tolist() == [False] * 4 + [True]


def test_rules_that_were_fitted_on_these_rows_do_not_leak_into_the_folds(data, result):
    fitted = el.Corrector().fit(*data).rules_
    repeated = el.evaluate(Y=data[1], probabilities=data[0], rules=fitted, folds=3)
    pd.testing.assert_frame_equal(repeated.scores, result.scores)


def test_a_file_mined_on_some_of_the_rows_is_mined_again_in_each_fold(data, tmp_path):
    P, Y = (table[:300].copy() for table in data)
    Y["e"], P["e"] = (Y["a"] == 1) & (np.arange(300) < 40), 0.25 * P["a"]
    user_rule = el.exclusive(["c", "d"])
    el.Corrector(user_rule).fit(P[:200], Y[:200]).rules_.save(path := tmp_path / "fitted.pl")
    assert any(rule.mined for rule in el.load_rules(path).relations)
    actual, expected = (
        el.evaluate(Y=Y, probabilities=P, rules=rules, folds=2) for rules in (path, user_rule)
    )
    pd.testing.assert_frame_equal(actual.scores, expected.scores)


def test_unknown_labels_are_left_out_of_every_metric():
    rng = np.random.default_rng(0)
    P, Y = rng.random((200, 3)).round(1), 1.0 * (rng.random((200, 3)) < 0.4)
    known = rng.random(Y.shape) < 0.7
    partial, decisions = np.where(known, Y, np.nan), P > 0.5
    columns = [(Y[known[:, j], j], P[known[:, j], j]) for j in range(3)]
    expected = [sklearn_metrics.average_precision_score(*column) for column in columns]
    assert metrics.compute_average_precisions(partial, P) == pytest.approx(expected)
    expected = np.mean([sklearn_metrics.f1_score(y, p > 0.5) for y, p in columns])
    assert metrics.macro_f1(partial, decisions) == pytest.approx(expected)
    assert metrics.micro_f1(partial, decisions) == pytest.approx(
        sklearn_metrics.f1_score(Y[known], decisions[known])
    )
    assert metrics.brier_score(partial, P) == pytest.approx(np.mean((Y - P)[known] ** 2))
    assert metrics.subset_accuracy(partial, decisions) == pytest.approx(
        ((decisions == Y) | ~known).all(1).mean()
    )


def test_top_k_scores_with_unknown_and_most_specific_labels(data):
    P, Y = data[0][:300], data[1][:300].astype(float)
    Y.iloc[:30, 3] = np.nan
    top_scores = SparseScores(tuple(P), sparse.csr_array(P.where(P.rank(axis=1) > 2, 0)), P.index)
    tree = el.hierarchy({"a": "ab", "b": "ab", "unused": "ab"})
    with pytest.warns(el.EntailWarning, match=f"Added {Y[['a', 'b']].sum().sum():.0f} labels"):
        result = el.evaluate(Y=Y, probabilities=top_scores, rules=tree, folds=2)
    assert result.per_label["positives"].to_dict() == {**Y.sum(), "ab": Y["a"].sum() + Y["b"].sum()}
    assert result.per_label["change"]["ab"] > 0.1
    assert result.scores.notna().all(axis=None)


def test_the_command_keeps_a_formula_as_text(data, cli, tmp_path):
    for table, name in zip(data, ("scores.csv", "tags.csv"), strict=True):
        table[:200].rename(columns={"a": "=1+1"}).to_csv(tmp_path / name, index=False)
    files = tmp_path / "tags.csv", "--probabilities", tmp_path / "scores.csv"
    printed = cli(
        "evaluate", *files, "--folds", 2, "--metric", "exact", "-o", tmp_path / "out.csv"
    ).out
    assert printed.split("against the best baseline:")[1].splitlines()[3].startswith("exact match")
    assert pd.read_csv(tmp_path / "out.csv")["label"][0] == "'=1+1"
    assert "would change the input" in cli("evaluate", *files, "-o", files[2]).err


@pytest.mark.parametrize("method", ["paper", "calibrated"])
def test_features_give_the_scores_of_the_classifier(data, method):
    expected = cross_val_score(
        el.EntailClassifier(GaussianNB(), method=method),
        *data,
        cv=split_rows(*data, is_scores=False),
        scoring="average_precision",
    )
    scores = el.evaluate(*data, estimator=GaussianNB(), folds=3).scores
    assert scores["map"][method].tolist() == pytest.approx(expected)


def test_the_order_of_the_rows_does_not_matter(data, result):
    P, Y = data[0].sample(frac=1, random_state=0), data[1]
    shuffled = el.evaluate(Y=Y.loc[P.index].to_numpy(), probabilities=P, folds=3)
    pd.testing.assert_frame_equal(shuffled.scores, result.scores)


def test_rounding_the_scores_moves_only_the_rows_that_become_duplicates(data):
    P, Y = data[0].copy(), data[1].copy()
    P[1:20:2], Y[1:20:2] = P[:20:2].round(6).to_numpy() + 1e-8, Y[:20:2].to_numpy()
    assignments = np.zeros((2, len(P)), int)
    for assignment, scores in zip(assignments, (P, P.round(6)), strict=True):
        for index, (_, test) in enumerate(split_rows(scores, Y, is_scores=False)):
            assignment[test] = index
    assert (assignments[1, 1:20:2] == assignments[1, :20:2]).all()
    assert (assignments[0, 20:] != assignments[1, 20:]).mean() < 0.01


def test_rounding_the_scores_to_six_digits_keeps_the_folds(data):
    P, Y = (table[:200] for table in data)
    P = P.div(P.sum(axis=1), axis=0)  # with equal sums, rounding errors would order the rows
    exact, rounded = (el.evaluate(Y=Y, probabilities=p, folds=2) for p in (P, P.round(6)))
    pd.testing.assert_frame_equal(rounded.scores.loc["BR"], exact.scores.loc["BR"], atol=1e-5)
    assert rounded.verdict == exact.verdict


def test_labels_with_no_positive_row_are_left_out_of_map():
    assert metrics.mean_average_precision([[1, 0], [0, 0]], [[0.9, 0.2], [0.1, 0.3]]) == 1


def test_invalid_arguments_raise(data):
    P, Y = data
    for arguments, message in [
        ({"Y": Y, "probabilities": {"first": P, "second": P}}, "one model's scores"),
        ({"Y": Y}, "either features or probabilities"),
        ({"Y": Y, "probabilities": P, "folds": 1}, "2 or more"),
        ({"Y": Y, "probabilities": P, "metric": "auc"}, "no metric"),
        ({"Y": Y, "probabilities": P.to_numpy()[::-1]}, "predict"),
        ({"Y": Y, "X": P[:5]}, "5 rows of the features"),
        ({"Y": Y, "probabilities": P, "estimator": GaussianNB()}, "needs features"),
    ]:
        with pytest.raises(el.EntailError, match=message):
            el.evaluate(**arguments)
