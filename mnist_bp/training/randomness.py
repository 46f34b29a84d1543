"""Every random draw derives from (seed, purpose, position in the run).

So no generator's state has to be saved, and prefetching cannot change a result.
"""

from enum import IntEnum
from typing import Any

import numpy as np


class Purpose(IntEnum):
    """These integers are part of the stored format: a resumed run must draw the same numbers."""

    WEIGHTS = 0
    PCA = 1
    ORDER = 2
    AUGMENTATION = 3
    PROBE = 4
    GRADIENT_CHECK = 5
    FORWARD = 6
    CALIBRATION = 7
    BUILD = 8


def create_rng(seed: int, purpose: Purpose, *position: int, xp: Any = np) -> np.random.Generator:
    """With cupy as `xp`, it draws arrays on the GPU. There Philox is the generator that is fast to seed."""
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, *position))
    rng: np.random.Generator = xp.random.Generator(
        np.random.PCG64(sequence) if xp is np else xp.random.Philox4x3210(sequence.generate_state(4))
    )
    return rng
