"""Held-out scores of networks, encoders, linear and zero-shot models, and measures on them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import entail_logic as el
from benchmarks.rule_sets import DATA

SCORES_DIRECTORY = DATA.parent / "scores"
VALIDATION_FOLDS = 3


class Split(NamedTuple):
    """Scores and labels to fit on, and to measure on."""

    name: str
    hierarchy: el.Rules | None
    Y_train: pd.DataFrame
    P: pd.DataFrame
    Y: pd.DataFrame
    P_test: pd.DataFrame
    Y_test: pd.DataFrame


def list_split_names(substrings=()):
    stems = sorted(path.stem for path in SCORES_DIRECTORY.glob("*.npz"))
    return [name for name in stems if not substrings or any(part in name for part in substrings)]


def load_split(name):
    file = np.load(SCORES_DIRECTORY / f"{name}.npz")
    links = [tuple(map(str, pair)) for pair in file["hierarchy"]]

    def read_frame(key):
        cells = expit(file[key].astype(float)) if key.startswith("logits") else file[key]
        return pd.DataFrame(cells, columns=list(map(str, file["labels"])))

    keys = "Y_train", "logits_valid", "Y_valid", "logits_test", "Y_test"
    return Split(name, el.hierarchy(links) if links else None, *map(read_frame, keys))


def create_validation_splits(split):
    """Folds of the validation rows alone, for choosing defaults without the test rows."""
    fold = np.random.default_rng(0).permutation(len(split.P)) % VALIDATION_FOLDS
    for number in range(VALIDATION_FOLDS):
        rows = fold != number, fold == number
        P, Y, P_test, Y_test = (table[part] for part in rows for table in (split.P, split.Y))
        yield split._replace(P=P, Y=Y, P_test=P_test, Y_test=Y_test)


def compute_percent_change(after, before):
    return 100 * (after / before - 1)


def print_gains(title, table):
    """Zero-shot models gain so much that they would swamp the mean."""
    table = pd.DataFrame(table).T
    trained = table[~table.index.str.contains("zeroshot")]
    table.loc["mean of trained models"] = trained.mean()
    print(f"\n{title}\n{table.to_string(float_format='{:.2f}'.format)}", flush=True)
