"""Fit with another release, which must come first on the path. `benchmarks.scores` runs this.

It takes the name of a score file, and prints that release's figures as JSON.
"""

import json
import os
import sys

from score_files import (
    compute_percent_change,
    load_split,
)  # beside this script: that release has no such module
from sklearn.metrics import average_precision_score

import entail_logic as el


def main(name):
    split = load_split(name)
    start = sum(os.times()[:4])
    model = el.Corrector(split.hierarchy).fit(split.P, split.Y)
    seconds = sum(os.times()[:4]) - start
    positive_labels = split.Y_test.columns[split.Y_test.any()]
    precisions = (
        average_precision_score(split.Y_test[positive_labels], P[positive_labels])
        for P in (model.transform(split.P_test), split.P_test)
    )
    exact_match = (model.predict(split.P_test) == split.Y_test).all(axis=1).mean()
    print(
        json.dumps(
            {
                "MAP": compute_percent_change(*precisions),
                "exact match %": 100 * exact_match,
                "CPU s": seconds,
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
