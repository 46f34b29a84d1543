"""Deterministic, stratified splits. Duplicate rows are assigned to the same split."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Indices
from mnist_bp.data.dataset import Inputs, Labels, Split, get_chunk_slices
from mnist_bp.data.schema import SplitRecord

RowHashes = NDArray[np.uint64]

MIN_UNIQUE_ROWS = 50  # a smaller dataset, such as a truth table, needs every row for training
ROWS_PER_TEST_ROW = 7  # as in MNIST
TEST_SEED, VALIDATION_SEED = 0, 1  # the same samples for every run, so that errors are comparable


def hash_rows(inputs: Inputs) -> RowHashes:
    flat = inputs.reshape(len(inputs), -1)
    word = np.dtype(f"u{np.gcd(flat[0].nbytes, 4)}")
    factors = np.random.RandomState(2).randint(2**64, size=flat[0].nbytes // word.itemsize, dtype=np.uint64)
    # Adding 0 converts -0.0 to 0.0, so that equal rows have equal bytes.
    return np.concatenate([np.add(flat[rows], 0, order="C").view(word) @ factors for rows in get_chunk_slices(flat)])


def is_too_small(row_hashes: RowHashes) -> bool:
    return bool(1 + np.count_nonzero(np.diff(np.sort(row_hashes))) < MIN_UNIQUE_ROWS)


def partition_rows(
    row_count: int, cuts: Sequence[int], seed: int | None, row_hashes: RowHashes | None, labels: Labels | None
) -> list[Indices]:
    """Shuffle range(row_count), unless `seed` is None, and cut it at about the indices in `cuts`.

    With `labels`, every stretch of the order has the classes in their proportions. Rows with equal hashes are
    shuffled as one group, so duplicates do not change the order of the unique rows.
    """
    groups = first_rows = np.arange(row_count)
    if row_hashes is not None:
        _, first_rows, inverse = np.unique(row_hashes, return_index=True, return_inverse=True)
        groups, first_rows = first_rows.argsort().argsort()[inverse], np.sort(first_rows)
    # NumPy never changes RandomState's stream.
    shuffled = np.arange(len(first_rows)) if seed is None else np.random.RandomState(seed).permutation(len(first_rows))
    if labels is not None and seed is not None:
        shuffled = shuffled[_interleave_classes(labels[first_rows[shuffled]])]
    if len(first_rows) == row_count:
        return np.split(shuffled, cuts)
    order = shuffled.argsort()[groups].argsort(kind="stable")
    boundaries = 1 + np.flatnonzero(np.diff(groups[order]))
    return np.split(
        order, [boundaries[np.abs(boundaries - cut).argmin()] if cut and len(boundaries) else 0 for cut in cuts]
    )


def _interleave_classes(class_indices: Indices) -> Indices:
    """Return the order that spaces each class evenly. A class with one sample is in the middle, so it is trained on."""
    counts, by_class = np.bincount(class_indices), class_indices.astype(np.uint16).argsort(kind="stable")
    ranks = np.arange(len(by_class)) - (counts.cumsum() - counts).repeat(counts)
    positions = np.empty(len(by_class))
    positions[by_class] = (ranks + 0.5) / counts.repeat(counts)
    return positions.argsort(kind="stable")


def partition_folds(class_indices: Indices, fold_count: int, seed: int, row_hashes: RowHashes | None) -> list[Indices]:
    cuts = [len(class_indices) * fold // fold_count for fold in range(1, fold_count)]
    return partition_rows(len(class_indices), cuts, seed, row_hashes, class_indices)


def get_default_test_count(row_hashes: RowHashes | None, row_count: int) -> int:
    return 0 if row_hashes is not None and is_too_small(row_hashes) else max(1, row_count // ROWS_PER_TEST_ROW)


def train_test_split(split: Split, row_hashes: RowHashes | None, record: SplitRecord | None) -> tuple[Indices, Indices]:
    """Return the training indices and the test indices. The labels of `split` are class indices.

    A run of 0.3.0 or earlier has no `record`, and its split is not stratified.
    """
    count = len(split)
    if record and record.fold:
        folds = partition_folds(split.labels, record.fold_count, TEST_SEED, row_hashes)
        test_rows = folds.pop(record.fold - 1)
        return np.concatenate(folds), test_rows
    train_count = count - (record.test_count if record else get_default_test_count(row_hashes, count))
    if train_count == count:
        return np.arange(count), np.arange(0)
    # A single file of 70,000 images is MNIST's training set followed by its test set, unless it was sorted.
    is_mnist = (count, train_count, split.inputs[0].size) == (70_000, 60_000, 784)
    seed = None if is_mnist and set(split.labels[train_count:]) == set(split.labels) else TEST_SEED
    train_rows, test_rows = partition_rows(count, [train_count], seed, row_hashes, split.labels if record else None)
    return train_rows, test_rows
