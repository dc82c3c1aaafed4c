"""Reading and aligning the labels, scores, rules and row metadata of a fit."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.model_selection import check_cv

from entail_logic.data.alignment import align_rows, match_names, validate_row_ids
from entail_logic.data.batches import to_probability_frame
from entail_logic.data.containers import get_column_names, get_index, is_partitioned, to_pandas
from entail_logic.data.folds import Fold, find_duplicate_groups
from entail_logic.data.labels import LabelMatrix, to_label_matrix
from entail_logic.data.scores import SparseScores
from entail_logic.data.sparse_batches import read_listed_scores
from entail_logic.estimators.base import RulesParameter
from entail_logic.mining.merging import get_stated_labels
from entail_logic.rules.loader import to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, EntailWarning, format_count, format_names
from entail_logic.weights.ops import FloatArray, IndexArray

# Mining tests every pair of labels, and an ontology's rarer terms lack the support for a rule.
_MAX_MINED_LABELS = 1000


class ScoredRows(NamedTuple):
    """Scores and labels with aligned rows, and the user's rules for those labels."""

    scores: pd.DataFrame | SparseScores  # a DataFrame has the labels and then any leaks
    labels: LabelMatrix
    user_rules: Rules
    more_labels: LabelMatrix | None  # of rows that have no scores


class DistinctRows(NamedTuple):
    """The rows that count as evidence: one of each set of duplicates, and none of weight 0."""

    indices: IndexArray
    weights: FloatArray  # of each row and its duplicates together, with a mean of 1
    groups: IndexArray  # rows of one group stay in one fold
    folds: list[Fold] | None  # from the user's splitter, as indices into these rows


def read_labels_and_rules(Y: Any, rules: RulesParameter) -> tuple[LabelMatrix, Rules]:
    """Return the labels, in the spelling of the user's rules, and those rules for these labels."""
    user_rules = to_rules(rules)
    labels = _read_named_labels(Y, user_rules, [])
    return labels, user_rules.resolved(labels.names)


def warn_of_closure(added_count: int) -> None:
    """Warn that `added_count` label cells were set because the user's rules imply them."""
    if added_count:
        warnings.warn(
            f"Added {format_count(added_count, 'label')} that your rules imply from those listed. "
            "`audit` lists the rows.",
            EntailWarning,
            stacklevel=4,
        )


def read_scores(P: Any) -> Any:
    """Compute a Dask frame, and convert top-k lists or long form to `SparseScores`."""
    if is_partitioned(P):
        P = to_pandas(P)
    listed = None if isinstance(P, np.ndarray) or sparse.issparse(P) else read_listed_scores(P)
    return P if listed is None else listed.scores


def read_scored_rows(
    P: Any,
    Y: Any,
    rules: RulesParameter,
    Y_train: Any = None,
    *,
    close: bool = True,
    dense: bool = True,
) -> ScoredRows:
    """Read the inputs of a fit on scores. The rows keep the order of `P`.

    A scored column that only `rules` or `Y_train` name is a label too. A hierarchy term with no
    score only serves to `close` the labels upward. With `dense`, absent scores become 0. Without
    it, sparse scores stay sparse and every hierarchy term is a label.
    """
    user_rules, P = to_rules(rules), read_scores(P)
    validate_row_ids(get_index(P), get_index(Y), ("the scores", "the labels"))
    header, is_sparse = get_column_names(P), isinstance(P, SparseScores)
    label_sets = [_read_named_labels(Y, user_rules, header)]
    if Y_train is not None:
        label_sets.append(_read_training_labels(Y_train, label_sets[0], user_rules))
    known_names = list(dict.fromkeys(name for labels in label_sets for name in labels.names))
    if is_sparse:  # refuses an ambiguous spelling, which would otherwise become a new label
        P.find_columns([*known_names, *get_stated_labels(user_rules)], "The scores")
    names, terms = _choose_labels(label_sets[0].names, known_names, header, user_rules, is_sparse)
    if is_sparse and not dense:
        unused_terms = user_rules.clauses.hierarchy.terms.keys() - terms.values()
        names = list(dict.fromkeys([*names, *terms, *sorted(unused_terms)]))

    all_term_rules = user_rules.resolved(dict.fromkeys([*names, *terms]))
    completed, added_count = [], 0
    for original in label_sets:
        labels = original.add_labels(all_term_rules.labels)
        if close:
            labels, cell_count = labels.close_upward(all_term_rules.logic)
            added_count += cell_count
        labels = labels.select(names)
        completed.append(labels if is_sparse else _mark_unlisted_unknown(labels, original))
    warn_of_closure(added_count)

    user_rules, labels = all_term_rules.resolved(names), completed[0]
    scores = _select_scores(P, names, user_rules, dense, labels.index.name)
    labels = labels.take(align_rows(scores.index, labels.index, ("the scores", "the labels")))
    if isinstance(scores, pd.DataFrame):
        scores = scores.set_axis(labels.index)
    return ScoredRows(scores, labels, user_rules, None if Y_train is None else completed[1])


def select_labels_to_mine(labels: LabelMatrix, user_rules: Rules) -> tuple[str, ...]:
    """Limit an ontology's terms to the most frequent, and those that other user rules name."""
    if len(labels.names) <= _MAX_MINED_LABELS or not user_rules.clauses.hierarchy:
        return labels.names
    frequent_columns = np.argsort(-labels.matrix.sum(axis=0), kind="stable")[:_MAX_MINED_LABELS]
    names = [labels.names[column] for column in np.sort(frequent_columns)]
    hierarchy_rules = set(user_rules.hierarchy_relations)
    for rule in user_rules.relations:
        if rule not in hierarchy_rules:
            names += rule.labels
    return tuple(dict.fromkeys(names))


def _read_named_labels(Y: Any, user_rules: Rules, header: Sequence[str]) -> LabelMatrix:
    """Read `Y`. Unnamed columns take the names in `header`, or else the rules' labels."""
    labels = to_label_matrix(Y)
    if not (len(labels.index) and labels.names):
        raise EntailError("There are no labels to learn from. Give at least one row and one label.")
    labels = labels.infer_names(header, user_rules.declared_labels or ())
    if labels.has_default_names and header and set(header).isdisjoint(labels.names):
        raise EntailError(
            f"The labels have {len(labels.names):,} columns and no names, but the scores have "
            f"{len(header):,}: {format_names(header, 4)}. Name the labels, or give only their "
            "scores."
        )
    return labels.match_spelling(get_stated_labels(user_rules))


def _read_training_labels(Y_train: Any, labels: LabelMatrix, user_rules: Rules) -> LabelMatrix:
    """Read `Y_train` with the names and spellings of `labels`."""
    training_labels = to_label_matrix(Y_train).infer_names(labels.names)
    spellings = [*labels.names, *get_stated_labels(user_rules)]
    training_labels = training_labels.match_spelling(spellings)
    if set(training_labels.names).isdisjoint(labels.names):
        raise EntailError(
            f"Y_train= has the labels {format_names(training_labels.names, 3)}, and none of those "
            f"of the scored rows: {format_names(labels.names, 3)}. Give both the same labels."
        )
    return training_labels


def _choose_labels(
    target_names: Sequence[str],
    known_names: list[str],
    header: list[str],
    user_rules: Rules,
    is_sparse: bool,
) -> tuple[list[str], dict[str, str]]:
    """Return the labels to fit, and the hierarchy term of each name in use that has one.

    `target_names` are the labels of the scored rows, and `known_names` adds those of `Y_train`.
    """
    stated_labels, hierarchy = get_stated_labels(user_rules), user_rules.clauses.hierarchy
    scored = match_names([*known_names, *stated_labels], header, "The scores")
    matched_columns = set(scored.values())
    other_names = [name for column, name in enumerate(header) if column not in matched_columns]
    terms = hierarchy.match_terms([*known_names, *scored, *other_names]) if hierarchy else {}
    names = [name for name in target_names if name in scored or name not in terms or not header]
    names += [*scored, *(name for name in other_names if is_sparse or name in terms)]
    if is_sparse:
        names += stated_labels
    return list(dict.fromkeys(names)), terms


def _mark_unlisted_unknown(labels: LabelMatrix, original: LabelMatrix) -> LabelMatrix:
    """Mark as unknown each label that `original` lacks and none of its labels implies."""
    is_unlisted = ~np.isin(labels.names, original.names) & (labels.matrix.sum(axis=0) == 0)
    if not is_unlisted.any():
        return labels
    every_row = sparse.csr_array(np.ones((len(labels.index), 1), np.int32))
    unknown = every_row @ sparse.csr_array(is_unlisted[None], dtype=np.int32)
    return replace(labels, unknown=unknown if labels.unknown is None else labels.unknown + unknown)


def _select_scores(
    P: Any, names: list[str], user_rules: Rules, dense: bool, id_name: object
) -> pd.DataFrame | SparseScores:
    """Validate the scores of the labels `names`, and return them under those names."""
    if sparse.issparse(P) and P.shape[1:] == (len(names),):
        P = SparseScores(tuple(names), sparse.csr_array(P), pd.RangeIndex(P.shape[0]))
    if not isinstance(P, SparseScores):
        leaks = [leak.name for leak in user_rules.active_leaks]
        return to_probability_frame(P, names, leaks, id_name)
    P.validate()
    columns = match_names(names, P.names, "The scores")
    scores = SparseScores(tuple(columns), P.matrix[:, list(columns.values())], P.index)
    if not dense:
        return scores
    table = pd.DataFrame(scores.matrix.toarray(), scores.index, list(scores.names), float)
    return table.reindex(columns=names, fill_value=0.0)


def select_distinct_rows(
    X: Any,
    labels: LabelMatrix,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    cv: Any,
    keep_duplicates: bool = False,
) -> DistinctRows:
    """Read scikit-learn's `sample_weight`, `groups` and `cv` for the features or scores `X`."""
    row_count = len(labels.index)
    weights = np.ones(row_count)
    if sample_weight is not None:
        weights = _read_row_values(sample_weight, labels, "sample_weight=").astype(float)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise EntailError("Each value of sample_weight= must be 0 or more, and not all zero.")
    duplicate_sets = np.arange(row_count) if keep_duplicates else find_duplicate_groups(X, labels)
    set_weights = np.bincount(duplicate_sets, weights)
    first_rows = np.unique(duplicate_sets, return_index=True)[1]
    indices = np.sort(first_rows[set_weights > 0])
    weights = set_weights[duplicate_sets[indices]]
    group_codes = None
    if groups is not None:
        group_codes = np.unique(_read_row_values(groups, labels, "groups="), return_inverse=True)[1]
    return DistinctRows(
        indices,
        weights / weights.mean(),
        (duplicate_sets if group_codes is None else group_codes)[indices],
        _split_rows(cv, X, labels, group_codes, indices),
    )


def validate_row_metadata(X: Any, sample_weight: object, groups: object) -> None:
    """Refuse a Series of weights or groups whose index could pair with `X` in two ways."""
    for name, values in (("sample_weight=", sample_weight), ("groups=", groups)):
        validate_row_ids(get_index(X), get_index(values), ("X", name))


def _read_row_values(values: ArrayLike, labels: LabelMatrix, name: str) -> NDArray[Any]:
    """Return the parameter `name`, which has one value for each row, in the order of `labels`."""
    array, index = np.asarray(values), get_index(values)
    if array.ndim != 1:
        raise EntailError(f"{name} must have one value for each row, got the shape {array.shape}.")
    row_ids = len(array) if index is None else index
    return array[align_rows(labels.index, row_ids, ("the labels", name))]


def _split_rows(
    cv: Any, X: Any, labels: LabelMatrix, groups: IndexArray | None, indices: IndexArray
) -> list[Fold] | None:
    """Return a splitter's folds as positions in `indices`, or None if `cv` is a number."""
    if isinstance(cv, Integral) and int(cv) >= 2:
        return None
    if isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise EntailError(f"cv= must be a number of folds, 2 or more, or a splitter, got {cv!r}.")
    # A stratified splitter takes one column, so it gets the most frequent label.
    strata = labels.by_column[:, [labels.matrix.sum(axis=0).argmax()]].toarray()[:, 0]
    all_rows = np.arange(len(strata))

    def find_positions(rows: ArrayLike) -> IndexArray:
        return np.flatnonzero(np.isin(indices, all_rows[np.asarray(rows)]))

    splits = check_cv(cv).split(X, strata, groups)
    folds = [(find_positions(train), find_positions(test)) for train, test in splits]
    if not folds:
        raise EntailError("cv= gave no folds. A generator can be used only once, so pass a list.")
    return folds
