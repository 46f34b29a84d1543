"""Arranging arrays as images: (count, height, width), with a last axis of 3 channels if they are in color."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Shape, format_shape
from mnist_bp.data.dataset import ReadOptions, get_chunk_slices, subsample_rows
from mnist_bp.data.schema import InputSchema, SchemaMismatchError, describe_samples
from mnist_bp.errors import UsageError

CHANNEL_COUNTS = (1, 3, 4)  # gray, RGB and RGBA
MIN_ORIENTATION_SAMPLES = 100  # fewer images are too few to estimate the orientation
MIN_GRADIENT_RATIO = 1.05


def is_single_image(values: NDArray[Any], schema: InputSchema) -> bool:
    """Whether `values` lacks the axis of the samples."""
    size, shape = schema.shape[:2], values.shape
    has_channels = len(shape) == 3 and (
        (shape[:2] == size and shape[2] in CHANNEL_COUNTS) or (schema.is_color and shape == (3, *size))
    )
    return (
        shape == (math.prod(schema.shape),)
        or (shape == size and 1 not in size)
        or (has_channels and (schema.is_color or shape[1:] != size))
    )


def fit_image_layout(name: str, values: NDArray[Any], options: ReadOptions) -> InputSchema:
    """`values` are images, or rows that were found or declared to be images."""
    images, size = _move_channels_last(values), values[0].size
    is_flat = values.ndim == 2 or 1 in images.shape[1:3]
    if not options.requested_shape and is_flat and math.isqrt(size) ** 2 != size:
        raise UsageError(f"{name}: {size:,} pixels do not form a square. Specify the shape, as in --read-as 20x16.")
    shape = options.requested_shape or ((math.isqrt(size),) * 2 if is_flat else images.shape[1:3])
    if len(shape) == 2:
        chunks = (images[rows, ..., :3] for rows in get_chunk_slices(images))
        shape += (3,) * (images.ndim == 4 and any((chunk != chunk[..., :1]).any() for chunk in chunks))
    is_channels_first = values.ndim == 4 and values.shape[3] not in CHANNEL_COUNTS and shape[2:] == (3,)
    return InputSchema(list(shape[:2] if shape[2:] == (1,) else shape), is_channels_first=is_channels_first)


def arrange_images(
    name: str, values: NDArray[Any], schema: InputSchema, options: ReadOptions
) -> tuple[NDArray[Any], list[str]]:
    """Return the images in the schema's shape, and notes on any conversion."""
    images, shape = _move_channels_last(values, schema.shape), schema.shape
    if (values.ndim == 2 or 1 in images.shape[1:3]) and values[0].size == math.prod(shape):
        images = unflatten_images(values, schema)
    if images.shape[1:3] != shape[:2] or images.ndim == 2:
        actual = (
            f"images are {format_shape(images.shape[1:3])}"
            if images.ndim > 2
            else f"rows have {values[0].size:,} inputs"
        )
        if options.schema:
            raise SchemaMismatchError(
                f"{name}: the {actual}, but the training set had {describe_samples(shape)}. Use that shape."
            )
        raise UsageError(f"{name}: the {actual}, but --read-as specifies {describe_samples(shape)}.")
    if images.ndim == 4 and images.shape[3] > 1:
        return (images[..., :3], []) if schema.is_color else (_average_channels(images), ["converted to grayscale"])
    gray = images.reshape(images.shape[:3])
    return (gray[..., None].repeat(3, axis=3), ["converted from grayscale"]) if schema.is_color else (gray, [])


def unflatten_images(rows: NDArray[Any], schema: InputSchema) -> NDArray[Any]:
    """A row holds its channels in the order that the training arrays did."""
    if schema.is_channels_first:
        return np.moveaxis(rows.reshape(len(rows), 3, *schema.shape[:2]), 1, 3)
    return rows.reshape(len(rows), *schema.shape)


def _move_channels_last(values: NDArray[Any], shape: Shape = ()) -> NDArray[Any]:
    is_first = values.ndim == 4 and values.shape[1] in CHANNEL_COUNTS and values.shape[1:3] != shape[:2]
    return np.moveaxis(values, 1, 3) if is_first and values.shape[3] not in CHANNEL_COUNTS else values


def _average_channels(images: NDArray[Any]) -> NDArray[Any]:
    dtype = np.uint8 if images.dtype == np.uint8 else np.float32
    chunks = (images[rows, ..., :3] for rows in get_chunk_slices(images))
    return np.concatenate([chunk.mean(axis=3, dtype=np.float32).astype(dtype) for chunk in chunks])


def decide_orientation(name: str, images: NDArray[Any], origin: str, options: ReadOptions) -> tuple[bool, list[str]]:
    """Return whether rows and columns are swapped, as EMNIST and MATLAB store them, and a note with the reason."""
    schema = options.schema
    if images.ndim == 4 or images.shape[1] != images.shape[2] or origin in ("image files", "built-in"):
        return False, []
    is_emnist = origin == "EMNIST" or (origin == "like EMNIST" and options.uses_legacy_rules)
    if schema and schema.pixel_scaling == "format 1":
        return is_emnist and "idx" in name.lower(), []
    if not is_emnist and not (schema.is_transposed if schema else origin == "MATLAB"):
        return False, []
    # Upright handwriting has mostly vertical strokes, so its horizontal gradient is the larger one.
    subset = subsample_rows(images).astype(np.float32)
    vertical, horizontal = (np.square(np.diff(subset, axis=axis)).sum() for axis in (1, 2))
    has_enough = len(images) >= MIN_ORIENTATION_SAMPLES
    if not is_emnist and not schema:
        is_handwriting = (subset == np.median(subset)).mean() > 0.4
        is_transposed = bool(has_enough and is_handwriting and vertical > MIN_GRADIENT_RATIO * horizontal)
        return is_transposed, ["transposed to upright, since the strokes were horizontal"] * is_transposed
    if has_enough and horizontal >= MIN_GRADIENT_RATIO * vertical:
        return False, ["not transposed, since the strokes are already upright"]
    return True, [f"transposed to upright, like {'all EMNIST files' if is_emnist else 'the training images'}"]
