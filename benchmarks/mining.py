"""`mine` on 1,000,000 sparse rows of 1,000 labels, against scipy's `Y.T @ Y`. Target: 5 times.

python -m benchmarks.mining
"""

import os
import tempfile
import time
import tracemalloc

import numpy as np
from scipy import sparse

import entail_logic as el

ROW_COUNT, LABEL_COUNT, DRAWS_PER_ROW = 1_000_000, 1_000, 5
ZIPF_EXPONENTS = {"even": 0, "long tail": 1.5, "taxonomy": 1, "groups": 0, "topics": 0}


def create_labels(shape):
    """Draw five labels per row from a Zipf distribution, and impose the structure of `shape`."""
    rng = np.random.default_rng(0)
    weights = np.arange(1.0, LABEL_COUNT + 1) ** -ZIPF_EXPONENTS[shape]
    drawn = rng.choice(LABEL_COUNT, (ROW_COUNT, DRAWS_PER_ROW), p=weights / weights.sum())
    if shape == "taxonomy":  # each label brings one of 50 parents
        drawn = np.hstack([drawn, drawn % 50])
    elif shape == "groups":  # one label from each of five exclusive groups
        drawn = drawn % 200 + 200 * np.arange(DRAWS_PER_ROW)
    elif shape == "topics":  # a row keeps to one of 20 topics, so 95% of all pairs are excluded
        drawn = drawn % 50 + 50 * rng.integers(20, size=(ROW_COUNT, 1))
    rows = np.arange(ROW_COUNT, dtype=np.int32).repeat(drawn.shape[1])
    cells = (np.ones(drawn.size, bool), (rows, drawn.ravel().astype(np.int32)))
    return sparse.csr_array(cells, (ROW_COUNT, LABEL_COUNT)).astype(np.int32)


def measure_cold_time(function):
    seconds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["ENTAIL_LOGIC_CACHE"] = cache_directory  # include any compilation
            start = time.perf_counter()
            result = function()
            seconds.append(time.perf_counter() - start)
        del os.environ["ENTAIL_LOGIC_CACHE"]
    return min(seconds), result


def measure_peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def validate_rules(rules, cooccurrences):
    """Check every rule against SciPy's co-occurrence counts."""
    for antecedent, head in rules.entailments:
        row = cooccurrences[int(antecedent)]
        assert row[int(head)] == row[int(antecedent)]
    for members in rules.exclusions:
        columns = list(map(int, members))
        assert np.count_nonzero(cooccurrences[np.ix_(columns, columns)]) == len(columns)


def compare_methods(shape):
    Y = create_labels(shape)
    baseline, cooccurrences = measure_cold_time(lambda: Y.T @ Y)
    for method in ("paper", "calibrated"):
        seconds, rules = measure_cold_time(lambda method=method: el.mine(Y, method=method))
        validate_rules(rules, cooccurrences.toarray())
        peak = measure_peak_megabytes(lambda method=method: el.mine(Y, method=method))
        print(
            f"{shape:9}  {method:10}  {len(rules.relations):5,} rules  {seconds:5.2f} s  "
            f"{seconds / baseline:4.1f} times Y.T @ Y  {peak:4.0f} MB"
        )


if __name__ == "__main__":
    for shape in ZIPF_EXPONENTS:
        compare_methods(shape)
