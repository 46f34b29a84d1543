"""Checking the data, before training, for what would make the reported errors misleading."""

from collections.abc import Iterator

import numpy as np

from mnist_bp.arrays import Array, Indices
from mnist_bp.data.dataset import get_chunk_slices
from mnist_bp.data.splitting import MIN_UNIQUE_ROWS, hash_rows
from mnist_bp.training.splits import Splits
from mnist_bp.utils.text import format_list

SCREENED_ROWS, CONFIRMED_ROWS = 256, 20_000
MAX_NOISE = 0.02  # of the label changes that a random order would have
MIN_ROWS_PER_VALUE = 5


def audit_splits(splits: Splits) -> Iterator[str]:
    """Yield a warning for each finding."""
    names = splits.data_info.class_names
    labels = {"training": splits.class_indices[splits.train_indices]}
    labels |= {
        name: split.labels for name, split in (("validation", splits.validation), ("test", splits.test)) if split
    }
    for split_name, class_indices in labels.items():
        if missing := [
            repr(names[index]) for index in np.flatnonzero(np.bincount(class_indices, minlength=len(names)) == 0)
        ]:
            effect = "never predicted" if split_name == "training" else f"not covered by the {split_name} error"
            yield f"Classes missing from the {split_name} split, and so {effect}: {format_list(missing)}."
    if splits.test and splits.row_hashes is not None:
        yield from _describe_duplicates(splits)
    is_searchable = not splits.data_info.schema.image_shape and len(splits.train_indices) >= MIN_UNIQUE_ROWS
    if is_searchable and (columns := _find_leaking_columns(splits)):
        yield (
            f"The label is determined by one column alone: {format_list(columns)}. If that is a leak, which new "
            "data will not have, exclude it with --ignore."
        )


def _describe_duplicates(splits: Splits) -> Iterator[str]:
    assert splits.test is not None and splits.row_hashes is not None
    hashes, training_hashes = hash_rows(splits.test.inputs), splits.row_hashes[splits.train_indices]
    if splits.data_info.schema.fill_values:  # row_hashes are from before imputation
        training_hashes = hash_rows(splits.inputs)[splits.row_indices[splits.train_indices]]
    if len(rows := np.flatnonzero(np.isin(hashes, training_hashes))):
        yield (
            f"{len(rows):,} of {len(hashes):,} test samples duplicate training samples, so the test error may be too "
            f"low. They are numbers {format_list((rows + 1).tolist())} of the test split."
        )
    if 2 * (unique_count := len(set(hashes.tolist()))) < len(hashes):
        yield f"The file has duplicates: the test error rests on only {unique_count:,} different samples."


def _find_leaking_columns(splits: Splits) -> list[str]:
    schema = splits.data_info.schema
    starts = np.cumsum([0, *schema.list_feature_counts()])

    def get_values(count: int, columns: Indices) -> tuple[Array, Indices]:
        """Return (columns, samples), with a category as its index."""
        samples = splits.train_indices[:count]
        rows = splits.row_indices[samples]
        values = splits.inputs[np.ix_(rows, starts[columns])].T.copy()
        for index in np.flatnonzero(np.isin(columns, [n for n, e in schema.encodings.items() if e.categories])):
            values[index] = splits.inputs[rows, starts[columns[index]] : starts[columns[index] + 1]].argmax(axis=1)
        return values, splits.class_indices[samples]

    columns = np.arange(len(schema.columns))
    for count in (SCREENED_ROWS, CONFIRMED_ROWS):
        if len(columns):
            values, labels = get_values(count, columns)
            columns = columns[
                np.concatenate([_determine_labels(values[part], labels) for part in get_chunk_slices(values)])
            ]
    return [repr(schema.columns[column]) if schema.columns[column] else f"input {column + 1}" for column in columns]


def _determine_labels(values: Array, labels: Indices) -> Array:
    """For each row of `values`: whether thresholds on it separate the classes, or each value has only one class."""
    # The samples are interleaved by class, so equal values are shuffled to make their order random.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    order = shuffled[values[:, shuffled].argsort(axis=1, kind="stable")]
    changes, ties = np.diff(labels[order]) != 0, np.diff(np.take_along_axis(values, order, 1)) == 0
    counts = np.bincount(labels)
    random_changes, class_count = len(labels) - (counts**2).sum() / len(labels), np.count_nonzero(counts)
    is_separated = changes.sum(axis=1) <= class_count - 1 + MAX_NOISE * random_changes
    is_mapped = ((changes & ties).sum(axis=1) <= MAX_NOISE * random_changes) & (
        MIN_ROWS_PER_VALUE * (~ties).sum(axis=1) < len(labels)
    )
    is_informative = random_changes > 2 * class_count or len(labels) == SCREENED_ROWS
    return np.asarray((is_separated | is_mapped) & is_informative)
