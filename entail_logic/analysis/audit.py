"""`audit`: the cells of a label table that are probably wrong."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logit

from entail_logic.analysis.evaluate import validate_single_model
from entail_logic.analysis.label_noise import compute_label_posteriors, fit_held_out_models
from entail_logic.analysis.repair import Repairs, find_repairs
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores, is_sparse
from entail_logic.estimators.inputs import read_labels_and_rules, read_scored_rows
from entail_logic.fit.score_checks import validate_scores
from entail_logic.logic.relations import Relation
from entail_logic.mining.calibrated import mine_approximate_rules
from entail_logic.mining.counts import count_pairs
from entail_logic.mining.merging import merge_rules
from entail_logic.rules.loader import RuleSource
from entail_logic.rules.ruleset import Rules
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, ParameterError, format_count
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit
from entail_logic.weights.ops import FloatArray, IndexArray

log = logging.getLogger(__name__)

_HARD_RULE_SCORE = 30.0  # exceeds the score of any mined rule's violation
# The cost of a repair that leaves a rule violated. Flipping a cell costs about 1.
_USER_HARD_PENALTY = 1e6
_USER_SOFT_PENALTY = 1e4
_MINED_PENALTY = 1e2
_MIN_FLIP_COST = 1e-3  # the cost of an unknown label, which may take either value
_CHUNK_CELLS = 4_000_000
_NO_RULE = -1


class _AuditRule(NamedTuple):
    """A rule that rows are tested against, with its columns in the result."""

    rule: Relation
    penalty: float
    text: str
    support: int | None = None
    exceptions: int | None = None

    @property
    def violation_score(self) -> float:
        return _HARD_RULE_SCORE if self.rule.hard else float(-np.log1p(-self.rule.strength))


class _SuspectCells(NamedTuple):
    """Parallel arrays with one entry for each row of the result."""

    rows: IndexArray
    columns: IndexArray
    rule_indices: IndexArray  # of a violated rule, or _NO_RULE
    is_flipped: NDArray[np.bool_]
    scores: FloatArray


@apply_thread_limit
def audit(
    Y: Any,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    probabilities: Any = None,
    *,
    mine: bool = True,
    tolerance: float = 0.05,
    min_score: float = 0.01,
    check_scores: bool = True,
    limits: Limits | None = None,
    threads: int | None = None,
) -> pd.DataFrame:
    """List the labels that are probably wrong, the most suspicious first.

    With `probabilities`, every cell is ranked by the probability that it is wrong. Without, the
    result is the smallest set of changes that makes each row satisfy the rules.

    Parameters
    ----------
    Y : table or array-like of shape (n_rows, n_labels), or list of sets
        The labels to audit, in any form that `mine` accepts. NaN is an unknown label.
    rules : Rules, path or list of those, optional
        The user's rules. Rules that were fitted on this model's scores are used as they are;
        otherwise `probabilities` are fitted on three folds of `Y`.
    probabilities : table, array or sparse matrix of shape (n_rows, n_labels), optional
        A model's scores for the same rows, which must be held out from its training.
    mine : bool, default=True
        Whether to mine rules from `Y` in addition to `rules`.
    tolerance : float in [0, 1), default=0.05
        The maximum fraction of a mined rule's supporting rows that may violate it.
    min_score : float in [0, 1), default=0.01
        With `probabilities`, the minimum error probability of a listed cell. 0 lists every cell.
    check_scores : bool, default=True
        Whether to reject `probabilities` that do not predict `Y`.
    limits : Limits, optional
        Resource limits for compiling the rules.
    threads : int, optional
        The maximum number of threads. The default is all cores.

    Returns
    -------
    pandas.DataFrame
        One row for each cell: `row` (from the index of `Y`), `label`, a violated `rule`, the
        `given` and `proposed` values, the `score`, and a mined rule's `support` and `exceptions`.

    Raises
    ------
    EntailError
        If a parameter is out of range, there is nothing to audit with, or `probabilities` do not
        match `Y`.

    Examples
    --------
    >>> tags = [{"cat", "pet"}] * 40 + [{"pet"}] * 20 + [{"car"}] * 60 + [{"cat"}]
    >>> audit(tags)[["row", "label", "proposed", "rule"]]
       row label  proposed                   rule
    0  120   pet         1  implies("cat", "pet")
    """
    for name, value in {"tolerance": tolerance, "min_score": min_score}.items():
        if not 0 <= value < 1:
            raise ParameterError(f"{name}= must be at least 0 and less than 1, got {value}.")
    if probabilities is None:
        if rules is None and not mine:
            raise EntailError("There are no rules to audit with. Pass rules=, or enable mining.")
        labels, user_rules = read_labels_and_rules(Y, rules)
        audit_rules = _collect_rules(labels, user_rules, mine, tolerance)
        return _build_table(list(_find_minimal_repairs(labels, audit_rules)), labels, audit_rules)

    validate_single_model(probabilities)
    dense_scores, labels, user_rules, _ = read_scored_rows(probabilities, Y, rules, close=False)
    scores: pd.DataFrame | SparseScores = dense_scores
    if is_sparse(probabilities):  # `dense_scores` has 0 for each absent score
        scores = SparseScores(labels.names, sparse.csr_array(dense_scores), labels.index)
    closed_labels, _ = labels.close_upward(user_rules.logic)
    if check_scores:
        validate_scores(scores, closed_labels)
    # If most rows omit ancestors, that is a convention and no evidence against their terms.
    omits_ancestors = np.mean(closed_labels.matrix.sum(axis=1) > labels.matrix.sum(axis=1)) > 0.5
    observed_labels = closed_labels if omits_ancestors else labels
    audit_rules = _collect_rules(labels, user_rules, mine, tolerance)
    models = fit_held_out_models(user_rules, scores, labels, mine, limits)
    log.info(models[0].pipeline.describe())
    has_absent_scores = isinstance(scores, SparseScores)
    posteriors = compute_label_posteriors(models, dense_scores, observed_labels, has_absent_scores)
    chunks = [
        _rank_cells(labels.take(rows), rows, chunk_posteriors, audit_rules, min_score)
        for rows, chunk_posteriors in posteriors
    ]
    table = _build_table(chunks, labels, audit_rules)
    changes = format_count(int((table["given"] != table["proposed"]).sum()), "label")
    log.info(f"Proposed changing {changes}. The other listed labels are less likely to be wrong.")
    return table


def _collect_rules(
    labels: LabelMatrix, rules: Rules, mine: bool, tolerance: float
) -> list[_AuditRule]:
    """Return the user's rules, then the mined ones that they do not repeat or rule out."""
    # Fitted soft rules describe correlations, and many correct rows violate them.
    unfitted = tuple(rule for rule in rules.relations if not rule.fitted)
    user_rules = rules._replace_logic(relations=unfitted)
    audit_rules = [
        _AuditRule(part, _USER_HARD_PENALTY if rule.hard else _USER_SOFT_PENALTY, str(rule))
        for rule in user_rules.relations
        for part in rule.parts
    ]
    with progress.track_task("Mining rules"):
        candidates = mine_approximate_rules(count_pairs(labels), tolerance) if mine else []
        # A repair must satisfy all rules together, so conflicts are resolved on their hard forms.
        hard_forms = [replace(rule, strength=1.0) for rule in candidates]
        merged = merge_rules(Rules._from_relations(hard_forms, user_rules.labels), user_rules).rules
        accepted = set(merged.relations) - set(user_rules.relations)
    mined_rules = []
    for rule, hard_form in zip(candidates, hard_forms, strict=True):
        if hard_form in accepted:
            assert rule.evidence
            support, exceptions = rule.evidence.support, rule.evidence.exceptions
            mined_rules.append(
                _AuditRule(rule, _MINED_PENALTY, str(hard_form), support, exceptions)
            )
    return audit_rules + sorted(mined_rules, key=lambda each: each.rule.hard)


def _find_violations(
    labels: LabelMatrix, audit_rules: Sequence[_AuditRule]
) -> Iterator[tuple[int, IndexArray]]:
    """Yield each rule's index and the rows whose known labels violate it."""
    for rule_index, audit_rule in enumerate(audit_rules):
        if audit_rule.exceptions != 0:  # a mined rule with no exception only constrains repairs
            _, is_violated = labels.evaluate(audit_rule.rule.condition)
            yield rule_index, np.flatnonzero(is_violated)


def _repair_rows(
    labels: LabelMatrix, costs: FloatArray, audit_rules: Sequence[_AuditRule]
) -> Repairs:
    rules, penalties = [each.rule for each in audit_rules], [each.penalty for each in audit_rules]
    return find_repairs(labels, costs, rules, penalties)


def _find_minimal_repairs(
    labels: LabelMatrix, audit_rules: Sequence[_AuditRule]
) -> Iterator[_SuspectCells]:
    """Yield the fewest flips that repair each violating row, in chunks of rows."""
    row_scores = np.full(len(labels.index), -np.inf)
    for rule_index, rows in _find_violations(labels, audit_rules):
        row_scores[rows] = np.maximum(row_scores[rows], audit_rules[rule_index].violation_score)
    violating_rows = np.flatnonzero(np.isfinite(row_scores))
    # Tie-break: missing tags are more common than spurious ones, which are seldom rare tags.
    positive_counts = labels.matrix.sum(axis=0)
    removal_costs = 0.005 * (2 - positive_counts / positive_counts.max(initial=1))
    chunk_size, flip_count = max(1, _CHUNK_CELLS // len(labels.names)), 0
    with progress.track_task("Finding the smallest fixes", len(violating_rows)) as advance:
        for chunk in np.split(violating_rows, range(chunk_size, len(violating_rows), chunk_size)):
            chunk_labels = labels.take(chunk)
            values = chunk_labels.to_dense()
            costs = np.nan_to_num(1 + values * removal_costs, nan=_MIN_FLIP_COST)
            repairs = _repair_rows(chunk_labels, costs, audit_rules)
            is_known = ~np.isnan(values[repairs.rows, repairs.columns])
            rows = chunk[repairs.rows[is_known]]
            yield _SuspectCells(
                rows,
                repairs.columns[is_known],
                repairs.rule_indices[is_known],
                np.ones(len(rows), bool),
                row_scores[rows],
            )
            flip_count += len(rows)
            advance(len(chunk))
    message = f"{len(violating_rows):,} of {len(row_scores):,} rows break a rule."
    if flip_count:
        message += f" Changing {format_count(flip_count, 'cell')} would fix them."
    log.info(message)


def _rank_cells(
    labels: LabelMatrix,
    rows: IndexArray,
    posteriors: FloatArray,
    audit_rules: Sequence[_AuditRule],
    min_score: float,
) -> _SuspectCells:
    """Propose each label's more probable value, repaired to satisfy the user's hard rules."""
    observed, proposed = labels.to_dense(), posteriors > 0.5
    hard_rules = [each for each in audit_rules if each.penalty == _USER_HARD_PENALTY]
    proposal = LabelMatrix(labels.names, sparse.csr_array(proposed).astype(np.int32), labels.index)
    invalid_rows = np.flatnonzero(proposal.find_violating_rows(each.rule for each in hard_rules))
    costs = _MIN_FLIP_COST + np.abs(logit(posteriors[invalid_rows].clip(1e-9, 1 - 1e-9)))
    repairs = _repair_rows(proposal.take(invalid_rows), costs, hard_rules)
    proposed[invalid_rows[repairs.rows], repairs.columns] ^= True

    rule_indices = np.full(observed.shape, _NO_RULE, np.intp)
    # In reverse, so that the user's rules overwrite the mined ones.
    for rule_index, violating_rows in reversed(list(_find_violations(labels, audit_rules))):
        if len(violating_rows):
            for label in audit_rules[rule_index].rule.labels:
                rule_indices[violating_rows, labels.columns[label]] = rule_index
    scores, is_flipped = np.abs(posteriors - observed).clip(0, 1), observed == 1 - proposed
    cells = np.nonzero((scores >= min_score) | is_flipped)
    return _SuspectCells(
        rows[cells[0]], cells[1], rule_indices[cells], is_flipped[cells], scores[cells]
    )


def _build_table(
    chunks: list[_SuspectCells], labels: LabelMatrix, audit_rules: Sequence[_AuditRule]
) -> pd.DataFrame:
    cells = _SuspectCells._make(map(np.concatenate, zip(*chunks, strict=True)))
    order = np.lexsort((cells.columns, cells.rows, -cells.scores))
    cells = _SuspectCells._make(values[order] for values in cells)
    given = labels.matrix[cells.rows, cells.columns].astype(int) if len(order) else np.zeros(0, int)
    rules = pd.DataFrame(audit_rules, columns=_AuditRule._fields).reindex(cells.rule_indices)
    table = pd.DataFrame(
        {
            "row": labels.index[cells.rows].to_flat_index(),
            "label": np.array(labels.names, object)[cells.columns],
            "rule": rules["text"].array,
            "given": given,
            "proposed": given ^ cells.is_flipped,
            "score": cells.scores.round(6),
            "support": rules["support"].astype("Int64").array,
            "exceptions": rules["exceptions"].astype("Int64").array,
        }
    )
    table.attrs["for_spreadsheets"] = True  # `write_table` then escapes labels such as "=1+1"
    return table
