"""The network as a textbook draws it: nodes and connections, one number at a time.

This is deliberately a second implementation, which shares only the activations and losses. `explain` prints
it, and the tests hold the layers equal to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.nn.activations import ACTIVATIONS
from mnist_bp.nn.base import Context
from mnist_bp.nn.losses import LOSSES


@dataclass(eq=False)
class Node:
    name: str
    output: float = 1.0  # a bias node's stays 1
    net_input: float = 0.0
    grad_output: float = 0.0  # ∂E/∂output
    slope: float = 1.0  # ∂output/∂net_input
    delta: float = 0.0  # ∂E/∂net_input
    incoming: list["Connection"] = field(default_factory=list)
    outgoing: list["Connection"] = field(default_factory=list)


@dataclass(eq=False)
class Connection:
    source: Node
    target: Node
    weight: float = 0.0
    gradient: float = 0.0  # ∂E/∂weight


class ReferenceNetwork:
    def __init__(self, sizes: Sequence[int], activation: str, loss: str, with_bias: bool) -> None:
        self.activation, self.loss = ACTIVATIONS[activation](), LOSSES[loss]()
        prefixes = ["x", *(f"h{depth}." for depth in range(len(sizes) - 2)), "y"]
        self.layers = [
            [Node(f"{prefix}{n + 1}") for n in range(size)] for prefix, size in zip(prefixes, sizes, strict=True)
        ]
        self.connections: list[Connection] = []
        for previous, layer in pairwise(self.layers):
            sources = [*previous, Node("bias")] if with_bias else previous
            for target in layer:
                for source in sources:
                    connection = Connection(source, target)
                    source.outgoing.append(connection)
                    target.incoming.append(connection)
                    self.connections.append(connection)

    def forward(self, inputs: Sequence[float]) -> None:
        for node, value in zip(self.layers[0], inputs, strict=True):
            node.output = value
        for layer in self.layers[1:]:
            for node in layer:
                node.net_input = sum(link.weight * link.source.output for link in node.incoming)
            z, is_output = _to_column([node.net_input for node in layer]), layer is self.layers[-1]
            outputs = self.loss.compute_outputs(z) if is_output else self.activation.forward(z, Context())[0]
            for node, output in zip(layer, outputs, strict=True):
                node.output = output.item()

    def compute_loss(self, targets: Sequence[float]) -> float:
        logits = _to_column([node.net_input for node in self.layers[-1]])
        return float(self.loss.forward(logits, _to_column(targets)).item())

    def backward(self, targets: Sequence[float]) -> None:
        logits = _to_column([node.net_input for node in self.layers[-1]])
        deltas = self.loss.backward(logits, _to_column(targets))
        slopes = self.loss.backward(logits, self.loss.compute_outputs(logits) - 1)  # the delta for output − target = 1
        for node, target, slope, delta in zip(self.layers[-1], targets, slopes, deltas, strict=True):
            node.grad_output, node.slope, node.delta = node.output - target, slope.item(), delta.item()
        for layer in reversed(self.layers[1:-1]):
            for node in layer:
                node.grad_output = sum(link.weight * link.target.delta for link in node.outgoing)
                node.slope = self.activation.compute_slopes(_to_column([node.net_input])).item()
                node.delta = node.slope * node.grad_output
        for link in self.connections:
            link.gradient = link.source.output * link.target.delta

    def update_weights(self, learning_rate: float) -> None:
        for link in self.connections:
            link.weight -= learning_rate * link.gradient

    def estimate_gradient(self, link: Connection, inputs: Sequence[float], targets: Sequence[float]) -> float:
        epsilon, weight, losses = 1e-4, link.weight, []
        for perturbed in (weight + epsilon, weight - epsilon, weight):
            link.weight = perturbed
            self.forward(inputs)
            losses.append(self.compute_loss(targets))
        return (losses[0] - losses[1]) / (2 * epsilon)


def _to_column(numbers: Sequence[float]) -> Array:
    return np.array(numbers, float)[:, None]
