"""Separating foreground from background: estimating the local background, and removing ruled lines."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

Grayscale = NDArray[Any]
Mask = NDArray[np.bool_]

# The background is the morphological closing of the image. Windows are fractions of the image's longer side.
NARROW_WINDOW, WIDE_WINDOW = 1 / 14, 1 / 2.5
MIN_BOLD_CONTRAST = 0.25  # a wide region with less contrast is uneven lighting
MIN_BOLD_AREA = 0.002  # fraction of the image
MIN_BACKGROUND_LEVEL = 100  # of 255; dividing by a darker background would amplify its noise into foreground
MIN_CONTRAST = 0.03
NOISE_SIGMAS = 4  # foreground exceeds the background noise by this many standard deviations
POLARITY_IMAGE_SIZE = 300  # pixels along the longer side, enough to detect the polarity
MIN_EDGE_CONTRAST = 0.6  # of the maximum contrast; strokes along the image edge reach this, and shadows do not

MAX_LINE_SLOPE = 0.35
LINE_SAMPLE_COUNT = 40  # positions at which a line is tested
MIN_LINE_COVERAGE = 0.85  # the fraction of those positions that must be foreground
MIN_LINE_LENGTH, MIN_SINGLE_LINE_LENGTH = 0.6, 0.9  # fractions of the image: for one of many lines, and for a lone one
MAX_LINE_THICKNESS = 0.03  # fraction of the line's length
# Unlike the strokes in a tight crop, ruled lines are repeated, or fainter than the text, or much longer than it.
MIN_REPEATED_LINES, MAX_LINE_CONTRAST_RATIO, MIN_LINE_LENGTH_RATIO = 4, 0.6, 1.6
MIN_LINE_CONTRAST = 0.12  # of the maximum contrast; a fainter line does not affect segmentation
MIN_CROSSING_RATIO = 1.4  # a pixel with this multiple of a line's contrast belongs to a stroke that crosses it
LINE_MARGIN = 2  # pixels


class Foreground(NamedTuple):
    contrast: Grayscale  # relative to the local background: 0 for background, 1 for black
    noise_floor: float  # lower contrast may be noise
    edge_mask: Mask  # foreground along the image edge, which may be an object outside the page
    background: Grayscale  # the estimated background brightness


class RuledLine(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    contrast: float
    thickness: int


def is_dark_on_light(image: Image.Image) -> bool:
    """Estimate the polarity from the skew of the deviations from the local mean. The foreground is the long tail."""
    small, skew = image.reduce(1 + max(image.size) // POLARITY_IMAGE_SIZE), 0.0
    for window in (NARROW_WINDOW / 2, WIDE_WINDOW / 3):
        local_mean = small.filter(ImageFilter.BoxBlur(window * max(small.size)))
        deviations = np.asarray(small, np.float32) - np.asarray(local_mean)
        cubes = deviations * np.square(deviations)
        skew += cubes.sum() / (np.abs(cubes).sum() + 1)
    return bool(skew < 0)


def extract_foreground(gray: Grayscale) -> Foreground:
    """`gray` is uint8, with a foreground that is darker than the background."""
    narrow, wide = (_estimate_background(gray, window, extend_edges=True) for window in (NARROW_WINDOW, WIDE_WINDOW))
    # The wide window mistakes uneven lighting for foreground, so it is only for strokes that exceed the narrow one.
    threshold = np.maximum(MIN_BOLD_CONTRAST * wide[::2, ::2], MIN_EDGE_CONTRAST * (wide - gray).max())
    is_bold = ((wide - narrow)[::2, ::2] > threshold).mean() > MIN_BOLD_AREA
    background, window = (wide, WIDE_WINDOW) if is_bold else (narrow, NARROW_WINDOW)
    contrast = _compute_contrast(gray, background)
    subset = contrast[::3, ::3]
    baseline = float(np.median(subset[subset <= max(MIN_CONTRAST, subset.max() / 2)]))
    # Foreground is never lighter than the background, so the values below the baseline are pure noise.
    noise = float(np.sqrt(np.square(subset[subset <= baseline] - baseline).mean()))
    noise_floor = max(NOISE_SIGMAS * noise, MIN_CONTRAST)

    # So far, anything that extends past the image edge is background. In a tight crop it may be a stroke.
    edge_contrast = _compute_contrast(gray, _estimate_background(gray, window, extend_edges=False))
    edge_threshold = max(MIN_BOLD_CONTRAST, MIN_EDGE_CONTRAST * contrast.max())
    edge_mask = (edge_contrast > edge_threshold) & (edge_contrast > 2 * contrast)
    contrast = np.where(edge_mask, edge_contrast, contrast) - np.float32(baseline)
    return Foreground(_remove_ruled_lines(contrast, noise_floor), noise_floor, edge_mask, background)


def _compute_contrast(gray: Grayscale, background: Grayscale) -> Grayscale:
    return np.asarray(np.divide(background - gray, np.maximum(background, MIN_BACKGROUND_LEVEL), dtype=np.float32))


def _estimate_background(gray: Grayscale, window: float, extend_edges: bool) -> Grayscale:
    return _apply_closing(gray, max(1, round(max(gray.shape) * window / 2)), extend_edges)


def _apply_closing(values: Grayscale, radius: int, extend_edges: bool = True) -> Grayscale:
    """Fill every local minimum narrower than 2 · radius + 1. With `extend_edges`, one at the image edge remains."""
    size = 2 * radius + 1
    if extend_edges:
        return _reduce_windows(np.minimum, _reduce_windows(np.maximum, np.pad(values, 2 * radius, "edge"), size), size)
    return _reduce_windows(np.minimum, np.pad(apply_dilation(values, radius), radius, "edge"), size)


def apply_dilation(values: Grayscale, radius: int) -> Grayscale:
    return _reduce_windows(np.maximum, np.pad(values, radius, "edge"), 2 * radius + 1)


def _reduce_windows(operation: np.ufunc, values: Grayscale, size: int) -> Grayscale:
    """Reduce every size × size window. Each pass doubles the span, which is many times faster than SciPy's filter."""
    span = 1
    while span < size:
        step = min(span, size - span)
        values = operation(values[step:], values[:-step])
        values = operation(values[:, step:], values[:, :-step])
        span += step
    return values


def _remove_ruled_lines(contrast: Grayscale, noise_floor: float) -> Grayscale:
    """Remove the straight lines of ruled and grid paper, but not the strokes that cross them."""
    mask = contrast > max(noise_floor / 2, MIN_LINE_CONTRAST * contrast.max())
    horizontal, vertical = _detect_lines(mask, contrast), _detect_lines(mask.T, contrast.T)
    line_count = len(horizontal + vertical)
    if 0 < line_count < MIN_REPEATED_LINES:
        text = _erase_lines(contrast, horizontal, vertical)
        text_rows = np.flatnonzero((text > max(noise_floor, text.max() / 2)).any(axis=1))
        text_height = np.ptp(text_rows) if len(text_rows) else 0

        def is_ruled_line(line: RuledLine, is_horizontal: bool) -> bool:
            spans_image = len(line.columns) > MIN_SINGLE_LINE_LENGTH * contrast.shape[is_horizontal]
            is_long = is_horizontal and len(line.columns) > MIN_LINE_LENGTH_RATIO * text_height
            return spans_image and (line.contrast < MAX_LINE_CONTRAST_RATIO * text.max() or is_long)

        horizontal = [line for line in horizontal if is_ruled_line(line, True)]
        vertical = [line for line in vertical if is_ruled_line(line, False)]
    if not horizontal + vertical:
        return contrast
    # The closing reconnects the strokes that erasing a line has cut.
    radius = max(line.thickness for line in horizontal + vertical) // 2 + LINE_MARGIN + 1
    return np.asarray(np.minimum(contrast, _apply_closing(_erase_lines(contrast, horizontal, vertical), radius)))


def _detect_lines(mask: Mask, contrast: Grayscale) -> list[RuledLine]:
    """Find roughly horizontal lines by a Hough transform of LINE_SAMPLE_COUNT columns."""
    height, width = mask.shape
    left, right = np.flatnonzero(mask.any(axis=0))[[0, -1]] if mask.any() else (0, 0)
    if right - left < MIN_LINE_LENGTH * width:
        return []
    sample_columns = np.linspace(left, right, LINE_SAMPLE_COUNT).astype(int)
    samples = ndimage.maximum_filter1d(mask[:, sample_columns], 3, axis=0)
    if samples.any(axis=0).mean() < MIN_LINE_COVERAGE:
        return []
    y, sample_index = np.nonzero(samples)
    slopes = np.linspace(-MAX_LINE_SLOPE, MAX_LINE_SLOPE, 1 + 2 * round(MAX_LINE_SLOPE * width / 3))
    center, columns, lines = (left + right) / 2, np.arange(left, right + 1), []
    intercepts = np.rint(y - slopes[:, None] * (sample_columns[sample_index] - center)).astype(int).clip(-1, height) + 1
    bins = intercepts + (height + 2) * np.arange(len(slopes))[:, None]
    votes = np.bincount(bins.ravel(), minlength=len(slopes) * (height + 2)).reshape(len(slopes), -1)[:, 1:-1]
    # A sloped line may exit through the top or the bottom, so its coverage is relative to the part inside.
    margin = np.minimum(np.arange(height), np.arange(height)[::-1]) / (np.abs(slopes[:, None]) * (right - left) + 1e-9)
    coverage = votes / (LINE_SAMPLE_COUNT * (0.5 + np.minimum(margin, 0.5)))
    peaks, _ = ndimage.label(coverage.max(axis=0) >= MIN_LINE_COVERAGE)
    for (peak,) in ndimage.find_objects(peaks):
        slope_index, offset = map(np.mean, np.nonzero(votes[:, peak] >= votes[:, peak].max()))
        slope = np.interp(slope_index, range(len(slopes)), slopes)
        rows = np.rint(peak.start + offset + slope * (columns - center)).astype(int)
        is_inside = (rows >= 0) & (rows < height)
        profiles = contrast[(rows[is_inside] + np.arange(-8, 9)[:, None]).clip(0, height - 1), columns[is_inside]]
        level = float(np.median(profiles[6:11].max(axis=0)))
        thickness = round(float(np.median((profiles > level / 2).sum(axis=0))))
        if level > 0 and thickness <= min(12, max(3, MAX_LINE_THICKNESS * len(columns))):
            lines.append(RuledLine(rows[is_inside], columns[is_inside], level, thickness))
    return lines


def _erase_lines(contrast: Grayscale, horizontal: list[RuledLine], vertical: list[RuledLine]) -> Grayscale:
    """Zero the pixels that the lines account for, within LINE_MARGIN. Where two lines cross, their contrasts add."""
    layers = np.zeros((2, *contrast.shape), np.float32)
    for layer, lines in ((layers[0], horizontal), (layers[1].T, vertical)):
        for line in lines:
            radius = line.thickness // 2 + LINE_MARGIN
            rows = (line.rows + np.arange(-radius, radius + 1)[:, None]).clip(0, len(layer) - 1)
            layer[rows, line.columns] = line.contrast
    return np.where(contrast > MIN_CROSSING_RATIO * (layers[0] + layers[1]), contrast, 0)
