"""Edits to rules/toy.pl: each takes effect exactly, or is refused with its line and a hint."""

import re
from pathlib import Path

import pytest

import entail_logic as el
from tests.stock import compute_stock_marginals, correct_example_row

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "rules"
FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD_FORMATS = [(FIXTURES / f"toy_format_{version}.pl").read_text() for version in (1, 2)]
EXTRAS = (EXAMPLES_DIRECTORY / "toy_extras.pl").read_text()


def append_text(lines):
    return lambda text: f"{text}{lines}\n"


def replace_once(old, new):
    return lambda text: text.replace(old, new, 1)


def delete_lines(*prefixes):
    return lambda text: "\n".join(
        line for line in text.split("\n") if not line.startswith(prefixes)
    )


def set_leaks_to_half(text):
    return re.sub(r"[\d.]+::(leak|none_of)", r"0.5::\1", text)


# By enumeration of all worlds, to six decimals.
MARGINALS = [
    (append_text(""), [0.021656, 0.095827, 0.345425, 0.305441, 0.849803, 0.064271]),
    (
        delete_lines('implies("A", "B")'),
        [0.092715, 0.132205, 0.371761, 0.317292, 0.788079, 0.059603],
    ),
    (
        delete_lines('implies("B", "C")'),
        [0.042540, 0.188241, 0.384615, 0.230769, 0.831662, 0.062899],
    ),
    (
        delete_lines('implies("D", "C")'),
        [0.010016, 0.044323, 0.235458, 0.600000, 0.859913, 0.065035],
    ),
    (delete_lines("exclusive"), [0.126185, 0.192431, 0.415362, 0.336913, 0.850000, 0.300000]),
    (
        replace_once('exclusive(["A", "E", "F"])', 'exclusive(["A", "E"])'),
        [0.021202, 0.095408, 0.345121, 0.305305, 0.831979, 0.300000],
    ),
    (
        delete_lines("0.35::leak", "0.01::leak", "0.3::none_of"),
        [0.010564, 0.123000, 0.460308, 0.276185, 0.790220, 0.059765],
    ),
    (
        delete_lines('implies("', "exclusive"),
        [0.400000, 0.250000, 0.200000, 0.600000, 0.850000, 0.300000],
    ),
    (set_leaks_to_half, [0.031383, 0.198386, 0.599193, 0.419637, 0.773593, 0.058507]),
    (
        append_text('implies("E", "C").'),
        [0.050196, 0.222117, 0.800656, 0.707978, 0.651860, 0.148972],
    ),
    (
        append_text('implies("B", "A").'),
        [0.023391, 0.023391, 0.292985, 0.281843, 0.848296, 0.064157],
    ),
    (
        append_text('never(["D", "E"]).'),
        [0.029030, 0.076640, 0.122526, 0.068926, 0.798656, 0.086157],
    ),
    (
        append_text('exactly_one(["D", "F"]).'),
        [0.039221, 0.170613, 0.870200, 0.863989, 0.766776, 0.136011],
    ),
    (
        append_text('at_least_one(["B", "F"]).'),
        [0.139513, 0.617343, 0.722976, 0.475339, 0.415050, 0.414047],
    ),
    (
        append_text('never(["D", "E", no("B")]).'),
        [0.027600, 0.122131, 0.165756, 0.114797, 0.808576, 0.081912],
    ),
    (
        append_text('0.9::implies("E", "D").'),
        [0.046692, 0.156606, 0.691980, 0.658564, 0.676159, 0.138575],
    ),
    (
        append_text('is_a("E", "D"). is_a("F", "D"). implies(X, Y) :- is_a(X, Y).'),
        [0.060296, 0.189630, 0.880274, 0.850426, 0.707267, 0.053491],
    ),
    (
        append_text("0.8::at_most(2, S) :- all_labels(S)."),
        [0.005856, 0.028023, 0.114928, 0.100219, 0.846391, 0.064013],
    ),
    (
        append_text('at_least(2, ["B", "D", "E"]).'),
        [0.043510, 0.278825, 1.000000, 0.913706, 0.936911, 0.009790],
    ),
    (
        append_text('calibration("E", 0.5, -1.0).'),
        [0.076923, 0.146905, 0.382403, 0.322081, 0.466488, 0.228294],
    ),
    (
        replace_once('implies("A"', '0.9::implies("A"'),
        [0.021888, 0.142526, 0.379233, 0.320655, 0.849601, 0.064256],
    ),
    (
        replace_once("exclusive([", "0.9::exclusive(["),
        [0.035171, 0.108318, 0.354468, 0.309511, 0.792368, 0.093706],
    ),
    (append_text(EXTRAS), [0.030683, 0.168758, 1.000000, 0.680511, 0.254287, 0.576955]),
]


@pytest.mark.parametrize(("edit", "expected"), MARGINALS)
def test_an_edit_takes_effect(edit, expected, toy_text, load_texts):
    rules = load_texts(edit(toy_text))
    for old_text in OLD_FORMATS:
        assert load_texts(edit(old_text)).logic == rules.logic
        assert correct_example_row(load_texts(edit(old_text))) == correct_example_row(rules)
    assert list(correct_example_row(rules).values()) == pytest.approx(expected, abs=1e-6)
    assert load_texts(rules.text()) == rules
    if not rules.weights.calibration:
        assert compute_stock_marginals(rules.text()) == pytest.approx(
            correct_example_row(rules), abs=1e-9
        )


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ('implys("A", "D").', 'Did you mean "implies"'),
        ('exclusive("D", "E").', 'Write: exclusive(["D", "E"]).'),
        ('at_most(1, "D", "E").', 'Write: at_most(1, ["D", "E"]).'),
        (':- label("D"), label("E").', 'Write: never(["D", "E"]).'),
        ('label("A") :- label("E").', 'implies("other", "A").'),
        ('\\+label("A") :- label("E").', 'Write: never(["A", "E"]).'),
        ('excludes("A", "D", "E").', 'Write: excludes("A", ["D", "E"]).'),
        ('excludes("A", ["A", "E"]).', 'names "A" twice'),
        ("labels_per_row([1, 2]).", "labels_per_row(0, ["),
        ("labels_per_row(0, [1, 0]).", "above 0"),
        ("<<<<<<< HEAD\nnever([a]).", "Finish the merge"),
        ('exclusive(["D", "D", "E"]).', 'names "D" twice'),
        ('0.4::label("A").', "given twice"),
        ("0.4::label('A').", "given twice"),
        ('broken(x) :- label("E"), \\+label("d").', 'Did you mean "D"'),
        ('implies(Cat, "C").', 'write "Cat"'),
        ('is_a(Cat, "C"). implies(X, Y) :- is_a(X, Y).', 'write "Cat"'),
        ('is_a(A, "C"). implies(X, Y) :- is_a(X, Y).', "double quotes"),
        ('implies("E", "C")\nimplies("F", "C").', "full stop is missing"),
        ('implies("E", "C")  % why\n\n0.9::implies("F", "C").', "full stop is missing"),
        ('implies("E", "C")', "full stop is missing"),
        ('implies("E", "C"),\nimplies("F", "C").', "End each with a full stop"),
        ('implies("E, "C").', "not closed"),
        ("implies(\u201cE\u201d, \u201cC\u201d).", "straight quotes"),
        ('# a remark\nimplies("E", "C").', "starts with %"),
        ('never(["E", "C",]).', "Delete the comma"),
        ("/* unfinished", "never closed"),
        ('label("G").', '0.5::label("G").'),
        ('implies("E", "G").', 'unknown label "G"'),
        ('implies("E", 007).', "double quotes"),
        ('implies("E", not("C")).', 'Write: no("C")'),
        ('implies("E", ["C", "D"]).', "not a label"),
        ('90::implies("E", "C").', "from 0 to 1"),
        ('0,9::implies("E", "C").', "0.9"),
        ('at_most(-1, ["E", "C"]).', "whole number"),
        ('at_most(1.5, ["E", "C"]).', "whole number"),
        ('calibration("e", 1, 0).', 'Did you mean "E"'),
        ('calibration("E", 1).', 'calibration("A", 1.0, 0.0).'),
        ('calibration("E", 1e999, 0).', "finite"),
        ("logit_floor(0.7).", "under 0.5"),
        ('0.5::leak("c", ["B"]).', 'Did you mean "C"'),
        ('t(0.5)::implies("E", "C").', 't(_)::implies("A", "B").'),
        ('t(_)::label("G").', "learned strength"),
        ('t(_)::broken(x) :- label("E").', "learned strength"),
        ('k("E"). t(_)::implies(X, "C") :- k(X).', "learned strength"),
        ('taxonomy_link("E").', 'taxonomy_link("child", "parent").'),
        ('taxonomy_link("E", "E").', 'names "E" twice'),
        ('decision_target("f1", 95).', "from 0 to 1"),
        ('mined_rule(["implies", "A"], []).', "damaged"),
        ('column_order(1, ["B", "A"]).', "given twice"),
        ('evidence(label("A"), true).', "at_least_one"),
        ('has("A").', "cannot be changed"),
        ('is_a("E", "C").', "implies(X, Y) :- is_a(X, Y)."),
        ('implies(X, Y) :- isa(X, Y). is_a("E", "C").', 'Did you mean "is_a/2"'),
        ('0.5::is_a("E", "C"). implies(X, Y) :- is_a(X, Y).', "only a rule can be soft"),
        ('0.5::never(["A"]); 0.5::never(["B"]).', "exactly_one"),
        ('k("A"). k("B"). never([X, Y]) :- k(X), k(Y).', "X \\= Y"),
        ('0.5::never(["A", "B"]). implies(X, Y) :- never([X, Y]).', "depends on a soft rule"),
        ('implies(X, "C") :- member(X, ["E"]).', "use_module(library(lists))"),
        ("never([X]) :- X is (0 - 1) ** 0.5.", "cannot ground"),
        ('at_most(K, ["A"]) :- K is 10 ** 5000.', "cannot ground"),
        ('implies("E", "C") :- X > 1.', "cannot ground"),
    ],
)
def test_invalid_statement_is_reported_with_its_line(line, hint, toy_text, load_texts):
    with pytest.raises(el.EntailError) as error:
        load_texts(toy_text + line + "\n")
    assert f"a.pl, line {toy_text.count(chr(10)) + 1}: " in str(error.value)
    assert hint in str(error.value)


def find_line_number(text, substring):
    return text[: text.index(substring)].count("\n") + 1


def test_a_set_reordered_without_its_leak_is_refused(toy_text, load_texts):
    line = find_line_number(toy_text, "exclusive([")
    with pytest.raises(el.EntailError, match=rf'line {line}: .*Write: exclusive\(\["A", "E", "F"'):
        load_texts(toy_text.replace('exclusive(["A", "E"', 'exclusive(["E", "A"'))
    both = load_texts(toy_text.replace('(["A", "E"', '(["E", "A"'))
    assert correct_example_row(both) == pytest.approx(correct_example_row(load_texts(toy_text)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            r"broken(implies(A,B)) :- implies(A,B), has(A), \+has(B).",
            "broken(implies(A,B)) :- implies(A,B), has(A).",
        ),
        ("evidence(inconsistent, false).", "evidence(inconsistent, true)."),
        ("broken(never(S)) :- never(S), every(S).", ""),
    ],
)
def test_an_edited_prelude_is_refused_with_the_right_clause(old, new, toy_text, load_texts):
    with pytest.raises(el.EntailError, match="prelude") as error:
        load_texts(toy_text.replace(old, new))
    assert old in str(error.value)
    assert f"line {find_line_number(toy_text, old) - (not new)}:" in str(error.value)


def test_all_errors_are_reported_at_once(toy_text, load_texts):
    with pytest.raises(el.EntailError) as error:
        load_texts(toy_text, 'exclusive("A", "B").\nimplies("a", "B").\nnever(["A" "B"]).\n')
    assert sorted(re.findall(r"b\.pl, line (\d)", str(error.value))) == ["1", "2", "3"]


def test_a_contradiction_stops_compiling_and_names_the_fewest_lines(toy_text, load_texts):
    rules = load_texts(toy_text, 'at_least_one(["A"]).\nnever(["C"]).\nimplies("A", "C").\n')
    with pytest.raises(el.EntailError, match="contradict") as error:
        el.compile(rules)
    assert re.findall(r"(\w)\.pl, line (\d)", str(error.value)) == [
        ("b", "1"),
        ("b", "2"),
        ("b", "3"),
    ]


@pytest.mark.parametrize(
    "path", sorted(EXAMPLES_DIRECTORY.glob("*.pl")), ids=lambda path: path.name
)
def test_the_example_files_have_no_errors(path):
    companions = [EXAMPLES_DIRECTORY / "toy.pl"] if path.name == "toy_extras.pl" else []
    report = el.check(*companions, path)
    assert report.errors == []
    assert report.rules.relations
