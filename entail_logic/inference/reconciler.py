"""`reconcile` and `Reconciler`: the nearest scores that obey rule sets of any size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from entail_logic.data.containers import get_column_names
from entail_logic.data.sparse_batches import read_listed_scores
from entail_logic.inference.pipeline import Method, Pipeline, ZeroMode, remove_fit
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules, validate_label_names
from entail_logic.utils.limits import Limits


class _CacheEntry(NamedTuple):
    rules: Rules
    key: tuple[object, ...]
    reconciler: Reconciler


_last_call: _CacheEntry | None = None  # so that a loop over batches prepares its rules once


def reconcile(
    probabilities: Any,
    rules: RuleSource | Iterable[RuleSource],
    *,
    labels: Iterable[str] | None = None,
    given: Any = None,
    threads: int | None = None,
    zeros: ZeroMode = "score",
) -> Any:
    """Move each row to the nearest scores that obey the hard rules.

    This raises the squared error of no row whose true labels obey the hard rules, and a row that
    obeys them already does not move. The user's soft rules then act at their stated strength.
    Fitted weights and mined soft rules play no part.

    Parameters
    ----------
    probabilities : array, table, sparse scores or one row, of shape (rows, labels)
        The scores. Terms of a taxonomy that are not among a table's columns are passed through.
    rules : Rules, path, or list of these
        Rule files, taxonomies or ontologies.
    labels : list of str, optional
        The names of an array's columns.
    given : array, table or dict, optional
        Labels that are certain: 1, 0, or NaN for not given.
    threads : int, optional
        The most threads to use. The default is every core.
    zeros : {"score", "absent"}, default "score"
        Whether an exact 0 is a score, or padding that marks an absent score.

    Returns
    -------
    Same type as `probabilities`
        Sparse scores also gain their labels' absent ancestors.

    Raises
    ------
    EntailError
        If a score is missing or outside [0, 1], or the hard rules contradict each other or `given`.

    Examples
    --------
    >>> import entail_logic as el
    >>> el.reconcile({"cat": 0.75, "animal": 0.25}, el.implies("cat", "animal"))
    {'cat': 0.5, 'animal': 0.5}
    """
    global _last_call
    names = None if labels is None else validate_label_names(labels)
    rules, listed = to_rules(rules, names), read_listed_scores(probabilities)
    columns = list(listed.scores.names) if listed else get_column_names(probabilities)
    key, entry = (names, columns, listed is not None, zeros), _last_call
    if entry is None or entry.rules is not rules or entry.key != key:
        resolved = rules
        if names is None and columns:
            resolved = rules._resolve_for_columns(columns, listed is not None)
        entry = _last_call = _CacheEntry(rules, key, Reconciler(resolved, names, zeros=zeros))
    return entry.reconciler.reconcile(probabilities, given=given, threads=threads)


class Reconciler:
    """Rules prepared for `reconcile`. It can be pickled, and called from several threads at once.

    Parameters
    ----------
    rules : Rules, path, or list of these
        Rule files, taxonomies or ontologies.
    labels : list of str, optional
        The labels and their order, for rules that do not declare them.
    zeros : {"score", "absent"}, default "score"
        Whether an exact 0 is a score, or padding that marks an absent score.
    limits : Limits, optional
        Bounds on compiling the user's soft rules, and on the time to solve decisions.

    Attributes
    ----------
    rules : Rules
    labels : list of str
        The labels, in the order of an array's columns.

    Raises
    ------
    EntailError
        If the rules are invalid or contradict each other.

    Examples
    --------
    >>> import entail_logic as el
    >>> el.Reconciler(el.exactly_one(["a", "b"]), ["a", "b"]).reconcile([0.75, 0.5])
    array([0.625, 0.375])
    """

    def __init__(
        self,
        rules: RuleSource | Iterable[RuleSource],
        labels: Iterable[str] | None = None,
        *,
        zeros: ZeroMode = "score",
        limits: Limits | None = None,
    ) -> None:
        names = None if labels is None else validate_label_names(labels)
        self.rules = to_rules(rules, names).resolved(names)
        self._pipeline = Pipeline(remove_fit(self.rules), Method.PROJECTION, limits, zeros)
        self.labels = self._pipeline.labels

    def __repr__(self) -> str:
        return f"<Reconciler: {len(self.labels):,} labels>"

    def reconcile(
        self, probabilities: Any, *, given: Any = None, threads: int | None = None
    ) -> Any:
        """Move each row to the nearest scores that obey the hard rules.

        Parameters
        ----------
        probabilities, given, threads
            As for `entail_logic.reconcile`.

        Returns
        -------
        Same type as `probabilities`
            A table keeps its index and its other columns.

        Raises
        ------
        EntailError
            If a score is missing or outside [0, 1], or `given` contradicts the user's hard rules.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.Reconciler(el.implies("cat", "animal")).reconcile({"cat": 0.8, "animal": 0})
        {'cat': 0.4, 'animal': 0.4}
        """
        return self._pipeline.correct(probabilities, threads, given=given)

    def decide(self, probabilities: Any, *, given: Any = None, threads: int | None = None) -> Any:
        """Find the valid label set of each row with the highest sum of result minus 0.5.

        Parameters
        ----------
        probabilities, given, threads
            As for `entail_logic.reconcile`.

        Returns
        -------
        Same type as `probabilities`
            0 and 1 that break no hard rule. Sparse scores gain any absent label that a rule needs.

        Raises
        ------
        EntailError
            As for `reconcile`.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.Reconciler(el.exactly_one(["a", "b", "c"])).decide({"a": 0.4, "b": 0.3, "c": 0.3})
        {'a': 1, 'b': 0, 'c': 0}
        """
        return self._pipeline.decide(probabilities, threads, given=given)
