"""Seeded scores and labels for the tests of the fit."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, logit


def create_scores(Y, seed):
    """Return each label's exact posterior, given a noisy observation of that label alone."""
    observations = Y + np.random.default_rng(seed).normal(0, 0.7, Y.shape)
    return expit((observations - 0.5) / 0.7**2 + logit(Y.mean()))


def create_animals(row_count, seed=0):
    """Return scores and labels. Cats and dogs are mammals, and nearly all cats are indoor."""
    rng = np.random.default_rng(seed)
    species = rng.integers(4, size=row_count)
    Y = pd.DataFrame({name: species == code for code, name in enumerate(["cat", "dog", "fish"])})
    Y["mammal"] = species != 2
    Y["indoor"] = rng.random(row_count) < np.where(species == 0, 0.97, 0.3)
    return create_scores(Y, seed + 100), Y


def select_top_scores(P, k):
    """Return a sparse matrix of the `k` highest scores in each row."""
    return sparse.csr_array(P.where(P.rank(axis=1, ascending=False) <= k, 0).to_numpy())
