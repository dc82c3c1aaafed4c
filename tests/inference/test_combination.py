"""Several models in one fit."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss

import entail_logic as el
from entail_logic.data.scores import SparseScores, from_dense_with_nan

LABELS = ["cat", "pet", "sea", "sky"]


def draw_data(seed, row_count=800):
    """Draw labels, and logits of two models with independent errors and one of pure noise."""
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(rng.random((row_count, 4)) < 0.3, columns=LABELS).astype(int)
    truth["pet"] |= truth["cat"]
    truth.index = pd.Index([f"row{index}" for index in range(row_count)], name="id")
    signals = {"first": 2 * truth - 1, "second": 2 * truth - 1, "noise": 0 * truth}
    return {name: x + rng.normal(0, 1.2, truth.shape) for name, x in signals.items()}, truth


def keep_top(scores, count):
    top = scores.where(scores.rank(axis=1, ascending=False) <= count)
    return SparseScores(tuple(top), from_dense_with_nan(top.to_numpy()), top.index)


def compute_loss(truth, results):
    return log_loss(truth.to_numpy().ravel(), results[LABELS].to_numpy().ravel())


(TRAIN_LOGITS, TRAIN_TRUTH), (TEST_LOGITS, TEST_TRUTH) = draw_data(0), draw_data(1)
TRAIN, TEST = ({k: expit(v) for k, v in x.items()} for x in (TRAIN_LOGITS, TEST_LOGITS))


@pytest.fixture(scope="module")
def corrector():
    return el.Corrector().fit(TRAIN, TRAIN_TRUTH)


@pytest.fixture(scope="module")
def single_loss():
    single = el.Corrector().fit(TRAIN["first"], TRAIN_TRUTH)
    return compute_loss(TEST_TRUTH, single.transform(TEST["first"]))


def test_the_fit_finds_the_true_weights_and_says_what_each_model_adds(corrector, single_loss):
    # Each informative logit has a log-likelihood ratio of 2 / 1.2**2 per unit.
    models = corrector.rules_.weights.combination.models
    slopes = [model.on_logit + 0.18 * model.on_score for model in models.values()]
    assert slopes == pytest.approx([1.39, 1.39, 0], abs=0.15)
    contributions = corrector.report_.model_contributions
    assert (
        min(contributions["first"], contributions["second"]) > 0.3 > 0.01 > contributions["noise"]
    )
    results = corrector.transform(TEST)
    assert compute_loss(TEST_TRUTH, results) < 0.75 * single_loss
    assert (results["cat"] <= results["pet"]).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: 40 * logits + 100,
        lambda logits: (logits > 0).astype(int),
        lambda logits: expit(logits)[["sky", "cat", "sea"]].rename(columns=str.upper)[::-1],
        lambda logits: keep_top(expit(logits), 2),
        lambda logits: keep_top(expit(logits), 2).to_frame()[4:],
    ],
    ids=["own scale", "votes", "some labels, reordered", "top 2", "long form without some rows"],
)
def test_a_second_model_of_any_form_helps(convert, single_loss):
    train, test = (
        {"first": expit(logits["first"]), "second": convert(logits["second"])}
        for logits in (TRAIN_LOGITS, TEST_LOGITS)
    )
    results = el.Corrector().fit(train, TRAIN_TRUTH).transform(test)
    assert compute_loss(TEST_TRUTH, results.loc[TEST_TRUTH.index]) < 0.87 * single_loss


def test_every_form_of_input_gives_the_same_results(corrector):
    expected = corrector.transform(TEST)
    assert_allclose(corrector.transform({k: v.to_numpy() for k, v in TEST.items()}), expected)
    listed = corrector.transform({k: sparse.csr_array(v) for k, v in TEST.items()})
    assert_allclose(listed.toarray(), expected)
    row = corrector.transform({k: v.iloc[0].to_dict() for k, v in TEST.items()})
    assert row == pytest.approx(expected.iloc[0].to_dict())
    partitioned = corrector.transform({k: dd.from_pandas(v, 3) for k, v in TEST.items()})
    assert_allclose(partitioned.compute().loc[expected.index], expected)
    shuffled = {k: v.sample(frac=1, random_state=len(k)).reset_index() for k, v in TEST.items()}
    assert_allclose(corrector.transform(shuffled).loc[expected.index], expected)


def test_top_k_models_give_sparse_results():
    train, test = ({k: keep_top(x[k], 2) for k in ("first", "second")} for x in (TRAIN, TEST))
    results = el.Corrector().fit(train, TRAIN_TRUTH).transform(test)
    is_listed = ~np.isnan([each.to_dense() for each in test.values()]).all(axis=0)
    is_listed[:, 1] |= is_listed[:, 0]  # an ancestor is added
    assert (~np.isnan(results.to_dense()) == is_listed).all()


def test_the_rule_file_holds_the_combination(corrector, tmp_path):
    corrector.rules_.save(tmp_path / "rules.pl")
    assert_allclose(el.compile(tmp_path / "rules.pl").correct(TEST), corrector.transform(TEST))


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (TEST["first"], "Pass the scores of each by name"),
        ({k: TEST[k] for k in ("first", "second")}, 'got "first", "second"'),
        (TEST | {"third": TEST["first"]}, "exactly those models"),
        (TEST | {"noise": TEST_LOGITS["noise"]}, 'The model "noise": .* the fit saw probabilities'),
        (TEST | {"noise": TEST["noise"][1:]}, 'but not in the model "noise"'),
        (TEST | {"noise": TEST["noise"].assign(sea=np.nan)}, 'column "sea" holds nan'),
        (TEST | {"noise": TEST["noise"].add_prefix("p_")}, "scores no label"),
        (TEST | {"noise": np.ones((800, 3))}, r"shape \(rows, 4\)"),
    ],
)
def test_missing_unknown_and_invalid_models_are_refused(corrector, scores, message):
    with pytest.raises(el.EntailError, match=message):
        corrector.transform(scores)


def test_a_query_on_one_model_is_refused(corrector):
    with pytest.raises(el.EntailError, match="combine the models"):
        corrector.circuit_.correct_intervals(TEST["first"], TEST["first"])
    with pytest.raises(el.EntailError, match="not fitted on several"):
        el.compile(el.implies("cat", "pet")).correct(TEST)


def test_the_command_combines_files_by_id(corrector, cli, tmp_path):
    corrector.rules_.save(tmp_path / "fit.pl")
    ids = pd.Index([f"row{index}" for index in range(len(TEST_TRUTH))], name="id")
    arguments = []
    for seed, (name, scores) in enumerate(TEST.items()):
        shuffled = scores.set_axis(ids).sample(frac=1, random_state=seed)
        el.write_table(shuffled.reset_index(), tmp_path / f"{name}.csv")
        arguments.append(f"{name}={tmp_path / name}.csv")
    options = "--rules", tmp_path / "fit.pl", "-o", tmp_path / "out.csv"
    assert cli("correct", *arguments, *options).code == 0
    actual, expected = pd.read_csv(tmp_path / "out.csv", index_col="id"), corrector.transform(TEST)
    np.testing.assert_allclose(actual.loc[ids, expected.columns], expected, atol=1e-12)
    assert "exactly those models" in cli("correct", *arguments[1:], *options).err
