"""`mnist-bp sweep`"""

import time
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
    typed_option,
    with_store,
)
from mnist_bp.cli.output import print_json, print_lines, print_stderr
from mnist_bp.data.catalog import MIRROR_VARIABLE, NAMED_DATASETS
from mnist_bp.errors import UserError
from mnist_bp.utils.system import get_cpu_count
from mnist_bp.utils.text import format_command, format_count, format_duration, format_percent, redact_urls

if TYPE_CHECKING:
    from mnist_bp.data.store import DatasetStore
    from mnist_bp.runs.sweep import Trial

REDRAW_SECONDS = 0.3
MAX_GPU_JOBS = 4  # each process holds its own copy of the dataset on the GPU


@click.command(cls=GroupedCommand)
@click.option("--vary", metavar="'OPTION=A B'", multiple=True, help="A train option and its values. May be repeated.")
@typed_option(
    "--seeds", type=click.IntRange(1, 1000), default=1, show_default=True, help="Seeds per combination, from --seed up."
)
@typed_option(
    "--jobs", type=click.IntRange(1, 1024), help="Concurrent runs.  [default: one per core, and at most 4 on a GPU]"
)
@run_option("The directory for all the runs.  [default: runs/sweep-DATA-PRESET-OPTIONS]")
@click.option("--commands", is_flag=True, help="Print each run's train command on a line, without training.")
@click.option("--restart", is_flag=True, help="Discard these runs and start them again.")
@json_option
@training_options
@with_store
def sweep(
    vary: tuple[str, ...],
    seeds: int,
    jobs: int | None,
    run: Path | None,
    commands: bool,
    restart: bool,
    as_json: bool,
    store: "DatasetStore",
    **options: Any,
) -> None:
    """Train a run for every combination of some options, and compare.

    The same command resumes a sweep that was stopped. With more values or seeds, it trains only
    the new runs. The other options are those of train, and apply to every run.

    \b
    Example:
      mnist-bp sweep --preset baseline --vary 'lr=0.01 0.1' --seeds 3
    """
    from mnist_bp.arrays import load_array_module
    from mnist_bp.cli.compare import print_comparison
    from mnist_bp.config import create_config
    from mnist_bp.runs.sweep import get_default_sweep_path, parse_grid, plan_trials

    options, grid = get_explicit_options(options), parse_grid(vary)
    if not grid and seeds == 1:
        raise click.UsageError("Specify what to vary, as in --vary 'lr=0.1 0.3', or give --seeds N.")
    root = run or get_default_sweep_path(options, grid)
    trials = plan_trials(root, options, grid, seeds, restart)
    extra_arguments = ["--restart"] * restart + get_data_dir_arguments(store)
    if commands:
        mirrors = [f"--mirror={url}" for url in store.mirrors if url == redact_urls(url)]
        if len(mirrors) < len(store.mirrors):
            print_stderr(
                f"A mirror with credentials or a query is not printed. Set {MIRROR_VARIABLE} for the commands."
            )
        _print_commands(trials, extra_arguments + mirrors, as_json)
        return

    pending = [trial for trial in trials if not trial.is_finished]
    load_array_module(device := options.get("device", "cpu"))  # one error, instead of one for each trial
    for name in NAMED_DATASETS.keys() & {create_config(trial.options).data for trial in pending}:
        store.download(name)  # once, instead of in every trial
    job_count = min(jobs or min(get_cpu_count(), MAX_GPU_JOBS if device == "cuda" else len(trials)), len(pending))
    summary = f"{len(pending):,} to train, {job_count} at a time" if pending else "all finished"
    print_stderr(f"{format_count(len(trials), 'run')} in {root}: {summary}")
    failures = train_trials(pending, extra_arguments, job_count)
    if finished := [trial.directory.path for trial in trials if str(trial.directory.path) not in failures]:
        print_comparison(finished, store, as_json, failed=failures)
    elif as_json:
        print_json({"groups": [], "failed": failures})
    if failures:
        raise UserError(f"{len(failures):,} of {format_count(len(trials), 'run')} failed, with the errors above.")


def _print_commands(trials: list["Trial"], extra_arguments: list[str], as_json: bool) -> None:
    lines = [format_command(["mnist-bp", *trial.get_arguments(), *extra_arguments]) for trial in trials]
    if not all(map(str.isprintable, lines)):
        raise UserError("--commands cannot print a name that contains a newline or a control character. Rename it.")
    if as_json:
        print_json({"commands": lines})
    else:
        print_lines(*lines)


def train_trials(trials: list["Trial"], extra_arguments: list[str], job_count: int) -> dict[str, str]:
    """Return the error message of each failed trial, by path."""
    from mnist_bp.cli.progress import ProgressBar
    from mnist_bp.cli.signals import SignalExit, StopRequest
    from mnist_bp.runs.status import get_current_status, read_status
    from mnist_bp.runs.sweep import run_trials

    stop, failures, drawn_at = StopRequest(), {}, 0.0
    remaining = {trial.directory.path: trial.directory for trial in trials}
    name = "test" if any("fold" in trial.options for trial in trials) else "validation"
    polls = run_trials(trials, extra_arguments, job_count, lambda: stop.signal)
    with closing(ProgressBar(len(trials))) as bar, closing(polls):
        for results in polls:
            for path, error in results.items():
                directory = remaining.pop(path)
                prefix = f"[{len(trials) - len(remaining)}/{len(trials)}] {path.name}"
                if error:
                    failures[str(path)] = error
                    print_stderr(f"{prefix} failed: {error}")
                elif not bar.is_enabled and (status := read_status(directory)):
                    duration = format_duration(status.seconds)
                    print_stderr(
                        f"{prefix}  {name} error {format_percent(getattr(status, f'{name}_error'))}  {duration}"
                    )
            if bar.is_enabled and time.monotonic() - drawn_at > REDRAW_SECONDS:
                statuses = map(get_current_status, list(remaining.values())[:job_count])
                partial_progress = sum(status.epoch / status.epochs for status in statuses if status)
                done_count, drawn_at = len(trials) - len(remaining), time.monotonic()
                bar.update(done_count + partial_progress, f"{done_count}/{len(trials)} runs")
    if stop.signal:
        print_stderr(f"Stopped by {stop.signal.name}, with every run saved. The same command resumes them.")
        raise SignalExit(stop.signal)
    return failures
