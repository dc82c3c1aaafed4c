import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import entail_logic as el

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def Y():
    cells = np.random.default_rng(0).random((600, 5)) < 0.3
    Y = pd.DataFrame(cells, columns=["cat", "dog", "pet", "car", "red"])
    Y["pet"] |= Y["cat"] | Y["dog"]  # cats and dogs overlap, so the leak needs a second pass
    Y["car"] &= ~Y["pet"]
    return Y.astype(int)


@pytest.mark.parametrize("method", ["paper", "calibrated"])
def test_partitions_add_up_even_when_some_are_empty(Y, method):
    frame = dd.from_pandas(Y, npartitions=20)
    rules = el.mine(frame.map_partitions(lambda part: part[part.index >= 100]), method=method)
    assert ("cat", "pet") in rules.entailments
    assert rules == el.mine(Y[100:], method=method)


def test_error_names_the_invalid_cell_of_a_partition(Y):
    Y = Y.copy()
    Y.loc[450, "red"] = 7
    with pytest.raises(el.EntailError, match='Row 450, column "red"'):
        el.mine(dd.from_pandas(Y, npartitions=4))


def test_cluster_matches_one_process_after_a_worker_crash(Y, tmp_path, cli):
    marker = tmp_path / "killed"

    def kill_worker_once(part):
        if part.index[0] == 300 and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return part

    frame = dd.from_pandas(Y, npartitions=6)
    frame.to_parquet(tmp_path / "parts", write_index=False)
    expected = el.mine(Y, method="paper")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        with distributed.Client(cluster):
            assert (
                el.mine(frame.map_partitions(kill_worker_once, meta=Y[:0]), method="paper")
                == expected
            )
        assert marker.exists()
        options = ["--method", "paper", "--scheduler", cluster.scheduler_address]
        result = cli("mine", tmp_path / "parts", "-o", tmp_path / "cluster.pl", *options)
    assert result.code == 0, result.err
    assert cli("mine", tmp_path / "parts", "-o", tmp_path / "one.pl", *options[:2]).code == 0
    assert (tmp_path / "cluster.pl").read_bytes() == (tmp_path / "one.pl").read_bytes()
