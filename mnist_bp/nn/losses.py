"""Losses.

Each includes the output layer's activation, because the two are differentiated together. So each starts from the
logits z. The logits, the outputs y and the targets t are all (classes, batch_size).
"""

from abc import abstractmethod

import numpy as np

from mnist_bp.arrays import Array, Indices, get_array_module
from mnist_bp.nn.activations import Sigmoid
from mnist_bp.nn.base import Component


class Loss(Component):
    target_values = 0.0, 1.0  # for a wrong class, and for the true class
    gradient_scale = 1.0  # relative to cross-entropy, which the default learning rate allows for

    @abstractmethod
    def forward(self, logits: Array, targets: Array) -> Array:
        """Return each sample's loss E: (batch_size,)."""

    @abstractmethod
    def backward(self, logits: Array, targets: Array) -> Array:
        """Return ∂E/∂z for each sample: (classes, batch_size)."""

    def compute_outputs(self, logits: Array) -> Array:
        return compute_softmax(logits)

    def create_targets(
        self, class_indices: Indices, class_count: int, smoothing: float = 0, dtype: type = np.float32
    ) -> Array:
        """Return a one-hot column for each sample. Label smoothing moves a fraction of it evenly to all classes."""
        xp, (off, on) = get_array_module(class_indices), self.target_values
        mean = off + (on - off) / class_count
        targets: Array = xp.full((class_count, len(class_indices)), off + smoothing * (mean - off), dtype)
        targets[class_indices, xp.arange(len(class_indices))] = on + smoothing * (mean - on)
        return targets


def compute_softmax(logits: Array) -> Array:
    z = logits - logits.max(axis=0)  # the same softmax, but exp cannot overflow
    y: Array = np.exp(np.maximum(z, -40))  # e⁻⁴⁰ is negligible, and far smaller numbers are denormal and slow
    y /= y.sum(axis=0)
    return y


class SquaredError(Loss):
    """E = ½ Σ (t − y)², with sigmoid outputs."""

    target_values = 0.1, 0.9  # a sigmoid reaches 0 and 1 only with infinite weights
    gradient_scale = 1 / 6
    sigmoid = Sigmoid()

    def compute_outputs(self, logits: Array) -> Array:
        y = logits.copy()
        self.sigmoid.apply_function(y)
        return y

    def forward(self, logits: Array, targets: Array) -> Array:
        losses: Array = 0.5 * np.square(targets - self.compute_outputs(logits)).sum(axis=0)
        return losses

    def backward(self, logits: Array, targets: Array) -> Array:
        y = self.compute_outputs(logits)
        gradient: Array = y - targets
        self.sigmoid.multiply_by_slope(gradient, y)  # (y − t) y (1 − y)
        return gradient


class CrossEntropy(Loss):
    """E = −Σ t log y, with softmax outputs."""

    def forward(self, logits: Array, targets: Array) -> Array:
        # log y = z − log Σ eᶻ. The most probable class gives that sum without overflow, and its y is never 0.
        log_y = logits - logits.max(axis=0) + np.log(compute_softmax(logits).max(axis=0))
        losses: Array = -(targets * log_y).sum(axis=0)
        return losses

    def backward(self, logits: Array, targets: Array) -> Array:
        gradient: Array = compute_softmax(logits) - targets  # y − t
        return gradient


LOSSES: dict[str, type[Loss]] = {"mse": SquaredError, "cross-entropy": CrossEntropy}
