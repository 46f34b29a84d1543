"""Activation functions, each with its derivative."""

import math
from abc import abstractmethod

import numpy as np
from numpy import ndarray

from mnist_bp.arrays import Array, get_array_module
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Context, Layer

# NumPy converts a Python number at every call, which slows per-sample SGD. CuPy takes only the Python number.
HALF, ONE = np.array(0.5, np.float32), np.array(1, np.float32)


class Activation(Layer):
    max_slope = 1.0  # a small slope shrinks signals and gradients, which the default learning rate allows for

    def evaluate_at(self, z: float) -> float:
        return float(self.forward(np.full((1, 1), z, float), Context())[0].item())

    def compute_slopes(self, z: Array) -> Array:
        y, cache = self.forward(z, Context())
        return np.asarray(self.backward(np.ones_like(y), cache, Context()))

    @property
    def is_bounded(self) -> bool:
        return self.evaluate_at(200) - self.evaluate_at(100) < 1


class InPlaceActivation(Activation):
    """Its slope is a function of its output y, so y can overwrite z when the buffer is free."""

    reads_context_flags = True

    @abstractmethod
    def apply_function(self, z: Array) -> None:
        """z ← f(z)"""

    @abstractmethod
    def multiply_by_slope(self, gradient: Array, y: Array) -> None:
        """gradient ← gradient ⊙ f′(z), given y = f(z)"""

    def forward(self, x: Array, context: Context) -> tuple[Array, Array]:
        y = x if context.may_overwrite_input else x.copy()
        self.apply_function(y)
        return y, y

    def backward(self, grad_output: Array, cache: Array, context: Context) -> Array:
        grad_input = grad_output if context.may_overwrite_input else grad_output.copy()
        self.multiply_by_slope(grad_input, cache)
        return grad_input


class Sigmoid(InPlaceActivation):
    max_slope = 0.25

    def apply_function(self, z: Array) -> None:
        # 1 / (1 + e⁻ᶻ) = ½ tanh(z / 2) + ½, and this form cannot overflow.
        half = HALF if type(z) is ndarray else 0.5
        z *= half
        np.tanh(z, z)
        z *= half
        z += half

    def multiply_by_slope(self, gradient: Array, y: Array) -> None:
        gradient *= y
        gradient *= (ONE if type(y) is ndarray else 1) - y


class Tanh(InPlaceActivation):
    def apply_function(self, z: Array) -> None:
        np.tanh(z, z)

    def multiply_by_slope(self, gradient: Array, y: Array) -> None:
        gradient *= 1 - y * y


class ReLU(InPlaceActivation):
    def apply_function(self, z: Array) -> None:
        xp = get_array_module(z)
        xp.maximum(z, xp.zeros(z.shape[-2:], z.dtype), out=z)  # NumPy is three times slower against a scalar

    def multiply_by_slope(self, gradient: Array, y: Array) -> None:
        gradient *= y > 0


class LeakyReLU(InPlaceActivation):
    def __init__(self, negative_slope: float = 0.01) -> None:
        if not 0 <= negative_slope <= 1:
            raise UsageError(f"LeakyReLU: negative_slope must be from 0 to 1, not {negative_slope!r}.")
        self.negative_slope = negative_slope

    def apply_function(self, z: Array) -> None:
        np.maximum(z, self.negative_slope * z, out=z)

    def multiply_by_slope(self, gradient: Array, y: Array) -> None:
        gradient *= np.maximum(y > 0, y.dtype.type(self.negative_slope))


class GELU(Activation):
    """y = z Φ(z), with the tanh approximation of the normal distribution function Φ, since NumPy has no erf.

    Hendrycks and Gimpel 2016, arXiv 1606.08415.
    """

    returns_new_arrays = True
    LINEAR = math.sqrt(2 / math.pi)  # a
    CUBIC = 0.044715 * LINEAR  # b

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Array]]:
        cdf = 0.5 + 0.5 * np.tanh(x * (self.LINEAR + self.CUBIC * x * x))  # Φ = ½ + ½ tanh(a z + b z³)
        return x * cdf, (x, cdf)

    def backward(self, grad_output: Array, cache: tuple[Array, Array], context: Context) -> Array:
        x, cdf = cache
        density = cdf * (1 - cdf) * (2 * self.LINEAR + 6 * self.CUBIC * x * x)  # Φ′ = 2 Φ (1 − Φ) (a + 3 b z²)
        grad_input: Array = grad_output * (cdf + x * density)
        return grad_input


ACTIVATIONS: dict[str, type[Activation]] = {
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "relu": ReLU,
    "leaky-relu": LeakyReLU,
    "gelu": GELU,
}
