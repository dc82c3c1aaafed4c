"""Reducing rules on pairs to a short list that repeats nothing already entailed."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from entail_logic.logic.relations import Evidence, Literal, Relation
from entail_logic.mining.counts import PairCounts
from entail_logic.mining.graph import (
    compute_ancestors,
    compute_closure,
    compute_parents,
    partition_into_cliques,
    partition_into_stars,
    reduce_implications,
)
from entail_logic.mining.pairs import (
    EXCLUSIVE,
    IMPLIES,
    PairRules,
    build_pair_rules,
    mask_pair_rules,
)


class KnownRules:
    """The implications and exclusions of some hard rules, as matrices over the labels."""

    def __init__(self, counts: PairCounts, relations: Iterable[Relation] = ()) -> None:
        self._counts, label_count = counts, len(counts.names)
        self.exclusions = np.zeros((label_count, label_count), bool)
        self._closure = compute_closure(sparse.csr_array((label_count, label_count)))
        self.add_rules(relations)
        # Of two labels that mining finds equivalent, the user's parent stays the ancestor.
        self._ranks = np.arange(label_count) + label_count * self._closure.sum(axis=1)

    def add_rules(self, relations: Iterable[Relation]) -> None:
        """Record the hard implications and exclusions among `relations`."""
        edges = []
        for rule in (part for relation in relations if relation.hard for part in relation.parts):
            if not rule.literals or not all(literal.positive for literal in rule.literals):
                continue
            columns = [self._counts.columns[literal.label] for literal in rule.literals]
            if rule.kind == "implies":
                edges.append(columns)
            elif len(rule.condition) == 1 and rule.condition[0].high == 1:
                self.exclusions[np.ix_(columns, columns)] |= np.not_equal.outer(columns, columns)
        if edges:
            entries = np.ones(len(edges), bool), np.transpose(edges)
            added = sparse.csr_array(entries, self._closure.shape)
            self._closure = compute_closure(self._closure + added)

    @property
    def ancestors(self) -> sparse.csr_array:
        """Whether each label (axis 0) has each other label as an ancestor."""
        return compute_ancestors(self._closure, self._ranks)

    def list_children(self) -> list[list[int]]:
        """Return the columns of each label's children."""
        return [sorted(children) for children in compute_parents(self.ancestors).T.tolil().rows]

    def remove_entailed(self, pairs: PairRules, kind: int) -> PairRules:
        """Return the rules of `kind` that the known rules do not entail.

        A symmetric rule is also removed if it follows from another rule in `pairs`.
        """
        pairs = pairs[pairs.kinds == kind]
        if not len(pairs):
            return pairs
        label_count = len(self._counts.names)
        if kind == IMPLIES:
            is_entailed = self._closure.toarray()
        else:
            # Descendants inherit `exclusive` from a pair, and ancestors inherit `at_least_one`.
            inherits = self.ancestors if kind == EXCLUSIVE else self.ancestors.T
            inherits_or_is = inherits + sparse.eye_array(label_count, dtype=bool)
            is_entailed = inherits_or_is @ (inherits @ pairs.to_matrix(kind, label_count)).T
            is_entailed |= is_entailed.T
            if kind == EXCLUSIVE:
                is_entailed |= self._closure @ (self._closure @ self.exclusions).T
        return pairs[~is_entailed[pairs.firsts, pairs.seconds]]

    def remove_refuted(self, pairs: PairRules, kind: int) -> PairRules:
        """Remove the rules that would entail a rule with an exception.

        This occurs only with unknown cells: a row with a true, b unknown and c false violates
        neither "a implies b" nor "b implies c", but shows that one of them is false.
        """
        if self._counts.unknown is None or not len(pairs):
            return pairs
        is_violated = mask_pair_rules(self._counts, kind, lambda rules: rules.exceptions > 0)
        if kind == IMPLIES:
            edges = self._closure.toarray() | pairs.to_matrix(kind, len(is_violated))
            closure = compute_closure(edges)
            is_refuted = (closure @ (closure.T @ is_violated).T).T
        else:
            closure = self._closure.T if kind == EXCLUSIVE else self._closure
            is_refuted = closure @ (closure @ (is_violated | is_violated.T)).T
        return pairs[~is_refuted[pairs.firsts, pairs.seconds]]

    def reduce_implications(self, pairs: PairRules) -> list[Relation]:
        """Return the fewest implications that, with the known ones, entail all of `pairs`."""
        is_known = self._closure.toarray()
        edges = reduce_implications(is_known | pairs.to_matrix(IMPLIES, len(is_known)))
        new_edges = np.array([edge for edge in edges if not is_known[edge]], int).reshape(-1, 2)
        rules = build_pair_rules(self._counts, IMPLIES, new_edges[:, 0], new_edges[:, 1])
        return rules.to_relations(self._counts.names)


def reduce_exclusions(counts: PairCounts, pairs: PairRules) -> list[Relation]:
    """Return few `exclusive` and `excludes` rules that state each excluded pair exactly once."""
    edges = pairs.to_matrix(EXCLUSIVE, len(counts.names))
    stars_alone = partition_into_stars(edges)
    cliques = [clique for clique in partition_into_cliques(edges) if len(clique) > 2]
    for clique in cliques:
        edges[np.ix_(clique, clique)] = False
    # Between two large groups of labels, cliques alone would need one rule per pair.
    stars = partition_into_stars(edges)
    if len(cliques) + len(stars) > len(stars_alone):
        cliques, stars = [], stars_alone
    cliques += [tuple(sorted(star)) for star in stars if len(star) == 2]
    return [
        *(_create_exclusion(counts, "exclusive", clique) for clique in cliques),
        *(_create_exclusion(counts, "excludes", star) for star in stars if len(star) > 2),
    ]


def _create_exclusion(counts: PairCounts, kind: str, columns: Sequence[int]) -> Relation:
    """Create the rule, with the p-value of its least significant pair, the rarest labels."""
    if kind == "excludes":
        center, *leaves = columns
        rarest_pair = np.array([center, min(leaves, key=counts.support.item)])
        support = counts.support[center]
    else:
        rarest_pair = np.array(sorted(columns, key=counts.support.item)[:2])
        support = counts.support[list(columns)].sum()
    pair = build_pair_rules(counts, EXCLUSIVE, rarest_pair[:1], rarest_pair[1:])
    evidence = Evidence(int(support), 0, pair.compute_p_values().item())
    literals = tuple(Literal(counts.names[column]) for column in columns)
    return Relation(kind, literals, evidence=evidence)
