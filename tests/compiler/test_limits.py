import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import entail_logic as el
from entail_logic.utils.limits import SizeLimitError
from entail_logic.utils.worker import WorkerCrashedError, run_in_worker, stop_idle_workers
from tests.worlds import make_relation


def draw_random_clauses():
    """Random clauses over 150 labels, for which no vtree is any good."""
    rng = np.random.default_rng(0)
    clauses = (map(str, rng.choice(150, 3, replace=False)) for _ in range(450))
    return el.Rules._from_relations(
        (make_relation("implies", "cat", "pet"), *(make_relation("never", *c) for c in clauses))
    )


def draw_dense_hierarchy(terms=700):
    """Each term has three parents from all over the hierarchy."""
    rng = np.random.default_rng(0)
    links = [(term, up) for term in range(40, terms) for up in rng.choice(term // 4, 3, False)]
    return el.Rules._from_relations(
        make_relation("implies", str(term), str(up)) for term, up in links
    )


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"seconds": 0.3}, "took over 0.3 s.*raise the limits"),
        ({"memory_gb": 0.001, "max_size": 10**9}, "over 0.001 GB.*raise the limits"),
        ({"max_size": 5000}, "150 labels.*size of 5,000.*raise max_size"),
    ],
)
def test_a_limit_error_names_the_group_and_the_fix(limit, reason):
    with pytest.raises(el.LimitError, match=reason) as error:
        el.compile(draw_random_clauses(), **limit)
    assert isinstance(error.value, SizeLimitError) == ("size of" in reason)
    assert el.compile(el.implies("a", "b"), cache=False).size > 0


def test_an_intractable_ontology_is_refused_for_its_size_and_offered_reconcile():
    with pytest.raises(SizeLimitError, match=r"would not fit.*reconcile") as error:
        el.compile(draw_dense_hierarchy())
    assert "support" not in str(error.value) and "raise" not in str(error.value)


def test_a_contradiction_among_rules_too_large_to_compile_is_named():
    rules = draw_random_clauses() + el.at_least(2, ["0", "1"]) + el.exclusive(["0", "1"])
    with pytest.raises(el.EntailError, match=r"contradict(.|\n)*exclusive"):
        el.compile(rules, max_size=10)


@pytest.mark.parametrize("limit", [{"seconds": 0}, {"memory_gb": -1}, {"seconds": float("nan")}])
def test_a_limit_must_be_positive(limit):
    with pytest.raises(el.EntailError, match="above 0"):
        el.compile(el.implies("a", "b"), **limit)


def test_a_child_that_exits_raises_in_the_parent():
    with pytest.raises(WorkerCrashedError, match="ended early"):
        run_in_worker(os._exit, 1, seconds=60, memory=2**30)


def test_a_script_without_a_main_guard_under_joblib(tmp_path):
    (tmp_path / "script.py").write_text("""
import joblib, entail_logic as el
print("started")
def labels(name):
    return el.compile(el.implies(name, "z"), cache=False).labels
print(labels("a"), joblib.Parallel(2)(joblib.delayed(labels)(name) for name in "bc"))
""")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert result.stdout == "started\n['a', 'z'] [['b', 'z'], ['c', 'z']]\n", result.stderr


def test_a_child_outlives_the_thread_that_started_it():
    stop_idle_workers()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_in_worker, os.getpid, seconds=60, memory=2**30).result()
    run_in_worker(time.sleep, 0.2, seconds=60, memory=2**30)
    assert run_in_worker(os.getpid, seconds=60, memory=2**30) == first


@pytest.mark.parametrize("job", ["time.sleep, 500", "sum, range(10**13)"])
def test_the_child_ends_with_its_parent(job):
    if job.startswith("sum") and sys.platform != "linux":
        pytest.skip("only Linux ends a child that holds the GIL")
    script = f"""
import os, time
from entail_logic.utils.worker import run_in_worker
print(run_in_worker(os.getpid, seconds=600, memory=2**30), flush=True)
run_in_worker({job}, seconds=600, memory=2**30)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        time.sleep(0.3)
        process.kill()
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 20
        while child.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                child.kill()
                pytest.fail("the child lives on")
            time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_the_compiler():
    script = """
import contextlib, signal, entail_logic as el
from entail_logic.utils import progress
from tests.compiler.test_limits import draw_random_clauses
signal.signal(signal.SIGINT, signal.default_int_handler)
@contextlib.contextmanager
def announce(description, total):
    print(description, flush=True)
    yield lambda amount: None
with progress.use_display(announce):
    el.compile(draw_random_clauses())
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert not child.is_running()
