"""A fast path: each thread backpropagates one shard of the batch, and then updates some of the parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.components import is_custom
from mnist_bp.nn import Parameter
from mnist_bp.training.step import Batch, TrainingStep, update_buffers
from mnist_bp.utils.threads import ThreadPool

MIN_SHARD_SIZE = 32  # samples; with fewer, summing the gradients costs what the thread saves
MIN_SHARD_MULTIPLICATIONS = 25_000_000  # in a forward pass; fewer do not amortize thread dispatch


def count_useful_shards(step: TrainingStep, threads: int) -> int:
    per_sample = sum(weights.use_count * math.prod(weights.shape) for weights in step.network.list_weights())
    max_by_work = step.batch_size * per_sample // MIN_SHARD_MULTIPLICATIONS
    return max(1, min(threads, step.batch_size // MIN_SHARD_SIZE, max_by_work))


@dataclass(frozen=True, kw_only=True)
class DataParallelStep(TrainingStep):
    pool: ThreadPool

    name = "data parallel"

    def run(self, batch: Batch, learning_rates: Sequence[float], step: int) -> Array:
        shards = self.pool.map(partial(self.backpropagate_shard, batch, step), range(self.shard_count))
        logits, contexts = zip(*shards, strict=True)
        update = partial(self.update_parameters, contexts=contexts, learning_rate=learning_rates[0], step=step)
        self.pool.map(update, self.parameters_by_worker)
        update_buffers(contexts)
        return np.concatenate(logits, axis=1)

    @cached_property
    def parameters_by_worker(self) -> list[list[Parameter]]:
        """Assign each parameter, the largest first, to the worker that has the fewest elements so far."""
        # A user's optimizer may keep scratch arrays or counters in itself, so one thread calls it.
        worker_count = min(self.shard_count, len(self.optimizer_state)) if not is_custom(self.optimizer) else 1
        partitions: list[list[Parameter]] = [[] for _ in range(worker_count)]
        for parameter in sorted(self.optimizer_state, key=lambda parameter: -parameter.value.size):
            min(partitions, key=lambda partition: sum(each.value.size for each in partition)).append(parameter)
        return partitions
