"""`mnist-bp evaluate`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mnist_bp.cli.options import (
    device_option,
    json_option,
    label_option,
    model_option,
    pixel_range_option,
    test_data_option,
    typed_option,
    with_store,
)
from mnist_bp.cli.output import (
    DEFAULT_TERMINAL_WIDTH,
    format_table,
    print_json,
    print_lines,
    print_stderr,
    print_wrapped,
)
from mnist_bp.utils.text import format_percent, truncate_text

if TYPE_CHECKING:
    from mnist_bp.data.schema import DatasetInfo
    from mnist_bp.data.store import DatasetStore
    from mnist_bp.metrics import Evaluation

TOP_CONFUSION_COUNT = 3
MAX_LISTED_CLASSES = 100
MAX_NAME_LENGTH = 24


@click.command()
@model_option
@test_data_option
@label_option
@pixel_range_option
@typed_option("--mistakes", type=click.IntRange(0, 10_000), default=0, help="Show the N most confident mistakes.")
@device_option
@json_option
@with_store
def evaluate(
    run: Path | None,
    data: str | None,
    label: str | None,
    pixel_range: tuple[float, ...],
    mistakes: int,
    device: str,
    as_json: bool,
    store: "DatasetStore",
) -> None:
    """Measure a model's error on test data.

    \b
    Example:
      mnist-bp evaluate --run runs/mnist-standard --mistakes 2
    """
    from mnist_bp.metrics import compare_with_baseline
    from mnist_bp.runs.lookup import find_model

    stored = find_model(run)
    data_info = stored.model.data_info
    evaluation = stored.model.evaluate(data, label=label, pixel_range=pixel_range, store=store, device=device)
    verdict = compare_with_baseline(evaluation.error, evaluation.baseline_error, evaluation.samples)
    if as_json:
        if verdict:
            print_stderr(verdict)
        document = {
            "run": str(stored.path),
            "scored": evaluation.source.description,
            "test_error": None,
            evaluation.name.replace(" ", "_"): evaluation.error,
            "accuracy": evaluation.accuracy,
            "loss": evaluation.loss,
            "f1": evaluation.f1,
            "balanced_accuracy": evaluation.balanced_accuracy,
            "baseline_error": evaluation.baseline_error,
            "training_overlap": evaluation.source.training_overlap,
            "errors": evaluation.errors,
            "samples": evaluation.samples,
            "interval": evaluation.interval(),
            "calibration_error": evaluation.calibration_error(),
            "classes": data_info.classes,
            "precision": evaluation.precision(),
            "recall": evaluation.recall(),
            "class_f1": evaluation.compute_class_f1(),
            "mistakes": [evaluation.get_file_index(index) for index in evaluation.get_top_mistakes(mistakes)],
        }
        print_json(document, confusion=evaluation.iterate_confusion_rows())
        return
    # The summary is printed last, so that it does not scroll off the screen.
    print_lines(*_format_class_report(evaluation, data_info), "", *_format_mistakes(evaluation, data_info, mistakes))
    low, high = map(format_percent, evaluation.interval())
    print_wrapped(
        *_format_top_confusions(evaluation, data_info.class_names),
        f"Scored {evaluation.source.description}",
        f"Loss {evaluation.loss:.4f}; macro F1 {format_percent(evaluation.f1)}; "
        f"balanced accuracy {format_percent(evaluation.balanced_accuracy)}",
        f"Majority-class baseline error {format_percent(evaluation.baseline_error)}",
        f"Accuracy {format_percent(evaluation.accuracy)}",
        f"{evaluation.name.capitalize()} {format_percent(evaluation.error)} "
        f"({evaluation.errors:,} of {evaluation.samples:,} wrong); 95% interval {low} to {high}",
        *filter(None, [verdict]),
    )


def _format_class_report(evaluation: "Evaluation", data_info: "DatasetInfo") -> list[str]:
    """Put the confusion matrix beside the per-class metrics if it fits, or else above them in blocks of columns."""
    if len(data_info.classes) > MAX_LISTED_CLASSES:
        return ["There are too many classes to list. --json gives the metrics for each."]
    class_ids = data_info.classes if isinstance(data_info.classes[0], int) else range(len(data_info.classes))
    names = [
        name if name == str(class_id) else f"{class_id} {truncate_text(name, MAX_NAME_LENGTH)}"
        for class_id, name in zip(class_ids, data_info.class_names, strict=True)
    ]
    precision, recall = map(format_percent, evaluation.precision()), map(format_percent, evaluation.recall())
    rows = zip(names, evaluation.get_class_counts(), precision, recall, strict=True)
    metric_lines = format_table([("class", f"{data_info.schema.sample_noun}s", "precision", "recall"), *rows], "<>>>")
    matrix = [list(class_ids), *([count or "." for count in row] for row in evaluation.confusion())]
    matrix_lines = format_table(matrix, ">" * len(class_ids), gap=1)
    lines = ["Confusion matrix: a row for each true class, a column for each prediction"]
    if len(metric_lines[0]) + 3 + len(matrix_lines[0]) <= DEFAULT_TERMINAL_WIDTH:
        return lines + [f"{left} | {right}" for left, right in zip(metric_lines, matrix_lines, strict=True)]
    block_size = DEFAULT_TERMINAL_WIDTH // (1 + max(len(str(cell)) for row in matrix for cell in row)) - 1
    for start in range(0, len(class_ids), block_size):
        block = [[label, *row[start : start + block_size]] for label, row in zip(["", *class_ids], matrix, strict=True)]
        lines += [*format_table(block, ">" * len(block[0]), gap=1), ""]
    return lines + metric_lines


def _format_top_confusions(evaluation: "Evaluation", names: Sequence[str]) -> list[str]:
    confusions = evaluation.get_top_confusions(TOP_CONFUSION_COUNT)
    items = [f"{names[true]} read as {names[predicted]} ({count})" for true, predicted, count in confusions]
    return [f"Commonest confusions: {', '.join(items)}"] if items else []


def _format_mistakes(evaluation: "Evaluation", data_info: "DatasetInfo", max_count: int) -> list[str]:
    from mnist_bp.cli.drawing import render_images

    indices, names, captions = evaluation.get_top_mistakes(max_count), data_info.class_names, []
    for index in indices:
        # Table rows are numbered from 1, as in `predict`.
        file_index = evaluation.get_file_index(index)
        location = f"#{file_index}" if data_info.schema.image_shape else f"row {file_index + 1}"
        true, predicted = names[evaluation.split.labels[index]], names[evaluation.predicted[index]]
        captions.append(f"{location}: {true} read as {predicted} ({evaluation.confidence[index]:.0%})")
    lines = render_images(list(evaluation.split.inputs[indices]), captions)
    return ["Most confident mistakes", *lines, ""] if lines else []
