"""Converting fitted weights to named parameter vectors, and trained vectors back to weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.special import expit, logit

from entail_logic.backends.tensor.recorder import Recorder
from entail_logic.logic.relations import Relation
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError
from entail_logic.weights.model import Adjustment, Calibration, ScoreTerm, Weights
from entail_logic.weights.ops import FloatArray
from entail_logic.weights.transform import ScoreTransform

type ParameterVectors = Mapping[str, FloatArray]

STRENGTH_LOGIT = "strength_logit"  # at any value of this parameter, a strength is in (0, 1)
_SIGNIFICANT_DIGITS = 7  # the precision of float32
_STRENGTH_MARGIN = 1e-7  # from 0 and 1; a strength that rounded to 1 would make its rule hard


def add_identity_calibration(transform: ScoreTransform) -> ScoreTransform:
    """Give every label a calibration, so that training can change any of them."""
    identity = dict.fromkeys(transform.names, Calibration(1.0, 0.0))
    weights = replace(transform.weights, calibration={**identity, **transform.weights.calibration})
    return ScoreTransform(weights, transform.logic)


def get_strength_logits(transform: ScoreTransform) -> FloatArray:
    """Return the logit of the strength of each soft rule in the scoring circuit."""
    strengths = [rule.strength for rule in transform.logic.relations if not rule.hard]
    return logit(np.maximum(strengths, np.finfo(float).tiny))


def extract_parameters(transform: ScoreTransform) -> ParameterVectors:
    """Return the trainable numbers of `transform`, by parameter name."""
    vectors = dict(_extract_weight_vectors(transform)) if transform.weighted.any() else {}
    if len(strength_logits := get_strength_logits(transform)):
        vectors[STRENGTH_LOGIT] = strength_logits
    return vectors


def describe_parameter_layout(transform: ScoreTransform) -> list[object]:
    """List what each entry of the parameter vectors refers to, apart from the label order."""
    soft_rules = [rule for rule in transform.logic.relations if not rule.hard]
    adjustments = [
        (
            label,
            [bool(weight) for weight in adjustment.row_weights],
            [(term.label, bool(term.on_logit), bool(term.on_score)) for term in adjustment.terms],
            bool(adjustment.related and adjustment.related.weight),
        )
        for label, adjustment in transform.weights.adjustments.items()
    ]
    return [[(rule.kind, rule.term, rule.literals) for rule in soft_rules], adjustments]


def apply_parameters(rules: Rules, transform: ScoreTransform, vectors: ParameterVectors) -> Rules:
    """Invert `extract_parameters`: return `rules` with the numbers of `vectors`."""
    for name, vector in vectors.items():
        if not np.isfinite(vector).all():
            raise EntailError(
                f"The parameter {name} is not finite. Train again, with a lower learning rate."
            )
    if not vectors:
        return rules
    weights = _apply_weight_vectors(transform, vectors)
    update_rules = set(rules.weights.split_logic(rules.logic)[1])
    strengths = iter(expit(vectors.get(STRENGTH_LOGIT, np.empty(0))).tolist())
    relations, circuit_relations = [], []
    for rule in rules.relations:
        if rule not in update_rules:
            rule = rule if rule.hard else _replace_strength(rule, next(strengths))
            circuit_relations.append(rule)
        relations.append(rule)
    rules = replace(rules, weights=weights)._replace_logic(relations=tuple(relations))
    # The layer has no leak inputs, so a leak's calibration no longer suits the other weights.
    rules = rules._drop_inputs(x.name for x in rules.leaks if x.name in weights.calibration)
    fitted_for = replace(rules.logic, relations=tuple(circuit_relations), leaks=rules.active_leaks)
    return rules._replace_weights(fitted_for=fitted_for)


def _extract_weight_vectors(transform: ScoreTransform) -> ParameterVectors:
    recording = Recorder([len(transform.names)]).record(
        lambda ops, scores: list(transform.compute_circuit_inputs(ops, scores))
    )
    attributes = (op.attribute for op in recording.operations if op.name == "parameter")
    return {name: numbers[:, 0] for name, numbers in attributes}


def _apply_weight_vectors(transform: ScoreTransform, vectors: ParameterVectors) -> Weights:
    """Replace each weight by its index, to find where `ScoreTransform` puts it in `vectors`."""
    if not transform.weighted.any():
        return transform.weights
    weights, indices = add_identity_calibration(transform).weights, count(1)
    indexed = ScoreTransform(_map_weights(weights, lambda _: next(indices)), transform.logic)
    trained = {
        int(index): float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        for name, index_vector in _extract_weight_vectors(indexed).items()
        for index, value in zip(index_vector, vectors[name], strict=True)
    }
    indices = count(1)
    return _map_weights(weights, lambda value: trained.get(next(indices), value))


def _map_weights(weights: Weights, function: Callable[[float], float]) -> Weights:
    """Apply `function` to each trainable number, always in the same order."""

    def map_nonzero(value: float) -> float:
        return function(value) if value else value  # `ScoreTransform` omits a term of 0

    def map_adjustment(adjustment: Adjustment) -> Adjustment:
        related = adjustment.related
        return Adjustment(
            function(adjustment.bias),
            adjustment.if_absent,
            tuple(map(map_nonzero, adjustment.row_weights)),  # type: ignore[arg-type]
            tuple(
                ScoreTerm(label, map_nonzero(on_logit), map_nonzero(on_score))
                for label, on_logit, on_score in adjustment.terms
            ),
            related._replace(weight=map_nonzero(related.weight)) if related else None,
        )

    calibration = {
        name: Calibration(*map(function, values)) for name, values in weights.calibration.items()
    }
    adjustments = {name: map_adjustment(value) for name, value in weights.adjustments.items()}
    return replace(weights, calibration=calibration, adjustments=adjustments)


def _replace_strength(rule: Relation, strength: float) -> Relation:
    if abs(strength - rule.strength) < _STRENGTH_MARGIN:
        return rule
    if rule.derived:
        raise EntailError(
            f"{rule.source or rule}: a clause gives this rule, so there is no line for its trained "
            f"strength. Train with layer.{STRENGTH_LOGIT}.requires_grad_(False)."
        )
    strength = min(max(strength, _STRENGTH_MARGIN), 1 - _STRENGTH_MARGIN)
    return replace(rule, strength=round(strength, _SIGNIFICANT_DIGITS))
