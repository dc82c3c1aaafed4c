"""Construct rules in Python. Each function returns `Rules`; combine them with `+`."""

import typing
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from entail_logic.logic.relations import Literal
from entail_logic.rules.problog.facts import LEARNED_STRENGTH, parse_relation
from entail_logic.rules.problog.parser import LIST, Compound, Term
from entail_logic.rules.ruleset import Clauses, Rules, derive_relations
from entail_logic.taxonomy.reader import build_taxonomy, build_taxonomy_from_paths
from entail_logic.utils.errors import EntailError

type Label = str | int | Literal
type Strength = float | typing.Literal["learn"]


def no(label: Label) -> Literal:
    """Negate a label, for use wherever a rule takes a label.

    Parameters
    ----------
    label : str or int
        The label's name, or its column number in an array.

    Returns
    -------
    Literal
        True when the label is false.

    Examples
    --------
    >>> print(never(["fish", no("water")]).relations[0])
    never(["fish", no("water")])
    """
    return ~_to_literal(label)


def implies(antecedent: Label, head: Label, *, strength: Strength = 1.0) -> Rules:
    """State that whenever `antecedent` is true, so is `head`.

    Parameters
    ----------
    antecedent, head : str, int or no(label)
        A label's name, or its column number in an array.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(implies("beach", "sea", strength=0.9).relations[0])
    0.9::implies("beach", "sea")
    >>> implies("beach", "sea", strength="learn").relations[0].learned
    True
    """
    return _build_rule("implies", strength, _to_term(antecedent), _to_term(head))


def excludes(label: Label, others: Iterable[Label], *, strength: Strength = 1.0) -> Rules:
    """State that whenever `label` is true, none of `others` is.

    Parameters
    ----------
    label : str, int or no(label)
        The label that excludes the others.
    others : iterable of str, int or no(label)
        The excluded labels. They may still occur together.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(excludes("indoor", ["sea", "sky"]).relations[0])
    excludes("indoor", ["sea", "sky"])
    """
    return _build_rule("excludes", strength, _to_term(label), _to_list_term(others))


def exclusive(labels: Iterable[Label], *, strength: Strength = 1.0) -> Rules:
    """State that at most one of the labels is true.

    Parameters
    ----------
    labels : iterable of str, int or no(label)
        The labels that the rule is about.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> exclusive(["day", "night"]).exclusions == [{"day", "night"}]
    True
    """
    return _build_rule("exclusive", strength, _to_list_term(labels))


def never(labels: Iterable[Label], *, strength: Strength = 1.0) -> Rules:
    """State that the labels are never all true together.

    Parameters
    ----------
    labels : iterable of str, int or no(label)
        The labels that the rule is about.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(never(["snow", "beach", "summer"]).relations[0])
    never(["snow", "beach", "summer"])
    """
    return _build_rule("never", strength, _to_list_term(labels))


def exactly_one(labels: Iterable[Label], *, strength: Strength = 1.0) -> Rules:
    """State that exactly one of the labels is true.

    Parameters
    ----------
    labels : iterable of str, int or no(label)
        The labels that the rule is about.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(exactly_one(["indoor", "outdoor"]).relations[0])
    exactly_one(["indoor", "outdoor"])
    """
    return _build_rule("exactly_one", strength, _to_list_term(labels))


def at_least_one(labels: Iterable[Label], *, strength: Strength = 1.0) -> Rules:
    """State that one or more of the labels is true.

    Parameters
    ----------
    labels : iterable of str, int or no(label)
        The labels that the rule is about.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(at_least_one(["text", "picture"]).relations[0])
    at_least_one(["text", "picture"])
    """
    return _build_rule("at_least_one", strength, _to_list_term(labels))


def at_most(
    count: int, labels: Iterable[Label] | None = None, *, strength: Strength = 1.0
) -> Rules:
    """State that no more than `count` of the labels are true.

    Parameters
    ----------
    count : int
        The bound, 0 or more.
    labels : iterable of str, int or no(label), optional
        The labels to count. The default is all labels.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(at_most(2, strength=0.8).relations[0])
    0.8::at_most(2, S) :- all_labels(S)
    """
    return _build_cardinality_rule("at_most", count, labels, strength)


def at_least(
    count: int, labels: Iterable[Label] | None = None, *, strength: Strength = 1.0
) -> Rules:
    """State that no fewer than `count` of the labels are true.

    Parameters
    ----------
    count : int
        The bound, 0 or more.
    labels : iterable of str, int or no(label), optional
        The labels to count. The default is all labels.
    strength : float or "learn", default 1.0
        From 0 to 1. Below 1 the rule is soft: a label set that breaks it has its weight
        multiplied by `1 - strength`. With "learn", each fit sets it.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If an argument is invalid, or a list names a label twice.

    Examples
    --------
    >>> print(at_least(2, ["red", "green", "blue"]).relations[0])
    at_least(2, ["red", "green", "blue"])
    """
    return _build_cardinality_rule("at_least", count, labels, strength)


def hierarchy(links: Any, **layout: Any) -> Rules:
    """Build a taxonomy, in which each child implies its parents.

    Terms that turn out not to be labels are passed through.

    Parameters
    ----------
    links : iterable of pairs, mapping or DataFrame
        (child, parent) pairs, a mapping from each child to its parent or parents, or a table with
        the columns that `load_hierarchy` reads. A root's parent may be missing.
    **layout
        The options of `load_hierarchy`. With `first="parent"`, pairs and mappings run from
        parent to child.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If `links` has none of these shapes, or its direction is ambiguous.

    Examples
    --------
    >>> tree = hierarchy({"cat": "mammal", "mammal": "animal"})
    >>> tree.resolved(["cat", "animal"]).entailments
    [('cat', 'animal')]
    """
    return derive_relations(Rules(clauses=Clauses(hierarchy=build_taxonomy(links, layout))))


def hierarchy_from_paths(labels: Iterable[str], separator: str = "/") -> Rules:
    """Build a taxonomy from path-like labels. Each implies its longest prefix that is a label.

    Parameters
    ----------
    labels : iterable of str
        The labels, such as "animal/mammal/cat".
    separator : str, default "/"
        What joins the parts of a path.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If no label contains `separator`.

    Examples
    --------
    >>> hierarchy_from_paths(["animal", "animal/mammal/cat"]).entailments
    [('animal/mammal/cat', 'animal')]
    """
    names = dict.fromkeys(map(str, labels))
    if not (tree := build_taxonomy_from_paths(names, separator)):
        raise EntailError(f'No label contains "{separator}". Pass the right separator=.')
    return hierarchy(rule.labels for rule in tree.relations(names))


def _to_literal(label: object) -> Literal:
    if isinstance(label, Literal):
        return label
    if isinstance(label, str | Integral):  # an array's labels are its column numbers
        return Literal(str(label))
    raise EntailError(f'{label!r} is not a label. Give a name such as "cat", or no("cat").')


def _to_term(label: Label) -> Term:
    name, positive = _to_literal(label)
    return name if positive else Compound("no", (name,))


def _to_list_term(labels: Iterable[Label]) -> Compound:
    if isinstance(labels, str | Literal) or not isinstance(labels, Iterable):
        raise EntailError(f"Expected a list of labels, got {labels!r}. Write: [{labels!r}]")
    ordered = sorted(labels, key=str) if isinstance(labels, set | frozenset) else labels
    return Compound(LIST, tuple(map(_to_term, ordered)))


def _build_rule(kind: str, strength: Strength, *arguments: Term) -> Rules:
    strength_term: Term
    if isinstance(strength, str) and strength == "learn":
        strength_term = LEARNED_STRENGTH
    elif isinstance(strength, Real) and 0 <= float(strength) <= 1:
        strength_term = float(strength)
    else:
        raise EntailError(f'strength= must be from 0 to 1, or "learn", got {strength!r}.')
    return Rules._from_relations([parse_relation(Compound(kind, arguments), strength_term, None)])


def _build_cardinality_rule(
    kind: str, count: int, labels: Iterable[Label] | None, strength: Strength
) -> Rules:
    count_term = int(count) if isinstance(count, Integral) else str(count)  # a string is rejected
    members = _to_list_term(() if labels is None else labels)
    (rule,) = _build_rule(kind, strength, count_term, members).relations
    return Rules._from_relations([replace(rule, over_all_labels=labels is None)])
