"""`report`: one HTML page with the rules and their effect on a model's probabilities."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from html import escape
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from entail_logic import __version__
from entail_logic.analysis import metrics
from entail_logic.analysis.evaluate import (
    FittedFold,
    NamedScores,
    cross_validate,
    drop_mined_rules,
    is_mined_from,
    round_scores,
    select_measured_labels,
    to_dense_columns,
    validate_single_model,
)
from entail_logic.analysis.evaluation import (
    CORRECTED,
    METHOD_NAMES,
    METRICS,
    MIN_POSITIVE_ROWS,
    PLATT,
    RAW,
    TUNED,
    Evaluation,
)
from entail_logic.analysis.explain import explain_row
from entail_logic.analysis.explanation import OTHER_LABELS, Cause, Explanation
from entail_logic.analysis.plots import TEMPLATES, Picture, plot_calibration, plot_gains
from entail_logic.analysis.rule_graph import (
    GraphSection,
    build_sections,
    describe_rule,
    render_sections,
)
from entail_logic.data.folds import find_duplicate_groups
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.estimators.corrector import Corrector
from entail_logic.estimators.inputs import read_labels_and_rules, read_scored_rows
from entail_logic.fit.mine import mine
from entail_logic.inference.circuit import Circuit, get_pipeline
from entail_logic.inference.pipeline import Pipeline
from entail_logic.logic.cardinality import CardinalityWeights, merge_cardinality_rules
from entail_logic.logic.relations import Relation
from entail_logic.rules.loader import RuleSource, has_only_taxonomies, to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, ParameterError, format_count
from entail_logic.utils.files import FilePath, write_atomically
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit
from entail_logic.weights.ops import IndexArray

_MAX_CHANGES = 20
_MIN_CHANGE = 0.01
_METRIC_DESCRIPTIONS = {
    "map": "How well each label's true rows are ranked first. Higher is better.",
    "log_loss": "How far the probabilities are from the truth. Lower is better.",
    "f1": "How right the yes-or-no decisions are, over all cells. Higher is better.",
    "macro_f1": "How right each label's decisions are, on average. Higher is better.",
    "subset_accuracy": "The share of rows with every decision right. Higher is better.",
    "violations": "The share of rows whose decisions break a hard rule. Lower is better.",
}


@dataclass(frozen=True)
class Report:
    """The result of `report`: a self-contained web page, which a notebook displays.

    Attributes
    ----------
    html : str
        The page's source. It loads nothing from the network.
    pictures : dict of str to Picture
        "graph" and, if the report has probabilities, "gain" and "calibration".
    """

    html: str = field(repr=False)
    pictures: dict[str, Picture]

    def save(self, path: FilePath) -> None:
        """Write the page to a file.

        Parameters
        ----------
        path : str or path-like
            The `.html` file to create or replace.

        Raises
        ------
        EntailError
            If the file cannot be written.
        """
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0"'
        return f'<iframe {attributes} srcdoc="{escape(self.html)}"></iframe>'


@apply_thread_limit
def report(
    rules: RuleSource | Iterable[RuleSource] | None = None,
    Y: Any = None,
    probabilities: Any = None,
    *,
    title: str = "Label rules",
    Y_train: Any = None,
    metric: str = "f1",
    check_scores: bool = True,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Report:
    """Show rules as a graph and a table and, with probabilities, what correction gains.

    Parameters
    ----------
    rules : Rules, path or list of those, optional
        The rules to show. By default they are mined from `Y`.
    Y : table or array-like of shape (n_rows, n_labels), or list of sets, optional
        The true labels. NaN is an unknown label.
    probabilities : table, array or sparse matrix of shape (n_rows, n_labels), optional
        A model's uncorrected scores for the rows of `Y`, held out from its training.
    title : str, default="Label rules"
        The page's heading.
    Y_train : table or array-like of shape (n_other_rows, n_labels), optional
        With `probabilities`, labels of rows that have no scores. They are used for mining only.
    metric : {"f1", "macro_f1", "exact"}, default="f1"
        The metric that decisions maximize.
    check_scores : bool, default=True
        Whether to reject `probabilities` that do not predict `Y`.
    limits : Limits, optional
        Resource limits for compiling the rules.
    threads : int, optional
        The maximum number of threads. The default is all cores.

    Returns
    -------
    Report
        The page and its pictures.

    Raises
    ------
    EntailError
        If both `rules` and `Y` are missing, or `probabilities` do not match `Y`.

    Examples
    --------
    >>> list(report("rules/toy.pl").pictures)
    ['graph']
    """
    if Y is None and probabilities is not None:
        raise ParameterError("probabilities= are scored against true labels. Pass the labels too.")
    if Y is None and rules is None:
        raise EntailError("There is nothing to report on. Pass rules, labels or both.")
    labels, effect = None, None
    with progress.track_task("Making the report"):
        if probabilities is not None:
            effect = _measure_effect(rules, Y, probabilities, Y_train, metric, check_scores, limits)
            labels, shown_rules = effect.labels, effect.circuit.rules
        elif Y is not None:
            labels, shown_rules = read_labels_and_rules(Y, rules)
            if rules is None:
                shown_rules = mine(labels, limits=limits)
        else:
            shown_rules = to_rules(rules).resolved()
        sections = build_sections(shown_rules)
        html = _render_page(title, shown_rules, labels, effect, sections)
    return Report(html, {"graph": render_sections(sections), **(effect.pictures if effect else {})})


class _MetricCard(NamedTuple):
    """One metric: each method's mean, and the corrected scores' change from each baseline."""

    metric: str
    heading: str
    description: str
    means: dict[str, float]
    changes: dict[str, pd.Series]


class _MainCause(NamedTuple):
    """One part of an explanation."""

    contribution: float
    kind: str  # "calibration", "label", "other_labels", "fitted_weight" or "rule"
    subject: Cause | str = None  # the rule, the leak or the other label


class _CellChange(NamedTuple):
    """The change in one label's probability in one row."""

    row_id: object
    target: float
    explanation: Explanation
    causes: list[_MainCause]


@dataclass(frozen=True, eq=False)
class _CorrectionEffect:
    """The data of the page's sections on a model's scores."""

    circuit: Circuit
    scores: NamedScores
    labels: LabelMatrix
    evaluation: Evaluation
    is_refitted: bool  # whether each fold had its own fit
    duplicate_count: int  # the rows that repeat another row's scores and labels

    @cached_property
    def pictures(self) -> dict[str, Picture]:
        return {
            "gain": plot_gains(self.evaluation),
            "calibration": plot_calibration(self.evaluation, self.labels.to_dense()),
        }

    def iterate_metric_cards(self) -> Iterator[_MetricCard]:
        evaluation = self.evaluation
        for name in [*evaluation.deciding_metrics, "violations"]:
            methods = [RAW, TUNED, PLATT] if METRICS[name].uses_decisions else [RAW, PLATT]
            means = {
                METHOD_NAMES[method]: evaluation.summary["mean"][name, method]
                for method in [*methods, CORRECTED]
            }
            changes = {METHOD_NAMES[RAW]: evaluation.summary.T[name, CORRECTED]}
            if name in evaluation.deciding_metrics:
                change = evaluation.over_baselines.T[name]
                changes[METHOD_NAMES[change["baseline"]]] = change
            display_name = METRICS[name].display_name
            heading = display_name[0].upper() + display_name[1:]
            yield _MetricCard(name, heading, _METRIC_DESCRIPTIONS[name], means, changes)

    def build_label_table(self) -> pd.DataFrame:
        """Add log losses to `evaluation.per_label`. Labels with too few positive rows come last."""
        evaluation, targets = self.evaluation, self.labels.to_dense()
        table = evaluation.per_label.rename(columns={RAW: "raw", CORRECTED: "corrected"})
        for name, method in {"raw": RAW, "calibrated": PLATT, "corrected": CORRECTED}.items():
            losses = metrics.compute_cell_log_losses(targets, evaluation.held_out[method])
            table[f"{name}_loss"] = pd.DataFrame(losses, columns=table.index).mean()
        directions = [evaluation.classify_change("map", row) for _, row in table.iterrows()]
        table["direction"] = np.where(table["too_few"], 0, directions)
        return table.sort_values(["too_few", "change"], ascending=[True, False], kind="stable")

    def iterate_largest_changes(self) -> Iterator[_CellChange]:
        """Explain the cells whose probabilities change most under `circuit`, the largest first."""
        names = self.labels.names
        corrected = to_dense_columns(self.circuit.correct(self.scores), names)
        changes = np.abs(corrected - to_dense_columns(self.scores, names)).ravel()
        count = min(_MAX_CHANGES, changes.size)
        cells = np.flatnonzero(changes >= max(np.partition(changes, -count)[-count], _MIN_CHANGE))
        for cell in cells[np.argsort(-changes[cells], kind="stable")][:count].tolist():
            row, column = divmod(cell, len(names))
            rows = np.array([row])
            scores = self.scores.take(rows)
            explanation = explain_row(get_pipeline(self.circuit), scores, names[column], 0)
            target = self.labels.take(rows).to_dense()[0, column]
            yield _CellChange(
                self.labels.index[row], target, explanation, _find_main_causes(explanation)
            )


def _find_main_causes(explanation: Explanation) -> list[_MainCause]:
    """Return the largest part in the direction of the change and, if that is no rule, the rule."""
    causes = [_MainCause(explanation.calibrated - explanation.before, "calibration")]
    for label, contribution in explanation.others.items():
        kind = "other_labels" if label == OTHER_LABELS else "label"
        causes.append(_MainCause(contribution, kind, label))
    for rule, contribution in explanation.contributions.items():
        causes.append(_MainCause(contribution, "fitted_weight" if rule is None else "rule", rule))
    sign = np.sign(explanation.after - explanation.before)
    causes.sort(key=lambda cause: -sign * cause.contribution)
    rule_causes = [c for c in causes if c.kind == "rule" and sign * c.contribution >= _MIN_CHANGE]
    return causes[:1] if causes[0].kind == "rule" else causes[:1] + rule_causes[:1]


def _measure_effect(
    rules: RuleSource | Iterable[RuleSource] | None,
    Y: Any,
    probabilities: Any,
    Y_train: Any,
    metric: str,
    check_scores: bool,
    limits: Limits | None,
) -> _CorrectionEffect:
    """Evaluate a rule file as it is, or fit on folds as `evaluate` does.

    Folds are fitted for no rules, for a taxonomy alone, and for a file fitted on these same rows.
    """
    validate_single_model(probabilities)
    loaded = None if rules is None else to_rules(rules)
    needs_fit = loaded is None or has_only_taxonomies(loaded)
    scores, labels, user_rules, unscored_labels = read_scored_rows(
        probabilities, Y, loaded, Y_train, dense=False
    )

    def fit_circuit(rules: Rules, scores: NamedScores, labels: LabelMatrix) -> Circuit:
        corrector = Corrector(rules, metric=metric, check_scores=check_scores, limits=limits)
        return corrector.fit(scores, labels, unscored_labels).circuit_

    if needs_fit:
        circuit = fit_circuit(user_rules, scores, labels)
    else:
        circuit = Circuit(Pipeline(user_rules, limits=limits))
    is_refitted = needs_fit or (
        bool(user_rules.weights.adjustments) and is_mined_from(user_rules, labels, unscored_labels)
    )
    fold_rules = drop_mined_rules(user_rules)

    def fit_fold(train: IndexArray, test: IndexArray) -> FittedFold:
        training = scores.take(train), labels.take(train)
        fold_circuit = fit_circuit(fold_rules, *training) if is_refitted else circuit
        return FittedFold({CORRECTED: fold_circuit}, *training, scores.take(test))

    evaluation = cross_validate(round_scores(scores), labels, fit_fold, metric)
    groups = find_duplicate_groups(
        scores.matrix if isinstance(scores, SparseScores) else scores, labels
    )
    return _CorrectionEffect(
        circuit,
        scores,
        select_measured_labels(scores, labels),
        evaluation,
        is_refitted,
        duplicate_count=len(groups) - len(np.unique(groups)),
    )


class _RuleColumn(NamedTuple):
    """A numeric column of the table of rules."""

    heading: str
    description: str
    values: list[float | None]
    format_value: Callable[[float], str] = "{:,}".format


def _render_page(
    title: str,
    rules: Rules,
    labels: LabelMatrix | None,
    effect: _CorrectionEffect | None,
    sections: list[GraphSection],
) -> str:
    statements = merge_cardinality_rules(rules.relations)
    hard_count = sum(rule.hard for rule in rules.relations)
    counts = {
        "label": len(rules.labels),
        "hard rule": hard_count,
        "soft rule": len(statements) - hard_count,
        "row": 0 if labels is None else len(labels.index),
    }
    columns = _build_rule_columns(statements, labels)
    script = (files(__package__) / "templates" / "report.js").read_text(encoding="utf-8")
    return TEMPLATES.get_template("report.html").render(
        title=title,
        counts=[format_count(count, noun) for noun, count in counts.items() if count],
        sections=sections,
        rules=statements,
        describe_rule=describe_rule,
        term_names=rules.term_names,
        columns=columns,
        legend=[(column.heading, column.description) for column in columns],
        effect=effect,
        min_positive_rows=MIN_POSITIVE_ROWS,
        notes=rules.metadata.notes + rules.metadata.fit_notes,
        version=__version__,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _build_rule_columns(
    statements: Sequence[Relation | CardinalityWeights], labels: LabelMatrix | None
) -> list[_RuleColumn]:
    """Return the columns that have a value for at least one rule."""

    def map_rules(get_value: Callable[[Relation], float | None]) -> list[float | None]:
        return [get_value(rule) if isinstance(rule, Relation) else None for rule in statements]

    def count_violations(rule: Relation) -> int | None:
        if labels is None or not labels.columns.keys() >= set(rule.labels):
            return None
        _, is_violated = labels.evaluate(rule.condition)
        return int(is_violated.sum())

    columns = [
        _RuleColumn(
            "Strength",
            "a hard rule is never broken. A soft one multiplies the weight of the label sets that "
            "break it by 1 less its strength. That is not how often it holds.",
            map_rules(lambda rule: rule.strength),
            lambda strength: "hard" if strength == 1 else f"{min(strength, 0.999):.3f}",
        ),
        _RuleColumn(
            "Support",
            "the rows that tested the rule and kept it, when it was mined.",
            map_rules(lambda rule: rule.evidence.support if rule.evidence else None),
        ),
        _RuleColumn(
            "Exceptions",
            "the rows that broke it then.",
            map_rules(lambda rule: rule.evidence.exceptions if rule.evidence else None),
        ),
        _RuleColumn(
            "p-value",
            "the chance of so few exceptions between unrelated labels.",
            map_rules(lambda rule: rule.evidence.p_value if rule.evidence else None),
            lambda p_value: "< 1e-99" if p_value < 1e-99 else f"{p_value:.0e}",
        ),
        _RuleColumn(
            "Broken here",
            "the rows of this report's labels that break it. Unknown labels break no rule.",
            map_rules(count_violations),
        ),
    ]
    return [column for column in columns if any(value is not None for value in column.values)]
