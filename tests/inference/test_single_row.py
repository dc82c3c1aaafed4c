"""A second row of the same shape takes a shortcut, which must change nothing."""

import numpy as np
import pytest
from numpy.testing import assert_equal

import entail_logic as el

ROW = np.array([0.4, 0.25, 0.2, 0.6, 0.85, 0.3])
NAMED = {"id": "007"} | dict(zip("FEDCBA", ROW[::-1].tolist(), strict=True))


@pytest.mark.parametrize("row", [ROW, ROW[None], ROW.astype("f4"), ROW[::-1], NAMED])
def test_the_second_answer_is_the_first(row):
    circuit = el.compile("rules/toy.pl")
    first, second = circuit.correct(row), circuit.correct(row)
    circuit.correct(ROW / 2)
    assert_equal(second, first)
    assert repr(second) == repr(first)


@pytest.mark.parametrize("value", [1.5, np.nan, None, "high", [0.1, 0.2]])
def test_a_bad_value_in_a_known_shape(value):
    circuit = el.compile("rules/toy.pl")
    circuit.correct(NAMED)
    with pytest.raises(el.EntailError, match=r'column "C"|one row'):
        circuit.correct(NAMED | {"C": value})


@pytest.mark.parametrize("row", [ROW, ROW[None], NAMED])
def test_the_second_decision_is_the_first(row):
    circuit = el.compile("rules/toy.pl")
    first, second = circuit.decide(row), circuit.decide(row)
    assert repr(second) == repr(first) == repr(circuit.most_probable(row))


def test_other_types_of_result_are_refused():
    with pytest.raises(el.EntailError, match=r"dtype= must be .* got float16"):
        el.compile("rules/toy.pl").correct(ROW, dtype=np.float16)
