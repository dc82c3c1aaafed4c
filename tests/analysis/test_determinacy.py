import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import entail_logic as el


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((60, 2)) < 0.4, columns=["$5 <b>$", "sky"]).assign(never=False)
    return Y.to_numpy() + rng.normal(0, 0.7, Y.shape), Y


def test_statistics_match_a_reference_loop(data):
    X, Y = data
    model = el.NaiveCredalClassifier(s=3)
    is_decided, is_correct = np.zeros((2, *Y.shape), bool)
    for train, test in KFold(4, shuffle=True, random_state=0).split(X):
        model.fit(X[train], Y.iloc[train])
        is_decided[test] = model.predict_credal(X[test]) != -1
        is_correct[test] = model.predict(X[test]) == Y.iloc[test]
    result = el.evaluate_credal(X, Y, estimator=model, folds=4)
    for actual, cells in [(result.per_label.loc["sky"], np.s_[:, 1]), (result.pooled, np.s_[:])]:
        decided_cells, correct_cells = is_decided[cells], is_correct[cells]
        expected = [
            decided_cells.mean(),
            correct_cells[decided_cells].mean(),
            correct_cells[~decided_cells].mean(),
            (~decided_cells).sum(),
        ]
        assert actual.tolist() == pytest.approx(expected)
    assert np.isnan(result.per_label.loc["never", "accuracy_undecided"])
    assert str(result).splitlines()[3].split() == ["never", "1.000", "1.000", "-", "0"]


def test_plot_shows_names_as_they_are(data, tmp_path):
    result = el.evaluate_credal(*data, folds=2)
    result.plot(tmp_path / "plot.svg")
    assert "$5 &lt;b&gt;$" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(el.EntailError, match=r"End the name in \.png"):
        result.plot(tmp_path / "plot.txt")


def test_too_many_folds(data):
    with pytest.raises(el.EntailError, match=r"number of rows \(60\), got 61"):
        el.evaluate_credal(*data, folds=61)


@pytest.mark.parametrize(
    ("name", "expected"), [("emotions", [0.960, 0.775, 0.606]), ("scene", [0.961, 0.846, 0.350])]
)
def test_pooled_expected_on_public_data(data_directory, name, expected):
    dataset = el.load_dataset(sorted((data_directory / name).glob("*.arff.gz"), reverse=True))
    pooled = el.evaluate_credal(dataset.X, dataset.Y).pooled
    assert pooled.tolist()[:3] == pytest.approx(expected, abs=0.03)
