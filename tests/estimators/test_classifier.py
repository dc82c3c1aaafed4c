import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import entail_logic as el
from entail_logic.estimators.base_models import create_base_estimator, fit_models, predict_models
from entail_logic.rules.constructors import implies
from tests.worlds import enumerate_worlds


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(520, 3)), columns=["sun", "wind", "noise"])
    heat = X["sun"] + rng.normal(0, 0.7, len(X))
    Y = pd.DataFrame({"hot": heat > 1, "warm": heat > 0, "cold": heat < -0.5})
    return X, Y.assign(windy=X["wind"] + rng.normal(size=len(X)) > 0)


@parametrize_with_checks(
    [el.EntailClassifier(DecisionTreeClassifier(max_depth=3, random_state=0), cv=2)],
    expected_failed_checks=lambda _: {
        "check_classifier_multioutput": "it expects a threshold of 0.5, and the fit tunes one"
    },
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", ["calibrated", "paper"])
def test_predictions_follow_the_rules_with_their_leaks(data, method):
    X, Y = data
    model = el.EntailClassifier(GaussianNB(), method=method).fit(X, Y)
    assert model.circuit_.leaks
    assert bool(model.rules_.weights.calibration) == (method == "calibrated")
    inputs = predict_models(model.estimators_, X[:20]).to_numpy()
    expected = el.compile(model.rules_).correct(pd.DataFrame(inputs, columns=[*model.estimators_]))
    assert model.predict_proba(X[:20]) == pytest.approx(expected[model.labels_].to_numpy())
    if method == "paper":
        assert expected.to_numpy() == pytest.approx(enumerate_worlds(model.rules_, inputs)[0])
    assert model.base_proba(X[:20]) == pytest.approx(inputs[:, :4])
    hot, warm, cold, _ = model.predict(X).T
    assert (hot <= warm).all()
    assert not (warm & cold).any()


@pytest.mark.parametrize(
    "estimator", [KNeighborsClassifier(1), RandomForestClassifier(50), RandomForestClassifier(5)]
)
def test_held_out_rows_are_never_trained_on(estimator):
    rng = np.random.default_rng(0)
    X, coin = rng.random((200, 3)), rng.random(200) < 0.5
    held_out = fit_models(create_base_estimator(estimator, 0), X, {"coin": coin}, cv=3).held_out[
        "coin"
    ]
    assert ((held_out > 0.5) == coin).mean() < 0.65


def test_the_default_forest_takes_sparse_features_and_is_reproducible(data):
    X, Y = sparse.csr_array(data[0][:80]), data[1][:80][["hot", "windy"]]
    first, second = (el.EntailClassifier(random_state=0, n_jobs=n).fit(X, Y) for n in (None, 2))
    assert first.predict_proba(X) == pytest.approx(second.predict_proba(X.toarray()))


def test_constant_and_nearly_constant_labels(data):
    X, Y = data
    Y = Y.assign(never=False, always=True, once=Y.index == 3)
    P = el.EntailClassifier(LogisticRegression()).fit(X, Y).predict_proba(X)
    assert P[:, 4:].mean(axis=0) == pytest.approx([0, 1, 0], abs=0.01)


def test_user_rule_takes_precedence_over_mined_rule(data):
    X, Y = data
    with pytest.warns(el.EntailWarning, match=f"Added {Y['hot'].sum()} labels"):
        model = el.EntailClassifier(GaussianNB(), implies("hot", "cold")).fit(X, Y)
    assert ("hot", "cold") in model.rules_.entailments
    assert not any({"hot", "cold"} <= members for members in model.rules_.exclusions)
    unmined = el.EntailClassifier(GaussianNB(), implies("hot", "warm"), mine=False).fit(X, Y)
    assert unmined.rules_.relations == implies("hot", "warm").relations


def test_edited_rules_are_refitted_without_retraining(data):
    X, Y = data
    model = el.EntailClassifier(GaussianNB()).fit(X, Y)
    trained, before = dict(model.estimators_), model.predict_proba(X)
    assert model.set_rules(model.rules_).predict_proba(X) == pytest.approx(before, abs=0.03)
    model.set_rules(model.rules_._replace_logic(relations=()))
    assert model.estimators_ == trained
    assert not model.circuit_.leaks
    retrained = el.EntailClassifier(GaussianNB(), mine=False).fit(X, Y)
    assert model.predict_proba(X) == pytest.approx(retrained.predict_proba(X))


def test_classifier_works_in_model_selection_tools(data):
    X, Y = data
    pipeline = make_pipeline(StandardScaler(), el.EntailClassifier(GaussianNB(), cv=2))
    grid = {"entailclassifier__method": ["paper", "calibrated"]}
    assert GridSearchCV(pipeline, grid, scoring="f1_macro", cv=2).fit(X, Y).best_score_ > 0.6
    assert cross_val_score(pipeline, X, Y, scoring="average_precision", cv=2).min() > 0.7
    assert (
        cross_val_predict(pipeline, X, Y.astype(int), method="predict_proba", cv=2).shape == Y.shape
    )


def test_a_text_pipeline_with_sets_of_tags():
    texts = ["the cat purrs", "a dog barks", "stock prices fall"] * 20
    tags = [{"cat", "pet"}, {"dog", "pet"}, set()] * 20
    model = el.EntailClassifier(make_pipeline(CountVectorizer(), LogisticRegression()), cv=2)
    assert model.fit(texts, tags).labels_ == ["cat", "dog", "pet"]
    assert model.predict(["my dog barks"]).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"method": "magic"}, "method.*magic"),
        ({"method": "paper", "precision": 0.9}, "fits no thresholds"),
        ({"cv": 1}, "2 or more"),
        ({"estimator": LinearSVC()}, "gives no probabilities"),
        ({"rules": implies("hott", "warm")}, 'Did you mean "hot"'),
    ],
)
def test_invalid_parameters_are_named(data, parameters, message):
    with pytest.raises(el.EntailError, match=message):
        el.EntailClassifier(**parameters).fit(*data)
