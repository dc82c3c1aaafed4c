"""The current rule file format: what it stores, and which changes to its text it tolerates."""

import gzip
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.rules.problog import writer
from entail_logic.rules.updates import RuleFileUpdate
from entail_logic.weights.model import Calibration, Combination, DecisionTarget, ModelWeights
from tests.stock import compute_stock_marginals, correct_example_row

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
WEIGHT_LINE = re.compile(r"^(calibration|fitted_(?!for)|logit_floor).*\n", re.MULTILINE)
TAXONOMY = {"cat": "mammal", "dog": "mammal", "mammal": "animal"}


def shuffle_lines(text):
    lines = text.splitlines()
    random.Random(0).shuffle(lines)
    return "\n".join(lines)


TEXT_TRANSFORMS = {
    "sort": lambda text: "\n".join(sorted(text.splitlines())),
    "shuffle": shuffle_lines,
    "strip_comments": lambda text: re.sub("%.*", "", text),
    "reword_comments": lambda text: re.sub("%.*", '% never(["sea"]). Prelude, format 1', text),
    "remove_spaces_after_commas": lambda text: text.replace(", ", ","),
    "remove_all_spaces": lambda text: text.replace(" ", ""),
}


@pytest.fixture(scope="module")
def fitted_rules():
    """A fit with mined, copied and user rules, clauses, a rejection and a variable order."""
    rules = el.load_rules(FIXTURES / "edited_format_2.pl")
    return rules._replace_weights(decision_target=DecisionTarget("f1", 0.95))


@pytest.fixture(scope="module")
def tags():
    return pd.read_csv(ROOT / "examples" / "data" / "tags.csv", index_col="id")


@pytest.fixture(scope="module")
def scores():
    return pd.read_csv(ROOT / "examples" / "data" / "scores.csv", index_col="id")


def describe_meaning(rules):
    """Everything that results depend on, without the order of the relations."""
    fitted_for = rules.weights.fitted_for
    return (
        rules.labels,
        rules.leaks,
        {(rule.identity, rule.strength, rule.evidence, rule.learned) for rule in rules.relations},
        replace(rules.weights, fitted_for=None),
        list(rules.weights.adjustments),
        fitted_for and {(rule.identity, rule.strength) for rule in fitted_for.relations},
        rules.metadata.rejected,
    )


@pytest.mark.parametrize("transform", TEXT_TRANSFORMS.values(), ids=TEXT_TRANSFORMS)
def test_meaning_is_independent_of_line_order_comments_and_spaces(
    transform, fitted_rules, toy_text
):
    for text in fitted_rules.text(), toy_text:
        assert describe_meaning(el.parse_rules(transform(text))) == describe_meaning(
            el.parse_rules(text)
        )
        assert compute_stock_marginals(transform(text)) == pytest.approx(
            compute_stock_marginals(text)
        )


@pytest.mark.parametrize("transform", TEXT_TRANSFORMS.values(), ids=TEXT_TRANSFORMS)
def test_weights_follow_an_edit_to_a_transformed_file(transform, fitted_rules, scores):
    text = fitted_rules.text().replace('implies("sea", "water").', "")
    rows = scores[list(fitted_rules.labels)].to_numpy()[:5]
    expected = el.compile(el.parse_rules(text)).correct(rows)
    edited = el.parse_rules(transform(text))
    assert edited._is_edited_since_fit
    assert el.compile(edited).correct(rows) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("transform", TEXT_TRANSFORMS.values(), ids=TEXT_TRANSFORMS)
def test_mining_into_a_transformed_file(transform, tags, tmp_path):
    path = tmp_path / "rules.pl"
    expected = el.mine_into(path, tags, method="paper").rules
    path.write_text(transform(path.read_text()))
    changes = el.mine_into(path, tags, method="paper")
    assert (changes.came, changes.went, changes.user_line_count) == ((), (), 0)
    assert describe_meaning(el.load_rules(path)) == describe_meaning(expected)


def test_inserted_label_keeps_its_position_and_column_order_can_be_edited(toy_text):
    inserted = toy_text.replace('0.2::label("C").', '0.5::label("X").\n0.2::label("C").')
    assert "".join(el.parse_rules(inserted).labels) == "ABXCDEF"
    reordered = toy_text.replace('column_order(1, ["A", "B",', 'column_order(1, ["B", "A",')
    assert "".join(el.parse_rules(reordered).labels) == "BACDEF"


def test_deleting_any_line_of_a_fit_is_refused():
    rules = el.load_rules(FIXTURES / "format2" / "fitted.pl")._replace_weights(
        zeros_are_absent=True
    )
    text = rules.text()
    lines = re.findall(r"^(?:calibration|fitted_|fit_contents|column_order).*\n", text, re.M)
    assert len(lines) > 40
    for line in [*lines, text[text.index("% Prelude") :]]:
        with pytest.raises(el.EntailError, match=r"part of the fit is missing.*--no-mine"):
            el.parse_rules(text.replace(line, ""))


def test_incomplete_fit_can_be_fitted_again(fitted_rules, tags, scores, tmp_path):
    path = tmp_path / "rules.pl"
    path.write_text(re.sub(r"\nfitted_mix.*", "", fitted_rules.text()))
    update = RuleFileUpdate(path)
    rules = update.load_rules()
    assert set(rules.relations) == set(fitted_rules.relations)
    for each in rules, update.get_user_rules():
        assert not each.weights.is_fitted
        assert each.weights.decision_target == ("f1", 0.95)
    update.save(el.Corrector(rules, mine=False).fit(scores, tags).rules_)
    assert el.load_rules(path).weights.thresholds


@pytest.mark.parametrize("keeps_fit_contents", [True, False])
def test_deleting_all_weights_gives_bare_rules(keeps_fit_contents, fitted_rules):
    text = WEIGHT_LINE.sub("", fitted_rules.text())
    rules = el.parse_rules(text if keeps_fit_contents else re.sub("fit_contents.*", "", text))
    assert not rules.weights.is_fitted
    assert correct_example_row(rules) == pytest.approx(compute_stock_marginals(text))


@pytest.mark.parametrize("mixture_weight", [1.0, 0.25])
def test_deleting_neutral_calibration_gives_bare_rules(mixture_weight, toy_text):
    calibration = {"A": Calibration(2, 1), "B": Calibration(0.5, 0)}
    rules = el.parse_rules(toy_text)
    neutral = rules._replace_weights(calibration=calibration, mixture_weight=mixture_weight)
    assert el.parse_rules(
        re.sub(r"\ncalibration.*", "", neutral._mark_fitted().text())
    ).weights == (rules.weights)


def test_label_can_be_deleted_with_its_calibration_and_threshold(fitted_rules):
    pattern = r'^([\d.]+::label|calibration|fitted_threshold)\("river".*|^\w+\(.*"river".* % .*'
    rules = el.parse_rules(re.sub(pattern, "", fitted_rules.text(), flags=re.MULTILINE))
    assert set(fitted_rules.labels) - set(rules.labels) == {"river"}
    assert rules.weights.is_fitted


def test_weights_that_change_nothing_are_not_written():
    rules = el.load_rules(FIXTURES / "photos_format_2.pl")
    rules = rules._replace_weights(
        calibration={**rules.weights.calibration, "sky": Calibration(1, 0)}
    )
    text = rules.text()
    assert not re.search(r'fitted_terms|fitted_score|calibration\("sky"', text)
    row = np.linspace(0, 1, len(rules.labels))
    assert el.compile(el.parse_rules(text)).correct(row) == pytest.approx(
        el.compile(rules).correct(row), abs=1e-12
    )


@pytest.mark.parametrize("target", [DecisionTarget("f1", 0.95), DecisionTarget("exact"), None])
@pytest.mark.parametrize("zeros_are_absent", [True, False])
def test_decision_target_and_zeros_round_trip(target, zeros_are_absent):
    rules = el.load_rules(FIXTURES / "top_k_format_2.pl")
    rules = rules._replace_weights(decision_target=target, zeros_are_absent=zeros_are_absent)
    assert el.parse_rules(rules.text()).weights == rules.weights


@pytest.mark.parametrize("transform", [str, *TEXT_TRANSFORMS.values()])
def test_combination_round_trips_and_is_counted(transform):
    labels = tuple(f"L{index}" for index in reversed(range(250)))
    centers = tuple((label, index / 8 - 9) for index, label in enumerate(labels))
    models = {
        "L1": ModelWeights(0.1, 0.8, 0.0, -0.2, floor=1e-12, label_centers=centers),
        "margins": ModelWeights(on_logit=0.5, center=-3e7, scale=2.5, label_centers=centers[:3]),
    }
    combination = Combination(models, -4.0, {"L0": -1.25, "unscored": 0.5})
    rules = el.implies("L0", "L1").resolved(labels)._replace_weights(combination=combination)
    text = rules._mark_fitted().text()
    assert el.parse_rules(transform(text)).weights.combination == combination
    for functor in "model", "model_scale", "model_centers", "prior", "default_prior":
        with pytest.raises(el.EntailError, match="part of the fit is missing"):
            el.parse_rules(transform(re.sub(rf"\nfitted_{functor}\(.*", "", text, count=1)))


def test_combination_is_replaced_by_the_next_fit(tags, scores, tmp_path):
    path = tmp_path / "rules.pl"
    model = ModelWeights(on_logit=0.5, floor=1e-12, scale=2.0, label_centers=(("sea", -1.5),))
    combination = Combination({"first": model, "second": model}, -4.0, {"sea": -1.25})
    rules = el.load_rules(FIXTURES / "photos_format_2.pl")._replace_weights(combination=combination)
    path.write_text(f"{rules.text()}% Mine.\n")
    assert el.load_rules(path).weights == rules.weights
    assert compute_stock_marginals(path.read_text()).keys() == set(tags)
    el.mine_into(path, tags, scores)
    assert el.load_rules(path).weights.combination is None


def test_user_soft_rules_are_not_part_of_a_fit(toy_text):
    rules = el.parse_rules(toy_text + '0.9::never(["D", "E"]).')
    fitted = rules._replace_weights(calibration={"A": Calibration(2, 0)})._mark_fitted()
    assert all(rule.hard for rule in fitted.weights.fitted_for.relations)
    assert not el.parse_rules(
        fitted.text().replace("0.9::never", "0.5::never")
    )._is_edited_since_fit


def test_unedited_file_is_overwritten_after_the_wording_changes(monkeypatch, toy_text, tmp_path):
    path = tmp_path / "rules.pl"
    el.parse_rules(toy_text).save(path)
    monkeypatch.setattr(writer, "HEADER", "% Another header.")
    el.never(["a"]).save(path)
    assert el.load_rules(path).labels == ("a",)


def test_saved_file_with_rejections_is_overwritten_only_while_unedited(fitted_rules, tmp_path):
    path = tmp_path / "rules.pl"
    fitted_rules.save(path)
    el.never(["a"]).save(path)
    path.write_text(fitted_rules.text() + "% Mine.\n")
    with pytest.raises(el.EntailError, match="edited by hand"):
        el.never(["a"]).save(path)


def test_problog_sample_matches_the_marginals():
    from problog.program import PrologString
    from problog.tasks.sample import sample

    rules = el.parse_rules(
        "0.7::label(a). 0.3::label(b). 0.8::label(c). implies(a, b). labels_per_row(1, [1, 0.1])."
    )
    random.seed(0)
    samples = list(sample(PrologString(rules.text()), n=150, format="dict"))
    for label, expected in correct_example_row(rules).items():
        rows = [{str(term): value for term, value in row.items()} for row in samples]
        frequency = np.mean([row.get(f'label("{label}")', False) for row in rows])
        assert frequency == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".GZ"])
def test_compressed_file_is_read_back(suffix, tags, tmp_path):
    path = tmp_path / f"rules.pl{suffix}"
    el.mine_into(path, tags.iloc[:200], method="paper")
    rules = el.mine_into(path, tags, method="paper").rules
    assert el.load_rules(path).relations == rules.relations
    if suffix == ".gz":
        assert gzip.decompress(path.read_bytes()).decode() == rules.text()


def test_learned_strength_is_parsed_and_constructed():
    rules = el.parse_rules("t(_)::implies(a, b). t(_)::at_most(1, S) :- all_labels(S).")
    assert [(rule.learned, rule.strength) for rule in rules.relations] == [(True, 0.0)] * 2
    assert rules == el.implies("a", "b", strength="learn") + el.at_most(1, strength="learn")
    assert el.parse_rules(rules.text()) == rules
    assert compute_stock_marginals(rules.text()) == pytest.approx({"a": 0.5, "b": 0.5})


def set_learned_strengths(rules, strength):
    relations = [replace(x, strength=strength) if x.learned else x for x in rules.relations]
    return rules._replace_logic(relations=tuple(relations)).resolved(["a", "b"])._mark_fitted()


def test_learned_rule_keeps_its_strength_and_flag_until_the_user_changes_it():
    fitted = set_learned_strengths(el.implies("a", "b", strength="learn"), 0.75)
    assert el.parse_rules(fitted.text()).logic == fitted.logic
    assert el.parse_rules(fitted.text()).weights == fitted.weights
    assert compute_stock_marginals(fitted.text())["a"] == pytest.approx(1.25 / 3.25)
    (pinned,) = el.parse_rules(fitted.text().replace("0.75::", "0.5::")).relations
    assert pinned.is_user_soft


@pytest.mark.parametrize("is_copied", [False, True])
def test_mining_again_updates_a_learned_strength(is_copied, tmp_path):
    path, domain = tmp_path / "rules.pl", tmp_path / "domain.pl"
    (domain if is_copied else path).write_text("t(_)::implies(a, b).  % Mine.\n")
    sources = [domain] if is_copied else []
    for strength, given in (0.75, sources), (0.25, []), (0.5, sources):
        update = RuleFileUpdate(path)
        update.save(set_learned_strengths(update.get_user_rules(given), strength))
        (rule,) = el.load_rules(path).relations
        assert (rule.learned, rule.strength) == (True, strength)
        assert path.read_text().count("% Mine.") == (0 if is_copied else 1)
        assert compute_stock_marginals(path.read_text())["a"] == pytest.approx(
            (2 - strength) / (4 - strength)
        )


@pytest.mark.parametrize("transform", [str, *TEXT_TRANSFORMS.values()])
def test_saved_taxonomy_passes_terms_through(transform):
    rules = el.hierarchy(TAXONOMY) + el.exclusive(["cat", "dog"])
    loaded = el.parse_rules(transform(rules.text()))
    assert {link[:2] for link in loaded.clauses.hierarchy.links} == set(TAXONOMY.items())
    resolved = loaded.resolved(["cat", "dog", "animal"])
    assert resolved.entailments == [("cat", "animal"), ("dog", "animal")]
    assert compute_stock_marginals(transform(rules.text())) == pytest.approx(
        compute_stock_marginals(el.Rules._from_relations(rules.relations).text())
    )


def test_saved_ontology_matches_labels_by_name_and_alias():
    tree = Hierarchy((Link("T:1", "T:2"),), {"T:1": "cat", "T:2": "100% pet"}, {"T:9": "T:1"})
    loaded = el.parse_rules((el.Rules() + el.Rules()._replace_clauses(hierarchy=tree)).text())
    assert loaded.resolved(["cat", "100% pet"]).entailments == [("cat", "100% pet")]
    assert loaded.resolved(["T:9", "T:2"]).entailments == [("T:9", "T:2")]


def test_fitted_file_keeps_its_taxonomy():
    rules = el.hierarchy(TAXONOMY).resolved(["cat", "mammal", "animal"])
    fitted = rules._replace_weights(calibration={"cat": Calibration(2, 0)})._mark_fitted()
    loaded = el.parse_rules(fitted.text())
    assert loaded.clauses.hierarchy and not loaded._is_edited_since_fit
    assert loaded.resolved(["cat", "animal"]).entailments == [("cat", "animal")]
    assert el.parse_rules(
        fitted.text().replace('taxonomy_link("cat", "mammal").', "")
    )._is_edited_since_fit


def test_copied_taxonomy_follows_its_file(tags, tmp_path):
    path, taxonomy = tmp_path / "rules.pl", tmp_path / "taxonomy.csv"

    def load_links(*paths):
        return [rule.labels for rule in el.load_rules(*paths).hierarchy_relations]

    taxonomy.write_text("child,parent\nsea,wet\nwet,water\n")
    el.mine_into(path, tags, rules=taxonomy, method="paper")
    path.write_text(path.read_text() + "% Mine.\n")
    el.mine_into(path, tags, method="paper")
    assert load_links(path) == [("sea", "water")]
    taxonomy.write_text("child,parent\nriver,water\n")
    assert load_links(path, taxonomy) == [("river", "water")]
    el.mine_into(path, tags, rules=taxonomy, method="paper")
    assert load_links(path) == [("river", "water")]
