"""`Rules`: relations over labels, with their leaks, weights and origin."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from entail_logic.logic.cardinality import round_cardinality_rules
from entail_logic.logic.hierarchy import Hierarchy
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Leak, Literal, Relation, Source
from entail_logic.rules import display
from entail_logic.rules.problog.editor import save_text
from entail_logic.rules.problog.grounder import ground_program
from entail_logic.rules.problog.parser import Statement
from entail_logic.rules.problog.weights import drop_identity_calibration
from entail_logic.rules.problog.writer import build_content, format_file
from entail_logic.utils.errors import (
    EntailError,
    ErrorCollector,
    find_duplicates,
    format_suggestion,
)
from entail_logic.utils.files import FilePath
from entail_logic.weights.model import Weights


@dataclass(frozen=True)
class Clauses:
    """The sources of derived relations, which are derived again whenever labels or rules change."""

    program: tuple[Statement, ...] = ()
    hierarchy: Hierarchy = field(default_factory=Hierarchy)
    # The first clause that cannot be grounded until labels are declared.
    awaits_labels: Source | None = field(default=None, compare=False)

    def __or__(self, other: Clauses) -> Clauses:
        return Clauses(self.program + other.program, self.hierarchy + other.hierarchy)


@dataclass(frozen=True)
class RuleMetadata:
    """The contents of a rule file that are neither logic nor weights."""

    example_row: Mapping[str, float] = field(default_factory=dict)  # by label or leak name
    notes: tuple[str, ...] = ()  # sentences on how the rules were mined
    fit_notes: tuple[str, ...] = ()  # sentences on the weights; the next fit replaces them
    rejected: tuple[Relation | Leak, ...] = ()  # mined once, and deleted by the user
    term_names: Mapping[str, str] = field(default_factory=dict)  # display name by label

    def __or__(self, other: RuleMetadata) -> RuleMetadata:
        return RuleMetadata(
            {**self.example_row, **other.example_row},
            _merge_unique(self.notes, other.notes),
            _merge_unique(self.fit_notes, other.fit_notes),
            _merge_unique(self.rejected, other.rejected),
            {**self.term_names, **other.term_names},
        )


@dataclass(frozen=True, repr=False)
class Rules:
    """An immutable set of rules: the contents of a rule file.

    Obtain one from `load_rules`, `parse_rules`, `mine`, a constructor such as `implies`, or a
    fitted estimator's `rules_`. `a + b` is the union; where both give an example probability or a
    weight for a label, `b` wins.

    Attributes
    ----------
    logic : Logic
        The ground relations, the declared labels and the leaks.
    weights : Weights
        The calibration and the other fitted parameters.
    clauses : Clauses
        The first-order clauses and the taxonomy from which relations are derived.
    metadata : RuleMetadata
        The example row, the notes, the rejected rules and the terms' display names.

    Examples
    --------
    >>> import entail_logic as el
    >>> rules = el.implies("cat", "mammal") + el.implies("mammal", "animal")
    >>> rules.entailments
    [('cat', 'animal'), ('cat', 'mammal'), ('mammal', 'animal')]
    """

    logic: Logic = field(default_factory=Logic)
    weights: Weights = field(default_factory=Weights)
    clauses: Clauses = field(default_factory=Clauses)
    metadata: RuleMetadata = field(default_factory=RuleMetadata)

    @property
    def relations(self) -> tuple[Relation, ...]:
        """The ground rules, including those derived from clauses and taxonomies."""
        return self.logic.relations

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The declared labels or, if there are none, those that the rules and weights name."""
        if self.declared_labels is not None:
            return self.declared_labels
        return _merge_unique(self.logic.labels, _get_weighted_labels(self))

    @property
    def declared_labels(self) -> tuple[str, ...] | None:
        """The labels in column order, or None if no file or argument has declared them."""
        return self.logic.declared_labels

    @property
    def leaks(self) -> tuple[Leak, ...]:
        """The declared leaks, including those whose rules were deleted or made soft."""
        return self.logic.leaks

    @property
    def active_leaks(self) -> tuple[Leak, ...]:
        """The leaks whose relations are all present and hard."""
        return self.logic.active_leaks

    @property
    def entailments(self) -> list[tuple[str, str]]:
        """The transitive closure of the hard implications, as sorted (antecedent, head) pairs."""
        return self.logic.entailments

    @property
    def exclusions(self) -> list[frozenset[str]]:
        """The sets of labels of which a hard rule allows at most one."""
        return self.logic.exclusions

    @property
    def notes(self) -> tuple[str, ...]:
        """The sentences at the top of the file, on how it was mined and fitted."""
        return self.metadata.notes + self.metadata.fit_notes

    @cached_property
    def hierarchy_relations(self) -> tuple[Relation, ...]:
        """The implications among the labels that come from a taxonomy."""
        return self.clauses.hierarchy.relations(self.declared_labels)

    @cached_property
    def term_names(self) -> dict[str, str]:
        """The display name of each label that is an ontology's id."""
        hierarchy_names = self.clauses.hierarchy.get_display_names(self.labels)
        names = {**self.metadata.term_names, **hierarchy_names}
        return {label: names[label] for label in self.labels if label in names} if names else {}

    def resolved(self, labels: Iterable[str] | None = None) -> Rules:
        """Ground and validate the rules, optionally for other labels.

        Parameters
        ----------
        labels : iterable of str, optional
            The labels to declare, in column order. Taxonomy terms that are not among them are
            passed through, and rules over `all_labels` cover exactly these.

        Returns
        -------
        Rules

        Raises
        ------
        EntailError
            If a rule names an unknown label, or needs all labels while none is declared.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.at_most(1).resolved(["day", "night"]).relations[0].labels
        ('day', 'night')
        """
        rules = validate_rules(self, labels)
        if rules.declared_labels is None:
            over_all = (rule.source or rule for rule in rules.relations if rule.over_all_labels)
            if source := rules.clauses.awaits_labels or next(over_all, None):
                raise EntailError(
                    f"{source}: this rule is about all labels, but none are declared. Load it "
                    'with a mined file, pass labels=, or add a line such as 0.5::label("cat"). '
                    "for each label."
                )
        return rules

    def text(self) -> str:
        """Format the rules as a ProbLog program.

        Returns
        -------
        str
            The text that `save` writes and `parse_rules` reads.

        Examples
        --------
        >>> import entail_logic as el
        >>> 'implies("cat", "pet").' in el.implies("cat", "pet").text().splitlines()
        True
        """
        return format_file(build_content(self))

    def save(self, path: FilePath, overwrite: bool = False) -> None:
        """Write the rules to a ProbLog file, atomically.

        Parameters
        ----------
        path : str or path-like
            The output file. A suffix of .gz, .bz2, .xz or .zst compresses it.
        overwrite : bool, default False
            Whether to replace a file that was written or edited by hand. An unedited file that
            this library wrote is always replaced.

        Raises
        ------
        EntailError
            If hand edits would be lost, the suffix is that of another format, or writing fails.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.implies("cat", "pet").save("cats.pl")
        >>> el.load_rules("cats.pl").entailments
        [('cat', 'pet')]
        """
        save_text(self.text(), path, overwrite)

    def to_frame(self) -> pd.DataFrame:
        """List the relations as a table.

        Returns
        -------
        DataFrame of shape (n_relations, 9)
            The columns are rule, kind, labels, strength, support, exceptions, p_value, file and
            line. Only mined rules have support, exceptions and p_value.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.never(["snow", "beach"], strength=0.9).to_frame()["strength"].tolist()
        [0.9]
        """
        return display.build_frame(self.relations)

    def summary(self) -> str:
        """Count the rules, labels and leaks.

        Returns
        -------
        str

        Examples
        --------
        >>> import entail_logic as el
        >>> el.never(["snow", "beach"], strength=0.9).summary()
        '1 rule over 2 labels, 1 soft'
        """
        return display.format_summary(self.logic, len(self.labels), self.weights)

    def __add__(self, other: Rules) -> Rules:
        if not isinstance(other, Rules):
            return NotImplemented
        stated = {*self.clauses.program, *(rule for rule in self.relations if not rule.derived)}
        relations = tuple(rule for rule in other.relations if rule not in stated)
        program = tuple(clause for clause in other.clauses.program if clause not in stated)
        additions = other._replace_logic(relations=relations)._replace_clauses(program=program)
        return derive_relations(concatenate_rules(self, additions))

    def __repr__(self) -> str:
        return display.format_text(self.relations, self.term_names, self.summary())

    def _repr_html_(self) -> str:
        return display.format_html(self.relations, self.summary())

    # The remaining members are for the other packages of this library.

    @staticmethod
    def _from_relations(
        relations: Iterable[Relation] = (),
        labels: tuple[str, ...] | None = None,
        leaks: Iterable[Leak] = (),
    ) -> Rules:
        return Rules(Logic(tuple(relations), labels, tuple(leaks)))

    def _replace_logic(self, **changes: Any) -> Rules:
        return replace(self, logic=replace(self.logic, **changes))

    def _replace_weights(self, **changes: Any) -> Rules:
        return replace(self, weights=replace(self.weights, **changes))

    def _replace_clauses(self, **changes: Any) -> Rules:
        return replace(self, clauses=replace(self.clauses, **changes))

    def _replace_metadata(self, **changes: Any) -> Rules:
        return replace(self, metadata=replace(self.metadata, **changes))

    @property
    def _is_edited_since_fit(self) -> bool:
        """Whether the circuit's relations differ from those that the weights were fitted for."""
        if (fitted_for := self.weights.fitted_for) is None:
            return False
        circuit_logic, _ = self.weights.split_logic(self.logic)
        return any(circuit_logic.find_changes(fitted_for))

    def _sort_relations(self) -> Rules:
        """Put the relations in file order: the mined ones by topic, and then the user's."""
        user_rules = (rule for rule in self.relations if not rule.mined)
        return self._replace_logic(relations=(*display.sort_by_topic(self.relations), *user_rules))

    def _mark_fitted(self) -> Rules:
        """Round and sort the relations for a file, and record them as `weights.fitted_for`.

        The user's soft rules act after the fitted circuit, so they are not part of the fit.
        """
        rounded = tuple(round_cardinality_rules(self.relations))
        rules = self._replace_logic(relations=rounded)._sort_relations()
        relations = tuple(rule for rule in rules.relations if not rule.is_user_soft)
        fitted_for = Logic(relations, rules.declared_labels, rules.active_leaks)
        weights = drop_identity_calibration(replace(rules.weights, fitted_for=fitted_for))
        return replace(rules, weights=weights)

    def _drop_inputs(self, names: Iterable[str]) -> Rules:
        """Drop these leaks, and the weights and example values of these labels and leaks."""
        dropped = set(names)
        row = {name: p for name, p in self.metadata.example_row.items() if name not in dropped}
        leaks = tuple(leak for leak in self.leaks if leak.name not in dropped)
        rules = replace(self, weights=self.weights.drop_inputs(dropped))
        return rules._replace_logic(leaks=leaks)._replace_metadata(example_row=row)

    def _resolve_for_columns(self, columns: Iterable[str], with_ancestors: bool = False) -> Rules:
        """Declare the `columns` that are terms of the hierarchy, and pass its other terms through.

        Sparse scores may omit ancestors, so `with_ancestors` declares those as well.
        """
        hierarchy = self.clauses.hierarchy
        if self.declared_labels is not None or not hierarchy:
            return self
        self.resolved()  # raises for a rule over all labels, which `columns` cannot define
        in_hierarchy = set(self.hierarchy_relations)
        other_rules = (rule for rule in self.relations if rule not in in_hierarchy)
        required = [label for rule in other_rules for label in rule.labels]
        terms = (
            hierarchy.add_ancestors(columns) if with_ancestors else hierarchy.match_terms(columns)
        )
        return self.resolved(_merge_unique(terms, [*required, *_get_weighted_labels(self)]))


def concatenate_rules(first: Rules, second: Rules) -> Rules:
    """Concatenate two rule sets, without removing duplicates or deriving relations."""
    labels = first.declared_labels
    if second.declared_labels is not None:
        labels = _merge_unique(labels or (), second.declared_labels)
    return Rules(
        Logic(first.relations + second.relations, labels, _merge_unique(first.leaks, second.leaks)),
        first.weights | second.weights,
        first.clauses | second.clauses,
        first.metadata | second.metadata,
    )


def derive_relations(rules: Rules) -> Rules:
    """Recompute the relations that follow from the clauses, the hierarchy and the labels."""
    labels, clauses = rules.declared_labels, rules.clauses
    stated = rules.relations
    if clauses.program or clauses.hierarchy:
        stated = tuple(rule for rule in stated if not rule.derived)
    stated = expand_all_labels(stated, labels) + rules.hierarchy_relations
    derived, awaits_labels = ground_program(clauses.program, stated, labels)
    rules = rules._replace_logic(relations=stated + derived)
    return rules._replace_clauses(awaits_labels=awaits_labels)


def expand_all_labels(
    relations: Iterable[Relation], labels: Iterable[str] | None
) -> tuple[Relation, ...]:
    """Set the literals of each rule over `all_labels` to `labels`."""
    literals = tuple(map(Literal, labels or ()))
    return tuple(
        replace(rule, literals=literals) if rule.over_all_labels else rule for rule in relations
    )


def validate_rules(rules: Rules, labels: Iterable[str] | None = None) -> Rules:
    """Like `Rules.resolved`, but rules over all labels are accepted without declared labels."""
    if labels is not None:
        rules = _declare_labels(rules, validate_label_names(labels))
    known = set(rules.labels)
    errors = ErrorCollector()
    for rule in rules.relations:
        if not rule.over_all_labels:
            report_unknown_labels(rule.labels, known, rule.source or rule, errors)
    if rules.declared_labels is not None:
        for leak in rules.leaks:
            report_unknown_labels(leak.labels, known, leak.source or leak.name, errors)
    report_unknown_labels(_get_weighted_labels(rules), known, "The weights", errors)
    _report_reordered_sets(rules, errors)
    errors.raise_if_errors()
    return rules


def report_unknown_labels(
    names: Iterable[str], known: Collection[str], source: object, errors: ErrorCollector
) -> None:
    for name in names:
        if name not in known:
            hint = format_suggestion(name, known) or " Declare it, or remove it from the rule."
            errors.add(source, f'unknown label "{name}".{hint}')


def validate_label_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Validate a `labels=` argument and convert it to a tuple of strings."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise EntailError(f'labels= must be a list of names, such as ["{labels}"].')
    names = tuple(map(str, labels))
    if duplicates := find_duplicates(names):
        raise EntailError(f'The label "{duplicates[0]}" is listed twice. Give each its own name.')
    return names


def _declare_labels(rules: Rules, labels: tuple[str, ...]) -> Rules:
    if labels == rules.declared_labels:
        return rules
    dropped = set(rules.declared_labels or ()).difference(labels)
    dropped_leaks = [leak.name for leak in rules.leaks if not dropped.isdisjoint(leak.labels)]
    rules = rules._drop_inputs([*dropped, *dropped_leaks])
    return derive_relations(rules._replace_logic(declared_labels=labels))


def _get_weighted_labels(rules: Rules) -> list[str]:
    leak_names = {leak.name for leak in rules.leaks}
    return [name for name in rules.weights.names if name not in leak_names]


def _report_reordered_sets(rules: Rules, errors: ErrorCollector) -> None:
    """ProbLog matches an exclusive set with its leak by order, and would silently drop the leak."""
    active = set(rules.active_leaks)
    inactive = [leak for leak in rules.leaks if leak.head is None and leak not in active]
    if not inactive:
        return
    sets = {frozenset(rule.labels): rule for rule in rules.logic.select_hard_positive("exclusive")}
    for leak in inactive:
        if rule := sets.get(frozenset(leak.members)):
            errors.add(
                rule.source or rule,
                f"this set is in another order than its leak ({leak.source or leak.name}). "
                f"Write: {leak.needs[0]}.",
            )


def _merge_unique[T](first: Iterable[T], second: Iterable[T]) -> tuple[T, ...]:
    """Concatenate, keeping only the first occurrence of each item."""
    return tuple(dict.fromkeys((*first, *second)))
