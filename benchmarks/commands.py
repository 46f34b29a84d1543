"""Every command and library call as a whole process, on small and large inputs."""

import shlex
import shutil
import sys
from pathlib import Path
from statistics import median

from benchmarks.harness import (
    EXECUTABLE,
    RUN_DIRECTORY,
    TEMP_DIRECTORY,
    measure_process,
    measure_training,
    print_header,
    print_row,
    run_module,
)

TRAIN_DIRECTORY = TEMP_DIRECTORY / "other"
TRAIN_ONE_EPOCH = f"train --run {TRAIN_DIRECTORY} --preset fast --epochs 1"
TRAIN_XOR = f"train --run {TRAIN_DIRECTORY} --data {TEMP_DIRECTORY}/xor.csv --preset baseline --hidden 4 --epochs"
LOAD_MODEL = f"python: model = mnist_bp.load('{RUN_DIRECTORY}')"
# The repeat count and the arguments of each workload.
WORKLOADS = {
    "`--help`": (15, "--help"),
    "`train --help`": (15, "train --help"),
    "`status`": (15, f"status {RUN_DIRECTORY}"),
    "`explain`": (15, "explain"),
    "`download`, files present": (5, "download"),
    "`evaluate`, `standard`": (15, f"evaluate --run {RUN_DIRECTORY}"),
    "`evaluate`, `cnn`": (15, f"evaluate --run {TEMP_DIRECTORY}/cnn"),
    "`evaluate`, 60,000-row CSV": (3, f"evaluate --run {RUN_DIRECTORY} --data {TEMP_DIRECTORY}/train.csv"),
    "`evaluate`, 60,000 PNGs": (1, f"evaluate --run {RUN_DIRECTORY} --data {TEMP_DIRECTORY}/png"),
    "`evaluate`, 5,000 classes": (1, f"evaluate --run {TEMP_DIRECTORY}/classes"),
    "`gradcheck`, 784-300-10": (5, "gradcheck --preset classic"),
    "`gradcheck`, `cnn`": (3, "gradcheck --preset cnn"),
    "`gradcheck --all`, 784-300-10": (1, "gradcheck --preset classic --all"),
    "`predict`, one picture": (5, f"predict --run {RUN_DIRECTORY} {TEMP_DIRECTORY}/pictures/0.jpg"),
    "`predict`, 60 digits in 12 megapixels": (5, f"predict --run {RUN_DIRECTORY} {TEMP_DIRECTORY}/page.jpg"),
    "`predict`, 1,000 pictures": (1, f"predict --run {RUN_DIRECTORY} {TEMP_DIRECTORY}/pictures"),
    "`predict`, 60,000-row CSV": (
        3,
        f"predict --run {RUN_DIRECTORY} {TEMP_DIRECTORY}/train.csv --submission {TEMP_DIRECTORY}/out.csv",
    ),
    "`plot`": (3, f"plot --run {RUN_DIRECTORY}"),
    "`plot`, 5,000 classes": (1, f"plot --run {TEMP_DIRECTORY}/classes"),
    "`compare`, two runs": (5, f"compare {RUN_DIRECTORY} {TEMP_DIRECTORY}/cnn"),
    "`export`": (3, f"export --run {RUN_DIRECTORY} {TEMP_DIRECTORY}/model.onnx"),
    "`train`, one `fast` epoch": (3, TRAIN_ONE_EPOCH),
    "the same on 600,000 images with no test split": (1, f"{TRAIN_ONE_EPOCH} --data {TEMP_DIRECTORY}/600000.npz"),
    "the same on a CSV of a million rows of 20": (1, f"{TRAIN_ONE_EPOCH} --data {TEMP_DIRECTORY}/million.csv"),
    "`train`, 2,000 epochs of XOR": (3, f"{TRAIN_XOR} 2000"),
    "`train`, 8,000 epochs of XOR": (3, f"{TRAIN_XOR} 8000"),
    "`load_data`": (5, "python: mnist_bp.load_data('mnist')"),
    "`load`, and `predict` on one image 1,000 times": (
        3,
        f"{LOAD_MODEL}; [model.predict(x) for x in mnist_bp.load_data('sample')[1][0][:1000]]",
    ),
    "`load`, and `predict_proba` on 60,000": (
        3,
        f"{LOAD_MODEL}; model.predict_proba(mnist_bp.load_data('mnist')[0][0])",
    ),
    "`train` from Python, `fast`": (3, "python: mnist_bp.train('mnist', preset='fast')"),
}


def benchmark_commands(options):
    run_module("inputs", TEMP_DIRECTORY, "600000", "csv", "million", "classes", "png", "pictures")
    Path(TEMP_DIRECTORY, "xor.csv").write_text("0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    measure_training("")
    measure_training("--preset cnn --epochs 1", run=TEMP_DIRECTORY / "cnn")
    measure_training(f"--preset fast --epochs 1 --data {TEMP_DIRECTORY}/classes.npz", run=TEMP_DIRECTORY / "classes")
    print_header("Command or call", "Seconds", "NumPy imports", "Peak MB")
    for name, (repeat_count, arguments) in WORKLOADS.items():
        code = arguments.removeprefix("python: ")
        command = (
            [EXECUTABLE, *shlex.split(code)]
            if code == arguments
            else [sys.executable, "-c", f"import mnist_bp; {code}"]
        )
        pairs = []
        for _ in range(repeat_count):
            shutil.rmtree(TRAIN_DIRECTORY, ignore_errors=True)
            pairs.append((measure_process(*command), measure_process(sys.executable, "-c", "import numpy")))
        seconds, numpy_import_seconds = (median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
        print_row(name, f"{seconds:.2f}", f"{seconds / numpy_import_seconds:.1f}", round(pairs[0][0].megabytes))

    serial_seconds = sum(
        measure_training("--preset fast --validation 10% --threads 1 --prefetch off", seed).seconds for seed in range(8)
    )
    sweep_seconds = measure_process(
        EXECUTABLE, "sweep", "--preset", "fast", "--seeds", 8, "--run", TEMP_DIRECTORY / "sweep"
    ).seconds
    timings = f"{sweep_seconds:.1f} s as a sweep and {serial_seconds:.1f} s serially"
    print(f"\nEight `fast` runs: {timings}, a ratio of {sweep_seconds / serial_seconds:.2f}.")


def benchmark_matrix_products(options):
    print_header("Preset", "Working time in matrix products", "Cores at work", "Time spent on the epochs' records")
    for preset, epochs in (("classic", 5), ("baseline", 20), ("fast", 5), ("standard", 10), ("cnn", 4), ("best", 2)):
        print(run_module("products", preset, epochs).stdout, end="")
