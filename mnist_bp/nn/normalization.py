"""Batch and layer normalization: y = γ x̂ + β, where x̂ = (x − μ) / σ. They differ in what μ and σ are taken over."""

import numpy as np

from mnist_bp.arrays import Array, Shape
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Context, Layer, Parameter


class BatchNorm(Layer):
    """Normalize each channel over the batch and all positions. Ioffe and Szegedy 2015, arXiv 1502.03167.

    Outside training it uses running statistics, so a sample's output does not depend on the other samples.
    """

    returns_new_arrays = True

    def __init__(self, *, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        self.momentum, self.epsilon = momentum, epsilon

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        shape = input_shape[-1], 1
        self.gain, self.bias = Parameter(np.ones(shape, np.float32)), Parameter(np.zeros(shape, np.float32))
        self.running_mean, self.running_variance = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        return input_shape

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Array]]:
        if context.training:
            count = x.size // x.shape[-2]
            mean = _sum_channels(x) / count  # μ    (channels, 1)
            normalized = x - mean
            variance = _sum_channels(normalized * normalized) / count  # σ²
            self._update_running_statistics(mean, variance, count, context)
        else:
            normalized, variance = x - self.running_mean, self.running_variance
        deviation = np.sqrt(variance + self.epsilon)
        normalized /= deviation  # x̂
        y = self.gain.value * normalized
        y += self.bias.value
        return y, (normalized, deviation)

    def backward(self, grad_output: Array, cache: tuple[Array, Array], context: Context) -> Array:
        normalized, deviation = cache
        grad_gain, grad_bias = _sum_channels(grad_output * normalized), _sum_channels(grad_output)
        context.add_gradient(self.gain, grad_gain)  # ∂E/∂γ = Σ δ x̂
        context.add_gradient(self.bias, grad_bias)  # ∂E/∂β = Σ δ
        # ∂E/∂x = γ / σ · (δ − mean(δ) − x̂ mean(δ x̂)). The means come from μ and σ, constants outside training.
        weight = normalized.shape[-2] / normalized.size if context.training else 0
        grad_input: Array = grad_output - normalized * (weight * grad_gain)
        grad_input -= weight * grad_bias
        grad_input *= self.gain.value / deviation
        return grad_input

    def _update_running_statistics(self, mean: Array, variance: Array, count: int, context: Context) -> None:
        if count < 2:
            raise UsageError("BatchNorm needs more than one value for each channel. Raise --batch-size, or use ln.")
        for name, value in (("running_mean", mean), ("running_variance", variance * (count / (count - 1)))):
            context.update_buffer(self, name, (1 - self.momentum) * getattr(self, name) + self.momentum * value)


def _sum_channels(x: Array) -> Array:
    """Sum over every axis but the channels': (channels, 1)."""
    total: Array = x.sum(axis=tuple(range(x.ndim - 2))).sum(axis=1, keepdims=True)
    return total


class LayerNorm(Layer):
    """Normalize each sample over all of its values. Ba, Kiros and Hinton 2016, arXiv 1607.06450."""

    returns_new_arrays = True

    def __init__(self, *, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        shape = *input_shape, 1
        self.gain, self.bias = Parameter(np.ones(shape, np.float32)), Parameter(np.zeros(shape, np.float32))
        return input_shape

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Array]]:
        centered = x - _average_samples(x)
        deviation = np.sqrt(_average_samples(centered * centered) + self.epsilon)  # σ    (batch_size,)
        normalized = centered / deviation  # x̂
        return self.gain.value * normalized + self.bias.value, (normalized, deviation)

    def backward(self, grad_output: Array, cache: tuple[Array, Array], context: Context) -> Array:
        normalized, deviation = cache
        context.add_gradient(self.gain, (grad_output * normalized).sum(axis=-1, keepdims=True))  # ∂E/∂γ = Σ δ x̂
        context.add_gradient(self.bias, grad_output.sum(axis=-1, keepdims=True))  # ∂E/∂β = Σ δ
        g = self.gain.value * grad_output  # ∂E/∂x̂
        grad_input: Array = (g - _average_samples(g) - normalized * _average_samples(g * normalized)) / deviation
        return grad_input


def _average_samples(x: Array) -> Array:
    """Average over every axis but the batch's: (batch_size,)."""
    mean: Array = x.mean(axis=tuple(range(x.ndim - 1)))
    return mean
