"""A weight for each number of labels in a row, and the equivalent soft cardinality bounds.

The step from k to k + 1 labels is one bound over all labels: `at_most(k)` where the weight falls,
and `at_least(k + 1)` where it rises. Its strength is 1 minus the ratio of the two weights.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul

from entail_logic.logic.relations import Relation

_MIN_DIGITS, _MAX_DIGITS = 3, 17  # significant digits of a written weight
_STRENGTH_DECIMALS = 14  # so that weights which differ only by rounding give the same steps
_MIN_RELATIVE_WEIGHT = 1e-9  # stock ProbLog keeps 15 decimals of a number
_MAX_STEP_COUNT = 200
_MINED_GROUP = "mined"


@dataclass(frozen=True)
class CardinalityWeights:
    """The weights of at most `first` labels, of one more, and so on. The last covers all more."""

    first: int
    weights: tuple[float, ...]
    steps: tuple[Relation, ...]

    @staticmethod
    def from_weights(first: int, weights: Sequence[float]) -> CardinalityWeights:
        steps = []
        for count, (current, following) in enumerate(pairwise(weights), first):
            ratio = min(current, following) / max(current, following)
            if strength := round(1 - ratio, _STRENGTH_DECIMALS):
                kind, bound = ("at_most", count) if following < current else ("at_least", count + 1)
                steps.append(Relation(kind, (), bound, strength, over_all_labels=True))
        return CardinalityWeights(first, tuple(weights), tuple(steps))

    @property
    def mined(self) -> bool:
        return any(step.mined for step in self.steps)

    def __str__(self) -> str:
        return f"labels_per_row({self.first}, {list(self.weights)})"


def merge_cardinality_rules(relations: Iterable[Relation]) -> list[Relation | CardinalityWeights]:
    """Merge the steps that were mined, and those written as one statement, into one item each."""
    groups: dict[Hashable, list[Relation]] = defaultdict(list)
    for index, rule in enumerate(relations):
        if _is_step(rule) and rule.mined:
            groups[_MINED_GROUP].append(rule)
        elif _is_step(rule) and rule.source:
            groups[rule.source].append(rule)
        else:
            groups[index].append(rule)
    merged: list[Relation | CardinalityWeights] = []
    for key, group in groups.items():
        weights = _find_exact_weights(group) if key == _MINED_GROUP or len(group) > 1 else None
        merged += [weights] if weights else group
    return merged


def round_cardinality_rules(relations: Sequence[Relation]) -> list[Relation]:
    """Adjust the mined steps' strengths slightly, so that their weights have few digits."""
    steps = {rule.identity: rule for rule in relations if _is_step(rule) and rule.mined}
    if not (weights := _round_weights(list(steps.values()), _MIN_DIGITS)):
        return list(relations)
    rounded = [
        replace(steps[step.identity], strength=step.strength)
        for step in weights.steps
        if step.identity in steps
    ]
    return rounded + [rule for rule in relations if not (_is_step(rule) and rule.mined)]


def _is_step(rule: Relation) -> bool:
    is_bound = rule.kind == "at_most" or (rule.kind == "at_least" and rule.count > 0)
    return rule.over_all_labels and is_bound and 0 < rule.strength < 1


def _find_exact_weights(steps: Sequence[Relation]) -> CardinalityWeights | None:
    """Find the weights with the fewest digits that give exactly these steps, if any do."""
    steps = sorted(steps, key=_get_lower_count)
    for digits in range(_MIN_DIGITS, _MAX_DIGITS + 1):
        weights = _round_weights(steps, digits)
        if weights and list(map(str, weights.steps)) == list(map(str, steps)):
            return replace(weights, steps=tuple(steps))
    return None


def _round_weights(steps: Sequence[Relation], digits: int) -> CardinalityWeights | None:
    """Convert steps to weights of `digits` digits, or None if their range is too wide to write."""
    counts = list(map(_get_lower_count, steps))
    if not counts or max(counts) - min(counts) > _MAX_STEP_COUNT:
        return None
    first = min(counts)
    ratios = [1.0] * (max(counts) - first + 1)
    for count, step in zip(counts, steps, strict=True):
        ratios[count - first] *= (1 - step.strength) ** (1 if step.kind == "at_most" else -1)
    weights = list(accumulate(ratios, mul, initial=1.0))
    if not 1e-100 < min(weights) <= max(weights) < 1e100:
        return None
    unit = max(weights) if min(weights) / max(weights) >= _MIN_RELATIVE_WEIGHT else min(weights)
    return CardinalityWeights.from_weights(
        first, [float(f"{w / unit:.{digits}g}") for w in weights]
    )


def _get_lower_count(step: Relation) -> int:
    """Return k, for the step from k to k + 1 labels."""
    return step.count - 1 if step.kind == "at_least" else step.count
