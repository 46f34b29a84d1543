"""Giving each column of a table its role: input, label, identifier or unused."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from mnist_bp.data.dataset import Labels, ReadOptions
from mnist_bp.data.labels import (
    LABEL_NAMES,
    are_pixel_columns,
    filter_by_name,
    find_label_columns,
    is_one_hot,
    parse_label_columns,
    parse_labels,
    require_column,
    resolve_column,
)
from mnist_bp.data.schema import InputSchema, SchemaMismatchError
from mnist_bp.data.table import RawSplit, RawTable
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_list

INDEX_PATTERN = re.compile(
    r"|unnamed: 0(\.\d)?|index|__index_level_0__|id|(image|passenger|row|sample)[ _]?id|rownames?", re.IGNORECASE
)
ROW_COUNTER_PATTERN = re.compile("unnamed: 0|__index|$", re.IGNORECASE)  # pandas' index, which identifies nothing
# These also name features, such as store_id, so they count only if the values are nearly all distinct.
IDENTIFIER_PATTERN = re.compile(
    r"(?i:(^|[\W_])(ids?|uu?id|guid|key|no|nr|idx|(row|record|serial|case|code|account|order|phone)[\W_]?num(ber)?)\W*$"
    r"|^id[\W_])|[a-z](Id|ID|No)$"
)
MIN_DISTINCT_FRACTION = 0.9
MIN_IDENTIFIER_ROWS = 10  # for a column that is named as one
MIN_INDEX_ROWS = 100  # a shorter sequence 0, 1, 2, … may be labels or inputs
DEFAULT_COLUMN_NAMES = {"0", "1"}  # as pandas and spreadsheets number unnamed columns
FORMAT_1_LABEL_NAMES = {"label", "labels", "class", "target", "digit", "y", "category"}
FORMAT_1_INDEX_NAMES = {"", "unnamed: 0", "index", "id", "imageid"}


class ColumnSelection(NamedTuple):
    """Indices of a table's columns."""

    inputs: list[int]
    labels: list[int]  # none, one, or a one-hot block
    identifiers: list[int]

    def list_roles(self, width: int) -> list[str]:
        groups = {"identifier": self.identifiers[:1], "label": self.labels, "input": self.inputs}
        roles = {column: role for role, columns in groups.items() for column in columns}
        return [roles.get(column, "unused") for column in range(width)]


def select_columns(raw: RawSplit, options: ReadOptions, needs_labels: bool) -> ColumnSelection:
    table, schema, shape = raw.inputs, options.schema, options.sample_shape
    width, input_size = table.values.shape[1], math.prod(shape) if shape else None
    has_labels = raw.labels is None and raw.origin != "array"
    if schema and schema.pixel_scaling == "format 1" and has_labels and (selection := _select_format_1_columns(table)):
        return selection
    named_inputs = _match_column_names(table, schema.columns) if schema and schema.columns and table.header else []
    has_pixel_names = schema and schema.image_shape and _find_pixel_columns(table, list(range(width)), schema)
    is_positional = schema and not named_inputs and (not options.label or options.is_training_data)
    if (
        schema
        and is_positional
        and not has_pixel_names
        and (selection := _match_column_roles(table, schema, has_labels))
    ):
        return selection

    requested = resolve_column(table, options.label) if options.label else None
    required = {*named_inputs, requested, *(() if schema else resolve_columns(table, options.keep, "--keep"))}
    # An array is all inputs. So is a file with no header, if its labels are elsewhere.
    is_all_inputs = not (has_labels or table.header) or (raw.origin == "array" and not (schema and schema.image_shape))
    candidates = [] if is_all_inputs else [column for column in range(width) if column not in required]
    identifiers = [column for column in candidates if _is_index_column(table, column, schema, input_size)]
    if schema:
        identifiers = [*filter_by_name(table, candidates, {(schema.identifier or "id").lower()}), *identifiers]
        excluded = set(filter_by_name(table, candidates, set(map(str.lower, schema.unused_columns))))
    else:
        if len(others := _find_identifiers(table, candidates)) + len(identifiers) + has_labels < width:
            identifiers = sorted({*identifiers, *others})
        excluded = resolve_columns(table, options.ignore, "--ignore")
    columns = sorted(set(range(width)).difference(excluded, identifiers))

    inputs, hint = named_inputs or _find_pixel_columns(table, columns, schema), schema.label if schema else None
    if not has_labels:
        labels = filter_by_name(table, sorted(set(columns).intersection(candidates)), LABEL_NAMES)
    elif not inputs:
        columns = _drop_empty_columns(table, columns, input_size)
        labels = find_label_columns(table, columns, options.label, hint, input_size)
    elif not needs_labels or (schema and options.is_training_data and options.label and requested is None):
        labels = []  # the second case is a test split with no labels
    else:
        labels = _find_remaining_labels(table, sorted(set(columns) - set(inputs)), options.label, hint)
    identifiers = [c for c in identifiers if not (table.header and ROW_COUNTER_PATTERN.match(table.header[c]))]
    return ColumnSelection(inputs or sorted(set(columns) - set(labels)), labels if has_labels else [], identifiers)


def resolve_columns(table: RawTable, names: tuple[str, ...], option: str) -> set[int]:
    """An option's values are split at commas, so a name that has one arrives in parts."""
    joined = {
        column for column, name in enumerate(table.header) if "," in name and name.replace(", ", ",") in ",".join(names)
    }
    parts = {part.strip() for column in joined for part in table.header[column].split(",")}
    return joined | {require_column(table, name, option) for name in names if name not in parts}


def _match_column_roles(table: RawTable, schema: InputSchema, has_labels: bool) -> ColumnSelection | None:
    """The file may lack the training file's label, its unused columns, or both."""
    width = table.values.shape[1]
    width -= len(table.values) >= MIN_IDENTIFIER_ROWS and schema.column_roles[-1:] == ["input"] and _is_empty(table, -1)
    for omitted in ((), ("label",), ("identifier", "unused"), ("label", "identifier", "unused")):
        roles = [role for role in schema.column_roles if role not in omitted]
        if len(roles) == width and (has_labels or "label" not in roles):
            columns = ([n for n in range(width) if roles[n] == role] for role in ("input", "label", "identifier"))
            return ColumnSelection(*columns)
    return None


def _drop_empty_columns(table: RawTable, columns: list[int], input_size: int | None) -> list[int]:
    """Trailing delimiters leave empty last columns. With a known `input_size`, only the surplus ones are dropped."""
    count = len(columns)
    while (
        count > (input_size or 1)
        and _is_empty(table, columns[count - 1])
        and table.get_column_name(columns[count - 1]).lower() not in LABEL_NAMES
    ):
        count -= 1
    return columns[:count]


def _is_empty(table: RawTable, column: int) -> bool:
    return bool(np.isnan(table.values[:, column]).all())


def _find_identifiers(table: RawTable, columns: list[int]) -> list[int]:
    """Find the columns that only name or number the rows. A network would learn the file's order from them."""
    row_count, head = len(table.values), table.values[:MIN_INDEX_ROWS].astype(float)
    is_integer, is_distinct = (head == np.rint(head)).all(axis=0), (np.diff(np.sort(head, 0), axis=0) != 0).all(axis=0)
    identifiers = []
    for column in columns:
        is_named = row_count >= MIN_IDENTIFIER_ROWS and IDENTIFIER_PATTERN.search(table.get_column_name(column))
        may_be_counter = row_count >= MIN_INDEX_ROWS and is_distinct[column] and column not in table.string_columns
        if is_integer[column] and (is_named or may_be_counter):
            values = table.values[:, column].astype(float)
            distinct_count = len(np.unique(values))
            is_counter = distinct_count == row_count and (
                np.ptp(values) < 1.5 * row_count or (not column and (np.diff(values) > 0).all())
            )
            if (is_named and distinct_count >= MIN_DISTINCT_FRACTION * row_count) or (may_be_counter and is_counter):
                identifiers.append(column)
    return identifiers


def _is_index_column(table: RawTable, column: int, schema: InputSchema | None = None, size: int | None = None) -> bool:
    """Whether the column is a row index, as pandas and Kaggle write. `size` is the expected number of inputs."""
    row_count, width = table.values.shape
    if table.header and not table.header[column].isdecimal():
        return bool(INDEX_PATTERN.fullmatch(table.header[column])) and (column == 0 or bool(table.header[column]))
    if column or width < 2 or width == size or (schema and schema.columns and width == len(schema.columns) + 1):
        return False
    is_consecutive = table.values[0, 0] in (0, 1) and bool((np.diff(table.values[:, 0].astype(np.float64)) == 1).all())
    has_extra_column = width - 2 == size if size else width > 50 and math.isqrt(width - 2) ** 2 == width - 2
    return is_consecutive and table.is_numeric([0]) and (row_count > MIN_INDEX_ROWS or has_extra_column)


def _find_pixel_columns(table: RawTable, columns: list[int], schema: InputSchema | None) -> list[int]:
    """Return the columns in order, if the header numbers them as pixels."""
    if not table.header or (schema and not schema.image_shape):
        return []
    pixels = _find_numbered_columns(table, columns)
    if schema:
        return pixels if len(pixels) == math.prod(schema.shape) else []
    return pixels if pixels and are_pixel_columns(table, pixels) else []


def _match_column_names(table: RawTable, names: list[str]) -> list[int]:
    """Return the column of each of `names`, or an empty list if only the columns' positions can identify them."""
    ignores_case = len(set(map(str.lower, names))) == len(set(names))
    normalize = str.lower if ignores_case else str
    counts, matches = Counter(map(normalize, names)), defaultdict(list)
    for column, name in enumerate(table.header):
        matches[normalize(name)].append(column)
    is_numbered = not DEFAULT_COLUMN_NAMES.isdisjoint([*counts, *matches])
    if "" in counts or (is_numbered and counts.keys().isdisjoint(matches)):
        return []
    if missing := [name for name in names if normalize(name) not in matches]:
        raise SchemaMismatchError(
            f"{table.name} has no column {missing[0]!r}. Add or rename columns to match the training set's inputs: "
            f"{format_list(names)}."
        )
    if any(1 < count != len(matches[name]) for name, count in counts.items()):
        return []
    return [matches[normalize(name)].pop() for name in reversed(names)][::-1]  # a repeated name matches in order


def _find_numbered_columns(table: RawTable, columns: list[int]) -> list[int]:
    """If the most common name pattern is numbered, as in pixel0, pixel1, …, return its columns in numeric order."""
    patterns = {column: re.sub(r"\d+", "#", table.header[column].lower()) for column in columns}
    most_common = Counter(patterns.values()).most_common(1)[0][0] if patterns else ""
    numbered = [column for column in columns if patterns[column] == most_common and "#" in most_common]
    return sorted(numbered, key=lambda column: list(map(int, re.findall(r"\d{1,9}", table.header[column]))))


def _find_remaining_labels(table: RawTable, remaining: list[int], label: str | None, hint: str | None) -> list[int]:
    """Find the label columns among those that remain after the inputs were identified by name."""
    if len(remaining) > 1 and table.is_numeric(remaining) and is_one_hot(table.values[:, remaining]):
        return remaining
    if hint and not label and (column := resolve_column(table, hint)) is not None and column in remaining:
        return [column]
    if not remaining or (len(remaining) == 1 and not label):
        return remaining
    return find_label_columns(table, remaining, label)


def _select_format_1_columns(table: RawTable) -> ColumnSelection | None:
    """Select the columns that format 1 did, so that its runs keep their inputs.

    Returns None where the current rules agree. They differ only if the header names the label.
    """
    all_columns = list(range(len(table.header)))
    labels = filter_by_name(table, all_columns, FORMAT_1_LABEL_NAMES)
    if len(labels) != 1:
        return None
    columns = [column for column in all_columns if table.header[column].lower() not in FORMAT_1_INDEX_NAMES]
    inputs = _find_numbered_columns(table, columns)
    if 2 * len(inputs) < len(columns):
        inputs = [column for column in columns if column not in labels]
    return ColumnSelection(inputs, labels, [])


def parse_label_table(table: RawTable, inputs: RawTable, options: ReadOptions) -> Labels:
    """Parse a separate file of labels, which may also have an index column."""
    if table.values.ndim != 2 or table.values.shape[0] == 1 < len(inputs.values):
        return parse_labels(table.name, table.values, options)
    row_count, width = table.values.shape
    shared = set(filter(None, inputs.header)) - LABEL_NAMES
    index_columns = [c for c in range(width - 1) if _is_index_column(table, c) or table.get_column_name(c) in shared]
    if index_columns and inputs.values.ndim == 2 and row_count == len(inputs.values):
        name = table.get_column_name(index_columns[0])
        column = inputs.header.index(name) if name in inputs.header else 0 if _is_index_column(inputs, 0) else None
        if column is not None and not np.array_equal(table.get_column(index_columns[0]), inputs.get_column(column)):
            raise UserError(f"{table.name} and {inputs.name} differ in row order. Sort both by their identifiers.")
    columns = [column for column in range(width) if column not in index_columns]
    if len(columns) > 1 and not (table.is_numeric(columns) and is_one_hot(table.values[:, columns])) and table.header:
        columns = find_label_columns(table, columns, options.label)
    # The header of a single column is parsed as one extra label.
    if len(columns) == 1 and not table.header and row_count == len(inputs.values) + 1:
        values = table.get_column(columns[0])
        if inputs.header or (values == values[0]).sum() == 1:
            return parse_labels(table.name, values[1:], options)
    return parse_label_columns(table, columns, options)
