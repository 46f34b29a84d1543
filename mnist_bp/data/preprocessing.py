"""Transforms of the input that are fitted to the training samples.

Imputation replaces a table's missing values. PCA replaces the pixels of images with their principal components.
Standardization gives every feature of a table a mean of 0 and a standard deviation of 1. The last two are linear,
and are folded into a dense first layer once training ends.
"""

from dataclasses import replace

import numpy as np

from mnist_bp.arrays import Array, Indices, get_array_module
from mnist_bp.data.dataset import Inputs, Split, get_chunk_slices
from mnist_bp.data.schema import InputSchema

POWER_ITERATIONS = 2


def fit_feature_statistics(schema: InputSchema, inputs: Inputs, rows: Indices) -> InputSchema:
    """A feature's fill value is its mean in `rows`. For one-hot features, those are the categories' frequencies."""
    if schema.image_shape or schema.is_legacy or schema.fill_values:
        return schema
    (total, count), (low, high) = np.zeros((2, inputs.shape[1])), np.full((2, inputs.shape[1]), np.nan)
    for chunk in (inputs[rows[indices]] for indices in get_chunk_slices(inputs[: len(rows)])):
        total += np.nansum(chunk, axis=0, dtype=np.float64)
        count += (~np.isnan(chunk)).sum(axis=0)
        low, high = np.fmin(low, np.fmin.reduce(chunk)), np.fmax(high, np.fmax.reduce(chunk))
    ranges = np.nan_to_num([low, high]).tolist()
    return replace(schema, fill_values=(total / np.maximum(count, 1)).tolist(), feature_ranges=ranges)


def impute_split(split: Split, schema: InputSchema) -> Split:
    return Split(schema.impute_missing(split.inputs), split.labels)


def find_principal_subspace(x: Array, count: int) -> Array:
    """Return orthonormal columns that approximately span the `count` leading eigenvectors of x xᵀ."""
    xp = get_array_module(x)
    basis: Array = x.take(xp.arange(min(count, len(x))) % x.shape[1], axis=1)
    for _ in range(POWER_ITERATIONS):
        basis, _ = xp.linalg.qr(x @ (x.T @ basis))
    return basis


def fit_pca(pixels: Array, component_count: int) -> Array:
    """From (pixels, samples), find the (pixels + 1, components) layer whose outputs have mean 0 and mean variance 1."""
    mean = pixels.mean(axis=1)
    centered = pixels - mean[:, None]
    basis = find_principal_subspace(centered, component_count)
    basis /= (basis.T @ centered).std() or 1
    return np.vstack([basis, -mean @ basis])


def apply_pca(projection: Array, pixels: Array) -> Array:
    components: Array = projection[:-1].T @ pixels
    components += projection[-1][:, None]
    return components


def fold_pca(projection: Array, weights: Array) -> Array:
    """Return the one layer on pixels that equals the projection followed by `weights`."""
    folded: Array = projection @ weights[:-1]
    folded[-1] += weights[-1]
    return folded


def fit_standardization(rows: Array) -> Array:
    """From (samples, columns), find each column's mean and standard deviation: (2, columns, 1)."""
    mean, deviation = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
    is_constant = deviation <= 1e-6 * np.abs(mean)  # to the precision of float32
    deviation = np.where(is_constant, np.maximum(np.abs(mean), 1), deviation)
    return np.stack([mean, deviation], dtype=np.float32)[..., None]


def apply_standardization(scaling: Array, x: Array) -> Array:
    standardized: Array = (x - scaling[0]) / scaling[1]
    return standardized


def unfold_standardization(scaling: Array, weights: Array) -> Array:
    """The inverse of `fold_standardization`."""
    mean, deviation = scaling.astype(np.float64)
    return np.vstack([weights[:-1] * deviation, weights[-1] + mean.T @ weights[:-1]], dtype=weights.dtype)


def fold_standardization(scaling: Array, weights: Array) -> Array:
    scaled = weights[:-1] / scaling[1].astype(np.float64)
    return np.vstack([scaled, weights[-1] - scaling[0].T @ scaled], dtype=weights.dtype)
