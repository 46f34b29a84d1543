"""Labeled samples in memory."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import format_shape
from mnist_bp.data.categories import merge_spellings
from mnist_bp.data.schema import InputSchema, describe_samples
from mnist_bp.errors import UserError

Images = NDArray[np.uint8]  # (count, height, width), and 3 channels if in color; 0 is background
Inputs = NDArray[Any]  # images, or a table of float32: (count, features), with NaN where missing
Labels = NDArray[Any]  # int64 or strings

MAX_SAMPLES = 10_000_000
MAX_INPUTS = 256 * 256
MAX_BYTES = 4 * 2**30
MAX_CLASSES = 5_000
VALUES_PER_CHUNK = 2**20  # bounds the temporary arrays of a conversion


@dataclass(frozen=True)
class Split:
    inputs: Inputs
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> "Split":
        return Split(self.inputs[rows], self.labels[rows])

    def count_classes(self) -> dict[Any, int]:
        """Return the sample count of each class, in ascending order of the labels."""
        return dict(sorted(merge_spellings(Counter(self.labels.tolist())).items()))


@dataclass(frozen=True)
class ReadOptions:
    """The options that say how to read data, and what is already known about it."""

    label: str | None = None
    read_as: str = "auto"
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    pixel_range: tuple[float, ...] = ()
    schema: InputSchema | None = None  # the training set's, which all other data must match
    is_training_data: bool = False  # whether this is the data that `schema` was inferred from

    @property
    def requested_shape(self) -> tuple[int, ...] | None:
        """The shape in `read_as`, if it has the form HxW or HxWxC."""
        return tuple(map(int, self.read_as.split("x"))) if self.read_as[0].isdigit() else None

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """None if the shape must be inferred from the data."""
        return self.schema.raw_shape if self.schema else self.requested_shape

    @property
    def uses_legacy_rules(self) -> bool:
        """A run of 0.3.0 or earlier reads its own data as it did then, so that it resumes."""
        return self.is_training_data and self.schema is not None and self.schema.is_legacy


@dataclass(frozen=True)
class Dataset:
    """At least one of the splits is present."""

    source: str  # a built-in dataset's name, or an absolute path
    train: Split | None
    test: Split | None
    schema: InputSchema
    notes: tuple[str, ...] = ()  # what was inferred, such as "0-16" and "label in the last column"
    validation_count: int = 0  # the last samples of `train` are the dataset's own validation split

    def format_summary(self) -> str:
        """Return a summary such as "1,797 8x8 images, 0-16, label in the last column, 10 classes"."""
        first, *others = filter(None, (self.train, self.test))
        counts = (
            f"{len(first) - self.validation_count:,} training and {len(others[0]):,} test"
            if others
            else f"{len(first):,}"
        )
        samples = describe_samples(self.schema.raw_shape)
        return ", ".join([f"{counts} {samples}", *self.notes, f"{len(first.count_classes()):,} classes"])

    def compute_fingerprint(self) -> str:
        """Return a checksum of the arrays, which is independent of the file format."""
        checksum = 0
        for split in filter(None, (self.train, self.test)):
            labels = split.labels.astype("<i8") if split.labels.dtype.kind == "i" else split.labels
            for array in (np.array(split.inputs.shape, "<i8"), split.inputs, labels):
                checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
        return f"{checksum:08x}"


def check_size(name: str, shape: tuple[int, ...], itemsize: int) -> None:
    """Reject an array that exceeds the limits, before it is allocated."""
    sample_count, input_count = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    if sample_count > MAX_SAMPLES or input_count > 4 * MAX_INPUTS or sample_count * input_count * itemsize > MAX_BYTES:
        raise UserError(
            f"{name}: shape {format_shape(shape)} exceeds the limits of {MAX_SAMPLES:,} samples, {MAX_INPUTS:,} "
            f"inputs per sample and {MAX_BYTES >> 30} GiB in total. The file is corrupt, or must be made smaller."
        )


def get_chunk_slices(values: NDArray[Any], chunk_size: int = VALUES_PER_CHUNK) -> list[slice]:
    """Partition the rows into chunks of about `chunk_size` values."""
    step = max(1, chunk_size // max(1, math.prod(values.shape[1:])))
    return [slice(start, start + step) for start in range(0, len(values), step)]


def subsample_rows(values: NDArray[Any], max_rows: int = 1000) -> NDArray[Any]:
    """Return evenly spaced rows, for estimating statistics of the whole array."""
    return values[:: 1 + len(values) // max(1, min(max_rows, 4 * VALUES_PER_CHUNK // max(1, values[0].size)))]


def to_columns(inputs: Inputs) -> NDArray[np.float32]:
    """Return the network's input: (features, samples), with pixels scaled to [0, 1]."""
    if inputs.ndim == 2:
        return inputs.T
    pixels = inputs.reshape(len(inputs), -1).astype(np.float32)
    pixels /= 255
    return pixels.T
