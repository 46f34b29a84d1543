"""The state that a run begins in."""

import logging
import math
import platform
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mnist_bp import __version__
from mnist_bp.arrays import Array, format_shape, get_free_gpu_memory
from mnist_bp.components import is_custom
from mnist_bp.config import (
    SHORT_FORM_OPTIONS,
    TrainingConfig,
    create_config,
    format_flag,
    get_preset_values,
    is_description,
)
from mnist_bp.data.dataset import Dataset, to_columns
from mnist_bp.data.preprocessing import fit_pca, fit_standardization, unfold_standardization
from mnist_bp.errors import UsageError
from mnist_bp.model import count_floats_per_sample, get_input_shape
from mnist_bp.nn import Weights
from mnist_bp.nn.initializers import draw_gabor_filters, draw_weights
from mnist_bp.nn.spec import build_network, format_item
from mnist_bp.nn.tracing import take_snapshot, validate_interface
from mnist_bp.optim import Optimizer
from mnist_bp.training.audit import audit_splits
from mnist_bp.training.factory import NO_USER_OBJECTS, ComponentFactory, UserObjects
from mnist_bp.training.loader import GPU_CHUNK_FLOATS
from mnist_bp.training.randomness import Purpose, create_rng
from mnist_bp.training.splits import Splits, create_splits
from mnist_bp.training.state import Origin, TrainingState
from mnist_bp.utils.system import get_cpu_count, get_memory_limit
from mnist_bp.utils.threads import limit_blas_threads

logger = logging.getLogger(__name__)

PCA_SAMPLES = 2000
EDGES_OUTPUT_SCALE = 1 / 6  # the combined scale of the later layers under --init edges: less noise to unlearn
PARAMETER_COPIES = 7  # the value, its gradient, two optimizer arrays, the best value and temporaries
GPU_CHUNK_COPIES = 10  # augmentation's temporaries
SIGNAL_COPIES = 3  # a cache, a gradient and a temporary


def validate_explicit_options(explicit: Mapping[str, Any], config: TrainingConfig) -> None:
    """Refuse options that were given and could have no effect."""
    optimizer_options = ("momentum", "weight_decay", "damping", "clip")
    if config.arch and (names := [name for name in SHORT_FORM_OPTIONS if name in explicit]):
        raise UsageError(f"--arch or network= lists every layer, so {format_flag(names[0])} has no effect.")
    if is_description("optimizer", config.optimizer) and (names := [n for n in optimizer_options if n in explicit]):
        raise UsageError(f"An optimizer object has its own settings, so {names[0]} has no effect. Omit it.")
    if config.folds == 1 or config.fold > config.folds:
        raise UsageError(f"--folds must be 2 or more, and at least --fold, but is {config.folds}.")
    if config.validation == "cv" and config.check_every:
        raise UsageError("Early stopping needs a validation split, so --validation cv needs --check-every 0.")
    if config.validation == "test" and (config.folds or config.test_size == 0):
        raise UsageError("--validation test needs a test split of its own. Omit it, --folds or --test-size 0.")
    if config.dropout and not config.hidden:
        raise UsageError("--dropout applies to hidden units, and --hidden none has no such units. Omit one.")


def initialize_training(
    options: Mapping[str, Any],
    dataset: Dataset,
    command: str | None = None,
    user_objects: UserObjects = NO_USER_OBJECTS,
) -> tuple[TrainingState, Splits]:
    is_table = not dataset.schema.image_shape
    config, preset_values = create_config(options, is_table), TrainingConfig(**get_preset_values(options, is_table))
    if is_table and config.has_convolution:
        raise UsageError(
            f"A convolution needs images, but {dataset.source} was read as a table. "
            "Use --conv none or an --arch with no convolution, or if the rows are images, --read-as images."
        )
    splits, is_rate_auto = create_splits(dataset, config), config.lr is None
    learning_rate = config.lr or ComponentFactory(config, user_objects, splits.data_info).get_default_learning_rate()
    config = replace(config, lr=learning_rate, threads=config.threads or get_cpu_count())
    factory = ComponentFactory(config, user_objects, splits.data_info)
    versions = {"mnist_bp": __version__, "python": platform.python_version(), "numpy": np.__version__}
    sample_count = max(len(splits.train_indices), config.min_epoch_size)
    batch_size = min(config.batch_size, sample_count)
    state = TrainingState(
        config,
        splits.data_info,
        Origin(command, versions, preset_values.as_json(), is_rate_auto),
        batch_size,
        sample_count - sample_count % batch_size,
        factory.create_network(len(splits.data_info.classes)),
        factory.create_loss(),
        factory.create_optimizer(),
        scaling=fit_standardization(splits.get_samples(splits.train_indices).inputs) if is_table else None,
        difficulty=np.zeros(len(splits.row_indices), np.float32) if config.hard_share else None,
    )
    with limit_blas_threads():
        _initialize_network(state, splits)
        if any(map(is_custom, [*state.network.list_layers(), state.loss])):
            validate_interface(state.network, state.loss)
    if is_custom(state.optimizer):
        _validate_optimizer(state.optimizer)
    state.reset_optimizer_state()
    state.initial_arrays = deepcopy(state.network.get_arrays()) if splits.is_cross_validated else []
    for warning in audit_splits(splits) if not config.fold else ():
        logger.warning(warning)
    return state, splits


def _initialize_network(state: TrainingState, splits: Splits) -> None:
    """Layers that already have values, such as those of a trained model, keep them and still take the raw inputs."""
    config, input_shape = state.config, get_input_shape(state.data_info.schema)
    network, class_count = deepcopy(state.network), len(state.data_info.classes)
    if (output_shape := build_network(network, input_shape, create_rng(config.seed, Purpose.BUILD))) != (class_count,):
        raise UsageError(
            f"The network has {format_shape(output_shape)} outputs, but the data has {class_count} classes. "
            "Its last layer needs one output for each class."
        )
    if not network.list_parameters():
        raise UsageError("The network has no parameters to train. Add a layer that has some, such as nn.Dense.")
    first = network.get_foldable_weights(0)
    if first and not first.is_initialized and config.components and state.scaling is None:
        state.projection = _fit_projection(config, splits)
        build_network(state.network, state.projection.shape[1:], create_rng(config.seed, Purpose.BUILD))
    else:
        state.network = network
    if first and first.is_initialized and state.scaling is not None:
        first.value = unfold_standardization(state.scaling, first.value)
    validate_memory(state, splits)
    _initialize_weights(state, splits)
    state.network.set_dtype(np.float32)


def _validate_optimizer(optimizer: Optimizer) -> None:
    """Take one step with a copy, on a parameter of its own."""
    optimizer, name = deepcopy(optimizer), type(optimizer).__name__
    parameter = Weights(3, 2, np.random.default_rng(0))
    snapshot, state = take_snapshot(optimizer), optimizer.create_state(parameter)
    if not isinstance(state, dict):
        raise UsageError(f"{name}.create_state must return a dict of arrays, not a {type(state).__name__}.")
    original = parameter.value.copy()
    result = cast(Any, optimizer).update_parameter(parameter, np.ones_like(original), state, 0.1, 0)
    if result is not None and (parameter.value == original).all():
        raise UsageError(f"{name}.update_parameter returned a value. It must change parameter.value instead.")
    if take_snapshot(optimizer) != snapshot:
        raise UsageError(f"{name} keeps changing values in its attributes. Keep them in `state`, which is saved.")


def validate_components_option(explicit: Mapping[str, Any], state: TrainingState) -> None:
    if explicit.get("components") and state.data_info.schema.image_shape and state.projection is None:
        first = format_item(state.network.layers[0])
        raise UsageError(f"The first layer, {first}, needs the pixels, so --components has no effect. Omit it.")


def _fit_projection(config: TrainingConfig, splits: Splits) -> Array:
    """PCA is fitted to augmented images, because it is applied to those."""
    images = splits.get_samples(np.resize(splits.train_indices, PCA_SAMPLES)).inputs
    if splits.augmentation and config.distortion:
        groups = splits.augmentation(images, config.distortion, config.warp_group, create_rng(config.seed, Purpose.PCA))
        return fit_pca(np.hstack(list(groups)), config.components)
    return fit_pca(to_columns(images), config.components)


def uses_gabor_filters(state: TrainingState, splits: Splits) -> bool:
    is_first_hidden = state.network.layers[0].is_dense and len(state.network.list_weights()) > 1
    return state.config.init == "edges" and is_first_hidden and splits.augmentation is not None


def _initialize_weights(state: TrainingState, splits: Splits) -> None:
    """Apply --init to all Weights that have no value yet."""
    method, rng = state.config.init, create_rng(state.config.seed, Purpose.WEIGHTS)
    matrices = [weights for weights in state.network.list_weights() if not weights.is_initialized]
    for index, weights in enumerate(matrices):
        weights.value = draw_weights(weights.shape, "he" if method == "edges" else method, rng)
        if method == "edges" and index:
            weights.value *= EDGES_OUTPUT_SCALE ** (1 / (len(matrices) - 1))
    if uses_gabor_filters(state, splits) and (first := state.network.list_weights()[0]) in matrices:
        first.value[:-1] = draw_gabor_filters(state.data_info.schema.shape, first.shape[1], state.projection, rng)


def validate_memory(state: TrainingState, splits: Splits) -> None:
    """Refuse a network that cannot fit, before the system kills the process for it."""
    network, input_size = state.network, math.prod(state.data_info.schema.shape)
    float_count = PARAMETER_COPIES * sum(math.prod(parameter.shape) for parameter in network.list_parameters())
    float_count += SIGNAL_COPIES * state.batch_size * (input_size + count_floats_per_sample(network))
    float_count += max((weights.use_count * math.prod(weights.shape) for weights in network.list_weights()), default=0)
    if state.projection is not None:
        float_count += 4 * input_size * network.shapes[1][0]  # the first layer, once PCA is folded into it
    required = 4 * float_count + splits.inputs.nbytes
    if state.config.device == "cuda":
        chunk_floats = GPU_CHUNK_COPIES * min(GPU_CHUNK_FLOATS, state.epoch_size * input_size)
        kind, required, available = "GPU memory", required + 4 * chunk_floats, get_free_gpu_memory()
    else:
        kind, available = "memory", get_memory_limit() or required
    if required > available:
        raise UsageError(
            f"This run needs about {required / 1e9:,.1f} GB of {kind}, but there is only {available / 1e9:,.1f} GB. "
            f"Lower --batch-size or the layer sizes, or give it more {kind}."
        )
