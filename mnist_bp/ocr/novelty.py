"""Novelty detection by nearest-neighbor similarity to real digits.

A network trained only on digits classifies an A as a 4 with high confidence, but no 4 has an A's edge features.
"""

from functools import cache

import numpy as np

from mnist_bp.data.dataset import Images
from mnist_bp.data.store import load_sample_split

REFERENCES_PER_DIGIT = 600  # from the bundled sample
ORIENTATIONS = np.arange(8) * np.pi / 4
POOLING_CENTERS, POOLING_SIGMA = np.arange(3, 26, 3), 2  # pixels
POOLING = np.exp(-0.5 * np.square((np.arange(1, 27) - POOLING_CENTERS[:, None]) / POOLING_SIGMA)).astype(np.float32)
TYPICAL_SIMILARITY = 0.92  # of a real digit to its nearest reference

_load_cached_split = cache(load_sample_split)


def compute_novelty_score(image: Images, digit: int) -> float:
    """Return about 0 for a real `digit`, and more for anything else. `image` must be in MNIST's layout."""
    return TYPICAL_SIMILARITY - float((_get_reference_features(digit) @ _extract_features(image[None])[0]).max())


@cache
def _get_reference_features(digit: int) -> np.ndarray:
    split = _load_cached_split("train")
    return _extract_features(split.inputs[split.labels == digit][:REFERENCES_PER_DIGIT])


def _extract_features(images: Images) -> np.ndarray:
    """Return pooled histograms of oriented gradients, normalized so that a dot product is a correlation."""
    x = images.astype(np.float32)
    dy, dx = x[:, 2:, 1:-1] - x[:, :-2, 1:-1], x[:, 1:-1, 2:] - x[:, 1:-1, :-2]
    magnitude = np.hypot(dy, dx) + np.float32(1e-6)
    cosines, sines = (f(ORIENTATIONS).astype(np.float32)[:, None, None, None] for f in (np.cos, np.sin))
    alignment = np.square(np.square((cosines * (dx / magnitude) + sines * (dy / magnitude)).clip(0)))
    features = np.sqrt(POOLING @ (alignment * magnitude) @ POOLING.T).swapaxes(0, 1).reshape(len(x), -1)
    features -= features.mean(axis=1, keepdims=True)
    return np.asarray(features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-6))
