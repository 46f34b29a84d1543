"""No false positives, and no false negatives."""

import random

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn
from mnist_bp.gradient_check import CheckOptions
from mnist_bp.nn.activations import ACTIVATIONS
from mnist_bp.optim.optimizers import OPTIMIZERS
from mnist_bp.training import blocked_sgd, data_parallel, row_parallel
from mnist_bp.training.loop import run_training
from mnist_bp.training.verification import verify_training
from tests.support import create_training_state


def check_training(sample, is_trained=False, epsilon=1e-4, **options):
    state, splits = create_training_state(
        sample, 128, **{"preset": "classic", "epochs": 4, "validation": "0", **options}
    )
    if is_trained:
        list(run_training(state, splits))
    return verify_training(state, splits.test, CheckOptions(epsilon))


def draw_options(seed):
    rng = random.Random(seed)
    return {
        "seed": seed,
        "is_trained": seed % 2,
        "conv": rng.choice(["none", "none", "none", "3k5s3p2", "2k4s4,3k2p3"]),
        "hidden": tuple(rng.choice([1, 3, 10, 30, 64]) for _ in range(rng.randint(0, 4))),
        "activation": rng.choice(list(ACTIVATIONS)),
        "loss": rng.choice(["mse", "cross-entropy"]),
        "optimizer": rng.choice(list(OPTIMIZERS)),
        "batch_size": rng.choice([2, 8, 64]),
        "init": rng.choice(["fixed", "scaled", "edges", "he"]),
        "components": rng.choice([0, 20]),
        "weight_decay": rng.choice([0, 0.01]),
        "label_smoothing": rng.choice([0, 0.2]),
        "dropout": rng.choice([0, 0, 0.3]),
    }


@pytest.mark.parametrize("seed", range(120))
def test_no_false_positive(sample, seed):
    report = check_training(sample, **draw_options(seed))
    assert report.passed and report.verified_count >= 10, report


def test_no_false_positive_where_softmax_is_saturated(sample):
    assert check_training(sample, activation="relu", loss="cross-entropy", init="normal", hidden=(200, 200, 200)).passed


def test_a_step_that_crosses_many_kinks_is_no_false_positive(sample):
    report = check_training(sample, epsilon=0.1, activation="relu", conv="8k3p2", hidden=(20,), batch_size=32)
    assert report.passed, report


# Each gives a wrong gradient for layer 1.
BUGS = {
    "flipped sign": lambda gradient, earlier: -gradient,
    "factor of 2": lambda gradient, earlier: 2 * gradient,
    "0.1% scale": lambda gradient, earlier: 1.001 * gradient,
    "dropped bias": lambda gradient, earlier: np.vstack([gradient[:-1], np.zeros(12)]),
    "transposed": lambda gradient, earlier: np.vstack([gradient[:-1].T, gradient[-1]]),
    "stale buffer": lambda gradient, earlier: earlier,
    "not a number": lambda gradient, earlier: gradient * np.nan if gradient is not earlier else gradient,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_in_its_layer(sample, monkeypatch, bug, activation):
    add_gradient, gradients = nn.Context.add_gradient, []

    def add_wrong_gradient(context, parameter, gradient, copy):
        if len(context.gradients) == 2:  # the third of four, from the output layer back
            gradients.append(gradient.copy())
            gradient = BUGS[bug](gradients[-1], gradients[0])
        add_gradient(context, parameter, gradient)

    monkeypatch.setattr(nn.Context, "add_gradient", add_wrong_gradient)
    report = check_training(
        sample, hidden=(12, 12, 12), activation=activation, init="he"
    )  # classic, which has a fast path
    assert not report.passed and report.failed_row.layer == 1
    assert report.failed_row.name == "b1" or bug != "dropped bias"


@pytest.mark.parametrize("layer", [nn.MaxPool2d, nn.Dropout, nn.Dense, nn.BatchNorm])
def test_a_wrong_backward_method_is_named(sample, monkeypatch, layer):
    backward = layer.backward
    monkeypatch.setattr(layer, "backward", lambda *arguments: np.roll(backward(*arguments), 1, axis=0))
    report = check_training(sample, arch="conv3k5s3,maxpool2,bn,tanh,dense12,dropout0.3", batch_size=4)
    assert not report and report.faulty_class == layer.__name__


def test_a_bug_in_any_fast_path_is_caught(sample, monkeypatch):
    compute = blocked_sgd._compute_coefficients
    monkeypatch.setattr(blocked_sgd, "_compute_coefficients", lambda *a: (compute(*a)[0].clip(min=0), compute(*a)[1]))
    monkeypatch.setattr(row_parallel._Partition, "apply_update", lambda *_, **__: None)
    monkeypatch.setattr(data_parallel.DataParallelStep, "parameters_by_worker", [[]])
    for preset, name in (("classic", "blocked SGD"), ("baseline", "row parallel"), ("standard", "data parallel")):
        assert check_training(sample, preset=preset, threads=2).failed_row.name == f"shortcut: {name}"


def test_it_does_not_pass_when_nothing_could_be_verified():
    report = mnist_bp.gradcheck(lambda: 1.0, [np.ones(3)], [np.zeros(3)])
    assert not report and "Passed" not in str(report)


def test_any_function_is_checked_and_its_parameters_are_restored():
    w = np.array([[0.0, -2.0], [0.3, 5.0]])

    def loss():
        return np.maximum(w, 0).sum() + (w**3).sum()

    report = mnist_bp.gradcheck(loss, [w], [(w > 0) + 3 * w**2])
    assert report.passed and (report.rows[0].checked_count, report.rows[0].kink_count) == (3, 1)
    assert "FAILED in parameters[0][1, 0]" in str(mnist_bp.gradcheck(loss, [w], [3 * w**2]))
    assert w.tolist() == [[0, -2], [0.3, 5]]


@pytest.mark.parametrize(
    ("loss", "parameters", "gradients", "message"),
    [
        (lambda: 0, [np.ones(2, np.float32)], [np.ones(2)], "float64"),
        (lambda: 0, [np.ones((2, 3))], [np.ones((3, 2))], "shaped"),
        (lambda: 0, [np.ones(2)], [], "one for each"),
        (random.random, [np.ones(2)], [np.ones(2)], "same at every call"),
    ],
)
def test_a_check_that_could_not_work_is_refused(loss, parameters, gradients, message):
    with pytest.raises(mnist_bp.UserError, match=message):
        mnist_bp.gradcheck(loss, parameters, gradients)


@pytest.mark.parametrize("smoothing", [0.05, 0.1, 0.25, 0.3, 0.4])
def test_outputs_near_their_smoothed_targets_raise_no_false_positive(sample, smoothing):
    state, splits = create_training_state(
        sample, 128, preset="baseline", hidden=(), label_smoothing=smoothing, validation="0"
    )
    targets = smoothing / 10 + (1 - smoothing) * (np.arange(10) == 0)
    (weights,) = state.network.get_arrays()
    weights[:-1], weights[-1] = 0, np.log(targets) + np.linspace(0, 5e-4, 10)
    assert verify_training(state, splits.test[splits.test.labels == 0], CheckOptions()).passed
