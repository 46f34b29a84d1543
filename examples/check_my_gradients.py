"""Check backpropagation of your own, in plain NumPy, with the checker that `mnist-bp gradcheck` uses."""

import numpy as np

import mnist_bp

rng = np.random.default_rng(0)
x, targets = rng.normal(size=(5, 3)), rng.normal(size=(5, 2))  # here a sample is a row: any layout works
w1, w2 = rng.normal(size=(3, 4)), rng.normal(size=(4, 2))


def compute_loss():
    return 0.5 * np.sum((np.tanh(x @ w1) @ w2 - targets) ** 2)


def compute_gradients(slope):
    hidden = np.tanh(x @ w1)
    output_delta = hidden @ w2 - targets
    hidden_delta = output_delta @ w2.T * slope(hidden)
    return [x.T @ hidden_delta, hidden.T @ output_delta]


print("With tanh's slope:", mnist_bp.gradcheck(compute_loss, [w1, w2], compute_gradients(lambda y: 1 - y**2)))
print("With the sigmoid's:", mnist_bp.gradcheck(compute_loss, [w1, w2], compute_gradients(lambda y: y * (1 - y))))
