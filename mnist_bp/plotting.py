"""Figures of one run (plot_run) and of several runs (plot_comparison).

A figure is rows of panels. A panel is a `_plot_*` function, with every argument bound except its axes.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from mnist_bp.arrays import Array
from mnist_bp.metrics import Evaluation
from mnist_bp.model import Model
from mnist_bp.nn.spec import format_item
from mnist_bp.runs.comparison import RunGroup, load_summaries, rank_groups
from mnist_bp.runs.lookup import StoredModel
from mnist_bp.training.history import EpochMetrics
from mnist_bp.training.splits import MIN_AUGMENTED_SIDE
from mnist_bp.utils.files import atomic_write, check_replaceable
from mnist_bp.utils.text import escape_text, format_count, format_percent, truncate_text

logger = logging.getLogger(__name__)

Panel = Callable[[Axes], None]

FIGURE_MARKER = "A figure by mnist-bp"  # in the metadata, to identify a file that may be overwritten
BLUE, RED = "#2166ac", "#b2182b"
LINE_STYLES: list[dict[str, Any]] = [
    {"color": f"C{index}", "linestyle": style} for style in ("-", "--", ":", "-.") for index in range(10)
]
MAX_MARKED_POINTS = 30
LOG_SCALE_RATIO = 20  # a larger ratio of maximum to minimum gets a logarithmic axis
GRID_ROWS, GRID_COLUMNS = 4, 6
MAX_LABELED_CLASSES, MAX_MATRIX_CLASSES, MAX_BARS, MAX_LEGEND_LAYERS = 16, 100, 15, 10
METRIC_TITLES = {
    "validation_error": "Validation error",
    "training_error": "Training error",
    "validation_loss": "Validation loss",
    "loss": "Training loss",
}

matplotlib.rcdefaults()  # a matplotlibrc may ask for LaTeX, or for sizes that break the layout
matplotlib.rcParams["text.parse_math"] = False  # a $ in a name is literal


def plot_run(stored: StoredModel, evaluation: Evaluation) -> Figure:
    name = stored.path.absolute().name
    if progress := stored.describe_progress():
        name += f", at {progress}"
    result = f"{evaluation.name} {format_percent(evaluation.error)} ({evaluation.errors:,} of {evaluation.samples:,})"
    rows = [list(_create_history_panels(stored.load_history())), list(_create_model_panels(stored, evaluation))]
    return _create_figure(f"{name}: {result}", rows)


def plot_comparison(paths: Sequence[Path]) -> Figure:
    runs = load_summaries(paths, only_finished=False)
    rankings = rank_groups(runs)
    groups = [group for ranking in rankings for group in ranking]
    if len(groups) > len(LINE_STYLES):
        logger.warning(f"Plotting only the best {len(LINE_STYLES)} of {len(groups):,} configurations.")
        groups = groups[: len(LINE_STYLES)]
    history = [metrics for group in groups for run in group.runs for metrics in run.history]
    panels: list[Panel] = [
        partial(_plot_group_metric, groups, key) for key in METRIC_TITLES if _has_metric(history, key)
    ]
    if any(metrics.gradients for metrics in history):
        panels.append(partial(_plot_group_gradient_norms, groups))
    prefix = f"{paths[0].absolute().name}: " if len(paths) == 1 else ""
    figure = _create_figure(prefix + format_count(len(runs), "run"), [panels[:2], panels[2:]])
    handles = [Line2D([], [], **style) for style in LINE_STYLES[: len(groups)]]
    labels = [_format_legend_label(group, include_dataset=len(rankings) > 1) for group in groups]
    column_count = max(1, min(5, 130 // (6 + max(map(len, labels)))))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def save_figure(figure: Figure, path: Path, image_format: str) -> None:
    check_replaceable(path, "a figure", lambda content: FIGURE_MARKER.encode() in content)
    options: dict[str, Any] = {"metadata": {"Software" if image_format == "png" else "Creator": FIGURE_MARKER}}
    if image_format in ("jpg", "jpeg"):
        options = {"pil_kwargs": {"comment": FIGURE_MARKER}}
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a character that the font lacks is rendered as a box
        figure.savefig(file, format=image_format, **options)


# The panels of one run


def _create_history_panels(history: list[EpochMetrics]) -> Iterator[Panel]:
    for title, keys in {"Loss": ("loss", "validation_loss"), "Error": ("training_error", "validation_error")}.items():
        if any(_has_metric(history, key) for key in keys):
            yield partial(_plot_learning_curves, title, history, keys)
    if measured := [metrics for metrics in history if metrics.gradients]:
        yield partial(_plot_gradient_norms, measured)


def _create_model_panels(stored: StoredModel, evaluation: Evaluation) -> Iterator[Panel]:
    has_images = bool(stored.model.data_info.schema.image_shape)
    if evaluation.class_count <= MAX_MATRIX_CLASSES:
        yield partial(_plot_confusion_matrix, stored.model, evaluation)
    elif evaluation.errors:
        yield partial(_plot_top_confusions, stored.model, evaluation)
    if evaluation.errors and has_images:
        yield partial(_plot_mistakes, stored.model, evaluation)
    if format_item(stored.model.network.layers[0]).startswith(("dense", "conv")):  # others do not weight the inputs
        yield partial(_plot_weight_images if has_images else _plot_input_weight_norms, stored)


def _plot_learning_curves(title: str, history: list[EpochMetrics], keys: tuple[str, str], axes: Axes) -> None:
    scale, unit = _get_scale_and_unit(keys[0])
    for key, label, color in zip(keys, ("training", "validation"), (BLUE, RED), strict=True):
        points = [(metrics.epoch, scale * value) for metrics in history if (value := getattr(metrics, key)) is not None]
        if points:
            _draw_curve(axes, *zip(*points, strict=True), color=color, label=label)
    _style_axes(axes, title, unit=unit)
    axes.legend()


def _plot_gradient_norms(history: list[EpochMetrics], axes: Axes) -> None:
    epochs = [metrics.epoch for metrics in history]
    norms_by_layer = list(zip(*(metrics.gradients for metrics in history), strict=True))
    legend_layers = set(np.linspace(0, len(norms_by_layer) - 1, MAX_LEGEND_LAYERS).round())
    for layer, norms in reversed(list(enumerate(norms_by_layer))):
        color = matplotlib.colormaps["viridis"](0.85 * layer / max(1, len(norms_by_layer) - 1))
        _draw_curve(axes, epochs, norms, color=color, label=f"layer {layer}" if layer in legend_layers else None)
    _style_axes(axes, "Size of each layer's gradient")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, handlelength=1)


def _plot_confusion_matrix(model: Model, evaluation: Evaluation, axes: Axes) -> None:
    """The diagonal is not colored, since it would dominate the color scale."""
    counts, names = np.array(evaluation.confusion()), _format_class_names(model, 16)
    off_diagonal = counts * (1 - np.eye(len(counts)))
    axes.imshow(off_diagonal, cmap="Reds", norm=PowerNorm(0.7, 0, max(1, 1.8 * off_diagonal.max())), aspect="auto")
    axes.set(title="Confusion matrix", xlabel="predicted class", ylabel="true class")
    if len(names) <= MAX_LABELED_CLASSES:
        tick_style: dict[str, Any] = {"rotation": 45, "ha": "right"} if len("".join(names)) > 30 else {}
        axes.set_xticks(range(len(names)), names, **tick_style)
        axes.set_yticks(range(len(names)), names)
        font_size = 7.5 if len(names) > 6 else 11
        for row, column in np.argwhere(counts):
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=font_size)


def _plot_top_confusions(model: Model, evaluation: Evaluation, axes: Axes) -> None:
    names, confusions = _format_class_names(model, 10), evaluation.get_top_confusions(MAX_BARS)[::-1]
    labels = [f"{names[true]} → {names[predicted]}" for true, predicted, _ in confusions]
    axes.barh(range(len(labels)), [count for *_, count in confusions], color=RED, tick_label=labels)
    axes.set(title="Commonest confusions (true → predicted)", xlabel="samples")


def _plot_mistakes(model: Model, evaluation: Evaluation, axes: Axes) -> None:
    indices = evaluation.get_top_mistakes(GRID_ROWS * GRID_COLUMNS)
    names = [name[:8] for name in _format_class_names(model, 99)]
    arrow = " → " if max(map(len, names)) < 3 else "\n→ "
    captions = [names[evaluation.split.labels[index]] + arrow + names[evaluation.predicted[index]] for index in indices]
    axes.set_title("Most confident mistakes (true → predicted)")
    _draw_image_grid(axes, evaluation.split.inputs[indices] / 255, captions, cmap="gray_r", vmin=0)


def _plot_weight_images(stored: StoredModel, axes: Axes) -> None:
    model, (first, *others) = stored.model, stored.model.network.list_weights()
    is_convolution = len(first.kernel_shape) > 1
    weights, shape = first.value[:-1].T, first.kernel_shape if is_convolution else model.data_info.schema.shape
    is_color = model.data_info.schema.is_color
    if others:
        weights = weights[np.argsort(-np.linalg.norm(weights, axis=1))]
        title, captions = "First filters" if is_convolution else "First-layer weights", [""] * len(weights)
    else:
        title, captions = "Each class's weights", _format_class_names(model, 8)
    weights = weights[: GRID_ROWS * GRID_COLUMNS]
    weights = weights / (np.abs(weights).max(axis=1, keepdims=True) + 1e-30)
    note = "\nThey were edge detectors from the start" if _has_edge_initialization(stored) else ""
    axes.set_title(f"{title} ({'gray is zero' if is_color else 'red is positive'}){note}", fontsize=10.5)
    images = (weights.reshape(-1, *shape) + 1) / 2 if is_color else weights.reshape(-1, *shape[:2])
    _draw_image_grid(axes, images, captions, cmap="RdBu_r", vmin=-1)


def _has_edge_initialization(stored: StoredModel) -> bool:
    network, config = stored.model.network, stored.model.provenance.get("settings")
    init = config.get("init") if isinstance(config, dict) else (state := stored.load_state()) and state.config.init
    is_first_hidden = network.layers[0].is_dense and len(network.list_weights()) > 1
    return init == "edges" and is_first_hidden and min(stored.model.data_info.schema.shape[:2]) >= MIN_AUGMENTED_SIDE


def _plot_input_weight_norms(stored: StoredModel, axes: Axes) -> None:
    """Undo the standardization that is folded into the weights, or the columns' units would determine the norms."""
    state, columns = stored.load_state(), stored.model.data_info.schema.list_feature_names()
    std = 1 if state is None or state.scaling is None or stored.model.scaling is not None else state.scaling[1]
    norms = np.linalg.norm(stored.model.network.list_weights()[0].value[:-1] * std, axis=1)
    indices = np.argsort(norms)[-MAX_BARS:]
    labels = [_format_name(columns[index], 20) for index in indices]
    axes.barh(range(len(labels)), norms[indices], color=BLUE, tick_label=labels)
    unit = "standard deviation" if state else "unit"
    axes.set(title="Size of the weights from each input", xlabel=f"for one {unit} of that input")


# The panels of several runs


def _plot_group_metric(groups: Sequence[RunGroup], key: str, axes: Axes) -> None:
    scale, unit = _get_scale_and_unit(key)
    for group, style in zip(groups, LINE_STYLES, strict=False):
        series = [[getattr(metrics, key) for metrics in run.history] for run in group.runs]
        _draw_mean_and_range(axes, series, style, first_x=1, scale=scale)
    _style_axes(axes, METRIC_TITLES[key], unit=unit)


def _plot_group_gradient_norms(groups: Sequence[RunGroup], axes: Axes) -> None:
    for group, style in zip(groups, LINE_STYLES, strict=False):
        series = [next((metrics.gradients for metrics in run.history if metrics.gradients), ()) for run in group.runs]
        _draw_mean_and_range(axes, series, style, first_x=0, scale=1)
    _style_axes(axes, "Size of the gradient after one epoch", x_label="layer")


def _format_legend_label(group: RunGroup, include_dataset: bool) -> str:
    prefix = f"{Path(group.runs[0].data_info.source).name}: " if include_dataset else ""
    label = _format_name(prefix + group.format_label(is_brief=True), 70)
    return f"{label} ({len(group.runs)} seeds)" if len(group.runs) > 1 else label


# Layout and drawing


def _create_figure(title: str, rows: Sequence[Sequence[Panel]]) -> Figure:
    rows = [row for row in rows if row]
    figure = Figure(figsize=(12, 8 if len(rows) > 1 else 4.5), dpi=100, layout="constrained")
    figure.suptitle(_format_name(title, 100), fontsize=14, fontweight="bold")
    for subfigure, row in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
        for axes, plot_panel in zip(subfigure.subplots(1, len(row), squeeze=False)[0], row, strict=True):
            plot_panel(axes)
    return figure


def _style_axes(axes: Axes, title: str, x_label: str = "epoch", unit: str = "") -> None:
    axes.set(title=title, xlabel=x_label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    low, high = axes.dataLim.intervaly
    if low > 0 and high > LOG_SCALE_RATIO * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_curve(axes: Axes, x: Sequence[float], y: Sequence[float], **style: Any) -> None:
    axes.plot(x, y, marker="o" if len(x) <= MAX_MARKED_POINTS else "", markersize=3, **style)


def _draw_mean_and_range(axes: Axes, series: Sequence[Any], style: dict[str, Any], first_x: int, scale: int) -> None:
    """`series` has one sequence per seed. They may differ in length and contain None."""
    values = scale * np.array(list(zip_longest(*series)), float)  # (points, seeds), NaN where missing
    if len(values) and len(indices := np.flatnonzero(~np.isnan(values).all(axis=1))):
        x, values = (indices + first_x).tolist(), values[indices]
        _draw_curve(axes, x, np.nanmean(values, axis=1), **style)
        low, high = np.nanmin(values, axis=1), np.nanmax(values, axis=1)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def _draw_image_grid(axes: Axes, images: Array, captions: list[str], cmap: str, vmin: float) -> None:
    size, font_size = (0.7, 7) if "\n" in "".join(captions) else (0.86, 9)
    for index, (image, caption) in enumerate(zip(images, captions, strict=False)):
        row, column = divmod(index, GRID_COLUMNS)
        center, top = column + 0.5, 1.15 * row
        axes.imshow(image, cmap=cmap, vmin=vmin, vmax=1, extent=(center - size / 2, center + size / 2, top + size, top))
        axes.text(center, top + size, caption, ha="center", va="top", fontsize=font_size, color=RED)
    axes.set(xlim=(0, GRID_COLUMNS), ylim=(1.15 * GRID_ROWS, 0), anchor="N")
    axes.set_axis_off()


def _has_metric(history: list[EpochMetrics], key: str) -> bool:
    return any(getattr(metrics, key) is not None for metrics in history)


def _get_scale_and_unit(key: str) -> tuple[int, str]:
    return (100, "%") if key.endswith("error") else (1, "")


def _format_class_names(model: Model, max_length: int) -> list[str]:
    return [_format_name(name, max_length) for name in model.data_info.class_names]


def _format_name(name: str, max_length: int) -> str:
    return truncate_text(escape_text(name), max_length)
