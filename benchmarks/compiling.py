"""From labels to circuit on hard rule sets: python -m benchmarks.compiling [--skip-ontology]"""

import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

import entail_logic as el
from benchmarks.rule_sets import (
    draw_probabilities,
    load_hierarchy_rules,
    load_labels,
    measure_best_time,
    print_table,
)

MINED = [
    ("medical", 16),
    ("enron", 8),
    ("imageclef2011", 32),
    ("medical", 2),
    ("enron", 2),
    ("imageclef2011", 2),
    ("bibtex", 2),
]


class PeakMemory:
    """Samples this process and its children together."""

    def __enter__(self):
        self.bytes, self._done = 0, threading.Event()
        threading.Thread(target=self._sample_memory).start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def _sample_memory(self):
        while not self._done.wait(0.02):
            with suppress(psutil.Error):
                processes = [psutil.Process(), *psutil.Process().children()]
                self.bytes = max(
                    self.bytes, sum(process.memory_info().rss for process in processes)
                )


def measure_compilation(make_rules, row_count):
    with PeakMemory() as peak:
        start = time.perf_counter()
        circuit = el.compile(make_rules(), cache=False)
        seconds = time.perf_counter() - start
        inputs = draw_probabilities(row_count, len(circuit.labels) + len(circuit.leaks))
        mostly_low = np.random.default_rng(0).beta(0.1, 5, inputs.shape)
        times = [
            measure_best_time(partial(circuit.correct, batch)) for batch in (inputs, mostly_low)
        ]
    check_marginals_against_the_total(circuit, inputs[:2])
    counts = (len(circuit.rules.relations), len(circuit.leaks), circuit.size)
    cells = [f"{count:,}" for count in counts]
    speeds = [f"{row_count / each:,.0f}" for each in times]
    return [*cells, f"{seconds:.2f}", f"{peak.bytes / 2**30:.1f}", *speeds]


def check_marginals_against_the_total(circuit, inputs):
    """No peer gets this far, but a marginal is the share of the total left by fixing its label."""
    fixed = inputs.copy()
    fixed[:, 3] = 1
    fractions = np.exp(circuit.log_probability(fixed) - circuit.log_probability(inputs))
    np.testing.assert_allclose(circuit.correct(inputs)[:, 3], fractions * inputs[:, 3], atol=1e-9)


def iterate_results():
    el.compile(el.implies("a", "b"), cache=False)  # start the child and load the libraries
    for name, support in MINED:
        labels = load_labels(name)

        def mine(labels=labels, support=support):
            return el.mine(labels, method="paper", min_exclusion_support=support)

        yield f"{name} ({support})", measure_compilation(mine, 4096)
    for name in ("cellcycle_FUN", "cellcycle_GO")[: 1 if "--skip-ontology" in sys.argv else 2]:
        rules = load_hierarchy_rules(name)
        yield name, measure_compilation(lambda rules=rules: rules, 1024)


if __name__ == "__main__":
    header = ["rules", "relations", "leaks", "SDD size", "seconds", "peak GB"]
    print_table([*header, "rows a second: uniform", "mostly low"], iterate_results())
