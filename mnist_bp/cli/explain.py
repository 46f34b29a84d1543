"""`mnist-bp explain`"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click

from mnist_bp.cli.options import json_option, typed_option
from mnist_bp.cli.output import format_table, print_json, print_lines, print_stderr
from mnist_bp.config import OPTIONS
from mnist_bp.option_types import (
    FiniteRange,
    create_list_type,
)

if TYPE_CHECKING:
    from mnist_bp.nn.reference import ReferenceNetwork

MAX_CONNECTIONS = 1000
NUMBERS = create_list_type(FiniteRange(-1000, 1000), 1, MAX_CONNECTIONS, "X,X")
LOSS_DESCRIPTIONS = {  # the formula, and the output nodes' function
    "mse": ("1/2 sum (target - output)^2", "sigmoid"),
    "cross-entropy": ("-sum target * log(output)", "softmax"),
}
Numbers = tuple[float, ...] | None

# The step that is often worked by hand: one sigmoid node, whose output falls 1.5 short of its target.
DEFAULT_INPUTS, DEFAULT_WEIGHTS = (0.4, 0.5), (2.0, 3.0)
DEFAULT_TARGETS = (1 / (1 + math.exp(-(0.4 * 2 + 0.5 * 3))) + 1.5,)


@dataclass(frozen=True)
class Example:
    network: "ReferenceNetwork"
    inputs: Sequence[float]
    targets: Sequence[float]


@click.command()
@typed_option(
    "--layers", type=create_list_type(click.IntRange(1, 100), 2, 10, "N,N"), help="Sizes, inputs first.  [default: 2,1]"
)
@typed_option("--inputs", type=NUMBERS, help="One for each input node.")
@typed_option("--targets", type=NUMBERS, help="One for each output node.")
@typed_option("--weights", type=NUMBERS, help="Layer by layer, node by node: the weights into that node.")
@typed_option("--biases", type=NUMBERS, help="One for each node after the inputs.  [default: none with --weights]")
@typed_option("--seed", type=click.IntRange(0, 2**63 - 1), help="Draws the numbers that are not given.  [default: 0]")
@typed_option("--lr", type=FiniteRange(1e-12, 1000), default=1, show_default=True, help="Learning rate.")
@typed_option(
    "--activation", type=OPTIONS["activation"].type, default="sigmoid", show_default=True, help="Of hidden nodes."
)
@typed_option("--loss", type=OPTIONS["loss"].type, default="mse", show_default=True, help=OPTIONS["loss"].help)
@json_option
def explain(lr: float, loss: str, activation: str, as_json: bool, **numbers: Any) -> None:
    """Show one training step of a tiny network, number by number.

    With no --layers, --seed or --loss, the network is one sigmoid node with inputs 0.4 and 0.5 and
    weights 2 and 3. Otherwise the numbers that you leave out are drawn at random.

    \b
    Example:
      mnist-bp explain --layers 3,4,2 --inputs 1,0,0.5 --targets 0.9,0.1 --lr 0.3
    """
    example = _create_example(activation, loss, **numbers)
    if example.targets == DEFAULT_TARGETS:
        print_stderr("This example's target is more than a sigmoid can reach. --targets sets another.")
    step = _run_step(example, lr)
    if as_json:
        print_json(step)
    else:
        print_lines(*_format_step(step, activation, loss))


def _create_example(
    activation: str,
    loss: str,
    layers: tuple[int, ...] | None,
    inputs: Numbers,
    targets: Numbers,
    weights: Numbers,
    biases: Numbers,
    seed: int | None,
) -> Example:
    import random

    from mnist_bp.nn.losses import LOSSES
    from mnist_bp.nn.reference import ReferenceNetwork

    sizes = layers or ((2, 1) if loss == "mse" else (2, 2))
    if layers is None and seed is None and loss == "mse":
        inputs, weights = inputs or DEFAULT_INPUTS, weights or DEFAULT_WEIGHTS
        targets = targets or DEFAULT_TARGETS
    connections = sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
    if connections > MAX_CONNECTIONS:
        raise click.UsageError(f"That is {connections:,} connections to print. Keep --layers to {MAX_CONNECTIONS:,}.")
    rng = random.Random(seed or 0)

    def complete_values(name: str, values: Numbers, count: int, minimum: float) -> Sequence[float]:
        defaults = [round(rng.uniform(minimum, 1), 2) for _ in range(count)]
        if values and len(values) != count:
            raise click.UsageError(f"--layers {','.join(map(str, sizes))} needs {count} --{name}, not {len(values)}.")
        return values or defaults

    network = ReferenceNetwork(sizes, activation, loss, with_bias=biases is not None or weights is None)
    next_weight = iter(complete_values("weights", weights, connections, -1))
    next_bias = iter(complete_values("biases", biases, sum(sizes[1:]), -1))
    for link in network.connections:
        link.weight = next(next_bias if link.source.name == "bias" else next_weight)
    off, on = LOSSES[loss].target_values
    target_values = complete_values("targets", targets or (on, *[off] * (sizes[-1] - 1)), sizes[-1], 0)
    if loss == "cross-entropy" and not math.isclose(sum(target_values), 1):
        raise click.UsageError("For cross-entropy, give --targets that add up to 1, such as 1,0 for two outputs.")
    return Example(network, complete_values("inputs", inputs, sizes[0], 0), target_values)


def _run_step(example: Example, learning_rate: float) -> dict[str, Any]:
    network, inputs, targets = example.network, example.inputs, example.targets
    network.forward(inputs)
    network.backward(targets)
    step: dict[str, Any] = {
        "inputs": inputs,
        "targets": targets,
        "lr": learning_rate,
        "error": network.compute_loss(targets),
    }
    step["layers"] = [
        [
            {
                "name": node.name,
                "net_input": node.net_input,
                "output": node.output,
                "blame": node.grad_output,
                "slope": node.slope,
                "delta": node.delta,
            }
            for node in layer
        ]
        for layer in network.layers[1:]
    ]
    step["connections"] = [
        {
            "source": link.source.name,
            "target": link.target.name,
            "source_output": link.source.output,
            "weight": link.weight,
            "gradient": link.gradient,
            "numerical_gradient": network.estimate_gradient(link, inputs, targets),
        }
        for link in network.connections
    ]
    network.update_weights(learning_rate)
    for record, link in zip(step["connections"], network.connections, strict=True):
        record["new_weight"] = link.weight
    network.forward(inputs)
    return {**step, "error_after": network.compute_loss(targets)}


def _format_step(step: dict[str, Any], activation: str, loss: str) -> list[str]:
    (formula, output_function), layers = LOSS_DESCRIPTIONS[loss], list(enumerate(step["layers"]))
    forward_nodes = [(number, node["name"], node) for number, layer in layers for node in layer]
    backward_nodes = [(number, node["name"], node) for number, layer in layers[::-1] for node in layer]
    layer_of = {name: number for number, name, _ in forward_nodes}
    links = [(layer_of[link["target"]], f"{link['source']} -> {link['target']}", link) for link in step["connections"]]
    inputs, targets = (", ".join(f"{value:.7g}" for value in step[key]) for key in ("inputs", "targets"))
    hidden = f"{activation} in hidden nodes and " if len(layers) > 1 else ""
    return [
        f"Inputs {inputs}; targets {targets}",
        *_format_section("connection", links, "weight"),
        "1. Forward: net input = sum of weight * source output; output = f(net input)",
        f"   f is {hidden}{output_function} in output nodes",
        *_format_section("node", forward_nodes, "net_input", "output"),
        f"2. Loss: E = {formula} = {_format_number(step['error'])}",
        "",
        "3. Backward: delta = dE/d(net input) = slope of f * dE/d(output)",
        "   An output node's dE/d(output) is output - target."
        + " Softmax's slope cancels." * (output_function == "softmax"),
        "   A hidden node's is the sum of weight * delta over the nodes that it feeds.",
        *_format_section("node", backward_nodes, "blame", "slope", "delta"),
        "4. Gradient: dE/dw = source output * delta of the node that the weight feeds",
        "   The numerical gradient is (E(w + 0.0001) - E(w - 0.0001)) / 0.0002.",
        *_format_section("connection", links, "source_output", "gradient", "numerical_gradient"),
        f"5. Update: new weight = weight - {step['lr']:g} * gradient",
        *_format_section("connection", links, "weight", "new_weight"),
        f"6. Loss afterwards: E = {_format_number(step['error_after'])}, from {_format_number(step['error'])}",
    ]


def _format_section(noun: str, rows: list[tuple[int, str, dict[str, float]]], *keys: str) -> list[str]:
    header = ["layer", noun, *("dE/d(output)" if key == "blame" else key.replace("_", " ") for key in keys)]
    cells = [[layer, name, *(_format_number(values[key]) for key in keys)] for layer, name, values in rows]
    return ["   " + line for line in format_table([header, *cells], "><" + ">" * len(keys))] + [""]


def _format_number(value: float) -> str:
    """Six decimal places would turn a vanishing gradient into 0."""
    return f"{value:.3e}" if 0 < abs(value) < 0.001 else f"{value:z.6f}"
