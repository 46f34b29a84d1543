"""What shells, schedulers, containers and servers expect of a program."""

import base64
import signal
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from mnist_bp.data import download
from mnist_bp.errors import UserError
from mnist_bp.utils import system
from tests.support import (
    ENVIRONMENT,
    TINY_OPTIONS,
    Command,
    posix_only,
    read_logged_epochs,
    read_metadata,
    run_program,
    serve_http,
    wait_until,
)

QUICK_OPTIONS = (*TINY_OPTIONS, "--train-size", 100, "--run", "run")


@posix_only
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_warning_signal_saves_and_continues(cli, name):
    options = "--epochs", 100_000, "--checkpoint-every", 100_000, "--save-seconds", 3600
    with cli.start("train", *QUICK_OPTIONS, *options) as process:
        wait_until(lambda: read_logged_epochs("run"))
        process.send_signal(signal.Signals[name])
        wait_until(lambda: len(list(Path("run/checkpoints").glob("*.npz"))) == 2 or process.poll())
        epoch_count = len(read_logged_epochs("run"))
        wait_until(lambda: len(read_logged_epochs("run")) > epoch_count or process.poll())
        assert process.poll() is None


@pytest.mark.parametrize(("value", "expected"), [("all", range(1, 9)), (3, [6, 7, 8])])
def test_keep_checkpoints(cli, value, expected):
    cli("train", *QUICK_OPTIONS, "--epochs", 7, "--checkpoint-every", 1, "--keep-checkpoints", value)
    cli("train", "--run", "run", "--epochs", 8)
    assert sorted(path.name for path in Path("run/checkpoints").glob("epoch*")) == [
        f"epoch-{n:04}.npz" for n in expected
    ]


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_cpu_count_respects_a_quota(tmp_path, monkeypatch, cgroup, files, expected):
    for name, content in {"cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert system.get_cpu_count() == expected


@posix_only
@pytest.mark.parametrize("terminal", ["dumb", "xterm"])
def test_a_dumb_terminal_gets_no_escape_codes(tmp_path, terminal):
    command = Command(tmp_path, f"import os; os.environ['TERM'] = {terminal!r}")
    assert ("\x1b" in command.run_in_terminal("train", *QUICK_OPTIONS, "--epochs", 2)) == (terminal != "dumb")


def test_data_completes_paths():
    variables = {"_MNIST_BP_COMPLETE": "bash_complete", "COMP_WORDS": "mnist-bp train --data ta", "COMP_CWORD": "3"}
    assert run_program(*Command(".").program, env=ENVIRONMENT | variables).strip() == "file,ta"


def test_plot_ignores_the_backend_and_matplotlibrc(cli, small_run):
    cli("plot", "--run", "run", "--output", "expected.png")
    Path("matplotlibrc").write_text("text.usetex: True\nfont.size: 40\n")
    cli("plot", "--run", "run", "--output", "actual.png", env={"MPLBACKEND": "inline"})
    assert Path("actual.png").read_bytes() == Path("expected.png").read_bytes()


def fetch_from_server(statuses, mirror_pattern="{}", retry_after="0"):
    """Return the requests, and the content or the error message. A status of None closes the connection."""
    requests, statuses = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            if status := next(statuses):
                self.send_response(status)
                self.send_header("Retry-After", retry_after)
                self.end_headers()
                self.wfile.write(b"content")

        def log_message(self, *_):
            pass

    with serve_http(Handler) as url:
        mirror, path = "http://" + mirror_pattern.format(url.removeprefix("http://")), Path("t10k-labels-idx1-ubyte")
        try:
            return requests, download.download_file(path, [mirror], lambda stream: stream.read(), 5, lambda *_: None)[1]
        except UserError as error:
            return requests, str(error)


@pytest.mark.parametrize(
    ("statuses", "retry_after", "expected_delays"),
    [
        ([503, None, 429, 200], "0", [0.25, 1, 3]),
        ([429, 200], "7", [7]),
        ([404], "0", []),
        ([503], "900", []),
        ([500] * 4, "", [0.25, 1, 3]),
    ],
)
def test_transient_failures_are_retried(monkeypatch, statuses, retry_after, expected_delays):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    requests, result = fetch_from_server(statuses, retry_after=retry_after)
    assert (len(requests), delays, result == b"content") == (len(statuses), expected_delays, statuses[-1] == 200)


def test_credentials_reach_only_the_mirror(cli):
    requests, message = fetch_from_server([403], "user:s3cr3t@{}/files/?token=s3cr3t")
    authorization = f"Basic {base64.b64encode(b'user:s3cr3t').decode()}"
    assert requests == [("/files/t10k-labels-idx1-ubyte.gz?token=s3cr3t", authorization)]
    assert "HTTP 403" in message and "s3cr3t" not in message
    mirror = "--mirror=http://user:s3cr3t@127.0.0.1:9/?token=s3cr3t"
    cli("train", *QUICK_OPTIONS, "--epochs", 1, mirror)
    assert read_metadata("run/model.npz")["command"].endswith(" --mirror=http://127.0.0.1:9/")
    assert "s3cr3t" not in cli("sweep", "--seeds", 2, "--commands", mirror).stdout
