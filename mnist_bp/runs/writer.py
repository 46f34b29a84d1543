"""Writing a run's checkpoints, status, metrics and model as it trains."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mnist_bp.components import Describer, MissingCustomObjectError
from mnist_bp.errors import UserError
from mnist_bp.model import Model
from mnist_bp.nn.spec import format_network
from mnist_bp.runs.directory import START_MARKER, RunDirectory
from mnist_bp.runs.metrics_log import append_metrics, encode_metrics, write_metrics
from mnist_bp.runs.serialization import (
    CorruptFileError,
    UnknownFormatError,
    load_model,
    save_checkpoint,
    save_model,
    validate_restorable,
)
from mnist_bp.runs.status import create_status, read_status, read_status_document, write_status
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.loop import validate_finite
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.files import atomic_write, find_unused_path
from mnist_bp.utils.text import format_percent

logger = logging.getLogger(__name__)

# --save-seconds auto: often, but so that saving takes at most 1 / INTERVAL_PER_SAVE_TIME of the time.
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS, INTERVAL_PER_SAVE_TIME = 2.0, 45.0, 50
LONG_HISTORY_EPOCHS = 1000


class CheckpointWriter:
    def __init__(self, directory: RunDirectory, state: TrainingState) -> None:
        self.directory, self.state = directory, state
        self._saved_at, self._save_seconds = time.monotonic(), 0.0
        self._are_metrics_stale = self._has_warned = False
        self._layer_count = len(state.network.list_parameter_groups())

    @property
    def _kept_count(self) -> int:
        count = self.state.config.keep_checkpoints
        return count if isinstance(count, int) else self.state.config.epochs

    def start_run(self, is_restart: bool = False) -> None:
        """Saving at once stores the settings, and detects an unwritable directory before any work is done."""
        start = f"again from step {self.state.step}" if self.state.step else "from scratch"
        validate_restorable(self.state)
        self.directory.append_log(f"{START_MARKER} {start}: {self.state.config}")
        self.directory.checkpoint_directory.mkdir(exist_ok=True)
        if is_restart:
            save_checkpoint(self.directory.restart_path, self.state)
            self.directory.complete_restart()
            self._write_status("running")
        else:
            self.save_state("running")
        self._write_metrics()

    def record_step(self, metrics: EpochMetrics | None) -> None:
        """`metrics` is None unless the step finished an epoch."""
        config = self.state.config
        if metrics:
            self.directory.lock.verify_ownership()
            self._write_metrics(metrics)
            self.directory.append_log(metrics.format_summary(config.epochs))
        interval = min(max(MIN_INTERVAL_SECONDS, INTERVAL_PER_SAVE_TIME * self._save_seconds), MAX_INTERVAL_SECONDS)
        is_overdue = time.monotonic() - self._saved_at >= (config.save_seconds or interval)
        is_periodic = metrics is not None and self._is_periodic_checkpoint_due()
        if (is_overdue or is_periodic) and not self.state.is_done:
            self.save_state("running", is_logged=is_periodic)

    def save_state(self, run_state: str, is_logged: bool = True) -> None:
        state, started_at = self.state, time.monotonic()
        validate_finite(state)
        self.directory.lock.verify_ownership()
        path = self.directory.get_checkpoint_path(state.epoch, state.position, state.config.checkpoint_every)
        save_checkpoint(path, state)
        if is_logged:
            self.directory.append_log(f"saved {path.name} at step {state.step}, {run_state}")
        if run_state == "finished":
            self.complete_outputs()
            self.directory.append_log(f"finished with test error {format_percent(state.test_error)}")
        else:
            self._write_status(run_state)
        self.directory.prune_checkpoints(self._kept_count)
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started_at

    def complete_outputs(self) -> None:
        """The final checkpoint is written first, so any output that a crash or a user has removed can be rebuilt."""
        directory, state = self.directory, self.state
        directory.lock.verify_ownership()
        _write_model(directory, state)
        with suppress(OSError):
            self._are_metrics_stale = True
            self._are_metrics_stale = directory.metrics_path.read_bytes() != encode_metrics(
                state.history, self._layer_count
            )
        if self._are_metrics_stale:
            self._write_metrics()
        status = read_status(directory)
        if not status or status != create_status(state, "finished", status.saved_at):
            self._write_status("finished")

    def mark_diverged(self, message: str) -> None:
        self.directory.lock.verify_ownership()
        self.directory.append_log(message)
        if status := read_status(self.directory):
            write_status(self.directory, status, read_status_document(self.directory) | {"state": "diverged"})

    def _is_periodic_checkpoint_due(self) -> bool:
        """Each checkpoint holds the whole history, so the time would be quadratic in the epochs.

        A long run of fast epochs therefore skips those that would be pruned a moment later.
        """
        state, interval = self.state, self.state.config.checkpoint_every
        is_pruned_later = LONG_HISTORY_EPOCHS < state.epoch < state.config.epochs - self._kept_count * interval
        is_too_soon = time.monotonic() - self._saved_at < INTERVAL_PER_SAVE_TIME * self._save_seconds
        return state.epoch % interval == 0 and not (is_pruned_later and is_too_soon)

    def _write_status(self, run_state: str) -> None:
        self.directory.lock.verify_ownership()
        status = create_status(self.state, run_state, time.time())
        self._write_unless_locked(lambda: write_status(self.directory, status, self.state.get_provenance()))

    def _write_metrics(self, new_row: EpochMetrics | None = None) -> None:
        path, history = self.directory.metrics_path, self.state.history
        if new_row and not self._are_metrics_stale:
            with suppress(OSError):
                return append_metrics(path, new_row)
        # While the file stays locked, a cheap attempt to open it avoids encoding the whole history each epoch.
        with suppress(FileNotFoundError):
            if new_row and self._has_warned and not self._write_unless_locked(lambda: path.open("r+b").close()):
                return None
        self._are_metrics_stale = not self._write_unless_locked(lambda: write_metrics(path, history, self._layer_count))
        return None

    def _write_unless_locked(self, write: Callable[[], None]) -> bool:
        """Windows forbids writing to a file that is open in Excel. These files can wait, so the run continues."""
        try:
            write()
        except (UserError, PermissionError) as error:
            if not isinstance(error.__cause__ or error, PermissionError):
                raise
            if not self._has_warned:
                path = self.directory.path
                logger.warning(f"{error} Training goes on. `mnist-bp train --run {path}` writes it later.")
            self._has_warned = True
            return False
        return True


def validate_model_ownership(directory: RunDirectory, state: TrainingState | None) -> None:
    """model.npz may be replaced only if it is this run's. With no `state`, any is; a corrupt one is moved later."""
    try:
        model = _load_existing_model(directory, state)
        if state is None or _is_result_of(model, state) or _has_backup(directory):
            return
        if not state.is_done and state.could_have_produced(model):
            return
    except MissingCustomObjectError:
        if state is None:
            return
    except UnknownFormatError:
        pass
    except (FileNotFoundError, CorruptFileError):
        return
    raise UserError(
        f"{directory.model_path} is not this run's model, and would be overwritten. Move it, or use another --run."
    )


def back_up_model(directory: RunDirectory, epoch: int) -> None:
    """Before an extension, whose result may be worse."""
    if not _has_backup(directory):
        with atomic_write(path := directory.get_kept_model_path(epoch)) as file:
            file.write(directory.model_path.read_bytes())
        logger.info(f"The model of epoch {epoch} is kept as {path}")


def _write_model(directory: RunDirectory, state: TrainingState) -> None:
    """Do nothing if it is there already."""
    try:
        model = _load_existing_model(directory, state)
        if not _is_result_of(model, state):
            raise UnknownFormatError
        if model.provenance.get("scores") in (None, state.get_provenance()["scores"]):
            return
    except (UnknownFormatError, MissingCustomObjectError):  # it was put there while the run trained
        if not _has_backup(directory):
            path = directory.model_path.replace(find_unused_path(directory.path / "model-found.npz"))
            logger.warning(f"{directory.model_path} held another model, which is now {path}")
    except CorruptFileError as error:
        path = directory.quarantine_file(directory.model_path)
        logger.warning(f"{error}. It is now {path.name}, and is rebuilt from the checkpoint.")
    except FileNotFoundError:
        pass
    save_model(directory.model_path, state.to_model())
    with suppress(OSError):
        directory.model_before_restart_path.unlink()


def _load_existing_model(directory: RunDirectory, state: TrainingState | None) -> Model:
    return load_model(directory.model_path, Describer(state.network, state.loss).custom_objects if state else {})


def _is_result_of(model: Model, state: TrainingState) -> bool:
    """Folding rounds differently on another machine, so the arrays need only be close."""
    result = state.to_model()
    names = {format_network(each.network, each.network.shapes[0]) for each in (model, result)}
    pairs = zip(model.network.get_arrays(), result.network.get_arrays(), strict=False)
    return len(names) == 1 and all(
        a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5 * np.abs(b).max(initial=0)) for a, b in pairs
    )


def _has_backup(directory: RunDirectory) -> bool:
    content = directory.model_path.read_bytes()
    backups = directory.list_kept_models()
    return any(path.stat().st_size == len(content) and path.read_bytes() == content for path in backups)
