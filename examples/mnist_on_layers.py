"""Train 784-100-10 with nothing but the layers: python examples/mnist_on_layers.py [mnist|sample]"""

import sys

import numpy as np

import mnist_bp
from mnist_bp import nn

EPOCHS, BATCH_SIZE, LEARNING_RATE = 5, 32, 0.1


def convert_to_columns(images):
    """Return a column of pixels from 0 to 1 for each image."""
    return images.reshape(len(images), -1).T / np.float32(255)


(images, labels), (test_images, test_labels) = mnist_bp.load_data(sys.argv[1] if sys.argv[1:] else "mnist")
rng = np.random.default_rng(0)
network, loss = nn.Sequential([nn.Dense(100), nn.ReLU(), nn.Dense(10)]), nn.CrossEntropy()
network.build((784,), rng)

for epoch in range(1, EPOCHS + 1):
    for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH_SIZE):
        context = nn.Context(training=True)
        logits, cache = network.forward(convert_to_columns(images[batch]), context)
        grad_logits = loss.backward(logits, loss.create_targets(labels[batch], 10)) / len(batch)
        network.backward(grad_logits, cache, context)
        for parameter, gradient in context.gradients.items():
            parameter.value -= LEARNING_RATE * gradient

    logits, _ = network.forward(convert_to_columns(test_images), nn.Context())
    print(f"epoch {epoch}: test error {np.mean(logits.argmax(axis=0) != test_labels):.2%}")
