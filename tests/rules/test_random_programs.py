"""Random programs against enumeration and stock ProbLog, and a fuzzer."""

import itertools
import math
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import entail_logic as el
from entail_logic.rules.problog import parser
from entail_logic.rules.problog.prelude import PRELUDE
from tests.stock import compute_stock_marginals, correct_example_row

LABELS = "abcde"
FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE_TEXTS = [(FIXTURES / name).read_text() for name in ("fitted.pl", "format3/fitted.pl")]


def sample_literals(rng, count):
    sampled = [(label, rng.random() < 0.75) for label in rng.sample(LABELS, count)]
    text = ", ".join(f'"{label}"' if sign else f'no("{label}")' for label, sign in sampled)
    return text, lambda world: [world[label] == sign for label, sign in sampled]


def sample_relation(rng):
    size, k = rng.randint(2, 4), rng.randint(0, 3)
    pair, pair_values = sample_literals(rng, 2)
    members, values = sample_literals(rng, size)
    return rng.choice(
        [
            (f"implies({pair})", lambda w: pair_values(w) != [True, False]),
            (
                f"excludes({members.replace(', ', ', [', 1)}])",
                lambda w: not (values(w)[0] and any(values(w)[1:])),
            ),
            (f"exclusive([{members}])", lambda w: sum(values(w)) <= 1),
            (f"never([{members}])", lambda w: not all(values(w))),
            (f"exactly_one([{members}])", lambda w: sum(values(w)) == 1),
            (f"at_least_one([{members}])", lambda w: any(values(w))),
            (f"at_most({k}, [{members}])", lambda w: sum(values(w)) <= k),
            (f"at_least({k}, [{members}])", lambda w: sum(values(w)) >= k),
        ]
    )


def sample_condition(rng, depth=2):
    label = rng.choice(LABELS)
    members, values = sample_literals(rng, 3)
    choices = [
        (f'label("{label}")', lambda w: w[label]),
        (f"some([{members}])", lambda w: any(values(w))),
        (f"every([{members}])", lambda w: all(values(w))),
        (f"more_than(1, [{members}])", lambda w: sum(values(w)) > 1),
    ]
    if depth:
        (left, first), (right, second) = (
            sample_condition(rng, depth - 1),
            sample_condition(rng, depth - 1),
        )
        choices += [
            (f"({left}, {right})", lambda w: first(w) and second(w)),
            (f"({left}; {right})", lambda w: first(w) or second(w)),
            (f"({left}, \\+ {right})", lambda w: first(w) and not second(w)),
        ] * 2
    return rng.choice(choices)


def sample_statement(rng, number):
    """Text, and the strength and test of each ground rule that it stands for."""
    strength = rng.choice([1, 1, 0.3, 0.9])
    prefix = "" if strength == 1 else f"{strength}::"
    name = f"t{number}"
    rule, is_satisfied = sample_relation(rng)
    body, is_met = sample_condition(rng)
    pairs = rng.sample(list(itertools.permutations(LABELS, 2)), 3)
    table = " ".join(f'{name}("{x}", "{y}", 0.{n + 2}).' for n, (x, y) in enumerate(pairs))
    implications = [lambda w, x=x, y=y: w[y] or not w[x] for x, y in pairs]

    def find_reachable(world):  # from the first row's child, along rows whose parent is true
        reachable = {pairs[0][0]} if world[pairs[0][0]] else set()
        for _ in pairs:
            reachable |= {y for x, y in pairs if x in reachable and world[y]}
        return reachable

    choices = [
        *[(f"{prefix}{rule}.", [is_satisfied])] * 4,
        (f"{prefix}{rule}. {prefix}{rule}.", [is_satisfied, is_satisfied]),
        (f"{prefix}at_most(2, S) :- all_labels(S).", [lambda w: sum(w.values()) <= 2]),
        (f"{prefix}broken(b) :- {body}.", [lambda w: not is_met(w)]),
        (f"{prefix}{rule} :- {body}.", [lambda w: is_satisfied(w) or not is_met(w)]),
        (f"{table} {prefix}implies(X, Y) :- {name}(X, Y, _).", implications),
        (f"{table} {prefix}implies(X, Y) :- {name}(X, Y, W), W * 10 > 2.5.", implications[1:]),
        (f"{table} {prefix}{rule} :- {name}(_, _, _).", [is_satisfied] * 3),
        (f"{table} {prefix}{rule} :- \\+ {name}(X, X, _).", [is_satisfied]),
        (f"{table} {prefix}broken(b) :- {name}(X, Y, _), label(X), \\+label(Y).", implications),
        (
            f"{table} {prefix}at_least_one(S) :- findall(X, {name}(X, _, _), L), sort(L, S).",
            [lambda w: any(w[x] for x, _ in pairs)],
        ),
        (
            f'{table} r{name}("{pairs[0][0]}") :- label("{pairs[0][0]}"). '
            f"r{name}(Y) :- {name}(X, Y, _), r{name}(X), label(Y). "
            f'{prefix}broken(b) :- r{name}("{pairs[1][1]}").',
            [lambda w: pairs[1][1] not in find_reachable(w)],
        ),
        (
            ":- use_module(library(lists)). "
            f'{prefix}never([X]) :- member(X, ["a", "b"]), X \\= "a".',
            [lambda w: not w["b"]],
        ),
    ]
    if rng.random() < 0.08:
        text = f"{table} S::implies(X, Y) :- {name}(X, Y, S)."
        return text, list(zip([0.2, 0.3, 0.4], implications, strict=True))
    if rng.random() < 0.15:
        first, weights = number, [rng.choice([0.02, 0.3, 1, 2.5]) for _ in range(rng.randint(1, 4))]
        sizes = [weights[min(max(size - first, 0), len(weights) - 1)] for size in range(6)]
        return f"labels_per_row({first}, {weights}).", [
            (1 - weight / 2.5, lambda w, size=size: sum(w.values()) != size)
            for size, weight in enumerate(sizes)
        ]
    text, tests = rng.choice(choices)
    return text, [(strength, test) for test in tests]


def sample_program(seed):
    rng = random.Random(seed)
    probabilities = {label: rng.randint(5, 95) / 100 for label in LABELS}
    parts = [sample_statement(rng, number) for number in range(rng.randint(1, 4))]
    lines = [text for text, _ in parts] + [
        f'{p}::label("{name}").' for name, p in probabilities.items()
    ]
    return (
        "\n".join([*lines, PRELUDE]),
        probabilities,
        [rule for _, rules in parts for rule in rules],
    )


def enumerate_marginals(probabilities, rules):
    totals, total = dict.fromkeys(probabilities, 0.0), 0.0
    for values in itertools.product([False, True], repeat=len(probabilities)):
        world = dict(zip(probabilities, values, strict=True))
        weight = math.prod(p if world[label] else 1 - p for label, p in probabilities.items())
        weight *= math.prod(
            1 - strength for strength, is_satisfied in rules if not is_satisfied(world)
        )
        total += weight
        for label in probabilities:
            totals[label] += weight * world[label]
    return {label: mass / total for label, mass in totals.items()} if total else None


@pytest.mark.parametrize("seed", range(80))
def test_random_programs_agree_with_enumeration_and_stock_problog(seed):
    text, probabilities, ground_rules = sample_program(seed)
    expected, rules = enumerate_marginals(probabilities, ground_rules), el.parse_rules(text)
    if expected is None:
        with pytest.raises(el.EntailError, match=r"line \d"):
            el.compile(rules)
    else:
        assert correct_example_row(rules) == pytest.approx(expected, abs=1e-9)
        assert compute_stock_marginals(text) == pytest.approx(expected, abs=1e-9)
        assert el.parse_rules(rules.text()) == rules


TOKENS = [*"()[]|,.;:\"'%\\+-_=<>X0 \n\0é", ":-", "::", "\\+", "no(", "[]", "/*", "1e999", "label"]


def mutate_text(text, rng):
    end = text.find("% Prelude") if rng.random() < 0.8 else len(text)
    for _ in range(rng.randint(1, 3)):
        position, other = rng.randrange(end), rng.randrange(end)
        insertion = rng.choice(["", rng.choice(TOKENS), text[other : other + rng.randint(1, 30)]])
        text = text[:position] + insertion + text[position + rng.choice([0, 1, 1, 3, 12]) :]
    return text


@pytest.mark.filterwarnings("ignore::entail_logic.EntailWarning")
@pytest.mark.parametrize("seed", range(10))
def test_a_mutated_file_gives_rules_or_an_error(seed, toy_text):
    rng = random.Random(seed)
    for _ in range(40):
        original = rng.choice([toy_text, *FIXTURE_TEXTS, sample_program(rng.random())[0]])
        rules = None
        with suppress(el.EntailError):
            rules = el.parse_rules(mutate_text(original, rng))
        if rules is not None:
            assert Counter(el.parse_rules(rules.text()).relations) == Counter(rules.relations)


def test_json_fast_path_agrees_with_problog_parser():
    rng, fast_path_count = random.Random(0), 0
    numbers = ["1", "-2", "0.5", "1e-05", "-1.5e+20", "1e5", "007", "1.", "-0.0", "+1", "1-2", "e"]
    atoms = [
        *numbers,
        '"a"',
        '""',
        '"a, [b]"',
        '"%"',
        '"\t"',
        '"é\\u0041"',
        '"\\u005cu0022"',
        "a",
        "- 1",
    ]
    for _ in range(1500):
        lists = [f"[{', '.join(rng.sample(atoms, rng.randint(0, 2)))}]" for _ in range(6)]
        lists += [f"[{','.join(rng.sample(atoms + lists, 2))}]" for _ in range(3)]
        arguments = rng.choice([",", ", ", " "]).join(rng.sample(atoms + lists, rng.randint(0, 3)))
        name = rng.choice(["implies", "is", "not", "mod", "is_a", "e"])
        text = f"{rng.choice(['', '', f'{rng.choice(numbers)}::'])}{name}({arguments})"
        if fast_result := parser._parse_json_fact(f"{text}."):
            fast_path_count += 1
            assert repr(fast_result) == repr(
                parser._split_clause(parser._parse_term(f"{text}."))
            ), text
    assert fast_path_count > 50
