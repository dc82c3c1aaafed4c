"""Exact weighted isotonic regression: the nearest values with no child above its parent.

The objective is the sum over nodes of `weight * value**2 / 2 - moment * value`. A score has weight
1 and is its own moment. A node without a score has weight 0 and a moment of at most 0, and takes
the highest value among its children, or -inf. Nodes that share a value form a *pool*, and that
value is their total moment divided by their total weight.

A spanning forest is solved first, by pooling adjacent violators. Its solution is a partition into
groups, each optimal under its internal links. While a link between two groups is violated, they
are merged and solved again by recursive minimum cuts. When no link is violated, the solution of a
relaxation is feasible, and therefore optimal.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.utils.jit import inlined, internal

type FloatVector = NDArray[np.float64]
type IndexVector = NDArray[np.int32]

_NONE = -1
# Splitting a solved group into its pools keeps the next round small. After this many rounds groups
# only grow, which guarantees termination under ties and rounding errors.
_MAX_SPLITTING_ROUNDS = 30


class LinkGraph(NamedTuple):
    """Constraints `value[child] <= value[parent]`, sorted by child.

    A parent has a lower index than its children, except for the links that close a cycle.
    """

    offsets: IndexVector  # the links of a child are offsets[child]:offsets[child + 1]
    children: IndexVector
    parents: IndexVector
    has_cycle: bool


class PoolHeaps(NamedTuple):
    """Pairing max-heaps of pools, ordered by value. A pool's index is that of its top node."""

    roots: IndexVector  # by node: the heap of the pools below it
    first_child: IndexVector
    next_sibling: IndexVector
    weights: FloatVector
    moments: FloatVector


class FlowNetwork(NamedTuple):
    """The minimum-cut state of one group. A *segment* is a slice of `members` with one value."""

    members: IndexVector
    segment_starts: IndexVector  # by node; _NONE outside the unsolved segments
    segment_ends: IndexVector  # by the segment's start
    excess: FloatVector  # by node: the flow that it must send or, if negative, receive
    distances: IndexVector  # by node: to the nearest node with a negative excess
    queue: IndexVector
    first_child_link: IndexVector  # by node: a linked list of the links to its children
    next_child_link: IndexVector
    flows: FloatVector  # by link, from child to parent


class IsotonicWorkspace(NamedTuple):
    """Scratch arrays for `solve_isotonic`, which needs no initial values in them."""

    groups: IndexVector  # a union-find forest
    is_unsolved: NDArray[np.bool_]  # by the group's root
    first_member: IndexVector  # by the group's root: a linked list of its nodes
    next_member: IndexVector
    heaps: PoolHeaps
    network: FlowNetwork

    @staticmethod
    def allocate(node_count: int, link_count: int) -> IsotonicWorkspace:
        def allocate_indices() -> IndexVector:
            return np.empty(node_count, np.int32)

        heaps = PoolHeaps(
            roots=allocate_indices(),
            first_child=allocate_indices(),
            next_sibling=allocate_indices(),
            weights=np.empty(node_count),
            moments=np.empty(node_count),
        )
        network = FlowNetwork(
            members=allocate_indices(),
            segment_starts=allocate_indices(),
            segment_ends=allocate_indices(),
            excess=np.empty(node_count),
            distances=allocate_indices(),
            queue=allocate_indices(),
            first_child_link=allocate_indices(),
            next_child_link=np.empty(link_count, np.int32),
            flows=np.empty(link_count),
        )
        return IsotonicWorkspace(
            groups=allocate_indices(),
            is_unsolved=np.empty(node_count, bool),
            first_member=allocate_indices(),
            next_member=allocate_indices(),
            heaps=heaps,
            network=network,
        )


@internal
def solve_isotonic(
    links: LinkGraph,
    weights: FloatVector,
    moments: FloatVector,
    values: FloatVector,
    workspace: IsotonicWorkspace,
) -> None:
    """Write the solution to `values`. A score that violates no link is copied exactly.

    On entry `values` holds an estimate of the solution, which only selects the spanning forest.
    """
    _pool_spanning_forest(links, weights, moments, values, workspace.groups, workspace.heaps)
    for link in range(len(links.children) - 1, -1, -1):
        child, parent = links.children[link], links.parents[link]
        if values[child] > values[parent] and _is_free(weights[parent], moments[parent]):
            values[parent] = values[child]
            workspace.groups[parent] = workspace.groups[child]
    workspace.is_unsolved[: len(values)] = False
    round_count = 0
    while _merge_violating_groups(links, weights, moments, values, workspace):
        round_count += 1
        split_groups = round_count <= _MAX_SPLITTING_ROUNDS
        _solve_merged_groups(links, weights, moments, values, split_groups, workspace)
    if round_count:
        for node in range(len(values)):
            if weights[node] == 0:
                values[node] = -np.inf
        propagate_max_upward(links, values)


@internal
def propagate_max_upward(links: LinkGraph, values: FloatVector) -> None:
    """Raise each value to the maximum over the node's descendants."""
    needs_pass = True
    while needs_pass:
        needs_pass = False
        for link in range(len(links.children) - 1, -1, -1):
            child, parent = links.children[link], links.parents[link]
            if values[child] > values[parent]:
                values[parent] = values[child]
                needs_pass = links.has_cycle


@inlined
def find_root(groups: IndexVector, node: int) -> int:
    """The representative of a node in a union-find forest, with path halving."""
    while groups[node] != node:
        groups[node] = groups[groups[node]]
        node = groups[node]
    return node


@inlined
def _is_free(weight: float, moment: float) -> bool:
    """Whether the objective does not depend on a node's value."""
    return weight == 0 and moment >= 0


@inlined
def _pool_spanning_forest(
    links: LinkGraph,
    weights: FloatVector,
    moments: FloatVector,
    values: FloatVector,
    groups: IndexVector,
    heaps: PoolHeaps,
) -> None:
    """Solve the forest in which each node keeps only its lowest parent, in O(n log n).

    From the leaves up, a node absorbs the highest pool below it until none exceeds their mean.
    """
    heaps.roots[: len(values)] = _NONE
    for node in range(len(values) - 1, -1, -1):
        root, weight, moment = heaps.roots[node], weights[node], moments[node]
        value = moment / weight if weight > 0 else -np.inf
        groups[node] = node
        if not _is_free(weight, moment):
            while root != _NONE and values[root] > value:
                weight += heaps.weights[root]
                moment += heaps.moments[root]
                value = moment / weight
                groups[root] = node
                root = _pop_heap(heaps, values, root)
        values[node] = value
        if weight > 0:
            heaps.weights[node], heaps.moments[node] = weight, moment
            heaps.first_child[node], heaps.next_sibling[node] = root, _NONE
            root = node
        lowest_parent = _NONE
        for link in range(links.offsets[node], links.offsets[node + 1]):
            parent = links.parents[link]
            if parent < node and (lowest_parent == _NONE or values[parent] < values[lowest_parent]):
                lowest_parent = parent
        if lowest_parent != _NONE:
            heaps.roots[lowest_parent] = _meld_heaps(
                heaps, values, heaps.roots[lowest_parent], root
            )
    for node in range(len(values)):
        groups[node] = groups[groups[node]]
        values[node] = values[groups[node]]


@inlined
def _meld_heaps(heaps: PoolHeaps, values: FloatVector, first: int, second: int) -> int:
    """Return the root of the union of two heaps, either of which may be _NONE."""
    if first == _NONE or second == _NONE:
        return max(first, second)
    root, child = (first, second) if values[first] >= values[second] else (second, first)
    heaps.next_sibling[child] = heaps.first_child[root]
    heaps.first_child[root] = child
    return root


@inlined
def _pop_heap(heaps: PoolHeaps, values: FloatVector, root: int) -> int:
    """Remove the root, meld its children in pairs and then the pairs, and return the new root."""
    child, pairs = heaps.first_child[root], _NONE
    while child != _NONE:
        sibling = heaps.next_sibling[child]
        next_child = _NONE if sibling == _NONE else heaps.next_sibling[sibling]
        pair = _meld_heaps(heaps, values, child, sibling)
        heaps.next_sibling[pair] = pairs
        child, pairs = next_child, pair
    new_root = _NONE
    while pairs != _NONE:
        next_pair = heaps.next_sibling[pairs]
        heaps.next_sibling[pairs] = _NONE
        new_root = _meld_heaps(heaps, values, new_root, pairs)
        pairs = next_pair
    return new_root


@inlined
def _merge_violating_groups(
    links: LinkGraph,
    weights: FloatVector,
    moments: FloatVector,
    values: FloatVector,
    workspace: IsotonicWorkspace,
) -> bool:
    """Merge the groups at the ends of each violated link. Return whether any link was violated."""
    groups, is_unsolved = workspace.groups, workspace.is_unsolved
    has_violation = False
    for link in range(len(links.children) - 1, -1, -1):
        child, parent = links.children[link], links.parents[link]
        if values[child] > values[parent]:
            has_violation = True
            child_root, parent_root = find_root(groups, child), find_root(groups, parent)
            groups[child_root] = parent_root
            is_unsolved[parent_root] |= is_unsolved[child_root]
            if _is_free(weights[parent], moments[parent]):
                values[parent] = values[child]  # this costs nothing, so the group stays optimal
            else:
                is_unsolved[parent_root] = True
    return has_violation


@inlined
def _solve_merged_groups(
    links: LinkGraph,
    weights: FloatVector,
    moments: FloatVector,
    values: FloatVector,
    split_groups: bool,
    workspace: IsotonicWorkspace,
) -> None:
    """Solve each unsolved group. With `split_groups`, each of its pools then becomes a group."""
    network, first_member = workspace.network, workspace.first_member
    first_member[: len(values)] = _NONE
    network.segment_starts[: len(values)] = _NONE
    for node in range(len(values)):
        root = find_root(workspace.groups, node)
        if workspace.is_unsolved[root]:
            workspace.next_member[node] = first_member[root]
            first_member[root] = node
    workspace.is_unsolved[: len(values)] = False
    for root in range(len(values)):
        node, member_count = first_member[root], 0
        if node == _NONE:
            continue
        while node != _NONE:
            network.members[member_count] = node
            member_count += 1
            node = workspace.next_member[node]
        _solve_group(links, weights, moments, values, member_count, network)
        start = 0
        while split_groups and start < member_count:
            end = network.segment_ends[start]
            for node in network.members[start:end]:
                workspace.groups[node] = network.members[start]
            start = end


@inlined
def _solve_group(
    links: LinkGraph,
    weights: FloatVector,
    moments: FloatVector,
    values: FloatVector,
    member_count: int,
    network: FlowNetwork,
) -> None:
    """Split each segment into the nodes below and above its mean, until every segment is a pool."""
    members = network.members[:member_count]
    for node in members:
        values[node], network.excess[node] = 0.0, moments[node]
        network.segment_starts[node], network.first_child_link[node] = 0, _NONE
    for node in members:
        for link in range(links.offsets[node], links.offsets[node + 1]):
            parent = links.parents[link]
            network.flows[link] = 0.0
            if network.segment_starts[parent] == 0:
                network.next_child_link[link] = network.first_child_link[parent]
                network.first_child_link[parent] = link
    start, previous_value = 0, -np.inf
    network.segment_ends[0] = member_count
    while start < member_count:
        end = network.segment_ends[start]
        segment = members[start:end]
        mean = _compute_mean(segment, weights, moments)
        lower_count = 0
        if len(segment) > 1 and mean > -np.inf:
            # The flow so far stays valid, so only the change of value remains to be sent.
            for node in segment:
                network.excess[node] += weights[node] * (values[node] - mean)
                values[node] = mean
            lower_count = _partition_by_minimum_cut(links, segment, start, network)
        if lower_count:
            middle = start + lower_count
            network.segment_ends[start], network.segment_ends[middle] = middle, end
            for node in segment[lower_count:]:
                network.segment_starts[node] = middle
        else:
            previous_value = max(previous_value, mean)  # rounding must not reorder two pools
            for node in segment:
                values[node], network.segment_starts[node] = previous_value, _NONE
            start = end


@inlined
def _compute_mean(segment: IndexVector, weights: FloatVector, moments: FloatVector) -> float:
    """Total moment over total weight, or -inf. Summing deviations keeps equal scores exact."""
    reference = -np.inf
    for node in segment:
        if weights[node] > 0:
            reference = moments[node] / weights[node]
            break
    if reference == -np.inf:
        return reference
    total_deviation = total_weight = 0.0
    for node in segment:
        total_deviation += moments[node] - weights[node] * reference
        total_weight += weights[node]
    return reference + total_deviation / total_weight


@inlined
def _partition_by_minimum_cut(
    links: LinkGraph, segment: IndexVector, start: int, network: FlowNetwork
) -> int:
    """Send a maximum flow by push-relabel, and move the nodes above the mean to the segment's end.

    Those are the nodes that cannot reach a negative excess. Return the number of the other nodes,
    or 0 if the whole segment stays at its mean.
    """
    excess, queue = network.excess, network.queue
    _push_to_parents(links, segment, start, network)
    has_pushed, lower_count = True, 0
    while has_pushed:
        has_pushed = False
        lower_count = _compute_distances(links, segment, start, network)
        for position in range(lower_count - 1, -1, -1):
            if excess[queue[position]] > 0:
                _discharge_node(links, queue[position], start, network)
                has_pushed = True
    lower_position, upper_position, has_excess = 0, lower_count, False
    for node in segment:
        has_excess |= excess[node] > 0
        if network.distances[node] == _NONE:
            queue[upper_position] = node
            upper_position += 1
        else:
            queue[lower_position] = node
            lower_position += 1
    for position in range(len(segment)):
        segment[position] = queue[position]
    return lower_count if has_excess else 0


@inlined
def _push_to_parents(
    links: LinkGraph, segment: IndexVector, start: int, network: FlowNetwork
) -> None:
    """Pass each excess on to a parent, children first. On a tree this is a maximum flow."""
    excess, flows = network.excess, network.flows
    for node in segment:
        for link in range(links.offsets[node], links.offsets[node + 1]):
            parent = links.parents[link]
            if network.segment_starts[parent] == start:
                amount = max(excess[node], -flows[link])
                flows[link] += amount
                excess[parent] += amount
                excess[node] -= amount


@inlined
def _discharge_node(links: LinkGraph, node: int, start: int, network: FlowNetwork) -> None:
    """Push a node's excess to the neighbours that are one step nearer to a negative excess."""
    excess, flows, distances = network.excess, network.flows, network.distances
    next_distance, link = distances[node] - 1, network.first_child_link[node]
    while link != _NONE and excess[node] > 0:
        child = links.children[link]
        if network.segment_starts[child] == start and distances[child] == next_distance:
            amount = min(excess[node], flows[link])
            flows[link] -= amount
            excess[node] -= amount
            excess[child] += amount
        link = network.next_child_link[link]
    for link in range(links.offsets[node], links.offsets[node + 1]):
        parent = links.parents[link]
        if network.segment_starts[parent] == start and distances[parent] == next_distance:
            flows[link] += excess[node]
            excess[parent] += excess[node]
            excess[node] = 0.0


@inlined
def _compute_distances(
    links: LinkGraph, segment: IndexVector, start: int, network: FlowNetwork
) -> int:
    """Search the residual graph backwards from each negative excess. Return the queue's length."""
    distances, queue, segment_starts = network.distances, network.queue, network.segment_starts
    length = 0
    for node in segment:
        distances[node] = _NONE
        if network.excess[node] < 0:
            distances[node], queue[length] = 0, node
            length += 1
    position = 0
    while position < length:
        node = queue[position]
        position += 1
        link = network.first_child_link[node]
        while link != _NONE:
            child = links.children[link]
            if segment_starts[child] == start and distances[child] == _NONE:
                distances[child], queue[length] = distances[node] + 1, child
                length += 1
            link = network.next_child_link[link]
        for link in range(links.offsets[node], links.offsets[node + 1]):
            parent = links.parents[link]
            has_flow = segment_starts[parent] == start and network.flows[link] > 0
            if has_flow and distances[parent] == _NONE:
                distances[parent], queue[length] = distances[node] + 1, parent
                length += 1
    return length
