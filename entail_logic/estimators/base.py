"""What `Corrector` and `EntailClassifier` share: mining, fitting the weights, and compiling."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from entail_logic.data.folds import Fold
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.fit.combination import CombinationFit
from entail_logic.fit.driver import FitOptions, fit_rules
from entail_logic.fit.mine import mine_rules
from entail_logic.fit.report import FitReport
from entail_logic.fit.thresholds import validate_decision_target
from entail_logic.inference.circuit import Circuit, compile
from entail_logic.mining.options import MiningOptions
from entail_logic.rules.loader import RuleSource
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailWarning
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import limit_threads
from entail_logic.weights.model import DecisionTarget

log = logging.getLogger(__name__)

type RulesParameter = RuleSource | Iterable[RuleSource] | None


class RuleEstimator(BaseEstimator):
    """An estimator whose fitted state is a rule set with weights."""

    rules: RulesParameter
    mine: bool
    method: str = "calibrated"
    metric: str | None
    precision: float | None
    kinds: str | Iterable[str] | None
    min_support: int | None
    min_exclusion_support: int | None
    limits: Limits | None
    threads: int | None

    labels_: list[str]
    rules_: Rules
    circuit_: Circuit
    report_: FitReport | None

    def _get_mining_options(self) -> MiningOptions:
        return MiningOptions(
            self.method, self.kinds, self.min_support, self.min_exclusion_support, self.limits
        )

    def _get_decision_target(self, *rule_sets: Rules) -> DecisionTarget:
        """Return the target that `metric` and `precision` give, or else the first stored one."""
        if self.metric is None and self.precision is None:
            stored_targets = (rules.weights.decision_target for rules in rule_sets)
            return next(filter(None, stored_targets), DecisionTarget())
        metric = DecisionTarget().metric if self.metric is None else self.metric
        validate_decision_target(metric, self.precision)
        return DecisionTarget(metric, self.precision)

    def _mine_rules(self, user_rules: Rules, labels: LabelMatrix) -> Rules:
        """Return `user_rules` and, unless `mine` is false, the hard rules of `labels`."""
        options = self._get_mining_options()
        if not self.mine:
            return user_rules
        with limit_threads(self.threads):
            rules, report = mine_rules(labels, options, user_rules)
        for message in report.format_messages():
            log.info(message)
        return rules

    def _get_fit_options(self, target: DecisionTarget, user_rules: Rules | None) -> FitOptions:
        """Return the options of a fit. With `user_rules=None`, it mines no soft rules."""
        is_mining = self.mine and user_rules is not None
        return FitOptions(
            mining=self._get_mining_options() if is_mining else None,
            metric=target.metric,
            precision=target.precision,
            limits=self.limits,
            user_rules=user_rules,
        )

    def _fit_weights(
        self,
        rules: Rules,
        scores: pd.DataFrame | SparseScores,
        labels: LabelMatrix,
        options: FitOptions,
        *,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        folds: list[Fold] | None = None,
        more_labels: LabelMatrix | None = None,
        combination_fit: CombinationFit | None = None,
    ) -> Rules:
        """Return `rules` with fitted weights, and set `report_`.

        `combination_fit` is the fit that made `scores` from those of several models.
        """
        with limit_threads(self.threads):
            rules, report = fit_rules(
                rules,
                scores,
                labels,
                options,
                sample_weight=sample_weight,
                groups=groups,
                folds=folds,
                more_labels=more_labels,
            )
        if combination_fit is not None:
            report = replace(report, model_contributions=combination_fit.contributions)
            rules = rules._replace_weights(combination=combination_fit.combination)
            rules = rules._replace_metadata(fit_notes=tuple(report.format_notes()))
        self.report_ = report
        for message in report.format_notes():
            log.info(message)
        for message in report.format_warnings():
            warnings.warn(message, EntailWarning, stacklevel=3)
        return rules

    def _compile_rules(self, rules: Rules) -> None:
        """Set `rules_`, `labels_` and `circuit_`."""
        self.circuit_ = compile(rules, limits=self.limits, threads=self.threads)
        self.rules_, self.labels_ = rules, list(rules.labels)
