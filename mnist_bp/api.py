"""The library: all that a command does, except for parsing and printing.

It prints nothing, handles no signal and changes no environment variable.
"""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mnist_bp import model as in_memory
from mnist_bp.components import CustomObjects, Describer, MissingCustomObjectError
from mnist_bp.config import READ_OPTIONS, TrainingConfig, validate_options
from mnist_bp.data.categories import respell_labels
from mnist_bp.data.dataset import Dataset, Inputs, Labels, ReadOptions, Split
from mnist_bp.data.preprocessing import fit_feature_statistics
from mnist_bp.data.schema import SplitRecord
from mnist_bp.data.sources import Source, get_source_name, load_dataset
from mnist_bp.data.splitting import get_default_test_count, hash_rows, train_test_split
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UsageError, UserError, convert_system_errors
from mnist_bp.gradient_check import Report, check_function, check_network
from mnist_bp.nn import Layer, Loss
from mnist_bp.nn.layers import convert_to_sequential
from mnist_bp.optim import Optimizer
from mnist_bp.option_types import ARRAY_SOURCE
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.runs.folds import get_fold_options, prepare_fold_directory
from mnist_bp.runs.lookup import find_model
from mnist_bp.runs.resume import TrainingRequest, open_run
from mnist_bp.runs.serialization import load_model, save_model
from mnist_bp.runs.writer import CheckpointWriter
from mnist_bp.training.diagnostics import diagnose_failure, is_not_learning, list_verdicts
from mnist_bp.training.factory import UserObjects
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.loop import DivergedError, run_training
from mnist_bp.training.splits import Splits
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.text import format_command, redact_urls

__all__ = ["Model", "Result", "UserError", "gradcheck", "load", "load_data", "train"]

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
MIN_GPU_BATCH_SIZE = 64
REPEAT_WARNING_EPOCHS = 10  # after this many, a warning may have scrolled off the screen


class Model(in_memory.Model):
    """It adds `save` here, because serialization imports the model."""

    def save(self, path: PathLike) -> None:
        """Write a file that `mnist_bp.load` and --run take. It replaces nothing but an earlier model."""
        path = Path(path).expanduser()
        try:
            if path.is_file() and path.stat().st_size:
                load_model(path, {})
        except MissingCustomObjectError:
            pass
        except UserError as error:
            raise UsageError(f"{path} is not a model, and would be overwritten. Give another name.") from error
        save_model(path, self)


@dataclass(frozen=True)
class Result:
    model: Model
    history: list[EpochMetrics]
    test_error: float | None  # None if there was no test split
    settings: TrainingConfig
    fold_errors: list[float]  # empty without `folds`

    @property
    def cross_validation_error(self) -> float | None:
        return sum(self.fold_errors) / len(self.fold_errors) if self.fold_errors else None

    @property
    def baseline_error(self) -> float | None:
        """The error of always predicting the majority class."""
        record = self.model.data_info.split
        return record.baseline_error if record else None

    def __repr__(self) -> str:
        return f"Result({self.model}, {len(self.history)} epochs, test_error={self.test_error})"


def train(
    data: "Source | None" = None,
    *,
    test: "Source | None" = None,
    network: Layer | Sequence[Layer] | None = None,
    run: PathLike | None = None,
    restart: bool = False,
    on_epoch: Callable[[EpochMetrics], object] | None = None,
    data_dir: PathLike | None = None,
    custom_objects: CustomObjects | None = None,
    **options: Any,
) -> Result:
    """Train a network. `data` is what --data takes, or a pair (inputs, labels), and so is `test`.

    The options are those of `mnist-bp train`, with underscores: preset="fast", batch_size=64. `loss` and `optimizer`
    also take objects. `network` includes the output layer; a copy of it is trained. With `run`, it saves in that
    directory, and the same call resumes it. Without, it writes nothing.
    """
    if data is not None:
        options["data"] = get_source_name(data) if test is None else ARRAY_SOURCE
    elif test is not None:
        raise UsageError("Give the training data as well as `test`.")
    store = _create_store(data_dir)

    def load_splits(name: str, read_options: ReadOptions) -> Dataset:
        dataset = load_dataset(name if data is None else data, store, read_options)
        if test is None:
            return dataset
        other = load_dataset(test, store, replace(read_options, schema=dataset.schema), prefer_test=True, is_exact=True)
        return replace(dataset, source=ARRAY_SOURCE, test=other.test or other.train)

    instances = _collect_instances(network, options)
    describer = Describer(*instances.values())
    options |= dict(zip(instances, describer.descriptions, strict=True))
    if run is not None and describer.errors:
        raise UsageError(describer.errors[0])
    user_objects = UserObjects(instances, {**(custom_objects or {}), **describer.custom_objects})
    command = format_command(map(redact_urls, ["python", *sys.argv]))
    request = TrainingRequest(validate_options(options), load_splits, command, restart, user_objects=user_objects)
    state = _complete_run(request, _expand_path(run), on_epoch)
    for verdict in list_verdicts(state):
        logger.warning(verdict)
    return Result(Model(**vars(state.to_model())), state.history, state.test_error, state.config, state.fold_errors)


def _complete_run(
    request: TrainingRequest, run: Path | None, on_epoch: Callable[[EpochMetrics], object] | None = None
) -> TrainingState:
    with open_job(request, run) as job, closing(job.run_steps()) as steps:
        if job.needs_folds:
            # Arrays and a user's objects cannot be passed to a sweep's processes, so the folds are trained here.
            root, errors = run and prepare_fold_directory(run, job.state, request.restart), []
            for fold in range(1, job.state.config.folds + 1):
                fold_request = replace(request, options=get_fold_options(job.state) | {"fold": fold}, restart=False)
                errors.append(_complete_run(fold_request, root and root / f"fold-{fold}").test_error or 0.0)
            job.state.fold_errors = errors
        for metrics in steps:
            if metrics and on_epoch:
                on_epoch(metrics)
    return job.state


def _collect_instances(network: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    instances: dict[str, Any] = {}
    if network is not None:
        if options.get("arch"):
            raise UsageError("Give either network or arch, not both.")
        instances["arch"] = convert_to_sequential(network)
    for name, base_class in (("loss", Loss), ("optimizer", Optimizer)):
        if isinstance(value := options.get(name, ""), base_class):
            instances[name] = value
        elif not isinstance(value, str):
            raise UsageError(
                f"{name} must be a name or an instance of a subclass of {base_class.__name__}, not {value!r}."
            )
    return instances


@convert_system_errors()
def load(path: PathLike | None = None, *, custom_objects: CustomObjects | None = None, device: str = "cpu") -> Model:
    """Load the model of a run, a model file or a checkpoint. The default is the newest finished run under ./runs.

    `custom_objects` maps the name of each of your own classes that the model uses to that class.
    """
    return Model(**vars(find_model(_expand_path(path), custom_objects).model)).to_device(device)


@convert_system_errors()
def load_data(
    data: Source = "mnist", *, data_dir: PathLike | None = None, **options: Any
) -> tuple[tuple[Inputs, Labels], tuple[Inputs, Labels]]:
    """Return (x, y), (x_test, y_test), as `train` reads and splits them. Images are bytes, and tables are floats.

    The options are label, read_as, ignore, keep and pixel_range.
    """
    if unknown := options.keys() - set(READ_OPTIONS):
        raise UsageError(f"load_data has no option named {min(unknown)!r}. It takes {', '.join(READ_OPTIONS)}.")
    dataset = load_dataset(data, _create_store(data_dir), ReadOptions(**validate_options(options)))
    training, test = dataset.train, dataset.test
    if training is None:
        assert test is not None
        training = test[:0]
    elif test is None:
        hashes, classes = hash_rows(training.inputs), list(training.count_classes())
        encoded = Split(training.inputs, np.searchsorted(classes, respell_labels(training.labels, classes)))
        record = SplitRecord(get_default_test_count(hashes, len(training)))
        training, test = (training[rows] for rows in train_test_split(encoded, hashes, record))
    schema = fit_feature_statistics(dataset.schema, (training or test).inputs, np.arange(len(training or test)))
    training = training[: len(training) - dataset.validation_count]
    offsets = schema.get_feature_offsets()
    x, x_test = (schema.impute_missing(split.inputs) for split in (training, test))
    x, x_test = (inputs + offsets if offsets.any() else inputs.copy() for inputs in (x, x_test))
    classes = list((dataset.train or test).count_classes())
    return (x, respell_labels(training.labels, classes)), (x_test, respell_labels(test.labels, classes))


def gradcheck(*args: Any, **kwargs: Any) -> Report:
    """Compare gradients with central differences. The report is falsy unless they agree. There are two forms:

    gradcheck(network, input_shape, loss=None, inputs=None) checks layers, and names the class that is wrong.
    gradcheck(loss, parameters, gradients) checks any function `loss()` of the float64 arrays in `parameters`.
    """
    is_network = kwargs.keys() & {"network", "input_shape", "inputs"} or (args and not callable(args[0]))
    return check_network(*args, **kwargs) if is_network else check_function(*args, **kwargs)


@dataclass(frozen=True)
class Job:
    """A run that is ready to take its steps."""

    state: TrainingState
    splits: Splits | None  # None if it has already finished
    writer: CheckpointWriter | None

    @property
    def needs_folds(self) -> bool:
        config = self.state.config
        return bool(self.splits and config.folds and not config.fold and not self.state.fold_errors)

    def run_steps(self) -> Generator[EpochMetrics | None, None, None]:
        """Yield after each step, with the metrics of any epoch that it finished. Closing it early saves the run."""
        if self.splits is None:
            return
        state, warned_epoch = self.state, 0
        if state.config.device == "cuda" and state.batch_size < MIN_GPU_BATCH_SIZE:
            logger.warning(f"At a batch size of {state.batch_size} the CPU is faster than the GPU. Use --device cpu.")
        try:
            with closing(run_training(state, self.splits)) as steps:
                for metrics in steps:
                    if self.writer:
                        self.writer.record_step(metrics)
                    may_warn = not warned_epoch or (
                        state.is_done and state.epoch - warned_epoch >= REPEAT_WARNING_EPOCHS
                    )
                    if metrics and may_warn and is_not_learning(state, self.splits):
                        warned_epoch = metrics.epoch
                        logger.warning(
                            f"It is doing hardly better than a guess. {diagnose_failure(state, self.splits)}"
                        )
                    yield metrics
        except GeneratorExit:
            if self.writer:
                self.writer.save_state("stopped")
            raise
        except DivergedError as error:
            if self.writer:
                self.writer.mark_diverged(str(error))
            raise
        if self.writer:
            self.writer.save_state("finished")


@contextmanager
def open_job(request: TrainingRequest, run: Path | None) -> Iterator[Job]:
    with convert_system_errors():
        if run is None:
            yield Job(*request.initialize_state(request.options), None)
        else:
            with open_run(RunDirectory(run), request) as (writer, splits):
                yield Job(writer.state, splits, writer)


def _expand_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _create_store(data_dir: PathLike | None) -> DatasetStore:
    return DatasetStore() if data_dir is None else DatasetStore(Path(data_dir).expanduser())
