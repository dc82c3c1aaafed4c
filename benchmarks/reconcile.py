"""`reconcile` beside PiShield, and on whole ontologies. Each figure is one thread's processor time.

PiShield (the extra "peers") gets float32 tensors, and the best of its two layers and several batch
sizes.
"""

import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

import entail_logic as el
from benchmarks import rule_sets
from entail_logic.data.scores import SparseScores

SCORES, REAL = rule_sets.DATA.parent / "scores", rule_sets.DATA.parent / "real"
BATCHES = (2_000, 20_000)


def measure_throughput(function, rows, seconds=1.0):
    """From the median call, after one to warm up."""
    function()
    times = []
    while sum(times) < seconds or len(times) < 3:
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return rows / np.median(times)


def print_results(header, rows):
    rule_sets.print_table(header, ((name, map(str, cells)) for name, *cells in rows))


def compute_log_loss(scores, truth):
    return -np.log(np.maximum(np.where(truth, scores, 1 - scores), 1e-12)).mean()


def load_held_out(name):
    data = np.load(SCORES / f"{name}.npz")
    rules = el.hierarchy(data["hierarchy"].tolist()).resolved(data["labels"].tolist())
    return rules, expit(data["logits_test"].astype(float)), data["Y_test"]


def build_shield_layers(rules):
    from pishield.shield_layer import build_shield_layer

    label_count = len(rules.labels)
    links = [tuple(map(rules.labels.index, rule.labels)) for rule in rules.relations]
    ordering = "ordering " + " ".join(f"y_{label}" for label in range(label_count))
    programs = [
        ("propositional", "katz", [f"{parent} :- {child}" for child, parent in links]),
        ("linear", "given", [ordering, *(f"y_{p} - y_{c} >= 0" for c, p in links)]),
    ]
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        path = Path(directory, "requirements.txt")
        layers = []
        for kind, order, lines in programs:
            path.write_text("\n".join(lines) + "\n")
            layers.append(build_shield_layer(label_count, str(path), order, requirements_type=kind))
    return layers


def compare_with_pishield(name):
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rules, scores, truth = load_held_out(name)
    layers, reconcile_speeds, shield_speeds = build_shield_layers(rules), [], []
    for rows in BATCHES:
        batch = np.resize(scores, (rows, scores.shape[1]))
        tensor = torch.tensor(batch, dtype=torch.float32)
        reconcile_speeds.append(
            measure_throughput(lambda b=batch: el.reconcile(b, rules, threads=1), rows)
        )
        shield_speeds += [
            measure_throughput(lambda f=f, t=tensor: f(t.clone()), rows) for f in layers
        ]
    shielded = [layer(torch.tensor(scores, dtype=torch.float32)).double() for layer in layers]
    losses = [
        compute_log_loss(scores, truth),
        compute_log_loss(el.reconcile(scores, rules), truth),
        *(compute_log_loss(result.numpy(), truth) for result in shielded),
    ]
    speeds = (
        f"{max(reconcile_speeds):,.0f}",
        f"{max(shield_speeds):,.0f}",
        f"{max(reconcile_speeds) / max(shield_speeds):.0f}",
    )
    return (name, *speeds, *(f"{loss:.4f}" for loss in losses))


def measure_accuracy(name):
    rules, scores, truth = load_held_out(name)
    results = (el.reconcile(scores, rules), el.compile(rules).correct(scores))
    changes = (
        compute_log_loss(result, truth) / compute_log_loss(scores, truth) - 1 for result in results
    )
    rises = ((results[0] - truth) ** 2 - (scores - truth) ** 2).sum(axis=1) > 1e-12
    return (name, *(f"{change:+.1%}" for change in changes), rises.sum())


def load_top_50_scores():
    long = pd.read_csv(REAL / "hpo_top50_scores.tsv.gz", sep="\t")
    (rows, ids), (columns, names) = (pd.factorize(long[key]) for key in long.columns[:2])
    return SparseScores(tuple(names), sparse.csr_array((long["score"], (rows, columns))), ids)


def measure_case(title, scores, rules, rows):
    speed = measure_throughput(lambda: el.reconcile(scores, rules, threads=1), rows)
    return title, f"{speed:,.{int(speed < 10)}f}"


def measure_large_rule_sets():
    rng = np.random.default_rng(0)
    for title, file in (("HPO", "hp.obo.gz"), ("ICD-10-CM", "icd10cm.tsv.gz")):
        start = time.process_time()
        rules = el.load_rules(REAL / file)
        print(f"{file} loads in {time.process_time() - start:.2f} s.")
        rules = rules.resolved(rules.labels)
        label_count = len(rules.labels)
        yield measure_case(
            f"{title}, all {label_count:,} terms, random", rng.random((64, label_count)), rules, 64
        )
        lists = sparse.random_array(
            (2000, label_count), density=50 / label_count, format="csr", rng=rng
        )
        yield measure_case(f"{title}, 50 random terms a row", lists, rules, 2000)
        if title == "HPO":
            scores = load_top_50_scores()
            yield measure_case("HPO, a model's top 50", scores, rules, len(scores.index))
            rules += el.exclusive(["HP:0000152", "HP:0000707"])  # the head and the nervous system
            yield measure_case(
                "HPO and one exclusion at its top, random", rng.random(label_count), rules, 1
            )
    for name in ("imclef07a-network", "enron-network"):
        data = np.load(SCORES / f"{name}.npz")
        labels = pd.DataFrame(data["Y_train"], columns=data["labels"])
        rules, scores = el.mine(labels, method="paper"), expit(data["logits_test"].astype(float))
        title = f"{name}, {len(rules.relations):,} mined implications and exclusions"
        yield measure_case(title, scores, rules, len(scores))
        yield measure_case(
            "the same rules, random", rng.random((200, len(rules.labels))), rules, 200
        )


def main():
    print_results(["scores", "rows a second"], list(measure_large_rule_sets()))
    names = ["imclef07a-network", "cellcycle_FUN-network", "hpo-linear", "goemotions-linear"]
    header = ["scores", "log loss: reconcile", "unfitted correct", "rows made worse by reconcile"]
    print_results(header, list(map(measure_accuracy, names)))
    header = ["hierarchy", "rows a second", "PiShield", "ratio", "log loss: raw", "reconcile"]
    header += ["PiShield, propositional", "PiShield, linear"]
    print_results(header, [compare_with_pishield(names[0]), compare_with_pishield(names[3])])


if __name__ == "__main__":
    main()
