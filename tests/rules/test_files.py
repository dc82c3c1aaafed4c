"""Writing and reading files, combining them, and what is refused for safety."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.logic.relations import Evidence, Leak
from entail_logic.rules.problog import grounder, parser, writer
from entail_logic.weights.model import Calibration
from tests.stock import compute_stock_marginals, correct_example_row

NAMES = [
    *["a b", 'say "hi"', "it's", "back\\", "\\u0041", "two\nlines", "Élan", "007", "", "猫"],
    *["% no comment", "end. ", "/* x", "\u2028", "\ufeff", "\U000e0001", "[]", "no", "%~ x"],
]


def test_any_name_round_trips_and_runs_in_stock_problog(tmp_path):
    rules = sum(map(el.implies, NAMES, NAMES[1:], strict=False), el.Rules()).resolved(NAMES)
    leak = Leak(NAMES[1], (NAMES[0],))
    probabilities = np.linspace(0.2, 0.8, len(NAMES) + 1).tolist()
    rules = rules._replace_logic(leaks=(leak,))._replace_metadata(
        example_row=dict(zip([*NAMES, leak.name], probabilities, strict=True))
    )
    assert compute_stock_marginals(rules.text()) == pytest.approx(
        correct_example_row(rules), abs=1e-9
    )
    weights = {name: Calibration(0.1 + 0.2, -1e-17) for name in rules.metadata.example_row}
    rules = rules._replace_weights(calibration=weights, floor=0.005)._replace_metadata(
        notes=("a\nimplies(a, b).",)
    )
    rules.save(tmp_path / "names.pl")
    loaded = el.load_rules(tmp_path / "names.pl")
    assert loaded == rules
    assert loaded.text() == rules.text()


def test_evidence_round_trips(load_texts):
    evidence = Evidence(40, 1, 2.5e-07)
    mined = replace(el.implies("a", "b", strength=0.9).relations[0], evidence=evidence)
    assert load_texts(el.Rules._from_relations((mined,)).text()).relations[0].evidence == evidence


def test_three_spellings_are_one_label(load_texts):
    rules = load_texts(
        "0.3::label(cat). 0.6::label('it\\'s'). 0.5::label(\"pet\").\n"
        'is_a(cat, \'pet\'). is_a("it\'s", pet). tame("pet").\n'
        "implies(X, Y) :- is_a(X, Y), tame(Y).\n"
        "0.5::broken(odd) :- label('cat'), \\+label('it\\'s')."
    )
    assert rules.entailments == [("cat", "pet"), ("it's", "pet")]
    assert compute_stock_marginals(rules.text()) == pytest.approx(correct_example_row(rules))


def test_byte_order_mark_and_crlf_are_accepted(toy_text, load_texts):
    assert load_texts("\ufeff" + toy_text.replace("\n", "\r\n")) == load_texts(toy_text)


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "old.pl").write_bytes('never(["a"]).\nnever(["é"]).'.encode("cp1252"))
    with pytest.raises(el.EntailError, match=r"old\.pl, line 2: .*UTF-8"):
        el.load_rules(tmp_path / "old.pl")


def test_a_table_and_its_rule_may_be_in_different_files(load_texts):
    assert load_texts("is_a(a, b).", "implies(X, Y) :- is_a(X, Y).").entailments == [("a", "b")]


def test_naming_a_file_twice_counts_it_once(tmp_path):
    (tmp_path / "soft.pl").write_text("0.5::implies(a, b).")
    assert len(el.load_rules(tmp_path / "soft.pl", str(tmp_path / "soft.pl")).relations) == 1


@pytest.mark.parametrize(
    "text",
    [
        "at_most(1, S) :- all_labels(S).",
        "broken(two) :- label(X), label(Y), X \\= Y.",
        "exclusive(S) :- findall(L, possible(label(L)), S).",
    ],
)
def test_all_labels_rules_require_declared_labels(text, load_texts):
    rules = load_texts(text)
    with pytest.raises(el.EntailError, match=r"a\.pl, line 1: .*none are declared"):
        el.compile(rules)
    assert el.compile(rules, labels=["a", "b"]).correct([0.5, 0.5]) == pytest.approx([1 / 3] * 2)
    assert (rules + el.never(["c"]).resolved(["a", "c"])).resolved().labels == ("a", "c")


def test_calibration_alone_defines_its_label(load_texts):
    circuit = el.compile(load_texts('calibration("a", 2, 0).'))
    assert circuit.correct({"a": 0.75})["a"] == pytest.approx(0.9)


def test_calibration_of_deleted_leak_warns(load_texts):
    with pytest.warns(el.EntailWarning, match="line 2: there is no leak"):
        assert not load_texts(
            'implies(a, b).\ncalibration(leak("b", ["a"]), 2, 0).'
        ).weights.calibration


def test_saving_does_not_lose_a_hand_edit(toy_text, load_texts, tmp_path):
    path, rules = tmp_path / "saved.pl", load_texts(toy_text)
    el.never(["x"]).save(path)
    rules.save(path)
    path.write_text(edited := toy_text + "% mine\n")
    with pytest.raises(el.EntailError, match="edited by hand"):
        rules.save(path)
    assert path.read_text() == edited
    rules.save(path, overwrite=True)
    assert path.read_text() == rules.text()
    for old, new in [
        ("0.4::", "0.45::"),
        ('implies("A", "B").', ""),
        ("% Leaks", "% Mine.\n% Leaks"),
    ]:
        path.write_text(rules.text().replace(old, new, 1))
        with pytest.raises(el.EntailError, match="edited by hand"):
            el.never(["x"]).save(path)


def test_edit_after_fitting_is_detected(toy_text, load_texts):
    fitted = (
        load_texts(toy_text)
        ._replace_weights(calibration={"A": Calibration(2, 0)})
        ._mark_fitted()
        .text()
    )
    assert not load_texts(fitted + "% only a comment\n")._is_edited_since_fit
    edited = load_texts(fitted + 'implies("E", "C").')
    assert edited.logic.find_changes(edited.weights.fitted_for) == ([edited.relations[-1]], [])


def test_fitted_for_survives_deleting_every_rule(toy_text, load_texts):
    added = 'k("D"). broken(odd) :- k(X), label(X), \\+label("E").\nnever(["D", no("F")]).\n'
    rules = load_texts(toy_text + added + "t(_)::at_most(2, S) :- all_labels(S).")
    fitted = rules._replace_weights(calibration={"A": Calibration(2, 0)})._mark_fitted()
    body, heading, footer = fitted.text().partition("% Prelude")
    kept = [line for line in body.split("\n") if line.startswith(("calibration", "fit_"))]
    kept += [line for line in body.split("\n") if "::label(" in line]
    emptied = load_texts("\n".join([*kept, heading + footer]))
    assert not emptied.relations
    for rules in emptied, load_texts(emptied.text()), emptied + el.never(["A"]):
        assert set(map(str, rules.weights.fitted_for.relations)) == set(map(str, fitted.relations))
        assert rules.weights.fitted_for.find_changes(fitted.logic) == ([], [])
        assert set(rules.weights.fitted_for.leaks) == set(fitted.leaks)


@pytest.mark.parametrize(
    "text",
    [
        "implies(a, b).",
        "implies(a, b). 0.5::at_most(1, S) :- all_labels(S).",
        "condition(a). write(a, b). implies(X, Y) :- condition(X), write(X, Y).",
        'excludes(a, b). 0.5::never([X, Y]) :- excludes(X, Y). % excludes("a")',
    ],
)
def test_every_written_file_runs_in_stock_problog(text, load_texts):
    rules = el.parse_rules(text)
    assert load_texts(rules.text()).declared_labels is None
    circuit = el.compile(rules.resolved(["a", "b"]))
    expected = circuit.correct({"a": 0.5, "b": 0.5})
    assert compute_stock_marginals(rules.text()) == pytest.approx(expected)


def test_reserved_names_match_stock_problog_builtins():
    from problog.engine import DefaultEngine

    builtins = {name for name in DefaultEngine().get_builtins() if name[0].isalpha()}
    names = {
        name.split("/")[0] for name in builtins - grounder.PROVIDED_PREDICATES if name[-2:] != "/0"
    }
    assert names == grounder.RESERVED_NAMES


def test_term_names_are_written_as_comments_and_round_trip(load_texts):
    tree = Hierarchy((Link("T:1", "T:2"),), {"T:1": "cat", "T:2": "small\npet"})
    rules = el.Rules()._replace_clauses(hierarchy=tree).resolved(["T:1", "T:2"])
    assert '% cat -> "small\\u000apet"' in rules.text()
    assert load_texts(rules.text()).term_names == tree.names


def test_a_rule_named_in_a_note_is_not_rejected(load_texts):
    rules = el.never(["a"])._replace_metadata(fit_notes=('never(["b"]). was left out.',))
    assert load_texts(rules.text()).metadata == rules.metadata


def test_mined_rules_are_grouped_by_label_with_the_best_supported_first(load_texts):
    def add_evidence(rules, support, exceptions=0):
        return replace(rules.relations[0], evidence=Evidence(support, exceptions))

    relations = [
        add_evidence(el.implies("wheat", "grain"), 45),
        add_evidence(el.implies("anger", "annoyance", strength=0.83), 10, 30),
        add_evidence(el.exclusive(["corn", "wheat"]), 90),
        add_evidence(el.excludes("ship", ["corn", "anger"]), 1200),
    ]
    rules = (el.Rules._from_relations(relations) + el.implies("corn", "grain"))._sort_relations()
    body = rules.text().partition(writer.HEADER)[2].partition(writer.UNDECLARED_HEADING)[0]
    assert [" ".join(line.split()) for line in body.split("\n") if line] == [
        '% ---- About "ship" ----',
        'excludes("ship", ["corn", "anger"]). % ship: 1,200 of 1,200 rows have none of these',
        '% ---- About "grain" ----',
        'exclusive(["corn", "wheat"]). % 90 of 90 rows with any of these have just one',
        'implies("wheat", "grain"). % wheat: 45 of 45 rows have grain',
        '% ---- About "anger" ----',
        '0.83::implies("anger", "annoyance"). % anger: 10 of 40 rows (25%) have annoyance',
        "% ---- Your own rules ----",
        'implies("corn", "grain").',
    ]
    assert load_texts(rules.text()).text() == rules.text()


def test_incompatible_problog_version_is_reported(monkeypatch):
    parser._get_problog_parser.__wrapped__()
    monkeypatch.delattr(sys.modules["_problog_syntax.parser"].PrologParser, "_build_operator_free")
    with pytest.raises(el.EntailError, match="pip install"):
        parser._get_problog_parser.__wrapped__()


@pytest.mark.parametrize(
    "clause",
    [
        ":- use_module('{script}').",
        ":- consult('{script}').",
        ":- ['{script}'].",
        ":- use_module(library(db)).",
        "never([a]) :- use_module('{script}').",
        "never([a]) :- '_use_module'(none, '{script}').",
        "never([a]) :- ['{script}'].",
        "never([a]) :- G =.. [use_module, '{script}'], call(G).",
        "never([a]) :- G = use_module('{script}'), G.",
        "never([a]) :- G = use_module('{script}'), findall(x, G, _).",
        "never([a]) :- forall(true, use_module('{script}')).",
        "never([a]) :- \\+ subquery(use_module('{script}'), _).",
        "never([a]) :- possible(use_module('{script}')).",
    ],
)
def test_a_file_cannot_run_code(clause, load_texts, tmp_path):
    script, marker = tmp_path / "script.py", tmp_path / "ran"
    script.write_text(f"open({str(marker)!r}, 'w')")
    with pytest.raises(el.EntailError, match=r"a\.pl, line 1"):
        load_texts(clause.format(script=script))
    assert not marker.exists()


@pytest.mark.parametrize("name", ["use_module", "consult", "call", "write"])
def test_a_table_may_share_its_name_with_a_builtin(name, load_texts):
    assert load_texts(f"{name}(a). implies(X, b) :- {name}(X).").entailments == [("a", "b")]


def test_unbounded_grounding_times_out(load_texts, monkeypatch):
    load_texts("k(a). never([X]) :- k(X).")  # starts the worker
    monkeypatch.setattr(grounder, "_MIN_TIMEOUT_SECONDS", 1)
    with pytest.raises(el.LimitError, match=r"a\.pl, line \d: .*recursion"):
        load_texts("up(N) :- M is N + 1, up(M).\nnever([a]) :- up(0).")


@pytest.mark.parametrize(
    "text",
    [
        "never([" + "no(" * 5000 + "a" + ")" * 5000 + "]).",
        "never([a]) :- " + ", ".join(["true"] * 50_000) + ".",
    ],
    ids=["deep", "long"],
)
def test_nesting_is_limited(text, load_texts):
    with pytest.raises(el.EntailError, match="line 1: this is nested"):
        load_texts(text)


def test_loading_and_unpickling_do_not_import_problog(toy_text, load_texts, tmp_path):
    rules = load_texts(toy_text + "k(a, 'E'). never([X]) :- k(_, X).")
    (tmp_path / "rules.pickle").write_bytes(pickle.dumps(rules))
    script = """
import os, pickle, sys
state = lambda: (sys.getrecursionlimit(), os.environ["PATH"], list(sys.path))
before = state()
assert len(pickle.load(open("rules.pickle", "rb")).resolved().relations) == 5
assert not [name for name in sys.modules if name.lstrip("_").startswith("problog")]
import entail_logic
entail_logic.load_rules("a.pl")
assert state() == before and "problog" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_constructors_equal_parsed_rules(load_texts):
    built = (
        el.implies("a", el.no("b"), strength=0.9)
        + el.exclusive({"b", "a"})
        + el.never(["a", "c"])
        + el.exactly_one(["c", "d"])
        + el.at_least_one(["a", "d"])
        + el.at_least(np.int64(1), ["a", "c"])
        + el.at_most(2, strength=0.5)
    )
    assert built + built == built
    assert built == load_texts(
        "0.9::implies(a, no(b)). exclusive([a, b]). never([a, c]). exactly_one([c, d]). "
        "at_least_one([a, d]). at_least(1, [a, c]). 0.5::at_most(2, S) :- all_labels(S)."
    )
    assert built.exclusions == [{"a", "b"}, {"c", "d"}]


@pytest.mark.parametrize(
    "build",
    [
        lambda: el.exclusive("ab"),
        lambda: el.exclusive(["a", "a"]),
        lambda: el.implies("a", None),
        lambda: el.implies("a", "b", strength=90),
        lambda: el.implies("a", "b", strength="0.9"),
        lambda: el.at_most(1.5, ["a"]),
        lambda: el.hierarchy(["ab"]),
        lambda: el.hierarchy(pd.DataFrame({"x": ["a"], "y": ["b"]})),
        lambda: el.hierarchy_from_paths(["a.b", "a"]),
        lambda: el.never(["a"]).resolved(["a", "a"]),
        lambda: el.load_rules(3),
        lambda: el.load_rules("missing.pl"),
    ],
)
def test_bad_arguments_are_refused(build):
    with pytest.raises(el.EntailError):
        build()


def test_notes_round_trip():
    rules = el.implies("a", "b")._replace_metadata(notes=("Mined.",), fit_notes=("Fitted.",))
    assert el.parse_rules(rules.text()).notes == ("Mined.", "Fitted.")


def test_rules_are_not_saved_under_the_name_of_another_format(tmp_path):
    with pytest.raises(el.EntailError, match=r"suffix \.pl"):
        el.implies("a", "b").save(tmp_path / "rules.json")
    assert not list(tmp_path.iterdir())


def test_rules_print_and_convert(toy_text, load_texts):
    rules = load_texts(toy_text + '0.5::label("<b>"). 0.9::never(["<b>"]).')
    assert repr(rules).startswith('% 5 rules over 7 labels, 1 soft, 3 leaks\nimplies("A", "B").')
    assert "&lt;b&gt;" in rules._repr_html_()
    assert "<b>" not in rules._repr_html_()
    assert rules.to_frame()["support"].tolist() == [3, 5, 3, 9, pd.NA]
    assert el.Rules().to_frame().empty
