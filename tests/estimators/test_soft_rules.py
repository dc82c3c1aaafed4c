"""A user's soft rule acts at its stated strength in a fitted model, before and after a refit."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import entail_logic as el
from tests.estimators.test_corrector import simulate_scores


def make_labels(row_count):
    """Labels in which "a" and "b" often occur together, so a fit would cancel a rule against it."""
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((row_count, 4)) < 0.4, columns=["a", "b", "child", "parent"])
    return Y.assign(parent=Y["parent"] | Y["child"]).astype(int)


Y = make_labels(400)
P = simulate_scores(Y).round(6)


def format_rule(strength):
    return f'{strength}::never(["a", "b"]).\n'


def apply_rule(results, strength):
    """Enumerate the worlds of a and b, with the weight of both multiplied by 1 - strength."""
    results = pd.DataFrame(np.asarray(results), columns=Y.columns)
    removed = strength * results["a"] * results["b"]
    return results.assign(**{name: (results[name] - removed) / (1 - removed) for name in "ab"})


def count_violations(decisions):
    return np.asarray(decisions)[:, :2].all(axis=1).sum()


@pytest.mark.parametrize("strength", [0.5, 0.9, 0.999999])
def test_corrector(strength, tmp_path):
    rule, path = el.parse_rules(format_rule(strength)), tmp_path / "rules.pl"
    baseline = el.Corrector().fit(P, Y)
    expected = apply_rule(baseline.transform(P), strength)
    path.write_text(baseline.rules_.text() + format_rule(strength))
    circuit = el.compile(path)
    assert_allclose(circuit.correct(P), expected, atol=1e-6)
    decisions = [circuit.decide(P)]
    for corrector, without_rule in [
        (el.Corrector(rule), el.Corrector()),
        (el.Corrector(path, mine=False), el.Corrector(baseline.rules_, mine=False)),
    ]:
        expected = apply_rule(without_rule.fit(P, Y).transform(P), strength)
        assert_allclose(corrector.fit(P, Y).transform(P), expected, atol=1e-6)
        decisions.append(corrector.predict(P))
    max_violations = 0 if strength > 0.999 else count_violations(baseline.predict(P)) - 1
    assert max(map(count_violations, decisions)) <= max_violations


@pytest.mark.parametrize("strength", [0.9, 0.999999])
def test_classifier(strength, tmp_path):
    rule, path = el.parse_rules(format_rule(strength)), tmp_path / "saved.model"
    baseline = el.EntailClassifier(LogisticRegression()).fit(P, Y)
    expected = apply_rule(baseline.predict_proba(P), strength)
    el.save_model(baseline, path)
    edited_rules = baseline.rules_ + rule
    models = [
        el.EntailClassifier(LogisticRegression(), rule).fit(P, Y),
        el.load_model(path, rules=edited_rules),
    ]
    for model in models:
        assert_allclose(model.predict_proba(P), expected, atol=1e-6)
    refitted = el.load_model(path).set_rules(edited_rules, P, Y)
    expected = apply_rule(baseline.set_rules(baseline.rules_).predict_proba(P), strength)
    assert_allclose(refitted.predict_proba(P), expected, atol=1e-6)
    max_violations = 0 if strength > 0.999 else count_violations(baseline.predict(P)) - 1
    assert (
        max(count_violations(model.predict(P)) for model in [*models, refitted]) <= max_violations
    )


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Y.to_csv("labels.csv", index=False)
    P.to_csv("scores.csv", index=False)
    P.add_prefix("x_").join(Y).to_csv("train.csv", index=False)

    def run_command(command):
        result = cli(*command.split())
        assert result.code == 0, result.err
        return pd.read_csv(io.StringIO(result.out)) if result.out else None

    return run_command


def test_mine_and_correct_commands(run, tmp_path):
    mine = "mine labels.csv --probabilities scores.csv -o"
    run(f"{mine} plain.pl")
    (tmp_path / "edited.pl").write_text((tmp_path / "plain.pl").read_text() + format_rule(0.999999))
    for is_refitted in (False, True):
        if is_refitted:
            run(f"{mine} plain.pl --no-mine")
            run(f"{mine} edited.pl --no-mine")
        expected = apply_rule(run("correct scores.csv --rules plain.pl"), 0.999999)
        assert_allclose(run("correct scores.csv --rules edited.pl"), expected, atol=1e-5)
        assert count_violations(run("correct scores.csv --rules plain.pl --decisions")) > 0
        assert count_violations(run("correct scores.csv --rules edited.pl --decisions")) == 0


def test_refit_and_predict_commands(run, tmp_path):
    run("fit train.csv --estimator logistic --threads 1 -o fitted.model")
    run("rules fitted.model -o plain.pl")
    (tmp_path / "edited.pl").write_text((tmp_path / "plain.pl").read_text() + format_rule(0.999999))
    for data in ("", "train.csv"):
        for name in ("plain", "edited"):
            run(f"refit fitted.model {data} --rules {name}.pl --threads 1 -o {name}.model")
        expected = apply_rule(run("predict plain.model train.csv"), 0.999999)
        assert_allclose(run("predict edited.model train.csv"), expected, atol=1e-5)
        assert count_violations(run("predict plain.model train.csv --decisions")) > 0
        assert count_violations(run("predict edited.model train.csv --decisions")) == 0
