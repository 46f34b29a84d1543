"""Array types and devices: what lets one copy of the array code run on NumPy and, on request, on CuPy."""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.errors import UsageError, UserError

Array = NDArray[Any]  # float32 in training, float64 in gradient checks
Indices = NDArray[np.intp]
Shape = tuple[int, ...]  # of one sample: (height, width, channels) or (features,)


def get_array_module(values: object) -> Any:
    """Return cupy for an array on the GPU, and numpy for anything else."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(values, cupy.ndarray) else np


def is_array(value: object) -> bool:
    return isinstance(value, get_array_module(value).ndarray)


def to_numpy(values: Any) -> Array:
    """Copy an array to the host if it is on the GPU. That waits for the GPU's pending work."""
    return np.asarray(values if get_array_module(values) is np else values.get())


def move_array(values: Any, xp: Any) -> Any:
    """Return `values` as an array of the module `xp`, if it is an array."""
    return values if not is_array(values) else to_numpy(values) if xp is np else xp.asarray(values)


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


@cache
def load_array_module(device: str) -> Any:
    """Return numpy or cupy, or raise an error that says what the GPU lacks."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise UsageError(f"The device must be 'cpu' or 'cuda', not {device!r}.")
    try:
        import cupy
    except ImportError as error:
        raise UserError(
            f"--device cuda needs CuPy, which cannot be imported: {' '.join(str(error).split())[:300]}\n"
            "Install the build for the CUDA version that nvidia-smi shows, or use --device cpu:\n"
            "  pip install 'cupy-cuda13x[ctk]'    # or cupy-cuda12x"
        ) from error
    try:
        cupy.cuda.Device().mem_info  # noqa: B018 - it initializes the driver
    except RuntimeError as error:
        raise UserError(
            f"CuPy cannot use a GPU: {error}\n"
            "Check that nvidia-smi lists one with free memory, that its driver supports CuPy's CUDA version, and "
            "that CUDA_VISIBLE_DEVICES does not hide it. Or use --device cpu."
        ) from error
    return cupy


def get_free_gpu_memory() -> int:
    """In bytes, including what CuPy's pool holds for reuse."""
    cupy = load_array_module("cuda")
    return int(cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes())
