"""float32 arithmetic stays within 1e-5 of float64, or is not used."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit

import entail_logic as el
from entail_logic.backends.cpu import runner
from entail_logic.backends.cpu.ops import KernelOps
from entail_logic.data.columns import Columns
from entail_logic.weights.model import Calibration
from tests.worlds import list_valid_worlds, make_random_rules, make_relation

TOLERANCE = 1e-5


@pytest.fixture
def float32_blocks(monkeypatch):
    """Record, for each block that float32 arithmetic attempts, whether it stayed in range."""
    outcomes, run_rows = [], runner.run_rows

    def record_outcomes(code, constants, layouts, start, stop, workspace, needs_float64, status):
        status = run_rows(code, constants, layouts, start, stop, workspace, needs_float64, status)
        if constants.dtype == np.float32:
            outcomes.extend(~needs_float64)
        return status

    monkeypatch.setattr(runner, "run_rows", record_outcomes)
    return outcomes


@pytest.fixture(scope="module")
def fitted_circuit():
    return el.compile(el.load_rules("rules/photos_fitted.pl"))


def draw_scores(rng, column_count):
    """Draw three blocks of moderate, of confident and of saturated scores, and a partial block."""
    logits = [rng.normal(-2, scale, (96, column_count)) for scale in (2, 8, 30)]
    return expit(np.vstack(logits))[:-5].astype(np.float32)


def assert_close_to_float64(circuit, scores):
    actual = circuit.correct(scores, 1, dtype="float32")
    assert actual.dtype == np.float32
    assert_allclose(actual, circuit.correct(scores.astype(float), 1), rtol=0, atol=TOLERANCE)
    return actual


def test_random_rules_agree_with_float64(float32_blocks):
    rng = np.random.default_rng(0)
    for _ in range(60):
        rules = make_random_rules(rng)
        _, worlds, _ = list_valid_worlds(rules, with_leaks=False)
        if len(worlds):
            circuit = el.compile(rules)
            assert_close_to_float64(circuit, draw_scores(rng, len(circuit.labels + circuit.leaks)))
    assert 0.5 < np.mean(float32_blocks) < 1


def test_fitted_rules_agree_with_float64_and_obey_implications(fitted_circuit, float32_blocks):
    labels = fitted_circuit.labels
    scores = draw_scores(np.random.default_rng(1), len(labels))
    corrected = pd.DataFrame(assert_close_to_float64(fitted_circuit, scores), columns=labels)
    assert any(float32_blocks)
    implications = [r for r in fitted_circuit.rules.relations if r.hard and r.kind == "implies"]
    assert implications
    for child, parent in (rule.labels for rule in implications):
        assert (corrected[child] <= corrected[parent]).all()


def test_every_memory_layout_gives_the_same_bits(fitted_circuit):
    scores = draw_scores(np.random.default_rng(2), len(fitted_circuit.labels))
    expected = fitted_circuit.correct(scores, dtype="float32")
    frame = pd.DataFrame(scores, columns=fitted_circuit.labels)
    for variant in (np.asfortranarray(scores), scores.repeat(2, axis=1)[:, ::2], frame):
        assert_array_equal(fitted_circuit.correct(variant, dtype="float32"), expected)
    reversed_result = fitted_circuit.correct(frame.iloc[:, ::-1], dtype="float32")
    assert_array_equal(reversed_result[fitted_circuit.labels], expected)


def test_only_the_block_out_of_range_runs_in_float64(float32_blocks):
    labels = list("abcdef")
    circuit = el.compile(el.at_least_one(labels), labels)
    scores = np.random.default_rng(3).random((96, 6), np.float32)
    scores[40] = 1  # the product of the odds is 1e72
    actual = assert_close_to_float64(circuit, scores)
    assert float32_blocks == [True, False, True]
    assert_array_equal(actual[32:64], circuit.correct(scores[32:64]).astype(np.float32))


def test_float64_scores_keep_their_distance_from_one(float32_blocks):
    circuit = el.compile(el.exclusive(["a", "b"]), ["a", "b"])
    actual = circuit.correct(np.array([[1 - 1e-9, 1 - 3e-9]] * 2), dtype="float32")
    assert_allclose(actual, [[0.75, 0.25]] * 2, atol=TOLERANCE)
    assert not float32_blocks


@pytest.mark.parametrize("floor", [0, 1e-9, 1e-6, 1e-3])
def test_score_of_one_is_clipped_to_the_exact_floor(floor, float32_blocks):
    calibration = {"a": Calibration(0.1, 0.0), "b": Calibration(1.0, 0.1)}
    rules = el.Rules._from_relations((make_relation("never", "a", "b"),), ("a", "b"))
    circuit = el.compile(rules._replace_weights(calibration=calibration, floor=floor))
    actual = assert_close_to_float64(circuit, np.array([[1, 0.5]] * 2, np.float32))
    odds = np.exp([-0.1 * logit(max(floor, 1e-12)), 0.1])
    assert_allclose(actual[0], odds / (1 + odds.sum()), atol=TOLERANCE)
    assert float32_blocks == [True]


def test_thousands_of_equal_scores_do_not_accumulate_rounding_errors():
    labels = tuple(map(str, range(3000)))
    relations = tuple(make_relation("implies", child, "0") for child in labels[1:])
    scores = np.geomspace(1e-9, 1e-3, 64, dtype=np.float32)[:, None].repeat(3000, axis=1)
    scores[:, 0] = 0.5
    assert_close_to_float64(el.compile(el.Rules._from_relations(relations, labels)), scores)


def test_soft_rule_after_a_fit_and_given_labels_agree_with_float64(fitted_circuit):
    first, second = fitted_circuit.labels[:2]
    circuit = el.compile(fitted_circuit.rules + el.never([first, second], strength=0.999999))
    scores = draw_scores(np.random.default_rng(4), len(circuit.labels))
    assert_close_to_float64(circuit, scores)
    actual = fitted_circuit.correct(scores, given={first: 0}, dtype="float32")
    assert_allclose(actual, fitted_circuit.correct(scores, given={first: 0}), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("emit", "expected"),
    [
        (lambda ops, x: ops.odds(ops.clip(x, 1e-9, 1 - 1e-9)), True),
        (lambda ops, x: ops.divide(x, ops.multiply_add(x, 2.0, 1.0)), True),
        (lambda ops, x: ops.odds(ops.sigmoid(x)), False),
        (lambda ops, x: ops.divide(x, ops.multiply_add(x, -1.0, 0.3)), False),
        (lambda ops, x: ops.product(*ops.load_constants(1e-20, 1e-20)[:, None]), False),
    ],
)
def test_ill_conditioned_programs_do_not_support_float32(emit, expected):
    ops = KernelOps()
    ops.write_columns(emit(ops, ops.read_columns(1)))
    assert ops.build_program().supports_float32 == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-6)])
def test_log_and_sigmoid_match_numpy(dtype, tolerance):
    ops = KernelOps()
    positive, logits = ops.read_columns(2)[:, None]
    ops.write_columns(ops.join([ops.log(positive), ops.sigmoid(logits)]))
    inputs = np.column_stack([np.geomspace(1e-12, 1e12, 999), np.linspace(-27, 27, 999)])
    inputs, actual = inputs.astype(dtype), np.empty((999, 2), dtype)
    sources, targets = [Columns.from_matrix(inputs)], [Columns.from_matrix(actual)]
    assert runner.run_program(ops.build_program(), sources, targets, 1, dtype)
    expected = np.column_stack(
        [np.log(inputs[:, 0], dtype=float), expit(inputs[:, 1], dtype=float)]
    )
    assert_allclose(actual, expected, rtol=tolerance)


def test_floating_point_mode_is_restored(fitted_circuit):
    scores = draw_scores(np.random.default_rng(5), len(fitted_circuit.labels))
    fitted_circuit.correct(scores, 1, dtype="float32")
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # a subnormal number
