"""Run each speed benchmark in a separate process: python -m benchmarks [NAME...]

The accuracy benchmarks train models for a long time, so they run only when named.
"""

import argparse
import subprocess
import sys

from benchmarks.rule_sets import DATA

SPEED_NAMES = [
    "marginals",
    "queries",
    "reconcile",
    "layer",
    "compiling",
    "loading",
    "mining",
    "startup",
]
SPEED_NAMES += ["files", "long_form", "cluster"]
OTHER_NAMES = ["commands", "saved_models", "backends", "scores", "accuracy", "hard_rules", "audit"]
OTHER_NAMES += ["combining", "training", "credal", "paper", "stock"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=SPEED_NAMES, help=", ".join(SPEED_NAMES + OTHER_NAMES)
    )
    names = parser.parse_args().names
    if not DATA.is_dir():
        sys.exit(f"No data sets in {DATA}. Set ENTAIL_LOGIC_DATA, as docs/speed.md describes.")
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
