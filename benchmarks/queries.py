"""Time single rows, the other queries, threads in fresh processes, intervals and leaks.

python -m benchmarks.queries [PART...]

The parts are queries, threads, intervals and leaks.
"""

import multiprocessing
import sys
import time
from functools import partial
from timeit import timeit

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks import peers
from benchmarks.rule_sets import (
    RULE_SETS,
    draw_probabilities,
    measure_best_time,
    print_table,
    remove_leaks,
)

ROW_COUNT = 100_000
TOP_SET_ROW_COUNT = 10_000
PEER_TIMEOUT_SECONDS, PEER_MEMORY_BYTES = 20, 6 * 2**30
PROCESS_COUNT, CALL_COUNT = 9, 5


def measure_median_times(*functions, round_count=11):
    """Interleave the functions, so that a drift in the machine's speed affects all equally."""
    times = [[timeit(function, number=1) for function in functions] for _ in range(round_count)]
    return np.median(times, axis=0)


def measure_single_rows(rules):
    """Return the microseconds per row: as an array, as a dictionary, decided, and in PySDD."""
    circuit = el.compile(rules)
    row = draw_probabilities(1, len(circuit.labels))[0].copy()
    named_row = dict(zip(circuit.labels, row.tolist(), strict=True))
    calls = [(circuit.correct, row), (circuit.correct, named_row), (circuit.decide, named_row)]
    times = [measure_best_time(partial(*call), 0.2, calls=200) for call in calls]
    counters = [
        peers.create_pysdd_counter(diagram, row) for diagram in peers.build_peer_diagrams(rules)
    ]
    times.append(min(measure_best_time(counter, 0.3, calls=50) for counter in counters))
    return [f"{seconds * 1e6:.1f}" for seconds in times]


def measure_queries(rules):
    """Return the time of each batch query, as a multiple of `correct` on an array."""
    circuit = el.compile(rules)
    scores = draw_probabilities(ROW_COUNT, len(circuit.labels))
    frame = pd.DataFrame(scores, columns=circuit.labels)
    is_given = np.random.default_rng(0).random(scores.shape) < 0.1
    given = np.where(is_given, circuit.most_probable(scores), np.nan)
    baseline, *times = measure_median_times(
        lambda: circuit.correct(scores),
        lambda: circuit.most_probable(scores),
        lambda: circuit.log_probability(scores),
        lambda: circuit.correct(scores, given=given),
        lambda: circuit.correct(frame),
    )
    subset = scores[:TOP_SET_ROW_COUNT]
    one_set_time, five_sets_time = measure_median_times(
        lambda: circuit.most_probable(subset), lambda: circuit.top_label_sets(subset, 5)
    )
    ratios = [*(seconds / baseline for seconds in times), five_sets_time / one_set_time]
    return [f"{ratio:.1f}" for ratio in ratios]


def time_first_calls(circuit, threads):
    scores = draw_probabilities(ROW_COUNT, len(circuit.labels))
    circuit.correct(scores[:2])  # Load the kernel.
    return [timeit(lambda: circuit.correct(scores, threads), number=1) for _ in range(CALL_COUNT)]


def measure_fresh_processes(rules):
    """Return milliseconds on one thread and on two: first call, median call, slowest later call."""
    circuit, times = el.compile(rules), []
    for threads in [1, 2] * PROCESS_COUNT:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            times.append(pool.apply(time_first_calls, (circuit, threads)))
    one_thread, two_threads = 1e3 * np.array(times).reshape(-1, 2, CALL_COUNT).swapaxes(0, 1)
    summaries = (lambda ms: np.median(ms[:, 0]), np.median, lambda ms: ms[:, 1:].max())
    return [f"{reduce(one_thread):.1f} / {reduce(two_threads):.1f}" for reduce in summaries]


def measure_intervals(label_count, row_count=1000):
    """Bound a tree in which each label has four children, of which at most one is true."""
    labels = [f"n{index}" for index in range(label_count)]
    links = [el.implies(labels[index], labels[(index - 1) // 4]) for index in range(1, label_count)]
    siblings = [el.exclusive(labels[start : start + 4]) for start in range(1, label_count, 4)]
    relations = tuple(rules.relations[0] for rules in (*links, *siblings))
    circuit = el.compile(el.Rules._from_relations(relations, tuple(labels)))
    low = 0.9 * np.random.default_rng(0).beta(0.3, 3, (row_count, label_count))
    start_time = time.perf_counter()
    is_exact = circuit.correct_intervals(low, low + 0.02).exact
    return [f"{time.perf_counter() - start_time:.2f}", f"{is_exact.mean():.0%}"]


def measure_peer(create_peer, rules, names, scores, expected):
    """Return a peer's rows per second. Call this in a child process: it limits the memory."""
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY_BYTES, PEER_MEMORY_BYTES))
    try:
        compute_marginals = create_peer(rules, names)
        compute_marginals(scores[:1])
    except Exception as error:  # pyAgrum's exceptions cannot be pickled.
        raise RuntimeError(f"{type(error).__name__} {error}".splitlines()[0]) from None
    start_time, row_count = time.perf_counter(), 0
    while row_count < len(scores) and time.perf_counter() - start_time < 2:
        actual = compute_marginals(scores[row_count : row_count + 1])
        np.testing.assert_allclose(actual[0], expected[row_count], rtol=0, atol=1e-8)
        row_count += 1
    return row_count / (time.perf_counter() - start_time)


def measure_leaks(rules):
    circuit = el.compile(rules)
    names = circuit.labels + circuit.leaks
    # ProbLog treats evidence of a very low probability as impossible.
    scores = draw_probabilities(ROW_COUNT, len(names), low=0.2)
    speed = ROW_COUNT / measure_best_time(lambda: circuit.correct(scores))
    cells = [str(len(circuit.leaks)), f"{speed:,.0f}"]
    subset = scores[:2000]
    for create_peer in (peers.create_problog_peer, peers.create_pyagrum_peer):
        arguments = create_peer, rules, names, subset, circuit.correct(subset)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            try:
                peer_speed = pool.apply_async(measure_peer, arguments).get(PEER_TIMEOUT_SECONDS)
                cells.append(f"{peer_speed:,.2f} ({speed / peer_speed:,.0f} times)")
            except multiprocessing.TimeoutError:
                cells.append(f"no answer in {PEER_TIMEOUT_SECONDS} s")
            except RuntimeError as error:
                cells.append(f"fails: {error}")
    return cells


def main(parts):
    rule_sets = {name: load_rules() for name, load_rules in RULE_SETS.items()}
    without_leaks = {name: remove_leaks(rules) for name, rules in rule_sets.items()}
    if "queries" in parts:
        print_table(
            ["µs for one row", "array", "dictionary", "`decide`, dictionary", "PySDD"],
            ((name, measure_single_rows(rules)) for name, rules in without_leaks.items()),
        )
        print_table(
            ["rules", "`most_probable`", "`log_probability`", "`given=`", "DataFrame", "top 5"],
            ((name, measure_queries(rules)) for name, rules in without_leaks.items()),
        )
    if "threads" in parts:
        print_table(
            ["ms, one thread / two", "first call", f"first {CALL_COUNT} calls", "slowest later"],
            [("medical (16)", measure_fresh_processes(without_leaks["medical (16)"]))],
        )
    if "intervals" in parts:
        print_table(
            ["labels", "seconds for 1,000 rows", "exact"],
            ((label_count, measure_intervals(label_count)) for label_count in (101, 401, 1601)),
        )
    if "leaks" in parts:
        print_table(
            ["rules", "leaks", "entail-logic, rows a second", "ProbLog", "pyAgrum"],
            ((name, measure_leaks(rules)) for name, rules in rule_sets.items() if rules.leaks),
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["queries", "threads", "intervals", "leaks"])
