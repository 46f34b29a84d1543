"""Grid search: one run for each combination of option values, each in its own process."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import IO, Any, NamedTuple

from mnist_bp.config import OPTIONS, TrainingConfig, create_config, format_flag, validate_options
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UsageError, UserError
from mnist_bp.option_types import BUILTIN_SOURCES, format_value
from mnist_bp.runs import resume
from mnist_bp.runs.comparison import MIN_RANKED_SAMPLES
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.runs.serialization import load_latest_checkpoint
from mnist_bp.training.initialization import validate_explicit_options
from mnist_bp.training.splits import MAX_VALIDATION_FRACTION

MAX_TRIALS = 10_000
DEFAULT_VALIDATION = "10%+"  # for a preset with no validation split
POLL_SECONDS = 0.01

ParameterGrid = dict[str, list[Any]]


class Trial(NamedTuple):
    directory: RunDirectory
    options: dict[str, Any]
    is_finished: bool

    def get_arguments(self) -> list[str]:
        """Return the `mnist-bp` arguments that train this trial."""
        flags = [text for name, value in self.options.items() for text in (format_flag(name), format_value(value))]
        return ["train", "--run", str(self.directory.path), *flags]


def parse_grid(specs: Sequence[str]) -> ParameterGrid:
    grid: ParameterGrid = {}
    for spec in specs:
        option, _, raw_values = spec.partition("=")
        name = option.strip().lstrip("-").replace("-", "_")
        if not raw_values.split():
            raise UsageError(f"--vary takes an option and its values, as in --vary 'lr=0.1 0.3', not {spec!r}.")
        try:
            values = [validate_options({name: raw_value})[name] for raw_value in raw_values.split()]
        except UsageError as error:
            raise UsageError(f"{error} In --vary, put spaces between the values.") from None
        if not OPTIONS[name].affects_result:
            raise UsageError(f"{format_flag(name)} does not affect a run's result, so --vary cannot take it.")
        grid[name] = list(dict.fromkeys([*grid.get(name, []), *values]))
    return grid


def get_default_sweep_path(options: Mapping[str, Any], grid: ParameterGrid) -> Path:
    """The path is independent of the grid's values and the seeds, so that a sweep can be extended with more."""
    fixed_options = {name: value for name, value in options.items() if name != "seed"}
    return resume.get_default_run_path(fixed_options, "sweep", "-".join(["by", *sorted(grid)]) if grid else "")


def plan_trials(
    root: Path, options: dict[str, Any], grid: ParameterGrid, seed_count: int, restart: bool
) -> list[Trial]:
    """Order the trials by seed first. A stored run with a conflicting config raises here, before any training."""
    if conflicts := options.keys() & grid.keys():
        raise UsageError(f"{format_flag(conflicts.pop())} is both given and varied. Remove one of the two.")
    if "seed" in grid and seed_count > 1:
        raise UsageError("Give either --seeds or --vary seed, not both.")
    if (trial_count := seed_count * math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise UsageError(f"The sweep has {trial_count:,} runs, and the limit is {MAX_TRIALS:,}. Reduce or split it.")
    has_few_images = cache(_has_few_images)
    first_seed, names, trials = options.get("seed", TrainingConfig.seed), sorted(grid), {}
    for seed, *values in product(range(first_seed, first_seed + seed_count), *(grid[name] for name in names)):
        overrides = dict(zip(names, values, strict=True))
        if seed:
            overrides.setdefault("seed", seed)
        label = "-".join(f"{name.replace('_', '')}-{format_value(value)}" for name, value in overrides.items())
        if (path := root / resume.format_directory_name(label or "seed-0")) in trials:
            raise UsageError(f"Two runs would share the directory {path}. Give --vary values that differ more.")
        trials[path] = _create_trial(RunDirectory(path), options | overrides, restart, has_few_images)
    return list(trials.values())


def _has_few_images(source: str, read_options: ReadOptions) -> bool:
    """A single run on images is too slow to be cross-validated by default, but a ranking needs it."""
    with suppress(UserError):  # the trial's `train` process reports the error
        if source not in BUILTIN_SOURCES:
            dataset = load_dataset(source, DatasetStore(), read_options)
            is_small = MAX_VALIDATION_FRACTION * len(dataset.train or ()) < MIN_RANKED_SAMPLES
            return bool(dataset.schema.image_shape) and not dataset.validation_count and is_small
    return False


def _create_trial(
    directory: RunDirectory, options: dict[str, Any], restart: bool, has_few_images: Callable[[str, ReadOptions], bool]
) -> Trial:
    validate_explicit_options(options, config := create_config(options))
    if config.validation == "0" and "validation" in options and not config.folds:
        raise UsageError("A sweep ranks runs by validation error, so --validation cannot be 0 without --folds.")
    options = {"preset": config.preset, **options}
    # One thread per trial, so that its weights do not depend on how many trials run concurrently.
    defaults = {"threads": 1, "prefetch": "off"}
    state = None
    with suppress(UserError):  # the trial's `train` process reports the error
        state = load_latest_checkpoint(directory, None)[0] if directory.list_checkpoints() and not restart else None
    if "validation" not in options and not config.folds:
        if state:  # it keeps the choice below
            options["validation"] = state.config.validation
        elif not (config.check_every or config.train_size) and has_few_images(
            config.data, resume.create_read_options(config, None)
        ):
            options["validation"] = "cv"
        elif config.validation == "0":
            options["validation"] = DEFAULT_VALIDATION
    if state is None:
        return Trial(directory, defaults | options, is_finished=False)
    resumed = resume.get_resumed_config(state, options, directory.path, uses_preset_defaults=True)
    # A user's data files may have changed, which only `train` can detect.
    is_unchanged = resumed.epochs == state.config.epochs and config.data == state.config.data in BUILTIN_SOURCES
    defaults |= {"threads": resumed.threads, "data": config.data}
    return Trial(directory, defaults | options, state.is_finished and directory.model_path.exists() and is_unchanged)


def run_trials(
    trials: Sequence[Trial], extra_arguments: Sequence[str], job_count: int, should_stop: Callable[[], object]
) -> Generator[dict[Path, str | None], None, None]:
    """After each poll, yield the trials that have exited: each one's path, and its error message or None.

    On a stop, the running trials get SIGTERM, so they save and exit. `concurrent.futures` cannot signal a task.
    """
    pending = list(trials)
    running: dict[subprocess.Popen[bytes], tuple[Path, IO[bytes]]] = {}
    try:
        while (pending or running) and not should_stop():
            # A trial stays pending while another process has its lock, such as the orphan of a killed sweep.
            unlocked = (trial for trial in pending.copy() if not trial.directory.lock.is_held())
            for trial in islice(unlocked, job_count - len(running)):
                pending.remove(trial)
                output: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - closed when its process exits
                command = [sys.executable, "-P", "-m", "mnist_bp", *trial.get_arguments(), *extra_arguments]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                running[process] = trial.directory.path, output
            time.sleep(POLL_SECONDS)
            results = {}
            for process in [process for process in running if process.poll() is not None and not should_stop()]:
                path, output = running.pop(process)
                with output:
                    results[path] = _read_error(output, process.returncode) if process.returncode else None
            yield results
    finally:
        for process in running:
            process.terminate()
        for process, (_, output) in running.items():
            process.wait()
            output.close()


def _read_error(output: IO[bytes], exit_code: int) -> str:
    output.seek(0)
    _, prefix, message = output.read().decode(errors="replace").rpartition("Error: ")
    return " ".join(message.split()) if prefix else f"The process exited with status {exit_code}."
