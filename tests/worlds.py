"""An independent oracle: the model's definition, applied to every assignment."""

import itertools
import math

import numpy as np

from entail_logic.logic.relations import KINDS, Gate, Leak, Literal, Relation
from entail_logic.rules.ruleset import Rules
from entail_logic.weights.model import Calibration


def is_satisfied(rule, world):
    values = [world[literal.label] == literal.positive for literal in rule.literals]
    match rule.kind:
        case "implies":
            return values[1] or not values[0]
        case "excludes":
            return not (values[0] and any(values[1:]))
        case "exclusive":
            return sum(values) <= 1
        case "never":
            return not all(values)
        case "exactly_one":
            return sum(values) == 1
        case "at_least_one":
            return any(values)
        case "at_most":
            return sum(values) <= rule.count
        case "at_least":
            return sum(values) >= rule.count
    outputs = []
    for gate in rule.gates:
        inputs = [
            outputs[item] if isinstance(item, int) else world[item.label] == item.positive
            for item in gate.inputs
        ]
        outputs.append(gate.low <= sum(inputs) <= gate.high)
    return outputs[-1]


def is_leak_consistent(leak, world):
    causes = [world[member] for member in leak.members] + [world[leak.name]]
    return sum(causes) == 1 if leak.head is None else world[leak.head] == any(causes)


def list_valid_worlds(rules, with_leaks):
    """Return the names, each assignment that breaks no hard rule, and its soft rules' factor."""
    leaks = rules.active_leaks if with_leaks else ()
    names = [*rules.labels, *(leak.name for leak in leaks)]
    worlds, factors = [], []
    for values in itertools.product([False, True], repeat=len(names)):
        world = dict(zip(names, values, strict=True))
        if all(is_leak_consistent(leak, world) for leak in leaks):
            violated = (rule for rule in rules.relations if not is_satisfied(rule, world))
            if factor := math.prod(1 - rule.strength for rule in violated):
                worlds.append(values)
                factors.append(factor)
    return names, np.array(worlds), np.array(factors)


def enumerate_worlds(rules, rows, given=None):
    """Return the marginals, the log normalizers, and each label set's probability in each row."""
    names, worlds, factors = list_valid_worlds(rules, rows.shape[1] > len(rules.labels))
    true, false = np.maximum(rows, 1e-12), np.maximum(1 - rows, 1e-12)
    for column, name in enumerate(names):
        if name in rules.weights.calibration:
            scale, bias = rules.weights.calibration[name]
            p = np.clip(rows[:, column], rules.weights.floor, 1 - rules.weights.floor)
            logit = scale * np.log(np.maximum(p, 1e-12) / np.maximum(1 - p, 1e-12)) + bias
            true[:, column] = np.maximum(1 / (1 + np.exp(-logit)), 1e-12)
            false[:, column] = np.maximum(1 / (1 + np.exp(logit)), 1e-12)
    if given is not None:
        certain = np.nonzero(~np.isnan(given))
        true[certain], false[certain] = given[certain], 1 - given[certain]
    weights = np.where(worlds, true[:, None], false[:, None]).prod(axis=2) * factors
    totals = weights.sum(axis=1)
    probabilities = weights / totals[:, None]
    by_label_set = {}
    for world, probability in zip(worlds[:, : len(rules.labels)], probabilities.T, strict=True):
        by_label_set[tuple(world)] = by_label_set.get(tuple(world), 0) + probability
    return probabilities @ worlds, np.log(totals), by_label_set


def make_relation(kind, *labels, **fields):
    """`make_relation("never", "a", "-b")`: a leading minus stands for `no`."""
    literals = tuple(Literal(label.lstrip("-"), label[0] != "-") for label in labels)
    return Relation(kind, literals, **fields)


def make_random_rules(rng, max_labels=8):
    """Make rules of every kind, hard and soft, with leaks and calibration. They may contradict."""
    labels = tuple(f"L{index}" for index in range(rng.integers(2, max_labels + 1)))

    def draw_literals(count, negated_fraction=0.2):
        chosen = rng.choice(labels, min(count, len(labels)), replace=False)
        return tuple(Literal(str(label), bool(rng.random() > negated_fraction)) for label in chosen)

    def draw_gates():
        gates = []
        for _ in range(rng.integers(1, 5)):
            earlier = [index for index in range(len(gates)) if rng.random() < 0.7]
            inputs = (*draw_literals(rng.integers(0, 4)), *earlier)
            gates.append(Gate(inputs, *sorted(rng.integers(0, len(inputs) + 1, 2).tolist())))
        return tuple(gates)

    kinds = ["implies", "broken", *KINDS]
    relations, leaks = [], []
    for kind in map(str, rng.choice(kinds, rng.integers(0, 6))):
        strength = 1.0 if rng.random() < 0.7 else float(rng.uniform(0.05, 0.99))
        if kind == "broken":
            relations.append(Relation(kind, strength=strength, term="x", gates=draw_gates()))
        else:
            members = draw_literals(2 if kind == "implies" else rng.integers(2, 8))
            count = int(rng.integers(0, len(members) + 1)) if kind in ("at_most", "at_least") else 0
            relations.append(Relation(kind, members, count, strength))
    for _ in range(rng.integers(0, 4)):
        first, *rest = (literal.label for literal in draw_literals(rng.integers(2, 7)))
        leak = Leak(first, tuple(rest)) if rng.random() < 0.5 else Leak(None, (first, *rest))
        if leak not in leaks:
            leaks.append(leak)
            relations += leak.needs
    calibration = {
        name: Calibration(float(rng.uniform(-0.5, 2)), float(rng.normal()))
        for name in [*labels, *(leak.name for leak in leaks)]
        if rng.random() < 0.2
    }
    floor = float(rng.choice([0, 0.005]))
    rules = Rules._from_relations(tuple(relations), labels, tuple(leaks))
    return rules._replace_weights(calibration=calibration, floor=floor)


def make_random_rows(rng, row_count, column_count, extreme=0.3):
    """Make probabilities, of which the fraction `extreme` are exactly 0 or 1."""
    values = rng.random((row_count, column_count))
    return np.where(rng.random(values.shape) < extreme, values.round(), values)
