"""`reconcile` on top-50 lists over 20,000 terms, beside pandas merely reading and writing them.

python -m benchmarks.long_form [LINES]

The first run has a tenth of the lines, to show how memory grows.
"""

import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.files import PANDAS, measure_cost
from benchmarks.rule_sets import print_table

TERMS, CHILDREN, TOP = 20_000, 6, 50
RECONCILE = [sys.executable, "-m", "entail_logic", "reconcile", "--rules", "tree.csv"]


def draw_top_lists(lines, rng):
    """Each id scores a run of neighbouring terms, so that they share some ancestors."""
    ids = lines // TOP
    terms = rng.integers(TERMS - TOP, size=ids)[:, None] + np.arange(TOP)
    return pd.DataFrame(
        {
            "id": pd.Categorical.from_codes(np.repeat(range(ids), TOP), create_names("item", ids)),
            "term": pd.Categorical.from_codes(terms.ravel(), create_names("T", TERMS)),
            "score": rng.random(ids * TOP).round(4),
        }
    )


def create_names(prefix, count):
    return [f"{prefix}:{number:07}" for number in range(count)]


def measure_runs(lines):
    rng, terms = np.random.default_rng(0), np.array(create_names("T", TERMS))
    tree = pd.DataFrame({"child": terms[1:], "parent": terms[np.arange(TERMS - 1) // CHILDREN]})
    el.write_table(tree, "tree.csv")
    el.write_table(draw_top_lists(TOP, rng), "in.csv")
    measure_cost(*RECONCILE, "in.csv")  # warms the caches
    for count, is_shuffled in ((lines // 10, False), (lines, False), (lines, True)):
        scores = draw_top_lists(count, rng)
        el.write_table(scores.sample(frac=1, random_state=0) if is_shuffled else scores, "in.csv")
        cost = measure_cost(*RECONCILE, "in.csv", "-o", "out.csv")
        pandas = measure_cost(sys.executable, "-c", PANDAS, "in.csv", "out.csv")
        yield f"{count:,}, shuffled" if is_shuffled else f"{count:,}", [str(cost), str(pandas)]


def main(lines=5_000_000):
    with TemporaryDirectory() as directory, chdir(directory):
        print_table(["lines", "`reconcile`", "pandas"], measure_runs(lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
