"""One network on cellcycle_FUN, trained with and without its hierarchy."""

import copy
from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from sklearn.impute import SimpleImputer
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

import entail_logic as el
from benchmarks.rule_sets import DATA, print_table
from entail_logic.torch import RuleLayer

DATA_DIRECTORY = DATA / "cellcycle_FUN"
SEEDS, HIDDEN_SIZE, BATCH_SIZE, MAX_EPOCHS = range(3), 512, 64, 100
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 5


def compute_cross_entropy(logits, targets):
    """Unknown labels are left out."""
    weights = (~targets.isnan()).float()
    total = binary_cross_entropy_with_logits(logits, targets.nan_to_num(), weights, reduction="sum")
    return total / len(logits)


class MaxConstraintHead:
    """C-HMCNN (Giunchiglia and Lukasiewicz 2020): a score is the maximum over its descendants."""

    def __init__(self, rules):
        pairs = [[rules.labels.index(label) for label in pair] for pair in rules.entailments]
        self.descendants, self.ancestors = torch.tensor(pairs).T

    def propagate_max_upward(self, logits):
        ancestors = self.ancestors.expand(len(logits), -1)
        return logits.scatter_reduce(1, ancestors, logits[:, self.descendants], "amax")

    def __call__(self, logits):
        return self.propagate_max_upward(logits).sigmoid()

    def compute_loss(self, logits, targets):
        """A true label takes its score only from descendants that are not known to be false."""
        if_true = self.propagate_max_upward(logits.masked_fill(targets == 0, -1e4))
        if_false = self.propagate_max_upward(logits)
        return compute_cross_entropy(torch.where(targets == 1, if_true, if_false), targets)


def train_network(compute_loss, biases, X, Y, seed):
    """Return the logits for each split, from the epoch with the lowest validation loss."""
    torch.manual_seed(seed)
    hidden_layers = nn.Linear(X["train"].shape[1], HIDDEN_SIZE), nn.ReLU(), nn.Dropout(0.5)
    network = nn.Sequential(*hidden_layers, nn.Linear(HIDDEN_SIZE, Y["train"].shape[1]))
    network[-1].bias.data.copy_(biases)
    optimizer, losses = torch.optim.AdamW(network.parameters(), 1e-3, fused=True), []
    for epoch in range(MAX_EPOCHS):
        for rows in torch.randperm(len(X["train"])).split(BATCH_SIZE):
            optimizer.zero_grad()
            compute_loss(network.train()(X["train"][rows]), Y["train"][rows]).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(compute_loss(network.eval()(X["valid"]), Y["valid"]).item())
        if losses[-1] == min(losses):
            best_network = copy.deepcopy(network).requires_grad_(False)
        if epoch - np.argmin(losses) >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    return {split: best_network(features) for split, features in X.items()}


def predict_with_each_method(rules, X, Y, seed):
    """Yield each method's name and its probabilities for the test rows."""

    def to_frame(values):
        return pd.DataFrame(values.double().numpy(), columns=rules.labels)

    independent_biases = RuleLayer(el.Rules(), rules.labels).estimate_biases(Y["train"])
    logits = train_network(compute_cross_entropy, independent_biases, X, Y, seed)
    yield "cross-entropy", logits["test"].sigmoid()

    corrector = el.Corrector(rules, threads=1)
    corrector.fit(to_frame(logits["valid"].sigmoid()), to_frame(Y["valid"]))
    corrected = corrector.transform(to_frame(logits["test"].sigmoid()))
    yield "then `Corrector`", torch.tensor(corrected.to_numpy())

    head = MaxConstraintHead(rules)
    logits = train_network(head.compute_loss, independent_biases, X, Y, seed)
    yield "C-HMCNN's maximum", head(logits["test"])

    layer = RuleLayer(rules)
    logits = train_network(layer.loss, layer.estimate_biases(Y["train"]), X, Y, seed)
    yield "`layer.loss`", layer(logits["test"])


def compute_metrics(P, Y):
    has_positive = Y.any(dim=0)
    return [
        average_precision_score(Y.ravel(), P.ravel()),
        average_precision_score(Y[:, has_positive], P[:, has_positive]),
        binary_cross_entropy(P.float(), Y).item(),
    ]


def hide_fine_labels(labels, rules, row_fraction, rng):
    """In `row_fraction` of the rows, keep only the labels that have no parent."""
    has_parent = np.isin(rules.labels, [child for child, _ in rules.entailments])
    is_hidden = (rng.random((len(labels), 1)) < row_fraction) & has_parent
    return labels.masked_fill(torch.from_numpy(is_hidden), torch.nan)


def main():
    torch.set_num_threads(1)
    datasets = {
        split: el.load_dataset(*DATA_DIRECTORY.glob(f"*{split}.arff.gz"))
        for split in ("train", "valid", "test")
    }
    rules = el.load_rules(DATA_DIRECTORY / "hierarchy.tsv", labels=list(datasets["train"].Y))
    scaler = make_pipeline(SimpleImputer(), StandardScaler()).fit(datasets["train"].X)
    X, Y = {}, {}
    for split, dataset in datasets.items():
        X[split] = torch.tensor(scaler.transform(dataset.X)).float()
        Y[split] = torch.tensor(dataset.Y.to_numpy()).float().contiguous()
    for coarse_fraction in (0.0, 0.8):
        metrics = defaultdict(list)
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            known = {
                split: hide_fine_labels(Y[split], rules, coarse_fraction, rng)
                for split in ("train", "valid")
            }
            for name, P in predict_with_each_method(rules, X, known, seed):
                metrics[name].append(compute_metrics(P, Y["test"]))
        print_table(
            [f"{coarse_fraction:.0%} of rows coarse", "micro AP", "MAP", "log loss"],
            (
                (name, [f"{x.mean():.4f} ± {x.std(ddof=1):.4f}" for x in np.transpose(runs)])
                for name, runs in metrics.items()
            ),
        )


if __name__ == "__main__":
    main()
