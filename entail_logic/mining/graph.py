"""Graph algorithms of mining: transitive reduction of implications, and cliques of exclusions.

Exclusion graphs are nearly complete, since most rare labels never co-occur. The clique algorithms
therefore store a set of labels as one integer bit set, not as an object per edge.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from entail_logic.compiler.conflicts import iterate_set_bits
from entail_logic.logic.implications import compute_reachable
from entail_logic.logic.relations import Leak, Relation

type AdjacencyMatrix = NDArray[np.bool_] | sparse.csr_array


def compute_closure(edges: AdjacencyMatrix) -> sparse.csr_array:
    """Return the reflexive and transitive closure of a directed graph."""
    identity = sparse.eye_array(edges.shape[0], dtype=bool, format="csr")
    return compute_reachable(identity, sparse.csr_array(edges, dtype=bool))


def compute_ancestors(closure: sparse.csr_array, ranks: NDArray[np.integer]) -> sparse.csr_array:
    """Make a closure a strict order. Of equivalent labels, that of lower rank is the ancestor."""
    mutual = closure.multiply(closure.T).tocoo()
    is_removed = ranks[mutual.row] <= ranks[mutual.col]
    return closure > sparse.csr_array((is_removed, mutual.coords), closure.shape)


def compute_parents(ancestors: sparse.csr_array) -> sparse.csr_array:
    """Return the transitive reduction of a strict order."""
    return ancestors > ancestors @ ancestors


def reduce_implications(edges: AdjacencyMatrix) -> list[tuple[int, int]]:
    """Return the fewest (antecedent, head) pairs that entail every true `edges[antecedent, head]`.

    Equivalent labels form one cycle, whose first label represents it in all other pairs.
    """
    graph = sparse.coo_array(edges)
    component_ids = connected_components(graph, connection="strong")[1].tolist()
    components = defaultdict(list)
    for label, component_id in enumerate(component_ids):
        components[component_id].append(label)
    representatives = np.array([components[key][0] for key in component_ids], np.intp)
    condensed = sparse.csr_array(
        (graph.data, (representatives[graph.row], representatives[graph.col])), graph.shape
    )
    ancestors = compute_ancestors(compute_closure(condensed), np.arange(len(representatives)))
    parents = compute_parents(ancestors).tocoo()
    pairs = list(zip(parents.row.tolist(), parents.col.tolist(), strict=True))
    for members in components.values():
        if len(members) > 1:
            pairs += pairwise([*members, members[0]])
    return sorted(pairs)


def create_leaks(relations: Iterable[Relation]) -> tuple[Leak, ...]:
    """Return one leak per head of hard implications, then one per hard exclusive set."""
    positive_rules = [
        rule
        for rule in dict.fromkeys(relations)
        if rule.hard and all(literal.positive for literal in rule.literals)
    ]
    implications = [
        rule.labels for rule in positive_rules if rule.kind == "implies" and len(rule.labels) == 2
    ]
    antecedents_by_head = defaultdict(list)
    # A head is never true without an equivalent label, so a leak beside one would always be false.
    for antecedent, head in _remove_cyclic_edges(implications):
        antecedents_by_head[head].append(antecedent)
    return (
        *(Leak(head, tuple(antecedents)) for head, antecedents in antecedents_by_head.items()),
        *(Leak(None, rule.labels) for rule in positive_rules if rule.kind == "exclusive"),
    )


def _remove_cyclic_edges(edges: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    if not edges:
        return []
    names, endpoints = np.unique(np.array(edges, object).T, return_inverse=True)
    graph = sparse.coo_array((np.ones(len(edges)), tuple(endpoints)), (len(names), len(names)))
    source_ids, target_ids = connected_components(graph, connection="strong")[1][endpoints]
    return list(compress(edges, source_ids != target_ids))


def find_maximal_cliques(edges: NDArray[np.bool_], max_count: int) -> list[tuple[int, ...]] | None:
    """Return all maximal cliques of two or more labels, or None if there are over `max_count`."""
    cliques = list(islice(_iterate_maximal_cliques(_to_bit_sets(edges)), max_count + 1))
    if len(cliques) > max_count:
        return None
    return sorted(tuple(iterate_set_bits(clique)) for clique in cliques)


def partition_into_cliques(edges: NDArray[np.bool_]) -> list[tuple[int, ...]]:
    """Greedily find cliques that together contain each edge exactly once."""
    uncovered = _to_bit_sets(edges)
    cliques = []
    for seed in range(len(uncovered)):
        while candidates := uncovered[seed]:
            members, member_bits = [seed], 1 << seed
            while candidates:
                lowest_bit = candidates & -candidates
                members.append(lowest_bit.bit_length() - 1)
                member_bits |= lowest_bit
                candidates &= uncovered[members[-1]]
            cliques.append(tuple(members))
            other_bits = ~member_bits
            for label in members:
                uncovered[label] &= other_bits
    return cliques


def partition_into_stars(edges: NDArray[np.bool_]) -> list[tuple[int, ...]]:
    """Greedily find stars, as (center, *leaves), that together contain each edge exactly once."""
    uncovered, degrees, stars = edges.copy(), edges.sum(axis=1), []
    while degrees.any():
        center = int(degrees.argmax())
        leaves = np.flatnonzero(uncovered[center])
        stars.append((center, *leaves.tolist()))
        uncovered[leaves, center] = False
        degrees[leaves] -= 1
        degrees[center] = 0
    return stars


def _iterate_maximal_cliques(neighbors: list[int]) -> Iterator[int]:
    """Bron-Kerbosch with pivoting. The stack is explicit, as cliques can be very large."""
    connected = sum(1 << label for label, bits in enumerate(neighbors) if bits)
    stack = [(0, connected, 0)] if connected else []
    while stack:
        clique, candidates, visited = stack.pop()
        if not candidates:
            if not visited:
                yield clique
            continue
        branches = candidates & ~_find_pivot_neighbors(neighbors, candidates, visited)
        for label in iterate_set_bits(branches):
            bit = 1 << label
            stack.append((clique | bit, candidates & neighbors[label], visited & neighbors[label]))
            candidates ^= bit
            visited |= bit


def _find_pivot_neighbors(neighbors: list[int], candidates: int, visited: int) -> int:
    """Return the neighbors of the label that is adjacent to the most `candidates`."""
    best_neighbors, best_count = 0, -1
    sufficient_count = candidates.bit_count() - 1
    for label in chain(iterate_set_bits(visited), iterate_set_bits(candidates)):
        count = (neighbors[label] & candidates).bit_count()
        if count > best_count:
            best_neighbors, best_count = neighbors[label], count
            if count >= sufficient_count:
                break
    return best_neighbors


def _to_bit_sets(matrix: NDArray[np.bool_]) -> list[int]:
    packed = np.packbits(matrix, axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in packed]
