"""A forward and backward pass of the loss on 64 rows, beside KLay's, on one CPU thread."""

from functools import partial

import klay
import numpy as np
import torch
from scipy.stats import gmean
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from benchmarks import score_files
from benchmarks.peers import build_peer_diagrams
from benchmarks.rule_sets import measure_best_time, print_table
from entail_logic.torch import RuleLayer

SCORE_FILES = ["goemotions-linear", "imclef07a-network", "cellcycle_FUN-network", "hpo-linear"]
BATCH_SIZE, TIMING_SECONDS = 64, 0.4


def create_klay_losses(rules):
    """Yield the loss for each vtree and semiring: cross-entropy plus the log of the normalizer."""

    def compute_loss(module, columns, logits, targets):
        x = logits.index_select(1, columns)
        if module.semiring == "log":
            log_totals = module(logsigmoid(x), logsigmoid(-x))
        else:
            log_totals = module(x.sigmoid()).log()
        cross_entropy = binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return (cross_entropy + log_totals.sum()) / len(logits)

    for diagram in build_peer_diagrams(rules):
        circuit = klay.Circuit()
        for root in diagram.roots:
            circuit.add_sdd(root)
        for semiring in ("real", "log"):
            module = circuit.to_torch_module(semiring=semiring, compile=False)
            yield partial(compute_loss, module, torch.from_numpy(diagram.columns))


def measure_step_time(compute_loss, logits, targets):
    def run_step():
        logits.grad = None
        compute_loss(logits, targets).backward()

    return measure_best_time(run_step, TIMING_SECONDS)


def compare_losses(name):
    split = score_files.load_split(name)
    rules = split.hierarchy.resolved(split.P.columns)
    logits = torch.tensor(split.P[:BATCH_SIZE].to_numpy()).logit(1e-12).float().contiguous()
    targets = torch.tensor(split.Y[:BATCH_SIZE].to_numpy()).float().contiguous()
    is_unknown = torch.from_numpy(np.random.default_rng(0).random(targets.shape) < 0.5)
    layer, logits = RuleLayer(rules), logits.requires_grad_()
    expected = layer.loss(logits, targets)
    accurate_losses = [
        compute_loss
        for compute_loss in create_klay_losses(rules)
        if torch.allclose(compute_loss(logits, targets), expected, 1e-4)
    ]
    return [
        min(measure_step_time(compute_loss, logits, targets) for compute_loss in accurate_losses),
        measure_step_time(layer.loss, logits, targets),
        measure_step_time(layer.loss, logits, targets.masked_fill(is_unknown, torch.nan)),
        measure_step_time(RuleLayer(rules, kernel=False).loss, logits, targets),
        measure_step_time(binary_cross_entropy_with_logits, logits, targets),
    ]


def main():
    torch.set_num_threads(1)
    times = {name.split("-")[0]: compare_losses(name) for name in SCORE_FILES}
    times["geometric mean"] = gmean(list(times.values()))
    columns = ["KLay, ms", "`layer.loss`", "half unknown", "`kernel=False`", "no rules"]
    print_table(
        ["hierarchy", *columns, "KLay / `layer.loss`"],
        (
            (name, [*(f"{1000 * seconds:.3g}" for seconds in row), f"{row[0] / row[1]:.1f}"])
            for name, row in times.items()
        ),
    )


if __name__ == "__main__":
    main()
