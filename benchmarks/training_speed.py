"""Training time and error of mnist-bp and its peers, in interleaved runs with the same seeds."""

from statistics import fmean

from benchmarks.harness import (
    DATA_DIR,
    format_mean_and_range,
    get_seeds,
    measure_training,
    print_header,
    print_row,
    query_run,
    run_module,
)

PER_SAMPLE = "--preset classic --epochs 10 --validation 0"
MINI_BATCH = "--preset baseline --epochs 10 --validation 0 --init fixed --lr 0.05"
LENET = "--preset baseline --conv 20k5p2,40k5p2 --hidden 100 --epochs 3 --validation 0 --init scaled --lr 0.05"
# Each peer with its epochs, and the number of seeds.
PRESET_PEERS = {
    "classic": ([], 10),
    "baseline": ([], 10),
    "fast": ([("torch-cnn", 1), ("torch-strong", 1)], 10),
    "standard": ([("torch-strong", 3)], 10),
    "cnn": ([("torch-strong", 8)], 10),
    "best": ([("torch-strong", 30)], 5),
}
FAST_PATH_WORKLOADS = {
    "blocked SGD": "--preset classic --epochs 1",
    "row parallel": "--preset baseline --epochs 10",
    "data parallel": "--preset standard",
    "data parallel, with convolutions": "--preset cnn --epochs 2",
}
# Hidden sizes, batch size, optimizer and epochs.
SHAPES = [
    ("300", 1, "sgd", 1),
    ("200,200,200", 1, "sgd", 1),
    ("300", 8, "momentum", 3),
    ("300", 32, "momentum", 5),
    ("300", 1024, "momentum", 10),
    ("300", 32, "adam", 3),
    ("300", 128, "adam", 5),
    ("16", 128, "momentum", 10),
    ("128,128,128,128,128,128", 128, "momentum", 10),
    ("2048,2048", 256, "momentum", 1),
]


def compare_with_peers(options, name, arguments, peers, seed_count):
    """Return each trainer's measurements."""
    results, calibration_errors = {}, []
    for seed in get_seeds(options, seed_count):
        results.setdefault(name, []).append(measure_training(arguments, seed))
        calibration_errors.append(query_run("evaluate")["calibration_error"])
        for peer, epochs in peers if seed < options.seed + options.peer_seeds else []:
            measured = run_module("peers", peer, DATA_DIR / "mnist", epochs, seed)
            results.setdefault(f"{peer}, {epochs} epoch{'s' * (epochs > 1)}", []).append(measured)
    for trainer, runs in results.items():
        ratio = fmean(run.seconds for run in runs) / fmean(run.seconds for run in results[name])
        errors = [run.test_error_percent for run in runs]
        error_range = format_mean_and_range(errors, 3 if fmean(errors) < 0.4 else 2)
        seconds_range = format_mean_and_range((run.seconds for run in runs), 1)
        megabytes = round(max(run.megabytes for run in runs))
        calibration_error = f"{100 * max(calibration_errors):.2f}" if trainer == name else ""
        print_row(trainer, len(runs), error_range, seconds_range, f"{ratio:.2f}", megabytes, calibration_error)
    return results


def print_comparison_header():
    print_header("Trainer", "Seeds", "Test error, %", "Seconds", "Time / ours", "Peak MB", "Worst calibration error, %")


def benchmark_recipes(options):
    print_comparison_header()
    compare_with_peers(options, "`classic`, 10 epochs", PER_SAMPLE, [("jax-online", 10)], 10)
    compare_with_peers(options, "mini-batch, 10 epochs", MINI_BATCH, [("jax-mlp", 10), ("torch-mlp", 10)], 10)
    compare_with_peers(options, "two convolutions, 3 epochs", LENET, [("torch-lenet", 3)], 10)


def benchmark_presets(options):
    print_comparison_header()
    results = {}
    for preset in options.presets:
        results |= compare_with_peers(options, f"`{preset}`", f"--preset {preset}", *PRESET_PEERS[preset])
    if options.plot:
        plot_error_against_time(results, options.plot)


def benchmark_fast_paths(options):
    print_header("Fast path", "Options", "Seconds", "With `--shortcuts off`")
    for name, arguments in FAST_PATH_WORKLOADS.items():
        pairs = [
            [measure_training(f"{arguments} --shortcuts {mode}", seed).seconds for mode in ("on", "off")]
            for seed in get_seeds(options, 3)
        ]
        print_row(name, f"`{arguments}`", *(f"{fmean(seconds):.1f}" for seconds in zip(*pairs, strict=True)))


def benchmark_shapes(options):
    print_header("Hidden", "Batch", "Optimizer", "Epochs", "Our seconds", "JAX / ours", "PyTorch / ours")
    for hidden, batch, optimizer, epochs in SHAPES:
        learning_rate = {"sgd": 0.005, "momentum": min(0.05, batch / 2000), "adam": 0.001}[optimizer]
        arguments = (
            f"{PER_SAMPLE} --activation relu --loss cross-entropy --init scaled --hidden {hidden} --batch-size {batch} "
            f"--epochs {epochs} --lr {learning_rate} --optimizer {'adam' if optimizer == 'adam' else 'sgd'} "
            f"--momentum {0 if optimizer == 'sgd' else 0.9}"
        )
        own_seconds, peer_seconds = [], {"jax": [], "torch": []}
        for seed in get_seeds(options, 3):
            own_seconds.append(measure_training(arguments, seed).seconds)
            for peer, seconds in peer_seconds.items():
                seconds.append(run_module("mlp_peers", peer, hidden, batch, optimizer, learning_rate, epochs).seconds)
        ratios = [f"{fmean(seconds) / fmean(own_seconds):.1f}" for seconds in peer_seconds.values()]
        print_row(hidden, batch, optimizer, epochs, format_mean_and_range(own_seconds, 1), *ratios)


def plot_error_against_time(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        is_preset = name.startswith("`")
        color = "#2166ac" if is_preset else "#b2182b"
        seconds, errors = [run.seconds for run in runs], [run.test_error_percent for run in runs]
        axes.plot(seconds, errors, ".", color=color, alpha=0.4)
        axes.plot(fmean(seconds), fmean(errors), "o", color=color)
        # Preset labels go on the left and peer labels on the right, so that they do not overlap.
        x, offset, alignment = (min(seconds), -6, "right") if is_preset else (max(seconds), 6, "left")
        style = {"textcoords": "offset points", "color": color, "ha": alignment, "va": "center", "size": 8}
        axes.annotate(name.strip("`").replace(", ", "\n"), (x, fmean(errors)), (offset, 0), **style)
    axes.set(xscale="log", yscale="log", xlabel="seconds, whole process", ylabel="MNIST test error, %")
    axes.set_title("Error against time: each seed, and the mean")
    axes.set_yticks([0.2, 0.3, 0.5, 1, 2])
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.margins(0.18, 0.08)
    axes.grid(alpha=0.25)
    figure.savefig(path)
