"""A sample's prediction is the same alone, in any batch, in any order, under any file name and in any interface."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

import mnist_bp
from mnist_bp.data.store import load_sample_split
from tests.support import create_passengers, save_table

DIGITS = load_sample_split("test")[:400]
OPTIONS = {"hidden": 32, "epochs": 3, "min_epoch_size": 2000, "components": 32, "batch_size": 100}
FILE_NAMES = ("a", "emnist", "x_test", "train", "labels")


def create_photos(channels=()):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    brightness = (40 + 120 * y).reshape(-1, 1, 1, *[1] * len(channels))
    return np.uint8(rng.integers(90, size=(400, 10, 12, *channels)) + brightness), y


def flatten_images(x):
    return x.reshape(len(x), -1)


IMAGE_SETS = {
    "digits": lambda: (DIGITS.inputs, DIGITS.labels),
    "dark on white": lambda: (255 - DIGITS.inputs, DIGITS.labels),
    "-1 to 1": lambda: (DIGITS.inputs / 127.5 - 1, DIGITS.labels),
    "standardized": lambda: (StandardScaler().fit_transform(flatten_images(DIGITS.inputs)), DIGITS.labels),
    "small and bold": lambda: load_digits(return_X_y=True),
    "faint or bright": lambda: (
        np.uint8(DIGITS.inputs * (0.3 + 0.6 * (DIGITS.labels % 2))[:, None, None]),
        DIGITS.labels % 2,
    ),
    "photographs": create_photos,
    "photographs in any range": lambda: (create_photos()[0] / 20 - 5, create_photos()[1]),
    "color": lambda: create_photos([3]),
    "channels first": lambda: (np.stack([DIGITS.inputs, DIGITS.inputs // 2, 255 - DIGITS.inputs], 1), DIGITS.labels),
}


def draw_batches(count):
    rng = np.random.default_rng(0)
    return [rng.permutation(count)[:size] for size in (1, 1, 1, 1, 2, 3, 7, 30, count)]


def run_onnx(cli, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("export", "--run", "m.npz", "m.onnx")
    return onnxruntime.InferenceSession("m.onnx").run(["scores"], {"pixels": np.float32(flatten_images(x))})[0]


@pytest.mark.parametrize("name", IMAGE_SETS)
def test_images(cli, name):
    x, y = IMAGE_SETS[name]()
    mnist_bp.train((x[:280], y[:280]), **OPTIONS).model.save("m.npz")
    model, x, y = mnist_bp.load("m.npz"), x[280:400], y[280:400]
    expected = model.predict_proba(x)
    assert (model.classes[expected.argmax(axis=1)] == y).mean() > 0.6
    np.testing.assert_allclose(model.predict_proba(x[0]), expected[:1], atol=1e-5)
    for index, rows in enumerate(draw_batches(len(x))):
        stem = FILE_NAMES[index % len(FILE_NAMES)]
        np.save(f"{stem}.npy", x[rows])
        for source in (
            x[rows],
            flatten_images(x[rows]),
            f"{stem}.npy",
            save_table(f"{stem}.csv", flatten_images(x[rows])),
        ):
            np.testing.assert_allclose(model.predict_proba(source), expected[rows], atol=2e-3)
    records = cli.json("predict", "--run", "m.npz", f"{stem}.npy")
    assert [record["confidence"] for record in records] == pytest.approx(expected[rows].max(axis=1), abs=1e-5)
    np.testing.assert_allclose(run_onnx(cli, x), expected, atol=2e-3)


ENCODINGS = {
    "0-1": (lambda x: x / 255, (0, 1)),
    "0-16": (lambda x: x / 255 * 16, (0, 16)),
    "0-65535": (lambda x: x * 257.0, (0, 65535)),
    "-1 to 1": (lambda x: x / 127.5 - 1, (-1, 1)),
    "dark on white": (lambda x: 255 - x, (255, 0)),
}


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("digits", []),
        ("faint or bright", ["0-16"]),
        ("photographs", ["0-16", "-1 to 1"]),
        ("color", ["0-16", "-1 to 1"]),
    ],
)
def test_another_encoding_is_converted_or_refused_and_may_be_stated(name, refused):
    x, y = IMAGE_SETS[name]()
    model = mnist_bp.train((x, y), **OPTIONS).model
    expected = model.predict_proba(x)
    for encoding, (encode, pixel_range) in ENCODINGS.items():
        np.testing.assert_allclose(model.predict_proba(encode(x), pixel_range=pixel_range), expected, atol=1e-4)
        if encoding in refused:
            with pytest.raises(mnist_bp.UserError, match=f"were 0-255, but .*{encoding}.* --pixel-range"):
                model.predict(encode(x))
        elif encoding != "dark on white" or x.shape[1] == 28:  # a negative is a valid photograph
            for rows in draw_batches(len(x)):
                np.testing.assert_allclose(model.predict_proba(encode(x[rows])), expected[rows], atol=1e-4)


def test_pixel_range_on_the_command_line(cli):
    x, y = create_photos()
    np.savez("train.npz", x=x, y=y)
    np.savez("other.npz", x=x / 127.5 - 1, y=y)
    cli("train", "--data", "train.npz", "--preset", "baseline", "--epochs", 9, "--batch-size", 16)
    assert "--pixel-range" in cli.error("evaluate", "--data", "other.npz")
    assert cli.json("evaluate", "--data", "other.npz", "--pixel-range", "-1,1")["errors"] == 0
    assert [row["label"] for row in cli.json("predict", "other.npz", "--pixel-range", "-1,1")] == y.tolist()


def test_emnist_is_transposed_by_its_published_name_or_the_training_set(cli, accurate_run):
    rows, y = flatten_images(DIGITS.inputs.swapaxes(1, 2)), DIGITS.labels
    mnist_model, published = mnist_bp.load(accurate_run), save_table("emnist-digits-train.csv", y, rows)
    np.testing.assert_array_equal(mnist_model.predict(published), mnist_model.predict(DIGITS.inputs))
    assert "transposed to upright" in cli("evaluate", "--run", accurate_run, "--data", published).stderr
    upright = save_table("upright/emnist-digits-train.csv", y, flatten_images(DIGITS.inputs))
    assert "already upright" in cli("evaluate", "--run", accurate_run, "--data", upright).stderr

    model = mnist_bp.train(published, **OPTIONS).model
    model.save("m.npz")
    expected = model.predict_proba(published)
    for batch in draw_batches(len(rows)):
        np.testing.assert_allclose(model.predict_proba(save_table("a.csv", rows[batch])), expected[batch], atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(DIGITS.inputs), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnx(cli, rows), expected, atol=1e-4)


def test_matlab_column_major_digits_are_transposed():
    import scipy.io

    scipy.io.savemat("d.mat", {"X": flatten_images(DIGITS.inputs.swapaxes(1, 2)) / 255, "y": DIGITS.labels[:, None]})
    np.testing.assert_array_equal(
        mnist_bp.load_data("d.mat")[0][0], mnist_bp.load_data((DIGITS.inputs, DIGITS.labels))[0][0]
    )


@pytest.mark.parametrize("dtype", ["color", "uint8", "uint16"])
def test_an_image_file_is_predicted_as_in_its_class_directory(cli, dtype):
    x, y = create_photos([3] * (dtype == "color"))
    x = x.astype(np.uint16) * 16 if dtype == "uint16" else x
    for index in range(100):
        Path(f"images/{y[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index]).save(f"images/{y[index]}/{index}.png")
    model = mnist_bp.train("images", run="runs/images", **OPTIONS).model
    records = cli.json("predict", *(f"images/{y[index]}/{index}.png" for index in range(9)))
    assert [record["label"] for record in records] == y[:9].tolist()
    assert [record["confidence"] for record in records] == pytest.approx(model.predict_proba(x[:9]).max(axis=1))


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}])
def test_tables(cli, options):
    table = create_passengers()
    table.to_csv("t.csv", index=False, **options)
    mnist_bp.train("t.csv", epochs=3).model.save("m.npz")
    model = mnist_bp.load("m.npz")
    expected = model.predict_proba("t.csv")
    assert (expected.argmax(axis=1) == table.Survived).mean() > 0.85
    for index, rows in enumerate([*draw_batches(len(table)), *np.arange(25)[:, None]]):
        batch, path = table.iloc[rows], f"{FILE_NAMES[index % len(FILE_NAMES)]}.csv"
        for frame, has_header in ((batch.iloc[:, ::-1], True), (batch, False), (batch.drop(columns="Survived"), False)):
            frame.to_csv(path, index=False, header=has_header, **options)
            for source in (path, frame):
                np.testing.assert_allclose(model.predict_proba(source), expected[rows], atol=1e-5)
    records = cli.json("predict", "--run", "m.npz", "t.csv")
    assert [record["confidence"] for record in records] == pytest.approx(expected.max(axis=1))

    features = model.load_inputs("t.csv").inputs
    np.testing.assert_allclose(run_onnx(cli, features), expected, atol=1e-4)
    assert "sex=female, sex=male, age, fare" in cli("export", "--run", "m.npz", "m.onnx").stdout


def test_onnx_imputes_a_numeric_table(cli):
    import onnx

    table = create_passengers()
    x = pd.DataFrame({"age": table.age, "year": 10**6 + table.PassengerId % 7, "alone": table.alone})
    mnist_bp.train((x, table.Survived), epochs=3).model.save("m.npz")
    np.testing.assert_allclose(run_onnx(cli, x.to_numpy(float)), mnist_bp.load("m.npz").predict_proba(x), atol=1e-5)
    assert {item.key: item.value for item in onnx.load("m.onnx").metadata_props}["columns"] == json.dumps([*x])
