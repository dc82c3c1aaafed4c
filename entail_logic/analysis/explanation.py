"""The result of `explain`, as numbers and as text."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import pandas as pd

from entail_logic.analysis.plots import to_printable
from entail_logic.logic.cardinality import CardinalityWeights
from entail_logic.logic.relations import Leak, Relation, Source, quote_name
from entail_logic.rules.problog.writer import format_term_names
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, EntailWarning, format_count
from entail_logic.utils.files import FilePath

# None is the label's fitted weight: the calibration that compensates for the rules.
type Cause = Relation | CardinalityWeights | Leak | None

OTHER_LABELS = "(all other labels)"
_FITTED_WEIGHT = "the label's fitted weight, which offsets evidence that the rules count twice"
_KIND_NOTES = {
    "mined": "mined",
    "learned": "learned strength",
    "in fit": "inside the fit, until a refit",
}
_MAX_PRINTED_PARTS = 8
_MAX_TEXT_LENGTH = 110
_MIN_PRINTED_FRACTION = 1e-3  # of the label's largest probability
_PROBLOG_MIN_PROBABILITY = 1e-9  # stock ProbLog treats a smaller probability as 0


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`: one label's probability after each stage. Printing it shows these.

    Attributes
    ----------
    label : str
        The explained label.
    before : float
        Its score, or 0 if it has none.
    calibrated : float
        The probability from that score alone, under the fitted weights.
    adjusted : float
        The probability after the other labels' scores, and before the rules.
    after : float
        The result, as `correct` or `reconcile` returns it.
    others : dict of str to float
        Each other label's contribution to `adjusted - calibrated`, the largest first.
    contributions : dict
        Each rule's contribution to `after - adjusted`, the largest first. See `effects`.
    update_rules : frozenset
        The keys of `contributions` that are soft rules acting on the result of all the other rules.
    models : dict of str to float
        If the weights combine several models, what each adds to the logit of `before`.
    is_fitted : bool
        Whether the rules have fitted weights.
    scores : dict of str to float
        The row's scores. An absent score has no key.
    frequencies : dict of str to float
        Each label's frequency in the fit, which is the reference score for `others`.
    threshold : float or None
        The label's fitted decision threshold, if it has one.
    decision : int or None
        With a threshold, the label's value in the row's decision.
    given : dict of str to int
        The given labels.
    term_names : mapping of str to str
        The names of an ontology's terms.
    program : Rules or None
        The circuit's rules with this row's inputs, which `save` writes. None without a circuit.
    log_probability : float
        The log of the probability that those inputs obey the circuit's rules.
    """

    label: str
    before: float
    calibrated: float
    adjusted: float
    after: float
    others: dict[str, float] = field(default_factory=dict)
    contributions: dict[Cause, float] = field(default_factory=dict)
    update_rules: frozenset[Cause] = frozenset()
    models: dict[str, float] = field(default_factory=dict)
    is_fitted: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    frequencies: Mapping[str, float] = field(default_factory=dict)
    threshold: float | None = None
    decision: int | None = None
    given: dict[str, int] = field(default_factory=dict)
    term_names: Mapping[str, str] = field(default_factory=dict)
    program: Rules | None = None
    log_probability: float = 0.0

    @property
    def effects(self) -> pd.DataFrame:
        """`contributions` as a table of each `rule`, `file`, `line`, `effect` and `kind`.

        The kind is "hard", "stated" (a soft rule at the user's strength), "mined", "learned",
        "in fit" (a user's soft rule inside the fit of an older file), "leak" or "fitted weight".
        """
        rows = [
            (
                _format_cause(cause),
                *(_get_source(cause) or (None, None)),
                contribution,
                self._get_kind(cause),
            )
            for cause, contribution in self.contributions.items()
        ]
        table = pd.DataFrame(rows, columns=["rule", "file", "line", "effect", "kind"])
        return table.astype({"line": "Int64", "effect": float})

    def save(self, path: FilePath, overwrite: bool = False) -> None:
        """Write the row as a program for which `problog FILE -k sdd` gives the circuit's marginals.

        Parameters
        ----------
        path : str or path-like
            The `.pl` file to write.
        overwrite : bool, default=False
            As in `Rules.save`.

        Raises
        ------
        EntailError
            If the row was projected or has absent scores, or if the file cannot be written.
        """
        if self.program is None:
            raise EntailError(
                "This row was reconciled or has absent scores, so no ProbLog program reproduces it."
            )
        self.program.save(path, overwrite)
        if self.log_probability < math.log(_PROBLOG_MIN_PROBABILITY):
            warnings.warn(
                "This row almost contradicts the rules, and stock ProbLog treats probabilities "
                f"below {_PROBLOG_MIN_PROBABILITY:g} as 0. It may report {path} as inconsistent.",
                EntailWarning,
                stacklevel=2,
            )

    def __repr__(self) -> str:
        before, after = _format_number(self.before), _format_number(self.after)
        lines = [f"{self._format_label(self.label)}: {before} before, {after} after"]
        if self.label in self.given:
            return f"{lines[0]}\nIt is given, so nothing else counts."
        if self.given:
            values = (f"{self._format_label(name)} = {value}" for name, value in self.given.items())
            lines.append(to_printable(f"Given: {', '.join(values)}", _MAX_TEXT_LENGTH))
        lines.append(f"{before:>8}  the {'combined score' if self.models else 'score'}")
        for name, term in self.models.items():
            lines.append(_format_part(term, f"to its logit, from the model {quote_name(name)}"))
        lines.append(_format_stage(self.calibrated - self.before, "calibration"))
        if self.others:
            lines.append(_format_stage(self.adjusted - self.calibrated, "other labels' scores"))
            lines += self._format_other_labels()
        updates = {
            cause: value
            for cause, value in self.contributions.items()
            if cause in self.update_rules
        }
        scoring = {
            cause: value for cause, value in self.contributions.items() if cause not in updates
        }
        lines.append(_format_stage(self.after - self.adjusted - sum(updates.values()), "the rules"))
        lines += self._format_rules(scoring)
        if updates:
            lines.append(_format_stage(sum(updates.values()), "your soft rules, on that result"))
            lines += self._format_rules(updates)
        lines.append(f"{after:>8}  the result")
        if self.threshold is not None:
            lines.append(f"{_format_number(self.threshold):>8}  {self._format_decision()}")
        return "\n".join(lines)

    def _select_printed[K](self, parts: Mapping[K, float]) -> tuple[list[K], float]:
        """Return the keys of the largest parts, and the smallest magnitude that is printed."""
        min_size = _MIN_PRINTED_FRACTION * max(self.before, self.adjusted, self.after)
        keys = [key for key, part in parts.items() if abs(part) > min_size and key != OTHER_LABELS]
        return keys[:_MAX_PRINTED_PARTS], min_size

    def _format_other_labels(self) -> Iterator[str]:
        """List the largest contributions, and sum the others by how their scores compare."""
        printed, min_size = self._select_printed(self.others)
        for name in printed:
            score = f"scored {self.scores[name]:.3g}" if name in self.scores else "has no score"
            frequency = self.frequencies.get(name, 0)
            text = f"{self._format_label(name)} {score} (frequency {frequency:.3g})"
            yield _format_part(self.others[name], text)
        groups: dict[str, list[float]] = {"above": [], "at or below": []}
        for name, contribution in self.others.items():
            if name not in printed and name != OTHER_LABELS:
                is_above = self.scores.get(name, 0) > self.frequencies.get(name, 0)
                groups["above" if is_above else "at or below"].append(contribution)
        for comparison, parts in groups.items():
            if abs(sum(parts)) > min_size:
                labels = format_count(len(parts), "more label")
                largest = _format_number(max(map(abs, parts)))
                text = f"{labels} scored {comparison} their frequency, each within ±{largest}"
                yield _format_part(sum(parts), text)
        if abs(remainder := self.others.get(OTHER_LABELS, 0)) > min_size:
            yield _format_part(remainder, "the labels whose scores are nearest to their frequency")

    def _format_rules(self, contributions: Mapping[Cause, float]) -> Iterator[str]:
        printed, min_size = self._select_printed(contributions)
        for cause in printed:
            texts = [_format_cause(cause)]
            if isinstance(cause, Relation) and (names := format_term_names(cause, self.term_names)):
                texts.append(f"% {names}")
            kind, source = self._get_kind(cause), _get_source(cause)
            notes = [str(source)] if source else []
            if kind in _KIND_NOTES:
                notes.append(_KIND_NOTES[kind])
            if notes:
                texts.append(f"({'; '.join(notes)})")
            text = "  ".join(to_printable(each, _MAX_TEXT_LENGTH) for each in texts)
            yield _format_part(contributions[cause], text)
        omitted = [
            contribution for cause, contribution in contributions.items() if cause not in printed
        ]
        if printed and abs(sum(omitted)) > min_size:
            yield _format_part(sum(omitted), format_count(len(omitted), "more rule"))

    def _format_decision(self) -> str:
        assert self.threshold is not None
        if self.decision is None:
            return "the threshold"
        if self.decision == (self.after > self.threshold):
            return f"the threshold, so the decision is {self.decision}"
        return f"the threshold, but the decision is {self.decision}, to obey the rules"

    def _format_label(self, label: str) -> str:
        name = self.term_names.get(label)
        return f"{quote_name(label)} ({to_printable(name)})" if name else quote_name(label)

    def _get_kind(self, cause: Cause) -> str:
        if cause is None:
            return "fitted weight"
        if isinstance(cause, Leak):
            return "leak"
        rule = cause.steps[0] if isinstance(cause, CardinalityWeights) else cause
        if rule.hard:
            return "hard"
        if rule.fitted:
            return "learned" if rule.learned else "mined"
        return "in fit" if self.is_fitted and cause not in self.update_rules else "stated"


def _format_cause(cause: Cause) -> str:
    if cause is None:
        return _FITTED_WEIGHT
    return cause.name if isinstance(cause, Leak) else str(cause)


def _get_source(cause: Cause) -> Source | None:
    if cause is None:
        return None
    return cause.steps[0].source if isinstance(cause, CardinalityWeights) else cause.source


def _format_stage(change: float, name: str) -> str:
    return f"{_format_number(change, '+'):>8}  {name}"


def _format_part(contribution: float, text: str) -> str:
    return f"{_format_number(contribution, '+'):>16}  {text}"


def _format_number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.1e}" if 1e-14 < abs(value) < 1e-4 else f"{value:{sign}z.4f}"
