"""`Corrector`, `mine_into` and `mine` on the scores of several models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import entail_logic as el
from entail_logic.analysis.metrics import log_loss
from tests.estimators.test_corrector import make_animals, simulate_scores


def make_model_scores(row_count, seed):
    """Two models with independent errors, and the labels."""
    Y = make_animals(row_count, seed)[1].astype(int)
    return {"first": simulate_scores(Y, seed + 10), "second": simulate_scores(Y, seed + 20)}, Y


SCORES, Y = make_model_scores(400, 0)
TEST_SCORES, TEST_Y = make_model_scores(1000, 1)


@pytest.fixture(scope="module")
def corrector():
    return el.Corrector().fit(SCORES, Y)


def test_two_models_beat_one_and_each_is_reported(corrector):
    single = el.Corrector().fit(SCORES["first"], Y).transform(TEST_SCORES["first"])
    assert log_loss(TEST_Y, corrector.transform(TEST_SCORES)) < 0.8 * log_loss(TEST_Y, single)
    assert min(corrector.report_.model_contributions[name] for name in SCORES) > 0.1
    assert 'without "second"' in corrector.rules_.text()
    assert not corrector.predict(TEST_SCORES).eval("cat > mammal").any()
    with pytest.raises(el.EntailError, match="second"):
        corrector.transform(TEST_SCORES["first"])


def test_an_array_has_the_columns_of_the_labels_whatever_a_table_has(corrector):
    def mix_forms(scores):
        return {"first": scores["first"].iloc[:, ::-1], "second": scores["second"].to_numpy()}

    actual = el.Corrector().fit(mix_forms(SCORES), Y).transform(mix_forms(TEST_SCORES))
    assert_allclose(actual[Y.columns], corrector.transform(TEST_SCORES), atol=2e-3)


def test_files_keep_the_combination_until_a_refit_on_one_model(corrector, tmp_path):
    expected, path = corrector.transform(TEST_SCORES), tmp_path / "rules.pl"
    el.save_model(corrector, tmp_path / "saved.model")
    assert_allclose(el.load_model(tmp_path / "saved.model").transform(TEST_SCORES), expected)
    el.mine_into(path, Y, SCORES)
    assert_allclose(el.compile(path).correct(TEST_SCORES), expected)
    for mine in (False, True):
        el.mine_into(path, Y, SCORES, mine=mine)
        assert list(el.load_rules(path).weights.combination.models) == list(SCORES)
        el.mine_into(path, Y, SCORES["first"], mine=mine)
        assert el.load_rules(path).weights.combination is None


def test_mine_takes_a_named_file_for_each_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = pd.Index([f"r{row}" for row in range(len(Y))], name="id")
    Y.set_axis(ids).to_csv("labels.csv")
    scored = {name: scores[:300] for name, scores in SCORES.items()}
    scored["first"].set_axis(ids[:300]).to_csv("a.csv")
    scored["second"].set_axis(ids[:300])[::-1].to_csv("b.csv")
    mine = ["mine", "labels.csv", "-o", "rules.pl", "--probabilities", "first=a.csv"]
    result = cli(*mine, "--probabilities", "second=b.csv")
    assert result.code == 0, result.err
    expected = el.Corrector().fit(scored, Y[:300], Y[300:]).transform(TEST_SCORES)
    assert np.abs(el.compile("rules.pl").correct(TEST_SCORES) - expected).max(axis=None) < 2e-3
    for invalid_value in ("b.csv", "first=b.csv"):
        assert cli(*mine, "--probabilities", invalid_value).code == 2
