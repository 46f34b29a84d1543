"""The command runs against a loopback server. Only the catalog is replaced, by one with small files."""

import gzip
import hashlib
import shutil
import ssl
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

from mnist_bp.data.catalog import FILE_SIZES, NAMED_DATASETS
from mnist_bp.data.download import RETRY_SECONDS
from tests.support import PER_SAMPLE_OPTIONS, UNREACHABLE_URL, Command, encode_idx, serve_http

IMAGES = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
FILES = dict(zip(FILE_SIZES, 2 * [encode_idx(IMAGES), encode_idx(np.arange(40, dtype=np.uint8) % 10)], strict=True))
SMALL_CATALOG = f"""
from mnist_bp.data import catalog
catalog.FILE_SIZES.update({ {name: len(content) for name, content in FILES.items()} })
checksums = {[hashlib.sha256(content).hexdigest() for content in FILES.values()]}
catalog.NAMED_DATASETS["mnist"] = catalog.NamedDataset(("{UNREACHABLE_URL}",), checksums)
"""
FAILURE_MESSAGES = {
    "403": "HTTP 403",
    "503": "HTTP 503",
    "html": "HTML page",
    "truncated": "truncated",
    "stall": "timed out",
    "slow": "stalled",
    "corrupt": "SHA-256",
    "endless": "exceeds",
    "bomb": "SHA-256",
}


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path, SMALL_CATALOG)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def handler(requests):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            behavior, name = self.path.split("/")[-2:]
            content = FILES[name.removesuffix(".gz")]
            special_bodies = {
                "html": b"<html>",
                "plain": content,
                "corrupt": content[::-1],
                "bomb": gzip.compress(bytes(10**7)),
            }
            body = special_bodies.get(behavior, gzip.compress(content))
            self.send_response(int(behavior) if behavior.isdigit() else 200)
            if behavior != "endless":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(OSError):
                for _ in range({"endless": 1000, "slow": 100}.get(behavior, 1)):
                    self.wfile.write(body[: {"truncated": 20, "stall": 20, "slow": 1}.get(behavior)])
                    time.sleep({"stall": 2, "slow": 0.05}.get(behavior, 0))

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def server(handler):
    with serve_http(handler) as url:
        yield url


def read_cached_files(cli):
    return {path.name: path.read_bytes() for path in (cli.directory / "data/mnist").iterdir()}


def get_mirror_options(server, *behaviors):
    return [f"--mirror={server}/{behavior}" for behavior in behaviors]


def test_built_in_mirrors_are_https():
    assert all(mirror.startswith("https://") for named in NAMED_DATASETS.values() for mirror in named.mirrors)


@pytest.mark.parametrize("valid", ["valid", "plain"])
def test_each_failing_mirror_is_tried_for_only_one_file(cli, server, requests, valid):
    cli("download", "--timeout", 0.5, *get_mirror_options(server, *FAILURE_MESSAGES, valid))
    assert read_cached_files(cli) == FILES
    assert len(requests) == len(FAILURE_MESSAGES) + 4 + len(RETRY_SECONDS)


def test_error_lists_each_mirror_failure_and_the_alternatives(cli, server):
    message = cli.error("download", "--timeout", 0.5, *get_mirror_options(server, *FAILURE_MESSAGES))
    for line, (behavior, reason) in zip(message.splitlines()[2:], FAILURE_MESSAGES.items(), strict=False):
        assert f"/{behavior}/" in line and reason in line
    assert str(cli.directory / "data/mnist") in message and "--data sample" in message
    assert read_cached_files(cli) == {}


def test_only_a_corrupt_file_is_downloaded_again(cli, server, requests):
    cli("download", *get_mirror_options(server, "valid"))
    corrupt = FILES["t10k-labels-idx1-ubyte"][:-1] + b"\0"
    (cli.directory / "data/mnist/t10k-labels-idx1-ubyte").write_bytes(corrupt)
    cli("download", *get_mirror_options(server, "valid"))
    assert requests[4:] == ["/valid/t10k-labels-idx1-ubyte.gz"]
    assert read_cached_files(cli) == FILES | {"t10k-labels-idx1-ubyte.damaged": corrupt}


def test_manually_copied_files_need_no_mirror(cli):
    (cli.directory / "custom/mnist").mkdir(parents=True)
    for (name, content), compress in zip(FILES.items(), [gzip.compress, bytes] * 2, strict=True):
        (cli.directory / f"custom/mnist/{name}.gz").write_bytes(compress(content))
    assert "verified" in cli("download", env={"MNIST_BP_DATA_DIR": "custom"}).stdout


def test_concurrent_downloads_are_safe(cli, server):
    for process in [cli.start("download", *get_mirror_options(server, "valid")) for _ in range(3)]:
        process.communicate()
        assert process.returncode == 0
    assert read_cached_files(cli) == FILES


def test_partial_file_of_a_killed_download_is_removed(cli, server):
    killed = Command(cli.directory, SMALL_CATALOG + "import os; os.fsync = lambda _: os._exit(9)")
    for command in (("download",), ("train", *PER_SAMPLE_OPTIONS, "--data", "mnist", "--epochs", 1)):
        shutil.rmtree("data", ignore_errors=True)
        killed(*command, *get_mirror_options(server, "valid"), status=9)
        assert len(read_cached_files(cli)) == 1
        cli(*command, *get_mirror_options(server, "valid"))
        assert read_cached_files(cli) == FILES


def test_train_downloads_on_first_use_and_never_falls_back_to_the_sample(cli, server):
    command = ("train", *PER_SAMPLE_OPTIONS, "--data", "mnist", "--epochs", 1)
    assert "No mirror" in cli.error(*command)
    cli(*command, env={"MNIST_BP_MIRROR": f"{server}/valid"})
    assert cli.json("evaluate")["samples"] == 40


def test_the_proxy_variable_is_used(cli, server, requests):
    cli("download", *get_mirror_options(UNREACHABLE_URL.rstrip("/"), "valid"), env={"http_proxy": server})
    assert requests[0].startswith(UNREACHABLE_URL)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_untrusted_certificate_error_suggests_ssl_cert_file_which_works(cli, handler):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run(
        [*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=cli.directory, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cli.directory / "cert", cli.directory / "key")
    with serve_http(handler, tls) as server:
        assert "SSL_CERT_FILE" in cli.error("download", *get_mirror_options(server, "valid"))
        cli("download", *get_mirror_options(server, "valid"), env={"SSL_CERT_FILE": "cert"})
