"""The fraction of injected label errors that `audit` finds, and the value of one confirmed label.

python -m benchmarks.audit [--seeds N] [--folds] [cells] [confirm] [rules]
"""

import argparse
import time
import warnings
from functools import cache

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.rule_sets import load_labels, print_table
from benchmarks.score_files import load_split

SCORE_FILES = [
    "reuters-linear",
    "goemotions-linear",
    "imclef07a-network",
    "bibtex-network",
    "tmc2007-network",
]
FLIPPED_ROW_FRACTION = 0.05
REMOVED_HEAD_FRACTION = 0.02
TOP_ROW_COUNT = 50


@cache
def fit_score_file(name):
    """Return the data of a score file, and a corrector fitted on its validation rows."""
    data = load_split(name)
    return data, el.Corrector(data.hierarchy).fit(data.P, data.Y)


def flip_cells(Y, seed):
    """Flip one cell in 5% of the rows, alternately adding and removing a label."""
    rng, cells = np.random.default_rng(seed), Y.to_numpy(int, copy=True)
    row_count = round(FLIPPED_ROW_FRACTION * len(Y))
    rows = rng.choice(np.flatnonzero(cells.any(axis=1)), row_count, replace=False)
    for index, row in enumerate(rows):
        cells[row, rng.choice(np.flatnonzero(cells[row] == index % 2))] ^= 1
    return pd.DataFrame(cells, Y.index, Y.columns)


def remove_heads(Y, seed):
    """Remove the head from 2% of each implication's rows. Return the labels and the changed ids."""
    rng, corrupted = np.random.default_rng(seed), Y.copy()
    for antecedent, head in sorted(el.mine(Y, method="paper", kinds="implies").entailments):
        row_ids = Y.index[Y[antecedent] == 1]
        count = max(1, round(REMOVED_HEAD_FRACTION * len(row_ids)))
        corrupted.loc[rng.choice(row_ids, count, replace=False), head] = 0
    return corrupted, set(Y.index[(corrupted != Y).any(axis=1)])


def rank_with_cleanlab(Y, P):
    """Rank the cells that confident learning flags first, and each group by its quality score."""
    from cleanlab.multilabel_classification.filter import find_multilabel_issues_per_class
    from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class

    tags, P = [np.flatnonzero(row).tolist() for row in Y.to_numpy()], P.to_numpy()
    is_flagged = find_multilabel_issues_per_class(tags, P, n_jobs=1)
    return is_flagged - get_label_quality_scores_per_class(tags, P) / 2


def rank_with_audit(Y, rules, P):
    cells, ranks = el.audit(Y, rules, P), np.zeros(Y.shape)
    ranks[cells["row"], Y.columns.get_indexer(cells["label"])] = np.arange(len(cells), 0, -1)
    return ranks


def benchmark_cells(arguments):
    """Print the precision at k of each ranking, where k is the number of flipped cells."""
    precisions, max_seconds = {}, 0.0
    for name in SCORE_FILES:
        data, corrector = fit_score_file(name)
        P, runs = data.P_test, []
        for seed in range(arguments.seeds):
            Y, start = flip_cells(data.Y_test, seed), time.process_time()
            rankings = {"`audit`": rank_with_audit(Y, corrector.rules_, P)}
            max_seconds = max(max_seconds, time.process_time() - start)
            if arguments.folds:
                rankings["`audit`, fitting its own"] = rank_with_audit(Y, data.hierarchy, P)
            rankings["Label less score"] = (Y - P).abs().to_numpy()
            rankings["cleanlab"] = rank_with_cleanlab(Y, P)
            is_flipped = (data.Y_test != Y).to_numpy().ravel()
            runs.append(
                {
                    method: is_flipped[np.argsort(-ranks.ravel())[: is_flipped.sum()]].mean()
                    for method, ranks in rankings.items()
                }
            )
        precisions[name] = pd.DataFrame(runs).mean()
    precisions["Mean"] = means = pd.DataFrame(precisions).mean(axis=1)
    rows = ((name, [f"{value:.2f}" for value in values]) for name, values in precisions.items())
    print_table(["Scores", *means.index], rows)
    ratio = means["`audit`"] / means["Label less score"]
    print(f"\n{ratio:.2f} times the disagreement. Slowest audit: {max_seconds:.2f} s.")


def benchmark_confirmation(_):
    """Print the decision errors per 100 rows after confirming each row's least certain label."""

    def measure_error_rates(name):
        data, corrector = fit_score_file(name)
        P, Y = data.P_test, data.Y_test
        targets, decisions = Y.to_numpy(), corrector.predict(P).to_numpy()
        margins = (corrector.transform(P) - 0.5).abs().to_numpy()
        is_confirmed = np.eye(Y.shape[1], dtype=bool)[margins.argmin(axis=1)]
        overwritten = np.where(is_confirmed, targets, decisions)
        conditioned = corrector.predict(P, given=Y.where(is_confirmed)).to_numpy()
        error_counts = [(each != targets).sum() for each in (decisions, overwritten, conditioned)]
        return [f"{100 * count / len(Y):.1f}" for count in error_counts]

    header = ["Scores", "None confirmed", "One overwritten", "One given"]
    print_table(header, ((name, measure_error_rates(name)) for name in SCORE_FILES))


def benchmark_rules(arguments):
    """Print how many rows that lost an implied label are found without probabilities."""

    def measure_detection(name):
        clean, runs = load_labels(name), []
        for seed in range(arguments.seeds):
            Y, corrupted_ids = remove_heads(clean, seed)
            listed_ids = el.audit(Y)["row"]
            is_hit = listed_ids.drop_duplicates().isin(corrupted_ids)
            recall, precision = is_hit.sum() / len(corrupted_ids), is_hit[:TOP_ROW_COUNT].mean()
            runs.append([len(corrupted_ids), len(listed_ids), recall, precision])
        return "{:.0f} {:.0f} {:.0%} {:.0%}".format(*np.mean(runs, axis=0)).split()

    header = ["Data", "Rows damaged", "Lines", "Damaged rows found"]
    header.append(f"Precision in the top {TOP_ROW_COUNT}")
    print_table(header, ((name, measure_detection(name)) for name in ("imageclef2011", "yeast")))


def main():
    parts = {"cells": benchmark_cells, "confirm": benchmark_confirmation, "rules": benchmark_rules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folds", action="store_true", help="Also audit without fitted rules.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # cleanlab warns about every rare label
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
