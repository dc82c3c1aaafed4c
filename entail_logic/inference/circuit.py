"""`compile` and `Circuit`: compiled rules, and the queries that they answer."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from entail_logic.inference.circuit_engine import CircuitEngine
from entail_logic.inference.engine import CircuitCompiler
from entail_logic.inference.pipeline import Pipeline, ZeroMode, choose_method
from entail_logic.intervals.bounds import Intervals, bound_results
from entail_logic.rules.loader import RuleSource, load_rules
from entail_logic.rules.ruleset import Rules, validate_label_names
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import limit_threads


def compile(
    rules: RuleSource | Iterable[RuleSource],
    labels: Iterable[str] | None = None,
    *,
    limits: Limits | None = None,
    seconds: float | None = None,
    memory_gb: float | None = None,
    max_size: int | None = None,
    cache: bool = True,
    threads: int | None = None,
    zeros: ZeroMode = "score",
) -> Circuit:
    """Compile rules once, to correct any number of rows exactly.

    Rules with no weights get ProbLog's reading, even those from a taxonomy: each score is
    independent evidence. For a taxonomy over scores that are marginals already, use `reconcile`.

    Parameters
    ----------
    rules : Rules, path, or list of these
        Anything that `load_rules` takes.
    labels : list of str, optional
        The labels and their order, for rules that do not declare them.
    limits : Limits, optional
        Bounds on each compilation.
    seconds, memory_gb : float, optional
        Replace the fields of `limits` with these names.
    max_size : int, optional
        Replaces `limits.max_size`.
    cache : bool, default True
        Whether to keep circuits in the user's cache directory, or in `$ENTAIL_LOGIC_CACHE`.
    threads : int, optional
        The most threads for recalibrating edited rules. Each query takes its own `threads`.
    zeros : {"score", "absent"}, default "score"
        Whether an exact 0 is a score, or padding that marks an absent score.

    Returns
    -------
    Circuit

    Raises
    ------
    EntailError
        If the rules are invalid or contradict each other.
    LimitError
        If compiling exceeds a limit.

    Examples
    --------
    >>> import entail_logic as el
    >>> el.compile("rules/toy.pl").labels
    ['A', 'B', 'C', 'D', 'E', 'F']
    """
    fields: dict[str, Any] = {"seconds": seconds, "memory_gb": memory_gb, "max_size": max_size}
    limits = replace(limits or Limits(), **{k: v for k, v in fields.items() if v is not None})
    names = None if labels is None else validate_label_names(labels)
    rules = (rules if isinstance(rules, Rules) else load_rules(rules, labels=names)).resolved(names)
    method = choose_method(rules, force_circuit=True)
    with limit_threads(threads):
        pipeline = Pipeline(rules, method, zeros=zeros, compiler=CircuitCompiler(limits, cache))
    pipeline.warn_of_unused_rules()
    return Circuit(pipeline)


def get_pipeline(circuit: Circuit) -> Pipeline:
    """Return the pipeline behind a circuit, for the library's own use."""
    return circuit._pipeline


class Circuit:
    """Rules compiled by `compile`, ready for any number of rows.

    Each query takes a pandas, polars, Arrow or Dask table, matched by name; an array whose columns
    are `labels` and then, optionally, `leaks`; sparse or top-k scores; or a single row. A circuit
    can be pickled, and called from several threads at once.

    Parameters
    ----------
    pipeline : Pipeline
        Built by `compile`, which is the way to get a circuit.

    Attributes
    ----------
    rules : Rules
        The rules, with weights that follow any edit.
    labels : list of str
        The labels, in the order of an array's columns.
    leaks : list of str
        The names of the optional leak inputs.
    size : int
        The number of elements of the SDD, or 0 if the weights use no circuit.

    Examples
    --------
    >>> import entail_logic as el
    >>> circuit = el.compile("rules/toy.pl")
    >>> circuit.correct([0.4, 0.25, 0.2, 0.6, 0.85, 0.3]).round(3)
    array([0.011, 0.123, 0.46 , 0.276, 0.79 , 0.06 ])
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, engine = pipeline, pipeline.engine
        self.rules, self.labels, self.leaks = pipeline.rules, pipeline.labels, pipeline.leaks
        self.size = engine.circuit.graph.size if isinstance(engine, CircuitEngine) else 0

    def __repr__(self) -> str:
        return f"<Circuit: {len(self.labels)} labels, {len(self.leaks)} leaks, size {self.size:,}>"

    def correct(
        self,
        probabilities: Any,
        threads: int | None = None,
        *,
        given: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> Any:
        """Compute each label's probability under the rules.

        Parameters
        ----------
        probabilities : array, table, sparse scores or one row, of shape (rows, labels)
            The scores.
        threads : int, optional
            The most threads to use. The default is every core.
        given : array, table or dict, optional
            Labels that are certain: 1, 0, or NaN for not given.
        dtype : {"float64", "float32"}, default "float64"
            The type of the result.

        Returns
        -------
        Same type as `probabilities`
            A table keeps its index, its column order and its other columns.

        Raises
        ------
        EntailError
            If a score is missing or outside [0, 1], or `given` contradicts the user's hard rules.

        Examples
        --------
        >>> import entail_logic as el
        >>> circuit = el.compile("rules/toy.pl")
        >>> circuit.correct([0.4, 0.25, 0.2, 0.6, 0.85, 0.3], given={"B": 1}).round(3)
        array([0.086, 1.   , 1.   , 0.6  , 0.73 , 0.055])
        """
        return self._pipeline.correct(probabilities, threads, given=given, dtype=dtype)

    def most_probable(
        self, probabilities: Any, threads: int | None = None, *, given: Any = None
    ) -> Any:
        """Find the most probable label set of each row. It breaks no hard rule.

        Parameters
        ----------
        probabilities, threads, given
            As for `correct`.

        Returns
        -------
        Same type as `probabilities`
            0 and 1 for each label. Leaks are summed out and omitted.

        Raises
        ------
        EntailError
            As for `correct`.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.compile("rules/toy.pl").most_probable([0.4, 0.25, 0.2, 0.6, 0.85, 0.3])
        array([0, 0, 0, 0, 1, 0])
        """
        return self._pipeline.most_probable(probabilities, threads, given=given)

    def decide(self, probabilities: Any, threads: int | None = None, *, given: Any = None) -> Any:
        """Find the label set of each row that suits the fit's metric. It breaks no hard rule.

        The set maximizes the sum of result minus threshold or, with no fitted thresholds, the
        probability. It breaks a user's soft rule of strength 0.999 or more only if it must.

        Parameters
        ----------
        probabilities, threads, given
            As for `correct`.

        Returns
        -------
        Same type as `probabilities`
            0 and 1 for each label.

        Raises
        ------
        EntailError
            As for `correct`.

        Examples
        --------
        >>> import entail_logic as el
        >>> el.compile(el.exactly_one(["a", "b"])).decide({"a": 0.4, "b": 0.3})
        {'a': 1, 'b': 0}
        """
        return self._pipeline.decide(probabilities, threads, given=given)

    def log_probability(
        self, probabilities: Any, threads: int | None = None, *, given: Any = None
    ) -> Any:
        """Compute the log of the probability that each row obeys the rules by chance.

        Parameters
        ----------
        probabilities, threads, given
            As for `correct`.

        Returns
        -------
        ndarray or Series of shape (rows,)
            Low values mark rows that conflict with the rules.

        Raises
        ------
        EntailError
            As for `correct`, or if the weights use no circuit.

        Examples
        --------
        >>> import entail_logic as el
        >>> circuit = el.compile("rules/toy.pl")
        >>> circuit.log_probability([[0, 0, 1, 1, 1, 0], [1, 0, 1, 1, 0, 0]]).round(1)
        array([  0. , -26.9])
        """
        return self._pipeline.log_probability(probabilities, threads, given=given)

    def top_label_sets(
        self, probabilities: Any, k: int = 3, threads: int | None = None, *, given: Any = None
    ) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
        """Find the k most probable label sets of each row. They break no hard rule.

        Parameters
        ----------
        probabilities : array, table or one row, of shape (rows, labels)
            The scores. Every label needs one.
        k : int, default 3
            The number of sets, at most 10,000.
        threads, given
            As for `correct`.

        Returns
        -------
        sets : ndarray of int8, of shape (rows, k, labels)
            0 and 1, best first, with the columns of `labels`. If a row has fewer than k valid
            sets, the rest are all -1.
        probabilities : ndarray of shape (rows, k)
            The probability of each set.

        Raises
        ------
        EntailError
            As for `correct`, or if the weights use no circuit.

        Examples
        --------
        >>> import entail_logic as el
        >>> circuit = el.compile(el.implies("cat", "pet"))
        >>> sets, probabilities = circuit.top_label_sets({"cat": 0.6, "pet": 0.5}, k=2)
        >>> sets[0, 0].tolist(), probabilities.round(3).tolist()
        ([1, 1], [[0.429, 0.286]])
        """
        return self._pipeline.find_top_label_sets(probabilities, k, threads, given)

    def label_set_log_probability(
        self, probabilities: Any, Y: Any, threads: int | None = None, *, given: Any = None
    ) -> Any:
        """Compute the log of the probability of a label set for each row.

        Parameters
        ----------
        probabilities : array, table or one row, of shape (rows, labels)
            The scores. Every label needs one.
        Y : array, table or dict
            The label sets, in any form that `given` takes. NaN and omitted labels are summed out.
        threads, given
            As for `correct`.

        Returns
        -------
        ndarray or Series of shape (rows,)
            -inf for a set that breaks a hard rule or contradicts `given`.

        Raises
        ------
        EntailError
            As for `correct`, or if the weights use no circuit.

        Examples
        --------
        >>> import numpy as np, entail_logic as el
        >>> circuit = el.compile(el.implies("cat", "pet"), ["cat", "pet"])
        >>> np.exp(circuit.label_set_log_probability([[0.6, 0.5]] * 2, [[1, 1], [1, 0]])).round(3)
        array([0.429, 0.   ])
        """
        return self._pipeline.compute_label_set_log_probability(probabilities, Y, threads, given)

    def correct_intervals(
        self, low: Any, high: Any, threads: int | None = None, *, given: Any = None
    ) -> Intervals:
        """Bound each result of `correct` over all scores from `low` to `high`.

        Parameters
        ----------
        low, high : array, table or one row, of shape (rows, labels)
            The ends of each score's interval.
        threads, given
            As for `correct`.

        Returns
        -------
        Intervals

        Raises
        ------
        EntailError
            As for `correct`, or if `low` exceeds `high`.

        Examples
        --------
        >>> import entail_logic as el
        >>> circuit = el.compile("rules/toy.pl")
        >>> bool(circuit.correct_intervals([[0.2] * 6], [[0.4] * 6]).exact.all())
        True
        """
        return bound_results(self._pipeline, low, high, given, threads)
