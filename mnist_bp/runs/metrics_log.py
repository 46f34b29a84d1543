"""metrics.csv: a human-readable copy of the training history. The checkpoints hold the original."""

import csv
import io
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mnist_bp.training.history import EpochMetrics
from mnist_bp.utils.files import atomic_write

# The column name of each field of EpochMetrics, in order. The last field has a column for each layer.
COLUMNS = ("epoch", "loss", "validation_error", "learning_rate", "seconds", "training_error", "validation_loss")


def encode_metrics(history: list[EpochMetrics], layer_count: int) -> bytes:
    header = [*COLUMNS, *(f"gradient_{index}" for index in range(layer_count))]
    return _encode_rows([header, *(_format_row(metrics, layer_count) for metrics in history)])


def write_metrics(path: Path, history: list[EpochMetrics], layer_count: int) -> None:
    with atomic_write(path) as file:
        file.write(encode_metrics(history, layer_count))


def append_metrics(path: Path, metrics: EpochMetrics) -> None:
    with path.open("r+b") as file:  # unlike "ab", this fails if the file has been deleted
        file.seek(0, io.SEEK_END)
        file.write(_encode_rows([_format_row(metrics, len(metrics.gradients))]))


def read_metrics(path: Path) -> list[EpochMetrics]:
    """Return the rows before the first invalid or unterminated one, which a live run may still be writing."""
    history: list[EpochMetrics] = []
    with suppress(OSError, ValueError, csv.Error):
        lines = path.read_bytes().decode(errors="replace").split("\n")[1:-1]
        for epoch, row in enumerate(csv.reader(lines), 1):
            stored_epoch, loss, error, learning_rate, seconds, *optional = map(_parse_cell, row)
            if stored_epoch != epoch or loss is None or learning_rate is None or seconds is None:
                break
            training_error, validation_loss, *gradients = optional or (None, None)
            norms = tuple(norm for norm in gradients if norm is not None)
            history.append(
                EpochMetrics(epoch, loss, error, learning_rate, seconds, training_error, validation_loss, norms)
            )
    return history


def _encode_rows(rows: Iterable[list[str]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()


def _format_row(metrics: EpochMetrics, layer_count: int) -> list[str]:
    values = [*metrics[:-1], *(metrics.gradients or [None] * layer_count)]
    return ["" if value is None else f"{value:.6g}" for value in values]


def _parse_cell(cell: str) -> float | None:
    if cell.strip() and not math.isfinite(float(cell)):
        raise ValueError(f"{cell} is not finite")
    return float(cell) if cell.strip() else None
