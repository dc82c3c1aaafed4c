"""The default method's hard rules are few, and hold on new rows."""

import itertools

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.data.labels import read_labels, to_label_matrix
from entail_logic.fit.mine import mine_rules
from entail_logic.mining import calibrated
from entail_logic.mining.counts import MAX_LABELS, count_leak_rows, count_pairs
from entail_logic.mining.options import MiningOptions
from entail_logic.mining.pairs import KINDS, build_pair_rules
from tests.worlds import is_satisfied, make_relation


def sample_tree_paths(row_count, seed=0):
    """Each row has one leaf of a tree and its ancestors. An animal may be of no known kind."""
    leaves = ["animal/cat", "animal/dog", "animal", "plant/oak", "plant/fir", "plant/elm", "stone"]
    frequencies = [0.2, 0.15, 0.1, 0.2, 0.14, 0.01, 0.2]
    drawn = np.random.default_rng(seed).choice(leaves, row_count, p=frequencies)
    return pd.Series(drawn).str.get_dummies("/")


def mine_hard_rules(Y, rules=None):
    """As `mine`, without the time that the neutral weights take."""
    return mine_rules(Y, MiningOptions(), rules).rules


def get_rule_keys(rules):
    return {(rule.kind, frozenset(map(str, rule.literals))) for rule in rules.relations}


TREE = [
    *(make_relation("implies", child, "animal") for child in ("cat", "dog")),
    *(make_relation("implies", child, "plant") for child in ("oak", "fir", "elm")),
]
FAMILY_RULES = [
    make_relation("exactly_one", "animal", "plant", "stone"),
    make_relation("exclusive", "cat", "dog"),
    make_relation("exclusive", "oak", "fir", "elm"),
    make_relation("never", "plant", "-oak", "-fir", "-elm"),
]


def test_tree_yields_implications_and_sibling_rules():
    rules = el.mine(sample_tree_paths(3000))
    assert get_rule_keys(rules) == get_rule_keys(el.Rules._from_relations(TREE + FAMILY_RULES))
    assert [leak.head for leak in rules.leaks if leak.head] == ["animal"]


def test_user_rules_are_not_mined_again():
    user_rules = el.Rules._from_relations([*TREE, make_relation("exclusive", "cat", "dog", "oak")])
    mined = [
        rule for rule in el.mine(sample_tree_paths(600), rules=user_rules).relations if rule.mined
    ]
    assert get_rule_keys(el.Rules._from_relations(mined)) == get_rule_keys(
        el.Rules._from_relations(FAMILY_RULES[:1] + FAMILY_RULES[2:])
    )


def test_labels_that_name_only_the_most_specific_term_are_closed_first():
    Y = sample_tree_paths(600)
    specific = Y.assign(animal=Y.animal - Y.cat - Y.dog, plant=0)
    user_rules = el.Rules._from_relations(TREE)
    assert el.mine(specific, rules=user_rules).relations == el.mine(Y, rules=user_rules).relations


def test_one_label_that_excludes_many_is_one_rule():
    rng = np.random.default_rng(0)
    Y = pd.DataFrame(rng.random((800, 5)) < 0.35, columns=["blank", *"abcd"])
    Y.loc[Y.blank, list("abcd")] = False
    (rule,) = el.mine(Y).relations
    assert str(rule) == 'excludes("blank", ["a", "b", "c", "d"])'
    assert rule.evidence.support == Y.blank.sum()


def test_a_rejected_exclusion_is_not_mined_in_another_form():
    rejected = (FAMILY_RULES[0],)
    rules = el.mine(sample_tree_paths(3000), rules=el.Rules()._replace_metadata(rejected=rejected))
    assert get_rule_keys(rules) == get_rule_keys(el.Rules._from_relations(TREE + FAMILY_RULES[1:]))


def test_half_of_a_rejected_rule_is_not_mined():
    Y = pd.DataFrame({"indoor": [0, 1] * 100, "outdoor": [1, 0] * 100})
    (rule,) = el.mine(Y).relations
    assert not el.mine(Y, rules=el.Rules()._replace_metadata(rejected=(rule,))).relations


def test_conflicting_rule_does_not_make_another_redundant():
    a, b, c = np.random.default_rng(0).random((3, 400)) < 0.3
    Y = pd.DataFrame({"a": a, "b": a | b, "c": a | c})
    assert el.mine(Y, rules=el.exclusive(["a", "b"])).entailments == [("a", "c")]


@pytest.mark.parametrize("seed", range(25))
def test_no_rule_follows_from_the_others(seed):
    rng = np.random.default_rng(seed)
    names = list("abcdefg")
    patterns = rng.random((rng.integers(3, 9), len(names))) < 0.45
    Y = pd.DataFrame(patterns[rng.integers(len(patterns), size=600)], columns=names)
    user_rules = el.Rules._from_relations(el.mine(Y, method="paper").relations[: seed % 3])
    relations = mine_hard_rules(Y, user_rules).relations
    assert len(relations) > len(user_rules.relations)
    assert not to_label_matrix(Y).find_violating_rows(relations).any()
    worlds = [dict(zip(names, row, strict=True)) for row in itertools.product([0, 1], repeat=7)]
    is_violated = np.array(
        [[not is_satisfied(rule, world) for rule in relations] for world in worlds]
    )
    is_independent = is_violated[is_violated.sum(axis=1) == 1].any(axis=0)
    assert all(
        is_independent[index]
        for index, rule in enumerate(relations)
        if rule not in user_rules.relations
    )


def test_children_that_never_occur_hide_no_exception():
    rows = [{"a"}] * 50 + [{"b"}] * 50 + [{"a", "b"}] * 2 + [{"parent"}] * 2 + [set()] * 100
    Y = pd.DataFrame([dict.fromkeys(row, 1) for row in rows], columns=[*"abcd", "parent"]).fillna(0)
    user_rules = el.Rules._from_relations(
        make_relation("implies", child, "parent") for child in "abcd"
    )
    assert not any(rule.kind == "never" for rule in mine_hard_rules(Y, user_rules).relations)


@pytest.mark.parametrize("seed", range(60))
def test_no_row_violates_a_mined_rule(seed):
    rng = np.random.default_rng(seed)
    patterns = rng.random((rng.integers(2, 12), 12)) < rng.uniform(0, 0.6, 12)
    drawn = rng.choice(len(patterns), 500, p=rng.dirichlet(np.full(len(patterns), 0.5)))
    Y = pd.DataFrame(patterns[drawn].astype(float))
    links = [(child, rng.integers(child)) for child in range(1, 12) if rng.random() < 0.6]
    user_rules = el.Rules._from_relations(
        make_relation("implies", str(child), str(parent)) for child, parent in links
    )
    labels = read_labels(mask_cells(Y, seed) if seed % 2 else Y).close_upward(user_rules.logic)[0]
    rules = mine_hard_rules(labels, user_rules)
    assert not labels.find_violating_rows(rules.relations).any()
    assert all(0 <= frequency <= 1 for frequency in rules.metadata.example_row.values())


def test_labels_that_rarely_cooccur_get_no_hard_rule():
    """Every pair is possible, but so rare that a third of them show no exception."""
    rng = np.random.default_rng(0)
    Y = np.eye(12, dtype=int)[rng.integers(12, size=2000)]
    Y[np.arange(80), rng.integers(12, size=80)] = 1
    assert len(el.mine(Y, method="paper").exclusions) > 5
    assert not el.mine(Y).relations


def mask_cells(Y, seed=0):
    return Y.astype(float).mask(np.random.default_rng(seed).random(Y.shape) < 0.3)


def test_pairs_are_counted_where_both_labels_are_known():
    Y = mask_cells(sample_tree_paths(200))
    counts = count_pairs(Y)
    for first, second in itertools.permutations(range(Y.shape[1]), 2):
        a, b = Y.iloc[:, [first, second]].dropna().to_numpy(bool).T
        for kind, is_violated in enumerate([a & ~b, a & b, ~a & ~b]):
            rule = build_pair_rules(counts, kind, first, second)
            assert (rule.row_counts, rule.exceptions) == (len(a), is_violated.sum()), KINDS[kind]


def test_unknown_cells_hide_no_true_rule():
    rules = el.mine(mask_cells(sample_tree_paths(6000)))
    assert get_rule_keys(rules) == get_rule_keys(el.Rules._from_relations(TREE + FAMILY_RULES))
    assert rules.metadata.example_row["animal"] == pytest.approx(0.45, abs=0.03)
    assert rules.metadata.example_row[rules.leaks[0].name] == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("seed", range(10))
def test_independent_labels_get_no_rule_even_with_unknown_cells(seed):
    rng = np.random.default_rng(seed)
    Y = pd.DataFrame(rng.random((500, 40)) < rng.uniform(0.02, 0.9, 40))
    assert not el.mine(Y).relations
    assert not el.mine(mask_cells(Y, seed)).relations


def test_partitions_with_unknown_cells_add_up():
    dd = pytest.importorskip("dask.dataframe")
    Y = sample_tree_paths(3000).astype(float)
    Y.iloc[1000:] = mask_cells(Y.iloc[1000:])
    user_rules = el.Rules._from_relations(TREE[:2])
    assert el.mine(dd.from_pandas(Y, npartitions=4), rules=user_rules) == el.mine(
        Y, rules=user_rules
    )
    with pytest.raises(el.EntailError, match=r"only ever 1 or unknown"):
        el.mine(dd.from_pandas(Y.replace(0, np.nan), npartitions=4))


def test_labels_take_the_spelling_of_the_users_rules():
    rules = el.mine(sample_tree_paths(300), rules=el.implies("Cat", "Animal"))
    assert ("dog", "Animal") in rules.entailments


def test_published_labels_with_uncertain_cells(data_directory):
    path = data_directory.parent / "real" / "chexpert_labeler.csv"
    Y = el.load_dataset(path, unknown=-1, negative="empty").label_matrix
    rules = el.mine(Y)
    assert Y.unknown.nnz and rules.relations and not Y.find_violating_rows(rules.relations).any()


def test_labels_that_never_occur_do_not_count_towards_the_limit():
    Y = to_label_matrix(sample_tree_paths(600))
    padded = Y.add_labels(f"unused{index}" for index in range(MAX_LABELS))
    rules = mine_hard_rules(padded)
    assert rules.labels == padded.names == tuple(rules.metadata.example_row)[: len(padded.names)]
    assert rules.entailments == mine_hard_rules(Y).entailments


def test_partition_search_is_bounded_on_many_rare_labels(monkeypatch):
    """Rare labels seldom co-occur, so each of them seeds another large disjoint set."""
    rng = np.random.default_rng(0)
    rows = [set(tags) for tags in rng.integers(600, size=(600, 3)).tolist()]
    Y = to_label_matrix([tags | {("day", "night")[index % 2]} for index, tags in enumerate(rows)])
    leak_sizes = []

    def record_leaks(labels, counts, leaks):
        leak_sizes.extend(len(leak.members) for leak in leaks)
        return count_leak_rows(labels, counts, leaks)

    monkeypatch.setattr(calibrated, "count_leak_rows", record_leaks)
    monkeypatch.setattr(calibrated, "_MAX_PARTITION_SEARCH_STEPS", 1000)
    assert list(map(str, mine_hard_rules(Y).relations)) == ['exactly_one(["day", "night"])']
    assert 0 < sum(leak_sizes) < 1000 + len(Y.names)


def test_unseen_label_makes_no_mined_set_exhaustive():
    rules = mine_hard_rules(sample_tree_paths(3000).assign(unseen=0))
    expected = [*TREE, make_relation("exclusive", "animal", "plant", "stone"), *FAMILY_RULES[1:3]]
    assert get_rule_keys(rules) == get_rule_keys(el.Rules._from_relations(expected))
    Y = pd.DataFrame({"indoor": [0, 1] * 100, "outdoor": [1, 0] * 100, "underwater": 0})
    assert [rule.kind for rule in mine_hard_rules(Y).relations] == ["exclusive"]


def test_unseen_label_with_a_stated_parent_keeps_exhaustive_rules():
    user_rules = el.Rules._from_relations([*TREE, make_relation("implies", "yew", "plant")])
    rules = mine_hard_rules(sample_tree_paths(3000).assign(yew=0), user_rules)
    assert FAMILY_RULES[0] in rules.relations
    (needs_child,) = [rule for rule in rules.relations if rule.kind == "never"]
    assert set(needs_child.labels) == {"plant", "oak", "fir", "elm", "yew"}
