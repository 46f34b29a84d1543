"""`mnist-bp plot`"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mnist_bp.cli.options import ANY_PATH, NEW_FILE, label_option, test_data_option, with_store
from mnist_bp.cli.output import print_wrapped
from mnist_bp.errors import require_extra
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.runs.status import find_runs

if TYPE_CHECKING:
    from mnist_bp.data.store import DatasetStore

IMAGE_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


@click.command()
@click.option(
    "--run",
    "runs",
    type=ANY_PATH,
    metavar="PATH",
    multiple=True,
    help="A run or a model. Repeat it, or give a sweep directory, to compare runs.  [default: the newest finished run]",
)
@click.option(
    "--output",
    type=NEW_FILE,
    metavar="FILE",
    help="A .png, .svg, .pdf or .jpg.  [default: plot.png, in the --run directory or else the current one]",
)
@test_data_option
@label_option
@with_store
def plot(
    runs: tuple[Path, ...], output: Path | None, data: str | None, label: str | None, store: "DatasetStore"
) -> None:
    """Plot a run, or overlay the curves of several runs.

    For one run, it shows the learning curves, gradient norms, confusion matrix, mistakes and weights.

    \b
    Examples:
      mnist-bp plot --run runs/mnist-classic --output classic.png
      mnist-bp plot --run runs/mnist-classic --run runs/mnist-baseline
    """
    image_format = output.suffix[1:].lower() if output else "png"
    if image_format not in IMAGE_FORMATS:
        raise click.UsageError(f"Give an --output that ends in one of .{', .'.join(IMAGE_FORMATS)}.")
    os.environ.pop("MPLBACKEND", None)  # Jupyter's may not be installed here, and a file needs no backend
    with require_extra("plot", "matplotlib"):
        from mnist_bp.plotting import plot_comparison, plot_run, save_figure
    from mnist_bp.runs.lookup import find_model

    runs = tuple(dict.fromkeys(runs))
    if len(runs) > 1 or (runs and _contains_runs(runs[0])):
        if data:
            raise click.UsageError("--data does not apply to several runs, since only their curves are plotted.")
        figure, output_directory = plot_comparison(runs), runs[0] if len(runs) == 1 else Path()
    else:
        stored = find_model(runs[0] if runs else None)
        figure = plot_run(stored, stored.model.evaluate(data, label=label, store=store))
        output_directory = stored.path if stored.path.is_dir() else Path()
    output = output or output_directory / "plot.png"
    save_figure(figure, output, image_format)
    print_wrapped(f"Wrote {output}")


def _contains_runs(path: Path) -> bool:
    return not RunDirectory(path).model_path.exists() and any(run.path != path for run, _ in find_runs(path))
