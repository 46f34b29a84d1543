"""Stratified splits, cross-validation, the audit, class weights, the baseline and calibration on small data."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from mnist_bp.training.initialization import initialize_training
from tests.support import posix_only, read_metadata, read_weights, save_table, wait_until


def create_table(count=300, seed=0, noise=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).round(3)
    return x, ((x[:, 0] + x[:, 1] > 0) ^ (rng.random(count) < noise)) * 1


def write_table(path="t.csv", *arguments, **options):
    return save_table(path, *create_table(*arguments, **options), header="a,b,c,d,label")


def create_splits(source, **options):
    return initialize_training(options, load_dataset(source, None, ReadOptions()))[1]


@pytest.mark.parametrize("seed", range(5))
def test_every_split_has_the_classes_in_proportion(seed):
    rng = np.random.default_rng(seed)
    y = np.sort(rng.choice(4, 500, p=[0.6, 0.3, 0.08, 0.02]))
    splits = create_splits((rng.normal(size=(500, 3)), y), test_size=0.2, validation="25%", train_size=150)
    labels = splits.test.labels, splits.validation.labels, splits.class_indices[splits.train_indices]
    assert list(map(len, labels)) == [100, 100, 150]
    for split in labels:
        assert np.bincount(split, minlength=4) == pytest.approx(np.bincount(y) * len(split) / 500, abs=1.3)


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (300, {}, (300, 0, True)),
        (300, {"validation": "10%"}, (270, 30, False)),
        (300, {"preset": "classic"}, (240, 60, False)),
        (5000, {}, (4500, 500, False)),
        (5000, {"test_size": 0}, (5000, 0, True)),
        (40, {}, (40, 0, False)),
    ],
)
def test_arrays_have_no_test_split_and_the_validation_follows_their_size(count, options, expected):
    splits = create_splits(create_table(count), **options)
    assert splits.test is None
    assert (len(splits.train_indices), len(splits.validation or ()), splits.is_cross_validated) == expected


def test_cross_validated_error_is_out_of_sample_and_resumes_exactly():
    x, y = np.random.default_rng(0).normal(size=(200, 40)), np.arange(200) % 2
    whole = mnist_bp.train((x, y), run="whole", epochs=8)
    assert whole.history[-1].training_error < 0.1 and 0.4 < whole.history[-1].validation_error < 0.6

    def interrupt_run(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mnist_bp.train((x, y), run="stopped", epochs=8, on_epoch=interrupt_run)
    mnist_bp.train((x, y), run="stopped")
    assert read_weights("stopped") == read_weights("whole")
    extended, fresh = (mnist_bp.train((x, y), run=run, epochs=10) for run in ("stopped", "fresh"))
    assert extended.history[-1].validation_loss == fresh.history[-1].validation_loss


def test_folds_partition_the_rows_and_fit_their_own_preprocessing(cli):
    x, y = create_table(noise=0.1)
    result = cli.json("train", "--data", write_table(noise=0.1), "--folds", 3, "--epochs", 3, "--run", "run")
    assert (result["training_samples"], result["test_error"]) == (300, None)
    held_out = []
    for path, error in zip(sorted(Path("run").glob("folds-*/fold-*")), result["fold_errors"], strict=True):
        model = mnist_bp.load(path)
        rows = model.evaluate().source.file_indices
        assert (model.predict(x[rows]) != y[rows]).mean() == error
        assert model.data_info.schema.fill_values == pytest.approx(np.delete(x, rows, axis=0).mean(axis=0), abs=1e-6)
        assert y[rows].sum() == pytest.approx(y.sum() / 3, abs=1)
        held_out += rows.tolist()
    assert sorted(held_out) == list(range(300))
    assert result["cross_validation_error"] == pytest.approx(np.mean(result["fold_errors"]))
    assert mnist_bp.train((x, y), folds=3, epochs=3, threads=1).fold_errors == result["fold_errors"]
    assert f"from {min(result['fold_errors']):.2%} to" in cli("train", "--run", "run").stdout
    assert len(cli.json("train", "--run", "run", "--restart", "--folds", 2)["fold_errors"]) == 2
    assert len(list(Path("run").glob("folds-*/fold-*"))) == 2


@posix_only
def test_folds_resume_after_a_stop(cli):
    options = "train", "--data", write_table(), "--folds", 4, "--epochs", 30, "--threads", 1, "--run"
    with cli.start(*options, "run") as process:
        wait_until(lambda: list(Path("run").glob("folds-*/fold-1/model.npz")))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode and not Path("run/model.npz").exists()
    (first,) = Path("run").glob("folds-*/fold-1/model.npz")
    modified_at = first.stat().st_mtime_ns
    assert cli.json(*options, "run")["fold_errors"] == cli.json(*options, "whole")["fold_errors"]
    assert first.stat().st_mtime_ns == modified_at and read_weights("run") == read_weights("whole")


@pytest.mark.parametrize("options", [{"folds": 1}, {"folds": 2, "fold": 3}, {"folds": 2, "test_size": 0.2}])
def test_contradictory_split_options_are_refused(options):
    with pytest.raises(mnist_bp.UserError, match="--folds"):
        mnist_bp.train(create_table(), **options)


@pytest.mark.parametrize(("count", "tolerance"), [(300, 0), (10_000, 150)])
def test_evaluate_counts_the_rows_that_were_trained_on(caplog, count, tolerance):
    x, y = create_table(count + 1000)
    model = mnist_bp.train((x[:count], y[:count]), epochs=1, validation=0).model
    assert model.evaluate(x[count:], y[count:]).source.training_overlap == 0 and "overlaps" not in caplog.text
    start = count * 4 // 5
    assert model.evaluate(x[start:], y[start:]).source.training_overlap == pytest.approx(count / 5, abs=tolerance)
    assert "overlaps the training set" in caplog.text


@pytest.mark.parametrize(
    ("create_column", "is_leak"),
    [
        (lambda y, rng: y, True),
        (lambda y, rng: y + rng.random(len(y)), True),
        (lambda y, rng: np.where(y, rng.choice(["a", "c", "e"], len(y)), rng.choice(["b", "d"], len(y))), True),
        (lambda y, rng: y + rng.normal(0, 0.5, len(y)), False),
        (lambda y, rng: rng.integers(40, size=len(y)), False),
    ],
)
def test_the_audit_names_a_column_that_determines_the_label(caplog, create_column, is_leak):
    x, y = create_table(600)
    create_splits(save_table("t.csv", x, create_column(y, np.random.default_rng(1)), y, header="a,b,c,d,extra,label"))
    assert ("alone: 'extra'." in caplog.text) == is_leak == bool(caplog.text)


def test_the_audit_names_duplicates_and_missing_classes(caplog):
    x, y = create_table()
    y[0] = 2
    mnist_bp.train((x[:200], y[:200]), test=(x[197:], y[197:]), epochs=1)
    assert "3 of 103 test samples duplicate training samples" in caplog.text and "numbers 1, 2, 3 of" in caplog.text
    assert "missing from the test split, and so not covered by the test error: '2'" in caplog.text


def create_imbalanced_table(count, shift):
    rng = np.random.default_rng(count)
    y = (rng.random(count) < 0.03) * 1
    return rng.normal(size=(count, 4)) + np.outer(y, [shift, 0, 0, 0]), y


@pytest.mark.parametrize(
    ("count", "shift", "options", "recall_range"),
    [
        (2000, 1.5, {}, (0.5, 0.85)),
        (9000, 1.5, {}, (0.5, 0.85)),
        (9000, 1.5, {"network": [nn.Dense(2), nn.BatchNorm()]}, (0.5, 0.85)),
        (9000, 1.5, {"class_weight": "none"}, (0, 0.2)),
        (9000, 1.5, {"class_weight": "balanced"}, (0.7, 0.85)),  # the optimum is 0.77
        (9000, 0, {}, (0, 0)),
    ],
)
def test_a_rare_class_is_predicted_if_it_is_learnable(count, shift, options, recall_range):
    mnist_bp.train(create_imbalanced_table(count, shift), epochs=8, **options).model.save("m.npz")
    recall = mnist_bp.load("m.npz").evaluate(*create_imbalanced_table(20_000, shift)).recall()[1]
    assert recall_range[0] <= recall <= recall_range[1]


@pytest.mark.parametrize("noise", [0, 0.5])
def test_train_and_evaluate_say_when_the_model_is_no_better_than_the_baseline(cli, noise):
    path = write_table("t.csv", 700, noise=noise)
    (_, y), (_, y_test) = mnist_bp.load_data(path)
    expected = (y_test != np.bincount(y).argmax()).mean()
    for command in (("train", "--data", path, "--epochs", 5), ("evaluate",)):
        stdout = cli(*command).stdout
        assert f"baseline error {expected:.2%}" in stdout and ("no better than" in stdout) == bool(noise)
        assert cli.json(*command)["baseline_error"] == expected


@pytest.mark.parametrize("noise", [0, 0.2, 0.5])
def test_confidence_matches_accuracy_after_300_rows(noise):
    gaps = []
    for seed in range(6):
        x, y = create_table(3300, seed, noise)
        evaluation = mnist_bp.train((x[:300], y[:300])).model.evaluate(x[300:], y[300:])
        gaps.append(evaluation.confidence.mean() - evaluation.accuracy)
    assert np.abs(gaps).mean() < 0.05


def test_a_row_far_outside_the_training_range_is_unsure(cli):
    cli("train", "--data", write_table(), "--epochs", 5)
    save_table("new.csv", [[2, 2, 0, 0], [2, 2, 0, 12], [200, 2, 0, 0]], header="a,b,c,d")
    assert [row["unsure"] for row in cli.json("predict", "new.csv")] == [False, True, True]


@pytest.mark.parametrize("preset", ["classic", "baseline", "standard"])
def test_adam_takes_beta1_only_from_an_explicit_momentum(preset):
    def get_beta1(**options):
        return mnist_bp.train("sample", run="run", restart=True, **options).settings.momentum

    small = {"preset": preset, "epochs": 1, "train_size": 50, "min_epoch_size": 0, "hidden": 4}
    assert [get_beta1(optimizer="adam", **small), get_beta1(optimizer="adam", momentum=0.5, **small)] == [0.9, 0.5]
    get_beta1(optimizer="sgd", momentum=0.3, **small)
    assert get_beta1(optimizer="adam") == 0.9


def test_sweep_shows_each_effective_setting_and_marks_ties(cli):
    sweep = "sweep", "--data", write_table(), "--epochs", 4, "--seeds", 2, "--run", "sweep", "--vary"
    stdout = cli(*sweep, "ignore=a c d").stdout
    groups = cli.json("compare", "sweep")["groups"]
    assert [(group["settings"]["ignore"] == ["a"], group["tie"]) for group in groups] == [(False, True)] * 2 + [
        (True, False)
    ]
    assert stdout.count("tie 1") == 2
    stdout = cli("sweep", "--data", "t.csv", "--epochs", 1, "--run", "other", "--vary", "optimizer=sgd adam").stdout
    for run in Path("other").glob("*/model.npz"):
        assert f"lr={read_metadata(run)['settings']['lr']} weight-decay=" in stdout


def test_a_sweep_on_few_images_is_cross_validated(cli, sample):
    np.savez("d.npz", x=sample.test.inputs[:150], y=sample.test.labels[:150])
    cli("sweep", "--data", "d.npz", "--preset", "baseline", "--epochs", 1, "--seeds", 2, "--run", "sweep")
    assert json.loads(Path("sweep/seed-0/status.json").read_text())["settings"]["validation"] == "cv"
    assert (
        "Only 13 validation samples"
        in cli("sweep", "--data", "d.npz", "--validation", "10%", "--preset", "baseline", "--seeds", 2).stdout
    )
