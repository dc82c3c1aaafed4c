"""The CPU time of training, saving, loading, predicting and refitting a model on enron.

Run as `python -m benchmarks.saved_models`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import entail_logic as el
from benchmarks.rule_sets import DATA
from entail_logic.data.containers import to_array
from entail_logic.estimators.workflow import fit_dataset

SOURCE = DATA / "enron" / "enron.arff.gz"


def get_cpu_time():
    """Return the CPU seconds of this process and its finished children."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure_cpu_time(name, function):
    start = get_cpu_time()
    result = function()
    print(f"{name:32}{get_cpu_time() - start:7.1f} s of CPU", flush=True)
    return result


def main():
    data, model = el.load_dataset(SOURCE), el.EntailClassifier(random_state=0)
    X = pd.DataFrame(to_array(data.X), columns=data.feature_names)
    measure_cpu_time("fit", lambda: fit_dataset(model, data))
    with tempfile.TemporaryDirectory() as directory:
        path, output = Path(directory) / "enron.model", Path(directory) / "predictions.csv"
        measure_cpu_time("save", lambda: el.save_model(model, path))
        loaded = measure_cpu_time("load", lambda: el.load_model(path))
        print(f"{len(model.estimators_)} forests, {path.stat().st_size / 1e6:.0f} MB")
        expected = measure_cpu_time(
            f"predict_proba, {len(X):,} rows", lambda: loaded.predict_proba(X)
        )
        command = [sys.executable, "-m", "entail_logic", "predict", path, SOURCE, "-o", output]
        subprocess.run(command, check=True)  # to warm the caches
        measure_cpu_time("the whole predict command", lambda: subprocess.run(command, check=True))
        assert np.allclose(pd.read_csv(output), expected)
    edited_rules = model.rules_._replace_logic(relations=model.rules_.relations[1:])
    measure_cpu_time("refit on kept rows", lambda: model.set_rules(edited_rules))


if __name__ == "__main__":
    main()
