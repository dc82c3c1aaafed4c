"""Released model files, which every later release must read. Add fixtures; never replace them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose
from sklearn.base import clone

import entail_logic as el
from entail_logic.persistence.archive import export_rules
from entail_logic.persistence.portable import PortableClassifier
from tests.persistence.test_saved import set_manifest

FIXTURES = Path(__file__).parents[1] / "fixtures"
DIRECTORIES = {1: FIXTURES, 2: FIXTURES / "format2", 3: FIXTURES / "format3" / "models"}
X = pd.DataFrame(json.loads((FIXTURES / "expected.json").read_text())["features"])
PHOTOS = pd.read_csv(Path(__file__).parents[2] / "examples/data/photos.csv")

pytestmark = pytest.mark.filterwarnings("ignore:.* was saved with scikit-learn")


@pytest.fixture(params=DIRECTORIES, ids="format{}".format)
def directory(request):
    return DIRECTORIES[request.param]


@pytest.fixture
def expected(directory):
    return json.loads((directory / "expected.json").read_text())


def test_credal_model_gives_its_stored_decisions(directory, expected):
    assert (
        el.load_model(directory / "credal.model").predict_credal(X).tolist() == expected["credal"]
    )


@pytest.mark.filterwarnings("error::entail_logic.EntailWarning")
def test_corrector_and_its_rule_file_give_their_stored_numbers(directory, expected):
    P = pd.DataFrame(expected["probabilities"])
    corrector = el.load_model(directory / "corrector.model")
    circuit = el.compile(directory / "fitted.pl")
    for corrected in (corrector.transform(P), circuit.correct(P)):
        assert_allclose(corrected, expected["corrector"], rtol=0, atol=1e-9)
    if directory != DIRECTORIES[1]:  # format 1 has no thresholds
        assert not el.load_rules(directory / "fitted.pl")._is_edited_since_fit
        for decisions in (corrector.predict(P), circuit.decide(P)):
            assert decisions.to_numpy().tolist() == expected["decisions"]


def test_classifier_gives_its_stored_numbers(directory, expected, cli, tmp_path):
    path = directory / "classifier.model"
    assert_allclose(el.load_model(path).predict_proba(X), expected["classifier"], 0, 1e-9)
    X.to_csv(tmp_path / "features.csv", index=False)
    assert cli("predict", path, tmp_path / "features.csv", "-o", tmp_path / "out.csv").code == 0
    assert_allclose(pd.read_csv(tmp_path / "out.csv"), expected["classifier"], 0, 1e-9)


def test_classifier_gives_its_stored_numbers_if_no_class_can_be_rebuilt(
    directory, expected, tmp_path, monkeypatch
):
    def fail_to_load(*_, **__):
        raise TypeError("the constructor takes other arguments")

    path = shutil.copy(directory / "classifier.model", tmp_path)
    set_manifest(path, scikit_learn="1.0.2")
    with monkeypatch.context() as patch:
        patch.setattr(skops.io, "loads", fail_to_load)
        model = el.load_model(path)
    assert isinstance(model.estimators_["water"], PortableClassifier)
    el.save_model(model, path)
    for loaded in (model, el.load_model(path)):
        assert_allclose(loaded.predict_proba(X), expected["classifier"], 0, 1e-9)
        with pytest.raises(el.EntailError, match="cannot rebuild this model's estimator"):
            clone(loaded).fit(PHOTOS[X.columns], PHOTOS[loaded.labels_])


@pytest.mark.parametrize("kind", ["classifier", "corrector", "credal"])
def test_repr_get_params_and_clone_work(directory, kind):
    model = el.load_model(directory / f"{kind}.model")
    assert repr(model).startswith(type(model).__name__)
    assert repr(clone(model)) == repr(model)
    assert clone(model).get_params().keys() == model.get_params().keys()
    for classifier in getattr(model, "estimators_", {}).values():
        assert type(classifier).__name__ in repr(classifier)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of the stored estimator's old parameters
def test_classifier_can_be_trained_again(directory, expected):
    model = el.load_model(directory / "classifier.model")
    retrained = clone(model).fit(PHOTOS[X.columns], PHOTOS[model.labels_])
    assert np.abs(retrained.predict_proba(X) - expected["classifier"]).mean() < 0.1


def test_classifier_exports_its_rules(directory, tmp_path):
    export_rules(directory / "classifier.model", tmp_path / "rules.pl")
    rules = el.load_rules(tmp_path / "rules.pl")
    assert rules.entailments == [("river", "water"), ("sea", "water")]
    assert set(rules.weights.calibration) >= {"water", "river", "sea"}


def test_format_1_classifier_refits_on_its_stored_rows(tmp_path):
    model = el.load_model(FIXTURES / "classifier.model")
    rules = model.rules_
    model.set_rules(rules._replace_logic(relations=rules.relations[1:]))
    assert model.report_.rows == len(model.held_out_)
    assert not model.rules_.weights.thresholds
    el.save_model(model, tmp_path / "new.model")
    assert_allclose(el.load_model(tmp_path / "new.model").predict_proba(X), model.predict_proba(X))
