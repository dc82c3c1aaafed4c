"""RuleLayer on every available device, with and without its kernel, against independent results."""

import copy
import io
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits

import entail_logic as el
from entail_logic.inference.export import get_circuit_stages
from entail_logic.logic.relations import Evidence
from entail_logic.torch import RuleLayer
from entail_logic.weights.ops import NUMPY_OPS
from tests.torch_layer.cases import (
    create_case,
    create_large_tree,
    create_rules,
    fit_real_scores,
    fit_with_user_rules,
)
from tests.worlds import enumerate_worlds, make_relation

NAN = float("nan")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["kernel", "tensors"])
def create_layer(request, device):
    return lambda *args, **kwargs: RuleLayer(*args, **kwargs, kernel=request.param).to(device)


class LayerCall(torch.nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, logits):
        return self.function(self.layer, logits)


def to_numpy(tensor):
    return None if tensor is None else tensor.numpy(force=True)


def assert_matches_circuit(layer, circuit, logits, given):
    scores, options = expit(to_numpy(logits)), {"given": to_numpy(given)}
    expected = circuit.correct(scores, **options)
    for inputs in (logits, logits.clone().requires_grad_()):
        assert_allclose(to_numpy(layer(inputs, given)), expected, rtol=0, atol=1e-9)
    assert_allclose(to_numpy(layer(logits.float(), given)), expected, rtol=0, atol=1e-5)
    most_probable = circuit.most_probable(scores, **options)
    assert_array_equal(to_numpy(layer.most_probable(logits, given)), most_probable)
    assert_array_equal(to_numpy(layer.decide(logits, given)), circuit.decide(scores, **options))


def enumerate_loss(rules, logits, known):
    transform = get_circuit_stages(el.compile(rules)).transform
    log_odds = transform.compute_circuit_inputs(NUMPY_OPS, expit(to_numpy(logits)))[1]
    likelihood, label_sets = 0, enumerate_worlds(el.Rules(rules.logic), expit(log_odds))[2]
    for labels, probabilities in label_sets.items():
        likelihood += probabilities * (to_numpy(known) != ~np.array(labels)).all(axis=1)
    return -np.log(likelihood)


@pytest.mark.parametrize("seed", range(24))
def test_results_match_the_circuit(seed, create_layer, device):
    rules, logits, known = create_case(seed, device=device)
    layer, circuit = create_layer(rules), el.compile(rules)
    for given in (None, known):
        assert_matches_circuit(layer, circuit, logits, given)
    assert (layer(logits, known) == known)[~known.isnan()].all()


def test_user_soft_rules_and_any_hard_rule_act_after_a_fit(create_layer, device):
    fitted, rules = fit_with_user_rules()
    logits = torch.tensor(np.random.default_rng(1).normal(1, 1, (30, 6)), device=device)
    known = torch.full_like(logits, NAN)
    known[::2, 3], known[1::3, 0] = 0, 1
    layer = create_layer(rules, trainable=True)
    for given in (None, known):
        assert_matches_circuit(layer, el.compile(rules), logits, given)
    assert (layer(logits) - create_layer(fitted)(logits)).abs().max() > 0.1
    assert not layer.decide(logits)[:, :2].all(dim=1).any()
    losses = layer.loss(logits, known, "none")
    assert_allclose(to_numpy(losses), enumerate_loss(rules, logits, known), rtol=0, atol=1e-8)
    reloaded = create_layer(el.parse_rules(layer.to_rules().text()))
    torch.testing.assert_close(reloaded(logits), layer(logits), rtol=0, atol=1e-5)


@pytest.mark.parametrize("unknown_fraction", [0, 0.5])
@pytest.mark.parametrize("seed", range(16))
def test_loss_matches_enumeration(seed, unknown_fraction, create_layer, device):
    rules, logits, known = create_case(seed, unknown_fraction=unknown_fraction, device=device)
    logits = logits.clamp(-5, 5)  # within the floor
    layer, expected = create_layer(rules), enumerate_loss(rules, logits, known)
    assert_allclose(to_numpy(layer.loss(logits, known, "none")), expected, rtol=0, atol=1e-8)
    assert layer.loss(logits, known).item() == pytest.approx(expected.mean())


def create_gradient_check(seed, create_layer, device):
    """Return a function of the parameters and the logits, and those inputs."""
    rules, logits, known = create_case(seed, row_count=3, device=device)
    complete = create_case(seed, row_count=3, unknown_fraction=0, device=device)[2]
    module = LayerCall(
        create_layer(rules, trainable=seed > 0),
        lambda layer, x: (layer(x), layer(x, known), layer.loss(x, known), layer.loss(x, complete)),
    )
    parameters = dict(module.named_parameters())

    def compute_outputs(logits, *values):
        replacements = dict(zip(parameters, values, strict=True))
        return torch.func.functional_call(module, replacements, logits)

    return compute_outputs, [x.detach().requires_grad_() for x in (logits, *parameters.values())]


@pytest.mark.parametrize("seed", range(8))
def test_gradients_by_logits_and_parameters(seed, create_layer, device):
    function, inputs = create_gradient_check(seed, create_layer, device)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_second_derivatives_by_logits_and_parameters(seed, create_layer, device):
    function, inputs = create_gradient_check(seed, create_layer, device)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


def test_the_hessian_of_the_loss_is_the_covariance_of_the_labels(create_layer, device):
    layer, logits = create_layer(el.implies("cat", "pet")), torch.zeros(2, device=device)
    compute_loss = partial(layer.loss, targets=torch.ones_like(logits))
    expected = torch.tensor([[2, 1], [1, 2]], device=device) / 9
    torch.testing.assert_close(torch.func.hessian(compute_loss)(logits), expected)
    torch.testing.assert_close(torch.autograd.functional.hessian(compute_loss, logits), expected)
    torch.testing.assert_close(torch.func.jacfwd(layer)(logits), expected)
    batch = torch.linspace(-2, 2, 6, device=device).reshape(3, 2)
    torch.testing.assert_close(torch.func.vmap(layer)(batch), layer(batch))


def test_without_rules_the_loss_is_cross_entropy(create_layer, device):
    logits = torch.tensor([[-100.0, 0.3, 100], [100, -2, 100]], device=device, requires_grad=True)
    targets = torch.tensor([[1, 0, 0], [1, 1, 0]], device=device)
    loss = create_layer(el.Rules(), list("abc")).loss(logits, targets, "sum")
    expected = binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, expected)))


@pytest.mark.parametrize("seed", range(4))
def test_a_logit_that_is_wrong_by_100_has_a_gradient(seed, create_layer, device):
    rules, _, targets = create_case(seed, unknown_fraction=0, device=device)
    logits = (100 - 200 * targets).float().requires_grad_()
    create_layer(rules).loss(logits, targets, "sum").backward()
    towards_targets = logits.grad * (1 - 2 * targets)
    assert (towards_targets > -1e-6).all()
    assert (towards_targets.amax(dim=1) > 0.4).all()


def test_thousands_of_labels_stay_in_range(create_layer, device):
    rules, labels = create_large_tree()
    layer, circuit = create_layer(rules, labels), el.compile(rules, labels)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, len(labels)))
    signs[0], signs[1] = 1, -1
    logits = torch.tensor(100 * signs, dtype=torch.float32, device=device, requires_grad=True)
    targets = layer.most_probable(-logits).float()
    partial_targets = targets.masked_fill(logits.flip(1) > 0, NAN)
    assert_allclose(to_numpy(layer(logits)), circuit.correct(expit(100 * signs)), rtol=0, atol=1e-6)
    losses = layer.loss(logits, targets), layer.loss(logits, partial_targets)
    assert losses[0] > losses[1] > 1000
    for result in (*losses, layer(logits).sum(), layer(logits, partial_targets).sum()):
        assert torch.autograd.grad(result, logits)[0].isfinite().all()


def test_targets_that_violate_a_mined_rule_use_the_nearest_valid_sets(create_layer, device):
    mined = replace(make_relation("implies", "cat", "pet"), evidence=Evidence(9))
    layer = create_layer(el.Rules._from_relations([mined], ("cat", "pet")))
    logits = torch.tensor([0.5, 1.0], dtype=torch.float64, device=device, requires_grad=True)
    targets = torch.tensor([1, 0], device=device)
    with pytest.warns(el.EntailWarning, match="mined hard rule"):
        layer.check(targets)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss, corrected = layer.loss(logits, targets), layer(logits, targets)
    has_warned = any(warning.category is el.EntailWarning for warning in caught)
    assert has_warned == (layer.kernel and device == "cpu")
    expected = torch.log1p(logits[1].exp() / (1 + logits.sum().exp()))  # of neither, or both
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, expected)))
    assert corrected.tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_invalid_input_is_refused():
    layer, logits = RuleLayer(el.implies("cat", "pet")), torch.zeros(2, 2)
    for call, message in [
        (lambda: layer(torch.zeros(4, 3)), r"shape \(4, 3\), but the rules have 2 labels"),
        (lambda: layer.loss(logits, torch.zeros(2)), "Give 1, 0 or NaN for each logit"),
        (lambda: layer.loss(logits, logits, "max"), "reduction"),
        (lambda: layer.loss(logits, logits + 0.9), "A label is 0.9"),
        (lambda: layer.loss(logits, logits - 100), "A label is -100"),
        (lambda: layer.loss(logits, torch.eye(2).flip(0)), r'Row 1.*"cat" = 1(?s:.*)implies'),
        (lambda: layer(logits, torch.eye(2)), "Row 0.*contradict"),
        (lambda: layer.estimate_biases(logits[:0]), "must have a row"),
        (lambda: RuleLayer(create_rules(1)[0]._replace_weights(mixture_weight=0.0)), "no circuit"),
        (lambda: RuleLayer(el.Rules()), "no labels"),
    ]:
        with pytest.raises(el.EntailError, match=message):
            call()


@pytest.mark.parametrize("target", [0.5, 0.9, -100])
def test_an_invalid_target_gives_nan_where_labels_are_not_validated(target, device):
    layer = RuleLayer(el.implies("cat", "pet"), kernel=device != "cpu")
    targets = torch.tensor([[0.0, target], [0, 1]], device=device)
    assert layer.loss(torch.zeros_like(targets), targets, "none").isnan().tolist() == [True, False]


@pytest.mark.parametrize("seed", [0, 1])
def test_nan_stays_in_its_row(seed, create_layer, device):
    rules, logits, targets = create_case(seed, row_count=2, unknown_fraction=0, device=device)
    layer = create_layer(rules)
    logits[0] = NAN
    assert layer.loss(logits, targets, "none").isnan().tolist() == [True, False]
    assert layer(logits).isnan().any(dim=1).tolist() == [True, False]


@pytest.mark.parametrize("seed", [0, 1])
def test_shapes_and_types(seed, create_layer, device):
    rules, logits, known = create_case(seed, row_count=6, device=device)
    layer, expected = create_layer(rules), RuleLayer(rules)(logits.cpu()).to(device)
    batches = logits.reshape(2, 3, -1).transpose(0, 1)
    torch.testing.assert_close(layer(batches), expected.reshape(2, 3, -1).transpose(0, 1))
    torch.testing.assert_close(layer(logits[0]), expected[0])
    assert layer.loss(batches, known.reshape(batches.shape), "none").shape == (3, 2)
    assert layer(logits[:0]).shape == layer.decide(logits[:0]).shape == logits[:0].shape
    linear = torch.nn.Linear(len(layer.labels), len(layer.labels), device=device)
    with torch.autocast(device, torch.bfloat16):
        half = linear(logits.float())
        results, loss = layer(half), layer.loss(half, known)
    assert (half.dtype, results.dtype, loss.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    torch.testing.assert_close(results, layer(half.float()))
    loss.backward()
    assert linear.weight.grad.isfinite().all()


@pytest.mark.parametrize("seed", range(6))
def test_a_device_without_float64(seed, monkeypatch):
    rules, logits, known = create_case(seed)
    layer = RuleLayer(rules, kernel=False)
    expected = layer(logits), layer(logits, known), layer.loss(logits, known)
    monkeypatch.setattr("entail_logic.torch.kernels._DEVICE_TYPES_WITHOUT_FLOAT64", {"cpu"})
    actual = layer(logits), layer(logits, known), layer.loss(logits, known)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_parameters_become_float32_on_a_device_without_float64(monkeypatch):
    model = torch.nn.Sequential(RuleLayer(create_rules(1)[0], trainable=True))
    assert {x.dtype for x in copy.deepcopy(model).to("meta").parameters()} == {torch.float64}
    monkeypatch.setattr("entail_logic.torch.kernels._DEVICE_TYPES_WITHOUT_FLOAT64", {"meta"})
    assert {x.dtype for x in model.to("meta").parameters()} == {torch.float32}


def test_no_query_leaves_the_device():
    """The meta device holds no numbers, so any read from it or mixing with the CPU would fail."""
    rules, logits, known = create_case(1, device="meta")
    layer = RuleLayer(rules, trainable=True).to("meta")
    logits.requires_grad_()
    (layer(logits, known).sum() + layer.loss(logits, known)).backward()
    assert logits.grad.is_meta and layer.scale.grad.is_meta and layer.decide(logits, known).is_meta


def test_trained_weights_survive_copies_and_a_rule_file(create_layer, device, tmp_path):
    rules, logits, targets = create_case(3, row_count=40, device=device)
    assert not any(parameter.requires_grad for parameter in create_layer(rules).parameters())
    layer = create_layer(rules, trainable=True)
    with torch.inference_mode():
        initial_loss = layer.loss(logits, targets)
        layer(logits)
    initial_state = copy.deepcopy(layer.state_dict())
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(10):
        optimizer.zero_grad()
        layer.loss(logits, targets).backward()
        optimizer.step()
    assert layer.loss(logits, targets) < initial_loss
    assert not any(torch.equal(initial_state[name], x) for name, x in layer.named_parameters())

    expected, loaded, buffer = layer(logits), create_layer(rules, trainable=True), io.BytesIO()
    loaded.load_state_dict(layer.state_dict())
    torch.save(layer, buffer)
    layer.to_rules().save(tmp_path / "trained.pl")
    copies = [loaded, copy.deepcopy(layer).to(torch.float32), create_layer(tmp_path / "trained.pl")]
    copies.append(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False))
    del layer
    for layer in copies:
        with torch.no_grad():
            torch.testing.assert_close(layer(logits), expected, rtol=0, atol=1e-5)
    assert not el.load_rules(tmp_path / "trained.pl")._is_edited_since_fit


def test_decisions_follow_a_trained_strength(create_layer, device):
    layer = create_layer(el.exclusive(["cat", "dog"], strength=0.1), trainable=True)
    logits = torch.tensor([2.0, 1.0], device=device)
    assert layer.decide(logits).tolist() == layer.most_probable(logits).tolist() == [1, 1]
    layer.strength_logit.data.fill_(3)
    assert layer.decide(logits).tolist() == layer.most_probable(logits).tolist() == [1, 0]


def test_a_trained_strength_with_no_line_in_the_file_is_refused():
    rules = el.parse_rules('pair("a", "b"). 0.5::implies(X, Y) :- pair(X, Y).')
    layer = RuleLayer(rules, trainable=True)
    assert el.parse_rules(layer.to_rules().text()).relations == rules.relations
    layer.strength_logit.data += 1
    with pytest.raises(el.EntailError, match="a clause gives this rule"):
        layer.to_rules()


def test_a_state_dict_of_other_labels_or_rules_is_refused():
    first, second = el.implies("a", "b", strength=0.6), el.implies("b", "c", strength=0.9)

    def create_model(rules, labels):
        return torch.nn.Sequential(RuleLayer(rules, list(labels), trainable=True))

    state = create_model(first + second, "abc").state_dict()
    state["0.bias"] += 1
    for model, message in [
        (create_model(first + second, "cba"), "same labels in the same order"),
        (create_model(second + first, "abc"), "other soft rules"),
    ]:
        with pytest.raises(el.EntailError, match=message):
            model.load_state_dict(state, strict=False)
        assert not model[0].bias.any()
    del state["0._extra_state"]  # as in a checkpoint of 0.2.0
    model = create_model(first + second, "abc")
    model.load_state_dict(state)
    assert model[0].bias.all()


def test_estimated_biases_reproduce_the_label_frequencies(device):
    rules, labels = create_large_tree(40)
    layer = RuleLayer(rules, labels, trainable=True).to(device)
    logits = torch.tensor(np.random.default_rng(0).normal(-1, 1, (500, 40)), device=device)
    targets = layer.most_probable(logits).float()
    with torch.no_grad():
        biases = layer.estimate_biases(targets)
    torch.testing.assert_close(layer(biases), targets.mean(dim=0), rtol=0, atol=0.05)
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_torch_compile_makes_one_graph(create_layer, device):
    rules = el.implies("cat", "pet") + el.exclusive(["cat", "dog"], strength=0.7)
    layer = create_layer(rules, trainable=True)
    targets = torch.tensor([[NAN, 1, 0], [0, 0, 1]], device=device)
    logits = torch.linspace(-1, 2, 6, device=device).reshape(2, 3).requires_grad_()

    def compute_step(logits):
        return layer.loss(logits, targets) + layer(logits).square().sum()

    # This backend needs no C++ compiler.
    compiled = torch.compile(compute_step, fullgraph=True, backend="aot_eager")(logits)
    torch.testing.assert_close(compiled, compute_step(logits))
    inputs = logits, *layer.parameters()
    gradients = (torch.autograd.grad(x, inputs) for x in (compiled, compute_step(logits)))
    torch.testing.assert_close(*gradients)


def test_an_export_of_an_unused_layer_runs_without_this_package(tmp_path):
    rules, logits, _ = create_case(1)
    layer, row_count = RuleLayer(rules), torch.export.Dim("row_count")
    program = torch.export.export(layer, (logits,), dynamic_shapes=[{0: row_count}])
    torch.export.save(program, tmp_path / "layer.pt2")
    expected = torch.from_numpy(el.compile(rules).correct(expit(to_numpy(logits[:4]))))
    layer.kernel = False
    torch.testing.assert_close(layer(logits[:4]), expected)
    torch.save((logits[:4], expected), tmp_path / "case.pt")
    script = (
        "import torch; logits, expected = torch.load('case.pt'); "
        "torch.testing.assert_close(torch.export.load('layer.pt2').module()(logits), expected)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_torch_onnx_export(tmp_path):
    pytest.importorskip("onnxscript")
    rules, logits, _ = create_case(1)
    layer, logits = RuleLayer(rules).eval(), logits.float()
    program = torch.onnx.export(layer, (logits,), verbose=False)
    torch.testing.assert_close(program(logits)[0], layer(logits))


def test_data_parallel_training(tmp_path):
    """One process suffices to see that each parameter gets the gradient that the wrapper awaits."""
    rules, logits, targets = create_case(1)
    module = LayerCall(RuleLayer(rules, trainable=True), lambda layer, x: layer.loss(x, targets))
    module(logits).backward()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module))
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(logits).backward()
    finally:
        torch.distributed.destroy_process_group()
    for expected, actual in zip(module.parameters(), wrapped.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


def test_a_default_fit_of_real_scores(create_layer, device):
    rules, logits = fit_real_scores("yeast-network")
    actual = create_layer(rules)(torch.tensor(logits, device=device))
    assert_allclose(to_numpy(actual), el.compile(rules).correct(expit(logits)), rtol=0, atol=1e-9)
