"""Converting the metadata of formats 1 and 2 to that of the current format."""

from typing import Any

import numpy as np

from mnist_bp.arrays import Array
from mnist_bp.components import describe_for_saving
from mnist_bp.config import validate_options
from mnist_bp.data.digits import MNIST_LAYOUT
from mnist_bp.nn import Dense, Sequential
from mnist_bp.nn.spec import ShortForm, expand_short_form
from mnist_bp.option_types import BUILTIN_SOURCES

Meta = dict[str, Any]

LAYOUT_KEYS = ("height", "widest", "narrowest", "down", "across", "pen")  # of DigitLayout's fields, in order

# The options that each format added, with the values that earlier runs had in effect.
FORMAT_2_OPTIONS = {"label": None, "read_as": "auto", "train_size": 0, "conv": "none", "dropout": 0, "shortcuts": "on"}
FORMAT_3_OPTIONS: Meta = {"arch": None, "device": "cpu", "ignore": [], "keep": [], "pixel_range": []}
FORMAT_3_OPTIONS |= {"test_size": None, "folds": 0, "fold": 0, "class_weight": "none", "keep_checkpoints": 5}
FORMAT_1_PRESET_EPOCHS = {"classic": 100, "fast": 5, "standard": 15, "best": 180}
FORMAT_1_SAVE_SECONDS = 45
FORMAT_2_NOT_MEASURED = -1


def migrate_model(meta: Meta, arrays: dict[str, Array]) -> Meta:
    if meta["format"] == 1:
        meta = _migrate_data_info(meta) | {"conv": "none", "sharpness": None}
    if meta["format"] <= 2:
        conv, activation, _ = validate_options({key: meta[key] for key in ("conv", "activation", "loss")}).values()
        hidden = [len(arrays[f"b{index}"]) for index in range(len(conv), (len(arrays) - 1) // 2)]
        network = Sequential([*expand_short_form(ShortForm(conv, hidden, activation)), Dense(len(meta["classes"]))])
        meta = meta | {"network": describe_for_saving(network), "custom_attributes": [], "logit_scale": 1.0}
    return meta


def migrate_checkpoint(meta: Meta, arrays: dict[str, Array]) -> tuple[Meta, Array]:
    """Return the metadata and the history."""
    if meta["format"] == 1:
        rows = [[*row, None, None] for row in meta["history"]]
        meta, history = _migrate_format_1_checkpoint(meta), np.array(rows, float).reshape(-1, 7)
    elif meta["format"] == 2:
        history = np.where(arrays["history"] == FORMAT_2_NOT_MEASURED, np.nan, arrays["history"])
    else:
        history = arrays["history"]
    return {
        "shard_count": None,
        "custom_attributes": [],
        "python_scalars": [],
        "fold_errors": [],
        "decay_factor": 1.0,
        **meta,
        "settings": FORMAT_3_OPTIONS | meta["settings"],
    }, history


def _migrate_format_1_checkpoint(meta: Meta) -> Meta:
    settings = FORMAT_2_OPTIONS | meta["settings"]
    if settings["save_seconds"] == FORMAT_1_SAVE_SECONDS:
        settings["save_seconds"] = None
    # The explicit options were not stored. The epochs are all that a resume could have changed.
    preset_values = settings | {"epochs": FORMAT_1_PRESET_EPOCHS[settings["preset"]]}
    return meta | {
        "settings": settings,
        "facts": _migrate_data_info(meta["facts"]),
        "origin": {
            "command": None,
            "versions": {"mnist_bp": "0.1.0"},
            "preset_values": preset_values,
            "is_rate_auto": True,
        },
        "is_finished": meta["test_error"] is not None,
        "sharpness": None,
    }


def _migrate_data_info(meta: Meta) -> Meta:
    """Format 1 did not rescale the values of a user's file, and its splits did not group duplicates."""
    return meta | {
        "columns": [],
        "label": None,
        "ink": "contrast" if meta["source"] in BUILTIN_SOURCES else "format 1",
        "levels": [0, 255] if meta["digits"] else None,
        "twins_together": False,
        "layout": dict(zip(LAYOUT_KEYS, MNIST_LAYOUT, strict=True)) if meta["digits"] else None,
    }
