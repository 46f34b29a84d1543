"""Comparing gradients with central differences: (E(w + ε) − E(w − ε)) / 2ε."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mnist_bp.arrays import Array, Indices, Shape
from mnist_bp.errors import UserError
from mnist_bp.nn import Context, Layer, Loss, Parameter, Sequential, Weights
from mnist_bp.nn.layers import convert_to_sequential
from mnist_bp.nn.spec import build_network
from mnist_bp.nn.tracing import trace_layer_inputs, validate_interface

EPSILON, MIN_EPSILON = 1e-4, 1e-6
TOLERANCE = 1e-4  # four significant digits
ROUNDING_ERROR = 30 * 2.0**-52  # in a loss of about 1
ENTRIES_PER_KIND = 16
DIRECTION_COUNT = 4
BATCH_SIZE = 4
BIAS_PERTURBATION, PARAMETER_PERTURBATION = 0.01, 0.2


class CheckOptions(NamedTuple):
    epsilon: float = EPSILON
    every_entry: bool = False
    on_entry: Callable[[], object] = lambda: None


DEFAULT_OPTIONS = CheckOptions()


class CheckedArray(NamedTuple):
    name: str
    layer: int
    values: Array  # float64, perturbed in place and restored
    gradient: Array


@dataclass
class ArrayReport:
    name: str
    layer: int | None  # None for a check of all layers at once
    checked_count: int = 0
    near_zero_count: int = 0  # of those: so near 0 that rounding hides the fourth digit
    kink_count: int = 0
    worst_error: float = 0.0
    worst_entry: tuple[int, ...] | None = None
    expected: float | None = None  # by central differences
    actual: float | None = None  # by backpropagation

    def record_comparison(self, expected: float, actual: float, floor: float, entry: tuple[int, ...] | None) -> None:
        error = _compute_relative_error(expected, actual, floor)
        self.checked_count += 1
        self.near_zero_count += max(abs(expected), abs(actual)) < floor
        if error > self.worst_error or self.checked_count == 1:
            self.worst_error, self.worst_entry = error, entry
            self.expected, self.actual = (value if math.isfinite(value) else None for value in (expected, actual))


@dataclass(frozen=True, repr=False)
class Report:
    rows: list[ArrayReport]
    faulty_class: str | None = None  # the layer or loss whose backward fails when it is checked alone

    @property
    def array_rows(self) -> list[ArrayReport]:
        return [row for row in self.rows if row.layer is not None]

    @property
    def verified_count(self) -> int:
        return sum(row.checked_count - row.near_zero_count for row in self.array_rows)

    @property
    def failed_row(self) -> ArrayReport | None:
        """A wrong gradient propagates to every earlier layer, so the fault is at the last layer that fails."""
        failed = [row for row in self.rows if row.worst_error > TOLERANCE]
        return max(failed, key=lambda row: -2 if row.layer is None else row.layer, default=None)

    @property
    def passed(self) -> bool:
        return self.failed_row is None and self.verified_count > 0

    @property
    def max_relative_error(self) -> float:
        return max(row.worst_error for row in self.rows)

    @property
    def unverified_names(self) -> list[str]:
        return [row.name for row in self.rows if row.checked_count == row.near_zero_count]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if row := self.failed_row:
            is_in_layer = row.layer is not None and not row.name.startswith(("parameters", "input"))
            location = f"layer {row.layer}, at " * is_in_layer + f"{row.name}{list(row.worst_entry or ()) or ''}"
            expected, actual = (math.nan if value is None else value for value in (row.expected, row.actual))
            cause = f"\n{self.faulty_class}.backward is wrong." * bool(self.faulty_class)
            return f"FAILED in {location}: expected {expected:.6e}, but backpropagation gave {actual:.6e}.{cause}"
        if not self.verified_count:
            return "NOT VERIFIED: every gradient is near 0 or at a kink, so there was nothing to compare."
        lines = [f"Passed: {self.verified_count:,} entries agree to at least 4 significant digits."]
        if near_zero_count := sum(row.near_zero_count for row in self.array_rows):
            lines.append(f"Another {near_zero_count:,} are near 0, and agree as far as rounding allows.")
        if self.unverified_names:
            lines.append(f"Not verified, since every entry is near 0 or at a kink: {', '.join(self.unverified_names)}")
        return "\n".join(lines)


def check_function(
    loss: Callable[[], float],
    parameters: Sequence[Array],
    gradients: Sequence[Array],
    *,
    epsilon: float = EPSILON,
    every_entry: bool = False,
) -> Report:
    """Check that `gradients` are those of `loss()` with respect to `parameters`, float64 arrays that it reads."""
    if not len(parameters) or len(parameters) != len(gradients):
        raise UserError(f"There are {len(parameters)} parameters and {len(gradients)} gradients. Give one for each.")
    arrays = [CheckedArray(f"parameters[{n}]", n, parameters[n], gradients[n]) for n in range(len(parameters))]
    return _check_arrays(loss, arrays, CheckOptions(epsilon, every_entry))


def check_network(
    network: Layer | Sequence[Layer],
    input_shape: Shape | int = (),
    *,
    loss: Loss | None = None,
    inputs: Array | None = None,
    epsilon: float = EPSILON,
    every_entry: bool = False,
) -> Report:
    """Check a float64 copy of a network or a layer on `inputs`, or on normal random ones of `input_shape`."""
    if not (input_shape or inputs is not None) or not isinstance(loss, Loss | None):
        raise UserError("Give input_shape, the shape of one sample, and as loss an instance of nn.Loss or None.")
    rng, copy = np.random.default_rng(0), deepcopy(convert_to_sequential(network))
    x = rng.standard_normal((*np.atleast_1d(input_shape), BATCH_SIZE)) if inputs is None else np.array(inputs, float)
    build_network(copy, x.shape[:-1], rng)
    validate_interface(copy, loss, None if inputs is None else x)
    copy.set_dtype(np.float64)
    perturb_parameters(copy, rng)
    if not np.isfinite(copy.forward(x, Context(training=True))[0]).all():
        raise UserError("The output is not finite on these inputs. Give inputs, an array with the batch axis last.")
    return _add_faulty_class(_check_layer(copy, loss, x, CheckOptions(epsilon, every_entry)), copy, loss, x)


def perturb_parameters(network: Layer, rng: np.random.Generator) -> None:
    """A bias of 0 can put a ReLU exactly on its kink, and a gain of 1 hides a missing factor."""
    for parameter in network.list_parameters():
        if isinstance(parameter, Weights):
            biases = parameter.value[-1]
            biases += (biases == 0) * rng.uniform(-BIAS_PERTURBATION, BIAS_PERTURBATION, biases.shape)
        else:
            parameter.value += rng.uniform(-PARAMETER_PERTURBATION, PARAMETER_PERTURBATION, parameter.shape)


def check_network_gradients(
    network: Sequential,
    loss: Loss | None,
    x: Array,
    compute_loss: Callable[[], float],
    gradients: Mapping[Parameter, Array],
    options: CheckOptions,
) -> Report:
    """Check `gradients`, found by any means, and on failure name the class whose backward is wrong."""
    return _add_faulty_class(_check_arrays(compute_loss, _list_arrays(network, gradients), options), network, loss, x)


def _list_arrays(network: Layer, gradients: Mapping[Parameter, Array]) -> list[CheckedArray]:
    arrays = []
    for index, group in enumerate(network.list_parameter_groups()):
        for parameter in group:
            value, gradient = parameter.value, gradients[parameter]
            if isinstance(parameter, Weights):
                arrays += [CheckedArray(f"w{index}", index, value[:-1], gradient[:-1])]
                arrays += [CheckedArray(f"b{index}", index, value[-1], gradient[-1])]
            else:
                arrays += [CheckedArray(f"{parameter.name.rpartition('.')[2]}{index}", index, value, gradient)]
    return arrays


def _check_layer(layer: Layer, loss: Loss | None, x: Array, options: CheckOptions) -> Report:
    """With no `loss`, the objective is a random linear function of the output."""
    rng, context = np.random.default_rng(1), Context(training=True)
    y, cache = layer.forward(x, context)
    if loss is None:
        grad_output = rng.standard_normal(y.shape) / y.size**0.5
        compute_objective: Callable[[Array], Any] = partial(np.multiply, grad_output.copy())
    else:
        targets = loss.create_targets(rng.integers(len(y), size=(int(y.shape[1]),)), len(y), dtype=np.float64)
        grad_output = loss.backward(y, targets)

        def compute_objective(logits: Array) -> Array:
            return loss.forward(logits, targets)

    def compute_loss() -> float:
        return float(compute_objective(layer.forward(x, Context(training=True))[0]).sum())

    grad_input = np.asarray(layer.backward(grad_output, cache, context))
    arrays = [CheckedArray("input", -1, x, grad_input), *_list_arrays(layer, context.gradients)]
    return _check_arrays(compute_loss, arrays, options)


def _add_faulty_class(report: Report, network: Sequential, loss: Loss | None, x: Array) -> Report:
    if not report.failed_row:
        return report
    for layer, inputs in trace_layer_inputs(network, x):
        if _check_layer(layer, None, inputs, DEFAULT_OPTIONS).failed_row:
            return replace(report, faulty_class=type(layer).__name__)
    logits = network.forward(x, Context(training=True))[0]
    if loss and _check_layer(Sequential([]), loss, logits, DEFAULT_OPTIONS).failed_row:
        return replace(report, faulty_class=type(loss).__name__)
    return report


def _check_arrays(loss: Callable[[], float], arrays: Sequence[CheckedArray], options: CheckOptions) -> Report:
    # The gradients are copied, since loss() might write to them.
    arrays = [array._replace(gradient=np.array(array.gradient, np.float64)) for array in arrays]
    _validate_arguments(loss, arrays, options.epsilon)
    estimator, rng, rows = _SlopeEstimator(loss, options.epsilon), np.random.default_rng(0), []
    for name, layer, values, gradient in arrays:
        rows.append(ArrayReport(name, layer))
        indices: Iterable[int] = range(values.size) if options.every_entry else _sample_entries(gradient, rng).tolist()
        for index in indices:
            entry = tuple(map(int, np.unravel_index(index, values.shape)))
            estimator.compare_slope(
                rows[-1], partial(_perturb_entry, values, entry, values[entry]), gradient[entry], entry
            )
            options.on_entry()

    # Along a direction d the slope is g · d, which involves every parameter at once.
    rows.append(ArrayReport("random direction", None))
    starts = [array.values.copy() for array in arrays]
    for _ in range(DIRECTION_COUNT):
        direction = [rng.standard_normal(array.values.shape) for array in arrays]
        norm = math.sqrt(sum(float(np.vdot(d, d)) for d in direction))
        slope = sum(float(np.vdot(array.gradient, d)) for array, d in zip(arrays, direction, strict=True)) / norm
        move = partial(_perturb_arrays, arrays, starts, [d / norm for d in direction])
        estimator.compare_slope(rows[-1], move, slope, None)
    return Report(rows)


def _perturb_entry(values: Array, entry: tuple[int, ...], start: float, distance: float) -> None:
    values[entry] = start + distance


def _perturb_arrays(
    arrays: Sequence[CheckedArray], starts: list[Array], direction: list[Array], distance: float
) -> None:
    for array, start, d in zip(arrays, starts, direction, strict=True):
        array.values[...] = start + distance * d


def _compute_relative_error(expected: float, actual: float, floor: float) -> float:
    error = abs(expected - actual) / max(abs(expected), abs(actual), floor)
    return error if math.isfinite(error) else 2.0  # the maximum for finite values


class _Estimate(NamedTuple):
    slope: float
    asymmetry: float  # between the right and the left difference
    floor: float  # below this, a slope has fewer than four significant digits


class _SlopeEstimator:
    def __init__(self, loss: Callable[[], float], epsilon: float) -> None:
        self.loss, self.initial_loss = loss, float(loss())
        self.steps = [epsilon / 10**n for n in range(1 + max(2, round(math.log10(epsilon / MIN_EPSILON))))]

    def compare_slope(
        self, row: ArrayReport, move: Callable[[float], None], actual: float, entry: tuple[int, ...] | None
    ) -> None:
        """High curvature or a nearby kink biases the estimate, so a mismatch is retried with smaller steps."""
        estimates, actual = [], float(actual)
        for step in self.steps:
            estimates.append(self._estimate_slope(move, step))
            slope, _, floor = estimates[-1]
            if _compute_relative_error(slope, actual, floor) <= TOLERANCE / (10 if len(estimates) == 1 else 1):
                break
        else:
            # Where E is smooth, the estimates converge and the asymmetry shrinks with the step. At a kink they do not.
            *_, coarse, fine = estimates
            is_diverging = abs(coarse.slope - fine.slope) > abs(fine.slope - actual) / 2
            if math.isfinite(actual) and (is_diverging or fine.asymmetry > coarse.asymmetry / 2 + TOLERANCE * floor):
                row.kink_count += 1
                return
        row.record_comparison(slope, actual, floor, entry)

    def _estimate_slope(self, move: Callable[[float], None], step: float) -> _Estimate:
        try:
            move(step)
            right = (float(self.loss()) - self.initial_loss) / step
            move(-step)
            left = (self.initial_loss - float(self.loss())) / step
        finally:
            move(0)
        floor = ROUNDING_ERROR * max(1, abs(self.initial_loss)) / step / TOLERANCE
        return _Estimate((left + right) / 2, abs(right - left), floor)


def _validate_arguments(loss: Callable[[], float], arrays: Sequence[CheckedArray], epsilon: float) -> None:
    if not 0 < epsilon < 1:
        raise UserError(f"epsilon is {epsilon}, but must be between 0 and 1.")
    for name, _, values, gradient in arrays:
        if not isinstance(values, np.ndarray) or values.dtype != np.float64 or not values.flags.writeable:
            raise UserError(
                f"{name} must be a writable NumPy array of float64. In a narrower type, rounding hides the "
                "difference that is being measured."
            )
        if values.shape != gradient.shape:
            raise UserError(f"{name} is shaped {values.shape}, but its gradient is {gradient.shape}.")
    first = loss()
    if np.ndim(first) or not math.isfinite(first) or first != loss():
        raise UserError("loss() must return one finite number, the same at every call. Seed any random numbers in it.")


def _sample_entries(gradient: Array, rng: np.random.Generator) -> Indices:
    """Return the largest entries, some other nonzero ones, and some of any kind, in case a zero is wrong."""
    magnitudes = np.abs(gradient).ravel()
    kinds = np.argsort(-magnitudes)[:ENTRIES_PER_KIND], np.flatnonzero(magnitudes), np.arange(len(magnitudes))
    return np.unique(np.concatenate([rng.permutation(kind)[:ENTRIES_PER_KIND] for kind in kinds]))
