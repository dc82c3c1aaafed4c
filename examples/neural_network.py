"""Correct the scores of a neural network that you have already trained.

Corrector needs only probabilities for rows that the network did not train on, so the same lines
serve a PyTorch or Keras model: pass the sigmoid of its outputs.
"""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, log_loss
from sklearn.neural_network import MLPClassifier

import entail_logic as el

# Tag each handwritten digit from only the top half of its image.
pixels, digits = load_digits(return_X_y=True)
X = pixels[:, :32] / 16
tags = {
    "even": [0, 2, 4, 6, 8],
    "prime": [2, 3, 5, 7],
    "square": [0, 1, 4, 9],
    "loop": [0, 6, 8, 9],
    "three": [3],
    "eight": [8],
    "nine": [9],
}
Y = pd.DataFrame({tag: np.isin(digits, members) for tag, members in tags.items()})
train, validation, test = np.array_split(np.random.default_rng(0).permutation(len(X)), 3)

network = MLPClassifier(32, learning_rate_init=0.01, tol=0.005, random_state=0)
network.fit(X[train], Y.iloc[train])
P = pd.DataFrame(network.predict_proba(X), columns=Y.columns)

corrector = el.Corrector().fit(P.iloc[validation], Y.iloc[validation])
print(corrector.report_)

truth = Y.iloc[test].to_numpy()
for name, scores in {
    "network": P.iloc[test],
    "corrected": corrector.transform(P.iloc[test]),
}.items():
    precision = average_precision_score(truth, scores)
    loss = log_loss(truth.ravel(), scores.to_numpy().ravel())
    print(f"{name:10} mean average precision {precision:.3f}, log loss {loss:.3f}")

# This file is the whole fitted state: entail-logic correct scores.csv --rules digits.pl
corrector.rules_.save("digits.pl")
