"""Excel, Parquet and MATLAB files, each read by a library of the `tables` extra."""

import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import IO

import numpy as np

from mnist_bp.data.csv_reader import Dialect, parse_records
from mnist_bp.data.dataset import check_size
from mnist_bp.data.files import FileEntry
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.table import RawTable, format_cell
from mnist_bp.errors import UserError, require_extra


@contextmanager
def _convert_library_errors(name: str, format_name: str) -> Iterator[None]:
    """These libraries raise many exception types for a corrupt file, and warn about features that hold no data."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{name} is not a valid {format_name} file ({error}). Save it again.") from error


def read_excel(name: str, stream: IO[bytes], schema: InputSchema | None) -> RawTable:
    """The first visible sheet is read as a CSV file is, since it may have the same titles and empty rows."""
    with require_extra("tables", "openpyxl"):
        import openpyxl
    with _convert_library_errors(name, "Excel"):
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet, *others = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        writer = csv.writer(SimpleNamespace(write=str), lineterminator="\r\n")  # writerow returns what `write` does
        rows = enumerate(([*map(format_cell, row)] for row in sheet.iter_rows(values_only=True)), 1)
        records = ((number, writer.writerow(cells)[:-2]) for number, cells in rows if cells)
        table = parse_records(name, records, Dialect(","), schema)
    return replace(table, notes=[f"from the first sheet, {sheet.title!r}"] * bool(others))


def read_parquet(name: str, stream: IO[bytes]) -> RawTable:
    with require_extra("tables", "pyarrow"):
        import pyarrow.parquet
        import pyarrow.types
    with _convert_library_errors(name, "Parquet"):
        file = pyarrow.parquet.ParquetFile(stream)
        check_size(name, (file.metadata.num_rows, file.metadata.num_columns), 4)
        for field in file.schema_arrow:
            if pyarrow.types.is_nested(field.type):
                raise UserError(
                    f"{name}: column {field.name!r} holds {field.type}. Give each value a column of its own."
                )
        table = file.read()
        is_numeric = [pyarrow.types.is_integer(kind) or pyarrow.types.is_floating(kind) for kind in table.schema.types]
        pairs = zip(table.columns, is_numeric, strict=True)
        columns = [column.to_numpy() if numeric else np.array(column.to_pylist(), object) for column, numeric in pairs]
        return RawTable.from_columns(name, table.column_names, columns)


def list_matlab_variables(entry: FileEntry, prefix: tuple[str, ...]) -> list[FileEntry]:
    """Present each numeric or text matrix as a member of an .npz would be."""
    with require_extra("tables", "scipy"):
        import scipy.io
    members = []
    with entry.open() as stream, _convert_library_errors(entry.name, "MATLAB"):
        for _, shape, _ in scipy.io.whosmat(stream):
            check_size(entry.name, tuple(sorted(shape, reverse=True)), 1)
        for key, values in scipy.io.loadmat(stream).items():
            if isinstance(values, np.ndarray) and values.dtype.kind in "buifU" and values.size > 1:
                np.save(content := io.BytesIO(), values)
                open_member = partial(io.BytesIO, content.getvalue())
                members.append(FileEntry(f"{entry.name} ({key})", (*prefix, f"{key}.npy"), open_member))
    if not members:
        raise UserError(f"{entry.name} has no numeric matrix. Save the inputs as X and the labels as y.")
    return members
