"""Each query gives one answer whatever the form of its scores, under each sort of rules."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

import entail_logic as el

ROOT = Path(__file__).parents[2]
P = pd.read_csv(ROOT / "examples/data/scores.csv", index_col="id")[:6].reset_index(drop=True)
FITTED = el.load_rules(ROOT / "rules/photos_fitted.pl")
RULES = {
    "none": el.Rules(),
    "plain": el.implies("sea", "water") + el.exclusive(["indoor", "outdoor"], strength=0.8),
    "fitted": FITTED,
    "reconciling": FITTED._replace_weights(mixture_weight=0.0),
}


@pytest.mark.parametrize("query", ["correct", "most_probable", "decide"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_every_form_gives_the_same_answer(rules, query):
    run_query = getattr(el.compile(rules), query)
    expected = run_query(P)
    for answer in (
        run_query(dd.from_pandas(P, 2)).compute(),
        run_query(pl.from_pandas(P)).to_pandas(),
        pd.DataFrame(run_query(P.to_dict("records"))),
        pd.DataFrame([run_query(row) for _, row in P.iterrows()]),
    ):
        np.testing.assert_allclose(answer[list(P)], expected[list(P)], atol=1e-12)


def test_intervals_under_no_rules_pass_through():
    pd.testing.assert_frame_equal(el.compile(el.Rules()).correct_intervals(P, P).upper, P)
