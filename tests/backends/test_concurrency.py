"""A circuit gives the same results on any number of threads, and in other processes."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import entail_logic as el
from entail_logic.utils import threads

SCORES = np.random.default_rng(0).random((100_003, 6))


@pytest.fixture(scope="module")
def circuit():
    return el.compile(el.load_rules("rules/toy.pl"))


@pytest.fixture
def forbid_thread_pool(monkeypatch):
    for name in threads.THREAD_LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_get_thread_pool", lambda: pytest.fail("a thread was requested"))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_results_do_not_depend_on_the_thread_count(circuit, thread_count, dtype):
    scores = SCORES.astype(dtype)
    scores[::1000] = 1  # out of float32's range
    expected = circuit.correct(scores, 1, dtype=dtype)
    assert_array_equal(circuit.correct(scores, thread_count, dtype=dtype), expected)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_invalid_score_in_the_last_chunk_is_reported(circuit, dtype):
    scores = SCORES.astype(dtype)
    scores[-1, 2] = 2
    with pytest.raises(el.EntailError, match='Row 100002, column "C"'):
        circuit.correct(scores, threads=2, dtype=dtype)


@pytest.mark.parametrize("name", threads.THREAD_LIMIT_VARIABLES)
def test_environment_limit_starts_no_thread(circuit, forbid_thread_pool, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert circuit.correct(SCORES).shape == SCORES.shape


def test_cpu_quota_of_one_core_starts_no_thread(circuit, forbid_thread_pool, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    assert circuit.correct(SCORES).shape == SCORES.shape


def test_threads_share_a_new_circuit(circuit):
    new_circuit, chunks = pickle.loads(pickle.dumps(circuit)), np.array_split(SCORES, 8)
    with ThreadPoolExecutor(8) as pool:
        results = np.vstack(list(pool.map(new_circuit.correct, chunks)))
    assert_array_equal(results, circuit.correct(SCORES))


def test_threads_correct_single_rows_concurrently(circuit):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(circuit.correct, SCORES[:999]))
    assert_array_equal(results, circuit.correct(SCORES[:999]))


def compile_and_correct(rules):
    return el.compile(rules, cache=False).correct(SCORES, threads=2)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_daemonic_process_compiles_and_corrects(circuit):
    expected = compile_and_correct(circuit.rules)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(compile_and_correct, [circuit.rules]).get(120)
    assert_array_equal(actual, expected)
    assert_array_equal(compile_and_correct(circuit.rules), expected)


def test_unpickled_circuit_needs_neither_problog_nor_pysdd(circuit):
    script = """
import pickle, sys
sys.modules.update(problog=None, pysdd=None)
circuit, scores = pickle.load(sys.stdin.buffer)
pickle.dump(circuit.correct(scores), sys.stdout.buffer)
"""
    expected, payload = circuit.correct(SCORES[:50]), pickle.dumps((circuit, SCORES[:50]))
    process = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert_array_equal(pickle.loads(process.stdout), expected)
