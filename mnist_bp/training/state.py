"""The training state: one value that holds everything needed to continue."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Array, Indices, move_array, to_numpy
from mnist_bp.config import TrainingConfig
from mnist_bp.data.dataset import Split, to_columns
from mnist_bp.data.preprocessing import apply_pca, apply_standardization, fold_pca, fold_standardization
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.model import Model, count_floats_per_sample, get_input_shape
from mnist_bp.nn import Loss, Parameter, Sequential
from mnist_bp.nn.spec import format_network
from mnist_bp.optim.optimizers import OPTIMIZERS, Optimizer, OptimizerState
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.step import Batch, TrainingStep

IDENTIFYING_OPTIONS = ("seed", "lr", "hidden", "arch")


@dataclass(frozen=True)
class Origin:
    """How a run began."""

    command: str | None
    versions: dict[str, str]
    preset_values: dict[str, Any]  # what the preset meant then
    is_learning_rate_auto: bool


@dataclass
class TrainingState:
    config: TrainingConfig
    data_info: DatasetInfo
    origin: Origin
    batch_size: int  # config.batch_size, unless an epoch is smaller than that
    epoch_size: int  # samples in an epoch: whole batches only

    network: Sequential
    loss: Loss
    optimizer: Optimizer
    optimizer_state: list[OptimizerState] = field(default_factory=list)  # for each parameter
    shard_count: int | None = None  # None until the batches are first sharded
    projection: Array | None = None  # see data/preprocessing.py for these two
    scaling: Array | None = None
    difficulty: Array | None = None  # for each sample, for hard-example sampling
    order: NDArray[np.int32] | None = None  # the samples of the current epoch
    best_arrays: list[Array] = field(default_factory=list)  # network.get_arrays() at best_epoch
    initial_arrays: list[Array] = field(default_factory=list)  # and at step 0, if the run is cross-validated
    validation_curve: Array | None = None  # for each epoch, the error and the loss of that cross-validation
    decay_factor: float = 1.0  # that it chose for --weight-decay auto
    fold_errors: list[float] = field(default_factory=list)  # the test errors of --folds

    position: int = 0  # samples done in the current epoch
    loss_sum: float = 0.0  # over those samples
    history: list[EpochMetrics] = field(default_factory=list)  # also the state of early stopping
    best_epoch: int | None = None
    seconds: float = 0.0
    stopped_early: bool = False
    inverse_temperature: float | None = 1.0  # None leaves the outputs uncalibrated
    class_offsets: Array | None = None  # added to the logits, for --class-weight
    is_finished: bool = False
    test_error: float | None = None  # measured once, at the end

    xp: Any = np  # the array module of the device that holds the arrays; a checkpoint's is always NumPy

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def step(self) -> int:
        return (self.epoch * self.epoch_size + self.position) // self.batch_size

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.epoch_size // self.batch_size

    @property
    def is_done(self) -> bool:
        """Whether there are no steps left."""
        return self.stopped_early or self.epoch >= self.config.epochs

    @property
    def result_metrics(self) -> EpochMetrics | None:
        """Those of the epoch whose weights are the result if the run is done, and otherwise of the latest."""
        epoch = self.best_epoch if self.is_done and self.best_epoch else self.epoch
        return self.history[epoch - 1] if epoch else None

    @property
    def network_name(self) -> str:
        return format_network(self.network, get_input_shape(self.data_info.schema))

    # A built network's structure is fixed, and traversing it at every use would slow short epochs.
    @cached_property
    def parameters(self) -> list[Parameter]:
        return self.network.list_parameters()

    @cached_property
    def parameter_groups(self) -> list[list[Parameter]]:
        return self.network.list_parameter_groups()

    @cached_property
    def floats_per_sample(self) -> int:
        return count_floats_per_sample(self.network)

    @property
    def is_on_gpu(self) -> bool:
        return self.xp is not np

    @property
    def thread_count(self) -> int:
        return 1 if self.is_on_gpu else self.config.threads or 1

    def move_arrays(self, xp: Any) -> None:
        """Move all that a step reads or writes to the device of the array module `xp`."""
        move, self.xp = partial(move_array, xp=xp), xp
        self.network.convert_arrays(move)
        self.optimizer_state = [{name: move(state[name]) for name in state} for state in self.optimizer_state]
        self.projection, self.scaling = move(self.projection), move(self.scaling)
        self.best_arrays = list(map(move, self.best_arrays))

    @property
    def cross_validation_error(self) -> float | None:
        return sum(self.fold_errors) / len(self.fold_errors) if self.fold_errors else None

    @property
    def has_automatic_decay(self) -> bool:
        return self.config.weight_decay is None and self.config.optimizer in OPTIMIZERS

    def set_decay_factor(self, factor: float) -> None:
        if self.has_automatic_decay:
            optimizer: Any = self.optimizer
            self.optimizer = replace(optimizer, weight_decay=optimizer.weight_decay / self.decay_factor * factor)
            self.decay_factor = factor

    def end_epoch(self, metrics: EpochMetrics) -> None:
        self.history.append(metrics)
        self.position, self.loss_sum, self.order = 0, 0.0, None

    def copy_initial_state(self, fraction: float) -> "TrainingState":
        """Return this run at step 0, with epochs for `fraction` of the samples."""
        epoch_size = self.batch_size * max(1, round(fraction * self.epoch_size / self.batch_size))
        network, difficulty = deepcopy(self.network), None if self.difficulty is None else 0 * self.difficulty
        network.set_arrays([self.xp.asarray(values.copy()) for values in self.initial_arrays])
        settings = self.config, self.data_info, self.origin, self.batch_size, epoch_size
        state = TrainingState(*settings, network, self.loss, self.optimizer, difficulty=difficulty, xp=self.xp)
        state.projection, state.scaling, state.decay_factor = self.projection, self.scaling, self.decay_factor
        state.reset_optimizer_state()
        return state

    def copy_to_host(self) -> "TrainingState":
        state = replace(self, network=deepcopy(self.network))
        state.move_arrays(np)
        return state

    def create_step(self) -> TrainingStep:
        """The plain step, which updates this state's arrays in place."""
        states = dict(zip(self.parameters, self.optimizer_state, strict=True))
        shard_count = 1 if self.is_on_gpu else self.shard_count or 1
        return TrainingStep(
            self.network, self.loss, self.optimizer, states, self.batch_size, shard_count, self.config.seed
        )

    def reset_optimizer_state(self) -> None:
        self.optimizer_state = [dict(self.optimizer.create_state(each)) for each in self.network.list_parameters()]

    def transform_columns(self, columns: Array) -> Array:
        """From (inputs, samples) to what the network takes: (*input_shape, samples)."""
        if self.scaling is not None:
            columns = apply_standardization(self.scaling, columns)
        if self.projection is not None:
            columns = apply_pca(self.projection, columns)
        return columns.reshape(*self.network.shapes[0], -1)

    def create_targets(self, class_indices: Indices, dtype: type = np.float32) -> Array:
        return self.loss.create_targets(class_indices, len(self.data_info.classes), self.config.label_smoothing, dtype)

    def create_batch(self, split: Split) -> Batch:
        """Without augmentation."""
        return Batch(
            self.transform_columns(to_columns(self.xp.asarray(split.inputs))),
            self.create_targets(self.xp.asarray(split.labels)),
        )

    def copy_result_network(self) -> Sequential:
        network = deepcopy(self.network)
        if self.is_done and self.best_arrays:
            network.set_arrays(deepcopy(self.best_arrays))
        return network

    def to_model(self) -> Model:
        """Fold the input transform and the inverse temperature into the first and last layer, if those are dense."""
        network, scaling, logit_scale = (
            self.copy_result_network(),
            move_array(self.scaling, np),
            self.inverse_temperature or 1.0,
        )
        network.convert_arrays(to_numpy)
        network.set_dtype(np.float32)
        if first := network.get_foldable_weights(0):
            if self.projection is not None:
                first.value = fold_pca(to_numpy(self.projection), first.value)
                first.kernel_shape, network.shapes[0] = (len(first.value) - 1,), get_input_shape(self.data_info.schema)
            if scaling is not None:
                first.value, scaling = fold_standardization(scaling, first.value), None
        offsets = self.class_offsets
        if last := network.get_foldable_weights(-1):
            last.value[-1] += 0 if offsets is None else offsets
            last.value, logit_scale, offsets = last.value * logit_scale, 1.0, None
        adjustments = scaling, logit_scale, offsets
        return Model(network, self.loss, self.data_info, self.inverse_temperature, self.get_provenance(), *adjustments)

    def could_have_produced(self, model: Model) -> bool:
        """Whether `model` could be what this run finished with before it was extended."""
        settings, model_settings = self.config.as_json(), model.provenance.get("settings")
        is_similar = not isinstance(model_settings, dict) or all(
            model_settings.get(key) == settings[key] for key in IDENTIFYING_OPTIONS
        )
        return bool(self.epoch) and is_similar and model.data_info.fingerprint == self.data_info.fingerprint

    def get_provenance(self) -> dict[str, Any]:
        metrics = self.result_metrics
        scores: dict[str, Any] = {
            "epochs": self.epoch,
            "kept_epoch": metrics and metrics.epoch,
            "training_error": metrics and metrics.training_error,
            "validation_error": metrics and metrics.validation_error,
            "test_error": self.test_error,
            "train_seconds": self.seconds,
        }
        if errors := self.fold_errors:
            scores |= {"cross_validation_error": self.cross_validation_error, "fold_errors": errors}
        origin, settings = self.origin, self.config.as_json()
        return {"command": origin.command, "settings": settings, "scores": scores, "versions": origin.versions}
