"""Estimators pair scores with the accuracy labels, or refuse."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB

import entail_logic as el
from entail_logic.analysis.metrics import log_loss
from entail_logic.data.labels import to_label_matrix
from entail_logic.fit.score_checks import validate_scores
from tests.conftest import DATA

LABELS = ["cat", "dog", "pet", "indoor"]


def make_problem(row_count, seed=0, noise=0.6):
    """Features, labels, and scores that are a noisy observation of each label."""
    rng = np.random.default_rng(seed)
    kind, indoor = rng.integers(4, size=row_count), rng.random(row_count) < 0.4
    Y = pd.DataFrame(np.column_stack([kind == 0, kind == 1, kind < 3, indoor]) * 1, columns=LABELS)
    X = Y + rng.normal(0, noise, Y.shape)
    return X, Y, expit(2 * X - 1.5)


X, Y, P = make_problem(200)
IDS = pd.Index([f"r{number}" for number in range(len(Y))], name="id")


@pytest.fixture(scope="module")
def expected():
    return el.Corrector().fit(P, Y).transform(P)


def convert_table(table, form, path):
    """A table with ids, in one of the forms that users hold, and whether it keeps ids and names."""
    if form == "file":
        table.to_csv(path)
        is_scores = table.dtypes.iloc[0].kind == "f"
        read = el.load_probabilities(path) if is_scores else el.load_dataset(path).label_matrix
        return read, True, True
    return {
        "frame": (table, True, True),
        "frame with no ids": (table.reset_index(drop=True), False, True),
        "polars": (pl.from_pandas(table), False, True),
        "dictionaries": (table.to_dict("records"), False, True),
        "series of lists": (pd.Series(table.to_numpy().tolist(), table.index), True, False),
        "array": (table.to_numpy(), False, False),
        "lists": (table.to_numpy().tolist(), False, False),
    }[form]


FORMS = ["file", "frame", "frame with no ids", "polars", "dictionaries", "series of lists"]
FORMS += ["array", "lists"]


@pytest.mark.parametrize("labels_form", FORMS)
@pytest.mark.parametrize("scores_form", FORMS)
def test_any_order_gives_the_same_result_and_misalignment_is_refused(
    expected, scores_form, labels_form, tmp_path
):
    rng = np.random.default_rng([FORMS.index(scores_form), FORMS.index(labels_form)])
    rows, columns = rng.permutation(len(Y)), rng.permutation(LABELS)
    shuffled_scores, indexed_labels = P.set_axis(IDS).iloc[rows][columns], Y.set_axis(IDS)
    scores, *scores_keep = convert_table(shuffled_scores, scores_form, tmp_path / "scores.csv")
    _, *labels_keep = convert_table(indexed_labels, labels_form, tmp_path / "labels.csv")
    has_ids, has_names = np.logical_and(scores_keep, labels_keep)
    if scores_form == "file" and not has_names:
        scores = scores.set_index("id")

    def convert_labels(rows, columns):
        return convert_table(
            indexed_labels.iloc[rows][columns], labels_form, tmp_path / "labels.csv"
        )[0]

    other_rows, other_columns = rng.permutation(len(Y)), np.roll(columns, 1)
    paired = convert_labels(
        other_rows if has_ids else rows, other_columns if has_names else columns
    )
    corrector = el.Corrector().fit(scores, paired)
    assert_allclose(corrector.transform(P[columns].to_numpy()), expected[columns], atol=2e-3)
    if not (has_ids and has_names):
        with pytest.raises(el.EntailError, match="do not predict"):
            el.Corrector().fit(scores, convert_labels(other_rows, other_columns))


def test_evaluate_and_audit_pair_a_shuffled_frame_with_an_array_by_position():
    shuffled = P.sample(frac=1, random_state=0)
    labels = Y.loc[shuffled.index]
    scores = [
        el.evaluate(Y=y, probabilities=shuffled, folds=2).scores for y in (labels, labels.values)
    ]
    assert_allclose(*scores)
    audit_scores = [el.audit(y, probabilities=shuffled)["score"] for y in (labels, labels.values)]
    assert_allclose(*audit_scores)


def test_an_array_has_the_columns_of_the_fit(expected, tmp_path):
    reordered = P[LABELS[::-1]]
    corrector = el.Corrector().fit(reordered, Y)
    corrector.rules_.save(tmp_path / "fitted.pl")
    for correct in (corrector.transform, el.compile(tmp_path / "fitted.pl").correct):
        assert_allclose(correct(reordered.to_numpy()), expected[LABELS[::-1]], atol=1e-9)
    wider = reordered.assign(size=7.0)[["pet", "size", "cat", "dog", "indoor"]]
    corrected = el.Corrector().fit(wider, Y).transform(wider.to_numpy())
    assert_allclose(corrected, expected.assign(size=7.0)[wider.columns], atol=1e-9)


def test_numbers_as_tags_pair_with_an_array_in_their_order(tmp_path):
    truth = np.random.default_rng(0).random((150, 12)) < 0.3
    tags = [" ".join(map(str, np.flatnonzero(row))).replace(" ", ";") for row in truth]
    pd.DataFrame({"id": IDS[:150], "tags": tags}).to_csv(tmp_path / "tags.csv", index=False)
    labels = el.load_dataset(tmp_path / "tags.csv").label_matrix
    assert labels.names == tuple(map(str, range(12)))
    assert (labels.to_dense() == truth).all()


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (P.to_numpy()[::-1], "same order"),
        (1 - P, "chance of being false"),
        (P.rename(columns={"cat": "indoor", "indoor": "cat"}), 'labels "cat", "indoor"'),
    ],
)
def test_scores_that_do_not_predict_the_labels_are_refused(scores, message):
    with pytest.raises(el.EntailError, match=message):
        el.Corrector().fit(scores, Y)
    assert el.Corrector(mine=False, check_scores=False).fit(scores, Y).labels_


@pytest.mark.parametrize(("row_count", "noise"), [(3, 1), (10, 1), (30, 3), (100, 1.5), (2000, 5)])
def test_weak_scores_and_few_rows_pass(row_count, noise):
    for seed in range(20):
        _, labels, scores = make_problem(row_count, seed, noise)
        validate_scores(scores, to_label_matrix(labels))


@pytest.mark.parametrize("name", ["goemotions-zeroshot", "reuters-zeroshot", "yeast-network"])
def test_real_weak_models_pass_and_their_shuffled_rows_do_not(name):
    if not (path := DATA.parent / "scores" / f"{name}.npz").exists():
        pytest.skip("the benchmark's scores are not here")
    data = np.load(path)
    labels = to_label_matrix(data["Y_valid"])
    scores = pd.DataFrame(expit(data["logits_valid"]), columns=labels.names)
    validate_scores(scores, labels)
    with pytest.raises(el.EntailError, match="do not predict"):
        validate_scores(scores[::-1], labels)


def test_scores_of_a_models_own_training_rows_do_no_harm():
    (features, labels, _), (test_inputs, truth, _) = make_problem(400), make_problem(2000, seed=1)
    forest = RandomForestClassifier(40, random_state=0).fit(features, labels)
    with pytest.warns(el.EntailWarning, match="nearly perfect"):
        corrector = el.Corrector().fit(forest.predict_proba(features), labels)
    raw = np.column_stack([pair[:, 1] for pair in forest.predict_proba(test_inputs)])
    assert log_loss(truth, corrector.transform(raw)) < 1.03 * log_loss(truth, raw)


@pytest.mark.filterwarnings("ignore::entail_logic.EntailWarning")
def test_an_excellent_model_still_works():
    (_, labels, scores), (_, truth, test_inputs) = (
        make_problem(400, noise=0.12),
        make_problem(400, 1, noise=0.12),
    )
    corrector = el.Corrector().fit(scores, labels)
    assert ("cat", "pet") in corrector.rules_.entailments
    assert (corrector.predict(test_inputs) == truth).to_numpy().mean() > 0.98
    calibrated = el.Corrector(check_scores=False).fit(scores, labels).transform(test_inputs)
    assert log_loss(truth, calibrated) < log_loss(truth, test_inputs) / 2


def test_duplicate_rows_change_nothing():
    once = el.EntailClassifier(GaussianNB()).fit(X, Y)
    twice = el.EntailClassifier(GaussianNB()).fit(pd.concat([X, X]), pd.concat([Y, Y]))
    assert twice.rules_.text() == once.rules_.text()
    assert_allclose(twice.predict_proba(X), once.predict_proba(X))
    doubled = el.Corrector().fit(np.tile(P, (2, 1)), pd.concat([Y, Y]))
    assert doubled.rules_.text() == el.Corrector().fit(P, Y).rules_.text()


@pytest.mark.parametrize("model", [el.EntailClassifier(GaussianNB()), el.NaiveCredalClassifier()])
def test_classifiers_pair_labels_by_name_and_id(model):
    features, labels = X.set_axis(IDS), Y.set_axis(IDS)
    accuracy = (model.fit(X, Y).predict(X) == Y).all(axis=1).mean()
    assert model.fit(features, labels[::-1]).score(X, Y) == accuracy
    assert model.score(features, labels[::-1][LABELS[::-1]]) == accuracy
    assert model.score(X, [set(Y.columns[row == 1]) for row in Y.to_numpy()]) == accuracy
    with pytest.raises(el.EntailError, match='no column "dog"'):
        model.score(X, Y.drop(columns="dog"))


def test_labels_take_the_spelling_of_the_rules():
    corrector = el.Corrector(el.implies("Cat", "PET"), mine=False).fit(P, Y)
    assert corrector.rules_.entailments == [("Cat", "PET")]
    assert list(corrector.transform(P)) == LABELS


@pytest.mark.parametrize("shuffled_name", ["y", "sample_weight", "groups"])
@pytest.mark.parametrize(
    ("model", "inputs"), [(el.Corrector(), P), (el.EntailClassifier(GaussianNB()), X)]
)
def test_a_default_index_beside_a_permutation_of_it_is_refused(model, inputs, shuffled_name):
    arguments = {"y": Y, "sample_weight": 1 + Y["cat"], "groups": pd.Series(Y.index // 2)}
    arguments[shuffled_name] = arguments[shuffled_name].sample(frac=1, random_state=0)
    with pytest.raises(el.EntailError, match="by id or by position"):
        model.fit(inputs, **arguments)


def test_corrector_fits_on_top_k_lists_and_long_form():
    top_scores = P.where(P.rank(axis=1) > 2).set_axis(IDS).rename_axis(columns="label")
    long_form = top_scores.stack().dropna().rename("score").reset_index()
    lists = [
        rows[["label", "score"]].to_dict("records")
        for _, rows in long_form.groupby("id", sort=False)
    ]
    matrix = sparse.csr_array(top_scores.fillna(0))
    expected = el.Corrector().fit(matrix, Y).transform(P)
    for scores, labels in [(lists, Y), (long_form, Y.set_axis(IDS)[::-1])]:
        assert_allclose(el.Corrector().fit(scores, labels).transform(P), expected, atol=2e-3)
