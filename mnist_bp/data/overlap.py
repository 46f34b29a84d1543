"""Recognizing the samples that a model was trained on, from hashes that it stores."""

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Indices
from mnist_bp.data.dataset import Inputs
from mnist_bp.data.schema import SplitRecord
from mnist_bp.data.splitting import hash_rows

MAX_STORED_HASHES = 4096  # of a larger training set, a random subset is stored


def encode_row_hashes(inputs: Inputs, rows: Indices) -> str:
    """`rows` are the shuffled training rows."""
    return _compute_short_hashes(inputs[rows[:MAX_STORED_HASHES]]).tobytes().hex()


def estimate_overlap(record: SplitRecord, inputs: Inputs) -> tuple[int, bool]:
    """Return how many of `inputs` equal a training sample, and whether that count is exact."""
    stored = np.frombuffer(bytes.fromhex(record.row_hashes), "<u4")
    hashes, training_count = _compute_short_hashes(inputs), sum(record.class_counts)
    if len(stored) == training_count:
        return int(np.isin(hashes, stored).sum()), True
    # Counting on the stored side stays unbiased where the training set has duplicates.
    return min(len(inputs), round(np.isin(stored, hashes).sum() * training_count / len(stored))), False


def _compute_short_hashes(inputs: Inputs) -> NDArray[np.uint32]:
    return (hash_rows(inputs) >> np.uint64(32)).astype("<u4")
