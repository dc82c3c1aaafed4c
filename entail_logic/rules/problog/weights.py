"""The statements that store `Weights`. Stock ProbLog parses them as facts and ignores them.

To add a statement, extend `WEIGHT_EXAMPLES`, `parse_weight`, `build_weights` and
`iter_weight_facts`. If its functor starts with `fitted_`, `fit_contents` counts it and every new
fit replaces it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

from entail_logic.logic.relations import Leak, get_input_name, quote_name
from entail_logic.rules.problog.facts import parse_label, parse_label_or_leak, parse_number
from entail_logic.rules.problog.parser import LIST, Compound, Statement, Term
from entail_logic.utils.errors import EntailError, format_names
from entail_logic.weights.model import (
    Adjustment,
    Calibration,
    Combination,
    DecisionTarget,
    ModelWeights,
    RelatedScoreSum,
    ScoreTerm,
    Weights,
)

WEIGHT_EXAMPLES = {
    "calibration": 'calibration("A", 1.0, 0.0).',
    "logit_floor": "logit_floor(0.005).",
    "fitted_absent": 'fitted_absent("A", 0.001).',
    "fitted_score": 'fitted_score("A", -0.2, 0.001, [0.0, -0.4, 0.0]).',
    "fitted_terms": 'fitted_terms("A", ["A", "B"], [0.9, 0.1], [0.0, -0.5]).',
    "fitted_related": 'fitted_related("A", 0.3, 0.01, ["B", "C"], [0.8, 0.2]).',
    "fitted_mix": 'fitted_mix(0.5, "scores").',
    "fitted_zeros": 'fitted_zeros("absent").',
    "fitted_threshold": 'fitted_threshold("A", 0.35).',
    "fitted_model": 'fitted_model("linear", [0.1, 0.8, 0.0, -0.2], 1e-12).',
    "fitted_model_scale": 'fitted_model_scale("linear", 0.5, 2.0).',
    "fitted_model_centers": 'fitted_model_centers("linear", 1, ["A", "B"], [-2.5, 0.3]).',
    "fitted_prior": 'fitted_prior("A", -1.2).',
    "fitted_default_prior": "fitted_default_prior(-4.0).",
    "decision_target": 'decision_target("f1"). or, with a precision, decision_target("f1", 0.95).',
    "fit_contents": 'fit_contents(["calibration", 10, "fitted_mix", 1]).',
}
_CENTERS_PER_LINE = 20
_MAX_MAGNITUDE = 1e6  # far above any fitted weight, and far below overflow


class WeightFact(NamedTuple):
    """`functor(subject, values...)`. A file has at most one for each `key`."""

    functor: str
    subject: str | Leak | None  # a label, a leak or a model's name
    values: tuple[Any, ...]  # numbers, strings, and tuples of those for lists

    @property
    def key(self) -> Hashable:
        part = self.values[0] if self.functor == "fitted_model_centers" else None
        return self.functor, self.subject, part

    @property
    def is_editable(self) -> bool:
        """Whether a user may write or edit this statement, and have it survive a new fit."""
        return self.functor in ("calibration", "logit_floor")

    def __str__(self) -> str:
        arguments = self.values if self.subject is None else (self.subject, *self.values)
        return f"{self.functor}({', '.join(map(_format_value, arguments))})"


def parse_weight(statement: Statement) -> WeightFact | None:
    """Parse and validate a weight statement, or return None for any other statement."""
    head = statement.head
    if head is None or head.functor not in WEIGHT_EXAMPLES:
        return None
    example = WEIGHT_EXAMPLES[head.functor]
    shape_message = f"{head.functor} is written like this: {example}"
    if statement.strength is not None or statement.body is not None:
        raise EntailError(shape_message)

    def parse_list[T](
        parse_item: Callable[[Term], T], term: Term, length: int | None = None
    ) -> tuple[T, ...]:
        match term:
            case Compound(functor, items) if functor == LIST and length in (None, len(items)):
                return tuple(map(parse_item, items))
        raise EntailError(shape_message)

    def parse_bounded(
        term: Term, low: float = -_MAX_MAGNITUDE, high: float = _MAX_MAGNITUDE
    ) -> float:
        if not low <= (value := parse_number(term)) <= high:
            raise EntailError(f"{value:g} must be from {low:g} to {high:g}: {example}")
        return value

    def parse_fraction(term: Term) -> float:
        return parse_bounded(term, 0, 1)

    subject: Term | None = None
    values: tuple[Any, ...]
    match head:
        case Compound("calibration", (name, scale, bias)):
            values = parse_number(scale), parse_number(bias)
            return WeightFact(head.functor, parse_label_or_leak(name), values)
        case Compound("logit_floor", (floor,)):
            values = (parse_number(floor),)
            if not 0 <= values[0] < 0.5:
                raise EntailError(f"the floor must be from 0 to under 0.5: {example}")
        case Compound("fitted_mix", (mixture_weight, "scores" | "adjusted" as circuit_input)):
            values = parse_fraction(mixture_weight), str(circuit_input)
        case Compound("fitted_zeros", ("absent",)):
            values = ("absent",)
        case Compound("decision_target", (str(metric), *precision)) if len(precision) <= 1:
            values = str(metric), *map(parse_fraction, precision)
        case Compound("fit_contents", (counts,)):
            items = parse_list(lambda term: term, counts)
            if [type(item) for item in items] != [str, int] * (len(items) // 2):
                raise EntailError(shape_message)
            values = (items,)
        case Compound("fitted_threshold" | "fitted_absent", (subject, probability)):
            values = (parse_fraction(probability),)
        case Compound("fitted_score", (subject, bias, if_absent, row_weights)):
            values = (
                parse_bounded(bias),
                parse_fraction(if_absent),
                parse_list(parse_bounded, row_weights, 3),
            )
        case Compound("fitted_terms", (subject, labels, logit_weights, score_weights)):
            names = parse_list(parse_label, labels)
            values = (
                names,
                parse_list(parse_bounded, logit_weights, len(names)),
                parse_list(parse_bounded, score_weights, len(names)),
            )
        case Compound("fitted_related", (subject, weight, base, labels, coefficients)):
            names = parse_list(parse_label, labels)
            values = (
                parse_bounded(weight),
                parse_bounded(base, 1e-12, 1),
                names,
                parse_list(parse_fraction, coefficients, len(names)),
            )
        case Compound("fitted_model", (subject, coefficients, floor)):
            values = parse_list(parse_bounded, coefficients, 4), parse_bounded(floor, 0, 0.5)
        case Compound("fitted_model_scale", (subject, center, scale)) if parse_number(scale) > 0:
            values = parse_number(center), parse_number(scale)
        case Compound("fitted_model_centers", (subject, int(part), labels, centers)):
            names = parse_list(parse_label, labels)
            values = part, names, parse_list(parse_bounded, centers, len(names))
        case Compound("fitted_prior", (subject, prior)):
            values = (parse_bounded(prior),)
        case Compound("fitted_default_prior", (prior,)):
            values = (parse_bounded(prior),)
        case _:
            raise EntailError(shape_message)
    return WeightFact(head.functor, None if subject is None else parse_label(subject), values)


def build_weights(facts: Sequence[WeightFact], input_names: Sequence[str]) -> Weights:
    """Build weights whose mappings follow the order of `input_names`, whatever that of `facts`."""
    positions = {name: position for position, name in enumerate(input_names)}

    def sort_by_input[T](values: Mapping[str, T]) -> dict[str, T]:
        names = sorted(values, key=lambda name: positions.get(name, len(positions)))
        return {name: values[name] for name in names}

    global_values: dict[str, tuple[Any, ...]] = {}
    input_values: dict[str, dict[str, Any]] = defaultdict(dict)
    for functor, subject, values in facts:
        if subject is None:
            global_values[functor] = values
        else:
            input_values[functor][get_input_name(subject)] = values
    calibration = sort_by_input(input_values["calibration"])
    thresholds = sort_by_input(input_values["fitted_threshold"])
    (floor,) = global_values.get("logit_floor", (0.0,))
    mixture_weight, circuit_input = global_values.get("fitted_mix", (1.0, "adjusted"))
    target = global_values.get("decision_target")
    return Weights(
        calibration={name: Calibration(*values) for name, values in calibration.items()},
        floor=floor,
        adjustments=sort_by_input(_build_adjustments(input_values)),
        mixture_weight=mixture_weight,
        circuit_reads_scores=circuit_input == "scores",
        thresholds={name: threshold for name, (threshold,) in thresholds.items()},
        zeros_are_absent="fitted_zeros" in global_values,
        decision_target=DecisionTarget(*target) if target else None,
        combination=_build_combination(facts),
    )


def iter_weight_facts(weights: Weights, leaks: Iterable[Leak]) -> Iterator[WeightFact]:
    """Yield the statements for `weights` in file order, omitting those that equal the default."""
    if (target := weights.decision_target) is not None:
        precision = () if target.precision is None else (float(target.precision),)
        yield WeightFact("decision_target", None, (str(target.metric), *precision))
    if weights.floor:
        yield WeightFact("logit_floor", None, (float(weights.floor),))
    if weights.zeros_are_absent:
        yield WeightFact("fitted_zeros", None, ("absent",))
    if weights.mixture_weight < 1 or weights.circuit_reads_scores:
        circuit_input = "scores" if weights.circuit_reads_scores else "adjusted"
        yield WeightFact("fitted_mix", None, (float(weights.mixture_weight), circuit_input))
    leaks_by_name = {leak.name: leak for leak in leaks}
    for name, calibration in drop_identity_calibration(weights).calibration.items():
        subject = leaks_by_name.get(name, name)
        yield WeightFact("calibration", subject, tuple(map(float, calibration)))
    for name, threshold in weights.thresholds.items():
        yield WeightFact("fitted_threshold", name, (threshold,))
    for name, adjustment in weights.adjustments.items():
        yield from _iter_adjustment_facts(name, adjustment)
    if weights.combination is not None:
        yield from _iter_combination_facts(weights.combination)


def drop_identity_calibration(weights: Weights) -> Weights:
    """Remove the calibration of each fitted label whose log-odds it leaves unchanged."""
    if weights.fitted_for is None or weights.fitted_for.declared_labels is None:
        return weights  # a calibration may then be all that names its label
    # `floor` clips an unadjusted label only if that label has a calibration.
    removable = set(weights.adjustments if weights.floor else weights.fitted_for.labels)
    calibration = {
        name: values
        for name, values in weights.calibration.items()
        if values != (1, 0) or name not in removable
    }
    return replace(weights, calibration=calibration)


def build_fit_contents(counts: Mapping[str, int]) -> WeightFact:
    """Build the statement that lists how many statements of each functor a fit consists of."""
    items = tuple(item for functor_and_count in counts.items() for item in functor_and_count)
    return WeightFact("fit_contents", None, (items,))


def get_expected_counts(fit_contents: WeightFact) -> dict[str, int]:
    """The inverse of `build_fit_contents`."""
    (items,) = fit_contents.values
    return dict(zip(items[::2], items[1::2], strict=True))


def _build_adjustments(values: Mapping[str, Mapping[str, Any]]) -> dict[str, Adjustment]:
    scores = {name: (0.0, score) for name, (score,) in values["fitted_absent"].items()}
    scores |= values["fitted_score"]
    terms, related = values["fitted_terms"], values["fitted_related"]
    referenced = [*terms, *related]
    referenced += [name for labels, _, _ in terms.values() for name in labels]
    referenced += [name for _, _, labels, _ in related.values() for name in labels]
    if missing := [name for name in dict.fromkeys(referenced) if name not in scores]:
        raise EntailError(
            f"The fitted_score line of {format_names(missing)} is missing. Restore it, or fit the "
            "weights again."
        )
    adjustments = {}
    for name, score_values in scores.items():
        term_values = terms.get(name, ((name,), (1.0,), (0.0,)))
        score_terms = tuple(map(ScoreTerm, *term_values, strict=True))
        adjustments[name] = Adjustment(*score_values)._replace(terms=score_terms)
    for name, (weight, base, labels, coefficients) in related.items():
        related_sum = RelatedScoreSum(weight, base, tuple(zip(labels, coefficients, strict=True)))
        adjustments[name] = adjustments[name]._replace(related=related_sum)
    return adjustments


def _iter_adjustment_facts(name: str, adjustment: Adjustment) -> Iterator[WeightFact]:
    if adjustment.bias or any(adjustment.row_weights):
        values = (adjustment.bias, adjustment.if_absent, adjustment.row_weights)
        yield WeightFact("fitted_score", name, values)
    else:
        yield WeightFact("fitted_absent", name, (adjustment.if_absent,))
    if adjustment.terms != (ScoreTerm(name, 1.0, 0.0),):
        columns = tuple(zip(*adjustment.terms, strict=True)) or ((), (), ())
        yield WeightFact("fitted_terms", name, columns)
    if adjustment.related and adjustment.related.weight:
        weight, base, coefficients = adjustment.related
        columns = tuple(zip(*coefficients, strict=True)) or ((), ())
        yield WeightFact("fitted_related", name, (weight, base, *columns))


def _build_combination(facts: Sequence[WeightFact]) -> Combination | None:
    groups: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for functor, subject, values in facts:
        if functor.startswith(("fitted_model", "fitted_prior", "fitted_default_prior")):
            groups[functor].append((str(subject), values))
    if not groups:
        return None
    scales = dict(groups["fitted_model_scale"])
    centers: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for name, (_, labels, values) in sorted(groups["fitted_model_centers"]):
        centers[name] += zip(labels, values, strict=True)
    models = {}
    for name, (coefficients, floor) in groups["fitted_model"]:
        center, scale = scales.get(name, (0.0, None))
        models[name] = ModelWeights(*coefficients)._replace(
            floor=floor, center=center, scale=scale, label_centers=tuple(centers.get(name, ()))
        )
    if not (models and groups["fitted_default_prior"] and models.keys() >= {*scales, *centers}):
        raise EntailError(
            "A fitted_model or fitted_default_prior line is missing. Restore it, or fit the "
            "weights again."
        )
    _, (default_prior,) = groups["fitted_default_prior"][0]
    label_priors = {label: prior for label, (prior,) in groups["fitted_prior"]}
    return Combination(models, default_prior, label_priors)


def _iter_combination_facts(combination: Combination) -> Iterator[WeightFact]:
    for name, model in combination.models.items():
        coefficients = (model.bias, model.on_logit, model.on_score, model.on_log_rank)
        yield WeightFact("fitted_model", name, (coefficients, model.floor))
        if model.scale is not None:
            yield WeightFact("fitted_model_scale", name, (model.center, model.scale))
        parts = batched(model.label_centers, _CENTERS_PER_LINE, strict=False)
        for part, centers in enumerate(parts, 1):
            yield WeightFact("fitted_model_centers", name, (part, *zip(*centers, strict=True)))
    yield WeightFact("fitted_default_prior", None, (combination.prior,))
    for label, prior in combination.label_priors.items():
        yield WeightFact("fitted_prior", label, (prior,))


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, Leak):
        return value.name
    return quote_name(value) if isinstance(value, str) else str(value)
