"""From logic to a graph: the cache, the worker process, and each group's compilation plan.

Only the worker imports PySDD, so that an unpickled circuit runs where it is not installed.
"""

import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from entail_logic.compiler.cache import CacheEntry
from entail_logic.compiler.conflicts import build_state_tables, flatten_state_tables
from entail_logic.compiler.estimate import estimate_group_size
from entail_logic.compiler.graph import ZERO, Graph, NodeTable
from entail_logic.compiler.problem import Group, Problem, build_problem, split_groups
from entail_logic.compiler.satisfiability import validate_satisfiable
from entail_logic.compiler.vtree import EliminationTree, Vtree, build_min_fill_tree
from entail_logic.logic.model import Logic
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, LimitError, format_names
from entail_logic.utils.files import get_cache_directory
from entail_logic.utils.limits import Limits, SizeLimitError
from entail_logic.utils.worker import (
    ResourceLimitError,
    WorkerCrashedError,
    report_stage,
    run_in_worker,
)

if TYPE_CHECKING:
    from pysdd.sdd import SddManager, SddNode

_MIN_BYTES_PER_ELEMENT = 100
# The size that compiles in a few seconds, and so needs no search for a better tree. Each state has
# bits for all of its group's variables, so with many variables the size is lower.
_QUICK_SIZE, _QUICK_STATE_BITS = 1_000_000, 4e9


class GroupPlan(NamedTuple):
    """How to compile a group."""

    group: Group
    variables: list[int]
    tree: EliminationTree
    max_size: float


class Diagrams(NamedTuple):
    """Each group's SDD, with the position of its vtree node."""

    manager: SddManager
    roots: list[tuple[SddNode, int]]
    variables: list[int]  # the problem's, in the manager's order


def compile_logic(logic: Logic, limits: Limits, cache: bool = True) -> Graph:
    """Compile satisfiable rules to a graph.

    `SizeLimitError` depends on the rules and the limits alone. Any other `LimitError` depends on
    the machine, so it must never decide which rules are kept.
    """
    problem = build_problem(logic)
    directory = get_cache_directory() if cache else None
    cache_entry = None if directory is None else CacheEntry(directory, problem)
    graph = cache_entry.read() if cache_entry else None
    if graph is not None and (limits.max_size is None or graph.size <= limits.max_size):
        return graph
    if not problem.allows_no_label:
        validate_satisfiable(logic)  # immediate, whereas compiling might not terminate
    try:
        graph = _build_graph_in_worker(problem, limits)
    except ResourceLimitError as error:
        raise _create_limit_error(logic, error, limits) from None
    if (graph.roots == ZERO).any():  # the SAT solver exceeded its budget
        raise EntailError("The hard rules contradict each other. Delete or soften some.")
    if cache_entry:
        cache_entry.write(graph)
    return graph


def build_graph(problem: Problem, max_size: float) -> Graph:
    """Compile and flatten, in this process. A root of ZERO means a contradiction.

    A group that has only conflicts is compiled top-down. Other groups need PySDD's apply.
    """
    from entail_logic.compiler.sdd import SddFlattener

    sys.setrecursionlimit(10**7)  # the recursion is as deep as the longest chain of implications
    plans = plan_groups(problem, max_size)
    top_down_plans = [plan for plan in plans if not plan.group.constraints]
    apply_plans = [plan for plan in plans if plan.group.constraints]
    nodes, roots, size = NodeTable(problem.variable_count), [], 0
    if apply_plans:
        diagrams = build_diagrams(problem, Vtree(), apply_plans)
        flattener = SddFlattener(diagrams.manager.vtree(), diagrams.variables, nodes)
        with progress.track_task("Finishing the circuit"):
            roots += [flattener.flatten(root, position) for root, position in diagrams.roots]
        size = diagrams.manager.live_size()
    variable_count = sum(len(plan.variables) for plan in top_down_plans)
    with progress.track_task("Compiling the rules", variable_count) as advance:
        for plan in top_down_plans:
            report_stage(plan.variables)
            vtree = Vtree()
            root = vtree.add_elimination_tree(plan.tree, problem)[plan.tree.order[-1]]
            remaining_size = min(plan.max_size, max_size - size)
            tables = build_state_tables(vtree, root, plan.group.conflicts, remaining_size)
            size += sum(table.element_count for table in tables)
            roots.append(flatten_state_tables(vtree, tables, nodes))
            advance(len(plan.variables))
    groups = np.full(problem.variable_count, -1, np.int32)
    for index, plan in enumerate(apply_plans + top_down_plans):
        groups[np.array(plan.variables) - 1] = index
    return Graph(nodes.to_array(), np.array(roots, np.int32), groups, size)


def build_diagrams(problem: Problem, vtree: Vtree, plans: list[GroupPlan]) -> Diagrams:
    """Fill the empty `vtree`, and compile each group on its own subtree with PySDD."""
    from entail_logic.compiler.sdd import SddBuilder

    subtrees = [vtree.add_elimination_tree(p.tree, problem)[p.tree.order[-1]] for p in plans]
    vtree.join_independent(subtrees)
    builder, roots, positions = SddBuilder(vtree), [], vtree.compute_positions()
    vertex_count = sum(len(plan.tree.order) for plan in plans)
    with progress.track_task("Compiling the rules", 2 * vertex_count) as advance:
        for plan, subtree in zip(plans, subtrees, strict=True):
            report_stage(plan.variables)
            root = builder.build_group(plan.group, plan.tree, subtree, plan.max_size, advance)
            roots.append((root, positions[subtree]))
    return Diagrams(builder.manager, roots, builder.variables)


def plan_groups(problem: Problem, max_size: float) -> list[GroupPlan]:
    """Choose each group's tree. A group that appears intractable gets a lower size limit."""
    plans = []
    for group in split_groups(problem):
        variables = [vertex for vertex in group.neighbours if vertex <= problem.variable_count]
        report_stage(variables)
        tree, group_max_size = build_min_fill_tree(group.neighbours), max_size
        quick_size = min(_QUICK_SIZE, _QUICK_STATE_BITS / max(len(variables), 1))
        may_search = max_size > _QUICK_SIZE
        if may_search and estimate_group_size(group, tree, problem, quick_size) > quick_size:
            from entail_logic.compiler.search import improve_tree  # loads numba

            tree, is_intractable = improve_tree(group, tree, max_size)
            if is_intractable:  # the search can overestimate by far, so make one short attempt
                group_max_size = quick_size
        plans.append(GroupPlan(group, variables, tree, group_max_size))
    return plans


def _build_graph_in_worker(problem: Problem, limits: Limits) -> Graph:
    if not (problem.constraints or problem.conflicts):
        nodes, roots = np.empty((0, 3), np.int32), np.empty(0, np.int32)
        return Graph(nodes, roots, np.full(problem.variable_count, -1, np.int32), 0)
    memory = limits.memory_gb * 2**30
    max_size = memory / _MIN_BYTES_PER_ELEMENT if limits.max_size is None else limits.max_size
    return run_in_worker(build_graph, problem, max_size, seconds=limits.seconds, memory=memory)


def _create_limit_error(logic: Logic, error: ResourceLimitError, limits: Limits) -> LimitError:
    """Name the group's labels, and give only the hints that apply to their rules."""
    labels = list(logic.labels)
    if isinstance(error.stage, list):
        labels = [labels[variable - 1] for variable in error.stage if variable <= len(labels)]
    label_set = set(labels)
    rules = [rule for rule in logic.relations if label_set.intersection(rule.labels)]
    reason, hints = str(error), []
    if any(rule.mined for rule in rules):
        hints.append("mine with a higher minimum support")
    if not all(rule.hard for rule in rules):
        hints.append("delete some of the soft rules among these labels")
    if isinstance(error, WorkerCrashedError):
        hints = []
    elif not isinstance(error, SizeLimitError):
        hints.append("raise the limits with limits=")
    elif limits.max_size is None:
        reason = f"their circuit would not fit in {limits.memory_gb:g} GB of memory"
    else:
        reason = f"their circuit would exceed a size of {limits.max_size:,}"
        hints.append("raise max_size")
    error_type = SizeLimitError if isinstance(error, SizeLimitError) else LimitError
    return error_type(
        f"Cannot compile the rules that connect {len(labels):,} labels "
        f"({format_names(labels, 4)}): {reason}. Use reconcile (entail-logic reconcile, or "
        "el.reconcile), which makes scores obey the hard rules at any size"
        f"{''.join(f'; or {hint}' for hint in hints)}."
    )
