"""`mnist-bp gradcheck`"""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mnist_bp.cli.options import (
    ANY_PATH,
    GroupedCommand,
    config_options,
    get_explicit_options,
    json_option,
    run_option,
    typed_option,
    with_store,
)
from mnist_bp.cli.output import create_progress_bar, format_table, print_json, print_lines, print_stderr, print_wrapped
from mnist_bp.config import OPTIONS, format_flag
from mnist_bp.option_types import DATA_SOURCE, FiniteRange

if TYPE_CHECKING:
    from mnist_bp.data.dataset import Split
    from mnist_bp.data.store import DatasetStore
    from mnist_bp.gradient_check import ArrayReport
    from mnist_bp.training.state import TrainingState

HEADER = ("array", "checked", "near-0", "kinks", "worst-error", "expected", "actual")
LEGEND = (
    "w0 and b0 are layer 0's weights and biases. Each row shows its worst entry:",
    "expected is from central differences, and actual is from backpropagation.",
)


@click.command(cls=GroupedCommand)
@run_option("Check the latest weights of this run, model file or checkpoint, and not a new network.", ANY_PATH, "PATH")
@click.option("--all", "every_entry", is_flag=True, help="Check every weight, and not a sample from each layer.")
@typed_option("--epsilon", type=FiniteRange(1e-7, 0.1), default=1e-4, show_default=True, help="The step to each side.")
@typed_option("--data", type=DATA_SOURCE, help="The data for a new network.  [default: sample]")
@config_options(name for name, option in OPTIONS.items() if option.affects_gradient)
@json_option
@with_store
def gradcheck(
    run: Path | None, every_entry: bool, epsilon: float, as_json: bool, store: "DatasetStore", **options: Any
) -> None:
    """Check backpropagation against numerical gradients.

    It perturbs each weight in both directions and measures the change in the loss. That must agree with
    the training code to four significant digits, or the exit status is 1.

    A gradient near 0 is too small for four digits. One at a kink, such as ReLU's corner, is skipped.
    "random direction" perturbs all the weights at once. A "shortcut" is a fast path for the same step.

    \b
    Example:
      mnist-bp gradcheck --preset classic --hidden 30 --all
    """
    from mnist_bp.gradient_check import CheckOptions
    from mnist_bp.nn.spec import format_network
    from mnist_bp.training.verification import verify_training

    state, samples = _load_state(run, get_explicit_options(options), store)
    parameter_count = sum(math.prod(parameter.shape) for parameter in state.network.list_parameters())
    name = format_network(state.network, state.network.shapes[0])
    print_stderr(f"Checking {name}: {parameter_count:,} parameters")
    with create_progress_bar(total=parameter_count if every_entry else None, unit=" entries", delay=0.5) as bar:
        report = verify_training(state, samples, CheckOptions(epsilon, every_entry, bar.update))

    if as_json:
        print_json(
            {
                "passed": report.passed,
                "checked": sum(row.checked_count for row in report.array_rows),
                "unverified_arrays": report.unverified_names,
                "skipped_kinks": sum(row.kink_count for row in report.array_rows),
                "max_relative_error": report.max_relative_error,
                "failed_array": report.failed_row and report.failed_row.name,
                "failed_class": report.faulty_class,
                "arrays": list(map(_encode_row, report.rows)),
            }
        )
    else:
        print_lines(*format_table([HEADER, *map(_format_row, report.rows)], "<>>>>>>", gap=1), "", *LEGEND, "")
    if not (as_json and report.passed):
        (print_stderr if as_json else print_wrapped)(*str(report).split("\n"))
    sys.exit(0 if report.passed else 1)


def _load_state(run: Path | None, options: dict[str, Any], store: "DatasetStore") -> tuple["TrainingState", "Split"]:
    """Return a run's latest state, or a new one with these options, and the samples to check it on."""
    from mnist_bp.data.sources import load_dataset
    from mnist_bp.runs.lookup import find_model
    from mnist_bp.runs.resume import TrainingRequest
    from mnist_bp.training import verification

    if run is None:
        request = TrainingRequest(options, lambda name, read_options: load_dataset(name, store, read_options), "")
        state, splits = request.initialize_state({"data": "sample", **options})
        return state, splits.get_samples(splits.train_indices[: verification.MAX_FAST_PATH_BATCH_SIZE])
    if options:
        raise click.UsageError(f"--run has its own network. Omit either it or {format_flag(next(iter(options)))}.")
    stored = find_model(run)
    state = stored.load_state() or verification.create_state_for_model(stored.model)
    return state, verification.load_check_samples(state, store)


def _encode_row(row: "ArrayReport") -> dict[str, Any]:
    return {
        "name": row.name,
        "layer": row.layer,
        "checked": row.checked_count,
        "too_small": row.near_zero_count,
        "kinks": row.kink_count,
        "worst_error": row.worst_error,
        "worst_entry": row.worst_entry,
        "numerical": row.expected,
        "backprop": row.actual,
    }


def _format_row(row: "ArrayReport") -> tuple[object, ...]:
    error = f"{row.worst_error:.1e}" if row.checked_count else "-"
    values = [f"{value:.5e}" if value is not None else "-" for value in (row.expected, row.actual)]
    return row.name, row.checked_count, row.near_zero_count, row.kink_count, error, *values
