"""A fast path for a first layer that holds nearly all the weights: each thread owns a range of its rows.

Shards would pass that whole layer and its gradient between the cores at every step, whereas a range of rows stays
in one core's cache. A thread updates its rows on its way to the next batch, so the threads synchronize once a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mnist_bp.arrays import Array, Indices
from mnist_bp.nn import Parameter, Sequential, Weights
from mnist_bp.nn.layers import append_bias_node
from mnist_bp.training.step import Batch, TrainingStep, update_buffers
from mnist_bp.utils.threads import ThreadPool

MIN_PARTITION_SIZE = 100_000  # weights; fewer do not amortize thread dispatch
SAMPLES_PER_CALL = 2048
CALLER_EXTRA_FRACTION = 0.22  # of a partition: what the calling thread computes while the others wake


@dataclass(frozen=True, kw_only=True)
class RowParallelStep(TrainingStep):
    pool: ThreadPool

    name = "row parallel"

    @staticmethod
    def is_supported(step: TrainingStep) -> bool:
        if not (step.network.get_foldable_weights(0) and step.optimizer.is_elementwise):
            return False
        first, *others = (parameter.value.size for parameter in step.optimizer_state)
        return first >= max(MIN_PARTITION_SIZE, 4 * sum(others))

    @property
    def max_steps_per_call(self) -> int:
        return max(1, SAMPLES_PER_CALL // self.batch_size)

    @cached_property
    def upper_layers(self) -> Sequential:
        return Sequential(self.network.layers[1:])

    def run(self, batch: Batch, learning_rates: Sequence[float], step: int) -> Array:
        first, *upper_parameters = self.optimizer_state
        assert isinstance(first, Weights)
        size, row_count = self.batch_size, first.shape[0]
        count = min(self.pool.size, first.value.size // MIN_PARTITION_SIZE, row_count - 1)
        stops = [row_count * (n + CALLER_EXTRA_FRACTION) / (count + CALLER_EXTRA_FRACTION) for n in range(1, count)]
        partitions = [_Partition(self, first, slice(*ends)) for ends in pairwise([0, *map(int, stops), row_count])]

        columns, all_logits = batch.inputs.reshape(-1, len(batch)), []
        pending: _Update | None = None  # the first layer's, which is applied just before the next forward pass
        for index, learning_rate in enumerate(learning_rates):
            samples, context = slice(index * size, (index + 1) * size), self.create_context(step + index)
            z, *terms = self.pool.map(partial(_Partition.forward, x=columns[:, samples], pending=pending), partitions)
            for term in terms:
                z += term
            context.may_overwrite_input = True
            logits, cache = self.upper_layers.forward(z, context)
            grad_logits = self.loss.backward(logits, batch.targets[:, samples]) / size
            pending = _Update(self.upper_layers.backward(grad_logits, cache, context), learning_rate, step + index)
            self.update_parameters(upper_parameters, [context], learning_rate, step + index)
            if context.buffer_updates:
                update_buffers([context])
            all_logits.append(logits)
        self.pool.map(partial(_Partition.apply_update, pending=pending), partitions)
        return np.concatenate(all_logits, axis=1)


class _Update(NamedTuple):
    grad_output: Array
    learning_rate: float
    step: int


class _Partition:
    def __init__(self, step: TrainingStep, weights: Weights, rows: slice) -> None:
        self.optimizer, self.rows, self.has_bias = step.optimizer, rows, rows.stop == weights.shape[0]
        self.weights = Parameter(weights.value[rows])
        self.state = {name: values[rows] for name, values in step.optimizer_state[weights].items()}

    def forward(self, x: Array, pending: _Update | None) -> Array:
        """Return these rows' term of z."""
        self.apply_update(pending)
        self.x, self.nonzero_rows = drop_zero_rows(append_bias_node(x[self.rows]) if self.has_bias else x[self.rows])
        term: Array = self.weights.value.take(self.nonzero_rows, axis=0).T @ self.x
        return term

    def apply_update(self, pending: _Update | None) -> None:
        if pending:
            gradient = scatter_rows(self.x @ pending.grad_output.T, self.nonzero_rows, self.weights.value)
            self.optimizer.update_parameter(self.weights, gradient, self.state, pending.learning_rate, pending.step)


def drop_zero_rows(x: Array) -> tuple[Array, Indices]:
    """Return the nonzero rows and their indices. A third of the pixels are 0 in every digit of a batch."""
    (indices,) = (x != 0).any(axis=1).nonzero()  # faster than x.any, which converts each number in turn
    return x[indices], indices


def scatter_rows(values: Array, indices: Indices, template: Array) -> Array:
    """The inverse of `drop_zero_rows`, for an array shaped as `template`."""
    result = np.zeros(template.shape, template.dtype)
    result[indices] = values
    return result
