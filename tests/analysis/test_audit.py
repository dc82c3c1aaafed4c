import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit

import entail_logic as el
from benchmarks.audit import remove_heads
from entail_logic.analysis.label_noise import LabelNoiseModel
from entail_logic.analysis.repair import find_repairs
from entail_logic.data.labels import read_labels, to_label_matrix
from entail_logic.data.scores import SparseScores
from entail_logic.inference.pipeline import Pipeline
from tests.worlds import enumerate_worlds, is_satisfied, make_random_rules, make_relation


@pytest.fixture
def Y():
    """River implies water, water implies outdoor, and a photo is either indoor or outdoor."""
    kinds = [{"indoor"}, {"outdoor"}, {"outdoor", "water"}, {"outdoor", "water", "river"}]
    tags = [kinds[row % 4] | ({"person"} if row % 3 else set()) for row in range(400)]
    columns = ["indoor", "outdoor", "water", "river", "person"]
    cells = [[int(name in row) for name in columns] for row in tags]
    return pd.DataFrame(cells, [f"p{row:03}" for row in range(400)], columns)


def list_proposals(cells):
    return sorted(zip(cells["row"], cells["label"], cells["proposed"], strict=True))


def test_clean_labels_give_an_empty_list(Y):
    cells = el.audit(Y)
    assert cells.empty
    assert list(cells)[:3] == ["row", "label", "rule"]


def test_independent_labels_give_an_empty_list():
    rng = np.random.default_rng(0)
    assert el.audit(rng.random((3000, 40)) < np.linspace(0.005, 0.99, 40)).empty


def test_each_kind_of_error_is_detected_and_repaired(Y):
    Y.loc["p003", "water"] = 0
    Y.loc["p006", "indoor"] = 1
    Y.loc["p010", "outdoor"] = 0
    cells = el.audit(Y)
    assert list_proposals(cells) == [
        ("p003", "water", 1),
        ("p006", "indoor", 0),
        ("p010", "outdoor", 1),
    ]
    river = cells.set_index("row").loc["p003"]
    assert river[["rule", "support", "exceptions"]].tolist() == [
        'implies("river", "water")',
        99,
        1,
    ]
    assert cells["score"].is_monotonic_decreasing


def list_changes(cells):
    return list_proposals(cells[cells["given"] != cells["proposed"]])


def test_probabilities_choose_the_wrong_label_and_find_those_that_break_no_rule(Y):
    P = expit(5 * Y - 2.5 + np.random.default_rng(0).normal(size=Y.shape))
    P.loc["p001", "river"], P.loc["p005", "person"] = 0.01, 0.999
    Y.loc["p001", "river"] = 1  # an outdoor photo with no water
    Y.loc["p005", "person"] = 0
    assert list_proposals(el.audit(Y)) == [("p001", "water", 1)]
    cells = el.audit(Y, probabilities=P.iloc[::-1, ::-1], check_scores=False)
    assert list_changes(cells) == [("p001", "river", 0), ("p005", "person", 1)]
    rules = cells[:2].set_index("row")["rule"]
    assert rules["p001"] == 'implies("river", "water")'
    assert pd.isna(rules["p005"])
    with pytest.raises(el.EntailError, match="p000"):
        el.audit(Y, probabilities=P[1:])
    with pytest.raises(el.EntailError, match="predict"):
        el.audit(Y, probabilities=1 - P)


def test_posteriors_match_enumeration():
    rng = np.random.default_rng(0)
    rules = el.implies("a", "b") + el.Rules._from_relations(
        [make_relation("never", "b", "c", strength=0.7)]
    )
    rules, P = rules.resolved(["a", "b", "c", "d"]), rng.random((6, 4))
    observed = np.where(rng.random(P.shape) < 0.2, np.nan, rng.random(P.shape) < 0.5)
    labels = read_labels(pd.DataFrame(observed, columns=list("abcd")))
    model = LabelNoiseModel(Pipeline(rules), pd.DataFrame(P, columns=list("abcd")), labels, False)
    actual = model.compute_posteriors(0.02, 0.1)
    prior = enumerate_worlds(rules, P)[2]
    worlds = np.array(list(prior))[:, None]
    probability_of_one = np.where(worlds, 0.9, 0.02)
    likelihood = np.nanprod(
        observed * probability_of_one + (1 - observed) * (1 - probability_of_one), axis=2
    )
    weights = np.array(list(prior.values())) * likelihood
    assert actual == pytest.approx(weights.T @ worlds[:, 0] / weights.sum(axis=0)[:, None])


@pytest.mark.parametrize("noise_rate", [0.02, 0.1])
def test_scores_are_probabilities_and_beat_ranking_by_disagreement(noise_rate):
    rng = np.random.default_rng(0)
    leaves = np.eye(6, dtype=int)[rng.integers(6, size=3000)]
    Y = pd.DataFrame(np.c_[leaves, leaves.reshape(-1, 2, 3).sum(axis=2)], columns=list("abcdefxy"))
    P = expit(3 * Y - 2 + rng.normal(size=Y.shape) * 1.5)
    tree = el.hierarchy(dict(zip("abcdef", "xxxyyy", strict=True)))
    fitted = el.Corrector(tree).fit(P[:1000], Y[:1000]).rules_
    P, Y = P[1000:], Y[1000:]
    is_flipped = rng.random(Y.shape) < noise_rate * np.where(Y, 1, 1 / 3)
    noisy = (Y ^ is_flipped).astype(float).mask(rng.random(Y.shape) < 0.05)
    is_flipped = (is_flipped & noisy.notna()).stack()
    cells = el.audit(noisy, fitted, P, min_score=0)
    assert len(cells) == noisy.count().sum()
    assert cells["score"].is_monotonic_decreasing
    assert cells["score"].sum() == pytest.approx(is_flipped.sum(), rel=0.15)
    audit_precision = is_flipped[
        pd.MultiIndex.from_frame(cells[["row", "label"]][: is_flipped.sum()])
    ].mean()
    baseline_precision = is_flipped[
        (noisy - P).abs().stack().nlargest(is_flipped.sum()).index
    ].mean()
    assert audit_precision > 1.4 * baseline_precision
    repaired = noisy.copy()
    for row, label, value in list_changes(cells):
        repaired.loc[row, label] = value
    assert to_label_matrix(noisy).find_violating_rows(tree.relations).any()
    assert not to_label_matrix(repaired).find_violating_rows(tree.relations).any()


def test_absent_scores_flag_no_label(Y):
    P = expit(4 * Y - 2 + np.random.default_rng(0).normal(size=Y.shape))
    top_scores = SparseScores(tuple(P), sparse.csr_array(P.where(P.rank(axis=1) > 3, 0)), P.index)
    fitted = el.Corrector().fit(top_scores, Y).rules_
    assert len(list_changes(el.audit(Y, fitted, top_scores))) < 5


def test_most_specific_labels_gain_ancestors_and_keep_their_terms(Y):
    P = expit(4 * Y - 2 + np.random.default_rng(0).normal(size=Y.shape))
    Y, P = (table[(Y["indoor"] == 0) | (np.arange(400) < 80)] for table in (Y, P))
    listed = Y.assign(outdoor=Y["outdoor"] - Y["water"], water=Y["water"] - Y["river"])
    cells = el.audit(listed, el.hierarchy({"river": "water", "water": "outdoor"}), P, mine=False)
    missing = (listed < Y).stack()
    assert {(row, label, 1) for row, label in missing.index[missing]} <= set(list_changes(cells))
    assert len(list_changes(cells)) < missing.sum() + 5


def test_an_unknown_label_breaks_no_rule_and_is_never_listed(Y):
    Y = Y.astype(float)
    Y.loc["p003", "water"] = np.nan
    Y.loc["p007", ["water", "outdoor"]] = 0, np.nan
    assert list_proposals(el.audit(Y)) == [("p007", "water", 1)]


def test_one_label_that_excludes_many_is_repaired_by_one_flip():
    names = [f"n{index}" for index in range(30)]
    Y = pd.DataFrame([[1] * 31, [0] * 31], columns=["empty", *names])
    assert list_proposals(el.audit(Y, el.excludes("empty", names), mine=False)) == [(0, "empty", 0)]


def test_the_users_rules_come_first_however_many_rows_break_them(Y, tmp_path):
    (path := tmp_path / "user.pl").write_text('implies("river", "person").\n')
    Y.loc["p006", "indoor"] = 1
    cells = el.audit(Y, path)
    assert set(cells["row"][:-1]) == set(Y.index[Y["river"] > Y["person"]])
    assert cells["row"].iloc[-1] == "p006"
    assert "p006" not in set(el.audit(Y, path, mine=False)["row"])


def test_user_rules_override_mined_rules(Y, tmp_path):
    (path := tmp_path / "user.pl").write_text(
        'implies("pool", "indoor"). implies("pool", "outdoor").'
    )
    Y["pool"] = 0
    Y.loc["p000", ["pool", "outdoor"]] = 1
    assert set(el.audit(Y)["row"]) == {"p000"}
    assert el.audit(Y, path).empty


@pytest.mark.parametrize("seed", range(40))
def test_repairs_have_minimum_cost(seed):
    rng = np.random.default_rng(seed)
    rules = make_random_rules(rng)
    hard, names = [rule for rule in rules.relations if rule.hard], rules.labels
    worlds = np.array(
        [
            world
            for world in itertools.product([False, True], repeat=len(names))
            if all(is_satisfied(rule, dict(zip(names, world, strict=True))) for rule in hard)
        ]
    ).reshape(-1, len(names))
    given, costs = rng.random((5, len(names))) < 0.5, 0.1 + rng.random((5, len(names)))
    repaired = given.copy()
    labels = to_label_matrix(pd.DataFrame(given, columns=names))
    repairs = find_repairs(labels, costs, hard, [100] * len(hard))
    repaired[repairs.rows, repairs.columns] ^= True
    for row in range(5 if len(worlds) else 0):  # rules that contradict each other need only end
        assert (worlds == repaired[row]).all(axis=1).any()
        min_cost = ((worlds != given[row]) @ costs[row]).min()
        assert (repaired != given)[row] @ costs[row] == pytest.approx(min_cost)


def test_planted_errors_in_imageclef2011(data_directory):
    clean = el.load_dataset(data_directory / "imageclef2011" / "imageclef2011.arff.gz").Y
    Y, planted = remove_heads(clean, seed=7)
    cells = el.audit(Y)
    assert len(cells) < 1000
    assert len(planted.intersection(cells["row"])) >= 0.8 * len(planted)


def test_a_users_soft_rule_acts_on_fitted_scores(Y):
    P = expit(3 * Y - 1.5 + np.random.default_rng(0).normal(size=Y.shape))
    fitted = el.Corrector(mine=False).fit(P, Y).rules_
    soft = el.never(["river", "person"], strength=0.9999)

    def sum_error_probabilities(rules):
        cells = el.audit(Y, rules, P, mine=False, min_score=0)
        has_both = Y.index[(Y["river"] == 1) & (Y["person"] == 1)]
        cells = cells[cells["row"].isin(has_both) & cells["label"].isin(["river", "person"])]
        return cells["score"].sum() / len(has_both)

    assert sum_error_probabilities(fitted) < 0.1 < 0.8 < sum_error_probabilities(fitted + soft)


def test_write_table_keeps_a_formula_label_as_text(Y, tmp_path):
    Y.loc["p003", "water"] = 0
    el.write_table(el.audit(Y.rename(columns={"water": "=1+1"})), tmp_path / "suspects.csv")
    assert pd.read_csv(tmp_path / "suspects.csv")["label"].tolist() == ["'=1+1"]


def test_the_command_names_rows_by_id(Y, cli, tmp_path):
    Y.loc["p003", "water"] = 0
    Y.rename_axis("id").to_csv(tmp_path / "tags.csv")
    result = cli("audit", tmp_path / "tags.csv")
    assert (
        result.out.replace('"', "").splitlines()[1].startswith("p003,water,implies(river, water)")
    )
    assert "1 of 400 rows" in result.err
    assert cli("audit", tmp_path / "tags.csv", "-o", tmp_path / "suspects.xlsx").code == 0
    assert list_proposals(pd.read_excel(tmp_path / "suspects.xlsx")) == [("p003", "water", 1)]
    assert (
        "would change the input"
        in cli("audit", tmp_path / "tags.csv", "-o", tmp_path / "tags.csv").err
    )
    Y.rename(columns={"water": "=1+1"}).to_csv(tmp_path / "formula.csv", index=False)
    assert "3,'=1+1," in cli("audit", tmp_path / "formula.csv").out.replace('"', "")
    assert "no rules" in cli("audit", tmp_path / "tags.csv", "--no-mine").err


def test_fitted_soft_rules_flag_no_row(Y, tmp_path):
    fitted = el.Corrector().fit(0.3 * Y + 0.7 * np.random.default_rng(0).random(Y.shape), Y).rules_
    assert not all(rule.hard for rule in fitted.relations)
    fitted.save(tmp_path / "fitted.pl")
    assert el.audit(Y, tmp_path / "fitted.pl").empty
