"""Present rules to a reader: grouped by topic, as a table, as text, or as a one-line summary."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from html import escape
from typing import Any

import pandas as pd

from entail_logic.logic.cardinality import merge_cardinality_rules
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.rules.problog.writer import build_line
from entail_logic.utils.errors import format_count
from entail_logic.weights.model import Weights

_MAX_DISPLAYED_RULES = 30
_COLUMN_TYPES: dict[str, Any] = {
    "rule": object,
    "kind": object,
    "labels": object,
    "strength": float,
    "support": "Int64",
    "exceptions": "Int64",
    "p_value": float,
    "file": object,
    "line": "Int64",
}


def sort_by_topic(relations: Sequence[Relation]) -> list[Relation]:
    """Return the mined rules, grouped by `topic` label. Rules over all labels come last."""
    mined = [rule for rule in relations if rule.mined]
    local_rules = [rule for rule in mined if rule.labels and not rule.over_all_labels]
    global_rules = [rule for rule in mined if rule.over_all_labels or not rule.labels]
    label_support = Counter[str]()
    for rule in local_rules:
        label_support.update(dict.fromkeys(rule.labels, _compute_weighted_support(rule)))
    parents = defaultdict(set)
    for rule in relations if local_rules else ():
        if rule.kind == "implies" and rule.hard:
            parents[rule.labels[0]].add(rule.labels[-1])

    def choose_topic(rule: Relation) -> str:
        first, last = rule.labels[0], rule.labels[-1]
        if rule.kind == "implies" and rule.hard:  # the parent, even if it implies its only child
            return first if first in parents[last] else last
        if rule.if_labels:
            return rule.if_labels[0]
        common_parents = set.intersection(*(parents[label] for label in rule.labels))
        return min(common_parents or rule.labels, key=lambda label: (-label_support[label], label))

    local_rules.sort(key=lambda rule: (not rule.hard, -_compute_weighted_support(rule), str(rule)))
    global_rules.sort(key=lambda rule: (rule.count, rule.kind != "at_least"))
    groups: dict[str, list[Relation]] = defaultdict(list)
    for rule in local_rules:
        groups[choose_topic(rule)].append(rule)
    grouped = (replace(rule, topic=topic) for topic, rules in groups.items() for rule in rules)
    return [*grouped, *global_rules]


def build_frame(relations: Sequence[Relation]) -> pd.DataFrame:
    rows = [
        (
            str(rule),
            rule.kind,
            rule.labels,
            rule.strength,
            *(rule.evidence or (None, None, None)),
            *(rule.source or (None, None)),
        )
        for rule in relations
    ]
    return pd.DataFrame(rows, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)


def format_text(relations: Sequence[Relation], term_names: Mapping[str, str], summary: str) -> str:
    rules = merge_cardinality_rules(relations)
    lines = [str(build_line(rule, term_names)) for rule in rules[:_MAX_DISPLAYED_RULES]]
    if omitted_count := len(rules) - len(lines):
        lines.append(f"% and {omitted_count:,} more; to_frame() lists them all")
    return "\n".join([f"% {summary}", *lines])


def format_html(relations: Sequence[Relation], summary: str) -> str:
    table = build_frame(relations).drop(columns=["kind", "labels"]).dropna(axis=1, how="all")
    return f"<p>{escape(summary)}</p>{table.to_html(max_rows=_MAX_DISPLAYED_RULES, na_rep='')}"


def format_summary(logic: Logic, label_count: int, weights: Weights) -> str:
    rules = merge_cardinality_rules(logic.relations)
    parts = [f"{format_count(len(rules), 'rule')} over {format_count(label_count, 'label')}"]
    if soft_count := sum(not (isinstance(rule, Relation) and rule.hard) for rule in rules):
        parts.append(f"{soft_count:,} soft")
    if logic.active_leaks:
        parts.append(format_count(len(logic.active_leaks), "leak"))
    if weights.calibration or weights.adjustments:
        parts.append("calibrated")
    return ", ".join(parts)


def _compute_weighted_support(rule: Relation) -> int:
    return round(rule.support * rule.strength)
