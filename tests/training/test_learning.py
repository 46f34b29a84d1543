"""Sensible options learn, and when a user's own values do not, the cause is named."""

import numpy as np
import pytest

import mnist_bp
from mnist_bp.errors import UsageError
from tests.support import TINY_OPTIONS

DEEP = (64,) * 8


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": DEEP},
        {"hidden": DEEP, "activation": "leaky-relu", "optimizer": "rmsprop"},
        {"hidden": "none"},
        {"batch_size": 32, "epochs": 1},
        {"batch_size": 2048},
        {"optimizer": "adam"},
        {"optimizer": "sgd"},
        {"activation": "tanh", "loss": "mse"},
        {"activation": "sigmoid"},
        {"components": 0, "epochs": 1},
        {"conv": "8k5s2,8k3s2,16k3", "epochs": 2},
        {"dropout": 0.3},
        {"preset": "classic", "batch_size": 10},
        {"preset": "classic", "batch_size": 128, "epochs": 10},
        {"preset": "classic", "batch_size": 1024, "schedule": "decay", "epochs": 100},
        {"preset": "classic", "activation": "tanh", "batch_size": 1024, "epochs": 20},
        {"preset": "classic", "activation": "relu", "loss": "cross-entropy", "epochs": 1},
        {"preset": "classic", "optimizer": "adam", "batch_size": 64},
        {"preset": "baseline", "hidden": DEEP, "epochs": 5},
        {"preset": "baseline", "conv": "8k5p2", "hidden": (32,), "epochs": 1},
    ],
    ids=str,
)
def test_a_sensible_option_learns(options, caplog):
    assert mnist_bp.train("sample", **{"preset": "fast", "epochs": 3, **options}).test_error < 0.2
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "classic", "lr": 1e-5}, "too low"),
        ({"preset": "classic", "batch_size": 10, "lr": 30}, "saturated"),
        ({"preset": "classic", "batch_size": 10, "hidden": (30,) * 6}, "vanish"),
        ({"preset": "classic", "batch_size": 10, "init": "normal", "hidden": (2000,), "epochs": 1}, "--init xavier"),
        ({"preset": "baseline", "lr": 2}, "dead"),
        ({"preset": "baseline", "init": "zeros"}, "same weights"),
        ({"preset": "baseline", "weight_decay": 5}, "weight decay"),
        ({"preset": "baseline", "hidden": "none", "loss": "mse", "lr": 1e5}, "too high"),
    ],
    ids=str,
)
def test_the_cause_is_named(options, cause, caplog):
    mnist_bp.train("sample", **{"epochs": 2, "train_size": 3000, **options})
    message = caplog.messages[0]
    assert cause in message


def test_the_cause_is_named_again_at_the_end_of_a_long_run(caplog):
    mnist_bp.train("sample", preset="baseline", init="zeros", hidden=8, train_size=1000, epochs=30)
    assert ["same weights" in message for message in caplog.messages] == [True, True, False]


def test_it_is_named_early(cli):
    lines = cli("train", *TINY_OPTIONS, "--preset", "classic", "--lr", 1e-6, "--epochs", 4).stderr.splitlines()
    assert ["too low" in line for line in lines[-5:]] == [True, False, False, False, False]


def generate_tables():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 3))
    yield points * (1e-4, 1e4, 1) + (5e-3, -1e5, 0), points[:, 0] * points[:, 1] > 0, 0.06
    noisy = rng.normal(size=(4000, 10))  # the best possible error is a quarter
    yield noisy, noisy[:, 0] + rng.normal(size=4000) > 0, 0.29


@pytest.mark.parametrize(("x", "y", "max_error"), list(generate_tables()))
def test_a_table_is_learned_with_no_options_whatever_its_units(x, y, max_error):
    assert mnist_bp.train((x, y), test_size=1 / 7).test_error < max_error


def test_xor_is_trained_on_all_four_rows_and_its_error_is_called_training_error(cli):
    (cli.directory / "xor.csv").write_text("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    assert "Training error 0.00%" in cli("train", "--data", "xor.csv").stdout
    assert [row["label"] for row in cli.json("predict", "xor.csv")] == [0, 1, 1, 0]
    scored = cli.json("evaluate")
    assert (scored["test_error"], scored["training_error"], scored["samples"]) == (None, 0, 4)
    assert "training 0.00%" in cli("status").stdout


def test_options_that_could_have_no_effect_are_refused():
    for options, message in (
        ({"conv": "4k3", "components": 9}, "needs the pixels"),
        ({"hidden": (), "dropout": 0.5}, "no such units"),
        ({"conv": "4k3", "read_as": "table"}, "needs images"),
        ({"train_size": 10_000}, "only 9,700"),
    ):
        with pytest.raises(UsageError, match=message):
            mnist_bp.train("sample", **options)


def test_foof_learns_sample_by_sample():
    result = mnist_bp.train("sample", preset="classic", optimizer="foof", hidden=30, epochs=2, train_size=2000)
    assert result.history[-1].validation_error < 0.15
