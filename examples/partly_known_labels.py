"""Train a network when most rows have only a coarse label, and some labels were never checked."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import entail_logic as el
from entail_logic.torch import RuleLayer

# Each image shows one digit, and each digit belongs to one coarse class.
classes = {"round": "0689", "straight": "147", "curved": "235"}
rules = el.hierarchy([(digit, name) for name, digits in classes.items() for digit in digits])
rules += el.exactly_one(list("0123456789")) + el.exactly_one(classes)
layer = RuleLayer(rules, labels=[*"0123456789", *classes])

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
X = torch.tensor(pixels / 16, dtype=torch.float32)
Y = torch.tensor(
    [[str(d) in classes.get(name, name) for name in layer.labels] for d in digits]
).float()
train, test = torch.randperm(len(X)).chunk(2)

# NaN is unknown. Nine rows in ten name no digit, and a fifth of all cells were skipped.
targets = Y.clone()
targets[torch.rand(len(Y)) < 0.9, :10] = torch.nan
targets[torch.rand(Y.shape) < 0.2] = torch.nan

network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(layer.labels)))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(30):
    for rows in train[torch.randperm(len(train))].split(64):
        optimizer.zero_grad()
        layer.loss(network(X[rows]), targets[rows]).backward()
        optimizer.step()

# A network that was trained through the rules must predict through them too.
logits, coarse = network(X[test]), Y[test].clone()
coarse[:, :10] = torch.nan
for name, given in {"from the image": None, "given the coarse class too": coarse}.items():
    is_correct = (layer.most_probable(logits, given) == Y[test]).all(dim=1)
    print(f"All labels right, {name}: {is_correct.float().mean():.0%}")
