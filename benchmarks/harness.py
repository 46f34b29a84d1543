"""Timing whole processes, and printing the results as Markdown."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

EXECUTABLE = Path(sys.executable).with_name("mnist-bp")
_temp_directory = tempfile.TemporaryDirectory()
TEMP_DIRECTORY = Path(_temp_directory.name)
RUN_DIRECTORY = TEMP_DIRECTORY / "run"
DATA_DIR = Path(os.environ.get("MNIST_BP_DATA_DIR", "data"))


@dataclass
class Measurement:
    seconds: float
    megabytes: float
    stdout: str

    @property
    def test_error_percent(self):
        return 100 * json.loads(self.stdout)["test_error"]


def measure_process(*command):
    """Linux counts this process's memory towards the child's peak, so this process must stay small."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{stderr.read()}")
        return Measurement(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), stdout.read())


def measure_training(arguments, seed=0, run=RUN_DIRECTORY):
    shutil.rmtree(run, ignore_errors=True)
    return measure_process(EXECUTABLE, "train", "--run", run, "--json", "--seed", seed, *arguments.split())


def query_run(command, *arguments):
    """Return the JSON output of `command` on the run that measure_training wrote last."""
    return json.loads(measure_process(EXECUTABLE, command, "--run", RUN_DIRECTORY, "--json", *arguments).stdout)


def get_seeds(options, default_count=10):
    return range(options.seed, options.seed + (options.seeds or default_count))


def run_module(name, *arguments):
    return measure_process(sys.executable, "-m", f"benchmarks.{name}", *arguments)


def format_mean_and_range(values, decimals=2):
    """Format as "mean (min-max)"."""
    values = list(values)
    mean, low, high = (f"{value:.{decimals}f}" for value in (fmean(values), min(values), max(values)))
    return mean if len(values) == 1 else f"{mean} ({low}-{high})"


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
