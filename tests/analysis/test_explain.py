"""The parts of `explain` sum to the result of `correct`, for every method and input."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit

import entail_logic as el
from entail_logic.analysis.explanation import Explanation
from entail_logic.data.scores import SparseScores
from entail_logic.inference.pipeline import Pipeline
from entail_logic.logic.relations import Evidence
from entail_logic.weights.model import Combination, ModelWeights
from tests.stock import compute_stock_marginals
from tests.worlds import list_valid_worlds, make_random_rules, make_relation

ROOT = Path(__file__).resolve().parents[2]
TOY, EXTRAS = ROOT / "rules" / "toy.pl", ROOT / "rules" / "toy_extras.pl"
ROW = dict(zip("ABCDEF", [0.4, 0.25, 0.2, 0.6, 0.85, 0.3], strict=True))


@pytest.fixture(scope="module")
def photos():
    directory = ROOT / "examples" / "data"
    Y, P = (pd.read_csv(directory / name, index_col=0) for name in ("tags.csv", "scores.csv"))
    return el.Corrector(directory / "taxonomy.tsv", kinds="implies").fit(P, Y).rules_, P


def assert_parts_sum_to(explanation, after):
    assert explanation.after == pytest.approx(after, abs=1e-12)
    assert explanation.calibrated + sum(explanation.others.values()) == pytest.approx(
        explanation.adjusted
    )
    assert explanation.adjusted + explanation.effects["effect"].sum() == pytest.approx(
        after, abs=1e-5
    )


def test_one_implication_moves_both_its_labels():
    rules, row = el.implies("a", "b"), {"a": 0.3, "b": 0.8}
    assert str(el.explain(rules, row, "a")).splitlines() == [
        '"a": 0.3000 before, 0.2553 after',
        "  0.3000  the score",
        " +0.0000  calibration",
        " -0.0447  the rules",
        '         -0.0447  implies("a", "b")',
        "  0.2553  the result",
    ]
    assert el.explain(rules, row, "b").effects["effect"][0] == pytest.approx(0.8 / 0.94 - 0.8)


@pytest.mark.parametrize("given", [None, {"sea": 1, "night": 0}])
@pytest.mark.parametrize(("mixture_weight", "reads_scores"), [(1, False), (0.25, True), (0, False)])
def test_fitted_weights(photos, mixture_weight, reads_scores, given):
    rules, P = photos
    circuit = el.compile(
        rules._replace_weights(mixture_weight=mixture_weight, circuit_reads_scores=reads_scores)
    )
    corrected = circuit.correct(P[:3], given=given)
    for row in range(3):
        for label in ("water", "outdoor", "beach", "person"):
            explanation = el.explain(circuit, P[:3], label, row=row, given=given)
            assert_parts_sum_to(explanation, corrected[label].iloc[row])
    assert "other labels' scores" in str(explanation)


def test_a_row_with_absent_scores(photos):
    rules, P = photos
    top_scores = SparseScores(
        tuple(P), sparse.csr_array(P.where(P.rank(axis=1) > 7, 0)[:4]), P.index[:4]
    )
    corrected = el.compile(rules).correct(top_scores)
    for row, column in zip(*corrected.matrix.nonzero(), strict=True):
        explanation = el.explain(rules, top_scores, corrected.names[column], row=row)
        assert_parts_sum_to(explanation, corrected.matrix[row, column])
    absent = corrected.names[np.isnan(corrected.to_dense()[0]).argmax()]
    with pytest.raises(el.EntailError, match="has no score for"):
        el.explain(rules, top_scores, absent, row=0)


def test_absent_scores_under_rules_that_are_no_taxonomy_and_declare_no_labels():
    top_scores = SparseScores(
        ("sea", "water"), sparse.csr_array([[0.9, 0.2], [0.3, 0]]), pd.RangeIndex(2)
    )
    assert_parts_sum_to(
        el.explain(el.implies("sea", "water"), top_scores, "sea", row=0), 0.18 / 0.28
    )


def test_an_ontology_is_reconciled_and_its_terms_are_named(cli, tmp_path):
    terms = [("1", "eye", ""), ("2", "lens", "is_a: X:1"), ("3", "iris", "is_a: X:1")]
    text = "".join(f"[Term]\nid: X:{n}\nname: {name}\n{link}\n\n" for n, name, link in terms)
    (ontology := tmp_path / "x.obo").write_text(text)
    explanation = el.explain(ontology, {"X:1": 0.1, "X:2": 0.9, "X:3": 0.8}, "eye")
    assert explanation.after == pytest.approx(0.6)
    assert explanation.effects["effect"].tolist() == pytest.approx([0.3, 0.2], abs=1e-5)
    assert str(explanation).startswith('"X:1" (eye): 0.1000 before, 0.6000 after')
    assert "lens -> eye" in str(explanation)
    with pytest.raises(el.EntailError, match="reconciled"):
        explanation.save(tmp_path / "row.pl")
    (long_form := tmp_path / "long.csv").write_text(
        "id,label,score\nr1,X:3,0.2\nr2,X:2,0.9\nr2,X:3,0.4\n"
    )
    printed = cli("explain", long_form, "--rules", ontology, "--row-id", "r2", "--label", "X:1").out
    assert '+0.9000  implies("X:2", "X:1")' in printed


def test_a_given_label_overrides_a_mined_rule():
    (rule,) = el.exclusive(["a", "b"]).relations
    mined = el.Rules._from_relations([replace(rule, evidence=Evidence(9))])
    rules, row = mined + el.implies("a", "c"), {"a": 0.2, "b": 0.5, "c": 0.3}
    explanation = el.explain(rules, row, "c", given={"a": 1, "b": 1})
    assert_parts_sum_to(explanation, 1)
    with pytest.raises(el.EntailError, match="In this row, the given labels"):
        el.explain(rules, row, "b", given={"a": 1, "c": 0})
    assert "It is given" in str(el.explain(rules, row, "a", given={"a": 1}))


def test_the_labels_per_row_statement_has_one_contribution():
    rules = el.parse_rules("labels_per_row(0, [0.1, 1, 0.3, 0.1]).").resolved(ROW)
    explanation = el.explain(rules, ROW, "A")
    assert explanation.effects["rule"].tolist() == ["labels_per_row(0, [0.1, 1.0, 0.3, 0.1])"]
    assert_parts_sum_to(explanation, el.compile(rules).correct(ROW)["A"])


@pytest.mark.parametrize("with_leaks", [False, True])
def test_the_exported_row_gives_the_same_numbers(with_leaks, tmp_path):
    weights = 'calibration("E", 0.5, -1). calibration(leak("B", ["A"]), 2, 1). logit_floor(0.2).'
    (path := tmp_path / "edited.pl").write_text(TOY.read_text() + weights)
    circuit = el.compile(el.load_rules(path, EXTRAS))
    rows = np.random.default_rng(0).random((3, 9 if with_leaks else 6))
    explanation = el.explain(circuit, rows, "E", row=2)
    explanation.save(tmp_path / "row.pl")
    expected = dict(zip(circuit.labels, circuit.correct(rows)[2], strict=False))
    assert compute_stock_marginals((tmp_path / "row.pl").read_text()) == pytest.approx(
        expected, abs=1e-9
    )
    assert_parts_sum_to(explanation, expected["E"])
    assert explanation.calibrated != pytest.approx(explanation.before)


def test_a_row_too_extreme_for_problog_gets_a_warning(tmp_path):
    explanation = el.explain(el.implies("a", "b"), {"a": 1, "b": 0}, "a")
    with pytest.warns(el.EntailWarning, match="stock ProbLog"):
        explanation.save(tmp_path / "row.pl")


def test_a_label_without_rules():
    explanation = el.explain(el.never(["a"]).resolved(["a", "b"]), [0.5, 0.3], "b")
    assert (explanation.after, len(explanation.effects)) == (0.3, 0)


def test_the_command_picks_a_row_by_position_or_id(cli, tmp_path):
    table = tmp_path / "rows.csv"
    pd.DataFrame([dict.fromkeys(ROW, 0.5), ROW]).assign(id=["1", "007"]).to_csv(table, index=False)

    def run_explain(*choice, label="C"):
        return cli("explain", table, "--rules", TOY, "--label", label, *choice)

    assert '"C": 0.2000 before, 0.4603 after' in run_explain("--row", 1, "--seconds", 20).out
    assert run_explain("--row-id", "007").out == run_explain("--row", 1).out
    for result in (
        run_explain(),
        run_explain("--row", 2),
        run_explain("--row-id", 7),
        run_explain("--row", 0, "-o", table),
    ):
        assert result.code == 1
    assert 'Did you mean "C"' in run_explain("--row", 0, label="c").err
    (given := tmp_path / "given.csv").write_text("id,D\n007,1\n1,0\n")
    assert '1.0000 after\nGiven: "D" = 1' in run_explain("--row", 1, "--given", given).out


@pytest.mark.parametrize("given", [None, {"night": 0, "beach": 1}])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("source", ["problog", "taxonomy", "circuit", "mixture", "projection"])
def test_parts_sum_to_the_result_of_each_method(photos, source, is_sparse, given):
    fitted, P = photos
    P = P[:2].assign(x=0.9, y=0.9)
    soft = el.parse_rules(
        '0.9::never(["sea", "person"]). 0.7::implies("person", "sky"). 0.9::never(["x", "y"]).'
    )
    hard = el.exactly_one(["indoor", "outdoor"]) + el.at_most(2, ["sky", "night", "person"])
    base = {
        "problog": el.implies("sea", "water") + el.implies("water", "outdoor"),
        "taxonomy": el.load_rules(ROOT / "examples" / "data" / "taxonomy.tsv"),
        "circuit": fitted._replace_weights(mixture_weight=1),
        "mixture": fitted._replace_weights(mixture_weight=0.5),
        "projection": fitted._replace_weights(mixture_weight=0),
    }[source]._replace_logic(declared_labels=tuple(P))
    rules, scores = (base + hard + soft).resolved(P), P
    if is_sparse:
        scores = SparseScores(tuple(P), sparse.csr_array(P.assign(water=0, river=0)), P.index)
    pipeline = Pipeline(rules)
    corrected = pipeline.correct(scores, given=given)
    for row in range(2):
        expected = corrected.row(row) if is_sparse else corrected.iloc[row]
        for label in ("water", "outdoor", "indoor", "person", "sky", "x"):
            explanation = el.explain(el.Circuit(pipeline), scores, label, row=row, given=given)
            assert_parts_sum_to(explanation, expected[label])
        effects = explanation.effects.query("abs(effect) > 1e-9")
        assert effects[["rule", "kind"]].to_numpy().tolist() == [
            ['0.9::never(["x", "y"])', "stated"]
        ]
        assert effects["effect"].item() == pytest.approx(0.171 / 0.271 - 0.9)


@pytest.mark.parametrize("seed", range(12))
def test_parts_sum_to_the_result_under_random_rules_and_a_mixture(seed):
    rng = np.random.default_rng(seed)
    rules = make_random_rules(rng, 6)
    while not len(list_valid_worlds(rules, False)[1]):
        rules = make_random_rules(rng, 6)
    hard_rules = tuple(rule for rule in rules.relations if rule.hard)
    rules = rules._replace_weights(
        fitted_for=replace(rules.logic, relations=hard_rules), mixture_weight=0.5
    )
    circuit, row = el.compile(rules), rng.random(len(rules.labels))
    for label, expected in zip(rules.labels, circuit.correct(row), strict=True):
        assert_parts_sum_to(el.explain(circuit, row, label), expected)


def test_a_taxonomy_beside_another_rule_is_projected():
    rules = el.hierarchy({"cat": "pet"}) + el.exclusive(["a", "b"])
    row = {"cat": 0.8, "pet": 0.2, "a": 0.1, "b": 0.1}
    assert_parts_sum_to(el.explain(rules, row, "pet"), 0.5)


def test_two_soft_rules_get_their_shapley_values(photos):
    rules, P = photos
    first = el.never(["person", "sky"], strength=0.9)
    second = el.implies("night", "person", strength=0.8)
    row = P.iloc[0].to_dict() | {"person": 0.6, "sky": 0.9, "night": 0.9}
    neither, only_first, only_second, both = (
        el.compile(sum(added, rules)).correct(row)["person"]
        for added in ([], [first], [second], [first, second])
    )
    explanation = el.explain(rules + first + second, row, "person")
    assert explanation.update_rules == {*first.relations, *second.relations}
    assert explanation.contributions[first.relations[0]] == pytest.approx(
        (only_first - neither + both - only_second) / 2
    )
    assert f"{both - neither:+.4f}  your soft rules" in str(explanation)


def test_soft_rules_are_labelled_by_how_they_act():
    in_fit = make_relation("never", "a", "b", strength=0.5)
    mined = make_relation("never", "a", "c", strength=0.5, evidence=Evidence(9))
    rules = el.Rules._from_relations([in_fit, mined], tuple("abcd"))
    rules = rules._replace_weights(fitted_for=rules.logic) + el.never(["a", "d"], strength=0.5)
    explanation = el.explain(rules, [0.9, 0.8, 0.7, 0.6], "a")
    assert sorted(explanation.effects["kind"]) == ["in fit", "mined", "stated"]
    assert "inside the fit, until a refit" in str(explanation)


def test_other_scores_the_threshold_and_the_decision_are_printed(photos):
    rules, P = photos
    explanation = el.explain(rules, P, "water", row=0)
    text, largest = str(explanation), next(iter(explanation.others))
    assert f'"{largest}" scored {P[largest].iloc[0]:.3g} (frequency ' in text
    threshold, decision = rules.weights.thresholds["water"], el.compile(rules).decide(P)["water"]
    assert text.endswith(f"{threshold:.4f}  the threshold, so the decision is {decision.iloc[0]}")
    overruled = replace(explanation, decision=1 - explanation.decision)
    assert str(overruled).endswith("to obey the rules")


def test_many_small_contributions_are_grouped_by_their_scores():
    names = [f"n{index}" for index in range(40)]
    explanation = Explanation(
        "x",
        *(0.5, 0.5, 0.6, 0.6),
        others=dict(zip(names, [0.01] * 25 + [-0.01] * 15, strict=True)),
        scores=dict(zip(names, [0.01] * 25 + [0.9] * 15, strict=True)),
        frequencies=dict.fromkeys(names, 0.1),
    )
    assert "+0.1700  17 more labels scored at or below their frequency" in str(explanation)
    assert "-0.1500  15 more labels scored above their frequency" in str(explanation)


def test_each_of_several_models_has_a_term(photos):
    P, Y = photos[1], pd.read_csv(ROOT / "examples" / "data" / "tags.csv", index_col=0)
    noisy = (0.3 * Y + 0.7 * np.random.default_rng(0).random(Y.shape)).drop(columns="sky")
    scores = {"first": P, "second": noisy}
    models = {"first": ModelWeights(on_logit=0.8), "second": ModelWeights(bias=-1, on_score=2)}
    combination = Combination(models, prior=-0.2, label_priors={"water": 0.1})
    rules = photos[0]._replace_weights(combination=combination)
    circuit = el.compile(rules)
    corrected = circuit.correct(scores)
    for label, names in [("water", ["first", "second"]), ("sky", ["first"])]:
        explanation = el.explain(rules, scores, label, row=3)
        assert_parts_sum_to(explanation, corrected[label].iloc[3])
        assert list(explanation.models) == names
        prior = combination.label_priors.get(label, combination.prior)
        assert expit(prior + sum(explanation.models.values())) == pytest.approx(explanation.before)
    assert 'to its logit, from the model "first"' in str(explanation)
    for call in (
        lambda: el.explain(rules, P, "water", row=3),
        lambda: el.audit(Y, rules, P),
        lambda: el.report(rules, Y[:200], P[:200]),
        lambda: circuit.correct_intervals(P, P),
    ):
        with pytest.raises(el.EntailError, match="combine the models"):
            call()
