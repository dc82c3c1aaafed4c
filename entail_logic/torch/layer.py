"""Rules as a differentiable layer."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from entail_logic.inference.circuit import compile, get_pipeline
from entail_logic.inference.export import get_circuit_stages
from entail_logic.inference.stages import CircuitStages
from entail_logic.rules.loader import RuleSource
from entail_logic.rules.ruleset import Rules
from entail_logic.torch import kernels
from entail_logic.torch.parameters import (
    STRENGTH_LOGIT,
    add_identity_calibration,
    apply_parameters,
    describe_parameter_layout,
    extract_parameters,
)
from entail_logic.torch.queries import StageQuery, record_log_odds
from entail_logic.torch.replay import RecordedFunction, is_transforming
from entail_logic.utils.errors import EntailError, format_names
from entail_logic.utils.limits import Limits

_MIN_FLOOR = 1e-6  # below it, a scale of up to 2 takes the log-odds to their bound
_BIAS_STEP_COUNT, _BIAS_BATCH_SIZE, _BIAS_LEARNING_RATE = 150, 256, 0.1


class RuleLayer(nn.Module):
    """Turns logits into probabilities that obey the rules, and gives their likelihood as a loss.

    Every tensor has shape (..., labels). Known labels are 1 or 0, and NaN where unknown.

    Parameters
    ----------
    rules : Rules, path, or list of these
        Anything that `load_rules` takes.
    labels : list of str, optional
        The labels and their order, for rules that do not declare them.
    trainable : bool, default False
        Whether the weights and the strengths of the circuit's soft rules require gradients.
    kernel : bool, default True
        Whether to use the CPU kernel for CPU tensors. Otherwise the layer runs standard tensor
        operations, as on other devices, which is slower.
    limits : Limits, optional
        Bounds on each compilation.

    Attributes
    ----------
    labels : list of str
        The labels, in the order of each tensor's last axis.

    Raises
    ------
    EntailError
        If the rules are invalid, name no labels, or have weights that use no circuit.

    Examples
    --------
    >>> import torch, entail_logic as el
    >>> layer = RuleLayer(el.implies("cat", "pet"))
    >>> layer(torch.zeros(2))
    tensor([0.3333, 0.6667])
    >>> layer.loss(torch.zeros(2), torch.tensor([torch.nan, 1])).neg().exp()
    tensor(0.6667)
    """

    def __init__(
        self,
        rules: RuleSource | Iterable[RuleSource],
        labels: Iterable[str] | None = None,
        *,
        trainable: bool = False,
        kernel: bool = True,
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        circuit = compile(rules, labels, limits=limits)
        stages = get_circuit_stages(circuit)
        transform = add_identity_calibration(stages.transform) if trainable else stages.transform
        compiler = get_pipeline(circuit).compiler
        stages = CircuitStages(transform, stages.circuit, stages.update, compiler)
        self.labels, self.kernel = circuit.labels, kernel
        self._rules, self._transform = circuit.rules, transform

        self._correct = StageQuery(stages, "correct")
        self._most_probable = StageQuery(stages, "most_probable")
        self._decide = StageQuery(stages, "decide")
        self._log_odds = RecordedFunction(partial(record_log_odds, stages))
        self._joint_kernel = kernels.CircuitKernel(stages.joint_circuit)

        self._is_weighted = bool(transform.weighted.any())
        floor = max(transform.weights.floor, _MIN_FLOOR)
        self._max_unclipped_logit = math.log((1 - floor) / floor)
        # The user's soft rules that act after a fit keep their stated strength.
        update_log_factors = stages.joint_circuit.log_factors[len(stages.circuit.log_factors) :]
        self._update_log_factors = update_log_factors.tolist()
        vectors = extract_parameters(transform)
        self._parameter_names = list(vectors)
        for name, vector in vectors.items():
            # Data-parallel training fails on a parameter that the loss does not depend on.
            is_unused = name.startswith("adjustment") and transform.weights.circuit_reads_scores
            parameter = nn.Parameter(torch.tensor(vector), trainable and not is_unused)
            self.register_parameter(name, parameter)

    def extra_repr(self) -> str:
        return self._rules.summary()

    def forward(self, logits: Tensor, given: Tensor | None = None) -> Tensor:
        """Compute the corrected probabilities, as `Circuit.correct` does for the logits' sigmoid.

        Parameters
        ----------
        logits : Tensor of shape (..., labels)
        given : Tensor of shape (..., labels), optional
            1 or 0 for labels that are certain, and NaN for the others.

        Returns
        -------
        Tensor of shape (..., labels)
            float64 for float64 logits, and otherwise float32.

        Raises
        ------
        EntailError
            If a shape is wrong or, with the CPU kernel, if `given` violates the user's hard rules.
        """
        dtype = torch.float64 if logits.dtype == torch.float64 else torch.float32
        return self._run_query(self._correct, logits, given, dtype)

    def loss(
        self, logits: Tensor, targets: Tensor, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Tensor:
        """Compute -log P(targets) under all hard and soft rules.

        With no rules this is binary cross-entropy, summed over the known labels.

        Parameters
        ----------
        logits : Tensor of shape (..., labels)
        targets : Tensor of shape (..., labels)
            1, 0, or NaN for an unknown label, which is summed out.
        reduction : {"mean", "sum", "none"}, default "mean"
            How to combine the rows' losses.

        Returns
        -------
        Tensor
            A scalar or, with `reduction="none"`, of shape (...).

        Raises
        ------
        EntailError
            If a shape is wrong or, with the CPU kernel, if `targets` violate the user's hard rules.
        """
        if reduction not in ("mean", "sum", "none"):
            raise EntailError(f'reduction= must be "mean", "sum" or "none", got {reduction!r}.')
        rows, target_rows = self._to_matrix(logits), self._to_label_matrix(targets, logits)
        kernel, log_factors = self._joint_kernel, self._compute_log_factors(rows)
        compute = kernel.compute_loss if self._uses_kernel(rows) else kernel.compute_loss_by_levels
        if self._is_weighted:
            wide_rows = kernels.to_widest_float(rows)
            log_odds = self._log_odds([wide_rows], self._get_parameters())
            # The weights clip scores, which would leave the largest errors with no gradient.
            excess = (1 - 2 * target_rows).nan_to_num(0.0) * wide_rows - self._max_unclipped_logit
            losses = compute(log_odds, log_factors, target_rows) + excess.relu().sum(dim=1)
        else:
            losses = compute(rows, log_factors, target_rows)
        if reduction == "none":
            return losses.reshape(logits.shape[:-1]).to(rows.dtype)
        return (losses.mean() if reduction == "mean" else losses.sum()).to(rows.dtype)

    @torch.no_grad()
    def most_probable(self, logits: Tensor, given: Tensor | None = None) -> Tensor:
        """Compute the most probable label set, as `Circuit.most_probable` does.

        Parameters
        ----------
        logits, given : Tensor of shape (..., labels)
            As in `forward`.

        Returns
        -------
        Tensor of shape (..., labels)
            int64 values of 0 and 1 that violate no hard rule.
        """
        return self._run_query(self._most_probable, logits, given, torch.int64)

    @torch.no_grad()
    def decide(self, logits: Tensor, given: Tensor | None = None) -> Tensor:
        """Compute the label set that suits the fitted thresholds, as `Circuit.decide` does.

        Parameters
        ----------
        logits, given : Tensor of shape (..., labels)
            As in `forward`.

        Returns
        -------
        Tensor of shape (..., labels)
            int64 values of 0 and 1 that violate no hard rule.
        """
        return self._run_query(self._decide, logits, given, torch.int64)

    def check(self, targets: Tensor) -> None:
        """Validate labels against the hard rules, and warn if they violate a mined one.

        The CPU kernel does this in every call. Other devices do not, as it needs a synchronization.

        Parameters
        ----------
        targets : Tensor of shape (..., labels)
            1, 0, or NaN for unknown.

        Raises
        ------
        EntailError
            If a label has another value, or the labels violate one of the user's hard rules.
        """
        self._joint_kernel.cpu_queries.validate_labels(self._to_matrix(targets).numpy(force=True))

    def estimate_biases(self, targets: Tensor) -> Tensor:
        """Estimate the constant logits that minimize `loss`, to initialize the output biases.

        A parent with many descendants needs a much lower logit than its frequency suggests, so a
        network trains badly from biases near 0. The result is deterministic.

        Parameters
        ----------
        targets : Tensor of shape (..., labels)
            The training labels, on the layer's device: 1, 0, or NaN for unknown.

        Returns
        -------
        Tensor of shape (labels,)
            float32 logits, on the device of `targets`.

        Raises
        ------
        EntailError
            If `targets` has no rows, or `check` refuses it.

        Examples
        --------
        >>> import torch, entail_logic as el
        >>> layer, head = RuleLayer(el.implies("cat", "pet")), torch.nn.Linear(16, 2)
        >>> targets = torch.tensor([[1, 1], [0, 1], [0, 0], [0, 0]])
        >>> head.bias.data = layer.estimate_biases(targets)
        >>> (layer(head.bias.data) * 4).round()  # the number of rows with each label
        tensor([1., 2.])
        """
        if not len(rows := self._to_matrix(targets)):
            raise EntailError(f"targets= must have a row, got shape {tuple(targets.shape)}.")
        self.check(rows)
        generator = torch.Generator().manual_seed(0)
        batch_shape = _BIAS_STEP_COUNT, _BIAS_BATCH_SIZE
        batches = torch.randint(len(rows), batch_shape, generator=generator, device="cpu")
        with torch.inference_mode(False), torch.enable_grad():
            biases = rows.new_zeros(len(self.labels), dtype=torch.float32).requires_grad_()
            optimizer = torch.optim.Adam([biases], _BIAS_LEARNING_RATE, betas=(0.9, 0.9))
            for batch in batches.to(rows.device):
                loss = self.loss(biases.expand(len(batch), -1), rows[batch])
                (biases.grad,) = torch.autograd.grad(loss, biases)  # not the layer's parameters
                optimizer.step()
        return biases.detach()

    def to_rules(self) -> Rules:
        """Return the rules with the parameters' current values.

        Returns
        -------
        Rules
            To `save` as a file, for `correct`, `export` and the other commands.

        Raises
        ------
        EntailError
            If a parameter is not finite, or a trained rule has no line of its own in the file.
        """
        vectors = {
            name: parameter.cpu().double().numpy(force=True)
            for name, parameter in self._get_parameters().items()
        }
        return apply_parameters(self._rules, self._transform, vectors)

    def get_extra_state(self) -> Tensor:
        """Describe the labels and parameters for `state_dict`, as a tensor for safetensors."""
        state_json = json.dumps(self._describe_state())
        return torch.tensor(list(state_json.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Raise an `EntailError` if a `state_dict` is of a layer with other labels or rules."""
        actual, expected = json.loads(bytes(state.byte().tolist())), self._describe_state()
        if actual["labels"] != expected["labels"]:
            raise EntailError(
                f"The state_dict is of a layer with the labels {format_names(actual['labels'])}, "
                f"but this layer has {format_names(self.labels)}. Build it with the same labels "
                "in the same order."
            )
        if actual["layout"] != expected["layout"]:
            raise EntailError(
                "The state_dict is of a layer with other soft rules or adjustments, or another "
                "order of them. Build this layer from the same rules."
            )

    def _describe_state(self) -> dict[str, Any]:
        layout_json = json.dumps(describe_parameter_layout(self._transform))
        return {"labels": self.labels, "layout": hashlib.sha256(layout_json.encode()).hexdigest()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Validate before any parameter is overwritten. Checkpoints of 0.2.0 have no extra state.
        self.set_extra_state(state_dict.setdefault(f"{prefix}_extra_state", self.get_extra_state()))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implement `to`, with float32 parameters on a device that has no float64."""

        def convert(tensor: Tensor) -> Tensor:
            target_device = fn(tensor.new_empty(0, dtype=torch.float32)).device
            return fn(tensor if kernels.supports_float64(target_device) else tensor.float())

        return super()._apply(convert, recurse)

    def _run_query(
        self, query: StageQuery, logits: Tensor, given: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        rows = self._to_matrix(logits)
        given_rows = None if given is None else self._to_label_matrix(given, logits)
        result = query(rows, given_rows, self._get_parameters(), self._uses_kernel(rows))
        return result.to(dtype).contiguous().reshape(logits.shape)

    def _get_parameters(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._parameter_names}

    def _compute_log_factors(self, rows: Tensor) -> Tensor:
        """Compute log(1 - strength) for each soft rule."""
        if STRENGTH_LOGIT in self._parameter_names:
            strength_logits = kernels.to_widest_float(getattr(self, STRENGTH_LOGIT))
            log_factors = nn.functional.logsigmoid(-strength_logits)
        else:
            log_factors = kernels.to_widest_float(rows.new_empty(0))
        if not self._update_log_factors:
            return log_factors
        return torch.cat([log_factors, log_factors.new_tensor(self._update_log_factors)])

    def _uses_kernel(self, rows: Tensor) -> bool:
        return self.kernel and rows.is_cpu and not is_transforming()

    def _to_matrix(self, values: Tensor) -> Tensor:
        """Convert to float32 or float64 of shape (rows, labels), with no copy if it is already."""
        if values.shape[-1:] != (len(self.labels),):
            raise EntailError(
                f"The tensor has shape {tuple(values.shape)}, but the rules have "
                f"{len(self.labels)} labels. Its last axis must be layer.labels; pass labels= to "
                "RuleLayer to choose them and their order."
            )
        if values.dtype not in (torch.float32, torch.float64):
            values = values.float()
        return values if values.ndim == 2 else values.reshape(-1, len(self.labels))

    def _to_label_matrix(self, labels: Tensor, logits: Tensor) -> Tensor:
        if labels.shape != logits.shape:
            raise EntailError(
                f"The known labels have shape {tuple(labels.shape)}, and the logits "
                f"{tuple(logits.shape)}. Give 1, 0 or NaN for each logit."
            )
        return self._to_matrix(labels)
