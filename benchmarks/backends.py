"""Every back end against `Circuit.correct`, on a default fit of each score file.

python -m benchmarks.backends [PART OF A FILE'S NAME...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import entail_logic as el
from benchmarks import score_files
from benchmarks.rule_sets import measure_best_time, print_table
from entail_logic.torch import RuleLayer

ROW_COUNT, BATCH_SIZE = 256, 64


def compare_backends(name, directory):
    """Return the maximum errors, the ONNX file's size, and each back end's time for one batch."""
    split, onnx_path = score_files.load_split(name), directory / f"{name}.onnx"
    rules = el.Corrector(split.hierarchy).fit(split.P, split.Y).rules_
    circuit = el.compile(rules)
    kernel_layer, tensor_layer = RuleLayer(rules), RuleLayer(rules, kernel=False)
    el.export_onnx(rules, onnx_path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_path, options)

    scores = np.ascontiguousarray(split.P_test[circuit.labels][:ROW_COUNT], np.float32)
    logits = torch.tensor(scores).double().logit(1e-15)
    expected = circuit.correct(logits.sigmoid().numpy())
    errors = [
        max(np.abs(layer(x).numpy() - expected).max() for layer in (kernel_layer, tensor_layer))
        for x in (logits, logits.float())
    ]
    errors.append(np.abs(session.run(None, {"scores": scores})[0] - circuit.correct(scores)).max())

    batch_scores, batch_logits = scores[:BATCH_SIZE], logits[:BATCH_SIZE].float()
    calls = [
        lambda: circuit.correct(batch_scores, threads=1, dtype="float32"),
        lambda: kernel_layer(batch_logits),
        lambda: tensor_layer(batch_logits),
        lambda: session.run(None, {"scores": batch_scores}),
    ]
    milliseconds = [f"{1000 * measure_best_time(call, 0.2):.2g}" for call in calls]
    megabytes = f"{onnx_path.stat().st_size / 1e6:.2f}"
    return [*(f"{error:.0e}" for error in errors), megabytes, *milliseconds]


def main():
    torch.set_num_threads(1)
    header = ["file", "float64", "float32", "ONNX", "ONNX, MB"]
    header += ["`correct`, ms", "layer", "`kernel=False`", "onnxruntime"]
    names = score_files.list_split_names(sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory:
        print_table(header, ((name, compare_backends(name, Path(directory))) for name in names))


if __name__ == "__main__":
    main()
