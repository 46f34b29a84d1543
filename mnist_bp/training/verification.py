"""The gradient check of the steps that train a network: the plain step, and the fast path if there is one."""

import logging
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.config import OPTIONS, create_config
from mnist_bp.data.catalog import NAMED_DATASETS
from mnist_bp.data.dataset import ReadOptions, Split
from mnist_bp.data.sources import load_dataset
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UserError
from mnist_bp.gradient_check import ArrayReport, CheckOptions, Report, check_network_gradients, perturb_parameters
from mnist_bp.model import Model
from mnist_bp.optim import SGD
from mnist_bp.training.factory import ComponentFactory
from mnist_bp.training.fast_paths import open_fastest_step
from mnist_bp.training.randomness import Purpose, create_rng
from mnist_bp.training.state import Origin, TrainingState
from mnist_bp.training.step import Batch, TrainingStep
from mnist_bp.utils.threads import limit_blas_threads

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 4  # every further sample adds kinks
MAX_FAST_PATH_BATCH_SIZE = 512
PROBE_LEARNING_RATE = 2.0**-7
FOREGROUND_FRACTION = 0.2  # of the pixels of a random image


@np.errstate(all="ignore")
def verify_training(state: TrainingState, samples: Split, options: CheckOptions) -> Report:
    rng = create_rng(state.config.seed, Purpose.GRADIENT_CHECK)
    state = _copy_as_float64(state)
    perturb_parameters(state.network, rng)

    def draw_two_batches(max_size: int) -> Batch:
        chosen = samples[rng.integers(len(samples), size=2 * min(state.batch_size, max_size))]
        # The softmax gradient needs targets that sum to 1, which smoothed float32 targets miss by too much.
        targets = state.create_targets(chosen.labels, np.float64)
        return Batch(state.create_batch(chosen).inputs.astype(np.float64), targets)

    with limit_blas_threads():
        report = _check_plain_step(state, draw_two_batches(MAX_BATCH_SIZE), options)
        return replace(report, rows=report.rows + _check_fast_path(state, draw_two_batches(MAX_FAST_PATH_BATCH_SIZE)))


def load_check_samples(state: TrainingState, store: DatasetStore) -> Split:
    """Return some of the run's own samples or, if its data is unavailable, random ones with the same schema."""
    data_info, rng = state.data_info, create_rng(state.config.seed, Purpose.GRADIENT_CHECK)
    source, schema = "sample" if data_info.source == "mnist" else data_info.source, data_info.schema
    if source not in NAMED_DATASETS or store.is_cached(source):
        with suppress(UserError):
            dataset = load_dataset(
                source, store, ReadOptions(schema.label, schema=schema, is_training_data=True), prefer_test=True
            )
            split = dataset.test or dataset.train
            assert split is not None
            return Split(schema.impute_missing(split.inputs), data_info.encode_labels(split.labels, source))
    logger.info(f"{data_info.source} is not available, so the check is on random inputs of the same shape.")
    shape = MAX_FAST_PATH_BATCH_SIZE, *schema.shape
    labels = rng.integers(len(data_info.classes), size=shape[0])
    if schema.image_shape:
        return Split(rng.integers(256, size=shape, dtype=np.uint8) * (rng.random(shape) < FOREGROUND_FRACTION), labels)
    mean, deviation = (0, 1) if state.scaling is None else state.scaling[..., 0]
    return Split(mean + deviation * rng.standard_normal(shape, np.float32), labels)


def create_state_for_model(model: Model) -> TrainingState:
    """For a model that has no checkpoint: its uncalibrated network, with any settings that it recorded."""
    stored, network = model.provenance.get("settings"), deepcopy(model.network)
    recorded = {name: value for name, value in stored.items() if name in OPTIONS} if isinstance(stored, dict) else {}
    config = create_config({"preset": "baseline", **recorded})
    if last := network.get_foldable_weights(-1):
        last.value /= model.inverse_temperature or 1
    size, origin, optimizer = config.batch_size, Origin(None, {}, {}, True), ComponentFactory(config).create_optimizer()
    return TrainingState(
        config, model.data_info, origin, size, size, network, model.loss, optimizer, scaling=model.scaling
    )


def _check_plain_step(state: TrainingState, batches: Batch, options: CheckOptions) -> Report:
    """The gradient under test is how far a real SGD step moves the parameters. An earlier step exposes stale state."""
    network, size, penalty = state.network, len(batches) // 2, state.optimizer.l2_penalty
    parameters, batch = network.list_parameters(), batches[size:]
    step = TrainingStep(network, state.loss, SGD(weight_decay=penalty), {each: {} for each in parameters}, size)
    step.run(batches[:size], [PROBE_LEARNING_RATE / 32], 0)
    before = deepcopy(network.get_arrays())
    step.run(batch, [1.0], 1)
    gradients = {parameter: old - parameter.value for parameter, old in zip(parameters, before, strict=False)}
    network.set_arrays(before)

    def compute_loss() -> float:
        logits, _ = network.forward(batch.inputs, step.create_context(1))
        squares = sum(float(np.vdot(each.value, each.value)) for each in parameters) if penalty else 0
        return float(state.loss.forward(logits, batch.targets).mean()) + 0.5 * penalty * squares

    return check_network_gradients(network, state.loss, batch.inputs, compute_loss, gradients, options)


def _check_fast_path(state: TrainingState, batches: Batch) -> list[ArrayReport]:
    """It must change every array as the plain step does, over two steps with different learning rates."""
    size, trial = len(batches) // 2, _copy_as_float64(state)

    def measure_changes(step: TrainingStep) -> list[Array]:
        count, learning_rates = min(2, step.max_steps_per_call), [PROBE_LEARNING_RATE, 2 * PROBE_LEARNING_RATE]
        for start in range(0, 2, count):
            batch = batches[start * size : (start + count) * size]
            replace(step, batch_size=size).run(batch, learning_rates[start : start + count], start)
        pairs = zip(state.network.get_arrays(), step.network.get_arrays(), strict=True)
        return [(old.astype(float) - new).ravel() for old, new in pairs]

    with open_fastest_step(trial) as fast:
        if type(fast) is TrainingStep:
            return []
        actual_changes = measure_changes(fast)
    expected_changes = measure_changes(replace(_copy_as_float64(state), shard_count=trial.shard_count).create_step())
    row = ArrayReport(f"shortcut: {fast.name}", None)
    for actual, expected in zip(actual_changes, expected_changes, strict=True):
        worst, floor = np.abs(actual - expected).argmax(), max(1e-3 * float(np.abs(expected).max()), 1e-9)
        row.record_comparison(float(expected[worst]), float(actual[worst]), floor, None)
    row.near_zero_count = row.checked_count * (not any(change.any() for change in expected_changes))
    return [row]


def _copy_as_float64(state: TrainingState) -> TrainingState:
    state = replace(state, network=deepcopy(state.network))
    state.network.set_dtype(np.float64)
    state.reset_optimizer_state()
    return state
