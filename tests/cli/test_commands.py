import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image

from mnist_bp.cli.main import COMMANDS, program
from mnist_bp.config import OPTIONS, format_flag
from mnist_bp.presets import PRESETS
from mnist_bp.utils import system
from mnist_bp.utils.text import format_command
from tests.support import TINY_OPTIONS, Command, create_rlimit_setter, encode_idx, posix_only, read_weights, save_table


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_example_and_does_not_import_numpy(tmp_path, command):
    cli_without_numpy = Command(tmp_path, "import sys; sys.modules['numpy'] = None")
    assert f"  mnist-bp {command}" in cli_without_numpy(*command.split(), "-h").stdout


def test_evaluate_does_not_import_file_readers_or_training_loop(tmp_path, accurate_run):
    blocked_modules = dict.fromkeys(["mnist_bp.data.conversion", "mnist_bp.data.discovery", "mnist_bp.training.loop"])
    patched_cli = Command(tmp_path, f"import sys; sys.modules.update({blocked_modules})")
    assert "Test error" in patched_cli("evaluate", "--run", accurate_run).stdout


def test_version_and_completion(cli):
    assert cli("--version").stdout.startswith("mnist-bp, version ")
    environment = {"_MNIST_BP_COMPLETE": "bash_complete", "COMP_WORDS": "mnist-bp train --preset c", "COMP_CWORD": "3"}
    assert cli(env=environment).stdout == "plain,classic\nplain,cnn\n"


@pytest.mark.parametrize("name", sorted(OPTIONS.keys() - {"data", "label", "ignore", "keep"}))
def test_invalid_option_values_report_valid_values(name):
    for value in ("-1", "nan", "inf", "1e99", "9" * 40, "", "x"):
        with pytest.raises(click.BadParameter, match=r"Give|one of|in the range|not a (valid|number)"):
            program(["train", format_flag(name), value], standalone_mode=False)


def test_error_messages_suggest_fix(cli):
    assert "Give fewer" in cli.error("train", *TINY_OPTIONS, "--validation", 10_000, status=2)
    assert "mnist-bp train" in cli.error("evaluate")
    assert "no run in" in cli.error("evaluate", "--run", "nowhere")
    assert "with --run" in cli.error("evaluate", "runs/custom", status=2)
    assert "Or give none" in cli.error("train", "--hidden", 0, status=2)
    assert not list(cli.directory.glob("runs/*"))
    (cli.directory / "runs/custom").mkdir(parents=True)
    assert f"Did you mean {Path('runs/custom')}?" in cli.error("evaluate", "--run", "custom")


def test_evaluate_report_fits_80_columns(cli, accurate_run):
    evaluation = cli.json("evaluate", "--run", accurate_run)
    confusion = np.array(evaluation["confusion"])
    assert confusion.sum(axis=1).tolist() == [200] * 10
    assert evaluation["errors"] == 2000 - confusion.trace()
    assert evaluation["precision"] == pytest.approx(confusion.diagonal() / confusion.sum(axis=0))
    report = cli("evaluate", "--run", accurate_run, "--mistakes", 3).stdout
    assert max(map(len, report.splitlines())) <= 80
    assert report.count("#") > 3 and "Commonest confusions" in report
    assert (
        "Most confident mistakes" in cli("evaluate", "--run", accurate_run, "--mistakes", 2).stdout.splitlines()[-23:]
    )
    *_, accuracy, error = lines = cli("evaluate", "--run", accurate_run).stdout.splitlines()
    assert len(lines) < 21 and accuracy == f"Accuracy {1 - evaluation['test_error']:.2%}" and "95% interval" in error


def test_status_ranks_runs_and_evaluate_defaults_to_newest(cli, small_run, accurate_run):
    shutil.copytree(accurate_run, cli.directory / "runs/z/good")
    shutil.copytree(small_run, cli.directory / "runs/small")
    assert [run["run"] for run in cli.json("status")] == [str(Path("runs/z/good")), str(Path("runs/small"))]
    newest = cli.json("train", *TINY_OPTIONS, "--epochs", 1)["run"]
    assert f"Using {newest}" in cli("evaluate").stderr


def test_other_shapes_and_classes_train_and_schema_mismatches_are_reported(cli, sample, accurate_run):
    mask = sample.train.labels < 3
    np.savez(
        cli.directory / "d.npz", x_train=sample.train.inputs[mask, ::2, 4:24], y_train=sample.train.labels[mask] + 7
    )
    assert "held out" in cli("train", *TINY_OPTIONS, "--data", "d.npz", "--epochs", 9, "--run", "run").stderr
    evaluation = cli.json("evaluate", "--run", "run")
    assert (evaluation["classes"], evaluation["samples"]) == ([7, 8, 9], 3000 // 7)
    assert evaluation["test_error"] == cli.json("train", "--run", "run")["test_error"] < 0.1
    assert cli.json("gradcheck", "--run", "run")["passed"]
    assert "images are 14x20" in cli.error("evaluate", "--run", accurate_run, "--data", "d.npz")

    np.savez(cli.directory / "d.npz", x_train=sample.test.inputs, y_train=sample.test.labels + 1)
    assert "label 10 is not among" in cli.error("evaluate", "--run", accurate_run, "--data", "d.npz")
    np.savez("d.npz", x_train=sample.test.inputs[:, ::2, 4:24], y_train=sample.test.labels % 3 + 7)
    assert "has changed since training" in cli.error("evaluate", "--run", "run")


@posix_only
def test_evaluate_needs_only_test_files_and_rejects_oversized_header_under_memory_limit(cli, sample, accurate_run):
    images = cli.directory / "t10k-images-idx3-ubyte"
    images.write_bytes(encode_idx(sample.test.inputs[:50]))
    (cli.directory / "t10k-labels-idx1-ubyte").write_bytes(encode_idx(sample.test.labels[:50].astype(np.uint8)))
    command = ("evaluate", "--run", accurate_run, "--data", ".")
    assert cli.json(*command)["samples"] == 50
    assert "only test files" in cli.error("train", "--data", ".")
    images.write_bytes(b"\0\0\x08\x03" + np.array([4_000_000, 28, 28], ">u4").tobytes())
    assert images.name in cli.error(*command, preexec_fn=create_rlimit_setter("AS", 2**30))


@pytest.mark.parametrize("preset", PRESETS)
def test_gradcheck_passes_for_each_preset(cli, preset):
    report = cli.json("gradcheck", "--preset", preset)
    assert report["passed"] and report["checked"] > 100 and report["max_relative_error"] < 1e-4


def test_gradcheck_all_counts_every_parameter_and_reports_failing_entry(cli):
    command = ("gradcheck", "--preset", "classic", "--hidden", 2)
    assert cli.json(*command, "--all")["checked"] == 785 * 2 + 3 * 10
    patched_cli = Command(
        cli.directory, "from mnist_bp.nn.activations import Tanh; Tanh.multiply_by_slope = lambda *_: None"
    )
    assert "FAILED in layer 0, at w0[" in patched_cli(*command, "--activation", "tanh", status=1).stdout


def test_gradcheck_reports_arrays_with_vanished_gradients(cli):
    assert "w0" in cli.json("gradcheck", "--preset", "classic", "--hidden", "4,4,4,4,4,4,4,4")["unverified_arrays"]


@posix_only
def test_output_follows_symlink_and_never_replaces_fifo(cli, accurate_run):
    (cli.directory / "link.onnx").symlink_to("real.onnx")
    cli("export", "--run", accurate_run, "link.onnx")
    assert (cli.directory / "link.onnx").is_symlink() and (cli.directory / "real.onnx").stat().st_size > 1000
    os.mkfifo(cli.directory / "pipe.onnx")
    assert "not a regular file" in cli.error("export", "--run", accurate_run, "pipe.onnx")


def test_explain_computes_default_example(cli):
    assert all(value in cli("explain").stdout for value in ("0.908877", "0.082820", "-0.049692", "2.049692"))
    assert cli.json("explain", "--lr", 2)["connections"][0]["new_weight"] == pytest.approx(2.099383, abs=1e-6)


@pytest.mark.parametrize("options", [(), ("--loss", "cross-entropy", "--activation", "tanh")])
def test_explain_accepts_custom_network(cli, options):
    step = cli.json("explain", "--layers", "3,4,2", "--inputs", "1,-1,0.5", "--seed", 3, "--lr", 0.1, *options)
    assert len(step["connections"]) == 4 * 4 + 5 * 2 and step["error_after"] < step["error"]
    assert all(
        connection["gradient"] == pytest.approx(connection["numerical_gradient"], abs=1e-7)
        for connection in step["connections"]
    )
    assert "needs 3 --inputs" in cli.error("explain", "--layers", "3,2", "--inputs", "1,2", status=2)


def test_plot_needs_no_display_and_does_not_parse_name_as_math(cli, small_run):
    run = small_run.rename(cli.directory / "$^oops{$")
    cli("plot", "--run", run, env={"DISPLAY": ""})
    with Image.open(run / "plot.png") as image:
        assert image.size == (1200, 800) and np.asarray(image).std() > 20


@pytest.mark.parametrize("command", [("plot",), ("export", "m.onnx"), ("predict", "a.png")])
def test_missing_extra_prints_install_command(tmp_path, accurate_run, command):
    cli_without_extras = Command(tmp_path, "import sys; sys.modules.update(matplotlib=None, onnx=None, PIL=None)")
    assert "-m pip install " in cli_without_extras.error(*command, "--run", accurate_run)


def test_explain_prints_weights_first_keeps_small_gradients_and_indexes_layers_from_0(cli):
    text = cli("explain", "--layers", "1,1,1,1,1,1,1,1,1").stdout
    assert text.index("x1 -> h0.1") < text.index("1. Forward")
    layer, *_, gradient, _ = next(line for line in text.split("4. Gradient")[1].splitlines() if "x1 ->" in line).split()
    assert layer == "0" and 0 < abs(float(gradient)) < 1e-6


@pytest.mark.parametrize("name", ["model.npz", "checkpoints/epoch-0003.npz"])
def test_run_option_accepts_model_or_checkpoint(cli, small_run, name):
    expected = cli.json("evaluate", "--run", "run")["errors"]
    shutil.copy(small_run / name, "standalone.npz")
    shutil.rmtree(small_run)
    assert cli.json("evaluate", "--run", "standalone.npz")["errors"] == expected
    assert cli.json("gradcheck", "--run", "standalone.npz")["passed"]
    assert "Wrote plot.png" in cli("plot", "--run", "standalone.npz").stdout


def test_gradcheck_fails_when_nothing_is_verified(cli):
    patched_cli = Command(cli.directory, "import mnist_bp.gradient_check as g; g.ROUNDING_ERROR = 1")
    assert "Passed" not in patched_cli("gradcheck", "--preset", "classic", status=1).stdout


@pytest.mark.parametrize(
    "command",
    [
        "export out.onnx",
        "predict rows.csv --submission out.csv",
        *(f"plot --output out.{extension}" for extension in ("png", "svg", "pdf", "jpg")),
    ],
)
def test_output_overwrites_only_earlier_output_of_same_type(cli, accurate_run, sample, command):
    save_table("rows.csv", sample.test.inputs[:2].reshape(2, -1))
    arguments, output = (*command.split(), "--run", accurate_run), Path(command.split()[-1])
    output.write_text("label,pixel0\n1,2\n")
    assert "would be overwritten" in cli.error(*arguments, status=2) and output.read_text() == "label,pixel0\n1,2\n"
    output.unlink()
    cli(*arguments)
    cli(*arguments)


def test_plot_notes_edge_initialization_and_has_no_empty_panel(cli, small_run):
    cli("train", *TINY_OPTIONS, "--epochs", 1, "--validation", 0, "--run", "edges")
    cli("train", *TINY_OPTIONS, "--epochs", 1, "--conv", "3k5s3", "--run", "conv")
    figures = {}
    for run in ("run", "edges", "conv", "run/model.npz"):
        cli("plot", "--run", run, "--output", "figure.svg")
        figures[run] = Path("figure.svg").read_text("utf-8")
    assert [run for run, text in figures.items() if "edge detectors from the start" in text] == ["edges"]
    assert [run for run, text in figures.items() if "<!-- validation -->" in text] == ["run", "conv"]
    assert [text.count('id="axes_') for text in figures.values()] == [6, 6, 6, 3] and "First filters" in figures["conv"]


@posix_only
def test_terminal_output_fits_80_columns(cli, accurate_run):
    run = shutil.copytree(accurate_run, f"runs/{'a-very-long-name-' * 6}")
    shutil.copytree(accurate_run, "runs/another")
    result = cli.json("train", *TINY_OPTIONS, "--epochs", 1, "--validation", 0)
    for command in (
        ["status"],
        ["compare"],
        ["evaluate", "--run", run],
        ["gradcheck", "--preset", "classic"],
        ["train", "-h"],
        ["-h"],
    ):
        assert (
            max(len(line.split("\r")[-1].removeprefix("\x1b[K")) for line in cli.run_in_terminal(*command).split("\n"))
            <= 80
        )
    assert f"{result['test_error']:.2%}" in cli.run_in_terminal("status")


def test_train_help_lists_common_options_first(cli):
    text = cli("train", "-h").stdout
    offsets = [
        text.index(marker)
        for marker in ("Common options:", "  --epochs", "The network:", "The optimizer:", "--damping")
    ]
    assert offsets == sorted(offsets)


def test_unencodable_name_is_escaped(cli, small_run):
    small_run.rename("\u6570\u5b57")
    assert r"\u6570\u5b57" in cli("status", ".", env={"PYTHONIOENCODING": "cp1252"}).stdout


def test_format_command_quotes_for_platform_shell():
    arguments = ["my run", "a&b", "it's", "100%PATH%", "a,b"]
    line = format_command([sys.executable, "-c", "import sys; print(sys.argv[1:])", *arguments])
    assert subprocess.run(line, shell=True, capture_output=True, text=True, timeout=60).stdout.strip() == str(arguments)


def test_thread_start_failure_gives_same_weights(cli):
    failing_thread_start = """
import threading
def fail_to_start(_): raise RuntimeError("cannot start")
threading.Thread.start = fail_to_start
"""
    command = ("train", "--data", "sample", "--epochs", 1, "--threads", 2)
    Command(cli.directory, failing_thread_start)(*command, "--run", "serial")
    cli(*command, "--run", "threaded")
    assert read_weights("serial") == read_weights("threaded")


@posix_only
@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/slurm/job_1/step_0", {"slurm/job_1/memory.max": 5000, "slurm/job_1/step_0/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/slurm/job_1/task_0", {"memory/slurm/job_1/memory.limit_in_bytes": 5000}),
        ("2:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_memory_limit_is_read_from_cgroup_v1_and_v2(tmp_path, monkeypatch, groups, limits):
    for name, content in {"cgroup": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    assert system.get_memory_limit() == 5000


@posix_only
def test_run_exceeding_memory_limit_is_rejected_on_start_and_resume(cli, small_run):
    assert "Lower --batch-size" in cli.error("train", *TINY_OPTIONS, "--hidden", "900000,900000", status=2)
    assert "GB of memory" in cli.error("train", *TINY_OPTIONS, "--conv", "9000k1,9k9", "--batch-size", 9000, status=2)
    low_memory_cli = Command(
        cli.directory, "from mnist_bp.utils import system; system.get_memory_limit = lambda: 10**6"
    )
    assert "GB of memory" in low_memory_cli.error("train", "--run", "run", "--epochs", 4, status=2)
