"""The plain training step. It is the definition: every fast path must take exactly this step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mnist_bp.arrays import Array, get_array_module
from mnist_bp.nn import Context, Loss, Parameter, Sequential
from mnist_bp.optim.optimizers import Optimizer, OptimizerState
from mnist_bp.training.randomness import Purpose, create_rng


@dataclass(frozen=True)
class Batch:
    inputs: Array  # (*input_shape, batch_size)
    targets: Array  # (classes, batch_size)

    def __len__(self) -> int:
        return int(self.targets.shape[1])

    def __getitem__(self, samples: slice) -> "Batch":
        return Batch(self.inputs[..., samples], self.targets[:, samples])


def backpropagate(network: Sequential, loss: Loss, batch: Batch, context: Context, divisor: int) -> Array:
    """Add the gradients of the summed loss / `divisor` to `context`, and return the logits."""
    logits, cache = network.forward(batch.inputs, context)
    context.needs_grad_input = False
    network.backward(loss.backward(logits, batch.targets) / divisor, cache, context)
    return logits


@dataclass(frozen=True)
class TrainingStep:
    network: Sequential
    loss: Loss
    optimizer: Optimizer
    optimizer_state: dict[Parameter, OptimizerState]
    batch_size: int
    shard_count: int = 1  # each shard of a batch has its own batch statistics and random numbers
    seed: int = 0

    name = "the plain step"

    @property
    def max_steps_per_call(self) -> int:
        """`run` takes up to this many batches, concatenated, with a learning rate for each."""
        return 1

    def run(self, batch: Batch, learning_rates: Sequence[float], step: int) -> Array:
        """Update the parameters. Return the logits that the samples gave before the update."""
        (learning_rate,) = learning_rates
        shards = [self.backpropagate_shard(batch, step, index) for index in range(self.shard_count)]
        logits, contexts = zip(*shards, strict=True)
        self.update_parameters(self.optimizer_state, contexts, learning_rate, step)
        update_buffers(contexts)
        return np.concatenate(logits, axis=1) if logits[1:] else logits[0]

    def create_context(self, step: int, shard_index: int = 0) -> Context:
        xp = get_array_module(next(iter(self.optimizer_state)).value)
        return Context(True, partial(create_rng, self.seed, Purpose.FORWARD, step, shard_index, xp=xp))

    def backpropagate_shard(self, batch: Batch, step: int, index: int) -> tuple[Array, Context]:
        start, stop = (len(batch) * boundary // self.shard_count for boundary in (index, index + 1))
        context = self.create_context(step, index)
        return backpropagate(self.network, self.loss, batch[start:stop], context, len(batch)), context

    def update_parameters(
        self, parameters: Iterable[Parameter], contexts: Sequence[Context], learning_rate: float, step: int
    ) -> None:
        for parameter in parameters:
            gradient = contexts[0].get_gradient(parameter)
            for context in contexts[1:]:
                gradient += context.get_gradient(parameter)
            self.optimizer.update_parameter(parameter, gradient, self.optimizer_state[parameter], learning_rate, step)


def update_buffers(contexts: Sequence[Context]) -> None:
    """Set each running statistic to the mean of the values that the shards proposed."""
    for updates in zip(*(context.buffer_updates for context in contexts), strict=True):
        layer, name, first = updates[0]
        total = sum((value for *_, value in updates[1:]), first)
        getattr(layer, name)[...] = total / len(updates) if updates[1:] else total
