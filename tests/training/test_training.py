import csv
import re
from dataclasses import replace

import numpy as np
import pytest

import mnist_bp
from mnist_bp.config import create_config
from mnist_bp.data.dataset import to_columns
from mnist_bp.nn import Context
from mnist_bp.optim import FOOF, schedules
from mnist_bp.training import loop
from mnist_bp.training.loader import Loader, draw_epoch_order
from mnist_bp.training.step import TrainingStep
from tests.support import PER_SAMPLE_OPTIONS, TINY_OPTIONS, create_training_state, read_weights


def record_steps(monkeypatch, state, splits):
    """The batch and the rate of every step of a run."""
    steps, run = [], TrainingStep.run
    monkeypatch.setattr(TrainingStep, "run", lambda *args: steps.append((args[1], *args[2])) or run(*args))
    state.config = replace(state.config, shortcuts="off")
    list(loop.run_training(state, splits))
    return steps


def test_weights_depend_on_the_seed_and_not_on_prefetching_or_the_test_set(cli, sample):
    train = {"x_train": sample.train.inputs, "y_train": sample.train.labels}
    np.savez("d.npz", **train, x_test=sample.test.inputs[:9], y_test=sample.test.labels[9:18])
    for run, extra in {"a": (), "b": ("--prefetch", "on", "--data", "d.npz"), "c": ("--seed", 1)}.items():
        cli("train", *TINY_OPTIONS, "--epochs", 2, "--run", run, *extra)
    assert read_weights("a") == read_weights("b") != read_weights("c")


@pytest.mark.parametrize(
    "options", [{"preset": "classic", "schedule": "decay"}, {"preset": "baseline"}, {"hidden": (1024,)}]
)
def test_a_whole_run_is_the_same_without_fast_paths(sample, options):
    data = sample.train.inputs[:900], sample.train.labels[:900]
    runs = [
        mnist_bp.train(data, **options, epochs=1, min_epoch_size=0, threads=2, shortcuts=each) for each in (True, False)
    ]
    for fast, plain in zip(*(run.model.network.get_arrays() for run in runs), strict=True):
        np.testing.assert_allclose(fast, plain, atol=2e-3 * np.abs(plain).max())


def test_only_training_samples_are_trained_on_each_once_with_its_own_smoothed_target(sample, monkeypatch):
    options = {"preset": "baseline", "batch_size": 50, "epochs": 1, "label_smoothing": 0.2, "hidden": (3,)}
    state, splits = create_training_state(sample, 3000, validation="500", **options)
    batches = [batch for batch, _ in record_steps(monkeypatch, state, splits)]
    inputs, targets = (
        np.hstack([getattr(batch, name).reshape(-1, 50) for batch in batches]).T for name in ("inputs", "targets")
    )
    seen = {row.tobytes(): target for row, target in zip(inputs, targets, strict=True)}
    label_of = dict(
        zip((row.tobytes() for row in to_columns(sample.train.inputs[:3000]).T), sample.train.labels, strict=False)
    )
    assert len(seen) == len(inputs) == 2500 and seen.keys() <= label_of.keys()
    assert not seen.keys() & {row.tobytes() for row in to_columns(splits.validation.inputs).T}
    np.testing.assert_allclose(list(seen.values()), 0.02 + 0.8 * np.eye(10)[[label_of[row] for row in seen]], atol=1e-6)


def test_train_size_takes_the_same_samples_for_every_seed_and_leaves_validation_alone(sample):
    whole, first, second = (
        create_training_state(sample, **each)[1] for each in ({}, {"train_size": 99}, {"train_size": 99, "seed": 1})
    )
    assert first.train_indices.tolist() == second.train_indices.tolist() == whole.train_indices[:99].tolist()
    np.testing.assert_array_equal(first.validation.inputs, whole.validation.inputs)


def test_every_chunk_of_every_epoch_has_its_own_augmentation(sample):
    state, splits = create_training_state(sample, components=0, batch_size=2048, distortion_fade=0, hidden=(3,))
    state.order, chunks = np.zeros(state.epoch_size, np.int32), []
    for _ in range(2):
        chunks += [batch for _, batch in Loader(state, splits).iterate_epoch(1)]
        state.history.append(None)
    assert len({batch.inputs.tobytes() for batch in chunks}) == 18


def test_the_fade_weakens_late_augmentation(sample, monkeypatch):
    strengths = []
    state, splits = create_training_state(
        sample, hidden=(3,), epochs=4, distortion=2, distortion_fade=0.5, optimizer="sgd", threads=1
    )

    def record_strength(images, strength, *others):
        strengths.append(strength)
        return splits.augmentation(images, strength, *others)

    record_steps(monkeypatch, state, replace(splits, augmentation=record_strength))
    strengths.pop()  # the calibration's
    assert strengths == sorted(strengths, reverse=True)
    assert (strengths[len(strengths) // 2], strengths[-1]) == pytest.approx((2, 1), abs=0.1)


def test_foof_observes_every_layer_at_growing_intervals(sample, monkeypatch):
    state, splits = create_training_state(sample, hidden=(4,), conv="2k7s7", batch_size=16, epochs=1, min_epoch_size=0)
    calls, observe = [], FOOF.observe_inputs
    monkeypatch.setattr(
        FOOF, "observe_inputs", lambda *args: calls.append((state.step, len(args[1]))) or observe(*args)
    )
    list(loop.run_training(state, splits))
    assert sorted(calls) == [(step, inputs) for step in (0, 4, 16, 48, 128, 256, 512) for inputs in (5, 33, 50)]


def test_each_step_gets_its_rate_from_the_schedule(sample, monkeypatch):
    state, splits = create_training_state(
        sample, 1000, preset="baseline", hidden=(3,), schedule="decay", lr=0.5, batch_size=9, epochs=3, validation=100
    )
    rates = np.array([rate for _, rate in record_steps(monkeypatch, state, splits)])
    np.testing.assert_allclose(rates, 0.5 * np.r_[np.arange(1, 61) / 60, (np.arange(240, 0, -1) / 240) ** 2])
    assert state.history[1].learning_rate == rates[199]


@pytest.mark.parametrize("steps", [1, 2, 10, 5000])
def test_the_rate_stays_between_zero_and_its_peak(steps):
    rates = schedules.compute_learning_rates(create_config({"lr": 2.0}), range(steps), steps)
    assert 0 < min(rates) <= max(rates) <= 2


def test_an_epoch_records_what_the_network_does_on_plain_samples(sample):
    state, splits = create_training_state(
        sample, 600, hidden=(9, 7), epochs=1, min_epoch_size=0, validation="500", batch_size=10
    )
    list(loop.run_training(state, splits))
    (epoch,), seen, model = (
        state.history,
        splits.get_samples(splits.train_indices),
        replace(state, inverse_temperature=1).to_model(),
    )
    assert epoch.training_error == pytest.approx(model.evaluate(seen.inputs, seen.labels).error)
    assert epoch.validation_error == pytest.approx(
        model.evaluate(splits.validation.inputs, splits.validation.labels).error
    )
    smoothing, y = state.config.label_smoothing, model.predict_proba(splits.validation.inputs)
    targets = smoothing / 10 + (1 - smoothing) * np.eye(10)[splits.validation.labels]
    assert epoch.validation_loss == pytest.approx(-(targets * np.log(y)).sum() / 500, rel=1e-4)
    last_delta = model.predict_proba(seen.inputs) - smoothing / 10 - (1 - smoothing) * np.eye(10)[seen.labels]
    last_input = state.network.forward(state.create_batch(seen).inputs, Context())[1][-1][0]
    assert len(epoch.gradients) == 3 and epoch.gradients[2] == pytest.approx(
        np.linalg.norm(last_input @ last_delta) / 100, rel=1e-3
    )


def test_the_loss_of_an_epoch_is_the_mean_over_its_samples(sample):
    state, splits = create_training_state(sample, 500, preset="baseline", init="zeros", lr=1e-12, epochs=2)
    list(loop.run_training(state, splits))
    assert [epoch.loss for epoch in state.history] == pytest.approx([np.log(10)] * 2)


def test_classic_stops_at_the_first_rise_between_checks_and_keeps_the_best(cli):
    trained = cli.json("train", *PER_SAMPLE_OPTIONS, "--validation", "test", "--check-every", 2, "--batch-size", 4)
    with (cli.directory / trained["run"] / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    errors = [float(row["validation_error"]) for row in rows]
    *falling, last = errors[1::2]
    assert trained["stopped_early"] and falling == sorted(falling, reverse=True) and last > falling[-1]
    assert trained["test_error"] == min(errors) and trained["validated_on_test"]
    assert "optimistic" in cli("train", "--run", trained["run"]).stdout
    assert list(rows[0])[4:] == ["seconds", "training_error", "validation_loss", "gradient_0", "gradient_1"]


def test_an_error_that_only_stays_level_does_not_stop_a_run(sample):
    state, splits = create_training_state(sample, 200, preset="classic", hidden=(3,), lr=1e-12, check_every=1, epochs=4)
    list(loop.run_training(state, splits))
    assert len({epoch.validation_error for epoch in state.history}) == 1 and state.epoch == 4


def test_calibration_never_looks_at_the_test_set(sample):
    train, (x, y) = (sample.train.inputs[:500], sample.train.labels[:500]), (sample.test.inputs, sample.test.labels)
    options = {"preset": "baseline", "validation": "test", "epochs": 2}
    right, wrong = (mnist_bp.train(train, test=(x, labels), **options).model for labels in (y, 9 - y))
    assert right.inverse_temperature == wrong.inverse_temperature != 1


def test_off_a_terminal_there_is_one_plain_line_an_epoch_unless_they_are_thousands(cli):
    output = cli("train", *TINY_OPTIONS, "--epochs", 3)
    assert re.findall(r"(?m)^epoch (\d)/3  loss [\d.]+  validation error", output.stderr) == ["1", "2", "3"]
    assert output.stderr.replace("\n", "").isprintable()
    many = cli(
        "train", *TINY_OPTIONS, "--preset", "baseline", "--train-size", 10, "--validation", 0, "--epochs", 1500
    ).stderr
    assert len(many.splitlines()) < 40 and "epoch 1500/1500" in many


def test_the_start_names_the_techniques_and_the_network_that_trains(cli):
    start = cli("train", *TINY_OPTIONS, "--optimizer", "sgd", "--components", 30, "--epochs", 1).stderr
    assert all(
        words in start for words in ("30-24-10", "elastic augmentation", "principal components", "label smoothing")
    )
    assert "stroke" not in start
    start = cli("train", *TINY_OPTIONS, "--conv", "4k8s4", "--epochs", 1).stderr
    assert "elastic augmentation, stroke width augmentation" in start
    start = cli("train", "--data", "sample", "--preset", "baseline", "--epochs", 1).stderr
    assert "784-300-10, relu, cross-entropy" in start and "batches of 128\nTechniques: momentum 0.9\n" in start


def test_optimizer_state_never_stays_denormal(sample):
    state, splits = create_training_state(sample, preset="classic", hidden=(8,), batch_size=32, momentum=0.9, epochs=6)
    for _ in loop.run_training(state, splits):
        velocity = np.abs(state.optimizer_state[0]["velocity"])
        assert not ((velocity > 0) & (velocity < np.finfo(np.float32).tiny)).any()


def test_later_epochs_oversample_the_misclassified_samples(sample):
    state, splits = create_training_state(
        sample, batch_size=100, min_epoch_size=0, validation="1000", hard_share=0.7, epochs=1
    )
    list(loop.run_training(state, splits))
    seen = splits.get_samples(splits.train_indices)
    is_wrong = state.to_model().predict(seen.inputs) != seen.labels
    assert state.difficulty[splits.train_indices[is_wrong]].mean() > 1.5 * state.difficulty[splits.train_indices].mean()
    state.difficulty[:] = 0
    state.difficulty[splits.train_indices[:100]] = 1
    order = draw_epoch_order(state, splits.train_indices)
    assert len(order) == 9000 and set(order) <= set(splits.train_indices)
    assert np.isin(order, splits.train_indices[:100]).mean() == pytest.approx(0.703, abs=0.01)
    state.difficulty[splits.train_indices[:50]] = 2  # as a wrong label would give
    order = draw_epoch_order(state, splits.train_indices)
    assert np.isin(order, splits.train_indices[:50]).mean() == pytest.approx(0.703 / 2, abs=0.01)


def test_each_epoch_has_an_order_of_its_own(sample):
    state, splits = create_training_state(sample, preset="classic")
    first = draw_epoch_order(state, splits.train_indices)
    state.history.append(None)
    assert (first == draw_epoch_order(state, splits.train_indices)).mean() < 0.01


@pytest.mark.parametrize("hidden", [(300,), (300, 300, 300)])
def test_after_edges_the_later_layers_start_six_times_smaller_in_total(sample, hidden):
    scaled, default = (
        create_training_state(sample, hidden=hidden, init=init)[0].network.get_arrays()[1:] for init in ("edges", "he")
    )
    assert np.prod([b.std() / a.std() for a, b in zip(scaled, default, strict=True)]) == pytest.approx(6, 0.01)


def test_classic_is_the_textbook_recipe(sample):
    state, _ = create_training_state(sample, preset="classic")
    assert (state.config.lr, state.batch_size, sum(w.size for w in state.network.get_arrays())) == (0.3, 1, 238_510)
    assert all(0.099 < np.abs(w).max() <= 0.1 and not w[-1].any() for w in state.network.get_arrays())


def test_time_spent_suspended_is_not_counted(monkeypatch):
    now = {"monotonic": 0, "process_time": 0}
    for name in now:
        monkeypatch.setattr(loop.time, name, lambda name=name: now[name])
    stopwatch, laps = loop.Stopwatch(), []
    for wall, cpu in ((1, 2), (3, 3), (600, 3.5), (601, 4.5)):  # two cores, half a core, asleep, one core
        now.update(monotonic=wall, process_time=cpu)
        laps.append(stopwatch.measure_lap())
    assert laps == [1, 2, 0.5, 1]


@pytest.mark.parametrize("preset", ["classic", "baseline", "fast"])
def test_confidence_is_a_probability(preset):
    model = mnist_bp.train("sample", preset=preset, epochs=5).model
    scored = model.evaluate()
    assert scored.calibration_error() < 0.02 and abs(scored.confidence.mean() - scored.accuracy) < 0.015
