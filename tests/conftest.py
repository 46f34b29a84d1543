import shutil
import signal

import pytest

from mnist_bp.data.dataset import Dataset
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.store import load_sample_split
from mnist_bp.utils.threads import limit_blas_threads
from tests.support import OFFLINE_ENVIRONMENT, PER_SAMPLE_OPTIONS, Command

limit_blas_threads()  # tests run side by side

# Under `nohup make test &` these are ignored, and children would inherit that. They do not inherit a handler.
for name in {"SIGINT", "SIGHUP", "SIGTERM"} & set(signal.Signals.__members__):
    if signal.getsignal(signal.Signals[name]) == signal.SIG_IGN:
        signal.signal(signal.Signals[name], lambda *_: None)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def sample():
    return Dataset("sample", load_sample_split("train"), load_sample_split("test"), InputSchema([28, 28]))


@pytest.fixture(scope="session")
def accurate_run(tmp_path_factory):
    """An accurate model. Tests must not change it."""
    command = Command(tmp_path_factory.mktemp("good"))
    command("train", "--data", "sample", "--preset", "fast", "--validation", 500, "--run", "run")
    return command.directory / "run"


@pytest.fixture(scope="session")
def _small_run(tmp_path_factory):
    command = Command(tmp_path_factory.mktemp("small"))
    command("train", *PER_SAMPLE_OPTIONS, "--epochs", 3, "--checkpoint-every", 1, "--run", "run")
    return command.directory / "run"


@pytest.fixture
def small_run(_small_run, tmp_path):
    """A copy, in ./run, of a finished three-epoch run with a checkpoint for each epoch."""
    return shutil.copytree(_small_run, tmp_path / "run")
