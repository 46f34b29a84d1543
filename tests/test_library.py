import ast
import graphlib
import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mnist_bp
from mnist_bp.config import TrainingConfig
from mnist_bp.option_types import format_value
from mnist_bp.presets import PRESETS, TABLE_PRESETS
from mnist_bp.utils.threads import parallel_map, prefetch_map
from tests.support import ROOT, TINY_OPTIONS, read_weights, run_program, save_table

SHORT_RUN = {"hidden": (24,), "min_epoch_size": 0, "epochs": 2}


def test_it_trains_as_the_command_does_and_writes_nothing_unless_given_a_run(cli, sample):
    epochs, (train, test) = [], mnist_bp.load_data("sample")
    result = mnist_bp.train(
        (train[0].reshape(-1, 784) / 255, list(train[1])), test=test, on_epoch=epochs.append, **SHORT_RUN
    )
    assert not list(cli.directory.iterdir()) and epochs == result.history and len(epochs) == 2
    assert cli.json("train", *TINY_OPTIONS, "--epochs", 2, "--run", "command")["test_error"] == result.test_error
    assert result.test_error == result.model.evaluate(*test).error == (result.model.predict(test[0]) != test[1]).mean()
    mnist_bp.train(train, test=test, run=Path("library"), **SHORT_RUN)
    assert read_weights("library") == read_weights("command")
    assert "arrays from Python" in cli.error("evaluate", "--run", "library")
    assert mnist_bp.train(train, test=test, run="library", epochs=3).history[:2][0].loss == epochs[0].loss


def test_a_model_takes_images_in_any_form_and_files(accurate_run, sample):
    model, x = mnist_bp.load(str(accurate_run)), sample.test.inputs[:28]
    expected = model.predict_proba(x)
    for other in (x / 255, x.reshape(28, -1), x[..., None], x.tolist(), save_table("rows.csv", x.reshape(28, -1))):
        np.testing.assert_array_equal(model.predict_proba(other), expected)
    assert model.predict(x[0]).tolist() == model.predict(x[0].ravel()).tolist() == [7]


def test_string_labels_are_returned_as_strings():
    model = mnist_bp.train(([[0.0], [1.0]], ["no", "yes"])).model
    assert model.predict([[0.9], [0.1]]).tolist() == ["yes", "no"] and model.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mnist_bp.train("sample", momentum=5), "'--momentum': 5.0 is not in the range 0<=x<=0.999"),
        (lambda: TrainingConfig(momentum=5), "--momentum"),
        (lambda: mnist_bp.train("sample", learning_rate=1), "no option named 'learning_rate'"),
        (lambda: mnist_bp.train("sample", preset="quick"), "not one of 'classic'"),
        (lambda: mnist_bp.train(np.zeros((9, 4))), "as a pair"),
        (lambda: mnist_bp.train(([[1], [2, 3]], [0, 1])), "not all of one size"),
        (lambda: mnist_bp.train(([[1], [np.inf]], [0, 1])), "row 2, column 1"),
        (lambda: mnist_bp.train(([[1j], [2j]], [0, 1])), "must be numbers"),
        (lambda: mnist_bp.train(([[1], [2]], [0.5, 1])), "label 1 is 0.5"),
        (lambda: mnist_bp.train(([[1], [2]], [0, 1]), test=([[1, 2]], [0])), "rows have 2 inputs"),
        (lambda: mnist_bp.train("sample", run=ROOT / "README.md"), "README.md"),
        (lambda: mnist_bp.load("nowhere"), "no run in"),
        (lambda: mnist_bp.load(ROOT / "README.md"), "not a model"),
        (lambda: mnist_bp.load_data("nowhere"), "does not exist"),
    ],
)
def test_an_invalid_call_raises_user_error(call, message):
    with pytest.raises(mnist_bp.UserError, match=message):
        call()


def test_settings_take_pythons_own_forms():
    settings = TrainingConfig(
        prefetch=True, shortcuts=False, hidden=[np.int64(9)], validation=500, conv="2k3p2", epochs=5.0
    )
    assert (settings.prefetch, settings.shortcuts, settings.hidden, settings.validation) == ("on", "off", (9,), "500")
    assert TrainingConfig(**settings.as_json()) == settings
    for values in (*PRESETS.values(), *TABLE_PRESETS.values()):
        assert all(
            format_value(getattr(TrainingConfig(**values), name)) == format_value(values[name]) for name in values
        )


def test_it_prints_nothing_and_leaves_signals_and_the_environment_alone():
    program = """
import os, signal, sys, threading
sys.stderr = sys.stdout
def get_environment(): return dict(os.environ), list(map(signal.getsignal, signal.valid_signals()))
before = get_environment()
import mnist_bp
mnist_bp.train("sample", hidden=9, epochs=1, run="run", on_epoch=lambda _: print(get_environment() == before))
print(get_environment() == before, threading.active_count())
"""
    assert run_program(sys.executable, "-c", program).split() == ["True", "True", "1"]


def test_blas_has_one_thread_during_a_call_and_its_own_number_afterwards():
    def get_thread_counts(_=None):
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"].lower()}

    seen = []
    with threadpool_limits(2):
        before = get_thread_counts()
        mnist_bp.train("sample", **SHORT_RUN, on_epoch=lambda _: seen.append(get_thread_counts()))
        assert seen == [{1}, {1}] == parallel_map(get_thread_counts, [0, 1], 2) and get_thread_counts() == before


def test_threads_keep_the_order_and_pass_on_a_failure():
    assert parallel_map(abs, range(0, -7, -1), 3) == list(prefetch_map(abs, range(0, -7, -1))) == list(range(7))
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda number: 1 / number, [1, 0], 2)


def test_imports_point_one_way_and_have_no_cycles():
    """Imports inside functions count too. The package's __init__ is left out, since every import runs it."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("mnist_bp/**/*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items() if name != "mnist_bp.__init__"}
    graph = {}
    for module, path in paths.items():
        imports = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        names = [(f"{node.module}.{alias.name}", node.module) for node in imports for alias in node.names]
        graph[module] = {name if name in paths else parent for name, parent in names} & paths.keys()
    graphlib.TopologicalSorter(graph).prepare()

    order = ["data", "nn", "optim", "model", "training", "runs", "api", "cli"]
    for module, imported in graph.items():
        own, *others = (name.split(".")[1] for name in (module, *imported))
        assert own not in order or all(order.index(each) <= order.index(own) for each in others if each in order), (
            module
        )
        assert "ocr" not in others or own in ("ocr", "inference")
