"""From the value of --run, which may be absent, to a model."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mnist_bp.components import CustomObjects
from mnist_bp.errors import UserError
from mnist_bp.model import Model
from mnist_bp.runs.directory import RUNS_DIRECTORY, RunDirectory
from mnist_bp.runs.metrics_log import read_metrics
from mnist_bp.runs.serialization import (
    CorruptFileError,
    decode_model,
    decode_state,
    load_latest_checkpoint,
    load_model,
    read_archive,
)
from mnist_bp.runs.status import find_runs, get_current_status
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.text import format_duration

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    path: Path
    model: Model
    checkpoint: TrainingState | None = None  # the one that the model came from, if any

    def load_state(self) -> TrainingState | None:
        """Return the model's checkpoint, or the latest of its run."""
        if not self.checkpoint and RunDirectory(self.path).list_checkpoints():
            with suppress(UserError):
                return load_latest_checkpoint(RunDirectory(self.path), {})[0]
        return self.checkpoint

    def load_history(self) -> list[EpochMetrics]:
        state, scores = self.load_state(), self.model.provenance.get("scores")
        history = state.history if state else read_metrics(RunDirectory(self.path).metrics_path)
        epochs = scores.get("epochs") if isinstance(scores, dict) else None
        return history[:epochs] if type(epochs) is int else history

    def describe_progress(self) -> str | None:
        """Return None unless the model is from an unfinished run."""
        state = self.checkpoint
        if not state or state.is_finished:
            return None
        return f"epoch {state.step * state.batch_size / state.epoch_size:.1f} of {state.config.epochs}"


def find_model(run: Path | None, custom_objects: CustomObjects | None = None) -> StoredModel:
    custom_objects = custom_objects or {}
    if run is None:
        run = _find_newest_finished_run()
        logger.info(f"Using {run}, the newest finished run.")
        return _load_finished_model(RunDirectory(run), custom_objects)
    if run.is_file():
        archive = read_archive(run)
        if archive.is_checkpoint:
            return StoredModel(run, (state := decode_state(archive, custom_objects)).to_model(), state)
        return StoredModel(run, decode_model(archive, custom_objects))

    directory = RunDirectory(run)
    status = get_current_status(directory)
    if not status and not directory.model_path.exists() and not directory.list_checkpoints():
        if (RUNS_DIRECTORY / run).is_dir() and not run.exists():
            raise UserError(f"There is no run in {run}. Did you mean {RUNS_DIRECTORY / run}?")
        raise UserError(f"There is no run in {run}. `mnist-bp status` lists the runs, and `mnist-bp train` makes one.")
    if directory.model_path.exists() and (status is None or status.state == "finished"):
        return _load_finished_model(directory, custom_objects)
    state, _ = load_latest_checkpoint(directory, custom_objects)
    run_state, latest = status.state if status else "stopped", StoredModel(run, state.to_model(), state)
    if run_state != "running" and not state.is_finished:
        with suppress(FileNotFoundError, UserError):
            if state.could_have_produced(model := load_model(directory.model_path, custom_objects)):
                checkpoint = directory.list_checkpoints()[-1]
                logger.info(f"This run's extension is {run_state}: using its finished model, and not {checkpoint}")
                return StoredModel(run, model)
    if progress := latest.describe_progress():
        age = f", {format_duration(max(0, time.time() - status.saved_at))} ago" if status else ""
        logger.info(
            f"The run is {run_state}: using its latest checkpoint, from {progress}{age * (run_state == 'running')}."
        )
    return latest


def _load_finished_model(directory: RunDirectory, custom_objects: CustomObjects) -> StoredModel:
    try:
        return StoredModel(directory.path, load_model(directory.model_path, custom_objects))
    except FileNotFoundError:
        state, _ = load_latest_checkpoint(directory, custom_objects)
        return StoredModel(directory.path, state.to_model(), state)
    except CorruptFileError as error:
        if not directory.list_checkpoints():
            raise
        raise UserError(f"{error}. `mnist-bp train --run {directory.path}` rebuilds it from a checkpoint.") from error


def _find_newest_finished_run() -> Path:
    """A run that is being extended has finished once, and still has that model."""
    runs = [
        (status.state == "finished" or directory.model_path.exists(), status.saved_at, directory.path)
        for directory, status in find_runs(RUNS_DIRECTORY)
    ]
    if not runs:
        raise UserError(f"There is no run under ./{RUNS_DIRECTORY}. Make one with `mnist-bp train`, or give --run DIR.")
    has_finished, _, path = max(runs)
    if not has_finished:
        raise UserError(f"No run under ./{RUNS_DIRECTORY} has finished. To use an unfinished one, give --run {path}.")
    return path
