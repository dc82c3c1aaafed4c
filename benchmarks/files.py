"""`correct` from CSV to CSV, beside pandas merely reading and writing the same file.

python -m benchmarks.files [ROWS]

The last run has ten times the rows, and at the default size needs 15 GB of temporary disk.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.rule_sets import draw_probabilities, load_labels
from entail_logic.tables.writer import write_table

CORRECT = [sys.executable, "-m", "entail_logic", "correct"]
PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2], index=False)"
# A child's peak memory starts from its parent's, so a small parent measures it.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
BLOCK_ROWS = 50_000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.megabytes:.0f} MB"


def measure_cost(*command):
    figures = subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, *command])
    return Cost(*map(float, figures.split()))


def mine_fifty_labels():
    return el.mine(load_labels("enron").iloc[:, :50], method="paper", min_exclusion_support=8)


def draw_scores(rules, rows):
    return pd.DataFrame(draw_probabilities(rows, len(rules.labels)), columns=list(rules.labels))


def write_repeated(block, rows, path):
    write_table(block, path)
    body = path.read_bytes().partition(b"\n")[2]
    with path.open("ab") as file:
        for _ in range(rows // len(block) - 1):
            file.write(body)


def main(rows=1_000_000):
    rules = mine_fifty_labels()
    circuit = el.compile(rules)
    exact = draw_scores(rules, BLOCK_ROWS)
    with TemporaryDirectory() as directory:
        source, output, rule_file = (
            Path(directory, name) for name in ("in.csv", "out.csv", "r.pl")
        )
        rules.save(rule_file)
        command = [*CORRECT, source, "--rules", rule_file, "-o", output]
        write_table(exact[:10], source)
        measure_cost(*command)  # warms the caches
        for digits, block in (("all", exact), ("four", exact.round(4))):
            write_repeated(block, rows, source)
            cost = measure_cost(*command)
            written = pd.read_csv(output, nrows=1000)
            np.testing.assert_allclose(written, circuit.correct(block[:1000]), rtol=1e-14)
            pandas = measure_cost(sys.executable, "-c", PANDAS, source, output)
            print(f"{rows:,} rows, {digits} digits ({source.stat().st_size / 1e6:,.0f} MB)")
            print(f"  correct: {cost}\n  pandas:  {pandas}")
            print(f"  {pandas.seconds / cost.seconds:.1f} times faster", flush=True)
        write_repeated(block, 10 * rows, source)
        print(f"{10 * rows:,} rows, {digits} digits\n  correct: {measure_cost(*command)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
