import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn
from mnist_bp.data.dataset import Split
from mnist_bp.metrics import Evaluation
from mnist_bp.nn.activations import ACTIVATIONS
from tests.support import read_metadata, save_table


def create_evaluation(labels, predicted, confidence=None):
    return Evaluation(Split(None, np.array(labels)), None, 3, 0, np.array(predicted), np.array(confidence), None)


def test_the_metrics_of_an_evaluation():
    evaluation = create_evaluation([0, 0, 0, 1, 1, 2], [0, 1, 1, 1, 0, 0], [0.95, 0.55, 0.95, 0.95, 0.52, 0.75])
    assert evaluation.confusion() == [[1, 2, 0], [1, 1, 0], [1, 0, 0]]
    assert (evaluation.precision(), evaluation.recall()) == ([1 / 3, 1 / 3, None], [1 / 3, 1 / 2, 0])
    assert evaluation.get_top_confusions(1) == [(0, 1, 2)] and evaluation.get_top_mistakes(2).tolist() == [2, 5]
    assert evaluation.calibration_error() == pytest.approx((0.85 + 1.07 + 0.75) / 6)
    assert create_evaluation([0] * 100, [0] * 90 + [1] * 10).interval() == pytest.approx(
        (0.0552, 0.1744), abs=1e-4
    )  # Wilson's


def test_metrics_equal_those_of_scikit_learn(cli, accurate_run, sample):
    from sklearn import metrics

    y, probabilities = sample.test.labels, mnist_bp.load(accurate_run).predict_proba(sample.test.inputs)
    predicted, actual = probabilities.argmax(axis=1), cli.json("evaluate", "--run", accurate_run)
    assert actual["loss"] == pytest.approx(metrics.log_loss(y, probabilities), rel=1e-4)
    assert actual["f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert actual["class_f1"] == pytest.approx(metrics.f1_score(y, predicted, average=None))
    assert actual["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert actual["confusion"] == metrics.confusion_matrix(y, predicted).tolist()


@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name, "hidden": (20, 12)} for name in ACTIVATIONS),
        {"loss": "mse", "hidden": 9, "dropout": 0.1},
        {"conv": "4k3s2p2,5k2", "hidden": 9},
        {"conv": "3k5p3", "hidden": "none"},
        {"read_as": "table", "hidden": 9},
        {"read_as": "table", "arch": "bn,dense9,res(ln,gelu,dense9),bn"},
        {"arch": "conv4k3same,bn,relu,maxpool2,res(conv4k4same,bn,gelu),avgpool2,dense9,ln,relu"},
        {"arch": "ln,conv6k3s2same,ln,dropout0.1,tanh,gap"},
        {"network": [nn.Sequential([nn.Conv2d(3, 3, stride=3, padding=2)]), nn.Dense(10), nn.BatchNorm(epsilon=0.1)]},
    ],
    ids=lambda options: str(options)[:40].partition("<")[0],
)
def test_the_file_the_commands_the_library_and_onnx_all_agree(cli, sample, options):
    onnxruntime = pytest.importorskip("onnxruntime")  # it lags behind new versions of Python
    x, y = sample.train.inputs[:1500, :, 2:25], sample.train.labels[:1500]
    trained = mnist_bp.train((x, y), epochs=1, min_epoch_size=5000, **options).model
    trained.save("m.npz")
    rows, expected = x[:99].reshape(99, -1), trained.predict_proba(x[:99])
    np.testing.assert_array_equal(mnist_bp.load("m.npz").predict_proba(rows), expected)
    np.testing.assert_allclose(expected.sum(axis=1), 1, atol=1e-5)

    predictions = cli.json("predict", "--run", "m.npz", save_table("rows.csv", rows))
    assert [prediction["confidence"] for prediction in predictions] == pytest.approx(expected.max(axis=1))
    runners_up = [prediction["runner_up"] for prediction in predictions]
    np.testing.assert_array_equal(expected[range(99), runners_up], np.sort(expected, axis=1)[:, -2])
    cli("export", "--run", "m.npz", "m.onnx")
    pixels = np.float32(rows) / (1 if "read_as" in options else 255)
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(["scores"], {"pixels": pixels})[0], expected, atol=1e-4
    )


def test_a_fully_connected_model_has_exactly_the_documented_members(accurate_run):
    with np.load(accurate_run / "model.npz") as model:
        assert sorted(model) == ["b0", "b1", "b2", "meta", "w0", "w1", "w2"] and model["w0"].dtype == np.float32
    assert read_metadata(accurate_run / "model.npz")["digits"] is True


def test_save_replaces_nothing_but_a_model(accurate_run):
    model = mnist_bp.load(accurate_run)
    np.savez("data.npz", x=[1])
    with pytest.raises(mnist_bp.UserError, match="would be overwritten"):
        model.save("data.npz")
    for _ in range(2):
        model.save(Path("m.npz"))


def test_many_classes_are_evaluation_in_little_memory():
    x, y = np.random.default_rng(0).normal(size=(20_000, 2)), np.arange(20_000) % 5000
    model = mnist_bp.train((x, y), hidden=2, epochs=1, train_size=9, validation=0, min_epoch_size=0).model
    tracemalloc.start()
    assert sum(map(sum, model.evaluate(x, y).iterate_confusion_rows())) == 20_000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 150e6  # all the outputs would be 400 MB, and the matrix 200 MB
