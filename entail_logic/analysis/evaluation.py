"""The result of `evaluate`: metrics by fold, their paired differences, and a verdict."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from entail_logic.weights.ops import FloatArray

# Keys of the methods. BR is binary relevance: each label is predicted independently.
RAW = "BR"
TUNED = "BR tuned"
PLATT = "BR platt"
PAPER = "paper"
CORRECTED = "calibrated"
METHOD_NAMES = {
    RAW: "raw scores",
    TUNED: "tuned thresholds",
    PLATT: "per-label calibration",
    PAPER: "the paper's method",
    CORRECTED: "corrected",
}
MIN_POSITIVE_ROWS = 20  # with fewer, one row can determine a label's average precision
_CONFIDENCE_LEVEL = 0.95
_MIN_RELATIVE_CHANGE = 0.005  # of the raw scores' metric; a smaller change is not significant
_MAX_PRINTED_LABELS = 10


class MetricInfo(NamedTuple):
    """How a metric is displayed and compared."""

    display_name: str
    sign: int  # 1 if higher is better, -1 if lower is better
    uses_decisions: bool = False


METRICS = {
    "map": MetricInfo("MAP", 1),
    "log_loss": MetricInfo("log loss", -1),
    "brier": MetricInfo("Brier score", -1),
    "f1": MetricInfo("micro F1", 1, uses_decisions=True),
    "macro_f1": MetricInfo("macro F1", 1, uses_decisions=True),
    "subset_accuracy": MetricInfo("exact match", 1, uses_decisions=True),
    "violations": MetricInfo("rule violations", -1, uses_decisions=True),
}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`: the gain of correction over the raw scores and simpler baselines.

    Printing it shows a report.

    Attributes
    ----------
    scores : pandas.DataFrame of shape (n_methods * n_folds, n_metrics)
        The metrics, indexed by method and fold.
    target : str
        The column of `scores` that the decisions maximize.
    precisions : pandas.DataFrame of shape (n_methods * n_folds, n_labels)
        Each label's average precision, with the index of `scores`.
    positives : pandas.Series of shape (n_labels,)
        Each label's number of positive rows.
    held_out : dict of str to ndarray of shape (n_rows, n_labels)
        Each method's out-of-fold probabilities.
    """

    scores: pd.DataFrame
    target: str
    precisions: pd.DataFrame
    positives: pd.Series
    held_out: dict[str, FloatArray] = field(default_factory=dict)

    @property
    def folds(self) -> int:
        """The number of folds."""
        return len(self.scores.index.unique("fold"))

    @property
    def deciding_metrics(self) -> list[str]:
        """The verdict's metrics: one for the ranking, the probabilities and the decisions."""
        return ["map", "log_loss", self.target]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """For each metric and method: `mean`, `std`, and the `change` from the raw scores.

        `low` and `high` are the change's 95% confidence interval, and `p_value` is its t-test's.
        """
        tables = {}
        for method in self.scores.index.unique("method"):
            values = self._get_fold_scores(method)
            moments = pd.DataFrame({"mean": values.mean(), "std": values.std()})
            tables[method] = moments.join(_compare_folds(values, self._get_fold_scores(RAW)))
        table = pd.concat(tables, names=["method", "metric"]).swaplevel()
        return table.reindex(list(METRICS), level="metric")

    @cached_property
    def over_baselines(self) -> pd.DataFrame:
        """For each metric: the best `baseline`, and the corrected scores' `change` from it."""
        baselines = {}
        for name, metric in METRICS.items():
            means = self.summary["mean"][name][[RAW, TUNED, PLATT]].fillna(0)
            baselines[name] = str((metric.sign * means).round(9).idxmax())
        baseline_scores = pd.DataFrame(
            {name: self._get_fold_scores(method)[name] for name, method in baselines.items()}
        )
        changes = _compare_folds(self._get_fold_scores(CORRECTED), baseline_scores)
        return pd.Series(baselines, name="baseline").rename_axis("metric").to_frame().join(changes)

    @cached_property
    def per_label(self) -> pd.DataFrame:
        """Each label's average precision by method, and the corrected scores' `change` from raw.

        `low` and `high` are the change's confidence interval, clipped to [-1, 1]. `too_few` marks
        the labels with fewer than 20 positive rows.
        """
        means = self.precisions.groupby(level="method", sort=False).mean().T
        corrected, raw = (pd.DataFrame(self.precisions.loc[method]) for method in (CORRECTED, RAW))
        changes = _compare_folds(corrected, raw).drop(columns="p_value").clip(-1, 1)
        table = self.positives.to_frame("positives").join(means.drop(columns=TUNED)).join(changes)
        table["too_few"] = self.positives < MIN_POSITIVE_ROWS
        table.attrs["for_spreadsheets"] = True  # `write_table` then escapes labels such as "=1+1"
        return table

    @property
    def verdict(self) -> str:
        """One sentence on whether to use the corrected scores."""
        gains, losses = self._list_significant_metrics(self.over_baselines)
        baselines = "per-label calibration and tuned thresholds"
        if gains and losses:
            return (
                f"Use the corrected scores only if {gains} matters more to you than {losses}: "
                f"they beat {baselines} on the first, and lose on the second."
            )
        if gains:
            return f"Use the corrected scores: they beat the raw scores, {baselines} on {gains}."
        if losses:
            return (
                "Do not use the corrected scores unless they must obey the rules: the raw scores, "
                f"calibrated or with tuned thresholds, do better on {losses}."
            )
        changes_from_raw = pd.DataFrame(self.summary.xs(CORRECTED, level="method"))
        gains, _ = self._list_significant_metrics(changes_from_raw)
        if gains:
            return (
                f"Use the corrected scores: they beat the raw scores on {gains}, though "
                f"{baselines} would do about as well."
            )
        return (
            "These rows show no clear gain or loss, so use the corrected scores only if they must "
            "obey the rules."
        )

    def classify_change(self, metric: str, difference: pd.Series) -> int:
        """Classify a change in a metric as a gain, a loss or not significant.

        Parameters
        ----------
        metric : str
            A column of `scores`.
        difference : pandas.Series
            A row of `summary`, `over_baselines` or `per_label`, with `change`, `low` and `high`.

        Returns
        -------
        int
            1 for a gain and -1 for a loss. 0 if the interval contains 0, or if the change is at
            most 0.5% of the raw scores' mean.
        """
        min_change = _MIN_RELATIVE_CHANGE * self.summary["mean"][metric, RAW] + 1e-6
        excludes_zero = difference["low"] > 0 or difference["high"] < 0
        if excludes_zero and abs(difference["change"]) > min_change:
            return METRICS[metric].sign * int(np.sign(difference["change"]))
        return 0

    def __repr__(self) -> str:
        lines = [
            f"Means of {self.folds} folds, and changes with their 95% intervals.",
            "",
            f"{'':39}{'mean':>7}  change from the raw scores",
        ]
        for name, metric in METRICS.items():
            for method, row in pd.DataFrame(self.summary.loc[name]).iterrows():
                if method == TUNED and not metric.uses_decisions:
                    continue  # the same as the raw scores
                heading = metric.display_name if method == RAW else ""
                line = f"{heading:17}{METHOD_NAMES[str(method)]:22}{row['mean']:7.4f}"
                lines.append(line if method == RAW else f"{line}  {_format_change(row)}")
        lines += ["", *self._format_labels(), "", "Corrected, against the best baseline:"]
        for name in self.deciding_metrics:
            row = self.over_baselines.T[name]
            baseline = METHOD_NAMES[row["baseline"]]
            lines.append(f"{METRICS[name].display_name:17}{_format_change(row)}  over {baseline}")
        return "\n".join([*lines, "", self.verdict])

    def _get_fold_scores(self, method: str) -> pd.DataFrame:
        return pd.DataFrame(self.scores.loc[method])

    def _list_significant_metrics(self, changes: pd.DataFrame) -> tuple[str, str]:
        """Return the deciding metrics with a significant gain, and with a loss, as phrases."""
        names: dict[int, list[str]] = {1: [], 0: [], -1: []}
        for name in self.deciding_metrics:
            names[self.classify_change(name, changes.T[name])].append(METRICS[name].display_name)
        return _join_words(names[1]), _join_words(names[-1])

    def _format_labels(self) -> list[str]:
        too_few = self.per_label["too_few"]
        table = self.per_label[~too_few].sort_values("change", ascending=False, kind="stable")
        table = table[["positives", RAW, CORRECTED, "change", "low", "high"]]
        table = table.rename(columns={RAW: "raw", CORRECTED: "corrected"})
        lines = ["Average precision by label:"]
        if len(table):
            lines.append(
                table.to_string(float_format="{:.3f}".format, max_rows=_MAX_PRINTED_LABELS)
            )
        if too_few.any():
            lines.append(
                f"Too few to judge, under {MIN_POSITIVE_ROWS} true rows: {too_few.sum():,} labels."
            )
        return lines


def _compare_folds(values: pd.DataFrame, baseline: pd.DataFrame) -> pd.DataFrame:
    """Return each column's mean change over the folds, with a paired t-test and its interval.

    Folds share training rows, so the variance has Nadeau and Bengio's correction.
    """
    changes = values - baseline
    mean_change, fold_counts = changes.mean(), changes.count()
    standard_error = np.sqrt(changes.var() * (1 / fold_counts + 1 / (len(baseline) - 1)))
    margin = standard_error * stdtrit(fold_counts - 1, (1 + _CONFIDENCE_LEVEL) / 2)
    t_statistic = (mean_change.abs() / standard_error).mask(mean_change == 0, 0)
    return pd.DataFrame(
        {
            "change": mean_change,
            "low": mean_change - margin,
            "high": mean_change + margin,
            "p_value": 2 * stdtr(fold_counts - 1, -t_statistic),
        }
    )


def _format_change(row: pd.Series) -> str:
    return "{change:+z.4f} [{low:+z.4f}, {high:+z.4f}]".format_map(row)


def _join_words(words: list[str]) -> str:
    """Return "a, b and c", or an empty string for no words."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"
