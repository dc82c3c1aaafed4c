"""Variable orders: elimination trees of the constraint graph, and the vtrees built from them."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from entail_logic.compiler.problem import Adjacency, Problem


class EliminationTree(NamedTuple):
    """Once a vertex's separator is assigned, its subtree is independent of everything else."""

    order: list[int]  # children before parents
    separators: Adjacency
    parents: dict[int, int]  # roots have no entry


@dataclass
class Vtree:
    """Each node is a variable, or a pair of earlier nodes. `sizes` counts their variables."""

    nodes: list[int | tuple[int, int]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def add_leaf(self, variable: int) -> int:
        self.nodes.append(variable)
        self.sizes.append(1)
        return len(self.nodes) - 1

    def join_right_linear(self, subtrees: Sequence[int]) -> int:
        """Join the subtrees, each to the left of all that follow."""
        *left_subtrees, right = subtrees
        for left in reversed(left_subtrees):
            self.nodes.append((left, right))
            self.sizes.append(self.sizes[left] + self.sizes[right])
            right = len(self.nodes) - 1
        return right

    def join_independent(self, subtrees: Sequence[int]) -> int:
        """Join the smallest subtrees first, so that few nodes span a large subtree's states."""
        heap = sorted((self.sizes[subtree], subtree) for subtree in subtrees)
        while len(heap) > 1:
            pair = self.join_right_linear([heapq.heappop(heap)[1], heapq.heappop(heap)[1]])
            heapq.heappush(heap, (self.sizes[pair], pair))
        return heap[0][1]

    def add_elimination_tree(self, tree: EliminationTree, problem: Problem) -> dict[int, int]:
        """Add nodes that decide each variable before its subtrees.

        Return the vtree node of each vertex's subtree. Only a hub without children has none.
        """
        roots: dict[int, int] = {}
        child_roots: dict[int | None, list[int]] = {}
        for vertex in tree.order:
            subtrees = sorted(child_roots.pop(vertex, []), key=self.sizes.__getitem__)
            leaves = [self.add_leaf(vertex)] if vertex <= problem.variable_count else []
            if vertex <= problem.label_count and len(subtrees) > 1:
                # The small subtrees go with the variable, so no node spans them and the large one.
                left = self.join_right_linear([*leaves, self.join_independent(subtrees[:-1])])
                subtrees = [left, subtrees[-1]]
            else:  # a hub counts over its subtrees, which is cheapest in sequence
                subtrees = leaves + subtrees
            if subtrees:
                roots[vertex] = self.join_right_linear(subtrees)
                child_roots.setdefault(tree.parents.get(vertex), []).append(roots[vertex])
        return roots

    def list_variables(self, root: int) -> list[int]:
        """The variables below a node, from left to right."""
        variables, stack = [], [root]
        while stack:
            node = self.nodes[stack.pop()]
            if isinstance(node, int):
                variables.append(node)
            else:
                stack += reversed(node)
        return variables

    def compute_positions(self) -> dict[int, int]:
        """Each node's in-order position, which is its id in the SDD library."""
        positions, stack = {}, [(len(self.nodes) - 1, 0)]
        while stack:
            index, start = stack.pop()
            node = self.nodes[index]
            positions[index] = start
            if isinstance(node, tuple):
                positions[index] += 2 * self.sizes[node[0]] - 1
                stack += [(node[0], start), (node[1], positions[index] + 1)]
        return positions

    def format_file(self, sdd_variables: Mapping[int, int]) -> str:
        """The vtree in the SDD library's file format, which is the only way to pass it one."""
        positions = self.compute_positions()
        lines = [
            f"I {positions[index]} {positions[node[0]]} {positions[node[1]]}"
            if isinstance(node, tuple)
            else f"L {positions[index]} {sdd_variables[node]}"
            for index, node in enumerate(self.nodes)
        ]
        return "\n".join([f"vtree {len(lines)}", *lines, ""])


def eliminate_vertex(neighbours: Adjacency, vertex: int) -> None:
    """Remove a vertex, and make its neighbours a clique."""
    separator = neighbours.pop(vertex)
    for other in separator:
        neighbours[other] |= separator
        neighbours[other] -= {vertex, other}


def build_elimination_tree(neighbours: Adjacency, order: list[int]) -> EliminationTree:
    ranks = {vertex: rank for rank, vertex in enumerate(order)}
    separators = {
        vertex: {other for other in neighbours[vertex] if ranks[other] > ranks[vertex]}
        for vertex in order
    }
    parents = {}
    for vertex in order:
        if separators[vertex]:
            parent = parents[vertex] = min(separators[vertex], key=ranks.__getitem__)
            separators[parent] |= separators[vertex] - {parent}
    return EliminationTree(order, separators, parents)


def build_min_fill_tree(neighbours: Adjacency) -> EliminationTree:
    """Always eliminate the vertex whose neighbours lack the fewest edges among themselves.

    Triangle counts are updated incrementally, so a label with thousands of children costs no more
    than its edges.
    """
    graph = {vertex: set(others) for vertex, others in neighbours.items()}
    triangle_counts = {
        vertex: sum(len(others & graph[other]) for other in others) // 2
        for vertex, others in graph.items()
    }

    def compute_priority(vertex: int) -> tuple[int, int, int]:
        degree = len(graph[vertex])
        return degree * (degree - 1) // 2 - triangle_counts[vertex], degree, vertex

    priorities = {vertex: compute_priority(vertex) for vertex in graph}
    heap, order = sorted(priorities.values()), []
    while heap:
        fill_count, _, vertex = priority = heapq.heappop(heap)
        if priorities.get(vertex) is not priority:  # a stale entry
            continue
        separator = graph[vertex]
        affected = set(separator)
        for first in separator if fill_count else ():
            for second in separator - graph[first] - {first}:
                common = graph[first] & graph[second]
                affected |= common
                for other in common:
                    triangle_counts[other] += 1
                for end, opposite in ((first, second), (second, first)):
                    triangle_counts[end] += len(common)
                    graph[end].add(opposite)
        for other in separator:
            graph[other].remove(vertex)
            triangle_counts[other] -= len(separator) - 1
        order.append(vertex)
        del graph[vertex], priorities[vertex]
        for other in affected - {vertex}:
            priorities[other] = compute_priority(other)
            heapq.heappush(heap, priorities[other])
    return build_elimination_tree(neighbours, order)
