"""The fully connected layer, dropout, and the two containers. A network is a Sequential."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from mnist_bp.arrays import Array, Shape, get_array_module
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Context, Layer, Parameter, Weights, validate_sizes


class ShapeError(UsageError):
    """A layer cannot take its input shape. `build` gives the requirement, and Sequential adds the layer."""

    layer: Layer | None = None
    input_shape: Shape = ()


class Dense(Layer):
    """Every output is a weighted sum of every input. It flattens its input."""

    reads_context_flags = returns_new_arrays = is_dense = True

    def __init__(self, units: int) -> None:
        validate_sizes(self, units=units)
        self.units = units

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        self.weights = Weights((math.prod(input_shape),), self.units, rng)
        return (self.units,)

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Shape]]:
        inputs = append_bias_node(x.reshape(-1, x.shape[-1]))  # (inputs + 1, batch_size)
        context.observe_inputs(self.weights, inputs)
        z = self.weights.value.T @ inputs  # z = Wᵀ x    (units, batch_size)
        return z, (inputs, x.shape)

    def backward(self, grad_output: Array, cache: tuple[Array, Shape], context: Context) -> Array | None:
        inputs, shape = cache
        context.add_gradient(self.weights, inputs @ grad_output.T, copy=False)  # ∂E/∂W = x δᵀ
        if not context.needs_grad_input:
            return None
        grad_input: Array = self.weights.value[:-1] @ grad_output  # ∂E/∂x = W δ    (inputs, batch_size)
        return grad_input.reshape(shape)


def append_bias_node(x: Array) -> Array:
    """Add a row of ones. A bias is then the weight from that node."""
    xp = get_array_module(x)
    inputs: Array = xp.concatenate([x, xp.ones((1, x.shape[1]), x.dtype)])
    return inputs


class Dropout(Layer):
    """In training, zero each value with probability `rate`, and scale the others to keep the mean."""

    returns_new_arrays = True

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise UsageError(f"Dropout: rate must be at least 0 and less than 1, not {rate!r}.")
        self.rate = rate

    def forward(self, x: Array, context: Context) -> tuple[Array, Array | float]:
        if not context.training:
            return x.copy(), 1.0
        mask = (context.rng.random(x.shape, np.float32) >= self.rate) / x.dtype.type(1 - self.rate)
        return x * mask, mask

    def backward(self, grad_output: Array, cache: Array | float, context: Context) -> Array:
        return grad_output * cache


class Sequential(Layer):
    """A list of layers. Backpropagation calls them in order, and then in reverse."""

    reads_context_flags = True

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = list(layers)
        self.shapes: list[Shape] = []  # once built: of the input, and of each layer's output
        for layer in self.layers:
            if not isinstance(layer, Layer):
                raise UsageError(f"{type(self).__name__} takes instances of nn.Layer, but was given {layer!r}.")

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        self.shapes = [tuple(input_shape)]
        for layer in self.layers:
            self.shapes.append(_build_layer(layer, self.shapes[-1], rng))
        return self.shapes[-1]

    def forward(self, x: Array, context: Context) -> tuple[Array, list[Any]]:
        caches, may_overwrite_input = [], context.may_overwrite_input
        for layer in self.layers:
            context.may_overwrite_input = may_overwrite_input and layer.reads_context_flags
            x, cache = layer.forward(x, context)
            caches.append(cache)
            may_overwrite_input = layer.returns_new_arrays
        context.may_overwrite_input = False
        return x, caches

    def backward(self, grad_output: Any, cache: list[Any], context: Context) -> Any:
        needs_grad_input, may_overwrite_input = context.needs_grad_input, False
        for index in reversed(range(len(self.layers))):
            layer = self.layers[index]
            context.may_overwrite_input = may_overwrite_input and layer.reads_context_flags
            context.needs_grad_input = needs_grad_input or index > 0 or not layer.reads_context_flags
            grad_output = layer.backward(grad_output, cache[index], context)
            may_overwrite_input = layer.returns_new_arrays
        context.may_overwrite_input, context.needs_grad_input = False, needs_grad_input
        return grad_output

    def get_foldable_weights(self, index: int) -> Weights | None:
        """Return the weights of layers[index], if it is dense and nothing else uses them."""
        layer = self.layers[index]
        if not layer.is_dense:
            return None
        (weights,) = layer.list_weights()
        return weights if sum(weights in other.list_parameters() for other in self.layers) == 1 else None


class Residual(Sequential):
    """y = x + f(x), where f is the enclosed layers. He, Zhang, Ren and Sun 2015, arXiv 1512.03385."""

    returns_new_arrays = True

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        if (output_shape := super().build(input_shape, rng)) != tuple(input_shape):
            raise ShapeError(
                f"its layers must keep that shape, but their output shape is {'x'.join(map(str, output_shape))}"
            )
        return output_shape

    def forward(self, x: Array, context: Context) -> tuple[Array, list[Any]]:
        y, caches = super().forward(x, context)
        return x + y, caches

    def backward(self, grad_output: Array, cache: list[Any], context: Context) -> Any:
        return grad_output + super().backward(grad_output, cache, context)


def convert_to_sequential(network: Any) -> Sequential:
    """Wrap a layer or a list of layers. A subclass of Sequential is wrapped too, since it may compute anything."""
    return (
        network
        if type(network) is Sequential
        else Sequential(network if isinstance(network, list | tuple) else [network])
    )


def _build_layer(layer: Layer, input_shape: Shape, rng: np.random.Generator) -> Shape:
    """A layer that is already built, such as one from a trained model, keeps its arrays."""
    parameters, buffers = layer.list_parameters(), layer.get_buffers()
    try:
        output_shape = layer.build(input_shape, rng)
        if not isinstance(layer, Sequential) and set(parameters) - set(layer.list_parameters()):
            _restore_arrays(layer, parameters, buffers)
    except ShapeError as error:
        if error.layer is None:
            error.layer, error.input_shape = layer, input_shape
        raise
    if not isinstance(output_shape, tuple | list):
        raise UsageError(f"{type(layer).__name__}.build must return the output shape, but returned {output_shape!r}.")
    for owner in [layer] if isinstance(layer, Sequential) else layer.list_layers():
        prefix = f"In {type(layer).__name__}, " * (owner is not layer) + type(owner).__name__
        for name, *_, value in owner.iterate_attributes():
            if isinstance(value, Parameter):
                value.name = f"{prefix}.{name}"
    return tuple(map(int, output_shape))


def _restore_arrays(layer: Layer, parameters: list[Parameter], buffers: list[Array]) -> None:
    old: list[Any] = [*parameters, *buffers]
    new: list[Any] = [*layer.list_parameters(), *layer.get_buffers()]
    if [math.prod(each.shape) for each in old] != [math.prod(each.shape) for each in new]:
        raise ShapeError("it is already built for another input size. Use a new layer")
    for source, target in zip(parameters, new, strict=False):
        if source.is_initialized:
            target.value = source.value.reshape(target.shape)
    layer.set_buffers([a.reshape(b.shape) for a, b in zip(buffers, layer.get_buffers(), strict=True)])
