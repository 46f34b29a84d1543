"""Check that each option value converges, alone and in pairs, on every preset: grid DATA [STRIDE] [PRESET]...

Each config gets a short run first, and the preset's full length only if that fails.
With STRIDE, only one pair in STRIDE is tested, and with 0, none.
"""

import logging
import sys
from functools import partial
from itertools import combinations
from multiprocessing import Pool

import mnist_bp
from benchmarks.harness import print_row
from mnist_bp.config import create_config, validate_options
from mnist_bp.presets import PRESETS

DEEP_HIDDEN = ",".join(["64"] * 8)
OPTION_VALUES = {
    "hidden": ["none", 16, 1000, "100,100,100", DEEP_HIDDEN],
    "conv": ["none", "8k5p2", "8k5s2,16k3s2,16k3"],
    "activation": ["sigmoid", "tanh", "relu", "leaky-relu", "gelu"],
    "loss": ["mse", "cross-entropy"],
    "optimizer": ["sgd", "rmsprop", "adam", "foof"],
    "batch_size": [10, 32, 128, 1024],
    "momentum": [0, 0.9],
    "schedule": ["constant", "decay"],
    "init": ["scaled", "xavier", "he", "edges"],
    "dropout": [0.2, 0.5],
    "weight_decay": [0, 0.0001],
    "label_smoothing": [0, 0.1],
    "components": [0, 50],
    "distortion": [0, 1],
    "hard_share": [0, 0.5],
}
ERROR_THRESHOLDS = {1: 0.13, 2: 0.25}  # by the number of changes: a validation error below it counts as converged
SHORT_RUN_SAMPLES, SHORT_RUN_STEPS = 12_000, 100


def is_expected_to_converge(config):
    """Exclude the textbook failures: `train` diagnoses them, and no learning rate fixes them."""
    depth = len(config.conv) + len(config.hidden)
    has_vanishing_gradients = depth > (2 if config.activation == "sigmoid" else 4) and (
        config.activation == "sigmoid" or config.init in ("fixed", "scaled")
    )
    return not has_vanishing_gradients and not (
        config.dropout and (depth > 4 or min(config.hidden, default=0) * (1 - config.dropout) < 10)
    )


def generate_overrides(preset, pair_stride):
    defaults = vars(create_config({"preset": preset}))
    singles = [
        {name: value}
        for name, values in OPTION_VALUES.items()
        for value in values
        if validate_options({name: value})[name] != defaults[name]
    ]
    pairs = [first | second for first, second in combinations(singles, 2) if first.keys() != second.keys()]
    for overrides in singles + (pairs[::pair_stride] if pair_stride else []):
        config = create_config({"preset": preset, **overrides})
        if is_expected_to_converge(config) and not (config.conv and overrides.get("components")):
            yield overrides


def measure_validation_error(job):
    data, preset, overrides = job
    threshold = ERROR_THRESHOLDS[len(overrides)]
    options = {"preset": preset, "validation": 1000, "threads": 1, "prefetch": False, **overrides}
    epoch_size = max(SHORT_RUN_SAMPLES, SHORT_RUN_STEPS * create_config(options).batch_size) // 2
    for short_run_options in ({"epochs": 2, "train_size": min(epoch_size, 9000), "min_epoch_size": epoch_size}, {}):
        try:
            callback = None if short_run_options else partial(stop_at_threshold, threshold)
            error = mnist_bp.train(data, **options | short_run_options, on_epoch=callback).history[-1].validation_error
        except ThresholdReached as reached:
            return reached.args[0]
        except mnist_bp.UserError:
            error = 1
        if error < threshold:
            break
    return error


class ThresholdReached(Exception):
    pass


def stop_at_threshold(threshold, epoch):
    if epoch.validation_error < threshold:
        raise ThresholdReached(epoch.validation_error)


if __name__ == "__main__":
    logging.disable()
    data, pair_stride, *presets = [*sys.argv[1:], *["1"] * (len(sys.argv) < 3)]
    coverage = {"0": "none", "1": "all"}.get(pair_stride, f"1 in {pair_stride}")
    with Pool() as pool:
        for preset in presets or PRESETS:
            cases = list(generate_overrides(preset, int(pair_stride)))
            errors = pool.map(measure_validation_error, [(data, preset, overrides) for overrides in cases], 1)
            failures = [
                f"{overrides}: {error:.0%}"
                for overrides, error in zip(cases, errors, strict=True)
                if error >= ERROR_THRESHOLDS[len(overrides)]
            ]
            print_row(data, f"`{preset}`", coverage, len(cases), "; ".join(failures) or "none")
