"""Class directories, validation splits, and the color and brightness of images."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnist_bp
from mnist_bp.data.augmentation import ElasticTransform, TranslateAndErase
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from mnist_bp.training.initialization import initialize_training


def write_images(images, directories):
    for index, (image, directory) in enumerate(zip(images, directories, strict=False)):
        Path("images", str(directory)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{directory}/{index}.png")
    return "images"


def create_hues(count=200):
    """The two classes have the same channel mean."""
    rng = np.random.default_rng(0)
    y = np.arange(count) * 2 // count
    return np.uint8(
        np.array([[175, 110, 99], [81, 146, 157]])[y, None, None] + rng.normal(0, 15, (count, 12, 12, 3))
    ), y


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["cat", "dog", "cat/indoor/old"], {"cat": 40, "dog": 20}),
        (["cat/indoor", "cat/outdoor", "dog/indoor", "dog/outdoor"], {"cat": 30, "dog": 30}),
        (["top/train/cat/images", "top/train/dog/images", "top/unlabeled"], {"cat": 20, "dog": 20}),
        (["data/cat", "data/dog"] * 29 + ["figures"] * 2, {"cat": 29, "dog": 29}),
        (["first/0", "first/1", "second/0", "second/1"], None),
    ],
)
def test_nested_directories(sample, directories, expected):
    path = write_images(sample.test.inputs[:60], directories * 60)
    if expected:
        assert load_dataset(path, None, ReadOptions()).train.count_classes() == expected
    else:
        with pytest.raises(mnist_bp.UserError, match="more than one dataset"):
            mnist_bp.load_data(path)


def test_a_val_directory_is_the_validation_split(sample):
    x, y = sample.test.inputs[:100], np.arange(100) % 2
    splits = ["train"] * 70 + ["val"] * 20 + ["test"] * 10
    dataset = load_dataset(write_images(x, map("{}/{}".format, splits, y)), None, ReadOptions())
    _, with_validation = initialize_training({}, dataset)
    np.testing.assert_array_equal(with_validation.validation.inputs, np.concatenate([x[70:90:2], x[71:90:2]]))
    assert sorted(with_validation.train_indices) == list(range(70))
    assert len(initialize_training({"validation": 0}, dataset)[1].train_indices) == 90


def test_color_is_kept_unless_gray_is_requested():
    x, y = create_hues()
    path = write_images(x, y)
    for source in (path, (x, y), (np.moveaxis(x, 3, 1), y), (np.concatenate([x, x[..., :1]], axis=3), y)):
        np.testing.assert_array_equal(load_dataset(source, None, ReadOptions()).train.inputs, x)
        gray = load_dataset(source, None, ReadOptions(read_as="12x12x1", pixel_range=(0, 255))).train.inputs
        np.testing.assert_allclose(gray, x.mean(axis=3), atol=1)
    np.testing.assert_array_equal(
        load_dataset((x.reshape(200, -1), y), None, ReadOptions(read_as="12x12x3")).train.inputs, x
    )
    assert load_dataset(path, None, ReadOptions(read_as="6x8")).schema.shape == (6, 8, 3)


@pytest.mark.parametrize(
    "options", [("--preset", "fast"), ("--arch", "conv4k3same,bn,relu,maxpool2", "--batch-size", 50)]
)
def test_every_command_takes_color(cli, options):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, y = create_hues()
    np.savez("d.npz", x=x, y=np.where(np.arange(200) % 9, y, 1 - y))  # wrong labels, so that there are mistakes to draw
    stderr = cli(
        "train", "--data", "d.npz", "--run", "runs/a", "--min-epoch-size", 2000, "--epochs", 3, *options
    ).stderr
    model = mnist_bp.load("runs/a")
    assert "200 12x12 color images" in stderr and (model.predict(x) == y).mean() > 0.9
    assert "Most confident mistakes" in cli("evaluate", "--mistakes", 2).stdout
    assert cli.json("gradcheck", "--run", "runs/a")["passed"]
    cli("plot", "--output", "plot.png")
    pixels = np.asarray(Image.open("plot.png").convert("RGB")).reshape(-1, 1, 3)
    assert np.isin(pixels.astype(int) @ [65536, 256, 1], x.astype(int) @ [65536, 256, 1]).mean() > 0.002
    cli("export", "m.onnx")
    scores = onnxruntime.InferenceSession("m.onnx").run(None, {"pixels": np.float32(x).reshape(200, -1)})[0]
    np.testing.assert_allclose(scores, model.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("augmentation", [TranslateAndErase(True), ElasticTransform(True, keeps_brightness=True)])
def test_augmentation_transforms_each_channel_as_a_gray_image(augmentation):
    def augment_images(images):
        return np.hstack(list(augmentation(images, 1, 64, np.random.default_rng(0)))).T.reshape(images.shape)

    x, _ = create_hues()
    np.testing.assert_allclose(augment_images(x), np.stack([augment_images(x[..., n]) for n in range(3)], 3), atol=1e-6)


@pytest.mark.parametrize("levels", [(0.3, 0.8), (0.9, 1.0)])
def test_brightness_that_depends_on_the_class_is_kept(sample, levels):
    y = np.arange(200) % 2
    x = np.uint8(sample.test.inputs[:200] * np.take(levels, y)[:, None, None])
    dataset = load_dataset((x, y), None, ReadOptions())
    np.testing.assert_array_equal(dataset.train.inputs, x)
    assert initialize_training({}, dataset)[1].augmentation.keeps_brightness
    assert load_dataset((x, np.arange(200) // 100), None, ReadOptions()).train.inputs.max(axis=(1, 2)).min() > 250
