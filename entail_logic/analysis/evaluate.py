"""`evaluate`: cross-validation of the correction and its baselines on the same folds."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator

from entail_logic.analysis import metrics
from entail_logic.analysis.evaluation import CORRECTED, PAPER, PLATT, RAW, TUNED, Evaluation
from entail_logic.data.features import align_labels, take_rows, validate_features
from entail_logic.data.folds import Fold, find_duplicate_groups
from entail_logic.data.labels import LabelMatrix, read_labels
from entail_logic.data.model_scores import is_model_mapping
from entail_logic.data.scores import SparseScores
from entail_logic.estimators.base_models import (
    compute_leak_targets,
    create_base_estimator,
    fit_models,
    predict_models,
)
from entail_logic.estimators.classifier import EntailClassifier
from entail_logic.estimators.corrector import Corrector
from entail_logic.estimators.inputs import read_labels_and_rules, read_scored_rows, warn_of_closure
from entail_logic.fit.adjustments import fit_calibration
from entail_logic.fit.mine import mine_rules
from entail_logic.fit.thresholds import tune_thresholds, validate_decision_target
from entail_logic.inference.circuit import Circuit, compile, get_pipeline
from entail_logic.logic.model import Logic
from entail_logic.mining.options import MiningOptions
from entail_logic.rules.loader import RuleSource
from entail_logic.rules.ruleset import Rules
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, EntailWarning, LimitError, ParameterError
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import NUMPY_OPS, FloatArray, IndexArray
from entail_logic.weights.transform import ScoreTransform

log = logging.getLogger(__name__)

type NamedScores = pd.DataFrame | SparseScores

_MAX_CELLS = 10**8
_SCORE_DECIMALS = 6


class FittedFold(NamedTuple):
    """The circuits fitted on a fold's training rows, and the data that the baselines need."""

    circuits: dict[str, Circuit]  # by method
    training_scores: NamedScores
    training_labels: LabelMatrix
    test_scores: NamedScores


@apply_thread_limit
def evaluate(
    X: Any = None,
    Y: Any = None,
    *,
    probabilities: Any = None,
    estimator: BaseEstimator | None = None,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    Y_train: Any = None,
    metric: str = "f1",
    folds: int = 5,
    check_scores: bool = True,
    n_jobs: int | None = None,
    random_state: int = 0,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Evaluation:
    """Test whether correction beats the raw scores, per-label calibration and tuned thresholds.

    Rules, weights and thresholds are fitted on each fold's training rows. Pass either `X` or
    `probabilities`.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (n_rows, n_features), optional
        Features on which `estimator` is trained in each fold.
    Y : table or array-like of shape (n_rows, n_labels), or list of sets
        The true labels. NaN is an unknown label, which no metric counts.
    probabilities : table, array or sparse matrix of shape (n_rows, n_labels), optional
        A model's scores for the rows of `Y`, which must be held out from its training.
    estimator : scikit-learn classifier, optional
        With `X`, the classifier for each label, as in `EntailClassifier`.
    rules : Rules, path or list of those, optional
        The user's rules, which every fold uses beside the rules that it mines.
    Y_train : table or array-like of shape (n_other_rows, n_labels), optional
        With `probabilities`, labels of rows that have no scores. They are used for mining only.
    metric : {"f1", "macro_f1", "exact"}, default="f1"
        The metric that decisions maximize.
    folds : int, default=5
        The number of folds, from 2 to `n_rows`.
    check_scores : bool, default=True
        Whether to reject `probabilities` that do not predict `Y`.
    n_jobs : int, optional
        With `X`, the number of classifiers to train in parallel.
    random_state : int, default=0
        The seed of the folds and of the default estimator.
    limits : Limits, optional
        Resource limits for compiling the rules.
    threads : int, optional
        The maximum number of threads. The default is all cores.

    Returns
    -------
    Evaluation
        The metrics of each method, their changes with confidence intervals, and a verdict.

    Raises
    ------
    EntailError
        If the arguments conflict, the rows do not match, or `Y` has more than 100 million cells.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> Y = np.eye(4, dtype=int)[rng.integers(4, size=800)]
    >>> result = evaluate(Y=Y, probabilities=0.3 * Y + 0.7 * rng.random(Y.shape))
    >>> result.verdict[:24]
    'Use the corrected scores'
    """
    if Y is None or (X is None) == (probabilities is None):
        raise EntailError(
            "Pass labels and either features or probabilities: evaluate(X, Y), or "
            "evaluate(Y=Y, probabilities=P)."
        )
    if X is None and estimator is not None:
        raise ParameterError("estimator= needs features. With probabilities=, omit it.")
    if X is not None and Y_train is not None:
        raise ParameterError("Y_train= needs probabilities=. With features, omit it.")

    if X is None:
        validate_single_model(probabilities)
        scores, labels, user_rules, unscored_labels = read_scored_rows(
            probabilities, Y, rules, Y_train, dense=False
        )
        user_rules = drop_mined_rules(user_rules)
        corrector = Corrector(user_rules, metric=metric, check_scores=check_scores, limits=limits)

        def fit_corrector(train: IndexArray, test: IndexArray) -> FittedFold:
            training_scores, training_labels = scores.take(train), labels.take(train)
            circuits = {}
            if not isinstance(scores, SparseScores):  # the paper's method needs every score
                circuits = _fit_paper_method(training_labels, user_rules, limits)
            corrector.fit(training_scores, training_labels, unscored_labels)
            circuits[CORRECTED] = corrector.circuit_
            return FittedFold(circuits, training_scores, training_labels, scores.take(test))

        return cross_validate(
            round_scores(scores), labels, fit_corrector, metric, folds, random_state
        )

    X = validate_features(X)
    labels, user_rules = read_labels_and_rules(Y, rules)
    labels, added_count = align_labels(X, labels).close_upward(user_rules.logic)
    warn_of_closure(added_count)
    user_rules = drop_mined_rules(user_rules)
    classifier = EntailClassifier(
        create_base_estimator(estimator, random_state),
        user_rules,
        n_jobs=n_jobs,
        metric=metric,
        limits=limits,
    )

    def fit_classifier(train: IndexArray, test: IndexArray) -> FittedFold:
        training_labels = labels.take(train)
        circuits = _fit_paper_method(training_labels, user_rules, limits)
        return _train_fold(
            classifier, circuits, take_rows(X, train), training_labels, take_rows(X, test)
        )

    return cross_validate(X, labels, fit_classifier, metric, folds, random_state)


def cross_validate(
    X: Any,
    labels: LabelMatrix,
    fit_fold: Callable[[IndexArray, IndexArray], FittedFold],
    metric: str,
    fold_count: int = 5,
    random_state: int = 0,
) -> Evaluation:
    """Score `fit_fold(train, test)` on folds that depend on the rows' content, not their order."""
    validate_decision_target(metric, None)
    row_count = len(labels.index)
    if not isinstance(fold_count, Integral) or not 2 <= fold_count <= row_count:
        raise EntailError(
            f"folds= must be 2 or more, and at most the number of rows ({row_count:,}), "
            f"got {fold_count!r}."
        )
    folds = create_folds(X, labels, fold_count, random_state)
    labels = select_measured_labels(X, labels)
    if row_count * len(labels.names) > _MAX_CELLS:
        raise EntailError(
            f"{row_count:,} rows of {len(labels.names):,} labels are too many to evaluate. "
            f"Pass a random sample of at most {_MAX_CELLS // len(labels.names):,} rows."
        )
    fold_scores, fold_precisions = {}, {}
    held_out: dict[str, FloatArray] = defaultdict(lambda: np.full(labels.matrix.shape, np.nan))
    with progress.track_task("Cross-validating", len(folds)) as advance:
        for index, (train, test) in enumerate(folds):
            with suppress_fit_messages(show_warnings=index == 0):  # other folds would repeat them
                fold = fit_fold(train, test)
            if index == 0:
                log.info(get_pipeline(fold.circuits[CORRECTED]).describe())
            rules, targets = fold.circuits[CORRECTED].rules, labels.take(test).to_dense()
            for method, probabilities, decisions in _predict_fold(fold, labels.names, metric):
                if method != TUNED:
                    held_out[method][test] = probabilities
                fold_precisions[method, index] = metrics.compute_average_precisions(
                    targets, probabilities
                )
                fold_scores[method, index] = {
                    "log_loss": metrics.log_loss(targets, probabilities),
                    "brier": metrics.brier_score(targets, probabilities),
                    "f1": metrics.micro_f1(targets, decisions),
                    "macro_f1": metrics.macro_f1(targets, decisions),
                    "subset_accuracy": metrics.subset_accuracy(targets, decisions),
                    "violations": metrics.violation_rate(decisions, rules, labels.names),
                }
            advance(1)
    keys = pd.MultiIndex.from_tuples(list(fold_scores), names=["method", "fold"])
    precisions = pd.DataFrame(list(fold_precisions.values()), keys, list(labels.names))
    scores = pd.DataFrame(list(fold_scores.values()), keys)
    scores.insert(0, "map", precisions.mean(axis=1))
    positives = pd.Series(labels.matrix.sum(axis=0), precisions.columns)
    target = "subset_accuracy" if metric == "exact" else metric
    return Evaluation(scores, target, precisions, positives, dict(held_out))


def create_folds(X: Any, labels: LabelMatrix, fold_count: int, random_state: int = 0) -> list[Fold]:
    """Split rows by their content, with duplicates together, so that rounding moves few rows.

    Rounding can merge groups of duplicates. A group's fold depends on the rank of its first row
    among all rows, which a merge of other groups does not change.
    """
    groups = find_duplicate_groups(X.matrix if isinstance(X, SparseScores) else X, labels)
    rows = np.argsort(groups, kind="stable")
    first_ranks = np.searchsorted(groups[rows], groups[rows])
    row_folds = np.random.default_rng(random_state).permutation(len(rows))[first_ranks] % fold_count
    return [(rows[row_folds != fold], rows[row_folds == fold]) for fold in np.unique(row_folds)]


def round_scores(scores: NamedScores) -> NamedScores:
    """Round scores to the log loss's resolution, so that smaller differences decide no fold."""
    if not isinstance(scores, SparseScores):
        return scores.astype(float).round(_SCORE_DECIMALS)
    matrix = scores.matrix.astype(float)
    matrix.data = matrix.data.round(_SCORE_DECIMALS)
    return replace(scores, matrix=matrix)


def validate_single_model(probabilities: Any) -> None:
    """Refuse a mapping of several models' scores."""
    if is_model_mapping(probabilities):
        raise EntailError(
            f"probabilities= must be one model's scores, got {len(probabilities)} models by name. "
            "Pass one of them, or the combined result of Corrector.transform."
        )


def is_mined_from(
    rules: Rules, labels: LabelMatrix, unscored_labels: LabelMatrix | None = None
) -> bool:
    """Return whether the label frequencies that `rules` record are those of these rows."""
    frequencies = np.array([rules.metadata.example_row.get(name, np.nan) for name in labels.names])
    candidates = [labels]
    if unscored_labels is not None:
        candidates.append(labels.concatenate(unscored_labels))
    for candidate in candidates:
        known_counts = candidate.count_known_rows()
        errors = np.abs(frequencies * known_counts - candidate.matrix.sum(axis=0))
        if (errors <= 1 + 1e-5 * known_counts).all():  # a file stores six significant digits
            return True
    return False


def drop_mined_rules(rules: Rules) -> Rules:
    """Keep only what the user wrote.

    Mined rules and fitted weights may have seen any test row, so each fold derives its own.
    """
    if not (rules.weights.is_fitted or any(rule.mined for rule in rules.relations)):
        return rules
    relations = tuple(rule for rule in rules.relations if not rule.mined)
    return replace(rules, weights=Weights())._replace_logic(relations=relations, leaks=())


def select_measured_labels(X: Any, labels: LabelMatrix) -> LabelMatrix:
    """For sparse scores, drop the labels that are never scored and never true."""
    if not isinstance(X, SparseScores):
        return labels
    scored_names, positive_counts = set(X.names), labels.matrix.sum(axis=0)
    return labels.select(
        [
            name
            for name, positive_count in zip(labels.names, positive_counts, strict=True)
            if name in scored_names or positive_count
        ]
    )


def to_dense_columns(scores: NamedScores, names: Sequence[str]) -> FloatArray:
    """Return the columns `names` as an array, with 0 for each absent score."""
    if not isinstance(scores, SparseScores):
        return scores[list(names)].to_numpy()
    columns = pd.Index(scores.names).get_indexer(pd.Index(names))
    return np.where(columns >= 0, scores.matrix[:, columns].toarray(), 0)


@contextmanager
def suppress_fit_messages(show_warnings: bool = False) -> Iterator[None]:
    """Silence the log of a fit whose rules are not returned to the user, and its warnings."""
    package_log = logging.getLogger("entail_logic")
    level = package_log.level
    package_log.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            if not show_warnings:
                warnings.simplefilter("ignore", EntailWarning)
            yield
    finally:
        package_log.setLevel(level)


def _fit_paper_method(
    labels: LabelMatrix, user_rules: Rules, limits: Limits | None
) -> dict[str, Circuit]:
    """Return the paper's circuit under its method key, or nothing if it exceeds `limits`."""
    try:
        rules = mine_rules(labels, MiningOptions("paper", limits=limits), user_rules).rules
        return {PAPER: compile(rules, limits=limits)}
    except LimitError as error:
        warnings.warn(f"The paper's method is left out. {error}", EntailWarning, stacklevel=5)
        return {}


def _train_fold(
    classifier: EntailClassifier,
    circuits: dict[str, Circuit],
    X_train: Any,
    labels: LabelMatrix,
    X_test: Any,
) -> FittedFold:
    """Fit `classifier`, and models for the paper's other leaks. The methods share all models."""
    classifier.fit(X_train, labels)
    paper_leaks = circuits[PAPER].rules.active_leaks if PAPER in circuits else ()
    missing_leaks = [leak for leak in paper_leaks if leak.name not in classifier.estimators_]
    leak_models, _ = fit_models(
        classifier.estimator,
        X_train,
        compute_leak_targets(missing_leaks, labels),
        n_jobs=classifier.n_jobs,
    )
    test_scores = predict_models(classifier.estimators_ | leak_models, X_test, classifier.n_jobs)
    training_labels = replace(read_labels(classifier.training_labels_), names=labels.names)
    circuits = circuits | {CORRECTED: classifier.circuit_}
    return FittedFold(circuits, classifier.held_out_, training_labels, test_scores)


def _predict_fold(
    fold: FittedFold, names: Sequence[str], metric: str
) -> Iterator[tuple[str, FloatArray, NDArray[Any]]]:
    """Yield each method's key, and its probabilities and decisions for the test rows."""
    targets = fold.training_labels.select(names).to_dense()
    training_scores = to_dense_columns(fold.training_scores, names)
    test_scores = to_dense_columns(fold.test_scores, names)
    yield RAW, test_scores, test_scores > 0.5
    yield TUNED, test_scores, test_scores > tune_thresholds(training_scores, targets, metric)

    is_sparse = isinstance(fold.test_scores, SparseScores)  # absent scores then stay absent
    present_scores = np.where(is_sparse & (training_scores == 0), np.nan, training_scores)
    weights = fit_calibration(present_scores, targets, names)
    transform = ScoreTransform(weights, Logic((), tuple(names)))

    def calibrate_scores(scores: FloatArray) -> FloatArray:
        probabilities = expit(transform.compute_logits(NUMPY_OPS, scores))
        return np.where(is_sparse & (scores == 0), 0.0, probabilities)

    probabilities = calibrate_scores(test_scores)
    thresholds = tune_thresholds(calibrate_scores(training_scores), targets, metric)
    yield PLATT, probabilities, probabilities > thresholds

    for method, circuit in fold.circuits.items():
        probabilities = to_dense_columns(circuit.correct(fold.test_scores), names)
        yield method, probabilities, to_dense_columns(circuit.decide(fold.test_scores), names)
