"""An offline demo: the default method on handwritten digits, then the paper's toy example."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from entail_logic.analysis import metrics
from entail_logic.analysis.evaluate import suppress_fit_messages
from entail_logic.estimators.base_models import predict_models
from entail_logic.estimators.classifier import EntailClassifier
from entail_logic.fit.mine import mine
from entail_logic.inference.circuit import compile
from entail_logic.rules.ruleset import Rules
from entail_logic.tables.writer import write_table
from entail_logic.utils.errors import EntailError

_DIGITS_BY_LABEL = {
    "even": (0, 2, 4, 6, 8),
    "odd": (1, 3, 5, 7, 9),
    "prime": (2, 3, 5, 7),
    "over four": (5, 6, 7, 8, 9),
    "square": (0, 1, 4, 9),
    "has a loop": (0, 6, 8, 9),
    "three": (3,),
    "eight": (8,),
    "nine": (9,),
}
_TRAINING_ROW_COUNT = 600
_VISIBLE_PIXEL_COUNT = 32
_MAX_PRINTED_RULES = 6  # hard rules, and as many soft rules

# Tables 1 and 2 of the paper.
_TOY_ROWS = ("ABC", "ABCD", "E", "BCE", "ABC", "BCDF", "CDE", "F", "C", "F")
_TOY_LABEL_SCORES = (0.4, 0.25, 0.2, 0.6, 0.85, 0.3)
_TOY_LEAK_SCORES = (0.35, 0.01, 0.3)


def run_demo(output_directory: Path) -> Iterator[str]:
    """Yield the demo's paragraphs as they are computed, and write its two example files."""
    pixels, digits = load_digits(return_X_y=True)
    Y = pd.DataFrame({label: np.isin(digits, values) for label, values in _DIGITS_BY_LABEL.items()})
    X_train, X_test, Y_train, Y_test = train_test_split(
        pixels[:, :_VISIBLE_PIXEL_COUNT], Y, train_size=_TRAINING_ROW_COUNT, random_state=0
    )
    yield (
        f"1. Tagging handwritten digits from their top halves\n\nA random forest for each of "
        f"{Y.shape[1]} labels learns from {len(Y_train)} images. Rules are mined from the same\n"
        "rows, and their weights are fitted on the forests' out-of-bag probabilities."
    )
    with suppress_fit_messages(show_warnings=True):
        model = EntailClassifier(random_state=0).fit(X_train, Y_train)
    probabilities = predict_models(model.estimators_, X_test)
    yield _format_rules(model.rules_)
    yield _format_metrics(model, probabilities, Y_test)
    yield _run_toy_example()
    yield _write_files(model.rules_, probabilities, output_directory)


def _format_rules(rules: Rules) -> str:
    by_strength = sorted(rules.relations, key=lambda rule: -rule.strength)
    groups = {
        "Hard rules": [rule for rule in by_strength if rule.hard],
        "Soft rules, with their fitted strengths": [rule for rule in by_strength if not rule.hard],
    }
    lines = []
    for heading, group in groups.items():
        lines += [f"{heading}:", *(f"  {rule}." for rule in group[:_MAX_PRINTED_RULES])]
        if len(group) > _MAX_PRINTED_RULES:
            lines.append(f"  and {len(group) - _MAX_PRINTED_RULES} more")
    return "\n".join(lines)


def _format_metrics(model: EntailClassifier, probabilities: pd.DataFrame, Y: pd.DataFrame) -> str:
    predictions = {
        "before": (probabilities, probabilities > 0.5),
        "after": (
            model.circuit_.correct(probabilities),
            model.circuit_.most_probable(probabilities),
        ),
    }
    table = {}
    for name, (scores, decisions) in predictions.items():
        scores, decisions = scores[Y.columns], decisions[Y.columns]
        table[name] = {
            "mean average precision": f"{metrics.mean_average_precision(Y, scores):.3f}",
            "log loss": f"{metrics.log_loss(Y, scores):.3f}",
            "every label right": f"{metrics.subset_accuracy(Y, decisions):.1%}",
            "a hard rule broken": f"{metrics.violation_rate(decisions, model.rules_):.1%}",
        }
    return f"On {len(Y):,} other images:\n{pd.DataFrame(table).to_string(col_space=8)}"


def _run_toy_example() -> str:
    with suppress_fit_messages(show_warnings=True):
        rules = mine(list(map(set, _TOY_ROWS)), method="paper")
    before = np.array(_TOY_LABEL_SCORES + _TOY_LEAK_SCORES)
    table = pd.DataFrame([before, compile(rules).correct(before)], ["before", "after"])
    table = table.iloc[:, : len(rules.labels)].set_axis(rules.labels, axis=1)
    rule_lines = "".join(f"  {rule}.\n" for rule in rules.relations)
    return (
        "2. The paper's toy example\n\nIts unfitted method finds these rules in ten rows, and "
        f"corrects one row with them:\n{rule_lines}\n"
        f"{table.to_string(float_format='{:.3f}'.format)}"
    )


def _write_files(rules: Rules, probabilities: pd.DataFrame, directory: Path) -> str:
    rules_path, scores_path = directory / "rules.pl", directory / "probabilities.csv"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EntailError(
            f"Cannot create the directory {directory}: {error.strerror}. Choose another output=."
        ) from error
    # The demo is deterministic, so overwriting a file could only discard the user's edits.
    existing_names = [path.name for path in (rules_path, scores_path) if path.exists()]
    if rules_path.name not in existing_names:
        rules.save(rules_path)
    if scores_path.name not in existing_names:
        write_table(probabilities, scores_path)
    note = f" Left as found: {' and '.join(existing_names)}." if existing_names else ""
    output_path = directory / "corrected.csv"
    return (
        f"3. Your turn\n\nThe digits' rules are in {rules_path}.{note}\nEdit them, then run:\n"
        f"  {_format_command('check', rules_path)}\n"
        f"  {_format_command('correct', scores_path, '--rules', rules_path, '-o', output_path)}"
    )


def _format_command(*arguments: object) -> str:
    words = ["entail-logic", *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
