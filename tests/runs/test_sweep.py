import math
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import mnist_bp
from mnist_bp.runs.comparison import McNemarTest
from tests.support import ROOT, posix_only, read_logged_epochs, read_weights, run_program, save_table, wait_until

TRIAL_OPTIONS = ("--data", "sample", "--preset", "baseline", "--hidden", 8, "--epochs", 1)


def test_sweep_ranks_by_validation_error_and_trains_only_new_trials(cli):
    command = ("sweep", "--data", "sample", "--preset", "fast", "--hidden", 8, "--epochs", 1, "--vary", "lr=1e-6 1")
    output = cli(*command, "--seeds", 2)
    assert len(re.findall(r"(?m)^\[\d/4\] lr-.* validation error \d", output.stderr)) == 4
    assert re.search(r"lr=1 +2 +[\d.]+ \([\d.]+-[\d.]+\) +[\d.]+ \(.*\n *lr=1e-06 ", output.stdout)
    model_mtimes = {path: path.stat().st_mtime_ns for path in cli.directory.rglob("model.npz")}

    assert "9 runs in" in (stderr := cli(*command, "--vary", "lr=0.1", "--seeds", 3).stderr) and "5 to train" in stderr
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in model_mtimes.items())
    groups = cli.json("compare")["groups"]
    assert groups[-1]["settings"] == {"lr": 1e-6} and [len(group["runs"]) for group in groups] == [3, 3, 3]
    statuses = cli.json("status", *groups[0]["runs"])
    for name in ("validation_error", "test_error"):
        errors = [run[name] for run in statuses]
        assert (groups[0][name], *groups[0][f"{name}_range"]) == pytest.approx(
            (sum(errors) / 3, min(errors), max(errors))
        )
    assert len({read_weights(run)["w0"] for run in groups[0]["runs"]}) == 3

    cli("plot", "--run", Path(groups[0]["runs"][0]).parent, "--output", "all.svg")
    assert "lr=0.1 (3 seeds)" in Path("all.svg").read_text("utf-8")


def test_failed_trial_does_not_stop_sweep(cli):
    output = cli("sweep", *TRIAL_OPTIONS, "--vary", "lr=1e20 0.1 0.01", "--jobs", 1, status=1)
    assert "failed: Training diverged" in output.stderr and output.stdout.count("lr=0.") == 2


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_same_command_resumes_stopped_sweep(cli, signal_name):
    command = ("sweep", *TRIAL_OPTIONS, "--epochs", 40, "--seeds", 2, "--jobs", 1, "--run", "s")
    with cli.start(*command) as process:
        wait_until(lambda: read_logged_epochs("s/seed-0"))
        process.send_signal(signal.Signals[signal_name])
        assert process.wait() in (-signal.SIGTERM, -9)
    assert not Path("s/seed-1").exists() and len(cli.json(*command)["groups"][0]["runs"]) == 2
    cli("train", *TRIAL_OPTIONS, "--epochs", 40, "--threads", 1, "--run", "uninterrupted")
    assert read_weights("s/seed-0") == read_weights("uninterrupted")


@posix_only
def test_printed_commands_are_shell_quoted_and_create_same_runs(cli):
    command = ("sweep", *TRIAL_OPTIONS, "--vary", "activation=tanh relu", "--run", "it's $(touch oops); a sweep")
    lines = cli(*command, "--commands").stdout.splitlines()
    assert len(lines) == 2 and not list(cli.directory.iterdir())
    for line in lines:
        run_program("sh", "-c", line)
    assert "all finished" in cli(*command).stderr and not Path("oops").exists()


@posix_only
def test_sweep_shows_one_progress_bar_on_terminal(cli):
    screen = cli.run_in_terminal("sweep", *TRIAL_OPTIONS, "--seeds", 2, "--jobs", 1, "--epochs", 9)
    assert "/2 runs" in screen and "loss" not in screen and "[1/2]" not in screen


def test_invalid_options_are_rejected_before_training(cli):
    for arguments, message in (
        (("--vary", "lr=0.1,0.3"), "spaces between"),
        (("--vary", "speed=1"), "no option named"),
        (("--vary", "lr"), "its values"),
        (("--vary", "hidden=1 2"), "both given and varied"),
        (("--seeds", 2, "--validation", 0), "ranks runs by validation"),
        ((), "what to vary"),
    ):
        assert message in cli.error("sweep", *TRIAL_OPTIONS, *arguments, status=2)
    assert not list(cli.directory.iterdir())


def test_sweep_rejects_stored_runs_with_conflicting_config(cli):
    cli("sweep", *TRIAL_OPTIONS, "--vary", "seed=1", "--run", "s", "--dropout", 0.5)
    assert "--dropout: the run has 0.5" in cli.error(
        "sweep", *TRIAL_OPTIONS, "--vary", "seed=1", "--run", "s", status=2
    )


def test_two_runs_get_exact_mcnemar_test(cli, sample):
    runs = [
        mnist_bp.train("sample", preset="baseline", hidden=9, epochs=1, seed=seed, run=f"runs/{seed}")
        for seed in (0, 1)
    ]
    first, second = (run.model.predict(sample.test.inputs) == sample.test.labels for run in runs)
    counts = int((first & ~second).sum()), int((second & ~first).sum())
    expected = 2 * sum(math.comb(sum(counts), n) for n in range(min(counts) + 1)) / 2 ** sum(counts)
    assert cli.json("compare")["p_value"] == pytest.approx(min(1, expected))
    assert ("more than chance" in cli("compare").stdout) == (expected < 0.05)
    assert [McNemarTest(*counts).p_value for counts in ((0, 0), (5, 0), (2, 8))] == pytest.approx([1, 0.0625, 0.109375])


def test_compare_warns_about_duplicate_seeds(cli, small_run, accurate_run):
    shutil.copytree(small_run, cli.directory / "copy")
    assert "have the same seed" in cli("compare", small_run, "copy").stdout
    assert "have the same seed" not in cli("compare", small_run, accurate_run).stdout


def test_runs_on_different_datasets_are_ranked_separately(cli, small_run):
    cli("train", "--data", save_table("t.csv", range(99), [0, 1, 2] * 33, header="a,label"), "--run", "table")
    comparison = cli.json("compare", "run", "table")
    assert [group["rank"] for group in comparison["groups"]] == [1, 1] and comparison["p_value"] is None
    assert cli("compare", "run", "table").stdout.count("Error on") == 2


@posix_only
def test_make_sweep_ranks_runs_and_make_clean_keeps_them():
    def run_make(*arguments):
        return run_program("make", "-j", "-o", ".venv/.core", f"MNIST_BP={sys.executable} -m mnist_bp", *arguments)

    shutil.copy(ROOT / "Makefile", ".")
    ranking = run_make("sweep", "HIDDEN=2 30", "SWEEP=runs/mine", "ARGS=--data sample --epochs 2")
    assert re.findall(r"hidden=\d+", ranking) == ["hidden=30", "hidden=2"]
    run_make("clean")
    assert Path("runs/mine/hidden-2/model.npz").exists()


@posix_only
def test_compare_shows_every_varied_option_in_80_columns(cli, small_run, accurate_run):
    screen = cli.run_in_terminal("compare", small_run, accurate_run)
    table = screen[: screen.index("\n\n")]
    assert max(map(len, table.splitlines())) <= 80 and "..." not in table
    assert all(option in table for option in ("preset=classic", "preset=fast", "hidden=24", "epochs=3"))
