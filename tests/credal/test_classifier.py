import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from entail_logic import EntailError, NaiveCredalClassifier, evaluate_credal
from entail_logic.credal.features import JointCounts, encode_features, fit_bins, select_features


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((200, 3)) < 0.4, columns=["sea", "sky", "night"]).astype(int)
    values = Y.to_numpy().repeat(2, axis=1) + rng.normal(0, 0.6, (200, 6))
    values[rng.random(values.shape) < 0.3] = 0
    values[rng.random(values.shape) < 0.05] = np.nan
    return pd.DataFrame(values, columns=list("abcdef")), Y


@parametrize_with_checks([NaiveCredalClassifier()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_grid_search(data):
    search = GridSearchCV(NaiveCredalClassifier(), {"bins": [2, 4]}, scoring="f1_micro", cv=3)
    assert search.fit(*data).best_score_ > 0.55  # chance gives 0.4


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        sparse.csr_matrix,
        sparse.coo_array,
        pl.from_pandas,
        lambda X: X.to_numpy().tolist(),
        lambda X: X.astype("Float64"),
        lambda X: X.astype(object).where(X.notna(), None),
        lambda X: X.astype(pd.SparseDtype(float, 0)),
    ],
)
def test_every_kind_of_table_gives_the_same_decisions(data, convert):
    X, Y = data
    expected = NaiveCredalClassifier().fit(X, Y).predict_credal(X)
    assert set(expected.ravel()) == {-1, 0, 1}
    model = NaiveCredalClassifier().fit(convert(X), sparse.csr_array(Y))
    assert (model.predict_credal(convert(X)) == expected).all()


def test_named_features_are_matched_by_name(data):
    X, Y = data
    model = NaiveCredalClassifier().fit(X, Y)
    assert (model.predict(X.iloc[:, ::-1].assign(id="x")) == model.predict(X)).all()
    with pytest.raises(EntailError, match='trained with "c"'):
        model.predict(X.drop(columns="c"))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_nominal_values_are_not_binned_and_unseen_ones_are_missing(dtype):
    colors = pd.DataFrame({"color": list("abcdefgh") * 8 + [None]}, dtype=dtype)
    Y = colors.isin(list("aceg")).astype(int)
    model = NaiveCredalClassifier().fit(colors, Y)
    new = pd.DataFrame({"color": ["h", "c", "unseen", None]})
    assert model.predict_credal(new)[:, 0].tolist() == [0, 1, -1, -1]


def test_whole_number_categories_match_when_read_back_as_floats():
    codes = pd.DataFrame({"code": pd.Categorical([1, 2, 3, 4, 5, 6] * 6)})
    model = NaiveCredalClassifier().fit(codes, codes.isin([2, 5]))
    assert model.predict(pd.DataFrame({"code": [2.0, 3.0, 5.0]}))[:, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (np.arange(-40, 60), [25, 25, 25, 25]),
        ([0] * 99 + [1], [1, 99]),
        ([0] + [1] * 99, [1, 99]),
        ([1, 2, 3, 4] + [9] * 96, [4, 96]),
    ],
)
def test_bins_have_equal_frequency_and_separate_rare_values(values, sizes):
    X = np.array(values, float)[:, None]
    assert sorted(np.bincount(encode_features(X, fit_bins(X, 4)).toarray()[:, 0])) == sizes


@pytest.mark.parametrize("density", [0.02, 0.6])  # a sparse matrix, and bit sets
def test_selection_matches_a_reference_greedy_search(density):
    rng = np.random.default_rng(1)
    codes = (rng.random((700, 9)) < density) * rng.integers(1, 3, (700, 9))
    codes[:, 1] = np.where(rng.random(700) < 0.9, codes[:, 0], 0)
    codes[:, 8] = (codes[:, 0] == 1) | (codes[:, 2] == 2) | (codes[:, 5] == 1)

    def compute_uncertainty(a, b):
        entropy_sum = entropy(np.bincount(codes[:, a])) + entropy(np.bincount(codes[:, b]))
        return 2 * mutual_info_score(codes[:, a], codes[:, b]) / entropy_sum

    table = np.array([[compute_uncertainty(a, b) for b in range(9)] for a in range(9)])

    def compute_merit(subset):
        return table[8, subset].sum() / np.sqrt(table[np.ix_(subset, subset)].sum())

    expected = [table[8, :8].argmax()]
    while True:
        extensions = ([*expected, feature] for feature in range(8) if feature not in expected)
        best = max(extensions, key=compute_merit)
        if compute_merit(best) <= compute_merit(expected):
            break
        expected = best
    counts = JointCounts(sparse.csc_array(codes), [3] * 8 + [2])
    assert len(expected) > 1
    assert select_features(counts, 8, range(8, 9)) == sorted(expected)


def test_super_class_has_the_most_mutual_information(data):
    X, Y = data
    assert NaiveCredalClassifier().fit(X, Y.assign(any=Y.max(axis=1))).super_class_ == "any"
    assert NaiveCredalClassifier().fit(X, Y[["sky", "sea"]]).super_class_ == "sky"
    assert NaiveCredalClassifier(super_class="night").fit(X, Y).super_class_ == "night"


def test_constant_labels_are_predicted_and_change_nothing_else(data):
    X, Y = data
    expected = NaiveCredalClassifier().fit(X, Y).predict_credal(X)
    padded = Y.assign(never=0, always=1)[["never", *Y, "always"]]
    actual = NaiveCredalClassifier().fit(X, padded).predict_credal(X)
    assert (actual == np.c_[np.zeros(200), expected, np.ones(200)]).all()
    constant_model = NaiveCredalClassifier().fit(X, padded[["never", "always"]])
    assert (constant_model.predict_credal(X) == [0, 1]).all()


def test_without_a_useful_feature_the_labels_frequencies_decide():
    Y = [[1, 0]] * 9 + [[0, 1]]
    model = NaiveCredalClassifier().fit(np.ones((10, 2)), Y)
    assert model.predict_credal([[5, 5]]).tolist() == model.predict([[5, 5]]).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"s": 0}, "s= must be a number above 0"),
        ({"idm": "both"}, "idm= must be"),
        ({"eps": 2}, "eps= must be"),
        ({"bins": 1}, "bins= must be"),
        ({"super_class": "Sky"}, 'Did you mean "sky"'),
        ({"super_class": 3}, "not the name or position"),
    ],
)
def test_invalid_parameters_are_rejected(data, parameters, message):
    with pytest.raises(EntailError, match=message):
        NaiveCredalClassifier(**parameters).fit(*data)


def test_error_names_the_invalid_cell(data):
    X, Y = data
    model = NaiveCredalClassifier(select_features=False).fit(X, Y)
    for value, message in [(np.inf, "is infinite"), ("high", 'is "high"')]:
        changed = X.astype(object)
        changed.loc[7, "b"] = value
        with pytest.raises(EntailError, match=f'row 7, column "b" {message}'):
            model.predict(changed)
    with pytest.raises(EntailError, match="199 rows of the labels for 200 rows"):
        model.fit(X, Y[1:])


def test_unknown_labels_are_excluded_from_each_table():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(300, 1))
    Y = np.where(rng.random((300, 3)) < 0.3, np.nan, rng.random((300, 3)) < 0.2 + 0.6 * X)
    model = NaiveCredalClassifier(super_class=0, select_features=False).fit(X, Y)
    for a, b in np.ndindex(2, 2):
        assert model.counts_.root[a] == (Y[:, 0] == a).sum()
        assert model.counts_.pairs[a, 1, b] == ((Y[:, 0] == a) & (Y[:, 2] == b)).sum()
        assert model.counts_.values[a, 1, b] == ((X[:, 0] == a) & (Y[:, 1] == b)).sum()
    assert model.predict_credal([[0], [1]]).tolist() == [[0, 0, 0], [1, 1, 1]]
    assert evaluate_credal(X, Y, folds=3).pooled["accuracy_decided"] == pytest.approx(0.8, abs=0.05)
