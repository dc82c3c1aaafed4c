"""Mine again into a rule file that its user may have edited."""

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from entail_logic.logic.cardinality import merge_cardinality_rules
from entail_logic.logic.relations import Leak, Relation
from entail_logic.rules.loader import (
    RuleSource,
    build_rules,
    combine_sources,
    drop_copied_lines,
    to_rules,
)
from entail_logic.rules.problog.editor import format_updated_file, read_existing_text, replace_text
from entail_logic.rules.problog.facts import Rule, TaxonomyLink
from entail_logic.rules.problog.grounder import validate_references
from entail_logic.rules.problog.parser import Statement
from entail_logic.rules.problog.reader import (
    get_item_key,
    parse_rule_file,
    pause_garbage_collection,
)
from entail_logic.rules.problog.weights import WeightFact
from entail_logic.rules.problog.writer import (
    FileContent,
    Item,
    build_content,
    build_line,
    get_labels,
    get_leaks,
    get_relations,
)
from entail_logic.rules.ruleset import Rules
from entail_logic.tables.sources import validate_problog_path
from entail_logic.utils.errors import ErrorCollector
from entail_logic.utils.files import FilePath

_MAX_DISPLAYED_RULES = 20
_SCORE_FUNCTORS = ("fitted_absent", "fitted_model", "fitted_score", "fitted_threshold")


@dataclass(frozen=True)
class RuleChanges:
    """The result of `mine_into`. Printing it lists the changes.

    Attributes
    ----------
    rules : Rules
        The rules that are now in the file.
    came, went : tuple of Relation
        The rules that were added and removed. A `labels_per_row` statement is one item.
    changed : tuple of (Relation, Relation)
        The mined and learned rules whose strength or evidence changed, before and after.
    rejected : tuple of Relation
        The mined rules that stay out because the user deleted them.
    user_line_count : int
        The number of the user's own statements, which were kept.
    is_new_file : bool
        Whether the file was missing or empty.
    lost_fit : bool
        Whether weights that were fitted to scores were removed, with no new fit in their place.

    Examples
    --------
    >>> import entail_logic as el
    >>> tags = [{"cat", "pet"}, {"cat", "pet"}, {"pet"}, {"car"}, {"car"}]
    >>> changes = el.mine_into("tags.pl", tags, method="paper", kinds="implies")
    >>> [str(rule) for rule in changes.came]
    ['implies("cat", "pet")']
    """

    rules: Rules
    came: tuple[Rule, ...] = ()
    went: tuple[Rule, ...] = ()
    changed: tuple[tuple[Rule, Rule], ...] = ()
    rejected: tuple[Rule, ...] = ()
    user_line_count: int = 0
    is_new_file: bool = False
    lost_fit: bool = False

    def __str__(self) -> str:
        if self.is_new_file:
            return ""
        lines = [
            f"Mined again: {len(self.came):,} came, {len(self.went):,} went, "
            f"{len(self.changed):,} changed. Your own lines kept: {self.user_line_count:,}. "
            f"Rules you rejected, left out: {len(self.rejected):,}."
        ]
        groups = {"came": self.came, "went": self.went, "changed": [new for _, new in self.changed]}
        for verb, rules in groups.items():
            for rule in rules[:_MAX_DISPLAYED_RULES]:
                lines.append(f"  {verb:8}{build_line(rule, self.rules.term_names)}")
            if len(rules) > _MAX_DISPLAYED_RULES:
                lines.append(f"  {verb:8}{len(rules) - _MAX_DISPLAYED_RULES:,} more")
        if self.lost_fit:
            lines.append("The old fitted weights went too. To fit new ones, add --probabilities.")
        return "\n".join(lines)


class RuleFileUpdate:
    """A snapshot of a rule file from before mining. The file need not exist yet."""

    def __init__(self, path: FilePath) -> None:
        validate_problog_path(path)
        self.path, self._text = path, read_existing_text(path)
        errors = ErrorCollector()
        self._file = parse_rule_file(self._text, os.fspath(path), errors)
        if not errors.messages:
            clauses = [item for item in self._file.items if isinstance(item, Statement)]
            validate_references(clauses, errors)
        if errors.messages:
            errors.add(None, f"{path} is unchanged. Correct it, or name another file to write.")
        errors.raise_if_errors()

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that the file declares."""
        return tuple(column for column in self._file.columns if isinstance(column, str))

    def load_rules(self, sources: Sequence[RuleSource] = ()) -> Rules:
        """Load all the file's rules with `sources`, for a new fit.

        The old fit, which may be incomplete, is dropped except for its decision target.
        """
        return combine_sources([self._file.drop_fit(), *sources])

    def get_user_rules(self, sources: Sequence[RuleSource] = ()) -> Rules:
        """Combine the user's own lines, rejections and decision target with `sources`.

        Lines that were copied from one of `sources` are replaced by that source's current rules.
        """
        other_rules = to_rules(sources)
        paths = [source for source in sources if not isinstance(source, Rules)]
        other_items: list[Item] = [*other_rules.relations, *other_rules.clauses.program]
        file = drop_copied_lines(self._file, paths, other_items).drop_fit()
        # The only generated weight that `drop_fit` leaves is the decision target.
        content = file.build_content(
            line
            for line in file.lines
            if not line.is_generated or isinstance(line.item, WeightFact)
        )
        rules = build_rules(content._replace(notes=(), fit_notes=()))
        # An edited calibration of a mined leak stays in the file, but has no effect without it.
        subjects = {item.subject for item in content.items if isinstance(item, WeightFact)}
        orphans = subjects.difference(get_leaks(content.items))
        rules = rules._drop_inputs(leak.name for leak in orphans if isinstance(leak, Leak))
        # Editing the probability of one generated label does not declare that label alone.
        if get_labels(line.item for line in file.lines if line.is_generated):
            rules = rules._replace_logic(declared_labels=None)
        return rules + other_rules

    @pause_garbage_collection()
    def save(self, rules: Rules) -> RuleChanges:
        """Write `rules`, which include those of `get_user_rules`, around the user's own lines."""
        old, new = self._file.build_content(), build_content(rules)
        new = new._replace(origins=self._find_origins(old, new))
        replace_text(self.path, self._text, format_updated_file(self._file, new))

        before, after = _index_rules(old.items), _index_rules(new.items)
        pairs = [(before[key], rule) for key, rule in after.items() if key in before]
        stated = set(map(str, after.values()))
        rejected = [rule for rule in rules.metadata.rejected if isinstance(rule, Relation)]
        return RuleChanges(
            rules,
            came=tuple(rule for key, rule in after.items() if key not in before),
            went=tuple(rule for key, rule in before.items() if key not in after),
            changed=tuple(pair for pair in pairs if _is_refitted(*pair)),
            rejected=tuple(x for x in merge_cardinality_rules(rejected) if str(x) not in stated),
            user_line_count=sum(not line.is_replaceable for line in self._file.lines),
            is_new_file=not self._text.strip(),
            lost_fit=_has_score_fit(old.items) and not _has_score_fit(new.items),
        )

    def _find_origins(self, old: FileContent, new: FileContent) -> dict[Item, str]:
        """Map each item that comes from another file, now or earlier, to that file."""
        get_relative_path = cache(self._get_relative_path)
        old_origins = {_reset_learned(item): origin for item, origin in old.origins.items()}
        origins: dict[Item, str] = {}
        for item in new.items:
            if isinstance(item, Relation | TaxonomyLink | Statement) and item.source:
                path = get_relative_path(item.source.file) or old_origins.get(_reset_learned(item))
                if path:
                    origins[item] = path
        return origins

    def _get_relative_path(self, file_name: str) -> str | None:
        """Return another file's path from this file's directory, which survives moving both."""
        file_path, path = Path(os.path.realpath(self.path)), Path(os.path.realpath(file_name))
        if path == file_path or not path.is_file():
            return None
        if path.drive == file_path.drive:
            path = path.relative_to(file_path.parent, walk_up=True)
        return path.as_posix()


def _index_rules(items: Iterable[Item]) -> dict[Hashable, Rule]:
    relations = (item.relation if isinstance(item, TaxonomyLink) else item for item in items)
    rules = merge_cardinality_rules(item for item in relations if isinstance(item, Relation))
    return {(get_item_key(rule), rule.mined): rule for rule in rules}


def _is_refitted(old: Rule, new: Rule) -> bool:
    """Whether a mined or learned rule has another strength or other evidence than before."""
    is_fitted = any(rule.mined or rule.learned for rule in get_relations(new))
    return is_fitted and str(build_line(old, {})) != str(build_line(new, {}))


def _reset_learned(item: Item) -> Item:
    """Reset a learned strength, so that the rule compares equal before and after a fit."""
    return replace(item, strength=0.0) if isinstance(item, Relation) and item.learned else item


def _has_score_fit(items: Iterable[Item]) -> bool:
    """Whether any item can only come from a fit to scores, as opposed to neutral weights."""
    return any(
        (isinstance(item, WeightFact) and item.functor in _SCORE_FUNCTORS)
        or (isinstance(item, Relation) and item.mined and not item.hard)
        for item in items
    )
