"""Rule sets of every kind, on which the backends must agree."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from threadpoolctl import threadpool_limits

import entail_logic as el
from entail_logic.weights.model import Calibration
from tests.inference.test_against_enumeration import make_satisfiable_rules
from tests.inference.test_fitted_weights import make_fitted_rules
from tests.worlds import list_valid_worlds

SCORES_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "scores"


def create_rules(seed):
    """Even seeds give hard and soft rules with leaks; odd ones adjust, calibrate and may mix."""
    rng = np.random.default_rng(seed)
    if seed % 2:
        rules = make_fitted_rules(rng)
        calibration = {
            label: Calibration(rng.uniform(0.3, 1.5), rng.normal()) for label in rules.labels[1:]
        }
        thresholds = {label: rng.uniform(0.1, 0.6) for label in rules.labels}
        rules = rules._replace_weights(calibration=calibration, thresholds=thresholds)
        return rules._replace_weights(circuit_reads_scores=seed % 4 == 1), rng
    rules = make_satisfiable_rules(rng)
    calibration = {
        name: values
        for name, values in rules.weights.calibration.items()
        if name in rules.labels and seed % 4
    }
    return rules._replace_weights(calibration=calibration), rng


def create_case(seed, row_count=9, unknown_fraction=0.5, device="cpu"):
    """Return rules, logits, and partly known labels that obey the rules."""
    rules, rng = create_rules(seed)
    worlds = list_valid_worlds(rules, False)[1]
    known = worlds[rng.integers(len(worlds), size=row_count)].astype(float)
    known[rng.random(known.shape) < unknown_fraction] = np.nan
    logits = rng.normal(0, 3, known.shape)
    return rules, torch.tensor(logits, device=device), torch.tensor(known, device=device)


def fit_with_user_rules():
    """Return a mixing fit under hard rules that need the ratio test, plus a user's soft rule."""
    rng, labels = np.random.default_rng(0), list("abcdef")
    rules = el.at_most(2, labels[:4]) + el.implies("e", "a") + el.at_least_one(["d", "f"])
    worlds = list_valid_worlds(rules.resolved(labels), False)[1]
    Y = pd.DataFrame(worlds[rng.integers(len(worlds), size=200)].astype(int), columns=labels)
    P = expit(2 * Y - 1 + rng.normal(0, 1, Y.shape))
    fitted = el.Corrector(rules, mine=False).fit(P, Y).rules_._replace_weights(mixture_weight=0.5)
    return fitted, fitted + el.exclusive(["a", "b"], strength=0.9999)


def create_large_tree(label_count=3000):
    labels = [f"L{index}" for index in range(label_count)]
    edges = [(labels[index], labels[(index - 1) // 6]) for index in range(1, label_count)]
    return el.hierarchy(edges), labels


def fit_real_scores(name):
    """Return a default fit, and logits that it has not seen."""
    if not SCORES_DIRECTORY.is_dir():
        pytest.skip("the models' scores are not in ../shared/scores")
    data = np.load(SCORES_DIRECTORY / f"{name}.npz")
    labels, edges = data["labels"].tolist(), list(map(tuple, data["hierarchy"].tolist()))
    P, Y = expit(data["logits_valid"].astype(float)), data["Y_valid"]
    corrector = el.Corrector(el.hierarchy(edges) if edges else None)
    with threadpool_limits(1):  # idle BLAS threads spin, and compete with the other test processes
        corrector.fit(pd.DataFrame(P, columns=labels), pd.DataFrame(Y, columns=labels))
    return corrector.rules_, data["logits_test"][:200].astype(float)
