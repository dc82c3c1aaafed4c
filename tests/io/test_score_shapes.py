"""Every shape of score file gives the same numbers, and comes back in that shape."""

import io
import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import entail_logic as el
from entail_logic.data.scores import SparseScores
from entail_logic.io.scores import listed
from entail_logic.io.scores.loader import load_scored_labels
from entail_logic.tables import delimited, records

# With sea -> water at (.9, .9), the sets {}, {water} and {sea, water} weigh .01, .09 and .81.
SEA, WATER = 0.81 / 0.91, 0.9 / 0.91
ROWS = [{"sea": 0.9, "water": 0.9, "desk": 0.1}, {"desk": 0.75, "water": 0.5, "sea": 0.0}]
EXPECTED = [{"sea": SEA, "water": WATER, "desk": 0.1}, ROWS[1]]
LONG = "id,label,score\n" + "".join(
    f"p{n},{label},{score}\n" for n, row in enumerate(ROWS) for label, score in row.items()
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sea.pl").write_text('implies("sea", "water").\n')
    (tmp_path / "tree.csv").write_text("child,parent\nsea,water\nriver,water\nwater,nature\n")
    return tmp_path


def encode_items(row):
    return [{"label": label, "score": score} for label, score in row.items()]


def decode_items(listed):
    return {item["label"]: item["score"] for item in listed}


JSON_SHAPES = {
    "spaCy": (lambda row: {"text": "x", "cats": row}, lambda record: record["cats"]),
    "text classification": (encode_items, decode_items),
    "a batch of one": (lambda row: [encode_items(row)], lambda record: decode_items(record[0])),
    "a field": (lambda row: {"out": encode_items(row)}, lambda record: decode_items(record["out"])),
    "pairs": (lambda row: {"top": list(row.items())}, lambda record: dict(record["top"])),
    "zero-shot": (
        lambda row: {"sequence": "x", "labels": list(row), "scores": list(row.values())},
        lambda record: dict(zip(record["labels"], record["scores"], strict=True)),
    ),
}


def format_json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def assert_rows(actual, expected):
    assert list(actual) == [pytest.approx(row, abs=1e-9) for row in expected]


def list_rows(scores):
    if isinstance(scores, SparseScores):
        scores = pd.DataFrame(scores.to_dense(), columns=scores.names)
    return [row.dropna().to_dict() for _, row in scores.select_dtypes(float).iterrows()]


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("shape", JSON_SHAPES)
def test_json_comes_back_in_its_own_shape(write_file, directory, shape, suffix):
    write, read = JSON_SHAPES[shape]
    written = list(map(write, ROWS))
    path = write_file(
        format_json_lines(written) if suffix == "jsonl" else json.dumps(written), f"in.{suffix}"
    )
    assert_rows(list_rows(el.load_probabilities(path)), ROWS)
    el.correct_file("sea.pl", path, output := directory / f"out.{suffix}")
    text = output.read_text()
    results = map(json.loads, text.splitlines()) if suffix == "jsonl" else json.loads(text)
    assert_rows(map(read, results), EXPECTED)


@pytest.mark.parametrize("shape", JSON_SHAPES)
def test_json_gains_absent_ancestors_and_nothing_else(cli, write_file, shape):
    write, read = JSON_SHAPES[shape]
    path = write_file(
        format_json_lines(map(write, [{"sea": 0.8, "nature": 0.4}, {"nature": 0.2}])), "in.jsonl"
    )
    result = cli("reconcile", path, "--rules", "tree.csv")
    expected = [{"sea": 0.6, "nature": 0.6, "water": 0.6}, {"nature": 0.2}]
    assert_rows((read(json.loads(line)) for line in result.out.splitlines()), expected)


def test_ranked_lists_stay_ranked_and_keep_their_other_keys(cli, write_file):
    first = [{"label": "sea", "score": 0.9, "n": 1}, {"label": "water", "score": 0.9, "n": 2}]
    path = write_file(
        format_json_lines([first, encode_items({"water": 0.5, "sea": 0.0})]), "in.jsonl"
    )
    result = json.loads(cli("correct", path, "--rules", "sea.pl").out.splitlines()[0])
    assert [(item["label"], item["n"]) for item in result] == [("water", 2), ("sea", 1)]


@pytest.mark.parametrize("scores", [ROWS[0], {"cats": ROWS[0]}])
def test_other_json_fields_pass_through_unchanged(write_file, directory, monkeypatch, scores):
    monkeypatch.setattr(records, "BLOCK_CHARACTERS", 1)
    others = [
        {"id": 1, "meta": {"a": 1}, "size": 1, "big": 2**70, "none": None},
        {"id": "x", "meta": {"b": [1, "2"]}, "size": 2.5, "late": True},
    ]
    path = write_file(format_json_lines(scores | other for other in others), "in.jsonl")
    el.correct_file("sea.pl", path, "out.jsonl")
    results = map(json.loads, (directory / "out.jsonl").read_text().splitlines())
    kept = ({key: value for key, value in row.items() if key not in scores} for row in results)
    assert format_json_lines(kept) == format_json_lines(others)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([encode_items(row) for row in ROWS]),
        pa.array(ROWS),
        pa.array([list(row.items()) for row in ROWS], pa.map_(pa.string(), pa.float64())),
        pa.array(map(json.dumps, ROWS)),
        pa.array(map(repr, ROWS)),
    ],
)
def test_scores_listed_in_a_parquet_column(column):
    pq.write_table(pa.table({"id": ["a", "b"], "scores": column}), "in.parquet")
    for output in ("out.parquet", "out.csv", "out.jsonl"):
        el.correct_file("sea.pl", "in.parquet", output)
        assert_rows(list_rows(el.load_probabilities(output)), EXPECTED)
    assert pq.read_schema("out.parquet").field("scores").type.id == column.type.id


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (LONG, {}),
        (LONG.replace("p0,sea", "p0,Sea.").replace("\n", ",\n").split("\n", 1)[1], {}),
        (LONG.replace(",", "\t").split("\n", 1)[1], {}),
        (LONG.replace("id,label,score", "EntryID,go_id,Confidence").replace("sea", "Sea"), {}),
        (LONG.replace("id,label,score", "a,b,c"), {"label_column": "b", "score_column": "c"}),
        ("Results\n\n" + LONG.replace(",", ";").replace(".", ","), {}),
        ("label_1,score_1,label_2,score_2,label_3,score_3\n"
         "sea,.9,water,.9,desk,.1\ndesk,.75,water,.5,sea,0\n", {}),
        ("id,p_sea,p_water,p_desk,sea,water\na,.9,.9,.1,1,1\nb,0,.5,.75,0,1\n", {"prefix": "p_"}),
        (".9,.9,.1\n0,.5,.75\n", {"names": ["sea", "water", "desk"]}),
    ],
)  # fmt: skip
def test_shapes_of_delimited_text(write_file, text, options):
    el.correct_file("sea.pl", write_file(text), "out.csv", **options)
    P = el.load_probabilities("out.csv", labels=["sea", "water", "desk"], **options)
    assert_rows(list_rows(P), EXPECTED)


def test_long_form_keeps_its_lines_and_adds_ancestors(cli, write_file):
    path = write_file("photo,rank,tag,p\n007,1,sea,0.8\n007,2,desk,0.1\nNA,1,nature,0.25\n")
    result = cli("correct", path, "--rules", "tree.csv")
    assert "Method: projection" in result.err and '"desk"' in result.err
    first, second, third, *added, last = result.out.splitlines()
    assert [first, second, third] == ["photo,rank,tag,p", "007,1,sea,0.8", "007,2,desk,0.1"]
    assert (sorted(added), last) == (["007,,nature,0.8", "007,,water,0.8"], "NA,1,nature,0.25")


def test_a_repeated_line_counts_at_its_highest(cli, write_file):
    result = cli("reconcile", write_file("a,sea,0.25\na,water,1\na,sea,0.5\n"), "--rules", "sea.pl")
    assert result.out == "a,sea,0.5\na,water,1.0\na,sea,0.5\n" and "highest" in result.err


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_long_form_in_many_chunks_equals_the_wide_table(monkeypatch, scattered, suffix):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 256)
    monkeypatch.setattr(records, "BLOCK_CHARACTERS", 1024)
    monkeypatch.setattr(listed, "MAX_LINES_IN_MEMORY", 100)
    names = ["nature", "river", "sea", "water"]
    P = pd.DataFrame(np.random.default_rng(0).random((100, 4)), columns=names).rename_axis("id")
    long = P.rename_axis(columns="label").stack().rename("score").reset_index()
    el.write_table(long.sample(frac=1, random_state=0) if scattered else long, f"in.{suffix}")
    assert el.reconcile_file("tree.csv", f"in.{suffix}", "out.jsonl", threads=2) == 100
    result = pd.read_json("out.jsonl", lines=True).pivot(index="id", columns="label")
    np.testing.assert_allclose(result, el.reconcile(P, "tree.csv"), atol=1e-9)


def test_an_id_may_not_span_the_files_of_a_directory(directory):
    (directory / "in").mkdir()
    long = pd.read_csv(io.StringIO(LONG))
    for cut, works in ((3, True), (1, False)):
        long[:cut].to_parquet("in/0.parquet", index=False)
        long[cut:].to_parquet("in/1.parquet", index=False)
        el.correct_file("sea.pl", "in", "out.parquet")
        assert_rows(list_rows(el.load_probabilities("out.parquet")), EXPECTED)
        if works:
            el.correct_file("sea.pl", "in", "out")
            assert_rows(list_rows(el.load_probabilities("out")), EXPECTED)
    with pytest.raises(el.EntailError, match="more than one file"):
        el.correct_file("sea.pl", "in", "out")


@pytest.mark.parametrize("text", ["id,label,cat,dog\n1,cat,.9,.2\n", "id,score,dog\n1,.9,1\n"])
def test_a_column_for_each_label_is_not_taken_for_long_form(write_file, text):
    assert list(el.load_probabilities(write_file(text))) == text.split()[0].split(",")


def test_a_prefix_is_found_where_only_one_fits(cli, write_file):
    path = write_file("sea,water,prob_sea,prob_water\n1,1,0.9,0.9\n")
    result = pd.read_csv(io.StringIO(cli("correct", path, "--rules", "sea.pl").out))
    assert result.iloc[0].tolist() == pytest.approx([1, 1, SEA, WATER])


def test_an_array_takes_its_names_from_an_option_or_the_rules(cli, write_file):
    np.save("in.npy", np.array([[0.9, 0.9]]))
    write_file("sea\nwater\n", "names.txt")
    write_file('{"id2label": {"1": "water", "0": "sea"}}', "config.json")
    for option in ("--names=names.txt", "--names=config.json", "--labels=sea,water"):
        assert cli("correct", "in.npy", "--rules", "sea.pl", option, "-o", "out.npy").code == 0
        np.testing.assert_allclose(np.load("out.npy"), [[SEA, WATER]])
    assert "--names" in cli("correct", "in.npy", "--rules", "sea.pl").err
    el.correct_file(el.load_rules("sea.pl", labels=["sea", "water"]), "in.npy", "out.csv")
    assert pd.read_csv("out.csv")["sea"].tolist() == pytest.approx([SEA])
    np.save("in.npy", np.array([[{}, {}]]))
    assert "array of numbers" in cli("correct", "in.npy", "--rules", "sea.pl").err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a_sea,a_water,b_sea,b_water\n.1,.2,.3,.4\n", "prefix="),
        ("a.csv", "owner,photo,label,score\n1,a,sea,.1\n2,b,sea,.2\n", "id_column="),
        ("a.csv", "label,score\nsea,.1\n", "id_column="),
        ("a.csv", "id,label,a,b\n1,sea,.1,.2\n", "score_column="),
        ("a.csv", "id,model,label,score\n1,a,sea,.1\n1,b,sea,.2\n", "a second score"),
        ("a.csv", "id,label,score\n1,sea,.1\n,water,.2\n", 'line 3, column "id" is empty'),
        ("a.csv", "id,label,score\n1,sea,.1\n1,,.2\n", "line 3"),
        ("a.csv", "id,label,score\n1,sea,.1\n1,water,x\n", 'line 3, column "score" is "x"'),
        ("a.csv", "id,label,score\n1,cat,.1\n", "none of the labels"),
        ("a.csv", "a,sea,n/a\na,water,0.5\n", 'line 1, column "3" is "n/a"'),
        ("a.csv", "a,sea,0.5,x\na,water,0.5,x\n", "long form with no header"),
        ("a.csv", "id,note\n1,x\n", "lines of id, label and score"),
        ("a.jsonl", '{"a": {"sea": 0.1}, "b": {"sea": 0.2}}', "score_column="),
        ("a.jsonl", '{"cats": {"sea": 0.1}}\n{"cats": [1]}', 'line 2, column "cats" must be'),
        ("a.jsonl", '{"cats": {"sea": 0.1}}\n{"cats": {"sea": 7}}', 'label "sea" is "7"'),
        (
            "a.jsonl",
            format_json_lines([{"labels": ["sea"], "scores": s} for s in ([0.1], [])]),
            "as long as",
        ),
    ],
)
def test_ambiguous_and_invalid_scores_are_refused(write_file, name, text, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.correct_file("sea.pl", write_file(text, name), "out.csv")


@pytest.mark.parametrize("cell", ["NaN", "n/a", "#DIV/0!", "about 0.9"])
def test_a_damaged_first_score_is_no_title_though_no_label_is_expected(write_file, cell):
    with pytest.raises(el.EntailError, match=r"line 1, .* not a number"):
        el.load_probabilities(write_file(f"a,sea,{cell}\na,water,0.5\nb,sea,0.25\n"))


def test_a_first_score_may_equal_its_numbered_title(write_file):
    scores = el.load_probabilities(write_file("0,1,2\n0,0.5,0.25\n0.5,0.1,0.2\n"))
    assert scores.to_numpy().tolist() == [[0, 0.5, 0.25], [0.5, 0.1, 0.2]]


@pytest.mark.parametrize("variant", ["SEA", "sea.", "\uff53ea"])
def test_a_row_that_spells_a_label_differently_does_not_lose_its_score(write_file, variant):
    path = write_file(LONG.replace("p0,sea", f"p0,{variant}"))
    scores, circuit = el.load_probabilities(path), el.compile("sea.pl")
    for use in (
        circuit.correct,
        lambda P: el.reconcile(P, "sea.pl"),
        lambda P: el.explain("sea.pl", P, row=0, label="water"),
        lambda P: el.Corrector().fit(P, [{"sea", "water"}, {"desk"}]),
    ):
        with pytest.raises(el.EntailError, match='but not the label "sea"'):
            use(scores)
    corrected = circuit.correct(el.load_probabilities(path, labels=["sea", "water"]))
    assert corrected.loc[0, ["sea", "water"]].tolist() == pytest.approx([SEA, WATER])


def test_a_spelling_beside_the_label_in_its_row_is_another_name(write_file):
    scores = el.load_probabilities(write_file(LONG + "p0,SEA,0.3\n"))
    assert el.compile("sea.pl").correct(scores).row(0) == pytest.approx(EXPECTED[0] | {"SEA": 0.3})


@pytest.mark.parametrize("option", ["logits", "percent"])
@pytest.mark.parametrize(
    "text", ["sea,water\n" + "0.2,1\n" * 30, "id,tag,p\n" + "a,sea,0.2\n" * 60]
)
def test_probabilities_are_not_converted_again(write_file, option, text):
    with pytest.raises(el.EntailError, match="probabilities already"):
        el.load_probabilities(write_file(text), **{option: True})


@pytest.mark.parametrize("percent", [False, True])
def test_a_cell_shown_as_a_percentage_is_divided_once(percent):
    workbook = openpyxl.Workbook()
    for row in (["sea", "water"], [0.9, 0.25]):
        workbook.active.append(row)
    workbook.active["A2"].number_format = workbook.active["B2"].number_format = "0%"
    workbook.save("in.xlsx")
    assert_rows(
        list_rows(el.load_probabilities("in.xlsx", percent=percent)), [{"sea": 0.9, "water": 0.25}]
    )


def test_a_parquet_metadata_states_the_new_types():
    P = pd.DataFrame({"sea": [90], "water": [90], "n": [1]}, pd.RangeIndex(7, 8, name="id"))
    P = P.astype("Int64")
    table, spark = pa.table(P), b"org.apache.spark.sql.parquet.row.metadata"
    metadata = table.schema.metadata | {spark: b"{}", b"owner": b"me"}
    pq.write_table(table.replace_schema_metadata(metadata), "in.parquet")
    el.correct_file("sea.pl", "in.parquet", "out.parquet", percent=True)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), P.assign(sea=SEA, water=WATER))
    assert pq.read_schema("out.parquet").metadata.keys() == {b"pandas", b"owner"}


def test_sparse_scores_are_aligned_with_labels_that_have_more_ids(write_file):
    data = el.load_dataset(write_file("id,sea,water\nx,0,0\ny,1,1\nz,0,1\n", "labels.csv"))
    path = write_file("id,label,score\nz,water,0.5\ny,Sea,0.75\ny,nature,0\n")
    scores, labels, more = load_scored_labels(path, data)
    assert_rows(list_rows(scores), [{"sea": 0.75, "nature": 0}, {"water": 0.5}])
    assert (list(labels.index), list(more.index)) == (["y", "z"], ["x"])
    with pytest.raises(el.EntailError, match='The id "x" is in'):
        el.load_probabilities(path, data)


def test_labels_may_be_more_specific_than_the_scores(write_file):
    data = el.load_dataset(write_file("id,tags\nx,sea\ny,river\n", "labels.csv"))
    scored = load_scored_labels(
        write_file("id,water,sea\ny,0.5,0\nx,1,1\n"), data, el.load_rules("tree.csv")
    )
    assert scored.scores.to_dict("list") == {"sea": [1, 0], "water": [1, 0.5]}


@pytest.mark.parametrize(
    "text",
    ["id,US,us\np,.9,.1\nq,.2,.8\nr,.7,.3\n", "id,label,score\np,US,.9\nq,us,.8\nr,US,.7\n"],
)
def test_spellings_that_each_have_scores_are_never_merged(write_file, text):
    tags, path = write_file("id,tags\np,US\nq,us\nr,US\n"), write_file(text, "scores.csv")
    with pytest.warns(el.EntailWarning):
        for_command, data, used = (el.load_dataset(tags) for _ in range(3))
    scores = el.load_probabilities(path, data)
    assert tuple(getattr(scores, "names", scores)) == data.labels == ("US", "us")
    for cells in (load_scored_labels(path, for_command).labels.to_dense(), data.Y.to_numpy()):
        assert cells.tolist() == [[1, 0], [0, 1], [1, 0]]
    assert list(used.Y) == ["US"]
    with pytest.raises(el.EntailError, match="before using the labels"):
        el.load_probabilities(path, used)


def test_sparse_scores_can_be_written_back_in_long_form(write_file):
    scores = el.load_probabilities(write_file("photo,label,score\np,sea,0.9\np,sky,0\nq,sky,0.4\n"))
    with pytest.raises(el.EntailError, match="to_frame"):
        el.write_table(scores, "out.csv")
    el.write_table(scores.to_frame(), "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv("table.csv"))
