"""--folds: a sweep over the folds, whose runs are kept inside the run that then trains on all samples."""

import shutil
from pathlib import Path
from typing import Any

from mnist_bp.config import OPTIONS, create_config
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.training.state import TrainingState
from mnist_bp.utils.text import hash_repr

DIRECTORY_PATTERN = "folds-" + "[0-9a-f]" * 8


def get_fold_options(state: TrainingState) -> dict[str, Any]:
    """Return the fewest options that give the run's config, since some options may not be given together."""
    config, is_table = state.config, not state.data_info.schema.image_shape
    options: dict[str, Any] = {"preset": config.preset}
    for names in (("arch", "loss", "optimizer"), OPTIONS.keys() - {"threads", "prefetch", "keep_checkpoints"}):
        defaults = create_config(options, is_table)
        options |= {
            name: getattr(config, name) for name in sorted(names) if getattr(config, name) != getattr(defaults, name)
        }
    return options


def prepare_fold_directory(run: Path, state: TrainingState, restart: bool) -> Path:
    """The name depends on the settings and the data, so the folds of an earlier run are never reused."""
    settings = [value for name, value in vars(state.config).items() if OPTIONS[name].affects_result and name != "data"]
    root = run / f"folds-{hash_repr([*settings, state.data_info.fingerprint])}"
    for directory in run.glob(DIRECTORY_PATTERN):
        for fold in directory.glob("fold-*") if restart or directory != root else ():
            if RunDirectory(fold).has_start_marker() and not RunDirectory(fold).lock.is_held():
                shutil.rmtree(fold)
        if directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()
    return root
