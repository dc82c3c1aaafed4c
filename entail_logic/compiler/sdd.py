"""Building each group's SDD with PySDD and flattening it. This runs in the worker process."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pysdd.sdd import SddManager, SddNode
from pysdd.sdd import Vtree as SddVtree

from entail_logic.compiler.conflicts import build_state_tables
from entail_logic.compiler.graph import FIRST_VARIABLE, ONE, ZERO, NodeTable
from entail_logic.compiler.problem import Constraint, Group, NumberedGate
from entail_logic.compiler.vtree import EliminationTree, Vtree
from entail_logic.utils.progress import ProgressCallback
from entail_logic.utils.worker import WorkerSizeLimitError

_GARBAGE_THRESHOLD = 2_000_000  # dead elements
_BATCH_SIZE = 100_000  # items of a branch between garbage collections


class SddBuilder:
    """Holds the manager, whose variables are numbered from left to right in `vtree`."""

    def __init__(self, vtree: Vtree) -> None:
        self.variables = vtree.list_variables(len(vtree.nodes) - 1)
        self._sdd_variables = {
            variable: number for number, variable in enumerate(self.variables, 1)
        }
        with TemporaryDirectory() as directory:
            path = Path(directory, "vtree")
            path.write_text(vtree.format_file(self._sdd_variables))
            self.manager = SddManager.from_vtree(SddVtree.from_file(bytes(path)))
        self._vtree = vtree
        positions = vtree.compute_positions()
        self._sizes_by_position = np.array(vtree.sizes)[
            sorted(positions, key=positions.__getitem__)
        ]

    def build_group(
        self,
        group: Group,
        tree: EliminationTree,
        root: int,
        max_size: float,
        advance: ProgressCallback,
    ) -> SddNode:
        """One group's SDD, on the vtree below `root`. Advances by 2 for each vertex."""
        self._max_size = max_size
        parts = [
            self._build_conflicts(group, root, advance),
            self._build_constraints(group, tree, advance),
        ]
        return self._replace_references([self._conjoin_all(parts)], parts)[0]

    def _build_conflicts(self, group: Group, root: int, advance: ProgressCallback) -> SddNode:
        tables = build_state_tables(self._vtree, root, group.conflicts, 2 * self._max_size)
        state_count = sum(table.state_count for table in tables)
        true, false = self.manager.true(), self.manager.false()
        results: dict[int, list[SddNode]] = {}
        while tables:
            table = tables.pop()
            node = self._vtree.nodes[table.node]
            if isinstance(node, int):
                leaves = true, self._get_literal(node), self._get_literal(-node), false
                results[table.node] = [leaves[state] for state in table.leaf_states]
                continue
            left, right = ([*results.pop(child), false] for child in node)  # index -1 is infeasible
            results[table.node] = []
            for start in range(0, 2 * table.state_count, _BATCH_SIZE):
                nodes = [false] * min(_BATCH_SIZE // 2, table.state_count - start // 2)
                for branch in table.branches:
                    indices = iter(branch[start : start + _BATCH_SIZE])
                    nodes = [other | left[next(indices)] & right[next(indices)] for other in nodes]
                results[table.node] += self._replace_references(nodes, [])
                advance(len(nodes) * len(group.neighbours) / state_count)
            self._replace_references([], left + right)
        return results[root][0]

    def _build_constraints(
        self, group: Group, tree: EliminationTree, advance: ProgressCallback
    ) -> SddNode:
        """Conjoin from the leaves of the elimination tree to its root."""
        rank = {vertex: index for index, vertex in enumerate(tree.order)}
        families: dict[Hashable, dict[Constraint, int]] = {}
        for constraint, vertices in group.constraints:
            families.setdefault(constraint.count_key, {})[constraint] = min(
                map(rank.__getitem__, vertices)
            )
        buckets: dict[int, list[list[Constraint]]] = {}
        for ranks in families.values():
            buckets.setdefault(tree.order[max(ranks.values())], []).append(list(ranks))
        pending_nodes: dict[int | None, list[SddNode]] = {}
        for vertex in tree.order:
            child_nodes = pending_nodes.pop(vertex, [])
            node = self._conjoin_all(sorted(child_nodes, key=self._get_position))
            for family in buckets.get(vertex, ()):
                node &= self._build_family(family)
            pending_nodes.setdefault(tree.parents.get(vertex), []).extend(
                self._replace_references([node], child_nodes)
            )
            advance(1)
        return pending_nodes[None][0]

    def _replace_references(self, nodes: list[SddNode], replaced: list[SddNode]) -> list[SddNode]:
        """Protect `nodes` from garbage collection instead of `replaced`, and check the size."""
        for node in nodes:
            node.ref()
        for node in replaced:
            node.deref()
        if self.manager.live_size() > self._max_size:
            raise WorkerSizeLimitError("the circuit would be too large")
        if self.manager.dead_size() > max(_GARBAGE_THRESHOLD, self.manager.live_size() // 4):
            self.manager.garbage_collect()
        return nodes

    def _build_family(self, family: list[Constraint]) -> SddNode:
        """Conjoin constraints on one count. Each range of the count determines all of them."""
        results: list[SddNode] = []
        *inner_gates, last = family[0].gates
        for gate in inner_gates:
            at_least = self._build_at_least(
                self._collect_inputs(gate, results), {gate.low, gate.high + 1}
            )
            results.append(at_least[gate.low] & ~at_least[gate.high + 1])
        inputs = self._collect_inputs(last, results)
        bounds = [(each.gates[-1].low, each.gates[-1].high, each.indicator) for each in family]
        thresholds = {threshold for low, high, _ in bounds for threshold in (low, high + 1)}
        thresholds = {
            0,
            len(inputs) + 1,
            *(threshold for threshold in thresholds if 0 < threshold <= len(inputs)),
        }
        at_least, node = self._build_at_least(inputs, thresholds), self.manager.false()
        for start, end in pairwise(sorted(thresholds)):
            outcomes = [(low <= start <= high, indicator) for low, high, indicator in bounds]
            if all(holds or indicator for holds, indicator in outcomes):
                indicators = [self._get_literal(i if holds else -i) for holds, i in outcomes if i]
                node |= self._conjoin_all(sorted(indicators, key=self._get_position)) & (
                    at_least[start] & ~at_least[end]
                )
        return node

    def _collect_inputs(self, gate: NumberedGate, results: list[SddNode]) -> list[SddNode]:
        inputs = [*map(self._get_literal, gate.literals), *(results[index] for index in gate.gates)]
        return sorted(inputs, key=self._get_position)

    def _build_at_least(self, inputs: list[SddNode], counts: set[int]) -> dict[int, SddNode]:
        """For each count, the node that says that at least so many inputs are true."""
        input_count = len(inputs)
        results = {n: self.manager.true() if n <= 0 else self.manager.false() for n in counts}
        if true_counts := [n for n in counts if 0 < 2 * n <= input_count + 1]:
            at_least = self._build_totalizer(
                inputs, range(input_count), min(true_counts), max(true_counts)
            )
            results |= {n: at_least[n] for n in true_counts}
        # Past half, counting the false ones takes fewer states.
        if false_counts := [
            input_count - n + 1 for n in counts if input_count + 1 < 2 * n <= 2 * input_count
        ]:
            negated = [~node for node in inputs]
            at_least = self._build_totalizer(
                negated, range(input_count), min(false_counts), max(false_counts)
            )
            results |= {input_count - n + 1: ~at_least[n] for n in false_counts}
        return results

    def _build_totalizer(
        self, inputs: list[SddNode], span: range, min_count: int, max_count: int
    ) -> list[SddNode]:
        """Item n is true if at least n inputs in `span` are, from `min_count` to `max_count`.

        It splits the inputs where the vtree does, so that no step reaches deep into a node.
        """
        if len(span) == 1:
            return [self.manager.true(), inputs[span[0]]]
        split = self._find_split(inputs, span)
        left = self._build_totalizer(
            inputs, span[:split], min_count - (len(span) - split), max_count
        )
        right = self._build_totalizer(inputs, span[split:], min_count - split, max_count)
        at_least = [self.manager.true()] + [self.manager.false()] * min(max_count, len(span))
        for number in range(max(min_count, 1), len(at_least)):
            for left_count in range(max(number - len(right) + 1, 0), min(number + 1, len(left))):
                at_least[number] |= left[left_count] & right[number - left_count]
        return at_least

    def _find_split(self, inputs: list[SddNode], span: range) -> int:
        """How many of the sorted inputs in `span` lie left of the vtree node that spans them."""
        first, last = self._get_position(inputs[span[0]]), self._get_position(inputs[span[-1]])
        if first < 0:
            return 1
        # PySDD's own Vtree.lca frees the node that it returns.
        ancestor = first + int(self._sizes_by_position[first : last + 1].argmax())
        return max(
            bisect_left(span, ancestor, key=lambda index: self._get_position(inputs[index])), 1
        )

    def _conjoin_all(self, nodes: Sequence[SddNode]) -> SddNode:
        """Conjoin from right to left in the vtree, so that each step only adds to the top."""
        return reduce(SddNode.conjoin, reversed(nodes), self.manager.true())

    def _get_literal(self, literal: int) -> SddNode:
        number = self._sdd_variables[abs(literal)]
        return self.manager.literal(number if literal > 0 else -number)

    @staticmethod
    def _get_position(node: SddNode) -> int:
        return -1 if node.is_true() or node.is_false() else int(node.vtree().position())


class SddFlattener:
    """Converts PySDD's nodes to graph nodes. Vtree nodes are identified by in-order position."""

    def __init__(self, vtree: SddVtree, variables: list[int], table: NodeTable) -> None:
        """`variables` are the problem's, in the vtree's order."""
        self._add_node = table.add_node
        self._children: dict[int, tuple[int, int]] = {}
        self._weights: dict[int, int] = {}
        self._values = array("i")  # by SDD node id; a dictionary would outweigh the SDD
        self._smoothing_nodes: dict[tuple[int | None, int], int] = {}
        stack = [vtree]
        while stack:
            node = stack.pop()
            if node.is_leaf():
                self._weights[node.position()] = FIRST_VARIABLE + variables[node.var() - 1] - 1
            else:
                stack += [node.left(), node.right()]
                self._children[node.position()] = stack[-2].position(), stack[-1].position()

    def flatten(self, node: SddNode, scope: int) -> int:
        """The graph node that sums the models over all variables below the vtree node `scope`."""
        if node.is_false():
            return ZERO
        if node.is_true():
            return self._build_smoothing(None, scope)
        position, node_id = node.vtree().position(), node.id
        if node_id >= len(self._values):
            self._values.frombytes(bytes(self._values.itemsize * (node_id + 1 - len(self._values))))
        if self._values[node_id] == ZERO:
            self._values[node_id] = self._flatten_node(node, position)
        return self._add_node(self._values[node_id], self._build_smoothing(position, scope), ZERO)

    def _flatten_node(self, node: SddNode, position: int) -> int:
        if node.is_literal():
            return self._weights[position] if node.literal > 0 else ONE
        left, right = self._children[position]
        products = [
            (self.flatten(prime, left), self.flatten(sub, right))
            for prime, sub in node.elements()
            if not sub.is_false()
        ]
        products.sort(key=lambda pair: (ONE not in pair, pair))  # such a first term is free
        value = ZERO
        for prime, sub in products:
            value = self._add_node(prime, sub, value)
        return value

    def _build_smoothing(self, position: int | None, scope: int) -> int:
        """The total weight of the free variables: those below `scope` and not below `position`."""
        if position == scope:
            return ONE
        if (position, scope) not in self._smoothing_nodes:
            if scope in self._weights:
                result = self._add_node(self._weights[scope], ONE, ONE)
            else:
                left, right = self._children[scope]
                in_left = position is not None and position < scope
                result = self._add_node(
                    self._build_smoothing(position if in_left else None, left),
                    self._build_smoothing(None if in_left else position, right),
                    ZERO,
                )
            self._smoothing_nodes[position, scope] = result
        return self._smoothing_nodes[position, scope]
