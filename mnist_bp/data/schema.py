"""What a model stores about its training data. It is inferred once, and from then on only applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Shape, format_shape
from mnist_bp.data.categories import match_categories
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_count, format_list

PIXEL_SCALINGS = ("contrast", "range", "fixed", "format 1")
COLUMN_ROLES = ("input", "label", "identifier", "unused")
DATE_CYCLES = {"week": 7, "year": 365.2425, "day": 1}  # in days


class SchemaMismatchError(UserError):
    """The data does not match the model's InputSchema."""


class ColumnEncoding(NamedTuple):
    """How one column of a table becomes features. See features.py."""

    categories: list[str] | None = None  # one feature for each; "" stands for a missing cell
    date_order: str | None = None  # for dates: "dmy" or "mdy", or "ymd" if no training cell needed one of those
    has_time: bool = False
    offset: float = 0.0  # subtracted from numbers that differ too little for float32

    @property
    def cycles(self) -> list[str]:
        return [cycle for cycle in DATE_CYCLES if self.date_order and (self.has_time or cycle != "day")]

    def list_feature_names(self, column: str) -> list[str]:
        if self.categories:
            return [f"{column}={category}" if category else f"{column} (missing)" for category in self.categories]
        return [column, *(f"{column} ({cycle} {part})" for cycle in self.cycles for part in ("sine", "cosine"))]


@dataclass(frozen=True)
class InputSchema:
    """What the values of a dataset mean."""

    image_shape: list[int] | None  # height, width and, for color, 3; None for a table
    columns: list[str] = field(default_factory=list)  # the names of a table's input columns
    label: str | None = None  # the label column, as a value of --label
    identifier: str | None = None  # the name of the column that identifies each row
    unused_columns: list[str] = field(default_factory=list)  # the names of those that were excluded
    column_roles: list[str] = field(default_factory=list)  # of the training file's columns, to match by position
    decimal_separator: str | None = None  # of the training file, for a cell such as 1,234

    encodings: dict[int, ColumnEncoding] = field(default_factory=dict)  # by index in `columns`; others are numbers
    fill_values: list[float] | None = None  # for each feature, the value that replaces a missing one
    feature_ranges: list[list[float]] | None = None  # the features' minima and their maxima

    # See pixels.py and image_layout.py.
    pixel_scaling: str = "contrast"
    value_range: list[float] | None = None  # the training data's values for background and full foreground
    detects_polarity: bool = True  # whether an image's own border may show that it is inverted
    min_peak: float | None = None  # the lowest maximum of any training image that is not blank
    standardization: list[list[float]] | None = None  # each pixel's minimum and range, if they were standardized
    is_transposed: bool = False  # whether the training arrays had rows and columns swapped
    is_channels_first: bool = False

    is_legacy: bool = False  # whether 0.3.0 or an earlier release inferred it

    @property
    def shape(self) -> Shape:
        """Of one sample, after conversion."""
        extra_count = sum(len(encoding.list_feature_names("")) - 1 for encoding in self.encodings.values())
        return tuple(self.image_shape or [len(self.columns) + extra_count])

    @property
    def raw_shape(self) -> Shape:
        """Of one sample, before a table's columns are encoded."""
        return tuple(self.image_shape or [len(self.columns)])

    @property
    def is_color(self) -> bool:
        return len(self.raw_shape) == 3

    @property
    def sample_noun(self) -> str:
        return "image" if self.image_shape else "row"

    def list_feature_names(self) -> list[str]:
        encodings = (self.encodings.get(index, ColumnEncoding()) for index in range(len(self.columns)))
        names = (name or f"input {number}" for number, name in enumerate(self.columns, 1))
        return [feature for e, name in zip(encodings, names, strict=True) for feature in e.list_feature_names(name)]

    def list_feature_counts(self) -> list[int]:
        """For each column."""
        counts = [1] * len(self.columns)
        for index, encoding in self.encodings.items():
            counts[index] = len(encoding.list_feature_names(""))
        return counts

    def find_outliers(self, inputs: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each row has a feature that is outside its training range by more than that range."""
        if self.feature_ranges is None:
            return np.zeros(len(inputs), bool)
        low, high = np.array(self.feature_ranges)
        margin = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        return np.asarray(((inputs < low - margin) | (inputs > high + margin)).any(axis=1))

    def get_feature_offsets(self) -> NDArray[np.float64]:
        encodings = (self.encodings.get(index, ColumnEncoding()) for index in range(len(self.columns)))
        return np.array([encoding.offset for encoding in encodings for _ in encoding.list_feature_names("")])

    def impute_missing(self, inputs: NDArray[Any]) -> NDArray[Any]:
        if self.fill_values is None or not inputs.size or not math.isnan(inputs.min()):
            return inputs
        return np.where(np.isnan(inputs), np.array(self.fill_values, np.float32), inputs)


class DigitLayout(NamedTuple):
    """`stroke_width` is a fraction of the digit's height. The other fields are fractions of the image's size."""

    height: float
    max_width: float
    min_width: float  # nonzero only if every digit, even a 1, is stretched to the full width
    center_y: float  # the center of mass
    center_x: float
    stroke_width: float


class SplitRecord(NamedTuple):
    """How a run split its data."""

    test_count: int  # about how many samples of the training file are held out for testing
    fold: int = 0  # or the fold that is, counted from 1
    fold_count: int = 0
    validation_count: int = 0  # about how many are held out for validation
    uses_own_validation: bool = False  # whether the dataset's own validation split is used instead
    is_cross_validated: bool = False  # or cross-validation

    class_counts: Sequence[int] = ()  # of the samples that are trained on
    row_hashes: str = ""  # of those samples: see overlap.py
    baseline_error: float = 0.0  # of always predicting their majority class
    scored_count: int = 0  # the samples that the reported error is measured on


@dataclass(frozen=True)
class DatasetInfo:
    source: str
    fingerprint: str
    classes: list[Any]  # the label of each class index, in ascending order: all integers or all strings
    class_names: list[str]
    layout: DigitLayout | None  # None unless the images are digits
    schema: InputSchema
    group_duplicates: bool = True  # whether duplicate rows are assigned to the same split
    split: SplitRecord | None = None  # None if 0.3.0 or an earlier release began the run

    def encode_labels(self, labels: NDArray[Any], name: object, owner: str = "the model's") -> NDArray[np.intp]:
        """Return the class index of each label."""
        values = labels.tolist()
        distinct = list(dict.fromkeys(values))
        indices = dict(zip(distinct, match_categories(distinct, self.classes), strict=True))
        if unknown := [label for label, index in indices.items() if index is None]:
            raise UserError(
                f"{name}: label {unknown[0]} is not among {owner} {len(self.classes):,} classes "
                f"({format_list(self.classes)}). Use data with the same classes."
            )
        return np.fromiter(map(indices.get, values), np.intp, len(values))


def describe_samples(shape: Shape) -> str:
    if len(shape) == 1:
        return f"rows of {format_count(shape[0], 'input')}"
    return f"{format_shape(shape[:2])} {'color ' * (len(shape) == 3)}images"
