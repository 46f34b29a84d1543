"""Interruption and locking, tested with real processes and signals."""

import os
import shlex
import shutil
import signal
import time
from contextlib import contextmanager

import pytest

import mnist_bp
from tests.support import (
    PER_SAMPLE_OPTIONS,
    RECIPES,
    TINY_OPTIONS,
    Command,
    posix_only,
    read_logged_epochs,
    read_weights,
    wait_until,
)

# Sends the signal inside a step, after this process has trained on sample_count samples, so that it arrives mid-epoch.
SIGNAL_IN_STEP = """
import os
from mnist_bp.training import loop
step, trained = loop._train_batch, [0]
def step_with_signal(state, training_step, loader, indices, batch):
    if trained[0] <= {sample_count} < trained[0] + len(batch):
        os.kill(os.getpid(), {signum})
    trained[0] += len(batch)
    return step(state, training_step, loader, indices, batch)
loop._train_batch = step_with_signal
"""
NO_FLOCK = """
import errno, fcntl
def flock(*_): raise OSError(errno.{}, "locks are not supported")
fcntl.flock = flock
from mnist_bp.runs import directory
directory.HEARTBEAT_SECONDS, directory.LEASE_SECONDS = 0.05, 3
"""


@contextmanager
def start_long_run(cli, **options):
    arguments = ("--epochs", 9999, "--check-every", 0, "--checkpoint-every", 9999)
    with cli.start("train", *PER_SAMPLE_OPTIONS, *arguments, "--run", "run", **options) as process:
        try:
            wait_until(lambda: read_logged_epochs(cli.directory / "run"))
            yield process
        finally:
            process.kill()


def get_run_state(cli):
    return cli.json("status", "run")[0]["state"]


@posix_only
@pytest.mark.parametrize("recipe", RECIPES)
def test_repeated_interruptions_give_identical_weights(cli, recipe):
    command = ("train", *RECIPES[recipe], "--epochs", 3)
    cli(*command, "--run", "uninterrupted")
    for signum, sample_count in (
        (signal.SIGINT, 700),
        (signal.SIGTERM, 9000),
        (signal.SIGHUP, 4500),
        (signal.SIGKILL, 6000),
    ):
        interrupted_cli = Command(cli.directory, SIGNAL_IN_STEP.format(sample_count=sample_count, signum=int(signum)))
        status = -signum
        message = interrupted_cli.error(*command, "--run", "my run", "--save-seconds", 0.03, status=status)
        if signum == signal.SIGINT:
            program, *resume_arguments = shlex.split(message.splitlines()[-1])
    assert program == "mnist-bp"
    assert cli.json(*resume_arguments)["resumed_from_step"] > 0
    assert read_weights(cli.directory / "my run") == read_weights(cli.directory / "uninterrupted")
    histories = [
        [row.split(",")[:4] for row in (cli.directory / run / "metrics.csv").read_text().split()]
        for run in ("my run", "uninterrupted")
    ]
    assert histories[0] == histories[1] and len(histories[0]) == 4


def test_live_run_is_locked_and_readable_and_killed_run_releases_lock(cli):
    with start_long_run(cli):
        assert "another process" in cli.error("train", "--run", "run", "--restart")
        wait_until(lambda: cli.json("evaluate", "--run", "run")["test_error"] < 0.2)
        assert "running: using its latest checkpoint, from epoch" in cli("evaluate", "--run", "run").stderr
        cli("plot", "--run", "run", "--output", "live.svg")
        assert "run, at epoch " in (cli.directory / "live.svg").read_text("utf-8")
        assert get_run_state(cli) == "running"
        assert " left" in cli("status", "run").stdout
    assert get_run_state(cli) == "stopped"
    assert "stopped: using its latest checkpoint" in cli("evaluate", "--run", "run").stderr
    epochs = len(read_logged_epochs(cli.directory / "run")) + 1
    assert cli.json("train", "--run", "run", "--epochs", epochs)["epochs"] == epochs


@posix_only
def test_nohup_keeps_sighup_ignored(cli):
    with start_long_run(cli, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as process:
        process.send_signal(signal.SIGHUP)
        epochs = len(read_logged_epochs(cli.directory / "run"))
        wait_until(lambda: len(read_logged_epochs(cli.directory / "run")) > epochs + 1)
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@posix_only
def test_second_sigint_exits_during_save_without_corruption(cli):
    blocking_fsync = """
import os, time
sync = os.fsync
os.fsync = lambda file: (open("saving", "w"), time.sleep(600)) if os.path.exists("block") else sync(file)
"""
    with start_long_run(Command(cli.directory, blocking_fsync)) as process:
        (cli.directory / "block").touch()
        process.send_signal(signal.SIGINT)
        wait_until((cli.directory / "saving").exists)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert "damaged" not in cli("evaluate", "--run", "run").stderr


@posix_only
def test_closed_pipe_does_not_prevent_save(cli):
    with start_long_run(cli) as process:
        process.stdout.close()
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert cli.json("status", "run")[0]["epoch"] >= 1


@posix_only
def test_progress_bar_tracks_terminal_width_and_hangup_does_not_prevent_save(cli):
    import pty
    import select
    import termios

    master_fd, terminal_fd = pty.openpty()

    def has_bar_of_width(columns):
        assert select.select([master_fd], [], [], 60)[0]
        lines = os.read(master_fd, 65536).decode(errors="replace").split("\r\x1b[J")
        bars = [line[:-1] for line in lines if line.endswith("\r")]  # the cursor returns to column 0
        return any("validation" in bar and " left" in bar and columns - len(bar) in (0, 1) for bar in bars)

    termios.tcsetwinsize(terminal_fd, (24, 100))
    with start_long_run(cli, stdout=terminal_fd, stderr=terminal_fd) as process:
        wait_until(lambda: has_bar_of_width(100))
        termios.tcsetwinsize(terminal_fd, (24, 72))
        wait_until(lambda: has_bar_of_width(72))
        os.close(master_fd)
        os.close(terminal_fd)
        process.send_signal(signal.SIGHUP)
        assert process.wait() == -signal.SIGHUP
    assert "stopped by SIGHUP" in (cli.directory / "run/train.log").read_text()


@posix_only
@pytest.mark.parametrize("errno_name", ["ENOSYS", "ENOLCK"])
def test_lease_protects_live_run_and_expires_after_kill_without_flock(tmp_path, errno_name):
    no_flock_cli = Command(tmp_path, NO_FLOCK.format(errno_name))
    with start_long_run(no_flock_cli):
        assert get_run_state(no_flock_cli) == "running"
        assert "another process" in no_flock_cli.error("train", "--run", "run")
    epochs = len(read_logged_epochs("run")) + 1
    assert no_flock_cli.json("train", "--run", "run", "--epochs", epochs)["epochs"] == epochs


@posix_only
def test_process_with_deleted_directory_does_not_modify_new_run(cli):
    def read_files():
        return {path: path.read_bytes() for path in (cli.directory / "run").rglob("*.*") if path.name != "train.log"}

    with start_long_run(cli) as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        shutil.rmtree("run")
        cli("train", *TINY_OPTIONS, "--epochs", 1, "--run", "run")
        expected = read_files()
        process.send_signal(signal.SIGCONT)
        assert "Error: " in process.communicate()[1] and process.returncode == 1
    assert read_files() == expected


@pytest.mark.parametrize("timing", ["between steps", "within a step"])
def test_keyboard_interrupt_leaves_run_resumable(monkeypatch, timing):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def on_epoch(epoch):
        if timing == "between steps":
            raise_interrupt()
        patch.setattr("mnist_bp.training.loop.compute_difficulty", raise_interrupt)  # after the weight update

    options, epochs = {"hidden": 9, "epochs": 3, "min_epoch_size": 0}, []
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        mnist_bp.train("sample", run="run", on_epoch=on_epoch, **options)
    mnist_bp.train("sample", run="run", on_epoch=epochs.append, **options)
    mnist_bp.train("sample", run="uninterrupted", **options)
    assert read_weights("run") == read_weights("uninterrupted")
    assert timing == "within a step" or [epoch.epoch for epoch in epochs] == [2, 3]
