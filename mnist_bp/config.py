"""Every training option, declared and validated once. A field's name is also its stored key.

`--help` imports this module, so it must not import NumPy.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

import click
from click import IntRange

from mnist_bp import option_types as types
from mnist_bp.errors import UsageError
from mnist_bp.option_types import FiniteRange, allow_auto, format_value
from mnist_bp.presets import ADAM_BETA1, PRESETS, TABLE_PRESETS

T = TypeVar("T")

# The keys of the registries in nn and optim, which import NumPy. A test holds them equal.
ACTIVATION_NAMES = ("sigmoid", "tanh", "relu", "leaky-relu", "gelu")
LOSS_NAMES = ("mse", "cross-entropy")
OPTIMIZER_NAMES = ("sgd", "rmsprop", "adam", "foof")
DEVICE_NAMES = ("cpu", "cuda")
INIT_NAMES = ("zeros", "normal", "fixed", "scaled", "xavier", "he", "edges")

# Where Python passes an object for one of these options, the value is its description: see components.py.
DESCRIPTION_PATTERNS = {"arch": r"nn\.Sequential\(", "loss": r"[\w.]+\(", "optimizer": r"[\w.]+\("}
READ_OPTIONS = ("label", "read_as", "ignore", "keep", "pixel_range")  # these describe the data
SHORT_FORM_OPTIONS = ("conv", "hidden", "activation", "dropout")
NO_SHORT_FORM = {"conv": (), "hidden": (), "dropout": 0.0}


class Option(NamedTuple):
    type: Any  # a click.ParamType
    help: str
    affects_gradient: bool  # `gradcheck` takes these options too
    affects_result: bool  # the others may change when a run is resumed


def declare(default: T, type: Any, help: str, *, gradient: bool = False, result: bool = True) -> T:
    """A tuple as `type` lists the choices."""
    type = click.Choice(type, case_sensitive=False) if isinstance(type, tuple) else type
    return field(default=default, metadata={"option": Option(type, help, gradient, result)})


@dataclass(frozen=True)
class TrainingConfig:
    data: str = declare("mnist", types.DATA_SOURCE, "The dataset: mnist, fashion, sample, a directory or a file.")
    label: str | None = declare(None, types.COLUMN, "The label column of a table: a name, or a number from 1.")
    ignore: tuple[str, ...] = declare((), types.COLUMNS, "A column that is not an input. May be repeated.")
    keep: tuple[str, ...] = declare((), types.COLUMNS, "An input column that looks like an identifier or free text.")
    pixel_range: tuple[float, ...] = declare(
        (),
        types.PIXEL_RANGE,
        "The values of background and full foreground, such as 0,16 or 255,0, instead of detection.",
    )
    read_as: str = declare("auto", types.READ_AS, "Override the detection of whether rows are images or a table.")
    train_size: int = declare(0, IntRange(0, 10**9), "Train on only N samples; 0 for all of them.")
    preset: str = declare("standard", tuple(PRESETS), "A named set of values for the other options.", gradient=True)

    arch: str | None = declare(
        None,
        types.SPEC,
        "The layers before the output layer, such as conv16k3same,bn,relu,maxpool2,dense64,relu. "
        "auto builds them from --conv, --hidden, --activation and --dropout.",
        gradient=True,
    )
    conv: tuple[str, ...] = declare(
        (),
        types.CONVOLUTIONS,
        "Convolutions before the hidden layers. 20k5p2 is 20 filters of 5x5, then 2x2 pooling; s2 is a stride of 2.",
        gradient=True,
    )
    hidden: tuple[int, ...] = declare((448, 224), types.LAYER_SIZES, "The size of each hidden layer.", gradient=True)
    activation: str = declare("relu", ACTIVATION_NAMES, "The hidden layers' activation function.", gradient=True)
    loss: str = declare(
        "cross-entropy", LOSS_NAMES, "mse has sigmoid outputs, and cross-entropy has softmax.", gradient=True
    )
    label_smoothing: float = declare(
        0.25, FiniteRange(0, 0.9), "The fraction of each target that is spread over all classes.", gradient=True
    )
    dropout: float = declare(0.0, FiniteRange(0, 0.95), "The dropout rate of the hidden units.", gradient=True)
    init: str = declare("edges", INIT_NAMES, "The weight initialization: see docs/training.md.", gradient=True)
    components: int = declare(
        112, IntRange(0, 4096), "Train on the images' N principal components (PCA); 0 for pixels.", gradient=True
    )

    optimizer: str = declare(
        "foof", OPTIMIZER_NAMES, "foof is SGD preconditioned by each layer's input covariance.", gradient=True
    )
    lr: float | None = declare(
        None, allow_auto(FiniteRange(1e-12, 1e30)), "The learning rate. auto suits the other options.", gradient=True
    )
    momentum: float = declare(
        0.7, FiniteRange(0, 0.999), "The momentum coefficient, or Adam's beta1 (otherwise 0.9).", gradient=True
    )
    weight_decay: float | None = declare(
        0.0013,
        allow_auto(FiniteRange(0, 10)),
        "The weight decay coefficient. auto falls with the sample count.",
        gradient=True,
    )
    damping: float = declare(0.5, FiniteRange(0.01, 1000), "For foof: the higher, the closer to plain SGD.")
    clip: float = declare(0.11, FiniteRange(0, 1000), "For foof: the maximum norm of a layer's step; 0 for no limit.")
    batch_size: int = declare(704, IntRange(1, 10**7), "Samples for each update.", gradient=True)
    schedule: str = declare("decay", ("constant", "decay"), "decay warms the learning rate up, then lowers it to 0.")

    epochs: int = declare(16, IntRange(1, 100_000), "Passes over the data. Raise it with --run to extend a run.")
    min_epoch_size: int = declare(20_000, IntRange(0, 10**7), "Repeat a small dataset to about N samples an epoch.")
    distortion: float = declare(1.0, FiniteRange(0, 5), "The strength of image augmentation; 0 for none.")
    warp_group: int = declare(256, IntRange(1, 2048), "Images that share one transform. Fewer is slower.")
    distortion_fade: float = declare(0.45, FiniteRange(0, 1), "The fraction of --distortion removed by the last step.")
    hard_share: float = declare(
        0.75, FiniteRange(0, 0.95), "The fraction of each epoch that is drawn by hard-example sampling."
    )

    validation: str = declare(
        "3%+",
        types.VALIDATION,
        "The validation split. With +, a small dataset gets more, or cv: cross-validation. "
        "'test' uses the test set, which makes its error optimistic.",
    )
    test_size: float | None = declare(
        None, allow_auto(FiniteRange(0, 0.9)), "The fraction held out if there is no test split. auto is 1/7."
    )
    folds: int = declare(0, IntRange(0, 100), "First measure the error by N-fold cross-validation, then train on all.")
    fold: int = declare(0, IntRange(0, 100), "Train only the Nth run of --folds, which tests on that fold.")
    class_weight: str = declare(
        "auto",
        ("auto", "balanced", "none"),
        "balanced makes all classes count equally. auto favors the others if one class has 90% of the samples.",
    )
    check_every: int = declare(
        0, IntRange(0, 100_000), "Early stopping: every N epochs, stop if validation error has risen; 0 for never."
    )
    seed: int = declare(0, IntRange(0, 2**63 - 1), "The same seed gives the same weights.", gradient=True)
    threads: int | None = declare(
        None, allow_auto(IntRange(1, 1024)), "Threads that share each step. auto is one for each core.", gradient=True
    )
    shortcuts: str = declare(
        "on", ("on", "off"), "Fast paths for the same step. off uses only the layers' own code.", gradient=True
    )

    device: str = declare("cpu", DEVICE_NAMES, "cuda uses an NVIDIA GPU, through CuPy.", result=False)
    prefetch: str = declare("off", ("on", "off"), "Prepare batches on another thread during the steps.", result=False)
    checkpoint_every: int = declare(10, IntRange(1, 100_000), "Epochs between checkpoints.", result=False)
    keep_checkpoints: int | str = declare(5, types.CHECKPOINT_COUNT, "How many of those are kept.", result=False)
    save_seconds: float | None = declare(
        None,
        allow_auto(FiniteRange(0.01, 86_400)),
        "Also save this often. auto is 2, or more if saves are slow.",
        result=False,
    )

    def __post_init__(self) -> None:
        for name, value in validate_options(vars(self)).items():
            object.__setattr__(self, name, value)

    @property
    def has_convolution(self) -> bool:
        return bool(self.conv or re.search(r"\bconv\d|\bnn\.Conv2d\(", self.arch or ""))

    def as_json(self) -> dict[str, Any]:
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        return values | {"conv": format_value(self.conv)}


OPTIONS: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(TrainingConfig)}


def is_description(name: str, value: object) -> bool:
    return name in DESCRIPTION_PATTERNS and isinstance(value, str) and bool(re.match(DESCRIPTION_PATTERNS[name], value))


def validate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return each value in its canonical form, whether it was typed, stored or passed from Python."""
    validated = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise UsageError(f"There is no option named {name!r}. `mnist-bp train -h` lists the options.")
        try:
            validated[name] = value if is_description(name, value) else OPTIONS[name].type(format_value(value))
        except click.BadParameter as error:
            raise UsageError(f"Invalid value for '{format_flag(name)}': {error.message}") from None
    return validated


def get_preset_values(explicit: Mapping[str, Any], is_table: bool = False) -> dict[str, Any]:
    """Return the values of the options that `explicit` leaves out, where they differ from the defaults."""
    preset = explicit.get("preset", TrainingConfig.preset)
    values = {"preset": preset, **PRESETS.get(preset, {})}
    if is_table and preset in TABLE_PRESETS:
        values |= TABLE_PRESETS[preset]
    if explicit.get("optimizer") == "adam":  # a preset's momentum was chosen for another optimizer
        values["momentum"] = ADAM_BETA1
    if explicit.get("arch"):
        values |= NO_SHORT_FORM
    if is_description("loss", explicit.get("loss")):
        values["label_smoothing"] = 0.0  # a user's loss may rely on one-hot targets
    return values


def create_config(explicit: Mapping[str, Any], is_table: bool = False) -> TrainingConfig:
    """Return the preset's values, overridden by the `explicit` options."""
    return TrainingConfig(**get_preset_values(explicit, is_table) | dict(explicit))


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
