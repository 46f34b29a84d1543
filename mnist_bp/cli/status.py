"""`mnist-bp status`"""

import math
from itertools import starmap
from pathlib import Path

import click

from mnist_bp.cli.options import json_option
from mnist_bp.cli.output import format_truncated_table, print_json, print_lines, print_stderr
from mnist_bp.runs.directory import RUNS_DIRECTORY
from mnist_bp.runs.status import RunStatus, find_runs
from mnist_bp.utils.text import format_duration, format_percent


@click.command()
@click.argument("paths", metavar="[DIR]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@json_option
def status(paths: tuple[Path, ...], as_json: bool) -> None:
    """List runs, with their progress and errors.

    Each DIR is a run or a directory of runs. The default is ./runs. The lowest validation error comes first.

    \b
    Example:
      mnist-bp status runs/sweep
    """
    statuses = {run.path: status for path in paths or [RUNS_DIRECTORY] for run, status in find_runs(path)}
    runs = sorted(statuses.items(), key=lambda item: math.inf if (error := item[1].validation_error) is None else error)
    if as_json:
        print_json([{"run": str(path), **run.to_json(), "seconds_left": run.remaining_seconds} for path, run in runs])
    elif runs:
        rows = [("run", "state", "epoch", "validation", "test", "time", "network"), *starmap(_format_row, runs)]
        print_lines(*format_truncated_table(rows, "<<>>>><", is_last_optional=True))
    else:
        print_stderr("No runs found. `mnist-bp train` creates one.")


def _format_row(path: Path, run: RunStatus) -> tuple[object, ...]:
    remaining = run.remaining_seconds
    duration = format_duration(run.seconds) if remaining is None else f"{format_duration(remaining)} left"
    is_untested = run.state == "finished" and run.test_error is None
    test = f"training {format_percent(run.training_error)}" if is_untested else format_percent(run.test_error)
    validation = format_percent(run.validation_error)
    return path, run.state, f"{run.epoch}/{run.epochs}", validation, test, duration, run.network
