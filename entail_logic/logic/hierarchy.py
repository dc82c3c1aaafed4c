"""A taxonomy or ontology, and the matching of its terms to labels. Not every term is a label."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from entail_logic.logic.relations import Literal, Relation, Source
from entail_logic.utils.errors import EntailError, format_names
from entail_logic.utils.names import normalize_name

_PATH_SEPARATORS = (">", "::", "|", "/")
_PUNCTUATED_ID = re.compile(r"(?:https?://\S+/)?([a-z]+[:._]?\d[\w.]*)")  # GO:0003674, A00.1
_ID_FORMATS: tuple[Callable[[str], str], ...] = (
    str,
    lambda term: term.replace(":", "").replace(".", ""),
    lambda term: term.replace(":", "_"),
)


class Link(NamedTuple):
    """The child implies the parent."""

    child: str
    parent: str
    source: Source | None = None


@dataclass(frozen=True)
class Hierarchy:
    """Links between terms. A term may also have a name, and aliases such as its former ids."""

    links: tuple[Link, ...] = ()
    names: Mapping[str, str] = field(default_factory=dict)  # term to name
    aliases: Mapping[str, str] = field(default_factory=dict)  # alias to term

    def __bool__(self) -> bool:
        return bool(self.links)

    def __add__(self, other: Hierarchy) -> Hierarchy:
        if not (self and other):
            return self or other
        names, aliases = {**self.names, **other.names}, {**self.aliases, **other.aliases}
        return Hierarchy(self.links + other.links, names, aliases)

    @cached_property
    def terms(self) -> dict[str, Source | None]:
        """Each term, with a line that names it."""
        return {term: link.source for link in self.links for term in (link.child, link.parent)}

    def relations(self, labels: Iterable[str] | None = None) -> tuple[Relation, ...]:
        """Build an implication for each link or, given labels, to each one's nearest ancestors."""
        if labels is None or not self:
            return self._all_relations
        label_terms = self.match_terms(labels)
        if label_terms.keys() == self.terms.keys():
            return self._all_relations
        links = self._link_labels(label_terms)
        if not links and (source := self.links[0].source):
            raise EntailError(
                f"{source.file}: no link of the hierarchy joins two labels. Only "
                f"{format_names(list(label_terms), 3)} matched its terms, which are such as "
                f"{format_names(list(self.terms), 3)}. Label by id, by path or by name."
            )
        return _to_implications(links)

    def match_terms(self, labels: Iterable[str]) -> dict[str, str]:
        """Find the term of each label that has one: by id, alias, name or path, in that order.

        An exact match beats one that ignores case, spacing and the punctuation of an id.
        """
        labels = list(labels)
        if not (label_terms := self._find_terms(labels)):
            raise EntailError(
                f"{self.links[0].source or 'The hierarchy'}: no term of the hierarchy is a label. "
                f"Its terms are {format_names(list(self.terms), 3)}, and the labels are "
                f"{format_names(labels, 3)}. Use the same names in both."
            )
        return label_terms

    def get_display_names(self, labels: Iterable[str]) -> dict[str, str]:
        """Return the term's name for each label that does not contain it already."""
        label_terms = self._find_terms(list(labels)) if self.names or self.aliases else {}
        names = {label: self.names.get(term, term) for label, term in label_terms.items()}
        return {x: name for x, name in names.items() if _normalize(name) not in _normalize(x)}

    def add_ancestors(self, labels: Iterable[str]) -> list[str]:
        """Return the labels that are terms, then their other ancestors in the labels' format."""
        label_terms = self.match_terms(labels)
        queue = list(dict.fromkeys(label_terms.values()))
        labelled_count, visited = len(queue), set(queue)
        for term in queue:  # breadth-first: the list grows
            parents = dict.fromkeys(link.parent for link in self._parent_links.get(term, ()))
            queue += [parent for parent in parents if parent not in visited]
            visited.update(parents)
        format_term = max(
            (*_ID_FORMATS, self._format_unique_name, self._format_path),
            key=lambda each: sum(each(term) == label for label, term in label_terms.items()),
        )
        return [*label_terms, *map(format_term, queue[labelled_count:])]

    @cached_property
    def _all_relations(self) -> tuple[Relation, ...]:
        return _to_implications(self.links)

    @cached_property
    def _parent_links(self) -> dict[str, list[Link]]:
        parent_links = defaultdict(list)
        for link in self.links:
            parent_links[link.child].append(link)
        return dict(parent_links)

    @cached_property
    def _terms_by_name(self) -> dict[str, list[str]]:
        return _group_terms((self.names.get(term, term), term) for term in self.terms)

    @cached_property
    def _terms_by_normalized_id(self) -> dict[str, list[str]]:
        ids = (*((term, term) for term in self.terms), *self.aliases.items())
        return _group_terms((_normalize(id_), term) for id_, term in ids)

    @cached_property
    def _terms_by_normalized_name(self) -> dict[str, list[str]]:
        if not self.names:
            return self._terms_by_normalized_id
        return _group_terms((_normalize(self.names.get(term, term)), term) for term in self.terms)

    def _format_unique_name(self, term: str) -> str:
        name = self.names.get(term, term)
        return name if len(self._terms_by_name[name]) == 1 else self._format_path(term)

    def _format_path(self, term: str) -> str:
        path = [term]
        while (links := self._parent_links.get(path[-1])) and links[0].parent not in path:
            path.append(links[0].parent)
        return " > ".join(self.names.get(each, each) for each in reversed(path))

    def _find_terms(self, labels: Sequence[str]) -> dict[str, str]:
        terms = self.terms
        matches = {label: label for label in labels if label in terms}
        if len(matches) == len(terms) == len(labels):
            return matches
        matches |= {
            label: self.aliases[label]
            for label in labels
            if label not in terms and self.aliases.get(label) in terms
        }
        id_match_count = len(matches)

        def match_remaining(find_candidates: Callable[[str], Iterable[str]], reuse: bool) -> None:
            """Match the remaining labels. With `reuse`, one may share a matched label's term."""
            taken = () if reuse else set(matches.values())
            for label in [label for label in labels if label not in matches]:
                candidates = [t for t in find_candidates(label) if t in terms and t not in taken]
                if len(candidates) > 1:
                    raise EntailError(
                        f'{terms[candidates[1]] or "The hierarchy"}: the label "{label}" could be '
                        f"any of the terms {format_names(candidates, 3)}. Label by id or by path."
                    )
                if candidates:
                    matches[label] = candidates[0]

        match_remaining(lambda x: self._terms_by_name.get(x, ()), reuse=True)
        match_remaining(lambda x: self._terms_by_normalized_id.get(_normalize(x), ()), reuse=False)
        # Where most columns are ids, a column called "text" is not the term named "Text".
        are_mostly_ids = 2 * id_match_count > len(labels)
        if not are_mostly_ids or not self.names.keys().isdisjoint(self.names.values()):
            by_name = self._terms_by_normalized_name
            match_remaining(lambda x: by_name.get(_normalize(x), ()), reuse=False)
        match_remaining(self._find_terms_at_path, reuse=False)
        self._validate_root_spellings(matches)
        return {label: matches[label] for label in labels if label in matches}

    def _find_terms_at_path(self, label: str) -> list[str]:
        """Find the terms at the end of a path of names. A path that starts at a root wins."""
        for separator in (each for each in _PATH_SEPARATORS if each in label):
            *ancestors, last = map(_normalize, label.removeprefix(separator).split(separator))
            # Each candidate is a term and the highest ancestor matched so far.
            candidates = {(term, term) for term in self._terms_by_normalized_name.get(last, ())}
            for name in reversed(ancestors):
                parents = self._terms_by_normalized_name.get(name, ())
                candidates = {
                    (term, link.parent)
                    for term, top in candidates
                    for link in self._parent_links.get(top, ())
                    if link.parent in parents
                }
            if candidates:
                rooted = {term for term, top in candidates if top not in self._parent_links}
                return sorted(rooted or {term for term, _ in candidates})
        return []

    def _validate_root_spellings(self, label_terms: Mapping[str, str]) -> None:
        """Refuse "cat" as a parent beside "Cat" as a child, which would break their chain."""
        all_roots = self.terms.keys() - self._parent_links.keys()
        roots = [term for term in all_roots if self.names.get(term, term) == term]
        if len(roots) < 2:
            return
        labelled = set(label_terms.values())
        for root in sorted(roots):
            spellings = set(self._terms_by_normalized_id[_normalize(root)])
            if (intended := spellings & labelled) and (misspelt := spellings - labelled):
                term = min(misspelt)
                raise EntailError(
                    f'{self.terms[term] or "The hierarchy"}: unknown label "{term}". '
                    f'Did you mean "{min(intended)}"? Spell it the same in both places.'
                )

    def _link_labels(self, label_terms: Mapping[str, str]) -> list[Link]:
        """Link each label to its nearest ancestors that are labels too."""
        term_labels: dict[str, str] = {}
        links = []
        for label, term in label_terms.items():
            if (first := term_labels.setdefault(term, label)) != label:  # two labels for one term
                source = self.terms[term]
                links += [Link(label, first, source), Link(first, label, source)]
        for term, label in term_labels.items():
            visited = {term}
            queue = [(link.parent, link.source) for link in self._parent_links.get(term, ())]
            for parent, source in queue:  # breadth-first: the list grows
                if parent in visited:
                    continue
                visited.add(parent)
                if parent in term_labels:
                    links.append(Link(label, term_labels[parent], source))
                else:
                    queue += [(link.parent, source) for link in self._parent_links.get(parent, ())]
        return links


def _to_implications(links: Iterable[Link]) -> tuple[Relation, ...]:
    sources: dict[tuple[str, str], Source | None] = {}
    for child, parent, source in links:
        sources.setdefault((child, parent), source)
    return tuple(
        Relation("implies", (Literal(child), Literal(parent)), source=source, derived=True)
        for (child, parent), source in sources.items()
    )


def _group_terms(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group the distinct terms of (key, term) pairs by key."""
    groups: dict[str, list[str]] = {}
    for key, term in pairs:
        if term not in (group := groups.setdefault(key, [])):
            group.append(term)
    return groups


def _normalize(name: str) -> str:
    """Remove letter case, spacing, and an id's punctuation and URL prefix."""
    name = normalize_name(name)
    if match := _PUNCTUATED_ID.fullmatch(name):
        return match[1].replace(":", "").replace(".", "").replace("_", "")
    return name.replace("_", " ").strip(" .")
