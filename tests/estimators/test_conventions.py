"""What both estimators take beside scores and labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, StratifiedKFold, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_checks

import entail_logic as el
from entail_logic.analysis.metrics import log_loss
from entail_logic.data.scores import SparseScores
from tests.estimators.test_alignment import LABELS, P, X, Y, make_problem

TAXONOMY = el.hierarchy({"cat": "pet", "kitten": "cat", "dog": "pet", "pet": "animal"})


class NumericCorrector(el.Corrector):
    """Maps the checks' features into (0, 1), and repeats y's class for each column."""

    def fit(self, X, y, sample_weight=None):
        if y is not None:
            classes = np.asarray(y).reshape(len(np.asarray(y)), -1)[:, :1]
            y = np.repeat(classes == classes[:1], np.shape(to_unit_interval(X))[-1], axis=1)
        return super().fit(to_unit_interval(X), y, sample_weight=sample_weight)

    def transform(self, X):
        return super().transform(to_unit_interval(X))

    def predict(self, X):
        return super().predict(to_unit_interval(X))


def to_unit_interval(X):
    if sparse.issparse(X):
        X = X.toarray()
    X = X if hasattr(X, "columns") else np.asarray(X)
    return np.tanh(X.astype(float) / 100) / 2 + 0.5 + 0 * X.astype(float)


EXPECTED_FAILURES = {
    "check_complex_data": "the mapping drops the imaginary part before the estimator sees it",
    "check_estimators_empty_data_messages": "it is refused, but in terms of labels",
    "check_estimator_sparse_array": "it expects one column of predictions",
    "check_estimator_sparse_matrix": "likewise",
    "check_fit2d_predict1d": "a vector is one row",
    "check_sample_weight_equivalence_on_dense_data": "weights are relative, and add no evidence",
    "check_sample_weight_equivalence_on_sparse_data": "likewise",
}


@pytest.mark.filterwarnings("ignore:Casting complex")
@estimator_checks.parametrize_with_checks(
    [NumericCorrector(mine=False, check_scores=False)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_feature_names_and_the_choice_of_output():
    corrector = el.Corrector(mine=False).fit(X=P, y=Y)
    assert (corrector.n_features_in_, list(corrector.feature_names_in_)) == (4, LABELS)
    pipeline = make_pipeline(FunctionTransformer(np.asarray), el.Corrector(mine=False))
    pipeline[-1].set_output(transform="pandas")
    assert_allclose(pipeline.fit_transform(P, Y)[LABELS], corrector.transform(P))
    assert list(corrector.set_output(transform="polars").transform(P).columns) == LABELS


@pytest.mark.parametrize(
    ("model", "inputs", "method"),
    [
        (el.Corrector(mine=False), P, "transform"),
        (el.EntailClassifier(make_pipeline(StandardScaler(), GaussianNB())), X, "predict_proba"),
    ],
)
def test_sample_weights(model, inputs, method):
    def fit_and_query(*data, **weights):
        return np.asarray(getattr(model.fit(*data, **weights), method)(inputs))

    zero_weighted = fit_and_query(inputs, Y, sample_weight=np.arange(len(Y)) < 150)
    assert_allclose(zero_weighted, fit_and_query(inputs[:150], Y[:150]), atol=1e-9)
    indoors = fit_and_query(inputs, Y, sample_weight=1 + 4 * Y["indoor"])[:, 3].mean()
    assert indoors > fit_and_query(inputs, Y)[:, 3].mean() + 0.05


@pytest.mark.parametrize("cv", [4, GroupKFold(4)])
def test_a_group_is_never_split_between_folds(cv):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 3)
    features = rng.normal(size=(60, 3))[groups] + rng.normal(0, 1e-3, (180, 3))
    random_labels = (rng.random((60, 2)) < 0.5)[groups]
    model = el.EntailClassifier(KNeighborsClassifier(1), mine=False, cv=cv)
    assert (
        model.fit(features, random_labels, groups=groups).held_out_ == random_labels
    ).to_numpy().mean() < 0.7


@pytest.mark.parametrize(
    ("cv", "tested_count"), [(TimeSeriesSplit(3), 150), (StratifiedKFold(2), 200)]
)
def test_splitters(cv, tested_count):
    assert len(el.EntailClassifier(GaussianNB(), cv=cv).fit(X, Y).held_out_) == tested_count
    assert log_loss(Y, el.Corrector(cv=cv).fit(P, Y).transform(P)) < log_loss(Y, P)


def test_limits_reach_the_compiler(tmp_path, monkeypatch):
    el.save_model(el.Corrector().fit(P, Y), tmp_path / "saved.model")
    monkeypatch.setenv("ENTAIL_LOGIC_CACHE", str(tmp_path))
    tight_limits = el.Limits(max_size=1)
    with pytest.raises(el.LimitError):
        el.load_model(tmp_path / "saved.model", limits=tight_limits)
    with pytest.raises(el.LimitError):
        el.EntailClassifier(GaussianNB(), method="paper", limits=tight_limits).fit(X, Y)


def test_given_labels_are_kept_and_propagated():
    given = pd.DataFrame({"cat": np.where(np.arange(len(Y)) < 20, 1, np.nan)}, Y.index + 5)[::-1]
    corrector, model = el.Corrector().fit(P, Y), el.EntailClassifier(GaussianNB()).fit(X, Y)
    for query, inputs in [
        (corrector.transform, P),
        (corrector.predict, P),
        (model.predict_proba, X),
        (model.predict, X),
    ]:
        result = np.asarray(query(inputs.set_axis(Y.index + 5), given=given))
        assert_allclose(result[:20, :3], [[1, 0, 1]] * 20, atol=1e-9)
        assert_allclose(result[20:], np.asarray(query(inputs))[20:], atol=1e-9)


def test_the_decision_target_changes_the_decisions():
    (_, labels, scores), (_, truth, new) = (
        make_problem(1500, noise=1.5),
        make_problem(3000, 1, noise=1.5),
    )

    def compute_f1_and_precision(**target):
        decisions, true = (
            el.Corrector(**target).fit(scores, labels).predict(new).values,
            truth.values,
        )
        true_positives = (decisions & true).sum()
        return 2 * true_positives / (decisions.sum() + true.sum()), true_positives / decisions.sum()

    assert compute_f1_and_precision()[0] > compute_f1_and_precision(metric="exact")[0] + 0.01
    assert compute_f1_and_precision(precision=0.8)[1] == pytest.approx(0.8, abs=0.04)
    with pytest.raises(el.EntailError, match="macro_f1"):
        el.EntailClassifier(metric="auc").fit(X, Y)


def test_more_labels_add_true_rules_and_remove_false_ones():
    more_labels = make_problem(1000, seed=1)[1]
    assert ("cat", "pet") not in el.Corrector().fit(P[:12], Y[:12]).rules_.entailments
    assert ("cat", "pet") in el.Corrector().fit(P[:12], Y[:12], more_labels).rules_.entailments
    more_labels.loc[:20, ["cat", "pet"]] = 1, 0
    tags = [set(more_labels.columns[row == 1]) for row in more_labels.to_numpy()]
    assert ("cat", "pet") in el.Corrector().fit(P, Y).rules_.entailments
    assert ("cat", "pet") not in el.Corrector().fit(P, Y, Y_train=tags).rules_.entailments


@pytest.mark.parametrize("base", [None, LogisticRegression()])
def test_unknown_labels_are_not_read_as_negative(base):
    features, labels, _ = make_problem(300)
    hidden = labels.mask(np.random.default_rng(0).random(labels.shape) < 0.4)
    model = el.EntailClassifier(base, mine=False, random_state=0).fit(features, hidden)
    assert_allclose(model.predict_proba(X).mean(axis=0), Y.mean(), atol=0.08)


def list_specific_terms(labels):
    """Only the most specific terms, of which one has no score."""
    return [
        {"kitten" if row % 2 else "cat"} if cat else {"dog"} if dog else {"pet"} if pet else set()
        for row, (cat, dog, pet, _) in enumerate(labels.to_numpy())
    ]


def test_labels_that_list_only_the_most_specific_terms_are_closed_upwards():
    scores = P[LABELS[:3]].assign(animal=P["pet"])
    whole = el.Corrector(TAXONOMY).fit(scores, Y[LABELS[:3]].assign(animal=Y["pet"]))
    added = Y["pet"].sum() + Y["cat"].sum() + Y["dog"].sum() + Y["cat"][1::2].sum()
    with pytest.warns(el.EntailWarning, match=f"Added {added} labels"):
        closed = el.Corrector(TAXONOMY).fit(scores, list_specific_terms(Y))
    assert_allclose(closed.transform(scores), whole.transform(scores), atol=2e-3)


def test_a_scored_term_with_no_labels_is_unknown_and_not_false():
    corrector = el.Corrector(TAXONOMY, mine=False).fit(P, Y.drop(columns="dog"))
    corrected = corrector.transform(P)
    assert corrected["dog"].mean() > 0.2
    assert (corrected["dog"] <= corrected["pet"]).all()


@pytest.mark.filterwarnings("ignore:Added")
def test_top_scores_under_a_larger_ontology_stay_sparse():
    top = P[LABELS[:3]].where(P[LABELS[:3]].rank(axis=1) > 1, 0)
    scores = SparseScores(tuple(LABELS[:3]), sparse.csr_array(top), P.index)
    corrector = el.Corrector(TAXONOMY).fit(scores, list_specific_terms(Y))
    result = corrector.transform(scores)
    corrected = pd.DataFrame(result.to_dense(), columns=result.names)
    assert (corrected["animal"] >= corrected["pet"]).all()
    assert corrected["cat"].isna().equals(top["cat"] == 0)
    assert log_loss(Y[["pet"]], corrected[["pet"]]) < log_loss(Y[["pet"]], P[["pet"]])
    new = SparseScores(("kitten",), sparse.csr_array([[0.9]]), pd.RangeIndex(1))
    assert set(corrector.transform(new).names) == {"kitten", "cat", "pet", "animal"}
