"""Layers and losses. docs/maths.md derives them, and docs/custom.md shows how to write your own.

As in a textbook, a sample is a column: the batch axis is last.
"""

from mnist_bp.arrays import get_array_module
from mnist_bp.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, Tanh
from mnist_bp.nn.base import Context, Layer, Parameter, Weights
from mnist_bp.nn.convolution import AvgPool2d, Conv2d, GlobalAvgPool2d, MaxPool2d
from mnist_bp.nn.layers import Dense, Dropout, Residual, Sequential
from mnist_bp.nn.losses import CrossEntropy, Loss, SquaredError
from mnist_bp.nn.normalization import BatchNorm, LayerNorm

__all__ = [
    "GELU", "AvgPool2d", "BatchNorm", "Context", "Conv2d", "CrossEntropy", "Dense", "Dropout", "GlobalAvgPool2d",
    "Layer", "LayerNorm", "LeakyReLU", "Loss", "MaxPool2d", "Parameter", "ReLU", "Residual", "Sequential", "Sigmoid",
    "SquaredError", "Tanh", "Weights", "get_array_module",
]  # fmt: skip
