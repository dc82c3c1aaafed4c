"""Time an earlier release for `benchmarks.marginals`: before.py NAME FILE THREADS

That release's checkout comes first on the path, so both imports below use its names. FILE holds
the scores. If it also holds data to fit on, the release fits its own weights, which are cached.
Prints the seconds per row in float64 and in float32.
"""

import sys
from functools import partial
from timeit import repeat

import numpy as np
import pandas as pd
from platformdirs import user_cache_path

import entail_logic as el
from benchmarks.rule_sets import RULE_SETS, without_leaks


def load_or_fit_rules(name, arrays):
    path = user_cache_path("entail-logic") / "benchmarks" / f"{name}-{el.__version__}.pl"
    if not path.exists():
        P, Y = (pd.DataFrame(arrays[key], columns=arrays["labels"].tolist()) for key in "PY")
        links = list(map(tuple, arrays["links"].tolist()))
        path.parent.mkdir(parents=True, exist_ok=True)
        el.Corrector(el.hierarchy(links) if links else None).fit(P, Y).rules_.save(path)
    return el.load_rules(path)


def main(name, path, threads):
    arrays = np.load(path)
    rules = load_or_fit_rules(name, arrays) if "P" in arrays else without_leaks(RULE_SETS[name]())
    circuit = el.compile(rules)
    frame = pd.DataFrame(arrays["scores"], columns=arrays["labels"].tolist())[circuit.labels]
    for dtype in ("float64", "float32"):
        scores = np.ascontiguousarray(frame, dtype)
        correct = partial(circuit.correct, scores, int(threads), dtype=dtype)
        correct()
        print(np.median(repeat(correct, number=1, repeat=3)) / len(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
