"""A run directory: its files and its lock. `status` imports this module, so it must not import NumPy."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from mnist_bp.errors import UserError
from mnist_bp.utils.files import find_unused_path
from mnist_bp.utils.text import escape_text

RUNS_DIRECTORY = Path("runs")
CHECKPOINT_PATTERN = re.compile(r"(?:epoch|save)-(\d+)(?:-(\d+))?\.npz")
QUARANTINED_PATTERN = re.compile(CHECKPOINT_PATTERN.pattern + r"(-\d+)?\.damaged")
START_MARKER = "mnist-bp starts"
KEPT_LATEST_CHECKPOINTS = 2  # the newest, whether epoch-*.npz or save-*.npz


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model.npz"
        self.model_before_restart_path = path / "model-before-restart.npz"
        self.metrics_path = path / "metrics.csv"
        self.status_path = path / "status.json"
        self.checkpoint_directory = path / "checkpoints"
        self.restart_path = self.checkpoint_directory / "restart.npz"  # writing this file commits a restart
        self.lock = RunLock(path)
        self._log_path = path / "train.log"

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint paths, oldest first."""
        return [self.restart_path] if self.restart_path.exists() else self._list_numbered_checkpoints()

    def list_kept_models(self) -> list[Path]:
        return sorted(self.path.glob("model-epoch-*.npz"))

    def get_kept_model_path(self, epoch: int) -> Path:
        return find_unused_path(self.path / f"model-epoch-{epoch:04}.npz")

    def get_checkpoint_path(self, epoch: int, position: int, checkpoint_every: int) -> Path:
        epoch_path = self.checkpoint_directory / f"epoch-{epoch:04}.npz"
        position_path = self.checkpoint_directory / f"save-{epoch:04}-{position:08}.npz"
        # Each (epoch, position) has one file, even if --checkpoint-every has changed.
        is_periodic = position == 0 and (epoch_path.exists() or (epoch > 0 and epoch % checkpoint_every == 0))
        return epoch_path if is_periodic and not position_path.exists() else position_path

    def prune_checkpoints(self, kept_count: int) -> None:
        """Keep the latest checkpoints, and the newest `kept_count` of epoch-*.npz."""
        paths = self.list_checkpoints()
        epoch_paths = [path for path in paths if path.name.startswith("epoch")]
        for path in set(paths[:-KEPT_LATEST_CHECKPOINTS]) - set(epoch_paths[::-1][:kept_count]):
            with suppress(PermissionError):  # on Windows, a reader has it open; the next save retries
                path.unlink()

    def quarantine_file(self, path: Path) -> Path:
        return path.replace(find_unused_path(path.with_name(path.name + ".damaged")))

    def complete_restart(self) -> None:
        """Delete the run that the restart replaces. If this is interrupted, the next `train` repeats it."""
        if not self.restart_path.exists():
            return
        if self.model_path.exists():
            self.model_path.replace(self.model_before_restart_path)  # kept until the new run writes its own model
        quarantined = [
            path for path in self.checkpoint_directory.glob("*.damaged") if QUARANTINED_PATTERN.fullmatch(path.name)
        ]
        for path in (self.status_path, *quarantined, *self._list_numbered_checkpoints()):
            path.unlink(missing_ok=True)
        self.restart_path.replace(self.get_checkpoint_path(0, 0, 1))

    def append_log(self, message: str) -> None:
        # An unwritable log must not abort the run. The next save reports a full disk.
        with suppress(OSError), self._log_path.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {escape_text(message)}\n")

    def has_start_marker(self) -> bool:
        return self._log_path.is_file() and START_MARKER.encode() in self._log_path.read_bytes()

    def _list_numbered_checkpoints(self) -> list[Path]:
        positions = {
            path: (int(match[1]), int(match[2] or 0))
            for path in sorted(self.checkpoint_directory.glob("*.npz"))
            if (match := CHECKPOINT_PATTERN.fullmatch(path.name)) and path.exists()
        }
        return sorted(positions, key=positions.__getitem__)


# `status` holds the lock briefly to probe it. Both timeouts outlast a probe.
ACQUIRE_TIMEOUT_SECONDS, PROBE_TIMEOUT_SECONDS = 0.2, 0.02
HEARTBEAT_SECONDS, LEASE_SECONDS = 1, 8
LEASE_SUFFIX = "lease"


class RunLock:
    """Mutual exclusion between the processes that write to a run directory.

    The operating system releases a file lock when its process exits, however it exits. Some network file systems
    have no locks, so there the owner holds a lease, which it renews by touching a file. In both cases the owner
    writes a unique token and verifies it before each write, so a process that has lost the directory cannot corrupt it.

    This does not use `filelock`: importing it would add 23 ms to the 40-65 ms that `status` takes, and it can probe
    a lock only by acquiring it, which creates the lock file. `status` must not write to a run directory.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock_path, self._owner_path = directory / ".train.lock", directory / ".train.owner"
        self._token = os.urandom(8).hex()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._lock_path.open("a+b") as file, ExitStack() as cleanup:
            is_locked = _try_lock(file, ACQUIRE_TIMEOUT_SECONDS)
            if is_locked is False or self._wait_for_heartbeat():
                raise UserError(
                    f"{self._directory} is locked by another process, which is still training it. "
                    "Stop that process, or use another --run."
                )
            self._token += "" if is_locked else LEASE_SUFFIX
            cleanup.callback(self._remove_token)
            self._owner_path.write_text(self._token)
            if not is_locked:
                cleanup.callback(self._start_heartbeat())
            yield

    def verify_ownership(self) -> None:
        if self._read_token() != self._token:
            raise UserError(
                f"{self._directory} has been deleted, moved or locked by another process since this run started, "
                "so this process has stopped without writing to it again."
            )

    def is_held(self) -> bool:
        # Without read permission, the state of the lock is unknown.
        with suppress(OSError), self._lock_path.open("rb") as file:
            if _try_lock(file, PROBE_TIMEOUT_SECONDS) is False:
                return True
        return time.time() - self._read_heartbeat_time() < LEASE_SECONDS

    def _wait_for_heartbeat(self) -> bool:
        """Return whether a lease is renewed. Its timestamp is not enough: the owner's host may have another clock."""
        previous = self._read_heartbeat_time()
        timeout = min(LEASE_SECONDS, max(2 * HEARTBEAT_SECONDS, previous + LEASE_SECONDS - time.time()))
        deadline = time.monotonic() + timeout
        while previous and time.monotonic() < deadline:
            time.sleep(0.1)
            if (latest := self._read_heartbeat_time()) != previous:
                return bool(latest)
        return False

    def _read_heartbeat_time(self) -> float:
        """Return 0 if there is no lease. Opening the file makes NFS refresh its cached attributes."""
        with suppress(OSError), self._owner_path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime if file.read().endswith(LEASE_SUFFIX.encode()) else 0
        return 0

    def _start_heartbeat(self) -> Callable[[], None]:
        """Return the function that stops it."""
        from threading import Event, Thread

        def renew_lease() -> None:
            while not stopped.wait(HEARTBEAT_SECONDS):
                with suppress(OSError, UserError):
                    self.verify_ownership()
                    os.utime(self._owner_path)

        stopped = Event()
        with suppress(RuntimeError):  # without the thread the run appears stopped, but the token still protects it
            Thread(target=renew_lease, daemon=True).start()
        return stopped.set

    def _read_token(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._owner_path.read_text(errors="replace")
        return None

    def _remove_token(self) -> None:
        with suppress(OSError):
            if self._read_token() in (self._token, ""):
                self._owner_path.unlink()


def _try_lock(file: IO[bytes], timeout: float) -> bool | None:
    """Return True if locked until `file` is closed, False if another process holds it, or None if unsupported."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                # NFS grants a reader only a shared lock, which is enough to detect an owner.
                fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES, errno.EDEADLK):
                return None
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
