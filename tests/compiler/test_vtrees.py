import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom

import entail_logic as el
from entail_logic.compiler import conflicts, driver
from entail_logic.compiler.estimate import estimate_size
from entail_logic.compiler.problem import build_problem, split_groups
from entail_logic.compiler.vtree import build_min_fill_tree, eliminate_vertex
from tests.worlds import enumerate_worlds, list_valid_worlds, make_relation


def draw_pairwise_rules(rng, labels, count, negated):
    def literal(label):
        return f"{'-' if rng.random() < negated else ''}{label}"

    pairs = (sorted(rng.choice(labels, 2, replace=False)) for _ in range(count))
    rules = tuple(make_relation("implies", *map(literal, pair)) for pair in pairs)
    return el.Rules._from_relations(rules, tuple(map(str, range(labels))))


def compile_in_process(rules, monkeypatch):
    """Compile without the worker process, which would not see patched constants."""
    with monkeypatch.context() as patch:
        patch.setattr(driver, "run_in_worker", lambda function, *args, **_: function(*args))
        return el.compile(rules, cache=False)


@pytest.mark.parametrize("seed", range(40))
def test_dense_pairs_of_any_signs(seed):
    rng = np.random.default_rng(seed)
    rules = draw_pairwise_rules(rng, 9, rng.integers(8, 22), negated=0.3)
    if not len(list_valid_worlds(rules, with_leaks=False)[1]):
        with pytest.raises(el.EntailError, match="contradict"):
            el.compile(rules, cache=False)
        return
    rows = rng.random((3, 9))
    expected = enumerate_worlds(rules, rows)[0]
    assert_allclose(el.compile(rules, cache=False).correct(rows), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_min_fill_takes_a_vertex_of_least_fill(seed):
    group = split_groups(
        build_problem(draw_pairwise_rules(np.random.default_rng(seed), 30, 80, 0).logic)
    )[0]
    graph = {vertex: set(others) for vertex, others in group.neighbours.items()}

    def count_fill_edges(vertex):
        return sum(b not in graph[a] for a, b in itertools.combinations(graph[vertex], 2))

    for vertex in build_min_fill_tree(group.neighbours).order:
        assert count_fill_edges(vertex) == min(map(count_fill_edges, graph))
        eliminate_vertex(graph, vertex)


def test_the_search_shrinks_a_dense_hierarchy_and_keeps_its_marginals(monkeypatch):
    rng = np.random.default_rng(0)
    rules = draw_pairwise_rules(rng, 90, 220, negated=0)
    baseline = el.compile(rules, cache=False)
    monkeypatch.setattr(driver, "_QUICK_SIZE", 0)
    searched = compile_in_process(rules, monkeypatch)
    rows = rng.random((20, 90))
    assert searched.size < baseline.size
    assert_allclose(searched.correct(rows), baseline.correct(rows), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_the_estimate_is_near_the_size(seed):
    rng = np.random.default_rng(seed)
    rules = draw_pairwise_rules(rng, 60, 100, negated=0)
    extras = [
        el.Rules(),
        el.Rules._from_relations([replace(el.at_most(4, rules.labels).relations[0], strength=0.5)]),
        el.Rules._from_relations(
            replace(r, strength=0.5) for r in draw_pairwise_rules(rng, 60, 8, 0.3).relations
        ),
    ]
    rules += extras[seed % 3]
    assert 0.3 < estimate_size(rules.logic) / el.compile(rules).size < 30


def test_the_estimate_stops_once_past_its_bound():
    logic = draw_pairwise_rules(np.random.default_rng(0), 400, 1200, negated=0).logic
    assert 10_000 < estimate_size(logic, 10_000) < 100_000


@pytest.mark.parametrize("max_deferred_states", [0, 2, 2000])
def test_nodes_written_directly_give_what_pysdd_gives(max_deferred_states, monkeypatch):
    rng = np.random.default_rng(max_deferred_states)
    rules = draw_pairwise_rules(rng, 70, 150, negated=0) + el.exclusive(["0", "1", "2"])
    monkeypatch.setattr(conflicts, "_MAX_DEFERRED_STATES", max_deferred_states)
    direct = compile_in_process(rules, monkeypatch)
    applied = el.compile(rules + el.at_most(70, rules.labels))  # a constraint, that always holds
    rows = rng.random((20, 70))
    assert_allclose(direct.correct(rows), applied.correct(rows), rtol=0, atol=1e-12)
    assert (direct.most_probable(rows) == applied.most_probable(rows)).all()


def test_a_separator_cuts_its_subtree_off():
    group = split_groups(
        build_problem(draw_pairwise_rules(np.random.default_rng(1), 30, 60, 0).logic)
    )[0]
    tree = build_min_fill_tree(group.neighbours)
    below = {vertex: {vertex} for vertex in tree.order}
    for vertex in tree.order:
        outside = set().union(*(group.neighbours[v] for v in below[vertex])) - below[vertex]
        assert outside == tree.separators[vertex]
        below.get(tree.parents.get(vertex), set()).update(below[vertex])


@pytest.mark.parametrize("max_count", [3, 40, 197])
def test_counting_rules_have_polynomial_size(max_count):
    labels = [str(label) for label in range(200)]
    circuit = el.compile(el.at_most(max_count, labels), labels)
    assert circuit.size < 4 * 200 * (min(max_count, 200 - max_count) + 1)
    expected = binom.logcdf(max_count, 200, 0.1)
    assert circuit.log_probability(np.full(200, 0.1)) == pytest.approx(expected, abs=1e-9)


def test_a_formula_of_many_small_cases_compiles_as_they_would_apart():
    table = "".join(f'is_a("{child}", "{child // 3}").\n' for child in range(1, 300))
    labels = [str(label) for label in range(300)]
    formula = el.parse_rules(table + r"broken(tree) :- is_a(C, P), has(C), \+has(P).")
    plain = el.parse_rules(table + "implies(C, P) :- is_a(C, P).")
    rows = np.random.default_rng(0).random((5, 300))
    expected = el.compile(plain, labels).correct(rows)
    assert_allclose(
        el.compile(formula, labels, max_size=20_000).correct(rows), expected, atol=1e-12
    )
