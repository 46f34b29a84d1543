"""Finding a dataset's files in a path, and inferring each file's role from its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnist_bp.data import readers
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.files import FileEntry, list_directory, list_zip
from mnist_bp.data.library_readers import list_matlab_variables
from mnist_bp.data.readers import check_format, is_idx_name, read_table
from mnist_bp.data.table import RawSplit
from mnist_bp.errors import UserError, require_extra
from mnist_bp.utils.text import format_list

MIN_IMAGE_COUNT = 20  # fewer images next to a table are more likely figures than data
MAX_CLASS_FRACTION = 0.9  # a directory with subdirectories and more of the images than this is the dataset, not a class
EMNIST_PATTERN = re.compile(
    r"emnist-(balanced|byclass|bymerge|digits|letters|mnist)-(train|test)(-images[-.]idx3-ubyte|\.csv)(\.gz)?",
    re.IGNORECASE,
)

SPLIT_PATTERNS = {
    "train": "training|train|trn|tra|tr",
    "test": "testing|test|t10k|tst|tes|te",
    "validation": "validation|valid|val|dev",
}
CONTENT_PATTERNS = {
    "labels": "labels?|targets?|lbls?|y",
    "inputs": "images?|imgs?|features?|inputs?|pixels|data|x",
}
FORMAT_PATTERN = r"idx|ubyte|byte|int|gz|npy|npz|csv|tsv|xlsx|parquet|mat|txt|zip|arr|\d+"
KEYWORD_PATTERN = re.compile("|".join([*SPLIT_PATTERNS.values(), *CONTENT_PATTERNS.values(), FORMAT_PATTERN]))
# Files that are distributed with a dataset but are not data.
METADATA_PATTERN = re.compile(r"names?|classmap|mapping|submission|readme|licen[cs]e|requirements|metadata|descr|info")
# Some names concatenate a split with an affix, as in xtrain and testlabels.
COMPOUND_PATTERN = re.compile(r"(.*?)(train(?:ing)?|test(?:ing)?)(.*)")
AFFIX_PATTERN = re.compile("|".join([*CONTENT_PATTERNS.values(), "set", "mnist", ""]))

SplitReader = Callable[[ReadOptions], RawSplit]  # deferred, so that unused splits are never read


class FileRole(NamedTuple):
    split: str | None  # a key of SPLIT_PATTERNS
    content: str | None  # a key of CONTENT_PATTERNS
    dataset_tokens: tuple[str, ...]  # the path's remaining tokens, which the files of one dataset have in common


def discover_splits(path: Path, exit_stack: ExitStack, is_exact: bool) -> dict[str, SplitReader]:
    """`path` is a file, a directory or a zip. The result's keys are among "train", "test" and "validation".

    A file such as x_val.npy selects every split of its dataset or, if `is_exact`, only itself and its labels.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist. Specify a directory, a file, or one of mnist, fashion and sample.")
    if path.is_dir():
        entries = list_directory(path)
    elif siblings := _find_sibling_files(path):
        if is_exact:
            role = _infer_role(path.name)
            others = [entry for entry, other in siblings.items() if other.split == role.split and other != role]
            split = "test" if role.split in ("test", "validation") else "train"
            return {split: _pair_files(path, [FileEntry.from_path(path), *others])}
        entries = list(siblings)
    elif (
        check_format(entry := FileEntry.from_path(path)).startswith((b"PK", b"MATLAB"))
        and entry.suffix not in readers.TABLE_SUFFIXES
    ):
        entries = _list_archive(entry, exit_stack, (path.name,) if entry.suffix in (".npz", ".mat") else ())
        if entry.suffix in (".npz", ".mat") and not any(_infer_role(*member.parts[1:]).split for member in entries):
            return {"train": _pair_files(path, entries)}
    else:
        return {"train": _pair_files(path, [entry])}
    return _select_data_files(path, entries, exit_stack)


def _find_sibling_files(path: Path) -> dict[FileEntry, FileRole]:
    """If `path` contains only inputs or only labels, return all the files of its dataset."""
    own_role, own_suffix = _infer_role(path.name), FileEntry.from_path(path).suffix
    if not own_role.content:
        return {}
    if is_idx_name(path.parent.name):  # Kaggle puts each file in a directory of the same name
        files = [file for child in path.parent.parent.iterdir() if is_idx_name(child.name) for file in child.glob("*")]
    else:
        files = list(path.parent.iterdir())
    siblings = {}
    for file in sorted(file for file in files if file.is_file() and not file.name.startswith(".")):
        entry, role = FileEntry.from_path(file), _infer_role(file.name)
        is_same_format = entry.suffix == own_suffix or (is_idx_name(file.name) and is_idx_name(path.name))
        if is_same_format and role.content and role.dataset_tokens == own_role.dataset_tokens:
            siblings[entry] = role
    is_paired = any(role.split == own_role.split and role.content != own_role.content for role in siblings.values())
    return siblings if is_paired or is_idx_name(path.name) else {}


def _select_data_files(path: Path, entries: list[FileEntry], exit_stack: ExitStack) -> dict[str, SplitReader]:
    """If several file types are present, select the one most likely to be the data."""
    image_splits = _find_image_splits(path, entries)
    candidates = [entry for entry in entries if entry.suffix not in readers.IMAGE_SUFFIXES and not _is_metadata(entry)]
    if files := [entry for entry in candidates if is_idx_name(entry.filename) and entry.suffix != ".damaged"]:
        return _group_by_split(path, files)
    zips = [entry for entry in candidates if entry.suffix in readers.ARCHIVE_SUFFIXES]
    files = [entry for entry in candidates if entry.suffix in readers.ARRAY_SUFFIXES]
    if image_splits and (not files + zips or len(entries) - len(candidates) >= MIN_IMAGE_COUNT):
        return image_splits
    has_files = bool(files)
    for entry in zips:
        if entry.suffix == ".npz" or (not has_files and len(entry.parts) < 10):  # a zip often remains after extraction
            files += [member for member in _list_archive(entry, exit_stack, entry.parts) if not _is_metadata(member)]
            has_files = bool(files) and entry.suffix != ".mat"
    if any(entry.suffix not in readers.ARRAY_SUFFIXES for entry in files):
        return _select_data_files(path, files, exit_stack)
    if files:
        return _group_by_split(path, files)
    for entry in candidates:
        role = _infer_role(entry.filename)
        if entry.suffix in (*readers.UNSUPPORTED_SUFFIXES, ".tar", ".tgz"):
            check_format(entry)
        elif entry.suffix in (*readers.TEXT_SUFFIXES, *readers.TABLE_SUFFIXES) or (
            not entry.suffix and (role.split or role.content)
        ):
            files.append(entry)
    if not files:
        raise UserError(f"{path} contains no data: no table, IDX, .npy or .npz file, and no image directory per class.")
    return _group_by_split(path, files)


def _list_archive(entry: FileEntry, exit_stack: ExitStack, prefix: tuple[str, ...]) -> list[FileEntry]:
    is_matlab = check_format(entry).startswith(b"MATLAB") or entry.suffix == ".mat"
    return list_matlab_variables(entry, prefix) if is_matlab else list_zip(entry, exit_stack, prefix)


def _group_by_split(path: Path, files: list[FileEntry]) -> dict[str, SplitReader]:
    splits: dict[str | None, list[FileEntry]] = defaultdict(list)
    for entry in files:
        splits[_infer_role(*entry.parts).split].append(entry)
    unassigned = splits.pop(None, [])
    has_content_name = any(_infer_role(*entry.parts).content for entry in unassigned)
    if "train" not in splits and (len(unassigned) == 1 or not splits or has_content_name):
        splits["train"] = unassigned
    return {str(split): _pair_files(path, entries) for split, entries in splits.items() if entries}


def _pair_files(path: Path, entries: list[FileEntry]) -> SplitReader:
    """Select either one file with inputs and labels, or one file of each."""
    unique: dict[object, FileEntry] = {}
    for entry in sorted(entries, key=lambda entry: entry.filename.lower().endswith(".gz")):
        unique.setdefault(_get_duplicate_key(entry), entry)
    contents = {entry: _infer_role(*entry.parts).content for entry in unique.values()}
    labels = [entry for entry, content in contents.items() if content == "labels"]
    inputs = [entry for entry in contents if entry not in labels]
    if len(inputs) > 1 and labels and len({entry.parts[:-1] for entry in inputs}) == 1 and inputs[0].suffix == ".npy":
        # The other arrays may be unrelated, or a flattened copy of the images.
        images = [entry for entry in inputs if "images" in _tokenize_name(entry.filename)]
        inputs = images or [entry for entry in inputs if contents[entry]] or inputs
    if [entry.filename for entry in contents] == ["arr_0.npy", "arr_1.npy"]:
        inputs, labels = list(contents)[:1], list(contents)[1:]
    if not inputs and len(labels) == 1 and not is_idx_name(labels[0].name):
        inputs, labels = labels, []  # such as with_labels.csv
    if not inputs:
        raise UserError(f"{labels[0].name if labels else path} has no matching images file. Add that file.")
    if len(inputs) > 1 or len(labels) > 1:
        raise UserError(
            f"Found more than one dataset: {format_list([entry.name for entry in max(inputs, labels, key=len)], 4)}. "
            "Pass one file as --data, or name the arrays or files x_train, y_train, x_test and y_test."
        )
    return partial(_read_files, path, inputs[0], labels[0] if labels else None)


def _read_files(path: Path, inputs: FileEntry, labels: FileEntry | None, options: ReadOptions) -> RawSplit:
    split = RawSplit(read_table(inputs, options.schema), read_table(labels, None) if labels else None)
    if any(part.lower().endswith(".mat") for part in inputs.parts[:-1]):
        values, label_shape = split.inputs.values, split.labels.values.shape if split.labels else ()
        if len(values) not in label_shape and values.shape[-1] in label_shape:  # MATLAB often has a sample per column
            split = split._replace(inputs=replace(split.inputs, values=np.moveaxis(values, -1, 0)))
        return split._replace(origin="MATLAB")
    if EMNIST_PATTERN.fullmatch(inputs.filename):
        return split._replace(origin="EMNIST")
    tokens = [token for name in (path.name, *inputs.parts) for token in (name.lower(), *_tokenize_name(name))]
    return split._replace(origin="like EMNIST") if any(token.startswith("emnist") for token in tokens) else split


def _get_duplicate_key(entry: FileEntry) -> object:
    """Compressed and decompressed copies of one file have equal keys. Files of different datasets do not."""
    if is_idx_name(entry.filename):
        return tuple(part for part in entry.parts[:-1] if not is_idx_name(part)), _infer_role(entry.filename)
    return *entry.parts[:-1], entry.filename.removesuffix(".gz")


def _find_image_splits(path: Path, entries: list[FileEntry]) -> dict[str, SplitReader]:
    """Find images that are stored as [SPLIT/]CLASS/IMAGE, or in any subdirectory of CLASS."""
    roots_by_split: dict[str, list[list[FileEntry]]] = defaultdict(list)
    depths = {}
    for depth, images in _find_class_roots([entry for entry in entries if entry.suffix in readers.IMAGE_SUFFIXES], 0):
        roots_by_split[_infer_role(*images[0].parts[:depth]).split or "train"].append(images)
        depths[images[0]] = depth

    def read_split(roots: list[list[FileEntry]], options: ReadOptions) -> RawSplit:
        first, *others = (str(path.joinpath(*images[0].parts[: depths[images[0]]])) for images in roots)
        if others:
            raise UserError(f"Found more than one dataset: {first} and {others[0]}. Pass one of them as --data.")
        with require_extra("pictures", "pillow"):
            from mnist_bp.data.image_reader import read_class_directories
        images, depth = roots[0], depths[roots[0][0]]
        if options.uses_legacy_rules:
            images = [entry for entry in images if len(entry.parts) == depth + 2]
        inputs, labels = read_class_directories(first, images, depth, options)
        origin = "like EMNIST" if options.uses_legacy_rules and "emnist" in _tokenize_name(path.name) else "image files"
        return RawSplit(inputs, labels, origin)

    return {split: partial(read_split, roots) for split, roots in roots_by_split.items()}


def _find_class_roots(images: list[FileEntry], depth: int) -> Iterator[tuple[int, list[FileEntry]]]:
    """Yield the depth and the images of each directory whose subdirectories are classes."""
    children: dict[str, list[FileEntry]] = defaultdict(list)
    for entry in images:
        if len(entry.parts) > depth + 1:
            children[entry.parts[depth]].append(entry)
    subdirectories = {
        name: {entry.parts[depth + 1] for entry in members if len(entry.parts) > depth + 2}
        for name, members in children.items()
    }
    # A child that holds only several directories may be a dataset itself.
    parents = [
        name
        for name in children
        if len(subdirectories[name]) > 1 and all(len(e.parts) > depth + 2 for e in children[name])
    ]
    images = [entry for members in children.values() for entry in members]
    has_splits = any(_infer_role(name).split and subdirectories[name] for name in children)
    is_dominant = any(
        len(children[name]) > MAX_CLASS_FRACTION * len(images) for name in children if subdirectories[name]
    )
    names = Counter(name for parent in parents for name in subdirectories[parent])
    has_datasets = len(parents) > 1 and (
        all(map(str.isdigit, names)) or sum(count > 1 for count in names.values()) > len(children)
    )
    if (
        has_splits
        or is_dominant
        or has_datasets
        or any(len(subdirectories[name]) > 2 * len(children) for name in parents if len(parents) == 1)
    ):
        for members in children.values():
            yield from _find_class_roots(members, depth + 1)
    elif children and not all(_infer_role(name).split for name in children):  # unlike train/1.png and test/2.png
        is_test = _infer_role(*images[0].parts[:depth]).split == "test" and not _infer_role(*children).content
        if len(children) > 1 or is_test:
            yield depth, images


def _infer_role(*parts: str) -> FileRole:
    """Later path components take precedence over earlier ones. Only the filename determines `content`."""
    split, dataset_tokens = None, []
    for part in parts:
        if len(splits := _match_tokens(part, SPLIT_PATTERNS)) == 1:
            split = splits[0]
        dataset_tokens += [token for token in _tokenize_name(part) if not KEYWORD_PATTERN.fullmatch(token)]
    # np.savez names a positional array arr_0, so the archive's name has to identify it.
    names = parts[-2:-1] if parts[-1:] == ("arr_0.npy",) else parts[-1:]
    contents = [content for name in names for content in _match_tokens(name, CONTENT_PATTERNS)]
    return FileRole(split, contents[0] if contents else None, tuple(dataset_tokens))


def _is_metadata(entry: FileEntry) -> bool:
    return any(map(METADATA_PATTERN.fullmatch, _tokenize_name(entry.filename)))


def _match_tokens(name: str, patterns: dict[str, str]) -> list[str]:
    """Return the keys of the patterns that match a token of `name`."""
    tokens = _tokenize_name(name)
    return [key for key, pattern in patterns.items() if any(re.fullmatch(pattern, token) for token in tokens)]


def _tokenize_name(name: str) -> list[str]:
    """mnist_test.csv and mnistTest.csv contain the token "test", but latest.csv does not."""
    tokens: list[str] = []
    for token in map(str.lower, re.findall(r"[tT]10[kK]|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)):
        match = COMPOUND_PATTERN.fullmatch(token)
        is_compound = match and AFFIX_PATTERN.fullmatch(match[1]) and AFFIX_PATTERN.fullmatch(match[3])
        tokens += filter(None, match.groups()) if match and is_compound else [token]
    return tokens
