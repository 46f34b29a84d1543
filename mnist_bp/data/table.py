"""The output of every file reader: an array and its column names, not yet interpreted."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data.cells import BOOLEANS, DECIMAL_SEPARATORS, MISSING_VALUES, parse_number
from mnist_bp.data.dataset import check_size
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_list

# A number would lose the leading zero of 007, or the last digits of a long identifier.
CODE_PATTERN = re.compile(r"\n(?:0\d|\d{16})\d*\n")
# The values of a column need float64 if they are this large, or differ by less than this fraction.
MAX_FLOAT32_INTEGER, MIN_FLOAT32_SPREAD = 2**24, 1e-3
MAX_LISTED_COLUMNS = 12
MISSING_CELLS = {spell(text): "nan" for text in MISSING_VALUES for spell in (str.lower, str.upper)} | {"NaN": "nan"}


@dataclass(frozen=True)
class RawTable:
    """A missing number is NaN. The values of a string column are indices into its list of distinct cells."""

    name: str
    values: NDArray[Any]
    header: list[str] = field(default_factory=list)
    string_columns: dict[int, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # the conversions that were needed to form one array
    line_numbers: NDArray[Any] | None = None  # of each row, in a text file
    decimal_separator: str | None = None  # None if no cell had one

    @classmethod
    def from_array(cls, name: str, array_like: Any) -> "RawTable":
        """Accept an array, nested lists or a DataFrame."""
        header = list(map(str, getattr(array_like, "columns", [])))
        if hasattr(array_like, "iloc") and len({dtype.kind for dtype in array_like.dtypes} if header else ()) > 1:
            return cls.from_columns(name, header, [column for _, column in array_like.items()])
        if name == "x" and not header and hasattr(array_like, "iloc") and array_like.index.inferred_type == "string":
            return cls.from_columns(name, list(array_like.index), [[cell] for cell in array_like])  # one row
        try:
            values = np.asarray(array_like)
        except ValueError as error:
            raise UserError(f"{name}: the rows are not all of one size. Pass a rectangular array.") from error
        if values.dtype.names and values.ndim == 1:
            return cls.from_columns(name, list(values.dtype.names), [values[key] for key in values.dtype.names])
        if values.dtype.kind in "OUSMm" and values.ndim == 2 and values.size:
            return cls.from_columns(name, header, list(values.T))
        return cls(name, values, header)

    @classmethod
    def from_columns(cls, name: str, header: list[str], columns: Sequence[Any]) -> "RawTable":
        builder = TableBuilder(name, len(columns))
        builder.append_columns(list(map(_convert_column, columns)))
        return builder.build_table(header)

    def select_columns(self, columns: list[int]) -> "RawTable":
        """The values are a view if `columns` is contiguous, to avoid a copy."""
        is_contiguous = bool(columns) and columns == list(range(columns[0], columns[0] + len(columns)))
        values = self.values[:, columns[0] : columns[-1] + 1] if is_contiguous else self.values.take(columns, axis=1)
        strings = {new: self.string_columns[old] for new, old in enumerate(columns) if old in self.string_columns}
        header = [self.header[column] for column in columns] if self.header else []
        return replace(self, values=values, header=header, string_columns=strings)

    def get_column(self, column: int) -> NDArray[Any]:
        values, cells = self.values[:, column], self.string_columns.get(column)
        return np.array(cells, object)[values.astype(np.intp)] if cells else values

    def get_cells(self, column: int) -> tuple[list[str], NDArray[np.intp]]:
        """Return a column's distinct cells as text, and each row's index into them."""
        if column in self.string_columns:
            return self.string_columns[column], self.values[:, column].astype(np.intp)
        numbers, indices = np.unique(self.values[:, column], return_inverse=True)
        return list(map(format_cell, numbers)), indices

    def get_column_name(self, column: int) -> str:
        return self.header[column] if self.header else ""

    def describe_column(self, column: int) -> str:
        if name := self.get_column_name(column):
            return f"column {name!r}"
        return {0: "the first column", self.values.shape[1] - 1: "the last column"}.get(column, f"column {column + 1}")

    def describe_columns(self, columns: list[int]) -> str:
        if len(columns) == 1:
            return self.describe_column(columns[0])
        names = [repr(name) if (name := self.get_column_name(column)) else column + 1 for column in columns]
        return f"columns ({format_list(names, MAX_LISTED_COLUMNS)})"

    def describe_row(self, row: int) -> str:
        return f"row {row + 1}" if self.line_numbers is None else f"line {self.line_numbers[row]}"

    def is_numeric(self, columns: Iterable[int]) -> bool:
        """A boolean column counts, since TableBuilder gives it the indices 0 and 1."""
        return all(is_boolean(self.string_columns[column]) for column in self.string_columns.keys() & columns)

    def raise_cell_error(self, row: int, column: int, problem: str) -> NoReturn:
        name = f" ({self.header[column]})" if self.get_column_name(column) else ""
        raise UserError(f"{self.name}, {self.describe_row(row)}, column {column + 1}{name}: {problem}")


class RawSplit(NamedTuple):
    inputs: RawTable
    labels: RawTable | None = None  # None unless they are stored separately from the inputs
    origin: str = "file"  # or "array", "image files", "MATLAB", "EMNIST", or "like EMNIST" for a similar name


def _convert_column(column: Any) -> NDArray[Any] | list[str]:
    """Return numbers if float64 holds them exactly, and otherwise cells."""
    values = np.asarray(column)
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s"))
    is_exact = values.dtype.kind in "ui" and np.abs(values).max(initial=0) < 2**53
    return values if is_exact or values.dtype.kind == "f" else list(map(format_cell, values))


def is_boolean(cells: list[str]) -> bool:
    return [BOOLEANS.get(cell.lower()) for cell in cells] == [0, 1]


def format_cell(value: object) -> str:
    """Return a value as a CSV file would hold it."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else np.format_float_positional(value, trim="-")
    if isinstance(value, timedelta):
        return format_cell(value.total_seconds())
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or (text := str(value)) == "NaT" else text


class TableBuilder:
    """Appends chunks of rows to one numeric array, in the smallest dtype that holds them."""

    def __init__(self, name: str, width: int, delimiter: str | None = ",", known_separator: str | None = None) -> None:
        """The last two arguments decide 1,234 if no other cell does. `known_separator` is the training file's."""
        self.name, self.width, self.delimiter, self.known_separator = name, width, delimiter, known_separator
        self.buffer = bytearray()  # grows in place; concatenating chunks would need twice the memory
        self.dtype: np.dtype[Any] = np.dtype(np.uint8)
        self.codes: dict[int, defaultdict[str, int]] = {}  # for each string column, the index of each cell
        self.separators: dict[int, str] = {}  # the decimal separator of each column that has shown one

    def append_values(self, values: NDArray[Any]) -> None:
        values = _reduce_precision(values)
        dtype = np.result_type(self.dtype, values)
        check_size(self.name, (len(self._view_buffer()) + len(values), self.width), dtype.itemsize)
        if dtype != self.dtype:
            self.buffer, self.dtype = bytearray(self._view_buffer().astype(dtype).data), dtype
        self.buffer += np.ascontiguousarray(values, dtype).data

    def append_columns(self, columns: Sequence[Any]) -> None:
        """Each column is an array of numbers, or a sequence of cells."""
        values, ambiguous = np.empty((len(columns[0]), self.width), order="F"), {}
        for column, cells in enumerate(columns):
            readings = {"": cells} if isinstance(cells, np.ndarray) else self._parse_numbers(column, cells)
            if len(readings) > 1:
                ambiguous[column] = readings
            elif readings:
                ((separator, values[:, column]),) = readings.items()
                self.separators |= {column: separator} if separator else {}
            else:
                values[:, column] = self.encode_strings(column, cells)
        for column, readings in ambiguous.items():
            if resolved := self._resolve_separator(column, columns[column]):
                values[:, column], self.separators[column] = readings[resolved], resolved
            else:
                values[:, column] = self.encode_strings(column, columns[column])
        self.append_values(values)

    def build_table(self, header: list[str], line_numbers: NDArray[Any] | None = None) -> RawTable:
        values, string_columns = self._view_buffer(), {}
        for column, codes in self.codes.items():
            stripped = [cell.strip() for cell in codes]
            cells = list(dict.fromkeys(stripped))
            string_columns[column] = cells = cells[::-1] if is_boolean(cells[::-1]) else cells
            if cells != stripped:
                indices = {cell: index for index, cell in enumerate(cells)}
                values[:, column] = np.array([indices[cell] for cell in stripped])[values[:, column].astype(np.intp)]
        return RawTable(self.name, values, header, string_columns, [], line_numbers, self._get_common_separator())

    def _view_buffer(self) -> NDArray[Any]:
        return np.frombuffer(self.buffer, self.dtype).reshape(-1, self.width)

    def _parse_numbers(self, column: int, cells: Sequence[str]) -> dict[str, Any]:
        """Return the numbers for each decimal separator that fits all the cells. The key is "" if none occurs."""
        if column in self.codes or CODE_PATTERN.search(text := "\n".join(["", *cells, ""])) or "_" in text:
            return {}
        with suppress(ValueError):
            numbers = np.fromiter(map(float, map(MISSING_CELLS.get, cells, cells)), np.float64, len(cells))
            if "." not in text:
                return {"": numbers}
            if self.delimiter != ";" or has_decimal_separator(text, "."):
                return {".": numbers}
        readings = {}
        for separator in DECIMAL_SEPARATORS:
            parsed: dict[str, float] = {}
            for cell in set(cells):
                number = math.nan if cell.strip().lower() in MISSING_VALUES else parse_number(cell.strip(), separator)
                if number is None:
                    break
                parsed[cell] = number
            else:
                readings[separator if "." in text or "," in text else ""] = list(map(parsed.get, cells))
        return readings

    def _resolve_separator(self, column: int, cells: Sequence[str]) -> str | None:
        """Decide a column in which every separator precedes exactly three digits. None if nothing decides it."""
        mark, other = (",", ".") if any("," in cell for cell in cells) else (".", ",")
        if separator := self.separators.get(column) or self._get_common_separator() or self.known_separator:
            return separator
        # If the mark were a decimal separator, numbers would have three decimals or none, but never one or two.
        integer_count = sum(cell.strip(" -").isdigit() for cell in cells)
        if min(integer_count, len(set(cells)) - integer_count) >= 5 or (mark == "," == self.delimiter):
            return other
        return mark if self.delimiter == ";" or mark == "." else None

    def _get_common_separator(self) -> str | None:
        separators = set(self.separators.values())
        return separators.pop() if len(separators) == 1 else None

    def encode_strings(self, column: int, cells: Sequence[str]) -> list[int]:
        if column not in self.codes:
            codes = self.codes.setdefault(column, defaultdict(count().__next__))
            # The numbers in this column's earlier rows become cells too.
            numbers, inverse = np.unique(self._view_buffer()[:, column], return_inverse=True)
            self._view_buffer()[:, column] = np.array([codes[format_cell(number)] for number in numbers])[inverse]
        return list(map(self.codes[column].__getitem__, cells))


def has_decimal_separator(text: str, mark: str) -> bool:
    """Whether `mark` occurs between digits where a thousands separator cannot."""
    return re.search(rf"[{mark}](?:(?<=\d.)(?:\d\d?(?![\d.,])|\d{{4}})|(?<=\b0.)(?<![.,]0.)\d)", text) is not None


def _reduce_precision(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        if (
            0 <= values.min(initial=0) <= values.max(initial=0) < 256
            and ((small := values.astype(np.uint8)) == values).all()
        ):
            return small
        single, by_column = values.astype(np.float32), np.asfortranarray(values, np.float64)
        low, high = np.fmin.reduce(by_column), np.fmax.reduce(by_column)
        magnitude = np.maximum(-low, high)
        at_risk = by_column[:, (magnitude >= MAX_FLOAT32_INTEGER) | (high - low < MIN_FLOAT32_SPREAD * magnitude)]
        return single if np.array_equal(at_risk.astype(np.float32), at_risk, equal_nan=True) else by_column
