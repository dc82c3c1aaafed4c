"""A directory of Parquet files corrected in one thread, and by local clusters of growing size.

python -m benchmarks.cluster
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from distributed import LocalCluster

import entail_logic as el
from benchmarks.files import draw_scores, mine_fifty_labels
from entail_logic.io.jobs.files import correct_file
from entail_logic.tables.writer import write_table
from entail_logic.utils.threads import get_thread_count

FILES, ROWS_PER_FILE = 32, 62_500
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


def measure_rows_per_second(circuit, source, output, **settings):
    """The second run counts, as the first also loads the kernels."""
    for _ in range(2):
        start = time.perf_counter()
        rows = correct_file(circuit, source, output, threads=1, **settings)
    return rows / (time.perf_counter() - start)


def main():
    rules = mine_fifty_labels()
    circuit, scores = el.compile(rules), draw_scores(rules, ROWS_PER_FILE)
    expected = circuit.correct(scores)
    with TemporaryDirectory() as directory:
        source, output = Path(directory, "in"), Path(directory, "out")
        source.mkdir()
        for part in range(FILES):
            write_table(scores, source / f"{part}.parquet")
        single_rate = measure_rows_per_second(circuit, source, output)
        print(f"one thread, no cluster: {single_rate:,.0f} rows a second")
        for workers in [n for n in (1, 2, 4, 8, 16) if n <= get_thread_count()]:
            with LocalCluster(n_workers=workers, threads_per_worker=1, **LOOPBACK) as cluster:
                rate = measure_rows_per_second(
                    circuit, source, output, scheduler=cluster.scheduler_address
                )
            for part in output.iterdir():
                pd.testing.assert_frame_equal(pd.read_parquet(part), expected, check_exact=True)
            print(
                f"workers: {workers}, {rate:,.0f} rows a second, "
                f"{rate / single_rate:.2f} times that"
            )


if __name__ == "__main__":
    main()
