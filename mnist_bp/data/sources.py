"""Loading a Dataset from a built-in name, a path or arrays.

A path is searched (discovery.py), its files are read (readers.py), and the arrays are converted (conversion.py).
Arrays from Python need only the last step, and built-in datasets normally need none. Those modules are therefore
imported on demand, which shortens the start-up of `evaluate`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mnist_bp.data.dataset import Dataset, ReadOptions, Split
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UsageError, UserError
from mnist_bp.option_types import ARRAY_SOURCE, BUILTIN_SOURCES, DATA_SOURCE

if TYPE_CHECKING:
    from mnist_bp.data.conversion import ConvertedSplit
    from mnist_bp.data.discovery import SplitReader

Source: TypeAlias = "str | os.PathLike[str] | tuple[Any, Any]"  # a built-in name, a path, or (inputs, labels)


def get_source_name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        # The "./" prefix stops a Path from being parsed as a built-in name.
        text = source if isinstance(source, str) else os.path.join(".", os.path.expanduser(source))
        try:
            return str(DATA_SOURCE.parse(text))
        except ValueError as error:
            raise UsageError(str(error)) from None
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise UsageError(f"Pass data as a pair (inputs, labels), a path, or one of {', '.join(BUILTIN_SOURCES)}.")
    return ARRAY_SOURCE


def load_dataset(
    source: Source, store: DatasetStore, options: ReadOptions, *, prefer_test: bool = False, is_exact: bool = False
) -> Dataset:
    """With `prefer_test`, the training split is read only if there is no labeled test split.

    With `is_exact`, a path that names one split's file does not select the other splits in its directory.
    """
    name, schema = get_source_name(source), options.schema or InputSchema([28, 28], value_range=[0, 255])
    is_plain = (
        options.read_as == "auto"
        and not (options.pixel_range or options.ignore or options.keep)
        and schema.image_shape == [28, 28]
    )
    if name in BUILTIN_SOURCES and is_plain:
        train = None if prefer_test else store.read_split(name, "train")
        return Dataset(name, train, store.read_split(name, "test"), schema)
    with _open_splits(source, store, is_exact) as readers:
        return _read_dataset(name, readers, options, prefer_test)


def load_inputs(source: Any, store: DatasetStore, options: ReadOptions) -> "ConvertedSplit":
    """Load samples for prediction: an array, or a source's test split, or its first split."""
    from mnist_bp.data.conversion import convert_split
    from mnist_bp.data.table import RawSplit, RawTable

    if not isinstance(source, str | os.PathLike):
        return convert_split(RawSplit(RawTable.from_array("x", source), origin="array"), options)
    with _open_splits(source, store, is_exact=True) as readers:
        read_split = readers.get("test") or next(iter(readers.values()))
        return convert_split(read_split(options), options, needs_labels=False)


@contextmanager
def _open_splits(source: Source, store: DatasetStore, is_exact: bool) -> Iterator[dict[str, "SplitReader"]]:
    """Yield a reader for each split. Archives stay open until the context exits."""
    from mnist_bp.data.discovery import discover_splits
    from mnist_bp.data.table import RawSplit, RawTable

    name = get_source_name(source)

    def read_builtin(split: str, _: ReadOptions) -> RawSplit:
        arrays = store.read_split(name, split)
        return RawSplit(RawTable(name, arrays.inputs), RawTable(name, arrays.labels), "built-in")

    if isinstance(source, tuple | list):
        inputs, labels = map(RawTable.from_array, "xy", source)
        yield {"train": lambda _: RawSplit(inputs, labels, "array")}
    elif name == ARRAY_SOURCE:
        raise UserError("This run was trained on arrays from Python, which have no path. Specify the data again.")
    elif name in BUILTIN_SOURCES:
        yield {split: partial(read_builtin, split) for split in ("train", "test")}
    else:
        with ExitStack() as exit_stack:
            yield discover_splits(Path(name), exit_stack, is_exact)


def _read_dataset(name: str, readers: dict[str, "SplitReader"], options: ReadOptions, prefer_test: bool) -> Dataset:
    from mnist_bp.data.conversion import convert_split

    def read_split(split: str) -> "ConvertedSplit":
        return convert_split(readers[split](options), options)

    notes, schema = [], options.schema
    if (
        "validation" in readers
        and "test" not in readers
        and not (schema and schema.pixel_scaling == "format 1" and "train" in readers)
    ):
        readers["test"] = readers.pop("validation")
        notes.append("its validation split as the test set")

    # A test split may be unlabeled, as Kaggle's test.csv is. It is then ignored if there is a training split.
    if "test" in readers and (prefer_test or "train" not in readers):
        test = read_split("test")
        if test.labels is not None or "train" not in readers:
            return Dataset(name, None, test.to_split(), test.schema, tuple(test.notes))
    train = read_split("train")
    splits = {"train": train.to_split()}
    options = replace(options, schema=train.schema, is_training_data=options.is_training_data or not schema)
    for split in ("test", "validation"):
        if split not in readers or (split == "validation" and train.schema.is_legacy):
            continue
        if (other := read_split(split)).labels is None:
            notes.append(f"not using its {split} split, which has no labels")
        else:
            splits[split] = other.to_split()
    if "validation" in splits and "test" not in splits:
        splits["test"] = splits.pop("validation")
        notes.append("its validation split as the test set")
    if validation := splits.get("validation"):
        parts = splits["train"], validation
        splits["train"] = Split(np.concatenate([p.inputs for p in parts]), np.concatenate([p.labels for p in parts]))
        notes.append(f"{len(validation):,} more in its validation split")
    return Dataset(
        name, splits["train"], splits.get("test"), train.schema, (*train.notes, *notes), len(validation or ())
    )
