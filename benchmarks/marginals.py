"""All marginals of a large batch, in float64 and float32, beside KLay and PySDD at their best.

python -m benchmarks.marginals [NAME...] [--threads N] [--before PATH] [--plot FILE]

Every tool gets the same number of threads, by default one. --before also times release 0.2.0,
checked out at PATH, on files that it fitted itself.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import entail_logic as el
from benchmarks import peers, score_files
from benchmarks.rule_sets import (
    DATA,
    RULE_SETS,
    draw_probabilities,
    measure_median_time,
    print_table,
    remove_leaks,
)
from entail_logic.inference.circuit import get_pipeline
from entail_logic.inference.pipeline import Method

MAX_ROWS, MAX_CELLS = 100_000, 20_000_000
FITTED_FILES = (
    "goemotions-encoder",
    "reuters-encoder",
    "imclef07a-network",
    "bibtex-network",
    "bibtex-linear",
    "cellcycle_FUN-network",
    "hpo-linear",
)
DTYPES = ("float64", "float32")
PEER_TOLERANCES = {"float64": 1e-8, "float32": 1e-4}
FLOAT32_TOLERANCE = 1e-5
KLAY_BATCH_SIZES = (128, 512, 2048, 8192, 32768)
MAX_KLAY_BATCH_SECONDS = 0.1  # no larger batch is tried after one that takes longer
CHECKED_ROWS = 512

OURS, KLAY, PYSDD, PREVIOUS = "entail-logic", "KLay", "PySDD", "0.2.0"


class Case(NamedTuple):
    circuit: el.Circuit
    scores: np.ndarray
    fit_arrays: dict  # what another release needs to fit its own weights


def prepare_case(name):
    if name in RULE_SETS:
        circuit = el.compile(remove_leaks(RULE_SETS[name]()))
        row_count = min(MAX_ROWS, MAX_CELLS // len(circuit.labels))
        return Case(circuit, draw_probabilities(row_count, len(circuit.labels)), {})
    split = score_files.load_split(name)
    circuit = el.Corrector(split.hierarchy).fit(split.P, split.Y).circuit_
    test_scores = np.ascontiguousarray(split.P_test[circuit.labels])
    row_count = min(MAX_ROWS, MAX_CELLS // len(circuit.labels))
    fit_arrays = {
        "P": split.P[circuit.labels],
        "Y": split.Y[circuit.labels],
        "links": np.load(DATA.parent / "scores" / f"{name}.npz")["hierarchy"],
    }
    return Case(circuit, test_scores[np.arange(row_count) % len(test_scores)], fit_arrays)


def measure_row_time(correct, scores, seconds=0.05):
    return measure_median_time(partial(correct, scores), seconds) / len(scores)


def compute_max_error(correct, circuit, scores):
    """Compare `correct` with the circuit's float64 result, on the first rows."""
    sample = scores[:CHECKED_ROWS]
    return np.abs(correct(sample) - circuit.correct(sample)).max()


def is_accurate(peer, circuit, scores):
    return compute_max_error(peer, circuit, scores) <= PEER_TOLERANCES[scores.dtype.name]


def measure_klay(circuit, diagram, scores, dtype, try_torch_compile):
    """Return seconds per row at the best batch size in `dtype`, or inf if that is inaccurate."""
    peer = peers.create_klay_peer(circuit, diagram, dtype)
    if not is_accurate(peer, circuit, scores):
        assert dtype != "float64"
        return np.inf
    times = {}
    for batch_size in KLAY_BATCH_SIZES:
        times[batch_size] = measure_row_time(peer, scores[:batch_size])
        if times[batch_size] * batch_size > MAX_KLAY_BATCH_SECONDS:
            break
    best_size = min(times, key=times.get)
    if not try_torch_compile:
        return times[best_size]
    torch.compiler.reset()
    compiled = peers.create_klay_peer(circuit, diagram, dtype, use_torch_compile=True)
    return min(times[best_size], measure_row_time(compiled, scores[:best_size]))


def measure_peers(circuit, scores, try_torch_compile):
    """Return seconds per row by (tool, dtype). Each peer takes the SDD on which it is fastest."""
    diagrams = list(peers.build_peer_diagrams(circuit.rules))
    klay_diagram = min(
        diagrams,
        key=lambda d: measure_row_time(peers.create_klay_peer(circuit, d, "float64"), scores[:256]),
    )
    pysdd = min(
        (peers.create_pysdd_peer(circuit, diagram) for diagram in diagrams),
        key=lambda peer: measure_row_time(peer, scores[:64]),
    )
    assert is_accurate(pysdd, circuit, scores)
    pysdd_time = measure_row_time(pysdd, scores[:1024])  # it has one type, and holds the GIL
    torch.set_flush_denormal(True)  # subnormal numbers would slow KLay down in float32
    klay_float64, klay_float32 = (
        measure_klay(
            circuit,
            klay_diagram,
            scores[: KLAY_BATCH_SIZES[-1]].astype(dtype),
            dtype,
            try_torch_compile,
        )
        for dtype in DTYPES
    )
    torch.set_flush_denormal(False)
    return {
        (KLAY, "float64"): klay_float64,
        (KLAY, "float32"): min(klay_float32, klay_float64),  # it may use either type
        (PYSDD, "float64"): pysdd_time,
        (PYSDD, "float32"): pysdd_time,
    }


def measure_previous_release(checkout, name, case, threads):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "arrays.npz")
        np.savez(path, scores=case.scores, labels=case.circuit.labels, **case.fit_arrays)
        command = [sys.executable, Path(__file__).with_name("before.py"), name, path, str(threads)]
        environment = os.environ | {"PYTHONPATH": checkout, "ENTAIL_LOGIC_DATA": str(DATA)}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    lines = output.split()[-len(DTYPES) :]
    return {(PREVIOUS, dtype): float(line) for dtype, line in zip(DTYPES, lines, strict=True)}


def measure_case(name, options):
    """Return seconds per row by (tool, dtype)."""
    case, times = prepare_case(name), {}
    for dtype in DTYPES:
        correct = partial(case.circuit.correct, threads=options.threads, dtype=dtype)
        scores = case.scores.astype(dtype, copy=False)
        assert compute_max_error(correct, case.circuit, scores) <= FLOAT32_TOLERANCE
        times[OURS, dtype] = measure_row_time(correct, scores, seconds=0.5)
    if options.before:
        times |= measure_previous_release(options.before, name, case, options.threads)
    if get_pipeline(case.circuit).method is not Method.PROJECTION:  # which has no SDD for a peer
        times |= measure_peers(case.circuit, case.scores, options.torch_compile)
    return times


def compute_speedups(times):
    """Return the speedup by (baseline, dtype), over the faster peer and the previous release."""
    speedups = {}
    for dtype in DTYPES:
        if (KLAY, dtype) in times:
            peer_time = min(times[KLAY, dtype], times[PYSDD, dtype])
            speedups["peer", dtype] = peer_time / times[OURS, dtype]
        if (PREVIOUS, dtype) in times:
            speedups[PREVIOUS, dtype] = times[PREVIOUS, dtype] / times[OURS, dtype]
    return speedups


SPEED_COLUMNS = [(OURS, "float64"), (OURS, "float32"), (KLAY, "float64"), (KLAY, "float32")]
SPEED_COLUMNS += [(PYSDD, "float64")]
SPEEDUP_COLUMNS = [(baseline, dtype) for baseline in ("peer", PREVIOUS) for dtype in DTYPES]


def format_speedups(speedups):
    """Format the geometric mean of each column, over a list of results of `compute_speedups`."""
    cells = []
    for column in SPEEDUP_COLUMNS:
        values = [case[column] for case in speedups if column in case]
        digits = 2 if column[0] == PREVIOUS else 0
        cells.append(f"{geometric_mean(values):.{digits}f}" if values else "")
    return cells


def generate_rows(options, results):
    """Measure each case into `results`, and yield the rows of the table."""
    for name in options.names:
        times = results[name] = measure_case(name, options)
        speeds = [f"{1e-3 / times[key]:,.1f}" if key in times else "" for key in SPEED_COLUMNS]
        yield name, speeds + format_speedups([compute_speedups(times)])
    for group, names in (("unfitted", RULE_SETS), ("fitted", FITTED_FILES), ("all", results)):
        speedups = [compute_speedups(results[name]) for name in names if name in results]
        yield f"**geometric mean, {group}**", [""] * len(SPEED_COLUMNS) + format_speedups(speedups)


def plot_speeds(results, path):
    results = {name: times for name, times in results.items() if (KLAY, "float32") in times}
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for offset, tool in enumerate((OURS, KLAY, PYSDD)):
        speeds = [1 / times[tool, "float32"] for times in results.values()]
        axes.barh(np.arange(len(results)) + (offset - 1) * 0.27, speeds, 0.25, label=tool)
    axes.set(xscale="log", xlabel="rows per second, all marginals of float32 scores (log scale)")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*RULE_SETS, *FITTED_FILES])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--before", type=os.path.abspath)
    parser.add_argument("--plot")
    parser.add_argument("--torch-compile", action="store_true", help="takes minutes per rule set")
    options, results = parser.parse_args(), {}
    torch.set_num_threads(options.threads)
    print(f"Threads: {options.threads}. Speeds are in thousands of rows per second.")
    header = ["rules", *(f"{tool}, {dtype}" for tool, dtype in SPEED_COLUMNS)]
    header += [f"ratio to {baseline}, {dtype}" for baseline, dtype in SPEEDUP_COLUMNS]
    print_table(header, generate_rows(options, results))
    if options.plot:
        plot_speeds(results, options.plot)


if __name__ == "__main__":
    main()
