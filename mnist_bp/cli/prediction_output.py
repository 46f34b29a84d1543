"""Writing predictions as a table, as JSON and as CSV. The rows of a data file are formatted a chunk at a time."""

import csv
import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any

import click
import numpy as np

from mnist_bp.cli.output import create_row_template, get_name_width
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.errors import UserError
from mnist_bp.inference import Prediction, RowPredictions
from mnist_bp.utils.files import atomic_write, check_replaceable
from mnist_bp.utils.text import escape_text, truncate_text

Results = Sequence[Prediction | RowPredictions]
Columns = Iterable[Iterable[Any]]

OUTPUT_KEYS = ("label", "name", "confidence", "runner_up", "runner_up_confidence", "unsure")
FORMULA_PREFIXES = tuple("-+=@\t\r")  # a spreadsheet would evaluate such text
PERCENTAGES = np.array([f"{thousandths / 10:.1f}%" for thousandths in range(1001)], object)


def _take(items: Iterable[Any], indices: Any) -> list[Any]:
    return list(np.array(list(items), object)[indices].tolist())


def _count_rows(results: Results) -> int:
    return sum(1 if isinstance(result, Prediction) else len(result) for result in results)


def _get_identifier_name(results: Results) -> str | None:
    """Return None unless every result has identifiers."""
    names = [result.identifier_name if isinstance(result, RowPredictions) else None for result in results]
    return names[0] if names and all(names) else None


def print_table(results: Results, data_info: DatasetInfo) -> None:
    names, identifier_name = list(map(escape_text, data_info.class_names)), _get_identifier_name(results)
    align = "<" * bool(identifier_name) + "<<><<"
    header = ["source", *filter(None, [identifier_name]), "label", "confidence", "runner-up", ""]
    tables = [[header], *(_list_sample_rows(result, data_info, bool(identifier_name)) for result in results)]
    rows = [[escape_text(cell) for cell in row] for table in tables for row in table]
    name_width = get_name_width(rows, align)
    template = create_row_template([[truncate_text(name, name_width), *cells] for name, *cells in rows], align)
    for result, table in zip([None, *results], tables, strict=True):
        if not isinstance(result, RowPredictions):
            lines = ((truncate_text(escape_text(name), name_width), *map(escape_text, cells)) for name, *cells in table)
            click.echo("\n".join((template % line).rstrip() for line in lines))
            continue
        source = truncate_text(escape_text(result.source), name_width - len(f":{len(result)}"))
        for chunk in result.iterate_chunks():
            cells = _format_cells(chunk, np.array(names, object))
            identifiers = [map(escape_text, chunk.list_identifiers())] if identifier_name else []
            columns = zip(chunk.list_sources(source), *identifiers, *cells, strict=True)
            click.echo("\n".join(map(str.rstrip, map(template.__mod__, columns))))


def _format_cells(rows: RowPredictions, names: Any) -> list[list[str]]:
    """Return the columns of the table that follow the source and the identifier."""
    top, confidence, runner_up, runner_up_confidence, is_unsure = rows.classification
    first, second = PERCENTAGES[np.rint(np.array([confidence, runner_up_confidence], float) * 1000).astype(int)]
    cells = np.stack([names[top], first, names[runner_up] + " (" + second + ")", np.where(is_unsure, "unsure", "")])
    cells[:, rows.is_blank] = [["blank"], [""], [""], [""]]
    return list(cells.tolist())


def _list_sample_rows(
    result: Prediction | RowPredictions, data_info: DatasetInfo, has_identifier: bool
) -> list[list[str]]:
    """Return one table row for each row of digits in an image. For a data file, return its widest possible row."""
    if isinstance(result, RowPredictions):
        top, _, runner_up, *_ = result.classification
        label, other = (
            max(_take(map(escape_text, data_info.class_names), np.unique(x)), key=len) for x in (top, runner_up)
        )
        cells = (escape_text(cell) for chunk in result.iterate_chunks() for cell in chunk.list_identifiers())
        identifiers = [max(cells, key=len)] if has_identifier else []
        return [[f"{result.source}:{len(result)}", *identifiers, label, "", f"{other} (50.0%)", "unsure"]]
    record = result.to_json(data_info)
    if record["blank"]:
        return [[record["source"], "blank", "", "", ""]]
    first, *others = record["text"].split("\n") if record["name"] is None else [record["name"]]
    second = "" if record["name"] is None else f"{record['runner_up_name']} ({record['runner_up_confidence']:.1%})"
    row = [record["source"], first, f"{record['confidence']:.1%}", second, "unsure" * record["unsure"]]
    return [row, *(["", text, "", "", ""] for text in others)]


def print_json_list(results: Results, data_info: DatasetInfo) -> None:
    click.echo("[", nl=False)
    for index, text in enumerate(chain.from_iterable(_encode_json(result, data_info) for result in results)):
        click.echo(f"{', ' * bool(index)}{text}".encode(), nl=False)
    click.echo("]")


def _encode_json(result: Prediction | RowPredictions, data_info: DatasetInfo) -> Iterator[str]:
    """For rows, a template avoids a dict and a json.dumps call for each. A test compares the two."""
    if isinstance(result, Prediction):
        yield json.dumps(result.to_json(data_info), allow_nan=False)
        return
    labels, names = (list(map(json.dumps, items)) for items in (data_info.classes, data_info.class_names))
    for chunk in result.iterate_chunks():
        identifiers = map(json.JSONEncoder().encode, chunk.list_identifiers()) if result.identifier_name else None
        tails = (f', "id": {text}}}' for text in identifiers) if identifiers else repeat("}")
        top, confidence, runner_up, runner_up_confidence, is_unsure = chunk.classification
        fields = (
            top,
            map(repr, confidence.tolist()),
            runner_up,
            runner_up_confidence,
            np.where(is_unsure, "true", "false"),
        )
        columns = (field.tolist() if isinstance(field, np.ndarray) else field for field in fields)
        rows = zip(chunk.list_sources(json.dumps(result.source)[:-1]), *columns, tails, strict=False)
        records = [
            f'{{"source": {source}", "blank": false, "label": {labels[first]}, "name": {names[first]}, '
            f'"confidence": {p}, "runner_up": {labels[second]}, "runner_up_name": {names[second]}, '
            f'"runner_up_confidence": {q!r}, "unsure": {unsure}, "text": {names[first]}, '
            f'"digits": [{{"label": {labels[first]}, "confidence": {p}, "box": null, "unsure": {unsure}}}]{tail}'
            for source, first, p, second, q, unsure, tail in rows
        ]
        for index in np.flatnonzero(chunk.is_blank).tolist():
            record = json.loads(records[index])
            records[index] = json.dumps(record | Prediction(record["source"], []).to_json(data_info))
        yield ", ".join(records)


def check_output(path: Path) -> None:
    signature = ",".join(OUTPUT_KEYS).encode()
    check_replaceable(path, "a table of predictions", lambda head: signature in head.partition(b"\n")[0])


def write_output(path: Path, results: Results, data_info: DatasetInfo) -> int:
    """Return the row count."""
    name = _get_identifier_name(results)
    header = [name, *OUTPUT_KEYS, "source"] if name else ["source", *OUTPUT_KEYS]
    labels, names = (list(map(_escape_formula, items)) for items in (data_info.classes, data_info.class_names))

    def list_columns(result: Prediction | RowPredictions) -> Iterator[Columns]:
        if isinstance(result, Prediction):
            record = result.to_json(data_info)
            record |= {"label": record["text"], "name": record["text"]} if record["label"] is None else {}
            yield [[_escape_formula(record[key])] for key in ("source", *OUTPUT_KEYS)]
            return
        for chunk in result.iterate_chunks():
            top, confidence, runner_up, runner_up_confidence, is_unsure = chunk.classification
            first, second = (x.astype(float).round(6).tolist() for x in (confidence, runner_up_confidence))
            columns = [_take(labels, top), _take(names, top), first, _take(labels, runner_up), second]
            for index in np.flatnonzero(chunk.is_blank).tolist():
                for column in columns:
                    column[index] = None
            columns.append((is_unsure & ~chunk.is_blank).tolist())
            sources = chunk.list_sources(_escape_formula(result.source))
            yield [map(_escape_formula, chunk.list_identifiers()), *columns, sources] if name else [sources, *columns]

    _write_csv(path, header, chain.from_iterable(map(list_columns, results)))
    return _count_rows(results)


def check_submission(path: Path) -> None:
    """A submission looks like any other table of labels, so a hidden file beside it holds its checksum."""
    marker = _get_checksum_path(path)
    expected = marker.read_bytes() if marker.is_file() else b""
    check_replaceable(path, "a submission", lambda _: _compute_checksum(path) == expected)


def write_submission(path: Path, results: Results, data_info: DatasetInfo) -> int:
    """Return the row count."""
    name, schema, numbers = _get_identifier_name(results), data_info.schema, count(1)
    has_label_name = (
        name and any(schema.columns) and schema.label not in (None, "label", "last") and not str(schema.label).isdigit()
    )
    labels = list(map(_escape_formula, data_info.classes))

    def list_columns(result: Prediction | RowPredictions) -> Iterator[Columns]:
        if isinstance(result, Prediction):
            if len(result.segments) != 1:
                raise UserError(
                    f"{path} was not written, because {result.source} is blank or has several digits. Replace it."
                )
            yield [[next(numbers)], [labels[result.segments[0].classification.class_index]]]
            return
        for index in np.flatnonzero(result.is_blank)[:1]:
            raise UserError(
                f"{path} was not written, because {result.source}:{index + 1} is blank. Replace that input."
            )
        for chunk in result.iterate_chunks():
            identifiers = (
                map(_escape_formula, chunk.list_identifiers()) if name else [next(numbers) for _ in range(len(chunk))]
            )
            yield [identifiers, _take(labels, chunk.classification.class_index)]

    _write_csv(
        path,
        [name or "ImageId", schema.label if has_label_name else "Label"],
        chain.from_iterable(map(list_columns, results)),
    )
    with atomic_write(_get_checksum_path(path)) as file:
        file.write(_compute_checksum(path))
    return _count_rows(results)


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def _write_csv(path: Path, header: Sequence[Any], chunks: Iterable[Columns]) -> None:
    with atomic_write(path) as file:
        for columns in chain([[[_escape_formula(name)] for name in header]], chunks):
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(zip(*columns, strict=True))
            file.write(text.getvalue().encode(errors="backslashreplace"))
