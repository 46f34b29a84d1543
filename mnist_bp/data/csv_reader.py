"""Reading CSV and other delimited text: RFC 4180, and what pandas, NumPy, R, Excel and Kaggle write."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data.dataset import MAX_INPUTS, MAX_SAMPLES
from mnist_bp.data.header import Layout, detect_layout
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.table import RawTable, TableBuilder, has_decimal_separator
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_list

logger = logging.getLogger(__name__)

DELIMITERS = ("\t", ";", "|", ",")  # the comma is last because it may be a decimal separator
NO_DELIMITER = "\x1f"  # occurs in no line, so each line is one cell
QUOTED_CELL_PATTERN = re.compile(r'(?<![^,;|\t ])"(?:[^"]|"")*+"')
SINGLE_QUOTED_CELL_PATTERN = re.compile(r"(?<![^,;|\s])'[^'\n]*'(?![^,;|\s])")
TOTAL_PATTERN = re.compile(r'[,;|\t "]*((grand )?totals?|sum):?"?[,;|\t]', re.IGNORECASE)
EMPTY_ROW_CHARACTERS = ',;|\t "\xa0'
MAX_RECORD_LENGTH = 96 * MAX_INPUTS
SNIFF_RECORD_COUNT = 50  # enough to detect the layout, even below title lines
CELLS_PER_CHUNK, MIN_CHUNK_ROWS = 2**17, 16
MAX_EXACT_INTEGER = 10**15

Record = tuple[int, str]  # the line number, and the text of one row


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None  # None means any whitespace
    quote: str = '"'

    def split_records(self, texts: list[str]) -> list[list[str]]:
        lines = texts if self.delimiter else [text.replace("\t", " ").strip() for text in texts]
        rows = list(csv.reader(lines, delimiter=self.delimiter or " ", quotechar=self.quote, skipinitialspace=True))
        if len(rows) != len(texts):
            raise csv.Error("a quoted cell is not closed")
        return rows


def read_csv(name: str, stream: IO[bytes], schema: InputSchema | None) -> RawTable:
    records = _read_records(name, stream)
    head = list(islice(records, SNIFF_RECORD_COUNT))
    return parse_records(
        name,
        chain(head, records),
        _detect_dialect([text for _, text in head if text.lstrip(EMPTY_ROW_CHARACTERS)]),
        schema,
    )


def parse_records(name: str, records: Iterator[Record], dialect: Dialect, schema: InputSchema | None) -> RawTable:
    records = _skip_empty_rows(name, records)
    head, line_numbers = list(islice(records, SNIFF_RECORD_COUNT)), []
    try:
        rows = [[cell.strip() for cell in dialect.split_records([text])[0]] for _, text in head]
        layout = detect_layout(name, rows, schema)
        builder = TableBuilder(name, layout.width, dialect.delimiter, schema.decimal_separator if schema else None)
        if schema and schema.identifier in layout.header:  # it must stay as written, even if it is like 1E1 or 1.10
            column = layout.header.index(schema.identifier)
            if not all("".join(row[column : column + 1]).isdigit() for row in rows[layout.first_row :]):
                builder.encode_strings(column, [])
        data = _select_data_records(name, head, records, layout.first_row, schema)
        while chunk := list(islice(data, max(MIN_CHUNK_ROWS, CELLS_PER_CHUNK // layout.width))):
            line_numbers.append(np.array([number for number, _ in chunk], np.int32))
            if (values := _parse_plain_chunk([text for _, text in chunk], dialect, builder)) is not None:
                builder.append_values(values)
            else:
                builder.append_columns(_split_columns(name, chunk, dialect, layout))
    except csv.Error as error:
        raise UserError(f"{name} is not a valid table ({error}). docs/data.md lists the formats.") from error
    return builder.build_table(layout.header, np.concatenate(line_numbers))


def _select_data_records(
    name: str, head: list[Record], rest: Iterator[Record], first_row: int, schema: InputSchema | None
) -> Iterator[Record]:
    """Skip a spreadsheet's row of totals, and the repeated headers of files that were concatenated."""
    repeats = {text for _, text in head[:first_row] if re.search(r"[^\W\deE]", text)}
    records = (record for record in chain(head[first_row:], rest) if record[1] not in repeats)
    last = next(records, head[first_row])
    for record in records:
        yield last
        last = record
    match = TOTAL_PATTERN.match(last[1])
    is_category = match and schema and any(match[1] in (e.categories or ()) for e in schema.encodings.values())
    is_repeated = any(TOTAL_PATTERN.match(record[1]) for record in head if record != last)
    if match and not (is_category or is_repeated or last == head[first_row]):
        logger.info(f"{name}: skipping line {last[0]}, which holds totals")
    else:
        yield last


def _skip_empty_rows(name: str, records: Iterator[Record]) -> Iterator[Record]:
    """Those between other rows are reported, since they could be samples with every value missing."""
    numbers: list[int] = []
    last_number = 0
    for record in records:
        if record[1].lstrip(EMPTY_ROW_CHARACTERS):
            last_number = record[0]
            yield record
        elif last_number:
            numbers.append(record[0])
    if numbers := [number for number in numbers if number < last_number]:
        logger.info(f"{name}: skipping the lines with only empty cells: {format_list(numbers)}")


def _read_records(name: str, stream: IO[bytes]) -> Iterator[Record]:
    """Join the lines of a quoted cell, and skip blank lines."""
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="backslashreplace")
    lines = enumerate(iter(partial(text.readline, MAX_RECORD_LENGTH), ""), 1)
    for number, line in lines:
        if '"' in line and line.count('"') % 2 and re.search(r'(?<![^,;|\t ])"', QUOTED_CELL_PATTERN.sub("_", line)):
            line = _complete_record(name, number, line, lines)
        if "\0" in line:
            raise UserError(f"{name} is not IDX, NumPy or UTF-8 text. Save it with np.savez, or as 'CSV UTF-8'.")
        if len(line) >= MAX_RECORD_LENGTH or number > 2 * MAX_SAMPLES:
            raise UserError(f"{name}, line {number} exceeds the limit of {MAX_SAMPLES:,} x {MAX_INPUTS:,} values.")
        if (line := line.rstrip("\n \x1a")) and not line.startswith("```"):
            yield number, line


def _complete_record(name: str, number: int, first_line: str, lines: Iterator[Record]) -> str:
    record = io.StringIO()
    record.write(first_line)
    for _, line in lines:
        record.write(line)
        if line.count('"') % 2:
            return record.getvalue()
        if record.tell() > MAX_RECORD_LENGTH:
            break
    if "\0" in first_line:
        return first_line
    raise UserError(
        f"{name}, line {number}: a quoted cell is not closed. The file is truncated, or that line is malformed."
    )


def _detect_dialect(head: list[str]) -> Dialect:
    """Only the second half of `head` counts, since the first lines may be titles."""
    content = "\n".join(head)
    is_single_quoted = "'" in content and not re.search("[\"']", SINGLE_QUOTED_CELL_PATTERN.sub("", content))
    quote, pattern = ("'", SINGLE_QUOTED_CELL_PATTERN) if is_single_quoted else ('"', QUOTED_CELL_PATTERN)
    texts = [pattern.sub("_", text) for text in head]
    lines = texts[len(texts) // 2 :]

    def count_consistent_lines(delimiter: str) -> int:
        typical = Counter(line.count(delimiter) for line in lines).most_common(1)[0][0]
        return sum(text.count(delimiter) == typical > 0 for text in texts)

    for delimiter in DELIMITERS:
        if 2 * sum(delimiter in line for line in lines) <= len(lines):
            continue
        has_comma_header = (
            delimiter not in texts[0] and ", " not in texts[0] and texts[0].count(",") == lines[-1].count(",")
        )
        if has_comma_header and count_consistent_lines(",") > count_consistent_lines(delimiter):
            continue  # it is text within the cells of a comma-separated file
        # Some files align their columns with repeated tabs, which would parse as empty cells.
        is_aligned = delimiter == "\t" and len({line.rstrip().count("\t") for line in lines}) > 1
        return Dialect(None if is_aligned and len({len(line.split()) for line in lines}) == 1 else delimiter, quote)
    has_numbers = 2 * sum(bool(re.search(r"(?<!\S)[-+.]?\d[-+.\deE]*(?!\S)", line)) for line in lines) > len(lines)
    is_regular = len({len(line.split()) for line in texts}) == 1 and len(lines[0].split()) > 2
    return Dialect(None if has_numbers or is_regular else NO_DELIMITER, quote)


def _parse_plain_chunk(texts: list[str], dialect: Dialect, builder: TableBuilder) -> NDArray[Any] | None:
    """Return None unless the cells outside the known string columns are all plain numbers.

    It is about twice as fast as splitting the cells in Python, on 30,000 rows of 20 numbers.
    """
    delimiter, joined, separator = dialect.delimiter, "\n".join(texts), "."
    if delimiter != "," and "," in joined and not builder.codes:
        if "." in joined or not has_decimal_separator(joined, ","):
            return None
        texts, separator = [text.replace(",", ".") for text in texts], ","
    may_group_digits = "," in builder.separators.values() or (
        delimiter == ";" and not has_decimal_separator(joined, ".")
    )
    if may_group_digits and "." in joined:
        return None
    if (delimiter and f" {dialect.quote}" in joined) or _has_leading_zero(joined, delimiter):
        return None
    # Integers parse faster. NumPy before 2.3 silently casts floats to an integer dtype, so check first.
    is_integer = separator == "." and not any(character in joined for character in ".eEnN")
    converters: Any = {column: codes.__getitem__ for column, codes in builder.codes.items()} or None
    dtype = np.int64 if is_integer else np.float64
    try:
        if delimiter and texts[0].endswith(delimiter):
            texts = [text.rstrip(delimiter) for text in texts]
        values: NDArray[Any] = np.loadtxt(texts, dtype, None, delimiter, converters, ndmin=2, quotechar=dialect.quote)
    except ValueError:
        return None
    if (
        values.shape != (len(texts), builder.width)
        or not -MAX_EXACT_INTEGER < values.min() <= values.max() < MAX_EXACT_INTEGER
    ):
        return None
    if not is_integer and not builder.separators and (values % 1).any():
        builder.separators[int((values % 1).any(axis=0).argmax())] = separator
    return values


def _has_leading_zero(text: str, delimiter: str | None) -> bool:
    """Whether a cell starts like 007. A regular expression would take longer than the parsing does."""
    characters = np.frombuffer(f"\n{text}\n".encode(errors="replace"), np.uint8)
    starts = np.flatnonzero((characters[1:-1] == ord("0")) & (characters[2:] - ord("0") < 10))
    return bool(np.isin(characters[starts], list(f"\n\t \"'{delimiter or ''}".encode())).any())


def _split_columns(name: str, records: list[Record], dialect: Dialect, layout: Layout) -> list[tuple[str, ...]]:
    rows = dialect.split_records([text for _, text in records])
    for (number, _), cells in zip(records, rows, strict=True):
        if len(cells) != layout.width:
            if len(cells) < layout.min_width or "".join(cells[layout.width :]).strip():
                raise UserError(
                    f"{name}, line {number}: {len(cells)} values, but most rows have {layout.min_width}. "
                    "The file is truncated, or that line is malformed."
                )
            cells[:] = [*cells, ""][: layout.width]
    return list(zip(*rows, strict=True))
