"""`mnist-bp train`"""

import logging
import math
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mnist_bp.cli.options import (
    GroupedCommand,
    get_data_dir_arguments,
    get_explicit_options,
    json_option,
    run_option,
    training_options,
    with_store,
)
from mnist_bp.cli.output import format_table, print_json, print_stderr, print_wrapped
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_command, format_count, format_duration, format_percent, redact_urls

if TYPE_CHECKING:
    from mnist_bp.api import Job
    from mnist_bp.data.dataset import Dataset, ReadOptions
    from mnist_bp.data.store import DatasetStore
    from mnist_bp.nn import Sequential
    from mnist_bp.training.splits import Splits
    from mnist_bp.training.state import TrainingState

logger = logging.getLogger(__name__)


@click.command(cls=GroupedCommand)
@training_options
@click.option("--summary", is_flag=True, help="First list the layers, with their output shapes and parameter counts.")
@run_option("The run directory.  [default: runs/DATA-PRESET-OPTIONS]")
@click.option("--restart", is_flag=True, help="Discard the run in that directory and start again.")
@json_option
@with_store
def train(run: Path | None, restart: bool, summary: bool, as_json: bool, store: "DatasetStore", **options: Any) -> None:
    """Train a network, or continue a run that was stopped.

    Whatever stops a run, the same command continues it. Each default below is that of the standard
    preset, and is followed by the other presets' values where they differ. On a table, fast and
    standard have values of their own, which the run lists as it starts.

    \b
    Examples:
      mnist-bp train --preset classic --hidden 100
      mnist-bp train --arch conv16k3same,bn,relu,maxpool2 --summary
      mnist-bp train --run runs/mnist-standard --epochs 40
    """
    from mnist_bp.api import open_job
    from mnist_bp.data.sources import load_dataset
    from mnist_bp.runs.resume import TrainingRequest, get_default_run_path

    def load_and_describe(source: str, read_options: "ReadOptions") -> "Dataset":
        dataset = load_dataset(source, store, read_options)
        logger.info(f"{source}: {dataset.format_summary()}")
        return dataset

    explicit, command = get_explicit_options(options), format_command(map(redact_urls, ["mnist-bp", *sys.argv[1:]]))
    path = run or get_default_run_path(explicit)
    with open_job(TrainingRequest(explicit, load_and_describe, command, restart, not run), path) as job:
        first_step = job.state.step
        if summary:
            _print_summary(job.state.network)
        if job.splits:
            _log_start(path, job.state, job.splits)
            if job.needs_folds:
                _train_folds(job.state, path, store, restart)
            _train_until_stopped(job, path, store)
        else:
            logger.info(
                f"{path} has already finished. To extend it, give --run {path} and more --epochs. Or add --restart."
            )
    _print_result(path, job.state, first_step, as_json)


def _print_summary(network: "Sequential") -> None:
    from mnist_bp.nn.spec import summarize_layers

    rows = [(name, shape, f"{count:,}") for name, shape, count in summarize_layers(network)]
    print_stderr(*(f"  {line}" for line in format_table([("layer", "output shape", "parameters"), *rows], "<>>")))


def _log_start(path: Path, state: "TrainingState", splits: "Splits") -> None:
    from mnist_bp.nn.spec import format_network

    config, network, noun = state.config, state.network, f"{state.data_info.schema.sample_noun}s"
    samples = {"training": splits.train_indices, "validation": splits.validation or (), "test": splits.test or ()}
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in samples.items())
    if splits.is_cross_validated:
        sizes = sizes.replace(", 0 validation", " (cross-validated)")
    if splits.test is None and config.test_size is None and not config.folds:
        sizes += ". The dataset is too small to split"
    elif not config.fold and len(splits.row_indices) < len(splits.inputs):
        sizes += " (held out, since there is no test split)"
    layers = format_network(network, network.shapes[0])
    layers += f" on {network.shapes[0][0]} principal components" * (state.projection is not None)
    layers += f", {config.activation}" * (not config.arch)
    device = ", on the GPU" * (config.device == "cuda")
    parameter_count = sum(math.prod(parameter.shape) for parameter in network.list_parameters())
    logger.info(f"{f'Resuming from step {state.step:,}' if state.step else 'Starting'} in {path}")
    logger.info(f"{noun.capitalize()}: {sizes}")
    logger.info(f"Network: {layers}, {config.loss}; {parameter_count:,} parameters")
    logger.info(f"Optimizer: {config.optimizer}, learning rate {config.lr:g}, batches of {state.batch_size:,}{device}")
    logger.info(f"Techniques: {', '.join(_list_techniques(state, splits)) or 'none'}")
    if config.check_every and not splits.validation:
        logger.info(f"With no validation {noun} it cannot stop early, and runs to --epochs {config.epochs}.")


def _list_techniques(state: "TrainingState", splits: "Splits") -> list[str]:
    """Options that have no effect on this data are left out."""
    from mnist_bp.training.initialization import uses_gabor_filters

    config, weight_decay = state.config, getattr(state.optimizer, "weight_decay", 0)
    is_enabled = {
        "standardized columns": state.scaling is not None,
        str(splits.augmentation): config.distortion and splits.augmentation,
        "PCA": state.projection is not None,
        "Gabor filters as initial weights": uses_gabor_filters(state, splits),
        "preconditioning (FOOF)": config.optimizer == "foof",
        f"momentum {config.momentum:g}": config.momentum,
        "learning rate decay": config.schedule == "decay",
        "hard-example sampling": config.hard_share,
        f"label smoothing {config.label_smoothing:g}": config.label_smoothing,
        f"weight decay {weight_decay:g}": weight_decay,
        f"dropout {config.dropout:g}": config.dropout,
        f"samples repeated to {state.epoch_size:,} an epoch": state.epoch_size > len(splits.train_indices),
        "early stopping": config.check_every and splits.validation,
    }
    return [name for name in is_enabled if is_enabled[name]]


def _train_folds(state: "TrainingState", path: Path, store: "DatasetStore", restart: bool) -> None:
    from mnist_bp.cli.sweep import MAX_GPU_JOBS, train_trials
    from mnist_bp.runs.folds import get_fold_options, prepare_fold_directory
    from mnist_bp.runs.status import read_status
    from mnist_bp.runs.sweep import plan_trials

    config, root = state.config, prepare_fold_directory(path, state, restart)
    trials = plan_trials(root, get_fold_options(state), {"fold": list(range(1, config.folds + 1))}, 1, restart=False)
    job_count = min(config.threads or 1, MAX_GPU_JOBS if config.device == "cuda" else config.folds)
    if failures := train_trials(trials, get_data_dir_arguments(store), job_count):
        raise UserError(f"{len(failures)} of {config.folds} folds failed. {next(iter(failures.values()))}")
    statuses = (read_status(trial.directory) for trial in trials)
    state.fold_errors = [status.test_error for status in statuses if status and status.test_error is not None]


def _train_until_stopped(job: "Job", path: Path, store: "DatasetStore") -> None:
    from mnist_bp.cli.progress import TrainingProgress
    from mnist_bp.cli.signals import SignalExit, StopRequest

    state, stop = job.state, StopRequest()
    with closing(TrainingProgress(state)) as progress, closing(job.run_steps()) as steps:
        for metrics in steps:
            progress.report_step(metrics)
            if stop.signal and not state.is_done:
                break
            if stop.needs_save and job.writer and not state.is_done:
                stop.needs_save = False
                job.writer.save_state("running")
    if stop.signal and job.writer:  # even on the last step, so that make and shell loops stop too
        job.writer.directory.append_log(f"stopped by {stop.signal.name} at step {state.step}")
        cause = "Ctrl-C" if stop.signal.name == "SIGINT" else stop.signal.name
        epochs = format_count(state.epoch, "whole epoch")
        logger.info(f"Stopped by {cause} and saved at step {state.step:,}, after {epochs}. To resume:")
        logger.info(f"  {format_command(['mnist-bp', 'train', '--run', path, *get_data_dir_arguments(store)])}")
        raise SignalExit(stop.signal)


def _print_result(run: Path, state: "TrainingState", first_step: int, as_json: bool) -> None:
    from mnist_bp.training.diagnostics import list_verdicts

    metrics, record, scores = state.result_metrics, state.data_info.split, state.get_provenance()["scores"]
    assert metrics is not None
    is_validated_on_test = state.config.validation == "test"
    if as_json:
        for verdict in list_verdicts(state):
            logger.warning(verdict)
        flags = {"stopped_early": state.stopped_early, "validated_on_test": is_validated_on_test}
        counts = {
            "training_samples": record and sum(record.class_counts),
            "baseline_error": record and record.baseline_error,
        }
        print_json({"run": str(run), **scores, **flags, **counts, "resumed_from_step": first_step})
        return
    if state.stopped_early:
        print_wrapped(f"The validation error rose, so training stopped at epoch {state.epoch}.")
    if metrics.epoch != state.epoch:
        print_wrapped(f"Kept the best weights, from epoch {metrics.epoch}.")
    if errors := state.fold_errors:
        mean, low, high = map(format_percent, (scores["cross_validation_error"], min(errors), max(errors)))
        print_wrapped(f"Cross-validation error {mean}: from {low} to {high} over {len(errors)} folds.")
    names = ("test", "training") if errors else ("test", "validation", "training")
    name = next((name for name in names if scores[f"{name}_error"] is not None), "training")
    epochs, seconds = format_count(state.epoch, "epoch"), format_duration(state.seconds)
    print_wrapped(f"{name.capitalize()} error {format_percent(scores[f'{name}_error'])} after {epochs} in {seconds}.")
    if is_validated_on_test:
        print_wrapped("That figure is optimistic: the test set was also the validation set.")
    if record:
        print_wrapped(f"Majority-class baseline error {format_percent(record.baseline_error)}.", *list_verdicts(state))
    print_wrapped(f"Model: {run / 'model.npz'}")
