"""Folding leaks into the weights of a graph's variables, and recovering their marginals.

It is written against `WeightOps`, so that every back end shares it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from entail_logic.logic.model import Logic
from entail_logic.weights.ops import IndexArray


class WeightOps[T](Protocol):
    """Operations on the columns of a batch. Weights are positive, and may be stored as logs."""

    def take(self, values: T, columns: IndexArray, /) -> T: ...

    def join(self, parts: Sequence[T], /) -> T: ...

    def one_plus(self, weights: T, /) -> T: ...

    def reciprocal(self, weights: T, /) -> T: ...

    def product(self, first: T, second: T, /) -> T:
        """Multiply two batches of weights."""

    def multiply_at(self, weights: T, positions: IndexArray, factors: T, /) -> T:
        """Multiply each factor into the weight at its position. Positions may repeat."""

    def interpolate(self, start: T, end: T, fraction: T, /) -> T:
        """Return the probabilities start + fraction * (end - start). `fraction` is a weight."""

    def remainder(self, probabilities: T, sets: IndexArray, set_count: int, /) -> T:
        """For each set, return 1 minus the sum of its members' probabilities, and at least 0."""


class LeakFolding:
    """Maps between the inputs and the graph's variables.

    The inputs are the labels, followed by the active leaks if `included`. A leak belongs either to
    the head of implications, or to an exclusive set, in which case it has no head.

    Attributes
    ----------
    width : int
        The number of inputs.
    labels, headed, headless : IndexArray
        The input columns of the labels, of the leaks with a head, and of those without.
    """

    def __init__(self, logic: Logic, included: bool) -> None:
        leaks = logic.active_leaks if included else ()
        columns = {label: column for column, label in enumerate(logic.labels)}
        has_head = np.array([leak.head is not None for leak in leaks], bool)
        sets = [leak.members for leak in leaks if leak.head is None]
        self.width = len(columns) + len(leaks)
        self.labels = np.arange(len(columns))
        self.headed = len(columns) + np.flatnonzero(has_head)
        self.headless = len(columns) + np.flatnonzero(~has_head)
        self._heads = np.array([columns[leak.head] for leak in leaks if leak.head is not None], int)
        self._members = np.array([columns[label] for members in sets for label in members], int)
        self._member_sets = np.repeat(np.arange(len(sets)), [len(members) for members in sets])

    def fold[T](self, ops: WeightOps[T], odds: T) -> T:
        """Return the weights of the labels, then of each head's leak being its only cause.

        Without leak inputs, the graph's variables for the latter have weight 1. The graph's total
        must be multiplied by the odds of the `headless` inputs.
        """
        leak_odds = ops.take(odds, self.headed)
        leak_totals = ops.one_plus(leak_odds)
        only_cause_weights = ops.product(leak_odds, ops.reciprocal(leak_totals))
        weights = ops.multiply_at(ops.take(odds, self.labels), self._heads, leak_totals)
        # Dividing by a set's leak odds leaves 1 for no member, and their inverse for one member.
        inverses = ops.take(ops.reciprocal(ops.take(odds, self.headless)), self._member_sets)
        return ops.join([ops.multiply_at(weights, self._members, inverses), only_cause_weights])

    def unfold[T](self, ops: WeightOps[T], weights: T, marginals: T) -> T:
        """Return the inputs' marginals, from the `weights` that `fold` gave and their marginals."""
        only_cause_columns = len(self.labels) + np.arange(len(self.headed))
        # A head's leak is true where it is the only cause, and unconstrained if there is another.
        headed = ops.interpolate(
            ops.take(marginals, only_cause_columns),
            ops.take(marginals, self._heads),
            ops.take(weights, only_cause_columns),
        )
        headless = ops.remainder(
            ops.take(marginals, self._members), self._member_sets, len(self.headless)
        )
        order = np.argsort(np.concatenate([self.labels, self.headed, self.headless]))
        return ops.take(ops.join([ops.take(marginals, self.labels), headed, headless]), order)
