"""Initial weights."""

import numpy as np

from mnist_bp.arrays import Array, Shape

# In pixels of a 28-pixel image.
GABOR_RADIUS = 3.0
GABOR_FREQUENCY = 1.0
GABOR_MAX_OFFSET = 8.5  # from the center


def draw_weights(shape: Shape, method: str, rng: np.random.Generator) -> Array:
    """Return a (fan_in + 1, fan_out) matrix whose last row, the biases, is 0."""
    fan_in, fan_out = size = shape[0] - 1, shape[1]
    weights = np.zeros(shape, np.float32)
    if method in ("normal", "he"):
        weights[:-1] = rng.normal(0, {"normal": 1, "he": (2 / fan_in) ** 0.5}[method], size)
    else:
        limit = {"zeros": 0, "fixed": 0.1, "scaled": fan_in**-0.5, "xavier": (6 / (fan_in + fan_out)) ** 0.5}[method]
        weights[:-1] = rng.uniform(-limit, limit, size)
    return weights


def draw_gabor_filters(image_shape: Shape, count: int, projection: Array | None, rng: np.random.Generator) -> Array:
    """Return first-layer weights for --init edges: Gabor filters at random positions and angles.

    A trained first layer resembles these, so starting from them saves epochs. No weight is shared or frozen.
    """

    def draw_uniform(low: float, high: float) -> Array:
        return rng.uniform(low, high, count).astype(np.float32)

    # Each pixel's coordinates relative to each filter's center: (height, 1, count) and (width, count).
    y, x = (
        np.linspace(-13.5, 13.5, size, dtype=np.float32)[:, None] - draw_uniform(-GABOR_MAX_OFFSET, GABOR_MAX_OFFSET)
        for size in image_shape[:2]
    )
    y = y[:, None]
    radius, frequency = GABOR_RADIUS * draw_uniform(0.7, 1.4), GABOR_FREQUENCY * draw_uniform(0.67, 1.33)
    angle, phase = draw_uniform(0, 2 * np.pi), draw_uniform(0, 2 * np.pi)
    envelope = np.exp(np.maximum(-0.5 * (x * x + y * y) / radius**2, -20))  # the floor avoids denormal numbers
    carrier = np.cos(frequency * (y * np.sin(angle) + x * np.cos(angle)) + phase)
    filters: Array = (envelope * carrier).reshape(-1, count)
    if image_shape[2:]:  # each filter has a color, which is more often near gray
        colors = (1 + rng.standard_normal((3, count))).astype(np.float32)
        filters = (filters[:, None] * colors).reshape(-1, count)
    if projection is not None:
        filters = projection[:-1].T @ filters
    filters /= np.linalg.norm(filters, axis=0) + 1e-20
    return filters
