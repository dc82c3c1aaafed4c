"""The multilabel naive credal classifier, as a scikit-learn estimator."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from entail_logic.credal.features import (
    MAX_BINS,
    Bins,
    FeatureTable,
    JointCounts,
    encode_features,
    find_most_informative,
    fit_bins,
    get_feature_names,
    read_features,
    select_features,
)
from entail_logic.credal.network import CountTables, DominanceTest, compute_most_probable
from entail_logic.data.features import align_labels, compute_exact_match, read_targets
from entail_logic.data.labels import LabelMatrix
from entail_logic.utils.errors import EntailError, ParameterError, format_names, format_suggestion

# A label's states are 0, 1 and unknown. Like a feature's "missing", unknown is the last state.
_UNKNOWN_STATE = 2
_LABEL_STATE_COUNT = 3


class NaiveCredalClassifier(MultiOutputMixin, ClassifierMixin, BaseEstimator):
    """Classify each label as active, inactive or, where the prior would decide it, undecided.

    Features may be numeric, nominal, sparse or missing, and labels may be unknown. There is no
    `predict_proba`: the model counts each feature once per label, so its probabilities are
    overconfident even where its decisions are accurate.

    Parameters
    ----------
    s : float, default 1.0
        The strength of the prior, in rows. A higher value leaves more labels undecided.
    idm : {"global", "local"}, default "global"
        The imprecise Dirichlet model: one prior over the whole network, or one per row of each
        conditional probability table. "local" leaves more labels undecided.
    eps : float, default 0.0
        The fraction of the prior, from 0 to 1, that is uniform. A small value keeps feature values
        that were never seen with a label from leaving it undecided. 1 gives the precise model.
    bins : int, default 4
        The number of equal-frequency bins for each numeric feature, from 2 to 1,000.
    select_features : bool, default True
        Whether to keep only the features that correlation-based feature selection picks.
    super_class : str or int, optional
        The name or index of the label that is the parent of all others. The default is the label
        with the most mutual information with the others.

    Attributes
    ----------
    labels_ : list of str
        The label names, in the order of the predicted columns.
    classes_ : ndarray
        The label indices or, if `y` was one column of two classes, those classes.
    super_class_ : str or None
        The name of the super-class. None if every label was constant.
    n_features_in_ : int
        The number of feature columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names. Defined only if all of them are strings.

    See Also
    --------
    evaluate_credal : Cross-validates the determinacy and accuracy of this classifier.

    Examples
    --------
    >>> X = [["sun"]] * 6 + [["rain"]] * 6 + [["fog"]] * 2
    >>> Y = [[1, 0]] * 6 + [[0, 1]] * 6 + [[1, 0], [0, 1]]
    >>> NaiveCredalClassifier().fit(X, Y).predict_credal([["sun"], ["fog"]]).tolist()
    [[1, 0], [-1, -1]]
    """

    labels_: list[str]
    multilabel_: bool  # false if y was one column of two classes, of which the second is "active"
    constants_: NDArray[np.int64]  # the prediction of each label that was constant in training
    order_: list[int]  # the indices of the other labels, with the super-class first
    features_: list[Bins]
    counts_: CountTables | None  # None if every label was constant

    def __init__(
        self,
        s: float = 1.0,
        idm: str = "global",
        eps: float = 0.0,
        bins: int = 4,
        select_features: bool = True,
        super_class: str | int | None = None,
    ) -> None:
        self.s = s
        self.idm = idm
        self.eps = eps
        self.bins = bins
        self.select_features = select_features
        self.super_class = super_class

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the bins, the selected features, the super-class and the counts.

        Parameters
        ----------
        X : table, array-like or sparse matrix of shape (n_rows, n_features)
            Numeric or nominal features. NaN or None is a missing value.
        y : table or array-like of shape (n_rows, n_labels), or sequence of sets of str
            The labels as 0/1, with NaN for unknown, or a set of tags for each row. One column of
            two classes gives a binary classifier.

        Returns
        -------
        NaiveCredalClassifier
            This estimator, fitted.

        Raises
        ------
        EntailError
            If a parameter or a cell is invalid, or the rows of `X` and `y` do not match.
        """
        self._validate_parameters()
        X = read_features(X)
        labels, classes = read_targets(y)
        labels = align_labels(X, labels)
        states = labels.by_column
        if labels.unknown is not None:
            states = (labels.matrix + _UNKNOWN_STATE * labels.unknown).tocsc()
        has_positive = np.diff(labels.by_column.indptr) > 0
        has_negative = np.diff(states.indptr) < X.shape[0]
        varying_labels = np.flatnonzero(has_positive & has_negative).tolist()
        super_class = self._resolve_super_class(labels, varying_labels)
        features = fit_bins(X, self.bins) if varying_labels else []

        self.labels_ = list(labels.names)
        self.multilabel_ = classes is None
        self.classes_ = np.arange(len(labels.names)) if classes is None else classes
        self.constants_ = (has_positive & ~has_negative).astype(np.int64)
        self.order_, self.features_, self.counts_ = [], [], None
        self.n_features_in_ = X.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if names := get_feature_names(X):
            self.feature_names_in_ = np.array(names, object)
        if varying_labels:
            codes = sparse.hstack([encode_features(X, features), states[:, varying_labels]], "csc")
            self._fit_network(codes, features, varying_labels, super_class)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable label set under the precise model, which always decides.

        Parameters
        ----------
        X : table, array-like or sparse matrix of shape (n_rows, n_features)
            The features. They are matched by name if both they and those of `fit` have names.

        Returns
        -------
        ndarray of shape (n_rows, n_labels)
            0 or 1, in the order of `labels_`. A binary classifier returns shape (n_rows,), with
            values from `classes_`.

        Raises
        ------
        EntailError
            If `X` lacks a feature of `fit`, or has an invalid cell.
        """
        codes = self._encode_features(X)
        predictions = np.tile(self.constants_, (codes.shape[0], 1))
        if self.counts_ is not None:
            counts = self.counts_.add_uniform_prior(self.s)
            predictions[:, self.order_] = compute_most_probable(counts, codes)
        return predictions if self.multilabel_ else self.classes_[predictions[:, 0]]

    def predict_credal(self, X: Any) -> NDArray[np.int64]:
        """Decide the labels that have the same state in all undominated label sets.

        Parameters
        ----------
        X : table, array-like or sparse matrix of shape (n_rows, n_features)
            The features, as in `predict`.

        Returns
        -------
        ndarray of int, of shape (n_rows, n_labels)
            1 if active, 0 if inactive, and -1 if undecided. A binary classifier returns shape
            (n_rows,), in which 1 stands for `classes_[1]`.

        Raises
        ------
        EntailError
            If `X` lacks a feature of `fit`, or has an invalid cell.
        """
        codes = self._encode_features(X)
        decisions = np.tile(self.constants_, (codes.shape[0], 1))
        if self.counts_ is not None:
            counts = self.counts_.add_uniform_prior(self.eps * self.s)
            is_local = self.idm == "local" or self.eps == 1
            test = DominanceTest(counts, (1 - self.eps) * self.s, is_local)
            decisions[:, self.order_] = test.decide_labels(codes)
        return decisions if self.multilabel_ else decisions[:, 0]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Compute the exact match ratio of `predict`.

        Parameters
        ----------
        X : table, array-like or sparse matrix of shape (n_rows, n_features)
            The features, as in `predict`.
        y : table or array-like of shape (n_rows, n_labels), or sequence of sets of str
            The true labels, as in `fit`.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row.

        Returns
        -------
        float
            The fraction of rows in which every known label is predicted correctly.
        """
        return compute_exact_match(self, X, y, sample_weight)

    @property
    def super_class_(self) -> str | None:
        """The name of the label that is the parent of all others."""
        return self.labels_[self.order_[0]] if self.order_ else None

    def _fit_network(
        self,
        codes: sparse.csc_array,
        features: list[Bins],
        varying_labels: list[int],
        super_class: int | None,
    ) -> None:
        """Set the structure and counts. `codes` has the `features`, then the `varying_labels`."""
        state_counts = [feature.size + 1 for feature in features]
        joint = JointCounts(codes, state_counts + [_LABEL_STATE_COUNT] * len(varying_labels))
        label_variables = range(len(features), codes.shape[1])
        if super_class is None:
            root = find_most_informative(joint, label_variables)
        else:
            root = varying_labels.index(super_class)
        children = [index for index in range(len(varying_labels)) if index != root]
        selected = list(range(len(features)))
        if self.select_features and features:
            selected = select_features(joint, len(features), label_variables)

        def count_known_states(label: int) -> NDArray[np.int64]:
            return joint.compute_table(label_variables[label])[:_UNKNOWN_STATE]

        # Each variable's last state is "missing", which is not part of the model.
        value_states = [
            state
            for feature in selected
            for state in range(joint.offsets[feature], joint.offsets[feature + 1] - 1)
        ]
        value_counts = np.array(
            [count_known_states(label)[:, value_states] for label in (root, *children)], float
        )
        pair_counts = count_known_states(root)[:, joint.offsets[len(features)] :]
        pair_counts = pair_counts.reshape(2, -1, _LABEL_STATE_COUNT)[..., :_UNKNOWN_STATE]
        self.order_ = [varying_labels[label] for label in (root, *children)]
        self.features_ = [features[feature] for feature in selected]
        self.counts_ = CountTables(
            root=pair_counts[:, root].sum(axis=1, dtype=float),
            pairs=pair_counts[:, children].astype(float),
            values=np.ascontiguousarray(value_counts.transpose(2, 0, 1)),
            sizes=np.array([feature.size for feature in self.features_], np.int64),
        )

    def _encode_features(self, X: Any) -> sparse.csc_array:
        check_is_fitted(self)
        self._validate_parameters()
        return encode_features(self._align_features(read_features(X)), self.features_)

    def _align_features(self, X: FeatureTable) -> FeatureTable:
        """Match columns to those of `fit`: by name if both have names, and else by position."""
        has_names = hasattr(self, "feature_names_in_") and get_feature_names(X)
        if has_names and isinstance(X, pd.DataFrame):
            if missing := [name for name in self.feature_names_in_ if name not in X.columns]:
                raise EntailError(
                    f"The model was trained with {format_names(missing)}. Add these features."
                )
            return X[self.feature_names_in_]
        if X.shape[1] != self.n_features_in_:
            raise EntailError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give the columns of training."
            )
        return X

    def _resolve_super_class(self, labels: LabelMatrix, varying_labels: list[int]) -> int | None:
        """Return the index of the label that `super_class` selects, if it is set."""
        requested = self.super_class
        if requested is None:
            return None
        index = labels.columns.get(requested) if isinstance(requested, str) else requested
        if index is None or index not in range(len(labels.names)):
            raise ParameterError(
                f"super_class={requested!r} is not the name or position of a label."
                + format_suggestion(str(requested), labels.names)
            )
        if index not in varying_labels:
            raise ParameterError(
                f'The super-class "{labels.names[index]}" is the same in every training row. '
                "Set super_class= to a label that varies, or omit it."
            )
        return index

    def _validate_parameters(self) -> None:
        s, eps, bins = self.s, self.eps, self.bins
        for name, is_valid, expected in [
            ("s", isinstance(s, Real) and 0 < s < np.inf, "a number above 0"),
            ("idm", self.idm in ("global", "local"), '"global" or "local"'),
            ("eps", isinstance(eps, Real) and 0 <= eps <= 1, "a number from 0 to 1"),
            ("bins", isinstance(bins, Integral) and 2 <= bins <= MAX_BINS, f"2 to {MAX_BINS:,}"),
        ]:
            if not is_valid:
                raise ParameterError(f"{name}= must be {expected}, got {getattr(self, name)!r}.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.classifier_tags.multi_label = True
        tags.classifier_tags.multi_class = False
        return tags
