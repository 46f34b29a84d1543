"""Trial passes through a network, which find the layer that breaks the interface."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from mnist_bp.arrays import Array, Shape, is_array
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Component, Context, Layer, Parameter
from mnist_bp.nn.layers import Sequential
from mnist_bp.nn.losses import Loss

TRIAL_BATCH_SIZE = 7  # unlike most layer sizes, so that a wrong axis shows


def trace_layer_inputs(network: Sequential, x: Array) -> list[tuple[Layer, Array]]:
    """Return each layer of a copy of `network` with the input that it received. Inner layers precede outer ones."""
    network, calls = deepcopy(network), []

    def record_input(layer: Layer, forward: Callable[..., Any], x: Array, context: Context) -> Any:
        original, result = x.copy(), forward(x, context)
        calls.append((layer, original))
        return result

    _intercept_calls(network, "forward", record_input)
    network.forward(x, Context(training=True))
    for layer in network.list_layers():
        vars(layer).pop("forward", None)
    return calls


def validate_interface(network: Sequential, loss: Loss | None, x: Array | None = None) -> None:
    """Raise an error that names the class, for the faults that would otherwise train silently or fail elsewhere."""
    network, rng = deepcopy(network), np.random.default_rng(0)
    x = draw_trial_inputs(network) if x is None else x
    output_shapes: dict[int, list[Shape]] = defaultdict(list)
    input_shapes: dict[int, list[Shape]] = defaultdict(list)
    for container in network.list_layers():
        if isinstance(container, Sequential):
            for layer, shape in zip(container.layers, container.shapes[1:], strict=False):
                output_shapes[id(layer)].append((*shape, x.shape[-1]))
    _intercept_calls(network, "forward", partial(_validate_forward, input_shapes, output_shapes))
    _intercept_calls(network, "backward", partial(_validate_backward, input_shapes))

    network.forward(x, Context())
    context = Context(training=True)
    logits, cache = network.forward(x, context)
    network.backward(np.ones_like(logits), cache, context)
    for parameter in network.list_parameters():
        context.get_gradient(parameter)
    if loss is not None:
        _validate_loss(loss, logits, loss.create_targets(rng.integers(len(logits), size=x.shape[-1:]), len(logits)))


def validate_rebuilt_copy(network: Sequential, loss: Loss, copy: Sequential, copied_loss: Loss) -> None:
    """Raise an error that names the class, unless what was rebuilt from a file computes what the original does."""
    x = draw_trial_inputs(network)
    for layer, copied_layer in zip(network.layers, copy.layers, strict=True):
        for training in (True, False):
            y, copied_y = (each.forward(x, Context(training))[0] for each in (layer, copied_layer))
            _require_same_result(layer, y, copied_y)
        x = y
    targets = loss.create_targets(np.arange(TRIAL_BATCH_SIZE) % len(x), len(x))
    _require_same_result(loss, loss.backward(x, targets), copied_loss.backward(x, targets))


def draw_trial_inputs(network: Sequential) -> Array:
    return np.random.default_rng(0).random((*network.shapes[0], TRIAL_BATCH_SIZE), np.float32)


def take_snapshot(component: Component) -> list[object]:
    """Return a comparable copy of the attributes. Scalar attributes, such as a call counter, are left out."""
    snapshot: list[object] = []
    for name, container, _, value in component.iterate_attributes():
        value = value.value if isinstance(value, Parameter) else value
        if is_array(value):
            snapshot.append((name, value.tobytes()))
        elif container is not vars(component) and isinstance(value, int | float | np.generic):
            snapshot.append((name, repr(value)))
    return snapshot


def _require_same_result(component: Component, expected: Array, actual: Array) -> None:
    if expected.shape != actual.shape or not np.allclose(expected, actual, 1e-4, 1e-5, equal_nan=True):
        raise UsageError(
            f"{type(component).__name__} cannot be saved: a copy rebuilt from its constructor's arguments and its "
            "attributes gives other results. Pass everything that it depends on to its constructor."
        )


def _intercept_calls(network: Sequential, method: str, wrapper: Callable[..., Any]) -> None:
    for layer in network.list_layers()[1:]:
        vars(layer)[method] = partial(wrapper, layer, getattr(layer, method))


def _call_without_side_effects(layer: Layer, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
    values, *_, context = arguments
    original, snapshot, may_overwrite = values.tobytes(), take_snapshot(layer), context.may_overwrite_input
    try:
        result = method(*arguments)
    except AttributeError as error:
        if type(layer).__module__.startswith("mnist_bp.") and error.obj is layer:
            raise UsageError(f"{name} was called before build. Call it in the enclosing layer's build.") from None
        raise
    if not may_overwrite and values.tobytes() != original:
        argument = "its input" if name.endswith("forward") else "grad_output"
        raise UsageError(f"{name} modified {argument}, which another layer may still need. Return a new array.")
    if take_snapshot(layer) != snapshot:
        raise UsageError(
            f"{name} changed the layer's attributes, which threads share. Pass values from forward to backward in the "
            "cache, and use context.add_gradient for a parameter and context.update_buffer for a running statistic."
        )
    return result


def _validate_forward(
    input_shapes: dict[int, list[Shape]],
    output_shapes: dict[int, list[Shape]],
    layer: Layer,
    forward: Callable[..., Any],
    x: Array,
    context: Context,
) -> tuple[Array, Any]:
    name, original, rng = f"{type(layer).__name__}.forward", x.copy(), deepcopy(context.rng)
    input_shapes[id(layer)].append(x.shape)
    result = _call_without_side_effects(layer, name, forward, x, context)
    if not (isinstance(result, tuple) and len(result) == 2 and is_array(y := result[0])):
        raise UsageError(f"{name} must return a pair: the output array, and the cache.")
    if y.shape not in (expected_shapes := output_shapes.get(id(layer), [y.shape])):
        raise UsageError(f"{name} returned shape {y.shape}, but its build method implies {expected_shapes[0]}.")
    if not type(layer).__module__.startswith("mnist_bp."):
        repeated_y, _ = forward(original, Context(context.training, rng))
        if not np.allclose(repeated_y, y, atol=1e-5, equal_nan=True):
            raise UsageError(f"{name} is nondeterministic. Draw random numbers from context.rng only.")
    for owner, key, value in context.buffer_updates:
        if not is_array(buffer := vars(owner).get(key, 0)) or np.shape(buffer) != np.shape(value):
            raise UsageError(f"{name} updates the buffer {key!r}, which must be an array of shape {np.shape(value)}.")
    for weights, inputs in context.observed_inputs.items():
        if inputs.shape[-2:-1] != weights.shape[:1]:
            raise UsageError(f"{name} observed inputs of shape {inputs.shape} for weights of shape {weights.shape}.")
    return y, result[1]


def _validate_backward(
    input_shapes: dict[int, list[Shape]],
    layer: Layer,
    backward: Callable[..., Any],
    grad_output: Array,
    cache: Any,
    context: Context,
) -> Any:
    name, earlier_parameters = f"{type(layer).__name__}.backward", set(context.gradients)
    grad_input = _call_without_side_effects(layer, name, backward, grad_output, cache, context)
    if not is_array(grad_input) or grad_input.shape not in input_shapes.get(id(layer), [grad_input.shape]):
        found = f"shape {grad_input.shape}" if is_array(grad_input) else type(grad_input).__name__
        raise UsageError(f"{name} returned {found}, but the gradient must have the shape of its input.")
    if context.gradients.keys() - earlier_parameters - set(layer.list_parameters()):
        raise UsageError(
            f"{name} added a gradient for a parameter that would not be trained. Keep each parameter in an attribute "
            "of the layer, or in a list or dict there."
        )
    return grad_input


def _validate_loss(loss: Loss, logits: Array, targets: Array) -> None:
    for method, expected_shape in (("forward", logits.shape[1:]), ("backward", logits.shape)):
        name, arguments = f"{type(loss).__name__}.{method}", [logits.copy(), targets.copy()]
        if (shape := np.shape(getattr(loss, method)(*arguments))) != expected_shape:
            raise UsageError(f"{name} returned shape {shape} for logits of {logits.shape}; expected {expected_shape}.")
        if [values.tobytes() for values in arguments] != [logits.tobytes(), targets.tobytes()]:
            raise UsageError(f"{name} modified the logits or the targets. Return a new array.")
