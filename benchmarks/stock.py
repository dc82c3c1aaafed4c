"""Run stock ProbLog on written rule files, and report its time and its largest deviation.

python -m benchmarks.stock [--files NAME...] [--seconds N]

Each file of scores gives a fitted rule file and one that is mined from its labels alone.
"""

import argparse
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.score_files import list_split_names, load_split
from entail_logic.logic.relations import quote_name
from entail_logic.weights.model import Weights


def run_stock_problog(rules, timeout):
    """Return the command's elapsed seconds, and its largest deviation from this library."""
    with TemporaryDirectory() as directory:
        rules.save(path := Path(directory, "rules.pl"))
        command, start = [sys.executable, "-m", "problog", path, "-k", "sdd"], time.perf_counter()
        try:
            output = subprocess.check_output(command, text=True, timeout=timeout)
        except subprocess.SubprocessError:
            return np.nan, np.nan
    elapsed = time.perf_counter() - start
    expected = dict(line.strip().rsplit(":\t", 1) for line in output.splitlines())
    actual = el.compile(replace(rules, weights=Weights())).correct(dict(rules.metadata.example_row))
    deviations = (
        abs(float(expected[f"label({quote_name(label)})"]) - actual[label])
        for label in rules.labels
    )
    return elapsed, max(deviations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", default=())
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    warnings.simplefilter("ignore", el.EntailWarning)
    table = {}
    for split in map(load_split, list_split_names(options.files)):
        fitted = el.Corrector(split.hierarchy).fit(split.P, split.Y).rules_
        mined = el.mine(split.Y, rules=split.hierarchy)
        table[split.name] = [
            len(fitted.labels),
            *run_stock_problog(fitted, options.seconds),
            *run_stock_problog(mined, options.seconds),
        ]
    columns = ["labels", "fitted, s", "difference", "mined, s", "difference"]
    print(pd.DataFrame(table, columns).T.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
