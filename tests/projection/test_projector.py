"""`Projector` against an independent solver of quadratic programs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import isotonic_regression, linprog, nnls

from entail_logic.backends.projection import newton
from entail_logic.backends.projection.projector import ConvergenceError, Projector
from entail_logic.data.columns import Columns
from entail_logic.logic.linear import to_linear_bounds
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import KINDS, Gate, Literal, Relation

# The number of extra links, and of links in any direction. None stands for no hierarchy.
GRAPHS = {"flat": None, "forest": (0, 0), "dag": (12, 0), "cycles": (4, 3)}


def make_rule(kind, *labels, count=0):
    return Relation(kind, tuple(Literal(str(label)) for label in labels), count)


def make_logic(rules, label_count):
    return Logic(tuple(rules), tuple(map(str, range(label_count))))


def is_satisfied(rule, label_set):
    results = []
    for inputs, low, high in rule.condition:
        values = [
            results[item] if isinstance(item, int) else label_set[int(item.label)] == item.positive
            for item in inputs
        ]
        results.append(low <= sum(values) <= high)
    return results[-1]


def draw_rule(rng, label_count):
    def draw_literals(count):
        labels = rng.choice(label_count, count, replace=False)
        return tuple(Literal(str(label), bool(rng.random() > 0.15)) for label in labels)

    kind = str(rng.choice([*KINDS, "broken"]))
    if kind == "broken":
        inner = Gate(draw_literals(3), *sorted(rng.integers(0, 4, 2).tolist()))
        outer = Gate((*draw_literals(2), 0), *sorted(rng.integers(0, 4, 2).tolist()))
        return Relation(kind, term="formula", gates=(inner, outer))
    literals = draw_literals(2 if kind == "implies" else rng.integers(2, 6))
    return Relation(kind, literals, int(rng.integers(1, len(literals))))


def draw_logic(rng, graph, label_count, rule_count):
    """Random rules, and a label set that satisfies them."""
    links, order = [], rng.permutation(label_count)
    if GRAPHS[graph] is not None:
        extra_count, any_direction_count = GRAPHS[graph]
        links += [(child, rng.integers(child)) for child in range(1, label_count)]
        links = [link for link in links if rng.random() < 0.85]
        links += [sorted(rng.choice(label_count, 2, False))[::-1] for _ in range(extra_count)]
        links += [rng.choice(label_count, 2, False) for _ in range(any_direction_count)]
    links = [(order[child], order[parent]) for child, parent in links]
    label_set = rng.random(label_count) < 0.2
    for _ in range(label_count):
        for child, parent in links:
            label_set[parent] |= label_set[child]
    rules = [make_rule("implies", child, parent) for child, parent in links]
    while len(rules) < len(links) + rule_count:
        if is_satisfied(rule := draw_rule(rng, label_count), label_set):
            rules.append(rule)
    return make_logic(rules, label_count), label_set


def draw_scores(rng, label_count):
    """Rows that are uniform, mostly low, rounded to one digit, partly 0 and 1, and all 0 and 1."""
    scores = rng.random((6, label_count))
    scores[1] **= 6
    scores[2:4] = scores[2:4].round(1)
    scores[4] = np.where(rng.random(label_count) < 0.5, scores[4].round(), scores[4])
    scores[5] = scores[5].round()
    return scores


def draw_signs(rng, label_set, shape):
    return ((2 * label_set - 1) * (rng.random(shape) < 0.15)).astype(np.int8)


def build_inequalities(logic, signs=None):
    """All constraints as `matrix @ values <= limits`, including [0, 1] and the given labels."""
    bounds = [bound for rule in logic.relations for bound in to_linear_bounds(rule)]
    label_count = len(logic.labels)
    rows = [[bound.coefficients.get(label, 0) for label in logic.labels] for bound in bounds]
    signs = np.zeros(label_count) if signs is None else signs
    matrix = np.vstack([*rows, np.eye(label_count), -np.eye(label_count)])
    return matrix, np.r_[[bound.limit for bound in bounds], signs >= 0, -1.0 * (signs > 0)]


def solve_quadratic_program(scores, matrix, limits):
    """Lawson and Hanson's least-distance programming, which is an active-set method."""
    system = np.vstack([-matrix.T, matrix @ scores - limits - 1e-12])
    goal = np.r_[np.zeros(len(scores)), 1]
    residual = system @ nnls(system, goal, maxiter=100_000)[0] - goal
    return scores - residual[:-1] / residual[-1]


def project_dense(projector, scores, signs=None, threads=1):
    scores, result = np.array(scores, float), np.empty(np.shape(scores))
    assert projector.project(*map(Columns.from_matrix, (scores, result)), signs, threads)
    return result


def project_sparse(projector, scores, signs=None, threads=1):
    """NaN stands for an unstored cell, in `scores` and in the result."""
    scores = np.array(scores, float)
    cells = np.nonzero(~np.isnan(scores))
    matrix = sparse.csr_array((scores[cells], cells), scores.shape)
    given = None if signs is None else sparse.csr_array(np.array(signs, np.int8))
    projected = projector.project_sparse(matrix, given, threads).tocoo()
    result = np.full(scores.shape, np.nan)
    result[projected.coords] = projected.data
    return result


def assert_links_hold_exactly(projector, result):
    children, parents = projector.implications.parents.nonzero()
    assert not (result[:, children] > result[:, parents]).any()


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("rule_count", [0, 3, 25])
@pytest.mark.parametrize("has_given", [False, True])
def test_dense_rows_match_the_reference_solver(graph, rule_count, has_given):
    rng = np.random.default_rng([len(graph), rule_count, has_given])
    for _ in range(12):
        logic, label_set = draw_logic(rng, graph, 20, rule_count)
        projector, scores = Projector(logic), draw_scores(rng, 20)
        signs = draw_signs(rng, label_set, scores.shape) if has_given else None
        result = project_dense(projector, scores, signs)
        for index, row in enumerate(result):
            matrix, limits = build_inequalities(logic, signs[index] if has_given else None)
            expected = solve_quadratic_program(scores[index], matrix, limits)
            np.testing.assert_allclose(row, expected, rtol=0, atol=1e-8)
            assert (matrix @ row <= limits + 1e-11).all()
        assert_links_hold_exactly(projector, result)
        if has_given:
            assert np.array_equal(result[signs != 0], signs[signs != 0] > 0)
        errors_before, errors_after = (((x - label_set) ** 2).sum(1) for x in (scores, result))
        assert (errors_after <= errors_before + 1e-12).all()
        assert np.array_equal(project_dense(projector, result, signs), result)
        stored_result = project_sparse(projector, scores, signs)
        np.testing.assert_allclose(stored_result, result, rtol=0, atol=1e-9)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("rule_count", [0, 3, 25])
@pytest.mark.parametrize("has_given", [False, True])
def test_sparse_rows_are_feasible_and_optimal(graph, rule_count, has_given):
    """A feasible point is optimal if and only if it minimises the objective's linearisation."""
    rng = np.random.default_rng([len(graph), rule_count, has_given])
    for _ in range(8):
        logic, label_set = draw_logic(rng, graph, 20, rule_count)
        projector, scores = Projector(logic), draw_scores(rng, 20)
        scores[rng.random(scores.shape) < rng.uniform(0.3, 0.9)] = np.nan
        signs = draw_signs(rng, label_set, scores.shape) * has_given
        result = project_sparse(projector, scores, signs if has_given else None)
        ancestors = projector.implications.ancestors.toarray()
        for row_scores, row_signs, row in zip(scores, signs, result, strict=True):
            is_scored, is_stored = ~np.isnan(row_scores), ~np.isnan(row)
            is_input = is_scored | (row_signs != 0)
            assert np.array_equal(is_stored, is_input | ancestors[is_input].any(axis=0))
            matrix, limits = build_inequalities(logic, row_signs)
            ranges = [
                (x, x) if stored else (0, 1) for x, stored in zip(row, is_stored, strict=True)
            ]
            assert linprog(np.zeros(20), matrix, limits + 1e-10, bounds=ranges).success
            gradient = np.nan_to_num(row - row_scores)
            minimum = linprog(gradient, matrix, limits).fun
            assert gradient @ np.nan_to_num(row) == pytest.approx(minimum, abs=1e-8)
            errors = [((x - label_set)[is_scored] ** 2).sum() for x in (row_scores, row)]
            assert errors[1] <= errors[0] + 1e-10
            if rule_count == 0:
                highest = (ancestors[is_input] * row[is_input, None]).max(axis=0, initial=0)
                assert np.array_equal(row[is_stored & ~is_input], highest[is_stored & ~is_input])
        assert_links_hold_exactly(projector, result)


def test_zero_is_a_score_and_only_an_unstored_cell_is_absent():
    projector = Projector(make_logic([make_rule("implies", 0, 1)], 2))
    assert project_dense(projector, [[0.8, 0]]).tolist() == [[0.4, 0.4]]
    assert project_sparse(projector, [[0.8, 0], [0.8, np.nan]]).tolist() == [[0.4, 0.4], [0.8, 0.8]]


def test_an_absent_label_is_limited_by_its_given_or_scored_parent():
    projector = Projector(
        make_logic([make_rule("exactly_one", 0, 1), make_rule("implies", 1, 2)], 3)
    )
    scores = [[0.2, np.nan, np.nan], [0.2, np.nan, 0.4], [0.2, np.nan, 0.9]]
    result = project_sparse(projector, scores, [[0, 0, -1], [0, 0, 0], [0, 0, 0]])
    expected = [[1, np.nan, 0], [0.4, np.nan, 0.6], [0.2, np.nan, 0.9]]
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10)


def test_a_bound_on_two_large_pools_takes_few_iterations(monkeypatch):
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 15)
    links = [make_rule("implies", child, child % 2) for child in range(2, 4000)]
    logic = make_logic([*links, make_rule("exclusive", 0, 1)], 4000)
    scores = np.repeat(np.random.default_rng(0).random((1, 2000)), 2, axis=1)
    scores[0, :2] = 0.9
    expected = np.minimum(scores, 0.5)
    np.testing.assert_allclose(project_dense(Projector(logic), scores), expected, atol=1e-11)


def test_a_long_chain_of_tight_exclusions_converges():
    """Coordinate ascent needs a number of sweeps that is quadratic in the chain's length."""
    logic = make_logic([make_rule("exclusive", label, label + 1) for label in range(999)], 1000)
    result = project_dense(Projector(logic), np.ones((1, 1000)))
    np.testing.assert_allclose(result, 0.5, rtol=0, atol=1e-9)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_deep_chain_matches_scipy(is_sparse):
    links = [make_rule("implies", label, label + 1) for label in range(19_999)]
    scores = np.random.default_rng(0).random((1, 20_000))
    project = project_sparse if is_sparse else project_dense
    result = project(Projector(make_logic(links, 20_000)), scores)
    np.testing.assert_allclose(result[0], isotonic_regression(scores[0]).x, rtol=0, atol=1e-12)


def test_a_soft_rule_plays_no_part():
    projector = Projector(make_logic([replace(make_rule("never", 0, 1), strength=0.9)], 2))
    assert project_dense(projector, [[0.9, 0.8]]).tolist() == [[0.9, 0.8]]


@pytest.mark.parametrize("project", [project_dense, project_sparse])
def test_the_iteration_limit_reports_the_row(project, monkeypatch):
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 0)
    projector = Projector(make_logic([make_rule("exclusive", 0, 1)], 2))
    with pytest.raises(ConvergenceError) as error:
        project(projector, [[0.1, 0.1], [0.9, 0.8]])
    assert error.value.args == (1,)


@pytest.mark.parametrize("project", [project_dense, project_sparse])
def test_results_do_not_depend_on_the_thread_count(project):
    rng = np.random.default_rng(0)
    projector, scores = Projector(draw_logic(rng, "dag", 30, 4)[0]), rng.random((500, 30))
    assert np.array_equal(project(projector, scores), project(projector, scores, threads=3))


def test_possible_conflicts_are_the_rows_whose_closure_is_invalid():
    rules = [make_rule("implies", 0, 1), make_rule("implies", 1, 2), make_rule("exclusive", 2, 3)]
    given = sparse.csr_array([[1, 0, 0, -1], [1, 0, -1, 0], [1, 0, 0, 1], [0, 0, 0, 0]], dtype="i1")
    assert Projector(make_logic(rules, 4)).find_possible_conflicts(given).tolist() == [1, 2]
