"""Rule files of formats 1 and 2, which keep their numbers when read and when saved again."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import entail_logic as el
from entail_logic.rules.updates import RuleFileUpdate
from tests.stock import compute_stock_marginals

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNEDITED_FILES = [
    "fitted.pl",
    "toy_format_1.pl",
    "toy_format_2.pl",
    "photos_format_2.pl",
    "top_k_format_2.pl",
    "format2/fitted.pl",
]
# One row of scores for each file, and the result that release 0.2.0 gives for it.
RELEASED_RESULTS = {
    "edited_format_2.pl": (
        [0.292, 0.658, 0.29, 0.361, 0.066, 0.097, 0.639, 0.131, 0.008, 0.162],
        [
            *[0.144666090287, 0.855333909713, 0.511397194562, 0.375271783024, 0.049593659891],
            *[0.12150779489, 0.707722471318, 0.254298603135, 0.003419937653, 0.182564958191],
        ],
    ),
    "top_k_format_2.pl": (
        [0.292, 0.658, 0.0, 0.361, 0.0, 0.0, 0.639, 0.0, 0.0, 0.0],
        [
            0.29110975372,
            0.741798847577,
            0.297437701393,
            0.297437701393,
            0,
            0,
            0.59348348506,
            0,
            0,
            0,
        ],
    ),
}
pytestmark = pytest.mark.filterwarnings("error::entail_logic.EntailWarning")


def read_fixture(name):
    return (FIXTURES / name).read_text()


@pytest.mark.parametrize("name", RELEASED_RESULTS)
def test_old_file_keeps_its_numbers_after_saving_again(name):
    scores, expected = RELEASED_RESULTS[name]
    rules = el.load_rules(FIXTURES / name)
    without_comments = re.sub("%.*", "", read_fixture(name))
    for each in rules, el.parse_rules(rules.text()), el.parse_rules(without_comments):
        assert not each._is_edited_since_fit
        assert each.weights.zeros_are_absent == (each.weights.mixture_weight == 0)
        actual = el.compile(each).correct(np.array([scores]))
        assert actual[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", [*UNEDITED_FILES, "edited_format_2.pl"])
def test_old_file_round_trips_through_the_current_format(name):
    rules = el.load_rules(FIXTURES / name)
    reloaded = el.parse_rules(rules.text())
    assert set(reloaded.relations) == set(rules.relations)
    assert {x: x.evidence for x in reloaded.relations} == {x: x.evidence for x in rules.relations}
    assert (reloaded.labels, reloaded.metadata) == (rules.labels, rules.metadata)
    assert reloaded.weights.adjustments == rules.weights.adjustments
    assert compute_stock_marginals(rules.text()) == pytest.approx(
        compute_stock_marginals(read_fixture(name))
    )


@pytest.mark.parametrize("name", UNEDITED_FILES)
def test_unedited_old_file_is_overwritten(name, tmp_path):
    path = shutil.copy(FIXTURES / name, tmp_path / "rules.pl")
    el.never(["a"]).save(path)
    assert el.load_rules(path).labels == ("a",)


@pytest.mark.parametrize("name", [name for name in UNEDITED_FILES if "top_k" not in name])
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"\Z", "% Mine.\n"),
        (r"\Z", 'never(["sea"]).\n'),
        (r"\n% The labels", "\n% Mine.\n% The labels"),
        (r"\n0\.\d+::label", "\n0.123::label"),
        (r"(\nimplies\(.*)", r"\1  % Mine."),
        (r"(\nimplies\(.*)", r'\1\nnever(["sea"]).'),
        (r"\nimplies\(.*", ""),
    ],
)
def test_edited_old_file_is_not_overwritten(name, pattern, replacement, tmp_path):
    path = tmp_path / "rules.pl"
    path.write_text(re.sub(pattern, replacement, read_fixture(name), count=1))
    with pytest.raises(el.EntailError, match="edited by hand"):
        el.never(["a"]).save(path)


def test_format_2_record_gives_ownership_rejections_and_origins(tmp_path):
    path = shutil.copy(FIXTURES / "edited_format_2.pl", tmp_path / "rules.pl")
    rules = el.load_rules(path)
    assert list(map(str, rules.metadata.rejected)) == ['implies("beach", "sea")']
    user_soft_rules = {rule for rule in rules.relations if rule.is_user_soft}
    assert {rule.kind for rule in user_soft_rules} == {"never", "excludes", "broken"}
    assert user_soft_rules <= set(rules.weights.fitted_for.relations)
    (tmp_path / "domain.pl").write_text('never(["sea", "night"]).')
    user_rules = RuleFileUpdate(path).get_user_rules([tmp_path / "domain.pl"])
    assert list(map(str, user_rules.relations)) == [
        '0.4::excludes("indoor", ["night"])',
        'never(["sea", "night"])',
    ]


def test_every_rule_of_the_format_2_sample_is_mined_and_fitted():
    rules = el.load_rules(FIXTURES / "photos_format_2.pl")
    assert all(rule.mined for rule in rules.relations)
    assert rules.weights.fitted_for == rules.logic


def test_format_1_fitted_for_is_recovered_from_its_fingerprint():
    text = read_fixture("fitted.pl")
    rules = el.parse_rules(text)
    assert not rules._is_edited_since_fit
    edited = el.parse_rules(text.replace(f"{rules.relations[0]}.", 'never(["sea", "water"]).\n%'))
    added, removed = edited.logic.find_changes(edited.weights.fitted_for)
    assert (list(map(str, added)), removed) == (['never(["sea", "water"])'], [rules.relations[0]])


def test_damaged_format_2_record_warns_and_keeps_the_rules():
    text = read_fixture("toy_format_2.pl")
    with pytest.warns(el.EntailWarning, match="damaged"):
        damaged = el.parse_rules(text.replace('{"support": 3}', '{"support": []}'))
    assert damaged.logic == el.parse_rules(text).logic


@pytest.mark.parametrize("functor", ["fitted_mix", "fitted_terms", "fitted_related", "calibration"])
def test_format_2_file_with_a_missing_weight_is_refused(functor):
    text = re.sub(rf"\n{functor}\(.*", "", read_fixture("format2/fitted.pl"), count=1)
    with pytest.raises(el.EntailError, match="part of the fit is missing"):
        el.parse_rules(text)


@pytest.mark.parametrize("table", ["term_name", "taxonomy_link", "mined_rule"])
def test_table_whose_name_became_a_statement_is_renamed(table):
    text = read_fixture("toy_format_2.pl") + f'{table}("E", "C").\nimplies(X, Y) :- {table}(X, Y).'
    rules = el.parse_rules(text)
    assert ("E", "C") in el.parse_rules(rules.text()).entailments
    assert not rules.clauses.hierarchy


def test_newer_format_is_refused(toy_text):
    with pytest.raises(el.EntailError, match=r"format 4.*Upgrade"):
        el.parse_rules(toy_text.replace("file_format(3)", "file_format(4)") + "new ~~ syntax.")
