"""Files that a guess would misread: each is read right, or refused with the option that helps."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import entail_logic as el

POND = el.hierarchy({"pond": "water", "hill": "land"})
SCORES = "id,pond,water,garden\na,0.8,0.9,0.2\n"
GAF = "!gaf\nDB\tP1\tenables\tGO:1\nDB\tP2\tNOT|enables\tGO:2\t\t\nDB\tP2\tenables\tGO:1\n"
GAF_OPTIONS = {"no_header": True, "id_column": 2, "tags": 4}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_tags(dataset):
    return [set(row.index[row == 1]) for _, row in dataset.Y.iterrows()]


@pytest.mark.parametrize(
    ("text", "options", "message", "more_options", "expected"),
    [
        (
            "PhotoID,Origin,TagName,Certainty\np,a,pond,1\np,a,hill,0\nq,a,hill,1\n",
            {},
            'tags="TagName" and verdict="Certainty"',
            {"tags": "TagName", "verdict": "Certainty"},
            [{"pond"}, {"hill"}],
        ),
        (GAF, GAF_OPTIONS, 'verdict="3"', {"where": "3!=NOT*"}, [{"GO:1"}, {"GO:1"}]),
        (
            "id,tag,status\np,pond,active\np,hill,deleted\n",
            {"id_column": "id"},
            '"status" may say',
            {"where": {"status": "Active"}},
            [{"pond"}],
        ),
        ("id,tags\np,a;b\nq,NA\n", {}, 'negative="NA"', {"negative": "NA"}, [{"a", "b"}, set()]),
        ('id,tags\np,"a, b"\nq,c\n', {}, 'separator=","', {"separator": ","}, [{"a", "b"}, {"c"}]),
        (
            'id\ttext\ttags\np\t"open\ta\nq\tclose"\tb\n',
            {},
            "no_quotes=True",
            {"no_quotes": True},
            [{"a"}, {"b"}],
        ),
        (
            '{"text": "t", "subjects": [{"uri": "a"}, {"uri": "b"}]}\n',
            {"tags": "subjects"},
            "dotted path",
            {"tags": "subjects.uri"},
            [{"a", "b"}],
        ),
        ("a b\n1 0\n0 1\n", {}, "labels=", {"delimiter": "space"}, [{"a"}, {"b"}]),
        ("x,y\n5,6\na,b\n1,0\n", {}, "labels=", {"skip_rows": 2}, [{"a"}]),
    ],
)
def test_ambiguous_labels_need_an_option(
    write_file, text, options, message, more_options, expected
):
    path = write_file(text)
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(path, **options)
    assert list_tags(el.load_dataset(path, **options | more_options)) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("id,tags\np,<u/a> <u/b>\nq,<u/b>\n", {"separator": " "}, [{"u/a", "u/b"}, {"u/b"}]),
        ('id,tags\np,"c(""a"", ""b"")"\nq,character(0)\nr,b\n', {}, [{"a", "b"}, set(), {"b"}]),
        ('id,tags\np,"{a,""b c""}"\nq,{a}\nr,{}\n', {}, [{"a", "b c"}, {"a"}, set()]),
        ("a\tb\np\t1\t1\nq\t0\t1\n", {}, [{"a", "b"}, {"b"}]),
        ("f,s,tag\nx,0,a\nx,3,b\nx,0,b\n", {"id_column": ["f", "s"]}, [{"a", "b"}, {"b"}]),
        (
            "id,split,a,b\np,1,1,0\nq,0,0,1\nr,2,1,1\n",
            {"where": {"split": [1, 2.0]}},
            [{"a"}, {"a", "b"}],
        ),
    ],
)
def test_unambiguous_labels_are_read(write_file, text, options, expected):
    assert list_tags(el.load_dataset(write_file(text), **options)) == expected


def test_class_names_come_from_parquet_metadata():
    feature = {"feature": {"names": ["water", "pond"], "_type": "ClassLabel"}, "_type": "List"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    pq.write_table(pa.table({"labels": [[0, 1], [1, 0]]}, metadata=metadata), "in.parquet")
    assert list_tags(el.load_dataset("in.parquet")) == [{"water", "pond"}] * 2


def test_a_dataset_shows_its_reading_and_keeps_its_ids(write_file):
    dataset = el.load_dataset(write_file("id,member,a,b\nq,1,1,0\np,0,0,1\n"))
    assert repr(dataset).endswith(
        '"member", "a", "b"; read with labels="member:b", id_column="id")'
    )
    assert list(dataset.Y.index) == ["q", "p"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,true_pond,true_water,prob_pond\na,1,1,0.8\n", 'no column "prob_water"'),
        (
            "id,pond,water,pond_score,water_score\na,1,1,0.8,0.1\n",
            '"pond_score" looks like a score',
        ),
        ("id,label,score,score_b\na,pond,0.8,0.1\n", "score_column="),
        ("File,Start,Name,Confidence\na,0,pond,0.9\na,3,pond,0.1\n", "id_column="),
    ],
)
def test_ambiguous_scores_are_refused(write_file, text, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.correct_file(el.implies("pond", "water"), write_file(text), "out.csv")


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (
            {
                "Labels": [
                    {"Name": "pond", "Confidence": 0.75},
                    {"Name": "water", "Confidence": 0.25},
                ]
            },
            {},
        ),
        ({"scores": {"pond": 0.75, "water": 0.25, "hill": None}}, {}),
        ({"r": [{"ok": True, "s": {"pond": 0.75, "water": 0.25}}]}, {"score_column": "r.0.s"}),
        (
            {
                "a": [
                    {"m": "1", "d": "pond", "score": 0.75},
                    {"m": "2", "d": "water", "score": 0.25},
                ]
            },
            {"label_column": "a.d"},
        ),
    ],
)
@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_nested_scores_are_written_back_in_place(write_file, record, options, suffix):
    write_file(json.dumps(record, indent=2), "in.json")
    pq.write_table(pa.Table.from_pylist([record]), "in.parquet")
    el.reconcile_file(POND, f"in.{suffix}", "out.jsonl", **options)
    expected = json.loads(re.sub(r"0\.[27]5", "0.5", json.dumps(record)))
    with open("out.jsonl") as file:  # noqa: PTH123
        actual = json.load(file)
    assert re.sub(r', "land": null', "", json.dumps(actual)) == json.dumps(expected)


def test_an_error_about_scores_does_not_blame_the_taxonomy(write_file):
    tree = write_file("child,parent\npond,water\n", "tree.csv")
    with pytest.raises(el.EntailError, match="has no scores") as error:
        el.reconcile_file(tree, write_file('{"r": [{"s": {"pond": 0.9}}]}', "in.jsonl"), "out.csv")
    assert "tree.csv" not in str(error.value)


@pytest.mark.parametrize(
    ("taxonomy", "scores", "expected"),
    [
        ("child,parent\nId,Psyche\nEgo,Psyche\n", "id,Ego,Psyche\n0,0.75,0.25\n", "0,0.5,0.5"),
        (
            "child,parent\nImage,Work\nMap,Work\n",
            "image,Map,Work\na.jpg,0.75,0.25\n",
            "a.jpg,0.5,0.5",
        ),
        ("3 - Food\n4 - Food > Fig\n", "id,3 - Food,4 - Food > Fig\na,0.25,0.75\n", "a,0.5,0.5"),
        ('child,parent\n"a\nb",c\n', 'id,"a\nb",c\np,0.75,0.25\n', "p,0.5,0.5"),
    ],
)
def test_columns_are_matched_to_the_right_terms(cli, write_file, taxonomy, scores, expected):
    result = cli("reconcile", write_file(scores), "--rules", write_file(taxonomy, "terms.txt"))
    assert result.out.splitlines()[-1] == expected


@pytest.mark.parametrize(
    ("taxonomy", "condition"),
    [
        ("child,parent,status\npond,water,active\npond,garden,deleted\n", "status=active"),
        ("child,relation,parent\npond,is_a,water\npond,related_to,garden\n", "relation=is_a"),
    ],
)
def test_links_that_may_not_apply_need_a_filter(cli, write_file, taxonomy, condition):
    command = ("reconcile", write_file(SCORES), "--rules", write_file(taxonomy, "tree.csv"))
    assert f"--where {condition}" in cli(*command).err
    assert cli(*command, "--where", condition).out == SCORES
    misspelled = cli(*command, "--where", condition, "--where", "stauts=x")
    assert (misspelled.code, misspelled.out) == (1, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("codes.csv", "code,title\nQ11,Leaf\nQ11.6,Spots\nQ11.65,Brown\n", "not clear"),
        ("codes.txt", "Q11\nQ11.6\nQ11.65\n", "separator="),
        ("tree.yml", "- id: g\n  attributes:\n  - pot/size\n  - pot/colour\n", "YAML"),
        ("tree.txt", "- id: g\n  attributes:\n  - pot/size\n  - pot/colour\n", "YAML"),
        ("three.csv", "grandparent,parent,child\na,b,c\n", "levels="),
    ],
)
def test_taxonomies_that_would_lose_links_are_refused(write_file, name, text, message):
    with pytest.raises(el.EntailError, match=message):
        el.load_rules(write_file(text, name))


def test_a_mapping_to_children_is_never_read_upside_down(write_file):
    children = {f"t{n}": [f"t{3 * n + k}" for k in (1, 2, 3)] for n in range(10)}
    with pytest.raises(el.EntailError, match='first="parent"'):
        el.hierarchy(children)
    from_file = el.load_hierarchy(write_file(json.dumps(children), "tree.json"))
    assert from_file.entailments == el.hierarchy(children, first="parent").entailments


def test_a_nested_tree_needs_no_name_at_its_top(write_file):
    tree = {"children": [{"name": "water", "children": [{"name": "pond"}]}]}
    assert el.load_rules(write_file(json.dumps(tree), "t.json")).entailments == [("pond", "water")]


@pytest.mark.parametrize("name", ["out.parquet.gz", "out.xlsx.gz", "out.npy.zst", "out.json.xz"])
def test_a_compressed_output_reads_back(name):
    table = pd.DataFrame({"0": [0.25, 0.5], "1": [0.75, 1.0]})
    el.write_table(table, name)
    pd.testing.assert_frame_equal(el.load_probabilities(name), table)


def test_text_is_written_as_it_is():
    table = pd.DataFrame({"id": ["a\uffffb", "_x0001_", "c\x01"], "p": 0.5})
    el.write_table(table, "out.xlsx")
    pd.testing.assert_frame_equal(el.load_probabilities("out.xlsx"), table)
    table.assign(shop=["x", None, "x"]).to_parquet("parts", partition_cols=["shop"])
    assert el.load_probabilities("parts")["shop"].fillna("").tolist() == ["", "x", "x"]


def test_reconcile_takes_decisions_zeros_and_a_valid_thread_count(cli, write_file):
    command = ("reconcile", write_file("pond,water\n0.8,0\n"), "--rules")
    command += (write_file("child,parent\npond,water\n", "tree.csv"),)
    assert cli(*command).out.split()[1] == "0.4,0.4"
    assert cli(*command, "--zeros", "absent").out.split()[1] == "0.8,0.8"
    assert cli(*command, "--zeros", "absent", "--decisions").out.split()[1] == "1,1"
    with pytest.raises(el.EntailError, match="threads"):
        el.reconcile_file("tree.csv", "table.csv", "out.csv", threads=-1)


def test_output_options_do_not_change_the_method(cli, write_file):
    command = ("correct", write_file("pond,water\n0.75,0.25\n"), "--rules")
    result = cli(*command, write_file("child,parent\npond,water\n", "t.csv"), "--log-probability")
    assert "Method: projection" in result.err
    assert result.out.split()[1].startswith("0.5,0.5,")


# Random data in each shape, with unrelated and misleading columns.

NAMES = ["pond", "Red Wine", "GO:0001", "café", "7up", "sky"]


def add_distractors(rng, table, choices):
    """Insert up to two of `choices` at random positions after the first column."""
    for name in rng.choice(list(choices), rng.integers(3), replace=False):
        cells = rng.choice(choices[name], len(table))
        table.insert(rng.integers(1, table.shape[1] + 1), str(name), cells)
    return table


def write_in_random_format(rng, table):
    path = f"in.{rng.choice(['csv', 'tsv.gz', 'parquet', 'jsonl'])}"
    el.write_table(table, path)
    return path


def count_exact_readings(read_one, trial_count=30):
    """Run `read_one`, which asserts on what it reads. Return how many trials were not refused."""
    success_count = 0
    for seed in range(trial_count):
        try:
            read_one(np.random.default_rng(seed))
        except el.EntailError:
            continue
        success_count += 1
    return success_count


def draw_table(rng, values):
    ids = pd.Index([f"r{n:02}" for n in rng.permutation(len(values))], name="id")
    return pd.DataFrame(values, ids, NAMES)


@pytest.mark.filterwarnings("ignore::entail_logic.EntailWarning")
@pytest.mark.parametrize("shape", ["wide", "joined", "lists", "long", "verdicts", "statuses"])
def test_random_labels_are_read_exactly_or_refused(shape):
    distractors = {
        "size": [0.5, 2.25, 7.0],
        "note": ["fine", "a, b", "c|d", 'say "x"'],
        "owner_id": ["u1", "u2"],
        "source": ["web"],
        "score": [0.25, 0.75],
    }

    def read_one(rng):
        Y = draw_table(rng, np.vstack([np.eye(6, dtype=int), rng.integers(2, size=(8, 6))]))
        Y.iloc[6:, 0] = 1
        lines = Y.rename_axis(columns="tag").stack().rename("value").reset_index()
        tags = [list(Y.columns[row == 1]) for row in Y.to_numpy()]
        statuses = lines["value"].map({1: "active", 0: "deleted"})
        table = {
            "wide": Y.reset_index(),
            "joined": pd.DataFrame({"id": Y.index, "tags": ["|".join(row) for row in tags]}),
            "lists": pd.DataFrame({"id": Y.index, "tags": tags}),
            "long": lines[lines["value"] == 1].drop(columns="value"),
            "verdicts": lines,
            "statuses": lines.drop(columns="value").assign(status=statuses),
        }[shape]
        path = write_in_random_format(rng, add_distractors(rng, table, distractors))
        where = "status=active" if shape == "statuses" and rng.random() < 0.7 else None
        actual = el.load_dataset(path, where=where).Y
        pd.testing.assert_frame_equal(actual, Y, check_like=True)

    assert count_exact_readings(read_one) >= 5


@pytest.mark.parametrize("shape", ["wide", "prefixed", "long", "object", "items", "parallel"])
def test_random_scores_are_read_exactly_or_refused(shape):
    distractors = {
        "weight": [0.5, 0.125],
        "note": ["pond", "a, b"],
        "true_pond": [0, 1],
        "old_sky": [0.25, 0.5],
        "confidence": [0.25, 0.75],
    }

    def read_one(rng):
        P = draw_table(rng, rng.random((5, 6)))
        rows = P.to_dict("records")
        items = [[{"label": k, "score": v} for k, v in row.items()] for row in rows]
        table = {
            "wide": P.reset_index(),
            "prefixed": P.add_prefix("p_").join((P > 0.5).astype(int)).reset_index(),
            "long": P.rename_axis(columns="label").stack().rename("score").reset_index(),
            "object": pd.DataFrame({"id": P.index, "cats": rows}),
            "items": pd.DataFrame({"id": P.index, "out": items}),
            "parallel": pd.DataFrame(
                {"id": P.index, "labels": [NAMES] * 5, "scores": list(P.values)}
            ),
        }[shape]
        path = write_in_random_format(rng, add_distractors(rng, table, distractors))
        actual = el.load_probabilities(path, labels=NAMES).set_index("id")[NAMES]
        pd.testing.assert_frame_equal(actual, P, check_exact=True)

    assert count_exact_readings(read_one) >= 5


@pytest.mark.parametrize("shape", ["links", "ids", "paths", "deleted"])
def test_random_taxonomies_are_read_exactly_or_refused(shape):
    distractors = {"note": ["a/b", "a/c", "x > y"], "count": [1, 2, 3], "version": ["1.2", "1.3"]}

    def read_one(rng):
        parents = [None, *(int(rng.integers(child)) for child in range(1, len(NAMES)))]
        paths, links = [NAMES[0]], [(NAMES[c], NAMES[p]) for c, p in enumerate(parents) if c]
        for child in range(1, len(NAMES)):
            paths.append(f"{paths[parents[child]]} > {NAMES[child]}")
        with_deleted = [(*link, "active") for link in links] + [(NAMES[0], NAMES[5], "deleted")]
        table = {
            "links": pd.DataFrame(links, columns=["child", "parent"]),
            "ids": pd.DataFrame({"id": range(len(NAMES)), "parent_id": parents, "name": NAMES}),
            "paths": pd.DataFrame({"id": range(10, 16), "path": paths}),
            "deleted": pd.DataFrame(with_deleted, columns=["child", "parent", "status"]),
        }[shape]
        path = write_in_random_format(rng, add_distractors(rng, table, distractors))
        where = {"status": "active"} if shape == "deleted" and rng.random() < 0.7 else None
        rules = el.load_hierarchy(path, where=where).resolved(NAMES)
        assert {rule.labels for rule in rules.relations} == set(links)

    assert count_exact_readings(read_one) >= 5
