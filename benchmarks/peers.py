"""Other tools, set up to compute all marginals.

Each `create_*_peer` returns a function from scores of shape (rows, labels) to the same result as
`Circuit.correct`. A peer's optional package is imported only when it is created.
"""

import math
import operator
import tempfile
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from entail_logic.compiler.driver import build_diagrams, plan_groups
from entail_logic.compiler.problem import build_problem
from entail_logic.compiler.vtree import Vtree
from entail_logic.inference.circuit import get_pipeline
from entail_logic.logic.relations import quote_name
from entail_logic.weights.ops import NUMPY_OPS


class BalancedVtree(Vtree):
    """Joins parts by halves. KLay's cost grows with the depth, so it may prefer this vtree."""

    def join_independent(self, parts):
        half = len(parts) // 2
        return (
            self.join_right_linear(
                [self.join_independent(parts[:half]), self.join_independent(parts[half:])]
            )
            if half
            else parts[0]
        )


class PeerDiagram(NamedTuple):
    """An SDD. `columns` has each variable's position among the labels and then the soft rules."""

    manager: Any
    roots: list
    conjunction: Any
    columns: np.ndarray


def build_peer_diagrams(rules):
    """Yield three SDDs of `rules`, which must have no leaks, for a peer to choose from."""
    problem = build_problem(rules.logic)
    for vtree, minimize in ((Vtree(), False), (BalancedVtree(), False), (Vtree(), True)):
        diagrams = build_diagrams(problem, vtree, plan_groups(problem, math.inf))
        roots = [root for root, _ in diagrams.roots]
        conjunction = reduce(operator.and_, roots)
        conjunction.ref()
        if minimize:
            diagrams.manager.minimize()
        yield PeerDiagram(diagrams.manager, roots, conjunction, np.array(diagrams.variables) - 1)


def apply_fitted_weights(ops, scores, circuit, compute_marginals):
    """Run the circuit's score transform and mixture, in `ops`, around a peer's marginals."""
    transform = get_pipeline(circuit).engine.get_stages().transform
    if not transform.weighted.any():
        return compute_marginals(scores)
    logits, log_odds = transform.compute_circuit_inputs(ops, scores)
    marginals = compute_marginals(ops.sigmoid(log_odds))
    return transform.mix(ops, logits, marginals) if transform.mixes else marginals


def get_violation_priors(circuit):
    """Return, for each soft rule's variable, the probability whose odds are the rule's factor."""
    return expit(get_pipeline(circuit).engine.circuit.log_factors)


def create_pysdd_peer(circuit, diagram):
    counter, priors = diagram.conjunction.wmc(log_mode=False), get_violation_priors(circuit)
    is_label = diagram.columns < len(circuit.labels)
    label_variables = (1 + np.flatnonzero(is_label)).tolist()

    def compute_marginals(scores):
        true_weights = np.hstack([scores, np.tile(priors, (len(scores), 1))])[:, diagram.columns]
        marginals = []
        for weights in np.ascontiguousarray(np.hstack([1 - true_weights[:, ::-1], true_weights])):
            counter.set_literal_weights_from_array(weights)
            counter.propagate()
            marginals.append(list(map(counter.literal_pr, label_variables)))
        result = scores.astype(float)
        result[:, diagram.columns[is_label]] = marginals
        return result

    def correct(scores):
        inputs = scores.astype(float, copy=False)
        result = apply_fitted_weights(NUMPY_OPS, inputs, circuit, compute_marginals)
        return result.astype(scores.dtype)

    return correct


def create_pysdd_counter(diagram, row):
    """Return a function that does only the model counting for `row`, with its weights prepared."""
    counter = diagram.conjunction.wmc(log_mode=False)
    weights = np.concatenate([1 - row[diagram.columns][::-1], row[diagram.columns]])
    variables = range(1, diagram.manager.var_count() + 1)

    def compute_marginals():
        counter.set_literal_weights_from_array(weights)
        counter.propagate()
        return list(map(counter.literal_pr, variables))

    return compute_marginals


def create_klay_peer(circuit, diagram, dtype_name, use_torch_compile=False):
    """KLay computes in the type `dtype_name`, and takes all the scores as one batch."""
    import klay
    import torch

    from benchmarks.peer_weights import TapeOps

    klay_circuit, dtype = klay.Circuit(), getattr(torch, dtype_name)
    for root in diagram.roots:
        klay_circuit.add_sdd(root)
    module = klay_circuit.to_torch_module(semiring="real", compile=use_torch_compile)
    columns, label_count = torch.from_numpy(diagram.columns), len(circuit.labels)
    priors = torch.tensor(get_violation_priors(circuit), dtype=dtype)[:, None]

    def compute_marginals(probabilities):
        variables = torch.cat([probabilities, priors.expand(-1, probabilities.shape[1])])
        p = variables.index_select(0, columns).requires_grad_()
        (gradient,) = torch.autograd.grad(module(p.T).log().sum(), p)
        with torch.no_grad():  # this form needs no smoothing
            marginals = torch.addcmul(p, p * (1 - p), gradient)
            return variables.index_copy_(0, columns, marginals)[:label_count]

    tape = TapeOps(label_count, dtype)
    output = apply_fitted_weights(
        tape, TapeOps.INPUT, circuit, partial(tape.record_call, compute_marginals)
    )

    def correct(scores):
        inputs = torch.from_numpy(scores)
        return tape.replay(inputs.T.contiguous().to(dtype), output).T.to(inputs.dtype).numpy()

    return correct


def create_problog_peer(rules, names):
    """ProbLog compiles the rule file once, and evaluates it with each row's weights."""
    from problog import get_evaluatable
    from problog.logic import Term
    from problog.program import PrologString

    with tempfile.TemporaryDirectory() as directory:
        rules.save(path := Path(directory, "rules.pl"))
        text = path.read_text(encoding="utf-8")
    facts = [f"label({quote_name(name)})" if name in rules.labels else name for name in names]
    text += "".join(f"query({fact}).\n" for fact in facts)
    compiled = get_evaluatable("sdd").create_from(PrologString(text))
    terms = [Term.from_string(fact) for fact in facts]

    def correct(scores):
        results = [compiled.evaluate(weights=dict(zip(terms, row, strict=True))) for row in scores]
        return np.array([[result[term] for term in terms] for result in results])

    return correct


def create_pyagrum_peer(rules, names):
    """pyAgrum holds the paper's Bayesian network, and takes each row as soft evidence."""
    import pyagrum

    network = pyagrum.BayesNet()
    nodes = {name: network.add(f"n{index}", 2) for index, name in enumerate(names)}
    heads = {leak.head for leak in rules.active_leaks}
    for name in set(names) - heads:
        network.cpt(nodes[name]).fillWith([0.5, 0.5])
    hard_evidence = {}
    for leak in rules.active_leaks:
        causes = [nodes[name] for name in (*leak.members, leak.name)]
        effect = nodes[leak.head] if leak.head else network.add(f"one{len(hard_evidence)}", 2)
        for cause in causes:
            network.addArc(cause, effect)
        true_cause_counts = np.bitwise_count(np.arange(2 ** len(causes)))
        is_true = true_cause_counts > 0 if leak.head else true_cause_counts == 1
        table = np.column_stack([~is_true, is_true]).astype(float)
        network.cpt(effect).fillWith(table.ravel().tolist())
        if not leak.head:
            hard_evidence[effect] = 1
    engine = pyagrum.LazyPropagation(network)
    engine.setEvidence(hard_evidence | {node: [0.5, 0.5] for node in nodes.values()})

    def correct(scores):
        results = []
        for row in scores:
            for name, p in zip(names, row.tolist(), strict=True):
                engine.chgEvidence(nodes[name], [4 - 4 * p, 4 * p])  # scaled against underflow
            engine.makeInference()
            results.append([engine.posterior(nodes[name])[1] for name in names])
        return np.array(results)

    return correct
