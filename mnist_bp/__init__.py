"""Neural networks for MNIST and similar data, trained by hand-derived backpropagation. docs/library.md is the guide.

The names below are imported on first use, so that `mnist-bp --help` does not import NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"
__all__ = ["Model", "Result", "UserError", "gradcheck", "load", "load_data", "nn", "optim", "train"]

if TYPE_CHECKING:
    from mnist_bp import nn, optim
    from mnist_bp.api import Model, Result, UserError, gradcheck, load, load_data, train


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mnist_bp' has no attribute {name!r}")
    return (
        import_module(f"mnist_bp.{name}") if name in ("nn", "optim") else getattr(import_module("mnist_bp.api"), name)
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
