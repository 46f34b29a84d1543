"""Detecting a table's label columns, and parsing labels as integers or strings."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data.categories import normalize_text
from mnist_bp.data.cells import MISSING_VALUES, PLACEHOLDERS, is_number
from mnist_bp.data.dataset import MAX_CLASSES, Labels, ReadOptions, subsample_rows
from mnist_bp.data.pixel_schema import are_flattened_images
from mnist_bp.data.splitting import MIN_UNIQUE_ROWS
from mnist_bp.data.table import RawTable, format_cell
from mnist_bp.errors import UsageError, UserError
from mnist_bp.utils.text import format_list

MAX_INTEGER_LABEL = 2**24  # float32 represents every integer up to this exactly
MAX_LABEL_LENGTH = 200
LABEL_NAMES = {"label", "labels", "class", "classes", "target", "targets"}
# Input columns have these names too, so they count only if the column's values are valid labels.
LIKELY_NAMES = {
    *("y", "digit", "category", "species", "variety", "outcome", "diagnosis", "output", "result", "survived"),
    *("churn", "exited", "attrition"),
}
MAX_TYPICAL_CLASSES = 10
REGRESSION_HINT = (
    "A continuous target is a regression problem, and mnist-bp only classifies. Bin the values into classes, or "
    "choose another column with --label."
)


def parse_labels(name: str, values: NDArray[Any], options: ReadOptions, titles: list[str] | None = None) -> Labels:
    """Accept a row or a column of numbers or strings, or one-hot rows whose columns may have `titles`."""
    is_legacy = options.schema is not None and options.schema.is_legacy
    if values.ndim == 2 and is_one_hot(values):
        is_numbered = not titles or (is_legacy and all(re.search(r"\d$", title) for title in titles))
        values = values.argmax(axis=1) if is_numbered else np.array(titles)[values.argmax(axis=1)]
    elif values.ndim == 2 and 1 in values.shape:
        values = values.ravel()
    if values.ndim != 1 or values.dtype.kind not in "buifUSO" or not len(values):
        raise UserError(
            f"{name}: expected one label or one-hot row per sample, but found {values.dtype} values of shape "
            f"{values.shape}. Check that inputs and labels are not swapped."
        )
    if values.dtype.kind in "USO":
        values = _parse_string_labels(name, values, is_legacy)
        if values.dtype.kind == "U":
            return values
    numbers = values.astype(np.float64)
    for row in np.flatnonzero(~(np.abs(numbers) < MAX_INTEGER_LABEL) | (numbers != np.rint(numbers)))[:1]:
        if math.isnan(numbers[row]):
            raise UserError(f"{name}: label {row + 1} is missing. Correct it, or delete the row.")
        raise UserError(
            f"{name}: label {row + 1} is {numbers[row]:g}, but class labels are strings, or integers of magnitude "
            f"below {MAX_INTEGER_LABEL:,}. {REGRESSION_HINT}"
        )
    return numbers.astype(np.int64)


def parse_label_columns(table: RawTable, columns: list[int], options: ReadOptions) -> Labels:
    if len(columns) == 1:
        return parse_labels(table.name, table.get_column(columns[0]), options)
    titles = list(map(table.get_column_name, columns))
    # Titles such as 784, 785, … only count the columns, and y0 to y9 stand for the digits.
    is_counted = any(titles == [str(column + base) for column in columns] for base in (0, 1) if columns[0] or not base)
    are_digits = titles == [f"{titles[0][:-1]}{digit}" for digit in range(10)]
    has_names = all(titles) and not is_counted and not are_digits
    return parse_labels(table.name, table.values[:, columns], options, titles if has_names else None)


def is_one_hot(values: NDArray[Any]) -> bool:
    if values.dtype.kind not in "buif" or values.shape[1] < 2:
        return False
    return np.count_nonzero(values) == len(values) and bool(((values == 1).sum(axis=1) == 1).all())


def _parse_string_labels(name: str, values: NDArray[Any], is_legacy: bool) -> NDArray[Any]:
    """Plain numbers become numbers: OpenML's labels are "0" to "9", and directory names are always strings."""
    codes: dict[Any, int] = {}
    inverse = np.array([codes.setdefault(value, len(codes)) for value in values.tolist()])
    texts = [format_cell(value).strip() for value in codes]
    for code, text in enumerate(texts):
        is_missing = text.lower() in MISSING_VALUES and text not in ("na", "?")
        if is_missing or len(text) > MAX_LABEL_LENGTH:
            problem = "is missing" if is_missing else f"exceeds {MAX_LABEL_LENGTH} characters"
            raise UserError(f"{name}: label {(inverse == code).argmax() + 1} {problem}. Correct it, or delete the row.")
    pattern = r"[-+]?\d+(\.\d*)?" if is_legacy else r"[-+]?(0|[1-9]\d*)(\.\d*)?"
    if all(re.fullmatch(pattern, text, re.ASCII) for text in texts):
        return np.array(list(map(float, texts))).take(inverse)
    if is_legacy:  # each class takes its most frequent spelling
        spellings = {normalize_text(texts[code]): texts[code] for code in np.bincount(inverse).argsort(kind="stable")}
        texts = [spellings[normalize_text(text)] for text in texts]
    return np.array(texts).take(inverse)


def check_discrete(name: str, labels: Labels) -> None:
    """Refuse a measurement that was rounded to integers. Unlike classes, its values repeat seldom and unevenly."""
    counts = np.array(list(Counter(labels.tolist()).values())) if labels.dtype.kind == "i" else np.empty(0)
    if len(counts) <= 2 * MAX_TYPICAL_CLASSES or (1 < counts.min() >= counts.max() - 1):
        return
    is_sparse = len(counts) > 5 * MAX_TYPICAL_CLASSES and np.ptp(labels) > 1.1 * len(counts)
    if (counts == 1).mean() > (0.05 if is_sparse else 0.3):
        raise UserError(
            f"{name}: the {len(labels):,} labels have {len(counts):,} distinct values, from {labels.min()} to "
            f"{labels.max()}. {REGRESSION_HINT} If these are classes, write them as text, such as c{labels[0]}."
        )


def resolve_column(table: RawTable, label: str) -> int | None:
    """Return the index of the column that `label`, a value of --label, refers to."""
    width = table.values.shape[1]
    for names, key in ((table.header, label), ([name.lower() for name in table.header], label.lower())):
        if key in names:
            return names.index(key)
    number = {"first": 1, "last": width}.get(label.lower()) or (int(label) if label.isdecimal() else 0)
    return number - 1 if 1 <= number <= width else None


def require_column(table: RawTable, name: str, option: str) -> int:
    if (column := resolve_column(table, name)) is None:
        choices = format_list(table.header) if table.header else f"a number from 1 to {table.values.shape[1]}"
        raise UsageError(f"{table.name} has no column {name!r}. Set {option} to one of these: {choices}.")
    return column


def filter_by_name(table: RawTable, columns: list[int], names: set[str]) -> list[int]:
    return [column for column in columns if table.get_column_name(column).lower() in names]


def find_label_columns(
    table: RawTable, columns: list[int], label: str | None, hint: str | None = None, input_size: int | None = None
) -> list[int]:
    """Return the label columns among `columns`: none, one, or a one-hot block.

    `label` is --label. `hint` and `input_size` come from a model: its label column, and its number of inputs.
    """
    if input_size and len(columns) <= input_size:
        return []
    blocks = list(filter(None, (_find_one_hot_block(table, order, input_size) for order in (columns[::-1], columns))))
    if label:
        column = require_column(table, label, "--label")
    elif named := filter_by_name(table, columns, LABEL_NAMES):
        # A passenger's class is an input, so such a column among words does not outrank a likely name at either end.
        is_inner = not hint and named[0] in columns[1:-1] and not table.is_numeric(columns)
        column = _require_unique(
            table, named + filter_by_name(table, [columns[0], columns[-1]], LIKELY_NAMES) * is_inner
        )
    elif not input_size and are_pixel_columns(table, columns):
        return []
    else:
        column = _infer_label_column(table, columns, blocks, hint, input_size)
    return next((sorted(block) for block in blocks if column in block), [column])


def _infer_label_column(
    table: RawTable, columns: list[int], blocks: list[list[int]], hint: str | None, input_size: int | None
) -> int:
    if not columns:
        return _require_unique(table, [])
    first, last = columns[0], columns[-1]
    for block in blocks:
        remaining = sorted(set(columns) - set(block))
        if len(remaining) == input_size or are_pixel_columns(table, remaining):
            return block[0]
    if (column := _find_label_next_to_pixels(table, columns)) is not None:
        return column
    if hint and (column := resolve_column(table, hint)) is not None and column in columns:
        return column

    categorical = {column for column in columns if _is_categorical(table, column)}
    candidates = [column for column in dict.fromkeys([last, first]) if _count_classes(table, column)]
    if _count_classes(table, last) != 2 and last not in categorical:  # otherwise the words further in are inputs
        candidates = [c for c in dict.fromkeys([*sorted(categorical), *candidates]) if _count_classes(table, c)]
    coordinates = {"y"} if "x" in map(str.lower, table.header) and table.header[last].lower() != "y" else set()
    named = [c for c in filter_by_name(table, columns, LIKELY_NAMES - coordinates) if _count_classes(table, c)]
    if len(named) == 1 and (named == [last] or last not in candidates or table.header[named[0]].lower() != "category"):
        return named[0]
    if last in categorical and last in candidates and (table.header or first not in categorical or first == last):
        return last
    # A column with the same values as its neighbor belongs to a series of inputs, unless it is one-hot.
    one_hot = {column for block in blocks for column in block}
    neighbors = {first: columns[min(1, len(columns) - 1)], last: columns[max(-2, -len(columns))]}
    distinct = [
        c for c in candidates if c in categorical or c in one_hot or not _values_overlap(table, c, neighbors[c])
    ]
    candidates = distinct or candidates
    if candidates == [last, first] and first not in one_hot:
        is_truth_table = not distinct and len(np.unique(subsample_rows(table.values), axis=0)) < MIN_UNIQUE_ROWS
        if is_truth_table or _count_classes(table, last) <= MAX_TYPICAL_CLASSES < _count_classes(table, first):
            return last
    return _require_unique(table, candidates)


def _require_unique(table: RawTable, candidates: list[int]) -> int:
    """Return the only candidate for the label column, or raise a UserError that asks for --label."""
    if len(candidates) == 1:
        return candidates[0]
    detail = f" It could be {' or '.join(map(table.describe_column, candidates[:3]))}." if candidates else ""
    if not candidates and len(table.values) >= MIN_UNIQUE_ROWS and table.values.shape[1] > 1:
        detail = " Neither end has discrete values, and a continuous target would be a regression problem."
    raise UserError(
        f"{table.name}: cannot infer which of its {table.values.shape[1]:,} columns is the label.{detail} Set --label "
        "to a column name, a 1-based column number, first or last. For one-hot labels, specify any of their columns."
    )


def are_pixel_columns(table: RawTable, columns: list[int]) -> bool:
    """Names rule out pixels, unless they differ only in a number."""
    patterns = {re.sub(r"\d+", "#", table.get_column_name(column).lower()) for column in columns}
    if (
        len(patterns) != 1
        or math.isqrt(len(columns)) ** 2 != len(columns)
        or any(_is_categorical(table, c) for c in columns)
    ):
        return False
    if (pattern := patterns.pop()).startswith("pix"):
        return True
    rows = np.nan_to_num(subsample_rows(table.values)[:, columns])
    return are_flattened_images(rows, is_named=pattern.strip("#x") != "")


def _find_label_next_to_pixels(table: RawTable, columns: list[int]) -> int | None:
    """A corner pixel nearly always has the background value. A label does not."""
    splits = (columns[0], columns[1:]), (columns[-1], columns[:-1])
    ends = [end for end, remaining in splits if are_pixel_columns(table, remaining)]
    if len(ends) < 2:
        return None if table.is_numeric(ends) else ends[0]
    rows = subsample_rows(table.values)
    values, counts = np.unique(rows[:100, columns], return_counts=True)
    first_count, last_count = (rows[:, ends] != values[counts.argmax()]).sum(axis=0)
    return ends[0] if first_count > 4 * last_count else ends[1] if last_count > 4 * first_count else None


def _find_one_hot_block(table: RawTable, columns: list[int], input_size: int | None) -> list[int]:
    """Return the shortest one-hot prefix of `columns`, or a longer one if the last classes have no samples."""
    rows, width = subsample_rows(table.values)[:, columns[:MAX_CLASSES]], len(columns)
    has_one_nonzero = (np.cumsum(rows != 0, axis=1) == 1).all(axis=0)
    lengths = [int(n) + 1 for n in np.flatnonzero(has_one_nonzero) if n + 1 < width]
    preferred = [n for n in lengths if width - n == (input_size or math.isqrt(width - n) ** 2)]
    for length in (preferred if input_size or width > 50 else []) + lengths[:3]:
        if table.is_numeric(columns[:length]) and is_one_hot(table.values[:, columns[:length]]):
            return columns[:length]
    return []


def _is_categorical(table: RawTable, column: int) -> bool:
    """Whether the column contains strings, rather than numbers with a few missing or mistyped cells."""
    if column not in table.string_columns:
        return False
    cells = Counter(table.string_columns[column][int(index)] for index in subsample_rows(table.values[:, column]))
    word_count = sum(count for cell, count in cells.items() if cell.lower() not in PLACEHOLDERS and not is_number(cell))
    return word_count > 0.2 * cells.total()


def _get_unique_values(table: RawTable, column: int) -> NDArray[Any]:
    values = subsample_rows(table.values[:, column], 100_000)
    return np.unique(values[~np.isnan(values)])


def _count_classes(table: RawTable, column: int) -> int:
    """Return 0 if the column cannot be the label: it is constant, or has non-integer or too many values."""
    values, row_count = _get_unique_values(table, column), len(table.values)
    max_classes = min(MAX_CLASSES, row_count if row_count < MIN_UNIQUE_ROWS else row_count // 3)
    return len(values) if 2 <= len(values) <= max_classes and (values == np.rint(values)).all() else 0


def _values_overlap(table: RawTable, column: int, other: int) -> bool:
    first, second = _get_unique_values(table, column), _get_unique_values(table, other)
    return other not in table.string_columns and len(np.intersect1d(first, second)) >= 0.75 * max(
        len(first), len(second)
    )
