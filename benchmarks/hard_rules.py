"""Whether mined hard rules hold on other rows: python -m benchmarks.hard_rules

Each data set in ../shared/scores is mined on its validation rows, beside its hierarchy. The data
sets of ../shared/data that are not among them had no part in choosing the test, and are mined on
a fifth of their rows.
"""

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.rule_sets import DATA, load_labels, print_table
from entail_logic.data.labels import to_label_matrix
from entail_logic.fit.mine import mine_rules
from entail_logic.mining.options import MiningOptions

HELD_OUT = ("emotions", "imdb", "imageclef2011", "cellcycle_GO")


def iterate_data_sets():
    """The name, the rows to mine, the other rows, and the hierarchy's links."""
    paths = {path.name.split("-")[0]: path for path in sorted(DATA.parent.glob("scores/*.npz"))}
    for name, path in paths.items():
        file = np.load(path)
        test_labels = np.vstack([file["Y_train"], file["Y_test"]])
        frames = (pd.DataFrame(Y, columns=file["labels"]) for Y in (file["Y_valid"], test_labels))
        yield name, *frames, file["hierarchy"].tolist()
    for name in HELD_OUT:
        Y, path = load_labels(name).sample(frac=1, random_state=0), DATA / name / "hierarchy.tsv"
        links = [rule.labels for rule in el.load_rules(path).relations] if path.exists() else []
        yield f"{name} (held out)", Y[: len(Y) // 5], Y[len(Y) // 5 :], links


def mine_hard_rules(Y, user_rules=None):
    return mine_rules(Y, MiningOptions(), user_rules).rules


def iterate_results():
    for name, Y, test_labels, links in iterate_data_sets():
        user_rules = el.hierarchy(links) if links else None
        rules = [rule for rule in mine_hard_rules(Y, user_rules).relations if rule.mined]
        rows = to_label_matrix(test_labels)
        violated_count = sum(rows.find_violating_rows([rule]).any() for rule in rules)
        cells = [
            f"{len(Y):,}",
            str(len(rules)),
            str(violated_count),
            f"{rows.find_violating_rows(rules).mean():.2%}",
        ]
        expected_links = {
            (child, parent) for child, parent in links if test_labels[child].sum() >= 30
        }
        mined_links = (
            expected_links.intersection(mine_hard_rules(test_labels).entailments)
            if expected_links
            else ()
        )
        yield (
            name,
            [*cells, f"{len(mined_links)} of {len(expected_links)}" if expected_links else ""],
        )


if __name__ == "__main__":
    header = ["data", "rows mined", "hard rules", "broken", "other rows that break one"]
    print_table([*header, "links found from the other rows alone"], iterate_results())
