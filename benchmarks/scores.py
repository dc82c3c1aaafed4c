"""What `Corrector` gains on today's models, beside what a user would do instead.

python -m benchmarks.scores [PART...] [--files NAME...] [--validation] [--y-train] [--before PATH]

The parts are corrector (the default), baselines, unknown, neutral, edits and release, which fits
with the release that is checked out at PATH too. Figures are changes in percent.
--validation measures on folds of the validation rows, as the defaults were chosen.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

import entail_logic as el
from benchmarks.rule_sets import DATA
from benchmarks.score_files import (
    compute_percent_change,
    create_validation_splits,
    list_split_names,
    load_split,
    print_gains,
)
from entail_logic.analysis.metrics import log_loss, mean_average_precision

EDITS_PER_FILE = 20
STACKING_PRIOR_SCALES = (0.05, 0.15, 0.4, 1, 2.5, 6)


def compute_metrics(split, P):
    """Return the MAP, the micro AP and the log loss on the test rows."""
    Y, P = split.Y_test.to_numpy(), np.asarray(P)
    micro_ap = average_precision_score(Y.ravel(), P.ravel())
    return np.array([mean_average_precision(Y, P), micro_ap, log_loss(Y, P)])


def compute_micro_f1(Y, decisions):
    return f1_score(np.ravel(Y), np.ravel(decisions))


def to_logits(P):
    return logit(P.to_numpy().clip(1e-12, 1 - 1e-12))


def fit_ridge(predict_logits, backpropagate, shape, Y):
    """Minimize the log loss plus half the squared norm of weights of `shape`."""

    def compute_objective(flat_weights):
        logits = predict_logits(flat_weights.reshape(shape))
        loss = (np.logaddexp(0, logits) - Y * logits).sum() + flat_weights @ flat_weights / 2
        return loss, backpropagate(expit(logits) - Y).ravel() + flat_weights

    initial, options = np.zeros(np.prod(shape)), {"maxiter": 150, "ftol": 1e-6}
    solution = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", options=options)
    return solution.x.reshape(shape)


def predict_platt_logits(split):
    """Apply Platt scaling to each label, shrunk towards that of all labels together."""
    Y = split.Y.to_numpy()
    shared = LogisticRegression().fit(to_logits(split.P).reshape(-1, 1), Y.ravel())
    train_logits, test_logits = (
        shared.coef_[0, 0] * to_logits(P) + shared.intercept_[0] for P in (split.P, split.P_test)
    )
    means = np.average(train_logits, axis=0, weights=expit(train_logits) * expit(-train_logits))

    def apply_weights(weights, logits):
        return logits + 0.1 * weights[0] * (logits - means) + 0.5 * weights[1]

    def backpropagate(residuals):
        slope_gradient = 0.1 * (residuals * (train_logits - means)).sum(axis=0)
        return np.array([slope_gradient, 0.5 * residuals.sum(axis=0)])

    weights = fit_ridge(
        lambda weights: apply_weights(weights, train_logits), backpropagate, (2, Y.shape[1]), Y
    )
    return apply_weights(weights, test_logits)


def predict_with_stacking(split):
    """Map all scores and logits to each calibrated logit, with the prior tuned on a quarter."""

    def predict_at_scale(split, prior_scale):
        scores, train_count = pd.concat([split.P, split.P_test]), len(split.P)
        offsets = predict_platt_logits(split._replace(P_test=scores))
        logit_deviation = to_logits(split.P).std(axis=0).mean()
        X = np.hstack([to_logits(scores) / logit_deviation / 4, scores.to_numpy()])
        X = (prior_scale * (X - X[:train_count].mean(axis=0))).astype(np.float32)
        X = np.hstack([X, np.ones((len(X), 1), np.float32)])
        weights = fit_ridge(
            lambda weights: offsets[:train_count] + X[:train_count] @ weights.astype(np.float32),
            lambda residuals: X[:train_count].T @ residuals.astype(np.float32),
            (X.shape[1], split.Y.shape[1]),
            split.Y.to_numpy(),
        )
        return expit(offsets[train_count:] + X[train_count:] @ weights)

    is_test = np.arange(len(split.P)) % 4 == 0
    inner = split._replace(P=split.P[~is_test], Y=split.Y[~is_test], P_test=split.P[is_test])
    losses = {}
    for prior_scale in STACKING_PRIOR_SCALES:
        losses[prior_scale] = log_loss(split.Y[is_test], predict_at_scale(inner, prior_scale))
        if losses[prior_scale] > min(losses.values()):
            break
    return predict_at_scale(split, min(losses, key=losses.get))


def propagate_max_upward(split):
    scores = split.P_test.copy()
    for child, parent in split.hierarchy.entailments if split.hierarchy else ():
        scores[parent] = np.maximum(scores[parent], split.P_test[child])
    return scores


def tune_f1_threshold(split):
    P, Y = split.P.to_numpy().ravel(), split.Y.to_numpy().ravel()
    order = np.argsort(-P)
    return P[order[(Y[order].cumsum() / (np.arange(1, len(P) + 1) + Y.sum())).argmax()]]


def fit_corrector(split, options):
    Y_train = split.Y_train if options.y_train else None
    return el.Corrector(split.hierarchy).fit(split.P, split.Y, Y_train)


def measure_corrector(split, options):
    start = sum(os.times()[:4])  # includes the compiler's worker processes
    model = fit_corrector(split, options)
    seconds = sum(os.times()[:4]) - start
    Y = split.Y_test.to_numpy()
    metrics = compute_metrics(split, model.transform(split.P_test))
    gains = compute_percent_change(metrics, compute_metrics(split, split.P_test))
    tuned_f1 = compute_micro_f1(Y, split.P_test >= tune_f1_threshold(split))
    label_sets = model.circuit_.most_probable(split.P_test).to_numpy()
    return {
        **dict(zip(["MAP", "micro AP", "log loss"], gains, strict=True)),
        "to calibrated": compute_percent_change(
            metrics[2], log_loss(Y, expit(predict_platt_logits(split)))
        ),
        "F1 to tuned": compute_percent_change(
            compute_micro_f1(Y, model.predict(split.P_test)), tuned_f1
        ),
        "exact match %": 100 * (label_sets == Y).all(axis=1).mean(),
        "mixture weight": model.rules_.weights.mixture_weight,
        "hard": sum(rule.hard for rule in model.rules_.relations),
        "size": model.circuit_.size,
        "CPU s": seconds,
    }


def measure_baselines(split, options):
    predictions = {
        "calibration": expit(predict_platt_logits(split)),
        "stacking": predict_with_stacking(split),
        "maximum": propagate_max_upward(split),
    }
    results = {}
    for name, P in predictions.items():
        gains = compute_percent_change(
            compute_metrics(split, P), compute_metrics(split, split.P_test)
        )
        results |= {f"{name}: MAP": gains[0], f"{name}: log loss": gains[2]}
    return results


def measure_unknown_labels(split, options):
    """Fit with 30% of the validation labels unknown."""
    masked = split.Y.mask(np.random.default_rng(0).random(split.Y.shape) < 0.3)
    corrected = fit_corrector(split._replace(Y=masked), options).transform(split.P_test)
    return {
        "MAP": compute_percent_change(
            compute_metrics(split, corrected), compute_metrics(split, split.P_test)
        )[0]
    }


def measure_neutral_weights(split, options):
    """Correct with the rules that are mined from the training labels alone."""
    rules = el.mine(split.Y_train)
    loss = log_loss(split.Y_test, el.compile(rules).correct(split.P_test))
    raw_loss = log_loss(split.Y_test, split.P_test)
    return {"log loss": compute_percent_change(loss, raw_loss), "rules": len(rules.relations)}


def find_true_rules(split, stated_rules):
    """Return implications and exclusions that no row violates, other than `stated_rules`."""
    Y = pd.concat([split.Y_train, split.Y, split.Y_test])
    Y = Y.loc[:, Y.sum() >= 10]
    cooccurrences = Y.to_numpy(float).T @ Y.to_numpy(float)
    is_implied = cooccurrences == cooccurrences.diagonal()[:, None]
    np.fill_diagonal(is_implied, False)
    candidates = [el.implies(*Y.columns[pair]) for pair in np.argwhere(is_implied)[::-1][:2000]]
    pairs = np.random.default_rng(0).permutation(np.argwhere(np.triu(cooccurrences == 0)))[:50]
    candidates += [el.exclusive(list(Y.columns[pair])) for pair in pairs]
    identities = {rule.identity for rule in stated_rules}
    relations = (rules.relations[0] for rules in candidates)
    return [rule for rule in relations if rule.identity not in identities]


def measure_edits(split, options):
    """Delete, soften or add a true hard rule in the text, and compare its labels' loss with raw."""
    rules, rng = fit_corrector(split, options).rules_, np.random.default_rng(0)
    text = rules.text()
    line_by_rule = {
        rule: line
        for rule in rules.relations
        for line in (f"\n{rule}.", f"\n{rule}.".replace("implies(", "taxonomy_link(", 1))
        if rule.hard and line in text
    }
    stated_rules, new_rules = list(line_by_rule), find_true_rules(split, rules.relations)
    ratios = []
    for index in range(EDITS_PER_FILE if stated_rules or new_rules else 0):
        if new_rules and (index % 3 == 2 or not stated_rules):
            rule = new_rules[rng.integers(len(new_rules))]
            edited = f"{rule}.\n{text}"
        else:
            rule = stated_rules[rng.integers(len(stated_rules))]
            replacement = "\n%" if index % 3 == 0 else f"\n0.9::{rule}."
            edited = text.replace(line_by_rule[rule], replacement, 1)
        corrected, labels = el.compile(el.parse_rules(edited)).correct(split.P_test), [*rule.labels]
        Y = split.Y_test[labels]
        ratios.append(log_loss(Y, corrected[labels]) / log_loss(Y, split.P_test[labels]))
    ratios = pd.Series(ratios, dtype=float)
    return {"edits": len(ratios), "over 1.1": (ratios > 1.1).sum(), "worst": ratios.max()}


def compare_with_release(split, options):
    """Return the other release's results on the test rows, beside the current ones."""
    script = Path(__file__).with_name("before_fit.py")
    environment = os.environ | {"PYTHONPATH": options.before, "ENTAIL_LOGIC_DATA": str(DATA)}
    output = subprocess.check_output([sys.executable, script, split.name], env=environment)
    previous, current = json.loads(output), measure_corrector(split, options)
    results = {}
    for key, previous_value in previous.items():
        results |= {key: current[key], f"{key} before": previous_value}
    return results | {"times as fast": previous["CPU s"] / current["CPU s"]}


PARTS = {
    "corrector": measure_corrector,
    "baselines": measure_baselines,
    "unknown": measure_unknown_labels,
    "neutral": measure_neutral_weights,
    "edits": measure_edits,
    "release": compare_with_release,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["corrector"])
    parser.add_argument("--files", nargs="+", default=())
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--y-train", action="store_true", help="also pass the training labels")
    parser.add_argument("--before", type=os.path.abspath)
    options = parser.parse_args()
    warnings.simplefilter("ignore", el.EntailWarning)
    for part in options.parts:
        table = {}
        for split in map(load_split, list_split_names(options.files)):
            splits = create_validation_splits(split) if options.validation else [split]
            table[split.name] = pd.DataFrame([PARTS[part](fold, options) for fold in splits]).mean()
        print_gains(part, table)


if __name__ == "__main__":
    main()
