import contextlib
import errno
import functools
import itertools
import json
import os
import platform
import random
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mnist_bp
from mnist_bp.config import OPTIONS
from mnist_bp.runs import serialization, writer
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.training import loop
from mnist_bp.utils.files import atomic_write
from tests.support import (
    PER_SAMPLE_OPTIONS,
    ROOT,
    TINY_OPTIONS,
    Command,
    create_rlimit_setter,
    create_training_state,
    edit_archive,
    posix_only,
    read_logged_epochs,
    read_metadata,
    read_weights,
)


def load_checkpoint(path):
    return serialization.decode_state(serialization.read_archive(path), {})


def list_checkpoint_names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def read_archives(run):
    return {path: path.read_bytes() for path in run.rglob("*.npz")}


@pytest.mark.parametrize("corrupt", [lambda data: data[:-99], lambda data: data[:9000] + b"?" + data[9001:]])
def test_corrupt_checkpoint_is_reported_and_previous_one_is_used(cli, small_run, corrupt):
    expected, latest_path = read_weights(small_run), small_run / "checkpoints/epoch-0003.npz"
    latest_path.write_bytes(corrupt(latest_path.read_bytes()))
    resumed = cli("train", "--run", "run", "--json")
    assert "epoch-0003.npz is damaged" in resumed.stderr
    assert json.loads(resumed.stdout)["resumed_from_step"] == 18_000
    assert read_weights(small_run) == expected
    assert read_logged_epochs(small_run) == [1, 2, 3]


def test_bit_flip_is_detected_or_harmless(tmp_path):
    path = tmp_path / "a.npz"
    serialization.write_archive(path, {"step": 3}, {"a": np.arange(4.0), "b": np.ones(2, np.float32)})
    original, expected = path.read_bytes(), repr(serialization.read_archive(path))
    for index in range(len(original)):
        path.write_bytes(original[:index] + bytes([original[index] ^ 1 << index % 8]) + original[index + 1 :])
        try:
            assert repr(serialization.read_archive(path)) == expected
        except serialization.CorruptFileError:
            continue


def test_train_fails_without_changes_when_all_checkpoints_are_corrupt(cli, small_run):
    for path in (small_run / "checkpoints").iterdir():
        path.write_bytes(b"")
    before = read_archives(small_run)
    assert "no good checkpoint" in cli.error("train", "--run", "run")
    assert read_archives(small_run) == before


@pytest.mark.parametrize(("command", "name"), [("train", "checkpoints/epoch-0003.npz"), ("evaluate", "model.npz")])
def test_newer_format_is_rejected_with_file_name(cli, small_run, command, name):
    np.savez(small_run / name, meta=json.dumps({"format": 99}))
    assert f"{Path(name)} is in format 99" in cli.error(command, "--run", "run")


def test_disk_usage_is_bounded(cli):
    cli("train", *TINY_OPTIONS, "--epochs", 15, "--checkpoint-every", 2, "--run", "run")
    assert list_checkpoint_names(cli.directory / "run") == [
        *(f"epoch-{n:04}.npz" for n in (6, 8, 10, 12, 14)),
        "save-0015-00000000.npz",
    ]


@posix_only
def test_full_disk_is_reported_and_preserves_checkpoints(cli, small_run):
    before = read_archives(small_run), list_checkpoint_names(small_run)
    assert "Cannot write" in cli.error(
        "train", "--run", "run", "--epochs", 5, preexec_fn=create_rlimit_setter("FSIZE", 20_000)
    )
    assert (read_archives(small_run), list_checkpoint_names(small_run)) == before


def test_conflicting_options_and_data_are_rejected(cli, small_run, sample):
    before = read_archives(small_run)
    assert "--hidden: the run has 24, but you gave 25" in cli.error("train", "--run", "run", "--hidden", 25, status=2)
    assert "already past" in cli.error("train", "--run", "run", "--epochs", 2, status=2)
    np.savez(cli.directory / "other.npz", x_train=sample.test.inputs, y_train=sample.test.labels)
    assert "other data" in cli.error("train", "--run", "run", "--data", "other.npz", status=2)
    assert read_archives(small_run) == before


def test_extending_moved_run_matches_longer_run(cli, small_run):
    small_run.rename(cli.directory / "moved")
    shutil.copy(ROOT / "mnist_bp/data/sample.npz", cli.directory / "moved.npz")
    assert "stays constant" in cli("train", "--run", "moved", "--epochs", 4, "--data", "moved.npz").stderr
    cli("train", *PER_SAMPLE_OPTIONS, "--epochs", 4, "--run", "uninterrupted")
    assert read_weights(cli.directory / "moved") == read_weights(cli.directory / "uninterrupted")


def test_repeating_finished_run_skips_training_and_rebuilds_corrupt_model(cli, small_run):
    before = read_archives(small_run)
    assert "already finished" in cli("train", "--run", "run").stderr
    (small_run / "model.npz").write_bytes(before[small_run / "model.npz"][:-99])
    (small_run / "metrics.csv").write_text("epoch")
    assert "rebuilds it" in cli.error("evaluate", "--run", "run")
    assert cli.json("train", "--run", "run")["resumed_from_step"] == 27_000
    assert read_logged_epochs(small_run) == [1, 2, 3]
    assert read_archives(small_run) == before


def test_divergence_suggests_lr_and_saves_no_checkpoint(cli):
    assert "--lr" in cli.error("train", *TINY_OPTIONS, "--optimizer", "sgd", "--lr", 1e9, "--run", "run")
    assert cli.json("status", "run")[0]["state"] == "diverged"
    assert list_checkpoint_names(cli.directory / "run") == ["save-0000-00000000.npz"]


def test_two_latest_checkpoints_are_kept_and_infinite_weights_are_not_saved(sample):
    state, splits = create_training_state(sample, hidden=(5,))
    directory, steps = RunDirectory(Path()), loop.run_training(state, splits)
    with directory.lock.acquire():
        checkpoint_writer = writer.CheckpointWriter(directory, state)
        checkpoint_writer.start_run()
        for _ in itertools.islice(steps, 3):
            checkpoint_writer.save_state("running")
        next(steps)
        state.network.get_arrays()[0][0, 0] = np.inf
        with pytest.raises(loop.DivergedError):
            checkpoint_writer.save_state("running")
    assert [load_checkpoint(path).step for path in directory.list_checkpoints()] == [2, 3]


def test_checkpoint_round_trips_entire_state(sample):
    state, splits = create_training_state(
        sample, arch="dense5,bn", components=9, check_every=1, epochs=3, min_epoch_size=0, batch_size=384
    )
    for _ in itertools.islice(loop.run_training(state, splits), 40):
        pass
    state.stopped_early, state.is_finished, state.test_error = True, True, 0.25
    state.data_info = replace(state.data_info, split=state.data_info.split._replace(is_cross_validated=True))
    state.initial_arrays, state.validation_curve = state.best_arrays, np.ones((3, 2))
    state.fold_errors, state.class_offsets = [0.5, 0.25], np.arange(10, dtype=np.float32)
    serialization.save_checkpoint(Path("c.npz"), state)
    for name, value in vars(load_checkpoint(Path("c.npz"))).items():
        if name == "network":
            np.testing.assert_equal(value.get_arrays(), state.network.get_arrays())
        elif name != "loss":
            np.testing.assert_equal(value, getattr(state, name), name)
        assert name == "scaling" or np.any(np.ravel(value, "K") if isinstance(value, np.ndarray) else bool(value)), name


def test_atomic_write_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "file"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    with atomic_write(path) as file:
        file.write(b"12345")
    (content, was_renamed), *directories = synced
    assert (content.st_size, was_renamed) == (5, False)
    assert [(stat.st_ino, renamed) for stat, renamed in directories] == [(tmp_path.stat().st_ino, True)] * (
        os.name == "posix"
    )


@pytest.mark.parametrize(("error_code", "status"), [(errno.EINVAL, 0), (errno.ENOTSUP, 0), (errno.EIO, 1)])
def test_unsupported_fsync_is_ignored_and_io_error_is_reported(tmp_path, error_code, status):
    patched_cli = Command(tmp_path, f"import os\ndef fsync(file): raise OSError({error_code}, 'no')\nos.fsync = fsync")
    patched_cli("train", *TINY_OPTIONS, "--epochs", 1, "--run", "run", status=status)
    assert (tmp_path / "run/model.npz").exists() == (status == 0)


@pytest.mark.parametrize(("save_seconds", "interval"), [(None, 2), (7, 7)])
def test_checkpoints_are_saved_at_time_interval(monkeypatch, save_seconds, interval):
    now, saved, save = [0.0], [], writer.save_checkpoint
    monkeypatch.setattr(writer, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))
    monkeypatch.setattr(writer, "save_checkpoint", lambda path, state: saved.append(now[0]) or save(path, state))
    options = {"train_size": 10, "epochs": 16, "checkpoint_every": 99, "preset": "baseline", "hidden": 2}
    mnist_bp.train(
        "sample",
        run="run",
        save_seconds=save_seconds,
        on_epoch=lambda epoch: now.__setitem__(0, epoch.epoch),
        **options,
    )
    assert saved == [*range(0, 15, interval), 16]


def test_long_run_of_fast_epochs_skips_checkpoints_that_would_be_pruned(monkeypatch):
    saved, save = [], writer.save_checkpoint
    monkeypatch.setattr(writer, "LONG_HISTORY_EPOCHS", 50)
    monkeypatch.setattr(writer, "INTERVAL_PER_SAVE_TIME", 10**6)
    monkeypatch.setattr(writer, "save_checkpoint", lambda path, state: saved.append(state.epoch) or save(path, state))
    mnist_bp.train(([[0], [1]], [0, 1]), preset="baseline", hidden=2, epochs=300, run="run")
    assert saved == [*range(0, 60, 10), *range(250, 310, 10)]


def test_status_and_model_record_provenance(cli):
    result = cli.json("train", *TINY_OPTIONS, "--epochs", 1, "--run", "run")
    for metadata in (read_metadata("run/model.npz"), json.loads(Path("run/status.json").read_text())):
        assert metadata["command"].startswith("mnist-bp train --data sample --hidden 24")
        assert metadata["settings"].keys() == OPTIONS.keys() and metadata["settings"]["hidden"] == [24]
        assert metadata["scores"]["test_error"] == result["test_error"]
        assert metadata["versions"] == {
            "mnist_bp": mnist_bp.__version__,
            "python": platform.python_version(),
            "numpy": np.__version__,
        }


CORRUPTIONS = {
    "not finite": lambda meta, arrays: next(iter(arrays.values())).fill(np.nan),
    "is missing": lambda meta, arrays: arrays.pop(list(arrays)[1]),
    "'classes' is missing": lambda meta, arrays: meta.get("facts", meta).pop("classes"),
    "'nn.X'|'--activation'": lambda meta, arrays: (
        meta["settings"].update(activation="x") or meta.update(network="nn.X()")
    ),
    "shaped": lambda meta, arrays: arrays.update({name: values[1:] for name, values in list(arrays.items())[:1]}),
    "is invalid": lambda meta, arrays: meta.get("facts", meta).update(image_shape=["28", 28]),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
@pytest.mark.parametrize("name", ["model.npz", "checkpoints/epoch-0001.npz"])
def test_invalid_content_is_reported_on_load(small_run, name, message):
    edit_archive(small_run / name, CORRUPTIONS[message])
    with pytest.raises(mnist_bp.UserError, match=f"is damaged.*{message}"):
        mnist_bp.load(small_run / name)


@pytest.mark.parametrize("name", ["model.npz", "checkpoints/epoch-0001.npz"])
def test_mistyped_metadata_raises_only_user_error(small_run, name):
    def iterate_key_paths(value, path=()):
        for key, child in value.items() if isinstance(value, dict) else ():
            yield from [(*path, key), *iterate_key_paths(child, (*path, key))]

    def set_invalid_value(meta, _):
        functools.reduce(dict.get, path[:-1], meta)[path[-1]] = invalid_value

    original, rng = (small_run / name).read_bytes(), random.Random(0)
    for path in iterate_key_paths(read_metadata(small_run / name)):  # noqa: B007
        for invalid_value in rng.sample([None, "x", -1, [], {"a": 1}, 0.5], 2):  # noqa: B007
            (small_run / name).write_bytes(original)
            edit_archive(small_run / name, set_invalid_value)
            with contextlib.suppress(mnist_bp.UserError):
                assert mnist_bp.load(small_run / name).predict_proba(np.zeros((1, 784))).sum() > 0


@pytest.mark.parametrize("content", [b"", b"\0" * 200_000, b"[]", None], ids=["empty", "nul", "list", "mistyped"])
def test_corrupt_status_and_metrics_are_rebuilt(cli, small_run, content):
    before, metrics = cli.json("status", "run")[0], (small_run / "metrics.csv").read_bytes()
    mistyped = json.dumps({**before, "epoch": "3", "seconds": None}).encode()
    for name in ("status.json", "metrics.csv"):
        (small_run / name).write_bytes(mistyped if content is None else content)
    assert cli.json("status", "run")[0] | {"saved_at": 0} == before | {"saved_at": 0}
    cli("plot", "--run", "run")
    cli("train", "--run", "run")
    assert (small_run / "metrics.csv").read_bytes() == metrics
    assert json.loads((small_run / "status.json").read_text())["epoch"] == 3


def test_locked_metrics_file_does_not_abort_run(tmp_path):
    """On Windows, a file that is open in Excel cannot be written or replaced."""
    deny_metrics_writes = """
import sys
def deny_write(event, arguments):
    is_write = event == "os.rename" or (event == "open" and arguments[1] not in ("r", "rb"))
    if is_write and any(str(name).endswith("metrics.csv") for name in arguments[:2]):
        raise PermissionError(13, "Permission denied")
sys.addaudithook(deny_write)
"""
    assert (
        Command(tmp_path, deny_metrics_writes)("train", *TINY_OPTIONS, "--epochs", 3, "--run", "run").stderr.count(
            "Training goes on"
        )
        == 1
    )
    Command(tmp_path)("train", "--run", "run")
    assert read_logged_epochs("run") == [1, 2, 3]
