"""`mine`: from labels to hard rules with neutral weights."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from entail_logic.data.containers import is_partitioned
from entail_logic.data.labels import LabelMatrix, to_label_matrix
from entail_logic.fit.neutral import add_neutral_weights
from entail_logic.mining.calibrated import mine_calibrated_rules, select_countable_labels
from entail_logic.mining.counts import PartitionedLabels, compute_input_frequencies, count_pairs
from entail_logic.mining.merging import get_stated_labels, merge_rules
from entail_logic.mining.options import MiningOptions
from entail_logic.mining.paper import mine_paper_rules
from entail_logic.mining.report import MiningReport
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit

log = logging.getLogger(__name__)

_NEUTRAL_NOTE = (
    "With no scores to fit on, the weights are neutral: results are consistent, and about as "
    "accurate as the scores. To gain, give held-out scores to mine --probabilities or Corrector."
)


class MiningResult(NamedTuple):
    rules: Rules
    report: MiningReport


@apply_thread_limit
def mine(
    Y: Any,
    *,
    method: str = "calibrated",
    kinds: str | Iterable[str] | None = None,
    min_support: int | None = None,
    min_exclusion_support: int | None = None,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Rules:
    """Find the rules that every row of labels satisfies, and give them neutral weights.

    Parameters
    ----------
    Y : table or array-like of shape (n_rows, n_labels), or sequence of sets of str
        The labels: 0/1 in a pandas, polars, Arrow or Dask table, an array or a SciPy sparse
        matrix, or a set of tags for each row. NaN is an unknown label.
    method : {"calibrated", "paper"}, default "calibrated"
        "calibrated" keeps the fewest rules that should also hold on new rows. "paper" keeps
        every rule with no exception, and gives no weights.
    kinds : str or iterable of str, optional
        Any of "implies", "exclusive" and "at_least_one". The default is all three.
    min_support : int, optional
        The minimum number of rows that test and satisfy a rule. The default is 2.
    min_exclusion_support : int, optional
        The minimum number of rows with each member of an exclusive set. The default is
        `min_support`, which the paper's method doubles until there are at most 1,000 sets.
    rules : Rules, path, or list of these, optional
        Your own rules. They are part of the result, and override mined rules in any conflict.
    limits : Limits, optional
        Bounds on compiling the rules, which the neutral weights require.
    threads : int, optional
        The maximum number of threads. The default is one per core.

    Returns
    -------
    Rules
        The mined rules and `rules`, declared over the labels of `Y`.

    Raises
    ------
    EntailError
        If `Y` is empty or has a cell that is not a label, if an option is invalid, or if `rules`
        contradict each other.
    LimitError
        If `Y` has too many labels, or compiling exceeds `limits`.

    See Also
    --------
    Corrector : Also mines soft rules, and fits the weights to a model's scores.

    Examples
    --------
    >>> tags = [{"cat", "pet"}, {"cat", "pet"}, {"pet"}, {"car"}, {"car"}]
    >>> for rule in mine(tags, method="paper", kinds="implies").relations:
    ...     print(rule)
    implies("cat", "pet")
    """
    options = MiningOptions(method, kinds, min_support, min_exclusion_support, limits)
    mined, report = mine_rules(Y, options, None if rules is None else to_rules(rules))
    for message in report.format_messages():
        log.info(message)
    if method == "paper":
        return mined
    log.info(_NEUTRAL_NOTE)
    mined = mined._replace_metadata(fit_notes=(_NEUTRAL_NOTE,))
    return add_neutral_weights(mined, limits or Limits())


def mine_rules(Y: Any, options: MiningOptions, user_rules: Rules | None = None) -> MiningResult:
    """Mine the hard rules of `Y` and merge them with `user_rules`, without weights or logging."""
    with progress.track_task("Mining rules"):
        labels = PartitionedLabels.from_frame(Y) if is_partitioned(Y) else to_label_matrix(Y)
        implied_cell_count = 0
        if user_rules is not None:
            if isinstance(labels, LabelMatrix):
                labels = labels.match_spelling(get_stated_labels(user_rules))
            user_rules = user_rules.resolved(labels.names)
            if options.method != "paper":
                labels, implied_cell_count = labels.close_upward(user_rules.logic)
        if options.method == "paper":
            counts = count_pairs(labels)
        else:
            counts = count_pairs(select_countable_labels(labels, user_rules or Rules()))
        if not (counts.row_count and counts.names):
            raise EntailError(
                f"There is nothing to mine in {counts.row_count:,} rows of {len(counts.names):,} "
                "labels. Give at least one row and one label."
            )

        if options.method == "paper":
            logic, report = mine_paper_rules(counts, options)
        else:
            logic, report = mine_calibrated_rules(labels, counts, user_rules or Rules(), options)
        report = replace(report, implied_cell_count=implied_cell_count)
        rules = Rules(logic)._replace_metadata(
            notes=tuple(report.format_notes()),
            example_row=compute_input_frequencies(labels, counts, logic.leaks),
        )
        if user_rules is not None:
            rules, conflicts = merge_rules(rules, user_rules)
            report = replace(report, conflicts={**report.conflicts, **conflicts})
        return MiningResult(rules if options.method == "paper" else rules._sort_relations(), report)
