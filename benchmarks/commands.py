"""Every command and public call, on a small input, a typical one, and ten times each dimension.

python -m benchmarks.commands [NAME...]

A NAME is a prefix of a command or call, such as `audit` or `el.audit`.
"""

import os
import sys
import time
import warnings
from contextlib import chdir
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import entail_logic as el
from benchmarks.files import measure_cost
from benchmarks.rule_sets import print_table

FEATURE_COUNT, FAMILY_SIZE = 20, 10


class Size(NamedTuple):
    row_count: int
    label_count: int
    user_rule_count: int


SIZES = {
    "small": Size(200, 10, 5),
    "typical": Size(2_000, 50, 20),
    "10 x rows": Size(20_000, 50, 20),
    "10 x labels": Size(2_000, 500, 20),
    "10 x rules": Size(2_000, 50, 200),
}
COMMANDS = {
    "mine": "mine tags.csv --rules user.pl -o mined.pl",
    "mine --probabilities": "mine tags.csv --probabilities scores.csv --rules user.pl -o refit.pl",
    "check": "check rules.pl --data tags.csv",
    "correct": "correct scores.csv --rules rules.pl -o out.csv",
    "correct --given": "correct scores.csv --rules rules.pl --given given.csv -o out.csv",
    "correct --decisions": "correct scores.csv --rules fitted.pl --decisions -o out.csv",
    "correct, top 5 in long form": "correct long.csv --rules user.pl -o out.csv",
    "correct, JSON lists": "correct lists.jsonl --rules rules.pl -o out.jsonl",
    "reconcile": "reconcile scores.csv --rules rules.pl -o out.csv",
    "reconcile, top 5 in long form": "reconcile long.csv --rules rules.pl -o out.csv",
    "export": "export fitted.pl -o out.onnx",
    "correct --lower": "correct --lower scores.csv --upper high.csv --rules rules.pl -o out.csv",
    "explain": "explain scores.csv --rules rules.pl --row 1 --label tag1",
    "fit": "fit data.csv --estimator logistic --rules user.pl -o a.model",
    "predict": "predict a.model data.csv -o out.csv",
    "rules": "rules a.model -o extracted.pl",
    "refit": "refit a.model --rules extracted.pl -o b.model",
    "fit --credal": "fit data.csv --credal -o c.model",
    "evaluate": "evaluate tags.csv --probabilities scores.csv --rules user.pl --folds 2",
    "audit": "audit tags.csv --probabilities scores.csv --rules user.pl -o out.csv",
    "report": "report tags.csv --probabilities scores.csv --rules rules.pl -o out.html",
}


def write_inputs(size):
    """Write the input files into the working directory, and return X, Y and P.

    Labels come in families: a parent, and at most one of its children. The user's rules are soft.
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size.row_count, FEATURE_COUNT))
    signal = X @ rng.normal(size=(FEATURE_COUNT, size.label_count)) / 2
    utilities = (signal + rng.gumbel(size=signal.shape)).reshape(size.row_count, -1, FAMILY_SIZE)
    is_true = utilities == utilities.max(axis=2, keepdims=True)
    is_true[:, :, 0] = ~is_true[:, :, 0]
    names = [f"tag{index}" for index in range(size.label_count)]
    Y = pd.DataFrame(is_true.reshape(size.row_count, -1).astype(int), columns=names)
    P = expit(3 * Y - 2.5 + 1.5 * rng.normal(size=Y.shape)).round(4)
    user_rules = el.Rules()
    for family in rng.integers(size.label_count // FAMILY_SIZE, size=size.user_rule_count):
        children = 1 + rng.choice(FAMILY_SIZE - 1, 3, replace=False)
        members = FAMILY_SIZE * family + np.append(0, children)
        user_rules += el.at_least_one([names[member] for member in members], strength=0.1)
    user_rules.save("user.pl")
    el.mine(Y, rules=user_rules).save("rules.pl")
    long_form = P.rename_axis(index="id", columns="label").stack().rename("score")
    is_in_top_five = P.rank(axis=1, ascending=False).stack().to_numpy() <= 5
    tables = {
        "tags": Y,
        "scores": P,
        "high": (P + 0.02).clip(upper=1),
        "data": pd.DataFrame(X).add_prefix("x").join(Y),
        "long": long_form[is_in_top_five].reset_index(),
        "given": select_given_labels(Y),
    }
    for name, frame in tables.items():
        el.write_table(frame, f"{name}.csv")
    lists = pd.DataFrame({"labels": [names] * size.row_count, "scores": P.to_numpy().tolist()})
    el.write_table(lists, "lists.jsonl")
    el.Corrector(user_rules).fit(P, Y).rules_.save("fitted.pl")
    return X, Y, P


def select_given_labels(Y):
    """Keep one label of each row, and replace the others with NaN."""
    return Y.where(np.arange(len(Y))[:, None] % Y.shape[1] == np.arange(Y.shape[1]))


def create_library_calls(X, Y, P):
    rules = el.load_rules("rules.pl")
    circuit, fitted, given = el.compile(rules), el.compile("fitted.pl"), select_given_labels(Y)
    top_scores = el.load_probabilities("long.csv")
    model, credal = el.EntailClassifier(LogisticRegression(), "user.pl"), el.NaiveCredalClassifier()
    return {
        "el.load_dataset": lambda: el.load_dataset("data.csv"),
        "el.load_probabilities": lambda: el.load_probabilities("scores.csv"),
        "el.load_probabilities, long form": lambda: el.load_probabilities("long.csv"),
        "el.load_probabilities, JSON lists": lambda: el.load_probabilities("lists.jsonl"),
        "el.mine": lambda: el.mine(Y, rules=el.load_rules("user.pl")),
        "el.load_rules": lambda: el.load_rules("rules.pl"),
        "el.compile": lambda: el.compile(rules, cache=False),
        "circuit.correct": lambda: circuit.correct(P),
        "circuit.correct, given": lambda: circuit.correct(P, given=given),
        "circuit.correct, top 5": lambda: circuit.correct(top_scores),
        "circuit.decide": lambda: fitted.decide(P),
        "el.reconcile": lambda: el.reconcile(P, rules),
        "el.reconcile, top 5": lambda: el.reconcile(top_scores, rules),
        "circuit.most_probable": lambda: circuit.most_probable(P),
        "circuit.log_probability": lambda: circuit.log_probability(P),
        "circuit.correct_intervals": lambda: circuit.correct_intervals(0.98 * P, P),
        "el.correct_file": lambda: el.correct_file(circuit, "scores.csv", "out.csv"),
        "el.reconcile_file": lambda: el.reconcile_file(rules, "scores.csv", "out.csv"),
        "el.export_onnx": lambda: el.export_onnx("fitted.pl", "api.onnx"),
        "el.check": lambda: el.check("rules.pl", Y=Y),
        "el.explain": lambda: el.explain(rules, P, "tag1", row=1),
        "Corrector.fit": lambda: el.Corrector("user.pl").fit(P, Y),
        "EntailClassifier.fit": lambda: model.fit(X, Y),
        "EntailClassifier.predict": lambda: model.predict(X),
        "el.save_model": lambda: el.save_model(model, "api.model"),
        "el.load_model": lambda: el.load_model("api.model"),
        "NaiveCredalClassifier.fit": lambda: credal.fit(X, Y),
        "NaiveCredalClassifier.predict_credal": lambda: credal.predict_credal(X),
        "el.evaluate": lambda: el.evaluate(Y=Y, probabilities=P, rules="user.pl", folds=2),
        "el.audit": lambda: el.audit(Y, rules="user.pl", probabilities=P),
        "el.report": lambda: el.report(rules, Y, P).save("api.html"),
    }


def measure_jobs(size, is_selected):
    """Return the seconds of each command and call. Each starts with an empty circuit cache."""
    seconds = {}
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["ENTAIL_LOGIC_CACHE"] = f"{directory}/cache"
        jobs = create_library_calls(*write_inputs(size))
        for name, arguments in COMMANDS.items():
            jobs[name] = partial(
                measure_cost, sys.executable, "-m", "entail_logic", *arguments.split()
            )
        for name in filter(is_selected, jobs):
            os.environ["ENTAIL_LOGIC_CACHE"] = f"{directory}/cache of {name}"
            start = time.perf_counter()
            jobs[name]()
            seconds[name] = time.perf_counter() - start
            print(size, name, f"{seconds[name]:.2f}", file=sys.stderr)
    return seconds


def main(*prefixes):
    warnings.simplefilter("ignore", el.EntailWarning)

    def is_selected(name):
        return not prefixes or name.startswith(prefixes)

    # Warm up the imports and the kernels of this process.
    measure_jobs(SIZES["small"], lambda name: is_selected(name) and name not in COMMANDS)
    seconds = pd.DataFrame({name: measure_jobs(size, is_selected) for name, size in SIZES.items()})
    rows = ((f"`{name}`", [f"{cell:.3f}" for cell in row]) for name, row in seconds.iterrows())
    print_table(["seconds", *SIZES], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
