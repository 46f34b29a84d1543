"""Image augmentation. An augmentation yields the images in order, a group at a time, as columns of 0-1 pixels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnist_bp.arrays import Array, Indices, Shape, get_array_module
from mnist_bp.data.dataset import Images, to_columns

Augmentation = Callable[[Images, float, int, np.random.Generator], Iterator[Array]]

# The limits at strength 1. Distances are in pixels of a 28-pixel image.
ROTATION, STRONG_ROTATION = np.radians(11.5), np.radians(16)
LOG_SCALE = 0.13
SHEAR = 0.15
TRANSLATION = 0.7
ELASTIC_DEVIATION = 1.35  # the standard deviation of the smooth displacement field
ELASTIC_SMOOTHNESS = 7.0  # the distance over which that field changes
ELASTIC_KNOTS = 10
LOG_CONTRAST = 0.25
STROKE_LOG_ODDS = -1.9, 3.5  # added to the log-odds that a pixel is foreground, which thins or thickens strokes

PHOTO_TRANSLATION, PHOTO_GROUP_SIZE = 1.4, 32
MAX_ERASED_SIDE = 0.6  # as a fraction of the image's
WEAK_FACTOR = 0.65


@dataclass(frozen=True)
class TranslateAndErase:
    """For photographs, whose textures interpolation would blur: translation by whole pixels, and random erasing."""

    is_strong: bool

    def __call__(self, images: Images, strength: float, group_size: int, rng: np.random.Generator) -> Iterator[Array]:
        count, height, width = images.shape[:3]
        strength, starts = (
            strength * (1 if self.is_strong else WEAK_FACTOR),
            range(0, count, min(group_size, PHOTO_GROUP_SIZE)),
        )
        max_offset = PHOTO_TRANSLATION * strength * max(1, min(height, width) / 28)
        margin, result = round(max_offset), np.empty_like(images)
        padded = np.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0))[: images.ndim])
        corners = margin + np.rint(rng.uniform(-max_offset, max_offset, (len(starts), 2))).astype(int)
        centers, sizes = rng.random((2, len(starts), 2)) * (height, width)
        edges = np.hstack([centers + side * sizes * MAX_ERASED_SIDE * strength for side in (-0.5, 0.5)])
        for start, (top, left), box in zip(starts, corners, np.rint(edges).clip(0).astype(int), strict=True):
            start_row, start_column, stop_row, stop_column = box
            group = slice(start, start + starts.step)
            result[group] = padded[group, top : top + height, left : left + width]
            result[group, start_row:stop_row, start_column:stop_column] = 0
        yield to_columns(result)

    def __str__(self) -> str:
        return "random translation and erasing"


@dataclass(frozen=True)
class ElasticTransform:
    """For handwriting: affine and elastic transforms. The strong one rotates further and varies the stroke width.

    A group of images shares one transform. With the group laid out pixels first, bilinear interpolation is four
    gathers of whole rows and a weighted sum.
    """

    is_strong: bool
    keeps_brightness: bool = False  # where it may be informative, neither the contrast nor the stroke width varies

    def __call__(self, images: Images, strength: float, group_size: int, rng: np.random.Generator) -> Iterator[Array]:
        xp, (count, height, width), channels = get_array_module(images), images.shape[:3], math.prod(images.shape[3:])
        group_count, rotation = -(-count // group_size), STRONG_ROTATION if self.is_strong else ROTATION
        points = _draw_source_points(group_count, (height, width), strength, rotation, rng, xp)
        indices, weights = _compute_bilinear_weights(points, height, width)
        contrast = xp.asarray(np.exp(rng.uniform(-1, 1, count) * LOG_CONTRAST * strength).astype(np.float32))
        # One group at a time stays in a CPU's cache. A GPU takes all the full groups at once.
        block_size = 1 if xp is np else max(1, count // group_size)
        indices += (xp.arange(group_count) % block_size * ((height + 2) * (width + 2)))[:, None, None]
        for start in range(0, group_count, block_size):
            groups, samples = (
                slice(start, start + block_size),
                slice(start * group_size, (start + block_size) * group_size),
            )
            block = images[samples].reshape(len(indices[groups]), -1, height, width, channels)
            padded = xp.zeros((len(block), height + 2, width + 2, channels, block.shape[1]), images.dtype)
            padded[:, 1:-1, 1:-1] = block.transpose(0, 2, 3, 4, 1)
            # (groups, pixels, 4, channels * images)
            neighbors = padded.reshape(-1, channels * block.shape[1]).take(indices[groups], axis=0)
            pixels = (weights[groups] @ neighbors.astype(np.float32)).reshape(len(block), -1, block.shape[1])
            pixels = pixels.swapaxes(0, 1).reshape(height * width * channels, -1)
            if not self.keeps_brightness:
                if self.is_strong:
                    _change_stroke_width(pixels, rng.uniform(*STROKE_LOG_ODDS, pixels.shape[1]) * strength)
                pixels *= contrast[samples]
            yield pixels

    def __str__(self) -> str:
        return "affine and elastic augmentation" + ", stroke width augmentation" * (
            self.is_strong and not self.keeps_brightness
        )


def _change_stroke_width(pixels: Array, log_odds: Array) -> None:
    """p ← p / (p + (1 − p) e⁻ˡ). 0 and 1 are fixed points, so only the gray edge of a stroke moves."""
    factor = get_array_module(pixels).asarray(np.exp(-log_odds).astype(np.float32))
    divisor = pixels * (1 - factor)
    divisor += factor
    pixels /= divisor


def _draw_source_points(
    count: int, shape: Shape, strength: float, rotation: float, rng: np.random.Generator, xp: Any
) -> Array:
    """For each transform and output pixel, return the row and column to read from: (2, count, pixels).

    The few random parameters are drawn on the host, so that they are the same on every device.
    """

    def draw_uniform(limit: float) -> Any:
        return xp.asarray(rng.uniform(-1, 1, (count, 1, 1)) * limit * strength, np.float32)

    def compute_knot_weights(axis: Array) -> Any:
        weights = np.exp(-0.5 * ((axis[:, None] - np.linspace(-14, 14, ELASTIC_KNOTS)) / ELASTIC_SMOOTHNESS) ** 2)
        return xp.asarray(weights / np.linalg.norm(weights, axis=1, keepdims=True), np.float32)

    unit = 28 / max(shape)
    rows, columns = (unit * (np.arange(size, dtype=np.float32) - (size - 1) / 2) for size in shape)
    y = xp.asarray(rows)[:, None]
    x = xp.asarray(columns) + draw_uniform(SHEAR) * y
    angle = draw_uniform(rotation)
    rotated = np.sin(angle) * x + np.cos(angle) * y, np.cos(angle) * x - np.sin(angle) * y
    points: Array = np.stack([axis * np.exp(draw_uniform(LOG_SCALE)) + draw_uniform(TRANSLATION) for axis in rotated])
    knots = xp.asarray(rng.standard_normal((2, count, ELASTIC_KNOTS, ELASTIC_KNOTS), np.float32))
    points += compute_knot_weights(rows) @ (knots * (ELASTIC_DEVIATION * strength)) @ compute_knot_weights(columns).T
    center: Array = xp.asarray([(size - 1) / 2 for size in shape], np.float32)
    return points.reshape(2, count, -1) / unit + center[:, None, None]


def _compute_bilinear_weights(points: Array, height: int, width: int) -> tuple[Indices, Array]:
    """Return the indices of each point's four neighbors in an image padded by one pixel, and their weights / 255."""
    y, x = points
    dy, top = np.modf(np.clip(y + 1, 0, height + 0.99))
    dx, left = np.modf(np.clip(x + 1, 0, width + 0.99))
    offsets = get_array_module(points).asarray([0, 1, width + 2, width + 3])
    indices = (top * (width + 2) + left).astype(np.intp)[..., None] + offsets
    weights = np.stack([(1 - dy) * (1 - dx), (1 - dy) * dx, dy * (1 - dx), dy * dx], axis=-1)
    return indices, weights[:, :, None, :] / np.float32(255)
