"""Detecting whether images are digits, and measuring the digits' size and position."""

import numpy as np

from mnist_bp.data.dataset import Images, Split, subsample_rows
from mnist_bp.data.schema import DigitLayout
from mnist_bp.data.store import load_sample_split

FOREGROUND_THRESHOLD = 25  # of 255
COMPARISON_SIZE = 8  # images of any size are downsampled to this side length for comparison
MNIST_DENSITY = 0.26  # a digit's foreground area divided by its squared height
MAX_HANDWRITING_COVERAGE = 0.35
MNIST_LAYOUT = DigitLayout(20 / 28, 20 / 28, 0, 14.5 / 28, 14.5 / 28, 0.13)


def is_handwriting(images: Images) -> bool:
    """Handwriting is mostly background. Photographs, such as Fashion-MNIST's, are mostly foreground."""
    return bool((subsample_rows(images) > FOREGROUND_THRESHOLD).mean() < MAX_HANDWRITING_COVERAGE)


def detect_digit_layout(split: Split) -> DigitLayout | None:
    """Return None unless the images are digits with the labels 0-9."""
    inputs = split.inputs
    if inputs.ndim != 3 or min(inputs.shape[1:]) < COMPARISON_SIZE or not set(split.labels.tolist()) <= set(range(10)):
        return None
    subset = split[:: 1 + len(split) // len(subsample_rows(inputs))]
    return _measure_layout(subset.inputs) if _matches_digits(subset, load_sample_split("test")[:500]) else None


def _measure_layout(images: Images) -> DigitLayout:
    images = images[images.max(axis=(1, 2)) > FOREGROUND_THRESHOLD]
    _, rows, columns = images.shape
    heights, widths = (_measure_extents(images.max(axis=axis) > FOREGROUND_THRESHOLD) for axis in (2, 1))
    mean = images.mean(axis=0)
    y, x = (np.average(np.arange(len(mass)) + 0.5, weights=mass) for mass in (mean.sum(axis=1), mean.sum(axis=0)))
    height, (min_width, max_width) = np.median(heights), np.percentile(widths, (3, 99)) / columns
    stroke_width = min(0.3, MNIST_LAYOUT.stroke_width * mean.sum() / 255 / height**2 / MNIST_DENSITY)
    values = height / rows, max_width, min_width * (min_width > 0.75 * max_width), y / rows, x / columns, stroke_width
    layout = DigitLayout(*(round(float(value), 3) for value in values))
    return MNIST_LAYOUT if (rows, columns) == (28, 28) and np.allclose(layout, MNIST_LAYOUT, atol=0.03) else layout


def _measure_extents(masks: np.ndarray) -> np.ndarray:
    return np.asarray(masks.shape[1] - masks.argmax(axis=1) - masks[:, ::-1].argmax(axis=1))


def _matches_digits(split: Split, reference: Split) -> bool:
    """Whether a nearest-centroid classifier, fitted to `reference`, has enough recall on the classes of `split`."""
    if not (split.inputs.max(axis=(1, 2)) > FOREGROUND_THRESHOLD).any():
        return False
    features = _downsample_digits(reference.inputs)
    centroids = np.stack([features[reference.labels == digit].mean(axis=0) for digit in range(10)])
    centroids -= centroids.mean(axis=1, keepdims=True)
    similarity = _downsample_digits(split.inputs) @ (centroids.T / np.linalg.norm(centroids, axis=1))
    is_correct = similarity.argmax(axis=1) == split.labels
    recalls = [is_correct[split.labels == label].mean() for label in set(split.labels.tolist())]
    return bool(np.mean(recalls) > 0.5 and np.median(recalls) > 0.4)


def _downsample_digits(images: Images) -> np.ndarray:
    """Crop to the digits' typical bounding square and downsample it: (count, COMPARISON_SIZE²)."""
    layout, (count, rows, columns) = _measure_layout(images), images.shape

    def compute_weights(pixel_count: int, center: float, span: float) -> np.ndarray:
        edges = (center + span * np.linspace(-0.5, 0.5, COMPARISON_SIZE + 1)) * pixel_count
        return np.diff((edges[:, None] - np.arange(pixel_count)).clip(0, 1), axis=0).astype(np.float32)

    width = layout.max_width * 4 / 3 if layout.min_width else layout.height * rows / columns
    row_weights = compute_weights(rows, layout.center_y, layout.height)
    return np.asarray((row_weights @ images @ compute_weights(columns, layout.center_x, width).T).reshape(count, -1))
