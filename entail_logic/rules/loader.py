"""Load rules from rule files, taxonomies and DIMACS files, and combine them."""

import os
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from entail_logic.logic.cardinality import CardinalityWeights
from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Leak, Relation, get_input_name
from entail_logic.rules.dimacs import parse_dimacs
from entail_logic.rules.problog.facts import Declaration, TaxonomyLink
from entail_logic.rules.problog.grounder import validate_references
from entail_logic.rules.problog.parser import Statement
from entail_logic.rules.problog.reader import (
    ParsedLine,
    RuleFile,
    get_item_key,
    parse_rule_file,
    pause_garbage_collection,
)
from entail_logic.rules.problog.weights import WeightFact, build_weights
from entail_logic.rules.problog.writer import FileContent, Item, get_labels, get_leaks
from entail_logic.rules.ruleset import (
    Clauses,
    RuleMetadata,
    Rules,
    concatenate_rules,
    derive_relations,
    expand_all_labels,
    report_unknown_labels,
    validate_label_names,
    validate_rules,
)
from entail_logic.taxonomy.layout import TaxonomyOptions
from entail_logic.taxonomy.reader import TaxonomyPath, open_rule_source, read_taxonomy
from entail_logic.utils.errors import EntailError, EntailWarning, ErrorCollector
from entail_logic.utils.files import FilePath

RuleSource = FilePath | Rules


def load_rules(
    *sources: RuleSource | Iterable[RuleSource], labels: Iterable[str] | None = None
) -> Rules:
    """Read and combine rule files. Reading a file runs none of its code.

    Parameters
    ----------
    *sources : str, path-like, Rules, or a list of those
        ProbLog files, taxonomies or ontologies (see `load_hierarchy`), DIMACS CNF files, or rules.
    labels : iterable of str, optional
        The labels to declare, in column order. The default is those that the files declare.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If a file cannot be read or has invalid statements. The message lists up to 20, each with
        its file and line.
    LimitError
        If a file, or the grounding of its clauses, exceeds a limit.

    Examples
    --------
    >>> load_rules("rules/toy.pl").labels
    ('A', 'B', 'C', 'D', 'E', 'F')
    """
    if not sources:
        raise EntailError('Name at least one file, as in load_rules("rules.pl").')
    names = None if labels is None else validate_label_names(labels)
    return combine_sources(list(_flatten_sources(sources)), names, names or ())


def parse_rules(text: str, name: str = "<text>") -> Rules:
    """Parse rules from a string, as `load_rules` does from a ProbLog file.

    Parameters
    ----------
    text : str
        The ProbLog program.
    name : str, default "<text>"
        The file name to show in error messages.

    Returns
    -------
    Rules

    Raises
    ------
    EntailError
        If a statement is invalid.

    Examples
    --------
    >>> parse_rules('implies("cat", "animal").').entailments
    [('cat', 'animal')]
    """
    errors = ErrorCollector()
    return _combine_parts([parse_rule_file(text, name, errors)], [], None, errors)


def load_hierarchy(path: FilePath, /, **layout: Any) -> Rules:
    """Read a taxonomy or an ontology. Most need no option, and `load_rules` reads those too.

    Parameters
    ----------
    path : str or path-like
        An OBO, JSON or ARFF file, a table, or a text file of paths or links.
    first : {"child", "parent"}, optional
        What stands first on each line, or is the key of a JSON mapping.
    id, parent, children, name, path : str or int, optional
        The column that holds each, by name or by position from 1. `child` is an alias of `id`.
    levels : list of str or int, optional
        The columns that hold a term's ancestors from the root down, and then the term.
    separator : str, optional
        What joins the parts of a path.
    where : mapping, optional
        Keeps only the rows whose column has the given value, or one of a list of values.
    delimiter, skip_rows, no_header, no_quotes, encoding, sheet : optional
        As for `load_dataset`.

    Returns
    -------
    Rules
        An implication from each term to each of its parents.

    Raises
    ------
    EntailError
        If the file cannot be read, or its layout is ambiguous.

    Examples
    --------
    >>> load_hierarchy("examples/data/taxonomy.tsv").entailments[0]
    ('beach', 'outdoor')
    """
    return load_rules(TaxonomyPath(path, TaxonomyOptions.from_keywords(layout)))


def to_rules(
    rules: RuleSource | Iterable[RuleSource] | None, variables: Sequence[str] | None = None
) -> Rules:
    """Convert a `rules=` argument to `Rules`. `variables` names those of a DIMACS file."""
    if rules is None:
        return Rules()
    if isinstance(rules, Rules):
        return rules
    return combine_sources(list(_flatten_sources([rules])), None, variables or ())


def has_only_taxonomies(rules: Rules) -> bool:
    """Whether these rules came from taxonomies or ontologies, and from nothing else."""
    if not rules.clauses.hierarchy or rules.clauses.program or rules.leaks or rules.weights.names:
        return False
    return all(rule.derived for rule in rules.relations)


def combine_sources(
    sources: Sequence[RuleSource | RuleFile],
    labels: Sequence[str] | None = None,
    variables: Sequence[str] = (),
) -> Rules:
    """Read the paths among `sources`, and combine all of them into validated rules."""
    errors = ErrorCollector()
    parts: list[RuleFile | Rules] = []
    paths = {os.path.realpath(source.name) for source in sources if isinstance(source, RuleFile)}
    for source in sources:
        if isinstance(source, Rules | RuleFile):
            parts.append(source)
        elif (path := os.path.realpath(source)) not in paths:  # twice would double each soft rule
            paths.add(path)
            parts.append(_read_source(source, variables, errors))
    return _combine_parts(parts, paths, labels, errors)


def build_rules(content: FileContent) -> Rules:
    """Build the rules that one file states, without deriving any relation."""
    items = content.items
    labels, leaks = get_labels(items) or None, get_leaks(items)
    example_row = {
        get_input_name(item.subject): item.probability
        for item in items
        if isinstance(item, Declaration)
    }
    weights = build_weights([x for x in items if isinstance(x, WeightFact)], list(example_row))
    if content.fitted_for is not None:
        fitted_rules = [item for item in content.fitted_for if isinstance(item, Relation)]
        fitted_leaks = tuple(item for item in content.fitted_for if isinstance(item, Leak))
        fitted_for = Logic(expand_all_labels(fitted_rules, labels), labels, fitted_leaks)
        weights = replace(weights, fitted_for=fitted_for)
    links = [Link(x.child, x.parent, x.source) for x in items if isinstance(x, TaxonomyLink)]
    terms = {term for link in links for term in (link.child, link.parent)}
    hierarchy = Hierarchy(
        tuple(links),
        names={term: name for term, name in content.term_names.items() if term in terms},
        aliases=content.term_aliases if links else {},
    )
    return Rules(
        Logic(tuple(item for item in items if isinstance(item, Relation)), labels, leaks),
        weights,
        Clauses(tuple(item for item in items if isinstance(item, Statement)), hierarchy),
        RuleMetadata(
            example_row=example_row,
            notes=tuple(content.notes),
            fit_notes=tuple(content.fit_notes),
            rejected=tuple(content.rejected),
            term_names={key: name for key, name in content.term_names.items() if key not in terms},
        ),
    )


def drop_copied_lines(file: RuleFile, paths: Iterable[FilePath], items: Iterable[Item]) -> RuleFile:
    """Drop the lines that were copied from `paths`, whose current `items` may have changed."""
    file_path = Path(os.path.realpath(file.name))
    other_paths = {Path(os.path.realpath(path)) for path in paths} - {file_path}
    copies = defaultdict(list)
    for line in file.lines if other_paths else ():
        if line.origin:
            copies[line.origin].append(_unwrap_link(line.item))
    if not copies:
        return file
    current_items = set(map(_unwrap_link, items))
    current_keys = set(map(get_item_key, current_items))

    def is_among_paths(origin: str) -> bool:
        path = Path(os.path.realpath(file_path.parent / origin))
        if path != file_path and path.exists():
            return path in other_paths
        # The original has moved. It is the file of the same name that has most of its rules.
        has_same_name = any(other.name == path.name for other in other_paths)
        shared_count = sum(get_item_key(item) in current_keys for item in copies[origin])
        return has_same_name and 2 * shared_count > len(copies[origin])

    superseded = set(filter(is_among_paths, copies))
    lines = [
        line
        for line in file.lines
        if line.origin is None
        or not (line.origin in superseded or _unwrap_link(line.item) in current_items)
    ]
    return replace(file, lines=lines)


def _unwrap_link(item: Item) -> Item:
    return item.relation if isinstance(item, TaxonomyLink) else item


@pause_garbage_collection()
def _combine_parts(
    parts: Sequence[RuleFile | Rules],
    paths: Iterable[FilePath],
    labels: Iterable[str] | None,
    errors: ErrorCollector,
) -> Rules:
    """Combine parsed files and rules, and raise all errors that were found on the way."""
    files: list[RuleFile] = []
    rules_by_part: list[Rules] = []
    for part in parts:
        if isinstance(part, Rules):
            rules_by_part.append(part)
            continue
        other_items = (item for other in parts if other is not part for item in _iter_stated(other))
        file = drop_copied_lines(part, paths, other_items)
        with errors.capture(file.name):
            if not errors.messages:  # an invalid weight would also be reported as missing
                file = file.validate_fit()
        with errors.capture(file.name):
            rules_by_part.append(build_rules(file.build_content()))
        files.append(file)
    _report_duplicates(files, errors)
    rules = _drop_orphan_weights(reduce(concatenate_rules, rules_by_part, Rules()), files, errors)
    if not errors.messages:  # a rejected clause would make its tables look unused
        validate_references(rules.clauses.program, errors)
    if errors.messages:
        rules = rules._replace_clauses(program=())
    with errors.capture():
        rules = validate_rules(_align_fitted_for(derive_relations(rules)), labels)
    errors.raise_if_errors()
    return rules


def _iter_stated(part: RuleFile | Rules) -> Iterator[Item]:
    """Yield the items of `part` that another file may hold a copy of."""
    if isinstance(part, Rules):
        yield from part.clauses.hierarchy.relations()
    else:
        yield from (line.item for line in part.lines if not line.is_generated)


def _align_fitted_for(rules: Rules) -> Rules:
    """Put `fitted_for` in the order of the rules, so that an unedited file compares equal."""
    if (fitted_for := rules.weights.fitted_for) is None:
        return rules

    def align[T](recorded: Sequence[T], current: Sequence[T]) -> tuple[T, ...]:
        recorded_set, current_set = set(recorded), set(current)
        present = (item for item in current if item in recorded_set)
        return (*present, *(item for item in recorded if item not in current_set))

    relations = align(fitted_for.relations, rules.relations)
    leaks = align(fitted_for.leaks, rules.leaks)
    return rules._replace_weights(fitted_for=replace(fitted_for, relations=relations, leaks=leaks))


def _report_duplicates(files: Sequence[RuleFile], errors: ErrorCollector) -> None:
    """Report a label or weight that one file gives twice, or that two files give differently."""
    first_lines: dict[Hashable, tuple[RuleFile, ParsedLine]] = {}
    for file in files:
        for line in file.lines:
            item = line.item
            if not isinstance(item, Declaration | WeightFact | CardinalityWeights):
                continue
            key = str(item) if isinstance(item, CardinalityWeights) else get_item_key(item)
            if isinstance(item, WeightFact) and item.functor == "fit_contents":
                key = key, file.name  # each file has its own
            first_file, first = first_lines.setdefault(key, (file, line))
            if first is not line and (first_file is file or first.item != item):
                errors.add(
                    line.raw.source,
                    f"this is given twice; the first is {first.item} ({first.raw.source}). "
                    "Keep one of the two.",
                )


def _drop_orphan_weights(rules: Rules, files: Sequence[RuleFile], errors: ErrorCollector) -> Rules:
    """Drop the weights of deleted leaks with a warning. Those of an unknown label are an error."""
    labels, leaks, input_names = set(rules.labels), set(rules.leaks), set(rules.weights.names)
    orphan_sources = {}
    for line in (line for file in files for line in file.lines):
        subject = line.item.subject if isinstance(line.item, WeightFact) else None
        if isinstance(subject, str) and subject in input_names:
            report_unknown_labels([subject], labels, line.raw.source, errors)
        elif isinstance(subject, Leak) and subject not in leaks:
            orphan_sources[subject.name] = line.raw.source
    if not orphan_sources:
        return rules
    name, source = next(iter(orphan_sources.items()))
    warnings.warn(
        f"{source}: there is no {name} to calibrate. Delete the calibration of each deleted leak.",
        EntailWarning,
        stacklevel=5,
    )
    return rules._drop_inputs(orphan_sources)


def _flatten_sources(sources: Iterable[object]) -> Iterator[RuleSource]:
    for source in sources:
        if isinstance(source, str | os.PathLike | Rules):
            yield source
        elif isinstance(source, list | tuple | set | Iterator):
            yield from _flatten_sources(source)
        else:
            raise EntailError(
                f"Rules cannot be read from a {type(source).__name__}. Give a file's path, Rules, "
                "or a list of those. For child and parent columns, use el.hierarchy(table)."
            )


def _read_source(
    path: FilePath, variables: Sequence[str], errors: ErrorCollector
) -> RuleFile | Rules:
    source = open_rule_source(path)
    if source.format == "dimacs":
        return Rules(parse_dimacs(source.text, source.name, variables))
    if source.format != "problog":
        return Rules(clauses=Clauses(hierarchy=read_taxonomy(source)))
    if not source.text.strip():
        warnings.warn(f"{source.name} is empty, so it adds no rules.", EntailWarning, stacklevel=4)
        return Rules()
    return parse_rule_file(source.text, source.name, errors)
