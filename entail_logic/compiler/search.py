"""Simulated annealing on elimination trees, for groups whose min-fill tree is too large.

In a hierarchy most assignments of a separator violate an implication, so the cost of a separator
is its number of consistent assignments, not its width. In the kernels, vertices are numbered from
0, and sets of them are rows of 64-bit words.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import rustworkx
from numpy.typing import NDArray

from entail_logic.compiler.problem import Group
from entail_logic.compiler.vtree import EliminationTree, build_elimination_tree, eliminate_vertex
from entail_logic.utils import progress
from entail_logic.utils.jit import inlined, internal, kernel, primitive

_MAX_PERIPHERAL_DEGREE = 3  # vertices of this degree keep their min-fill positions
_MAX_CORE_SIZE = 10_000  # each pair of its vertices takes a byte
_ACCEPTED_COST_RATIO = 1.35  # accepting a slightly worse tree escapes local minima
# Repeated reheating finds far better ones than a single slow cooling.
_TEMPERATURES = np.concatenate([np.geomspace(7, 0.3, 300), np.geomspace(0.3, 0.05, 50)])
# Effort is counted in the kernel's steps, of which a core does about 150 million a second.
_STEPS_PER_ASSIGNMENT, _MAX_STEPS, _MAX_INTRACTABLE_STEPS = 1_500, 4e9, 4e8
_SWEEPS_PER_CALL = 10
_MAX_IMPROVEMENT = 1e4  # the largest factor by which a search lowers the cost

_MAX_WIDTH = 63  # a separator is counted in one word
_MAX_COUNTING_STEPS = 5_000  # steps, after which the rest is bounded from above
_EVALUATE, _ADD, _MULTIPLY = 0, 1, 2
_CACHE_SIZE = 2**18  # separators
_HASH_MULTIPLIER = 0x5851F42D4C957F2D  # an odd number with well-spread bits, for hashing


def improve_tree(
    group: Group, tree: EliminationTree, max_size: float
) -> tuple[EliminationTree, bool]:
    """The best tree found, and whether it has more assignments than `max_size`.

    The result depends on the rules alone, not on the clock.
    """
    neighbours = {vertex: set(others) for vertex, others in group.neighbours.items()}
    peripheral_count = 0
    while (
        peripheral_count < len(tree.order)
        and len(neighbours[tree.order[peripheral_count]]) <= _MAX_PERIPHERAL_DEGREE
    ):
        eliminate_vertex(neighbours, tree.order[peripheral_count])
        peripheral_count += 1
    core = tree.order[peripheral_count:]
    if not 0 < len(core) <= _MAX_CORE_SIZE:
        return tree, sum(2 ** len(others) for others in tree.separators.values()) > max_size
    core_indices = {vertex: index for index, vertex in enumerate(core)}
    graph = (
        _pack_bit_sets((neighbours[vertex] for vertex in core), core_indices),
        _compute_propagation(group, core_indices),
    )
    parents = np.array([core_indices.get(tree.parents.get(vertex, 0), -1) for vertex in core])
    separators = _pack_bit_sets((tree.separators[vertex] for vertex in core), core_indices)
    workspace, rng = SearchWorkspace.allocate(*separators.shape), np.random.default_rng(0)
    best_cost = current_cost = anneal_tree(
        *graph, parents, separators, np.empty((0, len(core))), workspace
    )
    current = parents, separators

    def has_budget() -> bool:
        max_steps = _MAX_STEPS if best_cost <= max_size else _MAX_INTRACTABLE_STEPS
        can_fit = best_cost < _MAX_IMPROVEMENT * max_size
        return can_fit and workspace.steps[0] < min(_STEPS_PER_ASSIGNMENT * best_cost, max_steps)

    with progress.track_task("Planning the circuit"):
        while has_budget():
            trial = current[0].copy(), current[1].copy()
            for temperatures in _TEMPERATURES.reshape(-1, _SWEEPS_PER_CALL, 1):
                tolerances = rng.exponential(temperatures, (_SWEEPS_PER_CALL, len(core)))
                cost = anneal_tree(*graph, *trial, tolerances, workspace)
                if not has_budget():
                    break
            if cost < _ACCEPTED_COST_RATIO * current_cost:
                current_cost, current = cost, trial
            if cost < best_cost:
                best_cost, parents = cost, trial[0]
    depths, ancestors = np.zeros(len(core), int), parents
    while (ancestors >= 0).any():
        depths += ancestors >= 0
        ancestors = np.where(ancestors >= 0, parents[ancestors], -1)
    order = [core[index] for index in np.argsort(-depths, kind="stable")]
    return build_elimination_tree(
        group.neighbours, tree.order[:peripheral_count] + order
    ), best_cost > max_size


def _pack_bit_sets(sets: Iterable[set[int]], core_indices: dict[int, int]) -> NDArray[np.int64]:
    members = np.zeros((len(core_indices), -(-len(core_indices) // 64) * 64), bool)
    for row, vertices in enumerate(sets):
        members[row, [core_indices[vertex] for vertex in vertices]] = True
    return np.packbits(members, axis=1, bitorder="little").view("<i8")


def _compute_propagation(group: Group, core_indices: dict[int, int]) -> NDArray[np.uint8]:
    """Which core vertices each one fixes: bit 0 when it is true, and bit 1 when it is false."""
    implications: rustworkx.PyDiGraph[int, None] = rustworkx.PyDiGraph()
    nodes = {sign * v: implications.add_node(v) for v in group.neighbours for sign in (1, -1)}
    for first, other in group.conflicts:
        implications.add_edges_from_no_data(
            [(nodes[first], nodes[-other]), (nodes[other], nodes[-first])]
        )
    propagation = np.zeros((len(core_indices), len(core_indices)), np.uint8)
    for vertex, row in core_indices.items():
        for bit, literal in ((1, vertex), (2, -vertex)):
            fixed = {
                implications[index] for index in rustworkx.descendants(implications, nodes[literal])
            }
            propagation[
                row, [core_indices[other] for other in fixed - {vertex} if other in core_indices]
            ] |= bit
    return propagation


class SearchWorkspace(NamedTuple):
    """Scratch arrays for `anneal_tree`."""

    members: NDArray[np.int64]  # of a separator
    fixed_masks: NDArray[
        np.int64
    ]  # for each of them, the others that it fixes if true, if false, and either way
    stack: NDArray[np.int64]
    values: NDArray[np.float64]
    hashes: NDArray[np.int64]  # of recently counted separators, as most swaps are tried repeatedly
    counts: NDArray[np.float64]
    links: NDArray[
        np.int64
    ]  # each vertex's first child and next sibling, and the children that a swap moves
    costs: NDArray[np.float64]
    new_separator: NDArray[np.int64]  # the separator that a swap would give
    steps: NDArray[np.int64]  # taken so far: a deterministic measure of time

    @staticmethod
    def allocate(vertex_count: int, word_count: int) -> SearchWorkspace:
        return SearchWorkspace(
            members=np.empty(vertex_count, np.int64),
            fixed_masks=np.empty((_MAX_WIDTH, 3), np.int64),
            stack=np.empty((2, 8 * _MAX_WIDTH), np.int64),
            values=np.empty(8 * _MAX_WIDTH),
            hashes=np.zeros(_CACHE_SIZE, np.int64),
            counts=np.ones(_CACHE_SIZE),
            links=np.empty((3, vertex_count + 1), np.int64),
            costs=np.empty(vertex_count),
            new_separator=np.empty(word_count, np.int64),
            steps=np.zeros(1, np.int64),
        )


@primitive("int64", "int64")
def _count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@inlined
def _find_lowest_bit(word: int) -> Any:
    return _count_bits((word & -word) - 1)


@internal
def _count_assignments(
    separator: NDArray[np.int64], propagation: NDArray[np.uint8], workspace: SearchWorkspace
) -> float:
    """Count a separator's consistent assignments, by branching and splitting into components.

    `clashes[a, b]` has bit 0 set if a being true fixes b, and bit 1 if a being false does.
    """
    members, fixed_masks, width = workspace.members, workspace.fixed_masks, 0
    for index in range(len(separator)):
        word = separator[index]
        while word:
            members[width] = 64 * index + _find_lowest_bit(word)
            width += 1
            word &= word - 1
    extra_width, width = max(width - _MAX_WIDTH, 0), min(width, _MAX_WIDTH)
    for member in range(width):
        if_true = if_false = 0
        for other in range(width):
            flags: Any = np.int64(propagation[members[member], members[other]])
            if_true |= (flags & 1) << other
            if_false |= (flags >> 1) << other
        fixed_masks[member, 0], fixed_masks[member, 1], fixed_masks[member, 2] = (
            if_true,
            if_false,
            if_true | if_false,
        )

    tasks, task_masks, values = workspace.stack[0], workspace.stack[1], workspace.values
    tasks[0], task_masks[0] = _EVALUATE, ~(-1 << width)
    task_count, value_count, steps = 1, 0, width * width // 8
    while task_count:
        steps += 1
        task_count -= 1
        task, unassigned = tasks[task_count], task_masks[task_count]
        if task != _EVALUATE:
            value_count -= 1
            last = values[value_count]
            values[value_count - 1] = (
                values[value_count - 1] + last if task == _ADD else values[value_count - 1] * last
            )
            continue
        if unassigned & (unassigned - 1) == 0 or steps > _MAX_COUNTING_STEPS:
            values[value_count] = 2.0 ** _count_bits(unassigned)
            value_count += 1
            continue
        component = frontier = unassigned & -unassigned
        branch_vertex, max_degree = 0, -1
        while frontier:
            vertex = _find_lowest_bit(frontier)
            neighbours = fixed_masks[vertex, 2] & unassigned
            frontier = frontier & (frontier - 1) | neighbours & ~component
            component |= neighbours
            if _count_bits(neighbours) > max_degree:
                branch_vertex, max_degree = vertex, _count_bits(neighbours)
        tasks[task_count + 1] = tasks[task_count + 2] = _EVALUATE
        if component != unassigned:
            tasks[task_count] = _MULTIPLY
            task_masks[task_count + 1], task_masks[task_count + 2] = (
                component,
                unassigned & ~component,
            )
        else:
            tasks[task_count], remaining = _ADD, unassigned & ~(1 << branch_vertex)
            task_masks[task_count + 1] = remaining & ~fixed_masks[branch_vertex, 0]
            task_masks[task_count + 2] = remaining & ~fixed_masks[branch_vertex, 1]
        task_count += 3
    workspace.steps[0] += steps
    return float(values[0] * 2.0**extra_width)


@inlined
def _count_assignments_cached(
    separator: NDArray[np.int64], propagation: NDArray[np.uint8], workspace: SearchWorkspace
) -> float:
    key = 1
    for word in separator:
        key = (key ^ word) * _HASH_MULTIPLIER
        key ^= key >> 29
    slot = key % _CACHE_SIZE
    if workspace.hashes[slot] != key:
        workspace.hashes[slot], workspace.counts[slot] = (
            key,
            _count_assignments(separator, propagation, workspace),
        )
    return float(workspace.counts[slot])


@kernel
def anneal_tree(
    edges: NDArray[np.int64],
    propagation: NDArray[np.uint8],
    parents: NDArray[np.int64],
    separators: NDArray[np.int64],
    tolerances: NDArray[np.float64],
    workspace: SearchWorkspace,
) -> float:
    """Swap vertices with their parents, in place, one sweep for each row of `tolerances`.

    A swap changes one separator's cost, and is made unless the log of that rises by more than the
    tolerance. Returns the total number of consistent assignments of the separators.
    """
    first_child, next_sibling, moved_children = (
        workspace.links[0],
        workspace.links[1],
        workspace.links[2],
    )
    costs, new_separator = workspace.costs, workspace.new_separator
    first_child[:] = -1  # its last item is for the root, whose parent is -1
    for vertex in range(len(parents)):
        costs[vertex] = _count_assignments_cached(separators[vertex], propagation, workspace)
        next_sibling[vertex], first_child[parents[vertex]] = first_child[parents[vertex]], vertex
    for sweep in range(len(tolerances)):
        for vertex in range(len(parents)):
            parent = parents[vertex]
            if parent < 0:
                continue
            # The parent keeps its other children, and takes those of the vertex that touch it.
            word, bit, moved_count = parent // 64, 1 << parent % 64, 0
            for index in range(len(new_separator)):
                new_separator[index] = edges[parent, index] & separators[parent, index]
            for child in (first_child[vertex], first_child[parent]):
                while child >= 0:
                    if child != vertex and separators[child, word] & bit:
                        for index in range(len(new_separator)):
                            new_separator[index] |= separators[child, index]
                    moved_children[moved_count] = child
                    moved_count += child != vertex
                    child = next_sibling[child]
            new_separator[word] &= ~bit
            new_separator[vertex // 64] |= 1 << vertex % 64
            workspace.steps[0] += moved_count + len(new_separator)
            cost = _count_assignments_cached(new_separator, propagation, workspace)
            if cost > costs[vertex] and np.log(cost / costs[vertex]) > tolerances[sweep, vertex]:
                continue
            grandparent = parents[parent]
            if first_child[grandparent] == parent:
                first_child[grandparent] = vertex
            else:
                sibling = first_child[grandparent]
                while next_sibling[sibling] != parent:
                    sibling = next_sibling[sibling]
                next_sibling[sibling] = vertex
            parents[vertex], next_sibling[vertex], first_child[vertex] = (
                grandparent,
                next_sibling[parent],
                parent,
            )
            parents[parent], next_sibling[parent], first_child[parent] = vertex, -1, -1
            for child in moved_children[:moved_count]:
                new_parent = parent if separators[child, word] & bit else vertex
                parents[child], next_sibling[child], first_child[new_parent] = (
                    new_parent,
                    first_child[new_parent],
                    child,
                )
            costs[vertex], costs[parent] = costs[parent], cost
            for index in range(len(new_separator)):
                separators[vertex, index] = separators[parent, index]
                separators[parent, index] = new_separator[index]
    total = 0.0
    for cost in costs:
        total += cost
    return total
