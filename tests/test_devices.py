"""--device cuda, on a strict stand-in for CuPy and, in the tests marked `gpu`, on a real GPU."""

import importlib.util
import os
import signal
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp import nn, optim
from mnist_bp.arrays import load_array_module, to_numpy
from mnist_bp.data.augmentation import ElasticTransform, TranslateAndErase
from mnist_bp.nn.losses import LOSSES
from mnist_bp.training.loop import run_training
from mnist_bp.training.step import Batch
from tests.nn.networks import LAYER_CASES, assert_all_close, create_network, create_step
from tests.support import (
    ROOT,
    TINY_OPTIONS,
    Command,
    create_training_state,
    get_signal_status,
    read_metadata,
    read_weights,
    save_table,
)
from tests.test_custom_components import Scale

STAND_IN_DIRECTORY = ROOT / "tests/stand_in_gpu"
USE_STAND_IN = f"import sys; sys.path.insert(0, {str(STAND_IN_DIRECTORY)!r})"
HIDE_CUPY = "import sys; sys.modules['cupy'] = None"
SHORT_RUN = {"train_size": 2000, "min_epoch_size": 0, "epochs": 2, "batch_size": 100}
ARCH = "conv8k6s3,bn,relu,res(conv8k3same,gelu),maxpool2,dropout0.1,dense16,ln"
STOP_IN_SECOND_EPOCH = """
import signal
from mnist_bp.training import loop
loop.GPU_STEPS_PER_YIELD, train_batch = 7, loop._train_batch
def train_batch_and_stop(state, *arguments):
    if state.step == {}:
        signal.raise_signal(signal.SIGTERM)
    return train_batch(state, *arguments)
loop._train_batch = train_batch_and_stop
"""


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch):
    if request.param == "stand-in":
        spec = importlib.util.spec_from_file_location("cupy", STAND_IN_DIRECTORY / "cupy.py")
        monkeypatch.setitem(sys.modules, "cupy", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
    load_array_module.cache_clear()
    try:
        return load_array_module("cuda")
    except mnist_bp.UserError as error:
        pytest.skip(str(error))


def is_stand_in(cupy):
    return Path(cupy.__file__).parent == STAND_IN_DIRECTORY


def create_command(cupy, prelude=""):
    return Command(Path.cwd(), f"{USE_STAND_IN * is_stand_in(cupy)}\n{prelude}")


@pytest.mark.parametrize(("spec", "shape"), LAYER_CASES)
def test_a_layer_equals_the_cpus(cupy, spec, shape):
    results = []
    for xp in (np, cupy):
        network, rng, context = create_network(spec, shape), np.random.default_rng(0), nn.Context("drop" not in spec)
        network.convert_arrays(xp.asarray)
        y, cache = network.forward(xp.asarray(rng.normal(size=(*shape, 3))), context)
        grad_input = network.backward(xp.asarray(rng.normal(size=y.shape)), cache, context)
        arrays = [y, grad_input, *context.gradients.values(), *(value for *_, value in context.buffer_updates)]
        assert all(isinstance(values, xp.ndarray) for values in arrays)
        results.append(list(map(to_numpy, arrays)))
    assert_all_close(*results)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.RMSprop, optim.Adam, optim.FOOF])
def test_an_optimizer_and_a_loss_equal_the_cpus(cupy, optimizer_class, loss):
    results, optimizer = [], optimizer_class(momentum=0.5, weight_decay=0.01)
    for xp in (np, cupy):
        step, batch = create_step("dense5,tanh,ln", optimizer, 20, 3, loss)
        step.network.convert_arrays(xp.asarray)
        batch = Batch(xp.asarray(batch.inputs), xp.asarray(batch.targets))
        for parameter in step.optimizer_state:
            step.optimizer_state[parameter] = state = optimizer.create_state(parameter)
            if isinstance(parameter, nn.Weights):
                optimizer.observe_inputs(xp.asarray(np.random.default_rng(0).random((parameter.shape[0], 50))), state)
        for index in range(3):
            samples = batch[20 * index : 20 * (index + 1)]
            losses = step.loss.forward(step.run(samples, [0.05], index), samples.targets)
        results.append([to_numpy(values) for values in (*step.network.get_arrays(), losses)])
    assert_all_close(*results, 1e-9)


@pytest.mark.parametrize("augmentation", [ElasticTransform(False), ElasticTransform(True), TranslateAndErase(True)])
@pytest.mark.parametrize("count", [5, 96, 110])
def test_an_augmentation_equals_the_cpus(cupy, sample, augmentation, count):
    images = sample.test.inputs[:count, :, :21]
    results = [list(augmentation(xp.asarray(images), 1, 32, np.random.default_rng(0))) for xp in (np, cupy)]
    assert_all_close(*([np.hstack(list(map(to_numpy, groups)))] for groups in results), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 30},
        {"preset": "cnn", "conv": "6k6s2p2", "hidden": 20},
        {"preset": "classic", "hidden": 20, "check_every": 1},
        {"read_as": "table", "arch": "dense20,bn,relu"},
        {"network": [Scale(), nn.Dense(20), nn.Tanh(), nn.Dense(10), Scale()], "optimizer": "adam"},
    ],
    ids=["standard", "cnn", "classic", "table", "custom"],
)
def test_a_whole_run_is_close_to_the_cpus(cupy, sample, options):
    cpu, gpu = (mnist_bp.train("sample", device=device, **SHORT_RUN, **options) for device in ("cpu", "cuda"))
    assert [each.loss for each in gpu.history] == pytest.approx([each.loss for each in cpu.history], rel=0.02)
    assert gpu.test_error == pytest.approx(cpu.test_error, abs=0.02)
    assert all(type(values) is np.ndarray for values in gpu.model.network.get_arrays())
    x = sample.test.inputs
    assert_all_close([gpu.model.predict_proba(x, device="cuda")], [gpu.model.predict_proba(x)], 1e-4)


def test_a_step_does_not_wait_for_the_gpu(cupy, sample):
    state, splits = create_training_state(sample, arch=ARCH, device="cuda", batch_size=32)
    steps = run_training(state, splits)
    next(steps)
    step, batch = state.create_step(), state.create_batch(splits.get_samples(splits.train_indices[:32]))
    if is_stand_in(cupy):
        cupy.synchronizations.clear()
        list(islice(steps, 3))
        assert state.step == 256 and len(cupy.synchronizations) == 6  # the loss and the difficulty, every 64 steps
    with nullcontext() if is_stand_in(cupy) else importlib.import_module("cupyx").allow_synchronize(False):
        assert isinstance(step.run(batch, [0.1], state.step), cupy.ndarray)


def test_a_resumed_run_is_bit_identical_and_moves_between_devices(cupy):
    command = ("train", "--data", "sample", "--arch", ARCH, "--train-size", 2000, "--min-epoch-size", 0)
    command += ("--batch-size", 100, "--epochs", 3, "--check-every", 1)
    cli, stopping_cli = (create_command(cupy, STOP_IN_SECOND_EPOCH.format(step)) for step in (-1, 27))
    cpu_cli = Command(Path.cwd(), HIDE_CUPY)
    expected = cli.json(*command, "--device", "cuda", "--run", "expected")["test_error"]
    for run, first_device, second_device in (("a", "cuda", "cuda"), ("b", "cuda", "cpu"), ("c", "cpu", "cuda")):
        assert "Stopped" in stopping_cli.error(
            *command, "--device", first_device, "--run", run, status=get_signal_status(signal.SIGTERM)
        )
        result = (cli if second_device == "cuda" else cpu_cli).json("train", "--run", run, "--device", second_device)
        assert 27 < result["resumed_from_step"] < 40 and result["test_error"] == pytest.approx(expected, abs=0.05)
    assert read_weights("a") == read_weights("expected")
    assert cpu_cli.json("evaluate", "--run", "a")["test_error"] == pytest.approx(expected, abs=0.001)


def test_evaluate_predict_and_sweep_take_a_device(cupy, accurate_run, sample):
    cli, rows = create_command(cupy), save_table("rows.csv", sample.test.inputs[:50].reshape(50, -1))
    for command, key in ((("evaluate",), "confusion"), (("predict", rows), None)):
        cpu, gpu = (cli.json(*command, "--run", accurate_run, "--device", device) for device in ("cpu", "cuda"))
        assert cpu[key] == gpu[key] if key else [row["label"] for row in cpu] == [row["label"] for row in gpu]
        assert "needs CuPy" in Command(Path.cwd(), HIDE_CUPY).error(*command, "--run", accurate_run, "--device", "cuda")
    environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN_DIRECTORY}"} if is_stand_in(cupy) else {}
    result = cli.json("sweep", *TINY_OPTIONS, "--epochs", 1, "--seeds", 2, "--device", "cuda", env=environment)
    assert [read_metadata(f"{run}/model.npz")["settings"]["device"] for run in result["groups"][0]["runs"]] == [
        "cuda"
    ] * 2


def test_a_missing_library_driver_or_memory_is_named_before_any_file_changes(cupy, small_run):
    files = {path: path.read_bytes() for path in small_run.rglob("*") if path.is_file()}
    cli, without_cupy = create_command(cupy), Command(Path.cwd(), HIDE_CUPY)
    for command in (
        ("train", "--run", "run", "--epochs", 9),
        ("train", "--run", "run", "--restart"),
        ("sweep", "--seeds", 2),
    ):
        assert "pip install 'cupy" in without_cupy.error(*command, "--device", "cuda")
        assert "nvidia-smi" in cli.error(*command, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    message = cli.error("train", "--run", "run", "--restart", "--hidden", "99999,99999", "--device", "cuda", status=2)
    assert "GB of GPU memory" in message and not Path("runs").exists()
    assert {path: path.read_bytes() for path in small_run.rglob("*") if path.is_file()} == files


def test_both_devices_use_the_same_default_run(cupy):
    command = ("train", "--data", "sample", "--preset", "best", "--conv", "2k7s7", "--hidden", 4, "--epochs", 1)
    output = create_command(cupy)(*command, "--device", "cuda").stderr
    assert "batches of 256, on the GPU" in output
    output = Command(Path.cwd(), HIDE_CUPY)(*command).stderr
    assert "already finished" in output and "other values" not in output


def test_per_sample_training_says_that_the_cpu_is_faster(cupy, caplog):
    mnist_bp.train("sample", preset="classic", hidden=5, train_size=20, epochs=1, device="cuda")
    assert "At a batch size of 1 the CPU is faster" in caplog.text


def test_cupy_is_imported_only_on_request():
    Command(
        Path.cwd(), f"{USE_STAND_IN}; import atexit, os; atexit.register(lambda: 'cupy' in sys.modules and os._exit(9))"
    )("train", *TINY_OPTIONS, "--epochs", 1)


def test_the_best_parameters_of_an_earlier_epoch_move_to_the_gpu(cupy, sample):
    state, splits = create_training_state(sample, hidden=9, check_every=5, **SHORT_RUN)
    list(islice(run_training(state, splits), 20))
    expected, state.config = state.best_arrays, replace(state.config, device="cuda")
    state.history[0] = state.history[0]._replace(validation_error=0)
    list(run_training(state, splits))
    assert state.is_finished and state.epoch == 2
    assert_all_close(list(map(to_numpy, state.copy_result_network().get_arrays())), expected, 0)
