"""Predicting on files: images, directories of images, and the rows of data files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.data.conversion import convert_split
from mnist_bp.data.dataset import Inputs, ReadOptions
from mnist_bp.data.files import FileEntry, list_directory
from mnist_bp.data.readers import IMAGE_SUFFIXES, is_data_file
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.data.table import RawSplit, RawTable, format_cell
from mnist_bp.errors import UserError, convert_system_errors, require_extra
from mnist_bp.model import Model
from mnist_bp.utils.threads import parallel_map

if TYPE_CHECKING:
    from mnist_bp.data.image_reader import Page

# A classification is marked unsure below either threshold.
MIN_CONFIDENCE = 0.8
MIN_SIMILARITY = 0.63
ROWS_PER_CHUNK = 4096


class Classification(NamedTuple):
    """The top two classes: numbers for one network input, or arrays for several."""

    class_index: Any
    confidence: Any
    runner_up_index: Any
    runner_up_confidence: Any
    is_unsure: Any

    def get_single(self) -> "Classification":
        return Classification(*(field.item() for field in self))


class Segment(NamedTuple):
    """One digit of an image, or a whole image."""

    classification: Classification
    network_input: Inputs
    box: list[int] | None = None
    separator: str = ""  # precedes the segment in the text


@dataclass(frozen=True)
class Prediction:
    source: str
    segments: list[Segment]  # empty for a blank image
    is_ambiguous: bool = False  # whether the segmentation may be wrong

    def list_network_inputs(self) -> list[tuple[str, Inputs]]:
        """Return each with a caption."""
        numbers = [f" #{index + 1}" * (len(self.segments) > 1) for index in range(len(self.segments))]
        return [(self.source + n, segment.network_input) for n, segment in zip(numbers, self.segments, strict=True)]

    def to_json(self, data_info: DatasetInfo) -> dict[str, Any]:
        labels, names = data_info.classes, data_info.class_names
        results = [segment.classification for segment in self.segments]
        single = results[0] if len(results) == 1 else None
        return {
            "source": self.source,
            "blank": not results,
            "label": single and labels[single.class_index],
            "name": single and names[single.class_index],
            "confidence": math.prod(result.confidence for result in results) if results else None,
            "runner_up": single and labels[single.runner_up_index],
            "runner_up_name": single and names[single.runner_up_index],
            "runner_up_confidence": single and single.runner_up_confidence,
            "unsure": self.is_ambiguous or any(result.is_unsure for result in results),
            "text": "".join(separator + names[result.class_index] for result, _, _, separator in self.segments),
            "digits": [
                {"label": labels[index], "confidence": confidence, "box": box, "unsure": is_unsure}
                for (index, confidence, _, _, is_unsure), _, box, _ in self.segments
            ],
        }


@dataclass(frozen=True)
class RowPredictions:
    """The predictions for a data file, as arrays, so that no row needs an object of its own."""

    source: str
    inputs: Inputs
    classification: Classification
    is_blank: Array
    identifiers: RawTable | None
    start: int = 0  # the index of the first row in the file

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def identifier_name(self) -> str | None:
        return (self.identifiers.get_column_name(0) or "id") if self.identifiers else None

    def iterate_chunks(self) -> Iterator["RowPredictions"]:
        for start in range(0, len(self), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            classification = Classification(*(field[rows] for field in self.classification))
            yield RowPredictions(
                self.source, self.inputs[rows], classification, self.is_blank[rows], self.identifiers, start
            )

    def list_sources(self, prefix: str) -> list[str]:
        return [f"{prefix}:{number}" for number in range(self.start + 1, self.start + len(self) + 1)]

    def list_identifiers(self) -> list[Any]:
        """Whole numbers are integers, and anything else is text."""
        assert self.identifiers is not None
        values, cells = (
            self.identifiers.values[self.start : self.start + len(self), 0],
            self.identifiers.string_columns.get(0),
        )
        if cells:
            return [cells[index] for index in values.astype(int).tolist()]
        return list(values.astype(int).tolist() if (values % 1 == 0).all() else map(format_cell, values))

    def list_network_inputs(self) -> list[tuple[str, Inputs]]:
        rows = zip(self.list_sources(self.source), self.inputs, self.is_blank, strict=True)
        return [(source, inputs) for source, inputs, is_blank in rows if not is_blank]


def predict_files(
    model: Model, paths: Sequence[Path], label: str | None = None, pixel_range: tuple[float, ...] = ()
) -> tuple[list[Prediction | RowPredictions], list[UserError]]:
    """Return the predictions in order, and an error for each file that could not be read."""
    items = [item for path in paths for item in _expand_path(path, bool(model.data_info.schema.image_shape))]
    if any(isinstance(item, FileEntry) for item in items):
        with require_extra("pictures", "pillow", "scipy", "pi-heif"):
            import mnist_bp.ocr.pipeline  # noqa: F401

    def predict_item(item: FileEntry | Path) -> list[Prediction] | list[RowPredictions] | UserError:
        try:
            with convert_system_errors():
                if isinstance(item, Path):
                    return [_predict_rows(model, item, label, pixel_range)]
                return _predict_pages(model, item, pixel_range)
        except UserError as error:
            return error

    results = parallel_map(predict_item, items)
    predictions: list[Prediction | RowPredictions] = [
        item for result in results if isinstance(result, list) for item in result
    ]
    return predictions, [result for result in results if isinstance(result, UserError)]


def _expand_path(path: Path, is_image_model: bool) -> Sequence[FileEntry | Path]:
    """Return a FileEntry for each image, or `path` itself if it is a data source."""
    if path.is_dir():
        images = [entry for entry in list_directory(path) if entry.suffix in IMAGE_SUFFIXES]
    else:
        images = [] if is_data_file(entry := FileEntry.from_path(path)) else [entry]
    return images if images and is_image_model else [path]


def _predict_rows(model: Model, path: Path, label: str | None, pixel_range: tuple[float, ...]) -> RowPredictions:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"{path} is an image, but this model was trained on a table. Select another with --run.")
    data = model.load_inputs(path, label, pixel_range)
    batches = model.map_logits(data.inputs, partial(_classify_logits, model))
    classification = Classification(*map(np.concatenate, zip(*batches, strict=True)))
    classification.is_unsure[model.data_info.schema.find_outliers(data.inputs)] = True
    if not np.isfinite(classification.confidence).all():
        row = np.isfinite(classification.confidence).argmin() + 1
        raise UserError(f"{path}, row {row}: its values are so large that the network overflows. Correct them.")
    return RowPredictions(
        str(path), data.inputs, classification, _find_blank_images(model, data.inputs), data.identifiers
    )


def _find_blank_images(model: Model, inputs: Inputs) -> Array:
    """A uniform image is not blank for a model that tells images apart by their brightness or color."""
    if inputs.ndim != 3 or not (model.data_info.layout or model.data_info.schema.pixel_scaling == "contrast"):
        return np.zeros(len(inputs), bool)
    return np.asarray(inputs.min(axis=(1, 2)) == inputs.max(axis=(1, 2)))


def _predict_pages(model: Model, entry: FileEntry, pixel_range: tuple[float, ...]) -> list[Prediction]:
    from mnist_bp.data.image_reader import read_pages, read_sample_pages
    from mnist_bp.ocr.pipeline import MAX_IMAGE_SIZE

    if model.data_info.layout:
        return [_predict_digits(model, page) for page in read_pages(entry, MAX_IMAGE_SIZE)]
    return [_predict_whole_image(model, page, pixel_range) for page in read_sample_pages(entry, model.data_info.schema)]


def _predict_digits(model: Model, page: "Page") -> Prediction:
    from mnist_bp.ocr.pipeline import DigitDetector

    def classify_image(image: Inputs) -> tuple[int, float]:
        logits = model.compute_logits(image[None])
        return model.data_info.classes[logits.argmax()], model.compute_similarity(logits).item()

    assert model.data_info.layout is not None
    detector = DigitDetector(model.data_info.schema.shape, model.data_info.layout, classify_image)
    detection, segments = detector.detect_digits(page.image), []
    for image, box, separator, score in detection.digits:
        result = _classify_logits(model, model.compute_logits(image[None]), np.array([score])).get_single()
        segments.append(Segment(result, image, [round(edge * page.scale) for edge in box], separator))
    return Prediction(page.name, segments, detection.is_ambiguous)


def _predict_whole_image(model: Model, page: "Page", pixel_range: tuple[float, ...]) -> Prediction:
    """For a model that was not trained on digits, the image is only resized, and scaled by the model's schema."""
    schema = model.data_info.schema
    raw = RawSplit(RawTable(page.name, page.resize_to_array(*schema.shape[:2])[None]), origin="image files")
    images = convert_split(raw, ReadOptions(pixel_range=pixel_range, schema=schema)).inputs
    if _find_blank_images(model, images).item():
        return Prediction(page.name, [])
    return Prediction(
        page.name, [Segment(_classify_logits(model, model.compute_logits(images)).get_single(), images[0])]
    )


def _classify_logits(model: Model, logits: Array, similarity: Array | None = None) -> Classification:
    similarity = model.compute_similarity(logits) if similarity is None else similarity
    (top, runner_up), (confidence, runner_up_confidence) = model.get_top_two(logits)
    # An uncalibrated model's confidence is not a probability, so it has no threshold.
    is_unsure = (similarity < MIN_SIMILARITY) | (confidence < MIN_CONFIDENCE * bool(model.inverse_temperature))
    return Classification(top, confidence, runner_up, runner_up_confidence, is_unsure)
