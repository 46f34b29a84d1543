"""`mnist-bp predict`"""

import sys
from pathlib import Path

import click

from mnist_bp.cli.options import NEW_FILE, device_option, json_option, label_option, model_option, pixel_range_option
from mnist_bp.cli.output import configure_logging, print_lines, print_stderr
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_count, truncate_text

MAX_CAPTION_LENGTH = 30


@click.command()
@model_option
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option("--show", is_flag=True, help="Draw the network's input for each digit.")
@click.option("--output", type=NEW_FILE, metavar="FILE.csv", help="Write the predictions as CSV, with any identifiers.")
@click.option(
    "--submission", type=NEW_FILE, metavar="FILE.csv", help="Write only identifiers and labels, as for Kaggle."
)
@label_option
@pixel_range_option
@device_option
@json_option
def predict(
    run: Path | None,
    paths: tuple[Path, ...],
    show: bool,
    output: Path | None,
    submission: Path | None,
    label: str | None,
    pixel_range: tuple[float, ...],
    device: str,
    as_json: bool,
) -> None:
    """Recognize the digits in images, or classify the rows of a data file.

    An image may contain one digit, a number or a whole page. A prediction is marked "unsure" if it may
    be wrong, or if the input may not be a digit. A directory expands to the images in it.

    \b
    Examples:
      mnist-bp predict --show seven.jpg
      mnist-bp predict test.csv --submission submission.csv
    """
    from mnist_bp.cli import prediction_output
    from mnist_bp.cli.drawing import render_images
    from mnist_bp.inference import predict_files
    from mnist_bp.runs.lookup import find_model

    configure_logging()
    for flag, path in (("--output", output), ("--submission", submission)):
        if path and path.suffix.lower() != ".csv":
            raise click.UsageError(f"{flag} must end in .csv, but is {path.name!r}.")
    if output:
        prediction_output.check_output(output)
    if submission:
        prediction_output.check_submission(submission)
    if output and submission and output.resolve() == submission.resolve():
        raise click.UsageError("--output and --submission must be different files.")
    model = find_model(run).model.to_device(device)
    results, errors = predict_files(model, paths, label, pixel_range)
    for error in errors:
        print_stderr(*f"Error: {error}".split("\n"))

    if show:
        shown = [pair for result in results for pair in result.list_network_inputs()]
        captions = [truncate_text(caption, MAX_CAPTION_LENGTH) for caption, _ in shown]
        (print_stderr if as_json else print_lines)(*render_images([inputs for _, inputs in shown], captions))
    if as_json:
        prediction_output.print_json_list(results, model.data_info)
    elif results and not output and not submission:
        prediction_output.print_table(results, model.data_info)
    for path, write in ((output, prediction_output.write_output), (submission, prediction_output.write_submission)):
        if path and errors:
            raise UserError(f"{path} was not written, because a file is unreadable. Replace that input.")
        if path:
            print_stderr(f"Wrote {format_count(write(path, results, model.data_info), 'label')} to {path}")
    sys.exit(1 if errors else 0)
