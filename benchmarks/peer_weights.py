"""A rule file's fitted weights in plain PyTorch, so that KLay does the same job as a `Circuit`.

Tensors have shape (columns, rows), as in KLay. The operations are recorded once, then replayed.
"""

import warnings

import numpy as np
import torch

from entail_logic.weights.ops import MIN_WEIGHT

MIN_DENSITY_FOR_DENSE_PRODUCT = 0.03


class TapeOps:
    """An `ArrayOps` whose values are indices into a tape of PyTorch calls."""

    INPUT = 0

    def __init__(self, column_count, dtype):
        self.tolerance = 1e-12 if dtype == torch.float64 else 1e-6
        self._dtype = dtype
        self._calls = []
        self._plans = {}
        # Each value on two example rows, which gives its shape and, for a constant, its numbers.
        self._examples = [torch.full((column_count, 2), 0.5, dtype=dtype)]

    def record_call(self, function, *operands):
        """Append a call to the tape, and return the index of its result."""
        operands = [self.constant([x]) if isinstance(x, float) else x for x in operands]
        result = len(self._examples)
        self._calls.append((result, function, operands))
        self._examples.append(function(*(self._examples[index] for index in operands)))
        return result

    def replay(self, scores, output):
        """Run only the calls that `output` needs, and free each value after its last use."""
        if output not in self._plans:
            self._plans[output] = self._plan_calls(output)
        values = {self.INPUT: scores}
        for result, function, operands, last_uses in self._plans[output]:
            values[result] = function(*map(values.get, operands))
            for operand in last_uses:
                del values[operand]
        return values[output]

    def constant(self, numbers):
        column = torch.tensor(numbers, dtype=self._dtype)[:, None]
        return self.record_call(lambda: column)

    def parameter(self, name, numbers):
        return self.constant(numbers)

    def take(self, values, columns):
        if np.array_equal(columns, np.arange(len(self._examples[values]))):
            return values
        index = torch.from_numpy(columns)
        return self.record_call(lambda x: x.index_select(0, index), values)

    def join(self, parts):
        def concatenate(*tensors):
            row_count = max(tensor.shape[1] for tensor in tensors)
            return torch.cat([tensor.expand(-1, row_count) for tensor in tensors])

        parts = [part for part in parts if len(self._examples[part])]
        return parts[0] if len(parts) == 1 else self.record_call(concatenate, *parts)

    def multiply_add(self, a, b, c):
        return self.record_call(torch.addcmul, c, a, b)

    def divide(self, a, b):
        return self.record_call(torch.div, a, b)

    def clip(self, values, low, high):
        if isinstance(low, float) and isinstance(high, float):
            return self.record_call(lambda x: x.clamp(low, high), values)
        return self.record_call(torch.clamp, values, low, high)

    def replace_zeros(self, values, otherwise):
        return self.record_call(lambda x, y: torch.where(x == 0, y, x), values, otherwise)

    def odds(self, values):
        return self.record_call(
            lambda p: p.clamp(MIN_WEIGHT).div_((1 - p).clamp_(MIN_WEIGHT)), values
        )

    def log(self, values):
        return self.record_call(torch.log, values)

    def sigmoid(self, values):
        return self.record_call(torch.sigmoid, values)

    def scatter_add(self, into, links, values, weights):
        if not isinstance(weights, float):
            weights = self._examples[weights][:, 0].numpy()
        coefficients = np.zeros((len(self._examples[into]), len(self._examples[values])))
        np.add.at(coefficients, (links.targets, links.sources), weights)
        matrix = torch.tensor(coefficients, dtype=self._dtype)
        if len(links.targets) < MIN_DENSITY_FOR_DENSE_PRODUCT * matrix.numel():
            with warnings.catch_warnings(action="ignore"):
                matrix = matrix.to_sparse_csr()
        return self.record_call(lambda initial, x: (matrix @ x).add_(initial), into, values)

    def scatter_max(self, into, links, values):
        return self._scatter_reduce("amax", into, links, values)

    def scatter_min(self, into, links, values):
        return self._scatter_reduce("amin", into, links, values)

    def _scatter_reduce(self, reduction, into, links, values):
        sources, targets = map(torch.from_numpy, links)

        def reduce_sources(initial, x):
            selected = x.index_select(0, sources)
            index = targets[:, None].expand_as(selected)
            return initial.expand(-1, x.shape[1]).scatter_reduce(0, index, selected, reduction)

        return self.record_call(reduce_sources, into, values)

    def _plan_calls(self, output):
        needed, plan = {output}, []
        for result, function, operands in reversed(self._calls):
            if result in needed:
                plan.append((result, function, operands, set(operands) - needed))
                needed.update(operands)
        return plan[::-1]
