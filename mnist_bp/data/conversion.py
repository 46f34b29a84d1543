"""Converting the raw arrays of one split, from any file format, to network inputs and labels."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data import features, image_layout
from mnist_bp.data.columns import ColumnSelection, parse_label_table, resolve_columns, select_columns
from mnist_bp.data.dataset import MAX_INPUTS, Inputs, Labels, ReadOptions, Split
from mnist_bp.data.labels import are_pixel_columns, check_discrete, parse_label_columns
from mnist_bp.data.pixel_schema import fit_pixel_scaling, refit_legacy_scaling, scale_pixels
from mnist_bp.data.schema import InputSchema, SchemaMismatchError, describe_samples
from mnist_bp.data.table import RawSplit, RawTable
from mnist_bp.errors import UsageError, UserError
from mnist_bp.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_OTHER_COLUMNS = 100  # labels and identifiers, beside MAX_INPUTS inputs


@dataclass(frozen=True)
class ConvertedSplit:
    name: str  # of the inputs' file
    inputs: Inputs
    schema: InputSchema
    notes: list[str] = field(default_factory=list)
    labels: Labels | None = None
    identifiers: RawTable | None = None  # the column that identifies each row

    def to_split(self) -> Split:
        if self.labels is None:
            raise UserError(
                f"{self.name} has no labels. Add a column named 'label', or add a labels file and specify the "
                "directory. To predict its labels, pass it to `mnist-bp predict`."
            )
        return Split(self.inputs, self.labels)


def convert_split(raw: RawSplit, options: ReadOptions, *, needs_labels: bool = True) -> ConvertedSplit:
    """Apply options.schema, or infer one if it is None."""
    raw = raw._replace(inputs=_normalize_table(raw.inputs, options))
    table, schema = raw.inputs, options.schema
    if table.values.ndim > 2 and (options.ignore or options.keep):
        raise UsageError(f"--ignore and --keep name columns, but {table.name} holds images. Omit them.")
    selection = select_columns(raw, options, needs_labels) if table.values.ndim == 2 else ColumnSelection([], [], [])
    labels = _read_labels(raw, selection.labels, options) if needs_labels else None
    if labels is not None and not schema:
        check_discrete((raw.labels or table).name, labels)
    if not schema and table.values.ndim == 2 and not selection.inputs:
        raise UserError(f"{table.name} has no input columns. Add some, or use --keep for one that was excluded.")

    if _holds_images(table, selection.inputs, options):
        converted = _convert_images(raw, selection.inputs, labels, options)
    else:
        converted, selection = _convert_table(table, selection, options)
    if table.values.ndim == 2 and not schema:
        converted = _record_columns(converted, table, selection)
    identifiers = table.select_columns(selection.identifiers[:1]) if selection.identifiers else None
    return replace(converted, labels=labels, identifiers=identifiers)


def _normalize_table(table: RawTable, options: ReadOptions) -> RawTable:
    """Return numbers with an axis for the samples, and for a table, one for the columns."""
    values, schema = table.values, options.schema
    if schema and (image_layout.is_single_image(values, schema) if schema.image_shape else values.ndim == 1):
        values = (
            values[None]
            if len(values) == schema.raw_shape[0] or schema.image_shape or len(values) == schema.shape[0]
            else values
        )
    is_table = (
        not schema.image_shape if schema else options.read_as == "table" or (values.ndim == 3 and 1 in values.shape[1:])
    )
    if is_table and values.ndim > 2:
        values = values.reshape(len(values), math.prod(values.shape[1:]))
    if values.dtype.kind in "OUS" and values.ndim == 2 and values.size:
        return RawTable.from_array(table.name, values)
    try:
        if values.dtype.kind not in "uifbOUS":
            raise TypeError(f"their dtype is {values.dtype}")
        values = (
            values if values.dtype.kind in "uif" else values.astype(np.uint8 if values.dtype == bool else np.float32)
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"{table.name}: inputs must be numbers ({error}). Convert them.") from error
    has_channels = values.ndim == 4 and not set(image_layout.CHANNEL_COUNTS).isdisjoint(values.shape[1::2])
    may_be_color = has_channels or (options.sample_shape or ())[2:] == (3,)
    max_size = MAX_INPUTS * (4 if may_be_color else 1) + MAX_OTHER_COLUMNS * (values.ndim == 2)
    if not (values.ndim in (2, 3) or has_channels) or not values.size or values[0].size > max_size:
        raise UserError(
            f"{table.name}: expected one row or image per sample, of at most {MAX_INPUTS:,} inputs or pixels, but "
            f"found values of shape {values.shape}. Check that inputs and labels are not swapped."
        )
    return replace(table, values=values)


def _read_labels(raw: RawSplit, columns: list[int], options: ReadOptions) -> Labels | None:
    table = raw.inputs
    if raw.labels is None:
        is_blank = options.schema and np.isnan(table.values[:, columns]).all()  # as in a file that is to be filled in
        return parse_label_columns(table, columns, options) if columns and not is_blank else None
    labels = parse_label_table(raw.labels, table, options)
    if len(labels) != len(table.values):
        raise UserError(
            f"{table.name} has {len(table.values):,} samples but {raw.labels.name} has {len(labels):,} labels. "
            "Use matching files, with one row per sample."
        )
    return labels


def _holds_images(table: RawTable, columns: list[int], options: ReadOptions) -> bool:
    if options.schema:
        return bool(options.schema.image_shape)
    if options.read_as != "auto":
        return options.read_as != "table"
    return table.values.ndim > 2 or are_pixel_columns(table, columns)


def _convert_images(raw: RawSplit, columns: list[int], labels: Labels | None, options: ReadOptions) -> ConvertedSplit:
    table, name = raw.inputs, raw.inputs.name
    values = table.values
    if values.ndim == 2:
        values = table.select_columns(columns).values
        if table.line_numbers is not None and values.dtype == np.float64:
            values = values.astype(np.float32)
        if not table.string_columns.keys().isdisjoint(columns):
            values = np.column_stack([features.parse_numbers(table, column) for column in columns])
    _check_finite(table, values, columns, allows_missing=False)

    schema = options.schema or image_layout.fit_image_layout(name, values, options)
    images, notes = image_layout.arrange_images(name, values, schema, options)
    is_transposed, orientation_notes = image_layout.decide_orientation(name, images, raw.origin, options)
    images, notes = images.swapaxes(1, 2) if is_transposed else images, [*table.notes, *notes, *orientation_notes]
    if options.pixel_range:
        scaling = replace(schema, pixel_scaling="fixed", value_range=list(options.pixel_range))
        scaling = replace(scaling, detects_polarity=False, standardization=None)
    elif options.uses_legacy_rules or (schema.pixel_scaling == "format 1" and not schema.value_range):
        scaling = refit_legacy_scaling(images, schema)
    else:
        scaling = options.schema or fit_pixel_scaling(images, labels, schema)
    is_certain = scaling is not options.schema
    is_certain |= raw.origin in ("image files", "built-in") and scaling.pixel_scaling != "fixed"
    pixels, range_note = scale_pixels(name, images, scaling, is_certain)
    if options.schema and notes and not options.is_training_data:
        logger.info(f"{name}: {', '.join(notes)}")
    return ConvertedSplit(
        name, pixels, options.schema or replace(scaling, is_transposed=is_transposed), [range_note, *notes]
    )


def _convert_table(
    table: RawTable, selection: ColumnSelection, options: ReadOptions
) -> tuple[ConvertedSplit, ColumnSelection]:
    if options.pixel_range:
        raise UsageError(f"--pixel-range is for images, but {table.name} is read as a table. Omit it.")
    schema, columns, notes = options.schema, selection.inputs, []
    if schema is None:
        fitted = features.fit_encodings(table, columns, resolve_columns(table, options.keep, "--keep"))
        is_empty = np.isnan(np.fmin.reduce(table.values))
        if not (
            columns := [column for column in columns if fitted.get(column, True) is not None and not is_empty[column]]
        ):
            raise UserError(f"{table.name} has only free text or empty columns as inputs. Add numbers or categories.")
        encodings = {column: encoding for column, encoding in fitted.items() if encoding is not None}
        by_index = {index: encodings[column] for index, column in enumerate(columns) if column in encodings}
        schema = InputSchema(None, list(map(table.get_column_name, columns)), encodings=by_index)
        notes = features.describe_encodings(table, encodings)

    with np.errstate(over="ignore"):
        if len(columns) == len(schema.columns):
            inputs = features.encode_features(table, columns, schema, options.is_training_data or not options.schema)
        elif len(columns) == schema.shape[0] and not table.header and table.is_numeric(columns):
            # These are features already, as `load_data` returns them.
            inputs = np.asarray(table.select_columns(columns).values - schema.get_feature_offsets(), np.float32)
        else:
            expected = describe_samples(schema.raw_shape)
            raise SchemaMismatchError(
                f"{table.name}: the rows have {len(columns):,} inputs, but the training set had {expected}. "
                "Use that shape."
            )
    sources = columns if len(columns) == inputs.shape[1] else np.repeat(columns, schema.list_feature_counts()).tolist()
    _check_finite(table, inputs, sources, allows_missing=not schema.is_legacy)
    if not options.schema and (row_count := int(np.isnan(inputs).any(axis=1).sum())):
        notes.append(f"{format_count(row_count, 'row')} with missing or rare values to impute")
    return ConvertedSplit(table.name, inputs, schema, notes), selection._replace(inputs=columns)


def _record_columns(converted: ConvertedSplit, table: RawTable, selection: ColumnSelection) -> ConvertedSplit:
    """Add to the schema and to the notes what the training file's other columns were."""
    (_, labels, identifiers), width = selection, table.values.shape[1]
    roles, notes, label = selection.list_roles(width), [], None
    if labels:
        end = "last" if labels[-1] == width - 1 else "first"
        one_hot_note = f"one-hot labels in the {end} {len(labels)} columns"
        notes.append(f"label in {table.describe_column(labels[0])}" if len(labels) == 1 else one_hot_note)
        label = table.get_column_name(labels[0]) or ("last" if end == "last" else str(labels[0] + 1))
    if unused := [column for column, role in enumerate(roles) if role in ("identifier", "unused")]:
        notes.append(f"not using {table.describe_columns(unused)}")
    schema = replace(
        converted.schema,
        label=label,
        identifier=table.get_column_name(identifiers[0]) or None if identifiers else None,
        unused_columns=list(filter(None, map(table.get_column_name, unused))),
        column_roles=roles if unused or ("label" in roles[:-1] and not converted.schema.image_shape) else [],
        decimal_separator=table.decimal_separator,
    )
    leading, trailing = (converted.notes, []) if schema.image_shape else ([], converted.notes)
    return replace(converted, schema=schema, notes=[*leading, *notes, *trailing])


def _check_finite(table: RawTable, values: NDArray[Any], columns: list[int], allows_missing: bool) -> None:
    """`columns` are the table's columns that those of `values` came from."""
    limit, flat = float(np.finfo(np.float32).max), values.reshape(len(values), -1)
    if flat.dtype.kind != "f":
        return
    lowest, highest = (np.fmin, np.fmax) if allows_missing else (np.minimum, np.maximum)
    low, high = (float(function.reduce(flat, axis=None, initial=0)) for function in (lowest, highest))
    if not -limit <= low <= high <= limit:
        with np.errstate(over="ignore"):
            row, index = np.argwhere((np.isinf(flat.astype(np.float32))) | (np.isnan(flat) & (not allows_missing)))[0]
        problem = "is missing" if np.isnan(flat[row, index]) else "is infinite, or above 1e38"
        table.raise_cell_error(
            row, columns[index] if columns else index, f"the value {problem}. Correct it, or delete the row."
        )
