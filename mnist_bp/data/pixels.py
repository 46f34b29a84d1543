"""Scaling images to uint8, with background 0 and full foreground 255. Each image is scaled by its own values alone.

InputSchema.pixel_scaling selects the method.
- "contrast" stretches each image. It is for handwriting, which has a uniform background and reaches full foreground.
- "range" is for all other images, whose brightness may be informative. It applies the training set's scale, or
  another standard one if the image's values show it.
- "fixed" always applies the same scale.
- "format 1" reproduces the scaling of models in that format.

The ONNX export traces `convert_pixels`, so that function and those it calls may use only what onnx_graph.py supports.
"""

from typing import Any, NamedTuple

import numpy as np

from mnist_bp.arrays import Array, Indices
from mnist_bp.data.schema import InputSchema

STANDARD_RANGES = ((0, 1), (0, 16), (0, 255), (-1, 1), (0, 65535))
DETECTED_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 65535))  # 0-16 cannot be told from a dark image in 0-255
TOLERANCE, STRICT_TOLERANCE = 0.1, 0.02  # fractions of the range within which a value equals a level
# The border's median is the background if the whole border is uniform, or most of both the border and the image.
UNIFORM_BORDER, MOSTLY_UNIFORM_BORDER, MOSTLY_UNIFORM_IMAGE = 0.95, 0.75, 0.6
MIN_BACKGROUND_BORDER = 0.25


class Levels(NamedTuple):
    """Each field is (images, 1)."""

    background: Array
    foreground: Array
    is_known: Array  # False if the image's values fit no encoding that the schema allows


class ImageStatistics(NamedTuple):
    """Each field is (images, 1)."""

    low: Array
    high: Array
    border: Array  # the median of the border pixels
    is_border_background: Array
    dark_fraction: Array  # the fraction of the border that is near `low`
    light_fraction: Array  # and near `high`

    @property
    def has_background(self) -> Array:
        fraction = np.maximum(self.dark_fraction, self.light_fraction)
        return self.is_border_background | (fraction >= MIN_BACKGROUND_BORDER)

    @property
    def is_border_light(self) -> Array:
        return self.high - self.border < self.border - self.low

    def contradicts_polarity(self, is_inverted: bool) -> Array:
        """Whether the border is background, but not at the end of the values that `is_inverted` implies."""
        expected, other = (self.dark_fraction, self.light_fraction)[:: -1 if is_inverted else 1]
        is_mostly_other = (other >= MIN_BACKGROUND_BORDER) & (other > 1.5 * expected)
        is_other = (~self.is_border_light if is_inverted else self.is_border_light) & (self.low < self.high)
        return (self.is_border_background & is_other) | (~self.is_border_background & is_mostly_other)


def convert_pixels(x: Array, schema: InputSchema) -> tuple[Array, Levels]:
    """`x` is (images, values), as floats. Return whole numbers from 0 to 255, and the levels that they came from."""
    if schema.standardization:
        minimum, span = np.array(schema.standardization, x.dtype)
        x = np.where(_is_uneven(x), np.minimum(np.maximum((x - minimum) / span, 0), 1), x).astype(np.float32)
    if schema.pixel_scaling == "contrast":
        levels = _estimate_contrast_levels(x, schema)
    else:
        levels = _estimate_range_levels(x, schema)
    if schema.pixel_scaling == "format 1" and schema.value_range:
        # Its digits had a dark background and no negative values, so other encodings can be converted.
        statistics, contrast = compute_statistics(x, schema), _estimate_contrast_levels(x, schema)
        is_other = (statistics.low < 0) | statistics.contradicts_polarity(False)
        background, foreground = (np.where(is_other, *pair) for pair in zip(contrast[:2], levels[:2], strict=True))
        levels = Levels(background, foreground, (is_other & contrast.is_known) | (~is_other & levels.is_known))
    background, foreground = (level.astype(np.float32) for level in levels[:2])
    is_blank = foreground == background
    scale = np.where(is_blank, 0, 255 / np.where(is_blank, 1, foreground - background))
    return np.minimum(np.maximum(np.rint((x - background) * scale), 0), 255), levels


def get_border_indices(schema: InputSchema) -> Indices:
    is_border = np.ones(schema.shape, bool)
    is_border[1:-1, 1:-1] = False
    return np.flatnonzero(is_border)


def compute_statistics(x: Array, schema: InputSchema) -> ImageStatistics:
    low, high, border = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True), x[:, get_border_indices(schema)]
    median = np.sort(border, axis=1)[:, [border.shape[1] // 2]]

    def measure_fraction_near(values: Array, level: Array) -> Array:
        return _measure_fraction(np.abs(values - level) <= TOLERANCE * (high - low))

    uniform, dark, light = (measure_fraction_near(border, level) for level in (median, low, high))
    is_mostly_uniform = (uniform >= MOSTLY_UNIFORM_BORDER) & (measure_fraction_near(x, median) >= MOSTLY_UNIFORM_IMAGE)
    return ImageStatistics(low, high, median, (uniform >= UNIFORM_BORDER) | is_mostly_uniform, dark, light)


def _measure_fraction(mask: Array) -> Array:
    fraction: Array = mask.sum(axis=1, keepdims=True, dtype=np.float32) / mask.shape[1]
    return fraction


def is_inverted(schema: InputSchema) -> bool:
    return bool(schema.value_range and schema.value_range[0] > schema.value_range[1])


def _is_within(low: Array, high: Array, ends: Any, margin: float = TOLERANCE) -> Array:
    start, end = sorted(ends)
    is_within: Array = (low >= start - margin * (end - start)) & (high <= end + margin * (end - start))
    return is_within


def _is_uneven(x: Array) -> Array:
    """Standardizing each pixel gives each position its own background value, where other encodings have only one."""
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    is_uneven: Array = (low < 0) & (_measure_fraction((x == low) | (x == high)) < TOLERANCE)
    return is_uneven


def _estimate_contrast_levels(x: Array, schema: InputSchema) -> Levels:
    """An image whose border does not show its polarity takes the training set's."""
    statistics = compute_statistics(x, schema)
    low, high, border, is_border_background, *_ = statistics
    is_flipped = statistics.contradicts_polarity(is_inverted(schema)) & (is_border_background | schema.detects_polarity)
    is_light = ~is_flipped if is_inverted(schema) else is_flipped
    background = np.where(is_border_background, border, np.where(is_light, high, low))
    foreground = np.where(is_light, low, high)
    is_known = statistics.has_background | _is_within(low, high, schema.value_range or (0, 1))
    # Levels close to a standard range snap to it, so that MNIST's own pixels are never changed.
    for start, end in [*STANDARD_RANGES, *(ends[::-1] for ends in STANDARD_RANGES)]:
        span = abs(end - start)
        fits = (np.abs(background - start) <= STRICT_TOLERANCE * span) & (np.abs(foreground - end) <= TOLERANCE * span)
        background, foreground = np.where(fits, start, background), np.where(fits, end, foreground)
        is_known = is_known | fits | ((low >= min(start, end)) & (high <= max(start, end)) & (span == 255))
    # Standardizing each pixel leaves the corners just below 0, and the background elsewhere far below it.
    height, width = schema.shape
    corners = x[:, [0, width - 1, (height - 1) * width, height * width - 1]]
    is_standardized = _is_uneven(x) & (low < -0.4) & (_measure_fraction((corners <= 0) & (corners > 0.15 * low)) > 0.5)
    return Levels(background, foreground, is_known & ~is_standardized)


def _estimate_range_levels(x: Array, schema: InputSchema) -> Levels:
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    own = sorted(schema.value_range or (0, 255))
    is_known = _is_within(low, high, own, 1 if schema.pixel_scaling == "fixed" else TOLERANCE)
    start, end = low * 0 + own[0], low * 0 + own[1]
    if schema.pixel_scaling != "fixed":
        if own[1] >= 16:  # where only fractions or signs set 0-1 and -1 to 1 apart from a very dark image
            is_fractional = (_measure_fraction(np.rint(x) == x) < 1) | (schema.is_legacy & (high > 0))
            is_known = is_known & ~((is_fractional | (low < 0)) & _is_within(low, high, (-1, 1), TOLERANCE / 2))
        for ends in DETECTED_RANGES:
            fits = ~is_known & _is_within(low, high, ends)
            start, end, is_known = np.where(fits, ends[0], start), np.where(fits, ends[1], end), is_known | fits
    background, foreground = (end, start) if is_inverted(schema) else (start, end)
    if schema.detects_polarity and schema.pixel_scaling != "format 1":
        is_flipped = compute_statistics(x, schema).contradicts_polarity(is_inverted(schema))
        background, foreground = (
            np.where(is_flipped, foreground, background),
            np.where(is_flipped, background, foreground),
        )
    return Levels(background, foreground, is_known)
