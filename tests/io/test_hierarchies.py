"""Taxonomies and ontologies in the shapes that their owners publish."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pandas as pd
import pytest

import entail_logic as el

REAL = Path(__file__).resolve().parents[3] / "shared" / "real"
NAMES = ["Tools", "Saws", "Hand Saws", "Nuts, Bolts", "AC/DC"]
IDS = ["1", "7", "9", "4", "5"]
PATHS = [
    "Tools",
    "Tools > Saws",
    "Tools > Saws > Hand Saws",
    "Tools > Nuts, Bolts",
    "Tools > AC/DC",
]
PARENTS = [None, 0, 1, 0, 0]
ROWS = [
    (IDS[n], "" if parent_index is None else IDS[parent_index], NAMES[n])
    for n, parent_index in enumerate(PARENTS)
]
LEVELS = [[*path.split(" > "), "", ""][:3] for path in PATHS]


def format_rows(*rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


def build_subtree(number, key, with_id):
    children = [
        build_subtree(n, key, with_id)
        for n, parent_index in enumerate(PARENTS)
        if parent_index == number
    ]
    return {"name": NAMES[number], key: children} | ({"id": int(IDS[number])} if with_id else {})


def list_links(rules, labels):
    """By position, so that any spelling of the same terms gives the same answer."""
    return {
        tuple(map(labels.index, rule.labels))
        for rule in rules._resolve_for_columns(labels).relations
    }


@pytest.fixture
def load(tmp_path):
    def load_text(name, content, /, **options):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return el.load_hierarchy(tmp_path / name, **options)

    return load_text


RECORDS = [{"id": id, "parentId": parent or None, "name": name} for id, parent, name in ROWS]
WITH_IDS = {
    "google.txt": "# Version: 1\n" + format_rows(*zip(IDS, PATHS, strict=True), separator=" - "),
    "shopify.txt": format_rows(*zip(IDS, PATHS, strict=True), separator="   : "),
    "id_and_path.tsv": format_rows(*zip(IDS, PATHS, strict=True)),
    "headed_paths.tsv": format_rows(("Full path", "Category ID"), *zip(PATHS, IDS, strict=True)),
    "parents.tsv": format_rows(("Unique ID", "Parent", "Name"), *ROWS),
    "title.tsv": format_rows(
        ("Parent categories", "", ""), ("code", "parent_code", "title"), *ROWS
    ),
    "floats.tsv": format_rows(
        ("id", "parent", "name"), *((i, p and p + ".0", n) for i, p, n in ROWS)
    ),
    "exponent.tsv": format_rows(("id", "parent", "name"), *ROWS).replace("9\t7", "9\t7E+00"),
    "zero_root.tsv": format_rows(
        ("id", "parent_id", "name"), *((i, p or "0", n) for i, p, n in ROWS)
    ),
    "parent_names.tsv": format_rows(
        ("id", "name", "parent"),
        *(
            (IDS[n], NAMES[n], "" if parent_index is None else NAMES[parent_index])
            for n, parent_index in enumerate(PARENTS)
        ),
    ),
    "children.tsv": "id\tname\tchild_ids\n1\tTools\t7, 4, 5\n7\tSaws\t9\n9\tHand Saws\t\n"
    "4\tNuts, Bolts\t\n5\tAC/DC\t\n",
    "tiers.tsv": format_rows(
        ("ID", "Tier 1", "Tier 2", "Tier 3"), *((i, *r) for i, r in zip(IDS, LEVELS, strict=True))
    ),
    "bare_tiers.tsv": format_rows(*((i, *r) for i, r in zip(IDS, LEVELS, strict=True))),
    "records.json": RECORDS,
    "wrapped.json": {"version": 2, "authors": [{"name": "A"}], "categories": RECORDS},
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "by_id.json": {id: {"name": name, "parents": [p] * bool(p)} for id, p, name in ROWS},
    "child_ids.json": [
        {"id": id, "name": name, "child_ids": [c for c, p, _ in ROWS if p == id]}
        for id, _, name in ROWS
    ],
    "tree.json": build_subtree(0, "children", True),
    "subcategories.json": [build_subtree(0, "Subcategory", True)],
}
WITHOUT_IDS = {
    "paths.txt": "# shop\n" + "\n".join(PATHS),
    "leaves.txt": "\r\n".join(PATHS[2:]),
    "quoted.csv": "".join(f'"{path}"\n' for path in PATHS),
    "bars.txt": "\n".join(path.replace(" > ", "|") for path in PATHS),
    "levels.tsv": format_rows(("l3", "l1", "l2"), *((c, a, b) for a, b, c in LEVELS[2:])),
    "subcategories.tsv": format_rows(("Category", "Subcategory", "Sub-subcategory"), *LEVELS),
    "merged.tsv": "Tier 1\tTier 2\tTier 3\nTools\tSaws\tHand Saws\n\tNuts, Bolts\n\tAC/DC\tAC/DC\n",
    "outline.txt": "Tools\n\tSaws\n\t\tHand Saws\n\tNuts, Bolts\n\tAC/DC\n",
    "keys.json": {"Tools": {"Saws": ["Hand Saws"], "Nuts, Bolts": {}, "AC/DC": None}},
    "named_tree.json": build_subtree(0, "children", False),
    "to_parent.json": {
        NAMES[n]: parent_index if parent_index is None else NAMES[parent_index]
        for n, parent_index in enumerate(PARENTS)
    },
    "paths.json": PATHS,
}
EXPECTED = {(1, 0), (2, 1), (3, 0), (4, 0)}


@pytest.mark.parametrize("name", [*WITH_IDS, *WITHOUT_IDS])
def test_each_shape_loads_with_no_option_and_matches_by_id_name_or_path(name, load):
    rules = load(name, (WITH_IDS | WITHOUT_IDS)[name])
    assert len(rules.relations) == 4
    for labels in (NAMES, [n.lower() for n in NAMES], PATHS, *[IDS] * (name in WITH_IDS)):
        assert list_links(rules, labels) == EXPECTED
    if name in WITH_IDS:
        assert rules.clauses.hierarchy.get_display_names(IDS) == dict(zip(IDS, NAMES, strict=True))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("bare.tsv", format_rows(*ROWS), {"id": 1, "parent": 2, "name": 3}),
        (
            "odd.tsv",
            format_rows(("Nr", "Up", "Was"), *ROWS),
            {"id": "nr", "parent": "Up", "name": "Was"},
        ),
        (
            "odd.tsv",
            format_rows(("Nr", "Up", "Was"), *ROWS),
            {"child": "Nr", "parent": "Up", "name": 3},
        ),
        ("odd.tsv", format_rows(("Aisle", "Shelf", "Bin"), *LEVELS), {"levels": "Aisle,Shelf,Bin"}),
        (
            "ends.tsv",
            format_rows(("source", "target"), *((c, p) for c, p, _ in ROWS)),
            {"first": "child"},
        ),
        ("pairs.txt", "1 7\n7 9\n1 4\n1 5\n", {"first": "parent"}),
        ("lists.csv", "1,7,4,5\n7,9\n", {"first": "parent"}),
        ("lists.json", {"1": [1, 7, 4, 5], "7": [9]}, {"first": "parent"}),
        ("pairs.json", [[7, 1], [9, 7], [4, 1], [5, 1]], {"first": "child"}),
        ("dashes.txt", "\n".join(p.replace(" > ", " -- ") for p in PATHS), {"separator": "--"}),
    ],
)
def test_options_settle_what_a_file_does_not_show(name, content, options, load):
    with pytest.raises(el.EntailError, match=r"load_hierarchy\("):
        load(name, content)
    rules = load(name, content, **options)
    assert len(rules.relations) == 4
    assert list_links(rules, IDS if "1" in rules.labels else NAMES) == EXPECTED


def test_a_large_tree_shows_its_direction(load):
    pairs = [(f"t{child}", f"t{child // 3}") for child in range(1, 30)]
    lists = {parent: [c for c, p in pairs if p == parent] for _, parent in pairs}
    for rules in (
        load("up.tsv", format_rows(*pairs)),
        load("down.txt", format_rows(*(pair[::-1] for pair in pairs), separator=" ")),
        load("lists.txt", format_rows(*((parent, *below) for parent, below in lists.items()))),
        load("lists.json", lists),
    ):
        assert {rule.labels for rule in rules.relations} == set(pairs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("flat.txt", "Rock\nAC/DC\nJazz\n", "not clear|links no term"),
        ("codes.csv", "A00.0,A00\nA00.1,A00\n", "which column is the child"),
        ("codes.txt", "01/01 01\n01/02 01\n", "which column is the child"),
        ("names.csv", "name,parent_id\nTools,\nSaws,1\n", "holds ids"),
        ("id2label.json", {str(n): f"label {n}" for n in range(40)}, "not clear"),
        ("graph.json", {"graphs": [{"nodes": [{"id": "a"}], "edges": []}]}, "parents|links no"),
        ("broken.json", '{"a": ["b",\n c]}', "line 2: this is not JSON"),
        ("terms.owl", "<?xml version='1.0'?>", "XML or RDF"),
        ("images.csv", "id,name,image_path\n1,a,img/1.jpg\n2,b,img/2.jpg\n", "not clear"),
        ("rows.csv", "id,parent\n,3\n", 'line 2: "id" is empty'),
    ],
)
def test_a_file_with_no_one_sensible_reading_is_refused(name, content, message, load):
    with pytest.raises(el.EntailError, match=message):
        load(name, content)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_any_format_may_be_compressed(suffix, module, tmp_path):
    for name, text in {
        "h.tsv": "child\tparent\n1\t2\n",
        "h.obo": "[Term]\nid: 1\nis_a: 2\n",
        "h.json": '[{"id": 1, "parent": 2}]',
        "h.arff": "@relation r\n@attribute class hierarchical root/2,2/1\n@data\n",
        "h.cnf": "p cnf 2 1\n-1 2 0\n",
        "h.pl": 'implies("1", "2").',
    }.items():
        (path := tmp_path / f"{name}.{suffix}").write_bytes(module.compress(text.encode()))
        assert el.reconcile({"1": 0.75, "2": 0.25}, path) == {"1": 0.5, "2": 0.5}


def test_workbooks_parquet_and_frames(tmp_path):
    frame = pd.DataFrame({"child": [1, 2, 3], "parent": [None, 1, 2]})
    frame.to_excel(tmp_path / "h.xlsx", index=False)
    frame.to_parquet(tmp_path / "h.parquet")
    frame.to_csv(tmp_path / "h.csv", index=False)
    loaded = [el.load_rules(path) for path in tmp_path.glob("h.*")]
    for rules in (*loaded, el.hierarchy(frame), el.hierarchy(frame.to_numpy())):
        assert rules.entailments == [("2", "1"), ("3", "1"), ("3", "2")]


def test_several_parents(load):
    expected = [("c", "a"), ("c", "b")]
    assert load("h.csv", "id,parents\nc,a|b\n").entailments == expected
    assert load("h.csv", "id,parent\na,\nb,\nc,a;b\n").entailments == expected
    assert load("h.csv", "id,parent1,parent2\nc,a,b\n").entailments == expected
    assert load("h.csv", "parent,child1,child2\na,c,\nb,,c\n").entailments == expected


def test_parents_may_refer_to_a_column_of_any_title(load):
    rules = load("h.csv", "title,slug,parent\nTools,t,\nSaws,s,t\n")
    assert rules._resolve_for_columns(["Tools", "Saws"]).entailments == [("Saws", "Tools")]


def test_a_mapping_whose_key_lists_itself_is_refused():
    groups = {"water": ["water", "sea"]}
    with pytest.raises(el.EntailError, match='first="parent"'):
        el.hierarchy(groups)
    assert el.hierarchy(groups, first="parent").entailments == [("sea", "water")]


def test_a_hierarchy_that_joins_no_two_labels_is_refused(load):
    rules = load("paths.txt", "\n".join(PATHS))
    with pytest.raises(el.EntailError, match="no link of the hierarchy joins two labels"):
        rules._resolve_for_columns(["Tools", "Sägen"])


def test_a_root_spelled_in_two_ways_is_refused(load):
    with pytest.raises(el.EntailError, match=r'line 2: .*"tools". Did you mean "Tools"'):
        load("paths.txt", "Tools > Saws\ntools > Nuts\n")._resolve_for_columns(
            ["Tools", "Saws", "Nuts"]
        )


def test_a_repeated_name_needs_its_path(load):
    rules = load("h.csv", "Level 1,Level 2\nanimal,mouse\ndevice,mouse\ndevice,Mouse\n")
    with pytest.raises(el.EntailError, match='"mouse" could be any'):
        rules._resolve_for_columns(["animal", "device", "mouse"])
    assert list_links(rules, ["animal", "device", "Mouse", "animal/mouse"]) == {(2, 1), (3, 0)}


def test_absent_ancestors_are_spelled_like_the_labels(load):
    tree = load("h.tsv", WITH_IDS["parents.tsv"]).clauses.hierarchy
    for labels in (IDS, NAMES, PATHS):
        assert tree.add_ancestors(["other", labels[2]]) == labels[2::-1]


def test_dimacs_variables_follow_the_labels_in_order(cli, tmp_path):
    (path := tmp_path / "zero.cnf").write_text("p cnf 3 1\n-1 2 0\n")
    rules = el.load_rules(path, labels=["0", "1", "2"])
    assert str(rules.relations[0]) == 'at_least_one([no("0"), "1"])'
    assert el.compile(path, ["0", "1", "2"]).rules.relations == rules.relations
    (scores := tmp_path / "scores.csv").write_text("a,b,c\n0.75,0.25,0.5\n")
    command = (scores, "--rules", path, "--labels", "a,b,c")
    assert cli("reconcile", *command).out.split()[1] == "0.5,0.5,0.5"
    assert cli("correct", *command, "--most-probable").out.split()[1][:3] in ("0,0", "1,1")


def format_obo(*frames):
    return "format-version: 1.4\n" + "".join(f"\n[Term]\nid: {frame}\n" for frame in frames)


@pytest.mark.parametrize(
    ("clause", "links"),
    [
        ("is_a: X:2 ! {not a qualifier}", [("X:1", "X:2")]),
        ('is_a: X:2 {source="a!b}", is_inferred="true"} ! two', [("X:1", "X:2")]),
        ("relationship: BFO:0000050 X:2", [("X:1", "X:2")]),
        ("relationship: within X:2\n[Typedef]\nid: within\nxref: BFO:0000050", [("X:1", "X:2")]),
        ("relationship: tip_of X:2\n[Typedef]\nid: tip_of\nis_a: part_of", [("X:1", "X:2")]),
        ('relationship: part_of X:2 {cardinality="2"}', [("X:1", "X:2")]),
        ("intersection_of: X:2\nintersection_of: part_of X:3", [("X:1", "X:2"), ("X:1", "X:3")]),
        ("intersection_of: X:2\nintersection_of: has_part X:3", [("X:1", "X:2")]),
        ("union_of: X:2\nunion_of: X:3", [("X:2", "X:1"), ("X:3", "X:1")]),
        ("equivalent_to: X:2", [("X:1", "X:2"), ("X:2", "X:1")]),
        ("relationship: has_part X:2\ndisjoint_from: X:3", []),
        ("is_a: X:2\nis_obsolete: true", []),
        ("[Instance]\nid: i\nrelationship: part_of X:2", []),
    ],
)
def test_the_links_of_an_ontology(clause, links, load):
    assert load("h.obo", format_obo("A\nis_a: B", f"X:1\n{clause}")).entailments == [
        ("A", "B"),
        *links,
    ]


@pytest.mark.parametrize(
    "qualifiers",
    ['gci_relation="part_of", gci_filler="X:7"', "cardinality=0", 'maxCardinality="1"', "not=true"],
)
def test_a_limited_or_denied_link_is_left_out_and_counted(qualifiers, load):
    with pytest.warns(el.EntailWarning, match=r"Left out 1 link .* line 5"):
        assert not load(
            "h.obo", format_obo(f"X:1\nrelationship: part_of X:2 {{{qualifiers}}}")
        ).relations


def test_names_in_an_ontology_are_unescaped(load):
    written = [r"a\, b", 'c {source="s"}', r"X\!Tandem ! note", r"\{d=1\}", r"e\Wf", "{g}"]
    frames = (f"X:{number}\nname: {name}\nis_a: X:9" for number, name in enumerate(written))
    names = load("h.obo", format_obo(*frames)).clauses.hierarchy.names
    assert list(names.values()) == ["a, b", "c", "X!Tandem", "{d=1}", "e f", "{g}"]


def test_former_ids_are_corrected_as_their_terms(load):
    obsolete = "X:{}\nis_obsolete: true\nreplaced_by: X:{}"
    frames = ("X:2\nalt_id: X:9\nis_a: X:1", obsolete.format(8, 7), obsolete.format(7, 2))
    rules = load("h.obo", format_obo(*frames))
    assert el.reconcile({"X:1": 0.25, "X:9": 0.75}, rules) == {"X:1": 0.5, "X:9": 0.5}
    row = {"X:1": 0.25, "X:2": 0.25, "X:8": 1.0}
    assert el.reconcile(row, rules) == pytest.approx(dict.fromkeys(row, 0.5))


@pytest.mark.parametrize(
    ("name", "links"),
    [
        ("google_taxonomy.txt", 5774),
        ("iab31.tsv", 667),
        ("audioset_ontology.json", 670),
        ("rcv1.taxonomy", 103),
        ("hp.obo.gz", 23392),
        ("icd10cm.tsv.gz", 98405),
        ("cafa.obo", 19),
        ("pheno_FUN.arff.gz", 437),
    ],
)
def test_published_files(name, links):
    if not REAL.is_dir():
        pytest.skip("the published files are not in ../shared/real")
    assert len(el.load_rules(REAL / name).relations) == links


def test_the_command_line_takes_the_same_options(cli, tmp_path):
    (tree := tmp_path / "tree.json").write_text('{"water": ["sea", "river"]}')
    (scores := tmp_path / "scores.csv").write_text("id,sea,water\na,0.75,0.25\n")
    command = ("reconcile", scores, "--rules", tree)
    assert "--hierarchy first=parent" in cli(*command).err
    assert cli(*command, "--hierarchy", "first=parent").out.split()[1] == "a,0.5,0.5"
    assert 'Did you mean "first"' in cli(*command, "--hierarchy", "frist=parent").err
    assert cli("check", tree, "--hierarchy", "first=parent").code == 0
