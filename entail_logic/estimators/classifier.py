"""`EntailClassifier`: a multi-label classifier whose predictions obey the rules among labels."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from entail_logic.data.alignment import validate_row_ids
from entail_logic.data.containers import get_index
from entail_logic.data.features import (
    align_labels,
    compute_exact_match,
    read_targets,
    take_rows,
    validate_features,
)
from entail_logic.data.folds import create_group_folds
from entail_logic.data.labels import LabelMatrix, read_labels
from entail_logic.estimators.base import RuleEstimator, RulesParameter
from entail_logic.estimators.base_models import (
    BinaryModel,
    RandomSeed,
    compute_leak_targets,
    create_base_estimator,
    fit_models,
    get_label_targets,
    predict_models,
)
from entail_logic.estimators.inputs import (
    DistinctRows,
    read_labels_and_rules,
    select_distinct_rows,
    validate_row_metadata,
    warn_of_closure,
)
from entail_logic.fit.driver import FitOptions, select_leaks
from entail_logic.inference.circuit import compile
from entail_logic.rules.loader import to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, ParameterError, format_names
from entail_logic.utils.limits import Limits
from entail_logic.weights.model import DecisionTarget
from entail_logic.weights.ops import FloatArray, IndexArray

log = logging.getLogger(__name__)


_ROW_OWNERS = ("the features", "the labels")


class EntailClassifier(ClassifierMixin, RuleEstimator):
    """Train a classifier for each label and leak, and correct their probabilities with rules.

    Parameters
    ----------
    estimator : scikit-learn classifier, optional
        Any classifier, pipeline or parameter search with `predict_proba`. The default is a random
        forest.
    rules : Rules, path, or list of them, optional
        Your own rules. They take precedence over mined rules.
    mine : bool, default True
        Whether to mine rules from the training labels.
    method : {"calibrated", "paper"}, default "calibrated"
        "calibrated" keeps significant rules, and fits weights on out-of-fold probabilities.
        "paper" keeps every rule with no exception, and fits no weights.
    metric : {"f1", "macro_f1", "exact"}, optional
        What `predict` maximizes, as in `Corrector`.
    precision : float between 0 and 1, optional
        If given, `predict` maximizes recall at this precision.
    kinds : str or iterable of str, optional
        The kinds of rule to mine, as in `mine`.
    min_support : int, optional
        The minimum number of rows that support a mined rule, as in `mine`.
    min_exclusion_support : int, optional
        The minimum number of rows for each member of a mined exclusion, as in `mine`.
    cv : int, splitter or list of (train, test) indices, default 5
        The folds that give out-of-fold probabilities. Given a number, forests use their out-of-bag
        rows instead.
    n_jobs : int, optional
        The number of classifiers that train in parallel.
    random_state : int or RandomState, optional
        Seeds the classifiers that have no seed.
    limits : Limits, optional
        The limits on compiling the rules.
    threads : int, optional
        The maximum number of threads for fitting the weights or correcting. The default is every
        core.

    Attributes
    ----------
    labels_ : list of str
        The names of the columns of each prediction.
    rules_ : Rules
        The rules and their weights. `set_rules` replaces them after an edit.
    circuit_ : Circuit
        The compiled `rules_`.
    estimators_ : dict
        The classifiers by label or leak name, or 0.0 or 1.0 for a constant target.
    held_out_ : DataFrame of shape (rows, labels + leaks) or None
        The out-of-fold probabilities that the weights were fitted on. It is None for
        `method="paper"`, and in a model that was saved without its rows.
    training_labels_ : sparse matrix of shape (rows, labels) or None
        The labels of those rows: 1, or NaN for unknown.
    row_weights_ : ndarray of shape (rows,) or None
        The weights of those rows.
    row_groups_ : ndarray of shape (rows,) or None
        The groups of those rows.
    report_ : FitReport or None
        What the fit of the weights kept and omitted, and its log losses.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> Y = pd.DataFrame({"hot": X[:, 0] > 1, "warm": X[:, 0] > 0})
    >>> model = EntailClassifier(random_state=0).fit(X, Y)
    >>> model.rules_.entailments
    [('hot', 'warm')]
    >>> model.predict([[2.0, 0.0, 0.0]])
    array([[1, 1]])
    """

    classes_: NDArray[Any]
    estimators_: dict[str, BinaryModel]
    held_out_: pd.DataFrame | None
    training_labels_: sparse.csr_array | None
    row_weights_: FloatArray | None
    row_groups_: IndexArray | None

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        rules: RulesParameter = None,
        mine: bool = True,
        method: str = "calibrated",
        *,
        metric: str | None = None,
        precision: float | None = None,
        kinds: str | Iterable[str] | None = None,
        min_support: int | None = None,
        min_exclusion_support: int | None = None,
        cv: Any = 5,
        n_jobs: int | None = None,
        random_state: RandomSeed = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.rules = rules
        self.mine = mine
        self.method = method
        self.metric = metric
        self.precision = precision
        self.kinds = kinds
        self.min_support = min_support
        self.min_exclusion_support = min_exclusion_support
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.limits = limits
        self.threads = threads

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Mine rules, train the classifiers, and fit the weights.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (rows, features), or documents
            Any features that `estimator` takes. Duplicate rows count once as evidence.
        y : array or table of shape (rows, labels), or a set of tags for each row
            The true labels: 1, 0, or NaN for unknown. One column of two classes gives an ordinary
            binary classifier.
        sample_weight : array of shape (rows,), optional
            Relative weights, for the classifiers too. They add no evidence for a rule.
        groups : array of shape (rows,), optional
            Rows of one group stay in one fold.

        Returns
        -------
        EntailClassifier
            This estimator.

        Raises
        ------
        EntailError
            If a parameter is invalid, or `X` and `y` cannot be aligned.
        """
        features = self._validate_features(X, reset=True)
        validate_row_ids(get_index(X), get_index(y), _ROW_OWNERS)
        labels, classes = read_targets(y)
        labels, user_rules = read_labels_and_rules(labels, self.rules)
        options = self._get_fit_options(self._get_decision_target(user_rules), user_rules)
        features, labels, rows = self._select_training_rows(
            X, features, labels, user_rules, sample_weight, groups
        )
        rules = self._mine_rules(user_rules, labels)
        if self.method == "paper":
            compile(rules, limits=self.limits)  # reports an error in the rules before training
        self.estimators_ = self._train_classifiers(
            features, labels, rules, rows, sample_weight is not None, groups is not None
        )
        self.classes_ = np.tile([0, 1], (len(labels.names), 1)) if classes is None else classes
        return self._fit_and_compile(rules, options)

    def set_rules(
        self,
        rules: RulesParameter,
        X: Any = None,
        y: Any = None,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Replace all the rules, as after an edit, and keep the trained classifiers.

        The weights are fitted again on `X` and `y`, or else on the rows that the model keeps. With
        neither, they follow the edit. Unless `metric` or `precision` is set, the decision target
        is the one that `rules` store, or else the model's current one.

        Parameters
        ----------
        rules : Rules, path, or list of them
            The model's whole new rule set. Nothing is mined.
        X : array, sparse matrix or table of shape (rows, features), optional
            The training features, from which the out-of-fold probabilities are computed again.
        y : array or table of shape (rows, labels), or a set of tags for each row, optional
            The training labels.
        sample_weight : array of shape (rows,), optional
            As for `fit`.
        groups : array of shape (rows,), optional
            As for `fit`.

        Returns
        -------
        EntailClassifier
            This estimator.

        Raises
        ------
        EntailError
            If `rules` name an unknown label, or the decision target changes and there are no rows.
        """
        check_is_fitted(self, "rules_")
        edited_rules = to_rules(rules).resolved(self.labels_)
        target = self._get_decision_target(edited_rules, self.rules_)
        new_rules = select_leaks(edited_rules, self.estimators_)
        untrained = [leak.name for leak in edited_rules.active_leaks if leak not in new_rules.leaks]
        if untrained:
            log.info("Omitted the leaks with no trained classifier: %s.", format_names(untrained))
        if X is not None or y is not None:
            validate_row_ids(get_index(X), get_index(y), _ROW_OWNERS)
            labels = _select_trained_labels(read_targets(y)[0], self.labels_)
            features = self._validate_features(X, reset=False)
            features, labels, rows = self._select_training_rows(
                X, features, labels, new_rules, sample_weight, groups
            )
            self._train_classifiers(
                features, labels, new_rules, rows, sample_weight is not None, groups is not None
            )
        elif self.held_out_ is None and self.method != "paper":
            if target != (self.rules_.weights.decision_target or target):
                raise EntailError(
                    "A new metric= or precision= needs new thresholds, and this model keeps no "
                    "rows to fit them on. Pass the training data too."
                )
            inputs = {*self.labels_, *(leak.name for leak in new_rules.leaks)}
            weights = self.rules_.weights.drop_inputs(self.estimators_.keys() - inputs)
            new_rules = replace(new_rules, weights=weights)
        return self._fit_and_compile(new_rules, self._get_fit_options(target, None))

    def predict_proba(self, X: Any, given: Any = None) -> FloatArray:
        """Compute each label's corrected probability.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (rows, features), or documents
            Features like those of `fit`.
        given : array, table or dict, optional
            Labels that are certain: 1, 0, or NaN for not given.

        Returns
        -------
        ndarray of shape (rows, labels)
            In the order of `labels_`. A binary classifier has a column for each of `classes_`.
        """
        scores = self._predict_scores(X, include_leaks=True)
        corrected = self.circuit_.correct(scores, given=given, threads=self.threads)
        corrected = corrected.to_numpy(copy=True)[:, : len(self.labels_)]
        if np.ndim(self.classes_) == 2:
            return corrected
        return np.concatenate([1 - corrected, corrected], axis=1)[:, : len(self.classes_)]

    def predict(self, X: Any, given: Any = None) -> NDArray[Any]:
        """Decide each row's labels for the fitted `metric` or `precision`, breaking no hard rule.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (rows, features), or documents
            Features like those of `fit`.
        given : array, table or dict, optional
            As for `predict_proba`.

        Returns
        -------
        ndarray of shape (rows, labels)
            0 and 1, in the order of `labels_`. A binary classifier gives one class for each row.
        """
        scores = self._predict_scores(X, include_leaks=True)
        decisions = self.circuit_.decide(scores, given=given, threads=self.threads)
        decisions = decisions.to_numpy(copy=True)
        return decisions if np.ndim(self.classes_) == 2 else self.classes_[decisions[:, 0]]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Compute the fraction of rows on which every known label is predicted correctly.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (rows, features), or documents
            Features like those of `fit`.
        y : array or table of shape (rows, labels), or a set of tags for each row
            The true labels. Tables are matched by name and id.
        sample_weight : array of shape (rows,), optional
            The weight of each row.

        Returns
        -------
        float
            The exact-match accuracy.
        """
        validate_row_ids(get_index(X), get_index(y), _ROW_OWNERS)
        return compute_exact_match(self, X, y, sample_weight)

    def base_proba(self, X: Any) -> FloatArray:
        """Compute each label's probability before correction.

        Parameters
        ----------
        X : array, sparse matrix or table of shape (rows, features), or documents
            Features like those of `fit`.

        Returns
        -------
        ndarray of shape (rows, labels)
            In the order of `labels_`.
        """
        return self._predict_scores(X, include_leaks=False).to_numpy(copy=True)

    def _get_decision_target(self, *rule_sets: Rules) -> DecisionTarget:
        has_thresholds = self.metric == "macro_f1" or self.precision is not None
        if self.method == "paper" and has_thresholds:
            raise ParameterError(
                'method="paper" fits no thresholds, so metric= and precision= have no effect. '
                'Omit them, or use method="calibrated".'
            )
        return super()._get_decision_target(*rule_sets)

    def _select_training_rows(
        self,
        X: Any,
        features: Any,
        labels: LabelMatrix,
        user_rules: Rules,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> tuple[Any, LabelMatrix, DistinctRows]:
        """Align, close and deduplicate the rows. `method="paper"` only aligns them."""
        validate_row_metadata(X, sample_weight, groups)
        labels = align_labels(features if get_index(X) is None else X, labels)
        is_paper = self._get_mining_options().method == "paper"
        if not is_paper:
            labels, added_count = labels.close_upward(user_rules.logic)
            warn_of_closure(added_count)
        rows = select_distinct_rows(
            features, labels, sample_weight, groups, self.cv, keep_duplicates=is_paper
        )
        if len(rows.indices) < len(labels.index):
            features, labels = take_rows(features, rows.indices), labels.take(rows.indices)
        return features, labels, rows

    def _train_classifiers(
        self,
        features: Any,
        labels: LabelMatrix,
        rules: Rules,
        rows: DistinctRows,
        has_weights: bool,
        has_groups: bool,
    ) -> dict[str, BinaryModel]:
        """Train a classifier for each label and leak, and store the out-of-fold rows."""
        cv = rows.folds or (
            create_group_folds(rows.groups, self.cv) if has_groups else int(self.cv)
        )
        classifiers, held_out = fit_models(
            create_base_estimator(self.estimator, self.random_state),
            features,
            get_label_targets(labels) | compute_leak_targets(rules.active_leaks, labels),
            cv=None if self.method == "paper" else cv,
            sample_weight=rows.weights if has_weights else None,
            groups=rows.groups if has_groups else None,
            n_jobs=self.n_jobs,
        )
        self.held_out_ = self.training_labels_ = self.row_weights_ = self.row_groups_ = None
        if held_out is None:
            return classifiers
        groups = rows.groups.copy()
        for fold_index, (_, test_rows) in enumerate(rows.folds or ()):
            groups[test_rows] = fold_index  # the fit of the weights keeps each test set together
        tested_rows = np.flatnonzero(held_out.notna().all(axis=1))
        self.held_out_ = held_out.iloc[tested_rows].reset_index(drop=True)
        self.training_labels_ = labels.take(tested_rows).to_sparse()
        self.row_weights_, self.row_groups_ = rows.weights[tested_rows], groups[tested_rows]
        return classifiers

    def _fit_and_compile(self, rules: Rules, options: FitOptions) -> Self:
        """Fit the weights, if there are out-of-fold probabilities, and compile the rules."""
        self.report_ = None
        if self.held_out_ is not None:
            labels = replace(read_labels(self.training_labels_), names=rules.labels)
            rules = self._fit_weights(
                rules,
                self.held_out_,
                labels,
                options,
                sample_weight=self.row_weights_,
                groups=self.row_groups_,
            )
        self._compile_rules(rules)
        return self

    def _predict_scores(self, X: Any, include_leaks: bool) -> pd.DataFrame:
        check_is_fitted(self, "rules_")
        names = self.labels_ + (self.circuit_.leaks if include_leaks else [])
        models = {name: self.estimators_[name] for name in names}
        scores = predict_models(models, self._validate_features(X, reset=False), self.n_jobs)
        index = get_index(X)
        return scores if index is None else scores.set_axis(index)

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Validate `X`. A user's estimator may take text, so it validates the values itself."""
        if self.estimator is None:
            return validate_data(
                self,
                X,
                reset=reset,
                accept_sparse="csr",
                dtype=np.float32,
                ensure_all_finite="allow-nan",
            )
        return validate_data(self, validate_features(X), reset=reset, skip_check_array=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        base_tags = get_tags(RandomForestClassifier() if self.estimator is None else self.estimator)
        tags.input_tags.sparse = base_tags.input_tags.sparse
        tags.input_tags.allow_nan = base_tags.input_tags.allow_nan
        tags.target_tags.multi_output = True
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, False
        return tags


def _select_trained_labels(labels: LabelMatrix, names: list[str]) -> LabelMatrix:
    labels = labels.infer_names(names).match_spelling(names)
    if missing := [name for name in names if name not in labels.columns]:
        raise EntailError(
            f"The labels lack {format_names(missing)}. Give the model's training data."
        )
    return labels.select(names)
