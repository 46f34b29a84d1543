"""What each released format stored still opens: its models give the same predictions, and its stopped runs finish."""

import json
import shutil
from pathlib import Path

import pytest

import mnist_bp
from tests.fixtures.custom_classes import CUSTOM_OBJECTS
from tests.fixtures.own_files import write_own_files
from tests.fixtures.reinterpreted_files import REINTERPRETED_FILES, write_reinterpreted_file
from tests.support import ROOT, edit_archive, read_metadata, save_table

FIXTURES = ROOT / "tests/fixtures"
RUN_STATES = ("finished", "stopped")


def test_format_1(cli, sample):
    """The fixture is a run that was stopped in mid-epoch, and the model that it went on to make."""
    shutil.copytree(FIXTURES / "format-1", cli.directory, dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert cli.json("evaluate", "--run", "finished")["errors"] == pytest.approx(expected["errors"], abs=1)
    save_table("white.csv", sample.test.labels, 255 - sample.test.inputs.reshape(2000, -1))
    assert mnist_bp.load("finished").evaluate("white.csv").errors == pytest.approx(expected["errors"], abs=1)
    assert cli.json("gradcheck", "--run", "finished")["passed"]
    cli("plot", "--run", "finished")
    resumed = cli.json("train", "--run", "stopped")
    assert resumed["resumed_from_step"] == expected["step"]
    assert resumed["test_error"] == pytest.approx(expected["errors"] / 2000, abs=0.02)  # BLAS kernels round differently
    cli("plot", "--run", "stopped")


@pytest.mark.parametrize("name", ["dense", "convolution", "table"])
def test_format_2(cli, name):
    """Each is a run that was stopped in mid-epoch, and the model that it went on to make."""
    shutil.copytree(FIXTURES / "format-2" / name, cli.directory, dirs_exist_ok=True)
    expected, data = json.loads(Path("expected.json").read_text()), "table.csv" if name == "table" else "sample"
    model = mnist_bp.load("finished.npz")
    x, y = (split := model.evaluate(data).split).inputs, model.classes[split.labels]
    assert model.evaluate(x, y).errors == pytest.approx(expected["errors"], abs=1)
    assert model.predict_proba(x[:3]).ravel() == pytest.approx(expected["probabilities"], abs=1e-4)
    assert model.provenance["versions"]["mnist_bp"] == "0.2.0"
    resumed = cli.json("train", "--run", "stopped", "--data", data)
    assert resumed["resumed_from_step"] == expected["step"]
    assert resumed["test_error"] == pytest.approx(expected["errors"] / len(y), abs=0.02)


@pytest.mark.parametrize("name", ["sixteen.csv", "white.npz", "repeated.npz", "table.csv"])
def test_format_1_reads_the_file_that_it_was_trained_on_as_it_did(cli, sample, name):
    assert name in write_own_files(sample.train.inputs, sample.train.labels)
    shutil.copytree(FIXTURES / "format-1-own-files" / name, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    evaluation = cli.json("evaluate", "--run", "run/finished.npz", "--data", name)
    assert evaluation["confusion"] == expected["confusion"]
    if name.endswith(".csv"):
        predictions = cli.json("predict", "--run", "run/finished.npz", name)[:5]
        assert [prediction["confidence"] for prediction in predictions] == pytest.approx(
            expected["confidence"], abs=1e-5
        )
    resumed = cli.json("train", "--run", "run", "--data", name)
    assert resumed["resumed_from_step"] > 0 and resumed["test_error"] == pytest.approx(
        evaluation["test_error"], abs=0.05
    )
    assert cli.json("evaluate", "--run", "run")["test_error"] == resumed["test_error"]
    assert read_metadata("run/model.npz")["format"] == 3


@pytest.mark.parametrize("name", ["dense", "convolution", "table"])
def test_format_2_run_directories_open_resume_and_extend(cli, name):
    """Release 0.2.2 wrote the same run twice: once stopped in mid-epoch, and once finished."""
    shutil.copytree(FIXTURES / "format-2-runs" / name, cli.directory, dirs_exist_ok=True)
    expected, data = json.loads(Path("expected.json").read_text()), "table.csv" if name == "table" else "sample"
    x = mnist_bp.load("finished").evaluate(data).split.inputs
    assert {run["run"]: run["state"] for run in cli.json("status", ".")} == {name: name for name in RUN_STATES}
    assert cli.json("train", "--run", "stopped", "--data", data)["resumed_from_step"] == expected["step"]
    for run in RUN_STATES:
        result = mnist_bp.train(data, run=run)
        assert [epoch.loss for epoch in result.history] == pytest.approx(expected["losses"], rel=1e-3)
        assert result.model.predict_proba(x[:3]).ravel() == pytest.approx(expected["probabilities"], abs=5e-3)
    original = (FIXTURES / "format-2-runs" / name / "finished/model.npz").read_bytes()
    assert cli.json("train", "--run", "finished", "--data", data, "--epochs", 7)["resumed_from_step"] > 0
    assert [path.read_bytes() for path in Path("finished").glob("model-epoch-*.npz")] == [original]


def test_format_2_sweep_keeps_its_finished_runs(cli):
    shutil.copytree(FIXTURES / "format-2-runs/sweep", "sweep")
    expected = json.loads(Path("sweep/expected.json").read_text())["groups"]
    options = ["--data", "sample", "--preset", "baseline", "--epochs", "2", "--train-size", "2000", "--run", "sweep"]
    groups = cli.json("sweep", *options, "--vary", "hidden=3 4 5")["groups"]
    scores = {(group["test_error"], group["train_seconds"]) for group in groups}
    assert len(scores) == 3 and scores >= {(group["test_error"], group["train_seconds"]) for group in expected}


@pytest.mark.parametrize("name", ["layers", "table", "custom"])
def test_format_3_runs_open_and_resume(name):
    """Release 0.3.0 wrote the same run twice: once stopped in mid-epoch, and once finished."""
    shutil.copytree(FIXTURES / "format-3" / name, Path.cwd(), dirs_exist_ok=True)
    expected, data = json.loads(Path("expected.json").read_text()), "table.csv" if name == "table" else "sample"
    model = mnist_bp.load("finished/model.npz", custom_objects=CUSTOM_OBJECTS)
    x = model.evaluate(data).split.inputs
    assert model.predict_proba(x[:3]).ravel() == pytest.approx(expected["probabilities"], abs=1e-4)
    for run, expected_epochs in zip(RUN_STATES, (0, len(expected["losses"]) - 1), strict=True):
        epochs = []
        result = mnist_bp.train(data, run=run, custom_objects=CUSTOM_OBJECTS, on_epoch=epochs.append)
        assert len(epochs) == expected_epochs
        assert [epoch.loss for epoch in result.history] == pytest.approx(expected["losses"], rel=5e-3)
        assert result.model.predict_proba(x[:3]).ravel() == pytest.approx(expected["probabilities"], abs=2e-2)


@pytest.mark.parametrize("name", REINTERPRETED_FILES)
def test_a_run_of_0_3_0_resumes_on_a_file_that_is_now_read_differently(sample, name):
    """Release 0.3.0 stopped each of these runs after one of its two epochs, and `expected` is how it then finished."""
    write_reinterpreted_file(name, sample.train.inputs, sample.train.labels)
    fixture = FIXTURES / "format-3-own-files" / name
    shutil.copytree(fixture / "checkpoints", "run/checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    result = mnist_bp.train(name, run="run")
    assert [epoch.loss for epoch in result.history] == pytest.approx(expected["losses"], rel=1e-3)
    model = mnist_bp.load("run")
    assert model.classes.tolist() == expected["classes"]
    assert model.evaluate().error == result.test_error == pytest.approx(expected["test_error"], abs=0.03)


@pytest.mark.parametrize("data", ["table.csv", "color.npz"])
def test_runs_with_a_stored_schema_and_split_open_and_resume(data):
    """Release 0.4.0 stopped each run after one epoch, and then finished it."""
    shutil.copytree(FIXTURES / "format-3-schema" / Path(data).stem, Path.cwd(), dirs_exist_ok=True)
    expected, result = json.loads(Path("expected.json").read_text()), mnist_bp.train(data, run="stopped")
    assert [epoch.loss for epoch in result.history] == pytest.approx(expected["losses"], rel=1e-3)
    for model in (mnist_bp.load("finished.npz"), result.model):
        assert model.predict_proba(data)[:3].ravel() == pytest.approx(expected["probabilities"], abs=5e-3)
        assert model.evaluate(data).source.file_indices.tolist() == expected["held_out"]


def list_keys(document, prefix=""):
    nested = (list_keys(value, f"{prefix}{key}.") for key, value in document.items() if isinstance(value, dict))
    return {prefix + key for key in document}.union(*nested)


def test_new_files_keep_every_released_key():
    released = FIXTURES / "format-2-runs/dense/finished"
    mnist_bp.train("sample", run="run", hidden=(12, 8), components=12, train_size=500, min_epoch_size=0, epochs=3)
    for name in ("model.npz", "checkpoints/save-0003-00000000.npz"):
        old, new = read_metadata(released / name), read_metadata(Path("run", name))
        assert list_keys(old) <= list_keys(new) and set(old["arrays"]) == set(new["arrays"])
    old, new = (json.loads((run / "status.json").read_text()) for run in (released, Path("run")))
    assert list_keys(old) <= list_keys(new)
    assert len({(run / "metrics.csv").read_text().splitlines()[0] for run in (released, Path("run"))}) == 1


def test_format_2_marks_a_missing_metric_with_minus_one():
    shutil.copytree(FIXTURES / "format-2-runs/dense/finished", "run")
    edit_archive("run/checkpoints/save-0003-00000000.npz", lambda _, arrays: arrays["history"][:, 6].fill(-1))
    assert [metrics.validation_loss for metrics in mnist_bp.train(run="run").history] == [None] * 3
