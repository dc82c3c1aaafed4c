"""The experiments of "Discovering and Exploiting Entailment Relationships in Multi-Label Learning".

python -m benchmarks.paper [--sets NAME...]

Prints Tables 3 and 10 to 12 as Markdown, beside the published figures.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import wilcoxon

import entail_logic as el
from benchmarks.paper_forests import FOLD_COUNT, create_folds, predict_with_forests
from benchmarks.rule_sets import DATA
from entail_logic.analysis.metrics import mean_average_precision


class Run(NamedTuple):
    """A row of the paper's tables. The published figures are None where it has none."""

    table: int
    dataset_name: str
    support: int
    baseline_map: float
    gain: float | None
    rule_count: float | None = None


KINDS = {10: ["implies"], 11: ["exclusive"], 12: ["implies", "exclusive"]}
TITLES = {10: "implications", 11: "exclusions", 12: "both kinds of rule"}
RUNS = [
    Run(10, "bibtex", 2, 0.2152, 0.279, 11),
    Run(10, "enron", 2, 0.2810, 0.391, 3.8),
    Run(10, "medical", 2, 0.5997, 2.284, 6.3),
    Run(10, "yeast", 2, 0.4545, 1.584, 3),
    Run(11, "bibtex", 128, 0.2152, -1.626, 76.2),
    Run(11, "emotions", 2, 0.7163, 1.424, 1.1),
    Run(11, "enron", 8, 0.2810, -8.434, 480.7),
    Run(11, "imdb", 2, 0.0900, 4.222, 21.6),
    Run(11, "medical", 16, 0.5997, 3.769, 30.7),
    Run(11, "scene", 2, 0.8139, 3.023, 4),
    Run(11, "slashdot", 2, 0.3982, 11.803, 23.2),
    Run(11, "tmc2007", 2, 0.3276, 6.044, 7.5),
    Run(11, "yeast", 2, 0.4545, 1.760, 2.3),
    Run(11, "bibtex", 256, 0.2152, 0.604, 2.8),
    Run(11, "enron", 32, 0.2810, 0.214, 22.2),
    Run(12, "bibtex", 128, 0.2152, None),
    Run(12, "enron", 8, 0.2810, 0.214),
    Run(12, "medical", 16, 0.5997, 4.436),
    Run(12, "yeast", 2, 0.4545, 2.904),
    Run(12, "bibtex", 256, 0.2152, None),
]
# Table 3: the exclusion support, and the mean numbers of implications and of exclusive sets.
PUBLISHED_COUNTS = {
    "emotions": (2, 0, 1.1),
    "scene": (2, 0, 4),
    "yeast": (2, 3, 2.3),
    "medical": (16, 6.3, 30.7),
    "enron": (8, 13, 480.7),
    "slashdot": (2, 0, 23.2),
    "imageclef2011": (32, 27.9, 325.4),
    "bibtex": (128, 11, 76.2),
    "tmc2007": (2, 0, 7.5),
    "imdb": (2, 0, 21.6),
}
HEADLINE_DATASETS = ["emotions", "scene", "yeast", "medical", "enron", "slashdot"]


def mine_paper_rules(labels, kinds, support):
    return el.mine(labels, method="paper", kinds=kinds, min_exclusion_support=support)


def count_rules(name, labels):
    """Return the data set's row of Table 3."""
    support, implications, sets = PUBLISHED_COUNTS[name]
    mined = [
        mine_paper_rules(labels.take(train), KINDS[12], support)
        for train, _ in create_folds(len(labels.index))
    ]
    return {
        "data": name,
        "labels": len(labels.names),
        "rows": len(labels.index),
        "exclusion support": support,
        "implications": format_mean_and_deviation([len(rules.entailments) for rules in mined], 1),
        "implications, published": implications,
        "exclusive sets": format_mean_and_deviation([len(rules.exclusions) for rules in mined], 1),
        "sets, published": sets,
    }


def evaluate_fold(name, dataset, fold):
    """Yield every run's MAP on one fold. The runs share their label and leak models."""
    labels = dataset.label_matrix
    train, test = create_folds(len(labels.index))[fold]
    runs = [run for run in RUNS if run.dataset_name == name]
    mined = {
        run: mine_paper_rules(labels.take(train), KINDS[run.table], run.support) for run in runs
    }
    leaks = {leak: None for rules in mined.values() for leak in rules.leaks}
    P = predict_with_forests(name, fold, dataset.X, labels, leaks)
    truth, names = labels.matrix[test].toarray(), list(labels.names)
    before = mean_average_precision(truth, P[names])
    for run, rules in mined.items():
        circuit = el.compile(rules)
        corrected = circuit.correct(P[circuit.labels + circuit.leaks])
        rule_count = len(rules.entailments) + len(rules.exclusions)
        yield run, (before, mean_average_precision(truth, corrected[names]), rule_count)


def compute_gain(scores):
    before, after, _ = np.mean(scores, axis=0)
    return 100 * (after / before - 1)


def format_mean_and_deviation(values, digits):
    return f"{np.mean(values):.{digits}f} ± {np.std(values):.{digits}f}"


def format_result_row(run, scores):
    before, after, rule_count = np.transpose(scores)
    return {
        "data": run.dataset_name,
        "support": run.support,
        "rules": f"{rule_count.mean():.1f}",
        "rules, published": "" if run.rule_count is None else run.rule_count,
        "BR": format_mean_and_deviation(before, 4),
        "BR, published": f"{run.baseline_map:.4f}",
        "corrected": format_mean_and_deviation(after, 4),
        "gain %": f"{compute_gain(scores):.2f}",
        "gain %, published": "none" if run.gain is None else f"{run.gain:.2f}",
    }


def print_markdown_table(title, rows):
    table = pd.DataFrame(rows).astype(str)
    table = table.loc[:, table.ne("").any()]
    print(f"\n## {title}\n")
    for cells in [table.columns, ["---"] * table.shape[1], *table.to_numpy()]:
        print(f"| {' | '.join(cells)} |")


def print_results(table, scores):
    runs = [run for run in RUNS if run.table == table and run in scores]
    print_markdown_table(
        f"Table {table}: {TITLES[table]}", [format_result_row(run, scores[run]) for run in runs]
    )
    lowest_support_runs = {run.dataset_name: run for run in reversed(runs)}.values()
    changes = [np.diff(np.mean(scores[run], axis=0))[0] for run in lowest_support_runs]
    if len(changes) > 1:
        print(f"\nWilcoxon over {len(changes)} sets: p = {wilcoxon(changes).pvalue:.4f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="+", choices=PUBLISHED_COUNTS, default=list(PUBLISHED_COUNTS)
    )
    arguments = parser.parse_args()

    counts, scores = [], {}
    for name in arguments.sets:
        print(name, file=sys.stderr)
        dataset = el.load_dataset(sorted((DATA / name).glob("*.arff.gz")))
        counts.append(count_rules(name, dataset.label_matrix))
        if any(run.dataset_name == name for run in RUNS):  # imageclef2011 comes without features
            for fold in range(FOLD_COUNT):
                for run, score in evaluate_fold(name, dataset, fold):
                    scores.setdefault(run, []).append(score)

    print_markdown_table("Table 3: rules rule_count in a training fold", counts)
    for table in TITLES:
        print_results(table, scores)
    final_runs = {
        run.dataset_name: run
        for run in RUNS
        if run in scores and run.dataset_name in HEADLINE_DATASETS
    }
    if len(final_runs) == len(HEADLINE_DATASETS):
        measured = np.mean([compute_gain(scores[run]) for run in final_runs.values()])
        published = np.mean([run.gain for run in final_runs.values()])
        names = ", ".join(HEADLINE_DATASETS)
        print(f"\nMean gain on {names}: {measured:.1f}% (published: {published:.1f}%).")


if __name__ == "__main__":
    main()
