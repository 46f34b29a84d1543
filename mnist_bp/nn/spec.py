"""The text of --arch, such as "conv16k3same,bn,relu,maxpool2,dense64,relu", to layers and back."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnist_bp.arrays import Shape, format_shape
from mnist_bp.errors import UsageError
from mnist_bp.nn.activations import ACTIVATIONS, LeakyReLU
from mnist_bp.nn.base import Layer
from mnist_bp.nn.convolution import AvgPool2d, Conv2d, GlobalAvgPool2d, MaxPool2d
from mnist_bp.nn.layers import Dense, Dropout, Residual, Sequential, ShapeError
from mnist_bp.nn.normalization import BatchNorm, LayerNorm

MAX_ITEMS, MAX_NESTING = 1000, 20
SIZE = r"([1-9]\d{0,6})"
NAMED_LAYERS: dict[str, type[Layer]] = {**ACTIVATIONS, "bn": BatchNorm, "ln": LayerNorm, "gap": GlobalAvgPool2d}
LAYER_PATTERNS: dict[str, Callable[..., Layer]] = {
    f"dense{SIZE}": lambda units: Dense(int(units)),
    f"conv{SIZE}k{SIZE}(?:s{SIZE})?(same)?": lambda filters, kernel_size, stride, padding: Conv2d(
        int(filters), int(kernel_size), stride=int(stride or 1), padding=padding or 0
    ),
    f"maxpool{SIZE}": lambda size: MaxPool2d(int(size)),
    f"avgpool{SIZE}": lambda size: AvgPool2d(int(size)),
    r"dropout(0|0?\.\d+)": lambda rate: Dropout(float(rate)),
}
EXAMPLES = "dense300, conv32k3, conv32k3s2, conv32k3same, maxpool2, avgpool2, dropout0.3, res(...)"


class ShortForm(NamedTuple):
    """The values of --conv, --hidden and --activation."""

    conv: Sequence[str]
    hidden: Sequence[int]
    activation: str


def parse_spec(spec: str) -> list[Layer]:
    """Raise a ValueError that names the malformed item."""
    tokens = [token.strip() for token in re.split(r"([(),])", spec.lower())]
    if tokens == ["none"]:
        return []
    if spec.count(",") >= MAX_ITEMS:
        raise ValueError(f"The limit is {MAX_ITEMS:,} items.")
    stack: list[list[Layer]] = [[]]
    for index in range(0, len(tokens), 2):
        item, previous, following = tokens[index], "".join(tokens[index - 1 : index]), tokens[index + 1 : index + 2]
        if previous == ")":
            if item or following == ["("]:
                raise ValueError(f"A comma is missing before {item or '('!r}.")
        elif following == ["("]:
            if item != "res" or len(stack) > MAX_NESTING:
                raise ValueError(
                    f"{item + '('!r}: only res takes parentheses, at most {MAX_NESTING} deep. "
                    "Write sizes as in dense300."
                )
            stack.append([])
        else:
            stack[-1].append(_parse_item(item))
        if following == [")"]:
            if len(stack) == 1:
                raise ValueError(f"The ')' after {item or previous!r} is unmatched.")
            stack[-2].append(Residual(stack.pop()))
    if len(stack) > 1:
        raise ValueError("A 'res(' is not closed.")
    return stack[0]


def _parse_item(item: str) -> Layer:
    if item in NAMED_LAYERS:
        return NAMED_LAYERS[item]()
    for pattern, create_layer in LAYER_PATTERNS.items():
        if match := re.fullmatch(pattern, item):
            return create_layer(*match.groups())
    raise ValueError(
        f"The item {item!r} is not a layer. Give items such as {EXAMPLES}, {', '.join(NAMED_LAYERS)}. "
        "Sizes start at 1, and a dropout rate is below 1."
    )


def format_spec(layers: Sequence[Layer]) -> str:
    return ",".join(map(format_item, layers)) or "none"


def format_item(layer: Any) -> str:
    """A user's layer, even a subclass of ours, is shown by its class name."""
    layer_class = type(layer)
    if layer_class is Conv2d:
        padding = layer.padding if isinstance(layer.padding, str) else f"pad{layer.padding}" * bool(layer.padding)
        return f"conv{layer.filters}k{layer.kernel_size}{f's{layer.stride}' * (layer.stride > 1)}{padding}"
    if layer_class is LeakyReLU and layer.negative_slope != LeakyReLU().negative_slope:
        return f"leaky-relu{layer.negative_slope}"
    if layer_class is Residual:
        return f"res({format_spec(layer.layers)})"
    if layer_class is Dropout:
        return f"dropout{np.format_float_positional(layer.rate, trim='-')}"
    templates = {Dense: "dense{0.units}", MaxPool2d: "maxpool{0.size}", AvgPool2d: "avgpool{0.size}"}
    names = {named_class: name for name, named_class in NAMED_LAYERS.items()}
    return (templates | names).get(layer_class, layer_class.__name__).format(layer)


def expand_short_form(short_form: ShortForm, dropout: float = 0) -> list[Layer]:
    layers: list[Layer] = []
    activation = ACTIVATIONS[short_form.activation]
    for item in short_form.conv:
        # For an increasing activation, pooling first gives the same result with less work.
        layers += [*parse_spec(f"conv{item.replace('p', ',maxpool')}"), activation()]
    for units in short_form.hidden:
        layers += [Dense(units), activation(), *([Dropout(dropout)] if dropout else [])]
    return layers


def find_short_form(network: Sequential) -> ShortForm | None:
    """Return the options that give the same predictions as `network`, if there are any."""
    items = [item for item in map(format_item, network.layers) if not item.startswith("dropout")]
    spec = ",".join(items[:-1])
    convolutions = re.findall(r"conv(\d+k\d+(?:s\d+)?(?:,maxpool\d+)?)", spec)
    short_form = ShortForm(
        [item.replace(",maxpool", "p") for item in convolutions],
        [int(units) for units in re.findall(r"dense(\d+)", spec)],
        next((item for item in items if item in ACTIVATIONS), "relu"),
    )
    is_equal = list(map(format_item, expand_short_form(short_form))) == items[:-1]
    return short_form if is_equal and type(network.layers[-1]) is Dense else None


def format_network(network: Sequential, input_shape: Shape) -> str:
    """Return "784-300-10" or "28x28-20k5p2-100-10" for a short form, and otherwise the spec."""
    short_form = find_short_form(network)
    if short_form is None:
        return format_spec(network.layers)
    inputs = format_shape(input_shape[:2]) if short_form.conv else math.prod(input_shape)
    return "-".join(map(str, [inputs, *short_form.conv, *short_form.hidden, *network.shapes[-1]]))


def summarize_layers(network: Sequential, indent: str = "") -> Iterator[tuple[str, str, int]]:
    """Yield each layer's name, output shape and parameter count. A container is followed by its layers, indented."""
    for layer, shape in zip(network.layers, network.shapes[1:], strict=True):
        count = sum(math.prod(parameter.shape) for parameter in layer.list_parameters())
        yield indent + format_item(layer).partition("(")[0], format_shape(shape), count
        if isinstance(layer, Sequential):
            yield from summarize_layers(layer, indent + "  ")


def build_network(network: Sequential, input_shape: Shape, rng: np.random.Generator) -> Shape:
    """Build it. If a layer does not fit, the error shows the shape after each earlier layer."""
    try:
        return network.build(input_shape, rng)
    except ShapeError as error:
        names = ["the input is", *(f"{format_item(layer)} gives" for layer in network.layers)]
        lines = [f"  {name} {format_shape(shape)}" for name, shape in zip(names, network.shapes, strict=False)]
        problem = f"{format_item(error.layer)} does not fit an input of {format_shape(error.input_shape)}: {error}."
        raise UsageError("\n".join([problem, *lines])) from None
