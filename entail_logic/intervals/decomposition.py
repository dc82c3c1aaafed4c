"""Decomposition of compiled logic into connected components and biconnected blocks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import rustworkx
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.compiler.graph import FIRST_VARIABLE, ONE, Graph
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Leak, Literal, Relation
from entail_logic.weights.ops import IndexArray

NO_CUT = -1


class CircuitComponent(NamedTuple):
    """An independent part of a circuit, with an evaluator for its labels alone.

    A hard rule that the compiler splits is listed in each component that has one of its labels.
    """

    evaluator: Evaluator
    columns: IndexArray  # of its labels and then its leaks, among the inputs of the whole circuit

    def get_columns(self, column_count: int) -> IndexArray:
        """Return its columns in an input of `column_count` columns, which may omit the leaks."""
        return self.columns[self.columns < column_count]


class BiconnectedBlock(NamedTuple):
    """A node of a component's block-cut tree."""

    component: CircuitComponent
    cut_index: int  # in `component.columns`, of the label shared with the parent block; or NO_CUT


def _cache_by_evaluator[T](function: Callable[[Evaluator], T]) -> Callable[[Evaluator], T]:
    """Cache each result until its evaluator is garbage-collected."""
    cache: WeakKeyDictionary[Evaluator, T] = WeakKeyDictionary()

    @wraps(function)
    def get_result(evaluator: Evaluator) -> T:
        if evaluator not in cache:
            cache[evaluator] = function(evaluator)
        return cache[evaluator]

    return get_result


def get_label_columns(logic: Logic) -> dict[str, int]:
    """Map each label to its column."""
    return {label: column for column, label in enumerate(logic.labels)}


def find_label_components(logic: Logic) -> IndexArray:
    """Number the connected components of the labels, where each rule connects its labels."""
    columns = get_label_columns(logic)
    edges = [
        (columns[first], columns[second])
        for rule in logic.relations
        for first, second in pairwise(rule.labels)
    ]
    indices = np.array(edges, np.intp).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(edges)), indices), (len(columns), len(columns)))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


@_cache_by_evaluator
def split_components(evaluator: Evaluator) -> list[CircuitComponent]:
    """Split a circuit so that each label that a rule or a leak constrains is in one component."""
    logic, graph = evaluator.logic, evaluator.graph
    label_count, label_columns = len(logic.labels), get_label_columns(logic)

    # The graph's variables are the labels, followed by one indicator for each soft rule.
    variable_groups = graph.groups.copy()
    leak_indices = defaultdict(list)
    for leak_index, leak in enumerate(logic.active_leaks):
        column = label_columns[leak.members[0]]
        if variable_groups[column] < 0:  # an exclusion of one label has a leak but no node
            variable_groups[column] = len(graph.roots) + column
        leak_indices[variable_groups[column]].append(leak_index)
    group_rules = _assign_rules_to_groups(logic, variable_groups)

    value_groups = _find_value_groups(graph, variable_groups)
    order = np.argsort(value_groups, kind="stable")
    group_starts = np.flatnonzero(np.diff(value_groups[order])) + 1
    local_ids = np.arange(len(value_groups), dtype=np.int32)
    first_node = FIRST_VARIABLE + len(variable_groups)
    components = []
    for values in np.split(order, group_starts)[1:]:  # the first part holds the constants
        group = value_groups[values[0]]
        variables = values[values < first_node] - FIRST_VARIABLE
        members = variables[variables < label_count]
        if not len(members):
            continue
        local_ids[values] = FIRST_VARIABLE + np.arange(len(values))
        nodes = local_ids[graph.nodes[values[len(variables) :] - first_node]]
        roots = local_ids[graph.roots[group : group + 1]]
        subgraph = Graph(nodes, roots, np.minimum(graph.groups[variables], 0), len(nodes))
        sublogic = Logic(
            relations=tuple(group_rules[group]),
            declared_labels=tuple(logic.labels[column] for column in members),
            leaks=tuple(logic.active_leaks[index] for index in leak_indices[group]),
        )
        columns = np.array([*members, *(label_count + index for index in leak_indices[group])])
        components.append(
            CircuitComponent(Evaluator(sublogic, subgraph, evaluator.limits), columns)
        )
    return components


def _assign_rules_to_groups(
    logic: Logic, variable_groups: NDArray[np.int32]
) -> dict[int, list[Relation]]:
    label_columns = get_label_columns(logic)
    soft_rule_count = sum(not rule.hard for rule in logic.relations)
    indicator_groups = iter(variable_groups[len(variable_groups) - soft_rule_count :])
    group_rules = defaultdict(list)
    for rule in logic.relations:
        if rule.hard:
            groups = {variable_groups[label_columns[label]] for label in rule.labels}
        else:
            groups = {next(indicator_groups)}
        for group in groups:
            group_rules[group].append(rule)
    return group_rules


def _find_value_groups(graph: Graph, variable_groups: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the group of each constant (-1), variable and node, by pointer jumping to a leaf."""
    leaf_groups = np.concatenate([np.full(ONE + 1, -1, np.int32), variable_groups])
    descendants = np.concatenate([np.arange(len(leaf_groups)), graph.nodes.max(axis=1)])
    while descendants.max() >= len(leaf_groups):
        descendants = descendants[descendants]
    return leaf_groups[descendants]


@_cache_by_evaluator
def split_blocks(evaluator: Evaluator) -> list[BiconnectedBlock]:
    """Return a component's blocks, parents first; or none, if it has no articulation point.

    A taxonomy with exclusive siblings has one block for each parent and its children.
    """
    logic = evaluator.logic
    disjoint_logic = _duplicate_cut_labels(logic)
    if disjoint_logic is None:
        return []
    label_columns = get_label_columns(logic)
    source_columns = [label_columns[name.partition(" ")[2]] for name in disjoint_logic.labels]
    source_columns += range(len(logic.labels), len(logic.labels) + len(logic.active_leaks))
    components = [
        component._replace(columns=np.take(source_columns, component.columns))
        for component in split_components(Evaluator.from_logic(disjoint_logic, evaluator.limits))
    ]
    occurrences = defaultdict(list)  # by column: (component index, index in its columns)
    for component_index, component in enumerate(components):
        for index, column in enumerate(component.columns.tolist()):
            occurrences[column].append((component_index, index))

    blocks: dict[int, BiconnectedBlock] = {}
    for root in range(len(components)):
        queue = [(root, NO_CUT)]
        for component_index, cut_index in queue:  # breadth first: the loop extends the queue
            if component_index not in blocks:
                component = components[component_index]
                blocks[component_index] = BiconnectedBlock(component, cut_index)
                for column in component.columns.tolist():
                    queue += occurrences.pop(column, [])
    return list(blocks.values())


def _duplicate_cut_labels(logic: Logic) -> Logic | None:
    """Rename each label to "<block id> <label>", so that blocks share none. None for one block."""
    label_columns = get_label_columns(logic)
    rules = [part for rule in logic.relations for part in rule.parts]
    if not all(rule.labels and label_columns.keys() >= set(rule.labels) for rule in rules):
        return None

    # Each rule and leak becomes a cycle through its labels, which keeps them in one block.
    scopes = [rule.labels for rule in rules] + [leak.labels for leak in logic.active_leaks]
    cycles = [[label_columns[label] for label in scope] for scope in scopes]
    graph = rustworkx.PyGraph(multigraph=False)
    graph.add_nodes_from(logic.labels)
    graph.add_edges_from_no_data(
        [edge for cycle in cycles if len(cycle) > 1 for edge in pairwise([*cycle, cycle[0]])]
    )
    block_ids: dict[tuple[int, ...], int] = {}  # by edge, or by node for rules on one label
    for (first, second), block_id in rustworkx.biconnected_components(graph).items():
        keys = [(first, second), (second, first), (first,), (second,)]
        block_ids |= dict.fromkeys(keys, block_id)
    scope_blocks = [block_ids.get(tuple(cycle[:2]), 0) for cycle in cycles]
    if len(set(scope_blocks)) < 2:
        return None
    return Logic(
        relations=tuple(map(_rename_rule, rules, scope_blocks[: len(rules)], strict=True)),
        leaks=tuple(map(_rename_leak, logic.active_leaks, scope_blocks[len(rules) :], strict=True)),
    )


def _rename_rule(rule: Relation, block_id: int) -> Relation:
    def rename_literal(literal: Literal) -> Literal:
        return literal._replace(label=f"{block_id} {literal.label}")

    gates = []
    for gate in rule.gates:
        inputs = (rename_literal(i) if isinstance(i, Literal) else i for i in gate.inputs)
        gates.append(gate._replace(inputs=tuple(inputs)))
    return replace(rule, literals=tuple(map(rename_literal, rule.literals)), gates=tuple(gates))


def _rename_leak(leak: Leak, block_id: int) -> Leak:
    head = None if leak.head is None else f"{block_id} {leak.head}"
    return Leak(head, tuple(f"{block_id} {label}" for label in leak.members))
