"""Signal handling. A handler only sets a flag, so a partial update is never saved."""

import os
import signal
import time
from typing import NoReturn

# `timeout` and other wrappers forward a signal that the terminal has already delivered.
DEBOUNCE_SECONDS = 0.05
WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGXCPU")  # Slurm, LSF and SGE send these before they end a job


class SignalExit(SystemExit):
    """It unwinds the command, and `main` then calls `exit_by_signal`."""

    def __init__(self, signum: int) -> None:
        super().__init__(128 + signum)
        self.signum = signum


def exit_by_signal(signum: int) -> NoReturn:
    """A shell stops its loop only if the command was killed by the signal, whatever its exit status."""
    if os.name == "posix":
        signal.signal(signum, signal.SIG_DFL)
        os.kill(os.getpid(), signum)
    os._exit(128 + signum)  # on Windows, or as a container's first process, which ignores the signal


class StopRequest:
    """Once created, it records SIGINT, SIGTERM or SIGHUP as a request to stop. A second SIGINT exits immediately.

    A warning signal requests only a save.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.needs_save, self._requested_at = False, 0.0
        for name in signal.Signals.__members__.keys() & set(WARNING_SIGNALS):
            signal.signal(signal.Signals[name], lambda *_: setattr(self, "needs_save", True))
        signal.signal(signal.SIGINT, self._handle_signal)
        signal.signal(signal.SIGTERM, self._handle_signal)
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            signal.signal(signal.SIGHUP, self._handle_signal)

    def _handle_signal(self, signum: int, frame: object) -> None:
        if self.signal is None:
            self.signal, self._requested_at = signal.Signals(signum), time.monotonic()
        elif signum == signal.SIGINT and time.monotonic() - self._requested_at > DEBOUNCE_SECONDS:
            exit_by_signal(signum)  # saves are atomic, so exiting during one is safe
