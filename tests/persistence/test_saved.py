import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import entail_logic as el
from entail_logic.data.containers import to_array
from entail_logic.estimators.workflow import create_estimator
from entail_logic.io.datasets.loader import Features
from entail_logic.persistence import archive
from entail_logic.persistence.archive import export_rules
from entail_logic.persistence.portable import PortableClassifier
from entail_logic.persistence.prediction import Predictor
from entail_logic.rules.loader import parse_rules

X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["heat", "wet", "noise"])
Y = pd.DataFrame({"hot": X.heat > 0.8, "warm": X.heat > 0, "cold": X.heat < -0.5, "never": False})
P = (0.3 * Y + 0.7 * np.random.default_rng(1).random(Y.shape)).astype(float)
FOREST = RandomForestClassifier(3, max_depth=3, random_state=0)
HOT_IS_WARM = 'implies("hot", "warm").'


@pytest.fixture(scope="module")
def model():
    return el.EntailClassifier(FOREST, cv=2, random_state=np.random.RandomState(0)).fit(X, Y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.model"


def fit_paper_model(estimator, features=X):
    return el.EntailClassifier(estimator, method="paper").fit(features, Y[["hot", "warm"]])


def rewrite_member(path, member, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members[member] = change(members[member])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)


def set_manifest(path, **fields):
    rewrite_member(path, "model.json", lambda old: json.dumps(json.loads(old) | fields))


@pytest.mark.filterwarnings("error::entail_logic.EntailWarning")
def test_classifier_round_trip(model, path):
    el.save_model(model, path, keep_rows=True)
    loaded = el.load_model(path)
    assert vars(loaded).keys() == vars(model).keys()
    assert (loaded.predict_proba(X) == model.predict_proba(X)).all()
    assert loaded.held_out_.equals(model.held_out_)
    assert (loaded.training_labels_ != model.training_labels_).nnz == 0
    forests = loaded.estimators_["hot"], model.estimators_["hot"]
    assert (forests[0].feature_importances_ == forests[1].feature_importances_).all()
    assert (clone(loaded).fit(X, Y).predict_proba(X) == model.predict_proba(X)).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(PolynomialFeatures(), FOREST),
        GradientBoostingClassifier(n_estimators=2),
        HistGradientBoostingClassifier(max_iter=2),
        HistGradientBoostingClassifier(max_iter=2, early_stopping=True, scoring="roc_auc"),
        MLPClassifier(3, max_iter=2),
        CalibratedClassifierCV(LinearSVC(), cv=2),
    ],
)
def test_usual_estimators_need_no_trust(estimator, path):
    el.save_model(model := fit_paper_model(estimator), path)
    assert (el.load_model(path).predict_proba(X) == model.predict_proba(X)).all()


def test_a_classifier_of_two_classes_keeps_them(path):
    classes = Y.hot.map({True: "yes", False: "no"})
    el.save_model(model := el.EntailClassifier(FOREST, cv=2).fit(X, classes), path)
    assert el.load_model(path).predict(X).tolist() == model.predict(X).tolist()


def test_corrector_keeps_the_users_rules(path, tmp_path):
    user_rules = parse_rules(HOT_IS_WARM)
    el.save_model(corrector := el.Corrector(user_rules, kinds={"implies"}).fit(P, Y), path)
    loaded = el.load_model(path)
    assert loaded.transform(P).equals(corrector.transform(P))
    assert loaded.rules.relations == user_rules.relations
    with pytest.raises(el.EntailError, match="keeps no rows to fit on"):
        el.load_model(path, rules=user_rules)
    user_rules.save(tmp_path / "user.pl")
    el.save_model(el.Corrector(tmp_path / "user.pl").fit(P, Y), path)
    assert Path(el.load_model(path).rules) == tmp_path / "user.pl"


@pytest.mark.parametrize("labels", [Y, Y[["never"]], Y.hot.map({True: "yes", False: "no"})])
def test_credal_model_round_trip(labels, path):
    features = X.assign(wet=np.where(X.heat + X.wet > 0, "dry", "rain"))
    model = el.NaiveCredalClassifier(s=np.float64(8), select_features=False).fit(features, labels)
    el.save_model(model, path)
    loaded = el.load_model(path)
    assert vars(loaded).keys() == vars(model).keys()
    assert (loaded.predict_credal(features) == model.predict_credal(features)).all()
    assert (loaded.predict(features) == model.predict(features)).all()
    with pytest.raises(el.EntailError, match="has no rules"):
        export_rules(path, path.with_suffix(".pl"))


@pytest.mark.filterwarnings("error::entail_logic.EntailWarning")
def test_an_edit_refits_the_weights_wherever_it_is_made(model, path, monkeypatch):
    el.save_model(model, path, keep_rows=True)
    monkeypatch.setattr(RandomForestClassifier, "fit", lambda *_: pytest.fail("trained again"))
    export_rules(path, rule_file := path.with_suffix(".pl"))
    assert HOT_IS_WARM in rule_file.read_text()
    rule_file.write_text(rule_file.read_text().replace(HOT_IS_WARM, ""))
    reloaded = el.load_model(path, rules=rule_file)
    assert ("hot", "warm") not in reloaded.rules_.entailments
    assert reloaded.rules_.weights.calibration["hot"] != model.rules_.weights.calibration["hot"]
    expected = reloaded.predict_proba(X)

    rewrite_member(path, "rules.pl", lambda _: rule_file.read_text())
    assert el.load_model(path).predict_proba(X) == pytest.approx(expected)
    el.save_model(reloaded, path)
    assert el.load_model(path).predict_proba(X) == pytest.approx(expected)
    with pytest.raises(el.EntailError, match="edited by hand"):
        export_rules(path, rule_file)


def test_another_scikit_learn_must_give_the_same_numbers(model, path):
    el.save_model(model, path)
    set_manifest(path, scikit_learn="1.0.2")
    with pytest.warns(el.EntailWarning, match=f"1.0.2, and this is {sklearn.__version__}"):
        assert (el.load_model(path).predict_proba(X) == model.predict_proba(X)).all()

    def shift_array(old):
        np.save(new := io.BytesIO(), np.load(io.BytesIO(old)) + 1e-6)
        return new.getvalue()

    rewrite_member(path, "probe_answers.npy", shift_array)
    with pytest.raises(el.EntailError, match=r"Install scikit-learn==1\.0\.2"):
        el.load_model(path)


def test_a_model_for_text_cannot_be_probed_so_needs_its_own_scikit_learn(path):
    texts = np.where(Y.hot, "very hot", np.where(Y.warm, "mild", "chilly")).tolist()
    model = fit_paper_model(make_pipeline(CountVectorizer(), LogisticRegression()), texts)
    el.save_model(model, path)
    assert (el.load_model(path).predict_proba(texts) == model.predict_proba(texts)).all()
    set_manifest(path, scikit_learn="1.0.2")
    with pytest.raises(el.EntailError, match=r"Install scikit-learn==1\.0\.2"):
        el.load_model(path)


def test_other_types_must_be_named(path):
    with pytest.warns(el.EntailWarning, match="pass trusted=.*KDTree"):
        el.save_model(model := fit_paper_model(KNeighborsClassifier()), path)
    with pytest.raises(el.EntailError, match=r"KDTree.*trusted="):
        el.load_model(path)
    trusted = [
        "sklearn.metrics._dist_metrics.EuclideanDistance64",
        "sklearn.neighbors._kd_tree.KDTree",
    ]
    assert (el.load_model(path, trusted=trusted).predict(X) == model.predict(X)).all()


def test_what_cannot_be_loaded_is_not_saved_and_the_old_file_stays(path):
    path.write_text("old")
    model = fit_paper_model(make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression()))
    with pytest.raises(el.EntailError, match="cannot be stored safely"):
        el.save_model(model, path)
    for invalid_model, message in [
        (el.Corrector(), "not fitted"),
        (FOREST, "Cannot save a RandomForest"),
    ]:
        with pytest.raises(el.EntailError, match=message):
            el.save_model(invalid_model, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def get_first_tree_nodes(model):
    if isinstance(model, HistGradientBoostingClassifier):
        return model._predictors[0][0].nodes
    member = model[0, 0] if isinstance(model, GradientBoostingClassifier) else model[0]
    return member.tree_.__getstate__()["nodes"]


@pytest.mark.parametrize(
    ("estimator", "field", "value"),
    [
        (FOREST, "left_child", 10**6),
        (FOREST, "right_child", 0),
        (FOREST, "feature", 3),
        (GradientBoostingClassifier(n_estimators=1), "feature", -7),
        (HistGradientBoostingClassifier(max_iter=1), "right", 10**6),
        (HistGradientBoostingClassifier(max_iter=1), "feature_idx", 3),
        (HistGradientBoostingClassifier(max_iter=1), "is_categorical", 1),
    ],
)
def test_trees_with_invalid_indices_are_refused(estimator, field, value, path, monkeypatch):
    model = fit_paper_model(estimator)
    get_first_tree_nodes(model.estimators_["hot"])[field][0] = value
    monkeypatch.setattr("entail_logic.persistence.classifiers._predict_probes", lambda *_: None)
    el.save_model(model, path)
    with pytest.raises(el.EntailError, match=r"is damaged.*a tree"):
        el.load_model(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "Cannot read"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "not a saved model"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is truncated"),
        (lambda path: set_manifest(path, format=4), "format 4.*Upgrade"),
        (lambda path: set_manifest(path, kind="compile"), "unknown"),
        (lambda path: set_manifest(path, bins=[]), "is damaged"),
        (
            lambda path: rewrite_member(path, "values.npy", lambda _: pickle.dumps([1])),
            "is damaged",
        ),
        (lambda path: rewrite_member(path, "values.npy", lambda _: bytes(2**22)), "times its size"),
    ],
)
def test_invalid_files_are_named(damage, message, path, monkeypatch):
    monkeypatch.setattr(archive, "_ALWAYS_ALLOWED_BYTES", 2**20)
    el.save_model(el.NaiveCredalClassifier().fit(X, Y), path)
    damage(path)
    with pytest.raises(el.EntailError, match=message) as caught:
        el.load_model(path)
    assert str(path) in str(caught.value)


def iterate_members(path):
    """Every array and text in a model, those in the classifiers' user_rules archives included."""
    with zipfile.ZipFile(path) as file:
        for name in file.namelist():
            content = file.read(name)
            if name.endswith(".skops"):
                yield from iterate_members(io.BytesIO(content))
            else:
                yield np.load(io.BytesIO(content)) if name.endswith(".npy") else content


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(50, max_depth=2),
        make_pipeline(
            RandomForestClassifier(20, max_depth=2, oob_score=True, class_weight="balanced")
        ),
        LogisticRegression(),
    ],
)
@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
def test_nothing_is_saved_for_each_row_unless_asked(estimator, path):
    model = el.EntailClassifier(estimator, cv=2, random_state=0).fit(X[:197], Y[:197])
    for keep_rows in (False, True):
        el.save_model(model, path, keep_rows=keep_rows)
        assert any(197 in np.shape(member) for member in iterate_members(path)) == keep_rows


def test_a_credal_model_keeps_no_rare_text(path):
    senders = [f"user{row % 80}@example.org" if row % 4 else "newsletter" for row in range(len(X))]
    model = el.NaiveCredalClassifier(select_features=False).fit(X.assign(sender=senders), Y)
    el.save_model(model, path)
    assert not any(b"example.org" in bytes(member) for member in iterate_members(path))


@pytest.mark.filterwarnings("ignore::entail_logic.EntailWarning")
def test_without_its_rows_a_model_refits_on_the_data_or_follows_the_edit(path):
    noisy = X + np.random.default_rng(2).normal(0, 0.7, X.shape)
    hidden = Y.mask(np.random.default_rng(3).random(Y.shape) < 0.1)
    model = el.EntailClassifier(LogisticRegression()).fit(noisy, hidden)
    edited = model.rules_ + el.never(["cold"])
    el.save_model(model, path, keep_rows=True)
    expected = el.load_model(path, rules=edited).predict_proba(noisy)
    assert expected == pytest.approx(el.load_model(path).set_rules(edited).predict_proba(noisy))
    el.save_model(model, path)
    assert el.load_model(path).set_rules(edited, noisy, hidden).predict_proba(
        noisy
    ) == pytest.approx(expected)
    assert not el.load_model(path, rules=edited).predict_proba(noisy)[:, 2].any()
    with pytest.raises(el.EntailError, match="none to keep"):
        el.save_model(el.load_model(path), path, keep_rows=True)


@pytest.mark.parametrize("name", [None, "logistic", "boosting"])
def test_portable_classifiers_give_scikit_learns_numbers(name, path):
    with_missing = X.mask(np.random.default_rng(0).random(X.shape) < 0.2)
    estimator = create_estimator(name, with_missing.to_numpy(), 0)
    if name == "boosting":
        estimator[-1].max_iter = 5
    model = el.EntailClassifier(estimator, method="paper")
    el.save_model(model.fit(with_missing, Y[["hot", "warm", "never"]]), path)
    predictor = Predictor(path)
    assert predictor.model is None
    for new in (with_missing[::-1].to_numpy() * 0.9, sparse.csr_matrix(X.clip(0))):
        expected = model.predict_proba(pd.DataFrame(to_array(new), columns=X.columns))
        table = predictor.predict_table(Features(new, tuple(X), None))
        assert table.to_numpy() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("column", "value"), [(0, 3), (1, -1), (2, 0), (2, 10**6)])
def test_portable_trees_with_invalid_indices_are_refused(model, path, column, value):
    def corrupt_link(old):
        (links := np.load(io.BytesIO(old)))[0, column] = value
        np.save(new := io.BytesIO(), links)
        return new.getvalue()

    el.save_model(model, path)
    rewrite_member(path, "portable/0/links.npy", corrupt_link)
    with pytest.raises(el.EntailError, match=r"is damaged.*a tree"):
        Predictor(path)


@pytest.mark.parametrize(
    "estimator",
    [
        FOREST,
        DecisionTreeClassifier(max_depth=3),
        HistGradientBoostingClassifier(max_iter=3),
        make_pipeline(StandardScaler(), FOREST),
        make_pipeline(SimpleImputer(), StandardScaler(with_std=False), LogisticRegression()),
        make_pipeline(
            SimpleImputer(), StandardScaler(), GradientBoostingClassifier(n_estimators=3)
        ),
    ],
)
@pytest.mark.parametrize("has_arrays", [True, False])
def test_classifiers_that_cannot_be_rebuilt_predict_from_arrays(
    estimator, has_arrays, path, monkeypatch
):
    with_missing = X.mask(np.random.default_rng(0).random(X.shape) < 0.2)
    el.save_model(model := fit_paper_model(estimator, with_missing), path)
    set_manifest(path, scikit_learn="1.0.2")
    if not has_arrays:  # as in format 1
        rewrite_member(path, "model.json", lambda old: old.replace(b'"portable"', b'"unused"'))
    monkeypatch.setattr("entail_logic.persistence.classifiers.unpack_model", None)
    loaded = el.load_model(path)
    assert isinstance(loaded.estimators_["hot"], PortableClassifier)
    expected = model.predict_proba(with_missing)
    assert loaded.predict_proba(with_missing) == pytest.approx(expected, abs=1e-9)
    with pytest.raises(el.EntailError, match="must have 3 features"):
        loaded.estimators_["hot"].predict_proba(np.zeros((1, 2)))


@pytest.mark.parametrize(
    "estimator",
    [
        HistGradientBoostingClassifier(max_iter=3, categorical_features=[2]),
        RandomForestClassifier(3, categorical_features=[2]),
        GradientBoostingClassifier(n_estimators=3, loss="exponential"),
        make_pipeline(SimpleImputer(missing_values=1), FOREST),
        make_pipeline(StandardScaler(), SimpleImputer(), FOREST),
    ],
)
@pytest.mark.filterwarnings("ignore:To load this model")
def test_classifiers_with_no_exact_portable_form_get_none(estimator, path):
    el.save_model(fit_paper_model(estimator, X.assign(noise=(X.heat > 0) * 2 + (X.wet > 0))), path)
    assert "portable" not in json.loads(zipfile.Path(path, "model.json").read_text())


def test_a_trained_estimator_parameter_is_saved_without_its_state(path):
    el.save_model(fit_paper_model(clone(FOREST).fit(X, Y["hot"])), path)
    assert not hasattr(el.load_model(path).estimator, "estimators_")
