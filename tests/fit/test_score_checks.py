import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from entail_logic.data.labels import to_label_matrix
from entail_logic.fit.score_checks import has_near_perfect_ranking


def create_calibrated_sample(row_count, seed):
    rng = np.random.default_rng(seed)
    labels = to_label_matrix(np.eye(20, dtype=int)[rng.integers(20, size=row_count)])
    logits = 3.5 * rng.normal(size=(row_count, 20)) + 3.5**2 * labels.to_dense()
    return pd.DataFrame(softmax(logits, axis=1), columns=labels.names), labels


@pytest.mark.parametrize("row_count", [30, 50, 75])
def test_small_held_out_sample_is_not_taken_for_training_rows(row_count):
    for seed in range(20):
        assert not has_near_perfect_ranking(*create_calibrated_sample(row_count, seed))


def test_memorized_labels_are_taken_for_training_rows():
    scores, labels = create_calibrated_sample(120, seed=0)
    assert has_near_perfect_ranking(0.3 * scores + 0.7 * labels.to_dense(), labels)
