import itertools

import numpy as np
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.mining import paper
from entail_logic.mining.graph import partition_into_cliques, reduce_implications

TABLE_1 = "111000 111100 000010 011010 111000 011101 001110 000001 001000 000001"
TOY = pd.DataFrame([list(map(int, row)) for row in TABLE_1.split()], columns=list("ABCDEF"))


def mine_paper_rules(Y, **options):
    return el.mine(Y, method="paper", **options)


def get_supports(rules):
    return {str(rule): rule.evidence.support for rule in rules.relations}


def get_pairs(sets):
    return {frozenset(pair) for members in sets for pair in itertools.combinations(members, 2)}


def create_random_labels(seed):
    rng = np.random.default_rng(seed)
    cells = rng.random((rng.integers(4, 25), 8)) < rng.random(8) ** 2
    cells[:, rng.integers(8)] |= cells[:, rng.integers(8)]
    cells[:, rng.integers(8)] = cells[:, rng.integers(8)]
    return pd.DataFrame(cells, columns=list("abcdefgh"))


def test_toy_example_of_the_paper():
    rules = mine_paper_rules(TOY)
    assert get_supports(rules) == {
        'implies("A", "B")': 3,
        'implies("B", "C")': 5,
        'implies("D", "C")': 3,
        'exclusive(["A", "E", "F"])': 9,
    }
    assert set(rules.entailments) == {("A", "B"), ("A", "C"), ("B", "C"), ("D", "C")}
    circuit = el.compile(rules)
    assert circuit.leaks == [
        'leak("B", ["A"])',
        'leak("C", ["B", "D"])',
        'none_of(["A", "E", "F"])',
    ]
    row = [0.4, 0.25, 0.2, 0.6, 0.85, 0.3, 0.35, 0.01, 0.3]
    table_2 = [0.021656, 0.095827, 0.345425, 0.305441, 0.849803, 0.064271]
    assert circuit.correct(row) == pytest.approx([*table_2, 0.081751, 0.005091, 0.064271], abs=1e-6)
    without_leaks = [0.010564, 0.123000, 0.460308, 0.276185, 0.790220, 0.059765]
    assert circuit.correct(row[:6]) == pytest.approx(without_leaks, abs=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_rules_match_their_definitions(seed):
    Y, min_support = create_random_labels(seed), 1 + seed % 3
    rules = mine_paper_rules(Y, min_support=min_support)
    rows = {name: set(Y.index[Y[name]]) for name in Y if Y[name].nunique() == 2}
    usable = [name for name in rows if len(rows[name]) >= min_support]
    implied = {(a, h) for a, h in itertools.permutations(usable, 2) if rows[a] <= rows[h]}
    assert set(rules.entailments) == implied
    exclusive = [
        frozenset(members)
        for size in range(2, 9)
        for members in itertools.combinations(usable, size)
        if not any(rows[a] & rows[b] for a, b in itertools.combinations(members, 2))
    ]
    maximal = {members for members in exclusive if not any(members < other for other in exclusive)}
    assert set(map(frozenset, rules.exclusions)) == maximal
    assert {rule.labels for rule in rules.relations if rule.kind == "at_least_one"} == {
        (a, b)
        for a, b in itertools.combinations(rows, 2)
        if len(rows[a] | rows[b]) == len(Y)
        and len(Y) - max(len(rows[a]), len(rows[b])) >= min_support
    }
    frequencies = dict(Y.mean())
    for leak in rules.leaks:
        frequencies[leak.name] = (Y.get(leak.head, True) & ~Y[[*leak.members]].any(axis=1)).mean()
    assert rules.active_leaks == rules.leaks
    assert rules.metadata.example_row == pytest.approx(frequencies, abs=1e-6)


@pytest.mark.parametrize("seed", range(30))
def test_transitive_reduction_is_minimal_and_keeps_the_closure(seed):
    def compute_closure(pairs):
        reach = np.eye(9)
        for pair in pairs:
            reach[pair] = 1
        return (np.linalg.matrix_power(reach, 9) > 0).tolist()

    edges = np.random.default_rng(seed).random((9, 9)) < 0.17
    direct = reduce_implications(edges)
    assert compute_closure(direct) == compute_closure(map(tuple, np.argwhere(edges)))
    assert all(compute_closure(set(direct) - {pair}) != compute_closure(direct) for pair in direct)


def test_equivalent_labels_form_a_cycle_and_constant_ones_get_no_rule():
    same = [1, 1, 0, 0, 0]
    Y = pd.DataFrame({"a": same, "b": same, "c": same, "h": [1, 1, 1, 0, 0], "on": 1, "off": 0})
    rules = mine_paper_rules(Y)
    assert [rule.labels for rule in rules.relations] == list(map(tuple, ["ab", "ah", "bc", "ca"]))
    assert [leak.name for leak in rules.leaks] == ['leak("h", ["a"])']
    assert rules.labels == tuple(Y)
    assert 'never vary: "on", "off"' in " ".join(rules.metadata.notes)


@pytest.mark.parametrize("seed", range(10))
def test_clique_partition_contains_each_pair_exactly_once(seed):
    upper = np.triu(np.random.default_rng(seed).random((70, 70)) < (seed + 1) / 10, 1)
    sets = partition_into_cliques(upper | upper.T)
    pairs = [list(pair) for members in sets for pair in itertools.combinations(members, 2)]
    assert sorted(pairs) == np.argwhere(upper).tolist()


def create_disjoint_pairs(pair_count):
    """Labels that co-occur only in pairs, so there are 2 ** pair_count maximal sets."""
    return np.repeat(np.eye(pair_count, dtype=int), 2, axis=1).repeat(
        2 + np.arange(pair_count), axis=0
    )


def test_support_doubles_until_the_sets_fit():
    rules = mine_paper_rules(
        create_disjoint_pairs(14), kinds="exclusive"
    )  # 14, 12 and 8 pairs reach support 2, 4 and 8
    assert len(rules.exclusions) == 2**8
    assert "support 8 or more, doubled from 2" in rules.metadata.notes[-1]


def test_clique_cover_beyond_the_limit_excludes_the_same_pairs(monkeypatch):
    maximal = mine_paper_rules(create_disjoint_pairs(6), kinds="exclusive", min_exclusion_support=2)
    monkeypatch.setattr(paper, "MAX_SETS_AT_GIVEN_SUPPORT", 63)
    cover = mine_paper_rules(create_disjoint_pairs(6), kinds="exclusive", min_exclusion_support=2)
    assert len(cover.exclusions) < len(maximal.exclusions) == 64
    assert get_pairs(cover.exclusions) == get_pairs(maximal.exclusions)
    assert not cover.leaks
    assert "the same 60 pairs, without leaks" in cover.metadata.notes[-1]


@pytest.mark.parametrize("kinds", ["exclusive", ["exclusion"], {"exclusions", "at_least_one"}])
def test_kinds_accept_the_papers_terms(kinds):
    assert [rule.kind for rule in mine_paper_rules(TOY, kinds=kinds).relations] == ["exclusive"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "papers"}, 'no method "papers"'),
        ({"kinds": ["implys"]}, 'kind "implys"'),
        ({"min_support": 0}, "min_support= must be a number of rows"),
        ({"min_exclusion_support": 0.1}, "min_exclusion_support= must be a number of rows"),
        ({"Y": TOY[:0]}, "nothing to mine in 0 rows"),
        ({"Y": [set()]}, "of 0 labels"),
        ({"Y": [set(range(15_001))]}, "at most 15,000"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(el.EntailError, match=message):
        el.mine(**{"Y": TOY, **options})


def load_public_labels(directory):
    return el.load_dataset(sorted(directory.glob("*.arff.gz"))).label_matrix


@pytest.mark.parametrize(
    ("name", "support", "entailments", "sets"),
    [
        ("emotions", 2, 0, 1),
        ("scene", 2, 0, 4),
        ("yeast", 2, 3, 2),
        ("slashdot", 2, 0, 23),
        ("tmc2007", 2, 0, 6),
        ("imdb", 2, 0, 20),
        ("medical", 16, 7, 82),
        ("enron", 8, 3, 565),
        ("bibtex", 128, 11, 257),
        ("imageclef2011", 32, 27, 318),
    ],
)
def test_counts_on_public_data(data_directory, name, support, entailments, sets):
    rules = mine_paper_rules(
        load_public_labels(data_directory / name), min_exclusion_support=support
    )
    assert (len(rules.entailments), len(rules.exclusions)) == (entailments, sets)


def test_table_4_and_every_excluded_pair_of_bibtex(data_directory):
    rules = mine_paper_rules(load_public_labels(data_directory / "bibtex"), min_exclusion_support=2)
    topics = {1: 86, 2: 75, 3: 151, 4: 62, 6: 63, 7: 129, 8: 73, 9: 82, 10: 130, 11: 143}
    printed = {f"topic{number}": rows for number, rows in topics.items()}
    assert get_supports(rules).items() >= {
        (f'implies("TAG_{tag}", "TAG_statphys23")', rows)
        for tag, rows in (printed | {"nonequilibrium": 69}).items()  # the paper prints 68
    }
    assert len(get_pairs(rules.exclusions)) == 8388


def test_table_7(data_directory):
    rules = mine_paper_rules(load_public_labels(data_directory / "imageclef2011"), kinds="implies")
    printed = {
        "outdoor": {"desert": 30, "lake": 89, "sea": 222, "horse": 28},
        "day": {"desert": 30, "horse": 28},
        "neutral_illumination": {"spring": 105, "bicycle": 61},
        "plants": {"flowers": 367, "trees": 890},
        "sky": {"clouds": 1104},
        "water": {"lake": 89, "river": 130, "sea": 222},
        "animals": {"cat": 61, "dog": 211, "horse": 28, "bird": 183, "insect": 91, "fish": 25},
        "vehicle": {
            "bicycle": 61,
            "car": 268,
            "train": 59,
            "airplane": 41,
            "skateboard": 12,
            "ship": 79,
        },
        "male": {"female": 1254},
    }
    assert {text.lower(): rows for text, rows in get_supports(rules).items()} == {
        f'implies("{antecedent}", "{head}")': rows
        for head, antecedents in printed.items()
        for antecedent, rows in antecedents.items()
    }
