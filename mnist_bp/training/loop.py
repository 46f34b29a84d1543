"""The training loop. It yields between steps, when the state is consistent and may be saved."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from copy import deepcopy
from dataclasses import replace

import numpy as np

from mnist_bp.arrays import Array, Indices, load_array_module, to_numpy
from mnist_bp.calibration import fit_inverse_temperature
from mnist_bp.errors import UserError
from mnist_bp.nn.losses import compute_softmax
from mnist_bp.optim.schedules import compute_learning_rates
from mnist_bp.training import measurement
from mnist_bp.training.fast_paths import open_fastest_step
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.loader import Loader, compute_difficulty, draw_epoch_order
from mnist_bp.training.splits import Splits
from mnist_bp.training.state import TrainingState
from mnist_bp.training.step import Batch, TrainingStep
from mnist_bp.utils.threads import limit_blas_threads

logger = logging.getLogger(__name__)

FLUSH_INTERVAL_STEPS, FLUSH_THRESHOLD = 128, 1e-20
GPU_STEPS_PER_YIELD = 64
DECAY_FACTORS = 1.5, 0.25  # noisy labels need a strong weight decay, and clean ones a weak one
MAX_IDLE_SECONDS = 0.25  # a longer gap with no CPU time is a suspension: Ctrl-Z, system sleep or a paused job


class DivergedError(UserError):
    def __init__(self, state: TrainingState) -> None:
        super().__init__(
            f"Training diverged in epoch {state.epoch + 1}: the loss or a weight is no longer finite. "
            f"The learning rate is too high. Start a new run with an --lr well below {state.config.lr:g}."
        )


def run_training(state: TrainingState, splits: Splits) -> Generator[EpochMetrics | None, None, None]:
    """Advance `state` to its end. Yield None after each step, or the metrics of the epoch that it finished."""
    state.move_arrays(xp := load_array_module(state.config.device))
    splits = replace(splits, inputs=xp.asarray(splits.inputs))
    curve = state.validation_curve
    with limit_blas_threads():
        if splits.is_cross_validated and (curve is None or len(curve) != state.config.epochs):
            yield from _cross_validate(state, splits)
        for learning_rate in _run_steps(state, splits):
            yield _finish_epoch(state, splits, learning_rate) if state.position == state.epoch_size else None
        if not splits.is_cross_validated:
            measurement.adjust_outputs(state, splits)
        state.test_error = measurement.measure_test_error(state, splits.test) if splits.test else None
        state.is_finished = True


def _run_steps(state: TrainingState, splits: Splits) -> Iterator[float]:
    """Yield the learning rate after each step. The caller ends each epoch."""
    loader, stopwatch = Loader(state, splits), Stopwatch()
    with open_fastest_step(state) as step:
        while not state.is_done:
            if state.order is None:
                state.order = draw_epoch_order(state, splits.train_indices)
            # Reading the loss waits for the GPU, so there it is read for many steps at once.
            steps_per_batch = GPU_STEPS_PER_YIELD if state.is_on_gpu else step.max_steps_per_call
            for indices, batch in loader.iterate_epoch(steps_per_batch):
                learning_rate = _train_batch(state, step, loader, indices, batch)
                state.seconds += stopwatch.measure_lap()
                yield learning_rate


def _cross_validate(state: TrainingState, splits: Splits) -> Iterator[None]:
    """Stand in for a validation split, and choose among the factors for --weight-decay auto by the calibrated loss."""
    candidates = []
    for factor in DECAY_FACTORS if state.has_automatic_decay and not state.step else [state.decay_factor]:
        curve, logits, labels = yield from _train_folds(state, splits, factor)
        outputs = compute_softmax(fit_inverse_temperature(logits, labels) * logits)
        candidates.append((-np.log(outputs[labels, np.arange(len(labels))]).mean(), factor, curve, logits))
    _, factor, curve, logits = min(candidates, key=lambda candidate: candidate[0])
    state.set_decay_factor(factor)
    if len(candidates) > 1:
        logger.info(f"Cross-validation chose {factor:g} times the weight decay.")
    measurement.set_class_offsets(state, splits, logits, labels)
    logits = measurement.add_class_offsets(state, logits)
    curve[-1, 0] = (logits.argmax(axis=0) != labels).mean()
    state.validation_curve, state.inverse_temperature = curve, fit_inverse_temperature(logits, labels)


def _train_folds(
    state: TrainingState, splits: Splits, decay_factor: float
) -> Generator[None, None, tuple[Array, Array, Indices]]:
    """Train a copy of the initial network without each fold. Return the validation curve, logits and labels."""
    curve, all_logits, all_labels = np.zeros((state.config.epochs, 2)), [], []
    for fold in splits.list_validation_folds():
        assert fold.validation is not None
        fraction = len(fold.train_indices) / len(splits.train_indices)
        copy = state.copy_initial_state(fraction)
        copy.set_decay_factor(decay_factor / fraction)
        for learning_rate in _run_steps(copy, fold):
            if copy.position == copy.epoch_size:
                logits, error, loss = measurement.measure_validation(copy, fold.validation)
                if not math.isfinite(loss):
                    raise DivergedError(copy)
                curve[copy.epoch] += np.array([error, loss]) * (1 - fraction)
                copy.end_epoch(EpochMetrics(copy.epoch + 1, loss, error, learning_rate, copy.seconds))
            yield None
        all_logits.append(logits)
        all_labels.append(fold.validation.labels)
        state.seconds += copy.seconds
    return curve, np.hstack(all_logits), np.hstack(all_labels)


@np.errstate(all="ignore")  # overflow shows in the loss, and is reported once
def _train_batch(state: TrainingState, step: TrainingStep, loader: Loader, indices: Indices, batch: Batch) -> float:
    """`batch` holds the samples of one or more steps. Return the last learning rate."""
    size, all_logits = step.max_steps_per_call * state.batch_size, []
    for samples in (batch[start : start + size] for start in range(0, len(batch), size)):
        steps = range(state.step, state.step + len(samples) // state.batch_size)
        if any(map(state.optimizer.needs_inputs, steps)):
            measurement.observe_layer_inputs(state, loader, steps[0])
        if steps.start // FLUSH_INTERVAL_STEPS != steps.stop // FLUSH_INTERVAL_STEPS and not state.is_on_gpu:
            _flush_tiny_values(state)
        learning_rates = compute_learning_rates(state.config, steps, state.total_steps)
        all_logits.append(step.run(samples, learning_rates, steps[0]))
        state.position += len(samples)

    logits = np.concatenate(all_logits, axis=1) if all_logits[1:] else all_logits[0]
    state.loss_sum += float(to_numpy(state.loss.forward(logits, batch.targets).sum()))
    if not math.isfinite(state.loss_sum):
        raise DivergedError(state)
    if state.difficulty is not None:
        state.difficulty[indices] = to_numpy(compute_difficulty(state.loss.compute_outputs(logits), batch.targets))
    return learning_rates[-1]


def _finish_epoch(state: TrainingState, splits: Splits, learning_rate: float) -> EpochMetrics:
    validate_finite(state)
    metrics, state.inverse_temperature = measurement.measure_epoch(state, splits, learning_rate)
    if not math.isfinite(sum(metrics.gradients) + (metrics.validation_loss or 0)):
        raise DivergedError(state)
    state.end_epoch(metrics)
    if metrics.validation_error is not None and state.config.check_every:
        _apply_early_stopping(state, metrics.validation_error)
    return metrics


def _apply_early_stopping(state: TrainingState, error: float) -> None:
    """Keep the best parameters. At each check, stop if the error is higher than at the previous check."""

    def get_error(epoch: int) -> float:
        return state.history[epoch - 1].validation_error or 0

    epoch, interval = state.epoch, state.config.check_every
    if state.best_epoch is None or error <= get_error(state.best_epoch):
        state.best_epoch, state.best_arrays = epoch, deepcopy(state.network.get_arrays())
    state.stopped_early = epoch % interval == 0 and epoch > interval and error > get_error(epoch - interval)


def _list_updated_arrays(state: TrainingState) -> list[Array]:
    optimizer_arrays = [values for arrays in state.optimizer_state for values in arrays.values()]
    return [*(parameter.value for parameter in state.parameters), *optimizer_arrays]


def _flush_tiny_values(state: TrainingState) -> None:
    """Zero what has decayed to almost nothing, before it becomes denormal and slows every step on a CPU."""
    for values in _list_updated_arrays(state):
        if np.ndim(values):
            values[np.abs(values) < FLUSH_THRESHOLD] = 0


def validate_finite(state: TrainingState) -> None:
    if not all(to_numpy(np.isfinite(values).all()) for values in _list_updated_arrays(state)):
        raise DivergedError(state)


class Stopwatch:
    """It leaves out the time for which the process was suspended."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def measure_lap(self) -> float:
        """Return the seconds since the previous call."""
        wall, cpu = time.monotonic() - self._wall, time.process_time() - self._cpu
        self._wall, self._cpu = self._wall + wall, self._cpu + cpu
        return wall if wall < 4 * cpu + MAX_IDLE_SECONDS else cpu
