"""The interface through which the rest of the package knows a layer: Parameter, Context and Layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from mnist_bp.arrays import Array, Shape, get_array_module, is_array
from mnist_bp.errors import UsageError
from mnist_bp.nn.initializers import draw_weights


class Parameter:
    """An array that the optimizer updates. A layer keeps it in an attribute, or in a list or dict in an attribute."""

    name = "A parameter"  # Sequential.build replaces it with "Class.attribute"

    def __init__(self, value: Any) -> None:
        self.value: Array = get_array_module(value).asarray(value)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def is_initialized(self) -> bool:
        return "value" in vars(self)


class Weights(Parameter):
    """A (fan_in + 1, output_count) matrix whose last row holds the biases. --init and FOOF apply to these."""

    def __init__(
        self, kernel_shape: Shape | int, output_count: int, rng: np.random.Generator, use_count: int = 1
    ) -> None:
        # The shape of the inputs to one output.
        self.kernel_shape: Shape = (kernel_shape,) if isinstance(kernel_shape, int) else kernel_shape
        self.use_count = use_count  # products with each sample: a convolution has one for each patch
        self.output_count, self._seed = output_count, rng.integers(2**63)

    @property
    def shape(self) -> Shape:
        return math.prod(self.kernel_shape) + 1, self.output_count

    @cached_property
    def value(self) -> Array:  # type: ignore[override]
        """He initialization, on first use: --init or a loaded model usually assigns the value before that."""
        return draw_weights(self.shape, "he", np.random.default_rng(self._seed))


class Context:
    """The state of one forward and backward pass. Layers keep none, so threads can share them without locks."""

    # Sequential sets these two before it calls a layer that has `reads_context_flags`.
    may_overwrite_input = False  # whether the layer may overwrite x, or grad_output
    needs_grad_input = True  # if not, backward may return None

    def __init__(self, training: bool = False, rng: Any = 0) -> None:
        """`rng` is a seed, a generator, or a function that returns a generator."""
        self.training = training
        self.gradients: dict[Parameter, Array] = {}
        self.buffer_updates: list[tuple[Layer, str, Array]] = []
        self.observed_inputs: dict[Weights, Array] = {}
        self._rng_source = rng

    @cached_property
    def rng(self) -> np.random.Generator:
        source = self._rng_source
        return source() if callable(source) else np.random.default_rng(source)

    def add_gradient(self, parameter: Parameter, gradient: Array, copy: bool = True) -> None:
        """Add to ∂E/∂parameter. With copy=False, `gradient` must be a new array: the optimizer overwrites it."""
        if not isinstance(parameter, Parameter):
            raise UsageError(f"add_gradient takes an nn.Parameter, not a {type(parameter).__name__}.")
        value = parameter.value
        if copy or gradient.dtype != value.dtype:
            gradient = get_array_module(value).array(gradient, value.dtype)
        if gradient.shape != value.shape:
            raise UsageError(f"{parameter.name} has shape {value.shape}, but its gradient has shape {gradient.shape}.")
        if parameter in self.gradients:
            self.gradients[parameter] += gradient
        else:
            self.gradients[parameter] = gradient

    def get_gradient(self, parameter: Parameter) -> Array:
        if parameter not in self.gradients:
            raise UsageError(
                f"{parameter.name} received no gradient. Call context.add_gradient for it in every backward, "
                "with zeros if it should not change."
            )
        return self.gradients[parameter]

    def update_buffer(self, layer: "Layer", name: str, value: Array) -> None:
        """Give the array attribute `name` this value after the step, averaged over the shards of the batch."""
        self.buffer_updates.append((layer, name, value))

    def observe_inputs(self, weights: Weights, inputs: Array) -> None:
        """Record the (..., fan_in + 1, batch_size) columns that `weights` multiplies, for FOOF."""
        self.observed_inputs[weights] = inputs


class Component(ABC):
    """A layer, loss or optimizer. It records its constructor's arguments, from which a saved model rebuilds it."""

    constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        component = super().__new__(cls)
        vars(component)["constructor_arguments"] = args, kwargs
        return component

    def __init__(self) -> None:  # noqa: B027 - object.__init__ would ignore surplus arguments
        pass

    def __init_subclass__(cls) -> None:
        # These flags describe the methods, so a class that overrides a method does not inherit them.
        for flag in ("reads_context_flags", "returns_new_arrays", "is_dense", "is_elementwise"):
            owner = next((base for base in cls.__mro__ if flag in vars(base)), cls)
            methods = "forward", "backward", "update_parameter"
            if any(getattr(cls, name, None) is not getattr(owner, name, None) for name in methods):
                setattr(cls, flag, False)

    def iterate_attributes(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """Yield (attribute name, container, key, value), descending into lists, tuples and dicts."""

        def iterate_nested(name: str, container: Any, key: Any) -> Iterator[tuple[str, Any, Any, Any]]:
            value = container[key]
            yield name, container, key, value
            if isinstance(value, dict | list | tuple):
                for inner_key in value if isinstance(value, dict) else range(len(value)):
                    yield from iterate_nested(name, value, inner_key)

        for name in vars(self):
            if name != "constructor_arguments":
                yield from iterate_nested(name, vars(self), name)


class Layer(Component):
    """A function of a batch, with its derivative. It modifies neither its input nor itself."""

    reads_context_flags = False  # it reads context.may_overwrite_input or context.needs_grad_input
    returns_new_arrays = False  # nothing else refers to the arrays that forward and backward return
    is_dense = False  # it computes only Wᵀ x with its one Weights, so a linear map can be folded into it

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        """Create the parameters for samples of `input_shape`, and return the shape of an output sample."""
        return input_shape

    @abstractmethod
    def forward(self, x: Array, context: Context) -> tuple[Array, Any]:
        """Return the output, and a cache of what `backward` needs. x is (*input_shape, batch_size)."""

    @abstractmethod
    def backward(self, grad_output: Array, cache: Any, context: Context) -> Array | None:
        """From grad_output = ∂E/∂y, add each parameter's gradient to `context`, and return ∂E/∂x."""

    def list_layers(self) -> list["Layer"]:
        """Return this layer and every layer inside it, each once."""
        layers: dict[int, Layer] = {}
        stack = [self]
        while stack:
            if id(layer := stack.pop()) not in layers:
                layers[id(layer)] = layer
                stack += [value for *_, value in layer.iterate_attributes() if isinstance(value, Layer)][::-1]
        return list(layers.values())

    def list_parameter_groups(self) -> list[list[Parameter]]:
        """Return the parameters of each layer that has any. Reports number the layers in this order."""
        groups = [
            [value for *_, value in layer.iterate_attributes() if isinstance(value, Parameter)]
            for layer in self.list_layers()
        ]
        return [group for group in groups if group]

    def list_parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(parameter for group in self.list_parameter_groups() for parameter in group))

    def list_weights(self) -> list[Weights]:
        return [parameter for parameter in self.list_parameters() if isinstance(parameter, Weights)]

    def get_arrays(self) -> list[Array]:
        """Return each parameter's value, and then each buffer: any other array attribute, such as a running mean."""
        return [*(parameter.value for parameter in self.list_parameters()), *self.get_buffers()]

    def get_buffers(self) -> list[Array]:
        return [container[key] for container, key in self._locate_buffers()]

    def set_buffers(self, arrays: Sequence[Array]) -> None:
        for (container, key), values in zip(self._locate_buffers(), arrays, strict=True):
            container[key] = values

    def set_arrays(self, arrays: Sequence[Array]) -> None:
        parameters = self.list_parameters()
        for parameter, values in zip(parameters, arrays, strict=False):
            parameter.value = values
        self.set_buffers(arrays[len(parameters) :])

    def convert_arrays(self, convert: Callable[[Array], Array]) -> None:
        self.set_arrays([convert(values) for values in self.get_arrays()])

    def set_dtype(self, dtype: type) -> None:
        """Convert every parameter, and every floating-point buffer."""
        for parameter in self.list_parameters():
            parameter.value = parameter.value.astype(dtype, copy=False)
        self.convert_arrays(lambda values: values.astype(dtype, copy=False) if values.dtype.kind == "f" else values)

    def _locate_buffers(self) -> list[tuple[Any, Any]]:
        return [
            (container, key)
            for layer in self.list_layers()
            for _, container, key, value in layer.iterate_attributes()
            if is_array(value) and not isinstance(container, tuple)
        ]


def validate_sizes(layer: Layer, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise UsageError(f"{type(layer).__name__}: {name} must be a positive integer, not {size!r}.")
