"""Normalizing a digit's size, position, stroke width and style to match a model's training images.

MNIST fits each digit to a 20-pixel box, with its center of mass at (14, 14) of 28.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from mnist_bp.data.dataset import Images
from mnist_bp.data.digits import MNIST_LAYOUT
from mnist_bp.data.schema import DigitLayout
from mnist_bp.ocr.binarization import Mask
from mnist_bp.ocr.segmentation import Component, create_rotation, measure_stroke_width

RASTER_SIZE = 64  # the stroke width is adjusted at this resolution, before downsampling
MIN_STROKE_RATIO, MAX_STROKE_RATIO = 0.9, 1.25  # a stroke width within these multiples of the layout's is unchanged

# For detecting the upstroke of a 1. Lengths are fractions of the component's height.
STEM_TOP, STEM_BOTTOM = 0.15, 0.8  # the right edge must be straight in this range; a serif may lie below
STEM_TOLERANCE = 0.035
MAX_BACKWARD_SLANT = 0.25
MIN_UPSTROKE_SLOPE = 0.55  # excludes the nearly horizontal bar of a 7
MAX_JUNCTION_Y = 0.35
EDGE_BIN_COUNT = 30


def is_normalized(image: Images, shape: tuple[int, ...], layout: DigitLayout) -> bool:
    """Whether `image` already matches `layout`, in which case resampling could only blur it."""
    if image.shape != shape or image.max() < 200 or image.min() > 0:
        return False
    size = max(np.ptp(np.flatnonzero(image.any(axis=axis))) + 1 for axis in (1, 0))
    offset = np.abs(ndimage.center_of_mass(image) - np.multiply((layout.center_y, layout.center_x), shape) + 0.5).max()
    if layout == MNIST_LAYOUT:
        return bool(image.max() > 250 and size in (19, 20) and offset < 0.51)
    return bool(abs(size - layout.height * shape[0]) <= 1 and offset < 1.5)


def normalize_digit(component: Component, shape: tuple[int, ...], layout: DigitLayout, angle: float) -> Images:
    """`angle` is the digit's rotation in radians, which is undone."""
    raster = _adjust_stroke_width(_rasterize_component(component, angle), layout.stroke_width)
    rows, columns = shape
    max_height, max_width = layout.height * rows, layout.max_width * columns
    aspect = raster.shape[1] / raster.shape[0]
    height = min(max_height, max(max_height, max_width) / aspect)
    width = float(np.clip(aspect * height, layout.min_width * columns, max_width))
    center_y, center_x = (np.array(ndimage.center_of_mass(raster)) + 0.5) / raster.shape
    top = float(np.clip(layout.center_y * rows - center_y * height, 0, rows - height))
    left = float(np.clip(layout.center_x * columns - center_x * width, 0, columns - width))
    row_weights = _compute_area_weights(rows, top, height, raster.shape[0])
    image = row_weights @ raster @ _compute_area_weights(columns, left, width, raster.shape[1]).T
    return np.asarray(np.rint(image * (255 / image.max())), np.uint8)


def remove_upstroke(component: Component, angle: float) -> Component | None:
    """Return the stem, if the component is a straight stem with one straight stroke rising to its top from the left.

    Much of Europe writes 1 this way. MNIST has almost no examples, so models classify it as 7 or 4.
    """
    x, y = create_rotation(angle) @ component.points
    height = np.ptp(y) + 1
    x, y, bin_count = x / height, (y - y.min()) / height, min(EDGE_BIN_COUNT, int(height))
    edge_x, edge_y = np.full(bin_count, x.min()), (np.arange(bin_count) + 0.5) / bin_count
    np.maximum.at(edge_x, (y * bin_count).astype(int), x)
    bins = (edge_y > STEM_TOP) & (edge_y < STEM_BOTTOM)
    if bins.sum() < 3:
        return None
    slant, intercept = np.polyfit(edge_y[bins], edge_x[bins], 1)
    if slant > MAX_BACKWARD_SLANT or np.std(edge_x[bins] - slant * edge_y[bins]) > STEM_TOLERANCE:
        return None
    distance = intercept + slant * y - x  # from the right edge
    is_stem = distance < 1.3 * component.stroke_width / height + STEM_TOLERANCE
    is_upstroke = ~is_stem & (y < STEM_BOTTOM)
    if is_upstroke.sum() < 0.1 * component.area or not component.select_points(is_upstroke).is_straight:
        return None
    dx, dy = np.linalg.eigh(np.cov(x[is_upstroke], y[is_upstroke])).eigenvectors[:, 1]
    rises_to_top = -dy * dx > MIN_UPSTROKE_SLOPE * dx**2 and y[is_upstroke].min() < MAX_JUNCTION_Y
    is_open = distance[is_upstroke][y[is_upstroke].argmax()] > 0.7 * distance[is_upstroke].max()  # unlike a 9's loop
    return component.select_points(is_stem & (distance > -2 * STEM_TOLERANCE)) if rises_to_top and is_open else None


def _rasterize_component(component: Component, angle: float) -> Mask:
    """Return the component rotated upright, with a longer side of RASTER_SIZE pixels."""
    rotation = create_rotation(angle)
    points = component.points - np.array(component.box[:2])[:, None]
    mask = np.zeros((component.height, component.width), np.uint8)
    mask[points[1], points[0]] = 255
    rotated = rotation @ (points + 0.5)
    origin, span = rotated.min(axis=1) - 0.5, np.ptp(rotated, axis=1) + 1
    # Supersampling keeps thin strokes from being lost to aliasing.
    factor = int(np.ceil(span.max() / RASTER_SIZE))
    scale = RASTER_SIZE / span.max()
    width, height = np.maximum(1, np.rint(span * scale)).astype(int) * factor
    affine = np.column_stack([rotation.T / (scale * factor), rotation.T @ origin]).ravel().tolist()
    image = Image.fromarray(mask).transform((width, height), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    coverage = np.asarray(image.reduce(factor))
    return np.asarray(coverage > coverage.max() * (0.5 if component.stroke_width * scale > 2.5 else 0.2))


def _adjust_stroke_width(raster: Mask, target: float) -> np.ndarray:
    """Dilate or erode the strokes to about `target` times the digit's size, and crop to the foreground."""
    width = measure_stroke_width(raster)
    if width < MIN_STROKE_RATIO * target * RASTER_SIZE:
        radius = (MIN_STROKE_RATIO * target * RASTER_SIZE - width) / (1 - MIN_STROKE_RATIO * target) / 2
        coverage = radius + 1 - ndimage.distance_transform_edt(~np.pad(raster, int(radius) + 1))
    else:
        depth = ndimage.distance_transform_edt(np.pad(raster, 1))
        coverage = depth - min(max(0, width - MAX_STROKE_RATIO * target * RASTER_SIZE) / 2, depth.max() / 2)
    coverage = coverage.clip(0, 1)
    return np.asarray(coverage[ndimage.find_objects((coverage > 0).view(np.uint8))[0]])


def _compute_area_weights(pixel_count: int, start: float, length: float, cell_count: int) -> np.ndarray:
    """Return the overlap of each pixel with each cell, when the cells span `length` pixels from `start`."""
    edges = start + np.arange(cell_count + 1) * length / cell_count
    return np.diff((edges - np.arange(pixel_count)[:, None]).clip(0, 1), axis=1)
