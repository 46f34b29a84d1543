"""Download, train and evaluate all of MNIST through a loopback mirror: python -m tests.full_set ARCHIVES"""

import sys
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

from tests.support import Command, serve_http

# Loose enough for any seed and BLAS kernel. The benchmarks report the precise values.
MAX_TEST_ERRORS = {"classic": 0.022, "baseline": 0.025, "fast": 0.0105, "standard": 0.007, "cnn": 0.006}

if __name__ == "__main__":
    handler = partial(SimpleHTTPRequestHandler, directory=sys.argv[1])
    with tempfile.TemporaryDirectory() as directory, serve_http(handler) as mirror:
        cli = Command(directory)
        cli("download", "--mirror", mirror)
        for preset, max_error in MAX_TEST_ERRORS.items():
            result, evaluation = cli.json("train", "--preset", preset), cli.json("evaluate")
            print(f"{preset}: test error {evaluation['test_error']:.2%} after {result['epochs']} epochs")
            assert evaluation["samples"] == 10_000 and evaluation["calibration_error"] < 0.007
            assert result["test_error"] == evaluation["test_error"] <= max_error
