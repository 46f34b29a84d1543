"""Measuring the network between steps: its errors, gradient norms, layer inputs and calibration."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from mnist_bp.arrays import Array, Indices, get_array_module, to_numpy
from mnist_bp.calibration import fit_class_offsets, fit_inverse_temperature
from mnist_bp.data.dataset import Split, to_columns
from mnist_bp.model import list_inference_batches
from mnist_bp.nn import Context, Parameter
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.loader import Loader
from mnist_bp.training.randomness import Purpose, create_rng
from mnist_bp.training.splits import Splits
from mnist_bp.training.state import TrainingState
from mnist_bp.training.step import Batch, backpropagate
from mnist_bp.utils.threads import parallel_map

# These limit the measurements to a small fraction of an epoch.
TRAINING_ERROR_SAMPLES = 1000
GRADIENT_SAMPLES = 100
PROBE_SAMPLES, PATCHES_PER_SAMPLE = 1024, 2

MIN_CALIBRATION_ERRORS, CALIBRATION_SAMPLES = 20, 3000
TRAINING_SAMPLES_WEIGHT = 20  # in calibration, all training samples together count as this many validation samples


@np.errstate(all="ignore")
def measure_epoch(state: TrainingState, splits: Splits, learning_rate: float) -> tuple[EpochMetrics, float | None]:
    """Return the metrics of the epoch that has just ended, and the inverse temperature for its parameters."""
    train, validation = splits.get_samples(splits.train_indices[:TRAINING_ERROR_SAMPLES]), splits.validation
    logits, validation_logits = _compute_split_logits(state, train), None
    metrics = EpochMetrics(
        state.epoch + 1,
        state.loss_sum / state.epoch_size,
        None,
        learning_rate,
        state.seconds,
        _compute_error(logits, train),
        gradients=measure_gradient_norms(state, state.create_batch(train[:GRADIENT_SAMPLES])),
    )
    if state.validation_curve is not None:
        error, loss = state.validation_curve[state.epoch].tolist()
        return metrics._replace(validation_error=error, validation_loss=loss), state.inverse_temperature
    if validation:
        validation_logits, error, loss = measure_validation(state, validation)
        metrics = metrics._replace(validation_error=error, validation_loss=loss)
    return metrics, _calibrate(state, splits, validation_logits, lambda: (logits, train.labels))


@np.errstate(all="ignore")
def measure_validation(state: TrainingState, validation: Split) -> tuple[Array, float, float]:
    """Return the logits, the error and the loss."""
    logits = _compute_split_logits(state, validation)
    loss = state.loss.forward(logits, state.create_targets(validation.labels)).mean()
    return logits, _compute_error(logits, validation), float(loss)


@np.errstate(all="ignore")
def adjust_outputs(state: TrainingState, splits: Splits) -> None:
    """Set the result's class offsets and inverse temperature. Neither ever depends on the test set."""
    result = replace(state, network=state.copy_result_network())

    @cache
    def score_training_samples() -> tuple[Array, Indices]:
        """Freshly augmented training images are the closest substitute for unseen ones."""
        train = splits.get_samples(splits.train_indices[:CALIBRATION_SAMPLES])
        x = Loader(result, splits).augment_inputs(train.inputs, 0, create_rng(state.config.seed, Purpose.CALIBRATION))
        return _compute_logits(result, len(train), lambda rows: x[..., rows]), train.labels

    def score_with_offsets() -> tuple[Array, Indices]:
        logits, labels = score_training_samples()
        return add_class_offsets(state, logits), labels

    validation, metrics = splits.validation, state.result_metrics
    logits = _compute_split_logits(result, validation) if validation else None
    if validation and logits is not None and state.config.validation != "test":
        set_class_offsets(state, splits, logits, validation.labels)
    else:
        set_class_offsets(state, splits, *score_training_samples())
    if validation and logits is not None and metrics:
        logits = add_class_offsets(state, logits)
        state.history[metrics.epoch - 1] = metrics._replace(validation_error=_compute_error(logits, validation))
    state.inverse_temperature = _calibrate(state, splits, logits, score_with_offsets)


def set_class_offsets(state: TrainingState, splits: Splits, logits: Array, labels: Indices) -> None:
    counts = np.bincount(splits.class_indices[splits.train_indices], minlength=len(logits))
    offsets = fit_class_offsets(logits, labels, counts, state.config.class_weight)
    state.class_offsets = None if offsets is None else offsets.astype(np.float32)


def add_class_offsets(state: TrainingState, logits: Array) -> Array:
    return logits if state.class_offsets is None else logits + state.class_offsets[:, None]


def measure_test_error(state: TrainingState, test: Split) -> float:
    model = state.to_model().to_device(state.config.device)
    return float((model.predict_top_two(test.inputs, state.thread_count).class_indices[0] != test.labels).mean())


def measure_gradient_norms(state: TrainingState, batch: Batch) -> tuple[float, ...]:
    """For each layer that has parameters."""
    context = state.create_step().create_context(state.step)
    backpropagate(state.network, state.loss, batch, context, len(batch))
    return tuple(
        math.hypot(*(float(to_numpy(np.linalg.norm(context.get_gradient(parameter).ravel()))) for parameter in group))
        for group in state.parameter_groups
    )


def observe_layer_inputs(state: TrainingState, loader: Loader, step: int) -> None:
    """Pass the optimizer a sample of the columns that each Weights multiplies."""
    rng, plain = create_rng(state.config.seed, Purpose.PROBE, step), state.create_step()
    x = loader.draw_inputs(PROBE_SAMPLES, rng)
    columns: dict[Parameter, list[Array]] = defaultdict(list)
    for index, rows in enumerate(list_inference_batches(state.floats_per_sample, PROBE_SAMPLES, state.is_on_gpu)):
        state.network.forward(x[..., rows], context := plain.create_context(step, index))
        for weights, inputs in context.observed_inputs.items():
            columns[weights].append(inputs if inputs.ndim == 2 else _sample_patches(inputs, rng))

    def observe_inputs(weights: Parameter) -> None:
        state.optimizer.observe_inputs(np.hstack(columns[weights]), plain.optimizer_state[weights])

    parallel_map(observe_inputs, list(columns), state.thread_count)


def _sample_patches(patches: Array, rng: np.random.Generator) -> Array:
    *grid_shape, _, batch_size = patches.shape
    draws = rng.integers((*grid_shape, batch_size), size=(batch_size * PATCHES_PER_SAMPLE, patches.ndim - 1))
    *position, sample = get_array_module(patches).asarray(draws).T
    columns: Array = patches[*position, :, sample].T
    return columns


def _calibrate(
    state: TrainingState,
    splits: Splits,
    validation_logits: Array | None,
    score_training_samples: Callable[[], tuple[Array, Indices]],
) -> float:
    """Fit the inverse temperature on the validation samples, and on training samples where those are too few."""
    if splits.validation is None or validation_logits is None or state.config.validation == "test":
        return fit_inverse_temperature(*score_training_samples())
    validation_labels = splits.validation.labels
    if state.config.distortion and splits.augmentation:  # calibration needs errors, and augmented images give many
        if (validation_logits.argmax(axis=0) != validation_labels).sum() >= MIN_CALIBRATION_ERRORS:
            return fit_inverse_temperature(validation_logits, validation_labels)
        return fit_inverse_temperature(*score_training_samples())
    # Unaugmented training samples alone would make it overconfident, and a few validation samples alone are noisy.
    logits, labels = score_training_samples()
    weights = np.repeat([1, min(1, TRAINING_SAMPLES_WEIGHT / len(labels))], [len(validation_labels), len(labels)])
    return fit_inverse_temperature(
        np.hstack([validation_logits, logits]), np.hstack([validation_labels, labels]), weights.astype(logits.dtype)
    )


def _compute_split_logits(state: TrainingState, split: Split) -> Array:
    return _compute_logits(
        state, len(split), lambda rows: state.transform_columns(to_columns(state.xp.asarray(split.inputs[rows])))
    )


def _compute_logits(state: TrainingState, count: int, get_inputs: Callable[[slice], Array]) -> Array:
    def forward_batch(rows: slice) -> Array:
        return to_numpy(state.network.forward(get_inputs(rows), Context())[0])

    return np.hstack(
        parallel_map(
            forward_batch, list_inference_batches(state.floats_per_sample, count, state.is_on_gpu), state.thread_count
        )
    )


def _compute_error(logits: Array, split: Split) -> float:
    return float((logits.argmax(axis=0) != split.labels).mean())
