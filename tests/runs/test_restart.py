"""A run's result matches the requested config, and no file is deleted before its replacement is durable."""

import itertools
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp.runs.resume import get_default_run_path
from tests.support import (
    PER_SAMPLE_OPTIONS,
    TINY_OPTIONS,
    Command,
    create_rlimit_setter,
    get_signal_status,
    posix_only,
    read_metadata,
    read_weights,
)

# Exits immediately before the nth file rename or removal.
EXIT_BEFORE_FILE_CHANGE = """
import itertools, os, sys
change_counter = itertools.count()
def exit_before_change(event, arguments):
    if event in ("os.rename", "os.remove") and os.path.exists(arguments[0]) and ".pyc" not in str(arguments[0]):
        if next(change_counter) == {}:
            os._exit(9)
sys.addaudithook(exit_before_change)
"""
SIGINT_IN_FIRST_STEP = """
import signal
from mnist_bp.training import loop
step = loop._train_batch
loop._train_batch = lambda *arguments: (signal.raise_signal(signal.SIGINT), step(*arguments))[1]
"""


def read_archives(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*.npz")}


def test_default_run_paths():
    assert (
        get_default_run_path({})
        == get_default_run_path({"seed": 0, "checkpoint_every": 1})
        == Path("runs/mnist-standard")
    )
    assert get_default_run_path({"preset": "classic", "hidden": (100,), "lr": 0.3}) == Path(
        "runs/mnist-classic-hidden100"
    )
    assert get_default_run_path({"data": "/a/raw"}) != get_default_run_path({"data": "/b/raw"})
    assert len(get_default_run_path({"hidden": (1000,) * 90}).name) < 120


def test_restart_overrides_stored_config_with_explicit_options(cli, small_run):
    expected = read_weights(small_run)
    assert cli.json("train", "--run", "run", "--restart", "--save-seconds", 10)["resumed_from_step"] == 0
    assert read_weights(small_run) == expected
    cli("train", "--run", "run", "--restart", "--optimizer", "adam", "--batch-size", 99)
    config = read_metadata("run/model.npz")["settings"]
    assert (config["data"], config["hidden"], config["epochs"]) == ("sample", [24], 3)
    assert config["lr"] < 0.01  # it was automatic, so it follows the optimizer
    cli("train", "--run", "run", "--restart", "--preset", "baseline", "--data", "sample", "--epochs", 1, "--lr", 0.02)
    cli("train", "--run", "run", "--restart", "--batch-size", 7000)
    config = read_metadata("run/model.npz")["settings"]
    assert (config["hidden"], config["lr"]) == ([300], 0.02)


def test_restart_deletes_only_run_files_and_only_after_validation(cli, small_run):
    for name in ("notes.txt", "checkpoints/user.npz"):
        (small_run / name).write_text("user data")
    before = read_archives(small_run)
    cli.error("train", "--run", "run", "--restart", "--data", "missing")
    assert read_archives(small_run) == before
    cli("train", "--run", "run", "--restart", "--epochs", 1)
    assert {path.name for path in read_archives(small_run)} == {
        "user.npz",
        "save-0000-00000000.npz",
        "epoch-0001.npz",
        "model.npz",
    }
    assert (small_run / "notes.txt").exists()


@posix_only
def test_restart_on_full_disk_preserves_files(cli, small_run):
    before = read_archives(small_run)
    assert "Cannot write" in cli.error(
        "train", "--run", "run", "--restart", preexec_fn=create_rlimit_setter("FSIZE", 50_000)
    )
    assert read_archives(small_run) == before


def test_restart_killed_at_any_point_leaves_valid_model_and_resumable_run(tmp_path):
    options = {"preset": "baseline", "hidden": 3, "train_size": 200, "epochs": 1}
    for seed in (0, 1):
        mnist_bp.train("sample", run=f"seed {seed}", seed=seed, **options)
    old_weights, new_weights, final_seeds = read_weights("seed 0"), read_weights("seed 1"), []
    for change_index in itertools.count():
        run = shutil.copytree("seed 0", tmp_path / str(change_index))
        with Command(tmp_path, EXIT_BEFORE_FILE_CHANGE.format(change_index)).start(
            "train", "--run", run, "--restart", "--seed", 1
        ) as process:
            if process.wait() == 0:
                break
        assert any(read_weights(run, path.name) in (old_weights, new_weights) for path in run.glob("model*.npz"))
        mnist_bp.train(run=run)
        final_seeds.append([old_weights, new_weights].index(read_weights(run)))
    assert final_seeds == [0] + [1] * (change_index - 1) and change_index > 8


def test_restart_recovers_config_when_all_checkpoints_are_corrupt(cli, small_run):
    expected = read_weights(small_run)
    for path in (small_run / "checkpoints").iterdir():
        path.write_bytes(b"")
    cli("train", "--run", "run", "--restart")
    assert read_weights(small_run) == expected


@pytest.mark.parametrize("name", ["model.npz", "metrics.csv", "status.json", "checkpoints/epoch-0001.npz"])
def test_foreign_files_are_not_overwritten(cli, name):
    Path("checkpoints").mkdir()
    Path(name).write_text("user data")
    assert "would be overwritten" in cli.error("train", *TINY_OPTIONS, "--run", ".", "--restart")
    assert Path(name).read_text() == "user data"


@pytest.mark.parametrize("extra", [(), ("--restart",), ("--epochs", 4)])
def test_foreign_model_in_run_directory_is_not_overwritten(cli, small_run, accurate_run, extra):
    np.savez("arrays.npz", values=[1])
    for foreign_path in (accurate_run / "model.npz", Path("arrays.npz")):
        shutil.copy(foreign_path, small_run / "model.npz")
        assert "not this run's model" in cli.error("train", "--run", "run", *extra)
        assert (small_run / "model.npz").read_bytes() == foreign_path.read_bytes()


def test_foreign_model_written_during_training_is_kept():
    mnist_bp.train(
        "sample", run="run", hidden=3, epochs=1, on_epoch=lambda _: Path("run/model.npz").write_text("user data")
    )
    assert Path("run/model-found.npz").read_text() == "user data" and read_weights("run")


def test_finished_model_is_kept_and_used_while_extension_is_stopped(cli, small_run):
    run, expected = shutil.copytree(small_run, "runs/a"), read_weights(small_run)
    error = cli.json("evaluate")["test_error"]
    Command(cli.directory, SIGINT_IN_FIRST_STEP)(
        "train", "--run", run, "--epochs", 5, status=get_signal_status(signal.SIGINT)
    )
    assert cli.json("evaluate")["test_error"] == cli.json("evaluate", "--run", run)["test_error"] == error
    assert "finished model" in cli("evaluate", "--run", run).stderr
    assert cli.json("train", "--run", run)["epochs"] == 5
    assert read_weights(run, "model-epoch-0003.npz") == expected
    assert read_metadata(Path(run, "model.npz"))["scores"]["epochs"] == 5


@pytest.mark.parametrize(
    "change", [("--epochs", 6), ("--restart", "--epochs", 2), ("--restart", "--lr", 1), ("--restart", "--dropout", 0.1)]
)
def test_preset_defaults_must_match_stored_run_without_run_option(cli, change):
    command = ("train", *TINY_OPTIONS, "--preset", "fast")
    run = cli.json(*command)["run"]
    cli("train", "--run", run, *change)
    assert f"{change[-2]}: the run has {change[-1]}" in cli.error(*command, status=2)


def test_run_keeps_original_preset_values(cli):
    old_preset_cli = Command(cli.directory, "from mnist_bp.presets import PRESETS; PRESETS['classic']['epochs'] = 1")
    run = old_preset_cli.json("train", *PER_SAMPLE_OPTIONS)["run"]
    second_output = cli("train", *PER_SAMPLE_OPTIONS)
    assert (
        "other values for --epochs" in second_output.stderr
        and "after 1 epoch " in second_output.stdout
        and run in second_output.stdout
    )


@pytest.mark.parametrize("command", ["train", "evaluate", "gradcheck", "export m.onnx", "predict a.png", "sweep"])
def test_repeated_run_option_is_rejected(cli, command):
    assert "one --run" in cli.error(*command.split(), "--run", "a", "--run", "b", status=2)
