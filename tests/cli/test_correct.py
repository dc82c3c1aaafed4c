import io
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import entail_logic as el
from entail_logic.io.jobs.files import correct_file
from entail_logic.tables import delimited

# With a -> b, the sets {}, {b} and {a, b} weigh .14, .56 and .24 at (.3, .8).
A, B = 0.24 / 0.94, 0.8 / 0.94
COMMAND = [sys.executable, "-m", "entail_logic", "correct", "--rules", "rules.pl"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.pl").write_text('implies("a", "b").\n')
    (tmp_path / "in.csv").write_text('id,b,price,a,note\n007,0.8,079.90,0.3,NA\n,0,,1,"x, ""y"""\n')
    return tmp_path


def run_correct(cli, *arguments):
    return cli("correct", "--rules", "rules.pl", *arguments)


def parse_csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str})


def draw_scores(rows):
    return pd.DataFrame(np.random.default_rng(0).random((rows, 2)), columns=["a", "b"])


def test_labels_are_corrected_and_other_cells_stay_as_typed(cli, directory):
    assert run_correct(cli, "in.csv", "-o", "out.csv").code == 0
    header, first, second = (directory / "out.csv").read_text().splitlines()
    name, b, price, a, note = first.split(",")
    assert (header, name, price, note) == ("id,b,price,a,note", "007", "079.90", "NA")
    assert [float(a), float(b)] == pytest.approx([A, B], abs=1e-15)
    assert second.startswith(",") and second.endswith(',"x, ""y"""')


def test_most_probable_and_log_probability(cli):
    result = parse_csv(run_correct(cli, "in.csv", "--most-probable", "--log-probability").out)
    assert result.loc[0, ["a", "b"]].tolist() == [0, 1]
    assert result.loc[0, "log_probability"] == pytest.approx(np.log(0.94))


def test_a_spreadsheet_from_another_locale_on_standard_input(cli, monkeypatch):
    text = "Résultats\r\n\r\n A ;B\r\n30,0;80\r\n;\r\n".encode("cp1252")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    result = run_correct(cli, "-", "--percent", "--encoding", "cp1252", "-o", "-")
    np.testing.assert_allclose(parse_csv(result.out), [[A, B]])


def test_leaks_are_used_if_all_are_given(cli, directory):
    Y = pd.DataFrame({"a": [1, 1, 0, 0, 0, 0], "b": [1, 1, 1, 0, 0, 0], "c": [0, 0, 0, 1, 1, 0]})
    rules = el.mine(Y, method="paper")
    rules.save("rules.pl", overwrite=True)
    circuit = el.compile(rules)
    P = pd.DataFrame(0.3, index=[0], columns=circuit.leaks + circuit.labels)
    P.to_csv("in.csv", index=False)
    pd.testing.assert_frame_equal(parse_csv(run_correct(cli, "in.csv").out), circuit.correct(P))
    assert list(parse_csv(run_correct(cli, "in.csv", "--most-probable").out)) == circuit.labels
    P.iloc[:, 1:].to_csv("in.csv", index=False)
    assert "every leak, or for none" in run_correct(cli, "in.csv").err


def test_labels_can_be_declared_for_rules_about_all_of_them(cli, directory):
    (directory / "rules.pl").write_text("exactly_one(S) :- all_labels(S).\n")
    assert "--labels" in run_correct(cli, "in.csv").err
    result = parse_csv(run_correct(cli, "in.csv", "--labels", "a,b").out)
    assert result.loc[0, "a"] == pytest.approx(0.06 / 0.62)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_chunks_keep_their_order_and_every_digit(monkeypatch, threads):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 2048)
    P = draw_scores(2000)
    P.to_csv("in.csv", index=False)
    circuit = el.compile(el.load_rules("rules.pl"))
    assert correct_file(circuit, "in.csv", "out.csv.gz", threads=threads) == 2000
    result = el.load_probabilities("out.csv.gz")
    pd.testing.assert_frame_equal(result, circuit.correct(P), check_exact=True)


def test_parquet_keeps_its_types_and_index(cli):
    P = pd.DataFrame(
        {"when": pd.to_datetime(["2020-01-01"], utc=True), "a": 0.3, "b": 0.8, "seen": [[1, 2]]},
        index=pd.Index(["007"], name="photo"),
    ).assign(kind=pd.Categorical(["x"]))
    P.to_parquet("in.parquet")
    for output in ("out.parquet", "out.csv", "out.xlsx", "out.jsonl"):
        assert run_correct(cli, "in.parquet", "-o", output).code == 0
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), P.assign(a=A, b=B))
    assert pq.read_schema("out.parquet").types == pq.read_schema("in.parquet").types


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_no_rows_give_no_rows(cli, directory, output):
    (directory / "in.csv").write_text("a,b\n")
    assert run_correct(cli, "in.csv", "-o", output).code == 0
    assert el.load_probabilities(output).shape == (0, 2)


def test_intervals_from_two_files_matched_by_id(cli, directory):
    (directory / "low.csv").write_text("id,a,b\nx,0.6,0.3\ny,0.1,0.1\n")
    (directory / "high.csv").write_text("b,a,id\n0.1,0.1,y\n0.5,0.8,x\n")
    row = parse_csv(run_correct(cli, "--lower", "low.csv", "--upper", "high.csv").out).iloc[0]
    assert row[["id", "a", "b", "a_exact"]].tolist() == ["x", -1, 1, 1]
    bounds = row[["a_lower", "a_upper", "b_lower", "b_upper"]].tolist()
    assert bounds == pytest.approx([0.3103, 0.6667, 0.5172, 0.8333], abs=1e-4)
    assert "is above" in run_correct(cli, "--lower", "high.csv", "--upper", "low.csv").err
    assert run_correct(cli, "--lower", "low.csv").code == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.csv", "-o", "in.csv"], "would change the input"),
        (["in.csv", "-o", "rules.pl"], "would change the input"),
        (["in.csv", "-o", "out.pdf"], "end its name in"),
        (["in.csv", "-o", "nowhere/out.csv"], "Cannot write"),
        (["in.csv", "--logits", "--percent"], "not both"),
        (["absent.csv"], "Cannot read absent.csv"),
        (["in.csv", "--encoding", "klingon"], "--encoding"),
        (["in.csv", "--scheduler", "unused"], "directory of Parquet files"),
    ],
)
def test_invalid_arguments_change_nothing(cli, directory, arguments, message):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    result = run_correct(cli, *arguments)
    is_usage_error = "--percent" in arguments or "--scheduler" in arguments
    assert result.code == (2 if is_usage_error else 1) and message in result.err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_an_empty_rule_file_is_refused(cli, directory):
    (directory / "rules.pl").write_text("")
    result = run_correct(cli, "in.csv")
    assert result.code == 1 and "no rules" in result.err


def test_a_bad_last_row_leaves_the_earlier_output(cli, directory, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 2048)
    (directory / "in.csv").write_text(draw_scores(500).to_csv(index=False) + "0.5,1.5\n")
    (directory / "out.csv").write_text("earlier")
    assert 'line 502, column "b"' in run_correct(cli, "in.csv", "-o", "out.csv").err
    assert (directory / "out.csv").read_text() == "earlier"
    assert not list(directory.glob(".*"))


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_full_disk_leaves_the_earlier_output(cli, directory, output):
    draw_scores(100_000).to_parquet("in.parquet")
    assert run_correct(cli, "in.csv", "-o", output).code == 0
    earlier = (directory / output).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        result = run_correct(cli, "in.parquet", "-o", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.code == 1 and f"Cannot write {output}" in result.err
    assert (directory / output).read_bytes() == earlier
    assert not list(directory.glob(".*"))


def test_being_killed_midway_leaves_the_earlier_output(directory):
    (directory / "in.csv").write_text("a,b\n" + "0.3,0.8\n" * 5_000_000)
    (directory / "out.csv").write_text("earlier")
    with subprocess.Popen([*COMMAND, "in.csv", "-o", "out.csv"]) as process:
        while process.poll() is None and not any(map(os.path.getsize, directory.glob(".*.csv"))):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (directory / "out.csv").read_text() == "earlier"


def test_a_small_job_loads_no_optional_library(cli, directory):
    assert run_correct(cli, "in.csv").code == 0  # fills the caches
    traced = [sys.executable, "-X", "importtime", *COMMAND[1:], "in.csv"]
    imports = subprocess.run(traced, capture_output=True, text=True, check=True).stderr
    assert not re.findall(
        r"\| +(sklearn|problog|matplotlib|openpyxl|dask|torch)$", imports, re.MULTILINE
    )


def test_taxonomies_alone_are_reconciled_unless_the_circuit_is_asked_for(cli, directory):
    (directory / "tree.csv").write_text("child,parent\na,b\n")
    (directory / "in.csv").write_text("a,b\n0.75,0.25\n0.3,0.8\n")
    result = cli("correct", "in.csv", "--rules", "tree.csv")
    assert "Method: projection" in result.err
    assert result.out == cli("reconcile", "in.csv", "--rules", "rules.pl").out
    np.testing.assert_allclose(parse_csv(result.out), [[0.5, 0.5], [0.3, 0.8]])
    result = cli("correct", "in.csv", "--rules", "tree.csv", "--circuit")
    np.testing.assert_allclose(parse_csv(result.out).iloc[1], [A, B])


@pytest.mark.parametrize("command", ["correct", "reconcile"])
@pytest.mark.parametrize("form", ["wide", "long"])
@pytest.mark.parametrize("given", ["id,b,a\nr90,0,\nr3,,1\n", "id,label,value\nr90,b,0\nr3,a,1\n"])
def test_given_labels_are_aligned_by_id(cli, directory, monkeypatch, command, form, given):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 512)
    P = draw_scores(100).rename("r{}".format).rename_axis("id")
    (P if form == "wide" else P.rename_axis(columns="label").stack().rename("p")).to_csv("in.csv")
    (directory / "given.csv").write_text(given)
    arguments = (command, "in.csv", "--rules", "rules.pl")
    assert cli(*arguments, "-o", "plain.csv").code == 0
    assert cli(*arguments, "-o", "out.csv", "--given", "given.csv").code == 0
    expected = el.load_probabilities("plain.csv").set_index("id")
    expected.loc["r3"], expected.loc["r90"] = 1.0, 0.0
    pd.testing.assert_frame_equal(el.load_probabilities("out.csv").set_index("id"), expected)
    (directory / "given.csv").write_text("id,a,b\nr90,1,0\n")
    assert re.search("r90.*contradict", cli(*arguments, "--given", "given.csv").err)
    (directory / "given.csv").write_text("id,a\nr100,1\n")
    assert 'The id "r100" is in given.csv' in cli(*arguments, "--given", "given.csv").err


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="there is no /dev/full here")
def test_a_full_standard_output_gives_a_message():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*COMMAND[:3], "--version"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and result.stderr.count(b"\n") == 1
    assert b"standard output" in result.stderr
