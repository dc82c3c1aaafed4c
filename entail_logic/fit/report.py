"""The summary of a fit that estimators expose as `report_`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from entail_logic.fit.adjustments import FeatureSet
from entail_logic.logic.relations import Relation
from entail_logic.utils.errors import format_count


class FitRoute(Enum):
    """Whether the fit uses a circuit and, if not, why. The value is the note in the rule file."""

    CIRCUIT = ""
    TOO_LARGE = "The rules are too large to compile, so the adjusted scores are reconciled."
    ABSENT_SCORES = "Not every label has a score in each row, so the scores are reconciled."


@dataclass(frozen=True)
class FitReport:
    """What a fit kept, what it omitted and why. `str(report)` gives the same as text.

    Attributes
    ----------
    rows : int
        Number of rows that the weights were fitted on.
    rows_breaking_rules : int
        Number of rows that were excluded because their labels violate a hard rule.
    context : FeatureSet
        The features that the adjustments read.
    route : FitRoute
        Whether a circuit is used and, if not, why.
    mixture_weight : float
        Weight of the circuit's marginals in the result. The adjusted scores have the rest.
    soft_rules_proposed : int
        Number of significant soft rule candidates.
    soft_rules_over_budget : int
        Number of those candidates that were omitted to limit the circuit size.
    row_size_over_budget : bool
        Whether the rules on the number of labels per row were omitted for the same reason.
    softened_rules : tuple of Relation
        Mined hard rules that were made soft because they lowered F1.
    raw_loss, adjusted_loss : float or None
        Mean log loss over the known cells, of the input scores and of the leave-one-out
        adjusted scores. None if no row was usable.
    model_contributions : mapping of str to float
        For a fit on several models: by model, the fraction by which the log loss rises without it.
    """

    rows: int = 0
    rows_breaking_rules: int = 0
    context: FeatureSet = FeatureSet.NONE
    route: FitRoute = FitRoute.CIRCUIT
    mixture_weight: float = 1.0
    soft_rules_proposed: int = 0
    soft_rules_over_budget: int = 0
    row_size_over_budget: bool = False
    softened_rules: tuple[Relation, ...] = ()
    raw_loss: float | None = None
    adjusted_loss: float | None = None
    model_contributions: Mapping[str, float] = field(default_factory=dict)

    def format_notes(self) -> list[str]:
        """Describe the fit.

        Returns
        -------
        list of str
            The sentences on the fit that head the rule file.
        """
        if not self.rows:
            return []
        notes = [
            f"The weights were fitted on {format_count(self.rows, 'row')} of held-out scores.",
            self._format_model_note(),
            self.context.value,
            self.route.value,
        ]
        if 0 < self.mixture_weight < 1:
            notes.append(
                f"Each result is {self.mixture_weight:.0%} the circuit's marginal and the rest the "
                "adjusted score, which did best on held-out rows."
            )
        if self.row_size_over_budget:
            notes.append("Left out the number of labels per row, to keep the circuit small.")
        if self.soft_rules_over_budget:
            notes.append(
                f"Left out the weakest {self.soft_rules_over_budget:,} of "
                f"{self.soft_rules_proposed:,} soft rules, to keep the circuit small."
            )
        if self.softened_rules:
            notes.append(
                f"Made soft {format_count(len(self.softened_rules), 'mined rule')} that a parent "
                "needs one of its children: forcing a choice of child lowered F1."
            )
        return [note for note in notes if note]

    def format_warnings(self) -> list[str]:
        """Describe the problems of the input.

        Returns
        -------
        list of str
            The messages that an estimator emits as `EntailWarning`.
        """
        if not self.rows_breaking_rules:
            return []
        rows = format_count(self.rows_breaking_rules, "row")
        return [f"Left out of the fit {rows} that break a hard rule. `audit` lists them."]

    def _format_model_note(self) -> str:
        if not self.model_contributions:
            return ""
        changes = ", ".join(
            f'{increase:+.1%} without "{name}"'
            for name, increase in self.model_contributions.items()
        )
        models = format_count(len(self.model_contributions), "model")
        return f"The scores of {models} are combined. The log loss changes by {changes}."

    def __str__(self) -> str:
        return "\n".join([*self.format_notes(), *self.format_warnings()])
