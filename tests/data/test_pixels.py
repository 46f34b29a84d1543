"""The network input has background 0 and full foreground 1, for any encoding in the file."""

import numpy as np
import pytest

import mnist_bp
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.sources import load_dataset, load_inputs
from mnist_bp.data.store import DatasetStore

SCALES = {
    "0-255": lambda x: x,
    "0-1": lambda x: x / 255,
    "just over 1": lambda x: x / 255 * 1.0000002,
    "0-16": lambda x: np.rint(x / 255 * 16),
    "0-100": lambda x: x / 2.55,
    "0-65535": lambda x: x.astype(np.uint16) * 257,
    "-1 to 1": lambda x: x / 127.5 - 1,
    "standardized": lambda x: (x / 255 - 0.1307) / 0.3081,
    "dark on white": lambda x: 255 - x,
    "dark on white, 0-1": lambda x: 1 - x / 255,
    "dark on gray": lambda x: np.uint8(200.5 - x * 0.7),
    "light on gray": lambda x: np.uint8(100.5 + x * (155 / 255)),
}


def load_with_mnist_schema(x):
    return load_inputs(x, None, ReadOptions(schema=InputSchema([28, 28]))).inputs


def assert_close(pixels, expected, scale):
    assert np.abs(pixels - expected.astype(int)).max() <= (8 if scale == "0-16" else 2)


@pytest.mark.parametrize("scale", SCALES)
def test_any_scale_gives_the_same_pixels_in_training_and_inference(sample, scale):
    x, y = sample.test.inputs[:200], sample.test.labels[:200]
    assert_close(load_dataset((SCALES[scale](x).reshape(200, -1), y), None, ReadOptions()).train.inputs, x, scale)
    assert_close(load_with_mnist_schema(SCALES[scale](x)), x, scale)


def test_row_scaling_is_independent_of_the_other_rows(sample):
    rows = [convert(image).astype(np.float32) for convert in SCALES.values() for image in sample.test.inputs[:9]]
    np.testing.assert_array_equal(
        load_with_mnist_schema(np.array(rows)), [load_with_mnist_schema(row)[0] for row in rows]
    )


def test_mnist_pixels_are_unchanged(sample):
    np.testing.assert_array_equal(load_with_mnist_schema(sample.train.inputs / np.float32(255)), sample.train.inputs)


def test_per_pixel_standardization_is_inverted_only_with_stored_statistics(sample):
    x, y = sample.train.inputs[:3000].astype(float), sample.train.labels[:3000]
    standardized = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-9)
    dataset = load_dataset((standardized, y), None, ReadOptions())
    assert np.abs(dataset.train.inputs - x).mean() < 0.5
    for rows in (standardized[:50], *standardized[:50]):
        with pytest.raises(mnist_bp.UserError, match=r"were 0-255, but .* standardized per pixel"):
            load_with_mnist_schema(rows)


@pytest.mark.parametrize("scale", ["0-16", "dark on white", "-1 to 1"])
def test_small_bold_digits_that_touch_the_border(sample, scale):
    x = sample.train.inputs[:500, 6:22, 6:22].reshape(-1, 8, 2, 8, 2).max(axis=(2, 4))
    dataset = load_dataset((SCALES[scale](x).reshape(500, 64), sample.train.labels[:500]), None, ReadOptions())
    assert dataset.schema.shape == (8, 8) and np.abs(dataset.train.inputs - x.astype(int)).mean() < 3


def test_images_without_a_background_keep_their_brightness():
    labels = np.arange(200) % 2
    images = np.uint8(np.random.default_rng(0).integers(60, size=(200, 12, 12)) + 150 * labels[:, None, None])
    dataset = load_dataset((images, labels), None, ReadOptions())
    np.testing.assert_array_equal(dataset.train.inputs, images)
    for x in (images[:1], images[:1] / 255):
        np.testing.assert_array_equal(load_inputs(x, None, ReadOptions(schema=dataset.schema)).inputs, images[:1])


def test_rows_whose_scale_cannot_be_inferred_are_rejected():
    with pytest.raises(mnist_bp.UserError, match="scale cannot be inferred"):
        load_with_mnist_schema(np.random.default_rng(0).normal(size=(9, 784)))


def test_tables_of_square_width_are_images_only_with_read_as(sample):
    noise, labels = np.random.default_rng(0).normal(size=(300, 64)), np.arange(300) % 2
    for x in (noise, noise.cumsum(axis=1), np.abs(noise * 5).round()):
        assert load_dataset((x, labels), None, ReadOptions()).schema.shape == (64,)
    assert load_dataset((noise, labels), None, ReadOptions(read_as="images")).schema.shape == (8, 8)
    assert load_dataset((noise, labels), None, ReadOptions(read_as="4x16")).schema.shape == (4, 16)
    assert load_dataset("sample", DatasetStore(), ReadOptions(read_as="table")).schema.shape == (784,)
