"""Running the real command, and serving it files on loopback."""

import json
import os
import select
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from mnist_bp.training.initialization import initialize_training

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 300  # seconds; nothing is waited for without a limit
UNREACHABLE_URL = "http://127.0.0.1:9/"
OFFLINE_ENVIRONMENT = {
    "MNIST_BP_MIRROR": UNREACHABLE_URL,
    "MNIST_BP_DATA_DIR": "data",
}  # no test may reach a real mirror
ENVIRONMENT = {
    **{key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")},
    **OFFLINE_ENVIRONMENT,
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
    "PYTHONWARNINGS": "error::RuntimeWarning,error::FutureWarning",
}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits, terminals or shells")

TINY_OPTIONS = ("--data", "sample", "--hidden", "24", "--min-epoch-size", "0")
PER_SAMPLE_OPTIONS = (*TINY_OPTIONS, "--preset", "classic")
# Between them, these keep every kind of state and take every fast path.
RECIPES = {
    "per-sample": PER_SAMPLE_OPTIONS,
    "blocked-momentum": (*PER_SAMPLE_OPTIONS, "--batch-size", "4", "--momentum", "0.9", "--schedule", "decay"),
    "adam-row-parallel": (
        *PER_SAMPLE_OPTIONS,
        "--hidden",
        "300",
        "--batch-size",
        "100",
        "--optimizer",
        "adam",
        "--threads",
        "2",
    ),
    "foof-prefetched": (*TINY_OPTIONS, "--components", "24", "--batch-size", "32", "--dropout", "0.1"),
    "convolution-in-shards": (*TINY_OPTIONS, "--conv", "16k6s2p2,24k3", "--batch-size", "256", "--threads", "2"),
    "normalization-in-shards": (
        *("--data", "sample", "--min-epoch-size", "0", "--batch-size", "256", "--threads", "2"),
        *("--arch", "conv16k6s3,bn,relu,res(conv16k3same,bn,gelu),avgpool2,dropout0.1,dense16,ln"),
    ),
}


class Process(subprocess.Popen):
    def wait(self, timeout=None):
        return super().wait(timeout or TIMEOUT_SECONDS)

    def communicate(self, input=None, timeout=TIMEOUT_SECONDS):
        return super().communicate(input, timeout)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


class Command:
    """mnist-bp in its own process. `prelude` is Python that runs in that process first."""

    def __init__(self, directory, prelude=""):
        self.directory = Path(directory)
        program = ["-c", f"{prelude}\nfrom mnist_bp.cli.main import main; main()"] if prelude else ["-m", "mnist_bp"]
        self.program = [sys.executable, *program]

    def start(self, *arguments, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.program, *map(str, arguments)]
        return Process(command, cwd=self.directory, env=ENVIRONMENT | (env or {}), text=True, **pipes | options)

    def __call__(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == status, stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout, parse_constant=pytest.fail)

    def error(self, *arguments, status=1, **options):
        return self(*arguments, status=status, **options).stderr

    def run_in_terminal(self, *arguments):
        """All that it writes to an 80x24 terminal."""
        import pty
        import termios

        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 80))
        with self.start(*arguments, stdout=terminal, stderr=terminal), open(screen, "rb", 0) as file:
            os.close(terminal)
            written = bytearray()
            with suppress(OSError):  # which is how a terminal ends
                while select.select([file], [], [], TIMEOUT_SECONDS)[0] and (piece := file.read(65536)):
                    written += piece
        return written.decode().replace("\r\n", "\n")


def run_program(*command, **options):
    """Any other program. It must succeed."""
    options = {"env": ENVIRONMENT, "stdin": subprocess.DEVNULL, "timeout": TIMEOUT_SECONDS, **options}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def get_signal_status(signum):
    return -signum if os.name == "posix" else 128 + signum


def create_rlimit_setter(name, amount):
    """A preexec_fn that sets a limit, as `ulimit` does."""
    import resource

    return lambda: resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (amount, amount))


def create_training_state(dataset, images=None, **options):
    """Return a state and its splits, from the first `images` training images."""
    return initialize_training(options, replace(dataset, train=dataset.train[:images]))


def edit_archive(path, change):
    """Edit a model or checkpoint by hand. `change` gets the meta and the arrays."""
    with np.load(path) as archive:
        arrays = dict(archive)
    meta = json.loads(str(arrays.pop("meta")))
    change(meta, arrays)
    np.savez(path, meta=json.dumps(meta | {"arrays": list(arrays)}), **arrays)


def read_metadata(path):
    with np.load(path) as archive:
        return json.loads(str(archive["meta"]))


def save_table(path, *columns, header=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack(columns), "%s", ",", header=header, comments="", encoding="utf-8")
    return Path(path)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def read_logged_epochs(run):
    metrics = Path(run, "metrics.csv")
    return [int(line.split(",")[0]) for line in metrics.read_text().splitlines()[1:]] if metrics.exists() else []


def read_weights(run, name="model.npz"):
    with np.load(Path(run, name)) as model:
        return {name: model[name].tobytes() for name in model if name != "meta"}


def encode_idx(values, code=0x08):
    return bytes([0, 0, code, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()


@contextmanager
def serve_http(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def create_passengers(count=300):
    """A table with every kind of column. Women and children survive."""
    import pandas as pd

    rng = np.random.default_rng(0)
    sex, age = rng.choice(["female", "male"], count), rng.integers(1, 70, count)
    columns = {
        "PassengerId": range(892, 892 + count),
        "Survived": ((sex == "female") | (age < 10)) * 1,
        "name": [f'Surname{n}, "Given"' for n in range(count)],
        "sex": sex,
        "age": np.where(rng.random(count) < 0.2, np.nan, age),
        "fare": rng.exponential(900, count).round(2),
        "port": rng.choice(np.array(["Cherbourg", "Queenstown", None]), count),
        "alone": rng.random(count) < 0.5,
        "booked": pd.Timestamp("2012-01-01") + pd.to_timedelta(rng.integers(100, size=count), "D"),
    }
    return pd.DataFrame(columns)
