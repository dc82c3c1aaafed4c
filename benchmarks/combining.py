"""Several models in one fit, beside the best single model and simpler combinations.

python -m benchmarks.combining
"""

import resource
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import entail_logic as el
from benchmarks.rule_sets import DATA, print_table

SCORES, CATALOGUE = DATA.parent / "scores", DATA.parent / "real" / "dnb"
MODELS = {
    "reuters": ["encoder", "linear", "zeroshot"],
    "goemotions": ["encoder", "linear", "zeroshot"],
    "bibtex": ["network", "linear"],
}


def compute_map(targets, scores):
    has_positive = targets.any(axis=0)
    return average_precision_score(targets[:, has_positive], np.asarray(scores)[:, has_positive])


def fit_per_label(train_logits, targets, test_logits):
    """Fit a logistic regression for each label on its logits from all models."""
    scores = np.zeros(test_logits.shape[1:])
    for label, target in enumerate(targets.T):
        scores[:, label] = expit(test_logits[:, :, label]).mean(axis=0)
        if 0 < target.sum() < len(target):
            regression = LogisticRegression().fit(train_logits[:, :, label].T, target)
            scores[:, label] = regression.predict_proba(test_logits[:, :, label].T)[:, 1]
    return scores


def measure_dense(data_name, model_names):
    """Return each method's gain in MAP over the best single model's raw scores."""
    files = [np.load(SCORES / f"{data_name}-{model}.npz") for model in model_names]
    labels, links = files[0]["labels"].tolist(), files[0]["hierarchy"].tolist()
    logits = {x: np.array([f[f"logits_{x}"] for f in files], float) for x in ("valid", "test")}
    valid, test = (
        {
            name: pd.DataFrame(expit(z), columns=labels)
            for name, z in zip(model_names, logits[x], strict=True)
        }
        for x in logits
    )
    targets, test_targets = pd.DataFrame(files[0]["Y_valid"], columns=labels), files[0]["Y_test"]

    def fit_and_measure(train_scores, test_scores):
        corrector = el.Corrector(el.hierarchy(links) if links else None).fit(train_scores, targets)
        return compute_map(test_targets, corrector.transform(test_scores)[labels])

    results = [
        compute_map(test_targets, expit(logits["test"]).mean(axis=0)),
        compute_map(
            test_targets, fit_per_label(logits["valid"], targets.to_numpy(), logits["test"])
        ),
        max(fit_and_measure(valid[name], test[name]) for name in model_names),
        fit_and_measure(valid, test),
    ]
    return np.array(results) / max(compute_map(test_targets, each) for each in test.values()) - 1


def compute_f1_at_5(cells, truth, ids):
    """Compute the mean over the records `ids` of the F1 of their five best labels."""
    top = cells.sort_values("score", ascending=False).groupby("id").head(5)
    hits, predicted, true = (
        table.groupby("id").size().reindex(ids, fill_value=0)
        for table in (top.merge(truth), top, truth)
    )
    return (2 * hits / (predicted + true)).mean()


def measure_catalogue():
    """Fit on half of the records of a library catalogue, with four models' top lists."""

    def read_table(name, *columns):
        types = {"id": str, "label": str}
        return pd.read_csv(
            CATALOGUE / f"{name}.csv.gz", header=0, names=["id", "label", *columns], dtype=types
        )

    def select(ids):
        return {name: table[table["id"].isin(ids)] for name, table in models.items()}

    truth, models = read_table("labels"), {x: read_table(f"model_{x}", "score") for x in "abcd"}
    train_ids, test_ids = np.split(np.random.default_rng(0).permutation(np.unique(truth["id"])), 2)
    start = time.process_time()
    corrector = el.Corrector().fit(
        select(train_ids), truth.groupby("id")["label"].agg(set)[train_ids]
    )
    seconds, peak_gb = (
        time.process_time() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )

    wide = pd.concat(
        {x: table.set_index(["id", "label"])["score"] for x, table in models.items()}, axis=1
    )
    is_train = wide.index.get_level_values("id").isin(train_ids)
    targets = wide.index.isin(pd.MultiIndex.from_frame(truth))
    boosting = HistGradientBoostingClassifier(random_state=0).fit(wide[is_train], targets[is_train])
    candidates = {
        **{f"model {name}": table for name, table in models.items()},
        "sum of scores": wide.sum(axis=1).rename("score").reset_index(),
        "gradient boosting": wide.assign(score=boosting.predict_proba(wide)[:, 1]).reset_index(),
        "Corrector": corrector.transform(select(test_ids)).to_frame(),
    }
    rows = (
        (name, [f"{compute_f1_at_5(x, truth, test_ids):.3f}"]) for name, x in candidates.items()
    )
    print_table(["scores", "F1 at 5"], rows)
    print(f"The fit took {seconds:.0f} s of processor time, with a peak of {peak_gb:.1f} GB.\n")


def main():
    warnings.simplefilter("ignore", el.EntailWarning)
    measure_catalogue()
    gains = {name: measure_dense(name, models) for name, models in MODELS.items()}
    gains["mean"] = np.mean(list(gains.values()), axis=0)
    print_table(
        ["data", "mean of scores", "a regression for each label", "best fit on one", "fit on all"],
        ((name, [f"{gain:+.1%}" for gain in row]) for name, row in gains.items()),
    )


if __name__ == "__main__":
    main()
