"""Progress reporting: a bar on a terminal, and log lines on any stream."""

import logging
import sys
import time
from contextlib import suppress

from mnist_bp.cli.output import create_progress_bar, is_terminal
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.text import format_percent

logger = logging.getLogger(__name__)

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
# A longer run logs at a round interval that gives at most LONG_RUN_LOG_LINES, and after MAX_LOG_GAP_SECONDS.
SHORT_RUN_EPOCHS = 200
LONG_RUN_LOG_LINES = 20
MAX_LOG_GAP_SECONDS = 10


class ProgressBar:
    """It suppresses OSError, because a closed terminal must not abort the command."""

    def __init__(self, total: float, initial: float = 0) -> None:
        self.is_enabled = is_terminal(sys.stderr)
        if self.is_enabled:  # tqdm is slow to import
            self._bar = create_progress_bar(
                total=total, initial=initial, bar_format=BAR_FORMAT, smoothing=0.02, miniters=0
            )

    def update(self, completed: float, description: str, postfix: str = "") -> None:
        """Call this only if `is_enabled`."""
        self._bar.set_description_str(description, refresh=False)
        self._bar.set_postfix_str(postfix, refresh=False)
        with suppress(OSError):
            self._bar.update(completed - self._bar.n)

    def close(self) -> None:
        if self.is_enabled:
            with suppress(OSError):
                self._bar.close()


class TrainingProgress(ProgressBar):
    def __init__(self, state: TrainingState) -> None:
        super().__init__(state.total_steps, state.step)
        self._state, self._logged_at = state, time.monotonic()
        min_interval = 1 if state.config.epochs <= SHORT_RUN_EPOCHS else state.config.epochs / LONG_RUN_LOG_LINES
        intervals = (digit * 10**power for power in range(6) for digit in (1, 2, 5))
        self._log_interval = next(interval for interval in intervals if interval >= min_interval)

    def report_step(self, metrics: EpochMetrics | None) -> None:
        """`metrics` is None unless the last step completed an epoch."""
        state = self._state
        if metrics:
            is_overdue = time.monotonic() - self._logged_at > MAX_LOG_GAP_SECONDS
            if metrics.epoch % self._log_interval == 0 or state.is_done or is_overdue:
                logger.info(metrics.format_summary(state.config.epochs))
                self._logged_at = time.monotonic()
        if self.is_enabled:
            postfix = f"loss {metrics.loss if metrics else state.loss_sum / state.position:.4f}"
            if state.history and state.history[-1].validation_error is not None:
                postfix += f", validation {format_percent(state.history[-1].validation_error)}"
            self.update(state.step, f"epoch {state.epoch + (not metrics)}/{state.config.epochs}", postfix)
