"""Finding a table's header and first data row, below any title lines."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mnist_bp.data.cells import PLACEHOLDERS, is_number, parse_number
from mnist_bp.data.labels import LABEL_NAMES
from mnist_bp.data.schema import InputSchema
from mnist_bp.errors import UserError

MAX_NARROW_WIDTH = 100  # a wider table's empty last columns are dropped at once, so that its pixels stay bytes
MAX_SNIFFED_COLUMNS = 200
MIN_COMPARED_ROWS = 5

Row = list[str]


class Layout(NamedTuple):
    header: Row  # empty if there is none
    first_row: int
    width: int
    min_width: int  # a row with fewer cells is truncated


def detect_layout(name: str, rows: list[Row], schema: InputSchema | None) -> Layout:
    """`rows` are the first rows of a file. `schema` is the training set's, which helps with a file of few rows."""
    if not rows:
        raise UserError(f"{name} has no rows. Expected a table with one sample per row.")
    width = max(Counter(map(len, rows[len(rows) // 2 :])).items(), key=lambda pair: pair[::-1])[0]
    data_rows = [cells for cells in rows[len(rows) // 2 :] if len(cells) == width]
    filled_width = max(map(_count_filled, data_rows))
    sniffed = [n for n in range(width) if min(n, width - 1 - n) < MAX_SNIFFED_COLUMNS // 2]
    numeric_columns = [n for n in sniffed if _is_numeric([row[n] for row in data_rows])]
    header: Row = []
    for index, cells in enumerate(rows):
        below = [row for row in rows[index + 1 :] if len(row) == width and row != cells]
        if header:
            if len(cells) < min(width, filled_width) // 2 or _is_unit_row(cells, below, numeric_columns, schema):
                continue
        elif _is_title(cells, below, filled_width, numeric_columns, schema):
            continue
        elif _is_header(cells, below, numeric_columns, schema):
            header = [cells[0].lstrip("#% ") or cells[0] * (len(cells) == width), *cells[1:]]
            header = header[len(cells) > width and not header[0] and bool(cells[0]) :]
            continue
        if not header:
            width = width if width <= MAX_NARROW_WIDTH else filled_width
            return Layout([], index, width, width)
        return _align_header(name, header, rows[index:], index, width, filled_width)
    raise UserError(f"{name} has no rows of data. Expected a table with one sample per row.")


def _align_header(name: str, header: Row, rows: list[Row], first_row: int, width: int, filled_width: int) -> Layout:
    header = header[: max(_count_filled(header), filled_width)]
    if filled_width <= len(header) <= width + 1:
        return Layout(header, first_row, len(header), min(width, len(header)))
    row_names = [cells[0] for cells in rows]
    is_index = all(map(str.isdigit, row_names)) or not any(map(is_number, row_names))
    if len(header) == filled_width - 1 and is_index and len(set(row_names)) == len(rows):
        return Layout(["", *header], first_row, filled_width, filled_width)  # R writes no name for its row names
    raise UserError(f"{name}: the header has {len(header)} columns but the rows have {width}. Make them match.")


def _count_filled(cells: Row) -> int:
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _is_numeric(cells: Row) -> bool:
    present = [cell for cell in cells if cell.lower() not in PLACEHOLDERS]
    return bool(present) and 2 * sum(map(is_number, present)) >= len(present)


def _list_names(cells: Row, columns: list[int]) -> Row:
    """Return the cells in `columns` that are neither numbers nor missing."""
    candidates = (cells[n] for n in columns if n < len(cells))
    return [cell for cell in candidates if cell.lower() not in PLACEHOLDERS and not is_number(cell)]


def _has_categories(cells: Row, below: list[Row], schema: InputSchema | None) -> bool:
    """Whether half of the row's words are known as values: from the training set, or from their own columns."""
    known = {text for encoding in schema.encodings.values() for text in encoding.categories or ()} if schema else set()
    words = [n for n, cell in enumerate(cells[:MAX_SNIFFED_COLUMNS]) if _list_names([cell], [0])]
    known_count = sum(cells[n] in known or any(row[n : n + 1] == [cells[n]] for row in below) for n in words)
    return 2 * known_count >= len(words) > 0


def _is_title(cells: Row, below: list[Row], width: int, numeric_columns: list[int], schema: InputSchema | None) -> bool:
    """A spreadsheet pads a title with empty cells, so it must be told from a row with missing values."""
    filled = cells[: _count_filled(cells)]
    if 3 * abs(len(filled) - width) <= width or (len(filled) > 2 and all(map(is_number, filled))) or not below:
        return False
    if len(cells) != len(below[0]):
        return not (len(filled) == len(below[0]) + 1 > 2)
    if len(filled) > width:
        return False
    has_header = any(
        _is_header(row, below[n + 1 :], numeric_columns, schema) for n, row in enumerate(below[:5]) if below[n + 1 :]
    )
    return has_header or bool(_list_names(cells, numeric_columns))


def _is_unit_row(cells: Row, below: list[Row], numeric_columns: list[int], schema: InputSchema | None) -> bool:
    has_only_names = _list_names(cells, numeric_columns) and not any(map(is_number, cells))
    return bool(below and has_only_names) and not _has_categories(cells, below, schema)


def _is_header(cells: Row, below: list[Row], numeric_columns: list[int], schema: InputSchema | None) -> bool:
    known_names = set(map(str.lower, filter(None, schema.columns))) if schema else set()
    is_numbered = {"0", "1"} & known_names  # such names occur as values too
    if known_names and not is_numbered and known_names <= {cell.lower().lstrip("#% ") for cell in cells}:
        return True
    names, numbers = _list_names(cells, numeric_columns), list(filter(is_number, cells))
    if (
        names
        and 2 * len(names) >= len(numeric_columns)
        and (len(names) > 2 or not _has_categories(cells, below, schema))
    ):
        return True
    if not LABEL_NAMES.isdisjoint(map(str.lower, names)) or _is_numbered_header(cells, numbers, below):
        return True
    if _has_categories(cells, below, schema) or (not below and (schema or len(cells) == 1)):
        return False
    if not numbers:
        filled = list(filter(None, cells))
        return len(set(filled)) == len(filled) >= len(cells) - 1
    # A row of numbers is dropped only from the training file, where there are enough rows to compare it with.
    if schema or len(below) < MIN_COMPARED_ROWS:
        return False
    has_row_names = not cells[0] and len({row[0] for row in below if row[0].isdigit()}) == len(below)
    return has_row_names or _is_numeric_header(cells, below, numeric_columns)


def _is_numbered_header(cells: Row, numbers: Row, below: list[Row]) -> bool:
    """pandas numbers unnamed columns. In a narrow table of integers, though, 0,1,2 may be data."""
    is_consecutive = any(numbers == [str(n) for n in range(base, base + len(numbers))] for base in (0, 1))
    if not (numbers and below and is_consecutive):
        return False
    return (
        len(numbers) > 5
        or (len(numbers) > 1 and "." in "".join(below[-1]))
        or (not cells[0] and all(row[0] for row in below) and numbers[0] == "0")
    )


def _is_numeric_header(cells: Row, below: list[Row], numeric_columns: list[int]) -> bool:
    """Years or wavelengths as names: they are in order, and unlike the values below them."""
    columns = [n for n in numeric_columns if n < len(cells) and parse_number(cells[n]) is not None]
    has_word = len(columns) < min(len(cells), MAX_SNIFFED_COLUMNS)
    if len(columns) < 3 - has_word:
        return False
    first, *others = np.array([[parse_number(row[n]) for n in columns] for row in [cells, *below]], float)
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    is_outside = (first < 2 * low - high) | (first > 2 * high - low)
    is_consecutive = len(columns) > 2 and (np.diff(first) == 1).all() and not (np.diff(others) == 1).all(axis=1).any()
    is_ordered = len(set(np.sign(np.diff(first)))) == 1 and first[0] != first[1]
    return bool((is_ordered and is_outside.mean() > 0.7) or (is_consecutive and 1900 < first[0] < 2100))
