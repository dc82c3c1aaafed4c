"""Every command that compiles accepts the limits, and every entry point respects `threads=`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info
from typer.main import get_command

import entail_logic as el
from entail_logic.backends.cpu import runner
from entail_logic.cli.app import app
from entail_logic.utils import threads

ROOT = Path(__file__).parents[2]
TAGS, SCORES = (ROOT / "examples/data" / name for name in ("tags.csv", "scores.csv"))
FITTED_RULES = ROOT / "rules/photos_fitted.pl"


def test_every_command_that_compiles_has_the_limit_options():
    for name, command in get_command(app).commands.items():
        options = {flag for parameter in command.params for flag in parameter.opts}
        if name not in ("demo", "rules", "reconcile"):
            assert options >= {"--seconds", "--memory-gb", "--threads"}, name


@pytest.fixture
def thread_limits(monkeypatch):
    """Record the thread limit of each run of a circuit."""
    monkeypatch.setenv("ENTAIL_LOGIC_THREADS", "64")
    limits, run_in_chunks = set(), runner.run_in_chunks

    def record_limit(create_worker, row_count, cost_per_row, thread_count, *arguments):
        if row_count > 1:
            limits.add(thread_count or threads.get_thread_count())
        return run_in_chunks(create_worker, row_count, cost_per_row, thread_count, *arguments)

    monkeypatch.setattr(runner, "run_in_chunks", record_limit)
    return limits


@pytest.mark.parametrize(
    "command",
    [
        ("mine", TAGS),
        ("mine", TAGS, "--probabilities", SCORES),
        ("check", "edited.pl", "--numbers"),
        ("correct", SCORES, "--rules", "edited.pl"),
        ("explain", SCORES, "--rules", "edited.pl", "--row", 0, "--label", "water"),
        ("export", "edited.pl", "-o", "rules.onnx"),
        ("audit", TAGS, "--probabilities", SCORES),
        ("evaluate", TAGS, "--probabilities", SCORES, "--folds", 2),
        ("report", TAGS, "--rules", "edited.pl", "--probabilities", SCORES),
    ],
    ids=lambda command: command[0],
)
def test_command_respects_its_thread_limit(cli, thread_limits, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    edited_text = FITTED_RULES.read_text().replace('\nimplies("sea", "water").', "\n%")
    Path("edited.pl").write_text(edited_text)
    assert cli(*command, "--threads", 1).code == 0
    assert thread_limits == {1}


def test_limit_covers_linear_algebra_and_ends_with_its_block(thread_limits):
    with threads.limit_threads(1):
        assert {pool["num_threads"] for pool in threadpool_info()} == {1}
    assert threads.get_thread_count() == 64


RULES = el.implies("sea", "water")
P = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["sea", "water"])
Y = (P.cummax(axis=1) > 0.5).astype(int)


def correct_cached_row(threads):
    circuit, row = el.compile(RULES, list(P)), P.to_numpy()[0]
    circuit.correct(row)
    circuit.correct(row, threads)


def load_saved_model(threads):
    el.save_model(el.Corrector().fit(P, Y), "corrector.model")
    el.load_model("corrector.model", threads=threads)


ENTRY_POINTS = {
    "audit": lambda n: el.audit(Y, probabilities=P, threads=n),
    "check": lambda n: el.check(FITTED_RULES, threads=n),
    "compile": lambda n: el.compile(RULES, threads=n),
    "correct": lambda n: el.compile(RULES).correct(P, n),
    "correct, cached row": correct_cached_row,
    "correct_file": lambda n: el.correct_file(RULES, SCORES, "out.csv", threads=n),
    "correct_interval_files": lambda n: el.correct_interval_files(
        RULES, SCORES, SCORES, "out.csv", threads=n
    ),
    "correct_intervals": lambda n: el.compile(RULES).correct_intervals(P, P, n),
    "Corrector": lambda n: el.Corrector(threads=n).fit(P, Y),
    "decide": lambda n: el.compile(RULES).decide(P, n),
    "EntailClassifier": lambda n: el.EntailClassifier(LogisticRegression(), threads=n).fit(P, Y),
    "evaluate": lambda n: el.evaluate(Y=Y, probabilities=P, threads=n),
    "explain": lambda n: el.explain(RULES, P, "sea", row=0, threads=n),
    "export_onnx": lambda n: el.export_onnx(RULES, "out.onnx", threads=n),
    "load_model": load_saved_model,
    "log_probability": lambda n: el.compile(RULES).log_probability(P, n),
    "mine": lambda n: el.mine(Y, threads=n),
    "most_probable": lambda n: el.compile(RULES).most_probable(P, n),
    "reconcile": lambda n: el.reconcile(P, RULES, threads=n),
    "reconcile_file": lambda n: el.reconcile_file(RULES, SCORES, "out.csv", threads=n),
    "Reconciler.decide": lambda n: el.Reconciler(RULES).decide(P, threads=n),
    "report": lambda n: el.report(RULES, threads=n),
}


@pytest.mark.parametrize("thread_count", [0, -1])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_thread_count_below_one_is_refused(name, thread_count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(el.EntailError, match=f"threads= must be .* got {thread_count}"):
        ENTRY_POINTS[name](thread_count)
    assert not list(tmp_path.glob("*out*"))
