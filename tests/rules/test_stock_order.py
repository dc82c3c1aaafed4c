"""The order of variables that large files hold for stock ProbLog."""

import random

import pytest

import entail_logic as el
from entail_logic.mining.graph import create_leaks
from tests.stock import compute_stock_marginals, correct_example_row

SPECIAL_NAMES = ["a b", 'say "no".', "x, y)", "50%", "é\\", "no(", "stock_problog_order"]


def get_order_lines(text):
    return [line for line in text.splitlines(keepends=True) if "stock_problog_order :-" in line]


def remove_order(text):
    return "".join(line for line in text.splitlines(True) if "stock_problog_order" not in line)


def sample_rules(seed, labels, count, declared=True):
    rng, rules = random.Random(seed), el.Rules()
    for _ in range(count):
        a, b, c = rng.sample(labels, 3)
        strength = round(rng.uniform(0.1, 0.9), 2)
        rules += rng.choice(
            [
                el.implies(a, b),
                el.implies(a, b, strength=strength),
                el.exclusive([a, b], strength=strength),
                el.excludes(a, [b, c], strength=strength),
                el.never([a, b, el.no(c)], strength=strength),
                el.at_most(1, [a, b, c], strength=strength),
            ]
        )
    if declared:
        rules = rules.resolved(labels)._replace_logic(leaks=create_leaks(rules.relations))
    row = {name: round(rng.uniform(0.1, 0.9), 2) if declared else 0.5 for name in rules.labels}
    return rules._replace_metadata(example_row=row | {leak.name: 0.3 for leak in rules.leaks})


@pytest.mark.parametrize("seed", range(8))
def test_the_order_changes_no_answer_and_adds_none(seed):
    rules = sample_rules(seed, [*SPECIAL_NAMES, *"bcd"], 14, declared=seed % 4 > 0)
    text = rules.text()
    assert get_order_lines(text)
    assert compute_stock_marginals(text) == pytest.approx(correct_example_row(rules), abs=1e-9)
    assert el.parse_rules(text).text() == text


def test_the_order_keeps_stock_problogs_circuit_small():
    from problog import get_evaluatable
    from problog.program import PrologString

    def count_sdd_nodes(text):
        circuit = get_evaluatable("sdd").create_from(PrologString(text))
        circuit.evaluate()
        return circuit.get_manager().get_manager().size()

    pairs = (el.exclusive([f"a{n}", f"b{n}"], strength=0.5) for n in range(13))
    text = sum(pairs, el.Rules()).text()
    assert 20 * count_sdd_nodes(text) < count_sdd_nodes(remove_order(text))


@pytest.mark.parametrize(
    "added",
    [
        "0.3::exclusive(S) :- all_labels(S).",
        '0.2::implies(X, "a") :- possible(label(X)), X \\= "a".',
        'broken(lonely) :- label("a"), \\+label("b").',
    ],
)
def test_clauses_that_read_the_labels_can_still_be_added(added):
    text = f"{added}\n{sample_rules(0, list('abcdefg'), 14).text()}"
    assert compute_stock_marginals(text) == pytest.approx(
        correct_example_row(el.parse_rules(text)), abs=1e-9
    )


def test_a_deleted_rule_stays_deleted():
    rules = sample_rules(1, list("abcdefg"), 14)
    soft = next(rule for rule in rules.relations if not rule.hard and rule.kind == "implies")
    text = "".join(x for x in rules.text().splitlines(True) if str(soft).split("::")[1] not in x)
    assert get_order_lines(text) == get_order_lines(rules.text())
    assert compute_stock_marginals(text) == pytest.approx(
        correct_example_row(el.parse_rules(text)), abs=1e-9
    )


def test_mining_again_replaces_the_order(tmp_path):
    path, tags = tmp_path / "rules.pl", [{f"child{n}", f"parent{n}"} for n in range(13)] * 2
    el.mine_into(path, tags, method="paper", kinds="implies")
    path.write_text(f"% Mine.\n{path.read_text()}")
    changes = el.mine_into(
        path, [row - {"child0"} for row in tags], method="paper", kinds="implies"
    )
    assert get_order_lines(path.read_text()) == get_order_lines(changes.rules.text()) != []
    assert path.read_text().startswith("% Mined") and "% Mine.\n" in path.read_text()


def test_other_clauses_with_the_order_functor_are_refused():
    text = sample_rules(2, list("abcdefg"), 14).text()
    with pytest.raises(el.EntailError, match="stock_problog_order"):
        el.parse_rules(f'{text}\nstock_problog_order :- consult("other").')
    appended = el.parse_rules(f'{text}\nstock_problog_order :- label("b"). never(["a"]).')
    assert 'never(["a"])' in map(str, appended.relations)
