"""status.json: a summary of a run's newest checkpoint, with its provenance. Resuming never reads from it.

Reading it does not import NumPy, unless it is corrupt and has to be rebuilt from a checkpoint.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mnist_bp.errors import UserError
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.utils.files import atomic_write

if TYPE_CHECKING:
    from mnist_bp.training.state import TrainingState

RUN_STATES = ("running", "stopped", "finished", "diverged")
# The JSON key of each field of RunStatus, in order.
STATUS_KEYS = (
    "state",
    "epoch",
    "epochs",
    "validation_error",
    "test_error",
    "network",
    "seconds",
    "saved_at",
    "training_error",
)


class RunStatus(NamedTuple):
    state: str
    epoch: int
    epochs: int
    validation_error: float | None
    test_error: float | None
    network: str
    seconds: float
    saved_at: float
    training_error: float | None

    @property
    def remaining_seconds(self) -> float | None:
        is_estimable = self.state == "running" and self.epoch
        return self.seconds / self.epoch * (self.epochs - self.epoch) if is_estimable else None

    def to_json(self) -> dict[str, Any]:
        return dict(zip(STATUS_KEYS, self, strict=True))


def create_status(state: "TrainingState", run_state: str, saved_at: float) -> RunStatus:
    metrics = state.result_metrics
    return RunStatus(
        state=run_state,
        epoch=state.epoch,
        epochs=state.config.epochs,
        validation_error=metrics.validation_error if metrics else None,
        test_error=state.test_error,
        network=state.network_name,
        seconds=state.seconds,
        saved_at=saved_at,
        training_error=metrics.training_error if metrics else None,
    )


def write_status(directory: RunDirectory, status: RunStatus, provenance: dict[str, Any]) -> None:
    with atomic_write(directory.status_path) as file:
        file.write(json.dumps(status.to_json() | provenance, indent=1).encode())


def read_status_document(directory: RunDirectory) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return {**json.loads(directory.status_path.read_bytes())}
    return {}


def read_status(directory: RunDirectory) -> RunStatus | None:
    """Return None if the file is missing or invalid."""
    document: dict[str, Any] = {"training_error": None, **read_status_document(directory)}  # older files lack it
    if not document.keys() >= set(STATUS_KEYS):
        return None
    status = RunStatus(*(document[key] for key in STATUS_KEYS))
    errors = (status.validation_error, status.test_error, status.training_error)
    numbers = (status.seconds, status.saved_at, *(error for error in errors if error is not None))
    is_valid = (
        status.state in RUN_STATES
        and (type(status.epoch), type(status.epochs), type(status.network)) == (int, int, str)
        and all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers)
    )
    return status if is_valid else None


def get_current_status(directory: RunDirectory) -> RunStatus | None:
    """Correct the stored status: a killed run could not record its stop, and a live run may be ahead of it."""
    stored = None if directory.restart_path.exists() else read_status(directory)
    status = stored or _rebuild_status(directory)
    if status is None or status.state != "running":
        return status
    if not directory.lock.is_held():
        return status._replace(state="stopped")
    from mnist_bp.runs.metrics_log import read_metrics

    if (history := read_metrics(directory.metrics_path)) and (latest := history[-1]).epoch > status.epoch:
        return status._replace(epoch=latest.epoch, validation_error=latest.validation_error, seconds=latest.seconds)
    return status


def find_runs(path: Path, max_depth: int = 3) -> Iterator[tuple[RunDirectory, RunStatus]]:
    """Yield the run at `path`, or else the runs in its subdirectories."""
    if status := get_current_status(directory := RunDirectory(path)):
        yield directory, status
    elif max_depth:
        for child in sorted(path.glob("[!.]*/")):
            yield from find_runs(child, max_depth - 1)


def _rebuild_status(directory: RunDirectory) -> RunStatus | None:
    if checkpoints := directory.list_checkpoints():
        from mnist_bp.runs.serialization import load_latest_checkpoint

        with suppress(UserError, OSError):
            state, _ = load_latest_checkpoint(directory, {})
            return create_status(state, "finished" if state.is_finished else "running", checkpoints[-1].stat().st_mtime)
    return None
