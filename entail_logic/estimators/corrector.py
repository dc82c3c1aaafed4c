"""`Corrector`: rules and weights that improve the scores of an existing model."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from entail_logic.data.alignment import match_names
from entail_logic.data.containers import (
    get_column_names,
    get_index,
    is_named_row,
    is_partitioned,
    is_table,
    to_pandas,
)
from entail_logic.data.model_scores import is_model_mapping
from entail_logic.data.scores import SparseScores
from entail_logic.estimators.base import RuleEstimator, RulesParameter
from entail_logic.estimators.combination import fit_combined_scores
from entail_logic.estimators.inputs import (
    read_scored_rows,
    read_scores,
    select_distinct_rows,
    select_labels_to_mine,
    validate_row_metadata,
)
from entail_logic.fit.score_checks import has_near_perfect_ranking, validate_scores
from entail_logic.rules.loader import to_rules
from entail_logic.utils.errors import EntailError, EntailWarning, format_names
from entail_logic.utils.limits import Limits

_OUTPUT_CONTAINERS = ("default", "pandas", "polars")
_DEFAULT_THRESHOLD = 0.5


# scikit-learn's wrapper for `set_output` renames columns by position, but `transform` matches them
# by name. `auto_wrap_output_keys=None` turns that wrapper off.
class Corrector(TransformerMixin, RuleEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Learn rules and weights from a model's validation scores, and then correct new scores.

    Parameters
    ----------
    rules : Rules, path, or list of them, optional
        Your own rules. They take precedence over mined rules.
    mine : bool, default True
        Whether to mine more rules from the labels.
    metric : {"f1", "macro_f1", "exact"}, optional
        What `predict` maximizes: F1 over all cells, the mean of the labels' F1, or the probability
        of the whole label set. If neither this nor `precision` is given, the fit keeps the
        decision target that `rules` store, or else uses "f1".
    precision : float between 0 and 1, optional
        If given, `predict` maximizes recall at this precision.
    kinds : str or iterable of str, optional
        The kinds of rule to mine, as in `mine`.
    min_support : int, optional
        The minimum number of rows that support a mined rule, as in `mine`.
    min_exclusion_support : int, optional
        The minimum number of rows for each member of a mined exclusion, as in `mine`.
    cv : int, splitter or list of (train, test) indices, default 3
        The folds on which the fit validates its own choices.
    check_scores : bool, default True
        Whether to refuse scores that do not predict the labels, and to skip calibrating scores
        that are nearly perfect, as on a model's own training rows.
    limits : Limits, optional
        The limits on compiling the rules.
    threads : int, optional
        The maximum number of threads for fitting or a query. The default is every core.

    Attributes
    ----------
    labels_ : list of str
        The labels, in the order of an array's columns.
    rules_ : Rules
        The whole fitted state. `rules_.save(path)` writes a file with which `correct` gives the
        results of `transform`.
    circuit_ : Circuit
        The compiled `rules_`.
    report_ : FitReport
        What the fit kept and omitted, and its log losses. It is None in a loaded model.
    n_features_in_ : int
        The number of columns of `X` in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if `X` had any.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> Y = pd.DataFrame({"cat": rng.random(600) < 0.3})
    >>> Y["pet"] = Y["cat"] | (rng.random(600) < 0.3)
    >>> P = 0.3 * Y + 0.7 * rng.random(Y.shape)
    >>> corrector = Corrector().fit(P, Y)
    >>> corrector.rules_.entailments
    [('cat', 'pet')]
    >>> corrected = corrector.transform(P)
    >>> bool((corrected["cat"] <= corrected["pet"]).all())
    True
    """

    def __init__(
        self,
        rules: RulesParameter = None,
        mine: bool = True,
        metric: str | None = None,
        *,
        precision: float | None = None,
        kinds: str | Iterable[str] | None = None,
        min_support: int | None = None,
        min_exclusion_support: int | None = None,
        cv: Any = 3,
        check_scores: bool = True,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        self.rules = rules
        self.mine = mine
        self.metric = metric
        self.precision = precision
        self.kinds = kinds
        self.min_support = min_support
        self.min_exclusion_support = min_exclusion_support
        self.cv = cv
        self.check_scores = check_scores
        self.limits = limits
        self.threads = threads

    def fit(
        self,
        X: Any,
        y: Any,
        Y_train: Any = None,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Mine rules, and fit their weights and the decision thresholds.

        Columns are matched by name and rows by id where both sides have them, and otherwise by
        position.

        Parameters
        ----------
        X : array, table, sparse matrix or top-k lists, of shape (rows, labels)
            A model's scores for rows that it did not train on, or a dict of several models' scores
            by name. Each of those may have its own form, scale and labels.
        y : array or table of shape (rows, labels), or a set of tags for each row
            The true labels: 1, 0, or NaN for unknown.
        Y_train : array, table or sets of tags, optional
            The labels of further rows, which are mined too.
        sample_weight : array of shape (rows,), optional
            Relative weights. They add no evidence for a rule.
        groups : array of shape (rows,), optional
            Rows of one group stay in one fold.

        Returns
        -------
        Corrector
            This estimator.

        Raises
        ------
        EntailError
            If `X` and `y` cannot be aligned, or `X` does not predict `y`.
        """
        if y is None:
            raise EntailError("Fitting requires y to be passed, but the target y is None.")
        combination_fit = None
        if is_model_mapping(X):
            X, combination_fit = fit_combined_scores(X, y, to_rules(self.rules), sample_weight)
        X = read_scores(X)
        validate_row_metadata(X, sample_weight, groups)
        scores, labels, user_rules, more_labels = read_scored_rows(
            X, y, self.rules, Y_train, dense=False
        )
        options = self._get_fit_options(self._get_decision_target(user_rules), user_rules)
        is_sparse = isinstance(scores, SparseScores)
        cells = scores.matrix if isinstance(scores, SparseScores) else scores
        rows = select_distinct_rows(cells, labels, sample_weight, groups, self.cv)
        if rows.folds is None:
            options = replace(options, fold_count=int(self.cv))
        scores, labels = scores.take(rows.indices), labels.take(rows.indices)
        if self.check_scores:
            validate_scores(scores, labels)
            if has_near_perfect_ranking(scores, labels):
                options = replace(options, keep_scores=True)
                warnings.warn(
                    "These scores are nearly perfect, as on a model's own training rows, so they "
                    "are only made consistent. If the model never saw these rows, pass "
                    "check_scores=False to calibrate them too.",
                    EntailWarning,
                    stacklevel=2,
                )

        all_labels = labels if more_labels is None else labels.concatenate(more_labels)
        mined_names = select_labels_to_mine(all_labels, user_rules) if is_sparse else labels.names
        rules = self._mine_rules(user_rules.resolved(mined_names), all_labels.select(mined_names))
        rules = self._fit_weights(
            rules.resolved(labels.names),
            scores,
            labels,
            options,
            sample_weight=rows.weights,
            groups=rows.groups,
            folds=rows.folds,
            more_labels=more_labels,
            combination_fit=combination_fit,
        )

        self.__dict__.pop("feature_names_in_", None)
        # Among several models, an array has the columns of `y`, whatever the order of a table's.
        has_header = combination_fit is None and not isinstance(X, SparseScores)
        header = get_column_names(X) if has_header else []
        if header:
            self.feature_names_in_ = np.array(header, object)
            columns = match_names(rules.labels, header, "The scores")
            label_order = tuple(sorted(columns, key=columns.__getitem__))
            rules = rules._replace_logic(declared_labels=label_order)
        self.n_features_in_ = len(header) or cells.shape[1]
        self._compile_rules(rules)
        return self

    def transform(self, X: Any, given: Any = None) -> Any:
        """Compute corrected probabilities.

        Parameters
        ----------
        X : array, table, sparse scores or one row, of shape (rows, labels)
            Anything that `Circuit.correct` takes. An array has the columns of `fit`. After a
            fit on several models, it is a dict with the same names.
        given : array, table or dict, optional
            Labels that are certain: 1, 0, or NaN for not given.

        Returns
        -------
        Same type as `X`, unless `set_output` names another
            Columns that are not labels pass through.

        Raises
        ------
        EntailError
            If a label has no score, or a score is outside [0, 1].
        """
        check_is_fitted(self)
        result = self._run_query(self.circuit_.correct, X, given)
        configuration = getattr(self, "_sklearn_output_config", {})
        container = configuration.get("transform", get_config()["transform_output"])
        if container == "default":
            return result
        frame = self._to_output_frame(result, get_index(X))
        return frame if container == "pandas" else narwhals.from_native(frame).to_polars()

    def predict(self, X: Any, given: Any = None) -> Any:
        """Decide each row's labels for the fitted `metric` or `precision`, breaking no hard rule.

        Parameters
        ----------
        X : array, table, sparse scores or one row, of shape (rows, labels)
            As for `transform`.
        given : array, table or dict, optional
            As for `transform`.

        Returns
        -------
        Same type as `X`
            0 and 1 for each label. A column of scores that is no label of the fit is thresholded
            at 0.5, with a warning. Other columns pass through.

        Raises
        ------
        EntailError
            As for `transform`.
        """
        check_is_fitted(self)
        return self._run_query(self._decide, X, given)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose the container that `transform` returns.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            "default" keeps the type of the input. A data frame has the columns of `fit` in their
            order, and then any others. None changes nothing.

        Returns
        -------
        Corrector
            This estimator.
        """
        if transform is None:
            return self
        if transform not in _OUTPUT_CONTAINERS:
            raise EntailError(
                f"transform= must be one of {format_names(_OUTPUT_CONTAINERS)}, got {transform!r}."
            )
        self._sklearn_output_config = {"transform": transform}  # `clone` copies this attribute
        return self

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray[Any]:
        """Return the output columns of `transform`, which are the columns of `fit`.

        Parameters
        ----------
        input_features : sequence of str, optional
            Names for the input columns. They must equal `feature_names_in_`, if that exists.

        Returns
        -------
        ndarray of shape (n_features_in_,)
            The names.
        """
        check_is_fitted(self)
        fitted_names = getattr(self, "feature_names_in_", None)
        column_count = getattr(self, "n_features_in_", len(self.labels_))  # not in model format 1
        if input_features is None:
            input_names = (self.labels_ + self.circuit_.leaks)[:column_count]
            return np.array(input_names if fitted_names is None else fitted_names, object)
        if fitted_names is not None and not np.array_equal(fitted_names, input_features):
            raise EntailError("input_features is not equal to feature_names_in_.")
        if len(input_features) != column_count:
            raise EntailError("input_features should have length equal to n_features_in_.")
        return np.array(input_features, object)

    def _run_query(self, query: Callable[..., Any], X: Any, given: Any) -> Any:
        """Call `query`. An array may have the columns of `fit` that are not labels."""
        if not isinstance(X, np.ndarray):
            return query(X, given=given, threads=self.threads)
        header = getattr(self, "feature_names_in_", ())
        if len(self.labels_) < len(header) == X.shape[-1]:
            table = pd.DataFrame(np.atleast_2d(X), columns=header)
            result = query(table, given=given, threads=self.threads)
            return result.to_numpy().reshape(*X.shape[:-1], -1)
        if X.ndim == 2 and X.shape[1] < len(self.labels_):
            raise EntailError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(self.labels_)} features as input: {format_names(self.labels_)}."
            )
        return query(X, given=given, threads=self.threads)

    def _decide(self, X: Any, given: Any, threads: int | None) -> Any:
        decisions = self.circuit_.decide(X, given=given, threads=threads)
        if not (is_table(decisions) or is_named_row(decisions)):
            return decisions
        columns = _find_other_score_columns(decisions, self.labels_)
        if not columns:
            return decisions
        warnings.warn(
            f"X has scores for {format_names(columns)}, which the fit has no label for. They are "
            f"thresholded at {_DEFAULT_THRESHOLD}. To apply rules to them, add them to y in fit.",
            EntailWarning,
            stacklevel=4,
        )
        return _threshold_columns(decisions, columns)

    def _to_output_frame(self, result: Any, index: pd.Index | None) -> pd.DataFrame:
        """Convert the result of `transform` to a DataFrame that begins with the fitted columns."""
        if not (isinstance(result, np.ndarray) or is_table(result) or is_named_row(result)):
            raise EntailError(
                "Sparse or top-k scores have no data frame as their result. Pass dense "
                'scores, or call set_output(transform="default").'
            )
        fitted_names = list(self.get_feature_names_out())
        if is_named_row(result):
            result = [dict(result)]
        if not get_column_names(result):
            values = np.atleast_2d(result)
            if values.shape[1] != len(fitted_names):
                fitted_names = (self.labels_ + self.circuit_.leaks)[: values.shape[1]]
            return pd.DataFrame(values, index, fitted_names)
        frame = to_pandas(result)
        fitted_columns = match_names(fitted_names, get_column_names(frame), "The scores").values()
        return frame.iloc[:, list(dict.fromkeys([*fitted_columns, *range(frame.shape[1])]))]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        tags.input_tags.sparse = True
        return tags


def _find_other_score_columns(decisions: Any, labels: list[str]) -> list[Any]:
    """Find the columns besides `labels` that hold floats in [0, 1], and not only 0 and 1."""
    header = get_column_names(decisions)
    if len(header) <= len(labels):
        return []
    label_columns = set(match_names(labels, header, "The scores").values())
    if len(label_columns) < len(labels):  # listed scores, which the pipeline has thresholded
        return []
    if is_partitioned(decisions):
        table = decisions
    else:
        table = to_pandas([dict(decisions)] if is_named_row(decisions) else decisions)
    score_columns = []
    for column, (name, dtype) in enumerate(table.dtypes.items()):
        if column not in label_columns and dtype.kind == "f":
            values = np.asarray(table[name].dropna(), float)
            if ((values >= 0) & (values <= 1)).all() and (values % 1).any():
                score_columns.append(name)
    return score_columns


def _threshold_columns(decisions: Any, columns: list[Any]) -> Any:
    """Replace the scores in `columns` with 0 and 1. A missing score becomes 0."""
    if isinstance(decisions, list):
        return [_threshold_columns(row, columns) for row in decisions]
    if isinstance(decisions, Mapping | pd.Series):
        row = dict(decisions) if isinstance(decisions, Mapping) else decisions.copy()
        for name in columns:
            row[name] = int((row.get(name) or 0) > _DEFAULT_THRESHOLD)
        return row
    if isinstance(decisions, pd.DataFrame) or is_partitioned(decisions):
        table = decisions.copy()
        for name in columns:
            table[name] = (table[name].fillna(0) > _DEFAULT_THRESHOLD).astype(np.int64)
        return table
    if isinstance(decisions, pa.RecordBatch):
        return _threshold_columns(pa.table(decisions), columns).combine_chunks().to_batches()[0]
    frame = narwhals.from_native(decisions).with_columns(
        narwhals.col(name)
        .is_between(_DEFAULT_THRESHOLD, 1, closed="right")
        .fill_null(False)
        .cast(narwhals.Int64)
        for name in columns
    )
    return frame if isinstance(decisions, narwhals.DataFrame) else frame.to_native()
