"""The paper's mining method: every relation with no exception and sufficient support."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Evidence, Literal, Relation
from entail_logic.mining.counts import CountArray, PairCounts
from entail_logic.mining.graph import (
    create_leaks,
    find_maximal_cliques,
    partition_into_cliques,
    reduce_implications,
)
from entail_logic.mining.options import MiningOptions
from entail_logic.mining.pairs import AT_LEAST_ONE, EXCLUSIVE, IMPLIES, KINDS, mask_pair_rules
from entail_logic.mining.report import ExclusiveSetSearch, MiningReport

# The maximum number of exclusive sets. Each has a leak, which needs its own classifier.
MAX_SETS_BY_DEFAULT = 1_000
MAX_SETS_AT_GIVEN_SUPPORT = 50_000


def mine_paper_rules(counts: PairCounts, options: MiningOptions) -> tuple[Logic, MiningReport]:
    """Mine implications, maximal exclusive sets, and pairs of which one label is always true."""

    def mask_exception_free(kind: int) -> NDArray[np.bool_]:
        if KINDS[kind] not in options.selected_kinds:
            return np.zeros(counts.cooccurrences.shape, bool)
        min_support = options.get_min_support(kind)
        return mask_pair_rules(
            counts,
            kind,
            lambda rules: (rules.exceptions == 0) & (rules.tested_counts >= min_support),
        )

    implications = reduce_implications(mask_exception_free(IMPLIES))
    relations = [_create_relation(counts, "implies", pair) for pair in implications]
    leaks, search = create_leaks(relations), None
    if "exclusive" in options.selected_kinds:
        sets, search = _find_exclusive_sets(mask_exception_free(EXCLUSIVE), counts.support, options)
        exclusions = [_create_relation(counts, "exclusive", members) for members in sets]
        relations += exclusions
        if not search.cover_set_count:
            leaks += create_leaks(exclusions)
    disjunctions = np.argwhere(mask_exception_free(AT_LEAST_ONE)).tolist()
    relations += [_create_relation(counts, "at_least_one", pair) for pair in disjunctions]
    report = MiningReport(
        options.method,
        counts.row_count,
        options.effective_min_support,
        constant_labels=tuple(compress(counts.names, ~counts.is_varying)),
        exclusive_set_search=search,
    )
    return Logic(tuple(relations), counts.names, leaks), report


def _create_relation(counts: PairCounts, kind: str, columns: Sequence[int]) -> Relation:
    """Create an exception-free rule, whose support is the number of rows that test it."""
    if len(columns) == 2:
        row_count, first_count, second_count, _ = counts.get_contingency(*columns)
        support = {
            "implies": first_count,
            "exclusive": first_count + second_count,
            "at_least_one": row_count,
        }[kind]
    else:
        support = int(counts.support[list(columns)].sum())
    literals = tuple(Literal(counts.names[column]) for column in columns)
    return Relation(kind, literals, evidence=Evidence(int(support)))


def _find_exclusive_sets(
    pairs: NDArray[np.bool_], support: CountArray, options: MiningOptions
) -> tuple[list[tuple[int, ...]], ExclusiveSetSearch]:
    """Find the maximal exclusive sets. `pairs` is the upper triangle of the exclusion graph."""
    all_edges = pairs | pairs.T

    def select_edges(min_support: int) -> NDArray[np.bool_]:
        is_frequent = support >= min_support
        return all_edges & is_frequent & is_frequent[:, None]

    if min_support := options.min_exclusion_support:
        edges = select_edges(min_support)
        search = ExclusiveSetSearch(min_support, MAX_SETS_AT_GIVEN_SUPPORT)
        sets = find_maximal_cliques(edges, MAX_SETS_AT_GIVEN_SUPPORT)
        if sets is None:
            sets = partition_into_cliques(edges)
            search = search._replace(cover_set_count=len(sets), cover_pair_count=int(pairs.sum()))
        return sets, search

    # The number of sets never falls with the support. So halving from above ends where doubling
    # from below would, and exceeds the limit only once.
    initial_support = options.effective_min_support
    min_support = initial_support * 2 ** int(support.max() // initial_support).bit_length()
    sets = []
    while min_support > initial_support:
        more_sets = find_maximal_cliques(select_edges(min_support // 2), MAX_SETS_BY_DEFAULT)
        if more_sets is None:
            return sets, ExclusiveSetSearch(min_support, MAX_SETS_BY_DEFAULT, initial_support)
        min_support, sets = min_support // 2, more_sets
    return sets, ExclusiveSetSearch(min_support, MAX_SETS_BY_DEFAULT)
