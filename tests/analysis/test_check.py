"""`check`, in Python and on the command line."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.inference.pipeline import Pipeline
from entail_logic.logic.relations import Evidence

ROOT = Path(__file__).resolve().parents[2]
TOY, EXTRAS = ROOT / "rules" / "toy.pl", ROOT / "rules" / "toy_extras.pl"
ROW = dict(zip("ABCDEF", [0.4, 0.25, 0.2, 0.6, 0.85, 0.3], strict=True))


@pytest.fixture
def write_edited_toy(tmp_path):
    def write_file(extra="", old="", new=""):
        (tmp_path / "edited.pl").write_text(TOY.read_text().replace(old, new, 1) + extra)
        return tmp_path / "edited.pl"

    return write_file


def test_the_verdict_comes_first_and_numbers_on_request(cli):
    short_output, long_output = cli("check", TOY), cli("check", TOY, "--numbers")
    assert short_output.code == 0
    assert short_output.out.startswith("These rules can be used. No errors, 0 warnings.")
    assert long_output.out.startswith(short_output.out)
    assert ("0.345425" in short_output.out, "0.345425" in long_output.out) == (False, True)


def test_a_forced_label_is_a_warning_with_its_lines(cli):
    result = cli("check", TOY, EXTRAS)
    assert result.code == 0
    assert result.out.split("\n\n")[1].split("\n")[:-1] == [
        'Warning: "C" is forced to be always true, by:',
        f'  {TOY}, line 14: implies("D", "C")',
        f'  {EXTRAS}, line 9: at_least_one(["C", "F"])',
        f'  {EXTRAS}, line 14: implies("F", "D") (from the table in {EXTRAS}, line 12)',
    ]


@pytest.mark.parametrize(
    ("edit", "expected_text"),
    [
        ({"extra": 'implies("A", "C").'}, 'implies("A", "C") is redundant'),
        ({"extra": 'implies("A", "B").'}, 'implies("A", "B") is redundant'),
        ({"extra": '0.5::never(["A", "E"]).'}, "is redundant"),
        ({"old": 'implies("A", "B").'}, 'leak("B", ["A"]) is orphaned'),
        ({"old": "exclusive([", "new": "0.9::exclusive(["}, "is orphaned"),
        ({"extra": 'k("A", x). never([X]) :- k(X, y).'}, "gives no rule"),
        ({"extra": '0.5::never(["D"]). 0.5::never(["D"]).'}, "stated 2 times"),
    ],
)
def test_each_warning(edit, expected_text, write_edited_toy):
    result = el.check(write_edited_toy(**edit))
    assert result.ok
    assert [expected_text in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize(
    "extra", ['implys("A", "D").', 'never(["a"]).', 'at_least(2, ["A", "E"]).']
)
def test_errors_stop_check_and_correct(extra, write_edited_toy, cli, tmp_path):
    path, line = write_edited_toy(extra), TOY.read_text().count("\n") + 1
    pd.DataFrame([ROW]).to_csv(tmp_path / "row.csv", index=False)
    for result in cli("check", path), cli("correct", tmp_path / "row.csv", "--rules", path):
        assert result.code == 1
        assert f"edited.pl, line {line}" in result.err


def test_data_gives_support_and_the_rows_that_violate_a_rule():
    Y = pd.DataFrame({"a": [1, 1, 0, 0], "b": [1, 0, 1, 0]}, index=list("wxyz"))
    result = el.check(el.implies("a", "b") + el.at_most(1), Y=Y)
    assert result.support[["support", "rows"]].to_numpy().tolist() == [[1, ["x"]], [3, ["w"]]]
    assert result.ok
    assert "The data breaks 2 hard rules" in str(result)
    assert "no label" in el.check(TOY, Y=Y).errors[0]


def test_unknown_labels_count_neither_for_nor_against():
    Y = pd.DataFrame({"a": [1, 1, 1, np.nan, np.nan, 0], "b": [1, 0, np.nan, 1, 0, np.nan]})
    result = el.check(el.implies("A", "b") + el.at_least_one(["A", "b"]), Y=Y)
    assert result.support[["support", "rows"]].to_numpy().tolist() == [[1, [1]], [4, []]]


def test_ontology_messages_have_term_names_and_a_hierarchy_hint(tmp_path):
    terms = [
        ("T:1", "cat", "is_a: T:2\nis_a: T:3"),
        ("T:2", "pet", "is_a: T:3"),
        ("T:3", "all", ""),
    ]
    obo = tmp_path / "pets.obo"
    obo.write_text("".join("[Term]\nid: {}\nname: {}\n{}\n\n".format(*term) for term in terms))
    assert el.check(obo).warnings == []
    Y = pd.DataFrame({"T:1": [1, 0], "T:2": [0, 1]})
    (warning,) = el.check(obo, Y=Y).warnings
    assert ("% cat -> pet" in warning, "0.9::" in warning) == (True, False)
    el.load_rules(obo).save(saved := tmp_path / "pets.pl")
    assert '"T:1" (cat) is forced' in str(el.check(saved, el.never(["T:2"])))


def test_an_edit_after_fitting_is_a_note():
    fitted = el.load_rules(TOY)._mark_fitted()
    assert el.check(fitted).notes == []
    result = el.check(fitted + el.implies("E", "C"))
    assert (len(result.notes), result.warnings) == (1, [])


def test_bypassed_terms_are_listed():
    result = el.check(el.hierarchy({"cat": "mamal", "mammal": "animal"}), labels=["cat", "animal"])
    assert '"mamal", "mammal"' in result.warnings[0]


def test_check_reads_data_and_labels(cli):
    photos = ROOT / "rules" / "photos.pl"
    out = cli("check", photos, "--data", ROOT / "examples" / "data" / "tags.csv", "--numbers").out
    assert '400       0  exactly_one(["indoor", "outdoor"])' in out
    assert cli("check", EXTRAS).code == 1
    assert cli("check", EXTRAS, "--labels", "A,B,C,D,E,F").code == 0


def test_mined_rules_are_redundant_only_beside_user_rules(tmp_path):
    path = tmp_path / "rules.pl"
    mined = 'implies("a", "b").  % support 9\nexclusive(["a", "c"]).  % support 9\n'
    path.write_text(mined + 'exclusive(["b", "c"]).  % support 9\n')
    assert el.check(path).warnings == []
    path.write_text(mined + 'exclusive(["b", "c"]).\n')
    assert 'exclusive(["a", "c"]) is redundant' in el.check(path).warnings[0]


NO_RULES, SOFT_RULE = el.Rules(), el.never(["a", "b"], strength=0.9)
MINED_RULE = el.Rules._from_relations([replace(SOFT_RULE.relations[0], evidence=Evidence(9))])


def fit_with_rules(rules, mixture_weight):
    """Return `rules` inside a fit, as in a file of format 2."""
    rules = rules.resolved(list("abc"))
    return rules._replace_weights(fitted_for=rules.logic, mixture_weight=mixture_weight)


@pytest.mark.parametrize(
    ("in_fit", "added", "mixture_weight", "kind", "expected_text", "has_effect"),
    [
        (NO_RULES, SOFT_RULE, 1, "Note", "at their stated strength, after the fit", True),
        (NO_RULES, SOFT_RULE, 0, "Note", "at their stated strength, after the fit", True),
        (SOFT_RULE, NO_RULES, 1, "Note", "inside the fit, whose weights offset", True),
        (SOFT_RULE, NO_RULES, 0, "Warning", "no effect, as they are inside a fit", False),
        (MINED_RULE, NO_RULES, 1, "Note", "Each fit sets their strengths", True),
        (MINED_RULE, NO_RULES, 0, "Note", "They have no effect", False),
        (
            NO_RULES,
            el.never(["a", "b"], strength="learn"),
            1,
            "Warning",
            "no effect until a fit",
            False,
        ),
    ],
)
def test_each_kind_of_soft_rule_is_described_as_it_acts(
    in_fit, added, mixture_weight, kind, expected_text, has_effect
):
    rules = fit_with_rules(in_fit, mixture_weight) + added
    (finding,) = [text for text in el.check(rules).format_findings() if "were changed" not in text]
    assert finding.startswith(kind)
    assert expected_text in finding
    result = Pipeline(rules.resolved()).correct([0.9, 0.9, 0.5])
    assert (result[0] < 0.89) == has_effect


@pytest.mark.parametrize("mixture_weight", [0, 1])
def test_a_learned_strength_acts_and_is_reported(mixture_weight):
    rules = el.parse_rules('t(_)::never(["a", "b"]).').resolved(list("abc"))
    rules = rules._replace_logic(relations=(replace(rules.relations[0], strength=0.9),))
    rules = rules._replace_weights(fitted_for=rules.logic, mixture_weight=mixture_weight)
    result = el.check(rules)
    assert result.warnings == []
    assert "act at the strength that a fit learned" in result.notes[0]
    assert Pipeline(rules).correct([0.9, 0.9, 0.5])[0] == pytest.approx(0.631, abs=1e-3)


def test_any_hard_rule_under_a_mixture_gets_no_warning():
    assert el.check(fit_with_rules(el.at_least(2, ["a", "b", "c"]), 0.5)).warnings == []
