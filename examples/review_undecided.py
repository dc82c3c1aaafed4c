"""Take intervals from an ensemble's spread, and send only the undecided labels to review."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import resample

import entail_logic as el

photos = el.load_dataset(Path(__file__).parent / "data" / "photos.csv")
X, Y = photos.X, photos.Y.set_axis(photos.ids)
X_train, Y_train, X_new, truth = X[:300], Y[:300], X[300:], Y[300:]

# Each member learns from its own bootstrap sample, so they disagree where there is little data.
members = [
    OneVsRestClassifier(LogisticRegression()).fit(*resample(X_train, Y_train, random_state=seed))
    for seed in range(15)
]
member_scores = [member.predict_proba(X_new) for member in members]
low, high = (
    pd.DataFrame(bound, truth.index, truth.columns)
    for bound in np.quantile(member_scores, [0.1, 0.9], axis=0)
)

circuit = el.compile(el.mine(Y_train))
bounds = circuit.correct_intervals(low, high)
undecided = bounds.by_marginal == -1

cells = pd.DataFrame({"lower": bounds.lower.stack(), "upper": bounds.upper.stack()})
review = cells[undecided.stack()].rename_axis(["photo", "label"])
print(f"{len(review)} of {undecided.size} labels go to review:")
print(review.head().round(2))

is_correct = (circuit.most_probable((low + high) / 2) == truth).to_numpy()
print(f"A forced guess is right for {is_correct[~undecided].mean():.0%} of the decided labels,")
print(f"and for {is_correct[undecided].mean():.0%} of the undecided ones.")
