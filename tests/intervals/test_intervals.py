"""Interval bounds and decisions, against enumeration and against `correct`."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest

import entail_logic as el
from entail_logic.compiler.driver import compile_logic
from entail_logic.inference.pipeline import Pipeline
from entail_logic.intervals import marginals
from entail_logic.intervals.bounds import bound_results
from entail_logic.logic.relations import Leak
from entail_logic.rules.ruleset import Rules
from entail_logic.weights.model import Adjustment, Calibration, ScoreTerm
from tests.worlds import enumerate_worlds, list_valid_worlds, make_random_rules, make_relation


def compile_relations(labels, *relations, leaks=(), **weights):
    return el.compile(
        Rules._from_relations(relations, tuple(labels), leaks)._replace_weights(**weights)
    )


def create_random_box(rng, row_count, column_count):
    center = rng.random((row_count, column_count))
    half_widths = rng.choice([0.01, 0.1, 0.4], (row_count, 1)) * rng.random(
        (row_count, column_count)
    )
    half_widths[rng.random(half_widths.shape) < 0.15] = 0
    return np.clip(center - half_widths, 0, 1), np.clip(center + half_widths, 0, 1)


def enumerate_vertices(rules, low, high):
    vertices = np.array(list(product(*map(set, zip(low, high, strict=True)))))
    marginals, _, by_labels = enumerate_worlds(rules, vertices)
    return marginals.min(axis=0), marginals.max(axis=0), by_labels


def create_random_case(seed):
    rng = np.random.default_rng(seed)
    while True:
        rules = make_random_rules(rng, 6)
        if len(list_valid_worlds(rules, False)[1]):
            width = len(rules.labels) + len(rules.active_leaks) * (seed % 3 > 0)
            return rules, *create_random_box(rng, 3, width)


def test_worked_example():
    result = compile_relations("AB", make_relation("implies", "A", "B")).correct_intervals(
        [0.6, 0.3], [0.8, 0.5]
    )
    assert result.lower == pytest.approx([0.3103, 0.5172], abs=5e-5)
    assert result.upper == pytest.approx([0.6667, 0.8333], abs=5e-5)
    assert result.exact.all()
    assert result.by_marginal.tolist() == [-1, 1]


@pytest.mark.parametrize("max_enumerated", [12, 3, -1])
@pytest.mark.parametrize("seed", range(60))
def test_bounds_contain_the_enumerated_ones(seed, max_enumerated, monkeypatch):
    monkeypatch.setattr(marginals, "MAX_ENUMERATED_INPUTS", max_enumerated)
    rules, low, high = create_random_case(seed)
    result = el.compile(rules).correct_intervals(low, high)
    assert result.exact.all() or max_enumerated < 12
    for row, exact in enumerate(result.exact):
        lower, upper, _ = enumerate_vertices(rules, low[row], high[row])
        assert (result.lower[row] <= lower + 1e-9).all()
        assert (result.upper[row] >= upper - 1e-9).all()
        assert result.lower[row, exact] == pytest.approx(lower[exact], abs=1e-9)
        assert result.upper[row, exact] == pytest.approx(upper[exact], abs=1e-9)


@pytest.mark.parametrize("seed", range(60, 130))
def test_decisions_are_sound_and_can_be_completed(seed):
    rules, low, high = create_random_case(seed)
    result = el.compile(rules).correct_intervals(low, high)
    for row in range(len(low)):
        lower, upper, by_labels = enumerate_vertices(rules, low[row], high[row])
        sets, probabilities = np.array(list(by_labels)), np.array(list(by_labels.values()))

        def mask_completions(decisions, sets=sets):
            return ((decisions == -1) | (decisions == sets)).all(axis=1)

        sides = np.select([lower > 0.5 + 1e-9, upper < 0.5 - 1e-9], [1, 0], -1)[: sets.shape[1]]
        marginal = result.by_marginal[row]
        assert mask_completions(marginal).any()
        assert ((marginal == sides) | (marginal == -1)).all()
        assert (marginal == sides).all() or not mask_completions(sides).any()

        maximal = [
            not (probabilities > probability * (1 + 1e-9)).all(axis=1).any()
            for probability in probabilities
        ]
        assert mask_completions(result.by_sequence[row])[maximal].all()
        assert (result.by_sequence[row] >= 0).all() == (sum(maximal) == 1)


def test_marginal_decisions_that_break_a_rule_are_all_undecided():
    circuit = compile_relations("abcd", make_relation("exactly_one", *"abc"))
    point = [[0.4, 0.3, 0.3, 0.9], [0.8, 0.3, 0.3, 0.1]]
    result = circuit.correct_intervals(point, point)
    assert result.upper[0, :3].max() < 0.5
    assert result.by_marginal.tolist() == [[-1, -1, -1, 1], [1, 0, 0, 0]]
    assert result.by_sequence.tolist() == [[1, 0, 0, 1], [1, 0, 0, 0]]


NAMES = [f"n{index}" for index in range(13)]
TREE = [make_relation("implies", NAMES[index], NAMES[(index - 1) // 2]) for index in range(1, 13)]


@pytest.mark.parametrize(
    ("relations", "leaks"),
    [
        (TREE, ()),
        ([*TREE[1:], make_relation("exclusive", "n0", "n1", strength=0.7)], ()),
        (
            [
                *TREE,
                *(
                    make_relation("exclusive", *NAMES[index : index + 2])
                    for index in range(1, 13, 2)
                ),
            ],
            (),
        ),
        ([*TREE, make_relation("exclusive", "n3", "n4", "n5")], (Leak("n0", ("n1", "n2")),)),
        ([make_relation("exactly_one", "-n0", *NAMES[1:])], ()),
        ([make_relation("exclusive", *NAMES)], ()),
        ([make_relation("exclusive", *NAMES)], (Leak(None, tuple(NAMES)),)),
    ],
)
def test_simple_shapes_are_exact_at_any_size(relations, leaks):
    circuit = compile_relations(NAMES, *relations, leaks=leaks)
    low = np.random.default_rng(0).uniform(0, 0.7, 13 + len(leaks))
    result = circuit.correct_intervals(low, low + 0.3)
    corrected = circuit.correct(np.array(list(product(*zip(low, low + 0.3, strict=True)))))
    assert result.exact.all()
    assert result.lower == pytest.approx(corrected.min(axis=0))
    assert result.upper == pytest.approx(corrected.max(axis=0))


@pytest.mark.parametrize(("width", "max_width_ratio"), [(0.03, 1.3), (1, 2)])
def test_a_large_biconnected_group_gets_sound_and_tight_bounds(width, max_width_ratio):
    rings = [make_relation("never", *NAMES[index : index + 3]) for index in range(6, 11)]
    circuit = compile_relations(NAMES, *TREE, *rings, make_relation("exclusive", "n3", "n4", "n12"))
    low = np.random.default_rng(0).uniform(0, 1 - width, 13)
    result = circuit.correct_intervals(low, low + width)
    corrected = circuit.correct(np.array(list(product(*zip(low, low + width, strict=True)))))
    assert not result.exact.all()
    assert (result.lower <= corrected.min(axis=0) + 1e-12).all()
    assert (result.upper >= corrected.max(axis=0) - 1e-12).all()
    assert (result.upper - result.lower).sum() < max_width_ratio * np.ptp(corrected, axis=0).sum()


@pytest.mark.parametrize("max_score", [0.1, 1])
def test_a_large_taxonomy_with_exclusive_siblings_gets_the_bounds_of_its_worst_vertices(max_score):
    names = [f"n{index}" for index in range(121)]
    rules = [
        make_relation("implies", names[index], names[(index - 1) // 3]) for index in range(1, 121)
    ]
    rules += [make_relation("exclusive", *names[index : index + 3]) for index in range(1, 121, 3)]
    circuit, rng = compile_relations(names, *rules), np.random.default_rng(0)
    low, high = np.sort(max_score * rng.random((2, 121)), axis=0)
    result = circuit.correct_intervals(low, high)
    assert result.exact.all()
    # In a tree each input pushes a label one way, whatever the others are.
    middle = np.full(121, 0.5)
    is_increasing = circuit.correct(middle + 0.2 * np.eye(121)) > circuit.correct(middle)
    minima = circuit.correct(np.where(is_increasing.T, low, high)).diagonal()
    maxima = circuit.correct(np.where(is_increasing.T, high, low)).diagonal()
    assert result.lower == pytest.approx(minima, abs=1e-9)
    assert result.upper == pytest.approx(maxima, abs=1e-9)


def test_free_labels_are_unchanged_unless_calibrated():
    circuit = compile_relations("ab", calibration={"b": Calibration(-1, 0)})
    result = circuit.correct_intervals([0, 0.1], [1, 0.3])
    assert (result.lower[0], result.upper[0]) == (0, 1)
    assert (result.lower[1], result.upper[1]) == pytest.approx((0.7, 0.9))
    assert result.by_marginal.tolist() == result.by_sequence.tolist() == [-1, 1]


def test_a_set_of_one_member_with_its_leak():
    circuit = compile_relations("a", make_relation("exclusive", "a"), leaks=(Leak(None, ("a",)),))
    result = circuit.correct_intervals([0.2, 0.5], [0.4, 0.5])
    assert result.lower == pytest.approx([0.2, 0.6])
    assert result.by_sequence.tolist() == [0]


def test_tables_keep_their_form():
    circuit = compile_relations("AB", make_relation("implies", "A", "B"))
    low = pd.DataFrame({"B": [0.3], "id": ["x"], "A": [0.6]}, index=[7])
    high = pd.DataFrame({"A": [0.8], "B": [0.5]}, index=[7])
    result = circuit.correct_intervals(low, high)
    assert result.upper.round(2).to_dict("index") == {7: {"B": 0.83, "id": "x", "A": 0.67}}
    assert result.by_marginal.loc[7].tolist() == [1, "x", -1]
    result = circuit.correct_intervals(pl.from_pandas(low), pl.from_pandas(high))
    assert result.exact.row(0) == (True, "x", True)
    empty = circuit.correct_intervals(low[:0], high[:0])
    assert empty.lower.shape == empty.by_marginal.shape == empty.by_sequence.shape == (0, 3)


def test_the_ends_are_paired_by_id():
    circuit = compile_relations("AB", make_relation("implies", "A", "B"))
    low = pd.DataFrame({"A": [0.6, 0.1], "B": [0.3, 0.2]}, index=["x", "y"])
    in_order, shuffled = (circuit.correct_intervals(low, low[::step] + 0.1) for step in (1, -1))
    pd.testing.assert_frame_equal(shuffled.upper, in_order.upper)
    with pytest.raises(el.EntailError, match='"y" is in low but not in high'):
        circuit.correct_intervals(low, low.rename(index={"y": "z"}))


def test_blocks_are_compiled_under_the_circuits_limits(monkeypatch):
    families = [el.exclusive([f"{n}a", f"{n}b", f"{n}c"]) for n in range(5)]
    tree = el.hierarchy({f"{n}{child}": "root" for n in range(5) for child in "abc"})
    circuit, used = el.compile(sum(families, tree), seconds=77), []

    def record_limits(logic, limits):
        used.append(limits.seconds)
        return compile_logic(logic, limits)

    monkeypatch.setattr("entail_logic.backends.cpu.evaluator.compile_logic", record_limits)
    circuit.correct_intervals(*(dict.fromkeys(circuit.labels, end) for end in (0.2, 0.4)))
    assert used == [77]


@pytest.mark.parametrize(
    ("high", "message"),
    [
        (pd.DataFrame({"A": [0.8], "B": [0.2]}), 'Row 0, column "B": the lower probability 0.3'),
        (pd.DataFrame({"A": [0.8], "B": [np.nan]}), 'column "B": the value is missing'),
        (np.ones((2, 2)), "2 rows of high for 1 rows of low"),
    ],
)
def test_invalid_ends_raise(high, message):
    circuit = compile_relations("AB", make_relation("implies", "A", "B"))
    with pytest.raises(el.EntailError, match=message):
        circuit.correct_intervals(pd.DataFrame({"A": [0.6], "B": [0.3]}), high)


def add_random_fit(rules, rng, mixture_weight):
    """Add weights for the hard rules alone, so that the soft rules act after them."""
    adjustments = {
        label: Adjustment(
            bias=rng.normal(0, 0.5),
            if_absent=0.01,
            row_weights=tuple(rng.normal(0, 0.2, 3)),
            terms=(
                ScoreTerm(label, 1.0),
                ScoreTerm(rules.labels[index - 1], *rng.normal(0, 0.3, 2)),
            ),
        )
        for index, label in enumerate(rules.labels)
    }
    hard_rules = tuple(rule for rule in rules.relations if rule.hard)
    return rules._replace_weights(
        adjustments=adjustments if rng.random() < 0.7 else {},
        fitted_for=replace(rules.logic, relations=hard_rules),
        mixture_weight=mixture_weight,
    )


@pytest.mark.parametrize("mixture_weight", [0, 0.4, 1])
@pytest.mark.parametrize("seed", range(15))
def test_bounds_contain_every_result_of_a_fit_with_user_rules(seed, mixture_weight):
    rules, low, high = create_random_case(seed)
    rng, label_count = np.random.default_rng(seed), len(rules.labels)
    first, second = rng.choice(rules.labels, 2, replace=False).tolist()
    soft_rule = make_relation(
        ["never", "implies"][seed % 2], first, second, strength=rng.uniform(0.3, 1)
    )
    rules = rules._replace_logic(relations=(*rules.relations, soft_rule), leaks=())
    rules = rules._replace_weights(calibration={first: Calibration(0.7, 0.3)})
    pipeline = Pipeline(add_random_fit(rules, rng, mixture_weight))
    low, high = low[:, :label_count], high[:, :label_count]
    given = np.full(low.shape, np.nan)
    given[0, 0] = list_valid_worlds(rules, False)[1][-1, 0]
    result = bound_results(pipeline, low, high, given if seed % 3 else None)
    vertices = list(product([0, 1], repeat=label_count))
    fractions = np.vstack([vertices, rng.random((100, label_count))])
    for row in range(len(low)):
        points = np.clip(low[row] + fractions * (high[row] - low[row]), low[row], high[row])
        row_given = np.tile(given[row], (len(points), 1)) if seed % 3 else None
        corrected = pipeline.correct(points, given=row_given)
        assert (result.lower[row] <= corrected.min(axis=0) + 1e-9).all()
        assert (result.upper[row] >= corrected.max(axis=0) - 1e-9).all()
        exact = result.exact[row]
        assert result.lower[row, exact] == pytest.approx(corrected.min(axis=0)[exact], abs=1e-8)
    valid_sets = list_valid_worlds(rules, False)[1]
    for decisions in result.by_marginal:
        assert ((decisions == -1) | (decisions == valid_sets)).all(axis=1).any()


def test_a_taxonomy_is_projected_as_in_correct():
    rules = (el.hierarchy({"cat": "pet"}) + el.exclusive(["a", "b"])).resolved(
        ["cat", "pet", "a", "b"]
    )
    result = bound_results(Pipeline(rules), [0.6, 0.2, 0.7, 0.7], [1.0, 0.4, 0.8, 0.8])
    assert result.lower[:2] == pytest.approx([0.4, 0.4])
    assert result.upper[:2] == pytest.approx([0.7, 0.7])
    assert result.exact.tolist() == [True, True, False, False]
    assert (result.lower[2:] <= 0.45).all()
    assert (result.upper[2:] >= 0.55).all()
    with pytest.raises(el.EntailError, match="Decide by marginal"):
        _ = result.by_sequence


def test_a_lower_bound_of_zero_is_refused_where_zeros_are_absent():
    pipeline = Pipeline(el.implies("a", "b").resolved(list("ab")), zeros="absent")
    with pytest.raises(el.EntailError, match="read a score of 0 as absent"):
        bound_results(pipeline, [0, 0.2], [0.3, 0.4])


def test_bounds_under_a_mixture_with_exactly_one_stay_tight():
    rules = el.exactly_one(["a", "b"]) + el.implies("c", "a") + el.exclusive(["c", "d"])
    rules = rules.resolved(list("abcd"))
    circuit = el.compile(rules._replace_weights(fitted_for=rules.logic, mixture_weight=0.25))
    low = np.array([0.45, 0.35, 0.1, 0.2])
    result = circuit.correct_intervals(low, low + 0.2)
    corrected = circuit.correct(np.array(list(product(*zip(low, low + 0.2, strict=True)))))
    assert (result.upper - result.lower < 2 * np.ptp(corrected, axis=0)).all()
