"""A model's error and related metrics on labeled samples."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mnist_bp.arrays import Array, Indices
from mnist_bp.data.dataset import ReadOptions, Split
from mnist_bp.data.overlap import estimate_overlap
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.data.sources import Source, get_source_name, load_dataset
from mnist_bp.data.splitting import hash_rows, train_test_split
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UserError
from mnist_bp.option_types import ARRAY_SOURCE, BUILTIN_SOURCES

logger = logging.getLogger(__name__)

Z_95 = 1.959964
CALIBRATION_BINS = 10
MIN_PROBABILITY = 1e-15


class EvaluationSource(NamedTuple):
    description: str
    is_training_data: bool = False
    file_indices: Indices | None = None  # of the samples, if they are a subset of their file
    training_overlap: int | None = None  # about how many of them were trained on; None if that is unknown


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Labels and predictions are class indices."""

    split: Split
    source: EvaluationSource
    class_count: int
    majority_class: int  # of the training samples
    predicted: Indices
    confidence: Array
    true_outputs: Array  # the probability that each sample's own class was given

    @property
    def samples(self) -> int:
        return len(self.predicted)

    @cached_property
    def is_correct(self) -> Array:
        return np.asarray(self.predicted == self.split.labels)

    @property
    def errors(self) -> int:
        return self.samples - int(self.is_correct.sum())

    @property
    def error(self) -> float:
        return self.errors / self.samples

    @property
    def accuracy(self) -> float:
        return 1 - self.error

    @property
    def name(self) -> str:
        return "training error" if self.source.is_training_data else "test error"

    @property
    def baseline_error(self) -> float:
        """The error of always predicting the majority class."""
        return float((self.split.labels != self.majority_class).mean())

    @property
    def loss(self) -> float:
        """The mean cross-entropy of the predicted probabilities."""
        return float(-np.log(np.nan_to_num(self.true_outputs).clip(MIN_PROBABILITY, 1), dtype=np.float64).mean())

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have samples."""
        return _compute_mean(self.recall())

    @property
    def f1(self) -> float:
        """The macro average, over the classes that have samples or predictions."""
        return _compute_mean(self.compute_class_f1())

    def compute_class_f1(self) -> list[float | None]:
        counts = (self._count_classes(x) for x in (self.predicted[self.is_correct], self.predicted, self.split.labels))
        return [
            2 * correct / (predicted + true) if predicted + true else None
            for correct, predicted, true in zip(*counts, strict=True)
        ]

    def interval(self) -> tuple[float, float]:
        return compute_error_interval(self.error, self.samples)

    def calibration_error(self) -> float:
        """Return the expected calibration error: the gap between confidence and accuracy, over ten bins."""
        bins = np.minimum(self.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.intp)
        return float(np.abs(np.bincount(bins, self.confidence - self.is_correct)).sum() / self.samples)

    def precision(self) -> list[float | None]:
        return self._compute_accuracy_by_class(self.predicted)

    def recall(self) -> list[float | None]:
        return self._compute_accuracy_by_class(self.split.labels)

    def confusion(self) -> list[list[int]]:
        """Return a row for each true class, with a count for each predicted class."""
        return list(self.iterate_confusion_rows())

    def iterate_confusion_rows(self) -> Iterator[list[int]]:
        """With thousands of classes, the whole matrix would be very large."""
        order = self.split.labels.argsort()
        for predicted in np.split(self.predicted[order], np.cumsum(self.get_class_counts())[:-1]):
            yield self._count_classes(predicted)

    def get_class_counts(self) -> list[int]:
        return self._count_classes(self.split.labels)

    def get_top_confusions(self, max_count: int) -> list[tuple[int, int, int]]:
        """Return (true class, predicted class, count), the most frequent first."""
        cells = self.split.labels * self.class_count + self.predicted
        cells, counts = np.unique(cells[~self.is_correct], return_counts=True)
        top = np.argsort(-counts, kind="stable")[:max_count]
        return [(*divmod(int(cells[index]), self.class_count), int(counts[index])) for index in top]

    def get_top_mistakes(self, max_count: int) -> Indices:
        """Return the misclassified samples that have the highest confidence."""
        indices = np.flatnonzero(~self.is_correct)
        return indices[np.argsort(-self.confidence[indices], kind="stable")][:max_count]

    def get_file_index(self, index: int) -> int:
        return int(index if self.source.file_indices is None else self.source.file_indices[index])

    def _count_classes(self, class_indices: Indices) -> list[int]:
        return list(np.bincount(class_indices, minlength=self.class_count).tolist())

    def _compute_accuracy_by_class(self, class_indices: Indices) -> list[float | None]:
        correct, totals = self._count_classes(class_indices[self.is_correct]), self._count_classes(class_indices)
        return [count / total if total else None for count, total in zip(correct, totals, strict=True)]

    def __repr__(self) -> str:
        return f"Evaluation({self.name} {self.error:.2%} on {self.source.description})"


def _compute_mean(values: list[float | None]) -> float:
    return float(np.nanmean(np.array(values, float)))


def compute_error_interval(error: float, sample_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which holds even with few errors."""
    center = error * sample_count + Z_95**2 / 2
    radius = Z_95 * math.sqrt(error * (1 - error) * sample_count + Z_95**2 / 4)
    return max(0, (center - radius) / (sample_count + Z_95**2)), min(1, (center + radius) / (sample_count + Z_95**2))


def compare_with_baseline(error: float, baseline_error: float, sample_count: int) -> str | None:
    """Return a verdict, unless the error is clearly below that of always predicting the majority class."""
    if compute_error_interval(error, sample_count)[1] < baseline_error:
        return None
    if error < baseline_error:
        return f"On {sample_count:,} samples, the model may be no better than always predicting the majority class."
    return "The model's error is no better than that of always predicting the majority class."


def select_test_split(
    data_info: DatasetInfo, source: "Source | None", options: ReadOptions, store: DatasetStore
) -> tuple[Split, EvaluationSource]:
    """Return the samples to score, with encoded labels. Those that the model trained on are excluded."""
    source, schema = data_info.source if source is None else source, data_info.schema
    name, noun = get_source_name(source), f"{schema.sample_noun}s"
    is_training_file = name == data_info.source != ARRAY_SOURCE
    own_options = replace(options, label=options.label or schema.label, is_training_data=True)
    dataset = None
    if schema.is_legacy and not is_training_file and name not in (ARRAY_SOURCE, *BUILTIN_SOURCES):
        with suppress(UserError):  # a copy of the training file has its fingerprint only under the rules of that time
            dataset = load_dataset(source, store, own_options, prefer_test=True, is_exact=True)
    if dataset is None or dataset.compute_fingerprint() != data_info.fingerprint:
        options = own_options if is_training_file else options
        dataset = load_dataset(source, store, options, prefer_test=True, is_exact=not is_training_file)
    scored, file_indices, record = dataset.test or dataset.train, None, data_info.split
    assert scored is not None
    split, is_training_data = Split(scored.inputs, data_info.encode_labels(scored.labels, name)), False
    if dataset.test:
        noun = f"test {noun}"
    elif name != ARRAY_SOURCE and dataset.compute_fingerprint() == data_info.fingerprint:
        _, test_rows = train_test_split(split, hash_rows(split.inputs) if data_info.group_duplicates else None, record)
        if len(test_rows):
            split, file_indices, noun = split[test_rows], test_rows, f"held-out {noun}"
        else:
            is_training_data, noun = True, f"training {noun}"
    elif is_training_file:
        raise UserError(
            f"{name} has changed since training, so its held-out {noun} are no longer known. "
            f"Give the original, or separate test {noun}, with --data."
        )
    elif name != ARRAY_SOURCE and not record:
        logger.info(f"{name} has no test split. If the model trained on any of it, this error is too low.")

    overlap = 0 if record else None
    if record and file_indices is None and not (is_training_file and name in BUILTIN_SOURCES):
        overlap, is_exact = estimate_overlap(record, schema.impute_missing(split.inputs))
        if overlap and not is_training_data:
            logger.warning(
                f"{name} overlaps the training set: the model was trained on {'about ' * (not is_exact)}{overlap:,} "
                f"of these {len(split):,} {noun}, so this error may be too low."
            )
    return split, EvaluationSource(f"{len(split):,} {noun} of {name}", is_training_data, file_indices, overlap)
