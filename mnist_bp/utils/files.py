"""Atomic file writes, and protection against overwriting files that other programs wrote."""

import errno
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from mnist_bp.errors import UsageError, UserError

PARTIAL_SUFFIX = ".mnist-bp-partial"
# What network file systems return if they do not support fsync.
FSYNC_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES}


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, fsync it and rename it to `path`. A crash or a full disk leaves the old file intact."""
    if path.exists() and not path.is_file():
        raise UserError(f"Cannot write {path}: it is not a regular file. Give another path.")
    path = path.resolve() if path.is_symlink() else path
    prefix = f"{zlib.crc32(os.fsencode(path.name)):08x}"
    partial_path = path.parent / f".{prefix}-{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
    try:
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            _sync_descriptor(file.fileno())
        try:
            partial_path.replace(path)
        except FileNotFoundError:
            path.stat()  # no error if a concurrent writer has written `path` and deleted partial_path
        _sync_directory(path.parent)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Check that its directory exists, is writable and has free space, "
            "and that no other program has the file open."
        ) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()
    remove_partial_files(path.parent, prefix)


def remove_partial_files(directory: Path, prefix: str = "") -> None:
    """Delete the temporary files that a killed process has left."""
    for path in directory.glob(f".{prefix}*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            path.unlink()


def check_replaceable(path: Path, description: str, has_signature: Callable[[bytes], bool]) -> None:
    """Allow overwriting only an earlier output of the same type. `has_signature` receives the file's first 16 MiB."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if has_signature(file.read(2**24)):
                return
        raise UsageError(
            f"{path} is not {description} from mnist-bp, and would be overwritten. Use another path, or delete it."
        )


def find_unused_path(path: Path) -> Path:
    """Return `path`, with a number appended to its stem if it already exists."""
    candidates = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in FSYNC_UNSUPPORTED_ERRNOS:
            raise


def _sync_directory(directory: Path) -> None:
    """A rename is durable only once its directory is synced. Windows cannot open a directory."""
    with suppress(PermissionError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
