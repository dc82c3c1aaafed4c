"""Exported files, as onnxruntime runs them, against the circuit."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import entail_logic as el
from tests.torch_layer.cases import (
    create_large_tree,
    create_rules,
    fit_real_scores,
    fit_with_user_rules,
)
from tests.worlds import make_random_rows


def run_model(path, scores):
    return onnxruntime.InferenceSession(path).run(None, {"scores": scores.astype(np.float32)})


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_outputs_match_the_circuit(seed, leaks, tmp_path):
    rules, rng = create_rules(seed)
    path = tmp_path / "rules.onnx"
    columns = el.export_onnx(rules, path, decisions=True, leaks=leaks)
    onnx.checker.check_model(path, full_check=True)
    circuit, label_count = el.compile(rules), len(rules.labels)
    assert columns == (circuit.labels + circuit.leaks if leaks else circuit.labels)
    scores = make_random_rows(rng, 20, len(columns)).astype(np.float32)
    expected = circuit.correct(scores)[:, :label_count]
    assert_allclose(run_model(path, scores)[0], expected, rtol=0, atol=1e-7)
    scores = make_random_rows(rng, 20, len(columns), extreme=0).astype(np.float32)  # with no ties
    assert_array_equal(run_model(path, scores)[1], circuit.decide(scores))
    for row_count in (0, 1):
        assert run_model(path, scores[:row_count])[0].shape == (row_count, label_count)


def test_thousands_of_labels_stay_in_range(tmp_path):
    rules, labels = create_large_tree()
    with pytest.warns(el.EntailWarning, match="no weights"):
        el.export_onnx(rules, tmp_path / "tree.onnx", labels)
    scores = make_random_rows(np.random.default_rng(0), 5, len(labels)).astype(np.float32)
    scores[0], scores[1] = 0, 1
    (corrected,) = run_model(tmp_path / "tree.onnx", scores)
    assert_allclose(corrected, el.compile(rules, labels).correct(scores), rtol=0, atol=1e-6)


def test_a_default_fit_of_real_scores(tmp_path):
    rules, logits = fit_real_scores("imclef07a-network")
    el.export_onnx(rules, tmp_path / "fit.onnx", decisions=True)
    circuit, scores = el.compile(rules), expit(logits).astype(np.float32)
    corrected, decisions = run_model(tmp_path / "fit.onnx", scores)
    assert_allclose(corrected, circuit.correct(scores), rtol=0, atol=1e-7)
    assert_array_equal(decisions, circuit.decide(scores))


def test_the_command_stores_the_names_in_the_order_given(cli, tmp_path):
    rules, path = tmp_path / "rules.pl", tmp_path / "rules.onnx"
    el.implies("chat", "bête").save(rules)
    result = cli("export", rules, "--labels", "bête,other,chat", "-o", path)
    assert (result.code, result.out) == (0, "")
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["bête", "other", "chat"]
    assert_allclose(run_model(path, np.full((1, 3), 0.5)), [[[2 / 3, 1 / 2, 1 / 3]]], rtol=1e-6)


def test_the_command_refuses_and_writes_nothing(cli, tmp_path):
    rules = tmp_path / "rules.pl"
    create_rules(1)[0]._replace_weights(mixture_weight=0.0).save(rules)
    text = rules.read_text("utf-8")
    for output, message in [(tmp_path / "rules.onnx", "Serve them with"), (rules, "the input")]:
        result = cli("export", rules, "-o", output)
        assert result.code == 1 and message in result.err
    assert list(tmp_path.iterdir()) == [rules] and rules.read_text("utf-8") == text


def test_user_soft_rules_and_any_hard_rule_act_after_a_fit(tmp_path):
    fitted, rules = fit_with_user_rules()
    el.export_onnx(rules, tmp_path / "rules.onnx", decisions=True)
    scores = np.random.default_rng(1).uniform(0.3, 1, (50, 6)).astype(np.float32)
    corrected, decisions = run_model(tmp_path / "rules.onnx", scores)
    assert_allclose(corrected, el.compile(rules).correct(scores), rtol=0, atol=1e-7)
    assert_array_equal(decisions, el.compile(rules).decide(scores))
    assert np.abs(corrected - el.compile(fitted).correct(scores)).max() > 0.1
    assert not decisions[:, :2].all(axis=1).any()


@pytest.mark.parametrize("seed", [0, 1])
def test_a_row_with_an_invalid_score_gives_nan_and_minus_one(seed, tmp_path):
    rules, rng = create_rules(seed)
    columns = el.export_onnx(rules, tmp_path / "rules.onnx", decisions=True, leaks=True)
    scores = rng.random((6, len(columns))).astype(np.float32)
    scores[:4, -1] = np.nan, 2.5, -0.1, np.inf
    scores[4, :2] = 0, 1
    corrected, decisions = run_model(tmp_path / "rules.onnx", scores)
    assert np.isnan(corrected[:4]).all() and (decisions[:4] == -1).all()
    assert_array_equal(decisions[4:], el.compile(rules).decide(scores[4:]))
    assert np.isfinite(corrected[4:]).all()


@pytest.mark.parametrize("opset", [17, 18, 21, 23])
def test_the_model_composes_with_another_of_the_same_opset(opset, tmp_path):
    rules, rng = create_rules(1)
    label_count = len(el.export_onnx(rules, tmp_path / "rules.onnx", opset=opset))
    model = onnx.load(tmp_path / "rules.onnx")
    network = onnx.parser.parse_model(
        f"""<ir_version: {model.ir_version}, opset_import: ["": {opset}]>
        network (float[rows, {label_count}] logits) => (float[rows, {label_count}] v0) {{
            v0 = Sigmoid(logits)
        }}"""
    )
    merged = onnx.compose.merge_models(network, model, [("v0", "scores")])
    logits = rng.normal(size=(5, label_count)).astype(np.float32)
    session = onnxruntime.InferenceSession(merged.SerializeToString())
    (corrected,) = session.run(None, {"logits": logits})
    assert_allclose(corrected, el.compile(rules).correct(expit(logits)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("opset", [16, 1000, "18"])
def test_an_unsupported_opset_is_refused(opset, tmp_path):
    with pytest.raises(el.EntailError, match="opset= must be an integer from 17 to"):
        el.export_onnx(el.implies("cat", "pet"), tmp_path / "rules.onnx", opset=opset)
