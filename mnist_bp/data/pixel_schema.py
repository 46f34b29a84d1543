"""Inferring how the training images are encoded, and refusing later images whose encoding cannot be determined."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Array
from mnist_bp.data.dataset import Images, Labels, get_chunk_slices, subsample_rows
from mnist_bp.data.pixels import (
    MIN_BACKGROUND_BORDER,
    STANDARD_RANGES,
    STRICT_TOLERANCE,
    TOLERANCE,
    ImageStatistics,
    Levels,
    compute_statistics,
    convert_pixels,
    get_border_indices,
)
from mnist_bp.data.schema import InputSchema, SchemaMismatchError

MIN_INFERRED_SIDE = 7  # a row of 16, 25 or 36 values is more often tabular data
MNIST_SIDE = 28
MAX_NEIGHBOR_RATIO = 0.8  # a pixel's difference from the one below it, relative to that from a distant one
MIN_STANDARDIZED_IMAGES = 50  # fewer do not show each pixel's background value
MIN_SPANNING_IMAGES = 10  # fewer may span another standard range by chance
MAX_DARK_PEAK = 16  # an image with no higher value may be in 0-16 or 0-1
RANGE_HINT = "State their values with --pixel-range BACKGROUND,FOREGROUND, or encode them as the training images were."


def are_flattened_images(rows: NDArray[Any], is_named: bool = False) -> bool:
    """Whether each row reshapes to a square whose neighboring values are similar along both axes."""
    side = math.isqrt(rows.shape[1])
    if side * side != rows.shape[1] or side < MIN_INFERRED_SIDE:
        return False
    squares = subsample_rows(rows).reshape(-1, side, side).astype(np.float64)
    if side == MNIST_SIDE and not is_named and 0 <= squares.min() <= squares.max() <= 255:
        return True
    # In a time series, the value half a row away is more similar than the one "below". In an image it is less so.
    vertical, horizontal, distant = (
        np.abs(squares - np.roll(squares, shift, axis)).mean() for shift, axis in ((1, 1), (1, 2), (side // 2, 2))
    )
    return bool(vertical < MAX_NEIGHBOR_RATIO * distant and horizontal < distant)


def fit_pixel_scaling(images: NDArray[Any], labels: Labels | None, schema: InputSchema) -> InputSchema:
    x = images.reshape(len(images), -1)
    standardization = None if schema.is_color else _fit_standardization(x)
    rows = np.random.default_rng(0).permutation(len(x))[: len(subsample_rows(x, 5000))]
    subset = x[rows].astype(np.float32)
    if standardization:
        subset = (subset - np.array(standardization[0])) / np.array(standardization[1])
    statistics, ends = compute_statistics(subset, schema), [0.0, 1.0] if standardization else _infer_range(x)
    has_background = not schema.is_color and bool(statistics.has_background.mean() > 0.9)
    is_light = has_background and _is_dark_on_light(statistics)
    schema = replace(
        schema,
        value_range=ends[::-1] if is_light else ends,
        detects_polarity=has_background and not statistics.contradicts_polarity(is_light).any(),
        standardization=standardization,
    )
    subset_labels = np.zeros(len(rows)) if labels is None else labels[rows]
    if standardization or (has_background and _is_contrast_incidental(subset, statistics, subset_labels, schema)):
        return schema
    peaks = x.max(axis=1)
    schema = replace(schema, pixel_scaling="range", min_peak=float(peaks[peaks > 0].min(initial=peaks.max())))
    # Detection must never take a training image for one in another encoding.
    is_ambiguous = (
        ends[1] >= MAX_DARK_PEAK
        and x.dtype.kind == "f"
        and (dark := x[peaks <= 1 + TOLERANCE]).size
        and ((dark % 1 != 0) | (dark < 0)).any()
    )
    return replace(schema, pixel_scaling="fixed") if is_ambiguous or tuple(ends) not in STANDARD_RANGES else schema


def refit_legacy_scaling(images: NDArray[Any], schema: InputSchema) -> InputSchema:
    """Releases up to 0.3.0 stored neither the polarity nor the standardization, and took them from each file."""
    x = images.reshape(len(images), -1)
    if schema.pixel_scaling == "contrast":
        standardization = _fit_standardization(x)
        is_light = not standardization and _is_dark_on_light(
            compute_statistics(subsample_rows(x).astype(np.float32), schema)
        )
        ends = _infer_range(x)[:: -1 if is_light else 1]
        return replace(schema, value_range=ends, detects_polarity=False, standardization=standardization)
    if schema.pixel_scaling == "format 1":
        return replace(
            schema, pixel_scaling="fixed", value_range=[0, 1 if x.max() <= 1 else 255], detects_polarity=False
        )
    return replace(schema, pixel_scaling="fixed") if sorted(schema.value_range or ()) == _infer_range(x) else schema


def _fit_standardization(x: NDArray[Any]) -> list[list[float]] | None:
    """Detect scikit-learn's StandardScaler. Each pixel's minimum and range are enough to invert it."""
    subset = subsample_rows(x)
    if len(subset) < MIN_STANDARDIZED_IMAGES or (minima := subset.min(axis=0)).min() >= 0:
        return None
    has_background = (subset == minima).mean(axis=0) > 0.1  # a pixel often equals its background value exactly
    if has_background.mean() < 0.9 or np.ptp(minima) < 0.5 * -minima.min():
        return None
    span = np.ptp(x, axis=0)
    return [x.min(axis=0).tolist(), np.where(span, span, 1).tolist()]


def _infer_range(x: NDArray[Any]) -> list[float]:
    """Return the standard range that the values fill a good part of, or else their minimum and maximum."""
    low, high = float(x.min()), float(x.max())
    for start, end in STANDARD_RANGES:
        span = end - start
        is_inside = start - TOLERANCE * span <= low and high <= end + TOLERANCE * span
        if is_inside and (high - low > span / 4 or low < start + span / 2 < high):
            return [start, end]
    return [low, high if high > low else low + 1]


def _is_dark_on_light(statistics: ImageStatistics) -> bool:
    return bool(statistics.light_fraction.mean() > max(statistics.dark_fraction.mean(), 1.5 * MIN_BACKGROUND_BORDER))


def _is_contrast_incidental(x: Array, statistics: ImageStatistics, labels: Labels, schema: InputSchema) -> bool:
    """The contrast of handwriting varies with the pen and the lighting, and is independent of the class."""
    _, (background, foreground, _) = convert_pixels(x, schema)
    contrast, raw_contrast = np.abs(foreground - background), statistics.high - statistics.low
    is_foreground = np.abs(x - statistics.border) > 0.5 * raw_contrast
    are_strokes = statistics.is_border_background.mean() > 0.9 and 0.02 < is_foreground.mean() < 0.25
    if not are_strokes and (contrast > 0.75 * np.median(contrast)).mean() <= 0.95:
        return False
    scale = float(raw_contrast.mean())
    return not any(_depends_on_class(values.ravel(), labels, scale) for values in (background, raw_contrast))


def _depends_on_class(values: Array, labels: Labels, scale: float) -> bool:
    """One-way analysis of variance. A weak dependence counts only if the class means differ by 5% of `scale`."""
    _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.bincount(indices, values) / counts
    if len(counts) < 2 or 2 * len(counts) > len(values) or np.ptp(means) <= 0.005 * scale:
        return False
    unexplained = np.square(values - means[indices]).sum() / (len(values) - len(counts))
    f_statistic = (counts * np.square(means - values.mean())).sum() / (len(counts) - 1) / (unexplained + 1e-30)
    explained_fraction = 1 - unexplained / values.var()
    return bool(f_statistic > 5 and explained_fraction > (0.1 if np.ptp(means) > 0.05 * scale else 0.5))


def scale_pixels(name: str, images: NDArray[Any], schema: InputSchema, is_certain: bool = False) -> tuple[Images, str]:
    """Return the pixels, and a description of the original values, such as "0-16" or "0-255, dark on light".

    The other images never change an image's pixels. Unless `is_certain`, they may show that it would be misread.
    """
    x = images.reshape(len(images), -1)
    levels = Levels(np.zeros((len(x), 1)), np.full((len(x), 1), 255.0), np.ones((len(x), 1), bool))
    changed = np.flatnonzero(~_find_unchanged_images(x, schema))
    pixels = (
        x.astype(np.uint8, order="C", copy=len(changed) > 0) if x.dtype == np.uint8 else np.empty(x.shape, np.uint8)
    )
    for chunk in get_chunk_slices(x[: len(changed)], 2**17):
        rows = changed[chunk]
        pixels[rows], chunk_levels = convert_pixels(x[rows].astype(np.result_type(x.dtype, np.float32)), schema)
        for values, chunk_values in zip(levels, chunk_levels, strict=True):
            values[rows] = chunk_values
    if not is_certain:
        _check_levels(name, x, levels, schema)
    medians = [float(np.sort(values, axis=0)[len(values) // 2, 0]) for values in levels[:2]]
    return pixels.reshape(images.shape), "standardized per pixel" if schema.standardization else _describe_range(
        medians
    )


def _find_unchanged_images(x: NDArray[Any], schema: InputSchema) -> NDArray[np.bool_]:
    """A fast path for bytes, such as MNIST's, that `convert_pixels` would return as they are in 40 times the time."""
    if x.dtype != np.uint8:
        return np.zeros(len(x), bool)
    if schema.pixel_scaling == "contrast":
        return np.asarray(~x[:, get_border_indices(schema)].any(axis=1) & (x.max(axis=1) >= 255 * (1 - TOLERANCE)))
    is_plain = schema.value_range == [0, 255] and not schema.detects_polarity and not schema.is_legacy
    return np.full(len(x), is_plain)


def _check_levels(name: str, x: NDArray[Any], levels: Levels, schema: InputSchema) -> None:
    def raise_mismatch(actual: str) -> None:
        expected = (
            "standardized per pixel" if schema.standardization else _describe_range(schema.value_range or [0, 255])
        )
        raise SchemaMismatchError(f"{name}: the training images were {expected}, but {actual}. {RANGE_HINT}")

    # A few images of handwriting may have no background, and are stretched between their own extremes.
    if levels.is_known.mean() <= 0.5 or (schema.pixel_scaling != "contrast" and not levels.is_known.all()):
        row = int(levels.is_known.argmin())
        actual = f"image {row + 1} has values from {x[row].min():.3g} to {x[row].max():.3g}"
        cause = (
            "no uniform background, as if standardized per pixel"
            if schema.pixel_scaling == "contrast"
            else "no known range"
        )
        raise_mismatch(f"{actual} and {cause}, so its scale cannot be inferred")
    if schema.pixel_scaling == "contrast" or not schema.value_range or (schema.pixel_scaling == "format 1"):
        return
    peaks, own = x.max(axis=1), sorted(schema.value_range)
    ranges = np.unique(np.sort(np.hstack(levels[:2]))[peaks != 0], axis=0).tolist()
    if len(ranges) > 1:
        raise_mismatch(f"some of these seem to be {_describe_range(ranges[0])} and others {_describe_range(ranges[1])}")
    if not ranges:
        return
    (start, end), extremes = ranges[0], [x.min(), peaks.max()]
    # Values that another standard range holds better fit inside this one too.
    is_too_dark = (
        peaks.max() <= MAX_DARK_PEAK < (schema.min_peak or 0) * end / (own[1] or 1) / 2 and end > MAX_DARK_PEAK
    )
    for ends in (ends for ends in STANDARD_RANGES if ends[1] - ends[0] <= (end - start) / 2):
        is_spanned = np.allclose(extremes, ends, 0, STRICT_TOLERANCE * (ends[1] - ends[0]))
        if (is_spanned and len(x) >= MIN_SPANNING_IMAGES) or (is_too_dark and ends == (0, MAX_DARK_PEAK)):
            raise_mismatch(f"these may be {_describe_range(list(ends))}")


def _describe_range(ends: list[float]) -> str:
    low, high = (f"{level + 0:.0f}" if abs(level) >= 100 else f"{level + 0:.3g}" for level in sorted(ends))
    return f"{low}{' to ' if min(ends) < 0 else '-'}{high}" + ", dark on light" * (ends[0] > ends[1])
