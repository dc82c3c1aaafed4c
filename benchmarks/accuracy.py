"""What the default method gains over binary relevance (BR).

python -m benchmarks.accuracy [PART...] [--sets NAME...] [--folds N] [--seed N]

The parts are gain, validation and independent; the default is all. The first run
trains the base models, which takes about half an hour, and caches their probabilities.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import entail_logic as el
from benchmarks.accuracy_models import BASE_MODELS, FOLD_COUNT, predict_leaks, score_fold
from entail_logic.analysis.metrics import log_loss, mean_average_precision
from entail_logic.estimators.base_models import get_label_targets
from entail_logic.fit.driver import FitOptions, fit_rules
from entail_logic.fit.mine import mine_rules
from entail_logic.mining.options import MiningOptions

TUNING_SETS = ["emotions", "scene", "yeast", "medical", "enron", "slashdot"]
VALIDATION_ROWS = 200


def predict_with_classifier(fold):
    """Reproduce `EntailClassifier` from the cached probabilities of its base models."""
    rules = mine_rules(fold.labels, MiningOptions()).rules
    held_out, test = predict_leaks(fold, rules.active_leaks)
    fitted = fit_rules(
        rules, fold.held_out.join(held_out), fold.labels, FitOptions(MiningOptions())
    ).rules
    return el.compile(fitted).correct(fold.test.join(test))[fold.test.columns]


def predict_with_corrector(fold, row_count=None):
    rows = np.sort(
        np.random.default_rng(fold.fold_index).permutation(len(fold.held_out))[:row_count]
    )
    labels = fold.labels.take(rows)
    corrector = el.Corrector().fit(fold.held_out.iloc[rows].set_axis(labels.index), labels)
    return corrector.transform(fold.test)


def predict_with_platt_scaling(fold):
    """Calibrate each label alone, on the same held-out rows and with the forests' floor."""
    floor = 0.005 if fold.base == "forest" else 1e-6
    held_out_logits, test_logits = (
        logit(table.clip(floor, 1 - floor)) for table in (fold.held_out, fold.test)
    )
    calibrated = fold.test.copy()
    for label, targets in get_label_targets(fold.labels).items():
        if targets.any() and not targets.all():
            model = LogisticRegression().fit(held_out_logits[[label]], targets)
            calibrated[label] = model.predict_proba(test_logits[[label]])[:, 1]
    return calibrated


def compute_map_gain(folds, predictions):
    """Return the gain in mean MAP, in percent, and its standard error over the folds."""
    before = np.array([mean_average_precision(fold.test_labels, fold.test) for fold in folds])
    after = np.array(
        [
            mean_average_precision(fold.test_labels, P)
            for fold, P in zip(folds, predictions, strict=True)
        ]
    )
    changes = 100 * (after - before) / before.mean()
    return changes.mean(), pd.Series(changes).sem()


def compute_mean_log_loss(folds, predictions):
    return np.mean(
        [log_loss(fold.test_labels, P) for fold, P in zip(folds, predictions, strict=True)]
    )


def print_results(title, rows):
    table = pd.DataFrame(rows).T
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format)}")
    for column in table.filter(like="gain"):
        print(f"mean {column}: {table[column].mean():.2f}", flush=True)


def score_folds(name, base, options):
    return [score_fold(name, base, index, options.seed) for index in range(options.folds)]


def measure_gain(options):
    for base in options.bases:
        rows = {}
        for name in options.sets:
            folds = score_folds(name, base, options)
            corrected = list(map(predict_with_classifier, folds))
            mean, error = compute_map_gain(folds, corrected)
            rows[name] = {
                "BR MAP": np.mean([mean_average_precision(f.test_labels, f.test) for f in folds]),
                "gain %": mean,
                "±": error,
                "Corrector gain %": compute_map_gain(folds, map(predict_with_corrector, folds))[0],
                "BR log loss": compute_mean_log_loss(folds, [fold.test for fold in folds]),
                "Platt": compute_mean_log_loss(folds, map(predict_with_platt_scaling, folds)),
                "default": compute_mean_log_loss(folds, corrected),
            }
        print_results(f"EntailClassifier around {base}", rows)


def measure_small_sample_gain(options):
    for base in options.bases:
        rows = {}
        for name in options.sets:
            folds = score_folds(name, base, options)
            corrected = [predict_with_corrector(fold, VALIDATION_ROWS) for fold in folds]
            mean, error = compute_map_gain(folds, corrected)
            rows[name] = {
                "gain %": mean,
                "±": error,
                "BR log loss": compute_mean_log_loss(folds, [fold.test for fold in folds]),
                "corrected": compute_mean_log_loss(folds, corrected),
            }
        print_results(f"Corrector on {VALIDATION_ROWS} rows of {base}", rows)


def measure_false_discoveries(options, seed_count=100):
    empty_count = 0
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        Y = rng.random((1000, 20)) < rng.uniform(0.02, 0.5, 20)
        P = expit(2 * Y - 2 + rng.normal(size=Y.shape))
        empty_count += not el.Corrector().fit(P, Y).rules_.relations
    print(f"\nOn independent labels, {empty_count} of {seed_count} seeds keep no rule.")


def main():
    parts = {
        "gain": measure_gain,
        "validation": measure_small_sample_gain,
        "independent": measure_false_discoveries,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--sets", nargs="+", default=TUNING_SETS)
    parser.add_argument("--bases", nargs="+", default=list(BASE_MODELS), choices=BASE_MODELS)
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help="how many of the five to run")
    parser.add_argument("--seed", type=int, default=0, help="of the folds")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # emotions' features are not scaled
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
