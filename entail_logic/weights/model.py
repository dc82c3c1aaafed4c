"""The numbers that are fitted to a model's scores. `transform.py` applies them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation


class ScoreTerm(NamedTuple):
    """What one label's score p adds to an adjusted logit: `on_logit * logit(p) + on_score * p`."""

    label: str
    on_logit: float
    on_score: float = 0.0


class RelatedScoreSum(NamedTuple):
    """Adds `weight * log(base + sum(coefficient * score))` over co-occurring labels."""

    weight: float
    base: float
    coefficients: tuple[tuple[str, float], ...]  # (label, coefficient) pairs


class Adjustment(NamedTuple):
    """A label's logit as a linear function of its own score and the rest of its row."""

    bias: float = 0.0
    if_absent: float = 0.0  # the score that an exact 0 stands for
    # The weights of the row's mean logit, log of summed scores, and log of summed odds.
    row_weights: tuple[float, float, float] = (0.0, 0.0, 0.0)
    terms: tuple[ScoreTerm, ...] = ()  # the label's own score is among them
    related: RelatedScoreSum | None = None


class Calibration(NamedTuple):
    """The circuit takes `scale * logit + bias` as an input's log-odds."""

    scale: float
    bias: float


class ModelWeights(NamedTuple):
    """What one of several models adds to the logit of each label that it scores."""

    bias: float = 0.0
    on_logit: float = 0.0
    on_score: float = 0.0
    on_log_rank: float = 0.0  # the rank among the model's scores in the row
    floor: float = 0.0  # a probability is first clipped to [floor, 1 - floor]
    # For scores that are not probabilities, the logit is (score - center) / scale.
    center: float = 0.0
    scale: float | None = None
    label_centers: tuple[tuple[str, float], ...] = ()  # subtracted from each label's logit


class Combination(NamedTuple):
    """How several models' scores become one: see `combination.py`."""

    models: Mapping[str, ModelWeights]
    prior: float  # the logit of a label that `label_priors` lacks, before any model's term
    label_priors: Mapping[str, float]


class DecisionTarget(NamedTuple):
    """The metric that decisions maximize, or the precision at which they maximize recall."""

    metric: str = "f1"
    precision: float | None = None


@dataclass(frozen=True)
class Weights:
    """How scores become the circuit's log-odds, and its marginals become results.

    Adjustments do not depend on the rules. Calibration does: it compensates for evidence that the
    rules would count twice, so it is recomputed whenever the rules differ from `fitted_for`.
    """

    calibration: Mapping[str, Calibration] = field(default_factory=dict)  # by label or leak name
    floor: float = 0.0  # a weighted score is first clipped to [floor, 1 - floor]
    adjustments: Mapping[str, Adjustment] = field(default_factory=dict)
    # The weight of the marginals in the result; the adjusted scores have the rest. At 0 those
    # are projected onto the hard rules, which are not compiled.
    mixture_weight: float = 1.0
    circuit_reads_scores: bool = False  # as opposed to the adjusted logits
    thresholds: Mapping[str, float] = field(default_factory=dict)  # for decisions
    fitted_for: Logic | None = None
    zeros_are_absent: bool = False  # set by a fit on top-k lists, which are often padded with zeros
    decision_target: DecisionTarget | None = None  # what `thresholds` were chosen for
    combination: Combination | None = None  # applied first; the other weights read its result

    @property
    def is_fitted(self) -> bool:
        """Whether there is more than hand-written calibration."""
        return bool(
            self.fitted_for or self.adjustments or self.thresholds or self.mixture_weight < 1
        )

    def split_logic(self, logic: Logic) -> tuple[Logic, tuple[Relation, ...]]:
        """Separate the rules of the scoring circuit from the user's soft rules, which act after it.

        A user's soft rule stays in the circuit only if `fitted_for` lists it, as in files of
        formats 1 and 2. A fitted rule over all labels covers only the labels of the fit.
        """
        if not self.is_fitted:
            return logic, ()
        fitted = self.fitted_for.relations if self.fitted_for else ()
        fitted_keys = {(rule.identity, rule.strength) for rule in fitted if not rule.hard}
        circuit_rules, update_rules = [], []
        for rule in logic.relations:
            if rule.is_user_soft and (rule.identity, rule.strength) not in fitted_keys:
                update_rules.append(rule)
            elif rule.over_all_labels and rule.fitted and self.adjustments:
                literals = tuple(item for item in rule.literals if item.label in self.adjustments)
                circuit_rules.append(replace(rule, literals=literals))
            else:
                circuit_rules.append(rule)
        return Logic(tuple(circuit_rules), logic.labels, logic.leaks), tuple(update_rules)

    @property
    def names(self) -> tuple[str, ...]:
        """The labels and leaks that must be inputs. An adjusted label may be left out."""
        return tuple({**self.calibration, **self.thresholds})

    def drop_inputs(self, names: Collection[str]) -> Weights:
        """Remove these inputs. Their adjustments stay, so that they count as absent."""
        return replace(
            self,
            calibration={k: v for k, v in self.calibration.items() if k not in names},
            thresholds={k: v for k, v in self.thresholds.items() if k not in names},
        )

    def __or__(self, other: Weights) -> Weights:
        """Merge the weights. Where they differ, `other` wins."""
        fitted_for = self.fitted_for or other.fitted_for
        if self.fitted_for and other.fitted_for:
            left, right = self.fitted_for, other.fitted_for
            fitted_for = Logic(
                tuple(dict.fromkeys(left.relations + right.relations)),
                tuple(dict.fromkeys(left.labels + right.labels)),
                tuple(dict.fromkeys(left.leaks + right.leaks)),
            )
        return Weights(
            {**self.calibration, **other.calibration},
            other.floor or self.floor,
            {**self.adjustments, **other.adjustments},
            min(self.mixture_weight, other.mixture_weight),
            self.circuit_reads_scores or other.circuit_reads_scores,
            {**self.thresholds, **other.thresholds},
            fitted_for,
            self.zeros_are_absent or other.zeros_are_absent,
            other.decision_target or self.decision_target,
            other.combination or self.combination,
        )
