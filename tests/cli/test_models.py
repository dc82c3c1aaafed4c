"""fit, predict, evaluate, rules and refit."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import entail_logic as el

PHOTOS = pd.read_csv(Path(__file__).parents[2] / "examples/data/photos.csv", dtype={"id": str})
FEATURES, LABELS = list(PHOTOS.columns[1:9]), ["water", "river", "sea"]
X, Y = PHOTOS[FEATURES][:200], PHOTOS[LABELS][:200]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTOS[["id", *FEATURES, *LABELS]][:200].to_csv("train.csv", index=False)
    PHOTOS[[*FEATURES[::-1], "id"]][200:].to_csv("new.csv", index=False)


@pytest.fixture
def run(cli):
    def run(command):
        result = cli(*command.split())
        assert result.code == 0, result.err
        assert "Warning" not in result.err
        return result.out

    return run


def parse_table(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str}, index_col=0)


def test_fit_and_predict_give_the_numbers_of_the_library(run):
    run("fit train.csv --seed 3 --threads 1 -o m.model")
    model, new = el.EntailClassifier(random_state=3).fit(X, Y), PHOTOS[FEATURES][200:]
    actual = parse_table(run("predict m.model new.csv"))
    assert (list(actual), actual.index[0]) == (LABELS, "201")
    assert actual.to_numpy() == pytest.approx(model.predict_proba(new))
    assert (parse_table(run("predict m.model new.csv --decisions")) == model.predict(new)).all(
        axis=None
    )
    command = [sys.executable, "-X", "importtime", "-m", "entail_logic", "predict", "m.model"]
    imports = subprocess.run([*command, "new.csv"], capture_output=True, text=True, check=True)
    assert "sklearn" not in imports.stderr


def test_given_labels_for_some_rows(run):
    run("fit train.csv --estimator logistic --threads 1 -o m.model")
    Path("given.csv").write_text("id,sea,water\n205,1,\n203,,0\n")
    plain, actual = (
        parse_table(run(f"predict m.model new.csv {g}")) for g in ("", "--given given.csv")
    )
    assert actual.loc["205", ["water", "sea"]].tolist() == pytest.approx([1, 1])
    assert actual.loc["203"].tolist() == pytest.approx([0, 0, 0])
    assert actual.drop(["203", "205"]).to_numpy() == pytest.approx(plain.drop(["203", "205"]))


def test_another_decision_target_needs_the_data_or_kept_rows(run, cli):
    fit = "fit train.csv --estimator logistic --threads 1"
    run(f"{fit} --precision 0.95 -o precise.model")
    run(f"{fit} --keep-rows -o rows.model")
    run(f"{fit} -o plain.model")
    assert (
        "training data"
        in cli(*["refit", "plain.model", "--precision", "0.95", "-o", "x.model"]).err
    )
    run("refit plain.model train.csv --precision 0.95 -o a.model")
    run("refit rows.model --precision 0.95 -o b.model")
    plain, expected, a, b = (
        parse_table(run(f"predict {name}.model new.csv --decisions")).to_numpy()
        for name in ("plain", "precise", "a", "b")
    )
    assert expected.sum() < plain.sum()
    assert min((a == expected).mean(), (b == expected).mean()) > 0.99


def test_credal_fit_and_predict(run):
    run("fit train.csv --credal --s 2 --idm local -o c.model")
    model, new = el.NaiveCredalClassifier(s=2, idm="local").fit(X, Y), PHOTOS[FEATURES][200:]
    actual = parse_table(run("predict c.model new.csv")).to_numpy()
    assert -1 in actual
    assert (actual == model.predict_credal(new)).all()
    assert (parse_table(run("predict c.model new.csv --most-probable")) == model.predict(new)).all(
        axis=None
    )


@pytest.mark.parametrize("choice", ["--estimator logistic", "--estimator boosting", "--credal"])
@pytest.mark.parametrize("name", ["gaps.csv", "sparse.arff"])
def test_missing_nominal_and_sparse_features(run, choice, name):
    Path("gaps.csv").write_text("size,colour,a,b\n" + "1.5,red,1,0\n,blue,0,1\n" * 30)
    attributes = "".join(f"@attribute w{number} numeric\n" for number in range(8))
    Path("sparse.arff").write_text(
        f"@relation 'x: -C 2'\n@attribute a {{0,1}}\n@attribute b {{0,1}}\n{attributes}@data\n"
        + "{0 1,2 1}\n{1 1,5 2}\n" * 30
    )
    method = "" if choice == "--credal" else "--method paper --threads 1"
    run(f"fit {name} {choice} {method} -o m.model")
    actual = pd.read_csv(io.StringIO(run(f"predict m.model {name} --most-probable")))
    assert actual[:2].to_dict("list") == {"a": [1, 0], "b": [0, 1]}


def test_rules_are_exported_edited_and_replaced(run, cli):
    run("fit train.csv --estimator logistic --threads 1 -o m.model")
    run("rules m.model -o m.pl")
    Path("m.pl").write_text('never(["river"]).\n' + Path("m.pl").read_text())
    assert cli("refit", "m.model", "--rules", "m.pl", "-o", "m.model").err.count("follow") == 1
    assert parse_table(run("predict m.model new.csv"))["river"].max() == 0


def test_evaluate_credal(run):
    printed = run("evaluate train.csv --credal --folds 3 --plot plot.png -o labels.csv")
    expected = el.evaluate_credal(X, Y, folds=3)
    assert printed.strip() == str(expected).strip()
    assert np.allclose(
        pd.read_csv("labels.csv", index_col="label"), expected.per_label, equal_nan=True
    )
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_features_and_probabilities(run):
    P = 0.3 * Y + 0.7 * np.random.default_rng(0).random(Y.shape)
    P.to_csv("scores.csv", index=False)
    printed = run("evaluate train.csv --probabilities scores.csv --folds 2 --threads 1")
    assert printed.strip() == str(el.evaluate(Y=Y, probabilities=P, folds=2)).strip()
    per_label = parse_table(
        run("evaluate train.csv --estimator logistic --folds 2 --threads 1 -o -")
    )
    assert sorted(per_label.index) == sorted(LABELS)


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("fit train.csv --s 2 -o m.model", 2, "needs --credal"),
        ("fit train.csv --credal --no-mine -o m.model", 2, "does not go with"),
        ("fit train.csv --method paper --precision 0.9 -o m.model", 2, "--method paper fits no"),
        ("fit train.csv --method paper --keep-rows -o m.model", 2, "Omit --keep-rows"),
        ("refit named.model -o m.model", 2, "Pass --rules, DATA, --metric or --precision"),
        ("fit train.csv -o train.csv", 1, "would change the input"),
        ("fit train.csv -o nowhere/m.model", 1, "Cannot write nowhere/m.model"),
        ("fit labels.csv -o m.model", 1, "no features"),
        ("evaluate train.csv --plot plot.png", 2, "needs --credal"),
        ("predict train.csv new.csv", 1, "not a saved model"),
        ("correct new.csv --rules named.model", 1, "is a saved model"),
        ("mine labels.csv -o rules.csv", 1, "suffix .pl"),
        ("predict named.model labels.csv", 1, 'lacks the feature "brightness"'),
        ("predict unnamed.model new.csv", 1, "unnamed features"),
    ],
)
def test_invalid_commands_are_refused(cli, command, code, message):
    Y.to_csv("labels.csv", index=False)
    el.save_model(el.NaiveCredalClassifier().fit(X, Y), "named.model")
    el.save_model(el.NaiveCredalClassifier().fit(X.to_numpy(), Y), "unnamed.model")
    result = cli(*command.split())
    assert (result.code, message in result.err) == (code, True), result.err
    assert not Path("m.model").exists()


def test_refit_keeps_the_target_of_the_rule_file_or_else_of_the_model(run):
    fit = "fit train.csv --estimator logistic --threads 1 --keep-rows"
    run(f"{fit} --precision 0.95 -o precise.model")
    run(f"{fit} --metric macro_f1 -o macro.model")
    run("rules precise.model -o precise.pl")
    Path("user.pl").write_text('implies("sea", "water").\n')
    for arguments, expected in [
        ("precise.model train.csv", ("f1", 0.95)),
        ("precise.model --rules user.pl", ("f1", 0.95)),
        ("macro.model --rules precise.pl", ("f1", 0.95)),
        ("macro.model --rules precise.pl --metric f1", ("f1", None)),
    ]:
        run(f"refit {arguments} -o out.model")
        assert el.load_model("out.model").rules_.weights.decision_target == expected


def test_predict_names_its_method(run, cli):
    run("fit train.csv --estimator logistic --threads 1 -o m.model")
    assert cli("predict", "m.model", "new.csv").err.count("Method: ") == 1


def test_export_writes_the_requested_opset(run):
    onnx = pytest.importorskip("onnx")
    Path("user.pl").write_text('implies("sea", "water").\n')
    run("export user.pl --labels sea,water --opset 19 -o rules.onnx")
    assert onnx.load("rules.onnx").opset_import[0].version == 19
