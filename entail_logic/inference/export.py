"""Exporting the pipeline's stages to ONNX, and providing them to PyTorch."""

import json
import logging
import os
import warnings
from collections.abc import Iterable
from importlib.util import find_spec

import numpy as np

from entail_logic.backends.tensor.circuit import CircuitRecorder
from entail_logic.backends.tensor.recorder import SymbolicTensor
from entail_logic.inference.circuit import Circuit, compile, get_pipeline
from entail_logic.inference.circuit_engine import CircuitEngine
from entail_logic.inference.pipeline import Method, choose_method
from entail_logic.inference.stages import CircuitStages
from entail_logic.rules.loader import RuleSource
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, EntailWarning
from entail_logic.utils.files import FilePath, validate_output_path, write_atomically
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit

log = logging.getLogger(__name__)

_UNFITTED_TAXONOMY_WARNING = (
    "A taxonomy with no weights counts a child's evidence twice, unless the model was trained "
    "through these rules. For any other model, export a file from `mine --rules` or Corrector."
)


def get_circuit_stages(circuit: Circuit, has_leaks: bool = False) -> CircuitStages:
    """Return the stages of `circuit`, or raise an `EntailError` if they cannot be recorded."""
    pipeline = get_pipeline(circuit)
    pipeline.validate_single_model()
    engine = pipeline.engine
    if not isinstance(engine, CircuitEngine):
        raise EntailError(
            "These weights reconcile scores by iterating, and have no circuit to "
            "put in a layer or an ONNX file. Serve them with `correct`; or use the rules without "
            "these weights, as from `mine`; or fit on fewer labels, with a score for each."
        )
    if not circuit.labels:
        raise EntailError("The rules name no labels. List them with labels=.")
    return engine.get_stages(has_leaks)


@apply_thread_limit
def export_onnx(
    rules: RuleSource | Iterable[RuleSource],
    path: FilePath,
    labels: Iterable[str] | None = None,
    *,
    decisions: bool = False,
    leaks: bool = False,
    opset: int = 17,
    limits: Limits | None = None,
    threads: int | None = None,
) -> list[str]:
    """Write rules and their weights as one ONNX file.

    The model maps the float32 input "scores", of shape (rows, labels), to the output "corrected",
    as `Circuit.correct` does. A row with a score that is NaN or outside [0, 1] gives NaN. The
    metadata lists the column names as JSON, under "labels" and "leaks".

    Parameters
    ----------
    rules : Rules, path, or list of these
        Anything that `load_rules` takes.
    path : path
        The file to write.
    labels : list of str, optional
        The labels and their order, for rules that do not declare them.
    decisions : bool, default False
        Whether to add the int64 output "decisions", as from `Circuit.decide`. It is -1 in a row
        with an invalid score.
    leaks : bool, default False
        Whether "scores" has a column for each leak, after those of the labels.
    opset : int, default 17
        The ONNX operator set. To compose the model with another, pass that model's.
    limits : Limits, optional
        Bounds on each compilation.
    threads : int, optional
        The maximum number of threads for recalibrating edited rules.

    Returns
    -------
    list of str
        The names of the columns of "scores".

    Raises
    ------
    EntailError
        If onnx is not installed, `opset` is not supported, or the weights use no circuit.

    Examples
    --------
    >>> import pathlib, tempfile, entail_logic as el
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     el.export_onnx(el.implies("cat", "pet"), pathlib.Path(directory, "rules.onnx"))
    ['cat', 'pet']
    """
    if find_spec("onnx") is None:
        raise EntailError('Exporting needs the onnx package: pip install "entail-logic[onnx]"')
    from entail_logic.backends.tensor.onnx import OnnxOutput, build_onnx_model, validate_opset

    validate_opset(opset)
    sources = [rules] if isinstance(rules, str | os.PathLike | Rules) else list(rules)
    validate_output_path(path, *(source for source in sources if not isinstance(source, Rules)))
    circuit = compile(sources[0] if len(sources) == 1 else sources, labels, limits=limits)
    stages = get_circuit_stages(circuit, leaks)
    input_names, label_count = stages.transform.names, len(circuit.labels)
    log.info(get_pipeline(circuit).describe())
    if choose_method(circuit.rules) is Method.PROJECTION:
        warnings.warn(_UNFITTED_TAXONOMY_WARNING, EntailWarning, stacklevel=2)
    if circuit.leaks and not leaks:
        log.info("The model takes no scores for the rules' leaks. To include them, use leaks=True.")

    def compute_outputs(ops: CircuitRecorder, scores: SymbolicTensor) -> list[SymbolicTensor]:
        corrected = ops.take(stages.correct(ops, scores), np.arange(label_count))
        return [corrected, stages.decide(ops, scores)] if decisions else [corrected]

    outputs = [OnnxOutput("corrected", label_count, np.float32("nan"))]
    if decisions:
        outputs.append(OnnxOutput("decisions", label_count, np.int64(-1)))
    recording = CircuitRecorder([len(input_names)]).record(compute_outputs)
    metadata = {
        "labels": json.dumps(circuit.labels),
        "leaks": json.dumps(input_names[label_count:]),
    }
    model = build_onnx_model(recording, outputs, metadata, opset)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
    return input_names
