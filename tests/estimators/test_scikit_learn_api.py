"""`set_output`, metadata routing, parameter searches and splitters behave as in scikit-learn."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit, cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import StandardScaler

import entail_logic as el
from entail_logic.estimators import base
from tests.estimators.test_alignment import IDS, LABELS, P, X, Y

WEIGHTS = 1.0 + 4 * Y["indoor"].to_numpy()


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.parametrize("to_input", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("fit_has_ids", [False, True])
@pytest.mark.parametrize("input_has_ids", [False, True])
def test_set_output_matches_columns_by_name(container, to_input, fit_has_ids, input_has_ids):
    with_ids = P.assign(id=IDS)
    corrector = el.Corrector(el.implies("cat", "pet"), mine=False)
    expected = corrector.fit(with_ids if fit_has_ids else P, Y).transform(P)
    scores = (with_ids if input_has_ids else P).iloc[:, ::-1]
    actual = corrector.set_output(transform=container).transform(to_input(scores))
    assert isinstance(actual, pd.DataFrame if container == "pandas" else pl.DataFrame)
    assert list(actual.columns) == list(scores.columns[::-1])
    assert_allclose(actual[LABELS].to_numpy(), expected)
    if input_has_ids:
        assert list(actual["id"]) == list(IDS)


def test_set_output_applies_globally_and_in_clones_and_unions():
    corrector = el.Corrector(mine=False).fit(P, Y)
    expected, reordered = corrector.transform(P), P[LABELS[::-1]]
    with config_context(transform_output="pandas"):
        for scores in (reordered, P.to_numpy(), P.to_dict("records")):
            pd.testing.assert_frame_equal(corrector.transform(scores), expected)
        for scores in (sparse.csr_array(P), [[{"label": "cat", "score": 0.9}]]):
            with pytest.raises(el.EntailError, match="Sparse or top-k"):
                corrector.transform(scores)
    union = FeatureUnion([("rules", corrector)]).set_output(transform="pandas")
    actual = clone(union).fit(P, Y).transform(reordered)
    pd.testing.assert_frame_equal(actual, expected.add_prefix("rules__"))


def fit_base_scores(estimator, **metadata):
    model = el.EntailClassifier(estimator, mine=False, cv=2, random_state=0)
    return model.fit(X, Y, **metadata).base_proba(X)


def test_metadata_routing_passes_weights_to_the_steps_that_request_them():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    weighted = fit_base_scores(pipeline, sample_weight=WEIGHTS)
    unscaled = fit_base_scores(LogisticRegression(), sample_weight=WEIGHTS)
    with config_context(enable_metadata_routing=True):
        pipeline[0].set_fit_request(sample_weight=False)
        pipeline[1].set_fit_request(sample_weight=True)
        assert_allclose(fit_base_scores(pipeline, sample_weight=WEIGHTS), weighted)
        assert_allclose(fit_base_scores(LogisticRegression(), sample_weight=WEIGHTS), unscaled)
        declining = LogisticRegression().set_fit_request(sample_weight=False)
        assert_allclose(
            fit_base_scores(declining, sample_weight=WEIGHTS), fit_base_scores(declining)
        )


def test_metadata_routing_reaches_both_estimators_from_outside():
    with config_context(enable_metadata_routing=True):
        corrector = el.Corrector(mine=False).set_fit_request(sample_weight=True)
        expected = clone(corrector).fit(P, Y, sample_weight=WEIGHTS).transform(P)
        assert_allclose(
            make_pipeline(corrector).fit_transform(P, Y, sample_weight=WEIGHTS), expected
        )
        model = el.EntailClassifier(LogisticRegression(), mine=False, cv=2)
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        result = cross_validate(model, X, Y, cv=2, params={"sample_weight": WEIGHTS})
    assert result["test_score"].min() > 0.2


@pytest.mark.filterwarnings("ignore:The scoring")
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_parameter_search_takes_weights_and_groups(in_pipeline):
    estimator, grid = LogisticRegression(), {"max_iter": [100]}
    if in_pipeline:
        estimator, grid = make_pipeline(estimator), {"logisticregression__max_iter": [100]}
    metadata = {"sample_weight": WEIGHTS, "groups": np.arange(len(Y)) // 5}
    search = GridSearchCV(estimator, grid, cv=GroupKFold(2))
    assert_allclose(fit_base_scores(search, **metadata), fit_base_scores(estimator, **metadata))


def test_a_parameter_search_decides_whether_there_are_probabilities():
    search = GridSearchCV(SGDClassifier(), {"loss": ["log_loss"]}, cv=2)
    assert_allclose(fit_base_scores(search), fit_base_scores(SGDClassifier(loss="log_loss")))
    with pytest.raises(el.EntailError, match="gives no probabilities"):
        fit_base_scores(GridSearchCV(SGDClassifier(), {"loss": ["hinge"]}, cv=2))
    unweighted_search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [3]})
    with pytest.raises(el.EntailError, match="KNeighborsClassifier takes no sample_weight"):
        fit_base_scores(unweighted_search, sample_weight=WEIGHTS)


def test_corrector_uses_the_training_sets_of_a_splitter(monkeypatch):
    calls, fit_rules = [], base.fit_rules

    def record_folds(*arguments, folds, **keywords):
        calls.append(folds)
        return fit_rules(*arguments, folds=folds, **keywords)

    monkeypatch.setattr(base, "fit_rules", record_folds)
    el.Corrector(cv=TimeSeriesSplit(3)).fit(P, Y)
    np.testing.assert_equal(calls, [list(TimeSeriesSplit(3).split(P))])


def test_classifier_never_trains_on_later_rows_under_a_time_series_split():
    time = np.arange(120.0)[:, None]
    is_late = np.column_stack([time[:, 0] >= 100, time[:, 0] % 7 == 0])
    is_late[0, 0] = True
    model = el.EntailClassifier(KNeighborsClassifier(1), mine=False, cv=TimeSeriesSplit(3))
    assert not model.fit(time, is_late).held_out_["0"].any()
