"""The startup time of the command line with warm caches: `--help`, and jobs of ten rows.

python -m benchmarks.startup [CHECKOUT]

With the checkout of another version, runs alternate between the two, each on its own files.
"""

import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.files import measure_cost
from benchmarks.rule_sets import print_table

RUN_COUNT, ROW_COUNT = 5, 10
ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "examples" / "data"
PROGRAM = [sys.executable, "-m", "entail_logic"]  # imports the package in the working directory


def prepare_commands(directory):
    """Write the input files into `directory`, and return the commands to time, by name."""
    for name in ("scores.csv", "photos.csv"):
        lines = (DATA / name).read_text().splitlines(keepends=True)
        (directory / name).write_text("".join(lines[: 1 + ROW_COUNT]))
    rules, model, output = (directory / name for name in ("rules.pl", "photos.model", "out.csv"))
    for command in (
        ["mine", DATA / "tags.csv", "--probabilities", DATA / "scores.csv", "-o", rules],
        ["fit", DATA / "photos.csv", "-o", model],
    ):
        subprocess.run([*PROGRAM, *command], check=True, capture_output=True)
    return {
        "--help": ["--help"],
        "correct": ["correct", directory / "scores.csv", "--rules", rules, "-o", output],
        "predict": ["predict", model, directory / "photos.csv", "-o", output],
    }


def measure_command(name, commands_by_checkout):
    """Return the table cells for one command: the median times of each checkout, and the ratio."""
    costs = {checkout: [] for checkout in commands_by_checkout}
    for _ in range(RUN_COUNT + 1):  # the first run warms the caches
        for checkout, commands in commands_by_checkout.items():
            with chdir(checkout):
                costs[checkout].append(measure_cost(*PROGRAM, *commands[name]))
    wall_times = [median(cost.seconds for cost in runs[1:]) for runs in costs.values()]
    cpu_times = [median(cost.cpu_seconds for cost in runs[1:]) for runs in costs.values()]
    cells = [
        f"{wall:.2f} s ({cpu:.2f} s of CPU)"
        for wall, cpu in zip(wall_times, cpu_times, strict=True)
    ]
    if len(costs) > 1:
        cells.append(f"{wall_times[0] / wall_times[1]:.2f} ({cpu_times[0] / cpu_times[1]:.2f})")
    return cells


def main(other_checkout=None):
    checkouts, header = [ROOT], ["median", "this version"]
    if other_checkout:
        checkouts.append(Path(other_checkout).resolve())
        header += ["other version", "ratio"]
    commands = {}
    with TemporaryDirectory() as temporary_directory:
        for index, checkout in enumerate(checkouts):
            directory = Path(temporary_directory, str(index))
            directory.mkdir()
            with chdir(checkout):
                commands[checkout] = prepare_commands(directory)
        rows = ((f"`{name}`", measure_command(name, commands)) for name in commands[ROOT])
        print_table(header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
