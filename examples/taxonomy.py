"""Add a taxonomy and a rule of your own to a model's scores, and see why a score moved."""

from pathlib import Path

import entail_logic as el

DATA = Path(__file__).parent / "data"

scores = el.load_probabilities(DATA / "scores.csv")
taxonomy = el.load_rules(DATA / "taxonomy.tsv")
rules = taxonomy + el.exactly_one(["indoor", "outdoor"])
print(el.check(rules, Y=el.load_dataset(DATA / "tags.csv").Y), end="\n\n")

# With no labels to fit on, move each row as little as the rules allow.
for name, table in {"before": scores, "after": el.reconcile(scores, rules)}.items():
    violations = sum((table[child] > table[parent]).sum() for child, parent in taxonomy.entailments)
    print(f"Scores above that of an ancestor, {name}: {violations}")

print(f"\n{el.explain(taxonomy, scores, 'river', row=2)}\n")

# A model need not predict every term: without "water", a river is still outdoor.
print(taxonomy.resolved(["river", "outdoor"]))
