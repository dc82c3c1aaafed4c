"""Estimating the size of a circuit without compiling it.

Below each vertex of an elimination tree, the SDD has a node for each distinct subproblem that the
other variables can leave there. For conflicts these states are counted exactly. For other
constraints they are bounded, by the variables and running counts that the subtree depends on.
"""

import math
from collections.abc import Hashable, Iterable

from entail_logic.compiler.conflicts import iterate_state_tables
from entail_logic.compiler.problem import (
    Adjacency,
    Constraint,
    Group,
    Problem,
    add_clique,
    build_problem,
    split_groups,
)
from entail_logic.compiler.vtree import EliminationTree, Vtree, build_min_fill_tree
from entail_logic.logic.model import Logic

_ELEMENTS_PER_STATE = 3


def estimate_size(logic: Logic, max_size: float = 1e6) -> float:
    """Approximate `Circuit.size` from the rules alone. Counting stops once past `max_size`."""
    problem, size = build_problem(logic), 0.0
    for group in split_groups(problem):
        tree = build_min_fill_tree(group.neighbours)
        size += estimate_group_size(group, tree, problem, max_size - size)
        if size > max_size:
            break
    return size


def estimate_group_size(
    group: Group, tree: EliminationTree, problem: Problem, max_size: float
) -> float:
    """`estimate_size` for one group, on the elimination tree `tree`."""
    vtree = Vtree()
    roots = vtree.add_elimination_tree(tree, problem)
    vertex_factors = _compute_state_factors(group, tree, problem)
    factors = {root: vertex_factors[vertex] for vertex, root in roots.items()}
    size = 0.0
    for table in iterate_state_tables(vtree, roots[tree.order[-1]], group.conflicts):
        size += _ELEMENTS_PER_STATE * table.state_count * factors.get(table.node, 0)
        if size > max_size:
            break
    return size


def _compute_state_factors(
    group: Group, tree: EliminationTree, problem: Problem
) -> dict[int, float]:
    """The factor by which the constraints multiply each vertex's number of states."""
    conflict_graph: Adjacency = {}
    if group.constraints:
        for pair in group.conflicts:
            add_clique(conflict_graph, map(abs, pair))
    constraint_graph: Adjacency = {}
    hubs: dict[int, Constraint] = {}
    for constraint, vertices in group.constraints:
        if len(vertices) == 1 and vertices[0] > problem.label_count:
            hubs[vertices[0]] = constraint
            for variable in constraint.variables:
                add_clique(constraint_graph, (vertices[0], variable))
        else:
            add_clique(constraint_graph, vertices)
    count_keys = {hub: hash(constraint.count_key) for hub, constraint in hubs.items()}
    subtree_sizes, child_counts = dict.fromkeys(tree.order, 1), dict.fromkeys(tree.order, 0)
    factors = {}
    for vertex in tree.order:
        context = constraint_graph.get(vertex, set()) & tree.separators[vertex]
        value_counts: dict[Hashable, int] = {}
        for hub in context & hubs.keys():
            value_count = min(_count_counter_values(hubs[hub]), subtree_sizes[vertex] + 1)
            value_counts[count_keys[hub]] = max(value_counts.get(count_keys[hub], 0), value_count)
        factor = math.prod(value_counts.values())
        factor *= _bound_assignment_count(context - hubs.keys(), conflict_graph)
        if child_counts[vertex] > 1:  # adding two counts takes an element for each pair of values
            factor *= max(value_counts.values(), default=1)
        if vertex in hubs:  # it counts over its subtrees in sequence
            factor *= max(child_counts[vertex] * _count_counter_values(hubs[vertex]) // 2, 1)
        factors[vertex] = float(min(factor, 10**100))
        if (parent := tree.parents.get(vertex)) is not None:
            constraint_graph.setdefault(parent, set()).update(context)
            subtree_sizes[parent] += subtree_sizes[vertex]
            child_counts[parent] += 1
    return factors


def _count_counter_values(constraint: Constraint) -> int:
    """The number of values of its running counts that a constraint must distinguish."""
    value_count = 1
    for gate in constraint.gates:
        input_count = len(gate.literals) + len(gate.gates)
        thresholds = [each for each in (gate.low, gate.high + 1) if 0 < each <= input_count]
        max_true_count = max(thresholds, default=0)
        max_false_count = input_count + 1 - min(thresholds, default=0)
        value_count = max(value_count, min(max_true_count, max_false_count) + 1)
    return value_count


def _bound_assignment_count(variables: Iterable[int], conflict_graph: Adjacency) -> int:
    """An upper bound on the consistent assignments: a clique of k variables has at most k + 1."""
    cliques: list[set[int]] = []
    for variable in sorted(variables):
        neighbours = conflict_graph.get(variable, set())
        if clique := next((each for each in cliques if each <= neighbours), None):
            clique.add(variable)
        else:
            cliques.append({variable})
    return math.prod(len(clique) + 1 for clique in cliques)
