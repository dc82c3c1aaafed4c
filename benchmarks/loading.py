"""How long rule files take to load: python -m benchmarks.loading

Each load runs in a new process, imports included, beside stock ProbLog finding the same
relations. The fitted file and the ontology are made up, at the size of real ones.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import entail_logic as el
from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.weights.model import Adjustment, Calibration, RelatedScoreSum, ScoreTerm

LOAD_RULES = """
import sys, entail_logic as el
print(sorted({rule.labels for rule in el.load_rules(sys.argv[1]).relations}))
"""
STOCK = """
import sys
from problog.engine import DefaultEngine
from problog.logic import Term
from problog.program import PrologFile
engine = DefaultEngine()
found = engine.query(engine.prepare(PrologFile(sys.argv[1])), Term("implies", None, None))
print(sorted({tuple(str(name)[1:-1] for name in pair) for pair in found}))
"""


def time_program(program: str, path: Path) -> tuple[float, str]:
    """The better of two runs, and what it printed."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", program, path], text=True)
        times.append(time.perf_counter() - start)
    return min(times), output.strip()


def draw_tree(links: int, rng: random.Random) -> list[Link]:
    return [Link(f"T:{n}", f"T:{rng.randrange(n)}") for n in range(1, links + 1)]


def create_fitted_text(labels: int, rng: random.Random) -> str:
    """A hierarchy with 36 fitted numbers for each label."""
    rules = el.hierarchy([link[:2] for link in draw_tree(labels - 1, rng)])
    names = rules.labels

    def draw_number() -> float:
        return round(rng.gauss(0, 1), 4)

    def draw_adjustment() -> Adjustment:
        terms = tuple(
            ScoreTerm(name, draw_number(), draw_number()) for name in rng.sample(names, 10)
        )
        related = RelatedScoreSum(
            draw_number(), 0.01, tuple((name, 0.1) for name in rng.sample(names, 7))
        )
        return Adjustment(
            draw_number(), 0.001, (draw_number(), draw_number(), draw_number()), terms, related
        )

    rules = rules.resolved(names)._replace_weights(
        calibration={name: Calibration(draw_number(), draw_number()) for name in names},
        adjustments={name: draw_adjustment() for name in names},
    )
    return rules._mark_fitted().text()


def create_ontology_text(links: int, rng: random.Random) -> str:
    names = {f"T:{n}": f"The name of term {n}" for n in range(links + 1)}
    rules = el.Rules()._replace_clauses(hierarchy=Hierarchy(tuple(draw_tree(links, rng)), names))
    return rules.resolved(names)._mark_fitted().text()


def main() -> None:
    rng = random.Random(0)
    pairs = [f'("{child}", "{parent}").\n' for child, parent, _ in draw_tree(5_000, rng)]
    files = {
        "5,000 plain relations": "".join(f"implies{pair}" for pair in pairs),
        "a table of 5,000 rows and a rule over it": "".join(f"is_a{pair}" for pair in pairs)
        + "implies(X, Y) :- is_a(X, Y).\n",
        "a fitted file of 1,000 labels": create_fitted_text(1_000, rng),
        "an ontology of 23,000 links, with names": create_ontology_text(23_000, rng),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rules.pl")
        for name, text in files.items():
            path.write_text(text)
            (seconds, actual), (stock, expected) = (
                time_program(LOAD_RULES, path),
                time_program(STOCK, path),
            )
            if actual != expected:
                sys.exit(f"{name}: the relations differ from ProbLog's")
            print(
                f"{name}: {seconds:.2f} s; stock ProbLog {stock:.2f} s "
                f"({stock / seconds:.1f} times)"
            )


if __name__ == "__main__":
    main()
