"""Rules on two labels, and the statistical tests that select rules.

Each kind of rule says that one cell of the pair's 2 x 2 contingency table is empty. The rows in
that cell are its exceptions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaln

from entail_logic.logic.relations import Evidence, Literal, Relation
from entail_logic.mining.counts import CountArray, LabelIndices, PairCounts

KINDS = ("implies", "exclusive", "at_least_one")
IMPLIES, EXCLUSIVE, AT_LEAST_ONE = range(len(KINDS))

FALSE_DISCOVERY_RATE = 0.05
FAMILYWISE_ERROR_RATE = 0.01  # the probability of any discovery among independent labels
_MAX_NEAR_MISSES_PER_ROW = 0.01
_TAIL_TOLERANCE = 1e-12  # relative size of the last term in a hypergeometric tail
_BLOCK_CELLS = 2**16


@dataclass(frozen=True, eq=False)
class PairRules:
    """Candidate rules as parallel arrays. Indexing selects rules.

    A label is *at risk* in a row if it has the value that it has in an exception. For `implies`,
    `first_at_risk` rows have the first label, and `second_at_risk` rows lack the second.
    """

    kinds: CountArray  # indices into KINDS
    firsts: CountArray
    seconds: CountArray
    row_counts: CountArray  # rows where both labels are known
    first_at_risk: CountArray
    second_at_risk: CountArray
    exceptions: CountArray

    def __len__(self) -> int:
        return len(self.exceptions)

    def __getitem__(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> PairRules:
        return PairRules(*(field[selection] for field in vars(self).values()))

    @property
    def support(self) -> CountArray:
        """The number of rows that test each rule and satisfy it."""
        only_first = self.first_at_risk - self.exceptions
        only_one = only_first + self.second_at_risk - self.exceptions
        return np.choose(self.kinds, [only_first, only_one, self.row_counts - self.exceptions])

    @property
    def tested_counts(self) -> CountArray:
        """The rows with an implication's antecedent; for other kinds, the smaller count at risk."""
        min_at_risk = np.minimum(self.first_at_risk, self.second_at_risk)
        return np.where(self.kinds == IMPLIES, self.first_at_risk, min_at_risk)

    @property
    def expected_exceptions(self) -> NDArray[np.float64]:
        """The mean number of exceptions if the labels were independent."""
        return self.first_at_risk * (self.second_at_risk / np.maximum(self.row_counts, 1))

    def compute_p_values(self) -> NDArray[np.float64]:
        """Return the probability that independent labels have at most this many exceptions."""
        return compute_fisher_p_values(
            self.exceptions, self.row_counts, self.first_at_risk, self.second_at_risk
        )

    def to_relations(self, names: tuple[str, ...], strengths: ArrayLike = 1.0) -> list[Relation]:
        """Return the rules with their evidence. `names` has the name of each column."""
        evidence = map(
            Evidence,
            self.support.tolist(),
            self.exceptions.tolist(),
            self.compute_p_values().tolist(),
            strict=True,
        )
        return [
            Relation(
                KINDS[kind],
                (Literal(names[first]), Literal(names[second])),
                strength=strength,
                evidence=rule_evidence,
            )
            for kind, first, second, strength, rule_evidence in zip(
                self.kinds.tolist(),
                self.firsts.tolist(),
                self.seconds.tolist(),
                np.broadcast_to(strengths, len(self)).tolist(),
                evidence,
                strict=True,
            )
        ]

    def to_matrix(self, kind: int, label_count: int) -> NDArray[np.bool_]:
        """Return the adjacency matrix of the rules of one kind, symmetric but for `IMPLIES`."""
        matrix, is_selected = np.zeros((label_count, label_count), bool), self.kinds == kind
        matrix[self.firsts[is_selected], self.seconds[is_selected]] = True
        return matrix if kind == IMPLIES else matrix | matrix.T


type PairPredicate = Callable[[PairRules], NDArray[np.bool_]]


def build_pair_rules(
    counts: PairCounts, kinds: ArrayLike, firsts: LabelIndices, seconds: LabelIndices
) -> PairRules:
    """Return the rules of `kinds` on the columns `firsts` and `seconds`, which are broadcast."""
    row_counts, first_counts, second_counts, joint_counts = counts.get_contingency(firsts, seconds)
    # The value of each label in an exception.
    first_value, second_value = np.not_equal(kinds, AT_LEAST_ONE), np.equal(kinds, EXCLUSIVE)
    first_at_risk = np.where(first_value, first_counts, row_counts - first_counts)
    second_at_risk = np.where(second_value, second_counts, row_counts - second_counts)
    at_risk_with_second = np.where(first_value, joint_counts, second_counts - joint_counts)
    exceptions = np.where(second_value, at_risk_with_second, first_at_risk - at_risk_with_second)
    fields = kinds, firsts, seconds, row_counts, first_at_risk, second_at_risk, exceptions
    return PairRules(*np.broadcast_arrays(*fields))


def find_pair_rules(
    counts: PairCounts, kinds: Iterable[str], predicate: PairPredicate
) -> PairRules:
    """Return all rules of `kinds`, on labels that vary, that satisfy `predicate`."""
    blocks = [np.empty((3, 0), np.intp)]
    for kind in sorted(map(KINDS.index, kinds)):
        firsts, seconds = np.nonzero(mask_pair_rules(counts, kind, predicate))
        blocks.append(np.array([np.full(len(firsts), kind), firsts, seconds]))
    return build_pair_rules(counts, *np.hstack(blocks))


def mask_pair_rules(counts: PairCounts, kind: int, predicate: PairPredicate) -> NDArray[np.bool_]:
    """Like `find_pair_rules`, as a matrix for one kind. Symmetric kinds use the upper triangle."""
    columns, is_varying = np.arange(len(counts.names)), counts.is_varying
    mask = np.zeros(counts.cooccurrences.shape, bool)
    block_size = max(_BLOCK_CELLS // len(columns), 1)
    for start in range(0, len(columns), block_size):
        block = slice(start, start + block_size), slice(0 if kind == IMPLIES else start, None)
        firsts, seconds = columns[block[0], None], columns[block[1]]
        is_candidate = firsts != seconds if kind == IMPLIES else firsts < seconds
        is_candidate &= is_varying[firsts] & is_varying[seconds]
        mask[block] = is_candidate & predicate(build_pair_rules(counts, kind, firsts, seconds))
    return mask


def compute_fisher_p_values(
    overlaps: CountArray,
    row_counts: CountArray,
    first_counts: CountArray,
    second_counts: CountArray,
) -> NDArray[np.float64]:
    """Return Fisher's one-sided p-value that two events share at most `overlaps` rows.

    It is 1 where the overlap exceeds its mean under independence. `scipy.stats.hypergeom.cdf` gives
    the same tail, but takes milliseconds for each table with many rows.
    """
    cells = [
        overlaps,
        first_counts - overlaps,
        second_counts - overlaps,
        row_counts - first_counts - second_counts + overlaps,
    ]
    margins = [first_counts, row_counts - first_counts, second_counts, row_counts - second_counts]
    log_numerators = sum(gammaln(count + 1) for count in margins) - gammaln(row_counts + 1)
    terms = np.exp(log_numerators - sum(gammaln(count + 1) for count in cells))
    is_lower_tail = overlaps * row_counts <= first_counts * second_counts
    p_values = np.where(is_lower_tail, terms, 1)

    # Add the tables with smaller overlaps, each from the one before by the ratio of their terms.
    pending = np.flatnonzero(is_lower_tail & (overlaps > 0))
    both, only_first, only_second, neither = np.array(cells, float)[:, pending]
    terms, step = terms[pending], 0
    while (terms > _TAIL_TOLERANCE * p_values[pending]).any():
        terms *= (both - step) * (neither - step)
        step += 1
        terms /= (only_first + step) * (only_second + step)
        p_values[pending] += terms
    return np.minimum(p_values, 1)


def select_discoveries(p_values: NDArray[np.float64], test_count: int) -> NDArray[np.intp]:
    """Return the indices that the Benjamini-Hochberg procedure accepts, by increasing p-value.

    There are none unless Simes's test rejects the global null at `FAMILYWISE_ERROR_RATE`. Tests
    beyond those in `p_values` count as not significant.
    """
    candidates = np.flatnonzero(p_values <= FALSE_DISCOVERY_RATE)
    order = candidates[np.argsort(p_values[candidates], kind="stable")]
    adjusted = p_values[order] * test_count / np.arange(1, len(order) + 1)
    if not (adjusted <= FAMILYWISE_ERROR_RATE).any():
        return order[:0]
    return order[: np.flatnonzero(adjusted <= FALSE_DISCOVERY_RATE)[-1] + 1]


class ReliabilityCriterion(NamedTuple):
    """The bound on near misses among a rule's peers, under which the rule may be hard."""

    max_exceptions: int  # of a near miss
    peer_factor: float  # peers have at least 1 / peer_factor of the rule's expected exceptions
    max_miss_ratio: float  # near misses per exception-free peer


# Weakly related labels seldom co-occur in every row, so few false implications are exception-free.
# Rare labels often never co-occur, so many false exclusions are.
IMPLICATION_CRITERION = ReliabilityCriterion(max_exceptions=1, peer_factor=2, max_miss_ratio=0.1)
STRICT_CRITERION = ReliabilityCriterion(max_exceptions=3, peer_factor=4, max_miss_ratio=0.05)


def mask_reliable_rules(
    exceptions: NDArray[np.number],
    expected_exceptions: NDArray[np.float64],
    row_count: int,
    criterion: ReliabilityCriterion,
) -> NDArray[np.bool_]:
    """Return which of some significant rules, all of one kind, should hold on new rows.

    A p-value shows that labels are related, not that exceptions are impossible. But false
    exception-free rules are accompanied by near misses, rules with very few exceptions, and true
    rules are not. So near misses estimate the number of false rules, like decoys in a target-decoy
    search. They also give the Good-Turing estimate of the rate of new rows that violate a rule.
    Rules are accepted by decreasing evidence, as far as both estimates are low.
    """
    ranked = np.flatnonzero(exceptions <= criterion.max_exceptions)
    ranked = ranked[np.argsort(-expected_exceptions[ranked])]
    evidence = expected_exceptions[ranked]
    peer_counts = np.searchsorted(-evidence, -evidence / criterion.peer_factor, side="right")
    miss_counts = np.cumsum(exceptions[ranked] > 0)[peer_counts - 1]
    max_miss_counts = np.minimum(
        criterion.max_miss_ratio * (peer_counts - miss_counts), _MAX_NEAR_MISSES_PER_ROW * row_count
    )
    min_evidence = evidence[miss_counts <= max_miss_counts].min(initial=np.inf)
    return (exceptions == 0) & (expected_exceptions >= min_evidence)
