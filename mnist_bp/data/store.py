"""The built-in datasets: a cache of verified files in DATA_DIR/<name>/, and the bundled sample."""

import hashlib
import logging
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data import catalog
from mnist_bp.data.catalog import FILE_SIZES, NAMED_DATASETS
from mnist_bp.data.dataset import Split
from mnist_bp.data.files import FileEntry
from mnist_bp.errors import UserError
from mnist_bp.utils.files import atomic_write, find_unused_path, remove_partial_files

logger = logging.getLogger(__name__)

SAMPLE_PATH = Path(__file__).with_name("sample.npz")

ProgressCallback = Callable[[int, int | None], None]  # takes the bytes received, and the Content-Length if known


@dataclass(frozen=True)
class CachedFile:
    dataset_name: str
    path: Path

    def read_verified(self, stream: IO[bytes]) -> bytes | None:
        """Return the stream's content, or None if its checksum is wrong. Reads at most the expected size + 1."""
        content = stream.read(FILE_SIZES[self.path.name] + 1)
        expected = NAMED_DATASETS[self.dataset_name].get_checksum(self.path.name)
        return content if hashlib.sha256(content).hexdigest() == expected else None

    def read(self) -> bytes | None:
        """Return the content of a valid copy, which may be one that the user placed under another name."""
        name = self.path.name
        for candidate in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            with suppress(UserError), FileEntry.from_path(self.path.with_name(candidate)).open() as stream:
                if content := self.read_verified(stream):
                    if candidate != name:
                        with suppress(UserError):  # a decompressed copy loads faster, but is optional
                            self.write(content)
                    return content
        return None

    def write(self, content: bytes) -> None:
        with atomic_write(self.path) as file, suppress(FileNotFoundError):
            file.write(content)
            # Other datasets use the same filenames, so a file with the wrong checksum may be the user's only copy.
            if self.path.read_bytes() != content:
                backup = self.path.replace(find_unused_path(self.path.with_name(f"{self.path.name}.damaged")))
                logger.warning(f"{self.path} has the wrong checksum, and was renamed to {backup.name}")


@dataclass
class DatasetStore:
    data_dir: Path = field(default_factory=lambda: Path(os.environ.get(catalog.DATA_DIR_VARIABLE) or catalog.DATA_DIR))
    mirrors: Sequence[str] = field(default_factory=lambda: os.environ.get(catalog.MIRROR_VARIABLE, "").split())
    timeout: float = catalog.TIMEOUT_SECONDS
    track_progress: Callable[[], AbstractContextManager[ProgressCallback]] = lambda: nullcontext(lambda *_: None)
    _preferred_mirrors: list[str] = field(default_factory=list)  # the mirror that served the last file is tried first

    def is_cached(self, dataset_name: str) -> bool:
        return all((self.data_dir / dataset_name / filename).exists() for filename in FILE_SIZES)

    def download(self, dataset_name: str) -> None:
        for filename in FILE_SIZES:
            self._load_file(dataset_name, filename)
        remove_partial_files(self.data_dir / dataset_name)

    def read_split(self, dataset_name: str, split: str) -> Split:
        if dataset_name == "sample":
            return load_sample_split(split)
        prefix = "t10k" if split == "test" else split
        images, labels = (_view_idx(self._load_file(dataset_name, n)) for n in FILE_SIZES if n.startswith(prefix))
        return Split(images, labels.astype(np.int64))

    def _load_file(self, dataset_name: str, filename: str) -> bytes:
        file = CachedFile(dataset_name, self.data_dir / dataset_name / filename)
        content = file.read()
        if content is None:
            from mnist_bp.data.download import download_file  # slow to import, and rarely needed

            logger.info(f"Downloading {dataset_name}: {filename}.gz")
            file.path.parent.mkdir(parents=True, exist_ok=True)
            mirrors = dict.fromkeys([*self._preferred_mirrors, *(self.mirrors or NAMED_DATASETS[dataset_name].mirrors)])
            with self.track_progress() as on_progress:
                mirror, content = download_file(file.path, mirrors, file.read_verified, self.timeout, on_progress)
            self._preferred_mirrors = [mirror]
            file.write(content)
        return content


def load_sample_split(split: str) -> Split:
    with np.load(SAMPLE_PATH) as arrays:
        return Split(arrays[f"x_{split}"], arrays[f"y_{split}"].astype(np.int64))


def _view_idx(content: bytes) -> NDArray[np.uint8]:
    """Return a zero-copy view of a uint8 IDX file. Its checksum has passed, so the header needs no validation."""
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
