"""`check`: errors and probable mistakes in a set of rules."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from entail_logic.compiler.satisfiability import (
    find_consequences,
    format_citations,
    format_contradiction,
)
from entail_logic.data.labels import LabelMatrix, to_label_matrix
from entail_logic.inference.pipeline import Method, Pipeline, choose_method
from entail_logic.logic.relations import Literal, Relation, format_with_source, quote_name
from entail_logic.rules.loader import RuleSource, has_only_taxonomies, load_rules
from entail_logic.rules.problog.grounder import is_rule_clause
from entail_logic.rules.problog.writer import format_label, format_term_names
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import (
    EntailError,
    EntailWarning,
    LimitError,
    RuleError,
    format_count,
    format_names,
    format_suggestion,
)
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit, limit_threads

_MAX_MESSAGES_PER_KIND = 20
_MAX_TABLE_ROWS = 60
_MAX_EXAMPLE_ROWS = 5
_MAX_SEARCHED_IMPLICATIONS = 2_000
_REFIT_COMMAND = "entail-logic mine DATA --probabilities SCORES --no-mine -o FILE"


@dataclass(repr=False)
class Check:
    """The result of `check`. Printing it shows the verdict and its reasons.

    Attributes
    ----------
    errors : list of str
        What prevents the rules from being used, each with its line and a fix.
    warnings : list of str
        What is valid, but probably unintended.
    notes : list of str
        Information that requires no change, such as how each kind of soft rule acts.
    rules : Rules or None
        The rules, if they could be read.
    forced : dict of str to bool
        The labels that can take only one value, and that value.
    support : pandas.DataFrame or None
        With labels, one row for each rule: `rule`, `file`, `line`, `support` (the number of rows
        that test and satisfy it), `exceptions`, and the ids of the `rows` that violate it.
    limits : Limits or None
        Resource limits for compiling the rules, which only `row` does.
    threads : int or None
        The maximum number of threads for `row`.
    """

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rules: Rules | None = None
    forced: dict[str, bool] = field(default_factory=dict)
    support: pd.DataFrame | None = None
    limits: Limits | None = None
    threads: int | None = None

    @property
    def ok(self) -> bool:
        """Whether there are no errors."""
        return not self.errors

    @property
    def verdict(self) -> str:
        """Whether the rules can be used, with the number of errors or warnings."""
        if self.rules is None or not self.ok:
            return f"These rules cannot be used: {format_count(len(self.errors), 'error')}."
        return (
            f"These rules can be used. No errors, {format_count(len(self.warnings), 'warning')}.\n"
            f"{self.rules.summary()}."
        )

    @cached_property
    def row(self) -> pd.DataFrame | None:
        """The file's example row, `before` and `after` correction; None without one model's row."""
        if not (self.ok and self.rules):
            return None
        example = self.rules.metadata.example_row
        if (
            self.rules.weights.combination
            or not example
            or not example.keys() >= set(self.rules.labels)
        ):
            return None
        with limit_threads(self.threads):
            pipeline = Pipeline(self.rules, limits=self.limits)
        names = pipeline.labels + pipeline.leaks
        before = pd.Series({name: example.get(name, 0.5) for name in names})
        after = pd.Series(pipeline.correct(before.to_dict(), self.threads))
        return pd.DataFrame({"before": before, "after": after.reindex(before.index)})

    def format_findings(self) -> list[str]:
        """Format the warnings and the notes.

        Returns
        -------
        list of str
            One paragraph for each.
        """
        paragraphs = [f"Warning: {warning}" for warning in self.warnings]
        return paragraphs + [f"Note: {note}" for note in self.notes]

    def format_tables(self) -> list[str]:
        """Format `support` and `row`, where they exist.

        Returns
        -------
        list of str
            One text table for each.
        """
        if self.rules is None:
            return []
        tables = []
        if self.support is not None and len(self.support):
            tables.append(_format_support(self.support, self.rules))
        try:
            row = self.row
        except LimitError as error:
            return [*tables, f"The file's own row is not shown. {error}"]
        if row is not None:
            term_names = self.rules.term_names
            row = row.rename(
                {term: f"{term} {format_label(term, term_names)}" for term in term_names}
            )
            table = row.to_string(float_format="{:.6f}".format, max_rows=_MAX_TABLE_ROWS)
            tables.append(f"The file's own row, corrected:\n{table}")
        return tables

    def __repr__(self) -> str:
        errors = [f"Error: {error}" for error in self.errors]
        return "\n\n".join([self.verdict, *errors, *self.format_findings()])


@apply_thread_limit
def check(
    *rules: RuleSource | Iterable[RuleSource],
    Y: Any = None,
    labels: Iterable[str] | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Check:
    """Find errors and probable mistakes in rules, and count the rows for and against each rule.

    Parameters
    ----------
    *rules : Rules, path or list of those
        The rules, which are checked together.
    Y : table or array-like of shape (n_rows, n_labels), or list of sets, optional
        Labels to test the rules on. A row whose unknown labels leave a rule undetermined counts
        neither for nor against it.
    labels : iterable of str, optional
        The label names, for rules that declare none.
    limits : Limits, optional
        Resource limits for compiling the rules.
    threads : int, optional
        The maximum number of threads. The default is all cores.

    Returns
    -------
    Check
        The errors, warnings and notes. Errors in the rules are returned here, not raised.

    Raises
    ------
    EntailError
        If `Y` is not a valid table of labels.

    Examples
    --------
    >>> result = check("rules/toy.pl", "rules/toy_extras.pl")
    >>> result.ok, result.forced
    (True, {'C': True})
    """
    result = Check(limits=limits, threads=threads)
    data = None if Y is None else to_label_matrix(Y)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", EntailWarning)
            loaded = load_rules(*rules, labels=labels)
        result.warnings += [str(each.message) for each in caught if each.category is EntailWarning]
        if data is not None:
            data = data.match_spelling(loaded.labels)
        names = data.names if data is not None and loaded.declared_labels is None else None
        result.rules = loaded = loaded.resolved(names)
    except EntailError as error:
        result.errors += error.args if isinstance(error, RuleError) else [str(error)]
        return result

    # Implications alone can neither contradict each other nor force a label.
    hard_count = sum(rule.hard for rule in loaded.relations)
    implication_count = len(loaded.logic.select_hard_positive("implies"))
    if hard_count == implication_count > _MAX_SEARCHED_IMPLICATIONS:
        result.notes.append(
            "The hard rules are one large hierarchy; it was not searched for redundant rules."
        )
    elif not has_only_taxonomies(loaded):
        _check_consequences(result, loaded)
    _add_warnings(result, "leaks without their rules", _describe_orphaned_leaks(loaded))
    _add_warnings(result, "rules without their intended effect", _describe_ineffective(loaded))
    _check_soft_rules(result, loaded)
    _check_bypassed_terms(result, loaded)
    if data is not None:
        _check_support(result, loaded, data)
    if loaded._is_edited_since_fit:
        result.notes.append(
            "The rules were changed after their weights were fitted. The weights follow the "
            f"change, and fitting them again would gain a little more: {_REFIT_COMMAND}"
        )
    return result


def _add_warnings(result: Check, kind: str, messages: Iterable[str]) -> None:
    """Add the first messages of one kind, and the count of the others."""
    messages = list(messages)
    result.warnings += messages[:_MAX_MESSAGES_PER_KIND]
    if len(messages) > _MAX_MESSAGES_PER_KIND:
        result.warnings.append(f"There are {len(messages) - _MAX_MESSAGES_PER_KIND:,} more {kind}.")


def _check_consequences(result: Check, rules: Rules) -> None:
    consequences = find_consequences(rules.logic)
    if conflict := consequences.contradiction:
        result.errors.append(_append_term_names(format_contradiction(conflict), conflict, rules))
    result.forced = {literal.label: literal.positive for literal in consequences.forced}
    forced_messages = (
        _describe_forced_label(literal, causes, rules)
        for literal, causes in consequences.forced.items()
    )
    _add_warnings(result, "forced labels", forced_messages)
    # Redundancy among mined rules and a taxonomy's links is expected, so it is not reported.
    links = set(rules.hierarchy_relations)
    redundancy_messages = (
        _describe_redundant_rule(rule, causes, rules)
        for rule, causes in consequences.redundant
        if not all(each.mined or (each in links and each.derived) for each in (rule, *causes))
    )
    _add_warnings(result, "redundant rules", redundancy_messages)
    if not consequences.complete:
        result.warnings.append(
            "The search for forced labels and redundant rules reached its limit, so there may be "
            "more. Correcting with these rules still stops at any contradiction."
        )


def _describe_forced_label(literal: Literal, causes: list[Relation], rules: Rules) -> str:
    name = quote_name(literal.label)
    if literal.label in rules.term_names:
        name += f" ({format_label(literal.label, rules.term_names)})"
    message = f"{name} is forced to be always {'true' if literal.positive else 'false'}"
    if not causes:
        return f"{message}, whatever its score."
    message += (
        f", by:{format_citations(causes)}\n"
        "Its score is then ignored. If that is unintended, change or delete a line above."
    )
    return _append_term_names(message, causes, rules)


def _describe_redundant_rule(rule: Relation, causes: list[Relation], rules: Rules) -> str:
    reason = f"follows from:{format_citations(causes)}" if causes else "can never be broken."
    hint = "" if rule.derived else "\nDeleting it would change nothing."
    message = f"{format_with_source(rule)} is redundant, as it {reason}{hint}"
    return _append_term_names(message, causes, rules)


def _append_term_names(message: str, cited_rules: Sequence[Relation], rules: Rules) -> str:
    """Append the terms' names, as a comment, to each line of `message` that cites a rule."""
    if not rules.term_names:
        return message
    comments = {
        format_with_source(rule): format_term_names(rule, rules.term_names) for rule in cited_rules
    }
    lines = []
    for line in message.split("\n"):
        comment = comments.get(line.strip())
        lines.append(f"{line}  % {comment}" if comment else line)
    return "\n".join(lines)


def _describe_orphaned_leaks(rules: Rules) -> Iterator[str]:
    relations, active_leaks = set(rules.relations), set(rules.active_leaks)
    for leak in rules.leaks:
        if leak not in active_leaks:
            missing = " and ".join(str(rule) for rule in leak.needs if rule not in relations)
            yield (
                f"{leak.source or 'The leak'}: {leak.name} is orphaned and ignored, as it requires "
                f"the hard rule {missing}. You can delete it."
            )


def _describe_ineffective(rules: Rules) -> Iterator[str]:
    """Describe clauses that derive no rule, rules of strength 0, and repeated soft rules."""
    used_sources = {rule.source for rule in rules.relations if rule.derived}
    for clause in filter(is_rule_clause, rules.clauses.program):
        if clause.source not in used_sources:
            yield f"{clause.source}: this gives no rule, as nothing meets its conditions."
    soft_rules = defaultdict(list)
    for rule in rules.relations:
        if rule.strength == 0 and not rule.learned:
            yield f"{format_with_source(rule)} has no effect, as its strength is 0."
        elif not rule.hard:
            soft_rules[rule.identity].append(rule)
    for duplicates in soft_rules.values():
        if len(duplicates) > 1:
            yield (
                f"One soft rule is stated {len(duplicates)} times, and each counts:"
                f"{format_citations(duplicates)}"
            )


def _check_soft_rules(result: Check, rules: Rules) -> None:
    """Report how each kind of soft rule acts. A user's rule with no effect is a warning."""
    weights = rules.weights
    update_rules = set(weights.split_logic(rules.logic)[1])
    has_circuit = choose_method(rules) is not Method.PROJECTION or not weights.is_fitted
    stated, in_fit, learned, unlearned, mined_count = [], [], [], [], 0
    for rule in rules.relations:
        if rule.learned and rule.strength > 0:
            learned.append(rule)
        elif rule.learned:
            unlearned.append(rule)
        elif rule.fitted:
            mined_count += 1
        elif rule in update_rules and rule.strength > 0:
            stated.append(rule)
        elif rule.is_user_soft and rule.strength > 0 and weights.is_fitted:
            in_fit.append(rule)

    def add_message(messages: list[str], text: str, cited_rules: list[Relation]) -> None:
        if cited_rules:
            message = f"{text}:{_format_rule_list(cited_rules)}"
            messages.append(_append_term_names(message, cited_rules, rules))

    refit = f"After a refit ({_REFIT_COMMAND}) they act at their stated strength"
    add_message(
        result.notes, "These soft rules act at their stated strength, after the fit", stated
    )
    add_message(result.notes, "These t(_) rules act at the strength that a fit learned", learned)
    text = f"These t(_) rules have no effect until a fit ({_REFIT_COMMAND}) finds that they help"
    add_message(result.warnings, text, unlearned)
    if has_circuit:
        text = "These soft rules are inside the fit, whose weights offset part of their effect"
        add_message(result.notes, f"{text}. {refit}", in_fit)
    else:
        text = "These soft rules have no effect, as they are inside a fit that uses no circuit"
        add_message(result.warnings, f"{text}. {refit}", in_fit)
    if mined_count and has_circuit:
        result.notes.append(f"Mined soft rules: {mined_count:,}. Each fit sets their strengths.")
    elif mined_count:
        result.notes.append(
            f"Mined soft rules: {mined_count:,}. They have no effect, as the fit uses no circuit."
        )


def _format_rule_list(rules: Sequence[Relation]) -> str:
    lines = [f"\n  {format_with_source(rule)}" for rule in rules[:_MAX_MESSAGES_PER_KIND]]
    if len(rules) > _MAX_MESSAGES_PER_KIND:
        lines.append(f"\n  and {len(rules) - _MAX_MESSAGES_PER_KIND:,} more")
    return "".join(lines)


def _check_bypassed_terms(result: Check, rules: Rules) -> None:
    hierarchy = rules.clauses.hierarchy
    if not hierarchy or rules.declared_labels is None:
        return
    label_terms = set(hierarchy.match_terms(rules.labels).values())
    bypassed = [term for term in hierarchy.terms if term not in label_terms]
    if not bypassed:
        return
    if hierarchy.names:  # a published ontology, of which most models predict only a part
        result.notes.append(
            f"Terms of the hierarchy that are not labels: {len(bypassed):,}. Each label implies "
            "its nearest ancestors that are labels."
        )
    else:
        result.warnings.append(
            "These terms of the hierarchy are not labels, and are bypassed: "
            f"{format_names(bypassed)}. If one should be a label, check its spelling."
        )


def _check_support(result: Check, rules: Rules, data: LabelMatrix) -> None:
    rule_labels = dict.fromkeys(label for rule in rules.relations for label in rule.labels)
    if missing := [label for label in rule_labels if label not in data.columns]:
        hint = format_suggestion(missing[0], data.names)
        result.errors.append(
            f"The data has no label {format_names(missing)}.{hint} "
            "Pass data with every label that the rules name."
        )
        return
    support_counts, violating_ids = [], []
    violations_by_hint: dict[str, list[tuple[Relation, list[object]]]] = defaultdict(list)
    for rule in rules.relations:
        is_satisfied, is_violated = data.evaluate(rule.condition)
        is_tested = data.find_satisfying_rows((rule.premise,))
        support_counts.append(int((is_satisfied & is_tested).sum()))
        row_ids = data.index[is_violated].tolist() if is_violated.any() else []
        violating_ids.append(row_ids)
        if row_ids and rule.hard:
            violations_by_hint[_get_violation_hint(rule, rules)].append((rule, row_ids))
    result.support = rules.to_frame()[["rule", "file", "line"]].assign(
        support=support_counts,
        exceptions=list(map(len, violating_ids)),
        rows=pd.Series(violating_ids, dtype=object),
    )
    for hint, violations in violations_by_hint.items():
        violations.sort(key=lambda violation: -len(violation[1]))
        lines = [f"The data breaks {format_count(len(violations), 'hard rule')}. {hint}"]
        for rule, row_ids in violations[:_MAX_MESSAGES_PER_KIND]:
            examples = format_names(row_ids, _MAX_EXAMPLE_ROWS)
            lines.append(_append_term_names(f"  {format_with_source(rule)}", [rule], rules))
            lines.append(f"    broken by {format_count(len(row_ids), 'row')}: {examples}")
        if len(violations) > _MAX_MESSAGES_PER_KIND:
            lines.append(f"  and {len(violations) - _MAX_MESSAGES_PER_KIND:,} more")
        result.warnings.append("\n".join(lines))


def _get_violation_hint(rule: Relation, rules: Rules) -> str:
    if rule.mined:
        return "They were mined from other rows. Fix these rows, or mine again with them included."
    if rule.derived and rule.kind == "implies" and rules.clauses.hierarchy:
        return (
            "These rows have a term without its parent. If they list only the most specific terms, "
            "that is fine: fitting adds the parents. Otherwise fix the rows."
        )
    return "Fix the rows or, if a rule has real exceptions, write 0.9:: before it to make it soft."


def _format_support(support: pd.DataFrame, rules: Rules) -> str:
    table = support.sort_values("exceptions", ascending=False, kind="stable")
    lines = [
        "The rows that test each rule and keep it, and the rows that break it:",
        "   kept  broken  rule",
    ]
    for index, count, row_ids in zip(table.index, table["support"], table["rows"], strict=True):
        rule = rules.relations[index]
        line = f"{count:7,} {len(row_ids):7,}  {rule}"
        if row_ids:
            line += f"  broken by rows {format_names(row_ids, _MAX_EXAMPLE_ROWS)}"
        if not rule.over_all_labels and (names := format_term_names(rule, rules.term_names)):
            line += f"  % {names}"
        lines.append(line)
    return "\n".join(lines)
