"""From a configuration to its network, loss, optimizer and default learning rate."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, cast

from mnist_bp.components import CustomObjects, rebuild_component
from mnist_bp.config import TrainingConfig, is_description
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.nn import Dense, Loss, ReLU, Sequential
from mnist_bp.nn.activations import Activation
from mnist_bp.nn.losses import LOSSES
from mnist_bp.nn.spec import ShortForm, expand_short_form, format_item, parse_spec
from mnist_bp.optim.optimizers import OPTIMIZERS, Optimizer

# For plain SGD on cross-entropy, through activations whose maximum slope is 1.
RATE_PER_SAMPLE, MAX_RATE = 0.003125, 0.4
MAX_RATE_TIMES_WIDTH = 20
MAX_SHALLOW_DEPTH = 3
PEAK_FACTOR = 2  # a learning rate with warmup and decay can peak this much higher than a constant one
# On a table with few features, Adam's is higher again. It moves every weight equally, so more features need less.
TABLE_FACTOR, MAX_NARROW_FEATURES = 4.4, 100
DECAY_TIMES_SAMPLES = {"sgd": 6, "foof": 20, "adam": 1800, "rmsprop": 1800}
MIN_DECAY_SAMPLES, MAX_DECAY_PER_STEP = 180, 0.2


@dataclass(frozen=True)
class UserObjects:
    """What was passed from Python."""

    by_option: Mapping[str, Any] = field(default_factory=dict)  # "arch", "loss" or "optimizer" to an instance
    custom_objects: CustomObjects = field(default_factory=dict)  # for rebuilding stored descriptions


NO_USER_OBJECTS = UserObjects()


@dataclass(frozen=True)
class ComponentFactory:
    config: TrainingConfig
    user_objects: UserObjects = NO_USER_OBJECTS
    data_info: DatasetInfo | None = None  # the automatic values depend on it

    def create_network(self, class_count: int) -> Sequential:
        """It is not built, unless the user passed a built one."""
        config = self.config
        network: Sequential | None = self._copy_or_rebuild("arch", Sequential)
        if network is not None:
            return network
        short_form = ShortForm(config.conv, config.hidden, config.activation)
        layers = parse_spec(config.arch) if config.arch else expand_short_form(short_form, config.dropout)
        return Sequential([*layers, Dense(class_count)])

    def create_loss(self) -> Loss:
        loss: Loss | None = self._copy_or_rebuild("loss", Loss)
        return loss or LOSSES[self.config.loss]()

    def create_optimizer(self) -> Optimizer:
        optimizer: Optimizer | None = self._copy_or_rebuild("optimizer", Optimizer)
        if optimizer is not None:
            return optimizer
        optimizer_class: Any = OPTIMIZERS[self.config.optimizer]
        names = vars(self.config).keys() & {each.name for each in fields(optimizer_class)}
        values = vars(self.config) | {"weight_decay": self.get_weight_decay()}
        return cast(Optimizer, optimizer_class(**{name: values[name] for name in names}))

    def get_weight_decay(self) -> float:
        """`auto` is a fixed prior on the weights, so the decay is inversely proportional to the sample count."""
        config, record = self.config, self.data_info and self.data_info.split
        if config.weight_decay is not None:
            return config.weight_decay
        sample_count = max(MIN_DECAY_SAMPLES, sum(record.class_counts) if record else 0)
        decay = DECAY_TIMES_SAMPLES.get(config.optimizer, 0) / sample_count
        return float(f"{min(decay, MAX_DECAY_PER_STEP / (config.lr or 1e-12)):.2g}")

    def _copy_or_rebuild(self, option: str, expected_class: type) -> Any:
        value = getattr(self.config, option)
        if option in self.user_objects.by_option:
            return deepcopy(self.user_objects.by_option[option])
        if is_description(option, value):
            return rebuild_component(value, expected_class, self.user_objects.custom_objects)
        return None

    def get_default_learning_rate(self) -> float:
        """Return the value of --lr auto. No single value suits every optimizer, network and batch size."""
        network = self.create_network(class_count=1)
        items = [format_item(layer) for layer in network.list_layers()[:-1]]
        widths = [int(match[1]) for item in items if (match := re.fullmatch(r"dense(\d+)", item))]
        depth = len(widths) + sum(item.startswith("conv") for item in items) + 1
        activations = [layer for layer in network.list_layers() if isinstance(layer, Activation)]
        sgd_rate = self._get_sgd_learning_rate(activations[0] if activations else ReLU(), widths)
        rate = self.create_optimizer().get_default_learning_rate(self.config.batch_size, sgd_rate)
        if self.config.schedule == "decay":
            rate *= PEAK_FACTOR
            if self.config.optimizer == "adam" and self.data_info and not self.data_info.schema.image_shape:
                rate *= max(1, TABLE_FACTOR * min(1, MAX_NARROW_FEATURES / self.data_info.schema.shape[0]) ** 0.5)
        # The layers' updates add up, so a deep network needs a lower learning rate.
        return float(f"{rate * min(1, MAX_SHALLOW_DEPTH / depth):.2g}")

    def _get_sgd_learning_rate(self, activation: Activation, widths: list[int]) -> float:
        slope, gradient_scale = activation.max_slope, self.create_loss().gradient_scale
        rate = min(RATE_PER_SAMPLE * self.config.batch_size / slope**2, MAX_RATE)
        # A loss with small gradients needs a higher rate. But unbounded units would then saturate its outputs.
        needs_scaling = gradient_scale < 1 and (activation.is_bounded or not widths)
        # Sigmoids have a mean of ½, so they all move the next layer one way, unless warmup lets the biases cancel it.
        has_nonzero_mean = activation.evaluate_at(0) != 0 and self.config.schedule == "constant"
        if widths and (needs_scaling or has_nonzero_mean):  # one step of a wide layer could then saturate the next
            rate = min(rate, MAX_RATE_TIMES_WIDTH / slope**0.5 / max(widths))
        return rate / gradient_scale if needs_scaling else rate
