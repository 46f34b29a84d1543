"""Starting a run in its directory or resuming the one that is there, and what the given options mean for each."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mnist_bp.arrays import load_array_module
from mnist_bp.components import MissingCustomObjectError
from mnist_bp.config import (
    NO_SHORT_FORM,
    OPTIONS,
    READ_OPTIONS,
    TrainingConfig,
    create_config,
    format_flag,
    get_preset_values,
    validate_options,
)
from mnist_bp.data.dataset import Dataset, ReadOptions
from mnist_bp.data.schema import DatasetInfo, InputSchema, SchemaMismatchError
from mnist_bp.errors import UsageError, UserError
from mnist_bp.option_types import BUILTIN_SOURCES, format_value
from mnist_bp.presets import ADAM_BETA1
from mnist_bp.runs.directory import RUNS_DIRECTORY, RunDirectory
from mnist_bp.runs.serialization import load_latest_checkpoint
from mnist_bp.runs.status import read_status, read_status_document
from mnist_bp.runs.writer import CheckpointWriter, back_up_model, validate_model_ownership
from mnist_bp.training.factory import NO_USER_OBJECTS, ComponentFactory, UserObjects
from mnist_bp.training.initialization import (
    initialize_training,
    validate_components_option,
    validate_explicit_options,
    validate_memory,
)
from mnist_bp.training.splits import Splits, create_splits
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.files import remove_partial_files
from mnist_bp.utils.text import format_list, hash_repr

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRequest:
    options: Mapping[str, Any]  # only the explicit ones
    load_dataset: Callable[[str, ReadOptions], Dataset]
    command: str
    restart: bool = False
    uses_preset_defaults: bool = False  # whether omitted options have the preset's values, and not the stored run's
    user_objects: UserObjects = NO_USER_OBJECTS

    def initialize_state(self, options: Mapping[str, Any]) -> tuple[TrainingState, Splits]:
        """`options` are the explicit ones, and any that a restart takes from the earlier run."""
        config = create_config(options)
        validate_explicit_options(self.options, config)
        load_array_module(config.device)  # it fails sooner than a download
        dataset = self.load_dataset(config.data, create_read_options(config, None))
        state, splits = initialize_training(options, dataset, self.command, self.user_objects)
        validate_components_option(self.options, state)
        return state, splits


def create_read_options(config: TrainingConfig, schema: InputSchema | None) -> ReadOptions:
    return ReadOptions(**{name: getattr(config, name) for name in READ_OPTIONS}, schema=schema, is_training_data=True)


@contextmanager
def open_run(directory: RunDirectory, request: TrainingRequest) -> Iterator[tuple[CheckpointWriter, Splits | None]]:
    """The directory is locked until the block ends. The splits are None if the run has already finished."""
    is_new = not directory.path.exists()
    directory.path.mkdir(parents=True, exist_ok=True)
    try:
        with directory.lock.acquire():
            is_run_directory = bool(read_status(directory)) or directory.has_start_marker()
            for path in (directory.path, directory.checkpoint_directory):
                remove_partial_files(path)
            if is_run_directory:
                directory.complete_restart()
            has_run = bool(directory.list_checkpoints() or read_status(directory))
            if has_run and not request.restart:
                yield _resume_run(directory, request)
            else:
                yield _start_run(directory, request, is_run_directory, has_run)
    finally:
        with suppress(OSError):
            is_unused = is_new and [path.name for path in directory.path.iterdir()] == [".train.lock"]
            if is_unused and not directory.lock.is_held():
                shutil.rmtree(directory.path)


def _start_run(
    directory: RunDirectory, request: TrainingRequest, is_run_directory: bool, has_run: bool
) -> tuple[CheckpointWriter, Splits]:
    """An earlier run in the directory is removed only once the new one is saved."""
    previous_state, checkpoints = None, directory.list_checkpoints()
    with suppress(UserError):
        previous_state = (
            load_latest_checkpoint(directory, request.user_objects.custom_objects)[0] if checkpoints else None
        )
    # Other trainers use these file names too.
    unknown_paths = (
        [] if is_run_directory or previous_state else [directory.metrics_path, directory.status_path, *checkpoints]
    )
    for path in [*unknown_paths, *([] if previous_state or read_status(directory) else [directory.model_path])]:
        if path.exists():
            raise UserError(f"{path} is not part of a run and would be overwritten. Move it, or use another --run.")
    validate_model_ownership(directory, previous_state)

    options = request.options
    if has_run and not request.uses_preset_defaults and "preset" not in options:
        options = get_restart_options(*_read_stored_config(directory), options)
    state, splits = request.initialize_state(options)
    if has_run:
        logger.info(f"Discarding the earlier run in {directory.path}")
    writer = CheckpointWriter(directory, state)
    writer.start_run(is_restart=has_run)
    return writer, splits


def _read_stored_config(directory: RunDirectory) -> tuple[TrainingConfig, bool, DatasetInfo | None]:
    """Also return whether the learning rate was automatic, and the data that it was chosen for."""
    with suppress(UserError):
        state, _ = load_latest_checkpoint(directory, None)
        return state.config, state.origin.is_learning_rate_auto, state.data_info
    try:
        return TrainingConfig(**read_status_document(directory)["settings"]), True, None
    except (KeyError, TypeError, UserError):
        raise UserError(
            f"The settings of {directory.path} cannot be read. To restart it, give its options and its --preset."
        ) from None


def _resume_run(directory: RunDirectory, request: TrainingRequest) -> tuple[CheckpointWriter, Splits | None]:
    state, corrupt_paths = load_latest_checkpoint(directory, request.user_objects.custom_objects)
    config = get_resumed_config(state, request.options, directory.path, request.uses_preset_defaults)
    if not corrupt_paths:  # otherwise the model may be that of a later checkpoint, and is moved when it is replaced
        validate_model_ownership(directory, state)
    is_extended = config.epochs != state.config.epochs
    has_steps = is_extended or not state.is_finished
    splits = _recreate_splits(state, config, request, directory) if has_steps or "data" in request.options else None
    if has_steps and splits:
        validate_memory(replace(state, config=config), splits)
    for path in corrupt_paths:
        directory.append_log(f"quarantined {directory.quarantine_file(path).name}")
    writer = CheckpointWriter(directory, state)
    if state.is_finished:
        writer.complete_outputs()
    if not has_steps:
        return writer, None

    if is_extended:
        jump = "jumps to where it would be in a run of that length, and decays from there"
        effect = "stays constant" if config.schedule == "constant" else jump
        logger.info(
            f"The total changes from {state.config.epochs} to {config.epochs} epochs. The learning rate {effect}."
        )
        if state.is_finished:
            back_up_model(directory, state.epoch)
        state.stopped_early, state.is_finished, state.test_error = False, False, None
        state.fold_errors = []
    state.config, state.data_info = config, replace(state.data_info, source=config.data)
    writer.start_run()
    return writer, splits


def _recreate_splits(
    state: TrainingState, config: TrainingConfig, request: TrainingRequest, directory: RunDirectory
) -> Splits:
    expected = state.data_info
    try:
        dataset = request.load_dataset(config.data, create_read_options(config, expected.schema))
        splits = create_splits(dataset, config, expected)
        if splits.data_info.fingerprint == expected.fingerprint:
            return splits
        mismatch = f"but this is {dataset.source} (fingerprint {splits.data_info.fingerprint})"
    except SchemaMismatchError as error:
        mismatch = str(error)
    raise UsageError(
        f"{directory.path} was started on other data:\n"
        f"  the run has {expected.source} (fingerprint {expected.fingerprint})\n"
        f"  {mismatch}\n"
        f"Give the original with --data. {RESTART_HINT}"
    )


MAX_NAME_BYTES = 120
RESTART_HINT = "Use another --run for a new run, or add --restart to discard this one."


def get_default_run_path(explicit: Mapping[str, Any], prefix: str = "", suffix: str = "") -> Path:
    """Name the run after the explicit options, so that the same command resumes it."""
    config = create_config(explicit)
    defaults = replace(
        create_config({"preset": config.preset}),
        lr=ComponentFactory(config).get_default_learning_rate(),
        momentum=create_config({"preset": config.preset, "optimizer": config.optimizer}).momentum,
    )
    data = config.data
    if data not in BUILTIN_SOURCES:
        data = f"{Path(data).name.split('.')[0]}-{hash_repr(data)}"
    changes = [
        name.replace("_", "") + format_value(explicit[name])
        for name, option in OPTIONS.items()
        if option.affects_result and name != "data" and explicit.get(name) not in (None, getattr(defaults, name))
    ]
    return RUNS_DIRECTORY / format_directory_name(
        "-".join(filter(None, [prefix, data, config.preset, *changes, suffix]))
    )


def format_directory_name(text: str) -> str:
    name = re.sub(r"[^\w.-]", "_", text.replace("%", "pc").replace(",", "x"))
    return name if len(name.encode()) <= MAX_NAME_BYTES else f"{name[:50]}-{hash_repr(name)}"


def get_resumed_config(
    state: TrainingState, explicit: Mapping[str, Any], run: Path, uses_preset_defaults: bool
) -> TrainingConfig:
    """Return the stored config with the changes that are allowed. The data is compared later, by fingerprint.

    An omitted option has the preset's value if `uses_preset_defaults`, and otherwise the run's.
    """
    stored = state.config
    explicit = {
        name: value
        for name, value in explicit.items()
        if value is not None or name == "weight_decay" or not OPTIONS[name].affects_result
    }
    if uses_preset_defaults:
        explicit = {"device": TrainingConfig.device, **explicit}
    requested = _add_preset_values(state, explicit) if uses_preset_defaults else explicit
    is_extendable = not uses_preset_defaults or (stored.schedule == "constant" and requested["epochs"] > stored.epochs)
    differences = [
        f"  {format_flag(name)}: the run has {format_value(getattr(stored, name))}, but you "
        f"{'gave' if name in explicit else 'asked for the default,'} {format_value(value)}"
        for name, value in requested.items()
        if OPTIONS[name].affects_result and name != "data" and value != getattr(stored, name)
        if not (name == "epochs" and is_extendable)
    ]
    if differences:
        hint = f"To take it as it is, give only --run {run}. " * uses_preset_defaults + RESTART_HINT
        raise UsageError("\n".join([f"{run} has other settings:", *differences, hint]))
    epochs = requested.get("epochs", stored.epochs)
    if epochs != stored.epochs and epochs < state.epoch + bool(state.position):
        raise UsageError(
            f"{run} is already past --epochs {epochs}: it has done {state.epoch} of {stored.epochs}. {RESTART_HINT}"
        )
    return replace(stored, **{**explicit, "epochs": epochs})


def _add_preset_values(state: TrainingState, explicit: Mapping[str, Any]) -> dict[str, Any]:
    """A run keeps the values that its preset had when it began, so that it still resumes after an upgrade."""
    current = vars(TrainingConfig(**get_preset_values(explicit, is_table=not state.data_info.schema.image_shape)))
    original = validate_options(state.origin.preset_values) if current["preset"] == state.config.preset else current
    ignored = {"data", "lr", "threads", "keep_checkpoints", *explicit}
    values = {"arch": None} | {name: value for name, value in original.items() if name not in ignored}
    if changed := [
        format_flag(name) for name in values if values[name] != current[name] and OPTIONS[name].affects_result
    ]:
        logger.warning(
            f"This run began when the {current['preset']} preset had other values for {format_list(changed)}. "
            "It keeps them. Add --restart to train with the current ones."
        )
    if not state.origin.is_learning_rate_auto:
        values["lr"] = ComponentFactory(state.config, data_info=state.data_info).get_default_learning_rate()
    return {**values, **explicit}


def get_restart_options(
    stored: TrainingConfig, is_rate_auto: bool, data_info: DatasetInfo | None, explicit: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the stored config, overridden by the explicit options."""
    options = vars(stored).copy()
    if explicit.get("arch"):
        options |= NO_SHORT_FORM
    elif stored.arch and explicit.keys() & {"arch", "conv", "hidden"}:  # the preset supplies the rest
        options = {name: value for name, value in options.items() if name not in (*NO_SHORT_FORM, "arch")}
    if explicit.get("optimizer") == "adam" != stored.optimizer:
        options["momentum"] = ADAM_BETA1
    options |= explicit
    if is_rate_auto and "lr" not in explicit:
        options["lr"] = None
        with suppress(MissingCustomObjectError):  # an earlier release may have chosen another rate, which is kept
            old, new = (
                ComponentFactory(config, data_info=data_info).get_default_learning_rate()
                for config in (stored, TrainingConfig(**options))
            )
            options["lr"] = stored.lr if old == new != stored.lr else None
    if options["data"] != stored.data:  # these describe the old data
        options |= {name: explicit.get(name, getattr(TrainingConfig, name)) for name in READ_OPTIONS}
    return options
