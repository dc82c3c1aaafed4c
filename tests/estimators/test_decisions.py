import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_score

import entail_logic as el
from entail_logic.data.containers import to_pandas
from entail_logic.fit.thresholds import tune_thresholds
from tests.estimators.test_corrector import simulate_scores
from tests.worlds import list_valid_worlds, make_random_rows, make_random_rules


def make_rare_labels(row_count, seed):
    Y = np.random.default_rng(seed).random((row_count, 6)) < [0.02, 0.03, 0.05, 0.1, 0.2, 0.4]
    return simulate_scores(Y := pd.DataFrame(Y, columns=list("abcdef")), seed + 100), Y


@pytest.mark.parametrize("reconciles", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_decisions_are_the_valid_sets_with_the_highest_sum(seed, reconciles):
    rng = np.random.default_rng(seed)
    rules = make_random_rules(rng, 6)._replace_logic(leaks=())._replace_weights(calibration={})
    rules = rules._replace_logic(relations=tuple(rule for rule in rules.relations if rule.hard))
    worlds = list_valid_worlds(rules, False)[1]
    if not len(worlds) or (reconciles and any(rule.gates for rule in rules.relations)):
        return
    thresholds = np.full(len(rules.labels), 0.3) if reconciles else rng.random(len(rules.labels))
    by_label = dict(zip(rules.labels, thresholds.tolist(), strict=True))
    circuit = el.compile(
        rules._replace_weights(thresholds=by_label, mixture_weight=1.0 - reconciles)
    )
    rows = make_random_rows(rng, 20, len(rules.labels), extreme=0)
    margins, decided = circuit.correct(rows) - thresholds, circuit.decide(rows)
    assert set(map(tuple, decided)) <= set(map(tuple, worlds))
    assert (margins * decided).sum(axis=1) == pytest.approx((margins @ worlds.T).max(axis=1))


def test_a_tuned_threshold_is_the_best_of_all():
    rng = np.random.default_rng(0)
    scores = rng.random((60, 3)).round(1)
    truth = rng.random(scores.shape) < scores**2
    best = max(
        f1_score(truth.ravel(), scores.ravel() > threshold)
        for threshold in np.unique(scores) - 0.01
    )
    assert f1_score(truth.ravel(), (scores > tune_thresholds(scores, truth)).ravel()) == best


def test_each_metric_is_highest_under_its_own_target():
    training, (P, Y) = make_rare_labels(2000, 0), make_rare_labels(20_000, 1)
    decisions = {
        name: el.Corrector(metric=name).fit(*training).predict(P)
        for name in ("f1", "macro_f1", "exact")
    }
    scorers = {
        "f1": lambda sets: f1_score(Y, sets, average="micro"),
        "macro_f1": lambda sets: f1_score(Y, sets, average="macro"),
        "exact": lambda sets: (sets == Y).all(axis=1).mean(),
    }
    for metric, scorer in scorers.items():
        assert max(decisions, key=lambda target: scorer(decisions[target])) == metric


def test_a_target_precision_is_reached():
    training, (P, Y) = make_rare_labels(3000, 0), make_rare_labels(10_000, 1)
    decided = el.Corrector(precision=0.85).fit(*training).predict(P)
    assert precision_score(Y, decided, average="micro") == pytest.approx(0.85, abs=0.03)


@pytest.mark.parametrize("target", [{"metric": "auc"}, {"precision": 90}])
def test_an_invalid_decision_target_is_refused(target):
    with pytest.raises(el.EntailError, match=next(iter(target))):
        el.Corrector(**target).fit(*make_rare_labels(100, 0))


@pytest.fixture(scope="module")
def corrector():
    return el.Corrector(precision=0.85).fit(*make_rare_labels(600, 0))


@pytest.mark.parametrize("form", ["pandas", "polars", "arrow", "batch", "records", "dask"])
def test_scores_of_an_unknown_label_are_reported_and_thresholded(corrector, form):
    P = make_rare_labels(600, 1)[0][:4]
    other_columns = {"id": list("wxyz"), "count": [0, 1, 1, 0], "price": [0.5, 2.5, 0.1, 0.2]}
    table = P.assign(new=[0.9, 0.2, np.nan, 0.5], **other_columns)
    convert = {
        "pandas": pd.DataFrame,
        "polars": pl.from_pandas,
        "arrow": pa.table,
        "batch": pa.record_batch,
        "records": lambda frame: frame.to_dict("records"),
        "dask": lambda frame: pytest.importorskip("dask.dataframe").from_pandas(frame, 2),
    }[form]
    with pytest.warns(el.EntailWarning, match='scores for "new", which'):
        decisions = corrector.predict(convert(table))
    assert type(decisions) is type(convert(table))
    expected = corrector.predict(P).assign(new=[1, 0, 0, 0], **other_columns)
    assert to_pandas(decisions).to_dict("list") == expected.to_dict("list")


def test_an_unknown_label_is_thresholded_in_one_row(corrector):
    row = dict.fromkeys("abcdef", 0.01) | {"new": 0.8}
    for scores in (row, pd.Series(row)):
        with pytest.warns(el.EntailWarning, match='"new"'):
            assert dict(corrector.predict(scores)) == dict.fromkeys("abcdef", 0) | {"new": 1}


def test_a_refit_keeps_the_stored_target_unless_another_is_given(corrector, tmp_path):
    P, Y = make_rare_labels(600, 0)
    corrector.rules_.save(path := tmp_path / "rules.pl")
    for mine in (False, True):
        assert el.Corrector(path, mine).fit(P, Y).rules_.weights.decision_target == ("f1", 0.85)
        assert el.mine_into(path, Y, P, mine=mine).rules.weights.decision_target == ("f1", 0.85)
        assert (el.compile(path).decide(P) == corrector.predict(P)).to_numpy().mean() > 0.995
    el.mine_into(path, Y, P, mine=False, metric="f1")
    assert el.load_rules(path).weights.decision_target == ("f1", None)
    assert el.compile(path).decide(P).sum(axis=None) > corrector.predict(P).sum(axis=None)


def test_set_rules_keeps_the_target_of_the_file_or_else_of_the_model(corrector):
    P, Y = make_rare_labels(600, 0)
    model = el.EntailClassifier(LogisticRegression()).fit(P, Y)
    assert model.set_rules(corrector.rules_).rules_.weights.decision_target == ("f1", 0.85)
    assert model.set_rules(el.implies("a", "b", strength=0.1)).rules_.weights.decision_target == (
        "f1",
        0.85,
    )
    model.set_params(metric="macro_f1").set_rules(corrector.rules_)
    assert model.rules_.weights.decision_target == ("macro_f1", None)
