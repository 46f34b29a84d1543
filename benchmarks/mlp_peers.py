"""A ReLU MLP in JAX or PyTorch: mlp_peers jax|torch HIDDEN BATCH sgd|momentum|adam LEARNING_RATE EPOCHS"""

import sys
from itertools import pairwise

import numpy as np

from benchmarks.harness import DATA_DIR


def read_split(prefix):
    pixels = np.fromfile(DATA_DIR / f"mnist/{prefix}-images-idx3-ubyte", np.uint8)[16:].reshape(-1, 784)
    labels = np.fromfile(DATA_DIR / f"mnist/{prefix}-labels-idx1-ubyte", np.uint8)[8:]
    return pixels / np.float32(255), labels.astype(np.int64)


def compute_logits(layers, x, relu):
    for index, (w, b) in enumerate(layers):
        x = (relu(x) if index else x) @ w + b
    return x


def train_with_jax(layers, x, y, batches, optimizer_name, learning_rate):
    import jax
    import optax

    momentum = 0.9 if optimizer_name == "momentum" else None
    optimizer = optax.adam(learning_rate) if optimizer_name == "adam" else optax.sgd(learning_rate, momentum)

    @jax.jit
    def fit(layers, x, y, batches):
        def compute_loss(layers, indices):
            logits = compute_logits(layers, x[indices], jax.nn.relu)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[indices]).mean()

        def train_step(carry, indices):
            updates, state = optimizer.update(jax.grad(compute_loss)(carry[0], indices), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(train_step, (layers, optimizer.init(layers)), batches)[0][0]

    return jax.device_get(fit(layers, x, y, batches))


def train_with_torch(layers, x, y, batches, optimizer_name, learning_rate):
    import torch

    tensors = [[torch.tensor(values, requires_grad=True) for values in layer] for layer in layers]
    parameters = [tensor for layer in tensors for tensor in layer]
    if optimizer_name == "adam":
        optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, learning_rate, 0.9 if optimizer_name == "momentum" else 0, fused=True)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    for indices in torch.from_numpy(batches):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(compute_logits(tensors, x[indices], torch.relu), y[indices]).backward()
        optimizer.step()
    return [[tensor.detach().numpy() for tensor in layer] for layer in tensors]


if __name__ == "__main__":
    library, hidden, batch, optimizer_name, learning_rate, epochs = sys.argv[1:]
    rng, batch_size = np.random.default_rng(0), int(batch)
    shapes = pairwise([784, *map(int, hidden.split(",")), 10])
    layers = [(np.float32(rng.uniform(-1, 1, (m, n)) / m**0.5), np.zeros(n, np.float32)) for m, n in shapes]
    order = np.concatenate([rng.permutation(60_000)[: 60_000 // batch_size * batch_size] for _ in range(int(epochs))])
    fit = train_with_jax if library == "jax" else train_with_torch
    layers = fit(layers, *read_split("train"), order.reshape(-1, batch_size), optimizer_name, float(learning_rate))
    x, y = read_split("t10k")
    print((compute_logits(layers, x, lambda z: z.clip(0)).argmax(axis=1) != y).mean())
