"""The credal classifier's figures on public data, and how its prediction time grows.

Run as `python -m benchmarks.credal`.
"""

import time

import numpy as np

import entail_logic as el
from benchmarks.rule_sets import DATA, measure_best_time


def print_cross_validation() -> None:
    print("ten folds   determinacy  accuracy, decided  accuracy, undecided  seconds")
    for name in ("emotions", "scene", "slashdot"):
        data = el.load_dataset(sorted((DATA / name).glob("*.arff.gz"), reverse=True))
        X, Y, evaluate = data.X, data.Y, el.evaluate_credal  # loaded outside the timing
        start = time.perf_counter()
        determinacy, decided, undecided, _ = evaluate(X, Y).pooled
        seconds = time.perf_counter() - start
        print(f"{name:10}{determinacy:13.3f}{decided:19.3f}{undecided:21.3f}{seconds:9.2f}")


def measure_prediction_time(label_count: int, feature_count: int) -> float:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, feature_count))
    Y = X @ rng.normal(size=(feature_count, label_count)) / np.sqrt(feature_count) > rng.normal(
        size=(3000, label_count)
    )
    model = el.NaiveCredalClassifier(select_features=False).fit(X[:1000], Y[:1000])
    decisions, precise = model.predict_credal(X[1000:]), model.predict(X[1000:])
    assert ((decisions == -1) | (decisions == precise)).all()
    return measure_best_time(lambda: model.predict_credal(X[1000:]))


def print_scaling() -> None:
    print("\n2,000 rows: labels  features  seconds  times the first")
    baseline = None
    for label_count, feature_count in [(20, 200), (200, 200), (20, 2000)]:
        seconds = measure_prediction_time(label_count, feature_count)
        baseline = baseline or seconds
        print(f"{label_count:18}{feature_count:10}{seconds:9.3f}{seconds / baseline:17.1f}")


if __name__ == "__main__":
    print_cross_validation()
    print_scaling()
