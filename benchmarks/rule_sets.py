"""The rule sets, inputs, timers and output format that the speed benchmarks share."""

import os
import time
from pathlib import Path

import numpy as np

import entail_logic as el

DATA = Path(os.environ.get("ENTAIL_LOGIC_DATA", Path(__file__).parents[2] / "shared" / "data"))
MIN_REPEATS = 3


def load_labels(dataset_name):
    return el.load_dataset(sorted((DATA / dataset_name).glob("*.arff.gz"))).Y


def mine_paper_rules(dataset_name, min_support):
    return el.mine(load_labels(dataset_name), method="paper", min_exclusion_support=min_support)


def load_hierarchy_rules(dataset_name):
    labels = list(load_labels(dataset_name))
    return el.load_rules(DATA / dataset_name / "hierarchy.tsv", labels=labels)


def remove_leaks(rules):
    row = {label: p for label, p in rules.metadata.example_row.items() if label in rules.labels}
    return rules._replace_logic(leaks=())._replace_metadata(example_row=row)


RULE_SETS = {
    "yeast": lambda: mine_paper_rules("yeast", 2),
    "medical (16)": lambda: mine_paper_rules("medical", 16),
    "enron (8)": lambda: mine_paper_rules("enron", 8),
    "imageclef2011 (128)": lambda: mine_paper_rules("imageclef2011", 128),
    "cellcycle_FUN": lambda: load_hierarchy_rules("cellcycle_FUN"),
}


def draw_probabilities(row_count, column_count, low=0.001, seed=0):
    return np.random.default_rng(seed).uniform(low, 1 - low, (row_count, column_count))


def measure_best_time(function, seconds=1.0, calls=1):
    return min(measure_times(function, seconds, calls))


def measure_median_time(function, seconds=0.5):
    return float(np.median(measure_times(function, seconds, calls=1)))


def measure_times(function, seconds, calls):
    """After a warm-up, time groups of `calls` calls for `seconds`. Returns seconds per call."""
    function()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < MIN_REPEATS or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        times.append((time.perf_counter() - start) / calls)
    return times


def print_table(header, rows):
    """Print a Markdown table. `rows` yields (name, cells), and each is printed as it arrives."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, cells in rows:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
