"""XOR as the textbook does it: two inputs, two hidden sigmoids, one output, and an update after every sample."""

import numpy as np

from mnist_bp import nn

EPOCHS, LEARNING_RATE = 3000, 2.0

# A sample is a column. A sigmoid never reaches 0 or 1, so the targets are 0.1 and 0.9.
inputs, targets = np.array([[0.0, 0, 1, 1], [0, 1, 0, 1]]), np.array([[0.1, 0.9, 0.9, 0.1]])

# With only two hidden units, some seeds end in a local minimum. Try others.
network, loss = nn.Sequential([nn.Dense(2), nn.Sigmoid(), nn.Dense(1)]), nn.SquaredError()
network.build((2,), np.random.default_rng(1))

for _ in range(EPOCHS):
    for index in range(4):
        context = nn.Context(training=True)
        logits, cache = network.forward(inputs[:, [index]], context)
        network.backward(loss.backward(logits, targets[:, [index]]), cache, context)
        for parameter, gradient in context.gradients.items():
            parameter.value -= LEARNING_RATE * gradient

logits, _ = network.forward(inputs, nn.Context())
for (a, b), output in zip(inputs.T, loss.compute_outputs(logits)[0], strict=True):
    print(f"{a:.0f} XOR {b:.0f} = {output:.2f}")
