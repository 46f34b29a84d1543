"""Listing and opening files in directories and zip archives. Every I/O error names its file."""

import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from mnist_bp.errors import UserError

MAX_DIRECTORIES = 50_000
# What zipfile and gzip raise for corrupt, encrypted or unsupported archives.
ARCHIVE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile, RuntimeError)


class FileEntry(NamedTuple):
    """A regular file or a zip member."""

    name: str  # for messages
    parts: tuple[str, ...]  # the path, relative to the directory or zip that the user specified
    open_raw: Callable[[], IO[bytes]]

    @classmethod
    def from_path(cls, path: Path | str, *parts: str) -> "FileEntry":
        return cls(str(path), parts or (os.path.basename(path),), cast(Any, partial(open, path, "rb")))

    @property
    def filename(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.filename.lower().removesuffix(".gz"))[1]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed content, and convert read errors to UserError."""
        try:
            with self.open_raw() as file, decompress_stream(file) as stream:
                yield stream
        except ARCHIVE_ERRORS as error:
            raise UserError(f"{self.name} is truncated or corrupt ({error}). Download it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror or error}.") from error
        except MemoryError as error:
            raise UserError(f"{self.name} does not fit in memory. It is corrupt, or must be made smaller.") from error


def decompress_stream(stream: IO[bytes]) -> IO[bytes]:
    """Detect gzip by its magic number, because browsers decompress a download and keep its .gz suffix."""
    magic = stream.read(2)
    stream.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if magic == b"\x1f\x8b" else stream


def list_directory(directory: Path) -> list[FileEntry]:
    """List recursively, skipping hidden files, run directories and symlink cycles."""
    entries, visited = [], set()
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True, onerror=_raise_read_error):
        prefix = Path(parent).relative_to(directory).parts
        is_run = bool(prefix) and "train.log" in filenames and "checkpoints" in subdirectories
        if is_run or (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        if len(visited) > MAX_DIRECTORIES:
            raise UserError(f"{directory} has over {MAX_DIRECTORIES:,} subdirectories. Specify the one with the data.")
        subdirectories[:] = sorted(filter(_is_visible, subdirectories))
        entries += [FileEntry.from_path(os.path.join(parent, n), *prefix, n) for n in filter(_is_visible, filenames)]
    return sorted(entries, key=_get_natural_sort_key)


def list_zip(entry: FileEntry, exit_stack: ExitStack, prefix: tuple[str, ...]) -> list[FileEntry]:
    """`exit_stack` keeps the zip open until its members have been read."""
    try:
        file = exit_stack.enter_context(entry.open_raw())
        if isinstance(file, zipfile.ZipExtFile):  # seeking in a nested zip is slow
            file = io.BytesIO(file.read())
        archive = exit_stack.enter_context(zipfile.ZipFile(file))
    except (*ARCHIVE_ERRORS, ValueError) as error:
        raise UserError(f"{entry.name} is truncated or corrupt ({error}). Download it again.") from error
    members = []
    for info in archive.infolist():
        parts = tuple(part for part in re.split(r"[/\\]", info.filename) if part not in ("", "."))
        if parts and not info.is_dir() and all(map(_is_visible, parts)):
            name = f"{entry.name} ({info.filename.removesuffix('.npy')})"
            members.append(FileEntry(name, (*prefix, *parts), partial(archive.open, info)))
    return sorted(members, key=_get_natural_sort_key)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in ("__MACOSX", "__pycache__")


def _get_natural_sort_key(entry: FileEntry) -> list[Any]:
    """Sort 2.png before 10.png."""
    tokens = re.split(r"(\d{1,18})", "/".join(entry.parts))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _raise_read_error(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
