"""A layer, a loss and an optimizer of your own: check them, train with them, and save and load the model."""

import tempfile
from pathlib import Path

import numpy as np

import mnist_bp
from mnist_bp import nn, optim


class PReLU(nn.Layer):
    """y = x where x > 0, and otherwise a x, with a learned slope a for each unit."""

    def __init__(self, initial_slope):
        self.initial_slope = initial_slope

    def build(self, input_shape, rng):
        self.slope = nn.Parameter(np.full((*input_shape, 1), self.initial_slope))
        return input_shape

    def forward(self, x, context):
        return np.where(x > 0, x, self.slope.value * x), x

    def backward(self, grad_output, cache, context):
        context.add_gradient(self.slope, (grad_output * np.minimum(cache, 0)).sum(axis=-1, keepdims=True))
        return np.where(cache > 0, grad_output, self.slope.value * grad_output)


class SquaredHinge(nn.Loss):
    """E = Σ max(0, 1 − s z)², where s is 1 for the true class and −1 for the others."""

    def forward(self, logits, targets):
        return (np.maximum(0, 1 - (2 * targets - 1) * logits) ** 2).sum(axis=0)

    def backward(self, logits, targets):
        signs = 2 * targets - 1
        return -2 * signs * np.maximum(0, 1 - signs * logits)


class AdaGrad(optim.Optimizer):
    """Divide each gradient by the root of the sum of its squares so far."""

    def create_state(self, parameter):
        return {"square_sum": np.zeros_like(parameter.value)}

    def update_parameter(self, parameter, gradient, state, learning_rate, step):
        state["square_sum"] += gradient**2
        parameter.value -= learning_rate * gradient / (np.sqrt(state["square_sum"]) + 1e-8)


network = nn.Sequential([nn.Dense(100), PReLU(0.25), nn.Dense(10)])
report = mnist_bp.gradcheck(network, input_shape=(784,), loss=SquaredHinge())
assert report, report

result = mnist_bp.train("sample", preset="baseline", network=network, loss=SquaredHinge(), optimizer=AdaGrad(), lr=0.02)
print(f"mean slope {result.model.network.layers[1].slope.value.mean():.2f}")

with tempfile.TemporaryDirectory() as directory:
    result.model.save(path := Path(directory, "model.npz"))
    model = mnist_bp.load(path, custom_objects={"PReLU": PReLU, "SquaredHinge": SquaredHinge})
print(f"test error {model.evaluate().error:.2%}")
