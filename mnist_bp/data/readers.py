"""Detecting a file's format, and reading IDX and .npy. To support a new format, add its reader to `read_table`."""

import io
import math
import re
import struct
import tokenize
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mnist_bp.data.csv_reader import read_csv
from mnist_bp.data.dataset import check_size
from mnist_bp.data.files import FileEntry
from mnist_bp.data.library_readers import read_excel, read_parquet
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.table import RawTable
from mnist_bp.errors import UserError

CHUNK_BYTES = 2**22
IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

ARRAY_SUFFIXES = (".npy", ".csv", ".tsv")
TABLE_SUFFIXES = (".xlsx", ".xlsm", ".parquet", ".pq")  # these and .mat need the `tables` extra
TEXT_SUFFIXES = (".txt", ".dat", ".data", ".train", ".test", ".tra", ".tes")
ARCHIVE_SUFFIXES = (".zip", ".npz", ".mat")
_IMAGE_EXTENSIONS = "png jpg jpeg jpe jfif bmp gif tif tiff webp pgm pbm ppm pnm heic heif avif jp2 tga pcx qoi ico"
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in _IMAGE_EXTENSIONS.split())

TRAIN_ON_MAPPING = 'mnist_bp.train((d["X"], d["y"]))  # with the keys that list(d) shows'
TRAIN_ON_FRAME = "mnist_bp.train((d.iloc[:, :-1], d.iloc[:, -1]))  # if the label is the last column"
# For each format: its magic bytes, its suffixes, and the Python statements that load it and train on it.
UNSUPPORTED_FORMATS = {
    "HDF5": (rb"\x89HDF|MATLAB 7\.3", (".h5", ".hdf5"), "import h5py, mnist_bp; d = h5py.File({})", TRAIN_ON_MAPPING),
    "Excel 97": (
        rb"\xd0\xcf\x11\xe0",
        (".xls",),
        "import pandas, mnist_bp; d = pandas.read_excel({})",
        TRAIN_ON_FRAME,
    ),
    "ARFF": (
        rb"(?i)\s*+(%[^\n]*+\s*+)*+@relation",
        (".arff",),
        "import scipy.io.arff, mnist_bp; d, names = scipy.io.arff.loadarff({})",
        "mnist_bp.train((d[names.names()[:-1]].tolist(), d[names.names()[-1]]))  # if the label is the last column",
    ),
    "LIBSVM": (
        rb"\s*[-+]?[\d.]+\s+\d+:[-+.\d]",
        (".libsvm", ".svm"),
        "import sklearn.datasets, mnist_bp; x, y = sklearn.datasets.load_svmlight_file({})",
        "mnist_bp.train((x.toarray(), y))",
    ),
    "PyTorch": (
        rb"(?s)PK.{28,200}data\.pkl",
        (".pt", ".pth"),
        "import torch, mnist_bp; x, y = torch.load({})",
        "mnist_bp.train((x, y))",
    ),
    "pickle": (
        rb"\x80[\x02-\x05]",
        (".pkl", ".pickle", ".p"),
        "import pandas, mnist_bp; d = pandas.read_pickle({})",
        "mnist_bp.train((d[0], d[1]))  # with whichever items of d are the inputs and the labels",
    ),
}
UNSUPPORTED_SUFFIXES = {suffix: name for name, (_, suffixes, *_) in UNSUPPORTED_FORMATS.items() for suffix in suffixes}


def read_table(entry: FileEntry, schema: InputSchema | None) -> RawTable:
    magic = check_format(entry)
    with entry.open() as stream:
        if magic.startswith(b"\x93NUMPY") or entry.suffix == ".npy":
            return _read_npy(entry.name, stream)
        if magic.startswith(b"\0\0") or is_idx_name(entry.filename):
            return _read_idx(entry.name, stream)
        if magic.startswith(b"PAR1") or entry.suffix in (".parquet", ".pq"):
            return read_parquet(entry.name, stream)
        if entry.suffix in TABLE_SUFFIXES:
            return read_excel(entry.name, stream, schema)
        return read_csv(entry.name, stream, schema)


def is_idx_name(name: str) -> bool:
    return re.search(r"[-_.]idx\d", name, re.IGNORECASE) is not None


def is_data_file(entry: FileEntry) -> bool:
    """Whether the filename indicates a data file rather than an image."""
    suffixes = (*ARRAY_SUFFIXES, *TEXT_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES, *UNSUPPORTED_SUFFIXES)
    return entry.suffix in suffixes or is_idx_name(entry.filename)


def check_format(entry: FileEntry) -> bytes:
    """Raise a UserError if the format is recognized but unsupported. Otherwise return the file's first bytes."""
    with entry.open() as stream:
        name, magic = entry.name, stream.read(512)
    if magic.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data itself. Fetch the data with `git lfs pull`.")
    if magic.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doc", b"<html", b"<?xml")):
        raise UserError(f"{name} is an HTML page, not data. Download the file again.")
    if magic[257:262] == b"ustar" or magic.startswith((b"7z\xbc", b"Rar!", b"\xfd7zXZ", b"BZh91AY")):
        raise UserError(f"{name} is in an unsupported archive format. Extract it, and specify the extracted files.")
    if entry.suffix in IMAGE_SUFFIXES:
        raise UserError(f"{name} is a single image. Specify a directory with one subdirectory of images per class.")
    matches = (key for key, (pattern, *_) in UNSUPPORTED_FORMATS.items() if re.match(pattern, magic))
    if format_name := next(matches, UNSUPPORTED_SUFFIXES.get(entry.suffix)):
        raise UserError(_describe_workaround(entry, format_name))
    return magic


def _describe_workaround(entry: FileEntry, format_name: str) -> str:
    *_, load_code, train_code = UNSUPPORTED_FORMATS[format_name]
    message = f"{entry.name} is in {format_name} format, which mnist-bp does not read."
    if format_name == "pickle":
        message = f"{entry.name} is a pickle. Unpickling can execute arbitrary code, so mnist-bp never loads one."
        if entry.filename.lower().startswith("mnist.pkl"):
            return f"{message} It is a copy of MNIST: use --data mnist."
        message += " Load it yourself only if you trust it."
    return f"{message} In Python:\n  {load_code.format(repr(entry.name))}\n  {train_code}"


def _read_idx(name: str, stream: IO[bytes]) -> RawTable:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_DTYPES or not 1 <= magic[3] <= 4:
        raise UserError(f"{name} is empty or is not an IDX file. Download it again.")
    type_code, ndim = magic[2:]
    sizes = stream.read(4 * ndim)
    if len(sizes) < 4 * ndim:
        raise UserError(f"{name} has a truncated header. Download it again.")
    values = _read_array(name, stream, struct.unpack(f">{ndim}I", sizes), np.dtype(IDX_DTYPES[type_code]))
    is_qmnist = values.shape[1:] == (8,) and type_code == 0x0C  # each label is followed by writer metadata
    return RawTable(name, values[:, 0] if is_qmnist else values)


def _read_npy(name: str, stream: IO[bytes]) -> RawTable:
    """np.load would allocate any size that a header declares, so the header is validated first."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise UserError(
                f"{name} contains pickled objects, which are never loaded. Save it again after .astype(float), or for "
                "labels, .astype(str)."
            )
        values = _read_array(name, stream, shape, dtype)
        return RawTable(name, values.reshape(shape[::-1]).T if is_fortran_order else values)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise UserError(f"{name} is not a valid NumPy array. Save it again.") from error


def _read_array(name: str, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read the rest of `stream`, whose length must match `shape` and `dtype` exactly."""
    check_size(name, shape, dtype.itemsize)
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    offset = 0
    while byte_count := cast(io.BufferedIOBase, stream).readinto(buffer[offset : offset + CHUNK_BYTES].data):
        offset += byte_count
    if offset < len(buffer):
        raise UserError(f"{name} is truncated: it has {offset:,} of {len(buffer):,} bytes of data. Download it again.")
    if stream.read(1):
        raise UserError(f"{name} contains more data than its header declares. Download it again.")
    return buffer.view(dtype).reshape(shape)
