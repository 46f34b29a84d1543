"""A dataset prepared for one run: split three ways, with its labels encoded as class indices."""

from dataclasses import dataclass, replace

import numpy as np

from mnist_bp.arrays import Indices, get_array_module
from mnist_bp.calibration import has_dominant_class
from mnist_bp.config import TrainingConfig
from mnist_bp.data import splitting
from mnist_bp.data.augmentation import Augmentation, ElasticTransform, TranslateAndErase
from mnist_bp.data.catalog import NAMED_DATASETS
from mnist_bp.data.dataset import MAX_CLASSES, Dataset, Inputs, Split
from mnist_bp.data.digits import MNIST_LAYOUT, detect_digit_layout, is_handwriting
from mnist_bp.data.overlap import encode_row_hashes
from mnist_bp.data.preprocessing import fit_feature_statistics, impute_split
from mnist_bp.data.schema import DatasetInfo, InputSchema, SplitRecord
from mnist_bp.data.splitting import RowHashes
from mnist_bp.errors import UsageError, UserError
from mnist_bp.option_types import ARRAY_SOURCE, BUILTIN_SOURCES

MIN_AUGMENTED_SIDE = 8  # pixels
# A validation split should have this many samples to rank runs on, but not more than this fraction of them all.
MIN_VALIDATION_SAMPLES, MAX_VALIDATION_FRACTION = 300, 0.2
# A smaller table cannot spare them, and is cross-validated if that takes few enough steps.
MAX_CROSS_VALIDATED_ROWS, MAX_CROSS_VALIDATED_STEPS = 3000, 20_000
VALIDATION_FOLD_COUNT = 3


@dataclass(frozen=True)
class Splits:
    """Training samples are referred to by index, so that the training file is never copied."""

    data_info: DatasetInfo
    inputs: Inputs  # the whole training file
    row_indices: Indices  # for each sample, its row in `inputs`
    class_indices: Indices  # for each sample
    train_indices: Indices  # the samples that are trained on, shuffled
    validation: Split | None  # the labels of these two are class indices as well
    test: Split | None
    augmentation: Augmentation | None  # None for a table
    row_hashes: RowHashes | None = None  # for each sample; None for a built-in dataset, which has no duplicates

    @property
    def is_cross_validated(self) -> bool:
        return self.data_info.split is not None and self.data_info.split.is_cross_validated

    def get_samples(self, indices: Indices) -> Split:
        """The inputs stay on their device, and the labels on the host."""
        rows = get_array_module(self.inputs).asarray(self.row_indices[indices])
        return Split(self.inputs.take(rows, axis=0), self.class_indices[indices])

    def list_validation_folds(self) -> list["Splits"]:
        """Return splits in which each training sample is a validation sample once."""
        samples = self.train_indices
        hashes = None if self.row_hashes is None else self.row_hashes[samples]
        folds = splitting.partition_folds(
            self.class_indices[samples], VALIDATION_FOLD_COUNT, splitting.VALIDATION_SEED, hashes
        )
        data_info = replace(self.data_info, split=None)
        return [
            replace(
                self,
                data_info=data_info,
                train_indices=np.delete(samples, fold),
                validation=self.get_samples(samples[fold]),
                test=None,
            )
            for fold in folds
            if 0 < len(fold) < len(samples)
        ]


def create_splits(dataset: Dataset, config: TrainingConfig, stored: DatasetInfo | None = None) -> Splits:
    """`stored` is that of a run that is being resumed, whose splits are then repeated."""
    train, test = dataset.train, dataset.test
    if train is None:
        raise UserError(f"{dataset.source} has only test files. Add the training files, or use it with `evaluate`.")
    data_info = _create_data_info(dataset, train, not stored or stored.group_duplicates)
    train = Split(train.inputs, data_info.encode_labels(train.labels, dataset.source))
    has_duplicates = data_info.group_duplicates and dataset.source not in BUILTIN_SOURCES
    hashes = splitting.hash_rows(train.inputs) if has_duplicates else None
    record = stored.split if stored else _plan_test_split(dataset, config, len(train), hashes)
    if test and not config.fold:
        rows = np.arange(len(train))
        test = Split(test.inputs, data_info.encode_labels(test.labels, dataset.source, "the training set's"))
    else:
        rows, test_rows = splitting.train_test_split(train, hashes, record)
        test, hashes = train[test_rows] if len(test_rows) else None, None if hashes is None else hashes[rows]
        if config.fold and not (test and len(rows)):
            raise UsageError(f"{dataset.source} has too few distinct samples for --folds {config.folds}. Give fewer.")
    schema = fit_feature_statistics(dataset.schema, train.inputs, rows)
    train, test, labels = impute_split(train, schema), test and impute_split(test, schema), train.labels[rows]

    is_too_small = hashes is not None and splitting.is_too_small(hashes)
    if record and not stored:
        record = _plan_validation(record, dataset, config, labels, is_too_small)
    size = record.validation_count if record else _get_validation_size(config.validation, len(rows), is_too_small)
    held_out, train_indices = splitting.partition_rows(
        len(rows), [size], splitting.VALIDATION_SEED, hashes, labels if record else None
    )
    if record and record.uses_own_validation:
        is_held_out = rows >= len(train) - dataset.validation_count
        shuffled = np.concatenate([held_out, train_indices])
        held_out, train_indices = np.flatnonzero(is_held_out), shuffled[~is_held_out[shuffled]]
    if config.train_size > len(train_indices):
        raise UsageError(
            f"--train-size is {config.train_size:,}, but only {len(train_indices):,} samples can be trained on."
        )
    train_indices = train_indices[: config.train_size or None]
    if record and not stored:
        counts = np.bincount(labels[train_indices], minlength=len(data_info.classes))
        record = record._replace(
            class_counts=counts.tolist(),
            baseline_error=float(((test.labels if test else labels) != counts.argmax()).mean()),
            scored_count=len(test or ()) or len(held_out) or len(train_indices),
            row_hashes=encode_row_hashes(train.inputs, rows[train_indices]),
        )
    validation = test if config.validation == "test" else train[rows[held_out]] if len(held_out) else None
    augmentation = _select_augmentation(train.inputs, schema, config.has_convolution)
    data_info = replace(data_info, schema=schema, split=record)
    return Splits(data_info, train.inputs, rows, labels, train_indices, validation, test, augmentation, hashes)


def _plan_test_split(dataset: Dataset, config: TrainingConfig, row_count: int, hashes: RowHashes | None) -> SplitRecord:
    if config.test_size and (dataset.test or config.folds):
        reason = f"{dataset.source} has a test split" if dataset.test else "--folds tests on every sample"
        raise UsageError(f"{reason}, so --test-size has no effect. Omit it.")
    if config.test_size is not None:
        count = min(row_count - 1, max(1, round(config.test_size * row_count))) if config.test_size else 0
    elif dataset.test or config.folds or (dataset.source == ARRAY_SOURCE and config.validation != "test"):
        count = 0
    else:
        count = splitting.get_default_test_count(hashes, row_count)
    return SplitRecord(count, config.fold, config.folds)


def _plan_validation(
    record: SplitRecord, dataset: Dataset, config: TrainingConfig, labels: Indices, is_too_small: bool
) -> SplitRecord:
    """A percentage that ends in + is a preset's, and gives way to what the data and the other options need."""
    count, is_adaptive = len(labels), config.validation.endswith("+")
    is_optional = is_adaptive and not config.check_every
    trains_on_all = is_optional and (config.folds or config.test_size == 0)
    if config.validation == "cv":
        return record._replace(is_cross_validated=not is_too_small)
    if dataset.validation_count and "%" in config.validation and not trains_on_all:
        return record._replace(validation_count=dataset.validation_count, uses_own_validation=True)
    size = _get_validation_size(config.validation, count, is_too_small)
    if not is_adaptive or is_too_small:
        return record._replace(validation_count=size)
    # A fold reports only its test error, which validation affects through the class weights and the weight decay.
    has_weights = config.class_weight != "none" and has_dominant_class(np.bincount(labels))
    if config.fold and is_optional and not has_weights and config.weight_decay is not None:
        return record
    step_count = config.epochs * max(count, config.min_epoch_size) // config.batch_size
    is_affordable = not dataset.schema.image_shape and step_count <= MAX_CROSS_VALIDATED_STEPS and not config.train_size
    if is_optional and is_affordable and (trains_on_all or count < MAX_CROSS_VALIDATED_ROWS):
        return record._replace(is_cross_validated=True)
    min_size = min(MIN_VALIDATION_SAMPLES, round(MAX_VALIDATION_FRACTION * count), count - config.train_size)
    return record._replace(validation_count=0 if trains_on_all else max(size, min_size))


def _get_validation_size(validation: str, sample_count: int, is_too_small: bool) -> int:
    if validation == "test":
        return 0
    if "%" in validation:
        size = round(sample_count * float(validation.partition("%")[0]) / 100)
        return 0 if is_too_small else min(sample_count - 1, max(1, size))
    if int(validation) >= sample_count:
        raise UsageError(f"--validation {validation} leaves none of {sample_count:,} samples to train on. Give fewer.")
    return int(validation)


def _create_data_info(dataset: Dataset, train: Split, group_duplicates: bool) -> DatasetInfo:
    classes = list(train.count_classes())
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"{dataset.source}: training needs 2 to {MAX_CLASSES:,} classes, but the labels name {len(classes):,}. "
            "Check the labels, or choose their column with --label."
        )
    names = NAMED_DATASETS[dataset.source].class_names if dataset.source in NAMED_DATASETS else ()
    return DatasetInfo(
        source=dataset.source,
        fingerprint=dataset.compute_fingerprint(),
        classes=classes,
        class_names=list(names or map(str, classes)),
        layout=MNIST_LAYOUT if dataset.source in ("mnist", "sample") else detect_digit_layout(train),
        schema=dataset.schema,
        group_duplicates=group_duplicates,
    )


def _select_augmentation(inputs: Inputs, schema: InputSchema, is_strong: bool) -> Augmentation | None:
    """A convolutional network gains from stronger augmentation. A dense one must learn each position separately."""
    if inputs.ndim == 2 or min(inputs.shape[1:3]) < MIN_AUGMENTED_SIDE:
        return None
    if not is_handwriting(inputs):
        return TranslateAndErase(is_strong)
    return ElasticTransform(is_strong, keeps_brightness=schema.pixel_scaling != "contrast" and not schema.is_legacy)
