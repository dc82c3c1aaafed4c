"""Labels in one column: lists, separators, long form and verdicts."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import entail_logic as el


def list_tags(data):
    return [set(row.index[row == 1]) for _, row in data.Y.iterrows()]


def format_tags_csv(*cells):
    return pd.DataFrame({"id": range(len(cells)), "tags": cells}).to_csv(index=False)


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "printed",
    [
        list,
        tuple,
        set,
        frozenset,
        np.array,
        json.dumps,
        lambda tags: repr(np.array(tags, object)),
        lambda tags: list(np.array(tags)),
    ],
)
def test_printed_lists_give_their_tags(write_file, printed):
    rows = [["it's", "red wine", "a, b"], ["red wine"], [], [f"tag {n}" for n in range(30)]]
    data = el.load_dataset(write_file(format_tags_csv(*(str(printed(row)) for row in rows))))
    assert list_tags(data) == list(map(set, rows))


@pytest.mark.parametrize(
    ("cells", "rows"),
    [
        (["red wine", "white wine", "wine", "red"], None),
        (["Washington, DC", "Paris", "Austin, TX"], None),
        (
            ["C#", "C++", "TCP/IP", "R&D", "(other)", "kids'", "GO:0001", "animal/cat", "animal"],
            None,
        ),
        (["sea, water", "water", "desk, lamp"], [{"sea", "water"}, {"water"}, {"desk", "lamp"}]),
        (["[ 1 10  2]", "[3]"], [{"1", "2", "10"}, {"3"}]),
        (['c("a", "b")', "a"], [{"a", "b"}, {"a"}]),
        (["<a><b c>", "<a>"], [{"a", "b c"}, {"a"}]),
        (["[1.0, 0.0, 1.0]", "[0.0, 0.0, 0.0]"], [{"0", "2"}, set()]),
        (["[ True False]", "[False False]"], [{"0"}, set()]),
        (["{'a': 1.0, 'b': 0.0}", '{"a": false, "b": true}'], [{"a"}, {"b"}]),
    ],
)
def test_cells_with_one_sensible_reading(write_file, cells, rows):
    assert list_tags(el.load_dataset(write_file(format_tags_csv(*cells)), tags="tags")) == (
        rows or [{cell} for cell in cells]
    )


def test_numbers_sort_as_numbers_across_files(write_file):
    parts = (
        write_file(format_tags_csv("10|2", "2"), "1.csv"),
        write_file(format_tags_csv("1|11"), "2.csv"),
    )
    assert el.load_dataset(parts).labels == ("1", "2", "10", "11")


BOX = {"image_id": 0, "category_id": 1, "bbox": [5, 2, 10, 20]}
SCORES = "id,term,{}\np,sea,0.9\np,sky,0.1\nq,sea,0.2\nq,sky,0.7\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (format_tags_csv("sea#water", "water"), {}, "separator="),
        (format_tags_csv("sea/water", "water"), {}, "separator="),
        (format_tags_csv("river, water", "sea, water"), {}, "separator="),
        (format_tags_csv("[sea, water]", "[sea]"), {}, "as a list"),
        (format_tags_csv("['a' 'b' ... 'z']"), {}, "as a list"),
        (format_tags_csv("['a', 'b'", "['a']"), {}, "as a list"),
        (format_tags_csv("a (big,wild),b", "b"), {}, "piece of a list"),
        (format_tags_csv("0.25", "0.5"), {}, "exact_tags="),
        (format_tags_csv("sea:0.9|sky:0.1", "sky:0.5"), {}, "scores are not labels"),
        (format_tags_csv("[0.9, 0.1]", "[0.2, 0.7]"), {}, "scores are not labels"),
        (format_tags_csv("[1, -1, 0]", "[0, 0, 1]"), {}, "unknown=-1"),
        (json.dumps([BOX, BOX]), {}, "tags="),
        (format_json_lines({"cats": {"sea": 0.9, "sky": 0.1}}), {}, "probabilities="),
        (format_json_lines([{"label": "sea", "score": 0.9}]), {}, "scores are not labels"),
        (
            format_json_lines({"labels": ["sea", "sky"], "scores": [0.9, 0.1]}),
            {},
            "gives each tag a score",
        ),
        (SCORES.format("score"), {"tags": "term"}, "gives each tag a score"),
        (SCORES.format("z"), {"tags": "term", "id_column": "id"}, "gives each tag a score"),
        ("id,tag,value\n1,sea,1\n1,sea,0\n", {}, "both yes and no"),
        ("id,tag,answer\n1,sea,accept\n1,sky,ignore\n", {}, 'line 3, column "answer" is "ignore"'),
        ("id,tag,seen\n1,sea,1\n2,sky,0\n", {"tags": "tag"}, 'verdict="seen"'),
        ("id,tag,qualifier\n1,sea,\n1,sky,NOT\n", {}, 'verdict="qualifier"'),
        ("id,tags,answer\n1,a|b,reject\n2,a,accept\n", {}, 'verdict="answer"'),
        ("user_id,age,tag\n1,30,sea\n1,41,sky\n", {}, 'id_column="user_id"'),
        ("id,tag\n1,sea\n1,sky\n,sky\n", {}, 'line 4, column "id" is empty'),
        ("id,tags\n1,sea\nid,tags\n2,sky\n", {}, "repeats the header"),
        ("one\t4\tk0\ntwo\t3,4\tk1\n", {"tags": "4"}, "no_header=True and tags=2"),
        (format_tags_csv("sea, water", "desk"), {}, 'separator=","'),
        (format_tags_csv("sea;water", "NA"), {}, 'negative="NA"'),
        ("id,tag,value\n1,sea,1\n1,sky,1\nTotal,,2\n", {}, 'line 4, column "value" is "2"'),
        ("gene,tag,source\np,sea,a\np,sky,b\n", {}, 'id_column="gene"'),
        ("id,image\n" + "".join(f"{n},{n}.jpg\n" for n in range(9)), {}, "never repeats"),
    ],
)
def test_what_may_not_be_labels_is_refused(write_file, text, options, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(write_file(text), **options)


ANSWERS = [("p", "sea", "accept"), ("p", "sky", "reject"), ("q", "sky", "accept")]
NOT = {"verdict": "q", "positive": "empty", "negative": "NOT"}


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("id,tag,value\na,sea,1\nb,sea,0\nc,sky,1\n", {}, [{"sea"}, set(), {"sky"}]),
        (
            format_json_lines(
                *({"text": t, "label": g, "answer": a, "hash": ord(t)} for t, g, a in ANSWERS)
            ),
            {},
            [{"sea"}, {"sky"}],
        ),
        (format_tags_csv("Salem, OR", "Bend, OR"), {}, [{"Salem, OR"}, {"Bend, OR"}]),
        (format_tags_csv("Salem, OR;sea", "Bend, OR"), {}, [{"Salem, OR", "sea"}, {"Bend, OR"}]),
        (format_tags_csv("FR, US", "US, UK", "UK"), {}, [{"FR", "US"}, {"US", "UK"}, {"UK"}]),
        ("id,tag,q\n1,sea,\n1,sky,NOT\n", NOT, [{"sea"}]),
        ("id,tag,seen\n1,sea,1\n2,sky,0\n", {"verdict": "seen"}, [{"sea"}, set()]),
        ("id,tag,seen\n1,sea,1\n2,sky,0\n", {"tags": "tag", "verdict": ""}, [{"sea"}, {"sky"}]),
        ("Photo Index,tags,Owner ID\np,sea,0\nq,sky,0\n", {}, [{"sea"}, {"sky"}]),
        ("user_id,age,tag\n1,30,sea\n1,41,sky\n", {"id_column": ""}, [{"sea"}, {"sky"}]),
        ("user_id,age,tag\n1,30,sea\n1,41,sky\n", {"id_column": "user_id"}, [{"sea", "sky"}]),
        ("gene,tag,species\np,sea,cat\np,sky,cat\n", {}, [{"sea", "sky"}]),
        ("colour,tags\nred,a;b\nred,c;d\n", {}, [{"a", "b"}, {"c", "d"}]),
        ("p\tsea\np\tsky\n", {}, [{"sea", "sky"}]),
        (",item,tag\n0,p,sea\n1,p,sky\n", {}, [{"sea", "sky"}]),
        ("p\tsea\np\tsky\nq\tsky\n", {"no_header": True, "tags": 2}, [{"sea", "sky"}, {"sky"}]),
        ("one\t4\tk0\ntwo\t3,4\tk1\n", {"no_header": True, "tags": "2"}, [{"4"}, {"3", "4"}]),
        ("A title\n\np,1,0\nq,0,1\n", {"no_header": True}, [{"2"}, {"3"}]),
        ('# clips\n# id, end, tags\nc, 1.5, "a,b"\nd, 2.5, "b"\n', {}, [{"a", "b"}, {"b"}]),
        (
            format_json_lines({"cats": {"a": 1.0, "b": 0.0}}, {"cats": {"a": 0, "b": 1}}),
            {},
            [{"a"}, {"b"}],
        ),
        (
            format_tags_csv("401.9|250.00", "401.9"),
            {"exact_tags": True},
            [{"401.9", "250.00"}, {"401.9"}],
        ),
        (
            format_tags_csv("401.9", "401"),
            {"rules": el.implies("401.9", "401")},
            [{"401.9"}, {"401"}],
        ),
    ],
)
def test_files_give_their_true_labels(write_file, text, options, rows):
    assert list_tags(el.load_dataset(write_file(text), **options)) == rows


def test_merging_lines_names_its_column(write_file, caplog):
    with caplog.at_level("INFO"):
        el.load_dataset(write_file("photo,tag\np,sea\np,sky\n"))
    assert 'read with tags="tag", id_column="photo"' in caplog.text


def test_spellings_that_are_told_apart_are_never_merged(write_file):
    assert el.load_dataset(write_file(format_tags_csv("US|us", "US"))).labels == ("US", "us")
    path, apart = write_file(format_tags_csv("US", "us", "US")), [{"US"}, {"us"}, {"US"}]
    assert list_tags(el.load_dataset(path, rules=el.exclusive(["US", "us"]))) == apart
    with pytest.warns(el.EntailWarning):
        merged = el.load_dataset(path)
    assert merged.merged_tags == {"us": "US"}


@pytest.mark.parametrize("header", ["disease_id\tterm_id\n", ""])
def test_an_ontology_shows_which_column_holds_its_terms(tmp_path, header):
    (path := tmp_path / "terms.tsv").write_text(f"{header}D:1\tT:2\nD:1\tT:3\nD:2\tT:3\n")
    data = el.load_dataset(path, rules=el.hierarchy({"T:2": "T:1", "T:3": "T:1"}))
    assert (data.labels, data.Y.to_numpy().tolist()) == (("T:2", "T:3"), [[1, 1], [0, 1]])
