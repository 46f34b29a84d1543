"""Encoding a table's input columns as features: numbers as they are, categories one-hot, and dates as numbers."""

import logging
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data.categories import match_categories, merge_spellings
from mnist_bp.data.cells import BOOLEANS, MISSING_VALUES, PLACEHOLDERS, is_number, parse_date, parse_number
from mnist_bp.data.dataset import Inputs, check_size, subsample_rows
from mnist_bp.data.schema import DATE_CYCLES, ColumnEncoding, InputSchema
from mnist_bp.data.splitting import MIN_UNIQUE_ROWS
from mnist_bp.data.table import RawTable
from mnist_bp.utils.text import format_list

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 100  # of one column; rarer ones are treated as unseen
MIN_TYPED_FRACTION = 0.8  # in a column with this many numbers or dates, any other cell is an error
MAX_CODED_LEVELS = 20  # unless it has so few distinct cells, as in 0, 1, 2, 3+
MIN_FREE_TEXT_CELLS = 20  # distinct ones
MIN_RELATIVE_SPREAD = 1e-4  # float32 resolves a smaller one into under a thousand levels
FIRST_DATE, LAST_DATE = 19000101, 21001231  # as YYYYMMDD


def fit_encodings(table: RawTable, columns: list[int], keep: set[int]) -> dict[int, ColumnEncoding | None]:
    """Return the encoding of each column that is not plain numbers. None marks free or constant text."""
    low, high = np.fmin.reduce(table.values).astype(float), np.fmax.reduce(table.values).astype(float)
    with np.errstate(invalid="ignore"):
        needs_offset = (low < high) & (high - low < MIN_RELATIVE_SPREAD * np.abs(low))
    may_be_date = (low >= FIRST_DATE) & (high <= LAST_DATE)
    encodings: dict[int, ColumnEncoding | None] = {}
    for column in columns:
        if column in table.string_columns:
            encodings[column] = _fit_string_column(table, column, column in keep)
        elif may_be_date[column] and all(
            parse_date(cell, "ymd") is not None for cell in table.get_cells(column)[0] if cell
        ):
            encodings[column] = ColumnEncoding(date_order="ymd")
        elif needs_offset[column]:
            encodings[column] = ColumnEncoding(offset=low[column].item())
    return {column: encoding for column, encoding in encodings.items() if encoding != ColumnEncoding()}


def _fit_string_column(table: RawTable, column: int, is_kept: bool) -> ColumnEncoding | None:
    cells, indices = table.get_cells(column)
    counts = {cell: n for cell, n in zip(cells, np.bincount(indices, minlength=len(cells)).tolist(), strict=True) if n}
    present = {cell: count for cell, count in counts.items() if cell.lower() not in PLACEHOLDERS}
    if present and all(cell.lower() in BOOLEANS for cell in present):
        return ColumnEncoding()
    # A subset of the rows is enough to tell the type. Parsing then checks all of them.
    subset = [cell for index in subsample_rows(indices).tolist() if (cell := cells[index]) in present] or list(present)
    min_count = MIN_TYPED_FRACTION * len(subset)
    if subset and sum(map(is_number, subset)) >= min_count:
        words = (count for cell, count in present.items() if not is_number(cell))
        is_coded = len(present) <= MAX_CODED_LEVELS and (
            sum(words) > 1 or any(re.match(r"0\d", cell) for cell in present)
        )
        if not is_coded:
            return ColumnEncoding()
    elif (
        subset
        and sum(any(parse_date(cell, order) is not None for order in ("dmy", "mdy")) for cell in subset) >= min_count
    ):
        return ColumnEncoding(
            None,
            _infer_date_order(table, column, None),
            any(re.search(r":\d?[1-9]|[1-9]\d?:", cell) for cell in present),
        )
    if not is_kept and len(present) >= MIN_FREE_TEXT_CELLS and 2 * len(present) > sum(present.values()):
        return None
    missing_count = sum(count for cell, count in counts.items() if cell.lower() in MISSING_VALUES)
    merged = merge_spellings({cell: count for cell, count in counts.items() if cell.lower() not in MISSING_VALUES})
    ranked = sorted((-count, cell) for cell, count in (merged | {"": missing_count}).items() if count)
    # A category with one row is either never trained on or never tested, and would let the network memorize that row.
    min_rows = 1 if len(indices) < MIN_UNIQUE_ROWS else 2
    categories = sorted(cell for count, cell in ranked[:MAX_CATEGORIES] if -count >= min_rows)
    return ColumnEncoding(categories) if categories and len(ranked) > 1 else None


def _infer_date_order(table: RawTable, column: int, known_order: str | None) -> str:
    """A date such as 01/02/2024 needs the training set's order, or another date that has only one reading."""
    if known_order in ("dmy", "mdy"):
        return known_order
    cells, indices = table.get_cells(column)
    ambiguous = None
    for index, cell in enumerate(cells):
        if re.match(r"\d\d?\W+\d", cell):
            day_first, month_first = parse_date(cell, "dmy"), parse_date(cell, "mdy")
            if (day_first is None) != (month_first is None) or (day_first is not None and re.match(r"\d+\.", cell)):
                return "mdy" if day_first is None else "dmy"
            ambiguous = index if ambiguous is None and day_first is not None else ambiguous
    if ambiguous is not None:
        problem = f"{cells[ambiguous]!r} may be day/month or month/day. Write the dates as YYYY-MM-DD, or use --ignore."
        table.raise_cell_error(int((indices == ambiguous).argmax()), column, problem)
    return "ymd"


def encode_features(table: RawTable, columns: list[int], schema: InputSchema, is_training: bool) -> Inputs:
    """`columns` are the table's columns for schema.columns. A missing cell or an unseen category gives NaN."""
    special = {n for n, column in enumerate(columns) if n in schema.encodings or column in table.string_columns}
    if not special:
        return np.ascontiguousarray(table.select_columns(columns).values, np.float32)
    check_size(table.name, (len(table.values), *schema.shape), 4)
    features, start = np.empty((len(table.values), *schema.shape), np.float32), 0
    for index, column in enumerate(columns):
        encoding = schema.encodings.get(index, ColumnEncoding())
        if encoding.categories:
            values = _encode_categories(table, column, encoding.categories, is_training)
        elif encoding.date_order:
            values = _encode_dates(table, column, encoding)
        else:
            values = parse_numbers(table, column)[:, None] - np.float64(encoding.offset)
        features[:, start : start + values.shape[1]] = values
        start += values.shape[1]
    return features


def parse_numbers(table: RawTable, column: int) -> NDArray[Any]:
    if column not in table.string_columns:
        return table.values[:, column]
    cells, indices = table.get_cells(column)
    numbers: list[float | None] = []
    for index, cell in enumerate(cells):
        readings = {parse_number(cell, separator) for separator in table.decimal_separator or ".,"} - {None}
        if len(readings) > 1 and "," not in cell:
            readings = {parse_number(cell)}
        if len(readings) > 1:
            problem = f"the comma in {cell!r} may be a decimal or a thousands separator. Remove it, or use a point."
            table.raise_cell_error(int((indices == index).argmax()), column, problem)
        numbers.append(readings.pop() if readings else BOOLEANS.get(cell.lower()))
    return _look_up_cells(table, column, numbers, "a number")


def _look_up_cells(table: RawTable, column: int, parsed: list[float | None], expected: str) -> NDArray[np.float64]:
    """Return each row's value. `parsed` has one for each distinct cell, or None if that cell is not as `expected`."""
    cells, indices = table.get_cells(column)
    pairs = zip(cells, parsed, strict=True)
    is_invalid = np.array([value is None and cell.lower() not in PLACEHOLDERS for cell, value in pairs])[indices]
    if is_invalid[row := int(is_invalid.argmax())]:
        problem = f"{cells[indices[row]][:30]!r} is not {expected}. Correct the cell, or empty it if it is unknown."
        table.raise_cell_error(row, column, problem)
    return np.array(parsed, np.float64)[indices]


def _encode_categories(table: RawTable, column: int, categories: list[str], is_training: bool) -> NDArray[Any]:
    cells, indices = table.get_cells(column)
    cells = ["" if cell.lower() in MISSING_VALUES else cell for cell in cells]
    matches = match_categories(cells, categories)
    if not is_training and (
        unseen := [repr(c) for c, match in zip(cells, matches, strict=True) if c and match is None]
    ):
        logger.warning(
            f"{table.name}, {table.describe_column(column)}: treating as missing what was rare or absent in "
            f"training: {format_list(unseen)}"
        )
    one_hot = np.vstack([np.eye(len(categories)), np.full(len(categories), np.nan)], dtype=np.float32)
    return one_hot.take(np.array([-1 if match is None else match for match in matches])[indices], axis=0)


def _encode_dates(table: RawTable, column: int, encoding: ColumnEncoding) -> NDArray[np.float64]:
    """The days since 2000, and then the sine and cosine of the position in each cycle."""
    order = _infer_date_order(table, column, encoding.date_order)
    days = _look_up_cells(table, column, [parse_date(cell, order) for cell in table.get_cells(column)[0]], "a date")
    angles = [2 * math.pi * (days % DATE_CYCLES[cycle] / DATE_CYCLES[cycle]) for cycle in encoding.cycles]
    # Rounding makes a constant feature exactly constant.
    return np.column_stack([days, *(function(angle).round(6) for angle in angles for function in (np.sin, np.cos))])


def describe_encodings(table: RawTable, encodings: dict[int, ColumnEncoding]) -> list[str]:
    kinds = {
        "categories": [column for column, encoding in encodings.items() if encoding.categories],
        "dates": [column for column, encoding in encodings.items() if encoding.date_order],
    }
    return [f"{kind} in {table.describe_columns(columns)}" for kind, columns in kinds.items() if columns]
