"""`reconcile`, against an exact quadratic-programming solver."""

import itertools
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import nnls
from scipy.special import expit

import entail_logic as el
from entail_logic.backends.projection import newton
from entail_logic.data.scores import SparseScores
from entail_logic.logic.implications import ImplicationGraph
from entail_logic.logic.linear import to_linear_bounds
from entail_logic.logic.relations import Evidence
from tests.worlds import list_valid_worlds, make_random_rules, make_relation

SCORES = Path(__file__).parents[3] / "shared" / "scores"
PETS = el.hierarchy({"cat": "mammal", "dog": "mammal", "mammal": "animal"})


def project_exactly(row, matrix, limits, weights=None):
    """The weighted projection onto the box and matrix @ x <= limits.

    Lawson and Hanson's least-distance programming, which is an active-set method.
    """
    size = len(row)
    scale = np.ones(size) if weights is None else weights**-0.5
    matrix = np.vstack([matrix, np.eye(size), -np.eye(size)])
    excess = matrix @ row - np.r_[limits, np.ones(size), np.zeros(size)] - 1e-12
    system, goal = np.vstack([-(matrix * scale).T, excess]), np.r_[np.zeros(size), 1]
    residual = system @ nnls(system, goal, maxiter=100_000)[0] - goal
    return row - scale * residual[:-1] / residual[-1]


def build_inequalities(rules):
    """A gate bounds the sum of its literals. Nested ones go by the library, as tested below."""
    position = {label: index for index, label in enumerate(rules.labels)}
    matrix, limits = [], []
    for rule in (part for each in rules.relations if each.hard for part in each.parts):
        if rule.kind == "broken":
            for coefficients, limit in to_linear_bounds(rule):
                matrix.append([coefficients.get(label, 0) for label in position])
                limits.append(limit)
            continue
        ((inputs, low, high),) = rule.condition
        row, negated = np.zeros(len(position)), sum(not item.positive for item in inputs)
        for label, positive in inputs:
            row[position[label]] += 1 if positive else -1
        matrix += [row, -row]
        limits += [high - negated, negated - low]
    return np.reshape(matrix, (-1, len(position))), np.array(limits)


def make_random_hierarchy(rng, size, extra_links, has_cycles=False):
    pairs = [(child, rng.integers(child)) for child in range(1, size) if rng.random() < 0.9]
    pairs += [sorted(rng.choice(size, 2, replace=False), reverse=True) for _ in range(extra_links)]
    pairs += [rng.choice(size, 2, replace=False) for _ in range(3 * has_cycles)]
    rules = [make_relation("implies", f"t{child}", f"t{parent}") for child, parent in pairs]
    return el.Rules._from_relations(rules, tuple(f"t{number}" for number in rng.permutation(size)))


def add_random_sets(rng, rules, kinds=("exclusive", "never")):
    sets = [make_relation(kind, *rng.choice(rules.labels, 3, replace=False)) for kind in kinds * 2]
    return el.Rules._from_relations((*rules.relations, *sets), rules.labels)


def remove_soft_rules(rules):
    return rules._replace_logic(relations=tuple(rule for rule in rules.relations if rule.hard))


def assert_ordered(rules, result):
    children, parents = ImplicationGraph(rules.logic).parents.nonzero()
    assert not (result[:, children] > result[:, parents]).any()


def to_sparse_scores(rows):
    frame = pd.DataFrame(rows)
    cells = frame.notna().to_numpy().nonzero()
    matrix = sparse.csr_array((frame.to_numpy(float)[cells], cells), frame.shape)
    return SparseScores(tuple(frame.columns), matrix, frame.index)


def to_records(scores):
    frame = pd.DataFrame(scores.to_dense(), columns=scores.names)
    return [row.dropna().round(9).to_dict() for _, row in frame.iterrows()]


def test_rules_of_every_kind_agree_with_the_solver():
    rng = np.random.default_rng(0)
    for _ in range(250):
        rules = remove_soft_rules(make_random_rules(rng))
        rows = rng.random((4, len(rules.labels)))
        worlds = list_valid_worlds(rules, False)[1]
        if not len(worlds):
            with pytest.raises(el.EntailError, match=r"contradict|never hold"):
                el.reconcile(rows, rules)
            continue
        matrix, limits = build_inequalities(rules)
        assert (worlds @ matrix.T <= limits).all()
        result = el.reconcile(rows, rules)
        assert result == pytest.approx(
            np.array([project_exactly(r, matrix, limits) for r in rows]), abs=1e-8
        )
        assert (result @ matrix.T <= limits + 1e-11).all()
        assert_ordered(rules, result)
        assert np.array_equal(el.reconcile(result, rules), result)
        assert np.array_equal(el.reconcile(worlds, rules), worlds)


@pytest.mark.parametrize(
    ("extra_links", "has_cycles"), [(0, False), (8, False), (60, False), (5, True)]
)
@pytest.mark.parametrize("has_sets", [False, True])
def test_hierarchies_agree_with_the_solver(extra_links, has_cycles, has_sets):
    rng = np.random.default_rng(extra_links)
    for _ in range(6):
        rules = make_random_hierarchy(rng, 40, extra_links, has_cycles)
        rules = add_random_sets(rng, rules) if has_sets else rules
        rows = rng.random((19, 40)) ** rng.integers(1, 6)
        rows[:6] = np.ceil(rows[:6] * 4) / 4  # ties
        result = el.reconcile(rows, rules)
        matrix, limits = build_inequalities(rules)
        assert result == pytest.approx(
            np.array([project_exactly(r, matrix, limits) for r in rows]), abs=1e-8
        )
        assert_ordered(rules, result)
        assert np.array_equal(el.reconcile(result, rules), result)
        assert np.array_equal(el.reconcile(rows[3], rules), result[3])


@pytest.mark.parametrize(("extra_links", "has_cycles"), [(0, False), (15, False), (5, True)])
@pytest.mark.parametrize("has_sets", [False, True])
def test_absent_scores_and_padded_zeros_have_no_weight(extra_links, has_cycles, has_sets):
    rng = np.random.default_rng(extra_links)
    for _ in range(6):
        rules = make_random_hierarchy(rng, 30, extra_links, has_cycles)
        rules = add_random_sets(rng, rules) if has_sets else rules
        rows = rng.random((17, 30)) * (rng.random((17, 30)) < 0.4)
        padded = el.reconcile(rows, rules, zeros="absent")
        listed = el.reconcile(sparse.csr_array(rows), rules)
        assert listed.toarray() == pytest.approx(padded, abs=1e-9)
        ancestors = ImplicationGraph(rules.logic).ancestors.toarray()
        matrix, limits = build_inequalities(rules)
        for row, result, stored in zip(rows, padded, listed, strict=True):
            scored = row > 0
            expected = project_exactly(row, matrix, limits, np.where(scored, 1, 1e-7))
            assert result[scored] == pytest.approx(expected[scored], abs=1e-5)
            highest = (ancestors[scored] * result[scored, None]).max(axis=0, initial=0)
            assert np.array_equal(result[~scored], highest[~scored])
            assert set(stored.indices) == set(
                np.flatnonzero(scored | ancestors[scored].any(axis=0))
            )


def test_conditions_of_and_or_and_not_lose_no_label_set():
    rules = el.parse_rules(
        'broken(x) :- label("a"), (\\+label("b"); label("c"), \\+some(["d", "e"])).'
    )
    worlds = np.array(list(itertools.product([0.0, 1.0], repeat=5)))
    unchanged = (el.reconcile(worlds, rules, labels=rules.labels) == worlds).all(axis=1)
    assert worlds[unchanged].tolist() == list_valid_worlds(rules, False)[1].tolist()


def test_a_condition_with_too_many_clauses_is_refused():
    pairs = ", ".join(f'(label("a{n}"); label("b{n}"))' for n in range(14))
    with pytest.raises(el.LimitError, match=r"line 1.*too intricate"):
        el.Reconciler(el.parse_rules(f"broken(x) :- {pairs}."))


def test_top_k_lists_gain_their_ancestors_and_keep_the_rest():
    scores = to_sparse_scores([{"cat": 0.9, "animal": 0.5, "other": 0.3}, {"dog": 0.0}, {}])
    assert to_records(el.reconcile(scores, PETS)) == [
        {"cat": 0.7, "mammal": 0.7, "animal": 0.7, "other": 0.3},
        {"dog": 0.0, "mammal": 0.0, "animal": 0.0},
        {},
    ]


def test_an_absent_label_takes_what_a_rule_needs():
    rules = el.exactly_one(["a", "b", "c"]) + el.implies("x", "a") + el.implies("y", "b")
    rows = [{"a": 0.2}, {"x": 0.8, "y": 0.6}, {"x": 0.3, "y": 0.2}, {"x": 0.3, "b": 0.1, "c": 0.1}]
    assert to_records(el.reconcile(to_sparse_scores(rows), rules)) == [
        {"a": 0.2},
        {"a": 0.6, "x": 0.6, "y": 0.4, "b": 0.4},
        {"a": 0.3, "x": 0.3, "y": 0.2, "b": 0.2},
        {"a": 0.8, "x": 0.3, "b": 0.1, "c": 0.1},
    ]


def test_given_labels_agree_with_the_solver_or_are_refused():
    rng = np.random.default_rng(1)
    for _ in range(150):
        rules = remove_soft_rules(make_random_rules(rng, 6))
        worlds, size = list_valid_worlds(rules, False)[1], len(rules.labels)
        if not len(worlds):
            continue
        row, known = rng.random(size), rng.random(size) < 0.4
        given = np.where(known, rng.integers(0, 2, size), np.nan)
        if not (worlds[:, known] == given[known]).all(axis=1).any():
            with pytest.raises(el.EntailError, match="Row 0: the given labels"):
                el.reconcile(row, rules, given=given)
            continue
        result, fixed = el.reconcile(row, rules, given=given), np.eye(size)[known]
        matrix, limits = build_inequalities(rules)
        matrix, limits = (
            np.vstack([matrix, fixed, -fixed]),
            np.r_[limits, given[known], -given[known]],
        )
        assert result == pytest.approx(project_exactly(row, matrix, limits), abs=1e-8)
        assert np.array_equal(result[known], given[known])
        listed = el.reconcile(sparse.csr_array([row]), rules, given=given)
        assert listed.toarray()[0] == pytest.approx(result, abs=1e-9)


def test_given_labels_override_mined_rules_only():
    mined = replace(make_relation("exclusive", "cat", "dog"), evidence=Evidence(9))
    rules = (PETS + el.Rules._from_relations([mined])).resolved(["cat", "dog", "mammal", "animal"])
    scores = pd.DataFrame([[0.8, 0.6, 0.9, 0.9]] * 3, ["p", "q", "r"], rules.labels)
    given = pd.DataFrame({"cat": [1, 1, None], "dog": [None, 1, None]}, ["p", "q", "r"])
    expected = np.array([[1, 0, 1, 1], [1, 1, 1, 1], [0.6, 0.4, 0.9, 0.9]])
    result = el.reconcile(scores.iloc[:, ::-1], rules, given=given[::-1])
    assert result[scores.columns].to_numpy() == pytest.approx(expected)
    listed = el.reconcile(to_sparse_scores(scores), rules, given=to_sparse_scores(given))
    assert listed.to_dense() == pytest.approx(expected)
    message = r'(?s)Row 1 \(index q\).*"animal" = 0, "dog" = 1.*implies.*implies'
    with pytest.raises(el.EntailError, match=message):
        el.reconcile(scores, rules, given=given[["dog"]].assign(animal=0))


def test_each_kind_of_input_comes_back_in_its_form(tmp_path):
    import dask.dataframe as dd
    import polars as pl
    import pyarrow as pa

    (path := tmp_path / "tree.csv").write_text("child,parent\ncat,mammal\nmammal,animal\n")
    frame = pd.DataFrame({"id": ["a", "b"], "animal": [0.25, 0.5], "cat": [0.75, 0.25]})
    expected = frame.assign(animal=0.5, cat=[0.5, 0.25])
    assert el.reconcile(frame, path).equals(expected)
    assert el.reconcile(frame.astype({"cat": "float32"}), path).equals(expected)
    assert el.reconcile(frame[:0], path).shape == (0, 3)
    assert el.reconcile(frame.iloc[0], path).tolist() == ["a", 0.5, 0.5]
    assert el.reconcile(frame.to_dict("records"), path) == expected.to_dict("records")
    assert el.reconcile(pl.from_pandas(frame), path).equals(pl.from_pandas(expected))
    assert el.reconcile(pa.table(frame), path).to_pydict() == expected.to_dict("list")
    parts = dd.from_pandas(frame, 2)
    assert el.reconcile(parts, path).compute()["cat"].tolist() == [0.5, 0.25]
    assert el.reconcile(parts, path, given={"cat": 1}).compute()["animal"].tolist() == [1, 1]
    reconciler = pickle.loads(pickle.dumps(el.Reconciler(path, ["animal", "cat"])))
    assert reconciler.reconcile([0.25, 0.75]).tolist() == [0.5, 0.5]
    matrix = reconciler.reconcile(sparse.csc_matrix([[0, 0.75]]))
    assert isinstance(matrix, sparse.csc_matrix)
    assert matrix.toarray().tolist() == [[0.75, 0.75]]


@pytest.mark.parametrize("rules", [PETS, PETS + el.exclusive(["cat", "dog"])])
def test_bad_input_is_refused(rules):
    for value in (np.nan, -0.1, 1.5):
        with pytest.raises(el.EntailError, match='Row 1, column "dog"'):
            el.reconcile(pd.DataFrame({"cat": 0.5, "dog": [0.5, value], "animal": 0.5}), rules)
    with pytest.raises(el.EntailError, match='Row 1, column "dog"'):
        el.reconcile(to_sparse_scores([{"cat": 0.5, "animal": 0.5}, {"dog": 1.5}]), rules)
    with pytest.raises(el.EntailError, match="would be a guess"):
        el.reconcile(np.ones((2, 4)), rules)


def test_a_row_that_does_not_converge_is_an_error(monkeypatch):
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 0)
    rules = el.exclusive(["a", "b"]) + el.exclusive(["b", "c"])
    with pytest.raises(el.LimitError, match="Row 1 did not converge"):
        el.reconcile([[0.1, 0.1, 0.1], [0.9, 0.9, 0.8]], rules, labels=["a", "b", "c"])


@pytest.mark.parametrize("extra_links", [0, 30])
def test_threads_change_no_bit(extra_links):
    rng = np.random.default_rng(0)
    rules, rows = make_random_hierarchy(rng, 100, extra_links), rng.random((3001, 100))
    assert np.array_equal(
        el.reconcile(rows, rules, threads=1), el.reconcile(rows, rules, threads=3)
    )


@pytest.mark.parametrize("decimals", [15, 1], ids=["exact", "rounded to one digit"])
def test_no_row_of_a_real_model_gets_worse(decimals):
    if not SCORES.is_dir():
        pytest.skip("the held-out scores are not in ../shared/scores")
    for path in sorted(SCORES.glob("*.npz")):
        data = np.load(path)
        labels, truth = data["labels"].tolist(), data["Y_test"][:300]
        rules = el.hierarchy(data["hierarchy"].tolist()).resolved(labels)
        scores = expit(data["logits_test"][:300].astype(float)).round(decimals)
        errors = [((p - truth) ** 2).sum(axis=1) for p in (scores, el.reconcile(scores, rules))]
        assert (errors[1] <= errors[0] + 1e-12).all(), path.name


def test_many_overlapping_rules_converge():
    rng = np.random.default_rng(0)
    for _ in range(40):
        kinds = ("exclusive", "never", "exactly_one", "at_least_one")
        rules = add_random_sets(rng, make_random_hierarchy(rng, 30, 8), kinds)
        rows = rng.random((4, 30)) ** 10
        try:
            reconciler = el.Reconciler(rules)
        except el.EntailError:  # they contradict
            continue
        matrix, limits = build_inequalities(rules)
        expected = np.array([project_exactly(row, matrix, limits) for row in rows])
        assert reconciler.reconcile(rows) == pytest.approx(expected, abs=1e-8)
        padded = reconciler.reconcile(rows * (rng.random(rows.shape) < 0.3))
        assert (padded @ matrix.T <= limits + 1e-11).all()


@pytest.mark.parametrize("has_cycles", [False, True])
def test_closing_labels_upwards_follows_every_chain(has_cycles):
    rng = np.random.default_rng(0)
    rules = make_random_hierarchy(rng, 30, 10, has_cycles)
    ones = (rng.random((20, 30)) < 0.1).astype(int)
    expected = ones.copy()
    for child, ancestor in rules.entailments:
        expected[:, rules.labels.index(ancestor)] |= ones[:, rules.labels.index(child)]
    closed, added = ImplicationGraph(rules.logic).add_ancestors(sparse.csr_array(ones))
    assert np.array_equal(closed.toarray(), expected)
    assert added == expected.sum() - ones.sum()
