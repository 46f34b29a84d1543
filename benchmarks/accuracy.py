"""Accuracy: ablations, the presets on other datasets, tabular data and digit recognition in images."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.harness import (
    EXECUTABLE,
    TEMP_DIRECTORY,
    format_mean_and_range,
    get_seeds,
    measure_process,
    measure_training,
    print_header,
    print_row,
    query_run,
    run_module,
)

ABLATIONS = [
    "",
    "--distortion 0",
    "--distortion-fade 0",
    "--optimizer adam",
    "--optimizer sgd",
    "--components 0",
    "--init he",
    "--schedule constant",
    "--hard-rate 0",
    "--label-smoothing 0",
    "--weight-decay 0",
    "--prefetch on",
]


def benchmark_techniques(options):
    print_header("`standard` with", "Validation error, %", "Seconds")
    for ablation in ABLATIONS:
        arguments = f"--validation 10000 --min-epoch-size 60000 {ablation}"
        runs = [measure_training(arguments, seed) for seed in get_seeds(options)]
        errors = format_mean_and_range(100 * json.loads(run.stdout)["validation_error"] for run in runs)
        print_row(f"`{ablation}`" if ablation else "no change", errors, f"{fmean(run.seconds for run in runs):.1f}")


def benchmark_fashion(options):
    measure_process(EXECUTABLE, "download", "fashion")
    print_header("Preset", "Seeds", "Test error, %", "Worst calibration error, %")
    for preset in options.presets:
        evaluations = []
        for seed in get_seeds(options, 5 if preset == "best" else 10):
            measure_training(f"--preset {preset} --data fashion", seed)
            evaluations.append(query_run("evaluate"))
        errors = format_mean_and_range(100 * evaluation["test_error"] for evaluation in evaluations)
        max_calibration_error = max(evaluation["calibration_error"] for evaluation in evaluations)
        print_row(f"`{preset}`", len(evaluations), errors, f"{100 * max_calibration_error:.1f}")


def benchmark_small_datasets(options):
    run_module("inputs", TEMP_DIRECTORY, "300")
    print_header("Test error, %", "The bundled sample", "300 digits")
    for preset in options.presets:
        cells = []
        for data in ("sample", TEMP_DIRECTORY / "300.npz"):
            runs = [measure_training(f"--preset {preset} --data {data}", seed) for seed in get_seeds(options)]
            cells.append(format_mean_and_range(run.test_error_percent for run in runs))
        print_row(f"`{preset}`", *cells)


def benchmark_tables(options):
    print_header("Table", "Rows", "Our error, %", "MLPClassifier", "Logistic regression", "Boosting", "Our s", "MLP s")
    print(run_module("tables", options.seed, *filter(None, [options.tables])).stdout, end="")


def benchmark_grid(options):
    print_header("Data", "Preset", "Pairs tried", "Settings", "Those that do not learn")
    for data in ("sample", "mnist"):
        print(run_module("grid", data, options.every, *options.presets).stdout, end="", flush=True)


def benchmark_images(options):
    run_module("picture_set", TEMP_DIRECTORY / "pictures", options.seed)
    expected_texts = {}
    for path in (TEMP_DIRECTORY / "pictures").iterdir():
        group, kind, _, text = path.stem.split("-")
        expected_texts[str(path)] = (
            f"{group}: {kind}" if group == "number" else group,
            text.replace("_", "/").replace("x", "none"),
        )
    if options.pictures:
        for record in csv.DictReader((options.pictures / "labels.tsv").read_text().splitlines(), delimiter="\t"):
            group = "other" if record["text"] == "none" else "single" if len(record["text"]) == 1 else "number"
            expected_texts[str(Path(options.pictures, record["file"]))] = f"real {group}", record["text"]

    results = defaultdict(list)
    for seed in get_seeds(options, 5):
        measure_training("", seed)
        for prediction in query_run("predict", *expected_texts):
            group, text = expected_texts[prediction["source"]]
            is_correct = prediction["text"].replace(" ", "").replace("\n", "/") == text
            results[group].append((is_correct, prediction["unsure"] or prediction["blank"]))
    print_header("Pictures", "Count", "Read exactly, %", "Of those, flagged", "Wrong and not flagged, %")
    for group, pairs in sorted(results.items()):
        flagged = [is_flagged for is_correct, is_flagged in pairs if is_correct]
        rates = (
            fmean(is_correct for is_correct, _ in pairs),
            fmean(flagged or [0]),
            fmean(not any(pair) for pair in pairs),
        )
        print_row(group, len(pairs) // len(get_seeds(options, 5)), *(f"{100 * rate:.1f}" for rate in rates))
