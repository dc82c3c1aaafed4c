"""Rules from hierarchies, ontologies and DIMACS files."""

import numpy as np
import pandas as pd
import pytest

import entail_logic as el

OBO = """format-version: 1.2

[Term]
id: X:1
name: cat
is_a: X:2 {source="a"} ! mammal
relationship: regulates X:4

[Term]
id: X:2
name: mammal
relationship: part_of X:3 ! animal

[Term]
id: X:3
name: animal

[Typedef]
id: part_of
is_a: X:3
"""


@pytest.fixture
def load(tmp_path):
    def load_text(name, text, **options):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return el.load_rules(tmp_path / name, **options)

    return load_text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h.tsv", "child\tparent\n007\tNA\nNA\troot\nroot\t\n"),
        ("h.csv", '\ufeffParent,Child\r\nNA,007\r\n\r\n"root",NA\r\n'),
        ("h.csv", "My taxonomy\n\nlabel;parent\n007;NA\nNA;root\n"),
        ("h.txt", "child\tparent\tnote\n007\tNA\tx\nNA\troot\t\n"),
    ],
)
def test_child_and_parent_columns(name, text, load):
    assert load(name, text).entailments == [("007", "NA"), ("007", "root"), ("NA", "root")]
    assert load(name, text, labels=["root", "007"]).entailments == [("007", "root")]


def test_path_like_names(load):
    labels = ["a", "a/b/c", "d", "a/e"]
    expected = [("a/b/c", "a"), ("a/e", "a")]
    assert load("paths.txt", "\n".join(labels), labels=labels).entailments == expected
    assert el.hierarchy_from_paths(labels).entailments == expected
    assert el.hierarchy_from_paths(["a", "a > b"], ">").entailments == [("a > b", "a")]


@pytest.mark.parametrize("labels", [["X:1", "X:3"], ["X1", "X_3"], ["cat", "animal"]])
def test_an_ontology_by_id_or_name(labels, load):
    rules = load("terms.obo", OBO)
    assert rules.entailments == [("X:1", "X:2"), ("X:1", "X:3"), ("X:2", "X:3")]
    assert rules._resolve_for_columns(["id", *labels]).entailments == [tuple(labels)]


def test_bypassed_terms_keep_every_implication():
    rng = np.random.default_rng(0)
    for _ in range(30):
        tree = el.hierarchy([(f"t{a}", f"t{b}") for a, b in rng.integers(0, 12, (14, 2))])
        labels = rng.choice(tree.labels, 5, replace=False).tolist()
        expected = [pair for pair in tree.entailments if set(pair) <= set(labels)]
        assert tree.resolved(labels).entailments == expected
        assert el.parse_rules(tree.resolved(labels).text()).entailments == expected


def test_a_table_with_roots():
    table = pd.DataFrame({"child": ["a", "b"], "parent": ["b", None]})
    assert el.hierarchy(table).entailments == [("a", "b")]


def test_dimacs(load):
    rules = load("f.cnf", "c 2 clauses\np cnf 3 2\n1 -2\n0 2 2 0\n%\n0\n")
    assert rules.labels == ("1", "2", "3")
    assert el.compile(rules).correct([0.5, 0.5, 0.3]) == pytest.approx([1, 1, 0.3])
    assert load("f.txt", "c 1 cat\nc 2 a pet\np cnf 2 1\n-1 2 0\n").labels == ("cat", "a pet")
    named = load("f.cnf", "p cnf 2 1\n-1 2 0\n", labels=["cat", "pet"])
    assert str(named.relations[0]) == 'at_least_one([no("cat"), "pet"])'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("h.tsv", "cat\tanimal\n", "line 1: .*which column is the child"),
        ("h.tsv", "child\tparent\ncat\tanimal\ndog animal\n", "line 3: .*does not match"),
        ("h.tsv", "child\tparent\nx\tanimal\ncat\tANIMAL\n", 'line 3: .*Did you mean "animal"'),
        ("h.tsv", "child\tparent\nx\ty\n", "no term of the hierarchy is a label"),
        ("h.tsv", "child\tparent\n", "links no term"),
        ("h.obo", "[Term]\nis_a: X:1\n", "line 2: .*no id"),
        ("f.cnf", "1 2 0\n", "line 1: .*p cnf"),
        ("f.cnf", "p cnf 2 1\n1 3 0\n", "line 2: .*no variable"),
        ("f.cnf", "p cnf 2 2\n1 2 0\n", "line 1: .*promises 2"),
        ("f.cnf", "p cnf 9999999999 0\n", "at most"),
    ],
)
def test_bad_files_are_refused(name, text, message, load):
    with pytest.raises(el.EntailError, match=message):
        load(name, text, labels=["cat", "animal"])


def test_no_corrected_child_exceeds_its_parent_in_funcat(data_directory):
    directory = data_directory / "cellcycle_FUN"
    labels = el.load_dataset(directory / "cellcycle_FUN-valid.arff.gz").labels
    circuit = el.compile(el.load_rules(directory / "hierarchy.tsv", labels=labels))
    rows = pd.DataFrame(np.random.default_rng(0).random((50, 499)).round(1), columns=labels)
    corrected = circuit.correct(rows)
    links = pd.read_csv(directory / "hierarchy.tsv", sep="\t", dtype=str)
    children, parents = (corrected[links[column]].to_numpy() for column in ("child", "parent"))
    assert (children <= parents + 1e-12).all()
    assert set(el.hierarchy_from_paths(labels).relations) == set(circuit.rules.relations)
