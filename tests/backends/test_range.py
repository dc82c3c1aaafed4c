"""Thousands of labels with scores of 0 and 1, against closed forms in log space."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import entail_logic as el
from entail_logic.logic.relations import Leak
from tests.worlds import make_random_rows, make_relation


def compute_log_weights(scores):
    """Return the log weights of each label being true, and being false."""
    return np.log(np.maximum(scores, 1e-12)), np.log(np.maximum(1 - scores, 1e-12))


def compile_chain(length):
    labels = tuple(f"L{index}" for index in range(length))
    relations = tuple(make_relation("implies", *pair) for pair in pairwise(labels))
    return el.compile(el.Rules._from_relations(relations, labels))


@pytest.mark.parametrize("extreme", [0, 0.5, 1])
def test_long_chain_of_implications(extreme):
    circuit = compile_chain(3000)
    scores = make_random_rows(np.random.default_rng(1), 20, 3000, extreme)
    log_true, log_false = (part.astype(np.longdouble) for part in compute_log_weights(scores))
    # World k has the first k labels false and the rest true.
    prefix_sums = np.pad((log_false - log_true).cumsum(axis=1), ((0, 0), (1, 0)))
    log_weights = log_true.sum(axis=1)[:, None] + prefix_sums
    posterior = softmax((log_weights - log_weights.max(axis=1)[:, None]).astype(float), axis=1)
    assert_allclose(circuit.correct(scores), posterior.cumsum(axis=1)[:, :-1], rtol=0, atol=1e-9)
    log_totals = logsumexp(log_weights.astype(float), axis=1)
    assert_allclose(circuit.log_probability(scores), log_totals, rtol=1e-13)
    best_worlds = (circuit.most_probable(scores) == 0).sum(axis=1)
    assert_allclose(posterior[range(len(scores)), best_worlds], posterior.max(axis=1), rtol=1e-9)


def test_exactly_one_of_thousands():
    labels = [f"L{index}" for index in range(2000)]
    circuit = el.compile(el.exactly_one(labels), labels)
    scores = np.vstack([np.zeros(2000), np.ones(2000), np.random.default_rng(2).random(2000)])
    log_true, log_false = compute_log_weights(scores)
    assert_allclose(circuit.correct(scores), softmax(log_true - log_false, axis=1), rtol=1e-9)
    log_totals = log_false.sum(axis=1) + logsumexp(log_true - log_false, axis=1)
    assert_allclose(circuit.log_probability(scores), log_totals, rtol=1e-13)


def test_hundreds_of_leaks_on_one_label_do_not_saturate():
    labels = tuple("abcdefghijkl")
    leaks = tuple(Leak(None, members) for members in combinations(labels, 4))
    relations = tuple(leak.needs[0] for leak in leaks)
    circuit = el.compile(el.Rules._from_relations(relations, labels, leaks))
    scores = make_random_rows(np.random.default_rng(3), 20, len(labels) + len(leaks), extreme=0.5)
    worlds = np.array(
        [
            [label == true_label for label in labels]
            + [true_label not in leak.members for leak in leaks]
            for true_label in (*labels, None)
        ]
    )
    log_true, log_false = compute_log_weights(scores)
    posterior = softmax(log_true @ worlds.T + log_false @ ~worlds.T, axis=1)
    assert_allclose(circuit.correct(scores), posterior @ worlds, rtol=0, atol=1e-9)


def test_row_does_not_depend_on_the_other_rows_of_its_block():
    circuit = compile_chain(60)
    scores = np.random.default_rng(4).random((40, 60))
    expected = circuit.correct(scores)
    scores[::16] = 1  # these overflow float64, so their blocks run with extended floats
    assert_array_equal(circuit.correct(scores)[1:16], expected[1:16])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_never_puts_a_child_above_its_parent(seed, dtype):
    rng = np.random.default_rng(seed)
    edges = [(child, int(rng.integers(child))) for child in range(1, 80)]
    edges += [(parent, child) for child, parent in edges[::9]]
    relations = tuple(make_relation("implies", str(child), str(parent)) for child, parent in edges)
    circuit = el.compile(el.Rules._from_relations(relations), map(str, range(80)))
    scores = np.vstack([make_random_rows(rng, 300, 80, extreme=0.7), rng.random((300, 80))])
    corrected = circuit.correct(scores.astype(dtype), dtype=dtype)
    children, parents = np.transpose(edges)
    assert (corrected[:, children] <= corrected[:, parents]).all()
    assert ((corrected >= 0) & (corrected <= 1)).all()
