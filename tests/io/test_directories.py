import os
import signal
import socket
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.io.jobs.files import correct_file

distributed = pytest.importorskip("distributed")
dd = pytest.importorskip("dask.dataframe")

PARTS = 12


@contextmanager
def start_local_cluster():
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # its health check, on any port
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster.scheduler_address) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with start_local_cluster() as client:
        yield client


@pytest.fixture(scope="module")
def Y():
    a, extra, c = np.random.default_rng(0).random((3, 1200)) < 0.3
    return pd.DataFrame({"a": a, "b": a | extra, "c": c & ~(a | extra)}).astype(int)


@pytest.fixture(scope="module")
def P(Y):
    scores = 0.3 * Y + 0.7 * np.random.default_rng(1).random(Y.shape)
    return scores.assign(id=[f"{row:05}" for row in range(len(Y))])


@pytest.fixture(scope="module")
def circuit(Y):
    return el.compile(el.mine(Y))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, P, circuit):
    monkeypatch.chdir(tmp_path)
    circuit.rules.save("rules.pl")
    (tmp_path / "in").mkdir()
    for part, rows in enumerate(np.array_split(P.index, PARTS)):
        P.loc[rows].to_parquet(f"in/part.{part}.parquet", index=False)
    return tmp_path


def read_parts(name):
    parts = (pd.read_parquet(f"{name}/part.{part}.parquet") for part in range(PARTS))
    return pd.concat(parts, ignore_index=True)


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result, expected, check_exact=True, check_dtype=False)


class KillWorkerOnce(distributed.WorkerPlugin):
    """Kills the first worker to finish its second task, before it can report that."""

    def __init__(self, token):
        self.token, self.finished = token, 0

    def transition(self, key, start, finish, **details):
        self.finished += start == "executing"
        if self.finished == 2:
            try:
                self.token.unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def failing_cluster(directory):
    """The client of a new cluster. One of its workers must die during the test."""
    (token := directory / "token").touch()
    with start_local_cluster() as client:
        client.register_plugin(KillWorkerOnce(token))
        yield client
    assert not token.exists()


def test_a_directory_gives_a_directory_or_one_file(circuit, P, directory):
    for _ in range(2):  # the second run replaces the first
        assert correct_file(circuit, "in", "out") == len(P)
    assert_same(read_parts("out"), circuit.correct(P))
    correct_file(circuit, "in", "out.parquet")
    assert_same(pd.read_parquet("out.parquet"), circuit.correct(P))
    assert not list(directory.rglob(".*"))


def test_partitions_keep_their_keys(circuit, P):
    P.assign(shop=["007", "x y"] * 600).to_parquet("shops", partition_cols=["shop"])
    correct_file(circuit, "shops", "out")
    assert set(pd.read_parquet("out")["shop"]) == {"007", "x y"}
    correct_file(circuit, "shops", "out.csv")
    assert set(pd.read_csv("out.csv")["shop"]) == {"007", "x y"}


def test_only_an_earlier_result_is_replaced(circuit, P, directory):
    (directory / "precious").mkdir()
    P.to_parquet("precious/data.parquet")
    for output, message in [("precious", "earlier run"), ("in/out", "input"), (".", "input")]:
        with pytest.raises(el.EntailError, match=message):
            correct_file(circuit, "in", output)
    assert_same(pd.read_parquet("precious"), P)


def test_a_worker_names_a_bad_cell_and_the_earlier_directory_stays(
    cli, client, circuit, P, directory
):
    correct_file(circuit, "in", "out")
    P[:3].assign(b=[0, 0, np.nan]).to_parquet("in/part.7.parquet")
    address = client.scheduler.address
    result = cli("correct", "in", "--rules", "rules.pl", "-o", "out", "--scheduler", address)
    assert result.code == 1 and 'part.7.parquet, row 3, column "b"' in result.err
    assert_same(read_parts("out"), circuit.correct(P))


def test_a_scheduler_that_does_not_answer_is_named(circuit, directory, monkeypatch):
    monkeypatch.setattr("entail_logic.io.jobs.cluster._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        with pytest.raises(el.EntailError, match="Cannot reach a Dask scheduler"):
            correct_file(
                circuit, "in", "out", scheduler=f"tcp://127.0.0.1:{unresponsive.getsockname()[1]}"
            )
    assert sorted(path.name for path in directory.iterdir()) == ["in", "rules.pl"]


def test_a_cluster_can_write_one_file(client, circuit, P):
    correct_file(circuit, "in", "out.csv", scheduler=client.scheduler.address)
    assert_same(el.load_probabilities("out.csv"), circuit.correct(P))


def test_the_command_survives_the_death_of_a_worker(cli, failing_cluster, circuit, P, directory):
    address = failing_cluster.scheduler.address
    result = cli("correct", "in", "--rules", "rules.pl", "-o", "out", "--scheduler", address)
    assert result.code == 0
    assert_same(read_parts("out"), circuit.correct(P))
    assert len(list((directory / "out").iterdir())) == PARTS


@pytest.mark.parametrize("fitted", [False, True])
def test_dask_frames_survive_the_death_of_a_worker(failing_cluster, circuit, P, Y, fitted):
    correct = el.Corrector().fit(P[list(Y)], Y).transform if fitted else circuit.correct
    assert_same(correct(dd.from_pandas(P, npartitions=PARTS)).compute(), correct(P))


def test_mining_survives_the_death_of_a_worker(failing_cluster, Y):
    rules = el.mine(dd.from_pandas(Y, npartitions=PARTS))
    assert rules.text() == el.mine(Y).text()
    assert rules.entailments == [("a", "b")]


@pytest.mark.parametrize("job", [el.correct_file, el.reconcile_file])
def test_given_labels_reach_their_files_on_a_cluster(client, circuit, P, directory, job):
    (directory / "given.csv").write_text("id,a\n01150,1\n00003,1\n")
    job("rules.pl", "in", "out", given="given.csv", scheduler=client.scheduler.address)
    G = pd.DataFrame({"a": np.nan}, P.index)
    G.loc[[3, 1150]] = 1
    query = circuit.correct if job is el.correct_file else el.Reconciler(circuit.rules).reconcile
    assert_same(read_parts("out"), query(P, given=G))
