"""Convolution and pooling.

These layers take (height, width, channels, batch_size): at every position in the image, the same
(features, batch_size) matrix that a dense layer takes. The @ operator multiplies at all positions at once.
"""

from itertools import product

import numpy as np

from mnist_bp.arrays import Array, Shape, get_array_module
from mnist_bp.errors import UsageError
from mnist_bp.nn.base import Context, Layer, Weights, validate_sizes
from mnist_bp.nn.layers import ShapeError


class Conv2d(Layer):
    """A dense layer applied to every patch. `padding` is the zeros added on each side, or "same" to keep the size."""

    reads_context_flags = returns_new_arrays = True

    def __init__(self, filters: int, kernel_size: int, *, stride: int = 1, padding: int | str = 0) -> None:
        validate_sizes(self, filters=filters, kernel_size=kernel_size, stride=stride)
        if padding != "same" and not (isinstance(padding, int) and padding >= 0):
            raise UsageError(f"Conv2d: padding must be 'same' or a non-negative integer, not {padding!r}.")
        self.filters, self.kernel_size, self.stride, self.padding = filters, kernel_size, stride, padding

    @property
    def margins(self) -> tuple[int, int]:
        """The zeros before and after each row and column."""
        total = self.kernel_size - 1 if isinstance(self.padding, str) else 2 * self.padding
        return total // 2, total - total // 2

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        size = self.kernel_size - sum(self.margins)
        height, width, channels = _validate_image_shape(input_shape, size)
        height, width = ((side - size) // self.stride + 1 for side in (height, width))
        self.weights = Weights((self.kernel_size, self.kernel_size, channels), self.filters, rng, height * width)
        return height, width, self.filters

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Shape]]:
        x = pad_with_zeros(x, *self.margins)
        patches = unfold_patches(x, self.kernel_size, self.stride)  # (height, width, fan_in + 1, batch_size)
        context.observe_inputs(self.weights, patches)
        z = self.weights.value.T @ patches  # z = Wᵀ x at every position
        return z, (patches, x.shape)

    def backward(self, grad_output: Array, cache: tuple[Array, Shape], context: Context) -> Array | None:
        patches, padded_shape = cache
        gradient = (patches @ grad_output.mT).sum(axis=(0, 1))  # ∂E/∂W = Σ x δᵀ, since all positions share W
        context.add_gradient(self.weights, gradient, copy=False)
        if not context.needs_grad_input:
            return None
        grad_patches = self.weights.value[:-1] @ grad_output  # ∂E/∂x = W δ for every patch
        grad_padded = fold_patches(grad_patches, padded_shape, self.kernel_size, self.stride)
        before, after = self.margins
        return grad_padded[before : -after or None, before : -after or None]


def pad_with_zeros(x: Array, before: int, after: int) -> Array:
    xp, (height, width, *rest) = get_array_module(x), x.shape
    if not after:
        contiguous: Array = xp.ascontiguousarray(x)  # the loader's batches are transposed views, slow to unfold
        return contiguous
    padded: Array = xp.zeros((before + height + after, before + width + after, *rest), x.dtype)
    padded[before:-after, before:-after] = x
    return padded


def unfold_patches(x: Array, kernel_size: int, stride: int) -> Array:
    """im2col: copy every patch, with a bias node, to (height, width, kernel_size² · channels + 1, batch_size)."""
    xp = get_array_module(x)
    windows = xp.lib.stride_tricks.sliding_window_view(x, (kernel_size, kernel_size), (0, 1))[::stride, ::stride]
    windows = windows.transpose(0, 1, 4, 5, 2, 3)  # (height, width, kernel_size, kernel_size, channels, batch_size)
    patches: Array = xp.empty((*windows.shape[:2], kernel_size**2 * x.shape[2] + 1, x.shape[3]), x.dtype)
    patches[:, :, :-1].reshape(windows.shape)[...] = windows
    patches[:, :, -1] = 1
    return patches


def fold_patches(patches: Array, shape: Shape, kernel_size: int, stride: int) -> Array:
    """col2im, the adjoint of `unfold_patches`: add every patch to the positions that it was copied from."""
    height, width, _, batch_size = patches.shape
    windows = patches.reshape(height, width, kernel_size, kernel_size, -1, batch_size)
    x: Array = get_array_module(patches).zeros(shape, patches.dtype)
    for row, column in product(range(kernel_size), repeat=2):
        target = x[row::stride, column::stride][:height, :width]
        target += windows[:, :, row, column]
    return x


class _Pooling(Layer):
    """One output for each size × size window. Rows and columns that fill no window are dropped."""

    def __init__(self, size: int) -> None:
        validate_sizes(self, size=size)
        self.size = size

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        height, width, channels = _validate_image_shape(input_shape, self.size)
        return height // self.size, width // self.size, channels

    def split_windows(self, x: Array) -> list[Array]:
        """Return views of x: the top left element of every window, then the next element, and so on."""
        size, height, width = self.size, x.shape[0] // self.size, x.shape[1] // self.size
        return [x[row::size, column::size][:height, :width] for row, column in product(range(size), repeat=2)]


class MaxPool2d(_Pooling):
    returns_new_arrays = True

    def forward(self, x: Array, context: Context) -> tuple[Array, tuple[Array, Array]]:
        first, *others = self.split_windows(x)
        y = first.copy()
        for element in others:
            np.maximum(y, element, out=y)
        return y.copy(), (x, y)  # a copy, which the next layer may overwrite

    def backward(self, grad_output: Array, cache: tuple[Array, Array], context: Context) -> Array:
        """Only the maximum reached the output, so it gets the whole gradient. In a tie, the first one does."""
        x, y = cache
        grad_input, is_unassigned = np.zeros_like(x), np.ones_like(y, bool)
        for element, grad_element in zip(self.split_windows(x), self.split_windows(grad_input), strict=True):
            is_maximum = (element == y) & is_unassigned
            np.multiply(grad_output, is_maximum, out=grad_element)
            is_unassigned ^= is_maximum
        return grad_input


class AvgPool2d(_Pooling):
    returns_new_arrays = True

    def forward(self, x: Array, context: Context) -> tuple[Array, Shape]:
        first, *others = self.split_windows(x)
        return sum(others, first) / self.size**2, x.shape

    def backward(self, grad_output: Array, cache: Shape, context: Context) -> Array:
        grad_input: Array = get_array_module(grad_output).zeros(cache, grad_output.dtype)
        grad_element = grad_output / self.size**2
        for target in self.split_windows(grad_input):
            target[...] = grad_element
        return grad_input


class GlobalAvgPool2d(Layer):
    """The mean of each channel over all positions."""

    returns_new_arrays = True

    def build(self, input_shape: Shape, rng: np.random.Generator) -> Shape:
        return _validate_image_shape(input_shape, 1)[2:]

    def forward(self, x: Array, context: Context) -> tuple[Array, Shape]:
        return x.mean(axis=(0, 1)), x.shape

    def backward(self, grad_output: Array, cache: Shape, context: Context) -> Array:
        height, width, *_ = cache
        return np.broadcast_to(grad_output / (height * width), cache).copy()


def _validate_image_shape(shape: Shape, min_side: int) -> Shape:
    if len(shape) != 3:
        raise ShapeError("it needs images, shaped height x width x channels")
    if min(shape[:2]) < min_side:
        raise ShapeError(f"it needs at least {min_side}x{min_side}")
    return shape
