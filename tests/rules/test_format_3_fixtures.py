"""Files of format 3, which every later release must read. Add fixtures; never replace them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import entail_logic as el
from tests.stock import compute_stock_marginals

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format3"
# One row of scores for each file, and its result when the file was written.
RESULTS = {
    "fitted.pl": (
        [0.292, 0.658, 0.29, 0.361, 0.066, 0.097, 0.639, 0.131, 0.008, 0.162],
        [
            *[0.134112146, 0.865887854, 0.536691954, 0.389277845, 0.071302221],
            *[0.044641499, 0.714602563, 0.220981945, 0.001725018, 0.150026728],
        ],
    ),
    "top_k.pl": (
        [0.292, 0.658, 0, 0.361, 0, 0, 0.639, 0, 0, 0],
        [0.291109754, 0.741798848, 0.297437701, 0.297437701, 0, 0, 0.593483485, 0, 0, 0],
    ),
}
pytestmark = pytest.mark.filterwarnings("error::entail_logic.EntailWarning")


@pytest.mark.parametrize("name", RESULTS)
def test_fitted_file_gives_its_stored_results(name):
    scores, expected = RESULTS[name]
    rules = el.load_rules(FIXTURES / name)
    assert rules.clauses.hierarchy and not rules._is_edited_since_fit
    assert el.compile(rules).correct(np.array([scores]))[0] == pytest.approx(expected, abs=1e-8)
    assert compute_stock_marginals((FIXTURES / name).read_text()).keys() == set(rules.labels)


def test_fitted_file_keeps_the_owner_of_each_rule():
    rules = el.load_rules(FIXTURES / "fitted.pl")
    assert [rule.labels for rule in rules.relations if rule.learned] == [("indoor", "person")]
    assert [rule.labels for rule in rules.relations if rule.is_user_soft] == [("person", "night")]
    assert sum(rule.mined and rule.hard for rule in rules.relations) == 2
    assert list(map(str, rules.metadata.rejected)) == ['exclusive(["sunset", "night"])']
    assert rules.weights.decision_target == ("f1", 0.95)


def test_taxonomy_file_passes_terms_through():
    rules = el.load_rules(FIXTURES / "taxonomy.pl", labels=["river", "sea", "outdoor"])
    assert rules.entailments == [("river", "outdoor"), ("sea", "outdoor")]


@pytest.mark.parametrize("name", ["taxonomy.pl", "top_k.pl"])
def test_unedited_file_is_overwritten(name, tmp_path):
    path = shutil.copy(FIXTURES / name, tmp_path)
    el.never(["a"]).save(path)
    assert el.load_rules(path).labels == ("a",)
