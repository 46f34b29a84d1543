"""A fast path: SGD on single samples or tiny batches, exactly, at the speed of matrix products.

Each step adds an outer product x δᵀ to the first layer, which is slow. But the sum of those updates
can be deferred to the end of a block of samples, because their effect on a later sample's z is

    (W − η Σⱼ xⱼ δⱼᵀ)ᵀ xᵢ  =  Wᵀ xᵢ − η Σⱼ (xⱼ · xᵢ) δⱼ

and both Wᵀ xᵢ and xⱼ · xᵢ are known for the whole block before it starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.nn import Parameter
from mnist_bp.nn.activations import InPlaceActivation
from mnist_bp.nn.layers import append_bias_node
from mnist_bp.optim.optimizers import SGD, Optimizer, OptimizerState
from mnist_bp.training.row_parallel import drop_zero_rows, scatter_rows
from mnist_bp.training.step import Batch, TrainingStep

BLOCK_SAMPLES, MAX_BLOCK_STEPS = 128, 96


@dataclass(frozen=True)
class BlockedSGD(TrainingStep):
    name = "blocked SGD"

    @staticmethod
    def is_supported(step: TrainingStep) -> bool:
        dense_layers, activations, sgd = step.network.layers[::2], step.network.layers[1::2], step.optimizer
        return (
            type(sgd) is SGD
            # For larger batches the plain step is as fast. Momentum doubles a block's products.
            and step.batch_size <= (16 if sgd.momentum else 32)
            and len(step.optimizer_state) == len(dense_layers) > len(activations)
            and all(layer.is_dense for layer in dense_layers)
            and all(isinstance(layer, InPlaceActivation) and layer.reads_context_flags for layer in activations)
        )

    @property
    def max_steps_per_call(self) -> int:
        return min(MAX_BLOCK_STEPS, BLOCK_SAMPLES // self.batch_size)

    def run(self, batch: Batch, learning_rates: Sequence[float], step: int) -> Array:
        x, nonzero_rows = drop_zero_rows(append_bias_node(batch.inputs.reshape(-1, len(batch))))
        first, first_state = next(iter(self.optimizer_state.items()))
        arrays = [first.value, *first_state.values()]  # W, and its velocity if there is one
        step_coefficients, final_coefficients = _compute_coefficients(
            self.optimizer, tuple(learning_rates), self.batch_size, x.dtype
        )

        # Row i starts as sample i's z under the old weights, and ends as its δ.
        rows = reduce(
            np.add, (step_coefficients[:, [k]] * (x.T @ a.take(nonzero_rows, axis=0)) for k, a in enumerate(arrays))
        )
        mixing = step_coefficients[:, len(arrays) :] * (x.T @ x)  # for plain SGD, −η xⱼ · xᵢ where j < i
        np.fill_diagonal(mixing, 1)
        logits = self._run_upper_layers(rows, mixing, batch.targets, learning_rates)

        if first_state or self.optimizer.l2_penalty:
            for values, decayed in zip(
                arrays, np.tensordot(final_coefficients[:, : len(arrays)], arrays, 1), strict=True
            ):
                values[:] = decayed
        for values, coefficients in zip(arrays, final_coefficients[:, len(arrays) :], strict=True):
            values += scatter_rows(x @ (coefficients[:, None] * rows), nonzero_rows, values)
        return logits

    def _run_upper_layers(self, rows: Array, mixing: Array, targets: Array, learning_rates: Sequence[float]) -> Array:
        """The plain step for each batch in turn, from the first layer's z to its δ.

        At this size a NumPy call costs more than its arithmetic, so all arrays and views are made in advance.
        """
        parameters, size = list(self.optimizer_state), self.batch_size
        loss_backward, update_parameter = self.loss.backward, self.optimizer.update_parameter
        signals = [np.ones((weights.shape[1] + 1, size), rows.dtype) for weights in parameters]
        deltas = [np.empty_like(signal) for signal in signals]
        layers = [
            _Layer(activation, weights, self.optimizer_state[weights], signals[n : n + 2], deltas[n : n + 2])
            for n, (activation, weights) in enumerate(zip(self.network.layers[1::2], parameters[1:], strict=True))
        ]
        reversed_layers, columns = layers[::-1], rows.T
        first_z, first_delta, z, last_delta = signals[0][:-1], deltas[0][:-1], signals[-1][:-1], deltas[-1][:-1]

        def split_by_step(values: Array) -> Array:
            return values.reshape(len(values), -1, size).swapaxes(0, 1)

        logits = np.empty_like(split_by_step(targets), rows.dtype, order="C")
        stops, typed_rates = range(size, len(rows) + 1, size), np.array(learning_rates, rows.dtype)
        steps = stops, typed_rates, split_by_step(mixing.T), split_by_step(targets).copy(), logits
        for stop, learning_rate, mixing_column, t, step_logits, step_delta in zip(
            *steps, split_by_step(columns), strict=True
        ):
            columns[:, :stop].dot(mixing_column[:stop], first_z)
            for layer in layers:
                layer.apply_function(layer.activations)
                layer.w_t.dot(layer.x, layer.z)  # z = Wᵀ x
            step_logits[...] = z
            last_delta[...] = loss_backward(z, t)
            if size > 1:
                last_delta /= size
            for layer in reversed_layers:
                layer.w.dot(layer.delta, layer.grad_x)  # ∂E/∂x = W δ
                layer.multiply_by_slope(layer.previous_delta, layer.activations)
                layer.delta.dot(layer.x_t, layer.gradient_t)  # ∂E/∂W = x δᵀ
                update_parameter(layer.parameter_t, layer.gradient_t, layer.state_t, learning_rate, 0)
            step_delta[...] = first_delta

        for layer, weights in zip(layers, parameters[1:], strict=True):
            weights.value[:] = layer.w
            for name, values in layer.state_t.items():
                self.optimizer_state[weights][name][:] = values.T
        return logits.swapaxes(0, 1).reshape(targets.shape)


class _Layer:
    """An activation and the dense layer after it. BLAS is faster along long rows, hence the transposed (_t) copies."""

    def __init__(
        self, activation: Any, weights: Parameter, state: OptimizerState, signals: list[Array], deltas: list[Array]
    ) -> None:
        self.apply_function, self.multiply_by_slope = activation.apply_function, activation.multiply_by_slope
        self.w_t = weights.value.T.copy()
        self.w, self.parameter_t, self.gradient_t = self.w_t.T, Parameter(self.w_t), np.empty_like(self.w_t)
        self.state_t = {name: values.T.copy() for name, values in state.items()}
        self.x, self.x_t, self.activations, self.z = signals[0], signals[0].T, signals[0][:-1], signals[1][:-1]
        self.grad_x, self.previous_delta, self.delta = deltas[0], deltas[0][:-1], deltas[1][:-1]


@lru_cache(maxsize=4)
def _compute_coefficients(
    sgd: Optimizer, learning_rates: tuple[float, ...], batch_size: int, dtype: np.dtype[np.floating]
) -> tuple[Array, Array]:
    """Express the first layer as a linear combination of the old W, the old velocity and each sample's x δᵀ.

    SGD is linear, so running it on unit vectors gives the coefficients, with momentum and weight decay. Return
    those of W when each sample arrives, and those of W and its velocity at the end.
    """
    state_names = list(sgd.create_state(Parameter(0.0)))
    array_count, step_count = 1 + len(state_names), len(learning_rates)
    unit_vectors = np.eye(array_count + step_count)
    arrays, gradients = unit_vectors[:array_count], unit_vectors[array_count:]
    weights, state = Parameter(arrays[0]), dict(zip(state_names, arrays[1:], strict=True))
    step_coefficients = np.empty_like(gradients)
    for step, gradient in enumerate(gradients):
        step_coefficients[step] = weights.value
        sgd.update_parameter(weights, gradient, state, learning_rates[step], step)
    repeats = [1] * array_count + [batch_size] * step_count
    return (
        step_coefficients.repeat(batch_size, axis=0).repeat(repeats, axis=1).astype(dtype),
        arrays.repeat(repeats, axis=1).astype(dtype),
    )
