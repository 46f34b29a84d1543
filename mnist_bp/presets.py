"""Named sets of option values."""

from typing import Any

ADAM_BETA1 = 0.9

PLAIN_SGD = {
    "label_smoothing": 0.0,
    "components": 0,
    "optimizer": "sgd",
    "weight_decay": 0.0,
    "schedule": "constant",
    "min_epoch_size": 0,
    "distortion": 0.0,
    "hard_share": 0.0,
    "validation": "10%+",
}

CONVOLUTIONAL = {
    "components": 0,
    "init": "he",
    "batch_size": 256,
    "label_smoothing": 0.3,
    "distortion_fade": 0.7,
    "hard_share": 0.7,
    "warp_group": 128,
    "prefetch": "on",
}

# Each preset lists how it differs from `standard`, whose values are the defaults in TrainingConfig.
PRESETS: dict[str, dict[str, Any]] = {
    "classic": {
        **PLAIN_SGD,
        "hidden": (300,),
        "activation": "sigmoid",
        "loss": "mse",
        "init": "fixed",
        "momentum": 0.0,
        "batch_size": 1,
        "clip": 1.0,  # for --optimizer foof: one sample's gradient is far longer than a batch's
        "epochs": 100,
        "check_every": 10,
    },
    "baseline": {**PLAIN_SGD, "hidden": (300,), "init": "he", "momentum": 0.9, "batch_size": 128, "epochs": 20},
    "fast": {
        "hidden": (256, 192),
        "components": 104,
        "batch_size": 384,
        "epochs": 5,
        "distortion": 0.85,
        "warp_group": 128,
        "validation": "0",
        "prefetch": "on",
    },
    "standard": {},
    "cnn": {
        **CONVOLUTIONAL,
        "conv": "24k6s2p2,56k3",
        "hidden": (160,),
        "weight_decay": 0.003,
        "epochs": 10,
    },
    "best": {
        **CONVOLUTIONAL,
        "conv": "48k6s2p2,112k3",
        "hidden": (320,),
        "distortion": 1.1,
        "epochs": 42,
        "validation": "0",
    },
}

# The techniques of fast and standard are for images, and would overfit a table. A table gets these values instead.
TABULAR = {
    **PLAIN_SGD,
    "hidden": (128, 64),
    "init": "scaled",
    "optimizer": "adam",
    "momentum": ADAM_BETA1,
    "weight_decay": None,
    "label_smoothing": 0.1,
    "batch_size": 128,
    "schedule": "decay",
    "min_epoch_size": 1000,
}
TABLE_PRESETS = {
    "fast": {**TABULAR, "epochs": 8},
    "standard": {**TABULAR, "epochs": 20},
}
